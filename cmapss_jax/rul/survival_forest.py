"""The `trees` model: a survival forest of extremely randomized trees, with a Kaplan-Meier curve in each leaf."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Self

import numpy as np

from cmapss_jax.configs.rul import TreesConfig
from cmapss_jax.data.fleet import Fleet
from cmapss_jax.preprocess.labels import assign_unit_groups
from cmapss_jax.preprocess.scaling import Readings, Scaler, fit_scaler
from cmapss_jax.rul.base import validate_failure_count
from cmapss_jax.rul.calibration import CalibratedModel, OutOfFoldData
from cmapss_jax.rul.features import FeatureExtractor, fit_feature_extractor
from cmapss_jax.rul.held_out_forecasts import LifeSample, sample_lives
from cmapss_jax.rul.linear_pool import ComponentPrediction
from cmapss_jax.rul.tree_ensemble import (
    FittedTree,
    TreeEnsemble,
    concatenate_trees,
    find_leaves,
    fit_tree_structure,
    make_interpolation_matrix,
    sum_held_out_leaves,
)
from cmapss_jax.survival.kaplan_meier import KaplanMeierEstimate, kaplan_meier_estimator
from cmapss_jax.survival.targets import SurvivalTargets, sample_survival_targets
from cmapss_jax.training.task import TrainingResult

FOREST = "forest"  # its key in the pool's weights
_BIN_COUNT = 32
_SPLIT_BIN_STRIDE = 4  # splits use a coarser curve than the leaves store
_MAX_ROWS_PER_TREE = 3000
_IN_BAG_FRACTION = 0.7  # of the unit groups
_SPLIT_FEATURE_FRACTION = 0.33
_PRIOR_WEIGHT = 0.3  # pseudo-observations of the marginal hazard in each leaf
_MAX_EXAMPLE_COUNT = 12_000
_MAX_VALIDATION_COUNT = 4000
_EXAMPLES_PER_LATE_START = 5


@dataclasses.dataclass(frozen=True)
class SurvivalForest:
    """Trees whose leaves hold P(RUL <= bin edge)."""

    trees: TreeEnsemble
    bin_edges: np.ndarray  # [bin_count] right edges, in cycles

    def predict_cdf(self, features: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Returns P(RUL <= time), shape [row_count, time_count], from `features` [row_count, feature_count]."""
        cdf = self.trees.sum_leaves(features) / len(self.trees.root_indices)
        return cdf @ make_interpolation_matrix(times, self.bin_edges)


