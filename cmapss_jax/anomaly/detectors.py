"""The built-in detectors: `fisher`, `vae` and the linear baseline `pca`.

With `--preset=paper`, `fisher` and `vae` train one network and score it as `fisher_autoencoder.py` describes. By
default they train our cross-fitted ensembles and score them with our detection statistics.
"""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from jaxtyping import Array

from cmapss_jax.anomaly import losses, scorers
from cmapss_jax.anomaly.base import Detector, Verdict
from cmapss_jax.anomaly.ensemble import NominalEnsemble
from cmapss_jax.anomaly.failure_proximity import FailureProximityRegressor, ProximityFeatures, compute_proximity_targets
from cmapss_jax.anomaly.fisher_autoencoder import (
    AutoencoderObjective,
    BoundAutoencoder,
    LossTerms,
    make_autoencoder,
    make_training_task,
)
from cmapss_jax.anomaly.nominal import FOLD_COUNT, NominalData, fit_nominal_data, fit_paper_nominal_data
from cmapss_jax.anomaly.pca import PrincipalComponents
from cmapss_jax.configs.anomaly import AutoencoderConfig, DetectorConfig
from cmapss_jax.data.fleet import Fleet
from cmapss_jax.preprocess.scaling import Readings
from cmapss_jax.training.task import Task, TrainingResult, stack_members

type Ensembles = tuple[NominalEnsemble, FailureProximityRegressor | None]

# Every fleet is resampled to these sizes, so that small fleets get enough steps and all share one compiled program.
_EXAMPLE_COUNT = 65_536
_VALIDATION_EXAMPLE_COUNT = 512
_PASS_ROW_COUNT = 4096

