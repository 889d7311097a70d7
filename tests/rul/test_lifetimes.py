import dataclasses

import numpy as np
import pytest
from pytest import approx
from scipy import stats
from support import make_fleet

from cmapss_jax.preprocess.labels import compute_time_scale
from cmapss_jax.rul.lifetimes import TimeScales, WeibullBaseline, fit_time_scales, fit_weibull

TIME_SCALES = TimeScales(200, 1, 30, 10, 0)


def test_censored_fit_matches_scipy():
    lifetimes = np.ceil(200 * np.random.default_rng(0).weibull(4, 100)).astype(int)
    durations, is_censored = np.minimum(lifetimes, 190), lifetimes > 190
    baseline = fit_weibull(make_fleet(*map(np.zeros, durations), life_left=np.where(is_censored, np.nan, 0)))
    shape, _, scale = stats.weibull_min.fit(stats.CensoredData.right_censored(durations, is_censored), floc=0)
    assert (baseline.shape, baseline.scale) == approx((shape, scale), rel=0.01)


def test_left_truncated_fit():
    rng = np.random.default_rng(0)
    lifetimes, entry_times = 200 * rng.weibull(2, 4000), rng.uniform(0, 300, 4000)
    cycles = [np.arange(entry + 1, lifetime) for entry, lifetime in zip(entry_times, lifetimes) if lifetime > entry + 1]
    baseline = fit_weibull(dataclasses.replace(make_fleet(*cycles), cycles=np.concatenate(cycles)))
    assert (baseline.shape, baseline.scale) == approx((2, 200), rel=0.04)


def test_exponential_is_memoryless():
    forecast = WeibullBaseline(1, 50, 1000, TIME_SCALES).predict_distribution(np.array([0, 300]))
    assert forecast.mean() == approx([50, 50], rel=0.01)


def test_distribution_matches_tail_cdf():
    baseline, ages = WeibullBaseline(5, 200, 180, TIME_SCALES), np.array([175.0])
    expected = baseline.predict_cdf(ages, np.array([30.0]))[0]
    assert baseline.predict_distribution(ages).cdf(30) == approx(expected, abs=1e-3)


def test_time_scale_continuity():
    scales = np.array([compute_time_scale(life) for life in np.geomspace(10, 30_000, 4000)])
    assert (np.diff(scales) >= 0).all()
    assert (scales[1:] / scales[:-1]).max() <= 1.1 + 1e-9  # one step of the second significant digit
    assert [compute_time_scale(life) for life in (20, 190, 250, 350, 351, 20_000)] == [0.1, 1, 1, 1.6, 1.6, 100]


@pytest.mark.parametrize(
    ("reading_interval", "is_dated", "expected"),
    [(1 / 24, True, 1), (1, True, 1), (6.98, True, 7), (20, True, 10), (1, False, 10)],
)
def test_default_decision_interval(reading_interval, is_dated, expected):
    histories = [np.zeros(round(lifetime / reading_interval)) for lifetime in (180, 200, 220)]
    fleet = make_fleet(*histories, life_left=[0, 0.5, 1])
    origin_dates = np.full(3, np.datetime64("2024-01-01", "us")) if is_dated else None
    fleet = dataclasses.replace(fleet, cycles=fleet.cycles * reading_interval, origin_dates=origin_dates)
    assert fit_time_scales(fleet).decision_interval == expected
