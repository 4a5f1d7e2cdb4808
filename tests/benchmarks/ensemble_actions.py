"""`recommend` on boosted trees against treecf, arguments the same model and actionable features.

treecf finds the nearest change that reaches a arguments probability. It knows no costs or profit,
so the two do related work, not the same. It runs on a sample of the customers, since it is slower.
"""

import argparse
import time

import duckdb
import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier
from treecf import Explainer, Freeze, Monotone, Range, Target

import leaflift
from leaflift.settings import Settings
from tests.benchmarks.leaf_loop import LABEL_COSTS, LOWEST_FEE, build_cost_table
from tests.support.synthetic import (
    LABELS,
    NUMBER_COLUMNS,
    POSITIVE,
    TARGET,
    create_customers,
)
from tests.support.timing import print_table

FEATURES = [*NUMBER_COLUMNS, *LABELS]
OPTIONS = {"id": "id", "costs": build_cost_table(), "value": "fee * 12", "goal": "lower"}
SAMPLE_SIZE = 300  # customers on whom the local search is compared with the exact search


def read_features(connection, table, rows):
    frame = connection.sql(f"from {table} order by id limit {rows}").df()
    types = {name: pd.CategoricalDtype(sorted(labels)) for name, labels in LABELS.items()}
    return frame[FEATURES].astype(types), frame[TARGET] == POSITIVE


def encode_features(frame):
    columns = [frame[x].cat.codes if x in LABELS else frame[x] for x in FEATURES]
    return np.column_stack(columns).astype(float)


def measure_treecf_seconds(estimator, background, customers):
    """Return the seconds to find changes to a churn probability of at most 0.15."""
    actionable = {*LABEL_COSTS, "fee"}
    constraints = [Freeze(name) for name in FEATURES if name not in actionable]
    constraints += [Monotone("fee", "decrease"), Range("fee", LOWEST_FEE, 1000)]
    explainer = Explainer(
        estimator, background=encode_features(background), constraints=constraints
    )
    start = time.perf_counter()
    explainer.explain_batch(encode_features(customers), Target.probability(range=(0.0, 0.15)))
    return time.perf_counter() - start


def measure_local_search_ratio(ws):
    """Return the profit of the local search at its smaller budget, divided by the optimum."""
    profits = []
    local_search = Settings(enumeration_budget=0, min_enumerated_moves=0, local_search_budget=0)
    for settings in (local_search, Settings(max_block_size=10**5, max_partial_sum_terms=10**6)):
        ws.settings = settings
        ws.recommend("customers", where=f"id <= {SAMPLE_SIZE}", **OPTIONS)
        profits.append(ws.last_context.run.summary["net_profit"])
    assert ws.last_context.run.summary["proven_best"]
    return profits[0] / profits[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--peer-rows", type=int, default=2_000)
    parser.add_argument("--seed", type=int, default=11)
    arguments = parser.parse_args()

    connection = duckdb.connect()
    create_customers(connection, "history", 30_000, seed=arguments.seed)
    create_customers(connection, "customers", arguments.rows, seed=arguments.seed + 1)
    history, outcome = read_features(connection, "history", 30_000)
    estimator = LGBMClassifier(n_estimators=100, max_depth=4, num_leaves=16, verbose=-1)
    estimator.fit(history, outcome)

    sample, _ = read_features(connection, "customers", arguments.peer_rows)
    peer_throughput = len(sample) / measure_treecf_seconds(estimator, history, sample)
    connection.execute(f"alter table customers drop column {TARGET}")
    with leaflift.connect(connection) as ws:
        ws.add_model("churn", leaflift.from_estimator(estimator))
        start = time.perf_counter()
        ws.recommend("customers", **OPTIONS)
        throughput = arguments.rows / (time.perf_counter() - start)
        share = measure_local_search_ratio(ws)
    rows = [
        ["treecf (nearest change, not profit)", f"{len(sample):,}", peer_throughput, 1.0],
        ["leaflift recommend", f"{arguments.rows:,}", throughput, throughput / peer_throughput],
    ]
    print_table(["boosting, 100 trees of depth 4", "customers", "a second", "ratio"], rows)
    print(f"\nOn {SAMPLE_SIZE} customers, the local search finds {share:.1%} of the best profit.")


if __name__ == "__main__":
    main()
