import lightgbm
import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler

from leaflift import from_estimator
from leaflift.errors import ModelError
from leaflift.importers.files import read_model_file
from tests.importers.agreement import (
    CATEGORIES,
    NUMBERS,
    assert_agrees,
    convert_to_categorical,
    generate_customers,
)

FRAME, OUTCOME = generate_customers()
BASE_SETTINGS = {
    "n_estimators": 6,
    "num_leaves": 8,
    "min_data_per_group": 5,
    "n_jobs": 1,
    "verbose": -1,
}


def create_classifier(**settings):
    return lightgbm.LGBMClassifier(**BASE_SETTINGS | settings)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"zero_as_missing": True},
        {"use_missing": False},
        {"sigmoid": 0.4, "is_unbalance": True},
        {"objective": "cross_entropy"},
        {"boosting_type": "dart", "drop_rate": 0.5, "skip_drop": 0},
        {"boosting_type": "rf", "subsample": 0.6, "subsample_freq": 1},
        {"min_child_samples": 10_000},
    ],
    ids=["NaN", "zero", "none", "sigmoid", "entropy", "dart", "forest", "single leaf"],
)
def test_sql_matches_lightgbm(settings):
    assert_agrees(create_classifier(**settings).fit(FRAME[NUMBERS], OUTCOME), FRAME[NUMBERS])


def test_infinite_threshold_separates_missing_values():
    frame = pd.DataFrame({"x": np.resize([1.0, 2.0, np.nan], 90)})
    model = assert_agrees(create_classifier().fit(frame, frame.x.isna()), frame)
    assert next(model.trees[0].iterate_splits()).thresholds == ()


@pytest.mark.parametrize("objective", ["multiclass", "multiclassova"])
def test_multiclass_objectives(objective):
    outcome = np.array(["a", "b", "c"])[OUTCOME + (FRAME.region == "north")]
    fitted = create_classifier(objective=objective).fit(FRAME[NUMBERS], outcome)
    assert_agrees(fitted, FRAME[NUMBERS], positive="c", class_index=2)


def test_early_stopping():
    validation, validation_outcome = generate_customers(seed=1)
    rows = lightgbm.Dataset(FRAME[NUMBERS], OUTCOME)
    booster = lightgbm.train(
        {"objective": "binary", "learning_rate": 1, "verbose": -1, "num_threads": 1},
        rows,
        valid_sets=[rows.create_valid(validation[NUMBERS], validation_outcome)],
        callbacks=[lightgbm.early_stopping(3, verbose=False)],
        keep_training_booster=True,
    )
    model = assert_agrees(booster, FRAME[NUMBERS], predict=booster.predict)
    assert len(model.trees) == booster.best_iteration < booster.num_trees()


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_model_file_with_reordered_and_ordered_categories(tmp_path, line_end):
    training = convert_to_categorical(FRAME)
    training["region"] = training.region.cat.reorder_categories(["west", "north", "south", "east"])
    training["store"] = training.store.cat.as_ordered()
    booster = create_classifier().fit(training, OUTCOME).booster_
    (tmp_path / "model.txt").write_text(booster.model_to_string(), newline=line_end)
    loaded = read_model_file(tmp_path / "model.txt", trust_pickle=False)
    model = assert_agrees(
        loaded, FRAME, predict=lambda r: booster.predict(convert_to_categorical(r, training))
    )
    assert model.used_features["region"].labels == ("west", "north", "south", "east")


def test_ambiguous_ordered_category_requires_labels():
    frame = FRAME[["store"]].assign(flag=(FRAME.fee > 50) * 1.0)
    training = frame.assign(store=pd.Categorical(frame.store, ordered=True))
    fitted = create_classifier().fit(training, OUTCOME)
    with pytest.raises(ModelError, match="--labels"):
        from_estimator(fitted)
    labels = {"store": [7, 12, 30]}
    assert_agrees(
        fitted,
        frame,
        predict=lambda r: fitted.predict_proba(convert_to_categorical(r, training)),
        labels=labels,
    )


def test_integers_declared_as_categories():
    frame = FRAME[["fee", "store"]]
    model = assert_agrees(
        create_classifier().fit(frame, OUTCOME, categorical_feature=["store"]), frame
    )
    assert model.used_features["store"].labels == ("7", "12", "30")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_pipelines():
    ordinal = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
    for encoder, declared in [(ordinal, [0, 1, 2]), (OneHotEncoder(handle_unknown="ignore"), [])]:
        step = make_column_transformer(
            (encoder, CATEGORIES), remainder=StandardScaler(), sparse_threshold=1
        )
        pipeline = make_pipeline(step, create_classifier(zero_as_missing=not declared))
        pipeline.fit(FRAME, OUTCOME, lgbmclassifier__categorical_feature=declared)
        assert_agrees(pipeline, FRAME)


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (create_classifier(linear_tree=True), "linear_tree"),
        (lightgbm.LGBMRegressor(**BASE_SETTINGS), "regression"),
    ],
)
def test_unsupported_models_are_rejected_by_name(estimator, message):
    with pytest.raises(ModelError, match=message):
        from_estimator(estimator.fit(FRAME[NUMBERS], OUTCOME).booster_)
