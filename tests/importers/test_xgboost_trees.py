import json

import numpy as np
import pandas as pd
import pytest
import xgboost
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    MaxAbsScaler,
    MinMaxScaler,
    OneHotEncoder,
    OrdinalEncoder,
    RobustScaler,
    StandardScaler,
)

from leaflift import from_estimator
from leaflift.errors import ModelError
from leaflift.importers.files import read_model_file
from tests.importers import agreement
from tests.importers.agreement import (
    CATEGORIES,
    NUMBERS,
    convert_to_categorical,
    generate_customers,
)

FRAME, OUTCOME = generate_customers()


def create_classifier(**settings):
    return xgboost.XGBClassifier(**{"n_estimators": 6, "max_depth": 3, "n_jobs": 1} | settings)


def assert_agrees(*arguments, **options):
    return agreement.assert_agrees(*arguments, tolerance=1e-6, **options)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"base_score": 0.03, "scale_pos_weight": 4},
        {"objective": "reg:logistic", "tree_method": "exact", "gamma": 8},
        {"booster": "dart", "rate_drop": 0.5},
        {"num_parallel_tree": 3, "subsample": 0.6},
        {"missing": 2},
        {"min_child_weight": 10_000},
    ],
    ids=["plain", "base score", "pruned", "dart", "forest", "missing", "single leaves"],
)
def test_sql_matches_xgboost(settings):
    assert_agrees(create_classifier(**settings).fit(FRAME[NUMBERS], OUTCOME), FRAME[NUMBERS])


@pytest.mark.parametrize("objective", ["multi:softprob", "multi:softmax"])
def test_multiclass_objectives(objective):
    fitted = create_classifier(objective=objective, num_class=3)
    fitted.fit(FRAME[NUMBERS], OUTCOME + (FRAME.region == "north"))
    options = {"classes": ["low", "mid", "high"], "positive": "high", "class_index": 2}
    assert_agrees(fitted, FRAME[NUMBERS], **options)
    assert_agrees(fitted.get_booster(), FRAME[NUMBERS], predict=fitted.predict_proba, **options)


@pytest.mark.parametrize("one_hot_limit", [1, 10])
def test_categories_in_any_order(one_hot_limit):
    training = convert_to_categorical(FRAME)
    training["region"] = training.region.cat.reorder_categories(["west", "north", "south", "east"])
    fitted = create_classifier(enable_categorical=True, max_cat_to_onehot=one_hot_limit)
    fitted.fit(training, OUTCOME)
    assert_agrees(
        fitted,
        FRAME,
        predict=lambda rows: fitted.predict_proba(convert_to_categorical(rows, training)),
    )


def test_non_ascii_categories_require_labels():
    frame = FRAME.replace({"region": {"east": "Zürich"}})
    training = convert_to_categorical(frame)
    fitted = create_classifier(enable_categorical=True).fit(training, OUTCOME)
    with pytest.raises(ModelError, match=r"'region'.*--labels"):
        from_estimator(fitted)
    assert_agrees(
        fitted,
        frame,
        predict=lambda rows: fitted.predict_proba(convert_to_categorical(rows, training)),
        labels={"region": training.region.cat.categories},
    )


def test_categories_from_an_encoder():
    encoder = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=np.nan)
    step = make_column_transformer((encoder, CATEGORIES), remainder="passthrough")
    estimator = create_classifier(enable_categorical=True, feature_types=["c"] * 3 + ["q"] * 3)
    assert_agrees(make_pipeline(step, estimator).fit(FRAME, OUTCOME), FRAME)


@pytest.mark.parametrize("sparse_threshold", [0, 1])
def test_zeros_of_a_sparse_pipeline_are_missing(sparse_threshold):
    step = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), CATEGORIES),
        (StandardScaler(), ["fee"]),
        remainder="passthrough",
        sparse_threshold=sparse_threshold,
    )
    assert_agrees(
        make_pipeline(step, create_classifier(n_estimators=12)).fit(FRAME, OUTCOME), FRAME
    )


