-- One row for each depth: the profit of contacting all customers down to it.
-- $baseline_cost is NULL or, with error costs, the cost of predicting every customer negative.
with ranked as (
    select *, $max_contacts as max_contacts from $curve
),

-- Profit is linear within a tie, so its maximum is at the end of a tie or at the budget limit.
breakpoints as (
    select
        min_score,
        cum_customers as customers,
        cum_positives as positives,
        cum_value_sum as value_sum,
        all_customers,
        max_contacts
    from ranked
    union all
    select
        min_score,
        max_contacts,
        cum_positives - positives * (cum_customers - max_contacts) / customers,
        cum_value_sum - value_sum * (cum_customers - max_contacts) / customers,
        all_customers,
        max_contacts
    from ranked
    where cum_customers - customers < max_contacts and max_contacts < cum_customers
    union all
    select null, 0, 0, 0, 1, 0
),

priced as (
    select
        *,
        cast(if(customers > 0, $contact_cost * customers + $fixed_cost, 0) as double) as total_cost,
        $success_rate * value_sum - total_cost as profit,
        customers <= max_contacts as within_budget
    from breakpoints
),

-- Among equal profits, the point with the fewest contacts is best.
flagged as (
    select
        *,
        row_number() over (order by within_budget desc, round(profit, 6) desc, customers) = 1
            as is_best
    from priced
)

select
    customers / all_customers as depth,
    min_score,
    cast(customers as bigint) as customers,
    coalesce($baseline_cost - profit, total_cost) as cost,
    profit,
    if($baseline_cost is null, profit / nullif(total_cost, 0), null) as roi,
    is_best,
    positives,
    within_budget
from flagged
-- A long curve keeps the last point of $points depth intervals, the maximum and the budget limit.
qualify count(*) over () <= 2 * $points
    or is_best
    or customers = max_contacts
    or row_number() over (partition by ceil(depth * $points) order by depth desc) = 1
order by depth
