"""Fits the degradation model by stochastic EM: censored units' lifetimes are resampled from their posterior."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from cmapss_jax.data.fleet import Fleet
from cmapss_jax.preprocess.health_indicators import HealthIndicators
from cmapss_jax.rul.degradation import (
    BASIS_POWERS,
    DegradationParams,
    RULGrid,
    SufficientStatistics,
    compute_latent_quadratic,
    compute_rul_cdf,
    compute_sufficient_statistics,
    marginalize_latent,
)
from cmapss_jax.rul.lifetimes import fit_weibull

_ITERATION_COUNT = 4  # more iterations overfit the training units
_CENSORED_ITERATION_COUNT = 8  # added in proportion to the censored fraction: sampled lifetimes converge slowly
_RESAMPLING_PERIOD = 2  # in iterations
_RESAMPLING_GRID = RULGrid(cell_count=10, std_multiplier=3.0, min_relative_mass=1e-2)
_RESAMPLING_BLOCK_SIZE = 64  # units whose quadratic forms fit in the cache
_MAX_LIFE_MULTIPLIER = 30  # times the maximum observed age: with few failures, sampled lifetimes would diverge
_MIN_FAILURES_PER_COMPONENT = 12
_COVARIANCE_PRIOR_COUNT = 8  # pseudo-units that shrink each component's covariance to the pooled one
_MIN_RESPONSIBILITY = 1e-4
_MAX_UNIT_COUNT = 400
_LATENT_SAMPLE_COUNT = 256

_BASIS = np.linspace(0, 1, 200)[:, None] ** np.array(BASIS_POWERS)
# EM uses a basis that is orthonormal over a lifetime, so that rank truncation minimizes the error of the paths.
_TO_ORTHONORMAL = np.linalg.cholesky(_BASIS.T @ _BASIS / len(_BASIS)).T
_FROM_ORTHONORMAL = np.linalg.inv(_TO_ORTHONORMAL)


class _Expectations(NamedTuple):
    """The result of the E step. Coefficients are flattened, and in the orthonormal basis."""

    responsibilities: np.ndarray  # [components, units]
    coefficients: np.ndarray  # [components, units, indicators * powers] posterior means
    covariance: np.ndarray  # [components, indicators * powers, indicators * powers] mean posterior covariance
    latents: np.ndarray  # [components, units, rank] posterior means of xi


def fit_degradation_params(
    indicators: HealthIndicators, component_count: int, rng: np.random.Generator, mixture_count: int = 3, rank: int = 6
) -> tuple[DegradationParams, np.ndarray]:
    """Fits mixtures of consecutive sizes and averages them.

    Args:
        indicators: The health indicators of failed and right-censored units.
        component_count: The maximum size of a mixture.
        rng: The generator for initialization and resampling.
        mixture_count: The maximum number of mixtures.
        rank: The dimension of xi.

    Returns:
        The averaged mixture, and samples of the training units' xi, shape [components, samples, rank].
    """
    indicators = _subsample_units(indicators, rng)
    fleet = indicators.fleet
    float64_fleet = dataclasses.replace(fleet, sensors=fleet.sensors.astype(float))
    statistics = compute_sufficient_statistics(dataclasses.replace(indicators, fleet=float64_fleet), fleet.last_rows)
    median_rul = fit_weibull(fleet).predict_distribution(fleet.durations).quantile(0.5)
    lifetimes = fleet.imputed_durations + np.where(fleet.event_observed, 0, median_rul)
    lifetimes = np.clip(lifetimes, statistics.ages, _MAX_LIFE_MULTIPLIER * fleet.durations.max())

    max_size = int(np.clip(fleet.event_observed.sum() // _MIN_FAILURES_PER_COMPONENT, 1, component_count))
    min_size = max(max_size - mixture_count + 1, min(max_size, 2))
    mixtures, latent_samples = [], []
    for size in range(min_size, max_size + 1):
        params, expectations = _fit_mixture(statistics, lifetimes, fleet, size, rank, rng)
        mixtures.append(params)
        for latents, weights in zip(expectations.latents, _normalize_over_units(expectations.responsibilities)):
            latent_samples.append(rng.choice(latents, _LATENT_SAMPLE_COUNT, p=weights))
    merged = jax.tree.map(lambda *leaves: np.concatenate(leaves), *mixtures)
    return dataclasses.replace(merged, mixture_weights=merged.mixture_weights / len(mixtures)), np.stack(latent_samples)


def add_random_loadings(params: DegradationParams, std: float) -> DegradationParams:
    """Adds loadings that perturb each orthonormal coefficient independently, by `std` noise standard deviations."""
    component_count, indicator_count, power_count, _ = params.coefficients.shape
    identity = np.eye(indicator_count * power_count).reshape(indicator_count, power_count, -1)
    loadings = np.stack([std * _FROM_ORTHONORMAL @ identity] * component_count)
    return dataclasses.replace(params, coefficients=np.concatenate([params.coefficients, loadings], axis=-1))


def _subsample_units(indicators: HealthIndicators, rng: np.random.Generator) -> HealthIndicators:
    """Samples `_MAX_UNIT_COUNT` units, or more if needed to include an eighth as many failures."""
    event_observed = indicators.fleet.event_observed
    if len(event_observed) <= _MAX_UNIT_COUNT:
        return indicators
    order = rng.permutation(len(event_observed))
    failure_count = min(event_observed.sum(), _MAX_UNIT_COUNT // 8)
    unit_count = max(_MAX_UNIT_COUNT, np.searchsorted(np.cumsum(event_observed[order]), failure_count) + 1)
    return indicators.take_units(np.argsort(order) < unit_count)


def _fit_mixture(
    statistics: SufficientStatistics,
    lifetimes: np.ndarray,
    fleet: Fleet,
    component_count: int,
    rank: int,
    rng: np.random.Generator,
) -> tuple[DegradationParams, _Expectations]:
    is_censored = ~fleet.event_observed
    unit_coefficients = _fit_unit_coefficients(statistics, lifetimes)
    # Failed units initialize the fit. A fold has none if all failures belong to one machine.
    initial_mask = is_censored if is_censored.all() else ~is_censored
    cluster_indices = _cluster_by_drift(unit_coefficients, initial_mask, component_count, rng)
    responsibilities = np.eye(component_count)[cluster_indices].T * initial_mask
    coefficients = np.stack([unit_coefficients.reshape(len(unit_coefficients), -1)] * component_count)
    expectations = _Expectations(responsibilities, coefficients, np.zeros(()), np.zeros(()))
    lifetimes = lifetimes.copy()
    censored_statistics = statistics.select_rows(is_censored)
    max_lifetime = _MAX_LIFE_MULTIPLIER * np.where(is_censored, statistics.ages, lifetimes).max()
    for iteration in range(_ITERATION_COUNT + round(_CENSORED_ITERATION_COUNT * np.mean(is_censored))):
        params = _run_m_step(expectations, np.log(lifetimes), rank)
        if iteration % _RESAMPLING_PERIOD == 0 and is_censored.any():
            sampled = _sample_lifetimes(params, censored_statistics, fleet.censoring_offset[is_censored], rng)
            lifetimes[is_censored] = np.minimum(sampled, max_lifetime)
        expectations = _run_e_step(params, statistics, lifetimes)
    return params, expectations


def _fit_unit_coefficients(statistics: SufficientStatistics, lifetimes: np.ndarray) -> np.ndarray:
    """Fits each unit's orthonormal coefficients by least squares, shape [units, indicators, powers]."""
    scales = (statistics.ages / lifetimes)[:, None] ** np.array(BASIS_POWERS)
    basis = scales[:, None, :, None] * _FROM_ORTHONORMAL
    gram = basis.mT @ statistics.gram @ basis
    projections = basis.mT @ statistics.projections[..., None]
    identity = np.eye(len(BASIS_POWERS))
    pooled = np.linalg.solve(gram.sum(axis=0) + 1e-6 * identity, projections.sum(axis=0))
    # A weak ridge penalty toward the pooled fit keeps the estimate finite for a short or left-truncated record.
    return np.linalg.solve(gram + 0.1 * identity, projections + 0.1 * pooled)[..., 0]


