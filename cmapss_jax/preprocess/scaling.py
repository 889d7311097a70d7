"""The preprocessing pipeline: mask sentinel values, standardize by regime, screen and impute."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from cmapss_jax.data.fleet import Fleet
from cmapss_jax.errors import InputError, format_names
from cmapss_jax.preprocess import causal, redundancy, screening
from cmapss_jax.preprocess.config import PreprocessConfig
from cmapss_jax.preprocess.redundancy import AnalyticalRedundancyModel
from cmapss_jax.preprocess.regimes import (
    Regimes,
    Standardizer,
    assign_regimes,
    compute_z_scores,
    fit_regimes,
    fit_standardizer,
    get_regime_row_indices,
    has_fixed_regimes,
    is_varying,
)
from cmapss_jax.preprocess.screening import SamplingStats, ScreeningResult, SensorRanges
from cmapss_jax.preprocess.sentinels import SentinelValues, fit_sentinels, mask_sentinels


@dataclasses.dataclass(frozen=True)
class Readings:
    """A preprocessed fleet: model inputs and data-quality masks. The sensor axis follows `names`."""

    fleet: Fleet  # with all its columns, and NaN for each sentinel value
    names: tuple[str, ...]  # the selected sensors
    values: np.ndarray  # [row_count, sensor_count] finite z-scores
    is_imputed: np.ndarray  # [row_count, sensor_count]
    regime_index: np.ndarray  # [row_count]
    continuous_settings: np.ndarray  # [row_count, continuous_count]
    is_unseen_regime: np.ndarray  # [row_count] the settings are outside the training ranges
    is_out_of_distribution: np.ndarray  # [row_count] most sensors are out of range
    is_sentinel: np.ndarray  # [row_count, sensor_count]
    is_outlier: np.ndarray  # [row_count, sensor_count] an isolated spike
    is_out_of_range: np.ndarray  # [row_count, sensor_count] a persistent excursion from the training range
    is_stale: np.ndarray  # [row_count, sensor_count] missing or stuck for abnormally long
    is_faulty: np.ndarray  # [row_count, sensor_count] out of range, or inconsistent with the other sensors
    residual_score: np.ndarray  # [row_count] analytical redundancy score; sensors are isolated above 1

    @functools.cached_property
    def has_no_valid_history(self) -> np.ndarray:
        """Mask of rows whose unit has so far been out of distribution and has had no valid reading."""
        if not self.is_out_of_distribution.any():
            return self.is_out_of_distribution
        valid_counts = causal.count_cumulative(self.fleet, np.asarray(~self.is_imputed.all(axis=1)))
        return (valid_counts == 0) & (causal.count_cumulative(self.fleet, self.is_out_of_distribution) > 0)


@dataclasses.dataclass(frozen=True)
class Scaler:
    """A fitted preprocessor: the statistics of every stage, in the order in which they are applied."""

    config: PreprocessConfig
    sentinels: SentinelValues
    regimes: Regimes
    standardizer: Standardizer
    ranges: SensorRanges
    sampling: SamplingStats
    redundancy: AnalyticalRedundancyModel | None  # None for a detector, or if no sensor is predictable
    keep_out_of_range: bool  # for a detector: stuck and persistently out-of-range readings are not imputed

    @property
    def names(self) -> tuple[str, ...]:
        """Names of the selected sensors."""
        return self.standardizer.names

    @property
    def mean(self) -> np.ndarray:
        """Means in physical units, shape [regime_count, sensor_count]."""
        return self.standardizer.mean

    @property
    def std(self) -> np.ndarray:
        """Standard deviations in physical units, shape [regime_count, sensor_count]."""
        return self.standardizer.std

    @property
    def noise_std(self) -> np.ndarray:
        """Standard deviations of the noise in the z-scores, shape [sensor_count]."""
        return self.ranges.noise_std

    @property
    def is_counter(self) -> np.ndarray:
        """Mask of counters and flags, shape [sensor_count]."""
        return self.ranges.is_counter

    def compute_z_scores(self, fleet: Fleet) -> np.ndarray:
        """Returns unscreened z-scores, NaN for missing and sentinel values, shape [row_count, sensor_count]."""
        fleet = mask_sentinels(self.sentinels, fleet)
        return compute_z_scores(self.standardizer, fleet, assign_regimes(self.regimes, fleet, self.config))

    def apply(self, fleet: Fleet) -> Readings:
        """Runs every stage. The result is causal: each row depends only on its own unit's rows up to it.

        Args:
            fleet: Must contain the sensors in `names` and the settings in `regimes.required_names`.

        Returns:
            Finite z-scores of shape [row_count, sensor_count], with their data-quality masks.
        """
        raw_fleet, fleet = fleet, mask_sentinels(self.sentinels, fleet)
        assignment = assign_regimes(self.regimes, fleet, self.config)
        z_scores = compute_z_scores(self.standardizer, fleet, assignment)
        masks = screening.screen_readings(self.ranges, fleet, z_scores, self.config, self._find_lasting_cells(fleet))
        is_stale = screening.find_stale_readings(self.sampling, fleet, self.names, self.is_counter)

        # An out-of-distribution row between two regimes means that the interpolation has failed.
        is_unseen, interpolated_indices = assignment.is_unseen_regime.copy(), assignment.interpolated_indices
        is_unseen[interpolated_indices] |= masks.is_out_of_distribution[interpolated_indices]
        is_imputed = self._find_invalid_cells(fleet, z_scores, masks, is_stale, is_unseen)
        readings = Readings(
            fleet=fleet,
            names=self.names,
            values=redundancy.impute_last_valid(self.ranges, fleet, z_scores, is_imputed),
            is_imputed=is_imputed,
            regime_index=assignment.regime_index,
            continuous_settings=assignment.continuous_settings,
            is_unseen_regime=is_unseen,
            is_out_of_distribution=masks.is_out_of_distribution,
            is_sentinel=_find_masked_cells(raw_fleet, fleet, self.names),
            is_outlier=masks.is_outlier,
            is_out_of_range=masks.is_out_of_range,
            is_stale=is_stale,
            is_faulty=np.zeros_like(is_imputed) if self.keep_out_of_range else masks.is_out_of_range,
            residual_score=np.zeros(len(z_scores), np.float32),
        )
        if self.redundancy is None:
            return readings
        return self._reconstruct_faulty_sensors(self.redundancy, readings, interpolated_indices)

    def _find_lasting_cells(self, masked_fleet: Fleet) -> np.ndarray:
        """Marks the sentinel values that were left unmasked because they have outlasted a dropout."""
        fully_masked_fleet = mask_sentinels(self.sentinels, masked_fleet, mask_long_runs=True)
        return _find_masked_cells(masked_fleet, fully_masked_fleet, self.names)

    def _find_invalid_cells(
        self, fleet: Fleet, z_scores: np.ndarray, masks: ScreeningResult, is_stale: np.ndarray, is_unseen: np.ndarray
    ) -> np.ndarray:
        is_invalid = np.isnan(z_scores) | masks.is_outlier
        if self.keep_out_of_range:
            is_invalid[is_unseen] = True
            return is_invalid
        is_invalid |= masks.exceeds_range | is_stale
        is_invalid[masks.is_out_of_distribution] = True
        if not self.sampling.has_repeated_rows and not self.is_counter.any():
            is_invalid[screening.find_repeated_rows(fleet, self.names)] = True
        return is_invalid

    def _reconstruct_faulty_sensors(
        self, model: AnalyticalRedundancyModel, readings: Readings, interpolated_indices: np.ndarray
    ) -> Readings:
        """Predicts each unavailable or inconsistent sensor from the others."""
        fleet, is_imputed, config = readings.fleet, readings.is_imputed, self.config
        is_excluded = readings.is_faulty | readings.is_stale | screening.find_leading_gaps(fleet, is_imputed)
        values = redundancy.impute_by_regression(model, self.noise_std, readings.values, is_excluded, config)
        is_isolated, score = redundancy.isolate_faulty_sensors(
            model, fleet, values, is_imputed, is_excluded, interpolated_indices, config
        )
        is_faulty, is_imputed = readings.is_faulty | is_isolated, is_imputed | is_isolated
        if is_faulty.any():
            values = redundancy.hold_pre_fault_values(fleet, values, is_faulty, is_imputed, config.short_window_length)
            values = redundancy.impute_by_regression(model, self.noise_std, values, is_excluded | is_isolated, config)
        return dataclasses.replace(
            readings, values=values, is_imputed=is_imputed, is_faulty=is_faulty, residual_score=score
        )


def fit_scaler(
    fleet: Fleet,
    sensor_names: Sequence[str] | None = None,
    use_settings: bool = True,
    keep_out_of_range: bool = False,
    nominal_mask: np.ndarray | None = None,
    config: PreprocessConfig = PreprocessConfig(),  # noqa: B008 (frozen)
) -> Scaler:
    """Fits every preprocessing stage.

    Args:
        fleet: Training units.
        sensor_names: Sensors to use. By default, those that vary within a regime.
        use_settings: Whether to condition the z-scores on the operating settings.
        keep_out_of_range: For anomaly detection: keep stuck and out-of-range readings instead of imputing them.
        nominal_mask: Rows from which means and, with `keep_out_of_range`, noise are estimated, shape [row_count].
        config: Thresholds.

    Returns:
        The fitted preprocessor.
    """
    if fleet.is_life_table:
        raise InputError(
            f"{fleet.source} is a life table, with one row for each unit and no sensor histories. "
            "Use --model=weibull, or if units have several rows, specify --unit_column and --cycle_column."
        )
    sentinels = fit_sentinels(fleet, config)
    raw_fleet, fleet = fleet, mask_sentinels(sentinels, fleet, mask_long_runs=True)
    regimes = fit_regimes(fleet, config, use_settings)
    assignment = assign_regimes(regimes, fleet, config)
    row_indices = get_regime_row_indices(assignment, len(regimes.centers))
    names = tuple(sensor_names or _select_sensors(fleet, row_indices, keep_out_of_range, config))
    if not names:
        raise InputError(
            f"{fleet.source}: no sensor varies within an operating regime (sensors: "
            f"{format_names(fleet.sensor_names) or 'none'}). Check the sensor and setting columns."
        )

    nominal_mask = np.ones(len(fleet.cycles), bool) if nominal_mask is None else np.asarray(nominal_mask)
    # A detector is fitted to nominal rows, whose variance does not depend on the units' fault modes.
    pool_variances = not keep_out_of_range and has_fixed_regimes(fleet, assignment.regime_index)
    standardizer = fit_standardizer(
        fleet, names, assignment.continuous_settings, row_indices, nominal_mask, config, pool_variances
    )
    z_scores = compute_z_scores(standardizer, fleet, assignment)
    z_scores[assignment.is_unseen_regime] = np.nan
    ranges = screening.fit_sensor_ranges(
        fleet, standardizer, z_scores, row_indices, nominal_mask if keep_out_of_range else None, config
    )
    masks = screening.screen_readings(ranges, fleet, z_scores, config)
    z_scores[masks.is_outlier | masks.exceeds_range] = np.nan
    unit_hashes = screening.compute_unit_hashes(raw_fleet, names)
    sampling = screening.fit_sampling_stats(
        fleet, names, ranges.is_counter, row_indices, z_scores / ranges.noise_std, unit_hashes, config
    )
    model = None
    if not keep_out_of_range:
        is_missing = np.isnan(z_scores)
        values = redundancy.impute_last_valid(ranges, fleet, z_scores, is_missing)
        is_stale = screening.find_stale_readings(sampling, fleet, names, ranges.is_counter)
        is_excluded = is_stale | screening.find_leading_gaps(fleet, is_missing)
        relevance = np.where(ranges.is_counter, 0, sampling.sensor_relevance)
        model = redundancy.fit_redundancy_model(fleet, values, is_missing, is_excluded, relevance, config)
    return Scaler(config, sentinels, regimes, standardizer, ranges, sampling, model, keep_out_of_range)


def _select_sensors(
    fleet: Fleet, regime_row_indices: Sequence[np.ndarray], keep_zero_counters: bool, config: PreprocessConfig
) -> list[str]:
    """Returns the sensors that vary within a regime, and the counters. Only a detector needs one that is always 0."""
    return [
        name
        for name, column in zip(fleet.sensor_names, fleet.sensors.T)
        if (screening.is_counter(fleet, column, config) and (keep_zero_counters or np.nanmax(np.abs(column)) > 0))
        or is_varying(column, regime_row_indices, config)
        or any(screening.is_switch(column[row_indices], config) for row_indices in regime_row_indices)
    ]


def _find_masked_cells(raw_fleet: Fleet, masked_fleet: Fleet, names: Sequence[str]) -> np.ndarray:
    is_masked = np.zeros((len(raw_fleet.cycles), len(names)), bool, order="F")
    if masked_fleet is not raw_fleet:
        for index, name in enumerate(names):
            is_masked[:, index] = np.isnan(masked_fleet.get_sensor(name)) & ~np.isnan(raw_fleet.get_sensor(name))
    return is_masked


def make_empty_scaler() -> Scaler:
    """Returns the preprocessor of a model that reads no sensor and no operating setting."""
    values, mask, matrix = np.empty(0), np.empty(0, bool), np.empty((1, 0))
    return Scaler(
        PreprocessConfig(),
        SentinelValues((), values, np.empty((0, 0))),
        Regimes((), values, values, mask, mask, matrix),
        Standardizer((), matrix, matrix, np.empty((0, 0))),
        SensorRanges(values, values, values, mask),
        SamplingStats(1.0, values, True, values, np.empty(0, np.uint32)),
        redundancy=None,
        keep_out_of_range=False,
    )
