-- One row for each customer, each of $targets, and each attribute on which the incumbent violates
-- the target: the cheapest option that satisfies it.
with satisfying as (
    select
        options.customer,
        targets.target,
        options.attribute,
        min(
            case when options.option_id = $incumbent_option then -1 else options.option_id end
        ) as option_id
    from $options as options
    inner join $incumbents as incumbents on incumbents.customer = options.customer
    inner join $targets as targets
        on targets.attribute = options.attribute and targets.bin_index = options.bin_index
    group by options.customer, targets.target, options.attribute
)

select customer, cast(-1 - target as bigint) as proposal, attribute, option_id
from satisfying
where option_id >= 0
