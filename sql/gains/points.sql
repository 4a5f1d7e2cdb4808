-- One row for each point of the gains, lift and ROC curves. A long curve is downsampled to the last
-- point of each of $points depth intervals, and the KS maximum.
with rates as (
    select
        cum_customers / all_customers as depth,
        min_score,
        cum_customers,
        cum_positives,
        cum_positives / all_positives as cum_gain,
        least(cum_customers / all_positives, 1) as perfect_gain,
        cum_gain / depth as cum_lift,
        (cum_customers - cum_positives) / (all_customers - all_positives) as false_positive_rate
    from $curve
),

downsampled as (
    select *
    from rates
    qualify count(*) over () <= 2 * $points
        or row_number() over (partition by ceil(depth * $points) order by depth desc) = 1
        or row_number() over (order by round(cum_gain - false_positive_rate, 12) desc, depth) = 1
)

select * from downsampled
union all
select 0, null, 0, 0, 0, 0, null, 0
order by depth
