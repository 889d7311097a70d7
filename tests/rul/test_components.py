"""The linear pool, its calibration and its components, on distributions with known answers."""

import dataclasses

import chex
import jax
import numpy as np
import pytest
from pytest import approx
from scipy import stats
from support import make_fleet

from cmapss_jax.rul.calibration import OutOfFoldData, TrainingSupport, fit_training_support
from cmapss_jax.rul.degradation_correction import fit_degradation_correction
from cmapss_jax.rul.forecast import LEVELS, NORMAL_SCORES, Forecast
from cmapss_jax.rul.hazard_boosting import fit_hazard_boosting
from cmapss_jax.rul.legacy import IntervalWidening
from cmapss_jax.rul.lifetimes import TimeScales, WeibullBaseline
from cmapss_jax.rul.linear_pool import CalibratedLinearPool, evaluate_cdf_on_grid
from cmapss_jax.rul.posterior_network import compute_sinh_arcsinh_nll
from cmapss_jax.rul.survival_forest import fit_survival_forest
from cmapss_jax.rul.survival_network import LogisticMixture, SurvivalMLP, _compile_cdf, compute_mixture_nll
from cmapss_jax.survival.targets import make_survival_targets

NORMAL = Forecast(100 + 10 * NORMAL_SCORES[None])
EXPONENTIAL = WeibullBaseline(1, 50, 1000, TimeScales(200, 1, 30, 10, 0))


def make_censored_fleet(lifetimes, censoring_times=np.inf):
    """Returns a fleet with two rows per unit: at age 0, and at failure or censoring."""
    durations = np.minimum(lifetimes, censoring_times)
    fleet = make_fleet(*([[0, 0]] * len(durations)), life_left=np.where(lifetimes < censoring_times, 0, np.nan))
    return dataclasses.replace(fleet, cycles=np.c_[np.zeros(len(durations)), durations].ravel())


def make_pool(times, weights):
    return CalibratedLinearPool(times, {name: np.array([weights[name]]) for name in weights}, np.ones(1), np.zeros(1))


def test_pool_weights_by_horizon():
    """One component knows only which units fail within a step, and the other only the lifetimes of the rest."""
    rng = np.random.default_rng(0)
    fails_at_once, medians = rng.random(3000) < 0.04, rng.uniform(50, 300, 3000)
    lifetimes = np.where(fails_at_once, 1, np.round(medians * rng.lognormal(0, 0.1, 3000)))
    fleet = make_fleet(*(np.zeros(int(lifetime) + 1) for lifetime in lifetimes))
    out_of_fold = OutOfFoldData(fleet, make_survival_targets(fleet, fleet.first_rows))
    times = out_of_fold.times
    predictions = {
        "alarm": np.where(fails_at_once[:, None], times > 1, stats.uniform(50, 250).cdf(times)),
        "wear": 0.04 * (times > 1) + 0.96 * stats.lognorm(0.1, scale=medians[:, None]).cdf(times),
    }
    pool = out_of_fold.fit_calibration(predictions, {"alarm": 0.5, "wear": 0.5})["pool"]
    forecast = dataclasses.replace(pool.combine_predictions(predictions), time_resolution=1)
    assert forecast.cdf(1) == approx(1.0 * fails_at_once, abs=0.03)
    expected = np.where(fails_at_once, 1, stats.lognorm(0.1, scale=medians).cdf(150.5))
    assert np.abs(forecast.cdf(150) - expected).mean() < 0.03
    assert (np.diff(forecast.quantiles) >= 0).all()


def test_pool_is_mixture():
    times = np.linspace(0, 300, 96)
    predictions = {"a": NORMAL, "b": stats.norm(180, 20).cdf(times)[None]}
    forecast = make_pool(times, {"a": 0.25, "b": 0.75}).combine_predictions(predictions)
    chex.assert_shape(forecast.quantiles, (1, len(LEVELS)))
    assert forecast.mean()[0] == approx(160, abs=0.5)
    assert forecast.cdf(100)[0] == approx(0.125, abs=0.005)
    np.testing.assert_allclose(evaluate_cdf_on_grid(NORMAL, times)[0], stats.norm(100, 10).cdf(times), atol=2e-3)


