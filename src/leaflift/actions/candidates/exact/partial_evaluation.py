"""Partial evaluation of an ensemble: a customer's score for every combination of options.

Leaves are grouped by their conditions on actionable attributes. A group's coefficient is a sum of
residual trees on the other features, evaluated once per customer. Variable elimination then fixes
one attribute at a time. Attributes that share no group are in separate blocks, whose scores add up.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from sqlglot import exp

from leaflift.actions.candidates.exact.options import AttributeOptions
from leaflift.actions.candidates.exact.wide_query import WideQuery
from leaflift.compiler import build
from leaflift.compiler.branchless.nodes import build_reference
from leaflift.compiler.build import binary
from leaflift.models.bins import FeatureBins, compute_leaf_regions, iterate_bit_runs
from leaflift.models.model import Model
from leaflift.models.tree import Leaf, Node, Split, Tree

Conditions = tuple[tuple[int, int], ...]  # attribute index and its allowed bins, by index
Group = tuple[int, Conditions]  # the model's output, and the conditions
Coefficient = float | str  # a constant, or a column name
Combination = tuple[int, ...]  # one option index for each attribute of a block
_Residual = float | tuple[Split, "_Residual", "_Residual"]


class SearchTooLargeError(Exception):
    """The search would exceed one of its limits."""


@dataclass(frozen=True)
class Decomposition:
    coefficients: Mapping[Group, Coefficient]  # column `sum_k` is output k of `residual_model`
    residual_model: Model
    blocks: Sequence[Sequence[int]]  # attribute indexes, in elimination order


def decompose_model(
    model: Model, bins: Mapping[str, FeatureBins], attributes: Sequence[str], scale: float
) -> Decomposition:
    """Group the leaves of `model` by `attributes`, with values and bases times `scale`."""
    indexes = {name: index for index, name in enumerate(attributes)}
    constants: dict[Group, float] = defaultdict(float)
    constants |= {(k, ()): scale * base for k, base in enumerate(model.bases or [0.0])}
    outputs: dict[Group, int] = {}
    trees = []
    for tree in model.trees:
        for conditions, residual in _split_tree(tree, bins, indexes, scale).items():
            group = tree.output, conditions
            constants[group] += residual if isinstance(residual, float) else 0.0
            if not isinstance(residual, float):
                trees.append(_flatten_tree(residual, outputs.setdefault(group, len(outputs))))
    coefficients = {g: f"sum_{outputs[g]}" if g in outputs else x for g, x in constants.items()}
    bases = tuple(constants[group] for group in outputs)
    residual_model = Model(model.features, tuple(trees), "softmax", bases)

    hyperedges = {frozenset(index for index, _ in conditions) for _, conditions in coefficients}
    if model.link == "softmax":  # its log-odds are not additive over attributes
        hyperedges.add(frozenset(indexes.values()))
    blocks = [{index} for index in indexes.values()]
    for edge in filter(None, hyperedges):
        merged = {index for block in blocks if block & edge for index in block}
        blocks = [*(block for block in blocks if not block & edge), merged]
    # An attribute's conditions are evaluated for each combination of the attributes before it.
    distinct = [index for index, _ in {x for _, conditions in coefficients for x in conditions}]
    ordered = [sorted(block, key=lambda i: (-distinct.count(i), i)) for block in blocks]
    return Decomposition(coefficients, residual_model, sorted(ordered))


def _split_tree(
    tree: Tree, bins: Mapping[str, FeatureBins], indexes: Mapping[str, int], scale: float
) -> dict[Conditions, _Residual]:
    regions = compute_leaf_regions(tree, bins)
    residuals: dict[int, dict[Conditions, _Residual]] = {}
    for node_id, node, _ in reversed(list(tree.walk())):
        if isinstance(node, Leaf):
            region = regions[node_id]
            conditions = tuple(sorted((indexes[x], region[x]) for x in region if x in indexes))
            residuals[node_id] = {conditions: scale * node.value} if all(region.values()) else {}
            continue
        left, right = residuals.pop(node.left), residuals.pop(node.right)
        residuals[node_id] = merged = left | right
        if node.feature not in indexes:
            merged |= {key: (node, left.get(key, 0.0), right.get(key, 0.0)) for key in merged}
    return residuals[tree.root]


def _flatten_tree(root: _Residual, output: int) -> Tree:
    nodes: dict[int, Node] = {}
    queue = [root]
    for node_id, residual in enumerate(queue):
        if isinstance(residual, float):
            nodes[node_id] = Leaf(residual)
        else:
            nodes[node_id] = replace(residual[0], left=len(queue), right=len(queue) + 1)
            queue += residual[1:]
    return Tree(nodes, output)


class VariableElimination:
    """Adds the partial sums to `query`, each distinct one once, up to `max_terms` terms in all."""

    def __init__(
        self, query: WideQuery, attributes: Sequence[AttributeOptions], max_terms: int
    ) -> None:
        self._query, self._attributes, self._remaining_terms = query, attributes, max_terms
        self._columns: dict[object, str] = {}

    def compute_scores(
        self, block: Sequence[int], coefficients: Mapping[Group, Coefficient], max_changes: int
    ) -> dict[Combination, list[Coefficient]]:
        """Return each output's sum for each combination of at most `max_changes` nonzero indexes.

        Combinations are in lexicographic order. `coefficients` has the groups of `block` only.
        """
        states: dict[Combination, Mapping[Group, Coefficient]] = {(): coefficients}
        for attribute in block:
            # Every state has the same groups, so they are partitioned once.
            partition: dict[Group, list[tuple[Group, int]]] = defaultdict(list)
            for group in next(iter(states.values())):
                remaining = dict(group[1])
                allowed_bins = remaining.pop(attribute, -1)
                partition[group[0], tuple(remaining.items())].append((group, allowed_bins))
            states = {
                (*prefix, index): {
                    key: self._add_sum(attribute, index, [(state[g], x) for g, x in groups])
                    for key, groups in partition.items()
                }
                for prefix, state in states.items()
                for index in range(len(self._attributes[attribute].options))
                if not index or len(prefix) - prefix.count(0) < max_changes
            }
        return {key: [state[group] for group in sorted(state)] for key, state in states.items()}

    def _add_sum(
        self, attribute: int, index: int, terms: Sequence[tuple[Coefficient, int]]
    ) -> Coefficient:
        """Sum the coefficients whose allowed bins (-1 for all) hold the bin of option `index`."""
        own = self._attributes[attribute]
        new_bin = own.options[index].bin
        if isinstance(new_bin, int):
            terms = [(x, -1) for x, allowed_bins in terms if allowed_bins >> new_bin & 1]
        constants = [(x, allowed) for x, allowed in terms if isinstance(x, float) and x]
        columns = [(x, allowed) for x, allowed in terms if isinstance(x, str)]
        is_static = all(allowed == -1 for _, allowed in (*constants, *columns))
        if is_static and not columns:
            return math.fsum(x for x, _ in constants)
        if is_static and len(columns) == 1 and not constants:
            return columns[0][0]
        key = None if is_static else (attribute, index), *constants, *columns
        if key not in self._columns:
            self._remaining_terms -= 1 + len(columns)
            if self._remaining_terms < 0:
                raise SearchTooLargeError("The partial sums have more than max_terms terms.")
            summands: list[exp.Expr] = []
            if any(allowed != -1 for _, allowed in constants):
                table = [
                    math.fsum(x for x, allowed in constants if allowed >> bin_index & 1)
                    for bin_index in range(own.bins.missing_bin + 1)
                ]
                summands.append(self._query.get_constant(table, "double", build.to_node(new_bin)))
            elif constants:
                summands.append(build.literal(math.fsum(x for x, _ in constants)))
            for name, allowed in columns:
                summand = build_reference(name)
                if allowed != -1:
                    indicator = self._add_indicator(build.to_node(new_bin), allowed)
                    summand = exp.Mul(this=summand, expression=indicator)
                summands.append(summand)
            total = reduce(lambda left, right: exp.Add(this=left, expression=right), summands)
            self._columns[key] = self._query.add_column(total).name
        return self._columns[key]

    def _add_indicator(self, new_bin: exp.Expr, allowed_bins: int) -> exp.Expr:
        if (key := (new_bin.name, allowed_bins)) not in self._columns:
            test = build.any_of(
                binary(exp.EQ, new_bin, first)
                if first == last
                else build.all_of([binary(exp.GTE, new_bin, first), binary(exp.LTE, new_bin, last)])
                for first, last in iterate_bit_runs(allowed_bins)
            )
            indicator = build.cast(build.cast(test, "int"), "double")
            self._columns[key] = self._query.add_column(indicator).name
        return build_reference(self._columns[key])
