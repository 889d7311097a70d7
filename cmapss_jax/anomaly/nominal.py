"""Our selection and scaling of nominal training data. It uses the readings alone, never the failure times."""

import dataclasses

import numpy as np

from cmapss_jax.anomaly import failure_proximity
from cmapss_jax.anomaly.filters import SHORT, FilterBank, fit_filter_bank
from cmapss_jax.anomaly.statistics import impute_out_of_range
from cmapss_jax.configs.anomaly import DetectorConfig
from cmapss_jax.data.fleet import Fleet
from cmapss_jax.errors import format_names, logger
from cmapss_jax.preprocess.scaling import Readings, Scaler, fit_scaler

FOLD_COUNT = 4
_NOMINAL_FRACTION = 0.15  # of the median record duration
_PROXIMITY_HORIZON_FRACTION = 0.7  # of the median record duration
_MIN_NOISE_STD = 0.2  # as a z-score, so that small fluctuations of a smooth sensor are not significant
_OUTLIER_START_MULTIPLIER = 2.0  # times the upper quartile of the distance from the median initial state
_MAX_INITIAL_PROGRESS = 0.5


@dataclasses.dataclass(frozen=True)
class NominalData:
    """A training fleet, preprocessed for a detector, with its nominal rows marked."""

    scaler: Scaler
    filter_bank: FilterBank
    readings: Readings
    nominal_span: int  # how many of a new unit's first rows are nominal
    is_nominal: np.ndarray  # [row_count]
    inputs: np.ndarray  # [row_count, sensor_count]
    running_means: np.ndarray  # [row_count, 4, sensor_count]
    initial_states: np.ndarray  # [unit_count, sensor_count] mean inputs over each unit's first rows
    progress: np.ndarray | None = None  # [row_count] along the degradation path, if there is one

    @property
    def fleet(self) -> Fleet:
        return self.readings.fleet

    @property
    def fold_indices(self) -> np.ndarray:
        """The fold of each row's unit. Units are assigned round-robin, those with nominal rows first."""
        has_nominal_rows = self.is_nominal[self.fleet.first_rows]
        unit_ranks = np.argsort(np.argsort(~has_nominal_rows, kind="stable"))
        return unit_ranks[self.fleet.unit_index] % FOLD_COUNT

    @property
    def proximity_horizon(self) -> float:
        """The number of cycles over which the failure-proximity target rises from 0 to 1."""
        return _PROXIMITY_HORIZON_FRACTION * _compute_median_duration(self.fleet)

    @property
    def has_degraded(self) -> np.ndarray:
        """True for units whose readings have clearly changed by their last row, shape [unit_count]."""
        return failure_proximity.has_degraded(self.initial_states, self.running_means[self.fleet.last_rows, SHORT])

    def estimate_final_rul(self) -> np.ndarray:
        """Extrapolates each unit's RUL from its progress, shape [unit_count]. It is 0 without a degradation path."""
        if self.progress is None:
            return np.zeros(len(self.fleet.units))
        return failure_proximity.estimate_final_rul(self.fleet, self.progress, self.proximity_horizon)

    def sample_null_readings(self, rng: np.random.Generator) -> Readings:
        """Bootstraps each unit's first rows to its full length, which gives noise without degradation."""
        fleet = self.fleet
        candidate_counts = np.minimum(fleet.lengths, self.nominal_span)[fleet.unit_index]
        row_indices = fleet.first_rows[fleet.unit_index] + rng.integers(candidate_counts)
        return dataclasses.replace(self.readings, values=self.readings.values[row_indices])


def fit_nominal_data(fleet: Fleet, config: DetectorConfig) -> NominalData:
    """Preprocesses a training fleet for the multi-statistic detector.

    Args:
        fleet: The training units.
        config: Sets the nominal span and the correction for operating settings.

    Returns:
        The preprocessed fleet, without the units that are abnormal from their first rows.
    """
    nominal_span = _compute_nominal_span(fleet, config)
    data = _preprocess_units(fleet, config, nominal_span)
    is_abnormal = _find_abnormal_starts(data)
    if not is_abnormal.any() or np.sum(~is_abnormal) <= FOLD_COUNT:
        return data
    logger.warning(
        f"{fleet.source}: {is_abnormal.sum():,} units are abnormal in their first {nominal_span} rows and are excluded "
        f"from the detector's training data: {format_names(fleet.units[is_abnormal])}."
    )
    return _preprocess_units(fleet.take_units(~is_abnormal), config, nominal_span)


