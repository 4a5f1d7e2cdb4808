-- One row for each $bucket_id: a single score or, where their order is irrelevant, a score range.
-- `excess_value_sum` sums the values above $break_even_value, which bounds the rise of cumulative
-- profit inside the bucket.
with bucketed as (
    select score, label, row_weight, row_squared_weight, row_value, $bucket_id as bucket_id
    from $rows
)

select
    max(score) as max_score,
    min(score) as min_score,
    count(*) as row_count,
    sum(row_weight) as customers,
    sum(row_weight * label) as positives,
    sum(row_weight * row_value) as value_sum,
    sum(row_weight * greatest(row_value - $break_even_value, 0)) as excess_value_sum,
    sum(row_weight * score) as score_sum,
    sum(row_squared_weight) as squared_weight_sum
from bucketed
group by bucket_id
