"""Decomposition of a fleet into smooth trends, per-regime responses and noise, and alignment of two fleets."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from cmapss_jax.data.fleet import Fleet
from cmapss_jax.data.regression import solve_ridge
from cmapss_jax.preprocess.scaling import Scaler, fit_scaler
from cmapss_jax.preprocess.trends import make_trend_smoother

_MAX_INITIAL_DISTANCE = 3.0  # between two fleets' mean initial readings, in between-unit standard deviations
_MAX_TIME_STEP_RATIO = 1.5
_MAX_UNSEEN_FRACTION = 0.05  # of rows
_RIDGE_PENALTY = 100.0  # the prior standard deviation of a regime's deviation in response is 1 / sqrt(penalty)


@dataclasses.dataclass(frozen=True)
class TrendDecomposition:
    """Observation model of a fleet. In regime r, `reading = baselines[r] + trend @ responses[r] + noise`."""

    fleet: Fleet  # the original readings
    scaler: Scaler
    trends: Fleet  # the same rows, with each unit's smooth trends as sensors, in units of noise_std
    regime_index: np.ndarray  # [row_count] -1 in an unseen regime
    residuals: np.ndarray  # [row_count, sensor_count] in the units of the trends
    baselines: np.ndarray  # [regime_count, sensor_count]
    responses: np.ndarray  # [regime_count, sensor_count, sensor_count]
    noise_std: np.ndarray  # [regime_count, sensor_count] in physical units

    def predict_readings(self, trends: np.ndarray, regime_index: int) -> np.ndarray:
        """Maps `trends`, shape [row_count, sensor_count], to noiseless readings in one regime."""
        return self.baselines[regime_index] + trends @ self.responses[regime_index]

    def predict_initial_readings(self) -> np.ndarray:
        """Returns each unit's noiseless first row in every regime, shape [regime_count, unit_count, sensor_count]."""
        initial_trends = self.trends.sensors[self.trends.first_rows]
        return np.stack([self.predict_readings(initial_trends, index) for index in range(len(self.baselines))])


def decompose_fleet(fleet: Fleet, sensor_names: Sequence[str] | None = None) -> TrendDecomposition:
    """Fits the trends of `sensor_names` (by default, the varying sensors) and each regime's response to them."""
    scaler = fit_scaler(fleet, sensor_names)
    readings = scaler.apply(fleet)
    values = readings.values / scaler.noise_std
    smooth, _ = make_trend_smoother(fleet)
    trends = smooth(values)

    residuals = values - trends
    baselines, responses, noise_std = [], [], []
    for regime_index, (mean, std) in enumerate(zip(scaler.mean, scaler.std)):
        mask = readings.regime_index == regime_index
        intercept, coefficients = _fit_ridge(trends[mask], residuals[mask])
        residuals[mask] -= intercept + trends[mask] @ coefficients
        scale = std * scaler.noise_std
        baselines.append(mean + scale * intercept)
        responses.append((np.eye(len(scaler.names)) + coefficients) * scale)
        noise_std.append(scale * np.maximum(residuals[mask].std(axis=0), 0.1))
    return TrendDecomposition(
        fleet,
        scaler,
        dataclasses.replace(fleet, sensors=trends, sensor_names=scaler.names),
        np.where(readings.is_unseen_regime, -1, readings.regime_index),
        residuals,
        np.array(baselines),
        np.array(responses),
        np.array(noise_std),
    )


