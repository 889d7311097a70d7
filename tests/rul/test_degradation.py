import dataclasses

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import compute_rul

import cmapss_jax
from cmapss_jax.rul import degradation
from cmapss_jax.rul.degradation_em import fit_degradation_params
from cmapss_jax.rul.degradation_model import fit_jump_threshold, reset_history_at_jumps

COEFFICIENTS = np.random.default_rng(0).normal(0, 0.3, (2, 2, 5, 4))
COEFFICIENTS[0, 0, 2, 0] = COEFFICIENTS[1, 1, 3, 0] = 12
PARAMS = degradation.DegradationParams(np.array([0.6, 0.4]), np.log([60.0, 90.0]), np.array([0.2, 0.3]), COEFFICIENTS)
PRECISIONS = np.array([[1.0, 0.5], [2.0, 1.0]])


def sample_indicators(unit_count):
    indicators = degradation.sample_units(PARAMS, unit_count, 1.0, PRECISIONS, np.random.default_rng(0))
    object.__setattr__(indicators.fleet, "sensors", indicators.fleet.sensors.astype(float))
    return indicators


def test_likelihood_matches_dense_gaussian():
    indicators, lifetimes = sample_indicators(1), np.array([[30.0, 55, 100]])
    values, precision = indicators.fleet.sensors[:25], indicators.precision[:25]
    expected = np.empty((2, 3))
    for component, candidate in np.ndindex(2, 3):
        lifetime, log_life_mean = lifetimes[0, candidate], PARAMS.log_life_mean[component]
        basis = (np.arange(1, 26)[:, None] / lifetime) ** np.array(degradation.BASIS_POWERS)
        design = np.einsum("tj,dja->tda", basis, COEFFICIENTS[component]).reshape(50, -1)
        mean = design[:, :2] @ [1, np.log(lifetime) - log_life_mean]
        covariance = design[:, 2:] @ design[:, 2:].T + np.diag(1 / precision.ravel())
        log_prior = stats.lognorm(PARAMS.log_life_std[component], scale=np.exp(log_life_mean)).logpdf(lifetime)
        log_prior += np.log(PARAMS.mixture_weights[component])
        expected[component, candidate] = stats.multivariate_normal(mean, covariance).logpdf(values.ravel()) + log_prior
    statistics = degradation.compute_sufficient_statistics(indicators, np.array([24]))
    actual = degradation.marginalize_latent(degradation.compute_latent_quadratic(PARAMS, statistics, lifetimes))
    assert np.ptp(actual[:, 0] - expected) < 1e-4


def test_posterior_interval_coverage():
    indicators = sample_indicators(600)
    row_indices = np.flatnonzero(indicators.fleet.cycles == 35)
    true_rul = indicators.fleet.durations[indicators.fleet.unit_index[row_indices]] - 35
    lower, upper = degradation.predict_rul_posterior(PARAMS, indicators, row_indices).interval(0.8)
    assert np.mean((lower <= true_rul) & (true_rul <= upper)) == pytest.approx(0.8, abs=0.05)


def test_em_recovers_params():
    params, _ = fit_degradation_params(sample_indicators(300), 2, np.random.default_rng(0))
    order = np.argsort(params.log_life_mean)
    np.testing.assert_allclose(params.mixture_weights[order], PARAMS.mixture_weights, atol=0.07)
    np.testing.assert_allclose(params.log_life_mean[order], PARAMS.log_life_mean, atol=0.06)
    final_values = params.coefficients[order, :, :, 0].sum(axis=2)
    np.testing.assert_allclose(final_values, COEFFICIENTS[..., 0].sum(axis=2), atol=0.4)


def test_em_right_censoring():
    indicators = sample_indicators(300)
    lifetimes = indicators.fleet.durations
    censored = indicators.take_rows(indicators.fleet.cycles <= 70)
    fleet = dataclasses.replace(censored.fleet, life_left=np.where(lifetimes <= 70, 0, np.nan))
    params, _ = fit_degradation_params(dataclasses.replace(censored, fleet=fleet), 2, np.random.default_rng(0))
    assert np.log(lifetimes).mean() - np.log(fleet.durations).mean() > 0.1
    assert params.mixture_weights @ params.log_life_mean == pytest.approx(np.log(lifetimes).mean(), abs=0.04)


def test_jump_detection_ignores_spikes():
    indicators = sample_indicators(40)
    threshold = fit_jump_threshold(indicators)
    assert not reset_history_at_jumps(indicators, threshold).is_restart.any()
    first_start, second_start = indicators.fleet.first_rows[:2]
    indicators.fleet.sensors[first_start + 10 : second_start] += 15
    indicators.fleet.sensors[second_start + 10] += 15
    assert np.flatnonzero(reset_history_at_jumps(indicators, threshold).is_restart).tolist() == [first_start + 11]


def test_repair_resets_history():
    run = cmapss_jax.train(cmapss_jax.simulate(40, seed=1, regimes=1), model="wear", run_to_failure=True)
    table = cmapss_jax.simulate(30, seed=2, regimes=1)
    lifetimes = table.groupby("unit")["cycle"].max().sort_values()
    records = []
    for short_id, long_id in zip(lifetimes.index[:8], lifetimes.index[::-1]):
        # One unit until its failure, followed by a longer-lived unit until 30 cycles before its failure.
        is_in_range = table["cycle"].between(lifetimes[short_id] + 1, lifetimes[long_id] - 30)
        mask = (table["unit"] == short_id) | ((table["unit"] == long_id) & is_in_range)
        records.append(table[mask].assign(unit=short_id))
    repaired = pd.concat(records)

    def compute_mae(model):
        return (cmapss_jax.predict(dataclasses.replace(run, model=model), repaired)["rul"] - 30).abs().mean()

    assert compute_mae(run.model) < 8
    assert compute_mae(dataclasses.replace(run.model, jump_threshold=None)) > 16


def test_sampling_row_limit():
    with pytest.raises(cmapss_jax.InputError, match="fewer units, or a longer step"):
        degradation.sample_units(PARAMS, 100, 1e-6, PRECISIONS, np.random.default_rng(0))


def test_health_index_range(load_saved_run):
    table = cmapss_jax.simulate(1, seed=5, regimes=2)
    predictions = cmapss_jax.predict(load_saved_run("wear"), table, all_cycles=True)
    assert predictions["health"].iloc[0] > 0.98 and predictions["health"].iloc[-1] < 0.1
    assert (predictions["rul"] - compute_rul(table)).tail(30).abs().mean() < 6


def test_saved_model_sampling(load_saved_run):
    fleet = load_saved_run("wear").model.sample(50).fleet
    assert 150 < fleet.durations.mean() < 350
    assert fleet.get_sensor("signal 1").shape == fleet.cycles.shape
