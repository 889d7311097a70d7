"""An amortized posterior: an ensemble of MLPs that maps summaries of a unit's history to an RUL distribution.

Each member excludes one fold of units, which selects its best epoch. It trains first mostly on synthetic units from the
degradation model, and then increasingly on augmented copies of observed units.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from cmapss_jax.configs.rul import HistoryConfig
from cmapss_jax.preprocess import labels
from cmapss_jax.preprocess.health_indicators import HealthIndicatorProjection, HealthIndicators
from cmapss_jax.preprocess.scaling import Readings
from cmapss_jax.rul import posterior_examples as examples
from cmapss_jax.rul.degradation import DegradationParams
from cmapss_jax.rul.degradation_em import fit_degradation_params
from cmapss_jax.rul.forecast import LEVELS, NORMAL_SCORES, Forecast
from cmapss_jax.rul.posterior_summaries import HistorySummarizer, fit_summarizer
from cmapss_jax.survival.targets import compute_log_likelihood
from cmapss_jax.training.devices import get_compiler_options, map_blocks
from cmapss_jax.training.task import Task, TrainingResult, make_learning_rates, stack_members

type _Batch = Float[Array, " batch"]

_INITIAL_OUTPUTS = (-0.7, 1.75, 0.0)  # about half a typical lifetime, with a log standard deviation of a third
_ROBUST_LOSS_THRESHOLD = 3.0
_MAX_OBSERVED_ROW_COUNT = 12_000
_LATENT_RANK = 10
_INITIAL_AUGMENTED_FRACTION = 0.1
_VALIDATION_EXAMPLE_COUNT = 2048
# Per member, before `_compute_size_multiplier`.
_SYNTHETIC_BLOCK_COUNT = 3
_AUGMENTED_BLOCK_COUNT = 1
_EXAMPLES_PER_EPOCH = 8192


@dataclasses.dataclass(frozen=True)
class PosteriorArchitecture:
    """The constants that, with the parameters, determine a member's predictions."""

    width: int
    block_count: int = 2
    log_offset: float = 0.1  # the target is log(RUL / typical_life + log_offset)
    min_log_scale: float = -5.0  # the maximum is 0
    max_skew: float = 0.5
    max_log_rul: float = 5.0


class PosteriorMLP(nn.Module):
    """Outputs the location, log scale and skew of a sinh-arcsinh normal distribution (Jones and Pewsey 2009)."""

    architecture: PosteriorArchitecture

    @nn.compact
    def __call__(self, summaries: Float[Array, "batch features"]) -> tuple[_Batch, _Batch, _Batch]:
        chex.assert_rank(summaries, 2)
        architecture = self.architecture
        hidden = nn.Dense(architecture.width)(summaries)
        for _ in range(architecture.block_count):
            hidden += nn.Dense(architecture.width)(nn.silu(hidden))
        head = nn.Dense(3, kernel_init=nn.initializers.zeros, bias_init=lambda *_: jnp.array(_INITIAL_OUTPUTS))
        location, raw_scale, raw_skew = head(nn.silu(hidden)).T
        half_range = -architecture.min_log_scale / 2
        log_scale = half_range * (jnp.tanh(raw_scale / half_range) - 1)
        return location, log_scale, architecture.max_skew * jnp.tanh(raw_skew)


def _apply_skew(z_scores: Any, skew: Array) -> Array:
    """Computes sinh(arcsinh(z_scores) + skew)."""
    return z_scores * jnp.cosh(skew) + jnp.sqrt(1 + z_scores**2) * jnp.sinh(skew)


