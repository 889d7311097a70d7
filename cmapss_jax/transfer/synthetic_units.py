"""Synthetic run-to-failure units: resampled source trends, and censored target trends extrapolated to failure.

A unit of lifetime T moves on a straight line from its initial level to its failure level:

    trend(t) = initial + (final - initial) * curve((t / T) ** exponent)

`curve` is the source's mean degradation curve. A censored unit identifies its initial level and direction, but not
its distance to failure. That comes from the transferable sensors, whose failure level is the same as in the source.
Transferability is latent: a mixture model for each sensor, with its weight estimated from the target fleet by EM.
"""

import dataclasses

import numpy as np

from cmapss_jax.data.fleet import Fleet
from cmapss_jax.preprocess.trends import make_trend_smoother
from cmapss_jax.transfer.decomposition import TrendDecomposition

_LIFE_FRACTION_GRID = np.linspace(0, 1, 101)
_LOG_EXPONENT_GRID = np.linspace(-0.9, 0.9, 13)
_LOG_EXPONENT_STD = 0.35  # of its normal prior
_LIFETIME_TO_AGE_GRID = np.geomspace(1.005, 4, 70)
_MIN_LEVEL_STD_FRACTION = 0.07  # of the total drift: failure levels differ between fleets and fault modes
_EM_ITERATION_COUNT = 5
_MAX_LOG_DRIFT_DEVIATION = 0.4  # from the median drift norm; a larger deviation suggests a faulty sensor
_WITHIN_FAULT_TRANSFERABILITY = 0.9  # below 1, since a faulty sensor need not reach its fault mode's failure level
_MAX_ROW_COUNT = 2000  # per synthetic unit, unless a target unit is longer
_LIFETIME_JITTER_FRACTION = 0.7  # of the source's standard deviation of log lifetime
_DRIFT_JITTER_LOG_STD = 0.05


@dataclasses.dataclass(frozen=True)
class FailureProfile:
    """Empirical distribution of degradation paths to failure."""

    initial_levels: np.ndarray  # [unit_count, sensor_count]
    final_levels: np.ndarray  # [unit_count, sensor_count]
    lifetimes: np.ndarray  # [unit_count]
    curve: np.ndarray  # on _LIFE_FRACTION_GRID, increasing from 0 to 1

    @property
    def drifts(self) -> np.ndarray:
        """Total change of each unit, shape [unit_count, sensor_count]."""
        return self.final_levels - self.initial_levels

    @property
    def is_prognosable(self) -> np.ndarray:
        """Mask of sensors whose failure level varies little relative to their mean drift, shape [sensor_count]."""
        return np.abs(self.drifts.mean(axis=0)) > 5 * self.final_levels.std(axis=0)

    @property
    def level_variance(self) -> np.ndarray:
        """Predictive variance of another unit's failure level, shape [sensor_count]."""
        return self.final_levels.var(axis=0) + (_MIN_LEVEL_STD_FRACTION * np.abs(self.drifts).mean(axis=0)) ** 2 + 1e-6

    def evaluate_curve(self, life_fractions: np.ndarray, log_exponent: np.ndarray | float = 0.0) -> np.ndarray:
        """Returns the fraction of the total drift that is reached at `life_fractions`."""
        return np.interp(life_fractions ** np.exp(log_exponent), _LIFE_FRACTION_GRID, self.curve)


@dataclasses.dataclass(frozen=True)
class TrajectoryCandidates:
    """Least-squares fits of one unit's trend on a grid of lifetimes and exponents."""

    lifetimes: np.ndarray  # [candidate_count]
    log_exponents: np.ndarray  # [candidate_count]
    initial_levels: np.ndarray  # [candidate_count, sensor_count]
    final_levels: np.ndarray  # [candidate_count, sensor_count]
    standard_errors: np.ndarray  # [candidate_count] of each final level
    log_weights: np.ndarray  # [candidate_count] log likelihood of the trend plus the exponent's log prior


