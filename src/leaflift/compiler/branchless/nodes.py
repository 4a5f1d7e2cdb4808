"""Node builders for the hot path. Unlike those in `build`, they neither copy nor check operands."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sqlglot import exp

from leaflift.compiler import build


class LookupTable(NamedTuple):
    """A constant list as a string to cast: DuckDB parses that 10 times faster than a literal."""

    text: str
    type_name: str


def encode_list(items: Iterable[object], item_type: str) -> LookupTable:
    return LookupTable("[" + ",".join(map(str, items)) + "]", f"{item_type}[]")


def encode_structs(rows: Iterable[Sequence[object]], field_types: dict[str, str]) -> LookupTable:
    """Encode `rows` as a list of structs, so that one lookup fetches all fields."""
    format_row = ("{{" + ",".join(f"{name}:{{}}" for name in field_types) + "}}").format
    types = ", ".join(f"{name} {type_name}" for name, type_name in field_types.items())
    return encode_list((format_row(*row) for row in rows), f"struct({types})")


def build_reference(name: str) -> exp.Expr:
    """Reference a generated column or `column.field` with one node; exp.Column takes two."""
    return exp.Var(this=name)


def apply_operator(operator: type[exp.Binary], left: exp.Expr, right: exp.Expr) -> exp.Expr:
    return exp.Paren(this=operator(this=left, expression=right))


def reduce_terms(operator: type[exp.Binary], terms: Sequence[exp.Expr]) -> exp.Expr:
    """Combine `terms` with an associative `operator`, as a balanced tree."""
    if len(terms) == 1:
        return terms[0]
    half = len(terms) // 2
    left, right = reduce_terms(operator, terms[:half]), reduce_terms(operator, terms[half:])
    return apply_operator(operator, left, right)


def call_function(name: str, *arguments: exp.Expr) -> exp.Expr:
    return exp.Anonymous(this=name, expressions=list(arguments))


def cast_value(value: exp.Expr, type_name: str) -> exp.Expr:
    return exp.Cast(this=value, to=exp.DataType(this=exp.DataType.Type.USERDEFINED, kind=type_name))


def extract_element(list_column: str, index: exp.Expr) -> exp.Expr:
    return call_function("list_extract", build_reference(list_column), index)


def to_gray_code(number: int) -> int:
    return number ^ (number >> 1)


def pack_bits(bits: Sequence[exp.Expr], xor_mask: int) -> exp.Expr:
    """Pack Boolean `bits`, least significant first, into a BIGINT, and XOR it with `xor_mask`."""
    if not bits:
        return build.literal(xor_mask)
    code_type = "utinyint" if len(bits) <= 8 else "usmallint" if len(bits) <= 16 else "uinteger"
    # Shifting a run of ones right by 1 clears its highest bit. A right shift has no overflow
    # check, which makes it 5 times faster than a left shift or a multiplication.
    code = cast_value(bits[0], code_type)
    for index, bit in enumerate(bits[1:], 1):
        ones, shift = (2 << index) - 1, cast_value(bit, code_type)
        shifted = apply_operator(exp.BitwiseRightShift, build.literal(ones), shift)
        code, xor_mask = call_function("xor", code, shifted), xor_mask ^ ones
    return call_function("xor", cast_value(code, "bigint"), build.literal(xor_mask))
