from dataclasses import replace

import numpy as np
import pytest
import statsmodels.api as sm
from scipy.special import expit

from leaflift.effects.basis import Sample
from leaflift.effects.export import export_model
from leaflift.effects.learner import fit_effects
from leaflift.effects.overlap import fit_overlap
from leaflift.effects.profit import MoveSample, ProfitEstimator, list_neighbors
from leaflift.models.tree import Feature
from leaflift.models.validation import validate_model
from tests.effects.arrays import predict_model

FEATURES = Feature("risk", "number"), Feature("plan", "category", ("basic", "plus"))
OPTIONS = {"actionable": ["plan"], "goal": "raise"}


def draw_sample(seed, effect, row_count=4000):
    """`plan` is confounded with `risk`."""
    random = np.random.default_rng(seed)
    risk = random.normal(size=row_count).round(1)
    plan = random.random(row_count) < expit(risk)
    outcomes = random.random(row_count) < expit(0.8 * risk + effect * plan - 0.5)
    return Sample(FEATURES, np.c_[risk, plan], outcomes.astype(float))


def build_moves(before, after, cost=0.0, group=0):
    ones = np.ones(len(before))
    return MoveSample(before, after, ones, ones, cost * ones, (group * ones).astype(int), ones)


def build_upgrades(sample, **options):
    risk = sample.values[:, 0]
    return build_moves(np.c_[risk, 0 * risk], np.c_[risk, 0 * risk + 1], **options)


def estimate_profit(fit, sample, moves, candidates, *, actionable, goal, is_chosen_by_fit=True):
    estimator = ProfitEstimator(fit, sample, actionable, goal)
    low, high = estimator.estimate_optimism(candidates, 0) if candidates else (0.0, 0.0)
    no_claims = np.zeros(len(moves.cost)), np.zeros(moves.group.max() + 1)
    return estimator.estimate_profit(moves, *no_claims, (low, low if is_chosen_by_fit else high))


def detect_effects(fit, sample, actionable):
    return ProfitEstimator(fit, sample, actionable, "raise").has_effects


@pytest.fixture(scope="module")
def fitted():
    sample = draw_sample(0, 0.7)
    return fit_effects(sample), sample


def test_estimate_and_interval_match_the_marginal_effect_of_statsmodels(fitted):
    fit, sample = fitted
    total = estimate_profit(fit, sample, build_upgrades(sample), None, **OPTIONS).total
    regression = sm.Logit(sample.outcomes, sm.add_constant(sample.values)).fit(disp=0)
    expected = regression.get_margeff(dummy=True)
    low, high = 4000 * expected.conf_int(alpha=0.1)[1]
    assert total.profit == pytest.approx(4000 * expected.margeff[1], rel=0.02)
    assert total.high - total.low == pytest.approx(high - low, rel=0.05)
    assert total.agreement > 0.99


def test_correction_repairs_a_wrong_outcome_model(fitted):
    fit, sample = fitted
    is_plan = [any(factor.feature == 1 for factor in term) for term in fit.terms]
    wrong = replace(fit, coefficients=np.where(is_plan, 0.3, 1) * fit.coefficients)
    expected, actual = (
        estimate_profit(x, sample, build_upgrades(sample), None, **OPTIONS) for x in (fit, wrong)
    )
    assert actual.model_profit < 0.4 * expected.model_profit
    assert actual.total.profit == pytest.approx(expected.total.profit, rel=0.05)


def test_campaigns_sum_to_the_total_and_weights_scale_it(fitted):
    fit, sample = fitted
    is_costly = sample.values[:, 0] > 0
    moves = build_upgrades(sample, cost=0.5 * is_costly, group=is_costly)
    candidates = replace(moves, group=np.arange(4000))
    estimates = estimate_profit(fit, sample, moves, candidates, **OPTIONS)
    cheap, costly = estimates.campaigns
    assert cheap.profit + costly.profit == pytest.approx(estimates.total.profit)
    assert costly.agreement < 0.01 < 0.99 < cheap.agreement
    weighted = estimate_profit(
        fit, sample, replace(moves, weight=3 * moves.weight), None, **OPTIONS
    )
    assert weighted.total.profit == pytest.approx(3 * estimates.total.profit, rel=1e-3)
    assert weighted.total.high - weighted.total.low > 3 * (
        estimates.total.high - estimates.total.low
    )


def test_lowering_the_outcome_negates_the_gross_profit(fitted):
    fit, sample = fitted
    raised, lowered = (
        estimate_profit(fit, sample, build_upgrades(sample), None, actionable=["plan"], goal=goal)
        for goal in ("raise", "lower")
    )
    assert lowered.total.high == pytest.approx(-raised.total.low, rel=1e-4)


def test_optimism_removes_the_winners_curse():
    """Twelve plans are equally good, so whichever looks best is overestimated."""
    features = (Feature("plan", "category", tuple("abcdefghijklm")),)
    plans, uncorrected, corrected = np.arange(13.0)[:, None], [], []
    candidates = build_moves(0 * plans[1:], plans[1:])
    for seed in range(30):
        random = np.random.default_rng(seed)
        values = np.maximum(random.integers(-12, 13, (2400, 1)), 0).astype(float)
        outcomes = random.random(2400) < np.where(values[:, 0] > 0, 0.5, 0.3)
        sample = Sample(features, values, outcomes.astype(float))
        fit = fit_effects(sample)
        best = plans[[fit.predict_probability(plans).argmax()]]
        estimates = estimate_profit(
            fit, sample, build_moves(plans[:1], best), candidates, **OPTIONS
        )
        corrected.append(estimates.total.profit - 0.2)
        uncorrected.append(estimates.model_profit + estimates.correction - 0.2)
    assert np.mean(uncorrected) > 0.06
    assert abs(np.mean(corrected)) < 0.025


