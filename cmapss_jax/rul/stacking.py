"""The `history` model: a stacked ensemble of five RUL distributions, with weights fitted to out-of-fold predictions."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import numpy as np

from cmapss_jax.configs.rul import HistoryConfig
from cmapss_jax.data.fleet import Fleet
from cmapss_jax.preprocess.labels import assign_stratified_group_folds, assign_unit_groups
from cmapss_jax.preprocess.scaling import Readings
from cmapss_jax.rul import posterior_network
from cmapss_jax.rul.calibration import FOLD_COUNT, WEIBULL_BASELINE, CalibratedModel, OutOfFoldData
from cmapss_jax.rul.degradation_correction import DegradationCorrection
from cmapss_jax.rul.features import FeatureExtractor
from cmapss_jax.rul.hazard_boosting import BoostedHazardModel, BoostingFit, fit_hazard_boosting
from cmapss_jax.rul.lifetimes import has_fixed_length_records
from cmapss_jax.rul.linear_pool import ComponentPrediction, evaluate_cdf_on_grid, fit_linear_pool
from cmapss_jax.rul.posterior_network import AmortizedPosteriorNetwork, PosteriorTrainingData
from cmapss_jax.rul.survival_forest import FOREST, ForestFit, SurvivalExamples, SurvivalForest, make_survival_examples
from cmapss_jax.rul.survival_network import MEMBER_COUNT, SurvivalNetwork, build_training_spec
from cmapss_jax.training.task import Task, TrainingResult

POSTERIOR_NETWORK, SURVIVAL_NETWORK, BOOSTING = "posterior_network", "survival_network", "boosting"
PRIOR_WEIGHTS = {POSTERIOR_NETWORK: 0.25, SURVIVAL_NETWORK: 0.3, BOOSTING: 0.2, FOREST: 0.2, WEIBULL_BASELINE: 0.05}
_MAX_DOMINANT_BRIER_RATIO = 0.9  # of the posterior network to the survival network
_CORE_NOISE_STD, _SERIES_NOISE_STD = 0.12, 0.6  # on the survival network's features, which have about unit variance


@dataclasses.dataclass(frozen=True)
class StackingData:
    """The training data that all seeds share."""

    examples: SurvivalExamples
    posterior_data: PosteriorTrainingData
    member_folds: np.ndarray  # [unit_count] the member of the survival network that holds the unit out
    tree_count: int

    @functools.cached_property
    def tree_fits(self) -> tuple[ForestFit, BoostingFit]:
        """The tree components. They serve every seed, so that batched seeds add no work on the host."""
        examples, out_of_fold = self.examples, self.examples.out_of_fold
        unit_folds, resolution = self.posterior_data.unit_folds, out_of_fold.lifetimes.spans.time_resolution
        with ThreadPoolExecutor(1) as executor:
            forest_future = executor.submit(examples.fit_forest, self.tree_count, seed=0)
            boosting = fit_hazard_boosting(
                examples.features, examples.targets, unit_folds, resolution, out_of_fold.times
            )
        return forest_future.result(), boosting


@dataclasses.dataclass(frozen=True, kw_only=True)
class StackedEnsemble(CalibratedModel):
    """A linear pool of the components in `PRIOR_WEIGHTS`. Those that the pool prunes are not stored."""

    Config = HistoryConfig
    config: HistoryConfig
    posterior_network: AmortizedPosteriorNetwork | None
    features: FeatureExtractor | None
    forest: SurvivalForest | None
    boosting: BoostedHazardModel | None
    networks: dict[str, SurvivalNetwork]  # runs of format 2 have two
    legacy_correction: DegradationCorrection | None = None  # of the posterior network, in runs of formats 1 and 2

    @classmethod
    def preprocess(cls, fleet: Fleet, config: HistoryConfig) -> StackingData:
        """Fits the features and the degradation models."""
        examples = make_survival_examples(fleet)
        typical_life = examples.out_of_fold.lifetimes.spans.typical_life
        unit_folds = assign_stratified_group_folds(fleet, FOLD_COUNT)
        posterior_data = posterior_network.prepare_training_data(
            examples.readings, examples.extractor.health_projection, typical_life, unit_folds, config
        )
        member_folds = assign_stratified_group_folds(fleet, min(MEMBER_COUNT, assign_unit_groups(fleet).max() + 1))
        return StackingData(examples, posterior_data, member_folds, config.trees)

    @classmethod
    def tasks(cls, prepared: StackingData, config: HistoryConfig, seed: int) -> list[Task]:
        """Returns the posterior network's members, then the survival network."""
        examples, targets = prepared.examples, prepared.examples.targets
        folds = prepared.member_folds[targets.unit_indices]
        transform = examples.extractor.compute_log_rul
        noise_std = np.where(examples.extractor.is_core, _CORE_NOISE_STD, _SERIES_NOISE_STD)
        tasks = list(posterior_network.build_training_specs(prepared.posterior_data, config, seed))
        return [
            *tasks,
            build_training_spec(examples.features, transform, targets, folds, noise_std, (seed, len(tasks))),
        ]

    @classmethod
    def calibrate(
        cls, prepared: StackingData, config: HistoryConfig, trained: Sequence[TrainingResult], seed: int
    ) -> Self:
        """Fits the pool to the components' out-of-fold predictions."""
        examples, out_of_fold = prepared.examples, prepared.examples.out_of_fold
        posterior = posterior_network.assemble_ensemble(prepared.posterior_data, config, trained[:-1])
        network = SurvivalNetwork(trained[-1].params)

        def predict_held_out(
            name: str, row_indices: np.ndarray, get_features: Callable[[], np.ndarray]
        ) -> ComponentPrediction:
            unit_indices = out_of_fold.fleet.unit_index[row_indices]
            if name == POSTERIOR_NETWORK:
                return posterior_network.predict_out_of_fold(posterior, prepared.posterior_data, row_indices)
            if name == SURVIVAL_NETWORK:
                log_times = examples.extractor.compute_log_rul(out_of_fold.times)
                return network.predict_cdf(get_features(), log_times, prepared.member_folds[unit_indices])
            if name == FOREST:
                return prepared.tree_fits[0].predict_held_out_cdf(get_features(), unit_indices, out_of_fold.times)
            return prepared.tree_fits[1].predict_held_out_cdf(get_features(), unit_indices)

        rows = out_of_fold.targets.row_indices, lambda: examples.features[examples.validation_indices]
        predictions = {SURVIVAL_NETWORK: predict_held_out(SURVIVAL_NETWORK, *rows)}
        if not has_fixed_length_records(out_of_fold.fleet):  # otherwise the record length, which it reads, leaks RUL
            predictions[POSTERIOR_NETWORK] = predict_held_out(POSTERIOR_NETWORK, *rows)
        if not _is_posterior_dominant(predictions, out_of_fold):
            predictions |= {name: predict_held_out(name, *rows) for name in (FOREST, BOOSTING)}
        prior_weights = {name: PRIOR_WEIGHTS[name] for name in [*predictions, WEIBULL_BASELINE]}
        calibration = out_of_fold.fit_calibration(predictions, prior_weights)

        names = calibration["pool"].weights.keys() - {WEIBULL_BASELINE}
        model = cls(
            config=config,
            scaler=examples.scaler,
            posterior_network=posterior if POSTERIOR_NETWORK in names else None,
            features=examples.extractor if names - {POSTERIOR_NETWORK} else None,
            forest=prepared.tree_fits[0].forest if FOREST in names else None,
            boosting=prepared.tree_fits[1].model if BOOSTING in names else None,
            networks={SURVIVAL_NETWORK: network} if SURVIVAL_NETWORK in names else {},
            **calibration,
        )
        rows = examples.life_sample.row_indices, lambda: examples.sample_features
        return model.add_held_out_forecasts(
            examples.life_sample, {name: predict_held_out(name, *rows) for name in names}
        )

    @property
    def extra_input_names(self) -> tuple[str, ...]:
        return self.features.input_encoder.column_names if self.features else ()

    def predict_components(self, readings: Readings, row_indices: np.ndarray) -> dict[str, ComponentPrediction]:
        predictions: dict[str, ComponentPrediction] = {}
        if self.posterior_network:
            forecast = self.posterior_network.predict_distribution(readings, row_indices)
            if correction := self.legacy_correction:
                forecast = correction.correct_at_ages(forecast, self.lifetimes, readings.fleet.cycles[row_indices])
            predictions[POSTERIOR_NETWORK] = forecast
        if self.features:
            features = self.features.compute_features(self.scaler, readings, row_indices)
            for name, network in self.networks.items():
                predictions[name] = network.predict_cdf(features, self.features.compute_log_rul(self.pool.times))
            if self.forest:
                predictions[FOREST] = self.forest.predict_cdf(features, self.pool.times)
            if self.boosting:
                predictions[BOOSTING] = self.boosting.predict_cdf(features)
        return predictions


def _is_posterior_dominant(predictions: dict[str, ComponentPrediction], out_of_fold: OutOfFoldData) -> bool:
    """Returns whether the posterior network clearly beats the survival network, and gains nothing from pooling with it.

    The degradation law then holds, and the trees, which read the survival network's features, are not worth fitting.
    """
    if POSTERIOR_NETWORK not in predictions:
        return False
    rule, times = out_of_fold.scoring_rule, out_of_fold.times
    cdfs = {name: rule.interpolate_cdf(evaluate_cdf_on_grid(predictions[name], times), times) for name in predictions}
    if rule.compute_brier_ratio(cdfs[POSTERIOR_NETWORK], cdfs[SURVIVAL_NETWORK]) > _MAX_DOMINANT_BRIER_RATIO:
        return False
    return list(fit_linear_pool(predictions, PRIOR_WEIGHTS, times, rule).weights) == [POSTERIOR_NETWORK]
