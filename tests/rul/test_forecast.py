import numpy as np
import pytest
from pytest import approx
from scipy import stats

from cmapss_jax.metrics.regression import compute_coverage
from cmapss_jax.rul.forecast import LEVELS, NORMAL_SCORES, Forecast, condition_on_survival

NORMAL = Forecast(100 + 10 * NORMAL_SCORES[None])
UNIFORM = Forecast(np.outer([100, 200], LEVELS))  # on [0, 100] and [0, 200]; linear interpolation is exact


def test_normal_summaries():
    assert NORMAL.mean()[0] == approx(100)
    assert np.ravel(NORMAL.interval(0.9)) == approx([83.551, 116.449], abs=1e-3)
    assert NORMAL.apply_cap(100).mean()[0] == approx(100 - 10 / np.sqrt(2 * np.pi), abs=0.02)
    assert [NORMAL.cdf(time)[0] for time in (0, 90, 200)] == approx([0, stats.norm.cdf(-1), 1], abs=1e-3)


def test_uniform_cdf():
    assert UNIFORM.cdf(30) == approx([0.3, 0.15])
    assert UNIFORM.cdf(np.array([150, 150])) == approx([1, 0.75])
    assert UNIFORM.cdf(np.array([-1, 20])) == approx([0, 0.1])


def test_uniform_hazard():
    # On [0, b] the rate is 1 / (b - t), for any interval that ends before b.
    assert UNIFORM.hazard(60, 10) == approx([1 / 40, 1 / 140])
    assert UNIFORM.hazard(np.array([20, 150]), 5) == approx([1 / 80, 1 / 50])
    assert UNIFORM.hazard(np.array([95, 300]), 10) == approx([0.1, 0.1])  # failure within the interval is certain


def test_exponential_hazard():
    forecast = Forecast(stats.expon(scale=50).ppf(np.tile(LEVELS, (3, 1))))
    assert forecast.hazard(np.array([0, 40, 120]), 25) == approx([(1 - np.exp(-0.5)) / 25] * 3, rel=0.02)


def test_discrete_hazard():
    # P(RUL <= 60) = 0.65 and P(RUL <= 70) = 0.75 for the first row, and half as much for the second.
    assert Forecast(UNIFORM.quantiles, time_resolution=10).hazard(60, 10) == approx([0.01 / 0.35, 0.005 / 0.675])


@pytest.mark.parametrize("interval", [0, -1, np.nan])
def test_hazard_invalid_interval(interval):
    with pytest.raises(ValueError, match="interval must be positive"):
        UNIFORM.hazard(10, interval)


def test_point_forecast_is_nan():
    forecast = Forecast(np.array([[50.0]]))
    assert np.isnan([forecast.cdf(10), forecast.hazard(10, 1), forecast.quantile(0.5)]).all()


def test_condition_on_survival():
    assert Forecast(condition_on_survival(UNIFORM, np.array([60.0, 50]))).mean() == approx([20, 75], rel=1e-3)


def test_cdf_continuity_correction():
    probabilities = [Forecast(NORMAL.quantiles, time_resolution=1).cdf(time)[0] for time in (100, 100.9)]
    assert probabilities == approx([stats.norm.cdf(0.05)] * 2, abs=1e-3)


def test_discrete_interval_coverage():
    forecast = Forecast(np.linspace(12, 60, 97)[:, None] + 3 * NORMAL_SCORES, time_resolution=10)
    lower, upper = forecast.interval(0.9)
    assert forecast.cdf(10 * (np.ceil(lower / 10) - 1)).max() <= 0.051
    assert forecast.cdf(upper).min() >= 0.949
    assert (lower[26], upper[26]) == (20, 30)  # the row with a median of 25


def test_cap_between_time_steps():
    cap = 0.07375  # float32 rounds it down
    forecast = Forecast(np.float32(0.2 + 0.01 * NORMAL_SCORES[None]), time_resolution=0.01).apply_cap(cap)
    assert forecast.interval(0.9) == approx((cap, cap))
    assert compute_coverage(*forecast.interval(0.9), np.array([cap])) == 1
    assert compute_coverage(*forecast.interval(0.9), np.array([0.0737])) == 0
