"""Loads the queries in sql/, and binds their `$placeholders` to expression trees."""

from functools import cache
from typing import cast

import sqlglot
from sqlglot import exp

from leaflift.compiler.fragments import Binding, bind_placeholders
from leaflift.compiler.render import rename_ctes
from leaflift.resources import get_resource_directory


def read_sql_file(name: str) -> str:
    return (get_resource_directory("sql") / f"{name}.sql").read_text(encoding="utf-8")


@cache
def _parse_file(name: str) -> exp.Expr:
    query = sqlglot.parse_one(read_sql_file(name), read="duckdb")
    rename_ctes(query, "leaflift_")  # a user's table may be named `ranked` too
    return query


def load_query(name: str, /, **bindings: Binding) -> exp.Query:
    """Return the query in sql/<name>.sql, bound with `bind_placeholders`."""
    return cast(exp.Query, bind_placeholders(_parse_file(name), bindings))