@dataclasses.dataclass(frozen=True)
class SyntheticUnit:
    """A noiseless trajectory, before operating settings and noise are added."""

    ages: np.ndarray  # [row_count]
    trend: np.ndarray  # [row_count, sensor_count]
    final_rul: float  # NaN if censored
    template_index: int  # the target unit that supplies its regimes, attributes and categories
    machine_index: int  # units of one machine share a fold

    def scale_drift(self, factor: float | np.ndarray) -> "SyntheticUnit":
        """Multiplies the change from the first row by `factor`, a scalar or shape [sensor_count]."""
        return dataclasses.replace(self, trend=self.trend[0] + factor * (self.trend - self.trend[0]))


def fit_failure_profile(trends: Fleet) -> FailureProfile:
    """Fits the mean degradation curve and each unit's levels to the `trends` of run-to-failure units."""
    curve_sum = np.zeros(len(_LIFE_FRACTION_GRID))
    for row_indices in np.split(np.arange(len(trends.cycles)), trends.first_rows[1:]):
        path, ages = trends.sensors[row_indices] - trends.sensors[row_indices[0]], trends.cycles[row_indices]
        drift_fractions = path @ path[-1] / (path[-1] @ path[-1] + 1e-9)
        curve_sum += np.interp(_LIFE_FRACTION_GRID, ages / max(ages[-1], 1e-9), drift_fractions)
    curve = np.maximum.accumulate(curve_sum - curve_sum[0]) + 1e-6 * _LIFE_FRACTION_GRID
    profile = FailureProfile(np.empty(0), np.empty(0), trends.durations, curve / curve[-1])

    fits = [fit_trajectory_candidates(trends, index, profile) for index in range(len(trends.units))]
    initial_levels = np.array([fit.initial_levels[fit.log_weights.argmax()] for fit in fits])
    final_levels = np.array([fit.final_levels[fit.log_weights.argmax()] for fit in fits])
    return dataclasses.replace(profile, initial_levels=initial_levels, final_levels=final_levels)


def fit_trajectory_candidates(trends: Fleet, unit_index: int, profile: FailureProfile) -> TrajectoryCandidates:
    """Fits one unit for every exponent and lifetime on the grid. A failed unit has only its observed lifetime."""
    rows = slice(trends.first_rows[unit_index], trends.last_rows[unit_index] + 1)
    values = trends.sensors[rows]
    ratios = np.ones(1) if trends.event_observed[unit_index] else _LIFETIME_TO_AGE_GRID
    lifetime_grid = max(trends.durations[unit_index], 1e-9) * ratios
    lifetimes, log_exponents = (grid.ravel() for grid in np.meshgrid(lifetime_grid, _LOG_EXPONENT_GRID))
    drift_fractions = profile.evaluate_curve(trends.cycles[rows] / lifetimes[:, None], log_exponents[:, None])

    mean_fractions = drift_fractions.mean(axis=1, keepdims=True)
    centered = drift_fractions - mean_fractions
    sum_of_squares = (centered**2).sum(axis=1, keepdims=True) + 1e-9
    slopes = centered @ values / sum_of_squares
    intercepts = values.mean(axis=0) - mean_fractions * slopes
    standard_errors = np.sqrt(1 / len(values) + (1 - mean_fractions) ** 2 / sum_of_squares)[:, 0]

    chi_squared = values.var(axis=0).sum() * len(values) - (slopes**2 * sum_of_squares).sum(axis=1)
    # The likelihood is tempered when even the best candidate fits worse than noise can explain.
    overdispersion = max(1, chi_squared.min() / (3 * values.shape[1]))
    log_weights = -chi_squared / overdispersion / 2 - (log_exponents / _LOG_EXPONENT_STD) ** 2 / 2
    return TrajectoryCandidates(lifetimes, log_exponents, intercepts, intercepts + slopes, standard_errors, log_weights)


