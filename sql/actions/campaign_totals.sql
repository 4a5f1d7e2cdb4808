-- One row for each campaign of $moves. A move's stake bounds what it can gain or lose.
select
    campaign,
    count(*) as customers,
    sum(net_profit) as net_profit,
    sum(greatest(value_before, value_after)) as stake
from $moves
group by campaign
