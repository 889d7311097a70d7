import numpy as np
from support import make_fleet

from cmapss_jax.preprocess import causal


def test_fill_forward_within_units():
    fleet = make_fleet([1, np.nan, 3], [np.nan, 5, np.nan])
    assert causal.fill_forward(fleet, fleet.sensors[:, 0]).tolist() == [1, 1, 3, 0, 5, 5]


def test_run_lengths_within_units():
    fleet = make_fleet([1, 1, 1, 2, 2], [2, 2, 2, 2])
    is_repeated = fleet.is_repeated(fleet.sensors[:, 0])
    assert causal.compute_run_lengths(is_repeated).tolist() == [0, 1, 2, 0, 1, 0, 1, 2, 3]
    assert [causal.find_long_runs(is_repeated, length).tolist() for length in (1, 2, 9)] == [[2, 7, 8], [8], []]


def test_filter_bank_repeated_rows():
    fleet, ones = make_fleet([2, 4, 12], [10, 20]), np.ones((5, 1))
    means, weight_sums = causal.apply_filter_bank(fleet, fleet.sensors, ones, ones, np.array([2, 4, 2, 1, 4]))
    assert means.ravel().tolist() == [6, 15, 6, 3, 15] and weight_sums.ravel().tolist() == [3, 2, 3, 2, 2]
