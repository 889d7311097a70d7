"""Our alarm logic: conformal thresholds and p-values, and the causal search for each unit's alarm onset.

A calibration score is the highest score of one held-out unit while it was far from failure.
"""

import numpy as np

from cmapss_jax.data.fleet import Fleet
from cmapss_jax.preprocess import causal

_SECONDARY_RATE = 0.02
_SECONDARY_MULTIPLIER = 1.4
_EXTRAPOLATION_RATE_FRACTION = 0.5  # the form of the tail is assumed, so an extrapolation aims below the rate
_MIN_THRESHOLD = 1e-3  # a statistic that is 0 in training must not alarm on rounding errors
_TIE_MULTIPLIER = 1.0001  # nor may a score that ties with a calibration score, as counts often do


def compute_conformal_threshold(calibration_scores: np.ndarray, rate: float) -> float:
    """Computes the split-conformal threshold for a per-unit false-alarm rate.

    An exchangeable unit exceeds the k-th highest of n scores with probability k / (n + 1). For `rate` below
    1 / (n + 1), the upper half of the scores is extrapolated as an exponential tail.

    Args:
        calibration_scores: Shape [unit_count].
        rate: The probability that a new unit exceeds the threshold.

    Returns:
        The threshold, which is positive.
    """
    descending_scores = np.sort(calibration_scores)[::-1].astype(float)
    rank = rate * (len(calibration_scores) + 1) + 1e-9
    if rank >= 1:
        threshold = descending_scores[int(rank) - 1]
    else:
        excesses = descending_scores[: max(1, len(calibration_scores) // 2)] - np.median(descending_scores)
        # The scale of the tail is itself uncertain, which makes the predictive distribution Lomax.
        growth = (_EXTRAPOLATION_RATE_FRACTION * rank) ** (-1 / len(excesses)) - 1
        threshold = descending_scores[0] + excesses.sum() * growth
    return max(_TIE_MULTIPLIER * float(threshold), _MIN_THRESHOLD)


def compute_secondary_threshold(calibration_scores: np.ndarray) -> float:
    """Computes the threshold of a secondary statistic, which should raise almost no false alarms."""
    if _SECONDARY_RATE * (len(calibration_scores) + 1) < 1:
        return _SECONDARY_MULTIPLIER * compute_conformal_threshold(calibration_scores, _SECONDARY_RATE)
    # The empirical quantile: with the conformal one, a single outlier in a hundred units would set the threshold.
    return _SECONDARY_MULTIPLIER * max(float(np.quantile(calibration_scores, 1 - _SECONDARY_RATE)), _MIN_THRESHOLD)


def compute_p_values(calibration_scores: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Computes conformal p-values: the probability that a unit far from failure ever reaches each of `scores`."""
    unit_count = len(calibration_scores)
    return (1 + unit_count - np.searchsorted(np.sort(calibration_scores), scores)) / (unit_count + 1)


def find_first_exceedance_rows(fleet: Fleet, exceeds: np.ndarray) -> np.ndarray:
    """Returns for each row the index of its unit's first row so far at which `exceeds` is True, or -1."""
    return causal.find_latest_rows(fleet, exceeds & (causal.count_cumulative(fleet, exceeds) == 1))


def find_run_start_rows(fleet: Fleet, exceeds: np.ndarray) -> np.ndarray:
    """Returns for each row the index at which its run of True in `exceeds` starts, or -1 where it is False."""
    is_run_start = exceeds & ~causal.shift_within_units(fleet, exceeds, False)
    return np.where(exceeds, causal.find_latest_rows(fleet, is_run_start), -1)


def find_running_max_rows(fleet: Fleet, scores: np.ndarray) -> np.ndarray:
    """Returns for each row the index of its unit's highest score so far. `scores` must be non-negative."""
    # Non-negative floats are ordered as their bits are. With the unit index above those bits, one running maximum
    # serves all units.
    keys = (fleet.unit_index << 32) + scores.astype(np.float32).view(np.int32)
    return causal.find_latest_rows(fleet, keys == np.maximum.accumulate(keys))