def compute_sinh_arcsinh_nll(
    location: _Batch, log_scale: _Batch, skew: _Batch, log_times: _Batch, event_observed: Bool[Array, " batch"]
) -> _Batch:
    """Computes the negative log density at `log_times`, or the negative log survival where right-censored."""
    chex.assert_equal_shape([location, log_scale, skew, log_times, event_observed])

    def standardize(log_times: _Batch) -> tuple[_Batch, _Batch]:
        residuals = (log_times - location) * jnp.exp(-log_scale)
        return residuals, _apply_skew(residuals, -skew)

    def log_density(log_times: _Batch) -> _Batch:
        residuals, z_scores = standardize(log_times)
        log_jacobian = (jnp.log1p(z_scores**2) - jnp.log1p(residuals**2)) / 2 - log_scale
        return log_jacobian - (z_scores**2 + jnp.log(2 * jnp.pi)) / 2

    def log_survival(log_times: _Batch) -> _Batch:
        _, z_scores = standardize(log_times)
        clipped = jnp.minimum(z_scores, 5.0)  # the tail continues quadratically where erfc would underflow
        return jnp.log(jax.scipy.special.erfc(clipped / jnp.sqrt(2)) / 2) - (z_scores**2 - clipped**2) / 2

    return -compute_log_likelihood(log_survival, log_density, jnp.asarray(log_times), event_observed)


@dataclasses.dataclass(frozen=True)
class PosteriorObjective:
    """The censored likelihood of `residual_times`, in typical lifetimes, given whitened `summaries`."""

    architecture: PosteriorArchitecture

    def init(self, key: Array, data: PyTree) -> PyTree:
        return PosteriorMLP(self.architecture).init(key, data["summaries"][:1])

    def sample_noise(self, key: Array, example_count: int) -> Array:
        return key

    def compute_loss(self, params: PyTree, data: PyTree, example_indices: Array, noise: Array) -> Float[Array, ""]:
        return self.compute_metrics(params, data, example_indices).mean()

    def compute_metrics(self, params: PyTree, data: PyTree, example_indices: Array) -> _Batch:
        outputs: Any = PosteriorMLP(self.architecture).apply(params, data["summaries"][example_indices])
        location, log_scale, skew = outputs
        log_times = jnp.log(data["residual_times"][example_indices] + self.architecture.log_offset)
        nll = compute_sinh_arcsinh_nll(location, log_scale, skew, log_times, data["event_observed"][example_indices])
        # Logarithmic above the threshold, so that one outlying unit dominates neither training nor epoch selection.
        return jnp.minimum(nll, _ROBUST_LOSS_THRESHOLD) + jnp.log1p(jnp.maximum(nll - _ROBUST_LOSS_THRESHOLD, 0))


@functools.lru_cache(maxsize=8)
def make_quantile_function(architecture: PosteriorArchitecture) -> Callable[..., Array]:
    """Returns a jitted map from `(summarizer, member_params)` and summaries to the members' mean quantiles."""

    def compute_quantiles(
        model: tuple[HistorySummarizer, PyTree], summaries: Float[Array, "rows features"]
    ) -> Float[Array, "rows levels"]:
        summarizer, member_params = model
        whitened = summarizer.whiten_summaries(summaries)

        def predict_member(params: PyTree) -> Array:
            outputs: Any = PosteriorMLP(architecture).apply(params, whitened)
            location, log_scale, skew = outputs
            log_rul = location[:, None] + jnp.exp(log_scale)[:, None] * _apply_skew(NORMAL_SCORES, skew[:, None])
            return jnp.exp(jnp.minimum(log_rul, architecture.max_log_rul)) - architecture.log_offset

        with jax.default_matmul_precision("highest"):  # a GPU defaults to TF32, which changes the predictions
            return summarizer.typical_life * jax.lax.map(predict_member, member_params).mean(axis=0)

    return jax.jit(compute_quantiles, compiler_options=get_compiler_options(single_threaded=True))


@dataclasses.dataclass(frozen=True)
class AmortizedPosteriorNetwork:
    """The trained members, with the transforms from readings to their inputs."""

    health_projection: HealthIndicatorProjection
    summarizer: HistorySummarizer
    architecture: PosteriorArchitecture
    member_params: dict  # with a leading member axis

    def predict_distribution(self, readings: Readings, row_indices: np.ndarray) -> Forecast:
        """Predicts the uncalibrated RUL distribution at `row_indices`."""
        indicators = self.health_projection.apply(readings)
        return self.predict_from_summaries(self.summarizer.compute_summaries(indicators, row_indices))

    def predict_from_summaries(self, summaries: np.ndarray) -> Forecast:
        """Predicts the uncalibrated RUL distribution from unwhitened `summaries` [row_count, features]."""
        function, model = make_quantile_function(self.architecture), (self.summarizer, self.member_params)
        return Forecast(map_blocks(function, model, summaries.__getitem__, np.arange(len(summaries)), block_size=1024))


