import duckdb
import pytest
from sqlglot import exp, parse_one

from leaflift.compiler import build
from leaflift.compiler.fragments import bind_placeholders, bind_sql
from leaflift.compiler.render import render_sql


def evaluate_expression(expression):
    return duckdb.execute(f"select {render_sql(expression)}").fetchall()[0][0]


@pytest.mark.parametrize(
    ("fragment", "expected"),
    [("$x * $y", -15), ("$y - $x", -8), ("-$y", 3), ("$x * $x", 25), ("$x", 5), ("$x / 2", 2.5)],
)
def test_operands_keep_their_precedence(fragment, expected):
    assert evaluate_expression(bind_sql(fragment, x=build.binary(exp.Add, 2, 3), y=-3)) == expected


def test_value_bound_twice_is_copied():
    product = bind_sql("$x * $x", x=build.column("x"))
    assert product.left == product.right
    assert product.left is not product.right


def test_cached_parse_is_not_mutated():
    assert [evaluate_expression(bind_sql("$x + 1", x=x)) for x in (1, 2)] == [2, 3]


def test_fractional_literals_are_doubles():
    assert evaluate_expression(bind_sql("typeof(0.1) || typeof($x)", x=0.1)) == "DOUBLEDOUBLE"


@pytest.mark.parametrize("dialect", ["duckdb", "postgres", "spark", "sqlite"])
def test_division_renders_as_the_builder_does(dialect):
    x, y = build.column("x"), build.column("y")
    expected = render_sql(build.binary(exp.Div, x, y), dialect)
    assert render_sql(bind_sql("$x / $y", x=x, y=y), dialect) == expected


def test_strings_and_lists_are_bound_as_literals():
    labels = ["it's", "$label"]
    assert evaluate_expression(bind_sql("$label in ($labels)", label="it's", labels=labels)) is True


def test_query_is_aliased_by_its_placeholder():
    template = parse_one("select sum(items.x) from $items", read="duckdb")
    items = build.select_values({"x": "bigint"}, [[1], [2]])
    query = bind_placeholders(template, {"items": items})
    assert duckdb.execute(render_sql(query)).fetchall() == [(3,)]
    assert template.find(exp.Placeholder)
