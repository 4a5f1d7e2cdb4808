"""Test data, and a NumPy reference implementation of the gains curve."""

import numpy as np
import pandas as pd


def generate_scored_frame(row_count, kind, seed=0):
    """Return `row_count` scores of the distribution `kind`, with labels, weights and values."""
    random = np.random.default_rng(seed)
    probability = random.random(row_count) ** 2
    score = {
        "tied": np.round(probability, 1),
        "distinct": probability,
        "skewed": np.exp(150 * probability) - 3,
        "mixed": np.where(probability < 0.2, 0.1, probability),
    }[kind]
    return pd.DataFrame(
        {
            "s": score,
            "y": (random.random(row_count) < probability).astype(int),
            "w": random.choice([0, 0.5, 1, 3.25], row_count),
            "margin": random.normal(20, 15, row_count),
            "region": random.choice(["a", "b"], row_count),
        }
    )


def compute_cum_positives(score, label, weight, edges):
    """Return the cumulative positives at `edges`, interpolated linearly within a tie."""
    groups = pd.DataFrame({"n": weight, "p": weight * label}).groupby(-score).sum().cumsum()
    return np.interp(edges, [0, *groups.n], [0, *groups.p])
