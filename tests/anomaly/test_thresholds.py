"""Conformal thresholds and alarm onsets, against hand-computed values."""

import numpy as np
import pytest
from support import make_fleet

from cmapss_jax.anomaly import calibration, thresholds


def test_conformal_threshold():
    assert thresholds.compute_conformal_threshold(np.arange(1.0, 100), 0.05) == pytest.approx(95, rel=1e-3)


def test_extrapolated_threshold():
    # The two highest scores exceed the median by 3 in total, and half the rate is 0.25 / (n + 1).
    expected = 5 + 3 * (0.25**-0.5 - 1)
    assert thresholds.compute_conformal_threshold(np.arange(1.0, 6), 1 / 12) == pytest.approx(expected, rel=1e-3)


def test_conformal_p_values():
    assert thresholds.compute_p_values(np.array([1.0, 2, 3]), np.array([0, 2.5, 9])).tolist() == [1, 0.5, 0.25]


@pytest.mark.parametrize("unit_count", [8, 199])
def test_joint_false_alarm_rate(unit_count):
    rng = np.random.default_rng(0)
    rates = []
    for _ in range(100):
        maxima = {name: rng.lognormal(0, 0.5, unit_count + 500) for name in ("trend", "drift", "jump")}
        training_maxima = {name: values[:unit_count] for name, values in maxima.items()}
        scores = calibration.combine_statistics(maxima, calibration.fit_thresholds(training_maxima, "trend", 0.05))
        rates.append(np.mean(scores[unit_count:] > 1))
    assert 0.02 < np.mean(rates) < 0.06


def test_alarm_rows_per_unit():
    fleet = make_fleet(np.zeros(5), np.zeros(3))
    scores = np.array([0, 3, 1, 2, 2, 2, 0, 5.0])
    assert thresholds.find_first_exceedance_rows(fleet, scores > 1).tolist() == [-1, 1, 1, 1, 1, 5, 5, 5]
    assert thresholds.find_run_start_rows(fleet, scores > 1).tolist() == [-1, 1, -1, 3, 3, 5, -1, 7]
    assert thresholds.find_running_max_rows(fleet, scores).tolist() == [0, 1, 1, 1, 1, 5, 5, 7]
