-- One row for each partition of $rows: the first by $order_by.
with ranked as (
    select *, row_number() over (partition by $partition_by order by $order_by) as preference
    from $rows as ranked_rows
)

select $columns
from ranked
where preference = 1
