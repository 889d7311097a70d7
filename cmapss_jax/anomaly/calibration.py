"""Our threshold calibration and validation on held-out units: the only use that a detector makes of failure times."""

import dataclasses
from typing import Self

import numpy as np

from cmapss_jax.anomaly import statistics
from cmapss_jax.anomaly.nominal import NominalData
from cmapss_jax.anomaly.thresholds import compute_conformal_threshold, compute_secondary_threshold
from cmapss_jax.configs.anomaly import DetectorConfig
from cmapss_jax.data.fleet import Fleet
from cmapss_jax.errors import logger
from cmapss_jax.metrics.detection import DetectionTargets, compute_lead_times, compute_unit_maxima, summarize_alarms
from cmapss_jax.preprocess.labels import BENCHMARK_RUL_CAP, compute_residual_times, compute_time_scale

type ArraysByStatistic = dict[str, np.ndarray]

_MIN_FAILURE_COUNT = 3  # with fewer, failures are inferred from the readings
_MIN_AT_RISK_UNIT_COUNT = 5
_NORMAL_DEGRADATION_FRACTION = 0.25  # if more censored units than this degrade, degradation is normal in service
_SAME_DURATION_FRACTION = 0.5  # if more records than this end at one age, they are administratively censored
_MIN_GAIN_STANDARD_ERRORS = 2.0
_PRIMARY_CANDIDATES = (statistics.FAILURE_PROXIMITY, statistics.TREND, statistics.EVENTS, statistics.DRIFT)
_PRESCALED_STATISTICS = (statistics.COUNTER, *statistics.DATA_FAULTS)  # already divided by per-sensor thresholds
_MIN_START_UNIT_COUNT = 20  # fewer units cannot estimate the variation of initial states
_DISABLED_THRESHOLD = 1e30
_MAX_RELIABLE_FALSE_ALARM_RATE = 0.5
_MIN_RELIABLE_DETECTION_RATE = 1 / 3


@dataclasses.dataclass(frozen=True)
class DetectionLabels:
    """The observed or inferred outcomes of the training units.

    Attributes:
        fleet: The training units.
        time_scale: The fleet's lifetimes relative to the benchmark's.
        horizon: An alarm at a larger RUL is false.
        is_early: True at rows far from failure, where an alarm is false, shape [row_count].
        ends_near_failure: True for units whose record ends near a failure, shape [unit_count].
        has_inferred_failures: Whether `ends_near_failure` was inferred from the readings.
        lacks_early_rows: Whether too few units were observed far from failure, so `is_early` includes nominal rows.
    """

    fleet: Fleet
    time_scale: float
    horizon: float
    is_early: np.ndarray
    ends_near_failure: np.ndarray
    has_inferred_failures: bool
    lacks_early_rows: bool

    @property
    def is_at_risk(self) -> np.ndarray:
        """True for units that can give a false alarm, shape [unit_count]."""
        return np.logical_or.reduceat(self.is_early, self.fleet.first_rows)

    def select_units(self, row_mask: np.ndarray) -> Self:
        """Keeps the labels of the units whose rows are in `row_mask`, and clears the rest."""
        ends_near_failure = self.ends_near_failure & row_mask[self.fleet.first_rows]
        return dataclasses.replace(self, is_early=self.is_early & row_mask, ends_near_failure=ends_near_failure)

    def compute_early_maxima(self, scores: np.ndarray) -> np.ndarray:
        """Computes each unit's highest score far from failure, or 0, shape [unit_count]."""
        return compute_unit_maxima(scores, self.is_early, self.fleet.first_rows)


def make_detection_labels(data: NominalData, config: DetectorConfig) -> DetectionLabels:
    """Labels the rows at which an alarm would be false, and the records that end near failure.

    With too few observed failures, a record that ends degraded is assumed to end near failure, and every other record
    to be nominal throughout.

    Args:
        data: The preprocessed training fleet.
        config: Sets the warning horizon.

    Returns:
        The labels of every training unit.
    """
    fleet = data.fleet
    has_failed = fleet.event_observed
    has_inferred_failures = bool(has_failed.sum() < _MIN_FAILURE_COUNT)
    if has_inferred_failures:
        has_failed = has_failed | (data.has_degraded & ~_is_degradation_normal(fleet, data.has_degraded))
    if has_inferred_failures and has_failed.mean() <= 0.5:
        median_life = 2 * np.median(fleet.durations)  # censored units live well beyond their observed durations
    else:
        median_life = np.median(fleet.durations[has_failed])
    time_scale = compute_time_scale(float(median_life))
    horizon = config.warning_horizon or BENCHMARK_RUL_CAP * time_scale

    # Censored units are credited with an extrapolated RUL; otherwise a young fleet has no late rows to calibrate on.
    extrapolated_rul = np.where(fleet.event_observed, 0, data.estimate_final_rul())
    is_early = compute_residual_times(fleet) + extrapolated_rul[fleet.unit_index] > horizon
    if has_inferred_failures:
        is_early |= ~has_failed[fleet.unit_index]
    lacks_early_rows = len(np.unique(fleet.unit_index[is_early])) < _MIN_AT_RISK_UNIT_COUNT
    if lacks_early_rows:
        is_early |= data.is_nominal
    ends_near_failure = has_failed & (np.nan_to_num(fleet.life_left) <= horizon / 4)
    return DetectionLabels(
        fleet, time_scale, horizon, is_early, ends_near_failure, has_inferred_failures, lacks_early_rows
    )


