-- One row for each variable and bin. Grouping sets count all variables in one scan.
with grouped as (
    select $columns, $variable_index as variable_index, count(*) as customers
    from $rows
    group by grouping sets ($sets)
),

binned as (
    select variable_index, $bin as bin, customers
    from grouped
)

select variable_index, bin, sum(customers) as customers
from binned
group by variable_index, bin
