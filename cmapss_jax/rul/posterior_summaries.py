"""The inputs of the posterior network: causal, fixed-size summary statistics of each history.

Histories are packed end to end into lanes that are scanned in parallel. Shapes therefore do not depend on record
lengths, and one recurrence serves training and prediction.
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
from jaxtyping import Array, Bool, Float

from cmapss_jax.preprocess.health_indicators import HealthIndicators
from cmapss_jax.training.devices import get_compiler_options

LANE_COUNT = 64
STEPS_PER_BLOCK = 128

_WEIGHT_POWERS = (0.0, 1.0, 2.0, 4.0, 8.0, 16.0, 40.0, 100.0)
_TIME_FEATURE_GAINS = (1, 3, 3, 1, 1)  # scale the time features to the indicators' noise, before whitening
_WHITENING_RIDGE = 0.05
_EPSILON = 1e-30


class RecordBlock(NamedTuple):
    """A block of lanes. Each step holds a few rows of one unit, and is summarized at the last of them."""

    ages: Float[Any, "steps rows lanes"]  # in typical lifetimes
    values: Float[Any, "steps rows indicators lanes"]
    precision: Float[Any, "steps rows indicators lanes"]  # 0 for a missing reading
    entry_ages: Float[Any, "steps lanes"]  # the age at the unit's first row
    is_first_step: Bool[Any, "steps lanes"]


class SummaryState(NamedTuple):
    """The carry of the scan."""

    log_age: Float[Any, " lanes"]
    sums: Float[Any, "powers 2*indicators lanes"]  # the weighted sums of the indicators, followed by the weights


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HistorySummarizer:
    """Computes means with weights precision * (age / current age)^power, and five time features.

    The weights are scale-free, so they suit short and long lifetimes equally.
    """

    typical_life: float  # the unit of time
    min_age: float  # the age features are clipped to the range of the training examples
    max_age: float
    center: np.ndarray  # [features]
    whitening_matrix: np.ndarray  # [features, features]
    arcsinh_scale: float  # whitened features grow logarithmically beyond this
    powers: tuple[float, ...] = dataclasses.field(metadata={"static": True})
    # The power whose total weight measures the recent sampling density.
    recent_power_index: int = dataclasses.field(metadata={"static": True})

    def make_initial_state(self, indicator_count: int) -> SummaryState:
        """Returns the state of empty lanes."""
        sums = np.zeros((len(self.powers), 2 * indicator_count, LANE_COUNT), np.float32)
        return SummaryState(np.zeros(LANE_COUNT, np.float32), sums)

    def scan_block(
        self, state: SummaryState, block: RecordBlock
    ) -> tuple[SummaryState, Float[Array, "steps lanes features"]]:
        """Returns the state after `block`, and the summary at each of its steps."""
        chex.assert_equal_shape([block.values, block.precision])
        powers = np.array(self.powers, np.float32)[:, None, None]

        def update_sums(state: SummaryState, step: RecordBlock) -> tuple[SummaryState, Array]:
            log_ages = jnp.log(jnp.maximum(step.ages, _EPSILON))
            log_age = log_ages[-1]
            sums = jnp.where(step.is_first_step, 0, state.sums * jnp.exp(powers * (state.log_age - log_age)))
            terms = jnp.concatenate([step.values * step.precision, step.precision], axis=1)
            weights = jnp.exp(powers * (log_ages - log_age)[:, None, None])
            for weight, term in zip(weights, terms):
                sums += weight * term
            return SummaryState(log_age, sums), sums

        state, sums = jax.lax.scan(update_sums, state, block)
        totals, weights = jnp.split(sums, 2, axis=2)
        means = (totals / jnp.maximum(weights, _EPSILON)).reshape(len(sums), -1, sums.shape[-1])

        ages = block.ages[:, -1]
        clipped_ages = jnp.clip(ages, self.min_age / self.typical_life, self.max_age / self.typical_life)
        truncated_fractions = block.entry_ages / jnp.maximum(ages, _EPSILON)
        time_features = [jnp.log(clipped_ages), clipped_ages, truncated_fractions]
        time_features += [jnp.log1p(weights[:, index, 0]) for index in (0, self.recent_power_index)]
        return state, jnp.concatenate([means, jnp.stack(time_features, axis=1)], axis=1).swapaxes(1, 2)

    def whiten_summaries(
        self, summaries: Float[Any, "rows features"], xp: ModuleType = jnp
    ) -> Float[Any, "rows features"]:
        """Applies ZCA whitening and arcsinh. The means are highly correlated, and their differences hold the trend."""
        chex.assert_shape(summaries, (None, len(self.center)))
        with jax.default_matmul_precision("highest"):
            whitened = (summaries - self.center) @ self.whitening_matrix / self.arcsinh_scale
        # This form of arcsinh is several times faster on a CPU.
        return self.arcsinh_scale * xp.copysign(xp.log(abs(whitened) + xp.sqrt(1 + whitened**2)), whitened)

    def compute_summaries(self, indicators: HealthIndicators, row_indices: np.ndarray) -> np.ndarray:
        """Computes unwhitened summaries [row_count, features] of the histories that end at distinct `row_indices`."""
        fleet = indicators.fleet
        ages = (fleet.cycles / self.typical_life).astype(np.float32)
        all_values = np.ascontiguousarray(fleet.sensors)  # otherwise `take` copies the whole array for each block
        all_precision = np.ascontiguousarray(indicators.precision)
        entry_ages = np.repeat(ages[fleet.first_rows], fleet.lengths)
        is_first_row = np.zeros(len(ages), bool)
        is_first_row[fleet.first_rows] = True
        output_indices = np.full(len(ages), -1)
        output_indices[row_indices] = np.arange(len(row_indices))

        # Each lane gets whole units, and approximately the same number of rows.
        first_unit_indices = np.searchsorted(fleet.first_rows, np.linspace(0, len(ages), LANE_COUNT + 1))
        lane_bounds = np.append(fleet.first_rows, len(ages))[first_unit_indices]
        summaries = np.empty((len(row_indices), len(self.center)), np.float32)
        state = self.make_initial_state(fleet.sensors.shape[1])
        summarizer = jax.device_put(self)
        for start in range(0, np.diff(lane_bounds).max(), STEPS_PER_BLOCK):
            unclipped_indices = lane_bounds[:-1] + np.arange(start, start + STEPS_PER_BLOCK)[:, None]
            indices = np.minimum(unclipped_indices, len(ages) - 1)
            values = all_values.take(indices, axis=0).swapaxes(1, 2)[:, None]
            precision = all_precision.take(indices, axis=0).swapaxes(1, 2)[:, None]
            block = RecordBlock(ages[indices][:, None], values, precision, entry_ages[indices], is_first_row[indices])
            state, block_summaries = _compile_scan()(summarizer, state, block)
            block_output_indices = output_indices[indices]
            mask = (unclipped_indices < lane_bounds[1:]) & (block_output_indices >= 0)
            summaries[block_output_indices[mask]] = np.asarray(block_summaries)[mask]
        return summaries


@functools.cache
def _compile_scan() -> Callable[..., tuple[SummaryState, Array]]:
    return jax.jit(HistorySummarizer.scan_block, compiler_options=get_compiler_options(single_threaded=True))


def fit_summarizer(
    indicators: HealthIndicators, row_indices: np.ndarray, typical_life: float
) -> tuple[HistorySummarizer, np.ndarray]:
    """Fits the whitening at `row_indices`. Also returns those rows' unwhitened summaries [row_count, features]."""
    fleet = indicators.fleet
    gains = np.concatenate([np.ones(len(_WEIGHT_POWERS) * fleet.sensors.shape[1]), _TIME_FEATURE_GAINS])
    max_duration = float(fleet.durations.max())
    unfitted = HistorySummarizer(
        typical_life=float(typical_life),
        min_age=1e-3 * min(float(typical_life), max_duration),
        max_age=1.5 * max_duration,
        center=np.zeros(len(gains)),
        whitening_matrix=np.eye(len(gains)),
        arcsinh_scale=3.0,
        powers=_WEIGHT_POWERS,
        recent_power_index=4,
    )
    summaries = unfitted.compute_summaries(indicators, row_indices)

    time_index = fleet.time_index[row_indices]
    samples = summaries[time_index >= np.quantile(time_index, 0.1)].astype(float)  # the first means are mostly noise
    eigenvalues, eigenvectors = np.linalg.eigh(np.cov((samples * gains).T))
    matrix = eigenvectors / np.sqrt(np.maximum(eigenvalues, 0) + _WHITENING_RIDGE) @ eigenvectors.T
    fitted = dataclasses.replace(unfitted, center=samples.mean(axis=0), whitening_matrix=gains[:, None] * matrix)
    return fitted, summaries
