"""The run log, and the registry of result tables."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from typing import Any
from uuid import uuid4

from sqlglot import exp

from leaflift.compiler import build
from leaflift.compiler.fragments import bind_query, bind_sql
from leaflift.engine.duckdb_engine import DuckDBEngine
from leaflift.engine.sql_files import load_query
from leaflift.store.schema import has_schema, insert_row

_JSON_FIELDS = ("options", "summary", "notes")


def _get_utc_time() -> datetime:
    return datetime.now(UTC).replace(tzinfo=None)


@dataclass
class Run:
    """One row of `leaflift_runs`."""

    command: str
    options: dict[str, Any]
    # The letter keeps a spreadsheet from reading the id as a number.
    run_id: str = field(default_factory=lambda: "r" + uuid4().hex[:11])
    started_at: datetime = field(default_factory=_get_utc_time)
    model: str | None = None
    model_version: int | None = None
    sql_form: str | None = None
    row_count: int | None = None
    seconds: float = 0.0
    summary: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class StoredResult:
    """A result table, and the run that created it."""

    name: str
    engine: str  # "duckdb" if the workspace holds it
    run: Run

    @property
    def table(self) -> exp.Table:
        return build.table(self.name)


def log_run(workspace: DuckDBEngine, run: Run) -> None:
    run.seconds = (_get_utc_time() - run.started_at).total_seconds()
    row = {column.name: getattr(run, column.name) for column in fields(run)}
    encoded = {
        name: json.dumps(_to_json_value(row[name]), ensure_ascii=False) for name in _JSON_FIELDS
    }
    insert_row(workspace, "leaflift_runs", row | encoded)


def log_result(workspace: DuckDBEngine, prefix: str, suffix: str, run: Run, engine: str) -> None:
    delete_result(workspace, prefix, suffix)
    row = {"table_name": f"{prefix}_{suffix}", "prefix": prefix, "suffix": suffix}
    insert_row(workspace, "leaflift_results", row | {"run_id": run.run_id, "engine": engine})


def delete_result(workspace: DuckDBEngine, prefix: str, suffix: str) -> None:
    statement = "delete from leaflift_results where lower(table_name) = $name and suffix = $suffix"
    workspace.fetch_rows(bind_sql(statement, name=f"{prefix}_{suffix}".lower(), suffix=suffix))


def list_results(workspace: DuckDBEngine) -> list[dict[str, Any]]:
    """Return each row of `leaflift_results`, with the model and version of its run."""
    query = bind_query(
        "select results.*, model, model_version "
        "from leaflift_results as results left join leaflift_runs using (run_id)"
    )
    return workspace.fetch_records(query)


def list_stored_results(workspace: DuckDBEngine, prefix: str) -> dict[str, StoredResult]:
    """Return the results under `prefix` by suffix, oldest first, except those a user removed."""
    results = {}
    query = load_query("workspace/results", prefix=prefix)
    for row in workspace.fetch_records(query) if has_schema(workspace) else ():
        name, suffix, engine = row.pop("table_name"), row.pop("suffix"), row.pop("engine")
        run = Run(**row | {column: json.loads(row[column]) for column in _JSON_FIELDS})
        results[suffix] = StoredResult(name, engine, run)
    return results


def _to_json_value(value: object) -> object:
    """Convert `value` to strict JSON. An object such as a frame becomes its type name."""
    if isinstance(value, Mapping):
        return {str(key): _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    if value is None or isinstance(value, str | int):
        return value
    if hasattr(value, "__float__") and not getattr(value, "ndim", 0):
        number = value.item() if hasattr(value, "item") else float(value)
        return number if math.isfinite(number) else None
    is_text = hasattr(value, "__fspath__") or hasattr(value, "isoformat")
    return str(value) if is_text else f"<{type(value).__name__}>"
