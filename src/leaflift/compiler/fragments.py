"""Fixed SQL with `$name` placeholders, which are bound to expression trees and never to text."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import cast

import sqlglot
from sqlglot import exp

from leaflift.compiler import build

Binding = build.Operand | Sequence[build.Operand]


def bind_sql(fragment: str, /, **bindings: Binding) -> exp.Expr:
    """Parse a constant `fragment` in DuckDB's dialect and bind it with `bind_placeholders`.

    Number literals have the types that `build.literal` gives them: `0.1` is a DOUBLE, not a
    DECIMAL. `/` is floating-point division on every engine; guard a divisor that can be zero with
    NULLIF. The parse is cached, so `fragment` must not contain run-time values.
    """
    return bind_placeholders(_parse_fragment(fragment), bindings)


def bind_query(fragment: str, /, **bindings: Binding) -> exp.Query:
    """As `bind_sql`, for a `fragment` that is a query."""
    return cast(exp.Query, bind_sql(fragment, **bindings))


def bind_placeholders(tree: exp.Expr, bindings: Mapping[str, Binding]) -> exp.Expr:
    """Return a copy of `tree` in which each `$name` is replaced by `bindings[name]`.

    After FROM or JOIN, `$name` takes a table or a query, aliased `name` unless it has an alias in
    `tree`. Elsewhere it takes a constant, an expression or, inside a list, a list of those.
    Operands are parenthesized where precedence requires, and a node with a parent is copied.
    """
    if isinstance(tree, exp.Placeholder):
        return build.to_node(cast(build.Operand, bindings[tree.name]))
    tree = tree.copy()
    for placeholder in list(tree.find_all(exp.Placeholder)):
        value, parent = bindings[placeholder.name], placeholder.parent
        if isinstance(parent, exp.Table):
            source = cast(exp.Table | exp.Query, value)
            parent.replace(build.relation(source, parent.alias or placeholder.name))
        elif isinstance(value, list | tuple):
            placeholder.replace([build.to_node(item) for item in value])
        else:
            needs_parentheses = isinstance(parent, exp.Binary | exp.Predicate | exp.Not | exp.Neg)
            convert = build.parenthesize if needs_parentheses else build.to_node
            placeholder.replace(convert(cast(build.Operand, value)))
    return tree


@cache
def _parse_fragment(fragment: str) -> exp.Expr:
    tree = sqlglot.parse_one(fragment, read="duckdb")
    for literal in tree.find_all(exp.Literal):
        if literal.is_number and "." in literal.this:
            literal.set("this", build.literal(float(literal.this)).this)
    return tree
