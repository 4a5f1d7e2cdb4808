"""Decision trees as flat node tables, and the ensembles that combine them into a probability."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

FeatureKind = Literal["number", "category", "date"]
Link = Literal["mean", "logistic", "softmax"]


@dataclass(frozen=True)
class Feature:
    """A raw input column. A date is split as a number: days since 1970-01-01, UTC."""

    name: str
    kind: FeatureKind
    labels: tuple[str, ...] = ()  # the labels in the training data; any other is "unseen"
    has_missing: bool = False  # whether the training data had missing values


@dataclass(frozen=True, slots=True)
class Leaf:
    value: float


@dataclass(frozen=True, slots=True)
class NumberSplit:
    """Sends values up to the first threshold left, comparing as float64. NULL and NaN are missing.

    Each further threshold, in ascending order, alternates the side: with (2, 5), x <= 2 and x > 5
    go left. So a test for one bin, or for zero as a missing value, is a single node.
    With no thresholds, every non-missing value goes left.
    """

    feature: str
    thresholds: tuple[float, ...]
    missing_left: bool
    left: int
    right: int


@dataclass(frozen=True, slots=True)
class CategorySplit:
    """Sends `labels` left, and the feature's other known labels right."""

    feature: str
    labels: frozenset[str]
    missing_left: bool
    unseen_left: bool
    left: int
    right: int


Split = NumberSplit | CategorySplit
Node = Leaf | Split


@dataclass(frozen=True)
class Tree:
    """`nodes` maps ids to nodes, the root first. A leaf's id is the `leaf` column of results."""

    nodes: Mapping[int, Node]
    output: int = 0  # index of the softmax output that this tree adds to

    @property
    def root(self) -> int:
        return next(iter(self.nodes))

    def walk(self) -> Iterator[tuple[int, Node, int]]:
        """Yield the id, node and depth of every node, in preorder."""
        stack = [(self.root, 0)]
        while stack:
            node_id, depth = stack.pop()
            node = self.nodes[node_id]
            yield node_id, node, depth
            if not isinstance(node, Leaf):
                stack += [(node.right, depth + 1), (node.left, depth + 1)]

    def get_leaf_values(self) -> dict[int, float]:
        """Return each leaf's value by its id, from left to right."""
        return {i: node.value for i, node, _ in self.walk() if isinstance(node, Leaf)}

    def iterate_splits(self) -> Iterator[Split]:
        return (node for node in self.nodes.values() if not isinstance(node, Leaf))

    def map_splits(self, function: Callable[[Split], Split]) -> Tree:
        nodes = {i: x if isinstance(x, Leaf) else function(x) for i, x in self.nodes.items()}
        return Tree(nodes, self.output)

    def get_depth(self) -> int:
        return max(depth for _, _, depth in self.walk())


@dataclass(frozen=True)
class TreeEnsemble:
    """A function from a row to a probability. `link` combines the leaf values that the row reaches.

    mean: their average; leaf values are probabilities.
    logistic: the sigmoid of `bases[0]` plus their sum.
    softmax: output k is `bases[k]` plus the sum of its trees, and output 0 is the positive class.
    """

    features: tuple[Feature, ...]
    trees: tuple[Tree, ...]
    link: Link = "mean"
    bases: tuple[float, ...] = ()

    @property
    def is_single_tree(self) -> bool:
        """Whether a row's probability is the value of one leaf."""
        return len(self.trees) == 1 and self.link == "mean"

    @property
    def kind(self) -> str:
        return "tree" if self.is_single_tree else "forest" if self.link == "mean" else "boosting"

    @property
    def leaf_count(self) -> int:
        return sum(len(tree.get_leaf_values()) for tree in self.trees)

    @cached_property
    def used_features(self) -> dict[str, Feature]:
        """The features that occur in a split, by name. Scoring requires only these columns."""
        names = {split.feature for tree in self.trees for split in tree.iterate_splits()}
        return {feature.name: feature for feature in self.features if feature.name in names}
