"""A cost-based planner, which divides each tree into a top and a descent.

The cost of a top grows with its splits, and that of a descent with its levels. So the descent takes
all subtrees up to some height, which hold most splits, and the top takes the splits above them.
"""

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from leaflift.compiler.branchless.conditions import WORD_BITS, ConditionCompiler
from leaflift.models.tree import Leaf, Split, Tree, TreeEnsemble

_DEFAULT_ROW_COUNT = 2_000_000
_MAX_DESCENT_LEVELS = 40  # each level is a subquery


class Cost(NamedTuple):
    """Measured times in nanoseconds. Only their ratios matter."""

    per_row: float
    fixed: float  # to build and plan the SQL

    def amortize_cost(self, row_count: int) -> float:
        return self.per_row + self.fixed / row_count


class CostModel(NamedTuple):
    logic_split: Cost = Cost(0.6, 200_000)
    descent_level: Cost = Cost(6.0, 400_000)
    descent_feature: Cost = Cost(2.5, 100_000)
    mask_split: Cost = Cost(0.14, 40_000)
    mask_tree: Cost = Cost(2.0, 150_000)
    mask_numeric_feature: Cost = Cost(18.0, 2_000_000)


DEFAULT_COST_MODEL = CostModel()


@dataclass(frozen=True)
class TreePlan:
    tree: Tree
    descent_levels: int
    top: dict[int, Split]  # in preorder
    exits: list[int]  # ids of the nodes directly below the top, from left to right

    @property
    def code_width(self) -> int:
        """The number of bits in an exit's code."""
        return (len(self.exits) - 1).bit_length()


def plan_trees(
    model: TreeEnsemble, conditions: ConditionCompiler, row_count: int | None, costs: CostModel
) -> tuple[list[TreePlan], bool]:
    """Return each tree's plan, and whether the tops use QuickScorer masks rather than logic."""
    row_count = max(_DEFAULT_ROW_COUNT if row_count is None else row_count, 1)
    heights = [_compute_heights(tree, conditions) for tree in model.trees]
    top_sizes = [_count_top_splits(tree_heights) for tree_heights in heights]
    level_cost = costs.descent_level.amortize_cost(row_count)
    logic_cost = costs.logic_split.amortize_cost(row_count)

    def estimate_cost(levels: list[int], split_cost: float) -> float:
        split_count = sum(sizes[n] for sizes, n in zip(top_sizes, levels, strict=True))
        feature_count = len(model.used_features) * any(levels)
        feature_cost = feature_count * costs.descent_feature.amortize_cost(row_count)
        return split_count * split_cost + sum(levels) * level_cost + feature_cost

    no_levels = [0] * len(top_sizes)
    best_levels = [
        min(range(len(sizes)), key=lambda n: sizes[n] * logic_cost + n * level_cost)
        for sizes in top_sizes
    ]
    candidates = [(estimate_cost(x, logic_cost), False, x) for x in (no_levels, best_levels)]
    if all(sizes[-1] <= WORD_BITS for sizes in top_sizes):
        min_levels = [next(n for n, x in enumerate(sizes) if x <= WORD_BITS) for sizes in top_sizes]
        numeric_count = len(model.used_features) - len(conditions.label_classes)
        mask_cost = len(top_sizes) * costs.mask_tree.amortize_cost(row_count)
        mask_cost += max(numeric_count, 1) * costs.mask_numeric_feature.amortize_cost(row_count)
        mask_cost += estimate_cost(min_levels, costs.mask_split.amortize_cost(row_count))
        candidates.append((mask_cost, True, min_levels))
    _, uses_masks, levels = min(candidates)
    return list(map(_divide_tree, model.trees, heights, levels, strict=True)), uses_masks


def _compute_heights(tree: Tree, conditions: ConditionCompiler) -> dict[int, float]:
    """Return each subtree's height, or infinity if it has a split that a descent can't evaluate."""
    heights: dict[int, float] = {}
    for node_id, node, _ in reversed(list(tree.walk())):
        if isinstance(node, Leaf):
            heights[node_id] = 0
        elif conditions.is_simple(node):
            heights[node_id] = 1 + max(heights[node.left], heights[node.right])
        else:
            heights[node_id] = math.inf
    return heights


def _count_top_splits(heights: dict[int, float]) -> list[int]:
    """Return the number of splits in the top for a descent of 0, 1, 2 … levels."""
    node_counts = Counter(heights.values())
    sizes = [len(heights) - node_counts[0]]
    while len(sizes) <= _MAX_DESCENT_LEVELS and node_counts[len(sizes)]:
        sizes.append(sizes[-1] - node_counts[len(sizes)])
    return sizes


def _divide_tree(tree: Tree, heights: dict[int, float], descent_levels: int) -> TreePlan:
    top: dict[int, Split] = {}
    exits: list[int] = []
    stack = [tree.root]
    while stack:
        node = tree.nodes[node_id := stack.pop()]
        if isinstance(node, Leaf) or heights[node_id] <= descent_levels:
            exits.append(node_id)
        else:
            top[node_id] = node
            stack += [node.right, node.left]
    return TreePlan(tree, descent_levels, top, exits)