def test_single_component_recalibration():
    pool = make_pool(np.zeros(0), {"a": 1.0})
    np.testing.assert_allclose(pool.combine_predictions({"a": NORMAL}).quantiles, NORMAL.quantiles, rtol=1e-6)
    pool = dataclasses.replace(pool, calibration_slopes=np.array([2.0]), calibration_intercepts=np.log([3]))
    assert pool.combine_predictions({"a": NORMAL}).cdf(100)[0] == approx(0.75, abs=0.003)


@pytest.mark.parametrize("is_censored", [False, True])
def test_calibration_corrects_underdispersion(is_censored):
    rng = np.random.default_rng(0)
    medians = rng.uniform(200, 1000, 2000)
    lifetimes = medians * np.exp(rng.normal(0, 0.1, 2000))
    fleet = make_censored_fleet(lifetimes, medians * rng.uniform(0.8, 1.4, 2000) if is_censored else np.inf)
    out_of_fold = OutOfFoldData(fleet, make_survival_targets(fleet, fleet.first_rows))
    forecast = Forecast(medians[:, None] * np.exp(0.05 * NORMAL_SCORES))
    predictions = {"a": fit_degradation_correction(forecast, out_of_fold)[1]}
    pool = out_of_fold.fit_calibration(predictions, {"a": 1.0})["pool"]
    lower, upper = pool.combine_predictions(predictions).interval(0.9)
    assert np.mean(np.log(upper / lower)) == approx(2 * 1.645 * 0.1, rel=0.15)
    assert np.mean((lower < lifetimes) & (lifetimes < upper)) == approx(0.9, abs=0.03)


def test_pool_under_heavy_censoring():
    rng = np.random.default_rng(0)
    means = np.where(rng.random(6000) < 0.15, 100.0, 3000.0)
    lifetimes = rng.exponential(means)
    fleet = make_censored_fleet(lifetimes, rng.uniform(20, 180, 6000))
    assert 0.08 < fleet.event_observed.mean() < 0.13
    out_of_fold = OutOfFoldData(fleet, make_survival_targets(fleet, fleet.first_rows))
    cdf = 1 - np.exp(-out_of_fold.times / (2 * means[:, None]))  # the correct ranking, at half the true hazard
    predictions = {"informative": cdf, "shuffled": rng.permutation(cdf)}
    pool = out_of_fold.fit_calibration(predictions, {"informative": 0.3, "shuffled": 0.7})["pool"]
    assert list(pool.weights) == ["informative"]
    assert pool.combine_predictions(predictions).cdf(60).mean() == approx(np.mean(lifetimes < 60), rel=0.12)


def test_baseline_hazard_beyond_follow_up():
    forecast = TrainingSupport(100, 1000).complete_tail(NORMAL, EXPONENTIAL, np.array([5.0]))
    assert forecast.quantile(0.25) == approx(NORMAL.quantile(0.25))
    assert forecast.quantile(0.75)[0] == approx(100 + 50 * np.log(2), rel=0.01)


def test_legacy_noise_beyond_max_age():
    forecast, ages = Forecast(np.tile(NORMAL.quantiles, (3, 1))), np.array([0.0, 950, 2000])
    upper, multiplier = 100 + 16.449, np.exp(0.5 * 1.6449 - 0.125)
    expected = [upper, 50 + (upper - 50) * multiplier, upper * multiplier]
    widened = IntervalWidening(0, 0.5).widen_forecast(forecast, 1000 - ages)
    assert widened.quantile(0.95) == approx(expected, rel=0.005)


def test_extrapolation_classes():
    support = fit_training_support(make_censored_fleet(np.array([100.0, 150, 2000]), 1000))
    forecast = Forecast(NORMAL.quantiles + np.array([[0], [60], [0], [0]]))
    assert support.classify_extrapolation(forecast, np.array([0.0, 0, 950, 2000])).tolist() == [0, 1, 2, 3]


def test_sinh_arcsinh_density_matches_survival():
    log_rul = np.linspace(-2.5, 1, 3001)
    params = [np.full(3001, value) for value in (-0.5, -1.2, 0.3)]
    density = np.exp(-compute_sinh_arcsinh_nll(*params, log_rul, np.full(3001, True)))
    survival = np.exp(-compute_sinh_arcsinh_nll(*params, log_rul, np.full(3001, False)))
    np.testing.assert_allclose(-np.gradient(survival, log_rul)[1:], density[1:], atol=2e-3)


