"""Fits the effect model: a Bayesian logistic GAM with sparse steps and interactions (a GA2M).

Each round proposes candidate terms by score tests on the residuals, then takes a Newton step
towards the posterior mean over all candidates.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import product
from typing import Any, Self

import numpy as np
from scipy.special import expit, logit

from leaflift.effects.basis import (
    MIN_LABEL_ROWS,
    Basis,
    Binning,
    Design,
    Factor,
    Floats,
    Sample,
    Term,
)
from leaflift.effects.posterior import (
    CHUNK_ROWS,
    Quadratic,
    compute_log_loss,
    compute_logits,
    compute_residuals,
    estimate_variances,
    solve_posterior,
)

MAX_MAIN_TERMS = 256
SCREENING_BINS, SCREENING_SWEEPS = 12, 3
MIN_STRENGTH, MIN_SCREENED_FEATURES = 3.0, 20
SCAN_GROUPS, SCAN_LABELS = 10, 8  # of each number, and of each category
ADDITIVE_STEPS = 3
MAX_ROUNDS, CONVERGED_LOG_LOSS = 6, 2.0
PROPOSALS_PER_ROUND = 14
SPARE_EFFECTS, MAX_EFFECTS = 4, 40
MAX_IMPORTANCE = 10  # a z statistic
ORDER_PRIORS = {1: 0.2, 2: 0.6, 3: 0.2}  # of a step, a pair and a triple
BASE_ODDS, ODDS_PER_TERM = 5, 3  # that a single effect exists: higher once others were found
MIN_SCORED_EFFECT = 0.02  # standard deviation, in log-odds
CURVE_SPARSITY = 0.25
MIN_CANDIDATE_INCLUSION, MIN_FINAL_INCLUSION = 0.01, 0.05


@dataclass(frozen=True)
class EffectFit:
    """`terms` are the main effects, one for each of `variances`, then the sparse candidates."""

    basis: Basis
    terms: tuple[Term, ...]
    coefficients: Floats  # 0 for a rejected candidate, which a cross-fitting fold may yet select
    variances: Floats
    priors: Floats  # each candidate's share of the prior over all possible terms
    prior_odds: float
    effect_count: int

    def predict_probability(self, values: Floats) -> Floats:
        used = np.flatnonzero(self.coefficients)
        design = self.basis.evaluate_terms([self.terms[index] for index in used], values)
        return np.asarray(expit(compute_logits(design, self.coefficients[used])))

    def to_document(self) -> dict[str, Any]:
        """JSON-serializable. Features are identified by their index in the sample."""
        return {
            "binnings": {str(index): asdict(own) for index, own in self.basis.binnings.items()},
            "terms": self.terms,
            "coefficients": self.coefficients.tolist(),
            "variances": self.variances.tolist(),
            "priors": self.priors.tolist(),
            "prior_odds": self.prior_odds,
            "effect_count": self.effect_count,
        }

    @classmethod
    def from_document(cls, document: Mapping[str, Any]) -> Self:
        binnings = {
            int(index): Binning(**{name: tuple(values) for name, values in fields.items()})
            for index, fields in document["binnings"].items()
        }
        return cls(
            Basis(binnings),
            tuple(tuple(Factor(*factor) for factor in term) for term in document["terms"]),
            np.array(document["coefficients"], float),
            np.array(document["variances"], float),
            np.array(document["priors"], float),
            document["prior_odds"],
            document["effect_count"],
        )


def fit_effects(sample: Sample) -> EffectFit:
    """Deterministic: it draws no random numbers."""
    learner = _Learner(sample, _screen_features(sample))
    for _ in range(ADDITIVE_STEPS):
        learner.take_newton_step()
    learner.score_labels()
    for _ in range(MAX_ROUNDS):
        previous_loss = compute_log_loss(learner.logits, sample)
        learner.replace_candidates()
        learner.take_newton_step()
        if abs(previous_loss - compute_log_loss(learner.logits, sample)) < CONVERGED_LOG_LOSS:
            break
    learner.take_newton_step()
    return learner.finish_fit()


def _screen_features(sample: Sample) -> Basis:
    """All features or, beyond MAX_MAIN_TERMS, the strongest in a coarse backfitted model."""
    binnings = {
        index: Binning.fit(feature, sample.values[:, index])
        for index, feature in enumerate(sample.features)
    }
    binnings = {i: own for i, own in binnings.items() if np.count_nonzero(own.counts) > 1}
    sizes = {
        index: sum(map(len, Basis({index: own}).list_main_groups())) - 1
        for index, own in binnings.items()
    }
    if sum(sizes.values()) <= MAX_MAIN_TERMS:
        return Basis(binnings)
    weights, coarse, strengths = sample.likelihood_weights, {}, {}
    tables: dict[int, Floats] = {}
    residuals = sample.outcomes - np.average(sample.outcomes, weights=weights)
    for index, binning in binnings.items():
        values = sample.values[:, index]
        if binning.is_number:
            thresholds = [
                binning.thresholds[level] for level in binning.find_quantile_bins(SCREENING_BINS)
            ]
            bins = sum((values > cut).view(np.uint8) for cut in thresholds) + ~np.isnan(values)
        else:
            bins = binning.assign_bins(values)
        coarse[index] = bins.astype(np.uint8)
    for _, index in product(range(SCREENING_SWEEPS), binnings):
        bins = coarse[index].astype(np.intp)
        totals = np.bincount(bins, weights).clip(1e-9)
        step = np.bincount(bins, weights * residuals) / totals
        residuals -= step[bins]
        tables[index] = tables.get(index, 0) + step
        chi_square = totals @ tables[index] ** 2 / np.average(residuals**2, weights=weights)
        strengths[index] = (chi_square - len(totals) + 1) / math.sqrt(len(totals))
    ranked = sorted(binnings, key=lambda index: -strengths[index])
    count = int((np.cumsum([sizes[index] for index in ranked]) <= MAX_MAIN_TERMS).sum())
    significant_count = sum(strength > MIN_STRENGTH for strength in strengths.values())
    count = min(count, max(significant_count, MIN_SCREENED_FEATURES))
    return Basis({index: binnings[index] for index in sorted(ranked[:count])})


class _Learner:
    def __init__(self, sample: Sample, basis: Basis) -> None:
        self.sample, self.basis, self.bins = sample, basis, basis.assign_bins(sample.values)
        groups = basis.list_main_groups()
        self.mains = [term for group in groups for term in group]
        self.groups = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
        degrees = np.array([t[0].level if t and t[0].kind == "curve" else 0 for t in self.mains])
        self.scales = degrees.clip(1) ** -2.0
        self.sparsity = CURVE_SPARSITY * (np.bincount(self.groups, degrees) > 0)
        self.variances = np.ones(len(self.mains))
        self.candidates: list[Term] = []
        self.priors, self.inclusion = np.zeros(0), np.zeros(0)
        self.prior_odds, self.effect_count = 0.0, 0
        self.design = self.build_design(self.mains)
        self.coefficients = np.zeros(len(self.mains))
        self.coefficients[0] = logit(np.average(sample.outcomes, weights=sample.weights))
        self.logits = compute_logits(self.design, self.coefficients)

    def score_labels(self) -> None:
        """Scores each label by its main effect, so that one term can scale a whole category's."""
        binnings = dict(self.basis.binnings)
        for index, binning in self.basis.binnings.items():
            effect = self.basis.tabulate_main_effect(index, self.mains, self.coefficients)
            deviation = math.sqrt(np.average(effect**2, weights=binning.counts))
            if len(binning.labels) > 2 and deviation > MIN_SCORED_EFFECT:
                binnings[index] = replace(binning, scores=tuple((effect / deviation / 2).tolist()))
        self.basis = Basis(binnings)

    def build_design(self, terms: Sequence[Term]) -> Design:
        return self.basis.build_design(terms, self.bins, len(self.sample.outcomes))

    def take_newton_step(self) -> None:
        quadratic = Quadratic.expand(self.design, self.coefficients, self.sample)
        information, target, count = quadratic.information, quadratic.target, len(self.mains)
        odds, targets = self.priors * self.prior_odds, target[None]
        # The variances are estimated given the sparse terms, which are then selected again.
        (proposal,), _ = solve_posterior(
            information, targets, self.variances, odds, self.effect_count
        )
        main_target = target[:count] - information[:count, count:] @ proposal[count:]
        self.variances = estimate_variances(
            information[:count, :count], main_target, self.groups, self.scales, self.sparsity
        )
        (proposal,), (self.inclusion,) = solve_posterior(
            information, targets, self.variances, odds, self.effect_count
        )
        self.quadratic = quadratic
        # Step halving. Shrinkage may rightly cost about one unit of log loss for each term.
        max_loss = compute_log_loss(self.logits, self.sample) + len(proposal)
        while compute_log_loss(compute_logits(self.design, proposal), self.sample) > max_loss:
            proposal = (proposal + self.coefficients) / 2
        self.coefficients, self.logits = proposal, compute_logits(self.design, proposal)

    def finish_fit(self) -> EffectFit:
        """Drops improbable candidates, and lets the main effects absorb what they contributed."""
        count, information = len(self.mains), self.quadratic.information
        dropped = np.where(self.inclusion < MIN_FINAL_INCLUSION, self.coefficients[count:], 0)
        precision = information[:count, :count] + np.diag(1 / self.variances)
        absorbed = np.linalg.solve(precision, information[:count, count:] @ dropped)
        return EffectFit(
            self.basis,
            (*self.mains, *self.candidates),
            self.coefficients + np.r_[absorbed, -dropped],
            self.variances,
            self.priors,
            self.prior_odds,
            self.effect_count,
        )

    def replace_candidates(self) -> None:
        count = len(self.mains)
        rows = zip(self.candidates, self.coefficients[count:], self.inclusion, strict=True)
        kept = {term: value for term, value, share in rows if share >= MIN_CANDIDATE_INCLUSION}
        probable = [self.candidates[i] for i in np.argsort(-self.inclusion, kind="stable")]
        probable = probable[: min(round(self.inclusion.sum()) + 2, MAX_EFFECTS)]
        importances = self.compute_importances()
        proposed = [*self.propose_cuts(probable), *self.propose_products(probable, importances)]
        # A product of three smooth factors would need a tree with millions of leaves.
        proposed = [t for t in proposed if sum(not factor.is_indicator for factor in t) < 3]
        self.candidates = list(dict.fromkeys([*kept, *(tuple(sorted(t)) for t in proposed)]))
        self.priors = np.array([self.compute_prior(term, importances) for term in self.candidates])
        self.prior_odds = BASE_ODDS + ODDS_PER_TERM * float(self.inclusion.sum())
        self.effect_count = min(round(self.inclusion.sum()) + SPARE_EFFECTS, MAX_EFFECTS)
        values = [kept.get(term, 0.0) for term in self.candidates]
        self.coefficients = np.r_[self.coefficients[:count], values]
        self.design = np.vstack([self.design[:count], self.build_design(self.candidates)])
        self.logits = compute_logits(self.design, self.coefficients)

    def compute_importances(self) -> dict[int, float]:
        """Each feature's prior share of interactions: larger with a main effect (weak heredity)."""
        information, importances = self.quadratic.information, {}
        for index in self.basis.binnings:
            own = [i for i, term in enumerate(self.mains) if term and term[0].feature == index]
            values = self.coefficients[own]
            square = values @ information[np.ix_(own, own)] @ values
            square -= (information[0, own] @ values) ** 2 / information[0, 0]
            importances[index] = 1 + min(math.sqrt(max(square, 0)), MAX_IMPORTANCE)
        return {index: value / sum(importances.values()) for index, value in importances.items()}

    def compute_prior(self, term: Term, importances: Mapping[int, float]) -> float:
        prior = ORDER_PRIORS[len(term)] * math.factorial(len(term))
        for factor in term:
            binning = self.basis.binnings[factor.feature]
            if not factor.is_indicator:
                share = 0.25 if binning.is_number else 0.5
            elif binning.is_number:
                share = 0.3 / min(len(binning.thresholds) + 1, SCAN_GROUPS)
            else:
                label_count = len(binning.labels)
                share = 0.5 if label_count <= 2 else 0.25 / label_count
            prior *= importances[factor.feature] * share
        return prior

    def list_scan_factors(self, index: int) -> list[Factor]:
        binning = self.basis.binnings[index]
        if binning.is_number:
            levels = binning.find_quantile_bins(SCAN_GROUPS)
            factors = [Factor(index, "at_most", level) for level in levels]
            factors += [Factor(index, "linear")] * (len(levels) > 1)
        else:
            count = 1 if len(binning.labels) == 2 else min(len(binning.labels), SCAN_LABELS)
            factors = [Factor(index, "equal", level) for level in range(count)]
            factors += [Factor(index, "linear")] * bool(binning.scores)
        has_missing = binning.counts[-1] >= MIN_LABEL_ROWS
        return factors + [Factor(index, "equal", binning.missing_bin)] * has_missing

    def compare_slopes(self, factors: Sequence[Factor], pairs: Sequence[Term]) -> Floats:
        """z² for the difference in each factor's slope inside and outside each parent.

        The parents, one a row, are the indicators among `factors`, then `pairs`.
        """
        residuals, variances = np.array(compute_residuals(self.logits, self.sample), np.float32)
        is_indicator = np.array([factor.is_indicator for factor in factors], bool)
        terms = [*((factor,) for factor in factors), *pairs, ()]
        is_parent = np.r_[is_indicator, np.ones(len(pairs) + 1, bool)]
        lines = np.flatnonzero(~is_parent)
        moments, squares, crosses = np.zeros((3, is_parent.sum(), len(terms)))
        for start in range(0, len(residuals), 2 * CHUNK_ROWS):
            rows = slice(start, start + 2 * CHUNK_ROWS)
            bins = {index: own[rows] for index, own in self.bins.items()}
            design = self.basis.build_design(terms, bins, len(residuals[rows]))
            weighted = design[is_parent] * variances[rows]
            moments += weighted @ design.T
            squares[:, lines] += weighted @ (design[lines] ** 2).T
            crosses += (design[is_parent] * residuals[rows]) @ design.T
        squares[:, is_parent] = moments[:, is_parent]
        # The intercept is the last parent and the last column, so those hold the totals.
        moment, square, cross = (
            np.stack([x, x[-1] - x])[:, :-1] for x in (moments, squares, crosses)
        )
        mean = moment / moment[..., -1:].clip(1e-3)
        information = (square - mean * moment).clip(0) + 1  # a unit ridge for nearly empty bins
        slopes = (cross - mean * cross[..., -1:]) / information
        statistics = (slopes[0] - slopes[1]) ** 2 / (1 / information).sum(axis=0)
        return np.asarray(statistics[:, : len(factors)])

    def propose_products(
        self, probable: Sequence[Term], importances: Mapping[int, float]
    ) -> Iterator[Term]:
        """Variants of the best product in each of the most promising feature sets."""
        factors = [f for index in self.basis.binnings for f in self.list_scan_factors(index)]
        pairs = [t for t in probable if len(t) == 2 and all(f.is_indicator for f in t)]
        parents = [*((factor,) for factor in factors if factor.is_indicator), *pairs]
        evidence = self.compare_slopes(factors, pairs) / 2
        evidence += np.log([self.compute_prior(t, importances) for t in parents])[:, None]
        evidence += np.log([self.compute_prior((f,), importances) for f in factors])
        seen: set[frozenset[int]] = set()
        for flat_index in np.argsort(-evidence, axis=None, kind="stable").tolist():
            row, column = divmod(flat_index, len(factors))
            parent, child = parents[row], factors[column]
            features = frozenset(factor.feature for factor in (*parent, child))
            if len(features) > len(parent) and features not in seen:
                seen.add(features)
                variants = [self.list_variants(f) if len(parent) == 1 else [f] for f in parent]
                yield from product(*variants, self.list_variants(child))
                if len(seen) == PROPOSALS_PER_ROUND:
                    return

    def list_variants(self, factor: Factor) -> list[Factor]:
        """The factor, its complement and, for a number, its line."""
        index, binning = factor.feature, self.basis.binnings[factor.feature]
        if not factor.is_indicator:
            return [Factor(index, "linear")] + [Factor(index, "curve", 1)] * binning.is_number
        if factor.kind in ("equal", "unequal"):
            labels = [factor._replace(kind="equal"), factor._replace(kind="unequal")]
            return labels + [Factor(index, "linear")] * bool(binning.scores)
        steps = [factor._replace(kind="at_most"), factor._replace(kind="above")]
        return steps + [Factor(index, "linear")] * (len(binning.thresholds) > 1)

    def propose_cuts(self, probable: Sequence[Term]) -> Iterator[Term]:
        """A step for each number, and for each probable term, its numbers cut at the best bin."""
        residuals, variances = compute_residuals(self.logits, self.sample)
        for index, binning in self.basis.binnings.items():
            if len(binning.thresholds) > 1:
                yield (Factor(index, "above", self.find_best_cut(index, residuals, variances)),)
        for term in probable:
            position = len(self.mains) + self.candidates.index(term)
            partial = residuals + variances * self.design[position] * self.coefficients[position]
            for factor in term:
                others = tuple(other for other in term if other != factor)
                if others:
                    yield from ((*others, variant) for variant in self.list_variants(factor))
                if len(others) > 1:
                    yield others
                if len(self.basis.binnings[factor.feature].thresholds) > 1:
                    (parent,) = self.build_design([others])
                    level = self.find_best_cut(
                        factor.feature, partial * parent, variances * parent**2
                    )
                    yield (*others, Factor(factor.feature, "at_most", level))
                    yield (*others, Factor(factor.feature, "above", level))

    def find_best_cut(self, index: int, residuals: Floats, variances: Floats) -> int:
        """The bin with the largest standardized cumulative sum of residuals."""
        size = len(self.basis.binnings[index].counts)
        sums, totals = (
            np.bincount(self.bins[index], x, size)[:-1].cumsum() for x in (residuals, variances)
        )
        shares = totals / max(totals[-1], 1e-9)
        statistics = (sums - shares * sums[-1]) ** 2 / (totals * (1 - shares) + 1)
        return int(statistics[:-1].argmax())
