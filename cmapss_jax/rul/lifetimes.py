"""The Weibull baseline, which predicts RUL from age alone, and the time scales of a fleet."""

import dataclasses

import numpy as np

from cmapss_jax.data.fleet import Fleet
from cmapss_jax.preprocess.labels import compute_residual_times, compute_time_scale
from cmapss_jax.rul.forecast import LEVELS, Forecast
from cmapss_jax.survival.targets import make_lifetime_targets
from cmapss_jax.survival.weibull import WeibullDistribution, WeibullRegression, fit_weibull_regression

BENCHMARK_HORIZON = 30.0
BENCHMARK_INTERVAL = 10.0
_SHAPE_RANGE = 0.3, 300


@dataclasses.dataclass(frozen=True)
class TimeScales:
    """Default durations for a fleet, in the unit of its cycles."""

    typical_life: float
    time_scale: float  # multiplier of the C-MAPSS benchmark's durations
    horizon: float
    decision_interval: float
    time_resolution: float  # observed RULs are multiples of it: 1 for whole cycles, 0 for continuous time


@dataclasses.dataclass(frozen=True)
class WeibullBaseline(WeibullDistribution):
    """The lifetime distribution of a fleet, in cycles, with its time scales."""

    spans: TimeScales

    def predict_distribution(self, ages: np.ndarray) -> Forecast:
        """Returns the distribution of RUL given each of `ages` [row_count]."""
        return Forecast(self.predict_quantiles(ages, LEVELS))


def fit_weibull(fleet: Fleet) -> WeibullBaseline:
    """Fits a Weibull distribution by maximum likelihood, under censoring and left truncation.

    Args:
        fleet: Failed and censored units. Each enters the risk set one time step before its first row.

    Returns:
        The baseline. Its `spans` are the fleet's time scales.
    """
    shape, scale = _fit_weibull_mle(fleet, compute_entry_times(fleet))
    return WeibullBaseline(shape, scale, float(fleet.durations.max()), fit_time_scales(fleet))


def fit_lifetime_regression(fleet: Fleet, covariates: np.ndarray, penalty: float = 0.0) -> WeibullRegression:
    """Applies `fit_weibull_regression` to the lifetimes of `fleet` and `covariates` [unit_count, covariate_count]."""
    entry_times = compute_entry_times(fleet)
    return fit_weibull_regression(make_lifetime_targets(fleet, entry_times), entry_times, covariates, penalty)


def compute_entry_times(fleet: Fleet) -> np.ndarray:
    """Returns the age at which each unit enters the risk set, shape [unit_count]."""
    if has_fixed_length_records(fleet):  # no truncation: every unit was observed from new, and its early rows dropped
        return np.zeros(len(fleet.units))
    return fleet.entry_ages


def has_fixed_length_records(fleet: Fleet) -> bool:
    """Returns whether failed units' records start a nearly fixed time before failure, so record length leaks RUL."""
    if fleet.is_life_table or not fleet.event_observed.any():
        return False
    lifetimes = fleet.durations[fleet.event_observed]
    follow_up_times = lifetimes - fleet.cycles[fleet.first_rows][fleet.event_observed]
    follow_up_iqr, lifetime_iqr = np.ptp(np.quantile([follow_up_times, lifetimes], [0.25, 0.75], axis=1), axis=0)
    return bool(follow_up_iqr < 0.25 * lifetime_iqr)


def fit_time_scales(fleet: Fleet) -> TimeScales:
    """Scales the benchmark's horizon and decision interval to the lifetimes of `fleet`.

    With dated readings, the decision interval is at most the time between readings, rounded to one or more whole days.
    """
    shape, scale = _fit_weibull_mle(fleet, np.zeros(len(fleet.units)))
    # Under heavy censoring the median lies far beyond the data, and the exposure per failure is more robust.
    exposure_per_failure = fleet.durations.sum() / max(fleet.event_observed.sum(), 1)
    typical_life = float(min(scale * np.log(2) ** (1 / shape), 1.1 * exposure_per_failure))
    time_scale = compute_time_scale(min(typical_life, 2 * fleet.durations.max()))
    time_resolution = _infer_time_resolution(fleet)
    # Events at any time of day make the resolution finer than a day, but daily records are acted on in whole days.
    has_daily_records = fleet.origin_dates is not None and fleet.cycle_step > 0.99
    rounding_step = max(time_resolution, 1) if has_daily_records else time_resolution
    horizon = _round_duration(BENCHMARK_HORIZON * time_scale, rounding_step)
    decision_interval = _round_duration(BENCHMARK_INTERVAL * time_scale, rounding_step)
    if fleet.origin_dates is not None and not fleet.is_life_table:
        decision_interval = min(decision_interval, float(max(round(fleet.cycle_step), 1)))
    return TimeScales(typical_life, time_scale, horizon, decision_interval, time_resolution)


def _fit_weibull_mle(fleet: Fleet, entry_times: np.ndarray) -> tuple[float, float]:
    """Returns `(shape, scale)`, by a grid search over the shape where the scale has a closed form."""
    if fleet.failure_interval.any():
        no_covariates = np.empty((len(fleet.units), 0))
        regression = fit_weibull_regression(make_lifetime_targets(fleet, entry_times), entry_times, no_covariates)
        return float(np.clip(regression.shape, *_SHAPE_RANGE)), float(regression.predict_scales(no_covariates)[0])
    max_age = float(fleet.durations.max())
    durations, entry_times = np.maximum(fleet.durations / max_age, 1e-9), entry_times / max_age
    event_count = max(fleet.event_observed.sum(), 0.5)
    shapes = np.geomspace(*_SHAPE_RANGE, 1000)
    exposures = np.array([(durations**shape - entry_times**shape).sum() for shape in shapes]) / event_count
    log_likelihoods = event_count * np.log(shapes / exposures) + shapes * np.log(durations[fleet.event_observed]).sum()
    best_index = log_likelihoods.argmax()
    return float(shapes[best_index]), float(max_age * exposures[best_index] ** (1 / shapes[best_index]))


def _round_duration(duration: float, time_resolution: float) -> float:
    """Rounds to two significant digits, or a short duration to a multiple of `time_resolution`."""
    if duration < 10 * time_resolution:
        return float(f"{max(round(duration / time_resolution), 1) * time_resolution:.6g}")
    return float(f"{duration:.2g}")


def _infer_time_resolution(fleet: Fleet) -> float:
    if fleet.is_life_table or fleet.failure_interval.any():
        return 0.0
    distinct_ruls = np.unique(compute_residual_times(fleet)[fleet.event_observed[fleet.unit_index]])
    steps = np.diff(distinct_ruls)
    steps = steps[steps > 1e-9 * distinct_ruls.max(initial=0)]
    return float(f"{steps.min(initial=fleet.cycle_step):.9g}")