@dataclasses.dataclass(frozen=True)
class ForestFit:
    """A forest, with what its out-of-bag predictions need."""

    forest: SurvivalForest
    trees: Sequence[FittedTree]
    marginal_cdf: np.ndarray  # [bin_count] for a unit that is in every bag

    def predict_held_out_cdf(self, features: np.ndarray, unit_indices: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Returns the CDF [row_count, time_count] of rows of training units, from the trees fitted without them."""
        tree_counts = np.sum([tree.is_held_out for tree in self.trees], axis=0)[unit_indices, None]
        sums = sum_held_out_leaves(self.trees, features, unit_indices)
        cdf = np.where(tree_counts > 0, sums / np.maximum(tree_counts, 1), self.marginal_cdf)
        return cdf.astype(np.float32) @ make_interpolation_matrix(times, self.forest.bin_edges)


def fit_survival_forest(
    features: np.ndarray,
    targets: SurvivalTargets,
    unit_groups: np.ndarray,
    time_resolution: float,
    tree_count: int,
    seed: int,
) -> ForestFit:
    """Fits extremely randomized trees (Geurts et al. 2006) that split on the whole survival curve.

    Args:
        features: Float32 features, shape [example_count, feature_count].
        targets: The censored RUL of each example.
        unit_groups: The group of each unit, shape [unit_count]. Each tree is fitted to a random subset of the groups.
        time_resolution: The spacing of possible RULs. Bin edges fall between them.
        tree_count: Number of trees.
        seed: Seed of the subsets and the splits.

    Returns:
        The fitted forest.
    """
    rng = np.random.default_rng(seed)
    edge_levels = np.linspace(0, 1, _BIN_COUNT) ** 1.5  # finer near failure
    bin_edges = np.quantile(targets.residual_times[targets.event_observed], edge_levels, method="nearest")
    bin_edges = np.unique(bin_edges) + time_resolution / 2
    marginal = _estimate_life_table(targets, bin_edges, prior_hazards=0.0)
    split_targets = _impute_event_indicators(targets, marginal)[:, ::_SPLIT_BIN_STRIDE].copy()
    group_count, trees = unit_groups.max() + 1, []
    for _ in range(tree_count):
        is_held_out = (rng.permutation(group_count) >= round(_IN_BAG_FRACTION * group_count))[unit_groups]
        is_in_bag = ~is_held_out[targets.unit_indices]
        indices = rng.permutation(np.flatnonzero(is_in_bag))[:_MAX_ROWS_PER_TREE]
        structure = fit_tree_structure(
            features[indices],
            split_targets[indices],
            targets.weights[indices],
            min_samples_leaf=int(np.clip(len(indices) // 300, 1, 8)),
            max_features=_SPLIT_FEATURE_FRACTION,
            random_state=int(rng.integers(2**31)),
        )
        leaf_indices = find_leaves(structure, features)[is_in_bag]
        life_table = _estimate_life_table(targets.select_rows(is_in_bag), bin_edges, marginal.hazards, leaf_indices)
        trees.append(FittedTree(structure, (1 - life_table.survival).astype(np.float32), is_held_out))
    return ForestFit(SurvivalForest(concatenate_trees(trees), bin_edges), trees, 1 - marginal.survival)


def _estimate_life_table(
    targets: SurvivalTargets,
    bin_edges: np.ndarray,
    prior_hazards: np.ndarray | float,
    leaf_indices: np.ndarray | None = None,
) -> KaplanMeierEstimate:
    """Returns the life table of each leaf, or of all `targets`, shrunk toward `prior_hazards` [bin_count]."""
    durations, event_observed = targets.residual_times, targets.event_observed
    return kaplan_meier_estimator(
        durations, event_observed, weights=targets.weights, stratum_indices=leaf_indices, bin_edges=bin_edges
    ).add_prior(_PRIOR_WEIGHT, prior_hazards)


def _impute_event_indicators(targets: SurvivalTargets, marginal: KaplanMeierEstimate) -> np.ndarray:
    """Returns 1(RUL <= edge) [example_count, bin_count], or after censoring its expectation under `marginal`."""
    has_exited = np.arange(len(marginal.times)) >= np.searchsorted(marginal.times, targets.residual_times)[:, None]
    return 1 - np.cumprod(1 - has_exited * np.where(targets.event_observed[:, None], 1, marginal.hazards), axis=1)


@dataclasses.dataclass(frozen=True)
class SurvivalExamples:
    """A training fleet as features and censored targets."""

    scaler: Scaler
    readings: Readings
    extractor: FeatureExtractor
    features: np.ndarray  # [example_count, feature_count]
    targets: SurvivalTargets
    validation_indices: np.ndarray  # the examples at the rows of `out_of_fold`
    out_of_fold: OutOfFoldData
    life_sample: LifeSample

    @functools.cached_property
    def sample_features(self) -> np.ndarray:
        """The features at the rows of `life_sample`."""
        return self.extractor.compute_features(self.scaler, self.readings, self.life_sample.row_indices)

    def fit_forest(self, tree_count: int, seed: int) -> ForestFit:
        """Fits a survival forest to the examples."""
        unit_groups, time_scales = assign_unit_groups(self.readings.fleet), self.out_of_fold.lifetimes.spans
        return fit_survival_forest(
            self.features, self.targets, unit_groups, time_scales.time_resolution, tree_count, seed
        )


def make_survival_examples(fleet: Fleet) -> SurvivalExamples:
    """Preprocesses `fleet`, samples its rows and fits their features."""
    validate_failure_count(fleet)
    scaler = fit_scaler(fleet)
    readings = scaler.apply(fleet)
    targets = sample_survival_targets(fleet, _MAX_EXAMPLE_COUNT)
    extractor, features = fit_feature_extractor(scaler, readings, targets)
    validation_targets, validation_indices = targets.subsample_rows(_MAX_VALIDATION_COUNT, fleet.cycle_step)
    out_of_fold = OutOfFoldData(fleet, validation_targets)

    # At inference a record may start in mid-life, even with its cycle count reset, so training includes such records.
    late_fleet = augment_with_late_starts(fleet, np.random.default_rng(0))
    late_targets = sample_survival_targets(late_fleet, max(len(features) // _EXAMPLES_PER_LATE_START, 2))
    late_features = extractor.compute_features(scaler, scaler.apply(late_fleet), late_targets.row_indices)
    features, targets = np.concatenate([features, late_features]), targets.concatenate(late_targets)
    return SurvivalExamples(
        scaler, readings, extractor, features, targets, validation_indices, out_of_fold, sample_lives(fleet)
    )


def augment_with_late_starts(fleet: Fleet, rng: np.random.Generator) -> Fleet:
    """Drops a random prefix of each unit's record, and with probability 0.75 subtracts its duration from the ages."""
    dropped_counts = (rng.random(len(fleet.units)) * fleet.lengths).astype(int)
    age_offsets = fleet.cycles[fleet.first_rows + dropped_counts] - fleet.cycles[fleet.first_rows]
    age_offsets *= rng.random(len(fleet.units)) < 0.75
    late_fleet = fleet.take_rows(fleet.time_index >= dropped_counts[fleet.unit_index])
    return dataclasses.replace(late_fleet, cycles=late_fleet.cycles - age_offsets[late_fleet.unit_index])


@dataclasses.dataclass(frozen=True, kw_only=True)
class SurvivalForestModel(CalibratedModel):
    """A survival forest, calibrated on its out-of-bag predictions."""

    Config = TreesConfig
    config: TreesConfig
    features: FeatureExtractor
    forest: SurvivalForest

    @classmethod
    def preprocess(cls, fleet: Fleet, config: TreesConfig) -> SurvivalExamples:
        return make_survival_examples(fleet)

    @classmethod
    def calibrate(
        cls, prepared: SurvivalExamples, config: TreesConfig, trained: Sequence[TrainingResult], seed: int
    ) -> Self:
        fit, out_of_fold, sample = prepared.fit_forest(config.trees, seed), prepared.out_of_fold, prepared.life_sample
        features, unit_indices = prepared.features[prepared.validation_indices], out_of_fold.targets.unit_indices
        cdf = fit.predict_held_out_cdf(features, unit_indices, out_of_fold.times)
        calibration = out_of_fold.fit_calibration({FOREST: cdf}, {FOREST: 1.0})
        model = cls(
            config=config, scaler=prepared.scaler, features=prepared.extractor, forest=fit.forest, **calibration
        )
        unit_indices = out_of_fold.fleet.unit_index[sample.row_indices]
        cdf = fit.predict_held_out_cdf(prepared.sample_features, unit_indices, out_of_fold.times)
        return model.add_held_out_forecasts(sample, {FOREST: cdf})

    @property
    def extra_input_names(self) -> tuple[str, ...]:
        return self.features.input_encoder.column_names

    def predict_components(self, readings: Readings, row_indices: np.ndarray) -> dict[str, ComponentPrediction]:
        features = self.features.compute_features(self.scaler, readings, row_indices)
        return {FOREST: self.forest.predict_cdf(features, self.pool.times)}
