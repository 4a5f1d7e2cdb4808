"""The reference sample, its bins, and the functions of bins that an effect model is a sum of."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from leaflift.models.tree import Feature

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]
Design = NDArray[np.float32]  # one row for each term, one column for each customer
Bins = Mapping[int, Ints]  # each customer's bin, by feature index

MAX_NUMBER_BINS = 256
MAX_LABELS = 64
MIN_LABEL_ROWS = 5
CURVE_DEGREE = 6
WINSOR_QUANTILES = (0.005, 0.995)
MAX_MAGNITUDE = 1e100  # so that no sum or difference of values overflows


@dataclass(frozen=True)
class Sample:
    """Reference rows. `values` has a column for each feature, with NaN for a missing value.

    A category is the index of its label in `Feature.labels`, or -1 for an unseen label.
    """

    features: tuple[Feature, ...]
    values: Floats
    outcomes: Floats  # 1 for the positive label, otherwise 0
    weights: Floats | None = None  # inverse sampling probabilities, on any scale
    clusters: Ints | None = None  # from 0, and equal for the rows of one customer

    def __post_init__(self) -> None:
        expected = (len(self.outcomes), len(self.features))
        if self.values.shape != expected:
            raise ValueError(f"values has shape {self.values.shape}, expected {expected}.")
        if set(np.unique(self.outcomes)) != {0, 1}:
            raise ValueError("outcomes must contain both 0 and 1, and no other value.")
        if self.weights is not None and not (np.isfinite(self.weights) & (self.weights > 0)).all():
            raise ValueError("weights must be positive and finite.")

    @cached_property
    def likelihood_weights(self) -> Floats:
        """`weights`, scaled so that the intercept's information equals its score's variance.

        Repeated rows of one customer raise that variance by their design effect.
        """
        weights = np.ones(len(self.outcomes)) if self.weights is None else self.weights
        residuals = self.outcomes - np.average(self.outcomes, weights=weights)
        scores = weights * residuals
        variance = scores @ scores
        if self.clusters is not None:
            variance = max(variance, (np.bincount(self.clusters, scores) ** 2).sum())
        return np.asarray(weights * (scores @ residuals) / variance)


class Factor(NamedTuple):
    """A function of one feature. `level` is a bin, or the degree of a curve.

    A category's `linear` factor is its `Binning.scores`.
    """

    feature: int
    kind: Literal["equal", "unequal", "at_most", "above", "linear", "curve"]
    level: int = 0

    @property
    def is_indicator(self) -> bool:
        return self.kind not in ("linear", "curve")


Term = tuple[Factor, ...]  # a product, sorted by feature; the empty one is the intercept


@dataclass(frozen=True)
class Binning:
    """A number has a bin up to each cut, and one above. A category has a bin for each of `labels`,
    and one for all others. The last bin of either holds missing values.
    """

    counts: tuple[int, ...]  # reference rows in each bin
    thresholds: tuple[float, ...] = ()
    centres: tuple[float, ...] = ()  # the winsorized mean of each bin of a number
    labels: tuple[int, ...] = ()  # label indexes, most frequent first
    scores: tuple[float, ...] = ()  # a category's main effect in each bin, standardized

    @classmethod
    def fit(cls, feature: Feature, values: Floats) -> Self:
        finite = np.sort(values[np.isfinite(values)])
        if feature.kind == "category":
            counts = np.bincount(finite[finite >= 0].astype(np.intp))
            order = np.argsort(-counts, kind="stable")[:MAX_LABELS]
            labels = order[counts[order] >= MIN_LABEL_ROWS]
            other_counts = len(finite) - int(counts[labels].sum()), len(values) - len(finite)
            return cls((*counts[labels].tolist(), *other_counts), labels=tuple(labels.tolist()))
        if not len(finite):
            return cls((0, len(values)), centres=(0.0,))
        low, high = finite[(np.array(WINSOR_QUANTILES) * len(finite)).astype(np.intp)]
        if low == high:
            low, high = finite[0], finite[-1]
        low, high = np.clip([low, high], -MAX_MAGNITUDE, MAX_MAGNITUDE)
        uppers = np.unique(finite)
        if (
            len(uppers) > MAX_NUMBER_BINS
        ):  # quantiles, and equal widths so that sparse tails stay fine
            by_rank = np.linspace(0, len(finite) - 1, MAX_NUMBER_BINS // 2 + 1)[1:].astype(np.intp)
            by_width = (
                np.searchsorted(finite, np.linspace(low, high, MAX_NUMBER_BINS // 2), "right") - 1
            )
            uppers = np.unique(finite[np.r_[by_rank, by_width]])
        ends = np.searchsorted(finite, uppers, "right")
        counts = np.diff(ends, prepend=0)
        centres = np.add.reduceat(finite.clip(low, high), ends - counts) / counts
        following = finite[ends[:-1]]
        thresholds = np.minimum(uppers[:-1] / 2 + following / 2, np.nextafter(following, -np.inf))
        missing_count = int(np.isnan(values).sum())
        return cls(
            (*counts.tolist(), missing_count), tuple(thresholds.tolist()), tuple(centres.tolist())
        )

    @property
    def is_number(self) -> bool:
        return bool(self.centres)

    @property
    def missing_bin(self) -> int:
        return len(self.counts) - 1

    def assign_bins(self, values: Floats) -> Ints:
        is_missing = np.isnan(values)
        if self.is_number:
            bins = np.searchsorted(self.thresholds, values)
        else:
            by_label = np.full(max(self.labels, default=0) + 2, len(self.labels))
            by_label[list(self.labels)] = np.arange(len(self.labels))
            indexes = np.where(is_missing, -1, values).clip(-1, len(by_label) - 1)
            bins = by_label[indexes.astype(np.intp)]
        return np.where(is_missing, self.missing_bin, bins)

    def find_quantile_bins(self, group_count: int) -> list[int]:
        """The bins of a number after which to cut it into `group_count` groups, or fewer."""
        totals = np.cumsum(self.counts[:-1])
        bins = np.searchsorted(totals, np.arange(1, group_count) * totals[-1] / group_count)
        return (
            np.unique(bins.clip(max=len(self.thresholds) - 1)).tolist() if self.thresholds else []
        )

    def tabulate_factor(self, factor: Factor) -> Design:
        """The factor's value in each bin. A missing value meets no comparison but `equal`."""
        if self.scores and not factor.is_indicator:
            return np.array(self.scores, np.float32)
        if not factor.is_indicator:
            return np.asarray(self._smooth_tables[factor.level])
        bins = np.arange(len(self.counts))
        if factor.kind == "equal":
            return np.asarray(bins == factor.level, np.float32)
        level = factor.level
        masks = {"unequal": bins != level, "at_most": bins <= level, "above": bins > level}
        return np.asarray(masks[factor.kind] & (bins != self.missing_bin), np.float32)

    @cached_property
    def warped_centres(self) -> Floats:
        """From 0 to 1, halfway to a smoothed rank, so that a skewed number's rows spread out."""
        scaled = self._scaled_centres
        knots = np.unique(np.r_[0, scaled[self.find_quantile_bins(4)], 1])
        return np.asarray((scaled + np.interp(scaled, knots, np.linspace(0, 1, len(knots)))) / 2)

    @property
    def _scaled_centres(self) -> Floats:
        centres = np.array(self.centres)
        return np.asarray((centres - centres[0]) / (np.ptp(centres) or 1.0))

    @cached_property
    def _smooth_tables(self) -> Design:
        """The line, then Legendre polynomials: each with mean 0 and standard deviation 1/2."""
        shares = np.divide(self.counts[:-1], sum(self.counts[:-1]))
        tables = np.polynomial.legendre.legvander(2 * self.warped_centres - 1, CURVE_DEGREE).T
        tables[0] = self._scaled_centres
        tables -= (tables @ shares)[:, None]
        tables /= 2 * np.sqrt(tables**2 @ shares).clip(1e-9)[:, None]
        return np.pad(tables, ((0, 0), (0, 1))).astype(np.float32)


