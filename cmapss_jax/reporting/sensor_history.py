"""The readings that a report charts and describes, in physical units."""

import dataclasses
from typing import Any

import numpy as np

from cmapss_jax.reporting.predictions import ReportInputs

_TREND_WINDOW_DIVISOR = 10  # the moving average spans 1/10 of the rows so far
_DRIFT_WINDOW_DIVISOR = 5  # drift compares the first and the last 1/5 of a record


@dataclasses.dataclass(frozen=True)
class SensorHistory:
    """The readings of every sensor that a report's runs read."""

    names: list[str]
    is_corrected: bool  # for the operating settings
    is_counter: np.ndarray  # [sensor_count]; counters are never corrected
    values: np.ndarray  # [row_count, sensor_count] NaN if missing or an outlier
    imputed_values: np.ndarray  # [row_count, sensor_count] model inputs, in noise standard deviations
    training_means: np.ndarray  # [unit_count, sensor_count] in the regime of each unit's last row
    noise_std: np.ndarray  # [unit_count, sensor_count]

    def compute_drift(self, row_slice: slice) -> np.ndarray:
        """Computes each sensor's absolute change over one unit's rows, in noise standard deviations."""
        values = self.imputed_values[row_slice]
        window_length = len(values) // _DRIFT_WINDOW_DIVISOR + 1
        return np.abs(values[-window_length:].mean(axis=0) - values[:window_length].mean(axis=0))


def make_sensor_history(inputs: ReportInputs) -> SensorHistory:
    """Collects every sensor that a run reads, mapped to the operating regime of each unit's last row."""
    fleet = inputs.fleet
    if not fleet.sensor_names:
        no_columns = np.empty((len(fleet.cycles), 0))
        return SensorHistory([], False, np.empty(0, bool), *[no_columns] * 2, *[no_columns[fleet.last_rows]] * 2)
    columns: dict[str, tuple[Any, ...]] = {}
    is_corrected = False
    for run in inputs.runs:
        scaler = run.model.scaler
        readings = scaler.apply(fleet)
        regime_indices = readings.regime_index[fleet.last_rows]
        means, stds = scaler.mean[regime_indices], scaler.std[regime_indices]
        values = np.column_stack([readings.fleet.get_sensor(name) for name in scaler.names]).astype(float)
        if scaler.regimes.required_names:
            corrected = means[fleet.unit_index] + stds[fleet.unit_index] * scaler.compute_z_scores(fleet)
            values, is_corrected = np.where(scaler.is_counter, values, corrected), True
        # One outlier would flatten a chart. A unit's last reading is kept, since it may be the onset of a fault.
        is_hidden = readings.is_outlier & ~scaler.is_counter
        is_hidden[fleet.last_rows] = False
        values[is_hidden] = np.nan
        arrays = scaler.is_counter, values, readings.values / scaler.noise_std, means, stds * scaler.noise_std
        columns.update(zip(scaler.names, zip(*(array.T for array in arrays))))
    return SensorHistory(list(columns), is_corrected, *(np.stack(field, axis=-1) for field in zip(*columns.values())))


def compute_trailing_means(values: np.ndarray) -> np.ndarray:
    """Computes a causal moving average of one unit's `values`, shape [row_count]. NaN stays NaN."""
    is_present = ~np.isnan(values)
    stops = np.arange(1, len(values) + 1)
    starts = np.maximum(stops - stops // _TREND_WINDOW_DIVISOR - 2, 0)
    sums, counts = np.r_[0, np.nancumsum(values)], np.r_[0, np.cumsum(is_present)]
    return np.where(is_present, (sums[stops] - sums[starts]) / np.maximum(counts[stops] - counts[starts], 1), np.nan)
