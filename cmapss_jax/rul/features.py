"""Causal features for the survival forest and networks: levels, trends and extrapolated times to failure thresholds."""

import dataclasses
import itertools
from typing import NamedTuple

import numpy as np
import pandas as pd

from cmapss_jax.data.fleet import Fleet
from cmapss_jax.preprocess import causal
from cmapss_jax.preprocess.health_indicators import HealthIndicatorProjection, fit_health_projection
from cmapss_jax.preprocess.scaling import Readings, Scaler
from cmapss_jax.preprocess.trends import select_persistent_columns
from cmapss_jax.rul.legacy import SeriesScaling
from cmapss_jax.rul.lifetimes import fit_lifetime_regression, has_fixed_length_records
from cmapss_jax.survival.targets import SurvivalTargets
from cmapss_jax.survival.weibull import WeibullRegression

_MAX_SERIES_COUNT = 32
_MAX_LEVEL_COUNT = 12  # of one categorical column
_MIN_MACHINES_PER_LEVEL = 2  # a level of a single machine would only identify it
_MAX_CORRECTED_VARIATION_FRACTION = 0.9
_MAX_THRESHOLD_COUNT = 2
_FEATURES_PER_SERIES = 7
_MAX_COVARIATE_Z_SCORE = 4.0
_SCHEDULE_FEATURE_COUNT = 3
_LIFETIME_PENALTY = 5.0


@dataclasses.dataclass(frozen=True)
class InputEncoder:
    """Encodes sensors as series, and operating settings, attributes and categories as covariates."""

    series_names: tuple[str, ...]
    is_corrected: np.ndarray  # [series_count] True where the series is the z-score given the operating settings
    setting_names: tuple[str, ...]
    attribute_names: tuple[str, ...]
    category_names: tuple[str, ...]  # with `category_levels`, one entry for each one-hot column
    category_levels: tuple[str, ...]
    legacy_scaling: SeriesScaling | None = None

    @property
    def column_names(self) -> tuple[str, ...]:
        """The input columns that are read."""
        return tuple(dict.fromkeys(self.series_names + self.setting_names + self.attribute_names + self.category_names))

    def encode_series(self, scaler: Scaler, readings: Readings) -> np.ndarray:
        """Returns the series, shape [row_count, series_count], with NaN for missing readings."""
        columns = [_read_sensor(scaler, readings, *sensor) for sensor in zip(self.series_names, self.is_corrected)]
        series = np.stack(columns, axis=1, dtype=np.float32)
        return self.legacy_scaling.scale_series(series) if self.legacy_scaling else series

    def encode_covariates(self, fleet: Fleet) -> np.ndarray:
        """Returns shape [row_count, covariate_count], with NaN for a missing number and zeros for an unknown level."""
        columns: list[np.ndarray] = [np.empty((len(fleet.cycles), 0))]
        for name in self.setting_names:
            columns.append(fleet.settings[:, fleet.setting_names.index(name)])
        for name in self.attribute_names:
            columns.append(fleet.attributes[fleet.unit_index, fleet.attribute_names.index(name)])
        for name, level in zip(self.category_names, self.category_levels):
            index = fleet.category_names.index(name)
            matches = [_normalize_level(text) == level for text in fleet.category_levels[index]]
            columns.append(np.isin(fleet.categories[:, index], np.flatnonzero(matches)))
        return np.column_stack(columns).astype(np.float32)


def fit_input_encoder(scaler: Scaler, readings: Readings) -> InputEncoder:
    """Selects the most relevant sensors and the varying covariates of the training fleet."""
    fleet, names = readings.fleet, scaler.names
    selected_indices = np.sort(np.argsort(-scaler.sampling.sensor_relevance, kind="stable")[:_MAX_SERIES_COUNT])
    series_names = tuple(names[index] for index in selected_indices)
    distinct_counts = [len(np.unique(column[~np.isnan(column)])) for column in fleet.attributes.T]
    category_names, category_levels = _select_category_levels(fleet)
    return InputEncoder(
        series_names=series_names,
        is_corrected=np.array([_needs_settings_correction(scaler, readings, name) for name in series_names]),
        setting_names=_select_settings(scaler, readings),
        attribute_names=tuple(name for name, count in zip(fleet.attribute_names, distinct_counts) if count > 1),
        category_names=category_names,
        category_levels=category_levels,
    )


