"""Builders of sqlglot nodes, named after the SQL that they build. None of them parses text."""

import math
from collections.abc import Iterable, Mapping, Sequence

from sqlglot import exp

Scalar = str | int | float | bool | None
Operand = exp.Expr | Scalar


def column(name: str, table: str | None = None) -> exp.Column:
    return exp.column(name, table=table, quoted=True)


def table(name: str) -> exp.Table:
    return exp.Table(this=exp.to_identifier(name, quoted=True))


def literal(value: Scalar) -> exp.Expr:
    """Build a constant. Floats carry an exponent, because SQL reads `0.1` as a DECIMAL."""
    if value is None:
        return exp.Null()
    if isinstance(value, bool):
        return exp.Boolean(this=value)
    if isinstance(value, str):
        return exp.Literal.string(value)
    if not isinstance(value, float):
        return exp.Literal(this=str(value), is_string=False)
    if not math.isfinite(value):
        return cast(
            "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity", "double"
        )
    digits = repr(float(value))
    return exp.Literal(this=digits if "e" in digits else f"{digits}e0", is_string=False)


def to_node(value: Operand) -> exp.Expr:
    """Return `value` as a node without a parent, copying it if it already has one."""
    if not isinstance(value, exp.Expr):
        return literal(value)
    return value if value.parent is None else value.copy()


def parenthesize(value: Operand) -> exp.Expr:
    """Return `value` as a parentless node, parenthesized if it is an operation or negative."""
    node = to_node(value)
    is_operation = isinstance(node, exp.Binary | exp.Predicate | exp.Not | exp.Neg)
    is_negative = isinstance(node, exp.Literal) and node.is_number and node.this.startswith("-")
    return exp.Paren(this=node) if is_operation or is_negative else node


def binary(operator: type[exp.Binary], left: Operand, right: Operand) -> exp.Expr:
    return operator(this=parenthesize(left), expression=parenthesize(right))


def alias(value: Operand, name: str) -> exp.Alias:
    return exp.Alias(this=to_node(value), alias=exp.to_identifier(name, quoted=True))


def aliases(values: Mapping[str, Operand]) -> list[exp.Expr]:
    return [alias(value, name) for name, value in values.items()]


def cast(value: Operand, type_name: str) -> exp.Expr:
    return exp.Cast(this=to_node(value), to=exp.DataType(this=exp.DataType.Type[type_name.upper()]))


def is_null(value: Operand) -> exp.Expr:
    return exp.Is(this=parenthesize(value), expression=exp.Null())


def negate(value: Operand) -> exp.Expr:
    return exp.Not(this=parenthesize(value))


def is_in(value: Operand, choices: Sequence[Scalar]) -> exp.Expr:
    if len(choices) < 2:
        return binary(exp.EQ, value, choices[0]) if choices else exp.false()
    return exp.In(this=parenthesize(value), expressions=[literal(choice) for choice in choices])


def case(
    branches: Iterable[tuple[Operand, Operand]], default: Operand = None, on: Operand = None
) -> exp.Expr:
    """Build `CASE [on] WHEN … THEN … ELSE default END`, or `default` if `branches` is empty."""
    ifs = [exp.If(this=to_node(condition), true=to_node(result)) for condition, result in branches]
    if not ifs:
        return to_node(default)
    return exp.Case(
        this=None if on is None else to_node(on),
        ifs=ifs,
        default=None if default is None else to_node(default),
    )


def add_all(terms: Iterable[Operand]) -> exp.Expr:
    return _reduce_balanced(list(terms) or [0], exp.Add)


def all_of(conditions: Iterable[Operand]) -> exp.Expr:
    return _reduce_balanced(list(conditions) or [True], exp.And)


def any_of(conditions: Iterable[Operand]) -> exp.Expr:
    return _reduce_balanced(list(conditions) or [False], exp.Or)


def _reduce_balanced(terms: list[Operand], operator: type[exp.Binary]) -> exp.Expr:
    # Databases limit expression depth, which is linear for a chain and logarithmic for this tree.
    if len(terms) == 1:
        return to_node(terms[0])
    half = len(terms) // 2
    return binary(
        operator, _reduce_balanced(terms[:half], operator), _reduce_balanced(terms[half:], operator)
    )


def relation(source: exp.Table | exp.Query, name: str) -> exp.Expr:
    """Return `source` with the alias `name`, for use after FROM or JOIN."""
    node = to_node(source)
    if not isinstance(node, exp.Table | exp.Subquery):
        node = exp.Subquery(this=node)
    node.set("alias", exp.TableAlias(this=exp.to_identifier(name)))
    return node


def select(
    projections: Mapping[str, Operand] | Sequence[exp.Expr],
    source: exp.Table | exp.Query,
    where: exp.Expr | None = None,
) -> exp.Select:
    """Build `SELECT projections FROM source [WHERE …]`. A mapping's keys become aliases."""
    is_named = isinstance(projections, Mapping)
    return exp.Select(
        expressions=aliases(projections) if is_named else [to_node(p) for p in projections],  # type: ignore[arg-type]
        from_=exp.From(this=relation(source, "source")),
        where=None if where is None else exp.Where(this=to_node(where)),
    )


def select_all(source: exp.Table | exp.Query, where: exp.Expr | None = None) -> exp.Select:
    return select([exp.Star()], source, where)


def select_empty(projections: Mapping[str, Operand]) -> exp.Select:
    return exp.Select(expressions=aliases(projections), where=exp.Where(this=exp.false()))


def inner_join(
    query: exp.Select, source: exp.Table | exp.Query, name: str, on: exp.Expr
) -> exp.Select:
    """Append `INNER JOIN source AS name ON on` to `query` in place, and return `query`."""
    query.append("joins", exp.Join(this=relation(source, name), on=to_node(on), kind="INNER"))
    return query


def concat(*parts: Operand) -> exp.Expr:
    """Build `a || b || …`, which is NULL if any of `parts` is NULL."""
    return _reduce_balanced(list(parts), exp.DPipe)


def concat_ws(separator: str, parts: Iterable[Operand]) -> exp.Expr:
    """Build CONCAT_WS, which joins the non-NULL `parts` with `separator`."""
    arguments = [literal(separator), *map(to_node, list(parts) or [cast(None, "varchar")])]
    return exp.Anonymous(this="concat_ws", expressions=arguments)


def select_values(types: Mapping[str, str], rows: Sequence[Sequence[Scalar]]) -> exp.Select:
    """Select `rows` from a VALUES list. `types` maps each column name to its SQL type."""
    if not rows:
        return select_empty({name: cast(None, type_name) for name, type_name in types.items()})
    names = [exp.to_identifier(name, quoted=True) for name in types]
    values = exp.Values(
        expressions=[exp.Tuple(expressions=[literal(x) for x in row]) for row in rows],
        alias=exp.TableAlias(this=exp.to_identifier("constants"), columns=names),
    )
    casts = {name: cast(column(name), type_name) for name, type_name in types.items()}
    return exp.Select(expressions=aliases(casts), from_=exp.From(this=values))


def union_all(sources: Sequence[exp.Query | exp.Table]) -> exp.Query:
    """Build a balanced UNION ALL. Each source becomes a subquery, so it may have its own WITH."""
    if len(sources) == 1:
        return select_all(sources[0])
    half = len(sources) // 2
    first, second = union_all(sources[:half]), union_all(sources[half:])
    return exp.Union(this=first, expression=second, distinct=False)
