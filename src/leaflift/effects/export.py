"""Converts an effect fit to an ordinary `Model`, with one small tree for each set of features."""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce

import numpy as np

from leaflift.effects.basis import Binning, Factor, Floats
from leaflift.effects.learner import EffectFit
from leaflift.models.model import Model
from leaflift.models.tree import CategorySplit, Feature, Leaf, Node, NumberSplit, Split, Tree

TOLERANCE = 0.005  # in log-odds
MAX_NODES = 3000
MAX_SMOOTH_BINS = 32  # of one number, in all trees: the search has an option for each bin

Axis = tuple[int, list[list[int]]]  # a feature index, and the bins at each position of a table


def export_model(
    fit: EffectFit,
    features: Sequence[Feature],
    tolerance: float = TOLERANCE,
    max_nodes: int = MAX_NODES,
    max_bins: int = MAX_SMOOTH_BINS,
) -> Model:
    """Average smooth factors over `max_bins` ranges, and keep steps exact.

    Each tree is within `tolerance` log-odds of that for each feature that it tests. While the
    model exceeds `max_nodes`, the tolerance is doubled for the tree where that saves the
    most nodes for the added squared error.
    """
    tables = _tabulate_components(fit, max_bins)
    tolerances = [_choose_tolerance(table, tolerance, max_nodes) for table, _ in tables]

    def build_tree(index: int) -> Tree:
        builder = _TreeBuilder(fit, features, tolerances[index])
        builder.add_table(*tables[index])
        return Tree(builder.nodes)

    trees = [build_tree(index) for index in range(len(tables))]
    while sum(sizes := [len(tree.nodes) for tree in trees]) > max(max_nodes, len(trees)):
        index = int(np.argmax(np.subtract(sizes, 1) / np.maximum(tolerances, TOLERANCE) ** 2))
        tolerances[index] = max(2 * tolerances[index], TOLERANCE)
        trees[index] = build_tree(index)
    constants = [sum(tree.get_leaf_values().values()) for tree in trees if len(tree.nodes) == 1]
    trees = [tree for tree in trees if len(tree.nodes) > 1] or [Tree({1: Leaf(0.0)})]
    base = float(fit.coefficients[0] + sum(constants))
    return Model(tuple(features), tuple(trees), "logistic", (base,))


def build_split(
    feature: Feature, binning: Binning, left_bins: Sequence[int], left: int, right: int
) -> Split:
    """The split that sends exactly `left_bins` left. For a number, they must include bin 0."""
    is_left = np.zeros(len(binning.counts), bool)
    is_left[list(left_bins)] = True
    if binning.is_number:
        thresholds = tuple(
            binning.thresholds[index] for index in np.flatnonzero(is_left[:-2] != is_left[1:-1])
        )
        return NumberSplit(feature.name, thresholds, bool(is_left[-1]), left, right)
    label_bins = binning.assign_bins(np.arange(len(feature.labels), dtype=np.float64))
    labels = frozenset(feature.labels[index] for index in np.flatnonzero(is_left[label_bins]))
    return CategorySplit(feature.name, labels, bool(is_left[-1]), bool(is_left[-2]), left, right)


def _choose_tolerance(table: Floats, tolerance: float, max_nodes: int) -> float:
    """Raises `tolerance` until the table's tree alone can't far exceed `max_nodes`."""
    ranges = np.array([np.ptp(table, axis).max() for axis in range(table.ndim)])
    while np.minimum(table.shape, ranges / max(2 * tolerance, 1e-12) + 1).prod() > max_nodes:
        tolerance = max(2 * tolerance, TOLERANCE)
    return tolerance