def _select_settings(scaler: Scaler, readings: Readings) -> tuple[str, ...]:
    """Returns the discrete settings, and the continuous ones that add a persistent load.

    The sensors are already corrected for the others, which a model could use only to memorize the training units.
    """
    regimes = scaler.regimes
    continuous_names = list(itertools.compress(regimes.names, regimes.is_continuous))
    is_persistent = select_persistent_columns(readings.fleet, np.clip(readings.continuous_settings, -1, 1))
    unused_names = set(itertools.compress(continuous_names, ~is_persistent))
    return tuple(name for name in regimes.required_names if name not in unused_names)


def _read_sensor(scaler: Scaler, readings: Readings, name: str, is_corrected: np.bool) -> np.ndarray:
    """Returns one sensor with NaN for gaps. Where it is stale or faulty, it is imputed from the others if possible."""
    index = scaler.names.index(name)
    z_scores, is_imputed = readings.values[:, index], readings.is_imputed[:, index]
    column = np.where(is_imputed, np.nan, z_scores) if is_corrected else readings.fleet.get_sensor(name)
    invalid_indices = np.flatnonzero(readings.is_stale[:, index] | readings.is_faulty[:, index])
    if not len(invalid_indices):
        return column
    last_valid_indices = causal.find_latest_rows(readings.fleet, ~is_imputed)[invalid_indices]
    changes = z_scores[invalid_indices] - z_scores[last_valid_indices]
    if not is_corrected:
        changes = changes * scaler.std[readings.regime_index[invalid_indices], index]
    column = column.copy()
    # A value that was only carried forward would look like a halt in degradation.
    is_regressed = (last_valid_indices >= 0) & (changes != 0)
    column[invalid_indices] = np.where(is_regressed, column[last_valid_indices] + changes, np.nan)
    return column


def _needs_settings_correction(scaler: Scaler, readings: Readings, name: str) -> bool:
    """Returns whether correcting for operating settings reduces a sensor's row-to-row variation.

    Settings that vary between rows hide a trend. Correcting for fixed ones would only shift a failure threshold.
    """
    if not scaler.regimes.required_names:
        return False
    fleet, index = readings.fleet, scaler.names.index(name)
    raw_steps = np.abs(causal.compute_scaled_differences(fleet, fleet.get_sensor(name)))
    residuals = readings.values[:, index] * scaler.std[readings.regime_index, index]
    corrected_steps = np.abs(causal.compute_scaled_differences(fleet, residuals))
    is_valid = ~np.isnan(raw_steps)
    return bool(corrected_steps[is_valid].sum() < _MAX_CORRECTED_VARIATION_FRACTION * raw_steps[is_valid].sum())


def _normalize_level(level: str) -> str:
    return " ".join(level.casefold().split())


def _select_category_levels(fleet: Fleet) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Returns the column name and the level of each one-hot column."""
    names, levels = [], []
    for name, texts, codes in zip(fleet.category_names, fleet.category_levels, fleet.categories.T):
        pairs = np.unique(np.c_[codes, fleet.machine_index[fleet.unit_index]][codes >= 0], axis=0)
        machine_counts = np.bincount(pairs[:, 0], minlength=len(texts))
        for code in np.argsort(-machine_counts, kind="stable")[:_MAX_LEVEL_COUNT]:
            if machine_counts[code] >= _MIN_MACHINES_PER_LEVEL and (codes != code).any():
                names.append(name)
                levels.append(_normalize_level(texts[code]))
    return tuple(names), tuple(levels)


@dataclasses.dataclass(frozen=True)
class DecayRates:
    """A bank of causal filters, fastest first. A reading at time s of a record has weight (s / t)^power at time t."""

    powers: np.ndarray  # [filter_count]
    min_decay: np.ndarray  # [filter_count] so that a short record still averages a few rows
    initial_row_count: int  # rows averaged for a unit's initial level
    time_step: float  # cycles between training rows


class TrendStatistics(NamedTuple):
    """The filter bank's outputs."""

    levels: np.ndarray  # [row_count, filter_count, series_count]
    lags: np.ndarray  # [row_count, filter_count, series_count] weighted mean time since the readings, in cycles
    slopes: np.ndarray  # [row_count, filter_count - 1, series_count] per cycle, between adjacent filters
    initial_levels: np.ndarray  # [row_count, series_count]


