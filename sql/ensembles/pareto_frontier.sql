-- One row for each of $moves that earns more than every move of its $partition_by that costs no more.
with rounded as (
    select *, $rounded_profit as rounded_profit
    from $moves
),

compared as (
    select
        *,
        max(rounded_profit) over (
            partition by $partition_by
            order by cost, rounded_profit desc, changes, $tie_breakers
            rows between unbounded preceding and 1 preceding
        ) as best_cheaper_profit
    from rounded
)

select *
from compared
where best_cheaper_profit is null or rounded_profit > best_cheaper_profit
