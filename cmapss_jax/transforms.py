"""Array-only preprocessing: regime-wise z-scores, smoothing, piecewise-linear RUL labels and sliding windows.

Every function is pure. With JAX arrays it works under `jit`, `vmap` and `grad`. With NumPy arrays it computes in NumPy,
which is how the models preprocess a fleet of any size without compiling.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

type Array = Any  # a NumPy or JAX array; this module does not import JAX


def get_namespace(*arrays: Array) -> Any:
    """Returns `jax.numpy` if any of `arrays` is a JAX array or tracer, and otherwise `numpy`."""
    namespaces = {array.__array_namespace__() for array in arrays if hasattr(array, "__array_namespace__")}
    return next(iter(namespaces - {np}), np)


def compute_regime_statistics(values: Array, regime_indices: Array, regime_count: int) -> tuple[Array, Array]:
    """Computes the moments of each sensor in each regime. `fit_scaler` also finds the regimes and excludes outliers.

    Args:
        values: Finite readings, shape [rows, sensors].
        regime_indices: The regime of each row, shape [rows].
        regime_count: Number of regimes. It is static under `jit`.

    Returns:
        `(mean, std)`, each of shape [regimes, sensors]. `std` is 1 where a regime's readings are constant or absent.
    """
    xp = get_namespace(values, regime_indices)
    values, is_member = xp.asarray(values), xp.arange(regime_count)[:, None] == regime_indices
    row_counts = xp.maximum(is_member.sum(axis=1, keepdims=True), 1)
    # Relative to the regime's first row, the variance of a constant is exactly 0, even in float32.
    origins = values[is_member.argmax(axis=1)]
    offsets = values - origins[regime_indices]
    mean_offsets = is_member @ offsets / row_counts
    variance = is_member @ (offsets - mean_offsets[regime_indices]) ** 2 / row_counts
    return origins + mean_offsets, xp.sqrt(xp.where(variance == 0, 1, variance))


def standardize_values(values: Array, mean: Array, std: Array, regime_indices: Array | None = None) -> Array:
    """Computes z-scores, optionally within operating regimes.

    Args:
        values: Readings, shape [..., sensors].
        mean: Shape [regimes, sensors], or broadcastable to `values` if there are no `regime_indices`.
        std: Standard deviations, with the shape of `mean`.
        regime_indices: The regime of each row, shape [...].

    Returns:
        Z-scores, with the shape of `values`.
    """
    if regime_indices is not None:
        xp = get_namespace(values, mean, std, regime_indices)
        mean, std = xp.take(mean, regime_indices, axis=0), xp.take(std, regime_indices, axis=0)
    return (values - mean) / std


def smooth_values(values: Array, window: int | Sequence[int], time_indices: Array | None = None) -> Array:
    """Computes the causal moving mean. A window is truncated at its unit's first row.

    Args:
        values: Finite values, shape [rows, ...]. In float32, standardize them first: their cumulative sum is taken.
        window: Rows in each mean, or a sequence of such lengths. It is static under `jit`.
        time_indices: Number of earlier rows in the same unit, shape [rows]. Default: all rows are of one unit.

    Returns:
        The means, with the shape of `values`. A sequence of windows gives a list of them, from one cumulative sum.
    """
    _validate_window(np.min(window))
    xp, row_count = get_namespace(values, time_indices), len(values)
    time_indices = xp.arange(row_count) if time_indices is None else time_indices
    lengths, dtype = np.ravel(window).tolist(), xp.result_type(values, 1.0)
    # Leading zeros make the sums before every window a slice of `padded_sums`. In NumPy, it is float64.
    pad_count = max([1, *(length for length in lengths if length < row_count)])
    padded_sums = xp.cumsum(xp.concat([xp.zeros((pad_count, *values.shape[1:])), values]), axis=0)
    sums, row_counts = padded_sums[pad_count:], xp.reshape(time_indices + 1, (-1,) + (1,) * (values.ndim - 1))
    start_indices = xp.arange(pad_count - 1, pad_count - 1 + row_count, dtype=xp.int32) - time_indices
    expanding_mean = ((sums - padded_sums.take(start_indices, axis=0)) / row_counts).astype(dtype)

    def compute_mean(length: int) -> Array:
        if length >= row_count:
            return expanding_mean
        mean = (sums - padded_sums[pad_count - length : -length]).astype(dtype) * (1 / length)
        return xp.where(row_counts <= length, expanding_mean, mean)

    means = list(map(compute_mean, lengths))
    return means if np.ndim(window) else means[0]


def compute_piecewise_rul(cycles: Array, durations: Array, cap: float, event_observed: Array = True) -> Array:
    """Computes the label `min(RUL, cap)` (Heimes 2008).

    Args:
        cycles: Age at each row, shape [rows].
        durations: Age of each row's unit at its failure or censoring, a scalar or shape [rows].
        cap: Maximum label.
        event_observed: False where the unit is censored, a scalar or shape [rows].

    Returns:
        Labels, shape [rows]: 0 at a failure, and NaN (unknown) less than `cap` cycles before censoring.
    """
    xp, residual_times = get_namespace(cycles, durations, cap, event_observed), durations - cycles
    return xp.where(residual_times >= cap, cap, xp.where(event_observed, residual_times, xp.nan))


def make_window_indices(time_indices: Array, row_indices: Array, window: int) -> Array:
    """Indexes sliding windows in the concatenated rows of several units. A unit's first row pads its early windows.

    Args:
        time_indices: Number of earlier rows in the same unit, shape [rows].
        row_indices: The last row of each window, shape [windows].
        window: Rows in each window. It is static under `jit`.

    Returns:
        Row indices in time order, int32, shape [windows, window].
    """
    _validate_window(window)
    xp = get_namespace(time_indices, row_indices)
    lags = xp.minimum(xp.arange(window - 1, -1, -1), xp.asarray(time_indices)[row_indices, None])
    return (row_indices[:, None] - lags).astype(xp.int32)


def make_windows(values: Array, window: int, pad: bool = False) -> Array:
    """Forms the sliding windows of one unit, with stride 1.

    Args:
        values: Readings in time order, shape [rows, sensors].
        window: Rows in each window. It is static under `jit`, as is `pad`.
        pad: Whether a window ends at every row, as for the models, by repeating the first row.

    Returns:
        Shape [windows, window, sensors], with `rows - window + 1` windows (at least 0), or `rows` if `pad`.
    """
    xp = get_namespace(values)
    time_indices = xp.arange(len(values))
    return xp.asarray(values)[make_window_indices(time_indices, time_indices[0 if pad else window - 1 :], window)]


def _validate_window(window: int) -> None:
    if window < 1:
        raise ValueError(f"window must be at least 1, got {window}.")
