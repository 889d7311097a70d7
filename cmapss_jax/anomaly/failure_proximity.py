"""Our failure-proximity regressor (the `outlook` statistic), and its self-supervised targets.

Units that degrade in the same direction form a mode, and the most degraded records of a mode mark the end of its
degradation path. No target uses whether or when a unit failed. The regressor has the layers, prior and loss of the
Fisher autoencoder, but decodes the target in place of its inputs.
"""

import dataclasses
from typing import Any, Self

import numpy as np
from jaxtyping import Array, Float

from cmapss_jax.anomaly.diagnosis import cluster_directions, normalize_rows
from cmapss_jax.anomaly.ensemble import apply_ensemble
from cmapss_jax.anomaly.filters import MEDIUM, SHORT, FilterBank
from cmapss_jax.anomaly.fisher_autoencoder import Autoencoder, BoundAutoencoder
from cmapss_jax.anomaly.pca import compute_principal_axes
from cmapss_jax.data.fleet import Fleet

_MIN_DEGRADATION = 4.0  # change in one sensor that counts as degradation, in noise standard deviations
_MIN_DEGRADED_UNIT_COUNT = 3
_RIDGE_PENALTY = 0.005  # times the squared path length: no weight for differences far smaller than the path
_MIN_COMPLETE_FRACTION = 0.7  # of the most degraded records' progress; a record that stops sooner is censored
_END_PROGRESS = 0.95  # the progress that counts as the end of life
_MAX_PROXIMITY = 1.5


def has_degraded(initial_states: np.ndarray, final_states: np.ndarray) -> np.ndarray:
    """Returns True for units with a clear change in any sensor between two states, each [unit_count, sensor_count]."""
    return np.abs(final_states - initial_states).max(axis=1) > _MIN_DEGRADATION


def estimate_progress(fleet: Fleet, states: np.ndarray, initial_states: np.ndarray) -> np.ndarray | None:
    """Estimates a linear health index for each mode: 0 at the mode's median start and 1 at the end of its path.

    Args:
        fleet: The training units.
        states: Smoothed inputs, shape [row_count, sensor_count].
        initial_states: Mean inputs over each unit's first rows, shape [unit_count, sensor_count].

    Returns:
        The progress of each row, shape [row_count], or None if too few units degrade in a common direction.
    """
    final_states = states[fleet.last_rows]
    drifts = final_states - initial_states
    degraded_indices = np.flatnonzero(has_degraded(initial_states, final_states))
    if len(degraded_indices) < _MIN_DEGRADED_UNIT_COUNT:
        return None
    example_indices, example_modes = cluster_directions(drifts[degraded_indices])
    if not len(example_indices):
        return None
    example_indices = degraded_indices[example_indices]
    nearest_indices = np.argmax(normalize_rows(drifts) @ normalize_rows(drifts[example_indices]).T, axis=1)
    row_modes = example_modes[nearest_indices][fleet.unit_index]

    progress = np.zeros(len(states))
    for mode in range(example_modes.max() + 1):
        unit_indices = example_indices[example_modes == mode]
        origin = np.median(initial_states[unit_indices], axis=0)
        # With the initial state as a regressor, the fit finds whether a level or a change ends the path.
        features = np.hstack([final_states[unit_indices] - origin, initial_states[unit_indices] - origin])
        state_weights, initial_weights = np.split(_fit_progress_weights(features), 2)
        in_mode = row_modes == mode
        unit_offsets = (initial_states - origin) @ initial_weights
        progress[in_mode] = (states[in_mode] - origin) @ state_weights + unit_offsets[fleet.unit_index[in_mode]]
    return progress


def _fit_progress_weights(final_features: np.ndarray) -> np.ndarray:
    """Fits minimum-variance weights that map the uncensored rows of `final_features` [units, features] to 1."""
    complete_features = final_features
    for _ in range(3):
        mean = complete_features.mean(axis=0)
        offsets = complete_features - mean
        covariance = offsets.T @ offsets / len(offsets) + _RIDGE_PENALTY * (mean @ mean) * np.eye(len(mean))
        weights = np.linalg.solve(covariance, mean)
        weights /= weights @ mean
        final_progress = final_features @ weights
        complete_features = final_features[final_progress >= _MIN_COMPLETE_FRACTION * np.quantile(final_progress, 0.9)]
    return weights


def estimate_final_rul(fleet: Fleet, progress: np.ndarray, horizon: float) -> np.ndarray:
    """Extrapolates a rough RUL at each unit's last row, shape [unit_count]. It is `horizon` at zero progress."""
    remaining_fraction = np.clip(1 - progress[fleet.last_rows] / _END_PROGRESS, 0, 1)
    return horizon * remaining_fraction**2  # degradation tends to accelerate


