import numpy as np
import pytest

from tests.compiler.random_models import (
    create_table_from_rows,
    generate_boundary_rows,
    generate_model,
)


def sum_contributions(ws, prefix):
    return ws.query(
        f"select probability, sum(contribution) as total from {prefix}_scores "
        f"join {prefix}_reasons using (id) group by id, probability"
    ).df()


@pytest.mark.parametrize("kind", ["forest", "boosting"])
def test_contributions_sum_to_the_score(ws, kind):
    model = generate_model(1, kind)
    create_table_from_rows(ws.connection, "rows", model, generate_boundary_rows(model))
    ws.add_model("m", model)
    ws.score("rows", id="id", reasons=9)
    rows = sum_contributions(ws, "m")
    score = rows.probability if kind == "forest" else -np.log(1 / rows.probability - 1)
    assert len(rows) == 200 and np.ptp(score - rows.total) < 1e-9

    all_reasons = ws.connection.table("m_reasons").df()
    ws.score("rows", id="id", reasons=1)
    first = ws.connection.table("m_reasons").df().set_index("id").contribution.abs().sort_index()
    assert list(first) == list(all_reasons.contribution.abs().groupby(all_reasons.id).max())
    ws.score("rows", id="id")
    assert "m_reasons" not in ws._workspace.list_tables()


def test_tree_contributions_are_relative_to_the_mean_and_rules_select_their_leaves(trained):
    scores = trained.score("past", reasons=16).df()
    rows = sum_contributions(trained, "model")
    assert list(rows.probability - rows.total) == pytest.approx([rows.probability.mean()] * 1_500)
    for rule, members in scores.groupby("rule"):
        assert set(trained.query(f"select id from past where {rule}").df().id) == set(members.id)
    mismatches = "from model_reasons join past using (id) where attribute = 'contract' and "
    assert not trained.query(mismatches + "attribute_value <> contract").fetchall()
