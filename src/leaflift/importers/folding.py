"""Folds preprocessing into the trees: splits on transformed columns become exact raw splits."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import compress, pairwise

import numpy as np

from leaflift.importers.adapter import UnfoldedEnsemble
from leaflift.importers.columns import Column
from leaflift.models.tree import CategorySplit, Leaf, Node, NumberSplit, Tree
from leaflift.models.validation import find_reachable_nodes, prefix_tree_errors

_Thresholds = tuple[float, ...]


@dataclass(frozen=True, slots=True)
class _RawCondition:
    """A split on a raw column, without children. If `is_swapped`, its left is the old right."""

    feature: str
    criterion: _Thresholds | frozenset[str]  # of a NumberSplit or a CategorySplit
    missing_left: bool
    unseen_left: bool
    is_swapped: bool

    @property
    def constant_result(self) -> bool | None:
        """True if all rows go to the old left child, False if none does, and otherwise None."""
        default_left = isinstance(self.criterion, tuple)  # the side for an empty criterion
        if self.criterion or not self.missing_left == self.unseen_left == default_left:
            return None
        return default_left != self.is_swapped

    def to_split(self, left: int, right: int) -> Node:
        children = (right, left) if self.is_swapped else (left, right)
        if isinstance(self.criterion, tuple):
            return NumberSplit(self.feature, self.criterion, self.missing_left, *children)
        defaults = self.missing_left, self.unseen_left
        return CategorySplit(self.feature, self.criterion, *defaults, *children)


_Converter = Callable[[_Thresholds, bool], _RawCondition]  # takes a split's `missing_left` too


def fold_preprocessing(ensemble: UnfoldedEnsemble) -> tuple[Tree, ...]:
    for column in ensemble.columns:
        column.mark_numeric()
    thresholds: dict[str, set[float]] = defaultdict(set)
    for tree_number, tree in enumerate(ensemble.trees, 1):
        with prefix_tree_errors(tree_number):
            find_reachable_nodes(tree)  # a corrupt file may contain a cycle
        for split in tree.iterate_splits():
            assert isinstance(split, NumberSplit)
            thresholds[split.feature].update(split.thresholds)
    converters: dict[str, _Converter] = {}
    for index, column_thresholds in thresholds.items():
        column = ensemble.columns[int(index)]
        if column.raw.is_category:
            converters[index] = cache(_make_category_converter(column))
        else:
            converters[index] = cache(_make_number_converter(column, column_thresholds))
    return tuple(_fold_tree(tree, converters) for tree in ensemble.trees)


def _fold_tree(tree: Tree, converters: dict[str, _Converter]) -> Tree:
    def skip_constant_splits(node_id: int) -> tuple[int, _RawCondition | None]:
        """Descend to the first leaf or non-constant split, which eliminates dead branches."""
        while isinstance(node := tree.nodes[node_id], NumberSplit):
            condition = converters[node.feature](node.thresholds, node.missing_left)
            if (goes_left := condition.constant_result) is None:
                return node_id, condition
            node_id = node.left if goes_left else node.right
        return node_id, None

    nodes: dict[int, Node] = {}
    stack = [skip_constant_splits(tree.root)]
    while stack:
        node_id, condition = stack.pop()
        node = nodes[node_id] = tree.nodes[node_id]
        if condition is not None and not isinstance(node, Leaf):
            left, right = skip_constant_splits(node.left), skip_constant_splits(node.right)
            nodes[node_id] = condition.to_split(left[0], right[0])
            stack += [right, left]
    return Tree(nodes, tree.output)


def _make_category_converter(column: Column) -> _Converter:
    raw = column.raw
    labels = list(raw.value_by_label)
    inputs = np.array([*raw.value_by_label.values(), object(), raw.missing_marker], object)
    values = column(inputs).astype(float)

    def convert_split(thresholds: _Thresholds, missing_left: bool) -> _RawCondition:
        is_even_bin = np.searchsorted(thresholds, values) % 2 == 0
        is_left = np.where(np.isnan(values), missing_left, is_even_bin)
        is_swapped = bool(2 * is_left[:-2].sum() > len(labels))  # list the smaller set of labels
        *labels_left, unseen_left, null_left = (is_left != is_swapped).tolist()
        criterion = frozenset(compress(labels, labels_left))
        return _RawCondition(raw.name, criterion, null_left, unseen_left, is_swapped)

    return convert_split


def _make_number_converter(column: Column, all_thresholds: set[float]) -> _Converter:
    crossings, breakpoints = column.find_crossings(list(all_thresholds)), column.raw_breakpoints
    points = [*breakpoints, *(x for group in crossings.values() for x in group), math.inf]
    *values, value_if_missing = column(np.array([*points, math.nan])).astype(float).tolist()
    value_by_point = dict(zip(points, values, strict=True))

    def convert_split(thresholds: _Thresholds, missing_left: bool) -> _RawCondition:
        def goes_left(value: float) -> bool:
            return missing_left if value != value else bisect_left(thresholds, value) % 2 == 0

        # The result is constant on each interval, so it is evaluated at the upper end only.
        ends = sorted({*breakpoints, *(end for x in thresholds for end in crossings[x]), math.inf})
        results = [goes_left(value_by_point[end]) for end in ends]
        raw_thresholds = tuple(compress(ends, (a != b for a, b in pairwise(results))))
        is_swapped = not results[0]
        null_left = goes_left(value_if_missing) != is_swapped
        return _RawCondition(column.raw.name, raw_thresholds, null_left, True, is_swapped)

    return convert_split
