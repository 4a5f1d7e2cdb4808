"""The adapter for LightGBM's classifiers and boosters, which parses their text format.

The JSON dump is not used, because it rounds infinite thresholds and nests as deep as the tree.
"""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from leaflift.errors import ModelError
from leaflift.importers.adapter import (
    EstimatorAdapter,
    UnfoldedEnsemble,
    build_code_split,
    decode_bitset,
    expand_binary_predictions,
)
from leaflift.importers.columns import Array, Column
from leaflift.models.tree import Leaf, Node, NumberSplit, Tree
from leaflift.models.validation import check_model_size

_OBJECTIVES = ("binary", "cross_entropy", "multiclass", "multiclassova")
_ZERO = float(np.float32(1e-35))  # LightGBM treats magnitudes up to this as zero
_BELOW_ZERO = math.nextafter(-_ZERO, -math.inf)
_IS_CATEGORY, _DEFAULT_LEFT, _ZERO_IS_MISSING, _NAN_IS_MISSING = 1, 2, 4, 8  # decision_type bits


class LightGBMAdapter(EstimatorAdapter):
    library = "LightGBM"

    def __init__(self, pipeline: Any, estimator: Any) -> None:
        super().__init__(pipeline, estimator)
        self._booster = getattr(estimator, "booster_", estimator)
        # The text stops at the best iteration, as predictions do.
        trees, _, self._parameters = self._booster.model_to_string().partition("\nend of trees\n")
        self._header, *self._tables = map(_parse_fields, trees.split("\nTree="))
        self._objective, *settings = self._header.get("objective", "custom").split()
        self._settings = dict(setting.partition(":")[::2] for setting in settings)
        if self._objective not in _OBJECTIVES:
            raise ModelError(
                f"LightGBM's objective {self._objective} doesn't predict probabilities. Supported "
                f"objectives: {', '.join(_OBJECTIVES)}."
            )
        if any(table.get("is_linear") == "1" for table in self._tables):
            raise ModelError("LightGBM's linear_tree can't be imported: leaves must be constants.")

    def get_classes(self) -> Sequence[Any]:
        if self._booster is self.estimator:
            return range(max(2, int(self._header["num_class"])))
        return super().get_classes()

    def get_input_names(self) -> Sequence[str | int]:
        names: list[str] = self._booster.feature_name()
        return range(len(names)) if names == [f"Column_{i}" for i in range(len(names))] else names

    def predict_probabilities(self, frame: pd.DataFrame) -> Array:
        if self._booster is self.estimator:
            return expand_binary_predictions(self._booster.predict(frame))
        return super().predict_probabilities(frame)

    def read_ensemble(self, columns: list[Column], class_index: int) -> UnfoldedEnsemble:
        node_count = sum(2 * int(table["num_leaves"]) - 1 for table in self._tables)
        check_model_size(len(self._tables), node_count)
        declared = re.search(r"^\[categorical_feature: ([\d,]+)]", self._parameters, re.MULTILINE)
        columns = _encode_columns(
            columns,
            self._header["feature_infos"].split(),
            set(map(int, declared[1].split(","))) if declared else set(),
            self._booster.pandas_categorical or [],
        )
        output_count = int(self._header["num_tree_per_iteration"])
        scale = float(self._settings.get("sigmoid", 1))
        if "average_output" in self._header:  # a random forest
            scale /= len(self._tables) // output_count
        trees = [
            _read_tree(x, columns, scale, i % output_count) for i, x in enumerate(self._tables)
        ]
        if self._objective == "multiclassova":  # one-vs-rest: an independent sigmoid per class
            class_trees = [replace(tree, output=0) for tree in trees[class_index::output_count]]
            return UnfoldedEnsemble(columns, class_trees, "logistic", (0.0,))
        return UnfoldedEnsemble.from_boosting(columns, trees, [0.0] * output_count, class_index)


def _parse_fields(block: str) -> dict[str, str]:
    return dict(line.partition("=")[::2] for line in block.split("\n"))