@dataclasses.dataclass(frozen=True)
class PosteriorTrainingData:
    """The training data that all seeds share."""

    health_projection: HealthIndicatorProjection
    indicators: HealthIndicators
    summarizer: HistorySummarizer
    unit_folds: np.ndarray  # [unit_count] the member that excludes each unit
    degradation_fits: list[tuple[DegradationParams, np.ndarray]]  # `fit_degradation_params` of each member's units
    training_units: examples.TrainingUnits
    validation_examples: dict[str, np.ndarray]  # observed rows, without augmentation
    validation_folds: np.ndarray  # [example_count]


def prepare_training_data(
    readings: Readings,
    health_projection: HealthIndicatorProjection,
    typical_life: float,
    unit_folds: np.ndarray,
    config: HistoryConfig,
) -> PosteriorTrainingData:
    """Fits the summarizer, and one degradation model without each fold of `unit_folds` [unit_count]."""
    indicators = health_projection.apply(readings)
    fleet = indicators.fleet
    row_indices = labels.subsample_rows(fleet, _MAX_OBSERVED_ROW_COUNT)
    unit_indices = fleet.unit_index[row_indices]
    summarizer, summaries = fit_summarizer(indicators, row_indices, typical_life)
    validation = {
        "summaries": summarizer.whiten_summaries(summaries, np).astype(np.float32),
        "residual_times": (labels.compute_residual_times(fleet)[row_indices] / typical_life).astype(np.float32),
        "event_observed": fleet.event_observed[unit_indices],
    }
    fits = []
    for fold in range(unit_folds.max() + 1):
        fold_indicators, rng = indicators.take_units(unit_folds != fold), np.random.default_rng(fold)
        fits.append(fit_degradation_params(fold_indicators, config.components, rng, rank=_LATENT_RANK))
    units = examples.make_training_units(indicators, summarizer)
    return PosteriorTrainingData(
        health_projection, indicators, summarizer, unit_folds, fits, units, validation, unit_folds[unit_indices]
    )


