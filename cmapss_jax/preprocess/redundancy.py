"""Sensor fault detection and isolation by analytical redundancy, and imputation of invalid readings.

Degradation moves many sensors together, so a Gaussian model predicts each sensor from the others. A sensor bias, or
a fault mode absent from training, leaves residuals larger than those of any out-of-fold unit. The sensor with the
largest residual is isolated and the others are tested again, until every residual is within its threshold.

Three causal filters are tested: a short moving mean, a long moving mean, and the short minus the expanding mean.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np

from cmapss_jax.data.fleet import Fleet
from cmapss_jax.preprocess import causal
from cmapss_jax.preprocess.config import PreprocessConfig
from cmapss_jax.preprocess.screening import SensorRanges
from cmapss_jax.transforms import smooth_values

_SHORT_MEAN, _LONG_MEAN, _DRIFT = range(3)  # indices on the filter axis
_FOLD_COUNT = 5
_MAX_FIT_ROW_COUNT = 100_000
_RELATIVE_JITTER = 1e-4  # keeps the covariance of duplicated sensors invertible


@dataclasses.dataclass(frozen=True)
class AnalyticalRedundancyModel:
    """Joint Gaussian distribution of the filtered z-scores in training.

    Attributes:
        sensor_indices: Modeled sensors, as indices into the scaler's sensors, shape [modeled_count].
        mean: Shape [filter_count, modeled_count].
        covariance: Shape [filter_count, modeled_count, modeled_count].
        thresholds: On standardized residuals, infinite for an unpredictable sensor. Same shape as `mean`.
    """

    sensor_indices: np.ndarray
    mean: np.ndarray
    covariance: np.ndarray
    thresholds: np.ndarray


def fit_redundancy_model(
    fleet: Fleet,
    values: np.ndarray,
    is_imputed: np.ndarray,
    is_excluded: np.ndarray,
    sensor_relevance: np.ndarray,
    config: PreprocessConfig,
) -> AnalyticalRedundancyModel | None:
    """Fits on sensors of positive relevance, with arrays as in `isolate_faulty_sensors`. None if none is testable."""
    ranked_indices = np.argsort(-sensor_relevance, kind="stable")[: config.max_redundant_sensor_count]
    sensor_indices = np.sort(ranked_indices[sensor_relevance[ranked_indices] > 0])
    if len(sensor_indices) < 2:
        return None
    unit_mask = np.arange(len(fleet.units)) % -(-len(values) // _MAX_FIT_ROW_COUNT) == 0
    if unit_mask.sum() >= _FOLD_COUNT:
        mask = unit_mask[fleet.unit_index]
        fleet, values = fleet.take_rows(mask), values[mask]
        is_imputed, is_excluded = is_imputed[mask], is_excluded[mask]
    filtered, confidence = _apply_filters(fleet, values, is_imputed, sensor_indices, config)
    confidence = confidence[:, None] * ~is_excluded[:, sensor_indices].any(axis=1)
    weights = confidence**2
    complete_units = np.unique(fleet.unit_index[weights[_LONG_MEAN, 0] > 0])
    if len(complete_units) < _FOLD_COUNT:
        return None

    # Thresholds come from each unit's peak out-of-fold residual.
    fold_index = np.searchsorted(complete_units, fleet.unit_index) % _FOLD_COUNT
    residuals = np.zeros(filtered.shape, np.float32)
    for fold in range(_FOLD_COUNT):
        is_in_fold = fold_index == fold
        mean, covariance = _compute_moments(filtered[..., ~is_in_fold], weights[..., ~is_in_fold])
        centered = filtered[..., is_in_fold] - mean[..., None]
        residuals[..., is_in_fold] = _compute_residual_matrices(covariance) @ centered
    peaks = np.maximum.reduceat(np.abs(residuals) * confidence, fleet.first_rows, axis=2)[..., complete_units]

    mean, covariance = _compute_moments(filtered, weights)
    thresholds = _compute_thresholds(peaks, config)
    r_squared = 1 - 1 / (np.diag(np.linalg.inv(covariance[_LONG_MEAN])) * np.diag(covariance[_LONG_MEAN]))
    thresholds[:, r_squared < config.min_explained_fraction] = np.inf
    if not np.isfinite(thresholds).any():
        return None
    return AnalyticalRedundancyModel(sensor_indices, mean, covariance, thresholds)


def isolate_faulty_sensors(
    model: AnalyticalRedundancyModel,
    fleet: Fleet,
    values: np.ndarray,
    is_imputed: np.ndarray,
    is_excluded: np.ndarray,
    interpolated_indices: np.ndarray,
    config: PreprocessConfig,
) -> tuple[np.ndarray, np.ndarray]:
    """Finds, causally, the sensors that are inconsistent with the others.

    Args:
        model: The fitted model.
        fleet: Defines the unit boundaries.
        values: Finite z-scores, shape [row_count, sensor_count].
        is_imputed: True where a value is not a reading, same shape.
        is_excluded: True where a sensor is already known to be invalid, same shape.
        interpolated_indices: Rows between regimes, whose levels are too uncertain to test.

    Returns:
        `(is_faulty, residual_score)`: a mask like `values`, and each row's maximum of residual / threshold.
    """
    filtered, confidence = _apply_filters(fleet, values, is_imputed, model.sensor_indices, config)
    filtered -= model.mean[..., None].astype(np.float32)
    confidence[:_DRIFT, interpolated_indices] = 0
    is_tested = ~np.asarray(is_excluded)[:, model.sensor_indices]
    is_valid = is_tested.copy()
    residual_score = np.zeros(len(values), np.float32)
    pending_indices = np.arange(len(values))
    tie_fraction = 1.0
    while len(pending_indices):
        tie_fraction *= config.residual_tie_fraction  # a row with many faults isolates more sensors per iteration
        exceeds_threshold = np.zeros(len(pending_indices), bool)
        for sensor_mask, group in group_rows_by_mask(is_valid[pending_indices]):
            rows = slice(None) if len(group) == len(values) else pending_indices[group]
            scores, is_isolated = _score_residuals(
                model, sensor_mask, filtered[..., rows], confidence[..., rows], tie_fraction
            )
            residual_score[rows] = np.maximum(residual_score[rows], scores)
            is_valid[pending_indices[group[scores > 1]]] &= ~is_isolated
            exceeds_threshold[group] = scores > 1
        pending_indices = pending_indices[exceeds_threshold]
    is_faulty = np.zeros(values.shape, bool, order="F")
    is_faulty[:, model.sensor_indices] = is_tested & ~is_valid
    # Rounded, because the last digits of a matrix product depend on the row count.
    return is_faulty, residual_score.round(2)


def _score_residuals(
    model: AnalyticalRedundancyModel,
    sensor_mask: np.ndarray,
    filtered: np.ndarray,
    confidence: np.ndarray,
    tie_fraction: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each row's score over `sensor_mask`, and a mask of the sensors to isolate in each row with score > 1.

    Isolation ignores the thresholds: removing the sensor with the largest standardized residual maximizes the
    likelihood of the others. Sensors with at least `tie_fraction` of that residual are isolated too.
    """
    submatrix = np.ix_(np.arange(len(filtered)), sensor_mask, sensor_mask)
    matrices = np.zeros(model.covariance.shape, np.float32)
    matrices[submatrix] = _compute_residual_matrices(model.covariance[submatrix])
    ratios = (matrices / model.thresholds[..., None].astype(np.float32)) @ filtered
    np.abs(ratios, out=ratios)
    filter_scores = ratios.max(axis=1) * confidence
    scores = filter_scores.max(axis=0)

    row_indices = np.flatnonzero(scores > 1)
    residuals = np.abs(matrices @ filtered[..., row_indices]) * np.isfinite(model.thresholds)[..., None]
    residuals = residuals[filter_scores[:, row_indices].argmax(axis=0), :, np.arange(len(row_indices))]
    return scores, residuals >= tie_fraction * residuals.max(axis=1, keepdims=True)


