import numpy as np
from life_tables import simulate_delayed_entry
from pytest import approx
from scipy import stats

from cmapss_jax.survival.kaplan_meier import (
    compute_ipcw_labels,
    estimate_censoring_survival,
    kaplan_meier_estimator,
    turnbull_estimator,
)

DURATIONS = np.array([1.0, 2, 2, 3, 4])
EVENT_OBSERVED = np.array([True, True, False, True, False])


def test_tied_censoring_risk_set():
    estimate = kaplan_meier_estimator(DURATIONS, EVENT_OBSERVED)
    assert estimate.at_risk_counts.tolist() == [5, 4, 2, 1]
    assert estimate.predict_survival(np.array([0.5, 1, 2.5, 3, 9])) == approx([1, 0.8, 0.6, 0.3, 0.3])
    assert estimate.predict_survival(np.array([1, 3]), left_limit=True) == approx([1, 0.6])


def test_reverse_excludes_tied_failures():
    assert kaplan_meier_estimator(DURATIONS, EVENT_OBSERVED, reverse=True).survival == approx([1, 2 / 3, 2 / 3, 0])


def test_delayed_entry():
    estimate = kaplan_meier_estimator(DURATIONS, EVENT_OBSERVED, entry_times=np.array([0, 0, 1, 1.5, 3.5]))
    assert estimate.at_risk_counts.tolist() == [3, 3, 1, 1]
    assert estimate.survival == approx([2 / 3, 4 / 9, 0, 0])


def test_weights_match_scipy():
    weights = np.array([3, 1, 2, 4, 2])
    repeated = stats.CensoredData.right_censored(DURATIONS.repeat(weights), ~EVENT_OBSERVED.repeat(weights))
    estimate = kaplan_meier_estimator(DURATIONS, EVENT_OBSERVED, weights=weights)
    assert estimate.survival == approx(stats.ecdf(repeated).sf.evaluate(estimate.times))


def test_stratified_life_table():
    estimate = kaplan_meier_estimator(
        DURATIONS, EVENT_OBSERVED, stratum_indices=np.array([0, 1, 1, 0, 1]), bin_edges=np.array([2.5, 3.5])
    )
    assert estimate.at_risk_counts.tolist() == [[2, 1], [2.5, 1]]
    np.testing.assert_allclose(estimate.survival, [[0.5, 0], [0.6, 0.6]])
    np.testing.assert_allclose(estimate.add_prior(1, 0.5).hazards, [[1.5 / 3, 1.5 / 2], [1.5 / 3.5, 0.5 / 2]])


def test_ipcw_ties():
    # Every pair of a failure time and a censoring time in 1..5, so the two are exactly independent and uniform.
    failure_times, censoring_times = np.indices((5, 5)).reshape(2, -1) + 1.0
    durations, event_observed = np.minimum(failure_times, censoring_times), failure_times <= censoring_times
    assert estimate_censoring_survival(durations, event_observed, np.arange(1, 6)) == approx([1, 0.8, 0.6, 0.4, 0.2])
    labels, weights = compute_ipcw_labels(durations, event_observed, 4)
    assert np.average(labels, weights=weights) == approx(0.8)


def test_ipcw_uses_sampling_weights():
    # The risk sets weigh 12, 9 and 6, so S(3) = (9 / 12) (8 / 9) (2 / 6).
    labels, weights = compute_ipcw_labels(DURATIONS, EVENT_OBSERVED, 3, np.array([3.0, 1, 2, 4, 2]))
    assert weights == approx([3, 1, 0, 16 / 3, 8 / 3])
    assert np.average(labels, weights=weights) == approx(1 - 2 / 9)


def test_turnbull_hand_computed():
    """The likelihood p1 p2 (p1 + p2) (1 - p1 - p2) peaks at p1 = p2 = 3/8."""
    lower, upper, event_observed = np.array([[1.0, 2, 0, 2], [1, 2, 2, 2], [1, 1, 1, 0]])
    estimate = turnbull_estimator(lower, upper, event_observed > 0, np.zeros(4))
    np.testing.assert_allclose(estimate.survival, [0.625, 0.25], atol=1e-6)


def test_turnbull_matches_lifelines_without_intervals():
    table = simulate_delayed_entry()
    hours, failed, entry = (table[name].to_numpy() for name in ("hours", "failed", "entry"))
    survival = turnbull_estimator(hours, hours, failed > 0, entry).predict_survival(np.array([400, 700]))
    np.testing.assert_allclose(survival, [0.806343, 0.434516], atol=1e-6)