def compute_trend_statistics(
    fleet: Fleet, values: np.ndarray, decay_rates: DecayRates, row_indices: np.ndarray
) -> TrendStatistics:
    """Filters `values` [fleet rows, series_count], skipping NaN, and returns the statistics at `row_indices`."""
    start_ages = fleet.cycles[fleet.first_rows[fleet.unit_index]]
    record_times = (fleet.cycles - start_ages + decay_rates.time_step).astype(np.float32)
    time_ratios = causal.shift_within_units(fleet, record_times, 0) / record_times
    decay = np.maximum(time_ratios[:, None] ** decay_rates.powers, decay_rates.min_decay).astype(np.float32)
    times = np.where(np.isnan(values), np.nan, record_times[:, None])
    levels, mean_times = np.split(_compute_running_means(fleet, np.c_[values, times], row_indices, decay), 2, axis=2)
    time_gaps = -np.diff(mean_times, axis=1)
    slopes = -np.diff(levels, axis=1) / np.where(time_gaps > 0.01 * decay_rates.time_step, time_gaps, np.nan)

    initial_values = np.where((fleet.time_index < decay_rates.initial_row_count)[:, None], values, np.nan)
    initial_levels = _compute_running_means(fleet, initial_values, row_indices)[:, 0]
    return TrendStatistics(levels, record_times[row_indices, None, None] - mean_times, slopes, initial_levels)


def _compute_running_means(
    fleet: Fleet, values: np.ndarray, row_indices: np.ndarray, decay: np.ndarray | None = None
) -> np.ndarray:
    """Returns shape [row_count, filter_count, column_count], NaN before any value. Default: one expanding mean."""
    decay = np.ones((len(values), 1), np.float32) if decay is None else decay
    is_valid = ~np.isnan(values)
    weights = is_valid.astype(np.float32)
    means, weight_sums = causal.apply_filter_bank(fleet, np.where(is_valid, values, 0), weights, decay, row_indices)
    return np.where(weight_sums > 1e-25, means, np.nan)


@dataclasses.dataclass(frozen=True)
class FailureThresholds:
    """The series whose level at failure is most consistent across units. Arrays have shape [threshold_count]."""

    series_indices: np.ndarray
    thresholds: np.ndarray
    total_drift: np.ndarray  # from the median initial value to the threshold

    def compute_features(self, trends: TrendStatistics, time_unit: float, log_offset: float) -> np.ndarray:
        """Returns the log crossing times, margins and drift rates, shape [row_count, 8, threshold_count]."""
        levels, lags, slopes = (statistic[..., self.series_indices] for statistic in trends[:3])
        margins = (self.thresholds - levels) / self.total_drift
        rates = slopes * time_unit / self.total_drift
        # A soft floor on the rate keeps the crossing time finite for a unit that is stable or improving.
        rates = (rates + np.hypot(rates, 0.1)) / 2 + 0.02
        crossing_times = margins[:, :-1] / rates - lags[:, :-1] / time_unit
        log_times, log_margins = (np.log(np.maximum(x, 0) + log_offset) for x in (crossing_times, margins[:, :2]))
        return np.concatenate([log_times, log_margins, np.log(rates)], axis=1)


@dataclasses.dataclass(frozen=True)
class LifetimePrior:
    """The lifetime that a unit's fixed covariates imply. Trees learn such an additive effect poorly from few units."""

    covariate_indices: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    regression: WeibullRegression  # on the z-scores

    def compute_features(self, covariates: np.ndarray, ages: np.ndarray) -> np.ndarray:
        """Returns the log Weibull scale, the scale minus the age, and the age over the scale, shape [row_count, 3]."""
        z_scores = _standardize_covariates(covariates[:, self.covariate_indices], self.mean, self.std)
        scales = self.regression.predict_scales(z_scores)
        return np.c_[np.log(scales), scales - ages, ages / scales]


def _standardize_covariates(covariates: np.ndarray, mean: np.ndarray, std: np.ndarray) -> np.ndarray:
    """Returns z-scores with 0 for NaN, clipped so that one extreme unit cannot set a coefficient."""
    return np.clip(np.nan_to_num((covariates - mean) / std), -_MAX_COVARIATE_Z_SCORE, _MAX_COVARIATE_Z_SCORE)


def _fit_lifetime_prior(fleet: Fleet, covariates: np.ndarray) -> LifetimePrior | None:
    """Regresses lifetimes on the `covariates` [fleet rows, covariate_count] that differ only between units, if any."""
    unit_groups = pd.DataFrame(covariates, dtype=float).groupby(fleet.unit_index)
    first_values, minima, maxima = unit_groups.first(), unit_groups.min(), unit_groups.max()
    indices = np.flatnonzero(((maxima > minima).mean() < 0.5) & (first_values.nunique() > 1))
    if not len(indices):
        return None
    values = first_values.to_numpy()[:, indices]
    mean, std = np.nanmean(values, axis=0), np.nanstd(values, axis=0)
    regression = fit_lifetime_regression(fleet, _standardize_covariates(values, mean, std), _LIFETIME_PENALTY)
    return LifetimePrior(indices, mean, std, regression)


