import csv
import io
import json

import pytest
from click.testing import CliRunner

from leaflift.cli.main import main

LABEL = "basic → Łódź 東京"


@pytest.fixture
def run_query(tmp_path):
    """Return the bytes that `query` prints on a Windows-1252 terminal."""

    def invoke_query(*options):
        statement = f"select '{LABEL}' as change"
        arguments = ["query", statement, "--db", str(tmp_path / "w.duckdb"), *options]
        CliRunner().invoke(main, ["query", "create or replace table t (x int)", *arguments[2:4]])
        result = CliRunner(charset="cp1252").invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.stderr
        return result.stdout_bytes

    return invoke_query


def test_rows_are_utf_8_on_any_terminal(run_query):
    text = run_query("--format", "csv").decode()
    assert list(csv.reader(io.StringIO(text))) == [["change"], [LABEL]]
    assert json.loads(run_query("--format", "json")) == [{"change": LABEL}]


def test_a_table_escapes_characters_that_the_terminal_lacks(run_query):
    assert LABEL.encode("cp1252", "backslashreplace") in run_query()
