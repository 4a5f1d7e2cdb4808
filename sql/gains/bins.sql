-- One row for each of $bin_count bins over the top $max_depth of the customers: the gains table.
-- A bucket that spans an edge is a tie, and its positives are allocated pro rata.
with ranked as (
    select * from $curve
),

totals as (
    select
        max(cum_customers) as total_customers,
        max(cum_positives) as all_positives,
        max(cum_customers) - max(cum_positives) as all_negatives,
        max(effective_weight) as effective_weight
    from ranked
),

-- With $is_ntile, edges are integers as in NTILE. Otherwise they are fractional.
edges as (
    select
        bin,
        case
            when $is_ntile
                then bin * floor(total_customers / $bin_count)
                + least(bin, total_customers % $bin_count)
            else total_customers * $max_depth * (bin / $bin_count)
        end as high,
        lag(high, 1, 0) over (order by bin) as low
    from totals
    cross join range(1, $bin_count + 1) as numbers(bin)
),

overlapping as (
    select
        edges.*,
        ranked.*,
        (least(cum_customers, high) - greatest(cum_customers - customers, low)) / customers
            as fraction
    from edges
    inner join ranked
        on cum_customers > low + (high - low) * 1e-11
        and cum_customers - customers < high - (high - low) * 1e-11
),

binned as (
    select
        bin,
        high - low as customers,
        high as cum_customers,
        sum(fraction * positives) as positives,
        max(cum_positives - positives * greatest(cum_customers - high, 0) / customers)
            as cum_positives,
        min(min_score) as min_score,
        max(max_score) as max_score,
        sum(fraction * score_sum) / (high - low) as mean_score
    from overlapping
    group by bin, low, high
),

-- 95% margins of a count in a 2 × 2 table with fixed totals and a pseudocount of 2 rows per cell.
margins as (
    select
        *,
        2 * effective_weight as pseudocount,
        1.959964e0 * sqrt(effective_weight / (
            1 / (positives + pseudocount) + 1 / (all_positives - positives + pseudocount)
            + 1 / (customers - positives + pseudocount)
            + 1 / (all_negatives - customers + positives + pseudocount)
        )) as margin,
        1.959964e0 * sqrt(effective_weight / (
            1 / (cum_positives + pseudocount) + 1 / (all_positives - cum_positives + pseudocount)
            + 1 / (cum_customers - cum_positives + pseudocount)
            + 1 / (all_negatives - cum_customers + cum_positives + pseudocount)
        )) as cum_margin,
        nullif(customers / total_customers * all_positives, 0) as expected,
        nullif(cum_customers / total_customers * all_positives, 0) as cum_expected
    from binned
    cross join totals
)

select
    bin,
    customers,
    positives,
    positives / customers as response_rate,
    positives / expected as lift,
    cum_customers,
    cum_positives,
    cum_customers / total_customers as depth,
    cum_positives / nullif(all_positives, 0) as cum_gain,
    cum_positives / cum_expected as cum_lift,
    cum_gain - (cum_customers - cum_positives) / nullif(all_negatives, 0) as ks,
    min_score,
    max_score,
    least(greatest(mean_score, min_score), max_score) as mean_score,
    least(cum_customers / nullif(all_positives, 0), 1) as perfect_gain,
    greatest(positives - margin, customers - all_negatives, 0) / expected as lift_low,
    least(positives + margin, customers, all_positives) / expected as lift_high,
    greatest(cum_positives - cum_margin, cum_customers - all_negatives, 0) / cum_expected
        as cum_lift_low,
    least(cum_positives + cum_margin, cum_customers, all_positives) / cum_expected as cum_lift_high
from margins
order by bin