@dataclasses.dataclass(frozen=True)
class FeatureExtractor:
    """The fitted map from readings to features."""

    input_encoder: InputEncoder
    health_projection: HealthIndicatorProjection
    decay_rates: DecayRates
    failure_thresholds: FailureThresholds
    lifetime_prior: LifetimePrior | None
    time_unit: float  # in cycles
    log_offset: float  # in time units
    center: np.ndarray  # [feature_count]
    scale: np.ndarray  # [feature_count]
    lower_bounds: np.ndarray  # [feature_count] the training range, after scaling
    upper_bounds: np.ndarray

    @property
    def is_core(self) -> np.ndarray:
        """Mask [feature_count] of the age, threshold, drift and covariate features. The rest are noisier."""
        core_count = (
            len(self.center) - _FEATURES_PER_SERIES * len(self.input_encoder.series_names) - _SCHEDULE_FEATURE_COUNT
        )
        return np.arange(len(self.center)) < core_count

    def compute_features(self, scaler: Scaler, readings: Readings, row_indices: np.ndarray) -> np.ndarray:
        """Returns finite features of about unit variance, shape [row_count, feature_count]."""
        return self.scale_features(self.compute_raw_features(scaler, readings, row_indices))

    def compute_raw_features(self, scaler: Scaler, readings: Readings, row_indices: np.ndarray) -> np.ndarray:
        """Returns the features before scaling, with NaN where the history is too short."""
        fleet = readings.fleet
        series = self.input_encoder.encode_series(scaler, readings)
        trends = compute_trend_statistics(fleet, series, self.decay_rates, row_indices)
        indicator_count = self.health_projection.responses.shape[1]
        indicators = self.health_projection.apply(readings).fleet.sensors[:, :indicator_count]
        indicator_trends = compute_trend_statistics(fleet, indicators, self.decay_rates, row_indices)
        covariates = self.input_encoder.encode_covariates(fleet)
        mean_covariates = _compute_running_means(fleet, covariates, row_indices)[:, 0]
        core_features = [
            self.compute_log_rul(fleet.cycles[row_indices, None]),
            self.failure_thresholds.compute_features(trends, self.time_unit, self.log_offset).reshape(
                len(row_indices), -1
            ),
            _compute_drift_features(indicator_trends, self.time_unit),
            mean_covariates,
            covariates[row_indices],
        ]
        if self.lifetime_prior:
            core_features.append(self.lifetime_prior.compute_features(mean_covariates, fleet.cycles[row_indices]))
        latest, recent, _, overall = trends.levels.swapaxes(0, 1)
        level_features = [latest, recent, overall, recent - trends.initial_levels, latest - recent]
        slope_features = [trends.slopes[:, 1], trends.slopes[:, 2]]
        schedule_features = compute_schedule_features(fleet, row_indices, self.decay_rates.initial_row_count > 0)
        return np.concatenate(
            [*core_features, *level_features, *slope_features, schedule_features], axis=1, dtype=np.float32
        )

    def scale_features(self, raw_features: np.ndarray) -> np.ndarray:
        """Scales `raw_features`, replaces NaN by 0, and clips to the training range."""
        scaled = np.nan_to_num(np.arcsinh((raw_features - self.center) / self.scale), posinf=1e30, neginf=-1e30)
        return np.clip(scaled, self.lower_bounds, self.upper_bounds)

    def compute_log_rul(self, cycles: np.ndarray) -> np.ndarray:
        """Transforms a duration to the log scale of the survival networks' targets."""
        return np.log(cycles / self.time_unit + self.log_offset)


def fit_feature_extractor(
    scaler: Scaler, readings: Readings, targets: SurvivalTargets
) -> tuple[FeatureExtractor, np.ndarray]:
    """Fits the extractor to a training fleet, and returns it with the features [example_count, ...] at `targets`."""
    fleet = readings.fleet
    encoder, decay_rates = fit_input_encoder(scaler, readings), _select_decay_rates(fleet)
    thresholds = _fit_failure_thresholds(fleet, encoder.encode_series(scaler, readings), decay_rates)
    time_unit = 2 * float(np.average(targets.residual_times, weights=targets.weights)) or fleet.cycle_step
    projection = fit_health_projection(readings, scaler.noise_std)
    prior = _fit_lifetime_prior(fleet, encoder.encode_covariates(fleet))
    no_scaling = np.zeros((4, 0), np.float32)
    extractor = FeatureExtractor(encoder, projection, decay_rates, thresholds, prior, time_unit, 0.05, *no_scaling)

    raw_features = extractor.compute_raw_features(scaler, readings, targets.row_indices)
    center, scale = np.transpose([_fit_feature_scaling(column) for column in raw_features.T]).astype(np.float32)
    features = np.nan_to_num(np.arcsinh((raw_features - center) / scale))
    lower, upper = features.min(axis=0), features.max(axis=0)
    return dataclasses.replace(extractor, center=center, scale=scale, lower_bounds=lower, upper_bounds=upper), features


