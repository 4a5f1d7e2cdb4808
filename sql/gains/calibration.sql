-- One row for each of up to ten bands of about equal size: predicted and observed rates.
-- A bucket is assigned undivided to the decile that contains its midpoint.
with bands as (
    select
        min(min_score) as min_score,
        max(max_score) as max_score,
        sum(customers) as customers,
        sum(score_sum) / sum(customers) as predicted_rate,
        sum(positives) / sum(customers) as observed_rate,
        -- z² / n of the Wilson interval, where n is Kish's effective sample size.
        pow(1.959964e0, 2) * sum(squared_weight_sum) / pow(sum(customers), 2) as z2_n
    from $curve
    group by floor(10 * (cum_customers - customers / 2) / all_customers)
),

intervals as (
    select
        *,
        (observed_rate + z2_n / 2) / (1 + z2_n) as center,
        sqrt(z2_n * observed_rate * (1 - observed_rate) + z2_n * z2_n / 4) / (1 + z2_n) as margin
    from bands
)

select
    row_number() over (order by max_score desc) as band,
    min_score,
    max_score,
    customers,
    predicted_rate,
    observed_rate,
    greatest(center - margin, 0) as observed_low,
    least(center + margin, 1) as observed_high
from intervals
order by band
