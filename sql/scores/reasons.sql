-- One row for each customer and each of the $max_reasons largest absolute contributions.
-- $leaves has a row for each customer and tree, and $contributions one for each leaf and feature.
-- Contributions are integer multiples of $unit, so sums don't depend on the order or the engine.
with totals as (
    select
        leaves.customer_key,
        contributions.feature_index,
        contributions.attribute,
        sum(contributions.units) as units
    from $leaves as leaves
    inner join $contributions as contributions on leaves.leaf = contributions.leaf
    group by leaves.customer_key, contributions.feature_index, contributions.attribute
),

ranked as (
    select
        *,
        row_number() over (partition by customer_key order by abs(units) desc, feature_index)
            as reason
    from totals
    where units <> 0
)

select
    $key_column,
    cast(ranked.reason as int) as reason,
    ranked.attribute,
    $attribute_value as attribute_value,
    cast(ranked.units as double) * $unit as contribution
from ranked
inner join $customers as customers on ranked.customer_key = customers.customer_key
where ranked.reason <= $max_reasons
