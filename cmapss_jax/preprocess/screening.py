"""Univariate screening for spikes, out-of-range readings and stale sensors, and the statistics that it needs."""

import dataclasses
import zlib
from collections.abc import Sequence

import numpy as np

from cmapss_jax.data.fleet import Fleet
from cmapss_jax.preprocess import causal
from cmapss_jax.preprocess.config import PreprocessConfig
from cmapss_jax.preprocess.regimes import Standardizer, find_inliers
from cmapss_jax.preprocess.trends import compute_between_group_variance

_UNLIMITED_ROW_COUNT = 1e9
_STALE_RUN_QUANTILE = 0.99
_LIFE_STAGE_COUNT = 10
_HASHED_ROW_COUNTS = (5, 20, 80)


@dataclasses.dataclass(frozen=True)
class SensorRanges:
    """Training statistics of each sensor's z-scores, each of shape [sensor_count].

    Attributes:
        noise_std: Standard deviation of the noise.
        low: Lower bound of the valid range.
        high: Upper bound of the valid range.
        is_counter: True for counters and flags, which may step to any value and are not screened.
    """

    noise_std: np.ndarray
    low: np.ndarray
    high: np.ndarray
    is_counter: np.ndarray


@dataclasses.dataclass(frozen=True)
class ScreeningResult:
    """Masks of invalid z-scores."""

    is_outlier: np.ndarray  # [row_count, sensor_count] an isolated reading far from its predecessors
    exceeds_range: np.ndarray  # [row_count, sensor_count] outside the valid range, persistently or not
    is_out_of_range: np.ndarray  # [row_count, sensor_count] so was the previous row, or this is out of distribution
    is_out_of_distribution: np.ndarray  # [row_count] most sensors exceed their range


@dataclasses.dataclass(frozen=True)
class SamplingStats:
    """Sampling properties of the training fleet, against which inference data is compared.

    Attributes:
        time_step: Median number of cycles between rows.
        max_stale_row_counts: Rows without a new reading after which a sensor is stale, shape [sensor_count].
        has_repeated_rows: Whether training rows duplicate the previous row in every sensor.
        sensor_relevance: Each sensor's fraction of the fleet's total trend variance, shape [sensor_count].
        unit_hashes: Hashes of the training units that have a unique one.
    """

    time_step: float
    max_stale_row_counts: np.ndarray
    has_repeated_rows: bool
    sensor_relevance: np.ndarray
    unit_hashes: np.ndarray

    def find_training_units(self, fleet: Fleet, sensor_names: Sequence[str]) -> np.ndarray:
        """Marks the units seen in training, regardless of their ids and record lengths, shape [unit_count]."""
        if not sensor_names:
            return np.zeros(len(fleet.units), bool)
        hashes = [_hash_first_rows(fleet, sensor_names, row_count) for row_count in _HASHED_ROW_COUNTS]
        return np.logical_or.reduce(np.isin(hashes, self.unit_hashes))


def screen_readings(
    ranges: SensorRanges,
    fleet: Fleet,
    z_scores: np.ndarray,
    config: PreprocessConfig,
    is_lasting: np.ndarray | None = None,
) -> ScreeningResult:
    """Screens `z_scores` [row_count, sensor_count] causally. `is_lasting` marks cells known not to be spikes."""
    z_scores = np.asarray(z_scores)
    is_outlier, exceeds_range, is_out_of_range = (np.zeros(z_scores.shape, bool, order="F") for _ in range(3))
    for index in np.flatnonzero(~ranges.is_counter):
        column = z_scores[:, index]
        is_outlier[:, index] = find_spikes(fleet, column, float(ranges.noise_std[index]), config)
        exceeds = (column < float(ranges.low[index])) | (column > float(ranges.high[index]))
        if exceeds.any():
            # Forward-filled, so that a missing reading neither ends an excursion nor restarts it.
            is_missing = np.isnan(column)
            previous_exceeds = causal.shift_within_units(fleet, _fill_mask(fleet, exceeds, is_missing), False)
            if is_lasting is not None:
                previous_exceeds |= is_lasting[:, index]
            exceeds_range[:, index] = exceeds
            is_out_of_range[:, index] = _fill_mask(fleet, exceeds & previous_exceeds, is_missing)
            is_outlier[:, index] = np.where(exceeds, ~previous_exceeds, is_outlier[:, index])
    is_out_of_distribution = np.zeros(len(z_scores), bool)
    if exceeds_range.any():
        max_sensor_count = config.out_of_distribution_fraction * np.count_nonzero(~ranges.is_counter)
        is_out_of_distribution = exceeds_range.sum(axis=1) > max_sensor_count
        is_out_of_range |= exceeds_range & is_out_of_distribution[:, None]
    return ScreeningResult(is_outlier, exceeds_range, is_out_of_range, is_out_of_distribution)