def compute_proximity_targets(fleet: Fleet, progress: np.ndarray, horizon: float) -> np.ndarray:
    """Computes a ramp in time, shape [row_count]: 0 until `horizon` cycles before the end of the path, and 1 there."""
    end_cycles = np.minimum.reduceat(np.where(progress >= _END_PROGRESS, fleet.cycles, np.inf), fleet.first_rows)
    end_cycles = np.minimum(end_cycles, fleet.cycles[fleet.last_rows] + estimate_final_rul(fleet, progress, horizon))
    return np.clip(1 - (end_cycles[fleet.unit_index] - fleet.cycles) / horizon, 0, _MAX_PROXIMITY)


@dataclasses.dataclass(frozen=True)
class ProximityFeatures:
    """The regressor's inputs: contrasts of the running means along the principal axes, and the elapsed cycles.

    Attributes:
        projection: Maps flattened running means to contrasts, shape [4 * sensor_count, feature_count - 1].
        cycle_scale: Divides the elapsed cycles.
        max_elapsed_cycles: Elapsed cycles are clipped to this, the longest training record.
        scale: Where the arcsinh transform starts to compress each feature, shape [feature_count].
        center: Subtracted after that transform, shape [feature_count].
        input_gain: Multiplies the features. The Fisher loss assumes unit noise in inputs and outputs, and the noise
            in both is far smaller than their range.
        output_gain: Multiplies the target, for the same reason.
    """

    projection: np.ndarray
    cycle_scale: float
    max_elapsed_cycles: float
    scale: np.ndarray
    center: np.ndarray
    input_gain: float = 20.0
    output_gain: float = 30.0

    @classmethod
    def fit(cls, fleet: Fleet, filter_bank: FilterBank, running_means: np.ndarray, axis_count: int) -> Self:
        """Fits the transform to `running_means`, shape [row_count, 4, sensor_count]."""
        filter_count = running_means.shape[1]
        differences = np.eye(filter_count) - np.eye(filter_count, k=-1)  # each mean minus the next; the last unchanged
        axes = compute_principal_axes(running_means[:, SHORT], axis_count)
        projection = np.kron(differences, axes).astype(np.float32)
        median_magnitude = np.median(np.abs(running_means.reshape(len(running_means), -1) @ projection), axis=0)
        scale = np.r_[3 * np.maximum(median_magnitude, 0.01), 1].astype(np.float32)
        cycle_scale = float(filter_bank.cycle_step * filter_bank.time_constants[MEDIUM])
        max_elapsed_cycles = float(_compute_elapsed_cycles(fleet).max())
        uncentered = cls(projection, cycle_scale, max_elapsed_cycles, scale, np.zeros_like(scale))
        center = np.zeros_like(scale)
        center[-1] = np.median(uncentered.transform(fleet, running_means)[:, -1]) / uncentered.input_gain
        return dataclasses.replace(uncentered, center=center)

    def transform(self, fleet: Fleet, running_means: np.ndarray) -> np.ndarray:
        """Computes the features of `running_means`, shape [row_count, feature_count]."""
        features = np.empty((len(running_means), len(self.scale)), np.float32)
        features[:, :-1] = running_means.reshape(len(running_means), -1) @ self.projection
        features[:, -1] = np.minimum(_compute_elapsed_cycles(fleet), self.max_elapsed_cycles) / self.cycle_scale
        return self.input_gain * (np.arcsinh(features / self.scale) - self.center)


def _compute_elapsed_cycles(fleet: Fleet) -> np.ndarray:
    return fleet.cycles - fleet.cycles[fleet.first_rows][fleet.unit_index]


@dataclasses.dataclass(frozen=True)
class FailureProximityRegressor:
    """An ensemble trained on whole records to predict `compute_proximity_targets`."""

    features: ProximityFeatures
    network: Autoencoder
    member_params: dict[str, Any]  # with a leading member axis

    def predict_proximity(
        self, fleet: Fleet, running_means: np.ndarray, fold_indices: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Predicts the proximity and its standard deviation over members, each of shape [row_count]."""
        inputs = self.features.transform(fleet, running_means)
        mean, std = apply_ensemble(_decode_target, self.network, self.member_params, inputs, fold_indices)
        return np.maximum(mean[:, 0], 0) / self.features.output_gain, std[:, 0] / self.features.output_gain


def _decode_target(model: BoundAutoencoder, features: Float[Array, "features rows"]) -> list[Array]:
    return list(model.reconstruct(features))