def build_training_specs(prepared: PosteriorTrainingData, config: HistoryConfig, seed: int) -> list[Task]:
    """Generates the examples, and builds one training specification per fold."""
    units, summarizer, unit_count = prepared.training_units, prepared.summarizer, config.sampled_units
    rng = np.random.default_rng(seed)
    pools = []
    for fold, (params, latent_samples) in enumerate(prepared.degradation_fits):
        synthetic = examples.sample_synthetic_units(units, params, latent_samples, summarizer, unit_count, rng)
        augmented = examples.augment_units(units, prepared.unit_folds != fold, unit_count, rng)
        pools += [examples.augment_with_data_faults(pool, units.table, rng) for pool in (synthetic, augmented)]

    member_count = len(prepared.degradation_fits)
    multiplier = _compute_size_multiplier(len(prepared.indicators.precision))
    block_counts = [multiplier * _SYNTHETIC_BLOCK_COUNT, multiplier * _AUGMENTED_BLOCK_COUNT] * member_count
    pool_indices = np.repeat(np.arange(len(pools)), block_counts)
    keys = rng.integers(2**32, size=(len(pool_indices), 2), dtype=np.uint32)
    generated = examples.make_examples(summarizer, units.table, pools, pool_indices, keys)

    tasks = []
    for fold in range(member_count):
        # The count is fixed, so that another fleet needs no new compilation.
        indices = np.flatnonzero(prepared.validation_folds == fold)
        indices = indices[np.arange(_VALIDATION_EXAMPLE_COUNT) * len(indices) // _VALIDATION_EXAMPLE_COUNT]
        data = {}
        for name, blocks in generated.items():
            member_examples = blocks.reshape(member_count, -1, *blocks.shape[2:])[fold]
            data[name] = np.concatenate([member_examples, prepared.validation_examples[name][indices]])
        tasks.append(_build_member_spec(data, multiplier, config, (seed, fold)))
    return tasks


def _compute_size_multiplier(row_count: int) -> int:
    """Returns 1, 2 or 4. A small fleet gives an imprecise degradation model, which is not worth fitting closely."""
    return 2 ** int(np.searchsorted([2500, 10_000], row_count))


def _build_member_spec(
    data: dict[str, np.ndarray], size_multiplier: int, config: HistoryConfig, seed: tuple[int, int]
) -> Task:
    """Builds a task whose `data` holds synthetic, augmented and validation examples, in that order."""
    augmented_start = size_multiplier * _SYNTHETIC_BLOCK_COUNT * examples.EXAMPLES_PER_BLOCK
    validation_start = len(data["event_observed"]) - _VALIDATION_EXAMPLE_COUNT
    example_count = size_multiplier * _EXAMPLES_PER_EPOCH
    finetuning_epoch_count = config.epochs // 3
    pretraining_epoch_count = config.epochs - finetuning_epoch_count
    step_count = -(-example_count // config.batch_size)
    pretraining_fractions = np.full(pretraining_epoch_count, _INITIAL_AUGMENTED_FRACTION)
    augmented_fractions = np.concatenate([pretraining_fractions, np.geomspace(0.25, 0.95, finetuning_epoch_count)])
    pretraining_rates = make_learning_rates(config.learning_rate, pretraining_epoch_count, step_count)
    finetuning_rates = make_learning_rates(config.learning_rate / 6, 1, step_count)  # restarts in each epoch

    def sample_indices(epoch: int, rng: np.random.Generator) -> np.ndarray:
        augmented_count = round(augmented_fractions[epoch] * example_count)
        augmented_indices = rng.integers(augmented_start, validation_start, augmented_count)
        return np.concatenate([augmented_indices, rng.integers(augmented_start, size=example_count - augmented_count)])

    return Task(
        objective=PosteriorObjective(PosteriorArchitecture(config.width)),
        data=data,
        sample_indices=sample_indices,
        validation_indices=validation_start + np.arange(_VALIDATION_EXAMPLE_COUNT),
        rates=np.concatenate([pretraining_rates, np.tile(finetuning_rates, (finetuning_epoch_count, 1))]),
        batch_size=config.batch_size,
        seed=seed,
        first_eligible_epoch=pretraining_epoch_count - 1,
        single_threaded=True,
    )


def assemble_ensemble(
    prepared: PosteriorTrainingData, config: HistoryConfig, trained: Sequence[TrainingResult]
) -> AmortizedPosteriorNetwork:
    """Builds the ensemble from the trained members."""
    architecture = PosteriorArchitecture(config.width)
    member_params = stack_members([member.params for member in trained])
    return AmortizedPosteriorNetwork(prepared.health_projection, prepared.summarizer, architecture, member_params)


def predict_out_of_fold(
    network: AmortizedPosteriorNetwork, prepared: PosteriorTrainingData, row_indices: np.ndarray
) -> Forecast:
    """Predicts at training rows, each with the member that excluded its unit."""
    summaries = network.summarizer.compute_summaries(prepared.indicators, row_indices)
    row_folds = prepared.unit_folds[prepared.indicators.fleet.unit_index[row_indices]]
    quantiles = np.empty((len(row_indices), len(LEVELS)), np.float32)
    for fold in np.unique(row_folds):
        # Repeating the member along the member axis reuses the ensemble's compiled program.
        repeated_params = jax.tree.map(lambda leaf, fold=fold: leaf[[fold] * len(leaf)], network.member_params)
        member, mask = dataclasses.replace(network, member_params=repeated_params), row_folds == fold
        quantiles[mask] = member.predict_from_summaries(summaries[mask]).quantiles
    return Forecast(quantiles)
