"""Our detection statistics. Each is non-negative, and the anomaly score is the largest ratio to its threshold."""

import dataclasses
from typing import NamedTuple, Self

import numpy as np

from cmapss_jax.anomaly.ensemble import NominalEnsemble
from cmapss_jax.anomaly.failure_proximity import FailureProximityRegressor
from cmapss_jax.anomaly.filters import EXPANDING, MIN_LOG_DECAY, FilterBank
from cmapss_jax.anomaly.thresholds import compute_secondary_threshold
from cmapss_jax.data.fleet import Fleet
from cmapss_jax.metrics.detection import compute_unit_maxima
from cmapss_jax.preprocess import causal
from cmapss_jax.preprocess.scaling import Readings

FAILURE_PROXIMITY = "outlook"  # proximity in time to the end of the degradation path
TREND = "trend"  # rate of change within the degradation subspace
DRIFT = "drift"  # displacement within that subspace
JUMP = "jump"  # a step in one sensor, outside that subspace
START_STATE = "start_state"  # latent distance of the unit's first rows
START_ERROR = "start_error"  # reconstruction error of those rows
EVENTS = "events"  # total activity of all counters and flags
COUNTER = "counter"  # activity of one counter, relative to its nominal maximum
STUCK = "stuck"  # a run of identical readings
OUT_OF_RANGE = "out_of_range"  # a reading far outside the training range

CONTRAST_STATISTICS = (TREND, DRIFT, JUMP)
START_STATISTICS = (START_STATE, START_ERROR)
DATA_FAULTS = (STUCK, OUT_OF_RANGE)
_OUT_OF_RANGE_SCORE = 2.0
_STUCK_NLL = 20.0  # nats: a run of repeats that occurs at random about once in 500 million rows
_MAX_CONSTANT_FRACTION = 0.25  # of a record; a sensor with longer nominal runs would exceed any threshold in time


@dataclasses.dataclass(frozen=True)
class Counters:
    """Counters and flags: columns that are mostly constant, so that each change is an event.

    Attributes:
        sensor_indices: Indices into the scaler's sensors, shape [counter_count].
        median_change: Median nonzero absolute change, in the column's physical unit, shape [counter_count].
        event_nll: Negative log of the fraction of rows with a change, shape [counter_count].
        time_constant: Decay time of the activity, in cycles.
        thresholds: The activity at which one counter alone raises an alarm, shape [counter_count].
    """

    sensor_indices: np.ndarray
    median_change: np.ndarray
    event_nll: np.ndarray
    time_constant: float
    thresholds: np.ndarray

    @classmethod
    def fit(cls, readings: Readings, sensor_indices: np.ndarray, time_constant: float, is_early: np.ndarray) -> Self:
        """Fits the counters at `sensor_indices`. `is_early` marks the rows far from failure."""
        changes = np.abs(_compute_changes(readings, sensor_indices))
        event_nll = np.log((len(changes) + 1) / (np.count_nonzero(changes, axis=0) + 1))
        median_change = np.array([np.median(column[column > 0]) if column.any() else 1.0 for column in changes.T])
        counters = cls(sensor_indices, median_change, event_nll, time_constant, np.ones(len(sensor_indices)))
        activity = np.abs(counters.compute_activity(readings))
        maxima = compute_unit_maxima(activity, is_early[:, None], readings.fleet.first_rows)
        # A column that is constant far from failure gets the minimum threshold, so that any change raises an alarm.
        thresholds = np.array([max(compute_secondary_threshold(column), 1.01 * column.max()) for column in maxima.T])
        return dataclasses.replace(counters, thresholds=thresholds)

    def compute_activity(self, readings: Readings) -> np.ndarray:
        """Computes exponentially decaying sums of events, weighted by rarity and size, [row_count, counter_count].

        The sum is negated where the recent changes are mostly decreases.
        """
        fleet = readings.fleet
        changes = _compute_changes(readings, self.sensor_indices)
        events = (changes != 0) * self.event_nll + np.log1p(np.abs(changes) / self.median_change)
        elapsed_cycles = fleet.cycles - causal.shift_within_units(fleet, fleet.cycles, 0)
        decay = np.exp(np.clip(-elapsed_cycles / self.time_constant, MIN_LOG_DECAY, 0))[:, None]
        terms = np.hstack([events, events * np.sign(changes)])
        means, weight_sums = causal.apply_filter_bank(fleet, terms, np.ones_like(decay), decay, np.arange(len(decay)))
        magnitude, signed_sum = np.split((means * weight_sums)[:, 0].astype(np.float32), 2, axis=1)
        # A flag that was set and then cleared leaves signed_sum slightly negative, and still counts as an increase.
        return np.where(signed_sum < -magnitude / 2, -magnitude, magnitude)


