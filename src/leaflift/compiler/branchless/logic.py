"""Evaluates the tops of trees as Boolean circuits that output the code of a row's exit.

Each bit of the code is a tree of multiplexers over the conditions. Exits are numbered in Gray code,
so adjacent exits differ in one bit, and constant folding eliminates most multiplexers.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from sqlglot import exp

from leaflift.compiler.branchless.conditions import Condition, ConditionCompiler
from leaflift.compiler.branchless.descent import CompiledTops, NodeTable
from leaflift.compiler.branchless.nodes import (
    apply_operator,
    build_reference,
    pack_bits,
    to_gray_code,
)
from leaflift.compiler.branchless.planner import TreePlan
from leaflift.models.tree import Split

_MAX_LOOKUP_BITS = 8  # small trees share one lookup in a table of their leaf sums


class _Variable(NamedTuple):
    column: str
    is_negated: bool


class _Gate(NamedTuple):
    left: _Variable | _Gate
    right: _Variable | _Gate
    is_xor: bool = False  # AND if false
    is_negated: bool = False


_Circuit = _Variable | _Gate


def compile_logic_tops(
    plans: Sequence[TreePlan], conditions: ConditionCompiler, node_table: NodeTable
) -> CompiledTops:
    columns: dict[Condition, str] = {}

    def get_left_variable(split: Split) -> _Variable:
        condition, true_is_left = conditions.convert_split(split)
        return _Variable(columns.setdefault(condition, f"flag_{len(columns)}"), not true_is_left)

    exit_indexes = []
    for batch in _batch_plans(plans):
        if len(batch) == 1:
            exit_codes = [to_gray_code(i) for i in range(len(batch[0].exits))]
            offset = node_table.add_tree(batch[0], exit_codes)
        else:
            offset = node_table.add_values(_tabulate_leaf_sums(batch))
        circuits = (x for plan in batch for x in _build_circuits(plan, get_left_variable))
        bits = [_compile_circuit(circuit, prefer_inverted=False) for circuit in circuits]
        xor_mask = sum(is_inverted << index for index, (_, is_inverted) in enumerate(bits))
        exit_indexes.append((batch[0], pack_bits([bit for bit, _ in bits], offset | xor_mask)))
    stage = {name: conditions.compile_condition(x) for x, name in columns.items()}
    return CompiledTops([stage], exit_indexes=exit_indexes)


def _batch_plans(plans: Sequence[TreePlan]) -> Iterator[list[TreePlan]]:
    """Group the trees that can share one lookup. A tree with a descent is a batch by itself."""
    yield from ([plan] for plan in plans if plan.descent_levels)
    batch: list[TreePlan] = []
    bit_count = 0
    for plan in sorted((p for p in plans if not p.descent_levels), key=lambda p: p.tree.output):
        fits = bit_count + plan.code_width <= _MAX_LOOKUP_BITS
        if batch and not (fits and plan.tree.output == batch[0].tree.output):
            yield batch
            batch, bit_count = [], 0
        batch.append(plan)
        bit_count += plan.code_width
    if batch:
        yield batch


def _tabulate_leaf_sums(plans: Sequence[TreePlan]) -> list[float]:
    """Return the sum of the trees' leaf values, indexed by their concatenated exit codes."""
    sums = [0.0]
    for plan in plans:
        values = [0.0] * (1 << plan.code_width)
        for index, value in enumerate(plan.tree.get_leaf_values().values()):
            values[to_gray_code(index)] = value
        sums = [total + value for value in values for total in sums]
    return sums


def _build_circuits(
    plan: TreePlan, get_left_variable: Callable[[Split], _Variable]
) -> list[_Circuit]:
    """Return a circuit for each bit of the exit code, least significant first."""
    bits: dict[int, list[_Circuit | bool]] = {
        node_id: [bool(to_gray_code(index) >> shift & 1) for shift in range(plan.code_width)]
        for index, node_id in enumerate(plan.exits)
    }
    for node_id, node in reversed(plan.top.items()):
        goes_left = get_left_variable(node)
        children = zip(bits.pop(node.left), bits.pop(node.right), strict=True)
        bits[node_id] = [_build_multiplexer(goes_left, left, right) for left, right in children]
    return [bit for bit in bits[plan.tree.root] if not isinstance(bit, bool)]


def _build_multiplexer(
    selector: _Variable, if_true: _Circuit | bool, if_false: _Circuit | bool
) -> _Circuit | bool:
    """Build `if_true if selector else if_false`, folding constant inputs."""
    if isinstance(if_true, bool):
        if isinstance(if_false, bool):
            if if_true == if_false:
                return if_true
            return selector if if_true else _negate_circuit(selector)
        other = _negate_circuit(if_false) if if_true else if_false
        return _Gate(_negate_circuit(selector), other, is_negated=if_true)
    if isinstance(if_false, bool):
        return _Gate(
            selector, _negate_circuit(if_true) if if_false else if_true, is_negated=if_false
        )
    return _Gate(_Gate(selector, if_true), _Gate(_negate_circuit(selector), if_false), is_xor=True)


def _negate_circuit(circuit: _Circuit) -> _Circuit:
    return circuit._replace(is_negated=not circuit.is_negated)


def _compile_circuit(circuit: _Circuit, prefer_inverted: bool) -> tuple[exp.Expr, bool]:
    """Return SQL without NOT, and whether it is inverted: as preferred, if that adds no operation.

    A comparison of Booleans, such as `a > b` for `a AND NOT b`, is twice as fast as AND.
    """
    if isinstance(circuit, _Variable):
        return build_reference(circuit.column), circuit.is_negated
    left, left_inverted = _compile_circuit(circuit.left, False)
    right, right_inverted = _compile_circuit(circuit.right, not left_inverted)
    must_invert = circuit.is_negated != prefer_inverted
    if circuit.is_xor:
        operator = exp.EQ if must_invert ^ left_inverted ^ right_inverted else exp.NEQ
        return apply_operator(operator, left, right), prefer_inverted
    if left_inverted == right_inverted:  # by De Morgan's law, if both are inverted
        conjunction = apply_operator(exp.Or if left_inverted else exp.And, left, right)
        return conjunction, circuit.is_negated != left_inverted
    if left_inverted:
        left, right = right, left
    return apply_operator(exp.LTE if must_invert else exp.GT, left, right), prefer_inverted