def _read_tree(table: dict[str, str], columns: list[Column], scale: float, output: int) -> Tree:
    def parse_integers(key: str) -> list[int]:
        return list(map(int, table.get(key, "").split()))

    split_count = int(table["num_leaves"]) - 1
    offsets, words = parse_integers("cat_boundaries"), parse_integers("cat_threshold")
    fields = map(parse_integers, ("split_feature", "decision_type", "left_child", "right_child"))
    rows = zip(map(float, table["threshold"].split()), *fields, strict=True)
    nodes: dict[int, Node] = {}
    for i, (threshold, column_index, decision_type, *children) in enumerate(rows):
        left, right = (child if child >= 0 else split_count + ~child for child in children)
        if decision_type & _IS_CATEGORY:
            codes = decode_bitset(words[offsets[int(threshold)] : offsets[int(threshold) + 1]])
            nodes[i] = build_code_split(column_index, codes, False, left, right)
            continue
        thresholds, missing_left = _convert_threshold(threshold, decision_type)
        nodes[i] = NumberSplit(str(column_index), thresholds, missing_left, left, right)
        if decision_type & _NAN_IS_MISSING:
            columns[column_index].mark_missing()
    for i, value in enumerate(table["leaf_value"].split(), split_count):
        nodes[i] = Leaf(float(value) * scale)
    return Tree(nodes, output)


def _convert_threshold(threshold: float, decision_type: int) -> tuple[tuple[float, ...], bool]:
    """Return a numeric split's thresholds, and whether missing values go left."""
    zero_left, default_left = threshold >= 0, bool(decision_type & _DEFAULT_LEFT)
    if abs(threshold) <= _ZERO:
        threshold = _ZERO if zero_left else _BELOW_ZERO
    if decision_type & _ZERO_IS_MISSING and default_left != zero_left:
        return tuple(sorted({threshold} ^ {_BELOW_ZERO, _ZERO})), default_left
    # A feature that had no missing values in training treats NaN as zero.
    return (threshold,), default_left if decision_type & _NAN_IS_MISSING else zero_left


def _encode_columns(
    columns: list[Column], infos: list[str], declared: set[int], category_lists: list[list[Any]]
) -> list[Column]:
    """Convert categorical columns to codes. `infos` items are `[0:9]`, `-1:2:0` or `none`."""
    categorical = declared | {i for i, info in enumerate(infos) if info[0] not in "[n"}
    indexes = _match_category_lists(columns, infos, categorical, category_lists)
    categories = dict(zip(indexes, category_lists, strict=True))
    encoded = list(columns)
    for i, column in enumerate(columns):
        if i in categories:
            column.raw.representation = "categorical"
            encoded[i] = column.encode_ordinal(categories[i]) if column.is_raw else column
        elif i in categorical and column.is_raw and infos[i] != "none":
            codes = sorted(int(code) for code in _parse_feature_info(infos[i]) if code >= 0)
            encoded[i] = _encode_identity(column, codes)
    return encoded


def _encode_identity(column: Column, codes: list[int]) -> Column:
    return column.encode_categories(codes, [lambda: np.array([*codes, np.nan])])[0]


def _parse_feature_info(info: str) -> list[float]:
    return [] if info == "none" else [float(number) for number in info.strip("[]").split(":")]


def _match_category_lists(
    columns: list[Column], infos: list[str], categorical: set[int], category_lists: list[list[Any]]
) -> tuple[int, ...]:
    """Return the column index of each pandas category list, which LightGBM saves without names.

    Dynamic programming finds the order-preserving matchings that are consistent with the training
    values, and there must be exactly one. An ordered category has a list, but numeric splits.
    """
    list_count = len(category_lists)
    matchings: dict[int, list[tuple[int, ...]]] = {0: [()]}  # by the number of matched lists
    for i, column in enumerate(columns):
        has_labels = list_count > 0 and column.raw.representation == "codes"
        needs_list = has_labels or (i in categorical and list_count >= len(categorical))
        observed = [x for x in _parse_feature_info(infos[i]) if x != -1 or i not in categorical]
        extended: dict[int, list[tuple[int, ...]]] = defaultdict(list)
        for count, prefixes in matchings.items():
            if not needs_list:
                extended[count] += prefixes
            if count < list_count and _is_compatible(column, observed, category_lists[count]):
                extended[count + 1] += [(*prefix, i) for prefix in prefixes]
        matchings = {count: prefixes[:2] for count, prefixes in extended.items()}
    if len(complete := matchings.get(list_count, [])) != 1:
        raise ModelError(
            "LightGBM's model doesn't record which columns its pandas category lists belong to. "
            "Give each such column's categories in order (column.cat.categories) with --labels."
        )
    return complete[0]


def _is_compatible(column: Column, observed: list[float], categories: list[Any]) -> bool:
    if column.raw.representation == "codes":
        return list(column.raw.value_by_label.values()) == categories
    return column.is_raw and all(x.is_integer() and 0 <= x < len(categories) for x in observed)
