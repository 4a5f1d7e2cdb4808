-- One row for each score among the customers to contact, as in gains/scored_rows.sql.
-- Outcomes are imputed as the $response_rate and $mean_value of labelled rows with similar scores.
with aggregated as (
    select probability as score, cast(count(*) as double) as frequency
    from $rows
    group by probability
)

select
    score,
    cast($response_rate as double) as label,
    frequency as row_weight,
    frequency as row_squared_weight,
    cast($mean_value as double) as row_value
from aggregated
