-- One row: the concordant minus the discordant pairs of a positive and a negative.
-- Only pairs with equal $range_id count. Both sums include a row's ties, which therefore cancel.
with partitioned as (
    select score, label, row_weight, $range_id as range_id
    from $rows
),

cumulative as (
    select
        label,
        row_weight,
        sum(row_weight * (1 - label)) over (partition by $partition order by score)
            as negatives_below,
        sum(row_weight * label) over (partition by $partition order by score)
            as positives_below
    from partitioned
)

select
    sum(row_weight * case when label = 1 then negatives_below else -positives_below end)
        as net_pairs
from cumulative
