import json

import duckdb
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit, logit
from scipy.stats import norm
from sklearn.linear_model import ARDRegression, LogisticRegression

from leaflift.effects.basis import Sample
from leaflift.effects.export import TOLERANCE, export_model
from leaflift.effects.learner import EffectFit, fit_effects
from leaflift.effects.posterior import (
    SLAB_VARIANCES,
    SLAB_WEIGHTS,
    Quadratic,
    estimate_variances,
    solve_posterior,
)
from leaflift.models.tree import Feature
from leaflift.models.validation import validate_model
from tests.effects.arrays import build_sample, predict_model
from tests.support.worlds import WORLDS

NO_CANDIDATES = np.zeros(0), 0


def draw_sample(values, logits, random):
    features = tuple(Feature(f"x{index}", "number") for index in range(values.shape[1]))
    return Sample(features, values, (random.random(len(values)) < expit(logits)).astype(float))


def list_feature_sets(fit, min_coefficient=0.15):
    pairs = zip(fit.terms, fit.coefficients, strict=True)
    return {tuple(f.feature for f in term) for term, x in pairs if abs(x) > min_coefficient}


@pytest.fixture(scope="module")
def regression():
    random = np.random.default_rng(0)
    values = random.normal(size=(5000, 3))
    sample = draw_sample(values, values @ [1, -0.5, 0] - 1, random)
    return sample, sm.add_constant(values).T.astype(np.float32)


@pytest.fixture(scope="module")
def interacting():
    sample = build_sample(WORLDS["interacting"].draw_training(6000, 0))
    sample.values[::40, 2] = np.nan  # a category with missing values
    return sample, fit_effects(sample)


def test_score_and_information_match_statsmodels(regression):
    sample, design = regression
    coefficients = np.array([-0.5, 0.3, 0.2, -0.1])
    quadratic = Quadratic.expand(design, coefficients, sample)
    expected = sm.Logit(sample.outcomes, design.T.astype(float))
    assert quadratic.score == pytest.approx(expected.score(coefficients), rel=1e-5)
    assert quadratic.information == pytest.approx(-expected.hessian(coefficients), rel=1e-4)


def test_newton_steps_reach_the_ridge_solution_of_scikit_learn(regression):
    sample, design = regression
    coefficients = np.zeros(4)
    for _ in range(6):
        quadratic = Quadratic.expand(design, coefficients, sample)
        (coefficients,), _ = solve_posterior(
            quadratic.information, quadratic.target[None], np.full(4, 0.01), *NO_CANDIDATES
        )
    expected = LogisticRegression(
        alpha=100, fit_intercept=False, solver="newton-cholesky", tol=1e-8
    )
    expected.fit(design.T.astype(float), sample.outcomes)
    assert coefficients == pytest.approx(expected.coef_[0], abs=1e-5)


def test_prior_variances_match_automatic_relevance_determination():
    random = np.random.default_rng(0)
    design = sm.add_constant(random.normal(size=(2000, 3)))
    response = design @ [0, 1, -0.3, 0.1] + random.normal(size=2000)
    expected = ARDRegression().fit(design[:, 1:], response)
    information, target = expected.alpha_ * design.T @ design, expected.alpha_ * design.T @ response
    variances = estimate_variances(information, target, np.arange(4), np.ones(4), np.zeros(4))
    assert variances[1:] == pytest.approx(1 / expected.lambda_, rel=0.02)


def test_one_single_effect_has_the_exact_posterior():
    precisions, estimates, odds = np.array([1, 50, 80.0]), np.array([0, 0.4, -0.3]), [0.1, 0.02]
    (coefficients,), (inclusion,) = solve_posterior(
        np.diag(precisions), (precisions * estimates)[None], np.ones(1), np.array(odds), 1
    )
    grid = np.linspace(-4, 4, 8001)  # numerical integration over the coefficient
    slab = norm.pdf(grid[:, None], scale=np.sqrt(SLAB_VARIANCES)) @ SLAB_WEIGHTS
    likelihoods = norm.pdf(grid[:, None], estimates[1:], precisions[1:] ** -0.5)
    masses = 0.001 * slab[:, None] * odds * likelihoods / likelihoods[4000]
    assert inclusion == pytest.approx(masses.sum(axis=0) / (1 + masses.sum()))
    assert coefficients[1:] == pytest.approx(grid @ masses / (1 + masses.sum()))


def test_linear_data_gives_the_logistic_regression(regression):
    sample, design = regression
    fit = fit_effects(sample)
    expected = sm.Logit(sample.outcomes, design.T.astype(float)).fit(disp=0).predict()
    assert np.abs(fit.predict_probability(sample.values) - expected).mean() < 0.01
    assert list_feature_sets(fit) == {(), (0,), (1,)}


def test_finds_a_curve_a_step_and_a_three_way_interaction():
    random = np.random.default_rng(1)
    values = np.c_[random.uniform(-1, 1, (8000, 3)), random.integers(0, 2, (8000, 2))]
    curve, step, third, first_flag, second_flag = values.T
    logits = 1.5 * curve**2 - (step > 0.33) + 2 * (third > 0.1) * first_flag * second_flag - 0.5
    fit = fit_effects(draw_sample(values, logits, random))
    assert np.abs(fit.predict_probability(values) - expit(logits)).mean() < 0.02
    assert (2, 3, 4) in list_feature_sets(fit)


