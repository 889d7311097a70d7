"""A Bayesian degradation-path model: its likelihood, the RUL posterior, and sampling.

A unit with lifetime T has the health indicators

    z(t) = sum_j w_j (t / T)^p_j + noise,    w = mean_c + slope_c (log T - m_c) + loadings_c xi,    xi ~ N(0, I)

where c is a mixture component and log T ~ N(m_c, s_c^2). The basis spans the exponential degradation of Saxena et al.
(2008), with any rate and exponent per indicator, and approximates linear degradation. Given c and T the model is
linear-Gaussian, so w is marginalized exactly and only T needs a grid.

Functions with an `xp` argument use NumPy for fitting, where shapes vary and compilation would cost more than it saves,
and JAX for prediction.
"""

import dataclasses
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from cmapss_jax.data.fleet import Fleet
from cmapss_jax.errors import InputError
from cmapss_jax.preprocess.health_indicators import HealthIndicators
from cmapss_jax.rul.forecast import LEVELS, Forecast
from cmapss_jax.training.devices import get_compiler_options, map_blocks

BASIS_POWERS = (0.0, 1.5, 3.0, 6.0, 12.0)
_LATENT_JITTER_STD = 0.6  # of a sampled xi around a training unit's
_MAX_LOG_LIFE_Z_SCORE = 3.5
_MAX_SAMPLED_ROW_COUNT = 200_000_000


@dataclasses.dataclass(frozen=True)
class RULGrid:
    """The quadrature grid of the posterior, uniform in log(RUL + offset)."""

    cell_count: int = 40
    log_offset: float = 0.02  # as a fraction of the typical lifetime
    std_multiplier: float = 5.0  # standard deviations of log lifetime that the grid covers
    min_relative_mass: float = 1e-5  # of a cell that the second pass refines, relative to the largest mass


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DegradationParams:
    """The parameters of the mixture in the module's equation."""

    mixture_weights: np.ndarray  # [components]
    log_life_mean: np.ndarray  # [components] m
    log_life_std: np.ndarray  # [components] s
    coefficients: np.ndarray  # [components, indicators, powers, 2 + rank]: mean, slope, loadings
    powers: tuple[float, ...] = dataclasses.field(default=BASIS_POWERS, metadata={"static": True})
    grid: RULGrid = dataclasses.field(default=RULGrid(), metadata={"static": True})


class SufficientStatistics(NamedTuple):
    """The sufficient statistics of histories, with time in units of each history's current age."""

    ages: Float[Any, " rows"]
    gram: Float[Any, "rows indicators powers powers"]
    projections: Float[Any, "rows indicators powers"]

    def select_rows(self, row_indices: np.ndarray | slice) -> "SufficientStatistics":
        """Returns the statistics at `row_indices`."""
        return SufficientStatistics(self.ages[row_indices], self.gram[row_indices], self.projections[row_indices])


class LatentQuadratic(NamedTuple):
    """log p(component, T, history | xi) = constant + linear . xi - xi . quadratic . xi / 2."""

    constant: Float[Any, "components rows candidates"]
    linear: Float[Any, "rank components rows candidates"]
    quadratic: Float[Any, "rank rank components rows candidates"]


def compute_sufficient_statistics(
    indicators: HealthIndicators, row_indices: np.ndarray, powers: tuple[float, ...] = BASIS_POWERS
) -> SufficientStatistics:
    """Computes the sufficient statistics of the histories that end at `row_indices`. `powers[0]` must be 0."""
    power_sums, pair_indices = np.unique(np.add.outer(powers, powers), return_inverse=True)
    means, weights = indicators.compute_weighted_means(power_sums, row_indices)
    gram = weights.swapaxes(1, 2)[..., pair_indices]
    projections = (means * weights).swapaxes(1, 2)[..., pair_indices[0]]
    return SufficientStatistics(np.maximum(indicators.fleet.cycles[row_indices], 1e-9), gram, projections)


