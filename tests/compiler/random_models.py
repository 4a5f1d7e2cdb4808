"""Seeded random models, boundary-value rows for them, and a row-by-row reference predictor."""

import math
import random

from leaflift.models.model import Feature, Model
from leaflift.models.tree import CategorySplit, Leaf, NumberSplit, Tree
from leaflift.models.validation import validate_model

KINDS = ("tree", "forest", "boosting", "softmax")
UNSEEN = "never seen"


def generate_features(rng, number_count=3, category_count=2, max_labels=5):
    features = [Feature(f"x{i}", "number", has_missing=True) for i in range(number_count)]
    for i in range(category_count):
        names = tuple(f"label {chr(97 + k % 26)}{k}" for k in range(rng.randint(2, max_labels)))
        features.append(Feature(f"c{i}", "category", names, has_missing=True))
    return tuple(features)


def generate_model(seed, kind="tree", trees=5, depth=4, features=None, odd=False, growth=0.85):
    """Generate a valid model of `kind`. A non-root node splits with probability `growth`.

    With `odd`, some splits have no threshold, several thresholds, or infinite and extreme ones.
    """
    rng = random.Random(seed)
    features = features or generate_features(rng)
    output_count = 3 if kind == "softmax" else 1
    is_mean = kind in ("tree", "forest")

    def generate_tree(output):
        nodes, queue = {}, [(0, 0)]
        for node_id, level in queue:
            if level < depth and (level == 0 or rng.random() < growth):
                left = len(queue)
                nodes[node_id] = _generate_split(rng, rng.choice(features), left, odd)
                queue += [(left, level + 1), (left + 1, level + 1)]
            else:
                nodes[node_id] = Leaf(rng.random() if is_mean else rng.uniform(-1, 1))
        return Tree(nodes, output)

    return validate_model(
        Model(
            features,
            tuple(generate_tree(n % output_count) for n in range(1 if kind == "tree" else trees)),
            link="mean" if is_mean else "softmax" if kind == "softmax" else "logistic",
            bases=() if is_mean else tuple(rng.uniform(-1, 1) for _ in range(output_count)),
        )
    )


def _generate_split(rng, feature, left, odd):
    missing_left = rng.random() < 0.5
    if feature.kind == "category":
        count = (
            rng.randint(0, len(feature.labels)) if odd else rng.randint(1, len(feature.labels) - 1)
        )
        labels = frozenset(rng.sample(feature.labels, count))
        return CategorySplit(feature.name, labels, missing_left, rng.random() < 0.5, left, left + 1)

    def draw_threshold():
        if odd and rng.random() < 0.15:
            return rng.choice([math.inf, -math.inf, 0.0, 1e300, -1e-300, 1e-35])
        return rng.choice(
            [float(rng.randint(-5, 5)), rng.randint(-50, 50) / 10, rng.uniform(-5, 5)]
        )

    thresholds = sorted(
        {draw_threshold() for _ in range(rng.choice([0, 1, 1, 1, 1, 2, 3]) if odd else 1)}
    )
    return NumberSplit(feature.name, tuple(thresholds), missing_left, left, left + 1)


def generate_boundary_rows(model, row_count=200, seed=0, include_missing=True):
    """Generate rows as dicts of labels, and of numbers within one ULP of a threshold.

    With `include_missing`, they also contain None, NaN and an unseen label.
    """
    rng = random.Random(seed)
    choices, special_values = {}, {}
    for feature in model.features:
        is_category = feature.kind == "category"
        choices[feature.name] = list(feature.labels) if is_category else [0.0]
        special_values[feature.name] = [None, UNSEEN if is_category else math.nan]
    for tree in model.trees:
        for split in tree.iterate_splits():
            for threshold in split.thresholds if isinstance(split, NumberSplit) else ():
                neighbors = (
                    math.nextafter(threshold, -math.inf),
                    math.nextafter(threshold, math.inf),
                )
                choices[split.feature] += [threshold, *neighbors]
    return [
        {
            name: rng.choice(
                special_values[name] if include_missing and rng.random() < 0.12 else values
            )
            for name, values in choices.items()
        }
        for _ in range(row_count)
    ]


def find_leaf(model, tree, row):
    """Return the id of the leaf that `row` reaches."""
    node_id = tree.root
    while not isinstance(node := tree.nodes[node_id], Leaf):
        value = row[node.feature]
        if value is None or value != value:
            goes_left = node.missing_left
        elif isinstance(node, NumberSplit):
            goes_left = sum(value > threshold for threshold in node.thresholds) % 2 == 0
        elif value in model.used_features[node.feature].labels:
            goes_left = value in node.labels
        else:
            goes_left = node.unseen_left
        node_id = node.left if goes_left else node.right
    return node_id


def predict_probability(model, row):
    values = [(tree.output, tree.nodes[find_leaf(model, tree, row)].value) for tree in model.trees]
    if model.link == "mean":
        return math.fsum(value for _, value in values) / len(values)
    sums = [
        base + math.fsum(value for output, value in values if output == k)
        for k, base in enumerate(model.bases)
    ]
    sums += [0.0] if model.link == "logistic" else []
    weights = [math.exp(total - max(sums)) for total in sums]
    return weights[0] / sum(weights)


def create_table_from_rows(connection, table, model, rows):
    """Store `rows` in the DuckDB table `table`, with each row's index as `id`."""
    columns, values = ["unnest(?::bigint[]) as id"], [list(range(len(rows)))]
    for feature in model.features:
        # Numbers are bound as text, because the driver turns a NaN parameter into NULL.
        sql_type = "varchar" if feature.kind == "category" else "double"
        quoted = feature.name.replace('"', '""')
        columns.append(f'unnest(?::varchar[])::{sql_type} as "{quoted}"')
        values.append([None if (v := row[feature.name]) is None else str(v) for row in rows])
    connection.execute(f"create or replace table {table} as select {', '.join(columns)}", values)
