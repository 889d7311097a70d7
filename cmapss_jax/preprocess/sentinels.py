"""Sentinel values: numbers such as -999, 0 or 65535 that a logger writes for a missing reading.

The candidates are the conventional values and each column's recurrent extremes. A candidate is a sentinel of a column
if it is isolated from the column's readings, unless it is a state of the equipment. A sentinel can still be real, as
a lost pressure or a saturated sensor is, so it is masked only for as many consecutive rows as the sensor's longest
dropout in training. Only an impossible value, such as -999 in a positive column, is masked for any number of rows.
"""

import dataclasses

import numpy as np

from cmapss_jax.data.fleet import Fleet
from cmapss_jax.preprocess import causal
from cmapss_jax.preprocess.config import PreprocessConfig

_STATE_VALUES = (0.0, -1.0, 255.0)  # sentinels in a measurement, but valid in a flag, a counter or a setting
_REPDIGITS = (99.9, 99.99, 999, 999.9, 999.99, 9999, 9999.9, 9999.99, 99999, 999999, 9999999, 8888, 7777)
_INT_LIMITS = (32767, -32767, -32768, 65534, 65535, 2**31 - 1, -(2**31), 2**32 - 1, 3276.7, -3276.8, 6553.5, 655.35)
_NEGATIVE_CODES = (*np.negative(_REPDIGITS), -99, -127, -273.15, -999.25)  # no sensor saturates at these
# A float32 file rounds the codes.
_CODES, _ERROR_CODES = (
    np.union1d(codes, np.array(codes, np.float32))
    for codes in ((*_REPDIGITS, *_INT_LIMITS, *_NEGATIVE_CODES), _NEGATIVE_CODES)
)
_MIN_FILL_MAGNITUDE = 1e30  # the fill values of floating-point formats exceed this
_MIN_DROPOUT_ROW_COUNT = 2  # tolerated even if training had no dropout
_MAX_LEVEL_COUNT = 1000  # distinct readings in the isolation test


@dataclasses.dataclass(frozen=True)
class SentinelValues:
    """Sentinel values of each sensor and setting in the training fleet.

    Attributes:
        names: Column names.
        values: Union of all columns' sentinels, shape [value_count].
        max_run_lengths: Consecutive rows for which a value is masked in a column, shape [column_count, value_count].
            It is 0 if the value is a reading there, and infinite if it cannot be one.
    """

    names: tuple[str, ...]
    values: np.ndarray
    max_run_lengths: np.ndarray


def fit_sentinels(fleet: Fleet, config: PreprocessConfig) -> SentinelValues:
    """Identifies the sentinel values of every sensor and setting."""
    sensors, settings = np.asarray(fleet.sensors, float).T, np.asarray(fleet.settings, float).T
    extremes = [_find_recurrent_extremes(fleet, column, config) for column in sensors]
    values = np.unique(np.concatenate([_CODES, _STATE_VALUES, *extremes]))
    max_run_lengths = np.array(
        [_fit_max_run_lengths(fleet, column, values, config) for column in (*sensors, *settings)]
    )
    # A setting does not degrade or saturate, so its codes are never readings.
    is_setting_code = (max_run_lengths[len(sensors) :] > 0) & np.isin(values, _CODES)
    max_run_lengths[len(sensors) :] = np.where(is_setting_code, np.inf, 0)
    is_used = max_run_lengths.any(axis=0)
    return SentinelValues(fleet.sensor_names + fleet.setting_names, values[is_used], max_run_lengths[:, is_used])


