"""Generates the posterior network's training examples on the device, from synthetic and augmented units.

Both are a record from one table plus a trend and noise: a synthetic unit adds a sampled degradation path to a blank
record, and an augmented unit adds an offset to an observed record. Shapes are fixed, so time and memory do not depend
on the lifetimes.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from cmapss_jax.preprocess.health_indicators import HealthIndicators
from cmapss_jax.rul.degradation import BASIS_POWERS, DegradationParams, sample_unit_coefficients
from cmapss_jax.rul.degradation_em import add_random_loadings
from cmapss_jax.rul.posterior_summaries import LANE_COUNT, STEPS_PER_BLOCK, HistorySummarizer, RecordBlock
from cmapss_jax.training.devices import get_compiler_options, map_blocks

EXAMPLES_PER_BLOCK = STEPS_PER_BLOCK * LANE_COUNT

_ROWS_PER_STEP = 8  # adjacent rows are redundant, so each step gives one example
_ROWS_PER_LANE = STEPS_PER_BLOCK * _ROWS_PER_STEP
_BLANK_RECORD_COUNT = 16
_MIN_TABLE_ROW_COUNT = 2**17  # tables are padded, so that most fleets share a compiled program
_JITTER_FRACTION = 0.2  # of the fleet's variation in initial values and in log lifetimes
_AUGMENTATION_NOISE_SCALE = 0.5
_RANDOM_LOADING_STD = 0.035
# Fractions of units. With fewer late starts the network mistakes a short record of a degraded unit for a young unit,
# and with many more it loses accuracy on complete records.
_LATE_START_FRACTION = 0.16
_AGE_RESET_FRACTION = 0.5  # of the late starts
_GAP_FRACTION = 0.0675


class RecordTable(NamedTuple):
    """The concatenated rows of all records."""

    ages: Float[Any, " rows"]  # in typical lifetimes
    values: Float[Any, "rows indicators"]
    precision: Float[Any, "rows indicators"]


class UnitPool(NamedTuple):
    """The units from which examples are sampled."""

    first_row_indices: Int[Any, " units"]  # in the table
    lengths: Int[Any, " units"]
    time_multipliers: Float[Any, " units"]
    durations: Float[Any, " units"]  # the age at failure or censoring, before `time_multipliers`
    event_observed: Bool[Any, " units"]
    coefficients: Float[Any, "units indicators powers"]  # of the added trend
    noise_scales: Float[Any, " units"]  # of the added noise, relative to each reading's
    age_offsets: Float[Any, " units"] = 0.0  # subtracted from the ages by a counter reset
    observed_fractions: Float[Any, " units"] = 1.0  # of the rows


class TrainingUnits(NamedTuple):
    """A fleet's record table, with the locations of its observed and blank records."""

    table: RecordTable
    observed: UnitPool
    initial_values: np.ndarray  # [units, indicators] means over the first eighth of each record
    first_blank_row_index: int
    blank_time_step: float  # in typical lifetimes


