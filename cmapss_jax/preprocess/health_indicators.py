"""Health indicators: linear projections on the few directions in which sensors drift, scaled to unit noise."""

import dataclasses
from typing import NamedTuple

import numpy as np

from cmapss_jax.data.fleet import Fleet
from cmapss_jax.preprocess import causal
from cmapss_jax.preprocess.regimes import has_fixed_regimes
from cmapss_jax.preprocess.scaling import Readings
from cmapss_jax.preprocess.trends import TrendSmoother, make_trend_smoother

_MAX_INDICATOR_COUNT = 8
_MIN_SIGNAL_TO_NOISE = 0.09  # variance of a direction's trend over that of its noise
_REFINEMENT_COUNT = 2
_MIN_SETTING_VARIANCE = 1e-3  # of a setting's first differences
_NOISE_FLOOR_FRACTION = 0.05  # of each sensor's noise variance, assumed independent of the other sensors


@dataclasses.dataclass(frozen=True)
class HealthIndicators:
    """A fleet whose sensors are health indicators, with the precision (inverse noise variance) of each value."""

    fleet: Fleet
    precision: np.ndarray  # [row_count, indicator_count]
    is_restart: np.ndarray | None = None  # [row_count] where `compute_weighted_means` discards the history

    def take_rows(self, mask: np.ndarray) -> "HealthIndicators":
        """Selects rows by a boolean `mask`, shape [row_count]."""
        is_restart = None if self.is_restart is None else self.is_restart[mask]
        return HealthIndicators(self.fleet.take_rows(mask), self.precision[mask], is_restart)

    def take_units(self, mask: np.ndarray) -> "HealthIndicators":
        """Selects units by a boolean `mask`, shape [unit_count]."""
        return self.take_rows(mask[self.fleet.unit_index])

    def compute_weighted_means(self, powers: np.ndarray, row_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns causal means under the weights `precision * (age / current_age) ** power`, and the weight sums.

        Both have shape [len(row_indices), len(powers), indicator_count]. They are invariant to the time scale.
        """
        ages, dtype = self.fleet.cycles, self.fleet.sensors.dtype
        age_ratios = np.maximum(causal.shift_within_units(self.fleet, ages, 0), 1e-30) / np.maximum(ages, 1e-30)
        decay = np.exp(np.maximum(np.log(age_ratios).astype(dtype)[:, None] * powers.astype(dtype), -40))
        if self.is_restart is not None:
            decay[self.is_restart] = 0
        return causal.apply_filter_bank(self.fleet, self.fleet.sensors, self.precision, decay, row_indices)


@dataclasses.dataclass(frozen=True)
class HealthIndicatorProjection:
    """Generalized least-squares estimator of the indicators, with a sensor response and noise per regime.

    Attributes:
        offsets: Shape [regime_count, input_count]. The inputs are the sensors and then the continuous settings.
        projections: Shape [regime_count, input_count, indicator_count].
        precisions: Shape [regime_count, indicator_count].
        responses: Loadings of the sensor-based indicators, shape [regime_count, sensor_indicator_count, sensor_count].
        imputation_penalty: Ridge penalty toward imputed values. It dominates where under 5% of a signal is observed.
        min_precision_fraction: Precision of a row with no readings, relative to a complete row.
    """

    offsets: np.ndarray
    projections: np.ndarray
    precisions: np.ndarray
    responses: np.ndarray
    imputation_penalty: float = 3e-3
    min_precision_fraction: float = 1e-3

    def apply(self, readings: Readings, dtype: type = np.float32) -> HealthIndicators:
        """Computes the indicators and their precision, shape [row_count, indicator_count]."""
        regime_index, values = np.asarray(readings.regime_index), np.asarray(readings.values)
        is_imputed = np.asarray(readings.is_imputed)
        columns = [*values.T, *np.asarray(readings.continuous_settings).T]
        indicators = self._project_columns(columns, regime_index, dtype)
        precision: np.ndarray = np.asarray(self.precisions, dtype).take(regime_index, axis=0)
        incomplete_indices, count = np.flatnonzero(is_imputed.any(axis=1)), self.responses.shape[1]
        for regime in np.unique(regime_index[incomplete_indices]):
            row_indices = incomplete_indices[regime_index[incomplete_indices] == regime]
            indicators[row_indices, :count], precision_fractions = self._estimate_from_observed(
                regime, indicators[row_indices, :count], values[row_indices], ~is_imputed[row_indices]
            )
            precision[row_indices, :count] *= precision_fractions
        names = tuple(f"signal {index + 1}" for index in range(indicators.shape[1]))
        return HealthIndicators(dataclasses.replace(readings.fleet, sensors=indicators, sensor_names=names), precision)

    def _project_columns(self, columns: list[np.ndarray], regime_index: np.ndarray, dtype: type) -> np.ndarray:
        """Accumulates one column at a time, because a matrix product's rounding would depend on the row count."""
        projections = np.asarray(self.projections)
        sums: np.ndarray = np.zeros((projections.shape[2], len(regime_index)), dtype)
        for total, projection in zip(sums, projections.T.astype(dtype)):
            for column, weights in zip(columns, projection):
                total += column * (weights.take(regime_index) if len(weights) > 1 else weights[0])
        projected_offsets: np.ndarray = np.einsum("rs,rsd->rd", self.offsets, projections).astype(dtype)
        return sums.T - projected_offsets.take(regime_index, axis=0)

    def _estimate_from_observed(
        self, regime_index: int, initial: np.ndarray, values: np.ndarray, is_observed: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the indicators given only the observed sensors, and the fraction of precision that remains.

        A failed sensor's imputed value would mask degradation. Unobservable directions keep their `initial` value.
        """
        response = np.asarray(self.responses[regime_index])
        indicator_count, sensor_count = response.shape
        projection = np.asarray(self.projections[regime_index, :sensor_count, :indicator_count])
        residuals = values - np.asarray(self.offsets[regime_index, :sensor_count]) - initial @ response
        innovations = (is_observed * residuals) @ projection
        # [row_count, indicator_count, indicator_count] gain from true to estimated indicators via the observed sensors.
        gain = np.tensordot(is_observed, response.T[:, :, None] * projection[:, None, :], 1)
        gram = gain @ gain.mT + self.imputation_penalty * np.eye(indicator_count)
        correction = np.linalg.solve(gram, gain @ innovations[..., None])[..., 0]
        return initial + correction, np.clip(np.diagonal(gain, axis1=1, axis2=2), self.min_precision_fraction, 1)


class _SensorResponse(NamedTuple):
    """Linear model of the sensors given the indicators. Stacked instances have a leading regime axis."""

    offset: np.ndarray  # [sensor_count]
    response: np.ndarray  # [indicator_count, sensor_count]
    projection: np.ndarray  # [sensor_count, indicator_count] generalized least squares
    information: np.ndarray  # [indicator_count, indicator_count] Fisher information of one row


def fit_health_projection(readings: Readings, noise_std: np.ndarray) -> HealthIndicatorProjection:
    """Finds the directions of highest trend-to-noise ratio, and refines them by alternating least squares.

    Args:
        readings: Preprocessed training fleet.
        noise_std: `Scaler.noise_std`, shape [sensor_count].

    Returns:
        A projection on at least one sensor-based indicator, followed by any setting-based ones.
    """
    fleet, values = readings.fleet, np.asarray(readings.values, float)
    regime_index = np.asarray(readings.regime_index)
    regime_masks = [regime_index == index for index in range(regime_index.max() + 1)]
    is_pooled = has_fixed_regimes(fleet, regime_index)
    regime_masks = [np.ones(len(values), bool)] if is_pooled else regime_masks
    smooth, term_count = make_trend_smoother(fleet)
    noise_covariance = np.diag(np.asarray(noise_std) ** 2)

    # Only within-unit variation counts: a direction in which units merely differ would let a model memorize them.
    unit_means = np.add.reduceat(values, fleet.first_rows) / fleet.lengths[:, None]
    centered, noise_floor = values - unit_means[fleet.unit_index], _NOISE_FLOOR_FRACTION * noise_covariance
    indicators = values @ _find_drift_axes(fleet, centered, smooth, term_count, noise_floor, min_axis_count=1)

    for _ in range(_REFINEMENT_COUNT):
        fitted = _fit_responses(smooth(indicators), values, regime_masks, noise_covariance)
        for mask, offset, projection in zip(regime_masks, fitted.offset, fitted.projection):
            indicators[mask] = (values[mask] - offset) @ projection

    if is_pooled:
        fitted = _SensorResponse(*(array.repeat(regime_index.max() + 1, axis=0) for array in fitted))

    # Load can determine the degradation rate, so persistent differences in the settings are indicators too.
    settings = np.asarray(readings.continuous_settings, float)
    noise_floor = _MIN_SETTING_VARIANCE * np.eye(settings.shape[1])
    setting_axes = _find_drift_axes(fleet, settings, smooth, term_count, noise_floor, min_axis_count=0)
    return _build_projection(fitted, setting_axes)


def _find_drift_axes(
    fleet: Fleet,
    values: np.ndarray,
    smooth: TrendSmoother,
    term_count: int,
    noise_floor: np.ndarray,
    min_axis_count: int,
) -> np.ndarray:
    """Returns the significant principal axes of the noise-whitened trends, shape [column_count, axis_count]."""
    differences = causal.compute_scaled_differences(fleet, values)
    noise_covariance = differences.T @ differences / max(len(differences), 1) + noise_floor
    whitening_matrix = np.linalg.inv(np.linalg.cholesky(noise_covariance)).T
    trends = smooth(values - values.mean(axis=0)) @ whitening_matrix
    eigenvalues, eigenvectors = np.linalg.eigh(trends.T @ trends / len(trends))
    # The upper edge of the Marchenko-Pastur distribution: the largest eigenvalue of smoothed noise alone.
    noise_edge = term_count / len(values) * (1 + np.sqrt(values.shape[1] / term_count)) ** 2
    axis_count = np.clip((eigenvalues > noise_edge + _MIN_SIGNAL_TO_NOISE).sum(), min_axis_count, _MAX_INDICATOR_COUNT)
    return whitening_matrix @ eigenvectors[:, ::-1][:, :axis_count]


def _fit_responses(
    trends: np.ndarray, values: np.ndarray, regime_masks: list[np.ndarray], noise_covariance: np.ndarray
) -> _SensorResponse:
    """Fits each regime's response to `trends`, in a basis that whitens the mean noise and nearly diagonalizes each."""
    responses = [_fit_response(trends[mask], values[mask], noise_covariance) for mask in regime_masks]
    offset, response, projection, information = map(np.array, zip(*responses))
    basis = np.linalg.cholesky(information.mean(axis=0))
    if len(information) > 1:
        deviations = _change_basis(information, basis) - np.eye(len(basis))
        basis = basis @ np.linalg.eigh((deviations @ deviations).sum(axis=0)).eigenvectors
    response = np.linalg.solve(basis, response)
    return _SensorResponse(offset, response, projection @ basis, _change_basis(information, basis))


def _fit_response(trends: np.ndarray, values: np.ndarray, noise_covariance: np.ndarray) -> _SensorResponse:
    design = np.c_[trends, np.ones(len(trends))]
    coefficients = np.linalg.lstsq(design, values)[0]
    response, offset = coefficients[:-1], coefficients[-1]
    residuals = values - design @ coefficients
    shrinkage = _NOISE_FLOOR_FRACTION + 2 * len(noise_covariance) / len(values)  # larger in a regime with few rows
    covariance = residuals.T @ residuals / len(values) + shrinkage * noise_covariance
    weighted_response = np.linalg.solve(covariance, response.T)
    information = response @ weighted_response + 1e-6 * np.eye(len(response))
    return _SensorResponse(offset, response, weighted_response @ np.linalg.inv(information), information)


def _change_basis(information: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Returns `inv(basis) @ information @ inv(basis).T` for each regime."""
    return np.linalg.solve(basis, np.linalg.solve(basis, information).mT)


def _build_projection(fitted: _SensorResponse, setting_axes: np.ndarray) -> HealthIndicatorProjection:
    """Appends an indicator of unit precision for each column of `setting_axes`."""
    regime_count, sensor_count, indicator_count = fitted.projection.shape
    setting_count, axis_count = setting_axes.shape
    projections = np.zeros((regime_count, sensor_count + setting_count, indicator_count + axis_count))
    projections[:, :sensor_count, :indicator_count] = fitted.projection
    projections[:, sensor_count:, indicator_count:] = setting_axes
    offsets = np.c_[fitted.offset, np.zeros((regime_count, setting_count))]
    variances = np.diagonal(np.linalg.inv(fitted.information), axis1=1, axis2=2)
    precisions = np.c_[1 / variances, np.ones((regime_count, axis_count))]
    return HealthIndicatorProjection(offsets, projections, precisions, fitted.response)