def compute_latent_quadratic(
    params: DegradationParams,
    statistics: SufficientStatistics,
    lifetimes: Float[Any, "rows candidates"],
    xp: ModuleType = np,
) -> LatentQuadratic:
    """Computes the unnormalized log density as a quadratic in xi, for each of the candidate `lifetimes`."""
    chex.assert_shape(lifetimes, (len(statistics.ages), None))
    # Axes: r rows, t candidates, c components, s indicators, j and k powers, a and b columns of the coefficients.
    log_life_fractions = xp.log(statistics.ages[:, None] / lifetimes)
    basis = xp.exp(log_life_fractions[..., None] * np.array(params.powers))
    basis_pairs = basis[..., :, None] * basis[..., None, :]
    coefficient_pairs = params.coefficients[:, :, :, None, :, None] * params.coefficients[:, :, None, :, None, :]
    quadratic = xp.einsum("csjkab,rsjk,rtjk->abcrt", coefficient_pairs, statistics.gram, basis_pairs, optimize=True)
    linear = xp.einsum("csja,rsj,rtj->acrt", params.coefficients, statistics.projections, basis, optimize=True)
    if xp is np:
        quadratic = np.ascontiguousarray(quadratic)  # the operations below then run along contiguous rows

    std = params.log_life_std[:, None, None]
    log_life_offsets = xp.log(lifetimes) - params.log_life_mean[:, None, None]
    constant = xp.log(params.mixture_weights[:, None, None] / std / lifetimes) - (log_life_offsets / std) ** 2 / 2
    for multiplier in (1.0, log_life_offsets):  # of the mean and of the slope
        constant = constant + multiplier * linear[0] - multiplier**2 * quadratic[0, 0] / 2
        linear = linear[1:] - multiplier * quadratic[0, 1:]
        quadratic = quadratic[1:, 1:]
    return LatentQuadratic(constant, linear, quadratic)


def marginalize_latent(form: LatentQuadratic, xp: ModuleType = np) -> Float[Any, "components rows candidates"]:
    """Computes log p(component, T, history) by completing the square in each element of xi."""
    log_density, linear, quadratic = form
    while len(linear):
        pivot = 1 + quadratic[0, 0]
        coupling = quadratic[0, 1:]
        log_density = log_density + (linear[0] ** 2 / pivot - xp.log(pivot)) / 2
        linear = linear[1:] - coupling * (linear[0] / pivot)
        quadratic = quadratic[1:, 1:] - coupling[:, None] * (coupling / pivot)
    return log_density


def compute_rul_cdf(
    params: DegradationParams, statistics: SufficientStatistics, xp: ModuleType = np
) -> tuple[Float[Any, "rows edges"], Float[Any, "rows edges"]]:
    """Computes RUL cell edges and the posterior CDF at them. A coarse pass locates the mass; a second refines it."""
    grid, ages = params.grid, statistics.ages
    log_offset = grid.log_offset * xp.exp(params.log_life_mean.mean())
    max_lifetime = xp.exp((params.log_life_mean + grid.std_multiplier * params.log_life_std).max())
    lower = xp.zeros_like(ages)
    upper = xp.log1p(xp.maximum(max_lifetime, ages) / log_offset)
    for _ in range(2):
        cell_width = (upper - lower) / grid.cell_count
        edges = log_offset * xp.expm1(lower[:, None] + cell_width[:, None] * np.arange(grid.cell_count + 1))
        lifetimes = ages[:, None] + (edges[:, 1:] + edges[:, :-1]) / 2
        log_density = marginalize_latent(compute_latent_quadratic(params, statistics, lifetimes, xp), xp)
        log_mass = log_density + xp.log(xp.diff(edges))
        mass = xp.exp(log_mass - log_mass.max(axis=(0, 2), keepdims=True))

        has_mass = mass.max(axis=0) > grid.min_relative_mass
        start_index = has_mass.argmax(axis=1)
        stop_index = grid.cell_count - has_mass[:, ::-1].argmax(axis=1)
        upper = lower + cell_width * (stop_index + 1)
        lower = lower + cell_width * xp.maximum(start_index - 1, 0)
    cumulative_mass = xp.pad(mass.sum(axis=0).cumsum(axis=1), [(0, 0), (1, 0)])
    return edges, cumulative_mass / cumulative_mass[:, -1:]


@functools.cache
def _compile_quantile_function() -> Callable[..., Array]:
    def compute_quantiles(params: DegradationParams, statistics: SufficientStatistics) -> Float[Array, "rows levels"]:
        edges, cdf = compute_rul_cdf(params, statistics, jnp)
        return jax.vmap(jnp.interp, (None, 0, 0))(LEVELS, cdf, edges).astype(jnp.float32)

    return jax.jit(compute_quantiles, compiler_options=get_compiler_options(single_threaded=True))


