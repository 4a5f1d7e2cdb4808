"""The baseline for `run`: the same workflow as an optimized pandas and scikit-learn script.

It reads with pyarrow into categories, tunes a tree on 100,000 rows as Leaflift does, scores in
chunks, and searches the leaves with NumPy. It validates no effects and writes no report.
"""

import sys

import numpy as np
import pandas as pd
from sklearn.compose import ColumnTransformer
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

import leaflift
from tests.benchmarks import leaf_loop
from tests.support.synthetic import TEXT_COLUMNS

PARAMETER_GRID = {"max_depth": [4, 6, 8, 12], "min_samples_leaf": [5, 20, 50, 150]}
CHUNK_ROWS = 1_000_000


def fit_tuned_tree(rows):
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    columns = ColumnTransformer([("text", encoder, list(TEXT_COLUMNS))], remainder="passthrough")
    search = GridSearchCV(DecisionTreeClassifier(random_state=0), PARAMETER_GRID, scoring="roc_auc")
    pipeline = Pipeline([("columns", columns), ("tree", search.set_params(n_jobs=-1))])
    return pipeline.fit(rows.drop(columns=["id", "churn"]), rows.churn == "yes")


def compute_deciles(probability):
    return (probability.rank(method="first", ascending=False) - 1) * 10 // len(probability) + 1


def main(path):
    dtypes = dict.fromkeys([*TEXT_COLUMNS, "churn"], "category")
    frame = pd.read_csv(path, engine="pyarrow", dtype=dtypes)
    assert frame.id.is_unique
    sample = frame.sample(min(100_000, len(frame)), random_state=0)
    training_rows, test_rows = train_test_split(sample, test_size=0.3, stratify=sample.churn)
    pipeline = fit_tuned_tree(training_rows)
    chunks = (frame.iloc[start : start + CHUNK_ROWS] for start in range(0, len(frame), CHUNK_ROWS))
    frame["probability"] = np.concatenate([pipeline.predict_proba(x)[:, 1] for x in chunks])
    frame["decile"] = compute_deciles(frame.probability)
    frame[["id", "probability", "decile"]].to_parquet("scores.parquet")
    scored_test_rows = frame.loc[test_rows.index]
    print(
        (scored_test_rows.churn == "yes")
        .groupby(compute_deciles(scored_test_rows.probability))
        .mean()
    )

    active_customers = frame[frame.churn == "no"]
    leaves = leaf_loop.list_leaves(leaflift.from_estimator(pipeline))  # only to extract the rules
    columns = leaf_loop.encode_columns(active_customers)
    profit, leaf = leaf_loop.find_best_leaves(leaves, columns, columns["probability"])
    advice = pd.DataFrame({"id": active_customers.id, "leaf": leaf, "profit": profit})[leaf >= 0]
    advice.to_parquet("recommendations.parquet")
    print(advice.groupby("leaf").profit.sum())


if __name__ == "__main__":
    main(sys.argv[1])
