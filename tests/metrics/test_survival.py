import numpy as np
import pytest
from pytest import approx
from scipy import stats

from cmapss_jax.metrics.survival import (
    compute_brier_score,
    compute_concordance_index,
    compute_expected_observed_ratio,
    compute_reliability_table,
)
from cmapss_jax.survival.kaplan_meier import compute_ipcw_labels, estimate_censoring_survival


def sample_censored_lifetimes(sample_count, seed=0):
    rng = np.random.default_rng(seed)
    means = rng.uniform(20, 200, sample_count)
    lifetimes, censoring_times = rng.exponential(means), rng.exponential(60, sample_count)
    return means, lifetimes, np.minimum(lifetimes, censoring_times), lifetimes < censoring_times


def test_ipcw_metric_values():
    labels, weights = compute_ipcw_labels(np.array([1.0, 2, 3, 9]), np.array([True, False, True, False]), 5)
    assert labels.tolist() == [True, False, True, False]
    assert weights == approx([1, 0, 1.5, 1.5])
    probabilities = np.array([0.5, 0.9, 1, 0.2])
    assert compute_brier_score(probabilities, labels, weights) == approx((0.25 + 1.5 * 0.04) / 4)
    assert compute_expected_observed_ratio(probabilities, labels, weights) == approx(2.3 / 2.5)
    assert compute_reliability_table(probabilities, labels, weights)["0.8-1"] == {
        "rows": 1,
        "forecast": 1,
        "observed": 1,
    }


def test_ipcw_matches_kaplan_meier():
    _, _, durations, event_observed = sample_censored_lifetimes(300)
    cdf = stats.ecdf(stats.CensoredData.right_censored(durations, ~event_observed)).cdf
    labels, weights = compute_ipcw_labels(durations, event_observed, 50)
    assert np.average(labels, weights=weights) == approx(cdf.evaluate(50))


def test_metrics_unbiased_under_censoring():
    means, lifetimes, durations, event_observed = sample_censored_lifetimes(40_000)
    probabilities = 1 - np.exp(-50 / means)
    brier_score = compute_brier_score(probabilities, *compute_ipcw_labels(durations, event_observed, 50))
    assert brier_score == approx(np.mean((probabilities - (lifetimes <= 50)) ** 2), rel=0.01)
    expected = compute_concordance_index(probabilities, lifetimes, lifetimes > 0, 50)
    assert compute_concordance_index(probabilities, durations, event_observed, 50) == approx(expected, abs=0.005)


@pytest.mark.parametrize("sample_count", [7, 64, 301])
def test_concordance_matches_brute_force(sample_count):
    means, _, durations, event_observed = sample_censored_lifetimes(sample_count, seed=sample_count)
    durations, risks = durations.round(-1), -means.round(-1)
    weights = estimate_censoring_survival(durations, event_observed, durations) ** -2.0
    concordant_weight = pair_weight = 0.0
    for index in np.flatnonzero(event_observed & (durations <= 50)):
        is_control = (durations > durations[index]) | ((durations == durations[index]) & ~event_observed)
        concordant_weight += weights[index] * np.sum((np.sign(risks[index] - risks[is_control]) + 1) / 2)
        pair_weight += weights[index] * is_control.sum()
    assert compute_concordance_index(risks, durations, event_observed, 50) == approx(concordant_weight / pair_weight)
