import shutil

import pytest

import leaflift
from leaflift.store.reference import HOLDOUT
from tests.support.synthetic import create_customers


@pytest.fixture(scope="session")
def trained_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("trained") / "leaflift.duckdb"
    with leaflift.connect(path) as ws:
        create_customers(ws.connection, "past", 1_500)
        create_customers(ws.connection, "current", 997, seed=1)
        ws.query("alter table current drop churn")
        ws.train("past", target="churn", positive="yes", id="id")
        ws.query(f"create view held_out as from leaflift_reference_model_1 where {HOLDOUT}")
    return path


@pytest.fixture
def trained(trained_file, tmp_path):
    """Yield a workspace with a tree, 1,500 labelled rows in `past` and 997 in `current`."""
    with leaflift.connect(shutil.copy(trained_file, tmp_path)) as ws:
        ws.notes = []
        ws.on_note = ws.notes.append
        yield ws
