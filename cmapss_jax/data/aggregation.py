"""Aggregation to one row per cycle of high-rate readings (including N-CMAPSS flights).

Sensors respond nonlinearly to the operating settings, so the mean reading is not the reading at the mean settings.
Each row is therefore corrected by a polynomial fitted to early-life data, and the residuals are aggregated.
"""

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from cmapss_jax.data.inputs import INTERNAL_STATE_REASON
from cmapss_jax.data.records import Records, find_segments
from cmapss_jax.data.regression import make_polynomial_features, solve_ridge
from cmapss_jax.data.schema import Columns, SettingsResponse
from cmapss_jax.io.parsing import factorize_ids, normalize_id

if TYPE_CHECKING:  # the module imports h5py, so the functions that need it import it on demand
    from cmapss_jax.datasets.ncmapss import Split

type CycleStatistics = tuple[np.ndarray, np.ndarray]  # [cycle_count, 2 * setting_count], and likewise for sensors

_MAX_FIT_ROW_COUNT = 60_000
_EARLY_LIFE_FRACTION = 0.15
_MIN_EARLY_CYCLE_COUNT = 3
_MAX_DEGREE = 4
_MAX_TERM_COUNT = 130
_MIN_ROWS_PER_TERM = 20
_EXTRAPOLATION_FRACTION = 0.1  # of a setting's range, on each side
_RIDGE_PENALTY = 1e-8  # per row; discrete settings make the terms collinear
_BLOCK_ROW_COUNT = 4096  # so that a block's polynomial features fit in the CPU cache


def _is_early_life(unit_index: np.ndarray) -> np.ndarray:
    """Returns True for each unit's first cycles, given the unit of each cycle, shape [cycle_count]."""
    starts, stops = find_segments(unit_index)
    cycle_counts = stops - starts
    time_index = np.arange(len(unit_index)) - np.repeat(starts, cycle_counts)
    early_counts = np.maximum(_EARLY_LIFE_FRACTION * cycle_counts, _MIN_EARLY_CYCLE_COUNT)
    return time_index < np.repeat(early_counts, cycle_counts)