def fit_paper_nominal_data(fleet: Fleet, config: DetectorConfig) -> NominalData:
    """Preprocesses a training fleet for the paper's detector, which keeps every unit and sensor (Example 1)."""
    nominal_span = _compute_nominal_span(fleet, config)
    is_nominal = _find_nominal_rows(fleet, nominal_span)
    scaler = fit_scaler(fleet.take_rows(is_nominal), fleet.sensor_names, config.regime_scaling, keep_out_of_range=True)
    readings = scaler.apply(fleet)
    # Only a coarsely quantized sensor has noise_std above 1. The square scales one of its steps to about 1.
    noise_scale = np.maximum(scaler.noise_std**2, 1)
    return _filter_inputs(scaler, readings, readings.values, noise_scale, nominal_span, is_nominal)


def _preprocess_units(fleet: Fleet, config: DetectorConfig, nominal_span: int) -> NominalData:
    is_nominal = _find_nominal_rows(fleet, nominal_span)
    scaler = fit_scaler(fleet, use_settings=config.regime_scaling, keep_out_of_range=True, nominal_mask=is_nominal)
    readings = scaler.apply(fleet)
    # Counters have separate statistics. An infinite scale removes them from the inputs.
    noise_scale = np.where(scaler.is_counter, np.inf, np.maximum(scaler.noise_std, _MIN_NOISE_STD))
    data = _filter_inputs(scaler, readings, impute_out_of_range(readings), noise_scale, nominal_span, is_nominal)
    progress = failure_proximity.estimate_progress(fleet, data.running_means[:, SHORT], data.initial_states)
    return dataclasses.replace(data, progress=progress)


def _filter_inputs(
    scaler: Scaler, readings: Readings, z_scores: np.ndarray, noise_scale: np.ndarray, span: int, is_nominal: np.ndarray
) -> NominalData:
    fleet, noise_scale = readings.fleet, noise_scale.astype(np.float32)
    inputs = np.divide(z_scores, noise_scale, order="C")
    filter_bank = fit_filter_bank(fleet.cycle_step, span, noise_scale, _compute_unit_means(fleet, inputs, is_nominal))
    running_means = filter_bank.compute_running_means(fleet, inputs)
    initial_states = _compute_unit_means(fleet, inputs, fleet.time_index < span)
    return NominalData(scaler, filter_bank, readings, span, is_nominal, inputs, running_means, initial_states)


def _compute_median_duration(fleet: Fleet) -> float:
    return float(np.median(fleet.cycles[fleet.last_rows] - fleet.cycles[fleet.first_rows])) + fleet.cycle_step


def _compute_nominal_span(fleet: Fleet, config: DetectorConfig) -> int:
    default_span = max(2, round(_NOMINAL_FRACTION * _compute_median_duration(fleet) / fleet.cycle_step))
    return config.healthy_cycles or default_span


def _find_nominal_rows(fleet: Fleet, nominal_span: int) -> np.ndarray:
    """Marks the first `nominal_span` steps of new units; if most are left-truncated, of the earlier half to enter."""
    entry_ages = fleet.cycles[fleet.first_rows]
    nominal_cycles = nominal_span * fleet.cycle_step
    median_entry_age = np.sort(entry_ages)[min(max(len(entry_ages) // 2, FOLD_COUNT), len(entry_ages) - 1)]
    is_new = (entry_ages < entry_ages.min() + nominal_cycles) | (entry_ages <= median_entry_age)
    return is_new[fleet.unit_index] & (fleet.cycles < entry_ages[fleet.unit_index] + nominal_cycles)


def _compute_unit_means(fleet: Fleet, values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Averages `values` [rows, columns] over the rows in `mask`, for each unit that has such rows."""
    masked_fleet = fleet.take_rows(mask)
    return np.add.reduceat(values[mask], masked_fleet.first_rows) / masked_fleet.lengths[:, None]


def _find_abnormal_starts(data: NominalData) -> np.ndarray:
    """Marks the units whose initial state is an outlier, and either degraded or soon reverted.

    A unit with any other persistent offset is assumed to be of another make, and is kept.
    """
    fleet, initial_states = data.fleet, data.initial_states
    median_state = np.median(initial_states, axis=0)
    scale = np.maximum(np.quantile(np.abs(initial_states - median_state), 0.75, axis=0), 1)
    initial_distances = np.linalg.norm((initial_states - median_state) / scale, axis=1)
    is_outlier = initial_distances > _OUTLIER_START_MULTIPLIER * np.quantile(initial_distances, 0.75)
    is_outlier &= failure_proximity.has_degraded(median_state, initial_states)

    distances = np.linalg.norm((data.running_means[:, SHORT] - median_state) / scale, axis=1)
    second_span_distances = np.where(fleet.time_index // data.nominal_span == 1, distances, np.inf)
    reverts = np.minimum.reduceat(second_span_distances, fleet.first_rows) < initial_distances / 2
    if data.progress is None:
        return is_outlier & reverts
    initial_progress = _compute_unit_means(fleet, data.progress[:, None], fleet.time_index < data.nominal_span)[:, 0]
    return is_outlier & (reverts | (initial_progress > _MAX_INITIAL_PROGRESS))