def test_mixture_nll_matches_scipy():
    params = np.array([[0.0, 1], [0.3, 0.8], np.log([0.4, 0.6])])
    mixture = LogisticMixture(*np.broadcast_to(params[:, None, None], (3, 1, 2, 2)))
    losses = compute_mixture_nll(mixture, np.array([0.5, 0.5]), np.array([True, False]))
    chex.assert_shape(losses, (1, 2))
    components = stats.logistic(params[0], params[1])
    assert np.exp(-losses[0]) == approx([components.pdf(0.5) @ [0.4, 0.6], components.sf(0.5) @ [0.4, 0.6]], rel=1e-5)


def test_survival_network_matmul_precision():
    network, features = SurvivalMLP(member_count=2, hidden_size=4), np.zeros((5, 3), np.float32)
    params = jax.eval_shape(network.init, jax.random.key(0), features)
    program = _compile_cdf(2, 4).lower((params, np.zeros(7, np.float32)), (features, features[:, :2])).as_text()
    assert program.count("stablehlo.dot_general") == program.count("precision = [HIGHEST, HIGHEST]") == 3


def test_forest_recovers_censored_curves():
    rng = np.random.default_rng(0)
    is_frail = rng.random(4000) < 0.5
    fleet = make_censored_fleet(rng.exponential(np.where(is_frail, 20, 100)), rng.uniform(1, 150, 4000))
    features, targets = is_frail[:, None].astype(np.float32), make_survival_targets(fleet, fleet.first_rows)
    fit = fit_survival_forest(features, targets, np.arange(4000), 0.0, 16, seed=0)
    times = np.array([5.0, 20, 60])
    expected = 1 - np.exp(-times / np.array([[100], [20]]))
    np.testing.assert_allclose(fit.forest.predict_cdf(np.float32([[0], [1]]), times), expected, atol=0.03)
    oob_cdf = fit.predict_held_out_cdf(features, targets.unit_indices, times)
    np.testing.assert_allclose(oob_cdf[is_frail].mean(axis=0), expected[1], atol=0.03)


def fit_boosting(fleet, features, time_resolution, times):
    targets = make_survival_targets(fleet, fleet.first_rows)
    return fit_hazard_boosting(np.float32(features), targets, np.arange(len(features)) % 4, time_resolution, times)


def test_boosting_recovers_censored_curves():
    rng, times = np.random.default_rng(0), np.array([5.0, 20, 60])
    is_frail = rng.random(4000) < 0.5
    fleet = make_censored_fleet(rng.exponential(np.where(is_frail, 20, 100)), rng.uniform(1, 150, 4000))
    fit = fit_boosting(fleet, is_frail[:, None], 0.0, times)
    samples = [
        stats.CensoredData.right_censored(fleet.durations[mask], ~fleet.event_observed[mask])
        for mask in (~is_frail, is_frail)
    ]
    expected = [stats.ecdf(sample).cdf.evaluate(times) for sample in samples]
    np.testing.assert_allclose(fit.model.predict_cdf(np.float32([[0], [1]])), expected, atol=0.025)
    np.testing.assert_allclose(fit.predict_held_out_cdf(np.float32([[0], [1]]), np.arange(2)), expected, atol=0.025)


def test_boosting_stops_on_noise():
    """The features identify each unit and say nothing else, and failures are found at every eighth cycle."""
    rng, times = np.random.default_rng(0), np.array([7.5, 8.5, 95.5, 96.5, 103.5])
    lifetimes, features = 8.0 * rng.integers(1, 21, 600), rng.standard_normal((600, 4), np.float32)
    fit = fit_boosting(make_censored_fleet(lifetimes), features, 1.0, times)
    cdf = fit.predict_held_out_cdf(features, np.arange(600))
    assert cdf.mean(axis=0) == approx((lifetimes[:, None] < times).mean(axis=0), abs=0.01)
    assert cdf.std(axis=0).max() < 0.05
    assert abs(np.corrcoef(cdf[:, 2], lifetimes)[0, 1]) < 0.15