def _scale_settings(settings: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Maps `settings`, shape [setting_count, row_count], from [lower, upper] to [-1, 1] with clipping."""
    half_range = np.where(upper > lower, (upper - lower) / 2, np.inf)
    center = (lower + upper) / 2
    return np.clip((settings - center[:, None]) * (1 / half_range[:, None]), -1, 1)


def _fit_settings_response(settings: pd.DataFrame, sensors: pd.DataFrame) -> SettingsResponse:
    """Fits a polynomial ridge regression of each sensor on the settings, from early-life rows."""
    is_complete = settings.notna().all(axis=1)
    inputs, readings = settings[is_complete].to_numpy(float), sensors[is_complete]
    row_count, setting_count = inputs.shape
    lower, upper = settings.min().fillna(0).to_numpy(float), settings.max().fillna(0).to_numpy(float)
    margin = _EXTRAPOLATION_FRACTION * (upper - lower)
    lower, upper = lower - margin, upper + margin

    max_term_count = min(_MAX_TERM_COUNT, row_count / _MIN_ROWS_PER_TERM)
    degree = _MAX_DEGREE
    while degree > 1 and math.comb(setting_count + degree, degree) > max_term_count:
        degree -= 1
    features = make_polynomial_features(_scale_settings(inputs.T, lower, upper), degree)
    sensor_means = readings.mean().fillna(0) * bool(setting_count)
    centered = (readings - sensor_means).to_numpy(float)

    coefficients = np.zeros((centered.shape[1], len(features)))
    full_gram, penalty = features @ features.T, _RIDGE_PENALTY * max(row_count, 1)
    for sensor_index, values in enumerate(centered.T if setting_count else ()):
        is_missing = np.isnan(values)
        gram = full_gram - features[:, is_missing] @ features[:, is_missing].T
        coefficients[sensor_index] = solve_ridge(gram, features @ np.nan_to_num(values), penalty)
    return SettingsResponse(
        setting_names=tuple(settings),
        sensor_names=tuple(sensors),
        setting_min=tuple(lower.tolist()),
        setting_max=tuple(upper.tolist()),
        degree=degree,
        sensor_means=tuple(sensor_means.tolist()),
        coefficients=tuple(map(tuple, coefficients.tolist())),
    )


def _compute_residuals(response: SettingsResponse, settings: np.ndarray, sensors: np.ndarray) -> np.ndarray:
    """Returns residuals [sensor, row] of `sensors` [row, sensor] given `settings` [setting, row]."""
    if not response.setting_names:
        return np.ascontiguousarray(sensors.T)
    coefficients = np.array(response.coefficients, np.float32)
    means, lower, upper = map(np.array, (response.sensor_means, response.setting_min, response.setting_max))
    residuals = np.empty(sensors.shape[::-1], np.float32)
    for start in range(0, len(sensors), _BLOCK_ROW_COUNT):
        block = slice(start, start + _BLOCK_ROW_COUNT)
        scaled = _scale_settings(settings[:, block], lower, upper).astype(np.float32)
        np.subtract(sensors[block].T, means[:, None], out=residuals[:, block])
        residuals[:, block] -= coefficients @ make_polynomial_features(scaled, response.degree)
    return residuals


def _compute_segment_moments(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Returns the means and then the standard deviations of the finite `values` [column, row] in each segment."""
    lengths = np.diff(starts, append=values.shape[1])
    counts, sums = lengths, np.add.reduceat(values, starts, axis=1)
    is_finite = None
    with np.errstate(invalid="ignore", divide="ignore"):
        if not np.isfinite(sums).all():
            is_finite = np.isfinite(values)
            counts = np.add.reduceat(is_finite, starts, axis=1, dtype=int)
            sums = np.add.reduceat(np.where(is_finite, values, 0), starts, axis=1)
        means = sums / counts
        deviations = np.repeat(means.astype(values.dtype), lengths, axis=1)
        deviations -= values
        if is_finite is not None:
            deviations = np.where(is_finite, deviations, 0)
        squared_sums = np.add.reduceat(np.square(deviations, out=deviations), starts, axis=1)
        return np.hstack([means.T, np.sqrt(squared_sums / counts).T])


def _compute_cycle_statistics(
    response: SettingsResponse, settings: np.ndarray, sensors: np.ndarray, starts: np.ndarray
) -> CycleStatistics:
    settings = np.ascontiguousarray(settings.T)
    residuals = _compute_residuals(response, settings, sensors)
    return _compute_segment_moments(settings, starts), _compute_segment_moments(residuals, starts)


def _make_frames(response: SettingsResponse, chunks: Sequence[CycleStatistics]) -> tuple[pd.DataFrame, pd.DataFrame]:
    settings, sensors = (np.concatenate(arrays) for arrays in zip(*chunks))
    sensor_suffixes = ("residual" if response.setting_names else "mean", "std")
    setting_names = [f"{name}_{suffix}" for suffix in ("mean", "std") for name in response.setting_names]
    sensor_names = [f"{name}_{suffix}" for suffix in sensor_suffixes for name in response.sensor_names]
    return pd.DataFrame(settings, columns=setting_names), pd.DataFrame(sensors, columns=sensor_names)


def aggregate_cycles(
    records: Records, response: SettingsResponse | None, statistics: Sequence[str] | None = None
) -> tuple[Records, SettingsResponse]:
    """Aggregates rows to the mean and standard deviation of each setting, and to statistics of each sensor.

    Args:
        records: Sorted records with many rows per cycle, or per day if they are dated.
        response: The regression saved in a run, or None to fit one.
        statistics: Any of "mean" and "std" (the default) of the residuals, and "min" and "max" of the readings. The
            failure criterion tests the first "min" or "max", and otherwise the mean.

    Returns:
        Records with one row per unit and cycle, and the regression that was applied.
    """
    cycles = np.floor(records.times) if records.is_dated else records.times
    is_first = np.append(True, (np.diff(records.unit_index) != 0) | (np.diff(cycles) != 0))
    cycle_index, starts = np.cumsum(is_first) - 1, np.flatnonzero(is_first)
    if response is None:
        is_static = records.sensors.groupby(records.unit_index).nunique().max() <= 1
        varying_sensors = records.sensors[records.sensors.columns[~is_static.to_numpy()]]
        fit_indices = np.flatnonzero(_is_early_life(records.unit_index[starts])[cycle_index])
        fit_indices = fit_indices[:: math.ceil(len(fit_indices) / _MAX_FIT_ROW_COUNT)]
        response = _fit_settings_response(records.settings.iloc[fit_indices], varying_sensors.iloc[fit_indices])
    raw_settings = records.settings[list(response.setting_names)].to_numpy(float)
    raw_sensors = records.sensors[list(response.sensor_names)].to_numpy(float)
    settings, sensors = _make_frames(response, [_compute_cycle_statistics(response, raw_settings, raw_sensors, starts)])

    statistics = list(dict.fromkeys(statistics or ("mean", "std")))
    extremes = [name for name in statistics if name in ("min", "max")]
    readings = records.sensors[list(response.sensor_names)].groupby(cycle_index)
    moments = sensors.loc[:, np.repeat(["mean" in statistics, "std" in statistics], len(response.sensor_names))]
    sensors = pd.concat([moments, *(readings.agg(name).add_suffix(f"_{name}") for name in extremes)], axis=1)

    reductions = {"failed": "max", "rul": "min", "criterion_value": next(iter(extremes), "mean")}
    groups = records.rows.groupby(cycle_index)
    outcomes = {name: groups[name].agg(reductions[name]).to_numpy() for name in reductions if name in records.rows}
    static = records.sensors.drop(columns=list(response.sensor_names)).groupby(cycle_index).first()
    last_rows = records.take_rows(np.append(starts[1:], len(cycles)) - 1)
    aggregated = dataclasses.replace(last_rows, settings=settings, sensors=pd.concat([sensors, static], axis=1))
    return aggregated.assign_columns(**outcomes), response


def read_flights(
    paths: Sequence[str], split: str, response: SettingsResponse | None
) -> tuple[list[Records], SettingsResponse]:
    """Reads N-CMAPSS files in chunks, and aggregates each flight to one row as `aggregate_cycles` does."""
    from cmapss_jax.datasets.ncmapss import open_splits

    with contextlib.ExitStack() as stack:
        file_splits = [stack.enter_context(open_splits(path, split)) for path in paths]
        response = response or _fit_flight_response([splits[0] for splits in file_splits])
        return [_make_flight_records(splits, response) for splits in file_splits], response


def _fit_flight_response(splits: Sequence["Split"]) -> SettingsResponse:
    from cmapss_jax.datasets.ncmapss import translate_errors

    early_flights = []
    for split in splits:
        flights = split.flights.sort_values(["unit", "cycle"])
        for flight in flights[_is_early_life(flights["unit"].to_numpy())].itertuples():
            early_flights.append((split, flight.start, flight.stop))
    stride = math.ceil(sum(stop - start for _, start, stop in early_flights) / _MAX_FIT_ROW_COUNT)

    frames = []
    for group in ("W", "X_s"):
        names, chunks = splits[0].column_names[group], []
        for split, start, stop in early_flights:
            with translate_errors(split.source):
                chunks.append(split.read_columns(group, slice(start, stop), names)[::stride].copy())
        values = np.concatenate(chunks)
        frames.append(pd.DataFrame(np.where(np.isfinite(values), values, np.nan), columns=names))
    return _fit_settings_response(*frames)


def _aggregate_flights(split: "Split", response: SettingsResponse) -> list[CycleStatistics]:
    from cmapss_jax.datasets.ncmapss import CHUNK_ROW_COUNT

    def aggregate_chunk(flights: pd.DataFrame) -> CycleStatistics:
        starts = flights["start"].to_numpy()
        row_slice = slice(starts[0], flights["stop"].iat[-1])
        settings = split.read_columns("W", row_slice, response.setting_names)
        sensors = split.read_columns("X_s", row_slice, response.sensor_names)
        return _compute_cycle_statistics(response, settings, sensors, starts - starts[0])

    chunks = [flights for _, flights in split.flights.groupby(split.flights["start"] // CHUNK_ROW_COUNT)]
    with ThreadPoolExecutor(2) as executor:
        return list(executor.map(aggregate_chunk, chunks))


def _make_flight_records(splits: Sequence["Split"], response: SettingsResponse) -> Records:
    from cmapss_jax.datasets.ncmapss import translate_errors

    chunks, frames = [], []
    for split in splits:
        with translate_errors(split.source):
            chunks += _aggregate_flights(split, response)
            rul = split.arrays["Y"][split.flights["start"].to_numpy()]
        frames.append(split.flights.assign(rul=rul.ravel().astype(float), split=split.name))
    flights = pd.concat(frames, ignore_index=True)
    ids = flights["unit"].map(normalize_id)
    if flights.groupby("unit")["split"].nunique().max() > 1:
        ids = flights["split"] + "/" + ids
    units, unit_index = factorize_ids(ids.tolist())

    rows = pd.DataFrame({"unit": unit_index, "time": flights["cycle"].astype(float), "table": np.int32(0)})
    rows = rows.assign(line=flights["start"] + 1, rul=flights["rul"], has_outcome=1.0, split=flights["split"])
    settings, sensors = _make_frames(response, chunks)
    return Records(
        table_names=(splits[0].source,),
        units=units,
        rows=rows,
        settings=settings,
        sensors=pd.concat([sensors, flights.filter(["Fc"]).astype(float)], axis=1),
        categories=pd.DataFrame(index=rows.index),
        columns=Columns(unit="unit", cycle="cycle", settings=list(settings), rul="Y"),
        excluded_columns=dict.fromkeys(("hs", "X_v", "T"), INTERNAL_STATE_REASON),
    )
