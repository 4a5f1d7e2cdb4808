-- One row for each bucket, with cumulative sums by descending score.
select
    *,
    sum(customers) over by_score as cum_customers,
    sum(positives) over by_score as cum_positives,
    sum(value_sum) over by_score as cum_value_sum,
    sum(customers) over () as all_customers,
    sum(positives) over () as all_positives,
    -- The total weight divided by Kish's effective sample size. It is 1 for unweighted rows.
    sum(squared_weight_sum) over () / sum(customers) over () as effective_weight
from $buckets
window by_score as (order by max_score desc rows between unbounded preceding and current row)
