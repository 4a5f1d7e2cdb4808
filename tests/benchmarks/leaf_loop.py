"""The leaf-node search as a vectorised NumPy loop over leaves: the baseline for `recommend`."""

import numpy as np
import pandas as pd

from leaflift.models.bins import build_feature_bins, compute_leaf_regions, iterate_set_bits
from tests.support.synthetic import LABELS

LABEL_COSTS = {"contract": 60, "payment": 15, "service": 40, "channel": 25, "paperless": 5}
FEE_COST, FEE_COST_PER_UNIT, LOWEST_FEE = 5, 3, 20
VALUE = "fee * 12"


def get_label_costs(name):
    return {label: LABEL_COSTS[name] + 5 * k for k, label in enumerate(LABELS[name])}


def list_cost_rows():
    """Any label of five categories may become any other, and the fee may fall by steps of 1."""
    rows = [
        {"attribute": name, "from_value": "*", "to_value": label, "cost": cost}
        for name in LABEL_COSTS
        for label, cost in get_label_costs(name).items()
    ]
    fee = {"attribute": "fee", "from_value": "*", "to_value": "down", "cost": FEE_COST}
    steps = {"cost_per_unit": FEE_COST_PER_UNIT, "step": 1, "bound": LOWEST_FEE}
    return [*rows, fee | steps]


def build_cost_table():
    return pd.DataFrame(list_cost_rows())


def list_leaves(model):
    """Return each leaf's probability and constraints: a number's range, or a category's labels."""
    bins, tree = build_feature_bins(model), model.trees[0]

    def decode_mask(feature_bins, mask):
        present = [index for index in iterate_set_bits(mask) if index != feature_bins.missing_bin]
        if feature_bins.is_category:
            return {
                feature_bins.feature.labels[index]
                for index in present
                if index != feature_bins.unseen_bin
            }
        return feature_bins.get_bounds(min(present))[0], feature_bins.get_bounds(max(present))[1]

    return [
        (tree.nodes[leaf].value, {name: decode_mask(bins[name], x) for name, x in region.items()})
        for leaf, region in compute_leaf_regions(tree, bins).items()
    ]


def encode_columns(frame):
    """Return the columns of `frame`, with categories as small codes, in the order of LABELS."""
    return {
        name: pd.Categorical(x, LABELS[name]).codes if name in LABELS else x.to_numpy(float)
        for name, x in frame.items()
        if name in LABELS or x.dtype.kind in "if"
    }


def find_best_leaves(leaves, columns, before):
    """Return each customer's highest profit and its leaf, pricing only the reachable leaves."""
    fee = columns["fee"]
    best, chosen = np.zeros(len(fee)), np.full(len(fee), -1)
    for leaf, (probability, constraints) in enumerate(leaves):
        is_reachable = before > probability
        for name, allowed in constraints.items():
            if name in LABELS and name not in LABEL_COSTS:
                is_reachable &= np.isin(LABELS[name], list(allowed))[columns[name]]
            elif name not in LABELS and name != "fee":
                is_reachable &= columns[name] > allowed[0] if allowed[0] > -np.inf else True
                is_reachable &= columns[name] <= allowed[1] if allowed[1] < np.inf else True
        rows = np.flatnonzero(is_reachable)
        own_fee = fee[rows]
        profit = 12 * own_fee * (before[rows] - probability)
        for name in constraints.keys() & LABEL_COSTS.keys():
            cheapest = min(get_label_costs(name)[label] for label in constraints[name])
            costs = np.array(
                [0 if label in constraints[name] else cheapest for label in LABELS[name]]
            )
            profit -= costs[columns[name][rows]]
        if "fee" in constraints:
            steps = np.ceil(own_fee - constraints["fee"][1]).clip(0)
            is_feasible = (own_fee - steps > constraints["fee"][0]) & (
                own_fee - steps >= LOWEST_FEE
            )
            profit -= np.where(
                is_feasible, (steps > 0) * FEE_COST + FEE_COST_PER_UNIT * steps, np.inf
            )
        is_better = profit > best[rows]
        best[rows[is_better]], chosen[rows[is_better]] = profit[is_better], leaf
    return best, chosen
