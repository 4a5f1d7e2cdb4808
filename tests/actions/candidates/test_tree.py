import pandas as pd
import pytest

from leaflift.errors import DataError, OptionError
from leaflift.models.model import Feature, Model
from leaflift.models.tree import Leaf, NumberSplit, Tree
from tests.actions import brute_force
from tests.actions.known_cases import A, B, D, E, loyalty_costs, loyalty_customers, loyalty_model
from tests.compiler.random_models import find_leaf, generate_model, predict_probability
from tests.support.requirements import scale_examples


@pytest.fixture
def recommend(ws):
    ws.add_model("loyal", loyalty_model())

    def run_recommend(customers=None, costs=None, **options):
        options = {"value": 1000, "goal": "raise", "id": "id"} | options
        customers = loyalty_customers() if customers is None else customers
        return ws.recommend(
            customers, costs=loyalty_costs() if costs is None else costs, **options
        ).df()

    return run_recommend


def test_known_answer(ws, recommend):
    (advice,) = recommend().itertuples()
    assert "unvalidated" in " ".join(ws.last_context.reporter.summary_lines)
    assert (advice.source_leaf, advice.target_leaf) == (B, D)
    assert (advice.gross_profit, advice.cost, advice.net_profit) == pytest.approx((600, 200, 400))
    assert advice.actions == "Service: Low → High"
    assert ws.query("from loyal_actions").fetchall() == [(1, "Service", "Low", "High", 200)]
    campaign = "select campaign, audience, customers, cautious_profit from loyal_campaigns"
    audience = "Service = 'Low' and Sex = 'M'"
    assert ws.query(campaign).fetchall() == [("Service → High", audience, 1, None)]


def test_acceptance_and_contact_cost(ws, recommend):
    assert recommend(acceptance=0.25, contact_cost=20).net_profit.tolist() == pytest.approx([80])
    assert ws.last_context.run.summary["break_even_acceptance"] == pytest.approx(20 / 400)
    assert recommend(acceptance=0.25, contact_cost=100).empty


def test_the_goal_sets_the_direction(recommend):
    loyal_woman = loyalty_customers(Sex="F")
    assert recommend(loyal_woman).empty
    (advice,) = recommend(loyal_woman, goal="lower").itertuples()
    assert (advice.source_leaf, advice.target_leaf, advice.net_profit) == (A, E, pytest.approx(150))


def test_equal_profits_go_to_fewer_changes_then_to_the_lower_cost(recommend):
    costs = loyalty_costs(("Rate", "High", "Low", 300))
    assert recommend(loyalty_customers(Rate="High"), costs).target_leaf.tolist() == [E]
    costs = loyalty_costs(("Sex", "M", "F", 300))
    assert recommend(costs=costs).target_leaf.tolist() == [D]


def test_no_profitable_move_gives_empty_tables(ws, recommend):
    for costs in (loyalty_costs(), loyalty_costs(("Fee", "*", "1", 1)).iloc[2:]):
        assert recommend(costs=costs, value=10).empty
        assert "No action is advised" in ws.last_context.reporter.summary_lines[0]
        assert ws.query("from loyal_actions").fetchall() == []


def test_customers_with_the_outcome_get_no_advice(recommend):
    customers = loyalty_customers(id=[1, 2, 3], Loyal=["Yes", "No", None])
    assert recommend(customers).id.tolist() == [2, 3]


def test_where_keeps_the_row_numbers_of_the_input(recommend):
    advice = recommend(loyalty_customers(id=[7, 8, 9]), id=None, where="id > 7")
    assert advice.row_number.tolist() == [2, 3]


def test_benefits_replace_the_value(recommend):
    benefits = pd.DataFrame({"leaf": range(10, 15), "benefit": [0, 500, 0, 100, 2000]})
    (advice,) = recommend(value=None, benefits=benefits).itertuples()
    assert (advice.target_leaf, advice.net_profit) == (E, pytest.approx(1000 - 100 - 250))
    with pytest.raises(DataError, match=r"lacks these leaves.*14"):
        recommend(value=None, benefits=benefits.iloc[:4])


