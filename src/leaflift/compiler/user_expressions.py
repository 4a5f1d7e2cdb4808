"""Parses user-supplied scalar expressions (`--value`, `--where`, offers) over a row's columns."""

from collections.abc import Collection

import sqlglot
from sqlglot import exp

from leaflift import limits
from leaflift.compiler import build
from leaflift.compiler.render import extend_recursion_limit
from leaflift.errors import OptionError
from leaflift.names import find_name, parse_number, suggest_name

# An allow-list: anything else could read a file, another table or the environment.
_ALLOWED_NODE_TYPES = (
    *(exp.Column, exp.Identifier, exp.Literal, exp.Boolean, exp.Null, exp.Paren, exp.Var),
    *(exp.Add, exp.Sub, exp.Mul, exp.Div, exp.IntDiv, exp.Mod, exp.Neg, exp.Pow),
    *(exp.EQ, exp.NEQ, exp.LT, exp.LTE, exp.GT, exp.GTE, exp.NullSafeEQ, exp.NullSafeNEQ),
    *(exp.And, exp.Or, exp.Not, exp.Is, exp.In, exp.Between, exp.Like, exp.ILike),
    *(exp.Case, exp.If, exp.Coalesce, exp.Nullif, exp.Least, exp.Greatest),
    *(exp.Abs, exp.Round, exp.Floor, exp.Ceil, exp.Sqrt, exp.Ln, exp.Log, exp.Exp, exp.Sign),
    *(exp.Lower, exp.Upper, exp.Trim, exp.Length, exp.Substring, exp.Left, exp.Right),
    *(exp.StartsWith, exp.EndsWith, exp.Contains, exp.DPipe, exp.Concat),
    *(exp.Cast, exp.TryCast, exp.DataType, exp.DataTypeParam, exp.Interval),
    *(exp.CurrentDate, exp.Extract, exp.Year, exp.Month, exp.Day, exp.DateDiff),
)


@extend_recursion_limit()
def parse_expression(text: str | float, columns: Collection[str], option_name: str) -> exp.Expr:
    """Parse `text` over `columns`. `option_name` identifies it in errors, e.g. `--value`."""
    text = str(text)
    if (number := parse_number(text)) is not None:
        return build.literal(number)
    if (name := find_name(text, columns)) is not None:  # needs no quotes, even with spaces
        return build.column(name)
    max_length = limits.MAX_EXPRESSION_CHARACTERS
    limits.require_within(len(text), max_length, f"characters in {option_name}", OptionError)
    parsed = build.parenthesize(_parse_condition(text, option_name))
    for node in list(parsed.walk()):
        if not isinstance(node, _ALLOWED_NODE_TYPES):
            raise OptionError(
                f"{option_name} may use only the row's columns, constants, arithmetic, comparisons "
                f"and simple functions, not {node.sql('duckdb')!r:.80}."
            )
        limits.require_within(
            node.depth, limits.MAX_EXPRESSION_DEPTH, f"nested parts in {option_name}", OptionError
        )
        if isinstance(node, exp.Column):
            column_name = ".".join(part.name for part in node.parts)
            if (name := find_name(column_name, columns)) is None:
                raise OptionError(
                    f"{option_name} names a column {column_name!r} that the data doesn't have. "
                    + suggest_name(column_name, columns)
                )
            resolved = build.column(name)
            parsed = resolved if node is parsed else parsed
            node.replace(resolved)
    return parsed


def _parse_condition(text: str, option_name: str) -> exp.Expr:
    try:
        (parsed,) = sqlglot.Dialect.get_or_raise("duckdb").parse_into(exp.Condition, text)
        if parsed is not None:
            parsed.sql("duckdb")
            return parsed
    except Exception:  # sqlglot raises built-in exceptions too on malformed input
        pass
    raise OptionError(
        f"{option_name} is not a valid expression: {text!r:.200}. Put text in 'single quotes', "
        'and a column name that has spaces in "double quotes".'
    )
