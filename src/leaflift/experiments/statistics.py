"""The interval for a difference of two proportions, and the power of the test that it defines."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from statistics import NormalDist
from typing import Any

lazy import numpy as np
lazy from scipy.special import betainc

TARGET_POWER = 0.8
MAX_SAMPLE_SIZE = 10**9
_MIN_UNCORRECTED_SIZE = 40
_MAX_BLOCKS = 400  # of control counts in a power calculation


@dataclass(frozen=True)
class Proportion:
    rate: Any  # a float, or an array of them
    size: float  # the effective sample size, for weighted rows


def compute_interval(
    treated: Proportion, control: Proportion, confidence: float = 0.95
) -> tuple[Any, Any]:
    """Return the Agresti–Caffo interval for `treated.rate - control.rate`, without clipping.

    A continuity correction applies to a group smaller than `_MIN_UNCORRECTED_SIZE`, and to both if
    either rate is 0 or 1. Without it, exact coverage falls below 93% in those cases.
    """
    center = variance = correction = 0.0
    is_boundary = (treated.rate % 1 == 0) | (control.rate % 1 == 0)
    for sign, group in ((1, treated), (-1, control)):
        adjusted_size = group.size + 2
        adjusted_rate = (group.rate * group.size + 1) / adjusted_size
        center = center + sign * adjusted_rate
        variance = variance + adjusted_rate * (1 - adjusted_rate) / adjusted_size
        is_corrected = is_boundary | (round(group.size) < _MIN_UNCORRECTED_SIZE)
        correction = correction + is_corrected * 0.5 / adjusted_size
    margin = NormalDist().inv_cdf((1 + confidence) / 2) * variance**0.5 + correction
    return center - margin, center + margin


def compute_power(base_rate: float, uplift: float, treated_count: int, control_count: int) -> float:
    """Return the probability that the 95% interval lies above zero, by binomial enumeration.

    `base_rate` is the control group's rate of the desired outcome.
    """
    if not treated_count or not control_count:
        return 0.0
    probabilities, critical_counts = _find_rejection_region(base_rate, treated_count, control_count)
    treated_rate = min(1.0, max(0.0, base_rate + uplift))
    return float(probabilities @ _compute_survival(critical_counts, treated_count, treated_rate))


def find_detectable_uplift(
    base_rate: float, treated_count: int, control_count: int
) -> float | None:
    """Return the minimum detectable uplift at TARGET_POWER, or None if there is none."""
    step_count = 2**20
    step = (1 - base_rate) / step_count
    index = _bisect_power(
        lambda i: compute_power(base_rate, i * step, treated_count, control_count), step_count
    )
    return None if index is None else index * step


def find_control_share(base_rate: float, uplift: float, customer_count: int) -> float | None:
    """Return the smallest control share, in steps of 5%, that gives TARGET_POWER, or None."""
    for share in (percent / 100 for percent in range(5, 95, 5)):
        control_count = round(share * customer_count)
        power = compute_power(base_rate, uplift, customer_count - control_count, control_count)
        if power >= TARGET_POWER:
            return share
    return None


def find_sample_size(base_rate: float, uplift: float) -> int | None:
    """Return the total size of two equal groups for TARGET_POWER, or None above MAX_SAMPLE_SIZE."""
    size = _bisect_power(lambda n: compute_power(base_rate, uplift, n, n), MAX_SAMPLE_SIZE // 2)
    return None if size is None else 2 * size


def _bisect_power(get_power: Callable[[int], float], maximum: int) -> int | None:
    index = bisect_left(range(maximum + 1), TARGET_POWER, key=get_power)
    return index if index <= maximum else None


@lru_cache(maxsize=1)
def _find_rejection_region(
    base_rate: float, treated_count: int, control_count: int
) -> tuple[Any, Any]:
    """Return each control count's probability, and the smallest significant treated count.

    Beyond `_MAX_BLOCKS` plausible control counts, a block of adjacent counts uses its midpoint.
    """
    mean = control_count * base_rate
    radius = 6 * (mean * (1 - base_rate)) ** 0.5 + 6
    limits = max(0, int(mean - radius)), min(control_count, int(mean + radius)) + 1
    edges = np.unique(np.linspace(*limits, _MAX_BLOCKS + 1).round())
    probabilities = -np.diff(_compute_survival(edges, control_count, base_rate))
    control = Proportion((edges[:-1] + edges[1:] - 1) / 2 / control_count, control_count)
    low, high = np.zeros(len(probabilities)), np.full(len(probabilities), treated_count + 1.0)
    while (low < high).any():
        middle = np.minimum((low + high) // 2, treated_count)
        treated = Proportion(middle / treated_count, treated_count)
        is_significant = compute_interval(treated, control)[0] > 0
        low = np.where(is_significant, low, middle + 1)
        high = np.where(is_significant, middle, high)
    return probabilities, high


def _compute_survival(counts: Any, size: int, rate: float) -> Any:
    """Return P(X >= count) for each of `counts`, where X is binomial."""
    inner = np.clip(counts, 1, size)
    return np.where(counts < 1, 1.0, (counts <= size) * betainc(inner, size - inner + 1, rate))
