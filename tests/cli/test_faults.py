"""Fault injection into real processes. Each file must be updated atomically or not at all.

LEAFLIFT_TEST_KILLS sets how many times each command is killed.
"""

import os
import random
import resource
import shlex
import shutil
import signal
import subprocess
import sys
import time

import duckdb
import pytest

import leaflift
from tests.support.synthetic import create_customers

pytestmark = [pytest.mark.xdist_group("faults"), pytest.mark.slow]

KILL_COUNT = int(os.environ.get("LEAFLIFT_TEST_KILLS", "2"))
ADVICE = "--costs costs.csv --value 'fee * 12' --goal lower"
COMMANDS = {
    "run": f"run customers.csv --target churn --positive yes --id id --seed 1 {ADVICE}",
    "score": "score customers.csv --seed 1",
    "plan": f"plan customers.csv --capacity 50 --min-support 0 {ADVICE}",
}
OLD_OUTPUT = b"the old result\n"


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("template")
    with duckdb.connect() as connection:
        create_customers(connection, "customers", 3_000)
        connection.sql("select id, fee, tenure, contract, churn from customers").write_csv(
            str(directory / "customers.csv")
        )
    (directory / "costs.csv").write_text("attribute,from,to,cost\ncontract,*,two years,50\n")
    (directory / "out.csv").write_bytes(OLD_OUTPUT)
    with leaflift.connect(directory / "leaflift.duckdb") as ws:
        ws.run(directory / "customers.csv", target="churn", positive="yes", id="id")
    return directory


@pytest.fixture
def directory(template_directory, tmp_path):
    return shutil.copytree(template_directory, tmp_path / "work")


def start_process(line, directory, **popen_options):
    arguments = [sys.executable, "-m", "leaflift", *shlex.split(line), "--out", "out.csv"]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(arguments, cwd=directory, **pipes, **popen_options)


def wait_for_exit(process):
    return process.communicate(timeout=120)[1], process.returncode


def read_state(directory):
    """Return each table's row count and checksum of integer columns, and the output file."""
    tables = {}
    with duckdb.connect(directory / "leaflift.duckdb", read_only=True) as connection:
        for (name,) in connection.sql("select table_name from duckdb_tables()").fetchall():
            rows = connection.table(name)
            types = dict(zip(rows.columns, map(str, rows.types), strict=True))
            arguments = ", ".join(["0", *(column for column in types if "INT" in types[column])])
            tables[name] = rows.aggregate(f"count(*), sum(hash({arguments}))").fetchall()
    return tables, (directory / "out.csv").read_bytes()


@pytest.mark.parametrize("command", COMMANDS)
def test_sigkill_at_a_random_time_is_atomic(template_directory, directory, command):
    old, start_time = read_state(directory), time.monotonic()
    assert wait_for_exit(start_process(COMMANDS[command], directory))[1] == 0
    seconds, new, rng = time.monotonic() - start_time, read_state(directory), random.Random(command)
    assert new[0] != old[0] and new[1] != old[1]
    for attempt in range(KILL_COUNT):
        shutil.rmtree(directory)
        shutil.copytree(template_directory, directory)
        process = start_process(COMMANDS[command], directory)
        # Every second kill is in the last 20% of the run, which includes the writes.
        time.sleep(seconds * rng.uniform(0.8 * (attempt % 2), 1))
        process.kill()
        wait_for_exit(process)
        tables, out = read_state(directory)
        assert tables in (old[0], new[0]) and out in (old[1], new[1])


def test_ctrl_c_stops_a_long_query_and_changes_nothing(directory):
    huge_view = "select range as id, customers.* exclude (id) from range(1e11::bigint), customers"
    with duckdb.connect(directory / "leaflift.duckdb") as connection:
        connection.execute(f"create table customers as from '{directory}/customers.csv'")
        connection.execute(f"create view huge_view as {huge_view}")
    old = read_state(directory)
    process = start_process(
        "score huge_view --show-sql --memory-limit 500MB",
        directory,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    next(line for line in process.stderr if "COUNT(DISTINCT" in line)
    time.sleep(0.3)
    process.send_signal(signal.SIGINT)
    message, status = wait_for_exit(process)
    assert status == 1 and "Aborted" in message and "Traceback" not in message
    assert read_state(directory) == old


@pytest.mark.parametrize("max_bytes", [20_000, 90_000])
def test_a_file_size_limit_leaves_the_workspace_unchanged(directory, max_bytes):
    """The output file exceeds the smaller limit, and the write-ahead log exceeds both."""
    old = read_state(directory)
    limit = resource.RLIMIT_FSIZE, (max_bytes, max_bytes)
    line = COMMANDS["run"].split(" --costs")[0]
    process = start_process(line, directory, preexec_fn=lambda: resource.setrlimit(*limit))
    message, status = wait_for_exit(process)
    assert status == 1 and "File too large" in message and "Traceback" not in message
    tables, out = read_state(directory)
    assert tables == old[0] and (out == OLD_OUTPUT or out.count(b"\n") == 3_001)
    assert not list(directory.glob(".leaflift-*"))


def test_an_invalid_last_row_changes_nothing(directory):
    old = read_state(directory)
    with (directory / "customers.csv").open("a") as file:
        file.write("3001,twelve,3,monthly,no\n")
    message, status = wait_for_exit(start_process(COMMANDS["score"], directory))
    assert status == 1 and "twelve" in message and "Traceback" not in message
    assert read_state(directory) == old
