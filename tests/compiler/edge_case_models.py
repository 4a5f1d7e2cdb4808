"""Edge-case models, which a naive SQL translation gets wrong."""

from dataclasses import replace

from leaflift.models.model import Feature
from tests.compiler.random_models import KINDS, generate_model
from tests.compiler.strategies import build_chain_model

X = Feature("x", "number")
SPECIAL_NAME_FEATURES = (
    *(Feature(name, "number") for name in ('a "b"', "a.b", "select", "probability", "log_odds")),
    Feature("source", "category", ("it's", "a\\b", "%s ?", "--", "日本")),
    Feature("größe " * 7, "category", ("", " ", "NULL")),
)


def create_edge_case_models():
    boosting = generate_model(1, "boosting", depth=2)
    return {
        **{kind: generate_model(0, kind, depth=5, odd=True) for kind in KINDS},
        "special names": generate_model(2, "boosting", features=SPECIAL_NAME_FEATURES),
        "complete": generate_model(3, depth=10, growth=1),
        "deep left": build_chain_model(X, [n / 10 for n in range(200)], grows_left=True),
        "deep right": build_chain_model(X, [n / 10 for n in range(200)], missing_left=True),
        "one leaf": generate_model(4, depth=0),
        "overflow": replace(boosting, bases=(-5e3,)),
        "underflow": replace(boosting, bases=(5e3,)),
    }


EDGE_CASE_MODELS = create_edge_case_models()
