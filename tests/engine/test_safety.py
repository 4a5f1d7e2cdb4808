"""Atomic results, table ownership and password redaction on PostgreSQL and Spark."""

import subprocess
import sys

import pytest

import leaflift
from leaflift.errors import EngineError, LeafliftError, OptionError, WorkspaceError
from leaflift.models.model import Feature, Model
from leaflift.models.tree import CategorySplit, Leaf, Tree
from tests.support import servers
from tests.support.requirements import require_dependency

LABEL = "${env:HOME} it's 100% \\n"
SPLIT = CategorySplit("plan", frozenset({LABEL}), False, False, 1, 2)
TREE = Tree({0: SPLIT, 1: Leaf(0.75), 2: Leaf(0.25)})
MODEL = Model((Feature("plan", "category", (LABEL, "other")),), (TREE,), id="Key")
postgres_group = pytest.mark.xdist_group("postgres")


def create_members(ws, server):
    """Add `MODEL` to `ws`, create the table `members` in `ws` and `server`, and return `ws`."""
    ws.add_model("m", MODEL)
    rows = "select 'a' as \"Key\", ? as plan union all select 'b', 'other'"
    ws.connection.execute(f"create table members as {rows}", [LABEL])
    server.create_table("members", ws.query("from members"))
    return ws


def fetch_scores(server, prefix):
    return sorted(server.execute(f"select probability from {prefix}_scores").probability)


def test_failed_run_preserves_previous_results(ws, server, monkeypatch):
    result = create_members(ws, server).score("members", engine=server.address, into="kept")
    assert result.fetchall() == [("kept_scores", 2)]
    assert fetch_scores(server, "kept") == [0.25, 0.75]
    tables = server.list_tables()

    def raise_interrupt(*args, **keywords):
        raise KeyboardInterrupt

    # The export is the last step of a run.
    monkeypatch.setattr("leaflift.execution.results.ResultWriter.export_result", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        ws.score("members", engine=server.address, into="kept", where="plan = 'other'")
    assert fetch_scores(server, "kept") == [0.25, 0.75]
    assert server.list_tables() == tables
    monkeypatch.undo()
    ws.score("members", engine=server.address, into="kept", where="plan = 'other'")
    assert fetch_scores(server, "kept") == [0.25]
    assert server.list_tables() == tables


def test_user_table_is_never_replaced(ws, server):
    server.create_table("own_scores", ws.query("select 7e0 as probability"))
    with pytest.raises(WorkspaceError, match="not Leaflift's to replace"):
        create_members(ws, server).score("members", engine=server.address, into="own")
    assert fetch_scores(server, "own") == [7]
    assert "own_drift" not in server.list_tables()


def test_missing_table_and_invalid_sql_raise_leaflift_errors(ws, server):
    create_members(ws, server)
    with pytest.raises(LeafliftError, match="Did you mean 'members'"):
        ws.score("member", engine=server.address)
    with pytest.raises(EngineError):
        ws.score("members", engine=server.address, where="cast(plan as int) > 0")


@postgres_group
def test_dependent_view_remains_valid_after_a_rerun(ws, postgres):
    create_members(ws, postgres).score("public.members", engine=postgres.address, into="Viewed")
    postgres.execute("create view best as select * from viewed_scores where probability > 0.5")
    ws.score("members", engine=postgres.address, into="Viewed")
    assert postgres.execute("select * from best").Key.tolist() == ["a"]


@postgres_group
def test_password_is_absent_from_output_and_files(cli, postgres, tmp_path):
    with leaflift.connect() as ws:
        create_members(ws, postgres)
    unknown_user_url, password = postgres.address.replace("crm:", "nobody:"), servers.PASSWORD
    outputs = [
        cli("score members --show-sql --into safe --engine", postgres.address),
        cli("report --into safe"),
        cli("score members --engine", unknown_user_url, status=1),
        cli("score members --engine", postgres.address.replace("postgresql", "pg"), status=1),
        cli("score", postgres.address, status=1),
    ]
    assert "authentication failed" in outputs[2].output
    assert not any(password in result.output for result in outputs)
    assert not any(password.encode() in file.read_bytes() for file in tmp_path.iterdir())


@pytest.mark.parametrize("password", ["pa@ss", "pa/ss", "pa%zz"])
def test_ambiguous_url_is_rejected_without_echoing_the_password(ws, password):
    with pytest.raises(OptionError, match="write @ as %40") as error:
        ws.score("members", engine=f"postgresql://crm:{password}@127.0.0.1:1/crm")
    assert password not in str(error.value)


@pytest.mark.slow
def test_cli_reads_the_metastore_of_a_local_spark(tmp_path, monkeypatch):
    require_dependency(servers.has_spark(), "pyspark with Java (make .venv/.has-spark)")
    monkeypatch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
    monkeypatch.setenv("JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1 -Dspark.ui.enabled=false")
    with leaflift.connect(tmp_path / "leaflift.duckdb") as ws:
        ws.add_model("m", MODEL)
    setup_script = (
        "from pyspark.sql import SparkSession;"
        "spark = SparkSession.builder.master('local').enableHiveSupport().getOrCreate();"
        "spark.sql(\"create table members as select 1 Key, 'other' plan\")"
    )
    command = ["-m", "leaflift", "score", "members", "--engine", "local[*]"]
    for arguments in (["-c", setup_script], command):
        process = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True)
        assert process.returncode == 0, process.stderr
    assert b"Scored 1 customers" in process.stdout
    assert list((tmp_path / "spark-warehouse" / "m_scores").glob("*.parquet"))


@postgres_group
def test_results_go_to_the_first_schema_of_the_search_path(ws, postgres):
    create_members(ws, postgres).score("members", engine=postgres.address, into="staged")
    postgres.execute("create schema dev")
    address = f"{postgres.address}?options=-csearch_path%3Ddev,public"
    for _ in range(2):
        ws.score("members", engine=address, into="staged", where="plan = 'other'")
    assert (fetch_scores(postgres, "public.staged"), fetch_scores(postgres, "dev.staged")) == (
        [0.25, 0.75],
        [0.25],
    )
