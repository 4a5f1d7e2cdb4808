import json
import subprocess
import sys

import duckdb
import pandas as pd
import pytest

import leaflift
from leaflift.errors import DataError, OptionError, WorkspaceError
from tests.actions.known_cases import loyalty_costs, loyalty_customers, loyalty_model
from tests.compiler.random_models import generate_model


def run_recommend(ws, **options):
    options = {"costs": loyalty_costs(), "value": 1000, "goal": "raise"} | options
    return ws.recommend(loyalty_customers(), **options)


def test_storing_again_adds_a_version(ws):
    ws.add_model("churn", loyalty_model())
    ws.add_model("Churn", generate_model(0, "forest"))
    assert ws.models().df()[["name", "version", "kind"]].values.tolist() == [
        ["churn", 1, "tree"],
        ["churn", 2, "forest"],
    ]
    assert ws.predict(loyalty_customers(), model="churn@1").df().probability.tolist() == [0.2]
    with pytest.raises(WorkspaceError, match="no version '3'"):
        ws.sql(table="t", model="churn@3")
    ws.add_model("other", loyalty_model())
    with pytest.raises(OptionError, match="Pick a model with --model"):
        ws.sql(table="t")


@pytest.mark.parametrize("name", ["a b", "x; drop table t", "1st", "leaflift", "a" * 40, "m@2"])
def test_model_name_that_needs_quoting_is_rejected(ws, name):
    with pytest.raises(OptionError, match="letters, digits and underscores"):
        ws.add_model(name, loyalty_model())


def test_conflict_with_a_user_table_rolls_back(ws):
    ws.add_model("loyal", loyalty_model())
    ws.query("create table LOYAL_Actions as select 42 as mine")
    before = ws.query("show tables").fetchall()
    with pytest.raises(WorkspaceError, match="not Leaflift's to replace"):
        run_recommend(ws)
    assert ws.query("show tables").fetchall() == before
    assert ws.query("from loyal_actions").fetchall() == [(42,)]
    assert len(run_recommend(ws, into="trial")) == len(ws.query("from trial_actions")) == 1


def test_result_table_replaced_by_the_user_is_not_overwritten(ws):
    ws.add_model("loyal", loyalty_model())
    run_recommend(ws)
    ws.query("create or replace table loyal_actions as select 42 as mine")
    with pytest.raises(WorkspaceError, match="loyal_actions"):
        run_recommend(ws)


def test_load_replaces_only_what_it_loaded_and_only_on_request(ws):
    ws.load(pd.DataFrame({"a": [1]}), table="t")
    with pytest.raises(WorkspaceError, match="--replace"):
        ws.load(pd.DataFrame({"a": [2]}), table="t")
    assert ws.load(pd.DataFrame({"a": [2]}), table="t", replace=True).fetchall() == [(2,)]
    ws.query("create table mine as select 1")
    with pytest.raises(WorkspaceError, match="not Leaflift's to replace"):
        ws.load(pd.DataFrame({"a": [2]}), table="mine", replace=True)


def test_each_result_is_traced_to_its_run(ws):
    ws.add_model("loyal", loyalty_model())
    run_recommend(ws, max_changes=2)
    ((command, options, version, rows),) = ws.query("""
        select command, options, model_version, row_count
        from leaflift_results join leaflift_runs using (run_id)
        where table_name = 'loyal_actions'
    """).fetchall()
    assert (command, version, rows) == ("recommend", 1, 1)
    assert json.loads(options).items() >= {"max_changes": 2, "data": "<DataFrame>"}.items()


def test_callers_transaction_is_not_committed():
    connection = duckdb.connect()
    connection.execute("begin")
    with leaflift.connect(connection) as ws:
        ws.add_model("loyal", loyalty_model())
        assert len(run_recommend(ws)) == 1
    connection.rollback()
    assert connection.execute("show tables").fetchall() == []


def test_a_failure_leaves_the_connection_usable(ws):
    ws.add_model("m", generate_model(0))
    with pytest.raises(DataError, match="has no column"):
        ws.score(loyalty_customers())
    assert len(ws.models()) == 1


def test_newer_format_is_rejected_without_changes(tmp_path):
    path = tmp_path / "crm.duckdb"
    with leaflift.connect(path) as ws:
        ws.add_model("loyal", loyalty_model())
        ws.connection.execute("update leaflift_meta set format_version = 99")
    before = path.read_bytes()
    with pytest.raises(WorkspaceError, match="format version is 99"):
        leaflift.connect(path)
    assert path.read_bytes() == before


def test_locked_workspace_raises_or_waits_for_the_lock(tmp_path):
    path = tmp_path / "crm.duckdb"
    script = "import duckdb, sys, time; c = duckdb.connect(sys.argv[1]); "
    script += "print(flush=True); input(); time.sleep(0.5)"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, path], **pipes) as process:
        process.stdout.readline()
        with pytest.raises(WorkspaceError, match=r"Another program holds.*--wait"):
            leaflift.connect(path)
        process.stdin.write(b"\n")
        process.stdin.flush()
        with leaflift.connect(path, wait=60) as ws:
            assert len(ws.models()) == 0
