"""Calibration of RUL distributions on out-of-fold predictions, and the range that the training data support."""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np

from cmapss_jax.data.fleet import Fleet
from cmapss_jax.errors import logger
from cmapss_jax.preprocess.labels import assign_stratified_group_folds
from cmapss_jax.preprocess.scaling import Readings
from cmapss_jax.rul.base import LifeModel
from cmapss_jax.rul.forecast import LEVEL_LOGITS, LEVELS, Forecast
from cmapss_jax.rul.held_out_forecasts import HeldOutForecasts, LifeSample
from cmapss_jax.rul.legacy import IntervalWidening
from cmapss_jax.rul.lifetimes import WeibullBaseline, fit_weibull
from cmapss_jax.rul.linear_pool import (
    MAX_RUL_MULTIPLIER,
    CalibratedLinearPool,
    ComponentPrediction,
    fit_linear_pool,
    make_time_grid,
)
from cmapss_jax.rul.scoring_rule import CensoredScoringRule
from cmapss_jax.rul.validation import compute_validation_metrics
from cmapss_jax.survival.targets import SurvivalTargets

FOLD_COUNT = 4
WEIBULL_BASELINE = "age"  # its key in the pool's weights
EXTRAPOLATION_NOTES = (
    "",
    "may last longer than training followed any failed unit, so the forecast is an extrapolation",
    "likely to outlive every unit in training, so the forecast is an extrapolation",
    "older than any unit in training, so the forecast is an extrapolation",
)
_SMALL_FAILURE_COUNT = 20


@dataclasses.dataclass(frozen=True)
class TrainingSupport:
    """The range of RUL and age that the training data identify."""

    max_follow_up: float  # beyond this RUL the data give only a lower bound
    max_age: float

    def complete_tail(self, forecast: Forecast, lifetimes: WeibullBaseline, ages: np.ndarray) -> Forecast:
        """Applies the baseline's hazard beyond `max_follow_up`, where no example informs the components."""
        quantiles = forecast.quantiles.copy()
        row_indices, level_indices = np.nonzero(quantiles > self.max_follow_up)
        if len(row_indices):
            log_survival = np.log(np.maximum(1 - forecast.cdf(self.max_follow_up), 1e-9))
            hazards = lifetimes.compute_cumulative_hazard(ages + self.max_follow_up)[row_indices]
            hazards += np.maximum(log_survival[row_indices] - np.log1p(-LEVELS)[level_indices], 0)
            quantiles[row_indices, level_indices] = lifetimes.invert_cumulative_hazard(hazards) - ages[row_indices]
        return Forecast(quantiles)

    def classify_extrapolation(self, forecast: Forecast, ages: np.ndarray) -> np.ndarray:
        """Returns indices into `EXTRAPOLATION_NOTES`, shape [row_count]."""
        median_rul = forecast.quantile(0.5)
        conditions = [ages > self.max_age, ages + median_rul > self.max_age, median_rul > self.max_follow_up]
        return np.select(conditions, [3, 2, 1], 0)


def fit_training_support(fleet: Fleet) -> TrainingSupport:
    """Fits the support from the follow-up of failed units and the greatest observed age."""
    entry_times, durations, event_observed = fleet.cycles[fleet.first_rows], fleet.durations, fleet.event_observed
    # Under left truncation, forecasts near the longest follow-up are biased low for lack of longer examples.
    truncated_fraction = np.median(entry_times[event_observed] / np.maximum(durations[event_observed], 1e-9))
    max_follow_up = (durations - entry_times)[event_observed].max() * (1 - 0.4 * truncated_fraction)
    return TrainingSupport(float(max(max_follow_up, fleet.cycle_step)), float(durations.max()))


