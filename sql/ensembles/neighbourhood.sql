-- One row for each option that changes one attribute of a customer's incumbent, as its own proposal.
-- A number with many options is sampled at a fixed stride, offset by $phase, and near the incumbent.
with ranked as (
    select
        options.customer,
        options.attribute,
        options.option_id,
        $incumbent_option as incumbent_option,
        floor(options.option_id / $rank_unit) as cost_rank,
        greatest(ceil(options.rank_count / $sample_count), 1) as stride
    from $options as options
    inner join $incumbents as incumbents on incumbents.customer = options.customer
),

measured as (
    select
        ranked.*,
        cast(cost_rank + floor(stride * $phase) as integer) % cast(stride as integer) as remainder,
        abs(cost_rank - floor(incumbent_option / $rank_unit)) as gap
    from ranked
    where option_id <> incumbent_option
)

select customer, option_id * 1000 + attribute as proposal, attribute, option_id
from measured
where stride = 1 or remainder = 0 or gap <= 2 or (gap < stride and gap in (6, 18, 54, 162))