def predict_rul_posterior(params: DegradationParams, indicators: HealthIndicators, row_indices: np.ndarray) -> Forecast:
    """Computes the posterior distribution of the RUL.

    Args:
        params: The fitted mixture.
        indicators: The fleet's health indicators.
        row_indices: The last row of each history, shape [row_count].

    Returns:
        An uncalibrated forecast, with `quantiles` of shape [row_count, len(LEVELS)].
    """
    gather = compute_sufficient_statistics(indicators, row_indices, params.powers).select_rows
    # The log likelihoods of a long history are large and nearly equal, so their differences need float64.
    with jax.enable_x64(True):
        indices = np.arange(len(row_indices))
        return Forecast(map_blocks(_compile_quantile_function(), params, gather, indices, block_size=32))


def compute_degradation_fraction(params: DegradationParams, life_fractions: np.ndarray) -> np.ndarray:
    """Computes the mean degradation path, from 0 (new) to 1 (failed), at `life_fractions` of any shape."""
    grid_fractions = np.linspace(0, 1, 101)
    basis = grid_fractions ** np.array(params.powers)[1:, None]
    distances = np.linalg.norm(params.coefficients[:, :, 1:, 0] @ basis, axis=1)
    mean_path = np.maximum.accumulate(params.mixture_weights @ distances)
    return np.interp(life_fractions, grid_fractions, mean_path / max(mean_path[-1], 1e-12))


def sample_unit_coefficients(
    params: DegradationParams,
    unit_count: int,
    time_step: float,
    rng: np.random.Generator,
    latent_samples: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Samples lifetimes in whole time steps, shape [unit_count], and w, shape [unit_count, indicators, powers].

    With `latent_samples` [components, samples, rank], xi is drawn around training units' values, to keep their skew.
    """
    weights = params.mixture_weights
    component_indices = rng.choice(len(weights), unit_count, p=weights / weights.sum())
    z_scores = np.clip(rng.standard_normal(unit_count), -_MAX_LOG_LIFE_Z_SCORE, _MAX_LOG_LIFE_Z_SCORE)
    log_life_offsets = params.log_life_std[component_indices] * z_scores
    latents = rng.standard_normal((unit_count, params.coefficients.shape[-1] - 2))
    if latent_samples is not None:
        centers = latent_samples[component_indices, rng.integers(latent_samples.shape[1], size=unit_count)]
        rank = centers.shape[1]
        latents[:, :rank] = _LATENT_JITTER_STD * latents[:, :rank] + np.sqrt(1 - _LATENT_JITTER_STD**2) * centers

    multipliers = np.column_stack([np.ones(unit_count), log_life_offsets, latents])
    unit_coefficients = np.empty((unit_count, *params.coefficients.shape[1:3]), np.float32)
    for component_index, coefficients in enumerate(params.coefficients):
        mask = component_indices == component_index
        unit_coefficients[mask] = np.tensordot(multipliers[mask], coefficients, (1, 2))
    step_counts = np.rint(np.exp(params.log_life_mean[component_indices] + log_life_offsets) / time_step)
    return np.maximum(step_counts, 2), unit_coefficients


def sample_units(
    params: DegradationParams, unit_count: int, time_step: float, precisions: np.ndarray, rng: np.random.Generator
) -> HealthIndicators:
    """Samples run-to-failure units. Each row's noise precision is a random row of `precisions` [n, indicators]."""
    step_counts, coefficients = sample_unit_coefficients(params, unit_count, time_step, rng)
    if step_counts.sum() > _MAX_SAMPLED_ROW_COUNT:
        raise InputError(
            f"units={unit_count} with step={time_step:g} gives {step_counts.sum():.3g} rows, expected at most "
            f"{_MAX_SAMPLED_ROW_COUNT:,}. Use fewer units, or a longer step."
        )
    lengths = step_counts.astype(int)
    row_count = lengths.sum()
    time_index = np.arange(row_count) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    log_life_fractions = np.log((time_index + 1.0) / np.repeat(lengths, lengths)).astype(np.float32)

    precision = precisions.astype(np.float32)[rng.integers(len(precisions), size=row_count)]
    values = rng.standard_normal(precision.shape, np.float32) / np.sqrt(precision)
    for index, power in enumerate(params.powers):
        values += np.repeat(coefficients[:, :, index], lengths, axis=0) * np.exp(power * log_life_fractions)[:, None]
    fleet = Fleet(
        source="the degradation model",
        units=np.arange(1, unit_count + 1),
        lengths=lengths,
        life_left=np.zeros(unit_count),
        cycles=(time_index + 1.0) * time_step,
        sensors=values,
        settings=np.empty((row_count, 0)),
        sensor_names=tuple(f"signal {index + 1}" for index in range(coefficients.shape[1])),
    )
    return HealthIndicators(fleet, precision)
