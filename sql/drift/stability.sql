-- One row for each feature, and one for the score: the population stability index.
-- $bin_counts has the reference (expected) and scored (actual) row counts of each variable and bin.
-- Labels that are rare in both would add only noise, so they are pooled into one bin.
with pooled as (
    select
        *,
        sum(expected) over (partition by variable_index) as all_expected,
        sum(actual) over (partition by variable_index) as all_actual,
        case
            when bin like '=%' and expected < 0.01 * all_expected and actual < 0.01 * all_actual
                then 'rare'
            else bin
        end as pooled_bin
    from $bin_counts
),

shares as (
    select
        variable_index,
        attribute,
        is_score,
        pooled_bin,
        sum(actual) as actual,
        sum(expected) / nullif(any_value(all_expected), 0) as expected_share,
        sum(actual) / any_value(all_actual) as actual_share
    from pooled
    group by variable_index, attribute, is_score, pooled_bin
),

-- An empty bin would make the index infinite, so shares are clipped at 0.0001.
terms as (
    select
        *,
        (actual_share - expected_share)
        * ln(greatest(actual_share, 1e-4) / greatest(expected_share, 1e-4)) as term
    from shares
)

select
    attribute,
    is_score,
    sum(term order by pooled_bin) as psi,
    cast(sum(actual) as bigint) as customers,
    cast(sum(if(pooled_bin = 'unseen', actual, 0)) as bigint) as unseen,
    cast(sum(if(pooled_bin = 'missing', actual, 0)) as bigint) as missing,
    sum(if(pooled_bin = 'missing', actual_share, 0)) as missing_rate,
    sum(expected_share * cast(pooled_bin = 'missing' as int)) as reference_missing_rate
from terms
group by variable_index, attribute, is_score
order by is_score desc, variable_index
