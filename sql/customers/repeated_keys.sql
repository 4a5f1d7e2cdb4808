-- At most one row: the first key that several customers share, and how many keys are shared.
with repeated as (
    select customer_key, count(*) as customers
    from $keys
    group by customer_key
    having count(*) > 1
),

total as (
    select count(*) as repeated_keys from repeated
)

select repeated.customer_key, repeated.customers, total.repeated_keys
from repeated
cross join total
order by repeated.customer_key
limit 1
