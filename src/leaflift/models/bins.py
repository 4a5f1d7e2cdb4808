"""Bins: the classes of a feature's values that no split of a model distinguishes.

A set of bins is a bit mask in an int, so splits, paths and moves are bitwise operations.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from leaflift.models.tree import (
    CategorySplit,
    Feature,
    Leaf,
    NumberSplit,
    Split,
    Tree,
    TreeEnsemble,
)

Region = dict[str, int]  # mask of allowed bins by feature; an absent feature is unconstrained


@dataclass(frozen=True)
class FeatureBins:
    """The bins of one feature.

    Number or date: bin i holds `thresholds[i - 1] < x <= thresholds[i]`, and the next bin holds
    all larger values. Category: bin i holds `labels[i]`, and the next bin holds unseen labels.
    In both cases the last bin holds missing values.
    """

    feature: Feature
    thresholds: tuple[float, ...] = ()

    @property
    def is_category(self) -> bool:
        return self.feature.kind == "category"

    @property
    def missing_bin(self) -> int:
        return len(self.feature.labels if self.is_category else self.thresholds) + 1

    @property
    def unseen_bin(self) -> int:
        return len(self.feature.labels)

    @property
    def full_mask(self) -> int:
        return (2 << self.missing_bin) - 1

    @cached_property
    def _bin_by_label(self) -> dict[str, int]:
        return {label: index for index, label in enumerate(self.feature.labels)}

    def find_bin(self, value: float | str | None) -> int:
        if isinstance(value, str):
            return self._bin_by_label.get(value, self.unseen_bin)
        if value is None or math.isnan(value):
            return self.missing_bin
        return bisect_left(self.thresholds, value)

    def get_bounds(self, bin_index: int) -> tuple[float, float]:
        """Return (low, high) of a numeric bin, which holds low < x <= high."""
        low = self.thresholds[bin_index - 1] if bin_index else -math.inf
        return low, self.thresholds[bin_index] if bin_index < len(self.thresholds) else math.inf

    def get_left_mask(self, split: Split) -> int:
        """Return the mask of the bins that `split` sends left."""
        mask = split.missing_left << self.missing_bin
        if isinstance(split, CategorySplit):
            mask |= split.unseen_left << self.unseen_bin
            return mask | sum(1 << self._bin_by_label[label] for label in split.labels)
        value_mask = (1 << self.missing_bin) - 1 if len(split.thresholds) % 2 == 0 else 0
        for threshold in split.thresholds:
            value_mask ^= (2 << self.find_bin(threshold)) - 1
        return mask | value_mask


def build_feature_bins(
    model: TreeEnsemble, extra_thresholds: Mapping[str, Iterable[float]] | None = None
) -> dict[str, FeatureBins]:
    """Return the bins of each used feature, subdivided at `extra_thresholds`."""
    features = model.used_features
    thresholds = {name: set((extra_thresholds or {}).get(name, ())) for name in features}
    for tree in model.trees:
        for split in tree.iterate_splits():
            if isinstance(split, NumberSplit):
                thresholds[split.feature].update(split.thresholds)
    return {name: FeatureBins(f, tuple(sorted(thresholds[name]))) for name, f in features.items()}


def compute_leaf_regions(tree: Tree, bins: Mapping[str, FeatureBins]) -> dict[int, Region]:
    """Return each leaf's region by id, from left to right, with features in path order."""
    regions: dict[int, Region] = {tree.root: {}}
    leaves = {}
    for node_id, node, _ in tree.walk():
        region = regions.pop(node_id)
        if isinstance(node, Leaf):
            leaves[node_id] = region
            continue
        allowed_mask = region.get(node.feature, bins[node.feature].full_mask)
        left_mask = bins[node.feature].get_left_mask(node)
        regions[node.left] = region | {node.feature: allowed_mask & left_mask}
        regions[node.right] = region | {node.feature: allowed_mask & ~left_mask}
    return leaves


def iterate_set_bits(mask: int) -> Iterator[int]:
    """Yield the indexes of the set bits of `mask`, in ascending order."""
    while mask:
        lowest_bit = mask & -mask
        yield lowest_bit.bit_length() - 1
        mask ^= lowest_bit


def iterate_bit_runs(mask: int) -> Iterator[tuple[int, int]]:
    """Yield the first and last index of each run of consecutive set bits in `mask`."""
    starts, ends = mask & ~(mask << 1), mask & ~(mask >> 1)
    return zip(iterate_set_bits(starts), iterate_set_bits(ends), strict=True)