@pytest.mark.parametrize(
    ("steps", "needs_hint"),
    [
        ([StandardScaler()], True),
        ([SimpleImputer(), StandardScaler()], False),
        ([RobustScaler(), StandardScaler()], False),
        ([MinMaxScaler((0.1, 0.7), clip=True)], False),
        ([MaxAbsScaler()], False),
    ],
)
def test_scalers_fitted_on_float32_keep_their_rounding(steps, needs_hint):
    rows = FRAME[NUMBERS].astype(np.float32)
    pipeline = make_pipeline(*steps, create_classifier()).fit(rows, OUTCOME)
    assert_agrees(
        pipeline,
        rows,
        predict=lambda r: pipeline.predict_proba(r.astype(np.float32)),
        float32=needs_hint,
    )


def test_missing_option_treats_sparse_zeros_as_missing():
    def to_sparse(rows):
        return sparse.csr_matrix(rows.to_numpy(np.float32))

    fitted = create_classifier().fit(to_sparse(FRAME[NUMBERS]), OUTCOME)
    options = {"features": NUMBERS, "missing": 0}
    assert_agrees(
        fitted, FRAME[NUMBERS], predict=lambda r: fitted.predict_proba(to_sparse(r)), **options
    )


@pytest.mark.parametrize("suffix", ["json", "ubj"])
def test_early_stopping_depends_on_the_class_that_saved_the_file(tmp_path, suffix):
    rows, (validation, validation_outcome) = FRAME[NUMBERS], generate_customers(seed=1)
    fitted = create_classifier(n_estimators=50, learning_rate=1, early_stopping_rounds=3)
    fitted.fit(rows, OUTCOME, eval_set=[(validation[NUMBERS], validation_outcome)], verbose=False)
    booster, path = fitted.get_booster(), tmp_path / f"model.{suffix}"
    best_tree_count = fitted.best_iteration + 1
    assert len(assert_agrees(fitted, rows).trees) == best_tree_count
    for saver, predict, trees in [
        (fitted, fitted.predict_proba, best_tree_count),
        (booster, booster.inplace_predict, best_tree_count + 3),
    ]:
        saver.save_model(path)
        assert (
            len(assert_agrees(read_model_file(path, False), rows, predict=predict).trees) == trees
        )


def create_mutated_booster(mutate):
    """Return a booster whose JSON trees were modified in place by `mutate`."""
    document = json.loads(
        create_classifier().fit(FRAME[NUMBERS], OUTCOME).get_booster().save_raw("json")
    )
    mutate(document["learner"]["gradient_booster"]["model"]["trees"])
    return xgboost.Booster(model_file=bytearray(json.dumps(document), "ascii"))


def test_float32_accumulation_error_is_tolerated():
    def add_cancelling_offsets(trees):  # causes the rounding error of thousands of trees
        for tree, offset in [(trees[0], 500), (trees[-1], -500)]:
            is_leaf = np.array(tree["left_children"]) < 0
            tree["split_conditions"] = list(tree["split_conditions"] + offset * is_leaf)

    assert (
        1e-6
        < from_estimator(create_mutated_booster(add_cancelling_offsets)).about["largest_difference"]
        < 1e-4
    )


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [("left_children", 0, "a cycle"), ("split_indices", 77, "corrupt")],
)
def test_corrupt_tree_is_rejected(field, value, message):
    def corrupt_tree(trees):
        trees[0][field][1] = value

    with pytest.raises(ModelError, match=message):
        from_estimator(create_mutated_booster(corrupt_tree))


def test_2000_trees():
    frame = pd.DataFrame({"x": np.arange(40.0)})
    fitted = create_classifier(
        n_estimators=2000, max_depth=1, learning_rate=0.01, min_child_weight=0
    )
    assert len(assert_agrees(fitted.fit(frame, frame.x % 9 < 4), frame).trees) == 2000


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (xgboost.XGBClassifier(n_estimators=1, booster="gblinear"), "gblinear"),
        (create_classifier(objective="binary:hinge"), "binary:hinge"),
        (xgboost.XGBRegressor(n_estimators=1), "XGBRegressor"),
    ],
)
def test_unsupported_models_are_rejected_by_name(estimator, message):
    with pytest.raises(ModelError, match=message):
        from_estimator(estimator.fit(FRAME[NUMBERS], OUTCOME))
