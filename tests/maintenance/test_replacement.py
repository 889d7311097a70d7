import numpy as np
import pytest
from scipy import stats

from cmapss_jax.maintenance.replacement import AgePolicy, OpenLoopPolicy, RiskLimitPolicy
from cmapss_jax.rul.forecast import LEVELS, NORMAL_SCORES, Forecast

NORMAL = Forecast(100 + 10 * NORMAL_SCORES[None])
AGES = np.zeros(1)


def make_exponential_forecast(*scales):
    return Forecast(np.outer(scales, stats.expon.ppf(LEVELS)))


@pytest.mark.parametrize(("failure_cost", "interval"), [(2, 1), (5, 10), (20, 7), (5, 95)])
def test_open_loop_minimizes_cost(failure_cost, interval):
    ruls, times = stats.norm(100, 10).ppf((np.arange(20000) + 0.5) / 20000), np.arange(0, 200, interval)
    costs = [(failure_cost - 1) * np.mean(ruls <= time) - np.minimum(ruls, time).mean() / 200 for time in times]
    actual = OpenLoopPolicy(interval, failure_cost, 1 / 200).compute_replacement_times(NORMAL, AGES)[0]
    assert actual == pytest.approx(times[np.argmin(costs)], abs=1)


def test_age_policy():
    times = AgePolicy(7, 30).compute_replacement_times(NORMAL, np.array([0, 23, 24, 40]))
    assert times.tolist() == [28, 7, 0, 0]


@pytest.mark.parametrize(("has_schedule", "expected"), [(False, "run to failure"), (True, "keep the current schedule")])
def test_unplanned_advice(has_schedule, expected):
    policy = AgePolicy(7, np.inf, has_schedule)
    times = np.r_[policy.compute_replacement_times(NORMAL, AGES), 0, 7, np.nan]
    assert policy.format_advice(times).tolist() == [expected, "replace now", "replace later", ""]


def test_risk_limit_date():
    policy = RiskLimitPolicy(7, limit_score=-2, age_slope=0, reference_age=1, max_unused_life=50)
    assert policy.compute_replacement_times(NORMAL, AGES).tolist() == [77]  # the last multiple of 7 up to 80


def test_diffuse_risk_has_no_date():
    policy = RiskLimitPolicy(1, stats.norm.ppf(0.1), age_slope=0, reference_age=1, max_unused_life=50)
    forecast = make_exponential_forecast(5, 15, 25, 200)
    assert policy.compute_replacement_times(forecast, np.zeros(4)).tolist() == [0, 1, np.inf, np.inf]


def test_replace_now_matches_reason():
    policy = RiskLimitPolicy(3, limit_score=-1.5, age_slope=0.25, reference_age=50, max_unused_life=50)
    rng = np.random.default_rng(0)
    forecast, ages = make_exponential_forecast(*rng.uniform(5, 100, 500)), rng.uniform(0, 200, 500)
    forecast = Forecast(forecast.quantiles, time_resolution=1)
    reasons, is_now = (
        policy.compute_reason_columns(forecast, ages),
        policy.compute_replacement_times(forecast, ages) == 0,
    )
    assert 100 < is_now.sum() < 400
    np.testing.assert_array_equal(is_now, reasons["risk"] > reasons["risk_limit"])
