"""Gradient boosting of a discrete-time hazard, with one tree for all time bins in each round.

The model is logit P(failure in bin k | survival to it, features) = a_k + the sum of the trees' leaf values for bin k.
One model is boosted without each fold of units. The held-out units choose the number of rounds for each bin, and the
final model averages the folds' logits.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from cmapss_jax.rul.tree_ensemble import (
    FittedTree,
    TreeEnsemble,
    concatenate_trees,
    find_leaves,
    fit_tree_structure,
    make_interpolation_matrix,
    sum_held_out_leaves,
)
from cmapss_jax.survival.kaplan_meier import kaplan_meier_estimator
from cmapss_jax.survival.targets import SurvivalTargets

_EDGE_LEVELS = np.r_[np.linspace(0, 0.96, 15) ** 2, 0.98, 1]  # quantile levels of the RULs, finer near failure
_SPLIT_OUTPUT_COUNT = 5  # splits use coarser bins than the leaves store
_MAX_ROUND_COUNT, _MIN_ROUND_COUNT = 120, 40
_ROUND_BUDGET = 2e7  # bounds the product of rounds, examples and candidate features per split
_EARLY_STOPPING_ROUND_COUNT = 10
_LEARNING_RATE = 0.2
_MAX_DEPTH = 7
_MAX_ROWS_PER_TREE, _SUBSAMPLE_FRACTION = 3000, 0.7
_MAX_SPLIT_FEATURE_COUNT = 32
_MAX_LEAF_VALUE = 3.0
_LEAF_PENALTY, _CORRELATION_BIN_COUNT, _COMMON_VARIANCE_FRACTION = 3.0, 3.0, 0.2  # of the Gaussian prior on a leaf


@dataclasses.dataclass(frozen=True)
class BoostedHazardModel:
    """The trees of all folds."""

    trees: TreeEnsemble
    fold_count: int
    interpolation_matrix: np.ndarray  # [bin_count, time_count] from the CDF at the bin edges to the pool's times

    def predict_cdf(self, features: np.ndarray) -> np.ndarray:
        """Returns P(RUL <= time) at the pool's times, shape [row_count, time_count]."""
        return _compute_cdf(self.trees.sum_leaves(features) / self.fold_count) @ self.interpolation_matrix


@dataclasses.dataclass(frozen=True)
class BoostingFit:
    """A model, with what its out-of-fold predictions need."""

    model: BoostedHazardModel
    trees: Sequence[FittedTree]

    def predict_held_out_cdf(self, features: np.ndarray, unit_indices: np.ndarray) -> np.ndarray:
        """Returns the CDF [row_count, time_count] of rows of training units, each from the fold that held it out."""
        return _compute_cdf(sum_held_out_leaves(self.trees, features, unit_indices)) @ self.model.interpolation_matrix


