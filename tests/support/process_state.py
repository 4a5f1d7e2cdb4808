"""Print the process state as JSON: initially, after `import leaflift`, and after a workflow."""

import csv
import gc
import json
import os
import signal
import sys
from pathlib import Path

from tests.support.synthetic import create_customers

COSTS = "attribute,from,to,cost\ncontract,*,two years,20\npayment,*,direct debit,7\n"
SKLEARN_VARIABLES = {"KMP_DUPLICATE_LIB_OK", "KMP_INIT_AT_FORK"}  # `import sklearn` sets them


def capture_process_state():
    stdout_status = os.fstat(1)
    return {
        "recursion limit": sys.getrecursionlimit(),
        "csv field limit": csv.field_size_limit(),
        "file descriptor 1": [stdout_status.st_dev, stdout_status.st_ino],
        "gc": [gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()],
        "working directory": str(Path.cwd()),
        **{x.name: repr(signal.getsignal(x)) for x in signal.Signals},
        # Hashed, so that a failing assertion can't print a secret.
        **{
            f"${name}": hash(value)
            for name, value in os.environ.items()
            if name not in SKLEARN_VARIABLES
        },
    }


def run_workflow(ws):
    """Run `run` on CSV files, and then `plan`, which also exercises the solvers."""
    create_customers(ws.connection, "customers", 1_500)
    ws.query("select id, fee, contract, payment, churn from customers", out="customers.csv")
    Path("costs.csv").write_text(COSTS)
    options = {"costs": "costs.csv", "value": "fee * 12", "goal": "lower"}
    ws.run("customers.csv", target="churn", positive="yes", id="id", report="run.html", **options)
    assert len(ws.plan("customers.csv", budget=503, action_sets=2, min_support=0, **options))


def main():
    states = [capture_process_state()]
    import leaflift

    states.append(capture_process_state())
    with leaflift.connect() as ws:
        run_workflow(ws)
    print(json.dumps([*states, capture_process_state()]))


if __name__ == "__main__":
    main()
