"""Optimizer barriers, which stop a database from inlining an expensive expression at each use."""

from sqlglot import exp

from leaflift.compiler import build
from leaflift.compiler.dialects import get_dialect


def add_optimizer_barrier(query: exp.Select, dialect: str) -> exp.Select:
    """Add OFFSET 0 to `query` in place, if `dialect` would otherwise inline it as a subquery."""
    if get_dialect(dialect).inlines_subqueries:
        query.set("offset", exp.Offset(expression=build.literal(0)))
    return query


def prevent_filter_pushdown(value: exp.Expr) -> exp.Expr:
    """Give `value` a side effect, so that DuckDB doesn't copy it into a pushed-down filter.

    `value` must never be NULL.
    """
    raise_error = exp.Anonymous(this="error", expressions=[build.literal("A result is missing.")])
    return exp.Coalesce(this=value, expressions=[raise_error])


def filter_without_inlining(rows: exp.Select, predicate: exp.Expr, dialect: str) -> exp.Select:
    """Filter `rows` by a `predicate` on expensive columns. Adds the column `is_kept`."""
    is_kept = build.case([(predicate, True)], False)
    is_kept = prevent_filter_pushdown(is_kept) if dialect == "duckdb" else is_kept
    flagged_rows = build.select(
        [exp.Star(), build.alias(is_kept, "is_kept")], add_optimizer_barrier(rows, dialect)
    )
    return build.select_all(flagged_rows, build.column("is_kept"))