def fit_hazard_boosting(
    features: np.ndarray, targets: SurvivalTargets, unit_folds: np.ndarray, time_resolution: float, times: np.ndarray
) -> BoostingFit:
    """Boosts one model without each fold, until the held-out deviance stops falling in every bin.

    Args:
        features: Float32 features, shape [example_count, feature_count].
        targets: The censored RUL of each example.
        unit_folds: The fold of each unit, shape [unit_count].
        time_resolution: The spacing of possible RULs. Bin edges fall between them.
        times: The RULs at which the model predicts its CDF, shape [time_count].

    Returns:
        The fitted model.
    """
    events, exposures, interpolation_matrix = _tabulate_targets(targets, time_resolution, times)
    rng, split_feature_count = np.random.default_rng(0), min(-(-features.shape[1] // 2), _MAX_SPLIT_FEATURE_COUNT)
    boosters = [
        _FoldBooster(features, events, exposures, targets.weights, unit_folds == fold, targets.unit_indices)
        for fold in np.unique(unit_folds)
    ]
    bin_indices = np.arange(events.shape[1])
    smoothing_matrix = np.exp(-((bin_indices[:, None] - bin_indices) ** 2) / 4)
    round_count = np.clip(_ROUND_BUDGET // (len(features) * split_feature_count), _MIN_ROUND_COUNT, _MAX_ROUND_COUNT)
    deviances = []
    for round_index in range(int(round_count)):
        fold_deviances = [booster.add_tree(split_feature_count, rng) for booster in boosters]
        deviances.append(np.sum(fold_deviances, axis=0) @ smoothing_matrix)
        if round_index >= np.argmin(deviances, axis=0).max() + _EARLY_STOPPING_ROUND_COUNT:
            break
    last_rounds = np.argmin(deviances, axis=0)
    trees = [tree for booster in boosters for tree in booster.truncate_trees(last_rounds)]
    return BoostingFit(BoostedHazardModel(concatenate_trees(trees), len(boosters), interpolation_matrix), trees)


def _tabulate_targets(
    targets: SurvivalTargets, time_resolution: float, times: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the weighted events and exposures [example_count, bin_count], and the map from the bins to `times`."""
    residual_times, event_observed = targets.residual_times, targets.event_observed
    edges = np.unique(np.quantile(residual_times[event_observed], _EDGE_LEVELS, method="nearest")) + time_resolution / 2
    lower_edges = np.r_[-max(time_resolution / 2, 1e-9), edges[:-1]]
    survived_fractions = (residual_times[:, None] + time_resolution / 2 - lower_edges) / (edges - lower_edges)
    has_entered = residual_times[:, None] > lower_edges
    events = event_observed[:, None] & has_entered & (residual_times[:, None] <= edges)
    exposures = np.where(event_observed[:, None], has_entered, np.clip(survived_fractions, 0, 1))
    # A unit with many rows in a bin is not that many observations.
    design_effects = np.sqrt(np.maximum(events.sum(axis=0) / targets.failure_count, 1))
    weights = targets.weights[:, None] / design_effects

    # Within a bin the CDF follows the fleet's, which has steps if failures are found at regular inspections.
    marginal = kaplan_meier_estimator(residual_times, event_observed, weights=targets.weights)
    points, knots = (
        1e-3 * values / (edges[-1] - lower_edges[0]) - marginal.predict_survival(values)  # strictly increasing
        for values in (times, np.r_[lower_edges[0], edges])
    )
    return np.float32(events * weights), np.float32(exposures * weights), make_interpolation_matrix(points, knots)[1:]


class _FoldBooster:
    """The state of boosting without the units in `is_held_out`. Its arrays have the training examples first."""

    def __init__(
        self,
        features: np.ndarray,
        events: np.ndarray,
        exposures: np.ndarray,
        weights: np.ndarray,
        is_held_out: np.ndarray,
        unit_indices: np.ndarray,
    ) -> None:
        order, count = np.argsort(is_held_out[unit_indices], kind="stable"), int((~is_held_out[unit_indices]).sum())
        self.features, self.events, self.exposures = features[order], events[order], exposures[order]
        self.weights, self.training_count, self.is_held_out = weights[order], count, is_held_out
        hazards = (self.events[:count].sum(axis=0) + 0.5) / (self.exposures[:count].sum(axis=0) + 1)
        self.initial_logits = np.log(hazards / (1 - hazards))
        self.logits = np.tile(self.initial_logits, (len(features), 1))
        self.trees: list[FittedTree] = []

        bin_indices = np.arange(events.shape[1])
        correlations = np.exp(-np.abs(bin_indices[:, None] - bin_indices) / _CORRELATION_BIN_COUNT)
        covariance = _COMMON_VARIANCE_FRACTION + (1 - _COMMON_VARIANCE_FRACTION) * correlations
        self.prior_precision = _LEAF_PENALTY * np.linalg.inv(covariance)
        knots = np.linspace(0, bin_indices[-1], min(_SPLIT_OUTPUT_COUNT, len(bin_indices)))
        self.split_basis = make_interpolation_matrix(bin_indices, knots).T

    def add_tree(self, split_feature_count: int, rng: np.random.Generator) -> np.ndarray:
        """Takes one Newton step, and returns the held-out deviance of each bin."""
        from scipy.sparse import csc_array

        count, basis = self.training_count, self.split_basis
        hazards = 1 / (1 + np.exp(-self.logits[:count]))
        expected_events = self.exposures[:count] * hazards
        gradients, hessians = self.events[:count] - expected_events, expected_events * (1 - hazards)

        indices = rng.permutation(count)[: min(_MAX_ROWS_PER_TREE, int(np.ceil(_SUBSAMPLE_FRACTION * count)))]
        outputs = gradients[indices] @ basis / np.sqrt(np.ones(count, np.float32) @ hessians @ basis**2 / count + 1e-9)
        structure = fit_tree_structure(
            self.features[indices],
            outputs / self.weights[indices, None],
            self.weights[indices],
            max_depth=_MAX_DEPTH,
            min_samples_leaf=int(np.clip(count // 100, 2, 5)),
            max_features=split_feature_count,
            random_state=int(rng.integers(2**31)),
        )
        leaf_indices = find_leaves(structure, self.features)
        membership = csc_array((np.ones(count, np.float32), leaf_indices[:count], np.arange(count + 1)))
        precisions = self.prior_precision + (membership @ hessians)[..., None] * np.eye(len(basis))
        steps = np.linalg.solve(precisions, (membership @ gradients)[..., None])[..., 0]
        leaf_values = (_LEARNING_RATE * np.clip(steps, -_MAX_LEAF_VALUE, _MAX_LEAF_VALUE)).astype(np.float32)
        self.trees.append(FittedTree(structure, leaf_values, self.is_held_out))

        self.logits += leaf_values.take(leaf_indices, axis=0)
        logits = self.logits[count:]
        return 2 * (self.exposures[count:] * np.log1p(np.exp(logits)) - self.events[count:] * logits).sum(axis=0)

    def truncate_trees(self, last_rounds: np.ndarray) -> list[FittedTree]:
        """Returns the trees, with zeros after each bin's entry of `last_rounds`. The first includes the intercepts."""
        return [
            tree._replace(leaf_values=tree.leaf_values * (index <= last_rounds) + (index == 0) * self.initial_logits)
            for index, tree in enumerate(self.trees[: last_rounds.max() + 1])
        ]


def _compute_cdf(hazard_logits: np.ndarray) -> np.ndarray:
    return 1 - np.cumprod(1 / (1 + np.exp(hazard_logits)), axis=1)