def _is_degradation_normal(fleet: Fleet, has_degraded: np.ndarray) -> np.bool_:
    _, duration_counts = np.unique(fleet.durations, return_counts=True)
    is_known_censored = fleet.has_outcomes or duration_counts.max() > _SAME_DURATION_FRACTION * len(fleet.units)
    return is_known_censored & (has_degraded.mean() > _NORMAL_DEGRADATION_FRACTION)


def compute_statistic_maxima(
    values: ArraysByStatistic, null_values: ArraysByStatistic, labels: DetectionLabels
) -> ArraysByStatistic:
    """Computes each unit's highest value of each statistic far from failure, shape [unit_count].

    A contrast statistic is raised to its maximum in `null_values`, a whole record of pure noise, so that noise alone
    does not exceed the threshold in later rows.
    """
    fleet = labels.fleet
    maxima = {name: labels.compute_early_maxima(statistic) for name, statistic in values.items()}
    has_late_rows = ~labels.is_early[fleet.last_rows]
    for name in statistics.CONTRAST_STATISTICS:
        if name in maxima:
            null_maxima = np.maximum.reduceat(null_values[name], fleet.first_rows)
            maxima[name] = np.maximum(maxima[name], null_maxima * has_late_rows)
    return maxima


def select_primary_statistic(
    values: ArraysByStatistic, maxima: ArraysByStatistic, labels: DetectionLabels, rate: float
) -> str:
    """Selects the statistic that gets the false-alarm `rate`: the first candidate, unless one is clearly better."""
    if labels.ends_near_failure.sum() < _MIN_FAILURE_COUNT:
        return statistics.TREND if statistics.TREND in values else statistics.EVENTS
    residual_times = compute_residual_times(labels.fleet)

    def compute_utilities(name: str) -> np.ndarray:
        exceeds = values[name] > compute_conformal_threshold(maxima[name][labels.is_at_risk], rate)
        lead_times = compute_lead_times(exceeds, residual_times, labels.fleet.first_rows)[labels.ends_near_failure]
        is_timely = (lead_times >= 0) & (lead_times <= labels.horizon)
        return is_timely * (1 + lead_times / labels.horizon)  # a detection is worth as much as the longest lead time

    primary, *alternatives = (name for name in _PRIMARY_CANDIDATES if name in values)
    for alternative in alternatives:
        gains = compute_utilities(alternative) - compute_utilities(primary)
        if gains.mean() > _MIN_GAIN_STANDARD_ERRORS * gains.std() / np.sqrt(len(gains)):
            primary = alternative
    return primary


def fit_thresholds(maxima: ArraysByStatistic, primary_statistic: str, rate: float) -> dict[str, float]:
    """Fits a threshold to each statistic's `maxima` [unit_count], so that the joint false-alarm rate is `rate`."""
    thresholds = {}
    for name, unit_maxima in maxima.items():
        if name == primary_statistic:
            thresholds[name] = compute_conformal_threshold(unit_maxima, rate)
        elif name in statistics.START_STATISTICS and len(unit_maxima) < _MIN_START_UNIT_COUNT:
            thresholds[name] = _DISABLED_THRESHOLD
        elif name not in _PRESCALED_STATISTICS:
            thresholds[name] = compute_secondary_threshold(unit_maxima)
    # The secondary statistics add a few false alarms, which a common multiplier offsets.
    joint_maxima = np.max([maxima[name] / threshold for name, threshold in thresholds.items()], axis=0)
    multiplier = max(1, compute_conformal_threshold(joint_maxima, max(rate, 1 / (len(joint_maxima) + 1))))
    return {name: multiplier * thresholds[name] if name in thresholds else 1.0 for name in maxima}


def combine_statistics(values: ArraysByStatistic, thresholds: dict[str, float]) -> np.ndarray:
    """Computes the anomaly score: the largest ratio of a statistic to its threshold, over those in `thresholds`."""
    scores = np.zeros_like(next(iter(values.values())), np.float32)
    for name, threshold in thresholds.items():
        np.maximum(scores, values[name] / np.float32(threshold), out=scores)
    return scores


