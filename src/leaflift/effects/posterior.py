"""Bayesian logistic regression, on a quadratic approximation of the likelihood.

Main effects have Gaussian priors whose variances maximize the marginal likelihood (MacKay 1992).
Steps and interactions have a sparse prior, the sum of single effects (SuSiE; Wang et al. 2020).
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import expit

from leaflift.effects.basis import Design, Floats, Ints, Sample

CHUNK_ROWS = 4096
MIN_VARIANCE, INITIAL_VARIANCE, MAX_VARIANCE = 1e-7, 0.25, 25.0
# The prior of a step or an interaction, in log-odds: a Gaussian mixture, for its heavy tails.
SLAB_VARIANCES, SLAB_WEIGHTS = (0.4, 6.0), (0.85, 0.15)
VARIANCE_ITERATIONS = 8
SELECTION_ITERATIONS = 12


@dataclass(frozen=True)
class Quadratic:
    """The log-likelihood near `coefficients`."""

    coefficients: Floats
    score: Floats
    information: Floats
    residuals: Floats  # by row, weighted

    @classmethod
    def expand(cls, design: Design, coefficients: Floats, sample: Sample) -> Self:
        residuals, variances = compute_residuals(compute_logits(design, coefficients), sample)
        score, information = np.zeros(len(design)), np.zeros((len(design), len(design)))
        for start in range(0, len(residuals), CHUNK_ROWS):
            rows = slice(start, start + CHUNK_ROWS)
            chunk = design[:, rows].astype(np.float64)
            score += chunk @ residuals[rows]
            chunk *= np.sqrt(variances[rows])
            information += chunk @ chunk.T
        return cls(coefficients, score, information, residuals)

    @property
    def target(self) -> Floats:
        """The right-hand side of the normal equations."""
        return np.asarray(self.information @ self.coefficients + self.score)


def compute_logits(design: Design, coefficients: Floats) -> Floats:
    return np.asarray(coefficients.astype(np.float32) @ design, np.float64)


def compute_residuals(logits: Floats, sample: Sample) -> tuple[Floats, Floats]:
    """Each row's weighted residual, and its variance."""
    probabilities, weights = expit(logits), sample.likelihood_weights
    return weights * (sample.outcomes - probabilities), weights * probabilities * expit(-logits)


def compute_log_loss(logits: Floats, sample: Sample) -> float:
    return float(sample.likelihood_weights @ (np.logaddexp(0, logits) - sample.outcomes * logits))


def estimate_variances(
    information: Floats, target: Floats, groups: Ints, scales: Floats, sparsity: Floats
) -> Floats:
    """Prior variances: `scales` times one empirical-Bayes estimate for each of `groups`.

    A group's `sparsity` is added to its degrees of freedom, which sends a weak group to zero.
    Column 0 is the intercept, which keeps MAX_VARIANCE.
    """
    variances = INITIAL_VARIANCE * scales
    for _ in range(VARIANCE_ITERATIONS):
        variances[0] = MAX_VARIANCE
        covariance = np.linalg.inv(information + np.diag(1 / variances))
        freedom = np.bincount(groups, 1 - covariance.diagonal() / variances) + sparsity
        squares = np.bincount(groups, (covariance @ target) ** 2 / scales)
        variances = (squares / freedom.clip(1e-9)).clip(MIN_VARIANCE, MAX_VARIANCE)[groups] * scales
    variances[0] = MAX_VARIANCE
    return variances


def solve_posterior(
    information: Floats, targets: Floats, variances: Floats, priors: Floats, effect_count: int
) -> tuple[Floats, Floats]:
    """Posterior means of all terms, and inclusion probabilities of the sparse ones.

    The first terms have Gaussian priors with `variances`. Each of `effect_count` single effects
    is one of the other terms, with odds `priors` against none. Each row of `targets` is solved
    independently, and gives one row of each result.
    """
    main, sparse = slice(len(variances)), slice(len(variances), None)
    covariance = np.linalg.inv(information[main, main] + np.diag(1 / variances))
    projection = covariance @ information[main, sparse]
    gram = information[sparse, sparse] - information[sparse, main] @ projection
    remainder = targets[:, sparse] - targets[:, main] @ projection
    slab_variances, slab_weights = np.array([SLAB_VARIANCES, SLAB_WEIGHTS])[:, :, None, None]
    slab = 1 / (gram.diagonal() + 1 / slab_variances)  # posterior variances, by component
    log_priors = np.log(priors * slab_weights) + np.log(slab / slab_variances) / 2
    means, shares = np.zeros((2, effect_count, *remainder.shape))
    for _ in range(SELECTION_ITERATIONS):
        for mean, share in zip(means, shares, strict=True):
            remainder += mean @ gram
            log_odds = log_priors + slab * remainder**2 / 2
            peak = log_odds.max(axis=(0, 2), keepdims=True, initial=0)
            odds = np.exp((log_odds - peak).clip(-50))
            odds /= odds.sum(axis=(0, 2), keepdims=True) + np.exp(-peak)
            share[:], mean[:] = odds.sum(axis=0), (odds * slab).sum(axis=0) * remainder
            remainder -= mean @ gram
    total = means.sum(axis=0)
    coefficients = np.hstack([targets[:, main] @ covariance - total @ projection.T, total])
    return coefficients, 1 - (1 - shares).prod(axis=0)
