"""Evaluates trees on a matrix laid out as `Sample.values`, from the definition of their splits."""

import numpy as np
from scipy.special import expit

from leaflift.effects.basis import Sample
from leaflift.effects.overlap import assign_overlap_bins
from leaflift.models.tree import Feature, Leaf, NumberSplit
from tests.support.worlds import ID, POSITIVE, TARGET


def encode_frame(frame, features):
    columns = [frame[f.name].cat.codes if f.labels else frame[f.name] for f in features]
    return np.array(columns, float).T


def build_sample(frame):
    features = tuple(
        Feature(name, "category", tuple(column.cat.categories))
        if column.dtype == "category"
        else Feature(name, "number")
        for name, column in frame.drop(columns=[ID, TARGET]).items()
    )
    outcomes = (frame[TARGET] == POSITIVE).to_numpy(float)
    return Sample(features, encode_frame(frame, features), outcomes)


def find_leaves(tree, features, values):
    indexes = {feature.name: index for index, feature in enumerate(features)}
    leaves, rows = np.zeros(len(values), int), {tree.root: np.arange(len(values))}
    for node_id, node, _ in tree.walk():
        own = rows.pop(node_id)
        if isinstance(node, Leaf):
            leaves[own] = node_id
            continue
        column = values[own, indexes[node.feature]]
        if isinstance(node, NumberSplit):
            is_left = np.searchsorted(node.thresholds, column) % 2 == 0
        else:
            labels = features[indexes[node.feature]].labels
            sides = np.array([*(label in node.labels for label in labels), node.unseen_left])
            is_left = sides[np.nan_to_num(column).astype(int)]
        is_left = np.where(np.isnan(column), node.missing_left, is_left)
        rows[node.left], rows[node.right] = own[is_left], own[~is_left]
    return leaves


def predict_model(model, values):
    logits = np.full(len(values), model.bases[0])
    for tree in model.trees:
        table = np.zeros(max(tree.nodes) + 1)
        table[list(tree.get_leaf_values())] = list(tree.get_leaf_values().values())
        logits += table[find_leaves(tree, model.features, values)]
    return expit(logits)


def count_support(overlap, features, values, new_values):
    """The smaller of the counts for each customer's old value and new one."""
    leaves = find_leaves(overlap.strata, features, values)
    old_values = values[:, features.index(overlap.bins.feature)]
    old, new = (assign_overlap_bins(overlap.bins, x) for x in (old_values, new_values))
    return np.minimum(overlap.support[leaves, old], overlap.support[leaves, new])