def group_rows_by_mask(masks: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields each unique row of the boolean matrix `masks`, with the indices of the rows that equal it."""
    if not len(masks):
        return
    if masks.all():
        yield masks[0], np.arange(len(masks))
        return
    packed = np.packbits(masks, axis=1)
    order = np.lexsort(packed.T)
    is_boundary = (np.diff(packed[order], axis=0) != 0).any(axis=1)
    for row_indices in np.split(order, np.flatnonzero(is_boundary) + 1):
        yield masks[row_indices[0]], row_indices


def _apply_filters(
    fleet: Fleet, values: np.ndarray, is_imputed: np.ndarray, sensor_indices: np.ndarray, config: PreprocessConfig
) -> tuple[np.ndarray, np.ndarray]:
    """Returns filtered values [filter_count, modeled_count, row_count] and a confidence [filter_count, row_count].

    The confidence, in [0, 1], is the standard error of a full window's mean over that of the available readings.
    """
    values = np.asarray(values)
    imputed_fractions = np.zeros(len(values))
    if is_imputed.any():
        imputed_fractions = np.asarray(is_imputed)[:, sensor_indices].mean(axis=1)
    has_reading = imputed_fractions < 1  # other rows repeat the previous output
    rows = slice(None) if has_reading.all() else has_reading
    reading_counts = causal.count_cumulative(fleet, has_reading)
    time_index = reading_counts[rows].astype(np.int32) - 1
    lengths = (config.short_window_length, config.long_window_length)
    filtered = np.empty((3, len(sensor_indices), len(time_index)), np.float32)
    for index, sensor_index in enumerate(sensor_indices):
        short, long, expanding = smooth_values(values[rows, sensor_index], (*lengths, len(values)), time_index)
        filtered[_SHORT_MEAN, index], filtered[_LONG_MEAN, index] = short, long
        np.subtract(short, expanding, out=filtered[_DRIFT, index])
    if not has_reading.all():
        latest_indices = np.cumsum(has_reading)
        filtered = np.pad(filtered, [(0, 0), (0, 0), (1, 0)]).take(latest_indices, axis=2)
        imputed_fractions = np.r_[0, imputed_fractions[has_reading]][latest_indices]

    window_fractions = np.minimum(reading_counts / np.array([*lengths, config.short_window_length])[:, None], 1)
    # Forward-filling a fraction p of the readings multiplies the variance of their mean by (1 + p) / (1 - p).
    efficiency = (1 - imputed_fractions) / (1 + imputed_fractions)
    return filtered, np.sqrt(window_fractions * efficiency).astype(np.float32)


def _compute_moments(filtered: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each filter's weighted mean and covariance. `weights` has shape [filter_count, 1, row_count]."""
    weights = weights / weights.sum(axis=2, keepdims=True, dtype=float)
    mean = (weights * filtered).sum(axis=2)
    centered = filtered - mean[..., None]
    covariance = (weights * centered) @ centered.mT
    identity = np.eye(filtered.shape[1])
    return mean, covariance * (1 + _RELATIVE_JITTER * identity) + 1e-9 * identity


def _compute_residual_matrices(covariance: np.ndarray) -> np.ndarray:
    """Returns the linear maps from centered values to standardized leave-one-out residuals."""
    precision = np.linalg.inv(covariance)
    return precision / np.sqrt(np.diagonal(precision, axis1=1, axis2=2))[..., None]


def _compute_thresholds(peaks: np.ndarray, config: PreprocessConfig) -> np.ndarray:
    """Extrapolates thresholds from `peaks` [filter_count, modeled_count, unit_count], further for heavier tails."""
    unit_count = peaks.shape[2]
    median_peaks = np.maximum(np.median(peaks, axis=2), 1)
    max_peaks = np.sort(peaks, axis=2)[..., -1 - int(config.faulty_unit_fraction * unit_count)]
    thresholds = max_peaks * np.maximum(max_peaks / median_peaks, 1) ** config.threshold_tail_exponent
    small_sample_factor = 1 + (config.small_fleet_unit_count / unit_count) ** 1.5
    return small_sample_factor * np.maximum(thresholds, config.min_residual_threshold).astype(float)


def impute_last_valid(ranges: SensorRanges, fleet: Fleet, z_scores: np.ndarray, is_invalid: np.ndarray) -> np.ndarray:
    """Carries the last valid z-score forward (0 before the first) where `is_invalid`, and clips to `ranges`."""
    z_scores, is_invalid = np.asarray(z_scores), np.asarray(is_invalid)
    values = np.empty(z_scores.shape, np.float32, order="F")
    for index, (column, mask) in enumerate(zip(z_scores.T, is_invalid.T)):
        if mask.any():
            column = causal.fill_forward(fleet, np.where(mask, np.nan, column))
        np.clip(column, float(ranges.low[index]), float(ranges.high[index]), out=values[:, index])
    return values


def hold_pre_fault_values(
    fleet: Fleet, values: np.ndarray, is_faulty: np.ndarray, is_imputed: np.ndarray, lag: int
) -> np.ndarray:
    """Replaces faulty `values` with the value `lag` rows before the last valid reading.

    A step change is detected with a delay, so the last readings that passed may already include it.
    """
    values = np.array(values)
    first_row_indices = fleet.first_rows[fleet.unit_index]
    for column, fault_mask, imputed_mask in zip(values.T, np.asarray(is_faulty).T, np.asarray(is_imputed).T):
        if fault_mask.any():
            last_valid_indices = causal.find_latest_rows(fleet, ~imputed_mask)[fault_mask]
            filled = causal.fill_forward(fleet, np.where(imputed_mask, np.nan, column))
            column[fault_mask] = filled[np.maximum(last_valid_indices - lag, first_row_indices[fault_mask])]
    return values


def impute_by_regression(
    model: AnalyticalRedundancyModel,
    noise_std: np.ndarray,
    values: np.ndarray,
    is_excluded: np.ndarray,
    config: PreprocessConfig,
) -> np.ndarray:
    """Replaces excluded `values` with their conditional mean given the row's other sensors.

    The coefficients are those of the long moving means, which avoids attenuation bias. They propagate the
    predictors' `noise_std`, so a sensor keeps its value if R^2 net of that noise is below `min_explained_fraction`.
    """
    if not is_excluded.any():
        return values
    values, sensor_indices = np.array(values), model.sensor_indices
    mean, covariance = model.mean[_LONG_MEAN], model.covariance[_LONG_MEAN]
    is_valid = ~np.asarray(is_excluded)[:, sensor_indices]
    row_indices = np.flatnonzero(~is_valid.all(axis=1))
    for is_predictor, group in group_rows_by_mask(is_valid[row_indices]):
        coefficients = np.linalg.solve(covariance[np.ix_(is_predictor, is_predictor)], covariance[is_predictor])
        noise_variance = noise_std[sensor_indices[is_predictor]] ** 2 @ coefficients**2
        r_squared = ((coefficients * covariance[is_predictor]).sum(axis=0) - noise_variance) / np.diag(covariance)
        is_target = ~is_predictor & (r_squared >= config.min_explained_fraction)
        centered = values[np.ix_(row_indices[group], sensor_indices[is_predictor])] - mean[is_predictor]
        predictions = mean[is_target] + centered @ coefficients[:, is_target]
        values[np.ix_(row_indices[group], sensor_indices[is_target])] = predictions
    return values
