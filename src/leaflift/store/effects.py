"""The effect model behind each model version's latest advice."""

import json
from dataclasses import dataclass
from typing import Any

from sqlglot import exp

from leaflift.compiler import build
from leaflift.compiler.fragments import bind_sql
from leaflift.engine.duckdb_engine import DuckDBEngine
from leaflift.models.model import Model
from leaflift.models.serialization import from_json, to_json
from leaflift.store.schema import insert_row

TABLE = "leaflift_effects"


@dataclass(frozen=True)
class StoredEffects:
    model: Model
    fit: dict[str, Any]  # `EffectFit.to_document()`
    is_from_reference: bool  # whether it was fitted on the version's reference rows


def load_effects(workspace: DuckDBEngine, name: str, version: int) -> StoredEffects | None:
    if workspace.find_table(TABLE) is None:  # format 1, opened read-only
        return None
    columns = [*map(build.column, ("definition", "fit", "is_from_reference"))]
    query = build.select(columns, build.table(TABLE), _match_versions(name, [version]))
    for definition, fit, is_from_reference in workspace.fetch_rows(query):
        return StoredEffects(from_json(definition), json.loads(fit), is_from_reference)
    return None


def store_effects(
    workspace: DuckDBEngine, name: str, version: int, effects: StoredEffects, run_id: str
) -> None:
    delete_effects(workspace, name, [version])
    row = {"name": name, "version": version, "run_id": run_id}
    texts = {"definition": to_json(effects.model), "fit": json.dumps(effects.fit)}
    insert_row(workspace, TABLE, {**row, **texts, "is_from_reference": effects.is_from_reference})


def delete_effects(workspace: DuckDBEngine, name: str, versions: list[int]) -> None:
    workspace.fetch_rows(exp.delete(build.table(TABLE), where=_match_versions(name, versions)))


def _match_versions(name: str, versions: list[int]) -> exp.Expr:
    return bind_sql("name = $name and version in ($versions)", name=name, versions=versions)
