"""Synthetic customers with known effects, and accessors for what `train` stored."""

import numpy as np
import pandas as pd

from leaflift.models.model import Feature
from leaflift.models.serialization import from_json

FEATURES = [Feature("plan", "category"), Feature("tenure", "number"), Feature("fee", "number")]


def make_customers(rows=1_500, seed=0):
    """Plans b and d, and a tenure of up to 12, raise the risk. The fee does nothing."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "plan": rng.choice(list("abcd"), rows),
            "tenure": rng.integers(0, 40, rows).astype(float),
            "fee": rng.uniform(10, 90, rows).round(2),
        }
    )
    risk = 0.05 + 0.4 * frame.plan.isin(["b", "d"]) + 0.3 * (frame.tenure <= 12)
    return frame.assign(left=(rng.random(rows) < risk).astype(int))


def train_model(ws, data, **options):
    ws.train(data, **{"target": "left", "positive": 1} | options)
    latest = "select definition from leaflift_models order by version desc limit 1"
    return from_json(ws.query(latest).fetchall()[0][0])


def load_reference(ws, version=1):
    return ws.query(f"from leaflift_reference_model_{version}").df()


def get_exclusions(model):
    return {entry["column"]: entry["reason"] for entry in model.about["left_out"]}