def map_source_trends(target: TrendDecomposition, source: TrendDecomposition) -> tuple[Fleet, np.ndarray]:
    """Maps the source's trends into the target's trend space, through the most similar pair of regimes.

    A sensor whose initial readings match in that pair keeps its physical values. Any other is shifted to the
    target's initial mean and rescaled to the target's noise.

    Args:
        target: Decomposition of the target fleet.
        source: Decomposition of the source fleet, on a subset of the target's sensors.

    Returns:
        The mapped trends with the target's sensors, and a mask of the matching sensors, shape [sensor_count].
    """
    shared_indices = [target.trends.sensor_names.index(name) for name in source.trends.sensor_names]
    target_initial = target.predict_initial_readings()
    target_means = target_initial.mean(axis=1)[:, shared_indices]
    source_means = source.predict_initial_readings().mean(axis=1)
    initial_std = np.hypot(target_initial.std(axis=1), target.noise_std / 3)[:, shared_indices]
    # [target_regime_count, source_regime_count, shared_count]
    distances = np.abs(target_means[:, None] - source_means) / initial_std[:, None]
    target_regime, source_regime = np.unravel_index(np.median(distances, axis=2).argmin(), distances.shape[:2])
    distances = distances[target_regime, source_regime]
    is_matching = (distances < _MAX_INITIAL_DISTANCE) & (np.median(distances) < _MAX_INITIAL_DISTANCE / 2)

    readings = source.predict_readings(source.trends.sensors, int(source_regime))
    noise_std, baseline = target.noise_std[target_regime, shared_indices], target.baselines[target_regime]
    noise_ratio = noise_std / source.noise_std[source_regime]
    rescaled = target_means[target_regime] + (readings - source_means[source_regime]) * noise_ratio
    shared_deviations = np.where(is_matching, readings, rescaled) - baseline[shared_indices]

    # Sensors that the source lacks are imputed by a regression fitted to the target's trends.
    target_deviations = target.predict_readings(target.trends.sensors, int(target_regime)) - baseline
    intercept, coefficients = _fit_ridge(target_deviations[:, shared_indices] / noise_std, target_deviations)
    deviations = intercept + (shared_deviations / noise_std) @ coefficients
    deviations[:, shared_indices] = shared_deviations
    trends = np.linalg.solve(target.responses[target_regime].T, deviations.T).T
    mapped = dataclasses.replace(source.trends, sensors=trends, sensor_names=target.trends.sensor_names)
    return mapped, np.isin(mapped.sensor_names, np.array(source.trends.sensor_names)[is_matching])


def has_same_conditions(first: TrendDecomposition, second: TrendDecomposition) -> bool:
    """Tests whether two fleets have similar sampling intervals and the same operating regimes."""
    if not 1 / _MAX_TIME_STEP_RATIO < first.fleet.cycle_step / second.fleet.cycle_step < _MAX_TIME_STEP_RATIO:
        return False
    for reference, other in ((first, second), (second, first)):
        readings = reference.scaler.apply(align_columns(reference.fleet, other.fleet))
        if readings.is_unseen_regime.mean() > _MAX_UNSEEN_FRACTION:
            return False
    return set(first.scaler.regimes.required_names) == set(second.scaler.regimes.required_names)


def align_columns(target: Fleet, source: Fleet) -> Fleet:
    """Reindexes `source` to the columns of `target`. Absent columns and unknown category levels become missing."""
    categories = np.full((len(source.cycles), len(target.category_names)), -1, np.int32)
    for index, (name, levels) in enumerate(zip(target.category_names, target.category_levels)):
        if name in source.category_names:
            source_index = source.category_names.index(name)
            target_codes = {level: code for code, level in enumerate(levels)}
            codes = [target_codes.get(level, -1) for level in source.category_levels[source_index]]
            categories[:, index] = np.array([*codes, -1])[source.categories[:, source_index]]
    return dataclasses.replace(
        source,
        sensors=_reindex_columns(source.sensors, source.sensor_names, target.sensor_names),
        sensor_names=target.sensor_names,
        settings=_reindex_columns(source.settings, source.setting_names, target.setting_names),
        setting_names=target.setting_names,
        attributes=_reindex_columns(source.attributes, source.attribute_names, target.attribute_names),
        attribute_names=target.attribute_names,
        categories=categories,
        category_names=target.category_names,
        category_levels=target.category_levels,
    )


def _reindex_columns(values: np.ndarray, names: Sequence[str], target_names: Sequence[str]) -> np.ndarray:
    reindexed = np.full((len(values), len(target_names)), np.nan)
    for index, name in enumerate(target_names):
        if name in names:
            reindexed[:, index] = values[:, names.index(name)]
    return reindexed


def _fit_ridge(inputs: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the unpenalized intercept [output_count] and the coefficients [input_count, output_count]."""
    input_mean = inputs.mean(axis=0)
    centered = inputs - input_mean
    coefficients = solve_ridge(centered.T @ centered, centered.T @ outputs, _RIDGE_PENALTY)
    return outputs.mean(axis=0) - input_mean @ coefficients, coefficients
