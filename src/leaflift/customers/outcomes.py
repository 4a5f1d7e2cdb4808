"""Classifies the labels of a target column as positive, negative or unknown (no outcome)."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from leaflift.names import find_label, normalize_text, parse_boolean, parse_number

type Labels = str | float | Iterable[str | float]  # the value of `negative` or `unknown`

ABOUT_KEY = "outcome_labels"  # in `Model.about`

# Compared without case, spaces or punctuation, so "na" also matches "N/A", "n.a." and "#N/A".
_PLACEHOLDER = re.compile(
    r"unk(no?wn?)?|pending|na|nan|nat|null|tb[acd]|missing|blank|empty|unavailable|unspecified"
    r"|un(defined|determined|decided|resolved|labell?ed)|inprogress|censored|nodata|dontknow"
    r"|not(yet)?(applicable|available|known|recorded|set|specified)|tobe(confirmed|determined)"
    r"|unbekannt|ausstehend|inconnue?|enattente|desconocid[oa]|pendiente|sconosciuto|onbekend"
)
_PLACEHOLDER_SYMBOL = re.compile(r"\?+|\\n|#(value!|ref!|div/0!|name\?|num!)")
_AMBIGUOUS_PLACEHOLDER = re.compile(r"none|[-\u2013\u2014.]+")


@dataclass(frozen=True)
class OutcomeLabels:
    """The labels other than the positive one."""

    negative: tuple[str, ...] = ()
    unknown: tuple[str, ...] = ()

    @classmethod
    def from_about(cls, about: Mapping[str, Any]) -> Self | None:
        """Return the labels in `about`, or None if it has no valid label lists."""
        match about.get(ABOUT_KEY):
            case {"negative": [*negative], "unknown": [*unknown]}:
                return cls(tuple(map(str, negative)), tuple(map(str, unknown)))
        return None

    def to_about(self) -> dict[str, Any]:
        return {ABOUT_KEY: {"negative": list(self.negative), "unknown": list(self.unknown)}}

    def __contains__(self, label: str) -> bool:
        return has_label((*self.negative, *self.unknown), label)

    def merge_defaults(self, defaults: OutcomeLabels) -> OutcomeLabels:
        """Add the labels of `defaults` that are not classified here."""
        return OutcomeLabels(
            (*self.negative, *(x for x in defaults.negative if x not in self)),
            (*self.unknown, *(x for x in defaults.unknown if x not in self)),
        )


def classify_labels(
    labels: Collection[str], positive: str, declared: OutcomeLabels
) -> tuple[str | None, OutcomeLabels]:
    """Return `positive` as `labels` spell it (None if absent), and the other labels by class.

    A label that `declared` lacks is unknown if it is a placeholder, and otherwise negative.
    """
    # "None" and "-" are placeholders beside yes and no, but a real class beside product names.
    is_boolean = {True, False} <= set(map(parse_boolean, (positive, *labels)))
    unknown = [
        label
        for label in labels
        if has_label(declared.unknown, label)
        or (label not in declared and _is_placeholder(label, is_boolean))
    ]
    outcomes = deduplicate_labels(label for label in labels if label not in unknown)
    positive_label = find_label(positive, outcomes) or find_label(
        positive, deduplicate_labels(labels)
    )
    others = [
        label
        for label in labels
        if positive_label is None or not has_label([positive_label], label)
    ]
    return positive_label, OutcomeLabels(
        tuple(x for x in others if x not in unknown), tuple(x for x in others if x in unknown)
    )


def has_label(labels: Iterable[str], label: str) -> bool:
    """Return whether `labels` contains `label`, ignoring case, spacing and number format."""
    return _normalize_label(label) in map(_normalize_label, labels)


def deduplicate_labels(labels: Iterable[str]) -> list[str]:
    """Return the first spelling of each distinct label in `labels`."""
    spellings: dict[str | float, str] = {}
    for label in labels:
        spellings.setdefault(_normalize_label(label), label)
    return list(spellings.values())


def _normalize_label(label: str) -> str | float:
    number = parse_number(label)
    return normalize_text(label) if number is None else number


def _is_placeholder(label: str, is_boolean: bool) -> bool:
    text = normalize_text(label)
    return bool(
        _PLACEHOLDER.fullmatch(re.sub(r"[\W_]", "", text))
        or _PLACEHOLDER_SYMBOL.fullmatch(text)
        or (is_boolean and _AMBIGUOUS_PLACEHOLDER.fullmatch(text))
    )
