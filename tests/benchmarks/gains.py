"""The gains table against kds and a plain NTILE query: python -m tests.benchmarks.gains

"Table" is the gains table alone, from rows in DuckDB to its bins. "Command" is all of `gains`: also
the exact AUC and KS, the curves and calibration, stored with their comments in one transaction.
kds receives arrays that are already in memory.
"""

import argparse

import kds

import leaflift
from leaflift.commands.evaluation_inputs import EvaluationOptions, load_evaluation_set
from leaflift.evaluation.curve import build_scored_rows
from leaflift.evaluation.gains import GainsCurve
from leaflift.execution.context import define_command
from tests.support.timing import measure_min_seconds, print_table

SCORES = {"tree, 200 scores": "ceil(probability * 200) / 201", "all distinct": "probability"}
NTILE = """
    select bin, count(*), sum(label), min(score), max(score), avg(score)
    from (select *, ntile(10) over (order by score desc) as bin from scored)
    group by bin
    order by bin
"""


@define_command("gains", writes=False)
def compute_gains_table(context, options):
    evaluation_set, (scorer,) = load_evaluation_set(context, options)
    rows = build_scored_rows(evaluation_set, scorer, context.reporter.warn)
    return GainsCurve.from_rows(context.workspace, rows, 10, 0.1).compute_bins()


def fetch_gains_table(ws):
    options = EvaluationOptions(data="scored", score="score", target="label", positive=1)
    return ws._execute(compute_gains_table, options)


def measure_timings(ws, rows, score):
    ws.query(f"""
        create or replace table scored as
        select {score} as score, (hash(i, 1) / 2 ^ 64 < probability)::integer as label
        from (select i, pow(hash(i) / 2 ^ 64, 2) as probability from range({rows}) as ids(i))
    """)
    frame = ws.connection.table("scored").df()
    expected = kds.metrics.decile_table(frame.label, frame.score, labels=False)
    for actual, positives in zip(fetch_gains_table(ws), expected.cnt_resp, strict=True):
        assert abs(actual["positives"] - positives) < rows**0.5  # kds splits ties by row order
    kds_time = measure_min_seconds(
        lambda: kds.metrics.decile_table(frame.label, frame.score, labels=False)
    )
    ntile = measure_min_seconds(lambda: ws.connection.execute(NTILE).fetchall())
    table = measure_min_seconds(lambda: fetch_gains_table(ws), 5)
    command = measure_min_seconds(
        lambda: ws.gains("scored", score="score", target="label", positive=1)
    )
    return kds_time, ntile, table, command, kds_time / table, ntile / table, kds_time / command


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    rows = parser.parse_args().rows
    seconds = ["kds, s", "NTILE, s", "table, s", "command, s"]
    with leaflift.connect(":memory:") as ws:
        print_table(
            [f"{rows:,} rows", *seconds, "kds / table", "NTILE / table", "kds / command"],
            [(name, *measure_timings(ws, rows, score)) for name, score in SCORES.items()],
        )


if __name__ == "__main__":
    main()
