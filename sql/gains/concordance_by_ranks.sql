-- One row: as concordance_by_weights.sql for unweighted rows, where ranks are three times faster.
-- Each positive adds the rows below it minus those above it. Pairs of two positives cancel.
with partitioned as (
    select score, label, $range_id as range_id
    from $rows
),

ranked as (
    select
        range_id,
        label,
        rank() over (partition by $partition order by score) - 1 as rows_below,
        1 - cume_dist() over (partition by $partition order by score) as share_above
    from partitioned
),

ranges as (
    select
        sum(cast(rows_below as double) * label) - count(*) * sum(share_above * label) as net_pairs
    from ranked
    group by range_id
)

select sum(net_pairs) as net_pairs
from ranges
