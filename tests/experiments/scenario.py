"""Advice for the loyalty model with two campaigns, and outcomes that follow its predictions."""

import numpy as np
import pandas as pd

from tests.actions.known_cases import loyalty_costs, loyalty_customers, loyalty_model

SERVICE, RATE = "Service → High", "Rate → Low"


def run_advice(ws, ids=range(1000), id_column="id", **options):
    """Three in four customers gain 0.6 for 200, and the rest gain 0.3 for 20."""
    if not len(ws.models()):
        ws.add_model("loyal", loyalty_model())
    level = np.where(np.arange(len(ids)) % 4 > 0, "Low", "High")
    customers = loyalty_customers(id=ids, Service=level, Rate=level, Fee=np.arange(len(ids)))
    costs = loyalty_costs(("Rate", "High", "Low", 20))
    options = {"id": id_column, "value": 1000} | options
    ws.recommend(customers.rename(columns={"id": id_column}), costs=costs, goal="raise", **options)
    return ws.last_context.run.run_id


def read_assignments(ws, deployment=1):
    query = f"from leaflift_assignments where deployment = {deployment}"
    return ws.query(f"{query} order by length(customer), customer").df()


def build_decisions(run_id, **decisions):
    names = {"service": SERVICE, "rate": RATE}
    rows = [(run_id, names.get(name, name), label) for name, label in decisions.items()]
    return pd.DataFrame(rows, columns=["run_id", "campaign", "approved"])


def simulate_outcomes(assignments, seed=0):
    probability = assignments.probability_before.where(
        assignments.is_control, assignments.probability_after
    )
    is_loyal = np.random.default_rng(seed).random(len(assignments)) < probability
    return pd.DataFrame({"id": assignments.customer, "Loyal": np.where(is_loyal, "Yes", "No")})
