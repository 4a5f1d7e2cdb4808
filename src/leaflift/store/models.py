"""Versioned storage of models. Storing under an existing name adds a version."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from leaflift.compiler.fragments import bind_sql
from leaflift.engine.base import Record
from leaflift.engine.duckdb_engine import DuckDBEngine
from leaflift.engine.sql_files import load_query
from leaflift.errors import OptionError, WorkspaceError
from leaflift.models.model import Model
from leaflift.models.serialization import from_json, to_json
from leaflift.names import find_name, format_list, suggest_name
from leaflift.store.schema import has_schema, insert_row

# With any suffix, a name fits in 63 bytes, beyond which PostgreSQL silently truncates it.
_NAME_PATTERN = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,31}")
EFFECTS_SUFFIX = ":effects"


@dataclass(frozen=True)
class StoredModel:
    name: str
    version: int
    model: Model
    is_effects: bool = False  # whether `model` is that version's effect model

    def __str__(self) -> str:
        return f"{self.name}@{self.version}{EFFECTS_SUFFIX if self.is_effects else ''}"


def validate_prefix(name: str, option: str) -> str:
    """Return `name`, or raise unless it is an unquoted identifier that can prefix table names."""
    if not _NAME_PATTERN.fullmatch(name) or re.match(r"leaflift(_|$)", name, re.IGNORECASE):
        raise OptionError(
            f"{option} can't be {name!r}. Use up to 32 letters, digits and underscores, starting "
            "with neither a digit nor the word leaflift."
        )
    return name


class ModelStore:
    def __init__(self, workspace: DuckDBEngine) -> None:
        self._workspace = workspace
        self._cache: dict[str, StoredModel] = {}  # by run id, which is unique across rollbacks

    def list_versions(self) -> dict[str, dict[int, str]]:
        """Return the id of the run that stored each model, by name and version."""
        versions: dict[str, dict[int, str]] = {}
        if has_schema(self._workspace):
            for row in self._workspace.fetch_records(load_query("workspace/models")):
                versions.setdefault(row["name"], {})[row["version"]] = row["run_id"]
        return versions

    def add(self, name: str, model: Model, run_id: str) -> StoredModel:
        versions = self.list_versions()
        name = find_name(validate_prefix(name, "--model"), versions) or name
        # The number of a dropped version is not reused, since runs and deployments refer to it.
        query = "select max(model_version) from leaflift_runs where lower(model) = lower($name)"
        ((last_logged,),) = self._workspace.fetch_rows(bind_sql(query, name=name))
        stored = StoredModel(name, max([last_logged or 0, *versions.get(name, [])]) + 1, model)
        row: Record = {
            "name": name,
            "version": stored.version,
            "run_id": run_id,
            "kind": model.kind,
        }
        row |= {"target": model.target, "positive": model.positive, "definition": to_json(model)}
        row |= {"trees": len(model.trees), "leaves": model.leaf_count}
        insert_row(self._workspace, "leaflift_models", row)
        self._cache[run_id] = stored
        return stored

    def get(self, reference: str | None) -> StoredModel:
        name, version = self.resolve(reference)
        run_id = self.list_versions()[name][version]
        if run_id not in self._cache:
            query = bind_sql("select definition from leaflift_models where run_id = $id", id=run_id)
            ((definition,),) = self._workspace.fetch_rows(query)
            self._cache[run_id] = StoredModel(name, version, from_json(definition))
        return self._cache[run_id]

    def remove(self, name: str, versions: Sequence[int]) -> None:
        statement = "delete from leaflift_models where name = $name and version in ($versions)"
        self._workspace.fetch_rows(bind_sql(statement, name=name, versions=versions))

    def resolve(self, reference: str | None) -> tuple[str, int]:
        """Resolve `name` (its latest version), `name@2`, or None (the only model)."""
        versions = self.list_versions()
        if not versions:
            raise WorkspaceError(
                "The workspace holds no model. Make one with `leaflift train` or `leaflift "
                "import`, or name another workspace with --db."
            )
        if reference and reference.lower().endswith(EFFECTS_SUFFIX):
            raise OptionError(f"Only score, sql, export and verify take {reference!r}.")
        if reference is None and len(versions) > 1:
            raise OptionError(f"Pick a model with --model. There are {format_list(versions)}.")
        requested, separator, number = (reference or next(iter(versions))).partition("@")
        if (name := find_name(requested, versions)) is None:
            raise WorkspaceError(
                f"There is no model {requested!r}. {suggest_name(requested, versions)}"
            )
        runs = versions[name]
        if separator and number not in map(str, runs):
            raise WorkspaceError(
                f"Model {name!r} has no version {number!r}. Its versions are {format_list(runs)}."
            )
        return name, int(number) if separator else max(runs)
