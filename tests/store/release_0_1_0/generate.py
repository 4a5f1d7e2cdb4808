"""Write `workspace.duckdb.gz`. Run it with release 0.1.0 installed, in an empty directory.

The workspace holds a trained model, its advice, a plan, one deployment and its measurement.
"""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd

import leaflift


def generate_customers(row_count, first_id, seed):
    generator = np.random.default_rng(seed)
    ids = np.arange(first_id, first_id + row_count)
    contract = generator.choice(["monthly", "yearly"], row_count, p=[0.6, 0.4])
    fee = generator.integers(20, 90, row_count)
    churn_probability = np.where(contract == "monthly", 0.3 + fee / 250, 0.1)
    return pd.DataFrame(
        {
            "id": ids,
            "contract": contract,
            "fee": fee,
            "email": [f"customer{number}@example.com" for number in ids],
            "churn": np.where(generator.random(row_count) < churn_probability, "yes", "no"),
        }
    )


if __name__ == "__main__":
    current = generate_customers(400, 5_000, seed=1)
    costs = pd.DataFrame(
        [("contract", "monthly", "yearly", 60)],
        columns=["attribute", "from_value", "to_value", "cost"],
    )
    terms = {"costs": costs, "value": "fee * 12", "goal": "lower"}
    with leaflift.connect("workspace.duckdb") as workspace:
        workspace.load(current.drop(columns="churn"), table="customers")
        workspace.load(current[["id", "churn"]], table="outcomes")
        workspace.load(costs, table="costs")
        training = generate_customers(1_500, 1, seed=0)
        workspace.train(training, target="churn", positive="yes", id="id")
        workspace.gains()
        workspace.score("customers")
        workspace.plan("customers", capacity=50, **terms)
        workspace.recommend("customers", acceptance=0.5, contact_cost=2, **terms)
        workspace.deploy("recommend", control=0.2)
        workspace.measure("outcomes")
    content = gzip.compress(Path("workspace.duckdb").read_bytes(), mtime=0)
    Path(__file__).with_name("workspace.duckdb.gz").write_bytes(content)