def make_training_units(indicators: HealthIndicators, summarizer: HistorySummarizer) -> TrainingUnits:
    """Downsamples the observed records to fit in a lane, and adds blank records with the same noise precisions."""
    fleet = indicators.fleet
    # Merging rows adds their precisions.
    stride = int(np.ceil(1.5 * fleet.lengths.max() / _ROWS_PER_LANE))
    bin_starts = np.flatnonzero(fleet.time_index % stride == 0)
    precision = np.add.reduceat(indicators.precision, bin_starts)
    values = np.add.reduceat(fleet.sensors * indicators.precision, bin_starts) / precision
    ages = np.maximum.reduceat(fleet.cycles, bin_starts)
    lengths = -(-fleet.lengths // stride)

    time_step = max(fleet.cycle_step, summarizer.max_age / _ROWS_PER_LANE)
    blank_stride = time_step / fleet.cycle_step
    blank_ages = np.tile(time_step * np.arange(1, _ROWS_PER_LANE + 1), _BLANK_RECORD_COUNT)
    sample_shape = round(min(blank_stride, 8)), len(blank_ages)
    sample_indices = np.random.default_rng(0).integers(len(indicators.precision), size=sample_shape)
    blank_precision = blank_stride * indicators.precision[sample_indices].mean(axis=0)

    row_count = max(_MIN_TABLE_ROW_COUNT, 2 ** int(np.ceil(np.log2(len(ages) + len(blank_ages)))))
    table = RecordTable(
        _pad_rows(np.concatenate([ages, blank_ages]) / summarizer.typical_life, row_count),
        _pad_rows(values, row_count),
        _pad_rows(np.concatenate([precision, blank_precision]), row_count),
    )
    is_initial = fleet.time_index <= fleet.lengths[fleet.unit_index] // 8
    initial_sums = np.add.reduceat(fleet.sensors * is_initial[:, None], fleet.first_rows)
    initial_values = initial_sums / (fleet.lengths[:, None] // 8 + 1)
    ones, durations = np.ones(len(lengths)), fleet.imputed_durations / summarizer.typical_life
    zero_trend = np.zeros((*initial_values.shape, len(BASIS_POWERS)), np.float32)
    observed = UnitPool(np.cumsum(lengths) - lengths, lengths, ones, durations, fleet.event_observed, zero_trend, ones)
    return TrainingUnits(table, observed, initial_values, len(ages), time_step / summarizer.typical_life)


def _pad_rows(array: np.ndarray, row_count: int) -> np.ndarray:
    padded = np.zeros((row_count, *array.shape[1:]), np.float32)
    padded[: len(array)] = array
    return padded


def augment_units(units: TrainingUnits, unit_mask: np.ndarray, unit_count: int, rng: np.random.Generator) -> UnitPool:
    """Copies the units in `unit_mask` with random offsets, time scaling and noise, to prevent memorization."""
    observed = units.observed
    source_indices = np.resize(rng.permutation(np.flatnonzero(unit_mask)), unit_count)
    first_values, second_values = units.initial_values[rng.choice(source_indices, (2, unit_count))]
    coefficients = observed.coefficients[source_indices]
    coefficients[:, :, 0] = _JITTER_FRACTION * (first_values - second_values)
    log_lifetimes = np.log(np.maximum(observed.durations[unit_mask & observed.event_observed], 1e-9))
    log_life_std = log_lifetimes.std() if len(log_lifetimes) else 0.0
    return UnitPool(
        first_row_indices=observed.first_row_indices[source_indices],
        lengths=observed.lengths[source_indices],
        time_multipliers=np.exp(_JITTER_FRACTION * log_life_std * rng.standard_normal(unit_count)),
        durations=observed.durations[source_indices],
        event_observed=observed.event_observed[source_indices],
        coefficients=coefficients,
        noise_scales=np.full(unit_count, _AUGMENTATION_NOISE_SCALE),
    )


def sample_synthetic_units(
    units: TrainingUnits,
    params: DegradationParams,
    latent_samples: np.ndarray,
    summarizer: HistorySummarizer,
    unit_count: int,
    rng: np.random.Generator,
) -> UnitPool:
    """Samples units from the degradation model, with records that end by `summarizer.max_age`."""
    time_step = units.blank_time_step * summarizer.typical_life
    params = add_random_loadings(params, _RANDOM_LOADING_STD)
    step_counts, coefficients = sample_unit_coefficients(params, unit_count, time_step, rng, latent_samples)
    max_length = np.clip(summarizer.max_age // time_step, 1, _ROWS_PER_LANE)
    record_indices = rng.integers(_BLANK_RECORD_COUNT, size=unit_count)
    return UnitPool(
        first_row_indices=units.first_blank_row_index + _ROWS_PER_LANE * record_indices,
        lengths=np.minimum(step_counts, max_length).astype(int),
        time_multipliers=np.ones(unit_count),
        durations=step_counts * units.blank_time_step,
        event_observed=np.ones(unit_count, bool),
        coefficients=coefficients,
        noise_scales=np.ones(unit_count),
    )


def augment_with_data_faults(pool: UnitPool, table: RecordTable, rng: np.random.Generator) -> UnitPool:
    """Applies left truncation (late starts), age counter resets and missing rows to random units."""
    unit_count = len(pool.lengths)
    is_truncated = rng.random(unit_count) < _LATE_START_FRACTION
    is_reset = is_truncated & (rng.random(unit_count) < _AGE_RESET_FRACTION)
    has_gaps = rng.random(unit_count) < _GAP_FRACTION
    skipped_counts = (is_truncated * rng.random(unit_count) * pool.lengths).astype(int)
    first_row_indices = pool.first_row_indices + skipped_counts
    return pool._replace(
        first_row_indices=first_row_indices,
        lengths=pool.lengths - skipped_counts,
        age_offsets=is_reset * (table.ages[first_row_indices] - table.ages[pool.first_row_indices]),
        observed_fractions=np.where(has_gaps, rng.uniform(0.1, 1, unit_count), 1),
    )


def make_examples(
    summarizer: HistorySummarizer,
    table: RecordTable,
    pools: Sequence[UnitPool],
    pool_indices: np.ndarray,
    keys: np.ndarray,
) -> dict[str, np.ndarray]:
    """Generates examples [blocks, EXAMPLES_PER_BLOCK, ...] from `pool_indices` [blocks] and `keys` [blocks, 2]."""
    shared = summarizer, table, jax.tree.map(lambda *leaves: np.stack(leaves), *pools)

    def gather_blocks(block_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return pool_indices[block_indices], keys[block_indices]

    return map_blocks(_compile_generator(), shared, gather_blocks, np.arange(len(keys)), 1, blocks_per_device=256)


@functools.cache
def _compile_generator() -> Callable[..., dict[str, Array]]:
    def make_blocks(shared: tuple[HistorySummarizer, RecordTable, UnitPool], inputs: tuple[Array, Array]) -> dict:
        return jax.vmap(functools.partial(make_example_block, *shared))(*inputs)

    return jax.jit(make_blocks, compiler_options=get_compiler_options(single_threaded=True))


def make_example_block(
    summarizer: HistorySummarizer, table: RecordTable, pools: UnitPool, pool_index: Int[Array, ""], key: Array
) -> dict[str, Array]:
    """Generates one block of examples, uniform over rows, from `pools`, whose fields have shape [pools, units, ...]."""
    chex.assert_rank(pools.lengths, 2)
    indicator_count = table.values.shape[1]
    # One draw serves the whole block, because each draw is compiled separately.
    draw_shape = STEPS_PER_BLOCK, 2 + _ROWS_PER_STEP * (1 + indicator_count), LANE_COUNT
    draws = jax.random.uniform(key, draw_shape, minval=1e-7)
    unit_draws, row_draws = draws[:, :2], draws[:, 2:].reshape(STEPS_PER_BLOCK, _ROWS_PER_STEP, -1, LANE_COUNT)
    unit_indices, last_time_index, is_first_step = _pack_lanes(
        pools.lengths[pool_index], unit_draws[:, 0], unit_draws[:, 1]
    )
    units = jax.tree.map(lambda leaf: leaf[pool_index, unit_indices], pools)  # [steps, lanes, ...]

    # Below, `[:, None]` broadcasts a per-step value over the step's rows.
    lags = np.arange(_ROWS_PER_STEP)[::-1, None]
    time_index = last_time_index[:, None] - lags
    row_indices = units.first_row_indices[:, None] + jnp.maximum(time_index, 0)
    ages = table.ages[row_indices]
    precision = table.precision[row_indices].swapaxes(2, 3)

    values = table.values[row_indices].swapaxes(2, 3)
    log_life_fractions = jnp.log(jnp.maximum(ages, 1e-30) / jnp.maximum(units.durations[:, None], 1e-30))
    for power, coefficient in zip(BASIS_POWERS, units.coefficients.transpose(3, 0, 2, 1)):
        values += coefficient[:, None] * jnp.exp(power * log_life_fractions)[:, :, None]
    normal_draws = np.sqrt(2) * jax.lax.erf_inv(2 * row_draws[:, :, 1:] - 1)
    values += units.noise_scales[:, None, None] * normal_draws * jax.lax.rsqrt(precision)

    # A record's first row and the example's row are always observed, as they are at prediction.
    is_kept = (row_draws[:, :, 0] < units.observed_fractions[:, None]) | (lags == 0) | (time_index == 0)
    is_observed = (time_index >= 0) & is_kept
    block = RecordBlock(
        ages=(ages - units.age_offsets[:, None]) * units.time_multipliers[:, None],
        values=values,
        precision=precision * (is_observed * units.time_multipliers[:, None])[:, :, None],
        entry_ages=(table.ages[units.first_row_indices] - units.age_offsets) * units.time_multipliers,
        is_first_step=is_first_step,
    )
    summaries = summarizer.scan_block(summarizer.make_initial_state(indicator_count), block)[1]
    return {
        "summaries": summarizer.whiten_summaries(summaries.reshape(EXAMPLES_PER_BLOCK, -1)),
        "residual_times": (jnp.maximum(units.durations - ages[:, -1], 0) * units.time_multipliers).ravel(),
        "event_observed": units.event_observed.ravel(),
    }


def _pack_lanes(
    lengths: Int[Array, " units"], unit_draws: Float[Array, "steps lanes"], phase_draws: Float[Array, "steps lanes"]
) -> tuple[Array, ...]:
    """Packs random units end to end. Returns each step's unit index, last time index, and whether it starts a unit."""
    # A unit shorter than a step still fills one, so it is sampled proportionally less often.
    phase_counts = jnp.minimum(lengths, _ROWS_PER_STEP)
    cumulative_counts = jnp.cumsum(phase_counts)
    candidates = jnp.searchsorted(cumulative_counts, (unit_draws * cumulative_counts[-1]).astype(int), side="right")
    phases = (phase_draws * phase_counts[candidates]).astype(int)

    def advance_lanes(carry: tuple[Array, Array], candidate: tuple[Array, Array]) -> Any:
        unit_index, time_index = carry
        is_first_step = time_index + _ROWS_PER_STEP >= lengths[unit_index]
        unit_index = jnp.where(is_first_step, candidate[0], unit_index)
        time_index = jnp.where(is_first_step, candidate[1], time_index + _ROWS_PER_STEP)
        return (unit_index, time_index), (unit_index, time_index, is_first_step)

    exhausted_lanes = candidates[0], lengths[candidates[0]]
    return jax.lax.scan(advance_lanes, exhausted_lanes, (candidates, phases))[1]
