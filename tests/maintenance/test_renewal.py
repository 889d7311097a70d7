import numpy as np
import pytest
from renewal_models import make_model
from scipy.stats import poisson
from support import make_fleet

from cmapss_jax.maintenance.renewal import RenewalProcess, make_level_sampler
from cmapss_jax.maintenance.replacement import AgePolicy, RiskLimitPolicy
from cmapss_jax.rul.forecast import LEVELS, Forecast
from cmapss_jax.rul.held_out_forecasts import LifeSample
from cmapss_jax.survival.lives import Lives


def make_held_out(durations, event_observed, warning_time=0):
    """Returns lives that end in a failure or a replacement, whose forecast is 1,000 until `warning_time` before it."""
    fleet = make_fleet(*map(np.zeros, durations))
    count, rul = len(durations), np.repeat(durations, durations) - fleet.cycles
    lives = Lives(np.zeros(count), fleet.durations, event_observed, ~event_observed, np.arange(count), np.ones(count))
    is_warned = (rul <= warning_time) & np.repeat(event_observed, durations)
    forecast = Forecast(np.outer(np.where(is_warned, 0, 1000), np.ones(len(LEVELS))))
    return LifeSample(fleet, lives, np.arange(len(rul))).encode_forecast(forecast)


def simulate_new_units(process, rul, replacement_time, times, unit_count=10):
    forecast = Forecast(np.broadcast_to(rul, (unit_count, len(LEVELS))))
    replacement_times = np.full(unit_count, replacement_time, float)
    return process.simulate_counts(forecast, np.zeros(unit_count), replacement_times, np.array(times, float))


def make_process(policy, **model_options):
    return RenewalProcess(make_model(1e9, **model_options), policy)


def test_shared_error_moments():
    sample_levels = make_level_sampler(19, 2000, np.random.default_rng(0))
    fractions = (sample_levels(np.repeat(np.arange(2000), 200)) < 0.5).reshape(2000, 200).mean(axis=1)
    assert fractions.mean() == pytest.approx(0.5, abs=0.01)
    assert fractions.var() == pytest.approx(0.25 / 200 * (1 + 199 / 20), rel=0.1)  # beta-binomial


def test_exponential_lives_give_poisson_counts():
    process = make_process(AgePolicy(10, np.inf), shape=1, scale=50)
    counts = simulate_new_units(process, -50 * np.log1p(-LEVELS), np.inf, [25, 150, 5000])
    np.testing.assert_allclose(counts.replacements.mean(axis=0), [5, 30, 1000], rtol=0.025)
    expected = poisson.ppf([[0.05], [0.95]], [5, 30])
    np.testing.assert_allclose(np.quantile(counts.replacements[:, :2], [0.05, 0.95], axis=0), expected, atol=1)
    assert counts.failures.max() == 10


def test_large_fleet_error_is_the_models():
    process = RenewalProcess(make_model(200, shape=1, scale=50), AgePolicy(10, np.inf))
    counts = simulate_new_units(process, -50 * np.log1p(-LEVELS), np.inf, [250], unit_count=2000).replacements
    assert counts.mean() == pytest.approx(10_000, rel=0.03)
    assert counts.std() / counts.mean() == pytest.approx(100**-0.5, rel=0.2)  # of the mean of 100 exponential lives


def test_fixed_age_repeats():
    counts = simulate_new_units(make_process(AgePolicy(10, 45)), 1e4, 40, [39, 40, 119, 120])
    assert (counts.replacements == [0, 10, 20, 30]).all() and not counts.failures.any()


def test_recorded_schedule_continues():
    held_out = make_held_out(np.full(200, 30), np.arange(200) < 40)
    process = make_process(AgePolicy(10, np.inf, True), held_out_forecasts=held_out)
    counts = simulate_new_units(process, 1e4, np.inf, [29, 30, 90])
    np.testing.assert_allclose(counts.replacements.mean(axis=0), [0, 10, 30], rtol=0.01)


def test_warning_precedes_each_failure():
    held_out = make_held_out(np.full(200, 50), np.ones(200, bool), warning_time=10)
    process = make_process(RiskLimitPolicy(1, 0, 0, 50, 50), held_out_forecasts=held_out)
    counts = simulate_new_units(process, 70, np.inf, [59, 60, 99, 100])
    np.testing.assert_allclose(counts.replacements.mean(axis=0), [0, 10, 10, 20], rtol=0.01)
    np.testing.assert_array_equal(counts.failures.mean(axis=0), [0, 0, 10, 10])
