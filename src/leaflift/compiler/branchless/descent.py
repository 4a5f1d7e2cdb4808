"""The descent: predicated tree traversal from an exit to a leaf, with one node lookup per level.

All trees share three parallel lists: nodes, leaf values and leaf ids. Siblings are adjacent, so the
result of a node's condition is the lowest bit of its child's index.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from sqlglot import exp

from leaflift.compiler import build
from leaflift.compiler.branchless.conditions import (
    ConditionCompiler,
    LowerBound,
    Membership,
    to_lower_bound,
)
from leaflift.compiler.branchless.nodes import (
    LookupTable,
    apply_operator,
    build_reference,
    call_function,
    cast_value,
    encode_list,
    encode_structs,
    extract_element,
    pack_bits,
    reduce_terms,
)
from leaflift.compiler.branchless.planner import TreePlan
from leaflift.models.tree import Leaf

# A node's condition is `numbers[number] >= bound` XOR `words[word] & mask`.
_NODE_FIELDS = {
    "number": "bigint",
    "bound": "double",
    "word": "bigint",
    "mask": "bigint",
    "next": "bigint",
}
_FALSE_COMPARISON = 1, 1.0  # numbers[1] is the constant 0
_FALSE_MASK = 1, 0


@dataclass
class CompiledTops:
    """The SQL that evaluates the tops of all trees."""

    stages: list[dict[str, exp.Expr]]  # projections, each over the previous one and the inputs
    tables: dict[str, LookupTable] = field(default_factory=dict)
    exit_indexes: list[tuple[TreePlan, exp.Expr]] = field(default_factory=list)  # into NodeTable


class NodeTable:
    """Collects the nodes below the tops, and builds the SQL that traverses them."""

    def __init__(self, conditions: ConditionCompiler) -> None:
        self._conditions = conditions
        self._values = [0.0]  # a placeholder, since SQL lists are 1-based
        self._leaf_ids: dict[int, int] = {}
        self._nodes: dict[int, tuple[int, float, int, int, int]] = {}
        self._number_indexes: dict[tuple[str, bool], int] = {}
        self._word_indexes: dict[int, int] = {}

    def add_values(self, values: Sequence[float]) -> int:
        """Append `values` aligned to their count, a power of two, and return their offset."""
        self._values += [0.0] * (-len(self._values) % len(values))
        self._values += values
        return len(self._values) - len(values)

    def add_tree(self, plan: TreePlan, exit_codes: Sequence[int]) -> int:
        """Append the subtrees of `plan`. Exit i is at the returned offset plus `exit_codes[i]`."""
        offset = self.add_values([0.0] * (1 << plan.code_width))
        queue = [(offset + code, i) for code, i in zip(exit_codes, plan.exits, strict=True)]
        flagged_features = self._conditions.nan_flagged_features
        for index, node_id in queue:
            node = plan.tree.nodes[node_id]
            if isinstance(node, Leaf):
                self._values[index], self._leaf_ids[index] = node.value, node_id
                continue
            children = self.add_values((0.0, 0.0))
            condition, true_is_left = self._conditions.convert_split(node)
            comparison, mask_test = _FALSE_COMPARISON, _FALSE_MASK
            if isinstance(condition, LowerBound):
                name, is_negated, bound = condition
                # XOR with a NaN flag inverts the result for NaN, and is cheaper than negation.
                if is_negated and name in flagged_features:
                    is_negated, bound, true_is_left = False, to_lower_bound(-bound), False
                    mask_test = self._register_word(0), 1 << flagged_features.index(name)
                comparison = self._register_number(name, is_negated), bound
            elif isinstance(condition, Membership):
                word, mask = self._conditions.get_word_mask(condition)
                mask_test = self._register_word(word), mask
            self._nodes[index] = *comparison, *mask_test, children
            left, right = children + true_is_left, children + (not true_is_left)
            queue += [(left, node.left), (right, node.right)]
        return offset

    def _register_number(self, name: str, is_negated: bool) -> int:
        return self._number_indexes.setdefault((name, is_negated), len(self._number_indexes) + 2)

    def _register_word(self, word: int) -> int:
        return self._word_indexes.setdefault(word, len(self._word_indexes) + 1)

    def build_tables(self, include_leaf_ids: bool) -> dict[str, LookupTable]:
        indexes = range(1, len(self._values))
        tables = {"leaf_values": encode_list(self._values[1:], "double")}
        if include_leaf_ids:
            tables["leaf_ids"] = encode_list((self._leaf_ids.get(i, 0) for i in indexes), "int")
        if self._nodes:  # a leaf is a self-loop with a false condition
            nodes = (self._nodes.get(i) or (*_FALSE_COMPARISON, *_FALSE_MASK, i) for i in indexes)
            tables["nodes"] = encode_structs(nodes, _NODE_FIELDS)
        return tables

    def build_feature_columns(self) -> dict[str, exp.Expr]:
        """Build the per-row columns `numbers` and `words`, which the nodes index."""
        conditions = self._conditions
        columns: dict[str, exp.Expr] = {}
        if numbers := [conditions.encode_number(*key) for key in self._number_indexes]:
            columns["numbers"] = exp.Array(expressions=[build.literal(0.0), *numbers])
        if words := [conditions.encode_word(word) for word in self._word_indexes]:
            flagged_values = map(conditions.encode_number, conditions.nan_flagged_features)
            if nan_flags := [call_function("isnan", value) for value in flagged_values]:
                words[0] = apply_operator(exp.BitwiseOr, words[0], pack_bits(nan_flags, 0))
            columns["words"] = words[0] if len(words) == 1 else exp.Array(expressions=words)
        return columns

    def build_child_index(self, node_column: str) -> exp.Expr:
        """Build the index of the child that a row takes from the node in `node_column`."""
        number, bound, word, mask, children = (
            build_reference(f"{node_column}.{name}") for name in _NODE_FIELDS
        )
        tests = []
        if self._number_indexes:
            tests.append(apply_operator(exp.GTE, extract_element("numbers", number), bound))
        if self._word_indexes:
            is_scalar = len(self._word_indexes) == 1
            bits = build_reference("words") if is_scalar else extract_element("words", word)
            tests.append(cast_value(apply_operator(exp.BitwiseAnd, bits, mask), "boolean"))
        lowest_bit = cast_value(reduce_terms(exp.NEQ, tests), "bigint")
        return apply_operator(exp.BitwiseOr, children, lowest_bit)