def compute_schedule_features(fleet: Fleet, row_indices: np.ndarray, may_read_length: bool) -> np.ndarray:
    """Returns the latest and the mean interval between readings, and the record's duration, shape [row_count, 3].

    A failure is often found at the next inspection, and a suspect unit is inspected sooner. The last two features are
    NaN unless `may_read_length`.
    """
    ages, interval_counts = fleet.cycles[row_indices], fleet.time_index[row_indices]
    intervals = ages - causal.shift_within_units(fleet, fleet.cycles.astype(float), np.nan)[row_indices]
    durations = np.where(may_read_length, ages - fleet.cycles[fleet.first_rows[fleet.unit_index[row_indices]]], np.nan)
    return np.c_[intervals, durations / np.where(interval_counts > 0, interval_counts, np.nan), durations]


def _compute_drift_features(trends: TrendStatistics, time_unit: float) -> np.ndarray:
    """Returns the distance and speed of the health indicators' drift, which do not depend on a fault's direction."""
    displacements = trends.levels - trends.initial_levels[:, None]
    distances = np.linalg.norm(displacements, axis=2)
    speeds = np.linalg.norm(trends.slopes, axis=2) * time_unit
    radial_speeds = np.sum(trends.slopes * displacements[:, 1:2], axis=2) * time_unit / (distances[:, 1:2] + 1)
    growth_rates = radial_speeds / (distances[:, 1:2] + 1)
    return np.c_[np.log1p(distances), np.log1p(speeds[:, 1:]), np.arcsinh(radial_speeds[:, 1:]), growth_rates[:, 1:]]


def _select_decay_rates(fleet: Fleet) -> DecayRates:
    if has_fixed_length_records(fleet):  # short exponential filters only, so that no feature leaks the record length
        return DecayRates(np.full(4, 1000.0), np.array([0.02, 0.5, 0.7, 0.8]), 0, fleet.cycle_step)
    initial_row_count = max(1, round(np.median(fleet.lengths) / 25))
    return DecayRates(np.array([1000.0, 24, 6, 0]), np.array([0.02, 0.3, 0.55, 1]), initial_row_count, fleet.cycle_step)


def _fit_feature_scaling(column: np.ndarray) -> tuple[float, float]:
    """Returns a robust center and scale. A constant feature gets an infinite scale, which maps it to 0."""
    values = column[~np.isnan(column)]
    if not len(values) or np.ptp(values) == 0:
        return 0.0, np.inf
    center = np.median(values)
    deviations = np.abs(values - center)
    return center, max(np.quantile(deviations, 0.75), deviations.mean())


def _fit_failure_thresholds(fleet: Fleet, series: np.ndarray, decay_rates: DecayRates) -> FailureThresholds:
    """Ranks `series` [fleet rows, series_count] by their total drift over the dispersion of their levels at failure."""
    trends = compute_trend_statistics(fleet, series, decay_rates, fleet.last_rows)
    final_ruls = fleet.life_left[fleet.event_observed]
    unit_indices = np.flatnonzero(fleet.event_observed)[final_ruls <= max(np.median(final_ruls), fleet.cycle_step)]
    remaining_drift = np.nan_to_num(trends.slopes[unit_indices, 1]) * fleet.life_left[unit_indices, None]
    failure_levels = pd.DataFrame(trends.levels[unit_indices, 0] + remaining_drift)
    thresholds = failure_levels.median().to_numpy()
    dispersion = (failure_levels - thresholds).abs().quantile(0.75).to_numpy()
    total_drift = thresholds - pd.DataFrame(series[fleet.first_rows]).median().to_numpy()
    prognosability = np.nan_to_num(np.abs(total_drift) / (dispersion + 1e-3 * np.abs(total_drift) + 1e-30))
    indices = np.argsort(-prognosability, kind="stable")[:_MAX_THRESHOLD_COUNT]
    indices = indices[prognosability[indices] > 0]
    return FailureThresholds(indices, thresholds[indices].astype(np.float32), total_drift[indices].astype(np.float32))
