-- The true probability that a synthetic customer leaves within a year.
1 / (1 + exp(-(
    -0.55
    + case contract when 'monthly' then 0 when 'one year' then -1.0 else -1.6 end
    + case when payment = 'invoice' then 0.55 else 0 end
    - case when support_plan = 'yes' then 0.3 + 0.25 * least(support_calls, 3) else 0 end
    + 0.02 * (monthly_fee - 45)
    + 0.3 * least(support_calls, 5)
    - 0.022 * least(tenure_months, 60)
    + case when phone_age_months >= 24 then 0.7 else 0 end
    + case when age < 30 then 0.35 else 0 end
)))