def test_another_models_moves_get_a_lower_estimate_and_a_wider_interval(fitted):
    fit, sample = fitted
    moves = build_upgrades(sample, cost=0.12)
    candidates = replace(moves, group=np.arange(4000))
    own, other = (
        estimate_profit(fit, sample, moves, candidates, is_chosen_by_fit=x, **OPTIONS).total
        for x in (True, False)
    )
    assert other.profit < own.profit
    assert other.high - other.low > own.high - own.low


@pytest.mark.parametrize("seed", range(5))
def test_a_confounded_attribute_without_effect_claims_nothing(seed):
    sample = draw_sample(seed, 0.0)
    fit = fit_effects(sample)
    assert not detect_effects(fit, sample, ["plan"])
    assert detect_effects(fit, sample, ["risk"])
    estimates = estimate_profit(fit, sample, build_upgrades(sample), None, **OPTIONS)
    assert estimates.total.profit <= 0


def test_detects_an_effect_that_averages_to_zero():
    random = np.random.default_rng(0)
    values = np.c_[random.normal(size=4000), random.integers(0, 2, 4000)]
    outcomes = random.random(4000) < expit(0.7 * np.sign(values[:, 0]) * values[:, 1])
    sample = Sample(FEATURES, values, outcomes.astype(float))
    assert detect_effects(fit_effects(sample), sample, ["plan"])


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.filterwarnings("error")
def test_irregular_samples_give_valid_trees_and_finite_estimates(seed):
    """Few rows, rare and missing labels, constant columns, and outcomes that a column separates."""
    random = np.random.default_rng(seed)
    row_count, features, columns = random.choice([4, 30, 600]), [], []
    for index, level_count in enumerate(random.choice([1, 2, 3, 300], 4)):
        labels = tuple(map(str, range(level_count))) if random.random() < 0.6 else ()
        features.append(Feature(f"x{index}", "category" if labels else "number", labels))
        is_missing = random.random(row_count) < random.choice([0, 0, 0.3, 1])
        columns.append(np.where(is_missing, np.nan, random.integers(level_count, size=row_count)))
    values = np.array(columns).T
    outcomes = (
        (values[:, 0] > 0) & (values[:, 1] != 0) if seed % 2 else random.random(row_count) < 0.1
    )
    sample = Sample(tuple(features), values, np.r_[0.0, 1.0, outcomes[2:]])
    fit = fit_effects(sample)
    model = validate_model(export_model(fit, features))
    assert predict_model(model, values) == pytest.approx(fit.predict_probability(values), abs=0.03)
    validate_model(replace(model, trees=(fit_overlap(sample, fit.basis, "x0").strata,)))
    moves = build_moves(values, np.c_[np.zeros(row_count), values[:, 1:]])
    candidates = replace(moves, group=np.arange(row_count))
    total = estimate_profit(fit, sample, moves, candidates, actionable=["x0"], goal="lower").total
    assert -np.inf < total.low <= total.profit <= total.high < np.inf


def test_exact_claims_remove_the_sampling_error(fitted):
    fit, sample = fitted
    estimator, moves = ProfitEstimator(fit, sample, ["plan"], "raise"), build_upgrades(sample)
    claims = fit.predict_probability(moves.after) - fit.predict_probability(moves.before)
    few = replace(build_moves(moves.before[:40], moves.after[:40]), weight=np.full(40, 100.0))
    expected = estimator.estimate_profit(moves, claims, claims.sum(keepdims=True))
    actual = estimator.estimate_profit(few, claims[:40], claims.sum(keepdims=True))
    assert actual.model_profit == pytest.approx(claims.sum(), rel=1e-4)
    widths = [x.total.high - x.total.low for x in (actual, expected)]
    assert widths[0] == pytest.approx(widths[1], rel=0.1)


def test_repeating_each_customer_does_not_narrow_the_interval(fitted):
    _, sample = fitted
    rows = np.arange(4000).repeat(3)
    repeated = Sample(FEATURES, sample.values[rows], sample.outcomes[rows], clusters=rows)
    expected, actual = (
        estimate_profit(fit_effects(x), x, build_upgrades(sample), None, **OPTIONS).total
        for x in (sample, repeated)
    )
    assert actual.high - actual.low == pytest.approx(expected.high - expected.low, rel=0.02)


def test_neighbors_differ_in_one_feature_from_the_current_move():
    current = build_moves(
        np.array([[5.0, 0], [5, 1]]), np.array([[4.0, 0], [5, 1]]), cost=np.array([2, 0])
    )
    chosen = build_moves(np.array([[5.0, 0]]), np.array([[3.0, 1]]))
    costs = np.array([[2.0, 0], [0, 0]]), np.array([[4.0, 7]])
    moves = list_neighbors(current, costs[0], chosen, costs[1], FEATURES, [0, 1], None)
    actual = set(map(tuple, np.c_[moves.group, moves.after, moves.cost].tolist()))
    assert actual == {(0, 4, 0, 2), (0, 3, 0, 4), (0, 4, 1, 9), (1, 3, 1, 4)}
