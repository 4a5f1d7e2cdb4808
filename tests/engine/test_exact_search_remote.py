"""The exact ensemble search on PostgreSQL and Spark, against brute force."""

from contextlib import closing

import pytest

from leaflift.engine.opening import open_remote_engine
from tests.actions.candidates.test_exact_search import assert_matches_brute_force


def test_branch_and_bound_matches_brute_force(server):
    with closing(open_remote_engine(server.address)) as engine:
        assert_matches_brute_force(engine, 9, "additive", "best")


@pytest.mark.xdist_group("postgres")
@pytest.mark.parametrize(
    ("seed", "kind", "selection"),
    [(2, "softmax", "best_two"), (3, "forest", "profitable"), (14, "additive", "best_two")],
)
def test_other_models_match_brute_force_on_postgres(postgres, seed, kind, selection):
    with closing(open_remote_engine(postgres.address)) as engine:
        assert_matches_brute_force(engine, seed, kind, selection)
