"""One run of `train` and `recommend` in a simulated world, through the public interface alone.

As a program it prints the result as JSON, so that an earlier release can run it too.
"""

import json
import sys

import duckdb

import leaflift
from tests.support.worlds import HELD_OUT_WORLDS, ID, POSITIVE, TARGET, WORLDS

CUSTOMER_COUNT = 1_000


def run_trial(world, row_count, seed, **options):
    """Return the advice's true profit, and what Leaflift claims for it."""
    customers = world.draw_current(CUSTOMER_COUNT, seed)
    with leaflift.connect(duckdb.connect(config={"threads": 1})) as ws:
        ws.on_note = lambda _: None
        ws.train(world.draw_training(row_count, seed), target=TARGET, positive=POSITIVE, id=ID)
        ws.recommend(
            customers, costs=world.cost_table, value=world.value, goal=world.goal, **options
        )
        actions = ws.query("from model_actions").df()
        ((text,),) = ws.query(
            "select summary from leaflift_runs where command = 'recommend'"
        ).fetchall()
    summary = json.loads(text)
    return {
        "true": float(world.compute_true_profit(customers, actions, seed)),
        "claimed": summary["net_profit"],
        "cautious": summary["cautious_profit"] or 0.0,
        "low": summary.get("cautious_low", 0.0),
        "high": summary.get("cautious_high", 0.0),
    }


if __name__ == "__main__":
    name, row_count, seed = sys.argv[1:]
    print(json.dumps(run_trial((WORLDS | HELD_OUT_WORLDS)[name], int(row_count), int(seed))))
