"""Our fault diagnosis: attribution of an alarm to sensors, and unsupervised clustering of fault modes."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np

UNCLASSIFIED = "unclassified"
_LINKAGE_DISTANCE = 0.3  # between unit vectors, about 17 degrees
_DENSE_UNIT_COUNT = 30  # fewer units leave wide gaps at random, so their linkage distance is larger
_MIN_MODE_FRACTION = 0.05  # of the units, for a cluster to be a mode
_MAX_CLUSTERED_UNIT_COUNT = 1000
_ROWS_PER_CHUNK = 4096


@dataclasses.dataclass(frozen=True)
class AttributionConfig:
    """Selects the sensors that an alarm is attributed to."""

    max_sensor_count: int = 3
    min_fraction: float = 0.4  # of the largest contribution, for a sensor to be listed

    def format_contributions(self, contributions: np.ndarray, sensor_names: Sequence[str]) -> np.ndarray:
        """Formats each row of `contributions`, shape [row_count, sensor_count], as in 'T50 up; phi down'."""
        top_indices = np.argsort(-np.abs(contributions), axis=1, kind="stable")[:, : self.max_sensor_count]
        top_values = np.take_along_axis(contributions, top_indices, axis=1)
        is_listed = np.abs(top_values) > self.min_fraction * np.abs(top_values[:, :1])

        # Rows share few distinct labels, so each label is encoded as an integer and formatted once.
        terms = [f"{name} up" for name in sensor_names] + [f"{name} down" for name in sensor_names]
        padding_index = len(terms)
        term_indices = np.where(is_listed, top_indices + len(sensor_names) * (top_values < 0), padding_index)
        keys = term_indices @ (padding_index + 1) ** np.arange(term_indices.shape[1])
        _, unique_indices, label_indices = np.unique(keys, return_index=True, return_inverse=True)
        labels = [
            "; ".join(terms[index] for index in row if index != padding_index) for row in term_indices[unique_indices]
        ]
        return np.array(labels, object)[label_indices]


def normalize_rows(drifts: np.ndarray) -> np.ndarray:
    """Scales each row of `drifts` to unit Euclidean length."""
    return drifts / np.maximum(np.linalg.norm(drifts, axis=1, keepdims=True), 1e-9)


@dataclasses.dataclass(frozen=True)
class FaultModes:
    """Clusters of the directions in which the training units degraded.

    Attributes:
        labels: A letter and a sensor signature for each mode, the most frequent mode first.
        signatures: Mean drift direction of each mode, shape [mode_count, sensor_count].
        example_directions: Drift directions of the clustered training units, shape [unit_count, sensor_count].
        example_modes: Mode index of each of those units, shape [unit_count].
        min_cosine: A drift whose cosine similarity to the nearest example is at most this is unclassified.
    """

    labels: tuple[str, ...]
    signatures: np.ndarray
    example_directions: np.ndarray
    example_modes: np.ndarray
    min_cosine: float = 0.6

    @classmethod
    def make_empty(cls, sensor_count: int = 0) -> Self:
        """Returns no modes, so that every alarm is unclassified."""
        return cls((), np.zeros((0, sensor_count)), np.zeros((0, sensor_count)), np.zeros(0, int))

    def classify(self, drifts: np.ndarray) -> np.ndarray:
        """Labels each row of `drifts` by its nearest example; a mode can be too wide to use its centroid."""
        mode_labels = np.array(self.labels, object)
        row_labels = np.full(len(drifts), UNCLASSIFIED, object)
        if not self.labels:
            return row_labels
        for start in range(0, len(drifts), _ROWS_PER_CHUNK):
            chunk = slice(start, start + _ROWS_PER_CHUNK)
            cosines = normalize_rows(drifts[chunk]) @ self.example_directions.T
            nearest_labels = mode_labels[self.example_modes[cosines.argmax(axis=1)]]
            row_labels[chunk] = np.where(cosines.max(axis=1) > self.min_cosine, nearest_labels, UNCLASSIFIED)
        return row_labels


def cluster_directions(drifts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Clusters the directions of `drifts` by single linkage, so that gaps in the data set the number of modes.

    Args:
        drifts: Shape [unit_count, sensor_count]. A large fleet is subsampled.

    Returns:
        The indices of the units that belong to a mode, and their mode indices. Mode 0 is the most frequent.
    """
    from scipy.cluster.hierarchy import fclusterdata

    unit_indices = np.arange(0, len(drifts), len(drifts) // _MAX_CLUSTERED_UNIT_COUNT + 1)
    if len(unit_indices) < 2:
        return np.zeros(0, int), np.zeros(0, int)
    max_distance = _LINKAGE_DISTANCE * max(1, np.sqrt(_DENSE_UNIT_COUNT / len(unit_indices)))
    clusters = fclusterdata(normalize_rows(drifts[unit_indices]), max_distance, criterion="distance", method="single")
    cluster_sizes = np.bincount(clusters)
    cluster_ranks = np.argsort(np.argsort(-cluster_sizes, kind="stable"))
    has_mode = cluster_sizes[clusters] >= max(2, _MIN_MODE_FRACTION * len(unit_indices))
    return unit_indices[has_mode], cluster_ranks[clusters[has_mode]]


def fit_fault_modes(drifts: np.ndarray, sensor_names: Sequence[str], attribution: AttributionConfig) -> FaultModes:
    """Fits modes to `drifts`, the final drift of each unit in alarm, shape [unit_count, sensor_count]."""
    unit_indices, mode_indices = cluster_directions(drifts)
    if not len(unit_indices):
        return FaultModes.make_empty(len(sensor_names))
    directions = normalize_rows(drifts[unit_indices])
    signatures = np.stack([directions[mode_indices == mode].mean(axis=0) for mode in range(mode_indices.max() + 1)])
    descriptions = attribution.format_contributions(signatures, sensor_names)
    labels = tuple(f"{chr(ord('A') + mode)}: {description}" for mode, description in enumerate(descriptions))
    return FaultModes(labels, signatures, directions, mode_indices)
