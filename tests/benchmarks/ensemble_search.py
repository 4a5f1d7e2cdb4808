"""The exact ensemble search, in CPU seconds.

Boosting: the whole `recommend` against scoring every combination in LightGBM. That peer is timed on
`--peer-rows` customers and scaled, and counts only `predict`, on encoded arrays in memory.
Additive: `recommend` on a GA2M against the same on a single tree of 250 leaves.
"""

import argparse
import time
from dataclasses import fields
from itertools import product

import duckdb
import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

import leaflift
from leaflift.actions.costs import CostRow
from leaflift.models.model import Feature, Model
from leaflift.models.tree import CategorySplit, Leaf, NumberSplit, Tree
from tests.benchmarks.leaf_loop import LABEL_COSTS, build_cost_table, get_label_costs
from tests.support.synthetic import LABELS, NUMBER_COLUMNS, POSITIVE, TARGET, create_customers
from tests.support.timing import print_table

FEATURES = [*NUMBER_COLUMNS, *LABELS]
TRAINING_ROWS = 30_000
PAIRS = [("service", "fee"), ("device", "age"), ("contract", "tenure"), ("payment", "region")]


def build_label_costs():
    """Any label of five categories may become any other: 360 combinations."""
    return build_cost_table().query("attribute != 'fee'")


def build_typical_costs():
    """Upgrades of five categories, and three steps of the fee: 288 combinations."""
    moves = [
        ("contract", "monthly", "one year", 60),
        ("contract", "*", "two years", 110),
        ("payment", "*", "direct debit", 15),
        ("payment", "*", "card", 10),
        ("service", "*", "premium", 40),
        ("channel", "partner", "web", 25),
        ("paperless", "yes", "no", 5),
        ("fee", "*", "down", 5, 3, 20, 5, 15),
    ]
    names = [field.name for field in fields(CostRow)]
    return pd.DataFrame([dict(zip(names, move, strict=False)) for move in moves])


COST_TABLES = {
    "labels": build_label_costs,
    "typical": build_typical_costs,
    "wide": build_cost_table,
}


def read_features(connection, table, row_count):
    frame = connection.sql(f"from {table} order by id limit {row_count}").df()
    types = {name: pd.CategoricalDtype(sorted(labels)) for name, labels in LABELS.items()}
    return frame.astype(types)


def read_history(connection, seed):
    create_customers(connection, "history", TRAINING_ROWS, seed=seed)
    frame = read_features(connection, "history", TRAINING_ROWS)
    return frame[FEATURES], frame[TARGET] == POSITIVE


def fit_boosting(connection, seed):
    estimator = LGBMClassifier(n_estimators=100, max_depth=4, num_leaves=16, verbose=-1)
    return estimator.fit(*read_history(connection, seed))


def fit_single_tree(connection, seed):
    encoder = make_column_transformer((OneHotEncoder(), list(LABELS)), remainder="passthrough")
    tree = DecisionTreeClassifier(max_leaf_nodes=250, min_samples_leaf=20, random_state=seed)
    return leaflift.from_estimator(
        make_pipeline(encoder, tree).fit(*read_history(connection, seed))
    )


def build_additive_model(connection, seed):
    """A GA2M by backfitting: a tree for each feature (32 bins) and each of PAIRS (8 bins)."""
    frame, outcome = read_history(connection, seed)
    terms = []
    for names in [*((name,) for name in FEATURES), *PAIRS]:
        quantiles = np.linspace(0, 1, 33 if len(names) == 1 else 9)[1:-1]
        axes, codes = [], 0
        for name in names:
            if name in LABELS:
                edges, code = sorted(LABELS[name]), frame[name].cat.codes.to_numpy(int)
            else:
                edges = np.unique(frame[name].quantile(quantiles)).tolist()
                code = np.searchsorted(edges, frame[name])
            axes.append((name, edges, len(edges) + (name not in LABELS)))
            codes = codes * axes[-1][2] + code
        terms.append((axes, codes, np.zeros([size for *_, size in axes]).ravel()))
    scores = np.zeros(len(frame))
    for (axes, codes, values), _ in zip(terms * 5, range(len(terms) * 5), strict=True):
        p = 1 / (1 + np.exp(-scores))
        gradient, hessian = (np.bincount(codes, x, len(values)) for x in (outcome - p, p - p * p))
        step = gradient / (hessian + (20 if len(axes) == 1 else 300))
        values += step
        scores += step[codes]
    features = [Feature(name, "number") for name in NUMBER_COLUMNS]
    features += [Feature(name, "category", tuple(sorted(x))) for name, x in LABELS.items()]
    trees = [build_lookup_tree(axes, values) for axes, _, values in terms]
    return Model(tuple(features), tuple(trees), "logistic", (0.0,))


