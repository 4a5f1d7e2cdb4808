"""Formats regions as readable rules: `Contract in ('One year', 'Two year') and tenure <= 12`."""

import math
import re
import struct
from collections.abc import Mapping
from datetime import datetime, timedelta

from leaflift.models.bins import FeatureBins, Region, iterate_bit_runs, iterate_set_bits
from leaflift.models.tree import Feature

EMPTY_RULE_TEXT = "all customers"


def format_rule(region: Region, bins: Mapping[str, FeatureBins]) -> str:
    conditions = [
        format_condition(bins[name], allowed_mask)
        for name, allowed_mask in region.items()
        if allowed_mask != bins[name].full_mask
    ]
    return " and ".join(conditions) or EMPTY_RULE_TEXT


def format_condition(bins: FeatureBins, allowed_mask: int) -> str:
    """Format one feature's condition. "or ... is null" appears only if training had NULLs."""
    name = bins.feature.name
    if not re.fullmatch(r"[^\W\d]\w*", name):
        name = '"' + name.replace('"', '""') + '"'
    value_mask = allowed_mask & ~(1 << bins.missing_bin)
    if not allowed_mask:
        return f"{name} is impossible"
    if not value_mask:
        return f"{name} is null"
    if value_mask == bins.full_mask >> 1:
        return f"{name} is not null"
    text = (_format_labels if bins.is_category else _format_ranges)(name, bins, value_mask)
    mentions_null = allowed_mask != value_mask and bins.feature.has_missing
    return f"({text} or {name} is null)" if mentions_null else text


def _format_labels(name: str, bins: FeatureBins, mask: int) -> str:
    labels = bins.feature.labels
    included = [labels[index] for index in iterate_set_bits(mask) if index != bins.unseen_bin]
    excluded = [label for index, label in enumerate(labels) if not mask >> index & 1]
    is_negated = mask >> bins.unseen_bin and (not included or 0 < len(excluded) < len(included) - 2)
    quoted = ["'" + x.replace("'", "''") + "'" for x in (excluded if is_negated else included)]
    if len(quoted) == 1:
        return f"{name} {'<>' if is_negated else '='} {quoted[0]}"
    return f"{name} {'not in' if is_negated else 'in'} ({', '.join(quoted)})"


def _format_ranges(name: str, bins: FeatureBins, mask: int) -> str:
    ranges = []
    for first, last in iterate_bit_runs(mask):
        low, high = bins.get_bounds(first)[0], bins.get_bounds(last)[1]
        comparisons = [_format_bound(name, bins.feature, low, (">", ">="))] if first else []
        if last < len(bins.thresholds):
            comparisons.append(_format_bound(name, bins.feature, high, ("<=", "<")))
        ranges.append(" and ".join(comparisons))
    return ranges[0] if len(ranges) == 1 else "(" + " or ".join(ranges) + ")"


def _format_bound(name: str, feature: Feature, threshold: float, operators: tuple[str, str]) -> str:
    rounded = _round_threshold(threshold)
    operator = operators[rounded > threshold]
    if feature.kind == "date" and abs(rounded) < 700_000:
        timestamp = datetime(1970, 1, 1) + timedelta(seconds=round(rounded * 86_400))
        return f"{name} {operator} '{timestamp.isoformat(sep=' ').removesuffix(' 00:00:00')}'"
    return f"{name} {operator} {format_number(rounded)}"


def _round_threshold(threshold: float) -> float:
    """Return the decimal with the fewest digits within one float32 ULP of `threshold`."""
    if not 1e-37 < abs(threshold) < 1e38:
        return threshold if abs(threshold) > 1 else 0.0
    float32_ulp = math.ulp(struct.unpack("f", struct.pack("f", threshold))[0]) * 2**29
    tolerance = min(float32_ulp, 0.25)  # so that no integer crosses the threshold
    candidates = (float(f"{threshold:.{digits}g}") for digits in range(1, 18))
    return next(number for number in candidates if abs(number - threshold) <= tolerance)


def format_number(number: float) -> str:
    return f"{number:.15g}"
