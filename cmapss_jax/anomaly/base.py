"""The interface of a detector."""

import abc
import dataclasses
import functools
from typing import ClassVar, NamedTuple

import numpy as np

from cmapss_jax.anomaly.calibration import format_validation_summary
from cmapss_jax.anomaly.diagnosis import FaultModes
from cmapss_jax.anomaly.thresholds import compute_p_values
from cmapss_jax.models.base import Model
from cmapss_jax.preprocess import causal
from cmapss_jax.preprocess.labels import BENCHMARK_RUL_CAP
from cmapss_jax.preprocess.scaling import Readings


class Verdict(NamedTuple):
    """The detection result at some rows. Each array has shape [row_count], except `drift`.

    Attributes:
        score: The non-negative anomaly score.
        alarm: True at rows in alarm.
        first_alarm_row: Index of the fleet's row at which the alarm began, or -1.
        max_score: The unit's highest score so far, which gives the p-value.
        sensors: Attribution labels, such as "T50 up".
        drift: What `Detector.modes` classifies, shape [row_count, sensor_count]. Zeros give no mode.
        score_std: Standard deviation of the score over ensemble members.
    """

    score: np.ndarray
    alarm: np.ndarray
    first_alarm_row: np.ndarray
    max_score: np.ndarray | None = None
    sensors: np.ndarray | None = None
    drift: np.ndarray | None = None
    score_std: np.ndarray | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Detector(Model):
    """A model that gives anomaly scores and alarms. A subclass implements the fitting stages and `judge`.

    Attributes:
        threshold: A higher score raises an alarm.
        time_scale: The fleet's lifetimes relative to the benchmark's. It multiplies the default warning horizon.
        modes: The fault modes of the training units.
        calibration_scores: Highest score of each held-out unit while far from failure, shape [unit_count].
    """

    kind: ClassVar[str] = "detector"

    threshold: float
    time_scale: float = 1.0
    modes: FaultModes = dataclasses.field(default_factory=FaultModes.make_empty)
    calibration_scores: np.ndarray = dataclasses.field(default_factory=functools.partial(np.zeros, 0))

    @abc.abstractmethod
    def judge(self, readings: Readings, rows: np.ndarray) -> Verdict:
        """Scores rows causally: each from its own unit's history alone.

        Args:
            readings: The preprocessed fleet.
            rows: Indices of the rows to score, shape [row_count].

        Returns:
            The scores and alarms at `rows`.
        """

    @property
    def warning_horizon(self) -> float:
        """The RUL above which an alarm is false."""
        return getattr(self.config, "warning_horizon", None) or BENCHMARK_RUL_CAP * self.time_scale

    def encode_rows(self, readings: Readings) -> np.ndarray | None:
        """Returns the latent means, shape [row_count, latent_size], or None if the detector has no latent space."""
        return None

    def quality(self) -> list[str]:
        """Formats the validation metrics as sentences."""
        return format_validation_summary(self.held_out)

    def find_out_of_distribution_rows(self, readings: Readings) -> np.ndarray:
        """Marks rows in an unseen regime, or out of range since the unit's start. A later departure is an alarm."""
        is_out_of_range = np.asarray(readings.is_out_of_range.any(axis=1))
        in_range_counts = causal.count_cumulative(readings.fleet, ~is_out_of_range)
        return readings.is_unseen_regime | (is_out_of_range & (in_range_counts <= 1))

    def find_missing_sensors(self, readings: Readings, row_indices: np.ndarray) -> np.ndarray:
        """Marks long-missing sensors, shape [row_count, sensor_count]. A stuck sensor raises an alarm instead."""
        return readings.is_stale[row_indices] & readings.is_imputed[row_indices]

    def assess(self, readings: Readings, rows: np.ndarray, is_out_of_distribution: np.ndarray) -> dict[str, np.ndarray]:
        """Computes the columns of `detect`.

        Args:
            readings: The preprocessed fleet.
            rows: Indices of the rows to score, shape [row_count].
            is_out_of_distribution: True at rows that get NaN scores and no fault mode, shape [row_count].

        Returns:
            An array of shape [row_count] for each column.
        """
        result = self.judge(readings, rows)
        onset_indices, alarm = result.first_alarm_row, result.alarm

        def mask_scores(values: np.ndarray | None) -> np.ndarray:
            return np.where(is_out_of_distribution, np.nan, np.nan if values is None else values.astype(float))

        p_values = None
        if result.max_score is not None and len(self.calibration_scores):
            p_values = compute_p_values(self.calibration_scores, result.max_score)
        drifts = np.zeros((len(rows), len(self.scaler.names))) if result.drift is None else result.drift
        fault_modes = np.full(len(rows), "", object)
        fault_modes[alarm] = self.modes.classify(drifts[alarm] * ~is_out_of_distribution[alarm, None])
        return {
            "score": mask_scores(result.score),
            "threshold": np.full(len(rows), self.threshold),
            "alarm": alarm.astype(int),
            "first_alarm_cycle": np.where(onset_indices >= 0, readings.fleet.cycles[onset_indices], np.nan),
            "sensors": np.full(len(rows), "", object) if result.sensors is None else result.sensors,
            "fault_mode": fault_modes,
            "p_value": mask_scores(p_values),
            "score_spread": mask_scores(result.score_std),
        }