_AGE_AUGMENTATION_FRACTION = 0.25


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScorerDetector(Detector):
    """A detector that delegates to a scorer. Subclasses differ in the networks that `assemble_ensembles` returns."""

    Config = DetectorConfig

    config: DetectorConfig
    scorer: scorers.MultiStatisticScorer | scorers.ReconstructionScorer

    @classmethod
    def preprocess(cls, fleet: Fleet, config: Any) -> NominalData:
        """Selects the nominal rows, scales the sensors and estimates the degradation paths."""
        return fit_nominal_data(fleet, config)

    @classmethod
    @abc.abstractmethod
    def assemble_ensembles(cls, data: NominalData, config: Any, trained: Sequence[TrainingResult]) -> Ensembles:
        """Returns the fitted ensembles, of which member k was not trained on fold k."""

    @classmethod
    def calibrate(cls, prepared: NominalData, config: Any, trained: Sequence[TrainingResult], seed: int) -> Self:
        """Fits the thresholds and fault modes, and validates them on held-out units."""
        has_only_counters = prepared.scaler.is_counter.all()
        ensemble, regressor = (None, None) if has_only_counters else cls.assemble_ensembles(prepared, config, trained)
        result = scorers.calibrate_multi_statistic_scorer(prepared, config, ensemble, regressor, seed)
        return cls(config=config, scaler=prepared.scaler, **result._asdict())

    def encode_rows(self, readings: Readings) -> np.ndarray | None:
        """Returns the latent means, shape [row_count, latent_size], or None if every sensor is a counter."""
        return self.scorer.encode_rows(readings)

    def judge(self, readings: Readings, rows: np.ndarray) -> Verdict:
        """Computes the scores, alarms and attributions at the row indices `rows`."""
        return self.scorer.score_rows(readings, rows, self.threshold)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PCA(ScorerDetector):
    """Principal components of the nominal rows in place of the networks, with the same statistics."""

    @classmethod
    def assemble_ensembles(
        cls, data: NominalData, config: DetectorConfig, trained: Sequence[TrainingResult]
    ) -> Ensembles:
        """Fits a projection for each fold. There is no failure-proximity regressor."""
        network = PrincipalComponents(config.latent_size)
        inputs, fold_indices = data.inputs[data.is_nominal], data.fold_indices[data.is_nominal]
        member_params = stack_members([network.fit_params(inputs[fold_indices != fold]) for fold in range(FOLD_COUNT)])
        return NominalEnsemble(network, member_params, config.score == "decoder"), None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fisher(ScorerDetector):
    """Autoencoders of the nominal rows and failure-proximity regressors, both trained with the Fisher loss."""

    Config = AutoencoderConfig

    @classmethod
    def get_paper_preset(cls, subset: str | None) -> dict[str, Any]:
        """Returns Table I, and our choices for the hyperparameters that the paper omits."""
        latent_size = 3 if subset == "FD003" else 2  # Example 2
        published = {"hidden_size": 32, "latent_size": latent_size, "components": 3, "batch_size": 16, "epochs": 50}
        unpublished = {"samples": 1, "learning_rate": 1e-3, "duplication": 2, "healthy_cycles": 30}
        return published | unpublished | {"as_published": True}

    @classmethod
    def compute_loss_terms(cls, model: BoundAutoencoder, x: Array, noise: Array, target: Array) -> LossTerms:
        """Computes the terms of the loss. Override it to change the loss of every network, with any preset.

        Args:
            model: The encoder, decoder and prior.
            x: Inputs, shape [features, batch].
            noise: Standard normal samples for the reparameterization, shape [latent, batch].
            target: What the decoder should output, shape [outputs, batch].

        Returns:
            Arrays of shape [batch] by name. Each is logged, and added to the loss with the weight in the config field
            `<name>_weight`, or with weight 1 if there is no such field.
        """
        functions = model.encode, model.decode, model.compute_log_prior
        return losses.compute_fisher_terms(*functions, x, noise, target=target, feature_axis=0)._asdict()

    @classmethod
    def make_objective(cls, input_size: int, output_size: int, config: AutoencoderConfig) -> AutoencoderObjective:
        """Returns the weighted sum of `compute_loss_terms`, for a network with these sizes."""
        weights = tuple(
            (name.removesuffix("_weight"), value) for name, value in vars(config).items() if name.endswith("_weight")
        )
        network = make_autoencoder(input_size, output_size, config)
        return AutoencoderObjective(network, config.samples, cls.compute_loss_terms, weights)

    @classmethod
    def preprocess(cls, fleet: Fleet, config: AutoencoderConfig) -> NominalData:
        """Selects the nominal rows and scales the sensors."""
        return fit_paper_nominal_data(fleet, config) if config.as_published else super().preprocess(fleet, config)

    @classmethod
    def tasks(cls, prepared: NominalData, config: AutoencoderConfig, seed: int) -> list[Task]:
        """Returns the paper's single network, or for each fold an autoencoder and then any proximity regressor."""
        sensor_count = len(prepared.scaler.names)
        objective = cls.make_objective(sensor_count, sensor_count, config)
        if config.as_published:
            return [_make_paper_task(objective, prepared, config, seed)]
        if prepared.scaler.is_counter.all():
            return []
        tasks = _make_fold_tasks(objective, prepared, prepared.inputs, prepared.is_nominal, config, seed)
        if features := fit_proximity_features(prepared, config):
            objective = cls.make_objective(len(features.scale), 1, config)
            examples = make_proximity_examples(prepared, features)
            tasks += _make_fold_tasks(objective, prepared, examples, np.ones(len(examples), bool), config, seed)
        return tasks

    @classmethod
    def assemble_ensembles(
        cls, data: NominalData, config: AutoencoderConfig, trained: Sequence[TrainingResult]
    ) -> Ensembles:
        """Stacks the parameters of the trained `tasks`."""
        params = [result.params for result in trained]
        sensor_count = len(data.scaler.names)
        network = make_autoencoder(sensor_count, sensor_count, config)
        ensemble = NominalEnsemble(network, stack_members(params[:FOLD_COUNT]), config.score == "decoder")
        features = fit_proximity_features(data, config)
        if not features:
            return ensemble, None
        network = make_autoencoder(len(features.scale), 1, config)
        return ensemble, FailureProximityRegressor(features, network, stack_members(params[FOLD_COUNT:]))

    @classmethod
    def calibrate(
        cls, prepared: NominalData, config: AutoencoderConfig, trained: Sequence[TrainingResult], seed: int
    ) -> Self:
        """Sets the paper's percentile threshold if `config.as_published`, and otherwise our conformal thresholds."""
        if not config.as_published:
            return super().calibrate(prepared, config, trained, seed)
        ensemble, _ = cls.assemble_ensembles(prepared, config, trained)
        result = scorers.calibrate_reconstruction_scorer(prepared, config, ensemble)
        return cls(config=config, scaler=prepared.scaler, **result._asdict())


