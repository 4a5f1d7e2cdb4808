import numpy as np
import pandas as pd
import pytest

from leaflift.errors import DataError, OptionError
from tests.evaluation.reference import generate_scored_frame

SCORE = {"score": "s", "target": "y", "positive": 1}
PARAMETERS = {"contact_cost": 10, "value": "fee", "goal": "lower", "success_rate": 0.4}


def get_best_point(curve):
    (best,) = curve.df().query("is_best").itertuples()
    return best


@pytest.mark.parametrize(
    ("kind", "budget"),
    [("tied", None), ("tied", 9_001), ("tied", 20), ("distinct", None), ("mixed", 9_001)],
)
def test_best_depth_matches_brute_force(ws, kind, budget):
    frame = generate_scored_frame(20_000, kind)
    parameters = {"contact_cost": 3, "value": "margin", "goal": "lower", "success_rate": 0.5}
    curve = ws.profit(frame, **SCORE, **parameters, fixed_cost=100, budget=budget)
    mean_values = (frame.margin * frame.y).groupby(frame.s).transform("mean")
    ranked = mean_values[frame.s.sort_values(ascending=False).index]
    profits = np.array([0, *(np.cumsum(0.5 * ranked - 3) - 100)])
    feasible = profits[: max((budget - 100) // 3, 0) + 1] if budget else profits
    best, points = get_best_point(curve), curve.df()
    assert (best.customers, best.profit) == pytest.approx((feasible.argmax(), feasible.max()))
    assert list(points.profit) == pytest.approx(profits[points.customers])
    assert len(points) <= 403 and points.depth.iloc[-1] == 1
    is_selected = np.isin(frame.index + 1, ws.connection.table("score_contacts").df().row_number)
    assert is_selected.sum() == best.customers
    if best.customers:
        assert frame.s[is_selected].min() == best.min_score >= frame.s[~is_selected].max()
        assert best.roi == pytest.approx(best.profit / (3 * best.customers + 100))


def test_min_cost_threshold_matches_brute_force(ws):
    frame = generate_scored_frame(3_000, "distinct")
    costs = pd.DataFrame({"actual": [1, 0, 1], "predicted": [0, 1, 1], "cost": [7, 2, 1]})
    best = get_best_point(ws.profit(frame, **SCORE, error_costs=costs))
    is_predicted = frame.s.to_numpy() >= frame.s.to_numpy()[:, None]
    by_threshold = np.where(frame.y == 1, np.where(is_predicted, 1, 7), 2 * is_predicted).sum(
        axis=1
    )
    assert best.cost == pytest.approx(by_threshold.min())
    assert best.min_score == frame.s[by_threshold == by_threshold.min()].max()


def test_projection_uses_the_response_rate_of_each_score(ws):
    labelled = pd.DataFrame({"s": [0.9] * 4 + [0.2] * 10, "y": [1, 1, 1, 0] + [1] + [0] * 9})
    current = pd.DataFrame({"s": [0.95] * 100 + [0.1] * 50, "y": [1] * 20 + [None] * 130})
    parameters = {"contact_cost": 2, "value": 10, "goal": "raise", "customers": current}
    curve = ws.profit(labelled, **SCORE, **parameters)
    assert list(curve.df().profit) == pytest.approx([0, 80 * 5.5, 80 * 5.5 - 50])
    assert "Left out 20 customers" in ws.notes[0]
    assert get_best_point(
        ws.profit(labelled, **SCORE, **parameters, budget=61)
    ).profit == pytest.approx(165)
    contacts = ws.connection.table("score_contacts").df()
    assert len(contacts) == 30 and contacts.row_number.between(21, 100).all()


def test_contacts_satisfy_budget_and_where(trained):
    curve = trained.profit("current", **PARAMETERS, budget=305, where="paperless = 'yes'")
    best, feasible = get_best_point(curve), curve.df().query("within_budget")
    assert feasible.customers.max() == 30 and best.profit == feasible.profit.max()
    contacts = trained.query("from model_contacts join current using (id)").df()
    assert len(contacts) == best.customers and set(contacts.paperless) == {"yes"}
    best = get_best_point(trained.profit(**PARAMETERS))
    assert len(trained.query("from model_contacts join held_out using (id)")) == best.customers > 0


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"contact_cost": 1, "value": 5, "goal": "lower"}, OptionError, "--success-rate"),
        ({"contact_cost": 1, "value": 5}, OptionError, "--goal"),
        ({"contact_cost": -1, "value": 5, "goal": "raise"}, OptionError, "--contact-cost"),
        ({"contact_cost": 1, "value": "s / 0", "goal": "raise"}, DataError, "--value is empty"),
        ({"error_costs": [(1, 0, 5)]}, DataError, "two kinds of error"),
        ({"error_costs": [(1, 0, 5), (0, 1, -1)]}, DataError, "must cost more"),
        ({"error_costs": [("a", "b", 5), ("b", "a", 1)]}, DataError, "one of them '1'"),
        ({"error_costs": [(1, 0, 5), (0, 1, 1)], "budget": 9}, OptionError, "--budget"),
    ],
)
def test_invalid_input_raises(ws, options, error, message):
    if rows := options.get("error_costs"):
        options["error_costs"] = pd.DataFrame(rows, columns=["actual", "predicted", "cost"])
    with pytest.raises(error, match=message):
        ws.profit(generate_scored_frame(50, "tied"), **SCORE, **options)
