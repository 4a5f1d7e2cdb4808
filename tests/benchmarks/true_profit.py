"""What the default advice truly earns in simulated worlds, beside three peers.

The peers are a logistic regression and a cross-validated LightGBM, both scored on every combination
of changes, and an earlier release: `--release PYTHON` names an interpreter that has it installed.
"""

import argparse
import json
import subprocess
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

from tests.support.timing import print_table
from tests.support.trials import CUSTOMER_COUNT, run_trial
from tests.support.worlds import HELD_OUT_WORLDS, ID, POSITIVE, TARGET, WORLDS

ALL_WORLDS = WORLDS | HELD_OUT_WORLDS
PEERS = ("regression", "LightGBM", "release")


def fit_regression(features, outcomes):
    numbers = features.select_dtypes("number")
    means, deviations = numbers.mean(), numbers.std()

    def encode_frame(frame):
        scaled = (frame[numbers.columns] - means) / deviations
        indicators = pd.get_dummies(frame[features.columns.difference(numbers.columns)])
        return np.column_stack([scaled.fillna(0), scaled.isna(), indicators]).astype(np.float32)

    model = LogisticRegression(solver="newton-cholesky").fit(encode_frame(features), outcomes)
    return lambda frame: model.predict_proba(encode_frame(frame))[:, 1]


def fit_lightgbm(features, outcomes):
    parameters = {"objective": "binary", "num_leaves": 6, "verbose": -1, "num_threads": 1}
    data = lightgbm.Dataset(features, outcomes, params=parameters, free_raw_data=False)
    stopping = lightgbm.early_stopping(15, verbose=False)
    losses = lightgbm.cv(parameters, data, 600, nfold=4, callbacks=[stopping])
    model = lightgbm.train(parameters, data, len(losses["valid binary_logloss-mean"]))
    return lambda frame: model.predict(frame[features.columns], num_threads=1)


def measure_peers(world, row_count, seed):
    """Return the true profit of each peer's best combinations, and of the truly best ones."""
    training, customers = (
        world.draw_training(row_count, seed),
        world.draw_current(CUSTOMER_COUNT, seed),
    )
    options = world.list_options(customers)
    frames, costs = [], []
    for combination in product(*options.values()):  # the first one changes nothing
        values, prices = zip(*combination, strict=True)
        frames.append(customers.assign(**dict(zip(options, values, strict=True))))
        costs.append(sum(prices))
    costs = np.array(costs)
    is_available = np.isfinite(costs)
    changed = pd.concat(frames, ignore_index=True)[is_available.ravel()]
    signed_values = customers.eval(world.value).to_numpy() * (1 if world.goal == "raise" else -1)

    def compute_profits(predict):
        probabilities = np.zeros(costs.shape)
        probabilities[is_available] = predict(changed)
        return signed_values * (probabilities - probabilities[0]) - costs

    truth = compute_profits(lambda frame: world.compute_probability(frame, seed))
    results = {"best": truth.max(axis=0).sum()}
    data = training.drop(columns=[ID, TARGET]), training[TARGET] == POSITIVE
    for name, fit in (("regression", fit_regression), ("LightGBM", fit_lightgbm)):
        choices = compute_profits(fit(*data)).argmax(axis=0)
        results[name] = truth[choices, np.arange(len(customers))].sum()
    return results


def measure_case(name, row_count, seed, release):
    world = ALL_WORLDS[name]
    result = {"world": name, "rows": row_count, "seed": seed} | run_trial(world, row_count, seed)
    if world.has_effects:
        result |= measure_peers(world, row_count, seed)
    if world.has_effects and release:
        command = [release, "-m", "tests.support.trials", name, str(row_count), str(seed)]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        result["release"] = json.loads(output)["true"]
    return result


def summarize_world(name, runs):
    claim_count = f"{(runs.cautious > 0).sum()} of {len(runs)}"
    if not ALL_WORLDS[name].has_effects:
        return [name, *[""] * (len(PEERS) + 3), claim_count]
    shares = [(runs.get(x, np.nan) / runs.best).mean() for x in ("true", *PEERS)]
    advised = runs[runs.true != 0]
    is_covered = (advised.low <= advised.true) & (advised.true <= advised.high)
    ratio, coverage = (
        (advised.cautious / advised.true).median(),
        f"{is_covered.sum()} of {len(advised)}",
    )
    return [
        name,
        *("" if np.isnan(x) else f"{x:.0%}" for x in shares),
        ratio,
        coverage,
        claim_count,
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=[3_000, 12_000, 100_000])
    parser.add_argument("--worlds", nargs="+", default=list(ALL_WORLDS), choices=ALL_WORLDS)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=2_000, help="none of these tuned it")
    parser.add_argument("--release", metavar="PYTHON")
    parser.add_argument("--release-seeds", type=int, default=20, help="run it on this many seeds")
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--log", type=Path, help="append each run as JSON")
    arguments = parser.parse_args()
    for row_count in arguments.rows:
        cases = [
            (
                name,
                row_count,
                arguments.first_seed + n,
                arguments.release if n < arguments.release_seeds else None,
            )
            for n, name in product(range(arguments.seeds), arguments.worlds)
        ]
        results = []
        with ProcessPoolExecutor(arguments.processes) as pool:
            for result in pool.map(measure_case, *zip(*cases, strict=True)):
                results.append(result)
                if arguments.log:
                    with arguments.log.open("a") as log:
                        print(json.dumps(result), file=log)
        print(f"\n{row_count:,} training rows\n")
        header = ["world", "Leaflift", *PEERS, "cautious ÷ true", "range holds", "claims a profit"]
        by_world = pd.DataFrame(results).groupby("world", sort=False)
        print_table(header, [summarize_world(name, runs) for name, runs in by_world])


if __name__ == "__main__":
    main()
