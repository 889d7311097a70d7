"""The base class of RUL models, and the inflation of their uncertainty for faulty or out-of-distribution readings."""

import abc
import dataclasses
from typing import ClassVar

import numpy as np

from cmapss_jax.data.fleet import Fleet
from cmapss_jax.errors import InputError
from cmapss_jax.models.base import Model
from cmapss_jax.preprocess.causal import find_latest_rows
from cmapss_jax.preprocess.scaling import Readings, Scaler
from cmapss_jax.rul.forecast import Forecast, add_log_normal_noise, condition_on_survival, maximize_hazard
from cmapss_jax.rul.held_out_forecasts import HeldOutForecasts
from cmapss_jax.rul.lifetimes import WeibullBaseline
from cmapss_jax.rul.reference_cases import ReferenceCases
from cmapss_jax.rul.validation import format_validation_summary

MIN_FAILURE_COUNT = 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class LifeModel(Model):
    """A model of RUL. A subclass implements the fitting stages of `Model`, and `estimate`."""

    kind: ClassVar[str] = "life"

    lifetimes: WeibullBaseline
    reference_cases: ReferenceCases | None = None  # set by `train`, for the report; no forecast depends on it

    @property
    def training_cap(self) -> float | None:
        """The cap of the training labels, which bounds the predictions, or None if they were not capped."""
        return None

    @property
    def time_scale(self) -> float:
        """The multiplier of the C-MAPSS benchmark's durations."""
        return self.lifetimes.spans.time_scale

    @property
    def undetected_failure_rate(self) -> float:
        """The fraction of failures that the model does not predict in time for a replacement."""
        return 0.0

    @property
    def max_supported_coverage(self) -> float:
        """The highest interval coverage that the validation units can confirm."""
        return 1.0

    def get_held_out_forecasts(self) -> HeldOutForecasts | None:
        """Returns the out-of-fold forecasts to which the replacement policy is fitted, if the model has any."""
        return None

    @abc.abstractmethod
    def estimate(self, readings: Readings, rows: np.ndarray) -> Forecast:
        """Predicts RUL, before any inflation of uncertainty.

        Args:
            readings: The output of `self.scaler.apply`.
            rows: Row indices, shape [row_count]. Each prediction may use only its unit's rows up to that row.

        Returns:
            A distribution or a point forecast for each of `rows`.
        """

    def forecast(self, readings: Readings, rows: np.ndarray) -> Forecast:
        """Returns `estimate(readings, rows)` after `inflate_uncertainty` and `bound_outage_risk`."""
        forecast = inflate_uncertainty(self, readings, rows, self.estimate(readings, rows))
        forecast = bound_outage_risk(self, readings.fleet, rows, forecast)
        return Forecast(np.asarray(forecast.quantiles), self.lifetimes.spans.time_resolution)

    def quality(self) -> list[str]:
        """Returns the validation metrics as sentences."""
        return format_validation_summary(self.held_out)

    def describe_extrapolation(self, ages: np.ndarray, forecast: Forecast) -> np.ndarray:
        """Returns for each row why its forecast extrapolates beyond the training data, or an empty string."""
        return np.full(len(ages), "", object)

    def compute_attention_weights(self, readings: Readings, row_indices: np.ndarray) -> np.ndarray | None:
        """Returns weights of shape [row_count, window_length], oldest step first, or None without attention."""
        return None

    def compute_extra_columns(self, ages: np.ndarray, forecast: Forecast) -> dict[str, np.ndarray]:
        """Returns the columns that this model adds to the prediction table."""
        return {}


def validate_failure_count(fleet: Fleet) -> None:
    """Raises `InputError` if `fleet` has fewer than `MIN_FAILURE_COUNT` observed failures."""
    failure_count = int(fleet.event_observed.sum())
    if failure_count < MIN_FAILURE_COUNT:
        raise InputError(
            f"{fleet.source}: {failure_count} units have a known failure, and a RUL model needs {MIN_FAILURE_COUNT}. "
            "Add failed units or --learn_from, or train a detector (--model=fisher), which needs none."
        )