def build_lookup_tree(axes, values):
    nodes, queue = {}, [[(0, size) for *_, size in axes]]
    for node_id, ranges in enumerate(queue):
        axis = next((k for k, (low, high) in enumerate(ranges) if high - low > 1), None)
        if axis is None:
            index = np.ravel_multi_index([low for low, _ in ranges], [size for *_, size in axes])
            nodes[node_id] = Leaf(float(values[index]))
            continue
        (name, edges, _), (low, high) = axes[axis], ranges[axis]
        middle, children = (low + high) // 2, (len(queue), len(queue) + 1)
        if name in LABELS:
            nodes[node_id] = CategorySplit(name, frozenset(edges[:middle]), False, False, *children)
        else:
            nodes[node_id] = NumberSplit(name, (edges[middle - 1],), False, *children)
        queue += [[*ranges[:axis], x, *ranges[axis + 1 :]] for x in ((low, middle), (middle, high))]
    return Tree(nodes)


def score_every_combination(estimator, frame):
    """Return the CPU seconds of `predict`, and each customer's best profit from label moves."""
    columns = [frame[x].cat.codes if x in LABELS else frame[x] for x in FEATURES]
    original = np.column_stack(columns).astype(float)
    before, best, seconds = estimator.booster_.predict(original), np.zeros(len(frame)), 0.0
    for labels in product(*(LABELS[name] for name in LABEL_COSTS)):
        changed, cost = original.copy(), 0.0
        for name, label in zip(LABEL_COSTS, labels, strict=True):
            changed[:, FEATURES.index(name)] = sorted(LABELS[name]).index(label)
            cost += get_label_costs(name)[label] * (frame[name] != label).to_numpy()
        start = time.process_time()
        after = estimator.booster_.predict(changed, num_threads=1)
        seconds += time.process_time() - start
        best = np.maximum(best, 12 * frame["fee"].to_numpy() * (before - after) - cost)
    return seconds, best


def time_recommend(ws, model, costs):
    ws.add_model("churn", model)
    start = time.process_time()
    ws.recommend("customers", id="id", costs=costs, value="fee * 12", goal="lower")
    seconds = time.process_time() - start
    assert ws.last_context.run.summary["proven_best"]
    return seconds


def compare_boosting(ws, arguments):
    estimator = fit_boosting(ws.connection, arguments.seed)
    sample = read_features(ws.connection, "customers", arguments.peer_rows)
    peer_seconds, expected = score_every_combination(estimator, sample)
    peer_seconds *= arguments.rows / len(sample)
    seconds = time_recommend(ws, leaflift.from_estimator(estimator), build_label_costs())
    actual = ws.query("select id, net_profit from churn_recommendations").df().set_index("id")
    assert np.allclose(actual.net_profit.reindex(sample.id, fill_value=0), expected, atol=1e-7)
    header = ["customers", "LightGBM, 360 combinations (scaled)", "recommend", "ratio"]
    print_table(header, [[f"{arguments.rows:,}", peer_seconds, seconds, peer_seconds / seconds]])


def compare_additive(ws, arguments):
    models = [fit(ws.connection, arguments.seed) for fit in (fit_single_tree, build_additive_model)]
    rows = (
        [name, *(time_recommend(ws, model, build_costs()) for model in models)]
        for name, build_costs in COST_TABLES.items()
    )
    print_table([f"cost table, {arguments.rows:,} customers", "single tree", "GA2M"], rows)


def main():
    comparisons = {"boosting": compare_boosting, "additive": compare_additive}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=comparisons)
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--peer-rows", type=int, default=2_000)
    parser.add_argument("--seed", type=int, default=23)
    arguments = parser.parse_args()
    connection = duckdb.connect()
    create_customers(connection, "customers", arguments.rows, seed=arguments.seed + 1)
    connection.execute(f"alter table customers drop column {TARGET}")
    with leaflift.connect(connection) as ws:
        for name in [arguments.only] if arguments.only else comparisons:
            comparisons[name](ws, arguments)


if __name__ == "__main__":
    main()
