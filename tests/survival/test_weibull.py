import numpy as np
import pytest
from pytest import approx
from scipy import stats

from cmapss_jax.survival.targets import SurvivalTargets
from cmapss_jax.survival.weibull import WeibullDistribution, fit_weibull_regression


def test_cdf_matches_scipy():
    reference, times = stats.weibull_min(5, scale=200), np.array([0.0, 30, 80])
    distribution = WeibullDistribution(5, 200, 180)
    cdf = distribution.predict_cdf(np.array([100.0]), times)[0]
    assert cdf == approx(1 - reference.sf(100 + times) / reference.sf(100), rel=1e-5)


def test_constant_tail_hazard():
    # H(180) - H(175) = 0.9^5 - 0.875^5 = 0.07758, and 25 cycles at h(180) = 0.025 * 0.9^4 add 0.41006.
    cdf = WeibullDistribution(5, 200, 180).predict_cdf(np.array([175.0, 900]), np.array([30.0]))
    assert cdf[:, 0] == approx(1 - np.exp([-0.48764, -30 * 0.0164025]), abs=1e-5)


def test_quantiles_invert_cdf():
    distribution, levels = WeibullDistribution(5, 200, 180), np.array([0.001, 0.386, 0.5, 0.999])
    for ages in np.array([[0.0], [175], [900]]):
        quantiles = distribution.predict_quantiles(ages, levels)[0]
        assert distribution.predict_cdf(ages, quantiles)[0] == approx(levels, rel=1e-4)
    assert distribution.median == approx(distribution.predict_quantiles(np.zeros(1), levels)[0, 2])


def fit_lifetimes(covariates, entry_times, durations, event_observed, penalty):
    indices = np.arange(len(durations))
    targets = SurvivalTargets(indices, np.ones(len(indices)), durations - entry_times, event_observed, indices)
    return fit_weibull_regression(targets, entry_times, covariates, penalty)


def test_recovers_parameters():
    rng = np.random.default_rng(0)
    covariates, entry_times = rng.normal(size=(4000, 2)), rng.uniform(0, 80, 4000)
    lifetimes = 100 * np.exp(0.3 * covariates[:, 0]) * rng.weibull(3, 4000)
    mask = lifetimes > entry_times
    model = fit_lifetimes(
        covariates[mask], entry_times[mask], np.minimum(lifetimes, 130)[mask], lifetimes[mask] < 130, 1
    )
    assert model.shape == pytest.approx(3, rel=0.05)
    np.testing.assert_allclose(model.parameters[1:], [np.log(100), 0.3, 0], atol=0.02)


def test_penalty_bounds_separating_covariate():
    has_failed = np.arange(10) < 5
    model = fit_lifetimes(2.0 * has_failed[:, None] - 1, np.zeros(10), np.arange(1.0, 11), has_failed, 5)
    assert 0 < -model.shape * model.parameters[2] < 1
