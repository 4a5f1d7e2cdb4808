"""Benchmark of CSV loading against DuckDB's `read_csv` into a table.

python -m tests.benchmarks.loading [--rows 1000000] [--threads N]
"""

import argparse
import gzip
import shutil
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb

from leaflift.data.loading import read_file
from leaflift.engine.duckdb_engine import DuckDBEngine
from tests.support.public_data import DATA_DIRECTORY
from tests.support.synthetic import create_customers
from tests.support.timing import print_table


def time_loaders(path, threads, repeat_count):
    """Return the minimum milliseconds of DuckDB and of Leaflift: CPU time if `threads` is 1."""
    connection = duckdb.connect(config={"threads": threads} if threads else {})
    engine = DuckDBEngine(connection, owns_connection=True)
    clock = time.process_time if threads == 1 else time.perf_counter

    def load_with_duckdb():
        connection.execute("create temp table baseline as from read_csv(?)", [str(path)])

    def load_with_leaflift():
        read_file(engine, str(path), {}, warn=lambda message: None)

    times = {load_with_duckdb: [], load_with_leaflift: []}
    for _ in range(repeat_count):
        for load, durations in times.items():
            with engine.scope_temporary_tables():
                start = clock()
                load()
                durations.append(1000 * (clock() - start))
            connection.execute("drop table if exists baseline")
    engine.close()
    return min(times[load_with_duckdb]), min(times[load_with_leaflift])


def generate_files(directory, rows):
    """Yield pairs of a label and a path in `directory`. Each file may overwrite the previous."""
    connection, path = duckdb.connect(), Path(directory, "customers.csv")
    sizes = [(size, 16) for size in (100, 1_000, 10_000) if size < rows]
    for size, columns in [*sizes, (rows // 10, 200), (rows, 16)]:
        connection.execute("drop table if exists customers")
        create_customers(connection, "customers", size, columns=columns)
        connection.table("customers").write_csv(str(path))
        yield f"clean, {size:,} rows, {columns} attributes", path
    gzip_path = path.with_suffix(".csv.gz")
    with path.open("rb") as source, gzip.open(gzip_path, "wb", compresslevel=1) as target:
        shutil.copyfileobj(source, target)
    yield "the same, gzip", gzip_path
    path.write_bytes(path.read_bytes().replace(b",", b", ", 1000))
    yield "the same, with stray spaces", path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()

    def measure_file(label, path):
        repeat_count = 3 if path.stat().st_size > 2_000_000 else 10
        duckdb_ms, leaflift_ms = time_loaders(path, options.threads, repeat_count)
        return [label, duckdb_ms, leaflift_ms, leaflift_ms / duckdb_ms]

    public_paths = [
        path for path in sorted(DATA_DIRECTORY.glob("*.csv")) if "costs" not in path.name
    ]
    with TemporaryDirectory() as directory:
        rows = [
            measure_file(label, path) for label, path in generate_files(directory, options.rows)
        ]
    rows += [measure_file(path.name, path) for path in public_paths]
    print_table(["file", "read_csv, ms", "Leaflift, ms", "ratio"], rows)


if __name__ == "__main__":
    main()
