"""Computes a model's feature importances and leaf statistics."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from leaflift.compiler import build
from leaflift.compiler.fragments import bind_sql
from leaflift.customers.relation import CustomerRelation
from leaflift.models.bins import (
    FeatureBins,
    build_feature_bins,
    compute_leaf_regions,
    iterate_set_bits,
)
from leaflift.models.model import Model
from leaflift.models.rules import format_rule
from leaflift.models.tree import Leaf, Tree
from leaflift.store.reference import HOLDOUT, OUTCOME
from leaflift.training.encoding import Ints

IMPORTANCE_ROWS = 10_000
_LEAF_STATISTICS = """
    select leaf, count(case when not is_holdout then 1 end), count(case when is_holdout then 1 end),
        avg(case when is_holdout then outcome end), avg(case when not is_holdout then outcome end)
    from $scored group by leaf
"""


def compute_importance_rows(
    model: Model, reference: CustomerRelation | None
) -> list[tuple[str, float]]:
    """Return `compute_importances` on a sample of `reference`, as (feature, share) rows."""
    inputs = None
    if reference and model.used_features:
        shuffled = build.select_all(reference.source.copy()).order_by(reference.build_hash_key())
        query = build.select(reference.coerce_features(model), shuffled.limit(IMPORTANCE_ROWS))
        inputs = reference.engine.fetch_frame(query)
    return list(compute_importances(model, inputs).items())


def compute_importances(model: Model, inputs: pd.DataFrame | None) -> dict[str, float]:
    """Return each feature's share of the trees' output variance, in descending order.

    By the law of total variance, a tree's variance is the sum of its splits' between-child
    variances. Without `inputs`, each split is assumed to halve its rows.
    """
    bins = build_feature_bins(model)
    rows = {} if inputs is None else {name: _assign_bins(bins[name], inputs[name]) for name in bins}
    variances: dict[str, float] = defaultdict(float)
    for tree in model.trees:
        weights = _compute_node_weights(tree, bins, rows)
        means: dict[int, float] = {}
        for node_id, node, _ in reversed(list(tree.walk())):
            if isinstance(node, Leaf):
                means[node_id] = node.value
                continue
            left_share = weights[node.left] / (weights[node_id] or 1)
            difference = means[node.left] - means[node.right]
            means[node_id] = means[node.right] + left_share * difference
            variances[node.feature] += weights[node.right] * left_share * difference * difference
    total = sum(variances.values())
    ranked = sorted(bins, key=lambda name: -variances[name])
    return {name: variances[name] / total if total else 1 / len(ranked) for name in ranked}


def _assign_bins(bins: FeatureBins, values: pd.Series) -> Ints:
    codes, distinct = pd.factorize(values)  # a missing value has code -1
    return np.array([*map(bins.find_bin, distinct), bins.missing_bin]).take(np.asarray(codes))


def _compute_node_weights(
    tree: Tree, bins: Mapping[str, FeatureBins], row_bins: Mapping[str, Ints]
) -> dict[int, float]:
    if not row_bins:
        return {node_id: 0.5**depth for node_id, _, depth in tree.walk()}
    rows_by_node = {tree.root: np.arange(len(next(iter(row_bins.values()))))}
    counts: dict[int, float] = {}
    for node_id, node, _ in tree.walk():
        rows = rows_by_node.pop(node_id)
        counts[node_id] = len(rows)
        if not isinstance(node, Leaf):
            is_left = np.zeros(bins[node.feature].missing_bin + 1, bool)
            is_left[list(iterate_set_bits(bins[node.feature].get_left_mask(node)))] = True
            goes_left = is_left[row_bins[node.feature][rows]]
            rows_by_node[node.left], rows_by_node[node.right] = rows[goes_left], rows[~goes_left]
    return counts


def build_leaf_rows(model: Model, reference: CustomerRelation | None) -> list[tuple[Any, ...]]:
    """Return each leaf of a single tree: its id, rule, probability and `_LEAF_STATISTICS`."""
    statistics: dict[int, list[Any]] = {}
    if reference:
        keep = {"outcome": build.column(OUTCOME), "is_holdout": build.column(HOLDOUT)}
        query = bind_sql(
            _LEAF_STATISTICS, scored=reference.score_rows(model, keep, leaf=True).query
        )
        statistics = {leaf: rest for leaf, *rest in reference.engine.fetch_rows(query)}
    was_trained = any(train_rows for train_rows, *_ in statistics.values())
    tree, bins = model.trees[0], build_feature_bins(model)
    regions, rows = compute_leaf_regions(tree, bins), []
    for leaf, probability in tree.get_leaf_values().items():
        train_rows, *rest = statistics.get(leaf, [0, 0 if reference else None, None, None])
        rule = format_rule(regions[leaf], bins)
        rows.append((leaf, rule, probability, train_rows if was_trained else None, *rest))
    return rows
