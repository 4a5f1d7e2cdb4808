"""Reads a target column by --negative, --unknown and the labels that a model was trained on."""

from collections.abc import Iterable

from leaflift.customers.outcomes import OutcomeLabels, deduplicate_labels, has_label
from leaflift.customers.relation import CustomerRelation, Outcome
from leaflift.errors import DataError, OptionError
from leaflift.execution.context import RunContext
from leaflift.names import find_label, format_label, format_list, parse_boolean
from leaflift.store.models import StoredModel
from leaflift.store.reference import load_reference_rows


def read_outcome(
    context: RunContext,
    customers: CustomerRelation,
    target: str,
    positive: object,
    *,
    stored: StoredModel | None = None,
    both: bool = True,
) -> Outcome:
    """Read `target` as 1, 0 or NULL. With `both`, positives and negatives must both occur.

    With `stored`, a label that neither its training data nor an option classifies is an error.
    Without it, such a label is unknown if it is a placeholder, and otherwise negative.
    """
    options = read_label_options(context, positive)
    trained = _load_trained_labels(context, stored, format_label(positive))
    declared = options.merge_defaults(trained)
    outcome = customers.read_outcome(target, positive, both=both, declared=declared)
    if stored:
        _require_known_labels(outcome, declared, trained, stored)
    if unknown := deduplicate_labels(x for x in outcome.labels.unknown if x not in options):
        context.reporter.warn(
            f"In {outcome.column!r}, rows labelled {format_list(unknown)} have no outcome. "
            "--negative LABEL counts a label as a negative."
        )
    negative = deduplicate_labels(outcome.labels.negative)
    if not stored and len(negative) > 1 and any(label not in options for label in negative):
        context.reporter.warn(
            f"In {outcome.column!r}, {format_list(negative)} all count as negatives. --unknown "
            "LABEL leaves out the rows of a label that means no outcome."
        )
    return outcome


def read_label_options(context: RunContext, positive: object) -> OutcomeLabels:
    """Return the command's `negative` and `unknown` options, each one label or several."""
    negative, unknown = map(_format_labels, (context.options.negative, context.options.unknown))
    labels = OutcomeLabels(negative, unknown)
    if positive is not None and format_label(positive) in labels:
        raise OptionError(
            f"{format_label(positive)!r} is the positive label, so it can't be --negative or "
            "--unknown."
        )
    if conflicts := [label for label in negative if has_label(unknown, label)]:
        raise OptionError(f"{format_list(conflicts)} can't be both --negative and --unknown.")
    return labels


def _format_labels(value: object) -> tuple[str, ...]:
    if isinstance(value, Iterable) and not isinstance(value, str):
        return tuple(map(format_label, value))
    return () if value is None else (format_label(value),)


def _load_trained_labels(
    context: RunContext, stored: StoredModel | None, positive: str
) -> OutcomeLabels:
    """Return the labels of the model's training or validation data, other than `positive`."""
    if stored is None or (model := stored.model).positive is None:
        return OutcomeLabels()
    labels = OutcomeLabels.from_about(model.about)
    if labels is None and model.target:
        reference = load_reference_rows(context.workspace, stored)
        if reference and reference.find_column(model.target):
            labels = reference.read_outcome(model.target, model.positive, both=False).labels
    labels = labels or OutcomeLabels()
    if find_label(positive, [model.positive]):
        return labels
    if has_label(labels.negative, positive):  # --positive names another class of the same target
        negative = (x for x in labels.negative if not has_label([positive], x))
        return OutcomeLabels((model.positive, *negative), labels.unknown)
    return OutcomeLabels()


def _require_known_labels(
    outcome: Outcome, declared: OutcomeLabels, trained: OutcomeLabels, stored: StoredModel
) -> None:
    negative = deduplicate_labels(outcome.labels.negative)
    truth = parse_boolean(outcome.positive)
    if not trained.negative and outcome.positives and len(negative) == 1:
        negative = []  # a binary target, whose other label the model doesn't record
    elif truth is not None and (
        not trained.negative or (not truth) in map(parse_boolean, trained.negative)
    ):
        negative = [label for label in negative if parse_boolean(label) is not (not truth)]
    labels = (*negative, *outcome.labels.unknown)
    if unseen := deduplicate_labels(label for label in labels if label not in declared):
        raise DataError(
            f"The target {outcome.column!r} has labels that {stored} doesn't know: "
            f"{format_list(unseen)}. The positive label is {outcome.positive!r}. Pass "
            "--negative LABEL for a negative, --unknown LABEL for one that means no outcome, or "
            "--positive LABEL."
        )
