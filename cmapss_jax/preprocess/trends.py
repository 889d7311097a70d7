"""Degradation trends of sensors: polynomial smoothing within units, and trendability scores."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from cmapss_jax.data.fleet import Fleet
from cmapss_jax.preprocess import causal

type TrendSmoother = Callable[[np.ndarray], np.ndarray]

_MAX_TERM_COUNT = 6
_ROWS_PER_TERM = 5
_SIGNIFICANCE_LEVEL = 0.01  # of the two-sided test for a trend in one unit
_MIN_ROW_COUNT = 4
_MIN_PERSISTENT_VARIANCE_RATIO = 0.25


def make_trend_smoother(fleet: Fleet) -> tuple[TrendSmoother, int]:
    """Returns the projection of [row_count, column_count] arrays on a polynomial per unit, and its total term count."""
    bases = []
    for cycles in np.split(np.asarray(fleet.cycles), fleet.first_rows[1:]):
        scaled_cycles = 2 * (cycles - cycles[0]) / (np.ptp(cycles) or 1) - 1
        design = np.vander(scaled_cycles, min(_MAX_TERM_COUNT, 1 + len(cycles) // _ROWS_PER_TERM))
        bases.append(np.linalg.qr(design).Q)

    def smooth_values(values: np.ndarray) -> np.ndarray:
        unit_values = np.split(np.asarray(values), fleet.first_rows[1:])
        return np.concatenate([basis @ (basis.T @ block) for basis, block in zip(bases, unit_values)])

    return smooth_values, sum(basis.shape[1] for basis in bases)


def compute_between_group_variance(values: np.ndarray, group_indices: np.ndarray) -> float:
    """Returns the variance of the group means, weighted by group size. `values` must not contain NaN."""
    group_means = np.bincount(group_indices, values) / np.maximum(np.bincount(group_indices), 1)
    return float(group_means[group_indices].var())


def select_persistent_columns(fleet: Fleet, values: np.ndarray) -> np.ndarray:
    """Marks the columns of finite `values` [row_count, column_count] that vary between units or slowly within them.

    Selection is greedy, by the variance that the selected columns do not explain over the row-to-row noise.
    """
    differences = causal.compute_scaled_differences(fleet, values)
    noise_covariance = differences.T @ differences / max(len(differences), 1)
    centered = values - values.mean(axis=0)
    covariance = centered.T @ centered / len(values) - noise_covariance
    is_selected = np.zeros(values.shape[1], bool)
    for _ in is_selected:
        ratios = np.diag(covariance) / (np.diag(noise_covariance) + 1e-3)
        if ratios[index := ratios.argmax()] < _MIN_PERSISTENT_VARIANCE_RATIO:
            break
        is_selected[index] = True
        covariance = covariance - np.outer(covariance[index], covariance[index]) / covariance[index, index]
    return is_selected


def compute_trendability(fleet: Fleet, values: np.ndarray) -> pd.DataFrame:
    """Scores each sensor by its Spearman correlation with age within units.

    Args:
        fleet: Defines the units and ages.
        values: Readings, NaN where missing, shape [row_count, sensor_count].

    Returns:
        One row per sensor. `trendability` is the mean absolute correlation over units, so fault modes of opposite
        sign do not cancel. `rising_fraction` and `falling_fraction` count units with a significant correlation.
    """
    from scipy.special import stdtrit

    scores = []
    for column in values.T:
        correlations, row_counts = _compute_age_correlations(fleet, column)
        critical_t = stdtrit(row_counts - 2, 1 - _SIGNIFICANCE_LEVEL / 2)
        critical_correlations = critical_t / np.sqrt(row_counts - 2 + critical_t**2)
        unit_count = max(len(row_counts), 1)
        scores.append(
            {
                "trendability": np.abs(correlations).sum() / unit_count,
                "rising_fraction": (correlations > critical_correlations).sum() / unit_count,
                "falling_fraction": (correlations < -critical_correlations).sum() / unit_count,
            }
        )
    return pd.DataFrame(scores)


def _compute_age_correlations(fleet: Fleet, column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the Spearman correlation and reading count of each unit with at least `_MIN_ROW_COUNT` readings."""
    is_observed = ~np.isnan(column)
    unit_index = fleet.unit_index[is_observed]
    ranks = pd.DataFrame({"value": column[is_observed], "age": fleet.cycles[is_observed]}).groupby(unit_index).rank()
    row_counts = np.bincount(unit_index)
    value_ranks, age_ranks = ranks.to_numpy().T - (row_counts[unit_index] + 1) / 2
    norms = np.sqrt(np.bincount(unit_index, value_ranks**2) * np.bincount(unit_index, age_ranks**2))
    correlations = np.bincount(unit_index, value_ranks * age_ranks) / np.maximum(norms, 1e-9)  # 0 if constant
    is_eligible = row_counts >= _MIN_ROW_COUNT
    return correlations[is_eligible], row_counts[is_eligible]
