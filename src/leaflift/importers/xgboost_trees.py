"""The adapter for XGBoost's classifiers and boosters, which parses their JSON format."""

import json
import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from leaflift.errors import ModelError
from leaflift.importers.adapter import (
    MULTI_OUTPUT_MESSAGE,
    EstimatorAdapter,
    UnfoldedEnsemble,
    build_code_split,
    expand_binary_predictions,
    widen_float32_threshold,
)
from leaflift.importers.columns import Array, Column, Transform, bracket_value
from leaflift.models.tree import Leaf, Node, NumberSplit, Tree
from leaflift.models.validation import check_model_size

_BINARY_OBJECTIVES = ("binary:logistic", "reg:logistic")
_MULTICLASS_OBJECTIVES = ("multi:softprob", "multi:softmax")


class XGBoostAdapter(EstimatorAdapter):
    library = "XGBoost"
    tolerance = 1e-6
    accumulator_dtype = np.float32

    def __init__(self, pipeline: Any, estimator: Any, missing: float | None) -> None:
        super().__init__(pipeline, estimator)
        self._is_booster = not hasattr(estimator, "get_booster")
        self._booster = estimator if self._is_booster else estimator.get_booster()
        self._learner = json.loads(self._booster.save_raw("json"))["learner"]
        self._objective = self._learner["objective"]["name"]
        self._parameters = self._learner["learner_model_param"]
        self._missing_hint = missing
        self._check_supported()
        boosting = self._learner["gradient_booster"]
        self._model = boosting.get("gbtree", boosting)["model"]
        # A classifier predicts with the trees up to its best iteration, a Booster with all.
        best_iteration = None if self._is_booster else self._booster.attr("best_iteration")
        end = -1 if best_iteration is None else int(best_iteration) + 1
        self._tree_count = self._model["iteration_indptr"][end]
        dropout = (boosting | self._model).get("weight_drop")  # location varies by version
        self._weights = dropout or [1.0] * self._tree_count

    def _check_supported(self) -> None:
        if self._learner["gradient_booster"]["name"] == "gblinear":
            raise ModelError("XGBoost's gblinear booster has no trees, so it can't be imported.")
        if self._objective not in _BINARY_OBJECTIVES + _MULTICLASS_OBJECTIVES:
            raise ModelError(
                f"XGBoost's objective {self._objective} doesn't predict probabilities. Supported "
                f"objectives: {', '.join(_BINARY_OBJECTIVES + _MULTICLASS_OBJECTIVES)}."
            )
        if int(self._parameters["num_target"]) > 1:
            raise ModelError(MULTI_OUTPUT_MESSAGE)

    def get_classes(self) -> Sequence[Any]:
        return range(max(2, int(self._parameters["num_class"])))

    def get_input_names(self) -> Sequence[str | int]:
        return self._booster.feature_names or range(self._booster.num_features())

    def predict_probabilities(self, frame: pd.DataFrame) -> Array:
        if (marker := self._missing_hint) is not None:
            frame = frame.apply(
                lambda c: c.mask(_is_marker(c, marker)) if c.dtype.kind == "f" else c
            )
        if not self._is_booster:
            return super().predict_probabilities(frame)
        if self._objective != "multi:softmax":
            return expand_binary_predictions(self._booster.inplace_predict(frame))
        odds = np.exp(self._booster.inplace_predict(frame, predict_type="margin").astype(float))
        return np.asarray(odds / odds.sum(axis=1, keepdims=True))

    def read_ensemble(self, columns: list[Column], class_index: int) -> UnfoldedEnsemble:
        tables = self._model["trees"][: self._tree_count]
        check_model_size(len(tables), sum(len(table["left_children"]) for table in tables))
        columns = [self._mask_missing(self._encode_categories(x, i)) for i, x in enumerate(columns)]
        trees = [
            _read_tree(table, columns, weight, output)
            for table, weight, output in zip(
                tables, self._weights, self._model["tree_info"], strict=False
            )
        ]
        base_score = _round_to_float32(json.loads(self._parameters["base_score"]))
        if self._objective in _MULTICLASS_OBJECTIVES:
            bases = np.broadcast_to(base_score, len(self.get_classes())).tolist()
        else:  # a probability, which XGBoost turns into log-odds in float32
            bases = (-np.log(1 / np.array(base_score, np.float32) - 1)).tolist()
        return UnfoldedEnsemble.from_boosting(columns, trees, bases, class_index)

    def _encode_categories(self, column: Column, column_index: int) -> Column:
        if self._learner["feature_types"][column_index : column_index + 1] != ["c"]:
            return column
        raw, encodings = column.raw, self._model.get("cats", {}).get("enc")
        encoding = encodings[column_index] if encodings else {"values": []}
        if values := encoding["values"]:
            raw.representation = "categorical"
        if not column.is_raw:
            return column
        # XGBoost stores character counts as byte offsets, which corrupts non-ASCII labels.
        is_corrupt = "offsets" in encoding and any(not 0 <= byte < 128 for byte in values)
        if is_corrupt or not values:
            defect = "stores corrupt non-ASCII labels" if is_corrupt else "stores no labels"
            raise ModelError(
                f"XGBoost's model {defect} for the category {raw.name!r}. Give them in the order "
                "of their codes (pandas: column.cat.categories) with --labels."
            )
        if "offsets" not in encoding:
            return column.encode_ordinal(values)
        text = bytes(values).decode()
        return column.encode_ordinal([text[i:j] for i, j in pairwise(encoding["offsets"])])

    def _mask_missing(self, column: Column) -> Column:
        """Map the implicit zeros of a sparse matrix, and the `missing` marker, to NaN."""
        if column.is_sparse:
            column = _mask_values(column, lambda x: x == 0, bracket_value(0))
        for marker in (self._missing_hint, getattr(self.estimator, "missing", None)):
            if marker is not None and not math.isnan(marker):
                breakpoints = map(widen_float32_threshold, bracket_value(np.float32(marker)))
                column = _mask_values(column, partial(_is_marker, marker=marker), [*breakpoints])
        return column


