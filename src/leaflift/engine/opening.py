"""Opens the workspace database, and connects to remote engines."""

import re
import time
from pathlib import Path
from typing import Any

import duckdb

from leaflift.engine.base import Engine
from leaflift.engine.duckdb_engine import DuckDBEngine
from leaflift.errors import OptionError, WorkspaceError
lazy from leaflift.engine.postgres_engine import PostgresEngine  # the drivers are optional
lazy from leaflift.engine.spark_engine import SparkEngine

_RETRY_SECONDS = 0.2
_POSTGRES_URL = re.compile(r"postgres(ql)?://.*", re.DOTALL)
_SPARK_MASTER = re.compile(r"spark://[^@]+|local(\[[^\]]+\])?|local-cluster\[[^\]]+\]")


def open_workspace(
    path: str | Path, *, read_only: bool, memory_limit: str | None, wait: float
) -> DuckDBEngine:
    if read_only and not Path(path).exists():  # reading must not create a file
        path, read_only = ":memory:", False
    config: dict[str, str | bool | int | float | list[str]] = {
        "storage_compatibility_version": "v1.0.0",  # so that DuckDB 1.x clients can open it
        "autoinstall_known_extensions": False,
    }
    if memory_limit:
        config["memory_limit"] = memory_limit
    deadline = time.monotonic() + wait
    while True:
        try:
            connection = duckdb.connect(path, read_only=read_only, config=config)
        except duckdb.Error as error:
            if "lock on file" not in str(error):
                raise WorkspaceError(f"Can't open the workspace {path}: {error}") from error
            if time.monotonic() >= deadline:
                raise WorkspaceError(
                    f"Another program holds the workspace {path}. Close it there, or wait for it "
                    "with --wait SECONDS."
                ) from error
            time.sleep(_RETRY_SECONDS)
        else:
            connection.execute("set enable_progress_bar = false")
            return DuckDBEngine(connection, owns_connection=True)


def is_read_only_script(statements: str) -> bool:
    """Return whether `statements` can run in a read-only workspace."""
    try:
        types = {statement.type for statement in duckdb.extract_statements(statements)}
    except duckdb.Error:
        return True  # running it reports the error
    return types <= {duckdb.StatementType.SELECT, duckdb.StatementType.EXPLAIN}


def open_remote_engine(address: Any) -> Engine:
    """Connect to `address`. Error messages omit it, because it may contain a password."""
    is_text = isinstance(address, str)
    is_postgres = is_text and _POSTGRES_URL.fullmatch(address)
    if not is_postgres and not (
        _SPARK_MASTER.fullmatch(address) if is_text else _is_spark_session(address)
    ):
        raise OptionError(
            "--engine must be postgresql://…, spark://…, local[*] or, in Python, a SparkSession."
        )
    try:
        return PostgresEngine(address) if is_postgres else SparkEngine(address)
    except ModuleNotFoundError as error:
        extra = "postgres" if is_postgres else "spark"
        raise OptionError(
            f"This engine needs {error.name}. Install Leaflift with its extra: "
            f'pip install ".[{extra}]".'
        ) from None


def _is_spark_session(address: object) -> bool:
    return any(kind.__name__ == "SparkSession" for kind in type(address).__mro__)
