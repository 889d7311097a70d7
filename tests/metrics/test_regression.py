import numpy as np
import pytest
from pytest import approx

from cmapss_jax.metrics import regression
from cmapss_jax.metrics.aggregation import aggregate_metrics
from cmapss_jax.rul.forecast import LEVELS, NORMAL_SCORES, QUADRATURE_WEIGHTS

PREDICTIONS, TARGETS = np.array([7.0, 30, 5]), np.array([20.0, 10, 5])


def test_point_metrics():
    assert regression.compute_rmse(PREDICTIONS, TARGETS) == approx(np.sqrt((169 + 400) / 3))
    assert regression.compute_mae(PREDICTIONS, TARGETS) == approx(11)
    assert regression.compute_phm08_score(PREDICTIONS, TARGETS) == approx(np.e - 1 + np.e**2 - 1)
    assert regression.compute_coverage(PREDICTIONS - 13, PREDICTIONS + 13, TARGETS) == approx(2 / 3)


def test_weighted_per_unit_metrics():
    unit_indices, weights, interval = np.array([0, 0, 2]), np.array([1.0, 3, 4]), (PREDICTIONS - 13, PREDICTIONS + 13)
    metrics = regression.compute_regression_metrics(PREDICTIONS, TARGETS, unit_indices, weights, interval)
    assert (metrics["mae"].values.tolist(), metrics["mae"].weights.tolist()) == ([73 / 4, 0, 0], [4, 0, 4])
    assert aggregate_metrics(metrics) == approx({"rmse": 37 / 8**0.5, "mae": 73 / 8, "coverage": 5 / 8, "width": 26})


def test_broadcastable_shapes_rejected():
    with pytest.raises(AssertionError):
        regression.compute_rmse(np.zeros((3, 1)), np.zeros(3))


def test_crps_standard_normal():
    (crps,) = regression.compute_crps(NORMAL_SCORES[None], LEVELS, QUADRATURE_WEIGHTS, np.zeros(1))
    assert crps == approx((2**0.5 - 1) / np.pi**0.5, rel=0.01)


def test_prognostic_metrics():
    targets, predictions = np.array([75.0, 50, 25, 10]), np.array([80.0, 70, 29, 13])
    accuracies = regression.compute_alpha_lambda_accuracy(predictions, targets, ages=100 - targets)
    assert accuracies == {"25%": 1, "50%": 0, "75%": 1, "90%": 0}
    horizons = regression.compute_prognostic_horizons(
        np.r_[predictions, targets, targets + 20], np.tile(targets, 3), np.full(3, 100), np.array([0, 4, 8])
    )
    assert horizons.tolist() == [25, 75, 0]