def compute_candidate_posteriors(
    fits: list[TrajectoryCandidates], profile: FailureProfile, transferability: np.ndarray
) -> tuple[list[np.ndarray], np.ndarray]:
    """Computes the E-step of the mixture model.

    Args:
        fits: Candidates of each unit.
        profile: Supplies the distribution of failure levels.
        transferability: Prior probability that each sensor fails at the profile's level, shape [sensor_count].

    Returns:
        Each unit's posterior over its candidates, and the posterior transferability, shape [unit_count, sensor_count].
    """
    mean_level, level_variance = profile.final_levels.mean(axis=0), profile.level_variance
    # Density of the failure level of a sensor that is not transferable.
    uniform_density = 1 / (3 * np.abs(profile.drifts).mean(axis=0) + 6 * np.sqrt(level_variance))
    posteriors, responsibilities = [], []
    for fit in fits:
        variance = level_variance + fit.standard_errors[:, None] ** 2
        kernel = np.exp(-((fit.final_levels - mean_level) ** 2) / variance / 2)
        transfer_density = transferability * kernel / np.sqrt(2 * np.pi * variance)
        mixture_density = transfer_density + (1 - transferability) * uniform_density
        log_posterior = fit.log_weights + np.log(mixture_density).sum(axis=1)
        posterior = np.exp(log_posterior - log_posterior.max())
        posterior /= posterior.sum()
        posteriors.append(posterior)
        responsibilities.append(posterior @ (transfer_density / mixture_density))
    return posteriors, np.array(responsibilities)


def estimate_sensor_transferability(
    fits: list[TrajectoryCandidates], profile: FailureProfile, is_measured: np.ndarray
) -> np.ndarray:
    """Estimates by EM each sensor's fraction of units that fail at the source's level; 0 unless `is_measured`."""
    is_eligible = profile.is_prognosable & is_measured
    transferability = 0.5 * is_eligible
    for _ in range(_EM_ITERATION_COUNT):
        _, responsibilities = compute_candidate_posteriors(fits, profile, transferability)
        transferability = is_eligible * (responsibilities.sum(axis=0) + 0.5) / (len(fits) + 1)
    return transferability


def fit_new_fault_profile(
    fits: list[TrajectoryCandidates], profile: FailureProfile, transferability: np.ndarray
) -> FailureProfile:
    """Estimates a new fault mode's failure levels on every sensor, from the `fits` of clearly degraded units."""
    posteriors, _ = compute_candidate_posteriors(fits, profile, transferability)
    initial_levels = np.array([posterior @ fit.initial_levels for fit, posterior in zip(fits, posteriors)])
    final_levels = np.array([posterior @ fit.final_levels for fit, posterior in zip(fits, posteriors)])
    log_norms = np.log(np.linalg.norm(final_levels - initial_levels, axis=1))
    is_inlier = np.abs(log_norms - np.quantile(log_norms, 0.5, method="lower")) < _MAX_LOG_DRIFT_DEVIATION
    return dataclasses.replace(profile, initial_levels=initial_levels[is_inlier], final_levels=final_levels[is_inlier])


def estimate_failure_level(fit: TrajectoryCandidates, candidate_index: int, profile: FailureProfile) -> np.ndarray:
    """Shrinks a candidate's final level toward the profile's mean by inverse-variance weighting."""
    level, error_variance = fit.final_levels[candidate_index], fit.standard_errors[candidate_index] ** 2
    shrinkage = error_variance / (error_variance + profile.level_variance)
    return level + shrinkage * (profile.final_levels.mean(axis=0) - level)


def resimulate_source_units(
    source: Fleet, target: Fleet, lifetime_ratio: float, rng: np.random.Generator
) -> list[SyntheticUnit]:
    """Stretches the `source` trends in time by `lifetime_ratio`, and resamples them at the target's time step."""
    units, time_step = [], target.cycle_step
    for index, (first, last) in enumerate(zip(source.first_rows, source.last_rows)):
        cycles = lifetime_ratio * source.cycles[first : last + 1]
        ages = _make_age_grid(cycles[0], cycles[-1], time_step, target)
        trend = np.stack([np.interp(ages, cycles, column) for column in source.sensors[first : last + 1].T], axis=1)
        final_rul, template_index = lifetime_ratio * source.life_left[index], int(rng.integers(len(target.units)))
        units.append(SyntheticUnit(ages, trend, final_rul, template_index, source.machine_index[index]))
    return units