def inflate_uncertainty(model: LifeModel, readings: Readings, row_indices: np.ndarray, forecast: Forecast) -> Forecast:
    """Widens `forecast`, the model's estimate at `row_indices`, where sensors are stale or faulty or the regime unseen.

    With no valid sensors, a model would mistake held values for a halt in degradation. Such a row takes the estimate
    at its last informative row, conditioned on survival since then, or the Weibull baseline if there is no such row.
    """
    scaler, ages = model.scaler, readings.fleet.cycles
    is_uninformative = has_no_valid_sensors(scaler, readings, row_indices)
    log_std = _compute_inflation_log_std(scaler, readings, row_indices)
    if not is_uninformative.any() and not log_std.any():
        return forecast
    quantiles, elapsed_times = np.array(forecast.quantiles), np.zeros(len(row_indices))
    if is_uninformative.any():
        source_indices = np.where(is_uninformative, find_last_informative_rows(scaler, readings)[row_indices], -1)
        has_source, uses_baseline = source_indices >= 0, is_uninformative & (source_indices < 0)
        if has_source.any():
            distinct_indices, inverse_indices = np.unique(source_indices[has_source], return_inverse=True)
            quantiles[has_source] = model.estimate(readings, distinct_indices).quantiles[inverse_indices]
            elapsed_times[has_source] = ages[row_indices[has_source]] - ages[source_indices[has_source]]
        baseline = model.lifetimes.predict_distribution(ages[row_indices[uses_baseline]]).apply_cap(model.training_cap)
        quantiles[uses_baseline] = baseline.mean()[:, None] if forecast.is_point else baseline.quantiles
        log_std[uses_baseline] = 0
    if not forecast.is_point:
        log_offset = scaler.config.inflation_log_offset_fraction * model.lifetimes.spans.typical_life
        quantiles[log_std > 0] = add_log_normal_noise(quantiles[log_std > 0], log_std[log_std > 0], log_offset)
    has_elapsed = elapsed_times > 0
    quantiles[has_elapsed] = condition_on_survival(Forecast(quantiles[has_elapsed]), elapsed_times[has_elapsed])
    return Forecast(quantiles, forecast.time_resolution)


def bound_outage_risk(model: LifeModel, fleet: Fleet, row_indices: np.ndarray, forecast: Forecast) -> Forecast:
    """Raises the hazard rate to at least the Weibull baseline's, at the last rows of units with an `outage`.

    A model would take the absence of log entries for good health. The entries that still arrive may raise the risk.
    """
    has_outage = np.isin(row_indices, fleet.last_rows[fleet.outage != ""])
    if not has_outage.any():
        return forecast
    baseline = model.lifetimes.predict_distribution(fleet.cycles[row_indices[has_outage]])
    quantiles = np.array(forecast.quantiles)
    if forecast.is_point:
        quantiles[has_outage] = np.minimum(quantiles[has_outage], baseline.mean()[:, None])
    else:
        quantiles[has_outage] = list(map(maximize_hazard, quantiles[has_outage], baseline.quantiles))
    return Forecast(quantiles, forecast.time_resolution)


def has_no_valid_sensors(scaler: Scaler, readings: Readings, row_indices: np.ndarray) -> np.ndarray:
    """Returns a mask [row_count] of the rows with no reading, or whose relevant sensors are nearly all invalid."""
    lost_relevance = _sum_relevance(scaler, readings.is_stale[row_indices] | readings.is_faulty[row_indices])
    return readings.is_imputed[row_indices].all(axis=1) | (lost_relevance > scaler.config.max_lost_relevance_fraction)


def find_last_informative_rows(scaler: Scaler, readings: Readings) -> np.ndarray:
    """Returns for every row the index of its unit's latest row so far with new values of relevant sensors, or -1."""
    fleet = readings.fleet
    is_unchanged = readings.is_imputed.copy(order="F")
    for sensor_index in np.flatnonzero(~scaler.is_counter):
        is_unchanged[:, sensor_index] |= fleet.is_repeated(fleet.get_sensor(scaler.names[sensor_index]))
    return find_latest_rows(fleet, _sum_relevance(scaler, is_unchanged) <= scaler.config.max_lost_relevance_fraction)


def _sum_relevance(scaler: Scaler, sensor_mask: np.ndarray) -> np.ndarray:
    """Returns the fraction of the total sensor relevance in each row of `sensor_mask` [row_count, sensor_count]."""
    return np.einsum("rs,s->r", sensor_mask, scaler.sampling.sensor_relevance)


def _compute_inflation_log_std(scaler: Scaler, readings: Readings, row_indices: np.ndarray) -> np.ndarray:
    """Returns the standard deviation added to log RUL, shape [row_count]."""
    config, is_faulty = scaler.config, readings.is_faulty[row_indices]
    # A residual too small to isolate a faulty sensor can still bias the model.
    anomaly_level = np.interp(readings.residual_score[row_indices], [config.inflation_onset_score, 1], [0, 1])
    anomaly_level[is_faulty.any(axis=1) | readings.is_unseen_regime[row_indices]] = 1
    anomaly_level = np.maximum(anomaly_level, _sum_relevance(scaler, readings.is_stale[row_indices]))
    faulty_fraction = _sum_relevance(scaler, is_faulty)
    return config.min_inflation_log_std * anomaly_level + config.inflation_log_std_per_fraction * faulty_fraction
