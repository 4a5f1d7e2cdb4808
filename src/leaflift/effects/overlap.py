"""The overlap (positivity) check, by subclassification on a propensity tree.

A tree on the other attributes assigns a customer to a stratum. A change is supported if the stratum
has enough reference customers both with the old value and with the new one.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.tree import DecisionTreeClassifier

from leaflift.effects.basis import MIN_LABEL_ROWS, Basis, Floats, Ints, Sample
from leaflift.effects.export import build_split
from leaflift.effects.learner import EffectFit
from leaflift.models.bins import FeatureBins
from leaflift.models.tree import Feature, Leaf, Node, Tree

MAX_STRATA = 10
MIN_STRATUM_ROWS = 100
MAX_FITTED_ROWS = 20_000
MIN_SPLIT_GAIN = 15  # rows times the decrease in entropy, in bits: more than chance gives
NUMBER_BANDS = 5
MAX_CLASSES = 8
MAX_SPLIT_LABELS = 12
POOLING_RATIO = 4.0
MIN_BAYES_FACTOR = 3.0  # the customary threshold of substantial evidence


@dataclass(frozen=True)
class Overlap:
    """For one actionable attribute. `support[leaf, bin]` is a count of reference customers."""

    bins: (
        FeatureBins  # a number's first bin and last non-missing one lie outside the reference range
    )
    strata: Tree
    support: Ints


def fit_overlap(
    sample: Sample, basis: Basis, attribute: str, seed: int = 0, fit: EffectFit | None = None
) -> Overlap:
    """Stratify on the features of `basis`, which are those that may bear on the outcome.

    With `fit`, the outcomes decide where a value is rare in a stratum: it has the support of all
    strata if its rows confirm the fitted effect, and none if they contradict it.
    """
    index = [feature.name for feature in sample.features].index(attribute)
    bins = _choose_bins(sample.features[index], sample.values[:, index])
    row_bins = assign_overlap_bins(bins, sample.values[:, index])
    others = Basis({i: binning for i, binning in basis.binnings.items() if i != index})
    strata, leaves = _grow_strata(sample, others, row_bins, seed)
    counts = np.zeros((max(strata.nodes) + 1, bins.missing_bin + 1), np.intp)
    np.add.at(counts, (leaves, row_bins), 1)
    # A leaf is pooled with those in which the value is at most POOLING_RATIO times as frequent.
    # Otherwise every split, however irrelevant to this value, would divide its support.
    shares = counts / counts.sum(axis=1, keepdims=True).clip(1)
    is_pooled = shares[None] <= POOLING_RATIO * shares[:, None]
    support = (is_pooled * counts[None]).sum(axis=1)
    if fit is not None:
        evidence = _compute_log_bayes_factors(fit, sample, index, leaves, row_bins, counts)
        support = np.where(evidence >= np.log(MIN_BAYES_FACTOR), counts.sum(axis=0), support)
        support = np.where(evidence <= -np.log(MIN_BAYES_FACTOR), 0, support)
    return Overlap(bins, strata, support)


def _compute_log_bayes_factors(
    fit: EffectFit, sample: Sample, index: int, leaves: Ints, row_bins: Ints, counts: Ints
) -> Floats:
    """For each stratum and value: the fit, against no difference from the stratum's usual value."""
    rows = np.flatnonzero(counts[leaves, row_bins] < MIN_STRATUM_ROWS)
    usual = np.full(len(counts), np.nan)
    for leaf in np.unique(leaves[rows]):
        is_usual = (leaves == leaf) & (row_bins == counts[leaf].argmax())
        usual[leaf] = np.quantile(sample.values[is_usual, index], 0.5, method="lower")
    counterfactual = sample.values[rows]
    counterfactual[:, index] = usual[leaves[rows]]
    actual, null = (
        np.log(np.abs(1 - sample.outcomes[rows] - fit.predict_probability(x)).clip(1e-9))
        for x in (sample.values[rows], counterfactual)
    )
    evidence = np.zeros(counts.shape)
    ratios = sample.likelihood_weights[rows] * (actual - null)
    np.add.at(evidence, (leaves[rows], row_bins[rows]), ratios)
    return evidence


def assign_overlap_bins(bins: FeatureBins, values: Floats) -> Ints:
    if bins.is_category:
        present = np.where(values >= 0, values, bins.unseen_bin)
    else:
        present = np.searchsorted(bins.thresholds, values).astype(np.float64)
    return np.where(np.isnan(values), bins.missing_bin, present).astype(np.intp)


def _choose_bins(feature: Feature, values: Floats) -> FeatureBins:
    finite = values[np.isfinite(values)]
    if feature.kind == "category" or not len(finite):
        return FeatureBins(feature)
    thresholds = np.unique(finite)
    if len(thresholds) > NUMBER_BANDS:
        quantiles = np.linspace(0, 1, NUMBER_BANDS + 1)[1:]
        thresholds = np.unique(np.quantile(finite, quantiles, method="lower"))
    return FeatureBins(feature, (float(np.nextafter(finite.min(), -np.inf)), *thresholds.tolist()))


def _grow_strata(sample: Sample, basis: Basis, row_bins: Ints, seed: int) -> tuple[Tree, Ints]:
    """The propensity tree, and each reference row's leaf."""
    inputs: list[tuple[int, int | None]] = []  # a feature's bin order, or an indicator of one bin
    for index, binning in basis.binnings.items():
        levels = range(min(len(binning.labels), MAX_SPLIT_LABELS))
        inputs += [(index, None)] if binning.is_number else [(index, level) for level in levels]
        if not binning.is_number and binning.counts[-1] >= MIN_LABEL_ROWS:
            inputs.append((index, binning.missing_bin))
    if not inputs:
        return Tree({1: Leaf(0.0)}), np.ones(len(row_bins), np.intp)
    feature_bins = basis.assign_bins(sample.values)
    codes = np.array(
        [feature_bins[i] if at is None else feature_bins[i] == at for i, at in inputs], np.float32
    ).T
    ranks = np.argsort(np.argsort(-np.bincount(row_bins), kind="stable"))
    rows = np.random.default_rng(seed).permutation(len(codes))[:MAX_FITTED_ROWS]
    classifier = DecisionTreeClassifier(
        criterion="entropy",
        max_leaf_nodes=MAX_STRATA,
        min_samples_leaf=MIN_STRATUM_ROWS,
        min_impurity_decrease=MIN_SPLIT_GAIN / len(rows),
        random_state=seed,
    ).fit(codes[rows], ranks[row_bins[rows]].clip(max=MAX_CLASSES))

    def decode_node(tree: Any, node: int) -> Node:
        left, right = int(tree.children_left[node]) + 1, int(tree.children_right[node]) + 1
        if not left:
            return Leaf(0.0)
        index, level = inputs[tree.feature[node]]
        binning = basis.binnings[index]
        levels = np.arange(len(binning.counts))
        is_left = levels <= tree.threshold[node] if level is None else levels != level
        return build_split(sample.features[index], binning, levels[is_left].tolist(), left, right)

    tree = classifier.tree_
    nodes = {node + 1: decode_node(tree, node) for node in range(tree.node_count)}
    return Tree(nodes), classifier.apply(codes) + 1
