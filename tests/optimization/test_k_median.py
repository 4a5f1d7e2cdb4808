"""The k-median solver against brute force."""

from itertools import combinations

import numpy as np
import pytest

from leaflift.optimization.k_median import KMedianInstance, solve_k_median
from leaflift.optimization.milp import MilpSolver


def build_instance(profits):
    clients, facilities = np.indices(profits.shape).reshape(2, -1)
    return KMedianInstance.from_edges(profits.shape[1], clients, facilities, profits.ravel() * 1.0)


def compute_profit(profits, opened):
    return profits[:, list(opened)].max(axis=1, initial=0).sum()


@pytest.mark.parametrize("is_exact", [True, False])
@pytest.mark.parametrize("seed", range(12))
def test_solution_brackets_the_optimum(seed, is_exact):
    profits, k = np.random.default_rng(seed).integers(-900, 1000, (60, 12)), 1 + seed % 4
    optimum = max(compute_profit(profits, opened) for opened in combinations(range(12), k))
    solution = solve_k_median(build_instance(profits), k, MilpSolver(is_exact))
    assert len(solution.opened) <= k
    assert solution.profit == compute_profit(profits, solution.opened)
    assert (1 - 1 / np.e) * optimum <= solution.profit <= optimum <= solution.bound
    if is_exact:
        assert solution.profit == optimum == pytest.approx(solution.bound)


def test_a_redundant_facility_is_closed():
    instance = build_instance(np.array([[6, 8, 0], [6, 0, 8]]))
    assert solve_k_median(instance, 3, MilpSolver(is_enabled=False)).opened == (1, 2)


def test_no_profitable_edge_opens_nothing():
    solution = solve_k_median(build_instance(np.zeros((2, 2))), 1, MilpSolver())
    assert (solution.opened, solution.profit, solution.bound) == ((), 0, 0)
