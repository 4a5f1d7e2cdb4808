import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leaflift.training.encoding import choose_thresholds, find_round_number


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [
        (12, 13, 12),
        (29.85, 30.4, 30),
        (-3, 8, 0),
        (-1, 0, -1),
        (1_730, 2_450, 2_000),
        (0.1, 0.2, 0.1),
    ],
)
def test_find_round_number_minimizes_digits(low, high, expected):
    assert find_round_number(low, high) == expected


@given(st.lists(st.floats(), max_size=12))
def test_thresholds_separate_all_values_of_a_small_column(numbers):
    values = np.array(numbers, dtype=float)
    distinct, thresholds = np.unique(values[np.isfinite(values)]), choose_thresholds(values)
    assert np.isfinite(thresholds).all()
    assert np.searchsorted(thresholds, distinct).tolist() == list(range(len(distinct)))


def test_point_mass_gets_its_own_bin():
    values = np.append(np.random.default_rng(0).normal(size=5_000), np.zeros(2_000))
    thresholds = choose_thresholds(values)
    bins = np.searchsorted(thresholds, values)
    assert len(thresholds) < 255
    assert (values[bins == bins[-1]] == 0).all()
