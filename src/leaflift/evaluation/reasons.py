"""Each feature's contribution to a customer's score, by Saabas's path attribution.

A node's value is the mean of its leaves over the reference rows. The difference between a child's
value and its parent's is attributed to the feature that the parent tests.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count

from sqlglot import exp

from leaflift.compiler import build
from leaflift.compiler.case_form import compile_tree_to_case
from leaflift.compiler.fragments import bind_sql
from leaflift.customers.relation import CustomerRelation
from leaflift.engine.sql_files import load_query
from leaflift.evaluation.ranking import KEY
from leaflift.models.bins import build_feature_bins, compute_leaf_regions
from leaflift.models.model import Feature, Model
from leaflift.models.rules import format_rule
from leaflift.models.tree import Leaf, Tree

_FIXED_POINT_UNIT = 1e-12
_PSEUDOCOUNT = 1e-6  # gives equal weights to leaves that no reference row reaches

type _LeafIds = Mapping[int, int]  # from a tree's node id to an id that is unique in the model


def build_leaf_rule(model: Model) -> exp.Expr:
    """Map the column `leaf` of a single-tree `model` to the text of that leaf's rule."""
    bins = build_feature_bins(model)
    regions = compute_leaf_regions(model.trees[0], bins)
    rules = ((leaf, format_rule(region, bins)) for leaf, region in regions.items())
    return build.case(rules, on=build.column("leaf"))


def build_reasons_query(
    customers: CustomerRelation, model: Model, reference: CustomerRelation | None, max_reasons: int
) -> exp.Query:
    """Select each customer's `max_reasons` largest contributions, under the customers' key."""
    counter = count()
    leaf_ids = [{leaf: next(counter) for leaf in tree.get_leaf_values()} for tree in model.trees]
    sizes: dict[int, int] = {}
    if reference is not None:
        leaves = _select_leaves(reference, model, leaf_ids)
        query = bind_sql("SELECT leaf, count(*) FROM $leaves GROUP BY leaf", leaves=leaves)
        sizes = dict(reference.engine.fetch_rows(query))
    indexes = {name: i for i, name in enumerate(model.used_features)}
    contributions = [
        (
            ids[leaf],
            indexes[name],
            name,
            round(x * _get_tree_weight(model, tree) / _FIXED_POINT_UNIT),
        )
        for tree, ids in zip(model.trees, leaf_ids, strict=True)
        for leaf, name, x in _attribute_paths(tree, {k: sizes.get(i, 0) for k, i in ids.items()})
    ]
    types = {"leaf": "int", "feature_index": "int", "attribute": "varchar", "units": "bigint"}
    raw = {f"raw_{indexes[name]}": x for name, (x, _) in customers.get_inputs(model).items()}
    texts = enumerate(map(_format_value, raw, model.used_features.values(), strict=True))
    return load_query(
        "scores/reasons",
        leaves=_select_leaves(customers, model, leaf_ids),
        contributions=customers.engine.upload_rows(types, contributions, "contributions"),
        customers=customers.select({KEY: build.column(customers.key), **raw}),
        key_column=build.alias(build.column(KEY, "ranked"), customers.key),
        attribute_value=build.case(texts, on=build.column("feature_index")),
        unit=_FIXED_POINT_UNIT,
        max_reasons=int(max_reasons),
    )


def _format_value(column: str, feature: Feature) -> exp.Expr:
    text = build.cast(build.column(column), "varchar")
    if feature.kind != "number":
        return text
    # Engines differ in the spelling of NaN, and in whether an integral value ends in ".0".
    fragment = "CASE WHEN $x IN ('nan', 'NaN') THEN NULL ELSE regexp_replace($x, '[.]0$', '') END"
    return bind_sql(fragment, x=text)


def _select_leaves(rows: CustomerRelation, model: Model, leaf_ids: Sequence[_LeafIds]) -> exp.Query:
    """Select KEY and `leaf`, with one row for each of `rows` and each tree."""
    features, dialect = model.used_features, rows.engine.dialect
    columns = {name: f"input_{i}" for i, name in enumerate(features)}
    inputs = {columns[name]: value for name, value in rows.coerce_features(model).items()}

    def compile_leaf_id(tree: Tree, ids: _LeafIds) -> exp.Expr:
        return compile_tree_to_case(tree, features, columns, lambda leaf, _: ids[leaf], dialect)

    leaves = exp.Array(expressions=list(map(compile_leaf_id, model.trees, leaf_ids, strict=True)))
    source = rows.select({KEY: build.column(rows.key), **inputs})
    return build.select({KEY: build.column(KEY), "leaf": exp.Explode(this=leaves)}, source)


def _get_tree_weight(model: Model, tree: Tree) -> float:
    """Return the weight of `tree` in the positive class's score: negative for other classes."""
    if model.link == "mean":
        return 1 / len(model.trees)
    return 1 if tree.output == 0 else -1 / (len(model.bases) - 1)


def _attribute_paths(tree: Tree, leaf_sizes: Mapping[int, int]) -> Iterator[tuple[int, str, float]]:
    """Yield the leaf, the feature and its contribution, for each feature on each leaf's path."""
    preorder = [(node_id, node) for node_id, node, _ in tree.walk()]
    sizes: dict[int, float] = {}
    means: dict[int, float] = {}
    for node_id, node in reversed(preorder):
        if isinstance(node, Leaf):
            sizes[node_id], means[node_id] = leaf_sizes[node_id] + _PSEUDOCOUNT, node.value
        else:
            children = node.left, node.right
            sizes[node_id] = sum(sizes[child] for child in children)
            means[node_id] = sum(sizes[c] * means[c] for c in children) / sizes[node_id]
    paths: dict[int, dict[str, float]] = {tree.root: {}}
    for node_id, node in preorder:
        path = paths.pop(node_id)
        if isinstance(node, Leaf):
            yield from ((node_id, name, contribution) for name, contribution in path.items())
            continue
        for child in (node.left, node.right):
            contribution = path.get(node.feature, 0) + means[child] - means[node_id]
            paths[child] = path | {node.feature: contribution}
