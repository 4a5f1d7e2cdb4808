-- One row for each customer of $chosen: their move, and their runner-up if they have one.
select
    $key,
    chosen.campaign,
    chosen.actions,
    chosen.probability_before,
    chosen.probability_after,
    chosen.cost,
    chosen.net_profit,
    runners_up.actions as next_actions,
    runners_up.net_profit as next_net_profit
from $chosen
left join $runners_up on runners_up.customer = chosen.customer
order by chosen.net_profit desc, chosen.customer