def _cluster_by_drift(
    coefficients: np.ndarray, fit_mask: np.ndarray, cluster_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Assigns each unit to a k-means cluster of the direction from its initial to its final indicators."""
    from scipy.cluster import vq

    drift = coefficients @ _FROM_ORTHONORMAL[1:].sum(axis=0)
    distance = np.linalg.norm(drift, axis=1, keepdims=True) + 1e-9
    features = np.column_stack([drift / distance, 0.1 * np.log(distance)])
    return vq.vq(features, vq.kmeans(features[fit_mask], cluster_count, iter=5, rng=rng)[0])[0]


def _normalize_over_units(responsibilities: np.ndarray) -> np.ndarray:
    """Returns weights [components, units] that sum to 1 for each component, including an empty one."""
    smoothed = responsibilities + 1e-6 / responsibilities.shape[1]
    return smoothed / smoothed.sum(axis=1, keepdims=True)


def _run_m_step(expectations: _Expectations, log_lifetimes: np.ndarray, rank: int) -> DegradationParams:
    counts = expectations.responsibilities.sum(axis=1) + 1e-6
    weights = _normalize_over_units(expectations.responsibilities)
    log_life_mean = weights @ log_lifetimes
    offsets = log_lifetimes - log_life_mean[:, None]
    sample_variance = (weights * offsets**2).sum(axis=1)
    # Two pseudo-units with the fleet's variance prevent a small component from collapsing onto one lifetime.
    variance = (counts * sample_variance + 2 * log_lifetimes.var()) / (counts + 2) + 1e-6

    mean = weights[:, None] @ expectations.coefficients
    ridge = 3 * variance / counts
    slope = (weights * offsets)[:, None] @ expectations.coefficients / (sample_variance + ridge)[:, None, None]
    residuals = expectations.coefficients - mean - offsets[..., None] * slope
    covariance = (residuals.mT * weights[:, None]) @ residuals + expectations.covariance
    pooled_covariance = np.average(covariance, axis=0, weights=counts)
    sample_weight = (counts / (counts + _COVARIANCE_PRIOR_COUNT))[:, None, None]
    eigenvalues, eigenvectors = np.linalg.eigh(sample_weight * covariance + (1 - sample_weight) * pooled_covariance)
    loadings = eigenvectors[..., -rank:] * np.sqrt(np.maximum(eigenvalues[:, None, -rank:], 0))

    coefficients = np.concatenate([mean.mT, slope.mT, loadings], axis=-1)
    coefficients = coefficients.reshape(len(counts), -1, len(BASIS_POWERS), coefficients.shape[-1])
    return DegradationParams(counts / counts.sum(), log_life_mean, np.sqrt(variance), _FROM_ORTHONORMAL @ coefficients)


def _run_e_step(params: DegradationParams, statistics: SufficientStatistics, lifetimes: np.ndarray) -> _Expectations:
    form = compute_latent_quadratic(params, statistics, lifetimes[:, None])
    log_joint = marginalize_latent(form)[..., 0]
    responsibilities = np.exp(log_joint - log_joint.max(axis=0))
    responsibilities /= responsibilities.sum(axis=0)

    linear = form.linear[..., 0].transpose(1, 2, 0)
    quadratic = form.quadratic[..., 0].transpose(2, 3, 0, 1)
    # Inversion dominates the cost, and most units belong to only one or two components.
    is_assigned = responsibilities > _MIN_RESPONSIBILITY
    latent_covariance = np.zeros(quadratic.shape)
    latent_covariance[is_assigned] = np.linalg.inv(np.eye(linear.shape[-1]) + quadratic[is_assigned])
    latents = (latent_covariance @ linear[..., None])[..., 0]

    coefficients = _TO_ORTHONORMAL @ params.coefficients
    coefficients = coefficients.reshape(len(coefficients), -1, coefficients.shape[-1])
    offsets = (np.log(lifetimes) - params.log_life_mean[:, None])[..., None]
    multipliers = np.concatenate([np.ones_like(offsets), offsets, latents], axis=-1)
    mean_latent_covariance = np.einsum("cu,cuab->cab", _normalize_over_units(responsibilities), latent_covariance)
    loadings = coefficients[..., 2:]
    covariance = loadings @ mean_latent_covariance @ loadings.mT
    return _Expectations(responsibilities, multipliers @ coefficients.mT, covariance, latents)


def _sample_lifetimes(
    params: DegradationParams, statistics: SufficientStatistics, censoring_offsets: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Samples each censored unit's lifetime by inverting its posterior CDF, given RUL > `censoring_offsets`."""
    coarse_params = dataclasses.replace(params, grid=_RESAMPLING_GRID)
    rul = []
    for start in range(0, len(statistics.ages), _RESAMPLING_BLOCK_SIZE):
        block = slice(start, start + _RESAMPLING_BLOCK_SIZE)
        block_edges, cdfs = compute_rul_cdf(coarse_params, statistics.select_rows(block))
        for uniform, cdf, edges, min_rul in zip(rng.random(len(cdfs)), cdfs, block_edges, censoring_offsets[block]):
            min_level = np.interp(min_rul, edges, cdf)
            rul.append(np.interp(min_level + (1 - min_level) * uniform, cdf, edges))
    return statistics.ages + np.maximum(rul, censoring_offsets)