def _fill_mask(fleet: Fleet, mask: np.ndarray, is_missing: np.ndarray) -> np.ndarray:
    return causal.fill_forward(fleet, np.where(is_missing, np.nan, mask)) > 0


def find_spikes(fleet: Fleet, z_scores: np.ndarray, noise_std: float, config: PreprocessConfig) -> np.ndarray:
    """Marks one sensor's readings that are far from both previous ones. A step change passes at its second reading."""

    def is_jump(current: np.ndarray, previous: np.ndarray) -> np.ndarray:
        # A degraded unit's large offset differs between regimes, so the tolerance grows with the offset.
        return np.abs(current - previous) > config.spike_noise_multiplier * noise_std + np.abs(previous)

    is_missing = np.isnan(z_scores)
    observed = np.flatnonzero(~is_missing) if is_missing.any() else slice(None)
    values, unit_index = z_scores[observed], fleet.unit_index[observed]
    jump_indices = np.flatnonzero(is_jump(values[1:], values[:-1])) + 1
    jump_indices = jump_indices[unit_index[jump_indices] == unit_index[jump_indices - 1]]
    has_second_lag = (jump_indices > 1) & (unit_index[jump_indices] == unit_index[jump_indices - 2])
    is_spike = np.zeros(len(values), bool)
    is_spike[jump_indices] = is_jump(values[jump_indices], np.where(has_second_lag, values[jump_indices - 2], 0))
    mask = np.zeros(len(z_scores), bool)
    mask[observed] = is_spike
    return mask


def find_stale_readings(
    sampling: SamplingStats, fleet: Fleet, sensor_names: Sequence[str], counter_mask: np.ndarray
) -> np.ndarray:
    """Marks readings missing or stuck for longer than `max_stale_row_counts`, shape [row_count, sensor_count]."""
    is_stale = np.zeros((len(fleet.cycles), len(sensor_names)), bool, order="F")
    for index, name in enumerate(sensor_names):
        is_unchanged = _find_unchanged_rows(fleet, fleet.get_sensor(name), counter_mask[index])
        is_stale[causal.find_long_runs(is_unchanged, int(sampling.max_stale_row_counts[index])), index] = True
    return is_stale


def find_leading_gaps(fleet: Fleet, is_imputed: np.ndarray) -> np.ndarray:
    """Marks the cells before a sensor's first valid reading in each unit, shape [row_count, sensor_count]."""
    is_leading_gap = np.zeros(is_imputed.shape, bool, order="F")
    for index in np.flatnonzero(is_imputed[fleet.first_rows].any(axis=0)):
        is_leading_gap[:, index] = causal.find_latest_rows(fleet, ~is_imputed[:, index]) < 0
    return is_leading_gap


def find_repeated_rows(fleet: Fleet, sensor_names: Sequence[str]) -> np.ndarray:
    """Marks the rows that equal the unit's previous row in every sensor of `sensor_names`."""
    is_repeated = fleet.time_index > 0
    for name in sensor_names:
        if is_repeated.any():
            is_repeated &= fleet.is_repeated(fleet.get_sensor(name))
    return is_repeated


def _find_unchanged_rows(fleet: Fleet, column: np.ndarray, allows_repeats: bool) -> np.ndarray:
    """Marks the rows with no new reading. With `allows_repeats` (counters), a repeated value is a new reading."""
    if allows_repeats:
        return np.isnan(column) & (fleet.time_index > 0)
    return fleet.is_repeated(causal.fill_forward(fleet, column))


def is_counter(fleet: Fleet, column: np.ndarray, config: PreprocessConfig) -> bool:
    """Tests for a flag, event count or cumulative count: integers that are often 0 or rarely decrease."""
    is_observed = ~np.isnan(column)
    values = column[is_observed]
    if not len(values) or (values != np.floor(values)).any():
        return False
    if np.mean(values == 0) >= config.min_counter_zero_fraction or (values.min() == 0 and values.max() == 1):
        return True
    steps = np.diff(values)[np.diff(fleet.unit_index[is_observed]) == 0]
    increase_count, decrease_count = np.count_nonzero(steps > 0), np.count_nonzero(steps < 0)
    return bool(increase_count and decrease_count <= config.max_counter_reset_fraction * increase_count)


