"""Held-out AUC and training time on the public files, beside scikit-learn's own models.

Each seed trains through `Workspace.train`. The baseline is then fitted on the same training rows
and evaluated on the same held-out rows.
"""

import argparse
import time

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.tree import DecisionTreeClassifier
from threadpoolctl import threadpool_limits

import leaflift
from leaflift.store.reference import HOLDOUT, OUTCOME, ROW
from tests.support.public_data import DATA_DIRECTORY
from tests.support.timing import print_table

FILES = {
    "telco_churn": {"target": "Churn", "positive": "Yes", "exclude": ["customerID"]},
    "bank_marketing": {"target": "y", "positive": "yes", "exclude": ["duration"]},
    "iranian_churn": {"target": "Churn", "positive": "1", "exclude": []},
    "credit_default": {"target": "DEFAULT", "positive": "1", "exclude": ["ID"]},
}
PARAMETER_GRID = {"max_depth": [4, 6, 8, 12], "min_samples_leaf": [5, 20, 50, 150]}


def build_baseline(kind, columns, seed, folds):
    """Return the baseline estimator for `kind`, and `columns` encoded for it."""
    if kind == "tree":
        tree = DecisionTreeClassifier(random_state=seed)
        search = GridSearchCV(tree, PARAMETER_GRID, scoring="roc_auc", cv=folds)
        return search, pd.get_dummies(columns).astype("float32")
    dtypes = dict.fromkeys(columns.select_dtypes(exclude="number"), "category")
    return HistGradientBoostingClassifier(random_state=seed), columns.astype(dtypes)


def compare_models(file, kind, seed, folds):
    """Return the AUCs of Leaflift and the baseline, the leaf count, and both CPU times."""
    options = FILES[file]
    with leaflift.connect(":memory:") as ws:
        ws.on_note = lambda _: None
        ws.load(DATA_DIRECTORY / f"{file}.csv", table="customers")
        start = time.process_time()
        ws.train("customers", kind=kind, seed=seed, **options)
        seconds = time.process_time() - start
        ((leaves,),) = ws.query("select leaves from leaflift_models").fetchall()
        # Shuffled, so that the baseline's folds are random, like Leaflift's.
        rows = ws.predict("leaflift_reference_model_1").df().sample(frac=1, random_state=seed)
    is_holdout, outcome, probability = rows.pop(HOLDOUT), rows.pop(OUTCOME), rows.pop("probability")
    columns = rows.drop(columns=[ROW, options["target"], *options["exclude"]])
    estimator, columns = build_baseline(kind, columns, seed, folds)
    start = time.process_time()
    estimator.fit(columns[~is_holdout], outcome[~is_holdout])
    baseline_seconds = time.process_time() - start
    scores = probability[is_holdout], estimator.predict_proba(columns[is_holdout])[:, 1]
    return (
        *(roc_auc_score(outcome[is_holdout], x) for x in scores),
        leaves,
        seconds,
        baseline_seconds,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kind", choices=["tree", "forest", "boosting"], default="tree")
    parser.add_argument("--splits", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--folds", type=int, default=3, help="of the baseline's grid search")
    parser.add_argument("--files", nargs="+", choices=list(FILES), default=list(FILES))
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.splits)
    table, gains = [], []
    for file in arguments.files:
        with threadpool_limits(1):
            runs = np.array(
                [compare_models(file, arguments.kind, n, arguments.folds) for n in seeds]
            )
        auc, baseline_auc, leaves, *seconds = runs.mean(axis=0)
        gains.append(auc - baseline_auc)
        aucs = f"{auc:.4f}", f"{baseline_auc:.4f}", f"{auc - baseline_auc:+.4f}"
        table.append([file, *aucs, round(leaves), *seconds])
    table.append(["mean", "", "", f"{np.mean(gains):+.4f}", "", "", ""])
    print_table(["file", "AUC", "peer's AUC", "gain", "leaves", "CPU s", "peer's CPU s"], table)


if __name__ == "__main__":
    main()
