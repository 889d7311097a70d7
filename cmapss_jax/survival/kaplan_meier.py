"""The Kaplan-Meier estimator, and the inverse-probability-of-censoring weights (IPCW) that follow from it."""

import dataclasses
from typing import Self

import numpy as np

MIN_CENSORING_SURVIVAL = 0.05  # bounds each censoring weight at 20
_MAX_ITERATION_COUNT = 2000


@dataclasses.dataclass(frozen=True)
class KaplanMeierEstimate:
    """A product-limit estimate, S(t) = prod over times[i] <= t of (1 - event_counts[i] / at_risk_counts[i]).

    Attributes:
        times: Increasing times, shape [time_count].
        event_counts: Total weight of the events at each time, shape [time_count] or [stratum_count, time_count].
        at_risk_counts: Total weight of the risk set at each time, with the shape of `event_counts`.
    """

    times: np.ndarray
    event_counts: np.ndarray
    at_risk_counts: np.ndarray

    @property
    def hazards(self) -> np.ndarray:
        """The discrete hazard at each of `times`. It is 0 where the risk set is empty."""
        return np.minimum(self.event_counts / np.where(self.at_risk_counts > 0, self.at_risk_counts, np.inf), 1)

    @property
    def survival(self) -> np.ndarray:
        """P(T > t) at each of `times`."""
        return np.cumprod(1 - self.hazards, axis=-1)

    @property
    def median(self) -> float:
        """The first time at which an unstratified survival is at most 1/2, or infinity if there is none."""
        return float(np.where(self.survival <= 0.5 + 1e-9, self.times, np.inf).min(initial=np.inf))

    def predict_survival(self, times: np.ndarray | float, left_limit: bool = False) -> np.ndarray:
        """Returns P(T > t) at each of `times`, or P(T >= t) if `left_limit`. It is constant after the last event."""
        steps = np.insert(self.survival, 0, 1, axis=-1)
        return steps[..., np.searchsorted(self.times, times, side="left" if left_limit else "right")]

    def add_prior(self, weight: float, hazards: np.ndarray | float = 0.0) -> Self:
        """Returns the estimate shrunk toward `hazards` [time_count] by `weight` pseudo-observations at each time."""
        return type(self)(self.times, self.event_counts + weight * hazards, self.at_risk_counts + weight)


def kaplan_meier_estimator(
    durations: np.ndarray,
    event_observed: np.ndarray,
    *,
    entry_times: np.ndarray | None = None,
    weights: np.ndarray | None = None,
    reverse: bool = False,
    stratum_indices: np.ndarray | None = None,
    bin_edges: np.ndarray | None = None,
) -> KaplanMeierEstimate:
    """Estimates a survival function from right-censored, left-truncated durations (Kaplan and Meier 1958).

    Ties follow scikit-survival: at one time, entries come first, then failures, then censorings. A unit censored at
    `t` is thus at risk of failing at `t`, and a unit that fails at `t` is not at risk of being censored at `t`.

    Args:
        durations: Time of failure or censoring, shape [sample_count].
        event_observed: True where `durations` ends in a failure, shape [sample_count].
        entry_times: Time of entry into the risk set, at most `durations`, shape [sample_count]. Default: no truncation.
        weights: Frequency weights, shape [sample_count]. Default: 1.
        reverse: Whether to estimate the censoring distribution instead of the failure distribution.
        stratum_indices: Integers from 0, shape [sample_count]. Each stratum gets its own curve, on shared times.
        bin_edges: Increasing right edges of time bins, which give the life-table (actuarial) form: a sample that
            leaves a bin without the event is at risk for half of it. Default: the distinct `durations`, with no bins.

    Returns:
        The estimate. Its arrays have a leading stratum axis if `stratum_indices` is given.
    """
    event_observed = np.asarray(event_observed, bool)
    weights = np.ones(len(durations)) if weights is None else np.asarray(weights)
    times = np.unique(durations) if bin_edges is None else bin_edges
    strata = np.zeros(len(durations), int) if stratum_indices is None else np.asarray(stratum_indices)
    shape = strata.max(initial=0) + 1, len(times) + 1  # the last column holds what lies beyond `times`

    def sum_by_time(time_indices: np.ndarray, values: np.ndarray) -> np.ndarray:
        return np.bincount(strata * shape[1] + time_indices, values, shape[0] * shape[1]).reshape(shape)

    def sum_later_times(counts: np.ndarray) -> np.ndarray:
        return np.cumsum(counts[:, :0:-1], axis=1)[:, ::-1]

    exit_indices = np.searchsorted(times, durations)
    is_event = np.logical_xor(event_observed, reverse)
    event_counts = sum_by_time(exit_indices, weights * is_event)
    other_counts = sum_by_time(exit_indices, weights * ~is_event)
    tied_at_risk_fraction = 0.5 if bin_edges is not None else 0.0 if reverse else 1.0
    at_risk_counts = sum_later_times(event_counts + other_counts)
    at_risk_counts = at_risk_counts + (event_counts + tied_at_risk_fraction * other_counts)[:, :-1]
    if entry_times is not None:
        at_risk_counts -= sum_later_times(sum_by_time(np.searchsorted(times, entry_times), weights))
    if stratum_indices is None:
        return KaplanMeierEstimate(times, event_counts[0, :-1], at_risk_counts[0])
    return KaplanMeierEstimate(times, event_counts[:, :-1], at_risk_counts)


