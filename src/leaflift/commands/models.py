"""`import`, `export`, `verify`, `models` and `drop`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import duckdb
from sqlglot import exp

from leaflift.commands.effects import load_any_model
from leaflift.commands.training import store_description
from leaflift.compiler import build
from leaflift.customers.checks import check_labels
from leaflift.customers.outcomes import OutcomeLabels
from leaflift.data.paths import write_atomically
from leaflift.engine.sql_files import load_query
from leaflift.errors import OptionError
from leaflift.execution.context import RunContext, define_command
from leaflift.execution.options import CommandOptions, Data, InputFile
from leaflift.execution.outcomes import read_label_options, read_outcome
from leaflift.limits import require_number
from leaflift.models.model import Model
from leaflift.models.serialization import to_json
from leaflift.models.validation import validate_model
from leaflift.store.models import validate_prefix
from leaflift.store.reference import (
    choose_reference_columns,
    select_labelled_rows,
    store_reference_rows,
)
from leaflift.store.removal import drop_model
from leaflift.store.schema import has_schema
lazy from leaflift.importers import from_estimator
lazy from leaflift.importers.files import import_model_file, read_model_file, restore_feature_names
lazy from leaflift.importers.verification import build_sample_query, check_sample, create_reference


@dataclass(frozen=True, kw_only=True)
class RegisterOptions(CommandOptions):
    model: str
    estimator: Any = None
    target: str | None
    id: str | None
    validate: Data | None
    keep: Sequence[str]

    def __post_init__(self) -> None:
        validate_prefix(self.model, "--model")


@dataclass(frozen=True, kw_only=True)
class ImportOptions(RegisterOptions):
    file: InputFile
    positive: object
    trust_pickle: bool
    features: Iterable[str] | None
    classes: Iterable[Any] | None
    labels: Mapping[str, Iterable[Any]] | None
    missing: float | None
    float32: bool


@define_command("import")
def add_model(context: RunContext, options: RegisterOptions) -> Model:
    source = options.estimator
    model = validate_model(source) if isinstance(source, Model) else from_estimator(source)
    return _register_model(context, options, model)


@define_command("import")
def import_model(context: RunContext, options: ImportOptions) -> Model:
    context.reporter.report_progress("Importing")
    model = import_model_file(
        Path(options.file),
        options.trust_pickle,
        options.positive,
        features=options.features,
        classes=options.classes,
        labels=options.labels,
        missing=options.missing,
        float32=options.float32,
    )
    return _register_model(context, options, model)


def _register_model(context: RunContext, options: RegisterOptions, model: Model) -> Model:
    """Store `model`, with the labelled rows of `options.validate` as its reference rows."""
    model = replace(model, target=options.target or model.target, id=options.id or model.id)
    reporter, labels, rows = context.reporter, OutcomeLabels(), None
    if options.validate is not None:
        if (target := model.target) is None or model.positive is None:
            option = "--target" if target is None else "--positive"
            raise OptionError(f"--validate needs {option}, to read the outcome of its rows.")
        customers = context.inputs.load_customers(options.validate, model)
        model = restore_feature_names(model, customers)
        check_labels(customers, model, reporter.warn, allow_unseen=options.allow_unseen)
        outcome = read_outcome(context, customers, target, model.positive)
        model = replace(model, target=outcome.column, id=customers.id)
        kept = customers.require_columns(options.keep, "--keep")
        model, columns = choose_reference_columns(model, customers, kept)
        labels, rows = outcome.labels, select_labelled_rows(customers, outcome, columns)
    elif options.keep:
        reporter.warn("--keep has no effect without --validate: there are no rows to store.")
    labels = read_label_options(context, model.positive).merge_defaults(labels)
    labels = labels.merge_defaults(OutcomeLabels.from_about(model.about) or OutcomeLabels())
    if labels != OutcomeLabels():
        model = replace(model, about={**model.about, **labels.to_about()})
    stored = context.add_model(options.model, model)
    if rows is not None:
        reference = store_reference_rows(context.workspace, context.run.run_id, stored, rows)
        context.run.row_count = reference.row_count
    store_description(context, stored)

    shape = "one tree" if len(model.trees) == 1 else f"{len(model.trees):,} trees"
    meaning = f" It gives the probability of {model.positive!r}." if model.positive else ""
    reporter.add_summary_line(
        f"Stored {stored}: {shape} with {model.leaf_count:,} leaves, on "
        f"{len(model.used_features):,} of {len(model.features):,} columns.{meaning}"
    )
    if checked_count := model.about.get("checked_rows"):
        reporter.add_summary_line(
            f"It agrees with {model.about['library']} on {checked_count:,} rows placed on and "
            f"beside its thresholds, {_format_difference(model.about['largest_difference'])}."
        )
    if context.run.row_count:
        reporter.add_summary_line(f"Kept {context.run.row_count:,} labelled rows to judge it by.")
    return model


def _format_difference(difference: float) -> str:
    return f"to within {difference:.2g}" if difference else "exactly"


@define_command("export", writes=False)
def export_model(context: RunContext, options: CommandOptions) -> str:
    out = options.out
    if out and Path(out).suffix.lower() != ".json":
        raise OptionError(f"Can't write {out}: a model's file name must end in .json.")
    text = to_json(load_any_model(context, options.model).model)
    if out:
        with write_atomically(Path(out)) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8")
        context.reporter.add_summary_line(f"Wrote {out}.")
    return text


@dataclass(frozen=True, kw_only=True)
class VerifyOptions(CommandOptions):
    data: Data
    source: InputFile | None
    estimator: Any
    trust_pickle: bool
    rows: int
    form: str
    id: str | None
    where: str | None

    def __post_init__(self) -> None:
        require_number(self.rows, "--rows", 1, whole=True)
        if self.source is not None and self.estimator is not None:
            raise OptionError("Give the original as `source` or as `estimator`, not both.")


@define_command("verify", writes=False)
def verify(context: RunContext, options: VerifyOptions) -> duckdb.DuckDBPyRelation:
    model, original = load_any_model(context, options.model).model, options.estimator
    if options.source:
        original = read_model_file(Path(options.source), options.trust_pickle)
    customers = context.inputs.load_customers(
        options.data, model, id=options.id, where=options.where
    )
    reference, reporter = create_reference(model, original), context.reporter
    reporter.report_progress("Scoring")
    query = build_sample_query(model, customers, reference, options.rows, options.form)
    sample = context.engine.fetch_frame(query)
    reporter.report_progress("Comparing")
    comparison = check_sample(sample, customers, reference)
    row_count, difference = comparison.row_count, comparison.max_difference
    scope = f", a sample of {customers.row_count:,}" if len(sample) < customers.row_count else ""
    reporter.add_summary_line(
        f"The SQL agrees with {reference.name} on {row_count:,} rows{scope}, "
        f"{_format_difference(difference)}."
    )
    if rejected := len(sample) - row_count:
        reporter.warn(
            f"{reference.name} rejects the missing or unseen values of {rejected:,} other rows."
        )
    if original is None and model.about.get("checked_rows"):
        reporter.add_summary_line(
            f"To compare with {model.about['library']} itself, name its file with --source."
        )
    columns = build.aliases(
        {"compared_with": reference.name, "rows": row_count, "largest_difference": difference}
    )
    return context.results.export_result(exp.Select(expressions=columns))


@define_command("models", writes=False, uses_engine=False)
def list_models(context: RunContext, options: CommandOptions) -> duckdb.DuckDBPyRelation:
    query = load_query("workspace/models")
    if not has_schema(context.workspace):
        context.reporter.add_summary_line("The workspace holds no model.")
        query = build.select_empty(dict.fromkeys(query.named_selects))
    return context.results.export_result(query)


@define_command("drop", uses_engine=False)
def drop(context: RunContext, options: CommandOptions) -> None:
    if not options.model:  # such as an unset shell variable, which must not mean the only model
        raise OptionError("drop needs a model's name, as NAME or NAME@VERSION.")
    removal = drop_model(context.workspace, context.models, options.model)
    context.run.model = removal.name
    versions = ", ".join(f"{removal.name}@{version}" for version in removal.versions)
    context.reporter.add_summary_line(f"Dropped {versions}, with {len(removal.tables):,} tables.")
    if removal.remote_tables:
        context.reporter.warn(f"These stay in another engine: {', '.join(removal.remote_tables)}.")
    if removal.latest:
        context.install_macros(context.load_model(str(removal.latest)))
        if "importance" not in context.results.list_stored():  # it described the dropped version
            store_description(context, removal.latest)
