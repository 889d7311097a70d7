"""Causal filters: each output depends only on its own unit's rows up to it. Time and memory are linear in rows."""

from collections.abc import Iterator

import numpy as np

from cmapss_jax.data.fleet import Fleet


def _iterate_time_steps(fleet: Fleet) -> Iterator[np.ndarray]:
    """Yields the row indices at each time index, longest unit first, so that the active units form a prefix."""
    first_row_indices = fleet.first_rows[np.argsort(-fleet.lengths, kind="stable")]
    active_counts = len(first_row_indices) - np.cumsum(np.bincount(fleet.lengths))[:-1]
    for time_index, active_count in enumerate(active_counts):
        yield first_row_indices[:active_count] + time_index


def apply_filter_bank(
    fleet: Fleet, values: np.ndarray, weights: np.ndarray, decay: np.ndarray, row_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Computes exponentially weighted moving means within units, at several decay rates.

    Args:
        fleet: Defines the unit boundaries.
        values: Inputs, shape [row_count, channel_count].
        weights: Observation weights, shape [row_count, channel_count] or [row_count, 1].
        decay: Factor applied to the accumulated sums before each row is added, shape [row_count, rate_count].
        row_indices: Rows at which to return the result.

    Returns:
        `(means, weight_sums)`, shape [len(row_indices), rate_count, channels of `values` or of `weights`].
    """
    channel_count, rate_count = values.shape[1], decay.shape[1]
    # Unless these are C-contiguous, `take` copies the whole array at every step.
    terms = np.ascontiguousarray(np.concatenate([values * weights, weights], axis=1))
    decay = np.ascontiguousarray(decay)
    output_index = np.full(len(values), -1)
    output_index[row_indices] = np.arange(len(row_indices))

    means = np.empty((len(row_indices), rate_count, channel_count), terms.dtype)
    weight_sums = np.empty((len(row_indices), rate_count, weights.shape[1]), terms.dtype)
    sums = np.zeros((len(fleet.units), rate_count, terms.shape[1]), terms.dtype)
    for step_indices in _iterate_time_steps(fleet):
        sums = sums[: len(step_indices)]
        sums *= decay.take(step_indices, axis=0)[:, :, None]
        sums += terms.take(step_indices, axis=0)[:, None, :]
        destinations = output_index[step_indices]
        is_requested = destinations >= 0
        if not is_requested.any():
            continue
        selected, destinations = sums if is_requested.all() else sums[is_requested], destinations[is_requested]
        means[destinations] = selected[..., :channel_count] / np.maximum(selected[..., channel_count:], 1e-30)
        weight_sums[destinations] = selected[..., channel_count:]
    source_indices = output_index[row_indices]  # a repeated row was written at only one of its positions
    is_repeat = source_indices != np.arange(len(row_indices))
    means[is_repeat], weight_sums[is_repeat] = means[source_indices[is_repeat]], weight_sums[source_indices[is_repeat]]
    return means, weight_sums


def shift_within_units(fleet: Fleet, values: np.ndarray, fill_value: float) -> np.ndarray:
    """Lags `values` by one row, with `fill_value` at each unit's first row."""
    shifted = np.roll(values, 1, axis=0)
    shifted[fleet.first_rows] = fill_value
    return shifted


def find_latest_rows(fleet: Fleet, mask: np.ndarray) -> np.ndarray:
    """Returns, for each row, the index of its unit's latest row up to it where `mask` is true, or -1."""
    latest_indices = np.maximum.accumulate(np.where(mask, np.arange(len(mask)), -1))
    return np.where(latest_indices >= fleet.first_rows[fleet.unit_index], latest_indices, -1)


def count_cumulative(fleet: Fleet, mask: np.ndarray) -> np.ndarray:
    """Returns the cumulative sum of `mask` within units, shape [row_count]."""
    counts = np.cumsum(mask)
    return counts - (counts - mask)[fleet.first_rows][fleet.unit_index]


def compute_run_lengths(mask: np.ndarray) -> np.ndarray:
    """Counts the consecutive true values that end at each row. `mask` must be false at each unit's first row."""
    row_indices = np.arange(len(mask), dtype=np.int32)
    return row_indices - np.maximum.accumulate(row_indices * ~mask)


def find_long_runs(mask: np.ndarray, max_length: int) -> np.ndarray:
    """Returns the indices where `compute_run_lengths(mask) > max_length`; faster than that for a sparse mask."""
    true_indices = np.flatnonzero(mask)
    ends = true_indices[max_length:]
    return ends[ends - true_indices[: len(ends)] == max_length]


def fill_forward(fleet: Fleet, values: np.ndarray) -> np.ndarray:
    """Replaces NaN in one column with the unit's last observed value, or with 0 before its first."""
    is_missing = np.isnan(values)
    if not is_missing.any():
        return values
    source_indices = find_latest_rows(fleet, ~is_missing)
    return np.where(source_indices >= 0, values[source_indices], 0)


def compute_scaled_differences(fleet: Fleet, values: np.ndarray) -> np.ndarray:
    """Returns first differences within units over sqrt(2), which preserves the variance of white noise."""
    return np.diff(values, axis=0)[fleet.time_index[1:] > 0] / np.sqrt(2)
