-- One row for each sampled move, with the number of moves that it represents. The inclusion
-- probability is proportional to the stake, so that a large account is never missed.
with sized as (
    select
        moves.*,
        greatest(moves.value_before, moves.value_after) as stake,
        totals.customers as campaign_customers,
        totals.stake as campaign_stake,
        greatest($min_size, $share * totals.customers) as sample_size
    from $moves
    inner join $totals on moves.campaign = totals.campaign
),

weighted as (
    select
        *,
        case
            when campaign_customers <= sample_size or sample_size * stake >= campaign_stake then 1e0
            else sample_size * stake / campaign_stake
        end as inclusion
    from sized
    where stake > 0
)

select *, 1e0 / inclusion as weight
from weighted
where case when inclusion = 1 then true else $hash_key < inclusion * $hash_range end