@dataclasses.dataclass(frozen=True, kw_only=True)
class CalibratedModel(LifeModel):
    """A RUL model whose distribution is a calibrated pool of components, which may include the Weibull baseline."""

    pool: CalibratedLinearPool
    support: TrainingSupport
    failure_count: int  # failed units in the calibration data
    held_out_forecasts: HeldOutForecasts | None = None
    undetected_failure_fraction: float = 0.0  # of runs of formats 1 and 2, which have no `held_out_forecasts`
    legacy_widening: IntervalWidening | None = None

    @property
    def max_supported_coverage(self) -> float:
        return _compute_max_coverage(self.failure_count)

    @property
    def undetected_failure_rate(self) -> float:
        return self.undetected_failure_fraction

    def get_held_out_forecasts(self) -> HeldOutForecasts | None:
        return self.held_out_forecasts

    def add_held_out_forecasts(self, sample: LifeSample, predictions: dict[str, ComponentPrediction]) -> Self:
        """Returns this model with the pool of the components' out-of-fold `predictions` at the rows of `sample`."""
        forecast = self._pool_predictions(predictions, sample.ages)
        return dataclasses.replace(self, held_out_forecasts=sample.encode_forecast(forecast))

    @abc.abstractmethod
    def predict_components(self, readings: Readings, row_indices: np.ndarray) -> dict[str, ComponentPrediction]:
        """Returns the prediction of each component of the pool, other than the Weibull baseline."""

    def estimate(self, readings: Readings, rows: np.ndarray) -> Forecast:
        return self._pool_predictions(self.predict_components(readings, rows), readings.fleet.cycles[rows])

    def _pool_predictions(self, predictions: dict[str, ComponentPrediction], ages: np.ndarray) -> Forecast:
        if WEIBULL_BASELINE in self.pool.weights:
            predictions[WEIBULL_BASELINE] = self.lifetimes.predict_cdf(ages, self.pool.times)
        widening, max_age = self.legacy_widening, self.lifetimes.max_observed_age
        forecast = self.pool.combine_predictions(predictions, widening.level_logits if widening else LEVEL_LOGITS)
        forecast = self.support.complete_tail(forecast, self.lifetimes, ages)
        if widening:
            forecast = widening.widen_forecast(forecast, max_age - ages)
        return Forecast(np.minimum(forecast.quantiles, np.float32(MAX_RUL_MULTIPLIER * max_age)))

    def describe_extrapolation(self, ages: np.ndarray, forecast: Forecast) -> np.ndarray:
        note_indices = self.support.classify_extrapolation(forecast, ages)
        return np.array(EXTRAPOLATION_NOTES, object)[note_indices]


class OutOfFoldData:
    """The training rows at which out-of-fold predictions are scored, with those of the Weibull baseline."""

    def __init__(self, fleet: Fleet, targets: SurvivalTargets) -> None:
        self.fleet = fleet
        self.targets = targets
        self.ages = fleet.cycles[targets.row_indices]
        self.lifetimes = fit_weibull(fleet)
        self.scoring_rule = CensoredScoringRule(targets, self.lifetimes.spans.time_resolution, fleet.cycle_step)
        mean_rul = float(np.average(targets.residual_times, weights=targets.weights * targets.event_observed))
        self.times = make_time_grid(self.lifetimes, mean_rul, fleet.cycle_step)

        unit_folds = assign_stratified_group_folds(fleet, FOLD_COUNT)
        self.fold_indices = unit_folds[targets.unit_indices]
        self._baselines = {fold: fit_weibull(fleet.take_units(unit_folds != fold)) for fold in set(self.fold_indices)}
        self.weibull_cdf = self.predict_baselines(lambda baseline, ages: baseline.predict_cdf(ages, self.times))
        self.weibull_forecast = Forecast(
            self.predict_baselines(lambda baseline, ages: baseline.predict_distribution(ages).quantiles)
        )

    def predict_baselines(self, predict: Callable[[WeibullBaseline, np.ndarray], np.ndarray]) -> np.ndarray:
        """Returns `predict(baseline, ages)` for all rows, each from the baseline fitted outside the row's fold."""
        parts = [predict(baseline, self.ages[self.fold_indices == fold]) for fold, baseline in self._baselines.items()]
        row_indices = np.concatenate([np.flatnonzero(self.fold_indices == fold) for fold in self._baselines])
        return np.concatenate(parts)[np.argsort(row_indices)]

    def fit_calibration(
        self, predictions: Mapping[str, ComponentPrediction], prior_weights: Mapping[str, float]
    ) -> dict[str, Any]:
        """Fits the pool and the training support, and computes the validation metrics.

        Args:
            predictions: Each component's out-of-fold prediction at `targets`. The Weibull baseline's is added here.
            prior_weights: The prior weight of each component to pool.

        Returns:
            Keyword arguments for a `CalibratedModel`.
        """
        failure_count, time_scales = self.targets.failure_count, self.lifetimes.spans
        if failure_count < _SMALL_FAILURE_COUNT:
            logger.warning(
                f"With {failure_count} failed units, validation supports a coverage of at most "
                f"{_compute_max_coverage(failure_count):.0%}."
            )
        predictions = {**predictions, WEIBULL_BASELINE: self.weibull_cdf}
        predictions = {name: predictions[name] for name in prior_weights}
        pool = fit_linear_pool(predictions, prior_weights, self.times, self.scoring_rule)
        support = fit_training_support(self.fleet)
        forecast = support.complete_tail(pool.combine_predictions(predictions), self.lifetimes, self.ages)
        forecast = Forecast(forecast.quantiles, time_scales.time_resolution)
        return {
            "lifetimes": self.lifetimes,
            "pool": pool,
            "support": support,
            "failure_count": failure_count,
            "held_out": compute_validation_metrics(
                self.targets, forecast, self.weibull_forecast, time_scales, time_step=self.fleet.cycle_step
            ),
        }


def _compute_max_coverage(failure_count: int) -> float:
    """Returns the conformal bound n / (n + 1), with n in units because the rows of a unit are correlated."""
    return failure_count / (failure_count + 1)