def _compute_changes(readings: Readings, sensor_indices: np.ndarray) -> np.ndarray:
    """Returns each raw reading minus the unit's previous valid one, or 0 if either is missing."""
    fleet = readings.fleet
    changes = np.zeros((len(fleet.cycles), len(sensor_indices)))
    for counter_index, sensor_index in enumerate(sensor_indices):
        column = fleet.get_sensor(readings.names[sensor_index])
        is_valid = np.isfinite(column)
        previous_indices = causal.shift_within_units(fleet, causal.find_latest_rows(fleet, is_valid), -1)
        changes[:, counter_index] = np.where(is_valid & (previous_indices >= 0), column - column[previous_indices], 0)
    return changes


def _count_repeats(fleet: Fleet, sensor_name: str) -> np.ndarray:
    return causal.compute_run_lengths(fleet.is_repeated(fleet.get_sensor(sensor_name)))


def fit_stuck_threshold(fleet: Fleet, sensor_name: str, is_early: np.ndarray) -> float:
    """Fits the run of repeats that exceeds both random runs and a quantized sensor's runs in the `is_early` rows."""
    repeat_counts = _count_repeats(fleet, sensor_name)
    repeat_probability = np.clip(np.mean(repeat_counts[is_early] > 0), 0.01, 0.999)
    geometric_threshold = _STUCK_NLL / -np.log(repeat_probability)
    empirical_threshold = 2 * np.quantile(compute_unit_maxima(repeat_counts, is_early, fleet.first_rows), 0.98)
    if empirical_threshold > _MAX_CONSTANT_FRACTION * np.median(fleet.lengths):
        return np.inf
    return float(max(geometric_threshold, empirical_threshold))


def impute_out_of_range(readings: Readings) -> np.ndarray:
    """Returns the z-scores with each out-of-range reading replaced by the unit's last reading in range."""
    if not readings.is_out_of_range.any():
        return readings.values
    z_scores = np.where(readings.is_out_of_range, np.nan, readings.values)
    for sensor_index in np.flatnonzero(readings.is_out_of_range.any(axis=0)):
        z_scores[:, sensor_index] = causal.fill_forward(readings.fleet, z_scores[:, sensor_index])
    return z_scores


class StatisticValues(NamedTuple):
    """The statistics at every row of a fleet, and the intermediate values that attribution needs."""

    values: dict[str, np.ndarray]  # [row_count] for each statistic
    stds: dict[str, np.ndarray]  # [row_count] over ensemble members, for the statistics that have members
    running_means: np.ndarray  # [row_count, 4, sensor_count]
    activity: np.ndarray  # [row_count, counter_count]
    stuck_sensor_indices: np.ndarray  # [row_count]


