"""Draws the training sample in SQL, infers each column's feature kind, and loads it as a frame."""

from collections.abc import Mapping
from dataclasses import dataclass

import pandas as pd
from sqlglot import exp

from leaflift.compiler import build
from leaflift.compiler.hashing import HASH_RANGE
from leaflift.compiler.inputs import NULL_MARKERS, coerce_feature
from leaflift.customers.relation import CustomerRelation, Outcome
from leaflift.engine.base import Engine
from leaflift.engine.duckdb_engine import DuckDBEngine
from leaflift.engine.sql_files import load_query
from leaflift.errors import DataError
from leaflift.models.model import Feature, FeatureKind
from leaflift.settings import Settings
from leaflift.store.reference import HOLDOUT, OUTCOME, ROW
from leaflift.training.encoding import MAX_RANKED_LABELS
from leaflift.training.options import TrainingOptions

HASH_KEY = "leaflift_hash_key"
CUSTOMER = "leaflift_customer"
MIN_ROWS = 10_000
MAX_ROWS = 500_000
MAX_VALUES = 20_000_000  # rows × columns, which bounds memory
_DATE_TYPES = exp.DataType.TEMPORAL_TYPES - {exp.DataType.Type.TIME, exp.DataType.Type.TIMETZ}


@dataclass(frozen=True)
class Sample:
    """A temporary table in the workspace, with `columns`, OUTCOME, ROW and HASH_KEY."""

    engine: Engine
    table: exp.Table
    columns: dict[str, exp.DataType]
    population_size: int | None  # None if the sample has every labelled row

    def infer_feature_kind(self, name: str) -> FeatureKind | None:
        """Return None for a type that no split can test, such as a list."""
        column_type = self.columns[name]
        if column_type.is_type("boolean", "enum", "uuid"):
            return "category"
        if column_type.is_type(*exp.DataType.NUMERIC_TYPES - {exp.DataType.Type.BIT}):
            return "number"
        if column_type.is_type(*_DATE_TYPES):
            return "date"
        if not column_type.is_type(*exp.DataType.TEXT_TYPES):
            return None
        query = load_query(
            "training/text_type",
            sample_rows=self.table,
            column=build.column(name),
            missing_words=NULL_MARKERS,
            max_labels=MAX_RANKED_LABELS,
        )
        ((is_numeric, is_date),) = self.engine.fetch_rows(query)
        return "number" if is_numeric else "date" if is_date else "category"

    def load_frame(self, kinds: Mapping[str, FeatureKind], id: str | None) -> pd.DataFrame:
        """Return the columns of `kinds`, OUTCOME, ROW and CUSTOMER, ordered by HASH_KEY."""
        metadata = {
            HASH_KEY: build.column(HASH_KEY),
            CUSTOMER: build.cast(build.column(id), "varchar") if id else build.column(ROW),
            OUTCOME: build.column(OUTCOME),
        }
        values = {
            name: build.cast(build.column(name), "varchar")
            if kind == "category"
            else coerce_feature(Feature(name, kind), build.column(name), self.columns[name])
            for name, kind in kinds.items()
        }
        query = build.select({**metadata, **values, ROW: build.column(ROW)}, self.table)
        frame = self.engine.fetch_frame(query.order_by("all", dialect="duckdb", copy=False))
        return frame.astype({name: float for name, kind in kinds.items() if kind != "category"})


def draw_sample(
    workspace: DuckDBEngine,
    customers: CustomerRelation,
    outcome: Outcome,
    options: TrainingOptions,
    settings: Settings,
) -> Sample:
    """Bernoulli sampling of the labelled rows by a hash of the id, so rates need no correction."""
    labelled_count = outcome.positives + outcome.negatives
    minority_rate = min(outcome.positives, outcome.negatives) / labelled_count
    max_size = min(MAX_ROWS, max(MAX_VALUES / len(customers.columns), MIN_ROWS))
    default_size = max(settings.sample_rows, settings.sample_minority_rows / minority_rate)
    fraction = (options.sample or min(default_size, max_size)) / labelled_count
    names = [name for name in customers.columns if name not in (OUTCOME, HOLDOUT, ROW, HASH_KEY)]
    values: dict[str, exp.Expr] = {name: build.column(name) for name in names}
    values |= {
        OUTCOME: outcome.is_positive.copy(),
        HASH_KEY: customers.build_hash_key(options.seed),
    }
    if customers.id is None:
        values[ROW] = build.column(customers.key)
    condition = build.negate(build.is_null(outcome.is_positive.copy()))
    if fraction < 1:
        _require_ids(customers.filter_rows(condition.copy()))
        limit = round(fraction * HASH_RANGE)
        is_sampled = build.binary(exp.LT, customers.build_hash_key(options.seed), limit)
        condition = build.all_of([is_sampled, condition])
    table = _copy_to_workspace(workspace, customers.engine, customers.select(values, condition))
    if customers.id is not None:  # numbering after the filter keeps the source scan parallel
        numbered = [exp.Star(), build.alias(exp.Window(this=exp.RowNumber()), ROW)]
        table = workspace.materialize_query(build.select(numbered, table), "sample")
    types = workspace.get_columns(table)
    columns = {name: types[name] for name in names}
    return Sample(workspace, table, columns, labelled_count if fraction < 1 else None)


def _require_ids(labelled: CustomerRelation) -> None:
    """A NULL id has no hash, and skipping such rows could bias the sample."""
    if labelled.id and (
        count := labelled.filter_rows(build.is_null(build.column(labelled.id))).row_count
    ):
        raise DataError(
            f"The sample is drawn by {labelled.id!r}, which is empty in {count:,} labelled "
            "rows. Give every customer an id, or leave those rows out with --where."
        )


def _copy_to_workspace(workspace: DuckDBEngine, engine: Engine, query: exp.Query) -> exp.Table:
    if engine is not workspace:
        # A DataFrame loses types: nullable integers arrive as floats.
        casts = {
            name: exp.Cast(this=build.column(name), to=kind)
            if kind.is_type(*exp.DataType.NUMERIC_TYPES, *exp.DataType.TEMPORAL_TYPES, "boolean")
            else build.column(name)
            for name, kind in engine.get_columns(query).items()
        }
        query = build.select(casts, workspace.register_frame(engine.fetch_frame(query), "sample"))
    return workspace.materialize_query(query, "sample")