@dataclass(frozen=True)
class Basis:
    binnings: Mapping[int, Binning]  # by feature index; only the features that passed screening

    def assign_bins(self, values: Floats) -> Bins:
        return {index: own.assign_bins(values[:, index]) for index, own in self.binnings.items()}

    def build_design(self, terms: Sequence[Term], bins: Bins, row_count: int) -> Design:
        design = np.ones((len(terms), row_count), np.float32)
        for row, term in zip(design, terms, strict=True):
            for factor in term:
                row *= self.binnings[factor.feature].tabulate_factor(factor)[bins[factor.feature]]
        return design

    def evaluate_terms(self, terms: Sequence[Term], values: Floats) -> Design:
        return self.build_design(terms, self.assign_bins(values), len(values))

    def tabulate_main_effect(
        self, index: int, terms: Sequence[Term], coefficients: Floats
    ) -> Floats:
        """The centred sum, in each bin, of the terms in feature `index` alone."""
        binning = self.binnings[index]
        effect = np.zeros(len(binning.counts))
        for term, coefficient in zip(terms, coefficients, strict=True):
            if len(term) == 1 and term[0].feature == index:
                effect += coefficient * binning.tabulate_factor(term[0])
        return np.asarray(effect - np.average(effect, weights=binning.counts))

    def list_main_groups(self) -> list[list[Term]]:
        """The intercept and the main effects, in groups that share a prior variance."""
        groups: list[list[Factor]] = []
        for index, binning in self.binnings.items():
            levels = [level for level, n in enumerate(binning.counts) if n >= MIN_LABEL_ROWS]
            if binning.is_number:
                levels = [level for level in levels if level == binning.missing_bin]
                degrees = range(1, min(CURVE_DEGREE, len(binning.thresholds)) + 1)
                if binning.thresholds:
                    groups.append([Factor(index, "linear")])
                if len(degrees) > 1:
                    groups.append([Factor(index, "curve", degree) for degree in degrees])
            groups.append([Factor(index, "equal", level) for level in levels])
        terms: list[list[Term]] = [[(factor,) for factor in group] for group in groups if group]
        return [[()], *terms]


def involves_any(term: Term, features: Iterable[int]) -> bool:
    return not {factor.feature for factor in term}.isdisjoint(features)
