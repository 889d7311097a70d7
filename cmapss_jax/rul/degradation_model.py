"""The `wear` model: the degradation model's RUL posterior, calibrated on out-of-fold predictions."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Self

import numpy as np

from cmapss_jax.configs.rul import WearConfig
from cmapss_jax.data.fleet import Fleet
from cmapss_jax.preprocess.health_indicators import HealthIndicatorProjection, HealthIndicators, fit_health_projection
from cmapss_jax.preprocess.labels import assign_stratified_group_folds
from cmapss_jax.preprocess.scaling import Readings, fit_scaler
from cmapss_jax.rul.base import validate_failure_count
from cmapss_jax.rul.calibration import FOLD_COUNT, WEIBULL_BASELINE, CalibratedModel, OutOfFoldData
from cmapss_jax.rul.degradation import (
    DegradationParams,
    compute_degradation_fraction,
    predict_rul_posterior,
    sample_units,
)
from cmapss_jax.rul.degradation_correction import DegradationCorrection, fit_degradation_correction
from cmapss_jax.rul.degradation_em import fit_degradation_params
from cmapss_jax.rul.forecast import LEVELS, Forecast
from cmapss_jax.rul.held_out_forecasts import sample_lives
from cmapss_jax.rul.linear_pool import ComponentPrediction
from cmapss_jax.survival.targets import sample_survival_targets
from cmapss_jax.training.task import TrainingResult

DEGRADATION_POSTERIOR = "degradation_posterior"
_PRIOR_WEIGHTS = {DEGRADATION_POSTERIOR: 0.9, WEIBULL_BASELINE: 0.1}
_MAX_CALIBRATION_ROW_COUNT = 3000
_MAX_SAMPLE_ROW_COUNT = 8000  # of held-out forecasts; the exact posterior is slow
_JUMP_MULTIPLIER = 2.0  # times the median unit's largest jump


@dataclasses.dataclass(frozen=True, kw_only=True)
class BayesianDegradationModel(CalibratedModel):
    """The degradation model of a fleet's health indicators, with a correction for misspecification."""

    Config = WearConfig
    config: WearConfig
    health_projection: HealthIndicatorProjection
    degradation_params: DegradationParams
    correction: DegradationCorrection
    jump_threshold: float | None  # a larger jump in the indicators resets the unit's history

    @classmethod
    def preprocess(cls, fleet: Fleet, config: WearConfig) -> Fleet:
        validate_failure_count(fleet)
        return fleet

    @classmethod
    def calibrate(cls, prepared: Fleet, config: WearConfig, trained: Sequence[TrainingResult], seed: int) -> Self:
        """Fits the calibration by cross-validation, and then the degradation parameters to all units."""
        fleet, rng = prepared, np.random.default_rng(seed)
        scaler = fit_scaler(fleet)
        readings = scaler.apply(fleet)
        health_projection = fit_health_projection(readings, scaler.noise_std)
        indicators = health_projection.apply(readings, np.float64)
        jump_threshold = fit_jump_threshold(indicators)
        indicators = reset_history_at_jumps(indicators, jump_threshold)
        unit_folds = assign_stratified_group_folds(fleet, FOLD_COUNT)

        out_of_fold = OutOfFoldData(fleet, sample_survival_targets(fleet, _MAX_CALIBRATION_ROW_COUNT))
        sample = sample_lives(fleet, _MAX_SAMPLE_ROW_COUNT)
        row_indices = np.r_[out_of_fold.targets.row_indices, sample.row_indices]
        row_folds = unit_folds[fleet.unit_index[row_indices]]
        quantiles = np.empty((len(row_indices), len(LEVELS)), np.float32)
        for fold in np.unique(row_folds):
            params = fit_degradation_params(indicators.take_units(unit_folds != fold), config.components, rng)[0]
            mask = row_folds == fold
            quantiles[mask] = predict_rul_posterior(params, indicators, row_indices[mask]).quantiles
        posterior, sample_posterior = map(Forecast, np.split(quantiles, [len(out_of_fold.ages)]))
        correction, corrected = fit_degradation_correction(posterior, out_of_fold)
        calibration = out_of_fold.fit_calibration({DEGRADATION_POSTERIOR: corrected}, _PRIOR_WEIGHTS)
        model = cls(
            config=config,
            scaler=scaler,
            health_projection=health_projection,
            degradation_params=fit_degradation_params(indicators, config.components, rng)[0],
            correction=correction,
            jump_threshold=jump_threshold,
            **calibration,
        )
        corrected = correction.correct_at_ages(sample_posterior, model.lifetimes, sample.ages)
        return model.add_held_out_forecasts(sample, {DEGRADATION_POSTERIOR: corrected})

    def predict_components(self, readings: Readings, row_indices: np.ndarray) -> dict[str, ComponentPrediction]:
        indicators = reset_history_at_jumps(self.health_projection.apply(readings, np.float64), self.jump_threshold)
        posterior = predict_rul_posterior(self.degradation_params, indicators, row_indices)
        ages = readings.fleet.cycles[row_indices]
        return {DEGRADATION_POSTERIOR: self.correction.correct_at_ages(posterior, self.lifetimes, ages)}

    def compute_extra_columns(self, ages: np.ndarray, forecast: Forecast) -> dict[str, np.ndarray]:
        """Computes the health index: 1 minus the expected degradation fraction."""
        life_fractions = ages[:, None] / np.maximum(ages[:, None] + forecast.quantiles, 1e-9)
        degradation = compute_degradation_fraction(self.degradation_params, life_fractions)
        return {"health": 1 - np.einsum("rq,q->r", degradation, forecast.weights)}

    def sample(self, units: int, seed: int = 0, step: float = 1.0) -> HealthIndicators:
        """Samples run-to-failure units.

        Args:
            units: Number of units.
            seed: The random seed.
            step: Cycles between rows.

        Returns:
            Their health indicators: `fleet.sensors` has shape [row_count, indicator_count].
        """
        rng = np.random.default_rng(seed)
        return sample_units(self.degradation_params, units, step, self.health_projection.precisions, rng)


def fit_jump_threshold(indicators: HealthIndicators) -> float:
    """Fits the jump size, in noise standard deviations, that neither noise nor degradation explains."""
    max_jumps = np.maximum.reduceat(_compute_jump_sizes(indicators), indicators.fleet.first_rows)
    return _JUMP_MULTIPLIER * max(float(np.median(max_jumps)), 1.0)


def reset_history_at_jumps(indicators: HealthIndicators, threshold: float | None) -> HealthIndicators:
    """Discards the history before each jump above `threshold`, such as a repair: the model's paths are smooth."""
    if threshold is None:
        return indicators
    return dataclasses.replace(indicators, is_restart=_compute_jump_sizes(indicators) > threshold)


def _compute_jump_sizes(indicators: HealthIndicators) -> np.ndarray:
    """Computes the minimum standardized distance between rows {t, t - 1} and {t - 2, t - 3}, which ignores spikes."""
    values, variances = indicators.fleet.sensors, 1 / indicators.precision
    squared_distances = np.full(len(values), np.inf)
    for short_lag, long_lag in itertools.product((0, 1), (2, 3)):
        difference = np.roll(values, short_lag, axis=0) - np.roll(values, long_lag, axis=0)
        variance = np.roll(variances, short_lag, axis=0) + np.roll(variances, long_lag, axis=0)
        squared_distances = np.minimum(squared_distances, np.sum(difference**2 / variance, axis=1))
    return np.where(indicators.fleet.time_index >= 3, np.sqrt(squared_distances), 0)
