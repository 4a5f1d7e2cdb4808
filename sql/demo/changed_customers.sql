-- One row for each of the $customers, as they are after their $actions.
with changes as (
    select customer_id, map(list(attribute), list(to_value)) as new
    from $actions
    group by customer_id
)

select customers.* replace (
    coalesce(changes.new['contract'], contract) as contract,
    coalesce(changes.new['payment'], payment) as payment,
    coalesce(changes.new['support_plan'], support_plan) as support_plan,
    coalesce(cast(changes.new['monthly_fee'] as double), monthly_fee) as monthly_fee,
    coalesce(cast(changes.new['phone_age_months'] as double), phone_age_months) as phone_age_months
)
from $customers as customers
left join changes on changes.customer_id = customers.customer_id
