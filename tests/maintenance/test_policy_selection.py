import dataclasses

import numpy as np
import pytest
from scipy import stats

import cmapss_jax
from cmapss_jax.data.fleet import Fleet
from cmapss_jax.maintenance.policy_selection import fit_policies
from cmapss_jax.rul.forecast import LEVELS, Forecast
from cmapss_jax.rul.held_out_forecasts import sample_lives
from cmapss_jax.survival.lives import make_lives


def make_fleet(lifetimes, max_age=np.inf):
    lengths = np.minimum(np.ceil(lifetimes), max_age).astype(int)
    cycles = np.concatenate([np.arange(1.0, length + 1) for length in lengths])
    empty, life_left = np.empty((len(cycles), 0)), np.where(lifetimes <= max_age, 0, np.nan)
    return Fleet("fleet", np.arange(len(lengths)), lengths, life_left, cycles, empty, empty, ())


def fit_to_scales(fleet, scales, failure_cost=5):
    sample = sample_lives(fleet)
    forecast = Forecast(np.outer(scales[sample.row_indices], stats.expon.ppf(LEVELS)))
    return fit_policies(sample.encode_forecast(forecast), 1.0, failure_cost, 1.0)


@pytest.mark.parametrize(("shape", "expected"), [(0.8, "run_to_failure"), (6, "fixed_age")])
def test_noise_selects_simple_policy(shape, expected):
    rng = np.random.default_rng(0)
    fleet = make_fleet(60 * rng.weibull(shape, 300), max_age=100)
    comparison = fit_to_scales(fleet, rng.lognormal(4, 1, len(fleet.cycles)))
    assert comparison.selected_name == expected
    assert comparison.cost_rates["run_to_failure"] == pytest.approx(5 * fleet.event_observed.sum() / len(fleet.cycles))


def test_unstable_age_tuning_keeps_fixed_age():
    """Failures occur at 30, 45, 60 and so on. The forecast misses those at 30, and the folds tune different ages."""
    fleet = make_fleet(15 * (1 + np.random.default_rng(9).geometric(0.14, 100)))
    comparison = fit_to_scales(fleet, np.where(fleet.cycles >= 44, 0.5, 1e4))
    assert 1 / 29 < comparison.cost_rates["model"] < 0.95 * comparison.cost_rates["fixed_age"]
    assert (comparison.selected_name, int(comparison.replacement_age)) == ("fixed_age", 29)


def test_fixed_age_matches_theory():
    lifetimes, ages = 60 * np.random.default_rng(0).weibull(6, 600), np.arange(1, 100)
    survival = np.exp(-((np.r_[0, ages] / 60) ** 6))
    rates = (5 - 4 * survival[1:]) / np.cumsum(survival[:-1])
    comparison = fit_to_scales(fleet := make_fleet(lifetimes), np.full(len(fleet.cycles), 60.0))
    assert comparison.cost_rates["fixed_age"] == pytest.approx(rates.min(), rel=0.06)
    assert rates[int(comparison.replacement_age) - 1] < 1.05 * rates.min()


@pytest.mark.parametrize(("failure_cost", "expected"), [(5, "model"), (1, "run_to_failure")])
def test_waits_for_reliable_warning(failure_cost, expected):
    fleet = make_fleet(3 + np.random.default_rng(0).exponential(60, 200))
    residual_times = fleet.durations[fleet.unit_index] - fleet.cycles
    comparison = fit_to_scales(fleet, np.where(residual_times <= 1, 2.0, 15.0), failure_cost)
    assert comparison.selected_name == expected
    if expected == "model":
        assert comparison.cost_rates["model"] == pytest.approx(1 / (fleet.durations - 1).mean())


def test_sampled_lives_keep_failures():
    fleet = make_fleet(np.r_[np.full(20, 30), np.full(2000, 100)], max_age=50)
    sample = sample_lives(fleet, 10_000)
    assert len(sample.row_indices) < 10_100
    assert sample.lives.event_observed.sum() == 20
    assert sample.lives.weights.sum() == pytest.approx(2020)


def test_recorded_replacements():
    fleet = dataclasses.replace(make_fleet(np.array([9, 2, 9, 9]), max_age=5), machine_index=np.array([0, 0, 0, 1]))
    assert make_lives(fleet).is_replaced.tolist() == [True, False, False, False]


def test_run_compares_policies(history_run):
    table = cmapss_jax.compare_policies(history_run).set_index("policy")
    assert table["cost_rate"].is_monotonic_decreasing
    assert table["selected"].to_dict() == {"run_to_failure": 0, "fixed_age": 0, "model": 1}


def test_cheap_failures_run_to_failure(history_run, engines):
    table = cmapss_jax.predict(history_run, engines[engines["cycle"] <= 100], failure_cost=1)
    assert set(table["advice"]) == {"run to failure"} and np.isinf(table["replace_in"]).all()
    assert (set(table["horizon"]), set(table["time_unit"])) == ({30}, {"cycle"})


def test_old_run_has_no_comparison(load_saved_run):
    with pytest.raises(cmapss_jax.InputError, match="no held-out forecasts"):
        cmapss_jax.compare_policies(load_saved_run("history"))