def is_switch(column: np.ndarray, config: PreprocessConfig) -> bool:
    """Tests for a signal that has two levels, such as 0 and 4.5 V, or that leaves one level only rarely."""
    levels, counts = np.unique(column[~np.isnan(column)], return_counts=True)
    if len(levels) < 2 or (len(levels) > 2 and counts.max() < config.inlier_fraction * counts.sum()):
        return False
    # Two values that differ by one in their last digit, such as 21.60 and 21.61, are a constant's rounding error.
    span = np.ptp(levels)
    is_last_digit = np.isclose(span, 10.0 ** min(np.round(np.log10(span)), 0), rtol=0.01)
    return not (is_last_digit and span < np.abs(levels).min())


def fit_sensor_ranges(
    fleet: Fleet,
    standardizer: Standardizer,
    z_scores: np.ndarray,
    regime_row_indices: Sequence[np.ndarray],
    nominal_mask: np.ndarray | None,
    config: PreprocessConfig,
) -> SensorRanges:
    """Estimates each sensor's noise and valid range. With `nominal_mask`, ranges allow for unobserved degradation."""
    columns = [fleet.get_sensor(name) for name in standardizer.names]
    counter_mask = np.array([is_counter(fleet, column, config) or is_switch(column, config) for column in columns])
    failure_count = int(fleet.event_observed.sum())
    unit_count = failure_count if nominal_mask is None and failure_count else len(fleet.units)
    outlier_count = min(int(np.ceil(config.outlier_unit_fraction * unit_count)), unit_count - 1)
    noise_std, low, high = np.zeros((3, len(counter_mask)))
    for index, raw_column in enumerate(columns):
        column = z_scores[:, index].astype(float)
        nominal = column if nominal_mask is None else np.where(nominal_mask, column, np.nan)
        std = standardizer.std[:, index]
        resolution = _estimate_resolution(raw_column, regime_row_indices, std, config)
        noise_std[index] = _estimate_noise_std(fleet, nominal, resolution, config)
        if not counter_mask[index]:
            column[find_spikes(fleet, column, noise_std[index], config)] = np.nan
            column[fleet.first_rows] = np.nan  # a first reading has no predecessor for the spike test

        max_excluded_count = 0 if counter_mask[index] else outlier_count
        minimum, maximum = _compute_robust_range(fleet, column, noise_std[index], max_excluded_count, config)
        margin = config.range_multiplier * max(maximum - minimum, 1)
        low[index], high[index] = minimum - margin, maximum + margin
        z_score_of_zero = np.min(-standardizer.mean[:, index] / std)
        if nominal_mask is not None:
            nominal = np.where(nominal_mask, column, np.nan)
            minimum, maximum = _compute_robust_range(fleet, nominal, noise_std[index], outlier_count, config)
            margin = config.nominal_range_multiplier * max(maximum - minimum, 1)
            low[index], high[index] = min(low[index], minimum - margin), max(high[index], maximum + margin)
        elif z_score_of_zero < minimum:
            # A range that includes zero would accept a failed sensor, or readings in a larger physical unit.
            low[index] = max(low[index], min((z_score_of_zero + minimum) / 2, minimum - 5 * noise_std[index]))
    return SensorRanges(noise_std, low, high, counter_mask)


def _estimate_resolution(
    column: np.ndarray, regime_row_indices: Sequence[np.ndarray], regime_stds: np.ndarray, config: PreprocessConfig
) -> float:
    """Returns the quantization step as a z-score, in the regime where it is largest."""
    resolution = 0.0
    for row_indices, std in zip(regime_row_indices, regime_stds):
        values = column[row_indices]
        steps = np.diff(np.unique(values[find_inliers(values, config)]))
        if len(steps):
            resolution = max(resolution, steps.min() / std)
    return resolution


def _estimate_noise_std(fleet: Fleet, z_scores: np.ndarray, resolution: float, config: PreprocessConfig) -> float:
    """Estimates the noise from first differences, bounded below by the quantization noise."""
    is_observed = ~np.isnan(z_scores)
    differences = np.diff(z_scores[is_observed])[np.diff(fleet.unit_index[is_observed]) == 0] / np.sqrt(2)
    differences = differences[find_inliers(differences, config)]
    return max(differences.std() if len(differences) else 1.0, resolution / np.sqrt(12), config.min_noise_std)


