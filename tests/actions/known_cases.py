"""The worked example of the leaf-node search: probabilities of being loyal, to be raised."""

import pandas as pd

from leaflift.models.serialization import from_document

A, B, C, D, E = 10, 11, 12, 13, 14


def loyalty_model():
    def build_category(name, *labels):
        return {"name": name, "type": "category", "labels": list(labels)}

    def build_split(node_id, feature, label, left, right):
        return {"id": node_id, "feature": feature, "in": [label], "left": left, "right": right}

    leaves = {A: 0.9, B: 0.2, C: 0.1, D: 0.8, E: 0.5}
    nodes = [
        build_split(0, "Service", "Low", 1, 2),
        build_split(1, "Sex", "F", A, B),
        build_split(2, "Service", "Med", C, 3),
        build_split(3, "Rate", "Low", D, E),
        *({"id": leaf, "value": value} for leaf, value in leaves.items()),
    ]
    features = [
        build_category("Service", "Low", "Med", "High"),
        build_category("Sex", "F", "M"),
        build_category("Rate", "Low", "High"),
        {"name": "Fee", "type": "number"},
    ]
    document = {
        "features": features,
        "trees": [{"nodes": nodes}],
        "target": "Loyal",
        "positive": "Yes",
    }
    return from_document({"format": "leaflift-model", "version": 1} | document)


def loyalty_costs(*extra_rows):
    rows = [("Service", "Low", "High", 200), ("Rate", "Low", "High", 50), *extra_rows]
    return pd.DataFrame(rows, columns=["attribute", "from_value", "to_value", "cost"])


def loyalty_customers(**columns):
    """Return, by default, the one customer of the example, who is in leaf B."""
    return pd.DataFrame({"id": [1], "Service": "Low", "Sex": "M", "Rate": "Low"} | columns)