def mask_sentinels(sentinels: SentinelValues, fleet: Fleet, mask_long_runs: bool = False) -> Fleet:
    """Replaces sentinel values with NaN, causally. Returns `fleet` itself if it contains none.

    With `mask_long_runs`, `max_run_lengths` does not limit the masking, so that no sentinel enters a statistic.
    """
    sensors, settings = np.asarray(fleet.sensors), np.asarray(fleet.settings)
    sensor_mask = _find_sentinel_cells(sentinels, fleet, sensors, fleet.sensor_names, mask_long_runs)
    setting_mask = _find_sentinel_cells(sentinels, fleet, settings, fleet.setting_names, mask_long_runs)
    if sensor_mask.any():
        # A dropout writes one value across a row, including columns in which that value could be a reading.
        row_indices = np.flatnonzero(sensor_mask.sum(axis=1) >= 2)
        row_maxima = np.fmax.reduce(sensors[row_indices], axis=1)
        is_uniform = row_maxima == np.fmin.reduce(sensors[row_indices], axis=1)
        sensor_mask[row_indices[is_uniform]] = True
        setting_mask[row_indices[is_uniform & (settings[row_indices] == row_maxima[:, None]).all(axis=1)]] = True
        sensors = np.where(sensor_mask, np.nan, sensors)
    if setting_mask.any():
        settings = np.where(setting_mask, np.nan, settings)
    if sensors is fleet.sensors and settings is fleet.settings:
        return fleet
    return dataclasses.replace(fleet, sensors=sensors, settings=settings)


def count_sentinels(sentinels: SentinelValues, fleet: Fleet) -> dict[str, dict[float, int]]:
    """Returns `{column_name: {sentinel_value: cell_count}}` for the columns that contain sentinels."""
    masked_fleet = mask_sentinels(sentinels, fleet)
    if masked_fleet is fleet:
        return {}
    raw_columns = [*np.asarray(fleet.sensors).T, *np.asarray(fleet.settings).T]
    masked_columns = [*masked_fleet.sensors.T, *masked_fleet.settings.T]
    counts = {}
    for name, raw, masked in zip(fleet.sensor_names + fleet.setting_names, raw_columns, masked_columns):
        values, cell_counts = np.unique(raw[np.isnan(masked) & ~np.isnan(raw)], return_counts=True)
        if len(values):
            counts[name] = dict(zip(values.tolist(), cell_counts.tolist()))
    return counts


def _find_sentinel_cells(
    sentinels: SentinelValues, fleet: Fleet, table: np.ndarray, names: tuple[str, ...], mask_long_runs: bool
) -> np.ndarray:
    is_sentinel = np.zeros(table.shape, bool, order="F")
    for name, column, mask in zip(names, table.T, is_sentinel.T):
        if name not in sentinels.names:
            continue
        max_run_lengths = sentinels.max_run_lengths[sentinels.names.index(name)]
        minimum, maximum = np.fmin.reduce(column), np.fmax.reduce(column)
        for index in np.flatnonzero(
            (max_run_lengths > 0) & (sentinels.values >= minimum) & (sentinels.values <= maximum)
        ):
            matches = column == sentinels.values[index]
            if not mask_long_runs and matches.any():
                matches &= _count_consecutive(fleet, column, matches) <= max_run_lengths[index]
            mask |= matches
        if max(-minimum, maximum) >= _MIN_FILL_MAGNITUDE:
            mask |= np.abs(column) >= _MIN_FILL_MAGNITUDE
    return is_sentinel


def _count_consecutive(fleet: Fleet, column: np.ndarray, matches: np.ndarray) -> np.ndarray:
    """Counts each unit's consecutive `matches` up to each row. A gap in `column` neither counts nor ends a run."""
    counts = causal.count_cumulative(fleet, matches)
    break_indices = causal.find_latest_rows(fleet, ~matches & ~np.isnan(column))
    return counts - np.where(break_indices >= 0, counts[break_indices], 0)


def _find_recurrent_extremes(fleet: Fleet, column: np.ndarray, config: PreprocessConfig) -> list[float]:
    """Returns a logger's own codes: extremes that recur, more than `range_multiplier` ranges from the other values."""
    levels = np.setdiff1d(column[np.abs(column) < _MIN_FILL_MAGNITUDE], _CODES)
    extremes = []
    for ordered in (levels, levels[::-1]) if len(levels) > 2 else ():
        # The opposite extreme may be a code too, so it is outside the range.
        if abs(ordered[1] - ordered[0]) > config.range_multiplier * abs(ordered[-2] - ordered[1]):
            extremes.append(ordered[0])
    if not extremes or _is_discrete(fleet, column, config):
        return []
    run_values = column[~fleet.is_repeated(column)]
    return [value for value in extremes if np.count_nonzero(run_values == value) >= config.min_sentinel_run_count]


