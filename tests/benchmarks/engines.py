"""Scoring a tree of 250 leaves in PostgreSQL and in Spark, against scoring the rows in Python.

Each method reads a table of customers and writes a table of ids and probabilities. "SQL" is the
statement that `leaflift sql` prints, and "tuned" is the same after the setting that the manual
advises. "Command" is `score --engine`, which also checks ids and labels, measures drift and
computes exact deciles.
"""

import argparse
import io

import pandas as pd
from sklearn.tree import DecisionTreeClassifier

import leaflift
from tests.benchmarks.scoring import fit_pipeline
from tests.support import servers
from tests.support.synthetic import create_customers
from tests.support.timing import measure_min_seconds, print_table


def score_with_copy(server, pipeline):
    """Score in pandas with `pipeline`, transferring rows by COPY, psycopg's fastest method."""
    cursor, fetched = server.connection.cursor(), io.BytesIO()
    with cursor.copy("copy customers to stdout (format csv, header)") as copy:
        for block in copy:
            fetched.write(block)
    fetched.seek(0)
    frame = pd.read_csv(fetched, engine="pyarrow")
    frame["probability"] = pipeline.predict_proba(frame)[:, 1]
    server.execute(
        "drop table if exists baseline; create table baseline (id bigint, probability float8)"
    )
    with cursor.copy("copy baseline from stdin (format csv)") as copy:
        copy.write(frame[["id", "probability"]].to_csv(index=False, header=False))


def score_with_pandas_udf(server, pipeline):
    from pyspark.sql.functions import pandas_udf, struct

    @pandas_udf("double")
    def predict_probability(rows: pd.DataFrame) -> pd.Series:
        return pd.Series(pipeline.predict_proba(rows)[:, 1])

    scored = predict_probability(struct(*pipeline.feature_names_in_)).alias("probability")
    customers = server.address.table("customers")
    customers.select("id", scored).write.mode("overwrite").saveAsTable("baseline")


ENGINES = {
    "postgres": (servers.start_postgres, score_with_copy, "set jit = off"),
    "spark": (
        servers.start_spark,
        score_with_pandas_udf,
        "set spark.sql.codegen.hugeMethodLimit=8000",
    ),
}


def measure_engine(name, rows):
    start_server, run_baseline, setting = ENGINES[name]
    with start_server() as server, leaflift.connect(":memory:") as ws:
        create_customers(ws.connection, "past", 45_000, seed=61)
        tree = DecisionTreeClassifier(max_leaf_nodes=250, random_state=0)
        pipeline = fit_pipeline(tree, ws.query("from past").df())[0]
        ws.add_model("tree", model := leaflift.from_estimator(pipeline))
        create_customers(ws.connection, "generated", rows, seed=62)
        server.create_table("customers", ws.query("select * exclude (churn) from generated"))
        query = model.to_sql("customers", dialect=name, keep=["id"])

        def score_with_sql():
            server.execute("drop table if exists scores")
            server.execute(f"create table scores as {query}")

        baseline_seconds = measure_min_seconds(lambda: run_baseline(server, pipeline))
        sql_seconds = measure_min_seconds(score_with_sql)
        server.execute(setting)
        tuned_seconds = measure_min_seconds(score_with_sql)
        sums = [
            server.execute(f"select sum(probability) from {x}").iat[0, 0]
            for x in ("scores", "baseline")
        ]
        assert abs(sums[0] - sums[1]) < 1e-9 * rows
        command_seconds = measure_min_seconds(
            lambda: ws.score("customers", id="id", engine=server.address), 2
        )
    seconds = sql_seconds, tuned_seconds, command_seconds
    return [name, f"{rows:,}", baseline_seconds, *seconds, *(baseline_seconds / x for x in seconds)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    arguments = parser.parse_args()
    methods = ["SQL", "tuned", "command"]
    header = ["engine", "customers", "peer", *methods, *(f"peer ÷ {method}" for method in methods)]
    print_table(header, [measure_engine(name, arguments.rows) for name in arguments.engines])


if __name__ == "__main__":
    main()
