"""Cumulative incidence by cause of failure, from cause-specific survival functions or from observed lives."""

import numpy as np

from cmapss_jax.survival.kaplan_meier import kaplan_meier_estimator

_MIN_HAZARD = 1e-12  # divides a failure equally among the causes if none has a hazard


def compute_cumulative_incidence(cause_survival: np.ndarray, survival: np.ndarray | None = None) -> np.ndarray:
    """Computes P(T <= t, cause = k) by dividing each decrement of `survival` in proportion to the causes' hazards.

    Args:
        cause_survival: Cause-specific survival functions at increasing times, shape [cause_count, ..., time_count].
        survival: The all-cause survival function, shape [..., time_count]. Default: the product of `cause_survival`.

    Returns:
        The cumulative incidence, with the shape of `cause_survival`. Its sum over the causes is 1 - `survival`.
    """
    survival = cause_survival.prod(axis=0) if survival is None else survival
    previous_survival = np.insert(cause_survival, 0, 1, axis=-1)[..., :-1]
    hazards = np.maximum(1 - cause_survival / np.where(previous_survival > 0, previous_survival, 1), _MIN_HAZARD)
    return np.cumsum(-np.diff(survival, prepend=1) * hazards / hazards.sum(axis=0), axis=-1)


def aalen_johansen_estimator(
    durations: np.ndarray, causes: np.ndarray, *, entry_times: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Estimates the cumulative incidence of competing risks (Aalen and Johansen 1978).

    Args:
        durations: Time of failure or censoring, shape [sample_count].
        causes: 0 for a censored life, and otherwise its cause of failure, counted from 1, shape [sample_count].
        entry_times: Time of entry into the risk set, shape [sample_count]. Default: no left truncation.

    Returns:
        The distinct `durations`, shape [time_count], and the incidence at each, shape [max(causes), time_count].
    """
    causes = np.asarray(causes)
    if causes.dtype.kind not in "iu" or causes.min(initial=0) < 0 or not causes.any():
        raise ValueError("causes must be integers, 0 for censoring and from 1 for failures, with at least one failure.")
    all_causes = kaplan_meier_estimator(durations, causes > 0, entry_times=entry_times)
    cause_survival = [
        kaplan_meier_estimator(durations, causes == cause, entry_times=entry_times).survival
        for cause in range(1, causes.max() + 1)
    ]
    return all_causes.times, compute_cumulative_incidence(np.array(cause_survival), all_causes.survival)
