import numpy as np
import pytest

from leaflift.effects.basis import Basis, Binning, Sample
from leaflift.effects.learner import fit_effects
from leaflift.effects.overlap import assign_overlap_bins, fit_overlap
from leaflift.models.tree import Feature
from tests.effects.arrays import build_sample, count_support, find_leaves
from tests.support.worlds import WORLDS


def fit_on_all_features(sample, attribute):
    binnings = map(Binning.fit, sample.features, sample.values.T, strict=True)
    return fit_overlap(sample, Basis(dict(enumerate(binnings))), attribute)


def test_blocks_a_value_only_in_the_segment_that_lacks_it():
    frame = WORLDS["reversal"].draw_training(6000, 0)
    sample = build_sample(frame)
    overlap = fit_on_all_features(sample, "contract")
    is_supported = count_support(overlap, sample.features, sample.values, np.ones(6000)) >= 30
    is_excluded = (frame.line == "fibre") & (frame.tenure <= 8)
    assert is_supported[is_excluded].mean() < 0.05
    assert is_supported[~is_excluded].mean() > 0.95


def test_a_randomized_attribute_has_one_stratum_with_plain_counts():
    frame = WORLDS["randomized"].draw_training(3000, 0)
    overlap = fit_on_all_features(build_sample(frame), "contract")
    expected = [*frame.contract.value_counts(sort=False), 0, 0]
    assert list(overlap.strata.nodes) == [1]
    assert overlap.support[1].tolist() == expected


def test_support_pools_the_leaves_that_the_exported_tree_assigns():
    sample = build_sample(WORLDS["poor_overlap"].draw_training(4000, 0))
    overlap = fit_on_all_features(sample, "contract")
    leaves = find_leaves(overlap.strata, sample.features, sample.values)
    is_biennial = sample.values[:, sample.features.index(overlap.bins.feature)] == 2
    shares = {leaf: is_biennial[leaves == leaf].mean() for leaf in overlap.strata.get_leaf_values()}
    assert len(shares) > 3
    for leaf, share in shares.items():
        pooled = [other for other in shares if shares[other] <= 4 * share]
        assert overlap.support[leaf, 2] == is_biennial[np.isin(leaves, pooled)].sum()


@pytest.mark.parametrize(("fee", "expected"), [(19, False), (45, True), (90, False), (500, False)])
def test_a_number_needs_similar_customers_in_its_new_band(fee, expected):
    frame = WORLDS["additive"].draw_training(4000, 0)
    sample = build_sample(frame)
    typical = sample.values[(frame.line == "mobile") & frame.fee.between(35, 45)]
    overlap = fit_on_all_features(sample, "fee")
    support = count_support(overlap, sample.features, typical, np.full(len(typical), fee))
    assert ((support >= 30) == expected).all()


def test_cells_agree_with_the_model_package():
    values = np.array([1, 2, 2.5, np.nan, 7.0])
    sample = Sample((Feature("x", "number"),), values[:, None], np.array([0, 1, 0, 1, 0.0]))
    bins, probes = fit_on_all_features(sample, "x").bins, np.r_[values, 0, 3, 9]
    assert assign_overlap_bins(bins, probes).tolist() == [bins.find_bin(value) for value in probes]


@pytest.mark.parametrize(("stays", "expected"), [(True, 1508), (False, 0)])
def test_the_outcomes_of_a_rare_value_confirm_or_refute_its_effect(stays, expected):
    """Long contracts cut churn from 70% to 10% among old customers. Eight new ones have one."""
    features = (
        Feature("age", "category", ("old", "new")),
        Feature("long", "category", ("no", "yes")),
    )
    groups = [
        (0, 0, 1500, 0.7),
        (0, 1, 1500, 0.1),
        (1, 0, 1500, 0.7),
        (1, 1, 8, 0 if stays else 0.75),
    ]
    rows = np.array([(*x, (i + 0.5) / n < rate) for *x, n, rate in groups for i in range(n)], float)
    sample = Sample(features, rows[:, :2], rows[:, 2])
    fit = fit_effects(Sample(features, rows[:4500, :2], rows[:4500, 2]))
    new_customer, long_contract = np.array([[1.0, 0]]), np.array([1.0])
    for tested_fit, support in ((None, 8), (fit, expected)):
        overlap = fit_overlap(sample, fit.basis, "long", fit=tested_fit)
        assert count_support(overlap, features, new_customer, long_contract).tolist() == [support]