def _fit_max_run_lengths(
    fleet: Fleet, column: np.ndarray, candidates: np.ndarray, config: PreprocessConfig
) -> np.ndarray:
    """Returns one column's `SentinelValues.max_run_lengths` for `candidates`."""
    levels = np.unique(column[np.abs(column) < _MIN_FILL_MAGNITUDE])
    is_code, is_error_code = np.isin(candidates, _CODES), np.isin(candidates, _ERROR_CODES)
    is_present, is_state = np.isin(candidates, levels), np.zeros(len(candidates), bool)
    for index in np.flatnonzero(is_present & ~is_error_code):
        is_state[index] = _is_state(fleet, column, candidates[index], is_code[index], config)
    levels = np.setdiff1d(levels, candidates[~is_state])
    has_wrong_sign = (candidates < 0) & (levels >= 0).all()
    is_isolated = (_is_isolated(candidates, levels, config) | has_wrong_sign) & ~is_state
    is_impossible = is_isolated & (is_error_code | (is_code & has_wrong_sign))

    max_run_lengths = np.where(is_isolated, float(_MIN_DROPOUT_ROW_COUNT), 0)
    for index in np.flatnonzero(is_present & is_isolated):
        counts = _count_consecutive(fleet, column, column == candidates[index])
        has_recovered = (counts[1:] == 0) & (fleet.time_index[1:] > 0)
        max_run_lengths[index] = counts[:-1][has_recovered].max(initial=_MIN_DROPOUT_ROW_COUNT)
    return np.where(is_impossible, np.inf, max_run_lengths)


def _is_state(fleet: Fleet, column: np.ndarray, value: float, is_code: bool, config: PreprocessConfig) -> bool:
    """Tests whether `value` describes the equipment: it recurs as records end, or is a usual level and not a code."""
    matches = column == value
    positions = (fleet.time_index[matches] + 1) / fleet.lengths[fleet.unit_index[matches]]
    is_recurrent = len(np.unique(fleet.unit_index[matches])) >= config.min_sentinel_run_count
    if is_recurrent and np.median(positions) > 1 - config.min_state_fraction:
        return True
    is_frequent = matches.mean() >= config.min_state_fraction or np.median(matches[fleet.first_rows]) > 0
    return not is_code and bool(is_frequent or _is_discrete(fleet, column, config))


def _is_discrete(fleet: Fleet, column: np.ndarray, config: PreprocessConfig) -> bool:
    """Tests whether a column has few distinct values or is piecewise constant."""
    values = column[~np.isnan(column)]
    return bool(fleet.is_repeated(column).sum() > len(values) / 2 or len(np.unique(values)) <= config.max_state_count)


def _is_isolated(candidates: np.ndarray, levels: np.ndarray, config: PreprocessConfig) -> np.ndarray:
    """Marks `candidates` whose gap to the sorted distinct readings `levels` exceeds the span of the nearest ones.

    Only the nearest count, so that readings from other regimes do not mask the gap.
    """
    if not len(levels):
        return np.ones(len(candidates), bool)
    stride = -(-len(levels) // _MAX_LEVEL_COUNT)
    distances = np.abs(levels[stride // 2 :: stride] - candidates[:, None])
    gaps = np.quantile(distances, config.tail_fraction, axis=1, method="lower")
    spans = np.quantile(distances, config.sentinel_neighbor_fraction, axis=1, method="higher") - gaps
    resolution = np.median(np.diff(levels)) if len(levels) > 1 else 0.0
    return gaps > spans + resolution