def cross_validate_alarms(
    values: ArraysByStatistic,
    maxima: ArraysByStatistic,
    labels: DetectionLabels,
    fold_indices: np.ndarray,
    primary_statistic: str,
    rate: float,
) -> np.ndarray:
    """Returns True at the rows that exceed thresholds fitted without their fold. `fold_indices` is per row."""
    unit_folds = fold_indices[labels.fleet.first_rows]
    alarms = np.zeros(len(fold_indices), bool)
    for fold in np.unique(unit_folds):
        is_calibration = labels.is_at_risk & (unit_folds != fold)
        if is_calibration.any():
            fold_maxima = {name: unit_maxima[is_calibration] for name, unit_maxima in maxima.items()}
            thresholds = fit_thresholds(fold_maxima, primary_statistic, rate)
            alarms |= (fold_indices == fold) & (combine_statistics(values, thresholds) > 1)
    return alarms


def compute_validation_metrics(alarms: np.ndarray, labels: DetectionLabels, rate: float) -> dict[str, float]:
    """Scores held-out `alarms`, shape [row_count], for `Detector.held_out`, and logs any reliability warning."""
    fleet, ends_near_failure = labels.fleet, labels.ends_near_failure
    reaches_failure = ends_near_failure & (np.nan_to_num(fleet.life_left) == 0)
    residual_times = compute_residual_times(fleet)
    targets = DetectionTargets(residual_times, labels.is_early, fleet.first_rows, ends_near_failure, reaches_failure)
    summary = summarize_alarms(alarms, targets)
    metrics = {
        "warning_horizon": float(labels.horizon),
        "false_alarm_rate": float(rate),
        "units_far_from_failure": summary["units_at_risk"],
        "false_alarms": summary["false_alarms"],
        "failures": float(ends_near_failure.sum()),
        "failures_assumed": float(labels.has_inferred_failures),
        "seen_only_late": float(labels.lacks_early_rows),
        "caught": summary["caught"],
        "misses": summary["misses"],
        "lead": float(np.nan_to_num(summary["lead"])),
    }
    for message in _format_warnings(metrics):
        logger.warning(message)
    return metrics


def format_validation_summary(metrics: dict[str, float]) -> list[str]:
    """Formats the result of `compute_validation_metrics`, warnings first. A run without metrics gives no lines."""
    if "false_alarms" not in metrics:
        return []
    lines = _format_warnings(metrics)
    lines.append(
        f"On held-out training units, {metrics['false_alarms']:,.0f} of {metrics['units_far_from_failure']:,.0f} gave "
        f"a false alarm: at a RUL above {metrics['warning_horizon']:g} cycles, or while they appeared nominal."
    )
    if metrics["failures"]:
        events = "records that end degraded" if metrics["failures_assumed"] else "failures"
        lead_time = f" The median lead time was {metrics['lead']:.4g} cycles." if metrics["lead"] else ""
        lines.append(
            f"It detected {metrics['caught']:,.0f} of {metrics['failures']:,.0f} {events} in time, and missed "
            f"{metrics['misses']:,.0f}.{lead_time}"
        )
    return lines


def _format_warnings(metrics: dict[str, float]) -> list[str]:
    unit_count, failure_count = metrics["units_far_from_failure"], metrics["failures"]
    rate = metrics["false_alarm_rate"]
    messages = []
    if metrics["false_alarms"] > _MAX_RELIABLE_FALSE_ALARM_RATE * unit_count:
        messages.append("Do not rely on this detector: it gives a false alarm on most units.")
    elif failure_count >= _MIN_FAILURE_COUNT and metrics["caught"] < _MIN_RELIABLE_DETECTION_RATE * failure_count:
        messages.append(
            "Do not rely on this detector: it misses most failures. The sensors may carry no precursor of failure, or "
            "there may be too few units."
        )
    if metrics["seen_only_late"]:
        messages.append(
            f"Fewer than {_MIN_AT_RISK_UNIT_COUNT} training units were observed at a RUL above "
            f"{metrics['warning_horizon']:g} cycles, so the first rows of the records were assumed nominal. If those "
            "were already degraded, healthy units will alarm: add longer records."
        )
    if failure_count < _MIN_FAILURE_COUNT:
        messages.append(
            f"Fewer than {_MIN_FAILURE_COUNT} training units fail or degrade, so the detection of failures is "
            "untested. The detector flags units that depart from the training fleet."
        )
    elif metrics["failures_assumed"]:
        messages.append(
            f"Fewer than {_MIN_FAILURE_COUNT} failures are observed, so the {failure_count:,.0f} records that end "
            "degraded were assumed to end near failure. If they did not, give the outcomes with --failed_column."
        )
    if rate * (unit_count + 1) < 1:
        messages.append(
            f"{unit_count:.0f} units can calibrate a false-alarm rate of {1 / (unit_count + 1):.1%}, not {rate:.1%}, "
            "so the threshold is extrapolated with a margin and alarms come later."
        )
    return messages
