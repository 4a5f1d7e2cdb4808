"""`score` from Parquet to Parquet under a memory limit, at two sizes."""

import argparse
import tempfile

import leaflift
from tests.support.synthetic import create_customers
from tests.support.timing import measure_command, print_table


def measure_scoring(rows, memory_limit):
    with tempfile.TemporaryDirectory() as directory:
        with leaflift.connect(f"{directory}/leaflift.duckdb") as ws:
            create_customers(ws.connection, "past", 100_000, seed=51)
            ws.train("past", target="churn", positive="yes", id="id")
            create_customers(ws.connection, "current", rows, seed=52, kind="view")
            ws.query("select * exclude (churn) from current", out=f"{directory}/in.parquet")
        command_line = f"score in.parquet --out out.parquet --memory-limit {memory_limit}"
        return [f"{rows:,}", *measure_command(command_line, directory)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[5_000_000, 50_000_000])
    parser.add_argument("--memory-limit", default="1500MB")
    arguments = parser.parse_args()
    table_rows = [measure_scoring(rows, arguments.memory_limit) for rows in arguments.rows]
    print_table(["customers", "seconds", "peak MB"], table_rows)


if __name__ == "__main__":
    main()
