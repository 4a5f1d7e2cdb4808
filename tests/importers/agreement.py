"""Seeded customer data, and the assertion that a model's SQL matches the library's scores."""

import math
import warnings

import duckdb
import numpy as np
import pandas as pd

from leaflift import from_estimator
from leaflift.models.tree import NumberSplit

NUMBERS = ["fee", "visits", "balance"]
CATEGORIES = ["plan", "region", "store"]


def generate_customers(count=400, seed=0, with_missing=True):
    """Return a frame with zeros, rare labels and a numeric category, and an outcome of 0 or 1."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "fee": rng.normal(50, 20, count).round(2),
            "visits": rng.poisson(1.5, count).astype(float),
            "balance": rng.normal(0, 1e6, count) * (rng.random(count) < 0.7),
            "plan": rng.choice(["basic", "gold", "it's", "rare"], count, p=[0.5, 0.3, 0.18, 0.02]),
            "region": rng.choice(["north", "south", "east", "west"], count),
            "store": rng.choice([30, 7, 12], count),
        }
    )
    log_odds = (frame.fee - 50) / 15 - frame.visits / 2 + np.sign(frame.balance)
    log_odds += 2 * (frame.plan == "gold") - 2 * frame.region.isin(["east", "west"])
    log_odds += 1.5 * (frame.store == 12)
    for name in ("fee", "visits", "plan") if with_missing else ():
        is_missing = rng.random(count) < 0.12
        frame[name] = frame[name].mask(is_missing)
        log_odds += 2 * is_missing
    return frame, (log_odds + rng.logistic(size=count) > 0.5).astype(int)


def convert_to_categorical(frame, like=None):
    """Convert to categorical dtypes: inferred, or those of `like` with other labels as NaN."""
    if like is None:
        return frame.astype(dict.fromkeys(CATEGORIES, "category"))
    categories = {name: like[name].cat.categories for name in like.select_dtypes("category")}
    return frame.assign(
        **{
            name: pd.Series(
                pd.Categorical.from_codes(labels.get_indexer(frame[name]), dtype=like[name].dtype)
            )
            for name, labels in categories.items()
        }
    )


def add_boundary_rows(model, frame, with_missing=True, with_unseen=True):
    """Extend `frame` with boundary values of every threshold, missing values and new labels."""
    rng = np.random.default_rng(1)
    thresholds = {}
    for tree in model.trees:
        for split in tree.iterate_splits():
            if isinstance(split, NumberSplit):
                thresholds.setdefault(split.feature, {0.0}).update(split.thresholds)
    count = max([300, *(3 * len(values) for values in thresholds.values())])
    rows = frame.sample(count, replace=True, random_state=0).reset_index(drop=True)
    for name, values in thresholds.items():
        neighbors = [(math.nextafter(c, -math.inf), c, math.nextafter(c, math.inf)) for c in values]
        rows[name] = rng.permutation(np.resize(np.clip(neighbors, -1e30, 1e30), count))
    perturbed = rows.head(300).copy()
    for name in perturbed:
        if with_unseen and name in CATEGORIES:
            perturbed[name] = perturbed[name].mask(
                rng.random(300) < 0.2, 99 if name == "store" else "new"
            )
        if with_missing:
            perturbed[name] = perturbed[name].mask(rng.random(300) < 0.2)
    return pd.concat([frame, rows, perturbed], ignore_index=True)


def score_with_sql(model, frame):
    with duckdb.connect(config={"threads": 1}) as connection:
        connection.register("customers", frame)
        return connection.sql(model.to_sql("customers")).fetchnumpy()["probability"]


def assert_agrees(
    fitted,
    frame,
    *,
    predict=None,
    tolerance=1e-9,
    with_missing=True,
    with_unseen=True,
    class_index=1,
    **options,
):
    """Import `fitted`, and compare its SQL with `predict`, by default `predict_proba`."""
    model = from_estimator(fitted, **options)
    rows = add_boundary_rows(model, frame, with_missing, with_unseen)
    with warnings.catch_warnings(action="ignore"):
        expected = predict(rows) if predict else fitted.predict_proba(rows)
    expected = expected if expected.ndim == 1 else expected[:, class_index]
    np.testing.assert_allclose(score_with_sql(model, rows), expected, rtol=0, atol=tolerance)
    return model
