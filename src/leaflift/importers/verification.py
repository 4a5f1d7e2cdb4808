"""Compares the probabilities that SQL computes with those of a reference implementation."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sqlglot import exp

from leaflift.compiler import build
from leaflift.compiler.hashing import HASH_RANGE
from leaflift.customers.relation import CustomerRelation
from leaflift.errors import DataError, ModelError
from leaflift.importers.adapter import FLOAT64_TOLERANCE
from leaflift.importers.columns import Array, format_category
from leaflift.importers.comparison import Comparison, compare_with_original, predict_with_numpy
from leaflift.importers.translation import ImportHints, Translation
from leaflift.models.model import Feature, Model
from leaflift.names import find_label


@dataclass(frozen=True)
class Reference:
    """The implementation that the SQL is compared with."""

    name: str
    features: dict[str, Feature]
    compare_scores: Callable[[pd.DataFrame, Array], Comparison]
    is_user_supplied: bool


def create_reference(model: Model, original: Any) -> Reference:
    """Use `original`, a Model or a library's estimator, or else `model` evaluated in NumPy."""
    if original is None or isinstance(original, Model):
        trees = original or model

        def compare_scores(rows: pd.DataFrame, actual: Array) -> Comparison:
            return Comparison(actual, predict_with_numpy(trees, rows), FLOAT64_TOLERANCE)

        name = f"a NumPy walk of the {'stored' if original is None else 'given'} trees"
        return Reference(name, trees.used_features, compare_scores, original is not None)
    translation = Translation(original, model.positive, ImportHints(**model.about.get("hints", {})))
    name = f"{translation.adapter.library}'s {type(translation.adapter.estimator).__name__}"
    features = translation.model.used_features
    return Reference(name, features, partial(compare_with_original, translation), True)


def build_sample_query(
    model: Model, customers: CustomerRelation, reference: Reference, max_rows: int, form: str
) -> exp.Select:
    """Select `key`, `probability` and each reference feature as `raw_i`, for about `max_rows`."""
    columns: dict[str, exp.Expr] = {}
    for i, feature_name in enumerate(reference.features):
        name = customers.require_column(feature_name, "the model")
        # Fetched as text, a DECIMAL converts to the nearest double, as it would from a file.
        is_decimal, column = customers.columns[name].is_type("decimal"), build.column(name)
        columns[f"raw_{i}"] = build.cast(column, "varchar") if is_decimal else column
    columns["key"] = build.column(customers.key)
    if customers.row_count > max_rows:
        max_hash = int(HASH_RANGE * max_rows / customers.row_count)
        customers = customers.filter_rows(
            build.binary(exp.LTE, customers.build_hash_key(), max_hash)
        )
    return customers.score_rows(model, columns, form=form).query


def check_sample(
    sample: pd.DataFrame, customers: CustomerRelation, reference: Reference
) -> Comparison:
    """Compare the result of `build_sample_query` with `reference`, and raise on a mismatch."""
    features = enumerate(reference.features.values())
    columns = {feature.name: _coerce_column(sample[f"raw_{i}"], feature) for i, feature in features}
    rows = pd.DataFrame(columns, index=sample.index)
    comparison = reference.compare_scores(rows, sample["probability"].to_numpy(float))
    if not comparison.row_count:
        raise DataError(f"{customers.name} has no row that {reference.name} can score.")
    if comparison.mismatch_count:
        has_float32 = reference.is_user_supplied and (rows.dtypes == np.float32).any()
        hint = " If it scales float32 columns, import it with --float32." if has_float32 else ""
        raise ModelError(
            f"The SQL disagrees with {reference.name} on {comparison}, for {customers.key} "
            f"{sample['key'][comparison.worst_index]}.{hint}"
        )
    return comparison


def _coerce_column(values: pd.Series, feature: Feature) -> pd.Series:
    """Coerce `values` to the type of `feature`, independently of the compiler's SQL."""
    if feature.kind == "category":
        codes, distinct = pd.factorize(values)
        labels = [
            find_label(text, feature.labels) or text for text in map(format_category, distinct)
        ]
        return pd.Series(np.array([*labels, None], object)[codes], dtype=object)
    if feature.kind == "date":
        timestamps = pd.to_datetime(values, utc=True, errors="coerce", format="ISO8601")
        return (timestamps - pd.Timestamp(0, tz="UTC")).dt.total_seconds() / 86_400
    if values.dtype.kind in "biuf":  # float32 is preserved, because it affects a scaler's rounding
        return values if values.dtype == np.float32 else values.astype(float)
    return values.astype(object).map(_parse_float).astype(float)


def _parse_float(text: object) -> float:
    try:
        return float(str(text))
    except ValueError:
        return np.nan
