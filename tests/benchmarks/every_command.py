"""Every command through each of its interfaces, at several sizes, with a memory limit.

The steps run in order on one workspace, as a user would run them. A command's time includes
starting Python. The Python column is the same call in a process that is already warm.
"""

import argparse
import shlex
import shutil
import sys
import tempfile
from contextlib import chdir
from functools import partial
from pathlib import Path

import duckdb
import pandas as pd

import leaflift
from tests.benchmarks import leaf_loop
from tests.support.synthetic import create_customers
from tests.support.timing import measure_command, measure_min_seconds, print_table

TARGET_OPTIONS = {"target": "churn", "positive": "yes", "id": "id"}
OBJECTIVE = {"value": leaf_loop.VALUE, "goal": "lower"}
ADVICE_OPTIONS = {"costs": "costs.csv", **OBJECTIVE}
OFFERS = {
    "offer": ["Long contract", "Tenth off"],
    "attribute": ["contract", "fee"],
    "to_value": ["two years", "fee * 0.9"],
    "cost": ["65", "fee * 0.3"],
}
# The label, the command, its argument and its options.
STEPS = [
    ("load", "load", "past.csv", {"table": "past", "replace": True}),
    ("train", "train", "past", TARGET_OPTIONS),
    ("score", "score", "current", {}),
    ("gains", "gains", "past", {}),
    ("profit", "profit", "current", {"contact_cost": 20, "success_rate": 0.2, **OBJECTIVE}),
    ("costs", "costs", "current", {}),
    ("verify", "verify", "current", {}),
    ("recommend", "recommend", "current", ADVICE_OPTIONS),
    ("plan --segments", "plan", "current", {"segments": 5, **ADVICE_OPTIONS}),
    ("plan --action-sets", "plan", "current", {"action_sets": 5, **ADVICE_OPTIONS}),
    ("plan --budget", "plan", "current", {"budget": "5 for each customer", **ADVICE_OPTIONS}),
    ("offers", "offers", "current", {"offers": "offers.csv", **OBJECTIVE}),
    ("deploy", "deploy", None, {"from": "plan"}),
    ("measure", "measure", "later", {}),
    ("report", "report", None, {}),
    ("query", "query", "select decile, avg(probability) from model_scores group by 1", {}),
    ("sql", "sql", None, {"table": "current"}),
    ("export", "export", None, {"out": "model.json"}),
    ("import", "import", "model.json", {"model": "model"}),
    ("models", "models", None, {}),
    (
        "run",
        "run",
        "past",
        {"customers": "current", "report": "run.html", **TARGET_OPTIONS, **ADVICE_OPTIONS},
    ),
]
SCORED_SQL = "select *, churn = 'yes' as churned from model_predict('past')"
MACRO_QUERIES = {
    "score": "select sum(probability) from model_predict('current')",
    "gains": f"with scored as ({SCORED_SQL}) from leaflift_gains('scored', probability, churned)",
    "profit": f"with scored as ({SCORED_SQL}) from leaflift_profit('scored', probability, churned)",
}
METHODS = {"import": "import_model", "export": "export_model"}


def create_inputs(directory, rows, columns):
    with duckdb.connect(directory / "template.duckdb") as connection:
        create_customers(connection, "later", rows, 31, columns)
        connection.execute(f"copy later to '{directory}/past.csv'")
        create_customers(connection, "later", rows, 32, columns)
        connection.execute("create table current as select * exclude (churn) from later")
        connection.execute("create or replace table later as select id, churn from later")
    leaf_loop.build_cost_table().to_csv(directory / "costs.csv", index=False)
    pd.DataFrame(OFFERS).to_csv(directory / "offers.csv", index=False)
    shutil.copy(directory / "template.duckdb", directory / "leaflift.duckdb")


def format_command_line(command, argument, options):
    tokens = [command, *([argument] if argument else [])]
    for name, value in options.items():
        tokens += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    return shlex.join(tokens)


def measure_cli_steps(steps, memory_limit):
    results = {}
    for label, *step in steps:
        results[label] = measure_command(
            f"{format_command_line(*step)} --memory-limit {memory_limit}"
        )
        print(label, *results[label], file=sys.stderr)
    return results


def measure_python_steps(steps, memory_limit):
    python_seconds, sql_seconds = {}, {}
    with leaflift.connect("template.duckdb", memory_limit=memory_limit) as ws:
        ws.on_note = lambda _: None
        for label, command, argument, options in steps:
            keywords = {"source" if name == "from" else name: x for name, x in options.items()}
            method = getattr(ws, command, None) or getattr(ws, METHODS[command])
            call = partial(method, *([argument] if argument else []), **keywords)
            python_seconds[label] = measure_min_seconds(call, 1)
            if label in MACRO_QUERIES:
                sql_seconds[label] = measure_min_seconds(
                    partial(fetch_rows, ws, MACRO_QUERIES[label]), 1
                )
    return python_seconds, sql_seconds


def fetch_rows(ws, statement):
    return ws.connection.execute(statement).fetchall()


def measure_size(size, arguments):
    rows, columns = map(int, size.split("x"))
    steps = [
        (*step, options | ({"budget": 5 * rows} if "budget" in options else {}))
        for *step, options in STEPS
        if not arguments.only or step[1] in ("load", "train", *arguments.only)
    ]
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        create_inputs(Path(directory), rows, columns)
        commands = measure_cli_steps(steps, arguments.memory_limit)
        python_seconds, sql_seconds = measure_python_steps(
            [] if arguments.commands else steps, arguments.memory_limit
        )
    print(f"\n{rows:,} customers, {columns} attributes\n")
    table_rows = [
        [x, commands[x][0], python_seconds.get(x, ""), sql_seconds.get(x, ""), commands[x][1]]
        for x in commands
    ]
    print_table(["step", "command", "Python", "SQL", "peak MB"], table_rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = ["10000x16", "1000000x16", "10000000x16", "1000000x200"]
    parser.add_argument("--sizes", nargs="+", default=sizes, metavar="ROWSxCOLUMNS")
    parser.add_argument("--only", nargs="+", metavar="COMMAND")
    parser.add_argument("--commands", action="store_true", help="leave out Python and SQL")
    parser.add_argument("--memory-limit", default="2GB")
    arguments = parser.parse_args()
    for size in arguments.sizes:
        measure_size(size, arguments)


if __name__ == "__main__":
    main()