def _mask_values(column: Column, is_missing: Transform, breakpoints: Sequence[float]) -> Column:
    return column.apply_numeric_transform(lambda x: np.where(is_missing(x), np.nan, x), breakpoints)


def _is_marker(values: Any, marker: float) -> Any:
    return values.astype(np.float32) == np.float32(marker)


def _round_to_float32(numbers: Any) -> list[float]:
    """Round the JSON's decimals to the float32 values that they represent."""
    return list(np.array(numbers, np.float32, ndmin=1).tolist())


def _read_tree(table: dict[str, Any], columns: list[Column], weight: float, output: int) -> Tree:
    if int(table["tree_param"]["size_leaf_vector"]) > 1:
        raise ModelError("XGBoost's multi_strategy='multi_output_tree' can't be imported.")
    spans = zip(table["categories_segments"], table["categories_sizes"], strict=True)
    codes = {
        node: table["categories"][start : start + size]
        for node, (start, size) in zip(table["categories_nodes"], spans, strict=True)
    }
    fields = ("split_indices", "default_left", "left_children", "right_children")
    values = _round_to_float32(table["split_conditions"])
    rows = zip(values, *(table[field] for field in fields), strict=True)
    nodes: dict[int, Node] = {}
    for i, (value, column_index, missing_left, left, right) in enumerate(rows):
        if left < 0:
            nodes[i] = Leaf(value * weight)
        elif i in codes:
            nodes[i] = build_code_split(column_index, codes[i], not missing_left, right, left)
        else:  # XGBoost tests x < value
            threshold = widen_float32_threshold(math.nextafter(value, -math.inf))
            nodes[i] = NumberSplit(str(column_index), (threshold,), bool(missing_left), left, right)
            if missing_left:  # the default is right unless training had missing values
                columns[column_index].mark_missing()
    return Tree(nodes, output)