@dataclasses.dataclass(frozen=True)
class DetectionStatistics:
    """The fitted components that map readings to statistics. A component is None if the fleet has no data for it."""

    filter_bank: FilterBank
    nominal_ensemble: NominalEnsemble | None
    proximity_regressor: FailureProximityRegressor | None
    counters: Counters | None
    initial_row_range: tuple[int, int]  # the start statistics use at least [0] and at most [1] rows
    stuck_thresholds: np.ndarray  # [sensor_count] repeat counts; infinite disables the check
    has_range_statistic: bool  # out-of-range readings go to OUT_OF_RANGE and stay out of the running means

    def compute_values(self, readings: Readings, fold_indices: np.ndarray | None = None) -> StatisticValues:
        """Computes the statistics at every row. With `fold_indices`, each row uses only that ensemble member."""
        fleet, ensemble = readings.fleet, self.nominal_ensemble
        z_scores = impute_out_of_range(readings) if self.has_range_statistic else readings.values
        running_means = self.filter_bank.compute_running_means(fleet, self.filter_bank.scale_inputs(z_scores))
        values: dict[str, np.ndarray] = {}
        stds: dict[str, np.ndarray] = {}
        if self.proximity_regressor:
            proximity = self.proximity_regressor.predict_proximity(fleet, running_means, fold_indices)
            values[FAILURE_PROXIMITY], stds[FAILURE_PROXIMITY] = proximity
        if ensemble:
            contrast_means, contrast_stds = ensemble.score_contrasts(self.filter_bank, running_means, fold_indices)
            values.update(zip(CONTRAST_STATISTICS, contrast_means.T))
            stds.update(zip(CONTRAST_STATISTICS, contrast_stds.T))
            values.update(zip(START_STATISTICS, self._score_initial_rows(ensemble, fleet, running_means, fold_indices)))
        activity = np.zeros((len(running_means), 0), np.float32)
        if self.counters:
            activity = self.counters.compute_activity(readings)
            values[EVENTS] = np.abs(activity).sum(axis=1)
            values[COUNTER] = np.max(np.abs(activity) / self.counters.thresholds, axis=1)
        values[STUCK], stuck_sensor_indices = self._score_stuck_sensors(readings)
        if self.has_range_statistic:
            values[OUT_OF_RANGE] = np.where(readings.is_out_of_range.any(axis=1), _OUT_OF_RANGE_SCORE, 0)
        return StatisticValues(values, stds, running_means, activity, stuck_sensor_indices)

    def compute_contributions(
        self, readings: Readings, result: StatisticValues, row_indices: np.ndarray, is_highest: dict[str, np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Attributes the highest statistic at each of `row_indices` to sensors.

        Args:
            readings: The preprocessed fleet.
            result: The result of `compute_values(readings)`.
            row_indices: The rows to attribute, shape [row_count].
            is_highest: For each statistic, True where it is the highest, shape [row_count].

        Returns:
            The signed sensor contributions and the drift that identifies the fault mode, each of shape
            [row_count, sensor_count]. Counters and data faults have no mode, so their drift is 0.
        """

        def find_rows(*names: str) -> np.ndarray:
            return np.flatnonzero(np.any([is_highest[name] for name in names if name in is_highest], axis=0))

        bank, counters = self.filter_bank, self.counters
        contrasts = bank.compute_contrasts(result.running_means[row_indices])
        contributions = bank.scale_contributions(contrasts.drift)
        drifts = contrasts.drift / bank.between_unit_std

        selected = find_rows(TREND)
        contributions[selected] = bank.scale_contributions(contrasts.trend[selected])
        selected = find_rows(JUMP)
        contributions[selected] = contrasts.jump[selected]
        selected = find_rows(*START_STATISTICS)
        contributions[selected] = bank.scale_contributions(contrasts.level[selected])
        drifts[selected] = contrasts.level[selected] / bank.between_unit_std
        selected = find_rows(OUT_OF_RANGE)
        range_indices = row_indices[selected]
        contributions[selected] = readings.values[range_indices] * readings.is_out_of_range[range_indices]
        if counters:
            contributions[find_rows(EVENTS, COUNTER)] = 0
            selected = find_rows(EVENTS)
            contributions[np.ix_(selected, counters.sensor_indices)] = result.activity[row_indices[selected]]
            selected = find_rows(COUNTER)
            relative_activity = result.activity[row_indices[selected]] / counters.thresholds
            contributions[np.ix_(selected, counters.sensor_indices)] = relative_activity
        drifts[find_rows(EVENTS, COUNTER, *DATA_FAULTS)] = 0
        return contributions, drifts

    def _score_initial_rows(
        self, ensemble: NominalEnsemble, fleet: Fleet, running_means: np.ndarray, fold_indices: np.ndarray | None
    ) -> np.ndarray:
        """Scores the mean of each unit's first rows, shape [2, row_count]. Later rows repeat the last result."""
        min_row_count, max_row_count = self.initial_row_range
        is_initial = fleet.time_index < max_row_count
        row_counts = fleet.time_index[is_initial] + 1
        initial_folds = None if fold_indices is None else fold_indices[is_initial]
        latent_nll, errors = ensemble.score_inputs(running_means[is_initial, EXPANDING], initial_folds)
        errors = errors * row_counts  # the noise variance of a mean is inversely proportional to its row count
        scores = np.sqrt([latent_nll, errors]).astype(np.float32) * (row_counts >= min_row_count)
        return scores[:, np.cumsum(is_initial) - 1]

    def _score_stuck_sensors(self, readings: Readings) -> tuple[np.ndarray, np.ndarray]:
        """Returns for each row the highest ratio of a sensor's repeat count to its threshold, and the sensor index."""
        max_ratios = np.zeros(len(readings.fleet.cycles), np.float32)
        sensor_indices = np.zeros(len(max_ratios), int)
        for sensor_index in np.flatnonzero(np.isfinite(self.stuck_thresholds)):
            repeat_counts = _count_repeats(readings.fleet, readings.names[sensor_index]).astype(np.float32)
            ratios = repeat_counts / float(self.stuck_thresholds[sensor_index])
            sensor_indices[ratios > max_ratios] = sensor_index
            np.maximum(max_ratios, ratios, out=max_ratios)
        return max_ratios, sensor_indices
