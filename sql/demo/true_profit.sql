-- One row: the expected profit of the $moves under the true churn probability.
with before as (
    select customer_id, $value as value, $churn_probability as probability from $customers
),

after as (select customer_id, $churn_probability as probability from $changed_customers)

select coalesce(
    sum($acceptance * (value * (before.probability - after.probability) - cost) - $contact_cost), 0
)
from $moves as moves
inner join before on before.customer_id = moves.customer_id
inner join after on after.customer_id = moves.customer_id
