import numpy as np
import pytest

from cmapss_jax.survival.competing_risks import aalen_johansen_estimator, compute_cumulative_incidence


def test_aalen_johansen_matches_hand_computation():
    # At risk: 6, 5, 3, 2, 1. Survival before each time: 1, 5/6, 2/3, 4/9, 4/9.
    times, incidence = aalen_johansen_estimator([1, 2, 2, 3, 4, 5], [1, 2, 0, 1, 0, 2])
    np.testing.assert_array_equal(times, [1, 2, 3, 4, 5])
    expected = [[1 / 6, 1 / 6, 7 / 18, 7 / 18, 7 / 18], [0, 1 / 6, 1 / 6, 1 / 6, 11 / 18]]
    np.testing.assert_allclose(incidence, expected, atol=1e-9)


def test_aalen_johansen_with_tied_causes_and_late_entry():
    # At time 1, the last life has not entered: 2 and 1 of 4 fail. At time 3, 1 of 2 fails.
    entry_times = np.array([0, 0, 0, 0, 2])
    _, incidence = aalen_johansen_estimator([1, 1, 1, 3, 4], [1, 1, 2, 2, 0], entry_times=entry_times)
    np.testing.assert_allclose(incidence, [[1 / 2, 1 / 2, 1 / 2], [1 / 4, 3 / 8, 3 / 8]], atol=1e-9)


@pytest.mark.parametrize("causes", [["wear", "shock"], [0, 0], [1, -1]])
def test_aalen_johansen_rejects_invalid_causes(causes):
    with pytest.raises(ValueError, match="causes must be integers"):
        aalen_johansen_estimator([1, 2], causes)


def test_incidence_of_exponential_causes():
    times, rates = np.linspace(0, 2, 401), np.array([[1.0], [3.0]])
    incidence = compute_cumulative_incidence(np.exp(-rates * times))
    np.testing.assert_allclose(incidence, rates / 4 * -np.expm1(-4 * times), atol=1e-3)
