-- One row: AUC, Gini and KS, and the gain and lift of the $top bin.
-- $net_pairs is the concordant minus the discordant pairs within each $range_id. This query adds
-- the pairs between ranges.
with ranked as (
    select
        *,
        cum_positives / nullif(all_positives, 0)
        - (cum_customers - cum_positives) / nullif(all_customers - all_positives, 0) as ks_distance
    from $curve
),

ranges as (
    select
        $range_id as range_id,
        sum(positives) as positives,
        sum(customers - positives) as negatives
    from ranked
    group by range_id
),

concordance as (
    select
        positives,
        negatives,
        positives * sum(negatives) over by_range - negatives * sum(positives) over by_range
            as net_pairs
    from ranges
    window by_range as (order by range_id)
),

area as (
    select
        sum(positives + negatives) as customers,
        sum(positives) as positives,
        (sum(net_pairs) + $net_pairs) / nullif(sum(positives) * sum(negatives), 0) as gini
    from concordance
),

peak as (
    select ks_distance as ks, if(ks_distance is null, null, min_score) as ks_score
    from ranked
    order by round(ks_distance, 12) desc, min_score desc
    limit 1
)

select
    area.customers,
    area.positives,
    area.positives / area.customers as response_rate,
    (area.gini + 1) / 2 as auc,
    area.gini,
    peak.ks,
    peak.ks_score,
    top.depth,
    top.cum_gain,
    top.cum_lift,
    top.cum_lift_low,
    top.cum_lift_high
from area
cross join peak
cross join $top as top
