-- One row for each of $numbers that is not always NULL: its nine deciles in the reference rows.
with lists as (
    select [$numbers] as numbers
    from $rows
),

unnested as (
    select unnest(numbers) as number, generate_subscripts(numbers, 1) as list_index
    from lists
)

select list_index, quantile_disc(number, [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9]) as deciles
from unnested
where number is not null
group by list_index