@pytest.mark.parametrize(
    ("columns", "options", "error", "message"),
    [
        ({"id": [1, 2], "v": [5, None]}, {"value": "v"}, DataError, "NULL.* 1 of the 2"),
        ({"v": -1}, {"value": "v * 2"}, DataError, "negative"),
        ({"id": [1, 1]}, {}, DataError, "duplicates"),
        ({}, {"value": "Servise"}, OptionError, "Did you mean 'Service'"),
        ({}, {"value": "(select 1)"}, OptionError, "only the row's columns"),
        ({}, {"value": None}, OptionError, "Give --value"),
        ({}, {"goal": "up"}, OptionError, "raise or lower"),
        ({}, {"acceptance": 1.5}, OptionError, "--acceptance must be a number from 0 to 1"),
        ({}, {"max_changes": 0}, OptionError, "--max-changes"),
    ],
)
def test_bad_input_names_its_cause(recommend, columns, options, error, message):
    with pytest.raises(error, match=message):
        recommend(loyalty_customers(**columns), **options)


@pytest.mark.parametrize("seed", range(scale_examples(24)))
def test_matches_brute_force_and_the_models_scores(ws, seed):
    model = generate_model(seed, depth=5, odd=seed % 4 == 0)
    customers = brute_force.generate_customers(model, 40, seed)
    costs = brute_force.generate_costs(model, seed)
    terms = {"goal": ("raise", "lower")[seed % 2], "max_changes": (None, 1, 2)[seed % 3]}
    terms |= {"acceptance": 0.5, "contact_cost": 3} if seed % 5 == 0 else {}
    ws.add_model("m", model)
    ws.load(pd.DataFrame(customers), table="customers")
    is_live = seed % 7 == 3  # a view prices every leaf, where a table picks the leaf first
    result = ws.recommend(
        "customers",
        costs=brute_force.build_cost_frame(costs),
        value="worth",
        id="id",
        view=is_live,
        **terms,
    )
    result = result.df().set_index("id")
    actions = ws.query("from m_actions").df()
    for customer in customers:
        best = brute_force.find_best_move(model, customer, costs, customer["worth"], **terms)
        assert (best is not None) == (customer["id"] in result.index)
        if best is None:
            continue
        advice, own = result.loc[customer["id"]], actions[actions.id == customer["id"]]
        assert (advice.net_profit, advice.cost) == pytest.approx((best.net_profit, best.cost))
        assert (len(own), own.cost.sum()) == (len(best.changes), pytest.approx(best.cost))
        changed = customer | {
            name: text if model.used_features[name].labels else float(text)
            for name, text in zip(own.attribute, own.to_value, strict=True)
        }
        assert predict_probability(model, changed) == advice.probability_after
        assert find_leaf(model, model.trees[0], changed) == advice.target_leaf


def test_steps_land_exactly_on_a_threshold(ws):
    nodes = {0: NumberSplit("fee", (65.35,), False, 1, 2), 1: Leaf(0.1), 2: Leaf(0.9)}
    ws.add_model("m", Model((Feature("fee", "number"),), (Tree(nodes),)))
    row = {"attribute": "fee", "from_value": "*", "to_value": "down", "cost": 1, "step": 0.1}
    costs = brute_force.build_cost_frame([row | {"cost_per_unit": 10, "max_change": 0.3}])
    customers = pd.DataFrame({"fee": [65.65, 65.36, 65.66, None]})
    ws.recommend(customers, costs=costs, value=100, goal="lower")
    changes = ws.query("select row_number, to_value, cost from m_actions order by all").fetchall()
    assert changes == [(1, "65.35", pytest.approx(4)), (2, "65.26", pytest.approx(2))]


def test_the_sample_holds_the_next_best_move(ws, recommend):
    recommend()
    sample = ws.query("select next_actions, next_net_profit from loyal_recommend_sample")
    assert sample.fetchall() == [("Service: Low → High; Rate: Low → High", pytest.approx(50))]