def _compute_robust_range(
    fleet: Fleet, z_scores: np.ndarray, noise_std: float, max_excluded_count: int, config: PreprocessConfig
) -> tuple[float, float]:
    """Returns the minimum and maximum, excluding up to `max_excluded_count` units with outlying extremes."""

    def compute_maximum(values: np.ndarray) -> float:
        unit_maxima = np.sort(np.fmax.reduceat(np.fmax(values, 2 * noise_std), fleet.first_rows))
        return unit_maxima[unit_maxima <= config.outlier_unit_multiplier * unit_maxima[-1 - max_excluded_count]].max()

    return -compute_maximum(-z_scores), compute_maximum(z_scores)


def fit_sampling_stats(
    fleet: Fleet,
    sensor_names: Sequence[str],
    counter_mask: np.ndarray,
    regime_row_indices: Sequence[np.ndarray],
    z_scores: np.ndarray,
    unit_hashes: np.ndarray,
    config: PreprocessConfig,
) -> SamplingStats:
    """Fits staleness thresholds and sensor relevance. `z_scores` must be divided by each sensor's `noise_std`."""
    median_length = np.median(fleet.lengths)
    min_row_count = max(config.min_stale_row_count, config.stale_record_fraction * median_length)
    run_lengths = np.zeros(len(sensor_names))
    for index, name in enumerate(sensor_names):
        column = fleet.get_sensor(name)
        masks = [_find_unchanged_rows(fleet, column, counter_mask[index])]
        if len(regime_row_indices) > 1 and not counter_mask[index]:
            # A coarsely quantized sensor repeats while a unit stays in one regime, which regime changes would hide.
            masks += [np.diff(column[indices], prepend=np.nan) == 0 for indices in regime_row_indices if len(indices)]
        run_lengths[index] = max(np.quantile(causal.compute_run_lengths(mask), _STALE_RUN_QUANTILE) for mask in masks)
    max_row_counts = np.ceil(config.stale_run_multiplier * run_lengths + min_row_count)
    # Runs that span most of a record are limited by its length, so they give no threshold for a longer record.
    max_row_counts[run_lengths > median_length / 2] = _UNLIMITED_ROW_COUNT
    has_repeated_rows = bool(find_repeated_rows(fleet, sensor_names).mean() > config.tail_fraction)
    variances = np.array([_compute_trend_variance(fleet, column) + 1e-9 for column in z_scores.T])
    return SamplingStats(fleet.cycle_step, max_row_counts, has_repeated_rows, variances / variances.sum(), unit_hashes)


def _compute_trend_variance(fleet: Fleet, z_scores: np.ndarray) -> float:
    """Returns the variance between life stages, in the failed units or, if there are none, in all units.

    Relevance needs this signal-to-noise ratio. Trendability saturates at 1, so it would overrate a weak sensor.
    """
    unit_mask = fleet.event_observed if fleet.event_observed.any() else np.ones(len(fleet.units), bool)
    mask = ~np.isnan(z_scores) & unit_mask[fleet.unit_index]
    if not mask.any():
        return 0.0
    life_fractions = fleet.cycles / (fleet.durations[fleet.unit_index] * 1.001 + 1e-9)
    return compute_between_group_variance(z_scores[mask], (_LIFE_STAGE_COUNT * life_fractions[mask]).astype(int))


def compute_unit_hashes(fleet: Fleet, sensor_names: Sequence[str]) -> np.ndarray:
    """Hashes the shortest prefix that distinguishes the most units. Shared hashes would match unseen units too."""
    unique_hashes = np.empty(0, np.uint32)
    for row_count in _HASHED_ROW_COUNTS:
        hashes, unit_counts = np.unique(_hash_first_rows(fleet, sensor_names, row_count), return_counts=True)
        unique_hashes = max(unique_hashes, hashes[unit_counts == 1], key=len)
        if len(unique_hashes) == len(fleet.units):
            break
    return unique_hashes


def _hash_first_rows(fleet: Fleet, sensor_names: Sequence[str], row_count: int) -> np.ndarray:
    """Returns a CRC-32 per unit, of float32 values so that rewriting the file does not change it."""
    row_indices = np.minimum(fleet.first_rows[:, None] + np.arange(row_count), fleet.last_rows[:, None])
    values = np.hstack([fleet.get_sensor(name)[row_indices] for name in sensor_names])
    values = np.nan_to_num(values).clip(-1e30, 1e30).astype("<f4")
    return np.array([zlib.crc32(unit_values.tobytes()) for unit_values in values], np.uint32)
