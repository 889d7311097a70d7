"""A sample of training rows with their outcomes, for case-based explanation by nearest neighbors."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from cmapss_jax.data.fleet import Fleet
from cmapss_jax.preprocess import causal
from cmapss_jax.preprocess.labels import subsample_indices
from cmapss_jax.preprocess.scaling import Scaler
from cmapss_jax.survival.targets import make_survival_targets

_MAX_CASE_COUNT = 6000
_MAX_NEIGHBOR_COUNT = 20
_MAX_DISTANCE = 0.5  # weighted root mean square, in standard deviations of the descriptors
_AGE_WEIGHT = 0.5  # the sensors' weights sum to 1
_LEVEL_WINDOW_LENGTH = 5
_ROWS_PER_BATCH = 120_000


@dataclasses.dataclass(frozen=True)
class ReferenceCases:
    """Evenly spaced training rows. Arrays have shape [case_count] unless noted."""

    is_sparse: np.ndarray  # [sensor_count] counters that are mostly 0, such as counts of an error code
    descriptors: np.ndarray  # [case_count, sensor_count] the result of `compute_descriptors`
    ages: np.ndarray
    residual_times: np.ndarray  # time from the row to failure or censoring
    event_observed: np.ndarray
    unit_indices: np.ndarray

    def find_neighbors(self, descriptors: np.ndarray, age: float, weights: Mapping[int, float]) -> np.ndarray:
        """Finds the cases within `_MAX_DISTANCE` of one row, at most one per training unit.

        Args:
            descriptors: The row's result of `compute_descriptors`, shape [sensor_count].
            age: The row's age.
            weights: Positive weights of the sensors to compare, by sensor index.

        Returns:
            At most `_MAX_NEIGHBOR_COUNT` case indices, nearest first.
        """
        sensor_indices = list(weights)
        cases = np.c_[self.ages, self.descriptors[:, sensor_indices]]
        differences = (cases - np.r_[age, descriptors[sensor_indices]]) / np.maximum(cases.std(axis=0), 1e-9)
        total_weight = sum(weights.values())
        column_weights = [_AGE_WEIGHT, *(weight / total_weight for weight in weights.values())]
        distances = np.sqrt(np.average(differences**2, axis=1, weights=column_weights))
        near_indices = np.flatnonzero(distances <= _MAX_DISTANCE)
        near_indices = near_indices[np.argsort(distances[near_indices], kind="stable")]
        _, first_indices = np.unique(self.unit_indices[near_indices], return_index=True)
        return near_indices[np.sort(first_indices)[:_MAX_NEIGHBOR_COUNT]]


def fit_reference_cases(scaler: Scaler, fleet: Fleet) -> ReferenceCases:
    """Samples up to `_MAX_CASE_COUNT` rows of a training `fleet` that precede their unit's failure or censoring."""
    row_indices = np.flatnonzero(fleet.cycles < fleet.durations[fleet.unit_index])
    targets = make_survival_targets(fleet, row_indices[subsample_indices(len(row_indices), _MAX_CASE_COUNT)])
    is_sparse = scaler.is_counter & [np.mean(fleet.get_sensor(name) == 0) > 0.5 for name in scaler.names]
    descriptors = compute_descriptors(scaler, fleet, is_sparse, targets.row_indices)
    ages = fleet.cycles[targets.row_indices]
    return ReferenceCases(
        is_sparse, descriptors, ages, targets.residual_times, targets.event_observed, targets.unit_indices
    )


def compute_descriptors(scaler: Scaler, fleet: Fleet, is_sparse: np.ndarray, row_indices: np.ndarray) -> np.ndarray:
    """Computes each sensor's recent mean z-score or, where `is_sparse`, the recency of its last nonzero reading.

    Args:
        scaler: The model's preprocessor.
        fleet: The units.
        is_sparse: Shape [sensor_count]. Recency is 1 at a nonzero reading, 1/2 one time step later, and 0 before any.
        row_indices: Increasing row indices, shape [row_count].

    Returns:
        Float16 values, shape [row_count, sensor_count].
    """
    is_selected = np.isin(np.arange(len(fleet.cycles)), row_indices)
    blocks = []
    for batch in fleet.iterate_batches(_ROWS_PER_BATCH):
        mask, is_selected = np.split(is_selected, [len(batch.cycles)])
        readings, indices = scaler.apply(batch), np.flatnonzero(mask)
        lags = np.minimum(np.arange(_LEVEL_WINDOW_LENGTH), batch.time_index[indices, None])
        block = readings.values[indices[:, None] - lags].mean(axis=1)
        for sensor_index in np.flatnonzero(is_sparse):
            is_event = readings.fleet.get_sensor(scaler.names[sensor_index]) > 0
            event_indices = causal.find_latest_rows(batch, is_event)[indices]
            elapsed_times = np.where(event_indices >= 0, batch.cycles[indices] - batch.cycles[event_indices], np.inf)
            block[:, sensor_index] = 1 / (1 + elapsed_times / scaler.sampling.time_step)
        blocks.append(block)
    max_value = np.finfo(np.float16).max
    return np.concatenate(blocks).clip(-max_value, max_value).astype(np.float16)