def _coarsen_factor(binning: Binning, factor: Factor, max_bins: int) -> Floats:
    """The factor in each bin, averaged over at most `max_bins` ranges if it is smooth."""
    values = binning.tabulate_factor(factor).astype(float)
    if factor.is_indicator or len(binning.centres) <= max_bins:
        return values
    ranges = (binning.warped_centres * max_bins).astype(int).clip(max=max_bins - 1)
    counts = binning.counts[:-1]
    sums, totals = np.bincount(ranges, values[:-1] * counts), np.bincount(ranges, counts)
    return np.append(sums[ranges] / totals[ranges], values[-1])


def _tabulate_components(fit: EffectFit, max_bins: int) -> list[tuple[Floats, list[Axis]]]:
    """The sum of the terms of each feature set, over the bins that those terms distinguish."""
    components = defaultdict(list)
    for position in np.flatnonzero(fit.coefficients[1:]) + 1:
        term = fit.terms[position]
        # Products that are smooth in different features stay apart: one table would be their grid.
        smooth = [f.feature for f in term if not f.is_indicator and len(term) > 1]
        components[tuple(f.feature for f in term), tuple(smooth)].append(position)
    tables = []
    for (indexes, _), positions in sorted(components.items()):
        axes, columns = [], []
        for axis, index in enumerate(indexes):
            binning = fit.basis.binnings[index]
            values = np.array(
                [_coarsen_factor(binning, fit.terms[p][axis], max_bins) for p in positions]
            )
            groups = defaultdict(list)
            for level, column in enumerate(values.T):
                groups[column.tobytes()].append(level)
            axes.append((index, list(groups.values())))
            columns.append(values[:, [group[0] for group in groups.values()]])
        table = np.zeros([len(groups) for _, groups in axes])
        for position, *rows in zip(positions, *columns, strict=True):
            table += fit.coefficients[position] * reduce(np.multiply.outer, rows)
        order = np.argsort(table.shape, kind="stable").tolist()  # the finest axis is tested last
        tables.append((table.transpose(order), [axes[axis] for axis in order]))
    return tables


class _TreeBuilder:
    def __init__(self, fit: EffectFit, features: Sequence[Feature], tolerance: float) -> None:
        self.binnings, self.features, self.tolerance = fit.basis.binnings, features, tolerance
        self.nodes: dict[int, Node] = {}

    def add_table(self, table: Floats, axes: Sequence[Axis]) -> int:
        """Merges the first axis into runs within tolerance. Returns the id of the subtree."""
        if not axes:
            self.nodes[len(self.nodes) + 1] = Leaf(float(table))
            return len(self.nodes)
        index, groups = axes[0]
        order = np.arange(len(table))
        if not self.binnings[index].is_number:
            order = np.argsort(table.reshape(len(table), -1).mean(axis=1), kind="stable")
        runs = []
        while len(order):
            lows, highs = np.minimum.accumulate(table[order]), np.maximum.accumulate(table[order])
            widths = (highs - lows).reshape(len(order), -1).max(axis=1)
            count = int(np.searchsorted(widths, 2 * self.tolerance, "right"))
            bins = [level for position in order[:count] for level in groups[position]]
            runs.append((bins, (lows[count - 1] + highs[count - 1]) / 2))
            order = order[count:]
        return self.add_runs(runs, axes)

    def add_runs(self, runs: Sequence[tuple[list[int], Floats]], axes: Sequence[Axis]) -> int:
        """A balanced binary search over the runs."""
        if len(runs) == 1:
            return self.add_table(runs[0][1], axes[1:])
        node_id, middle, index = len(self.nodes) + 1, len(runs) // 2, axes[0][0]
        self.nodes[node_id] = Leaf(0.0)  # reserves the id, so that a parent precedes its children
        left, right = self.add_runs(runs[:middle], axes), self.add_runs(runs[middle:], axes)
        binning = self.binnings[index]
        left_bins = [level for bins, _ in runs[:middle] for level in bins]
        if binning.is_number:  # lower bins can't reach this node; including them leaves one cut
            left_bins += range(min(left_bins))
        self.nodes[node_id] = build_split(self.features[index], binning, left_bins, left, right)
        return node_id