def estimate_censoring_survival(
    residual_times: np.ndarray, event_observed: np.ndarray, times: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    """Estimates G(t-) = P(censoring time >= t) by the reverse Kaplan-Meier estimator.

    Args:
        residual_times: Time from each row to failure or censoring, shape [row_count].
        event_observed: True where `residual_times` ends in a failure, shape [row_count].
        times: Times at which to evaluate G, of any shape.
        weights: Sampling weights of the rows, shape [row_count]. Default: 1.

    Returns:
        Probabilities with the shape of `times`, at least `MIN_CENSORING_SURVIVAL`.
    """
    censoring = kaplan_meier_estimator(residual_times, event_observed, weights=weights, reverse=True)
    return np.maximum(censoring.predict_survival(times, left_limit=True), MIN_CENSORING_SURVIVAL)


def compute_ipcw_labels(
    residual_times: np.ndarray, event_observed: np.ndarray, horizon: float, weights: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Computes binary event labels and inverse-probability-of-censoring weights (Graf et al. 1999).

    Args:
        residual_times: Time from each row to failure or censoring, shape [row_count].
        event_observed: True where `residual_times` ends in a failure, shape [row_count].
        horizon: Prediction horizon, in the unit of `residual_times`.
        weights: Sampling weights of the rows, shape [row_count]. They enter the censoring estimate and the result.

    Returns:
        `(labels, weights)`, each of shape [row_count]. A label is True for a failure at or before `horizon`. The weight
        is 0 for a row censored before `horizon`.
    """
    residual_times, event_observed = np.asarray(residual_times), np.asarray(event_observed, bool)
    labels = event_observed & (residual_times <= horizon)
    is_known = labels | (residual_times >= horizon)
    times = np.minimum(residual_times, horizon)
    ipcw = is_known / estimate_censoring_survival(residual_times, event_observed, times, weights)
    return labels, ipcw if weights is None else weights * ipcw


def turnbull_estimator(
    lower_bounds: np.ndarray, upper_bounds: np.ndarray, event_observed: np.ndarray, entry_times: np.ndarray
) -> KaplanMeierEstimate:
    """Extends the Kaplan-Meier estimator to interval censoring, by the self-consistency iteration (Turnbull 1976).

    Args:
        lower_bounds: A failure lies in (lower, upper], or is exact if they are equal. Shape [sample_count].
        upper_bounds: Time of censoring, or by which the failure occurred, shape [sample_count].
        event_observed: True for a failure, shape [sample_count].
        entry_times: Time after which each sample is at risk, shape [sample_count].

    Returns:
        The estimate at the distinct `upper_bounds`. It equals `kaplan_meier_estimator` if every failure is exact.
    """
    entry_times = np.minimum(np.nextafter(entry_times, np.inf), upper_bounds)
    estimate = kaplan_meier_estimator(upper_bounds, event_observed, entry_times=entry_times)
    times, event_counts, at_risk_counts = estimate.times, estimate.event_counts, estimate.at_risk_counts
    stop_indices = np.searchsorted(times, upper_bounds[event_observed]) + 1
    start_indices = np.minimum(np.searchsorted(times, lower_bounds[event_observed], "right"), stop_indices - 1)
    spans, counts = np.unique(np.c_[start_indices, stop_indices], axis=0, return_counts=True)
    masses = 1.0 * (event_counts > 0)
    for _ in range(_MAX_ITERATION_COUNT if (np.diff(spans) > 1).any() else 0):
        span_masses = np.diff(np.r_[0, masses.cumsum()][spans])[:, 0]
        rates = np.repeat(counts / np.maximum(span_masses, 1e-300), 2) * np.tile([1, -1], len(spans))
        expected_counts = np.maximum(masses * np.bincount(spans.ravel(), rates, len(times) + 1).cumsum()[:-1], 0)
        moved_counts = np.r_[0, (expected_counts - event_counts).cumsum()[:-1]]  # failures that left the risk set early
        previous, estimate = estimate, KaplanMeierEstimate(times, expected_counts, at_risk_counts - moved_counts)
        masses = -np.diff(np.maximum(estimate.survival, 0), prepend=1) + 1e-12 * (event_counts > 0)
        if np.abs(estimate.survival - previous.survival).max() < 1e-7:
            break
    return estimate
