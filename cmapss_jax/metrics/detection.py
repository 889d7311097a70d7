"""Metrics of early fault detection. The data has no onset labels, so the RUL serves as the ground truth."""

from typing import NamedTuple

import chex
import numpy as np

from cmapss_jax.metrics.aggregation import PerUnitMetric, aggregate_metric

POSITIVE_MAX_RUL = 30
MIN_RANKED_AGE = 30


def compute_ranking_metrics(scores: np.ndarray, rul: np.ndarray, cycles: np.ndarray) -> dict[str, float]:
    """Computes AUROC and average precision, where rows with `rul <= POSITIVE_MAX_RUL` are positive.

    Args:
        scores: Anomaly scores, shape [row_count]. NaN rows are excluded.
        rul: True RUL, shape [row_count].
        cycles: Age, shape [row_count]. Rows below `MIN_RANKED_AGE` are excluded.

    Returns:
        `auroc` and `average_precision`, or an empty dict if all rows are of one class.
    """
    from sklearn.metrics import average_precision_score, roc_auc_score

    chex.assert_equal_shape([scores, rul, cycles])
    is_ranked = (cycles >= MIN_RANKED_AGE) & ~np.isnan(scores)
    labels = rul[is_ranked] <= POSITIVE_MAX_RUL
    if labels.all() or not labels.any():
        return {}
    return {
        "auroc": float(roc_auc_score(labels, scores[is_ranked])),
        "average_precision": float(average_precision_score(labels, scores[is_ranked])),
    }


def compute_unit_maxima(scores: np.ndarray, mask: np.ndarray, first_row_indices: np.ndarray) -> np.ndarray:
    """Returns each unit's maximum of `scores` [row_count, ...], where rows outside `mask` count as 0."""
    return np.fmax.reduceat(np.where(mask, scores, 0), first_row_indices)


def compute_lead_times(alarms: np.ndarray, rul: np.ndarray, first_row_indices: np.ndarray) -> np.ndarray:
    """Returns the RUL at each unit's first alarm, or -1 for a unit without an alarm, shape [unit_count]."""
    return np.maximum.reduceat(np.where(alarms, rul, -1), first_row_indices)


class DetectionTargets(NamedTuple):
    """The ground truth against which alarms are scored.

    Attributes:
        residual_times: Time from each row to failure or censoring, shape [row_count].
        is_early: True at rows where an alarm is false, shape [row_count].
        first_row_indices: Index of each unit's first row, shape [unit_count].
        event_observed: True for units whose failure time is known, shape [unit_count].
        reaches_failure: True for units whose record lasts until the failure, shape [unit_count].
    """

    residual_times: np.ndarray
    is_early: np.ndarray
    first_row_indices: np.ndarray
    event_observed: np.ndarray
    reaches_failure: np.ndarray

    @property
    def is_at_risk(self) -> np.ndarray:
        """True for units that can give a false alarm, shape [unit_count]."""
        return np.logical_or.reduceat(self.is_early, self.first_row_indices)


def make_detection_targets(
    residual_times: np.ndarray, first_row_indices: np.ndarray, event_observed: np.ndarray, horizon: float
) -> DetectionTargets:
    """Returns targets under which an alarm is false if the unit then survives for more than `horizon`."""
    reaches_failure = event_observed & (np.minimum.reduceat(residual_times, first_row_indices) == 0)
    is_early = residual_times > horizon
    return DetectionTargets(residual_times, is_early, first_row_indices, event_observed, reaches_failure)


def compute_alarm_metrics(alarms: np.ndarray, targets: DetectionTargets) -> dict[str, PerUnitMetric]:
    """Scores each unit's first alarm.

    Args:
        alarms: True at rows in alarm, shape [row_count].
        targets: The ground truth.

    Returns:
        `false_alarm_rate`, over units at risk of a false alarm, censored ones included. `miss_rate`, over failed
        units that alarm or whose record reaches the failure. `lead`, the median lead time of those without a false
        alarm, where a miss counts 0. `running_alarm_rate`, over censored units.
    """
    chex.assert_equal_shape([alarms, targets.residual_times])
    lead_times = compute_lead_times(alarms, targets.residual_times, targets.first_row_indices)
    has_alarm = lead_times >= 0
    has_false_alarm = np.logical_or.reduceat(alarms & targets.is_early, targets.first_row_indices)
    is_decided = targets.event_observed & (has_alarm | targets.reaches_failure)
    return {
        "lead": PerUnitMetric("median", np.maximum(lead_times, 0), 1.0 * (is_decided & ~has_false_alarm)),
        "false_alarm_rate": PerUnitMetric("mean", 1.0 * has_false_alarm, 1.0 * targets.is_at_risk),
        "miss_rate": PerUnitMetric("mean", 1.0 * ~has_alarm, 1.0 * is_decided),
        "running_alarm_rate": PerUnitMetric("mean", 1.0 * has_alarm, 1.0 * ~targets.event_observed),
    }


def summarize_alarms(alarms: np.ndarray, targets: DetectionTargets) -> dict[str, float]:
    """Aggregates `compute_alarm_metrics`, and counts the units with each outcome."""
    metrics = compute_alarm_metrics(alarms, targets)
    lead, false_alarms, misses = metrics["lead"], metrics["false_alarm_rate"], metrics["miss_rate"]
    return {
        "lead": aggregate_metric(lead),
        "false_alarm_rate": aggregate_metric(false_alarms),
        "false_alarms": float(false_alarms.values @ false_alarms.weights),
        "misses": float(misses.values @ misses.weights),
        "undecided": float(targets.event_observed.sum() - misses.weights.sum()),
        "caught": float((1 - misses.values) @ lead.weights),
        "units_at_risk": float(false_alarms.weights.sum()),
    }


def compute_threshold_at_rate(
    scores: np.ndarray, targets: DetectionTargets, rate: float = 0.05, multiplicities: np.ndarray | int = 1
) -> float:
    """Computes the lowest threshold at which at most `rate` of the units at risk give a false alarm.

    Args:
        scores: Non-negative anomaly scores, shape [row_count]. NaN never alarms.
        targets: The ground truth.
        rate: The highest false-alarm rate allowed.
        multiplicities: How often a bootstrap sample holds each unit, shape [unit_count].

    Returns:
        The threshold, or NaN if no unit is at risk.
    """
    maxima = np.fmax(compute_unit_maxima(scores, targets.is_early, targets.first_row_indices), 0)
    maxima = np.sort(np.repeat(maxima, multiplicities * targets.is_at_risk))
    return float(maxima[-1 - int(rate * len(maxima))]) if len(maxima) else float("nan")
