"""Start-up, `run` on the telco file, and `run` on a large CSV against a pandas script."""

import argparse
import tempfile
from pathlib import Path

import duckdb

from tests.benchmarks import leaf_loop
from tests.support.public_data import DATA_DIRECTORY
from tests.support.synthetic import create_customers
from tests.support.timing import measure_command, print_table

TELCO_COMMAND = (
    f"run {DATA_DIRECTORY}/telco_churn.csv --target Churn --positive Yes --id customerID --costs "
    f"{DATA_DIRECTORY}/telco_costs.csv --value 'MonthlyCharges * 12' --goal lower "
    "--report report.html"
)
LARGE_FILE_COMMAND = (
    "run customers.csv --target churn --positive yes --id id --costs costs.csv "
    "--value 'fee * 12' --goal lower"
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    rows = parser.parse_args().rows
    with (
        tempfile.TemporaryDirectory() as directory,
        duckdb.connect(f"{directory}/generated.db") as connection,
    ):
        table_rows = [["--help", *min(measure_command("--help") for _ in range(5))]]
        if DATA_DIRECTORY.is_dir():
            runs = (
                measure_command(f"{TELCO_COMMAND} --db {n}.duckdb", directory) for n in range(5)
            )
            table_rows.append(["run on telco_churn.csv", *min(runs)])
        create_customers(connection, "customers", rows, seed=41)
        connection.execute(f"copy customers to '{directory}/customers.csv'")
        leaf_loop.build_cost_table().to_csv(Path(directory) / "costs.csv", index=False)
        script = measure_command("customers.csv", directory, "tests.benchmarks.pandas_script")
        table_rows.append([f"pandas script, {rows:,} rows", *script])
        table_rows.append(
            ["run", *measure_command(f"{LARGE_FILE_COMMAND} --report report.html", directory)]
        )
        unvalidated = measure_command(
            f"{LARGE_FILE_COMMAND} --min-support 0 --db unvalidated.duckdb", directory
        )
        table_rows.append(["run --min-support 0, no report", *unvalidated])
    print_table(["work", "seconds", "peak MB"], table_rows)


if __name__ == "__main__":
    main()
