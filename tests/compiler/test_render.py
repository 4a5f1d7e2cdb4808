import sys

import pytest

from leaflift import limits
from leaflift.compiler import build
from leaflift.compiler.render import render_sql
from leaflift.compiler.user_expressions import parse_expression
from leaflift.errors import OptionError


@pytest.fixture(autouse=True)
def default_recursion_limit():
    previous_limit = sys.getrecursionlimit()
    sys.setrecursionlimit(1_000)
    yield
    final_limit = sys.getrecursionlimit()
    sys.setrecursionlimit(previous_limit)
    assert final_limit == 1_000


def test_expression_at_the_tree_depth_limit_is_rendered():
    expression = build.literal(0)
    for _ in range(limits.MAX_TREE_DEPTH):
        expression = build.case([(build.column("x"), build.cast(expression, "int"))])
    assert render_sql(expression).count("CASE") == limits.MAX_TREE_DEPTH


def test_user_expression_is_parsed_up_to_the_depth_limit():
    def parse_nested(depth):
        return parse_expression("abs(" * depth + "x" + ")" * depth, ["x"], "--value")

    assert render_sql(parse_nested(limits.MAX_EXPRESSION_DEPTH - 1)).count("ABS") == 99
    with pytest.raises(OptionError, match="Too many nested parts"):
        parse_nested(limits.MAX_EXPRESSION_DEPTH + 1)
