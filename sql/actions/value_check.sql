-- One row: how many customers there are, and how many have a --value that can't be used.
-- NaN sorts above infinity in every engine.
select
    count(*) as customers,
    min(case when value > 0 then value end) as smallest,
    max(value) as largest,
    count(case when value is null or value >= cast('Infinity' as double) then 1 end) as missing,
    count(case when value < 0 then 1 end) as negative,
    count(case when value > 1e300 then 1 end) as too_large
from $values
