-- One row for each labelled row of a macro's table, as in scored_rows.sql. Invalid input raises.
with inputs as (
    select
        cast(score_expression as double) as score,
        label_expression as outcome,
        cast($raw_weight as double) as raw_weight,
        cast($raw_value as double) as raw_value
    from query_table(source_table)
),

labelled as (
    select
        *,
        case
            when typeof(outcome) <> 'VARCHAR' and try_cast(outcome as double) in (0, 1)
                then try_cast(outcome as integer)
            else error('The label must be BOOLEAN or 0/1. Write a test, such as Churn = ''Yes''.')
        end as label
    from inputs
    where outcome is not null
)

select
    if(abs(score) < 1e100, score, error('The score is NULL, NaN or infinite in some rows.'))
        as score,
    label,
    case
        when raw_weight < 1e100 and raw_weight > 0 then raw_weight
        else error('A weight is negative, NULL or not finite.')
    end as row_weight,
    raw_weight * raw_weight as row_squared_weight,
    case
        when label = 0 then 0
        when abs(raw_value) < 1e100 then raw_value
        else error('The value is NULL or not finite for some positives.')
    end as row_value
from labelled
where raw_weight is distinct from 0
