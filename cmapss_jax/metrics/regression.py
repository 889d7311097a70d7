"""Metrics of RUL predictions. An error is `prediction - target`, so a positive error is a late prediction."""

import itertools

import chex
import numpy as np

from cmapss_jax.metrics.aggregation import PerUnitMetric, aggregate_metric, group_by_unit

RUL_BIN_EDGES = (0, 25, 50, 100, 150, np.inf)
_MAX_PENALTY_EXPONENT = 600  # keeps sums of penalties finite in float64


def compute_regression_metrics(
    predictions: np.ndarray,
    targets: np.ndarray,
    unit_indices: np.ndarray,
    weights: np.ndarray | None = None,
    interval: tuple[np.ndarray, np.ndarray] | None = None,
) -> dict[str, PerUnitMetric]:
    """Computes the per-unit table behind every RUL error that `train`, `evaluate`, `benchmark` and `report` give.

    Args:
        predictions: Predicted RUL, shape [row_count].
        targets: True RUL, shape [row_count].
        unit_indices: Each row's unit, shape [row_count].
        weights: Row weights, such as IPCW, shape [row_count]. The default is 1.
        interval: Lower and upper bounds of a prediction interval, each of shape [row_count].

    Returns:
        `rmse` and `mae`, and also `coverage` and `width` if `interval` is given.
    """
    errors = _compute_errors(predictions, targets)
    metrics = {
        "rmse": group_by_unit("root_mean", errors**2, unit_indices, weights),
        "mae": group_by_unit("mean", np.abs(errors), unit_indices, weights),
    }
    if interval is not None:
        lower, upper = interval
        metrics["coverage"] = group_by_unit("mean", is_covered(lower, upper, targets), unit_indices, weights)
        metrics["width"] = group_by_unit("mean", upper - lower, unit_indices, weights)
    return metrics


def compute_rmse(predictions: np.ndarray, targets: np.ndarray) -> float:
    """Computes the unweighted root mean square error."""
    return aggregate_metric(compute_regression_metrics(predictions, targets, np.arange(len(targets)))["rmse"])


def compute_mae(predictions: np.ndarray, targets: np.ndarray) -> float:
    """Computes the unweighted mean absolute error."""
    return aggregate_metric(compute_regression_metrics(predictions, targets, np.arange(len(targets)))["mae"])


def compute_coverage(lower: np.ndarray, upper: np.ndarray, targets: np.ndarray) -> float:
    """Computes the fraction of intervals that contain their target."""
    return float(np.mean(is_covered(lower, upper, targets)))


def is_covered(lower: np.ndarray, upper: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Returns True where the interval contains the target, with a rounding tolerance for bounds at the RUL cap."""
    chex.assert_equal_shape([lower, upper, targets])
    tolerance = 1e-6 * np.abs(targets)
    return (lower <= targets + tolerance) & (targets - tolerance <= upper)


def compute_phm08_penalties(errors: np.ndarray) -> np.ndarray:
    """Computes the asymmetric penalty of the PHM08 challenge (Saxena et al. 2008), which is higher for late errors."""
    return np.expm1(np.minimum(np.where(errors < 0, -errors / 13, errors / 10), _MAX_PENALTY_EXPONENT))


def compute_phm08_score(predictions: np.ndarray, targets: np.ndarray) -> float:
    """Computes the sum of the PHM08 penalties. Lower is better."""
    return float(compute_phm08_penalties(_compute_errors(predictions, targets)).sum())


def compute_crps(quantiles: np.ndarray, levels: np.ndarray, weights: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Computes each row's continuous ranked probability score, as twice the weighted mean pinball loss."""
    chex.assert_shape(quantiles, (len(targets), len(levels)))
    errors = quantiles - targets[:, None].astype(quantiles.dtype)
    return 2 * (errors * ((errors > 0) - levels)) @ weights


def compute_alpha_lambda_accuracy(
    predictions: np.ndarray, targets: np.ndarray, ages: np.ndarray, alpha: float = 0.2
) -> dict[str, float]:
    """Computes the fraction of relative errors of at most `alpha`, within 5% of each life fraction lambda."""
    is_accurate = np.abs(_compute_errors(predictions, targets)) <= alpha * targets
    life_fractions = ages / np.maximum(ages + targets, 1e-9)
    masks = {f"{fraction:.0%}": np.abs(life_fractions - fraction) <= 0.05 for fraction in (0.25, 0.5, 0.75, 0.9)}
    return {name: float(is_accurate[mask].mean()) for name, mask in masks.items() if mask.any()}


def compute_prognostic_horizons(
    predictions: np.ndarray,
    targets: np.ndarray,
    durations: np.ndarray,
    first_row_indices: np.ndarray,
    alpha: float = 0.1,
) -> np.ndarray:
    """Computes each unit's RUL at the row from which its absolute error stays within `alpha * duration`."""
    row_counts = np.diff(np.r_[first_row_indices, len(targets)])
    exceeds_bound = np.abs(_compute_errors(predictions, targets)) > alpha * np.repeat(durations, row_counts)
    next_indices = np.where(exceeds_bound, np.arange(len(targets)) + 1, 0)
    entry_indices = np.maximum(np.maximum.reduceat(next_indices, first_row_indices), first_row_indices)
    has_entry = entry_indices < first_row_indices + row_counts
    return np.where(has_entry, targets[np.minimum(entry_indices, len(targets) - 1)], 0)


def make_rul_bin_masks(targets: np.ndarray, time_scale: float = 1.0) -> dict[str, np.ndarray]:
    """Returns a row mask for each non-empty bin of true RUL, keyed by a label such as "25-50"."""
    masks = {
        f"{lower:g}-{upper:g}" if np.isfinite(upper) else f"{lower:g}+": (targets >= lower) & (targets < upper)
        for lower, upper in itertools.pairwise(time_scale * np.array(RUL_BIN_EDGES))
    }
    return {label: mask for label, mask in masks.items() if mask.any()}


def _compute_errors(predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
    chex.assert_equal_shape([predictions, targets])
    chex.assert_rank(targets, 1)
    return predictions - targets