@dataclasses.dataclass(frozen=True, kw_only=True)
class VAE(Fisher):
    """The paper's baseline: the same networks, trained on the evidence lower bound."""

    @classmethod
    def compute_loss_terms(cls, model: BoundAutoencoder, x: Array, noise: Array, target: Array) -> LossTerms:
        """Computes the two terms of the negative ELBO. `divergence_weight` is then the beta of a beta-VAE."""
        terms = losses.compute_vae_terms(model.encode, model.decode, model.compute_log_prior, x, noise, target, 0)
        return dict(zip(("divergence", "reconstruction"), terms))


def fit_proximity_features(data: NominalData, config: AutoencoderConfig) -> ProximityFeatures | None:
    """Fits the regressor's input transform. Returns None without a degradation path or without the decoder."""
    if data.progress is None or config.score != "decoder":
        return None
    return ProximityFeatures.fit(data.fleet, data.filter_bank, data.running_means, config.latent_size)


def make_proximity_examples(data: NominalData, features: ProximityFeatures) -> np.ndarray:
    """Returns the regressor's inputs followed by its target, shape [row_count, feature_count + 1]."""
    assert data.progress is not None
    targets = compute_proximity_targets(data.fleet, data.progress, data.proximity_horizon)
    inputs = features.transform(data.fleet, data.running_means)
    # Age is confounded with degradation, so the network would alarm on age alone. Some rows with a zero target
    # therefore get a larger elapsed time, which is the last input.
    rng = np.random.default_rng(0)
    is_augmented = (targets == 0) & (rng.random(len(targets)) < _AGE_AUGMENTATION_FRACTION)
    inputs[is_augmented, -1] = rng.uniform(inputs[is_augmented, -1], inputs[:, -1].max())
    return np.column_stack([inputs, features.output_gain * targets])


def _make_paper_task(objective: AutoencoderObjective, data: NominalData, config: AutoencoderConfig, seed: int) -> Task:
    """Returns the task that trains on the nominal rows of three quarters of the units."""
    is_validation = data.fleet.take_rows(data.is_nominal).unit_index % FOLD_COUNT == 0
    training_indices, validation_indices = np.flatnonzero(~is_validation), np.flatnonzero(is_validation)
    inputs = data.inputs[data.is_nominal]
    return make_training_task(
        objective, inputs, training_indices, validation_indices, len(training_indices), config, (seed, 0)
    )


def _make_fold_tasks(
    objective: AutoencoderObjective,
    data: NominalData,
    examples: np.ndarray,
    mask: np.ndarray,
    config: AutoencoderConfig,
    seed: int,
) -> list[Task]:
    """Returns a task for each fold, which trains on the rows of `examples` in `mask` outside that fold."""
    row_indices = _resample_rows_by_unit(data.fleet, mask)
    examples, fold_indices = examples[row_indices].astype(np.float32), data.fold_indices[row_indices]
    tasks = []
    for fold in range(FOLD_COUNT):
        training_indices, held_out_indices = np.flatnonzero(fold_indices != fold), np.flatnonzero(fold_indices == fold)
        positions = np.arange(_VALIDATION_EXAMPLE_COUNT) * len(held_out_indices) // _VALIDATION_EXAMPLE_COUNT
        tasks.append(
            make_training_task(
                objective,
                examples,
                training_indices,
                held_out_indices[positions],
                _PASS_ROW_COUNT,
                config,
                (seed, fold),
            )
        )
    return tasks


def _resample_rows_by_unit(fleet: Fleet, mask: np.ndarray) -> np.ndarray:
    """Systematically resamples the rows in `mask` with equal weight per unit, so that short lives count in full."""
    row_indices = np.flatnonzero(mask)
    unit_indices = fleet.unit_index[row_indices]
    cumulative_weights = np.cumsum(1 / np.bincount(unit_indices)[unit_indices])
    sample_points = cumulative_weights[-1] * (np.arange(_EXAMPLE_COUNT) + 0.5) / _EXAMPLE_COUNT
    return row_indices[np.searchsorted(cumulative_weights, sample_points)]