def test_weights_undo_sampling_by_outcome(regression):
    sample, _ = regression
    is_kept = (sample.outcomes == 1) | (np.arange(5000) % 3 == 0)
    outcomes = sample.outcomes[is_kept]
    fit = fit_effects(
        Sample(sample.features, sample.values[is_kept], outcomes, 3000 - 2000 * outcomes)
    )
    expected = expit(sample.values @ [1, -0.5, 0] - 1)
    assert np.abs(fit.predict_probability(sample.values) - expected).mean() < 0.025


def test_screening_keeps_the_features_that_matter():
    random = np.random.default_rng(2)
    values = random.normal(size=(1500, 60))
    fit = fit_effects(draw_sample(values, values[:, 7] - 0.7 * values[:, 55], random))
    assert {7, 55} <= fit.basis.binnings.keys()
    assert len(fit.basis.binnings) < 60


@pytest.mark.parametrize(
    "column",
    [
        [1.0] * 40,
        [np.nan] * 40,
        [np.nan] * 20 + [3.0] * 20,
        [0.0] * 20 + [1.0] * 20,  # separates the outcomes
        [-np.inf, *range(38), np.inf],
        [-1e308, *range(38), 1e308],
        [1.0] * 20 + [np.nextafter(1, 2)] * 20,
        [0.0, 1.0],
    ],
)
@pytest.mark.filterwarnings("error")
def test_degenerate_numbers_give_a_valid_model(column):
    values, features = np.array(column, float)[:, None], (Feature("x", "number"),)
    fit = fit_effects(Sample(features, values, np.repeat([0.0, 1.0], len(column) // 2)))
    fine = predict_model(validate_model(export_model(fit, features, max_bins=256)), values)
    assert fine == pytest.approx(fit.predict_probability(values), abs=0.01)
    probabilities = predict_model(validate_model(export_model(fit, features)), values)
    assert probabilities == pytest.approx(fit.predict_probability(values), abs=0.05)
    assert probabilities.mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(
    ("outcomes", "weights", "message"),
    [([0, 0], None, "both 0 and 1"), ([0, 1], [1, 0], "positive"), ([0, 1, 1], None, "shape")],
)
def test_invalid_samples_are_rejected(outcomes, weights, message):
    weights = weights and np.array(weights)
    with pytest.raises(ValueError, match=message):
        Sample((Feature("x", "number"),), np.zeros((2, 1)), np.array(outcomes), weights)


def test_fit_is_deterministic_and_survives_json(interacting):
    sample, fit = interacting
    text = json.dumps(fit.to_document(), allow_nan=False)
    assert json.dumps(fit_effects(sample).to_document()) == text
    restored = EffectFit.from_document(json.loads(text))
    assert restored.basis == fit.basis
    assert (
        restored.predict_probability(sample.values) == fit.predict_probability(sample.values)
    ).all()


def draw_irregular_values(sample):
    """Includes missing values, unseen labels, and numbers outside the training range."""
    random, values = np.random.default_rng(0), sample.values[:1500].copy()
    is_category = [feature.kind == "category" for feature in sample.features]
    values = np.where(random.random(values.shape) < 0.05, np.where(is_category, -1, 1e6), values)
    return np.where(random.random(values.shape) < 0.05, np.nan, values)


def test_export_without_tolerance_is_exact(interacting):
    sample, fit = interacting
    model = export_model(fit, sample.features, 0, 10**6, max_bins=256)
    values = draw_irregular_values(sample)
    assert predict_model(model, values) == pytest.approx(fit.predict_probability(values), abs=1e-6)


def test_export_limits_the_thresholds_of_a_smooth_effect():
    random, features = np.random.default_rng(0), (Feature("x", "number"),)
    values = random.uniform(-2, 2, (5000, 1))
    fit = fit_effects(Sample(features, values, 1.0 * (random.logistic(size=5000) < values[:, 0])))
    model = export_model(fit, features)
    assert 16 < sum(len(tree.get_leaf_values()) for tree in model.trees) <= 36  # with steps
    assert predict_model(model, values) == pytest.approx(fit.predict_probability(values), abs=0.02)


def test_exported_sql_is_small_and_within_tolerance(interacting):
    sample, fit = interacting
    model, values = (
        validate_model(export_model(fit, sample.features, max_bins=256)),
        draw_irregular_values(sample),
    )
    frame = pd.DataFrame(values, columns=[feature.name for feature in sample.features])
    for feature in sample.features:
        if feature.labels:
            labels = {-1: "unseen"} | dict(enumerate(feature.labels))
            frame[feature.name] = frame[feature.name].map(labels)
    with duckdb.connect(config={"threads": 1}) as connection:
        connection.register("customers", frame)
        actual = connection.sql(model.to_sql("customers")).df()["probability"].to_numpy()
    assert actual == pytest.approx(predict_model(model, values))
    feature_counts = [
        len({split.feature for split in tree.iterate_splits()}) for tree in model.trees
    ]
    errors = np.abs(logit(actual) - logit(fit.predict_probability(values)))
    assert errors.max() < TOLERANCE * sum(feature_counts)
    assert max(feature_counts) <= 3


def test_export_keeps_to_the_node_limit(interacting):
    sample, fit = interacting
    model = export_model(fit, sample.features, max_nodes=400)
    assert sum(len(tree.nodes) for tree in model.trees) <= 400
    errors = predict_model(model, sample.values) - fit.predict_probability(sample.values)
    assert np.abs(errors).mean() < 0.02
