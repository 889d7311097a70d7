"""RUL labels, and cross-validation folds grouped by unit."""

import numpy as np

from cmapss_jax.data.fleet import Fleet

BENCHMARK_RUL_CAP = 125.0
_BENCHMARK_MEDIAN_LIFE = 200.0
_MIN_GROUP_COUNT = 4


def compute_time_scale(median_life: float) -> float:
    """Returns the factor that converts C-MAPSS durations (RUL cap, horizons) to a fleet with `median_life`."""
    # Continuous: exactly 1 near the benchmark's median life, and proportional far from it.
    ratio = median_life / _BENCHMARK_MEDIAN_LIFE
    scale = np.interp(ratio, [0.5, 0.8, 1.4, 2.0], [0.5, 1.0, 1.0, 2.0]) if 0.5 < ratio < 2 else ratio
    return float(f"{scale:.2g}")


def compute_residual_times(fleet: Fleet) -> np.ndarray:
    """Returns the time from each row to its unit's failure or censoring, shape [row_count]. See `imputed_durations`."""
    return np.maximum(fleet.imputed_durations[fleet.unit_index] - fleet.cycles, 0)


def compute_linear_rul(fleet: Fleet) -> np.ndarray:
    """Returns the RUL of each row, shape [row_count]: 0 at failure, and NaN in a censored unit."""
    return np.where(fleet.event_observed[fleet.unit_index], compute_residual_times(fleet), np.nan)


def assign_unit_groups(fleet: Fleet, min_group_count: int = _MIN_GROUP_COUNT) -> np.ndarray:
    """Returns each unit's group index: its machine, or the unit itself with fewer than `min_group_count` machines."""
    _, group_index = np.unique(fleet.machine_index, return_inverse=True)
    return group_index if group_index.max() + 1 >= min_group_count else np.arange(len(fleet.units))


def assign_stratified_group_folds(fleet: Fleet, fold_count: int) -> np.ndarray:
    """Returns each unit's fold, grouped by machine and stratified by failure count and mean duration.

    The assignment takes no seed, so that seeds and hyperparameters are compared on the same validation units.
    """
    group_index = assign_unit_groups(fleet, fold_count)
    failure_counts = np.bincount(group_index, fleet.event_observed)
    mean_durations = np.bincount(group_index, fleet.durations) / np.bincount(group_index)
    order = np.lexsort((mean_durations, -failure_counts))
    return (np.argsort(order) % fold_count)[group_index]


def subsample_indices(count: int, max_count: int) -> np.ndarray:
    """Returns at most `max_count` evenly spaced indices of `range(count)`, including the first and the last."""
    return np.unique(np.linspace(0, count - 1, min(count, max_count)).round().astype(int))


def subsample_rows(fleet: Fleet, max_row_count: int) -> np.ndarray:
    """Returns at most `max_row_count` evenly spaced row indices, plus each unit's last."""
    stride = -(-len(fleet.cycles) // max_row_count)
    return np.union1d(np.arange(0, len(fleet.cycles), stride), fleet.last_rows)
