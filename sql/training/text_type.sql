-- One row: whether a column of text holds nothing but numbers, or nothing but ISO dates.
-- A leading zero or plus sign implies a code, such as a postcode; low cardinality implies labels.
with distinct_values as (
    select distinct cast($column as varchar) as content
    from $sample_rows
    where $column is not null
),

parsed_values as (
    select
        lower(trim(content)) in ($missing_words) as is_blank,
        regexp_full_match(trim(content), '-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?') as is_number,
        regexp_matches(content, '^\d{4}-\d\d-\d\d')
            and try_cast(content as timestamp) is not null as is_iso_date
    from distinct_values
)

select
    bool_and(is_number or is_blank) and count(*) > $max_labels as is_numeric,
    bool_and(is_iso_date) as is_date
from parsed_values
