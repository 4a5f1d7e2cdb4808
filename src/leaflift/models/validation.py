"""Structural validation, which every loaded or imported model must pass."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

from leaflift import limits
from leaflift.errors import ModelError
from leaflift.models.model import Model
from leaflift.models.tree import CategorySplit, Feature, Leaf, Split, Tree
from leaflift.names import format_list, suggest_name

_MAX_TERM = 1e100  # so that no sum of leaves overflows


def validate_model(model: Model) -> Model:
    """Return `model` unchanged, or raise a ModelError that names its first defect."""
    check_model_size(len(model.trees), sum(len(tree.nodes) for tree in model.trees))
    _check_features(model.features)
    _check_link(model)
    features = {feature.name: feature for feature in model.features}
    labels = {feature.name: frozenset(feature.labels) for feature in model.features}
    for tree_number, tree in enumerate(model.trees, 1):
        with prefix_tree_errors(tree_number):
            if unreachable := tree.nodes.keys() - find_reachable_nodes(tree):
                raise ModelError(f"no path from the first node leads to node {min(unreachable)}.")
            for node_id, node in tree.nodes.items():
                if isinstance(node, Leaf):
                    _check_leaf(node_id, node, is_probability=model.link == "mean")
                else:
                    _check_split(node_id, node, features, labels)
    return model


@contextmanager
def prefix_tree_errors(tree_number: int) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"Tree {tree_number}: {error}") from None


def check_model_size(tree_count: int, node_count: int) -> None:
    limits.require_within(tree_count, limits.MAX_TREES, "trees in the model", ModelError)
    limits.require_within(node_count, limits.MAX_NODES, "nodes in the model", ModelError)


def _check_features(features: tuple[Feature, ...]) -> None:
    limits.require_within(len(features), limits.MAX_COLUMNS, "features", ModelError)
    # SQL column names are case-insensitive.
    name_counts = Counter(feature.name.lower() for feature in features)
    if duplicates := [name for name, count in name_counts.items() if count > 1]:
        raise ModelError(f"The model names a feature twice: {format_list(duplicates)}.")
    for feature in features:
        if not feature.name:
            raise ModelError("A feature has no name.")
        description = f"labels of {feature.name!r}"
        limits.require_within(len(feature.labels), limits.MAX_LABELS, description, ModelError)
        if len(set(feature.labels)) < len(feature.labels):
            raise ModelError(f"A label of {feature.name!r} is listed twice.")


def _check_link(model: Model) -> None:
    if not model.trees:
        raise ModelError("The model has no trees.")
    base_count = len(model.bases)
    is_valid = {"mean": base_count == 0, "logistic": base_count == 1, "softmax": base_count > 1}
    if not is_valid[model.link]:
        raise ModelError(
            f"The {model.link} link can't take {base_count} bases: mean takes none, logistic one, "
            "and softmax one for each class."
        )
    if not all(abs(base) <= _MAX_TERM for base in model.bases):
        raise ModelError(f"The model's bases must be within ±{_MAX_TERM:g}.")
    if any(not 0 <= tree.output < max(base_count, 1) for tree in model.trees):
        raise ModelError("A tree adds to an output that the model has no base for.")


def find_reachable_nodes(tree: Tree) -> set[int]:
    """Return the ids reachable from the root. Raise ModelError on a cycle or a dangling id."""
    if not tree.nodes:
        raise ModelError("it has no nodes.")
    visited: set[int] = set()
    for node_id, node, depth in tree.walk():
        if node_id in visited:
            raise ModelError(f"node {node_id} is reached twice: a cycle, or a shared branch.")
        visited.add(node_id)
        limits.require_within(depth, limits.MAX_TREE_DEPTH, "levels", ModelError)
        for child in () if isinstance(node, Leaf) else (node.left, node.right):
            if child not in tree.nodes:
                raise ModelError(f"node {node_id} points to node {child}, which doesn't exist.")
    return visited


def _check_leaf(node_id: int, leaf: Leaf, is_probability: bool) -> None:
    if not (0 <= leaf.value <= 1 if is_probability else abs(leaf.value) <= _MAX_TERM):
        expected = "a probability from 0 to 1" if is_probability else f"within ±{_MAX_TERM:g}"
        raise ModelError(f"leaf {node_id} holds {leaf.value}, which is not {expected}.")


def _check_split(
    node_id: int, split: Split, features: dict[str, Feature], labels: dict[str, frozenset[str]]
) -> None:
    if (feature := features.get(split.feature)) is None:
        raise ModelError(
            f"node {node_id} tests {split.feature!r}, which is not among the features. "
            + suggest_name(split.feature, features)
        )
    if isinstance(split, CategorySplit) != (feature.kind == "category"):
        raise ModelError(
            f"node {node_id} has the wrong test type for {feature.kind} {feature.name!r}."
        )
    if isinstance(split, CategorySplit):
        if unknown := split.labels - labels[feature.name]:
            raise ModelError(
                f"node {node_id} tests {min(unknown)!r}, which is not a label of "
                f"{feature.name!r}. {suggest_name(min(unknown), feature.labels)}"
            )
    elif any(map(math.isnan, split.thresholds)) or any(
        a >= b for a, b in pairwise(split.thresholds)
    ):
        raise ModelError(f"node {node_id} needs thresholds that are numbers, in ascending order.")