def extrapolate_to_failure(
    fits: dict[int, TrajectoryCandidates],
    profile: FailureProfile,
    unit_count: int,
    target: Fleet,
    rng: np.random.Generator,
) -> list[SyntheticUnit]:
    """Samples `unit_count` jittered run-to-failure paths from the posteriors of `fits`, keyed by target unit index."""
    transferability = np.full(profile.final_levels.shape[1], _WITHIN_FAULT_TRANSFERABILITY)
    posteriors, _ = compute_candidate_posteriors(list(fits.values()), profile, transferability)
    templates = list(zip(fits, posteriors))
    lifetime_log_std = _LIFETIME_JITTER_FRACTION * np.log(profile.lifetimes).std()
    units, time_step = [], target.cycle_step
    for sample_index in range(unit_count):
        template_index, posterior = templates[sample_index % len(templates)]
        fit, index = fits[template_index], rng.choice(len(posterior), p=posterior)
        ages = _make_age_grid(0, fit.lifetimes[index] * rng.lognormal(0, lifetime_log_std), time_step, target)
        drift_fractions = profile.evaluate_curve(ages / ages[-1], fit.log_exponents[index])
        drift = estimate_failure_level(fit, index, profile) - fit.initial_levels[index]
        trend = fit.initial_levels[index] + drift_fractions[:, None] * drift
        unit = SyntheticUnit(ages, trend, 0.0, template_index, target.machine_index[template_index])
        units.append(unit.scale_drift(rng.lognormal(0, _DRIFT_JITTER_LOG_STD)))
    return units


def render_synthetic_fleet(
    units: list[SyntheticUnit], decomposition: TrendDecomposition, rng: np.random.Generator
) -> Fleet:
    """Converts trajectories to target readings by a residual bootstrap within regimes.

    Each row is a real target row with its trend replaced, so it has real settings, noise and missing values.
    """
    target = decomposition.fleet
    unit_indices = [unit.template_index for unit in units]
    lengths = np.array([len(unit.ages) for unit in units])
    # Each unit tiles the rows of its template.
    templates = zip(target.first_rows[unit_indices], target.lengths[unit_indices], lengths)
    template_row_indices = np.concatenate([start + np.arange(length) % period for start, period, length in templates])
    regime_index = np.maximum(decomposition.regime_index[template_row_indices], 0)
    row_indices = np.empty_like(template_row_indices)
    for regime in np.unique(regime_index):
        mask = regime_index == regime
        row_indices[mask] = rng.choice(np.flatnonzero(decomposition.regime_index == regime), mask.sum())
    fleet = target.replace_units(
        units=np.arange(len(units)),
        lengths=lengths,
        life_left=np.array([unit.final_rul for unit in units]),
        cycles=np.concatenate([unit.ages for unit in units]),
        sensors=target.sensors[row_indices],
        settings=target.settings[row_indices],
        attributes=target.attributes[unit_indices],
        categories=target.categories[template_row_indices],
        machine_index=np.array([unit.machine_index for unit in units]),
        has_known_origin=target.has_known_origin[unit_indices],
    )

    # A fitted trend already contains low-frequency noise, so that component is removed from the resampled residuals.
    smooth, _ = make_trend_smoother(fleet)
    trends = np.concatenate([unit.trend for unit in units]) - smooth(decomposition.residuals[row_indices])
    shifts = trends - decomposition.trends.sensors[row_indices]
    for regime in np.unique(regime_index):
        shifts[regime_index == regime] @= decomposition.responses[regime]

    sensors = fleet.sensors.astype(float)
    for name, shift in zip(decomposition.trends.sensor_names, shifts.T):
        # Quantized to the sensor's resolution; otherwise a model could distinguish synthetic rows from real ones.
        column = target.get_sensor(name)
        steps = np.diff(np.unique(column[np.isfinite(column)]))
        resolution = float(steps.min()) if len(steps) else 1.0
        sensors[:, target.sensor_names.index(name)] += resolution * np.round(shift / resolution)
    return dataclasses.replace(fleet, sensors=sensors)


def _make_age_grid(first_age: float, last_age: float, time_step: float, target: Fleet) -> np.ndarray:
    """Returns at least two multiples of `time_step`, from about `first_age` to `last_age`."""
    time_step = max(time_step, (last_age - first_age) / max(_MAX_ROW_COUNT, target.lengths.max()))
    first_index = max(round(first_age / time_step), 1)
    last_index = max(round(last_age / time_step), first_index + 1)
    return time_step * np.arange(first_index, last_index + 1)
