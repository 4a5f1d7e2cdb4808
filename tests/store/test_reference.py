import pandas as pd
import pytest

from leaflift.errors import DataError
from tests.training.helpers import load_reference, make_customers, train_model

METADATA = ["leaflift_outcome", "leaflift_holdout", "leaflift_row"]
PROFIT = {"contact_cost": 1, "goal": "raise"}


@pytest.fixture
def past():
    frame = make_customers(400).reset_index(names="key")
    emails = [f"user{key}@example.com" for key in frame.key]
    return frame.assign(email=emails, margin=frame.fee * 2, faith=["a", "b"] * 200, country="NL")


@pytest.mark.parametrize("keep", [[], ["margin"]])
def test_train_stores_only_the_id_target_features_and_kept_columns(ws, past, keep):
    train_model(ws, past, id="key", exclude=["margin", "faith"], keep=keep)
    assert list(load_reference(ws)) == ["key", "plan", "tenure", "fee", "left", *keep, *METADATA]


def test_import_stores_only_the_id_target_features_and_kept_columns(ws, past):
    model = train_model(ws, past, id="key", exclude=["margin", "faith"])
    ws.add_model("model", model, validate=past, keep="MARGIN")
    expected = ["key", "plan", "tenure", "fee", "left", "margin", *METADATA]
    assert list(load_reference(ws, version=2)) == expected
    assert len(ws.profit(value="margin", **PROFIT)) > 0
    with pytest.raises(DataError, match="--keep faith"):
        ws.gains(by="faith")


def test_option_on_an_omitted_column_names_keep(ws, past):
    train_model(ws, past, id="key", exclude=["margin", "faith"])
    current = past.drop(columns="left")
    for command, options in [
        (ws.gains, {"by": "margin"}),
        (ws.gains, {"weight": "Margin"}),
        (ws.gains, {"compare": "margin"}),
        (ws.gains, {"where": "margin > 50"}),
        (ws.profit, {"value": "margin * 12", **PROFIT}),
        (ws.profit, {"value": 9, "where": "margin > 50", "customers": current, **PROFIT}),
    ]:
        with pytest.raises(DataError, match="--keep margin"):
            command(**options)
    assert len(ws.gains(past, by="faith")) > 0


def test_advice_works_when_an_omitted_column_is_priced(ws, past):
    train_model(ws, past, id="key", exclude=["margin", "faith"])
    costs = pd.DataFrame(
        [("plan", "*", "a", 1), ("faith", "a", "b", 1)],
        columns=["attribute", "from_value", "to_value", "cost"],
    )
    advice = ws.recommend(past, costs=costs, value="margin", goal="lower")
    assert len(advice) > 0
    assert ws.last_context.run.summary["backtest"]
    assert ws.query("select distinct attribute from model_actions").fetchall() == [("plan",)]


def test_keep_requires_an_existing_column(ws, past):
    with pytest.raises(DataError, match=r"--keep needs\. Did you mean 'margin'"):
        train_model(ws, past, keep="margn")


def test_run_passes_keep_and_labels_to_train(ws, past):
    past.loc[:49, "left"] = 9
    options = {"exclude": ["margin", "faith"], "keep": ["faith"], "unknown": [9]}
    ws.run(past, target="left", positive=1, id="key", **options)
    reference = load_reference(ws)
    assert (len(reference), "faith" in reference, "margin" in reference) == (350, True, False)
