"""The predictive distribution of RUL, and transformations of its quantiles."""

import dataclasses
from collections.abc import Callable
from statistics import NormalDist
from typing import Self

import numpy as np

# Quantiles are stored at evenly spaced normal scores, which resolves the tails that replacement decisions depend on.
NORMAL_SCORES = np.linspace(-3.6, 3.6, 49)
LEVELS = np.array([NormalDist().cdf(score) for score in NORMAL_SCORES])
LEVEL_LOGITS = np.log(LEVELS / (1 - LEVELS)).astype(np.float32)
QUADRATURE_WEIGHTS = np.exp(-(NORMAL_SCORES**2) / 2) / np.exp(-(NORMAL_SCORES**2) / 2).sum()


@dataclasses.dataclass(frozen=True)
class Forecast:
    """A distribution of RUL, in cycles, for each row. A point forecast has a mean, and NaN for all else.

    Attributes:
        quantiles: Quantiles at `LEVELS`, shape [row_count, len(LEVELS)], or a point forecast, shape [row_count, 1].
        time_resolution: If positive, RUL is a multiple of it, and a continuity correction applies.
        cap: The distribution is that of min(RUL, cap).
    """

    quantiles: np.ndarray
    time_resolution: float = 0.0
    cap: float = np.inf

    @property
    def is_point(self) -> bool:
        """Whether each row has a single value and no distribution."""
        return self.quantiles.shape[1] == 1

    @property
    def weights(self) -> np.ndarray:
        """The probability mass of each column of `quantiles`."""
        return np.ones(1) if self.is_point else QUADRATURE_WEIGHTS

    def select_rows(self, row_indices: np.ndarray | slice) -> Self:
        """Returns the rows that a mask, an index array or a slice selects."""
        return dataclasses.replace(self, quantiles=self.quantiles[row_indices])

    def apply_cap(self, cap: float | None) -> Self:
        """Returns the distribution of min(RUL, cap), or this one if `cap` is None."""
        if cap is None:
            return self
        return dataclasses.replace(self, quantiles=np.minimum(self.quantiles, cap), cap=min(cap, self.cap))

    def mean(self) -> np.ndarray:
        """Returns the expected RUL, shape [row_count]."""
        return np.einsum("rq,q->r", self.quantiles, self.weights)

    def quantile(self, level: float) -> np.ndarray:
        """Returns the quantile at `level` in (0, 1), shape [row_count].

        To agree with `cdf`, it is moved away from the median to include the nearest multiple of `time_resolution`.
        """
        if self.is_point:
            return np.full(len(self.quantiles), np.nan)
        position = float(np.interp(NormalDist().inv_cdf(level), NORMAL_SCORES, np.arange(len(LEVELS))))
        lower_index = min(int(position), len(LEVELS) - 2)
        lower, upper = self.quantiles[:, lower_index : lower_index + 2].T.astype(float)
        rul = lower + (position - lower_index) * (upper - lower)
        if not self.time_resolution or level == 0.5:
            return rul
        step_count, fraction = np.divmod(rul / self.time_resolution, 1)
        # A ramp, unlike rounding, keeps the result continuous in `quantiles`.
        corrected_rul = self.time_resolution * (step_count + np.clip(2 * fraction - (level < 0.5), 0, 1))
        return np.where(rul < (1 - 1e-6) * self.cap, np.minimum(corrected_rul, self.cap), rul)

    def interval(self, coverage: float) -> tuple[np.ndarray, np.ndarray]:
        """Returns the bounds of the central prediction interval, each of shape [row_count]."""
        return self.quantile((1 - coverage) / 2), self.quantile((1 + coverage) / 2)

    def cdf(self, times: float | np.ndarray) -> np.ndarray:
        """Returns P(RUL <= time), shape [row_count], for one time or for `times` of shape [row_count]."""
        if self.is_point:
            return np.full(len(self.quantiles), np.nan)
        times = apply_continuity_correction(times, self.time_resolution)
        is_below = self.quantiles <= times.reshape(-1, 1).astype(np.result_type(self.quantiles, np.float32))
        below_counts = is_below.sum(axis=1, dtype=np.int8).astype(int)
        row_indices, upper_indices = np.arange(len(below_counts)), np.clip(below_counts, 1, len(LEVELS) - 1)
        lower, upper = self.quantiles[row_indices, upper_indices - 1], self.quantiles[row_indices, upper_indices]
        fraction = np.clip((times - lower) / np.maximum(upper - lower, 1e-9), 0, 1)
        probabilities = LEVELS[upper_indices - 1] + fraction * np.diff(LEVELS)[upper_indices - 1]
        return np.select([below_counts == 0, below_counts == len(LEVELS)], [0.0, 1.0], probabilities)

    def hazard(self, times: float | np.ndarray, interval: float) -> np.ndarray:
        """Computes the discrete hazard rate, P(RUL <= time + interval | RUL > time) / interval.

        Args:
            times: One time, or one for each row, shape [row_count].
            interval: A positive length of time. Use a multiple of `time_resolution`.

        Returns:
            Failures per cycle, shape [row_count]. Beyond the last quantile it has its maximum, 1 / `interval`.
        """
        if not interval > 0:
            raise ValueError(f"interval must be positive, got {interval}.")
        start_survival, end_survival = 1 - self.cdf(times), 1 - self.cdf(times + interval)
        return (1 - end_survival / np.where(start_survival > 0, start_survival, 1)) / interval


def apply_continuity_correction(times: float | np.ndarray, time_resolution: float) -> np.ndarray:
    """Moves each time to the midpoint of the multiples of `time_resolution` around it. A multiple moves up."""
    times = np.asarray(times, float)
    return (np.floor(times / time_resolution + 1e-6) + 0.5) * time_resolution if time_resolution else times


def interpolate_columns(values: np.ndarray, grid: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Interpolates each row of `values` [row_count, len(grid)] linearly at its `points` [row_count, point_count]."""
    positions = np.interp(points, grid, np.arange(len(grid)))
    lower_indices = np.minimum(positions.astype(int), len(grid) - 2)
    lower, upper = (np.take_along_axis(values, lower_indices + offset, axis=1) for offset in (0, 1))
    return lower + (positions - lower_indices) * (upper - lower)


def transform_log_quantiles(quantiles: np.ndarray, transform: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Applies `transform` to log(quantile / median) of positive `quantiles`, and rescales to preserve the mean."""
    ratios = np.exp(transform(np.log(quantiles / quantiles[:, [len(LEVELS) // 2]])))
    scales = Forecast(quantiles).mean() / Forecast(ratios).mean()
    return ratios * scales.astype(ratios.dtype)[:, None]


def add_log_normal_noise(quantiles: np.ndarray, log_std: np.ndarray, log_offset: float) -> np.ndarray:
    """Returns the quantiles after normal noise of `log_std` [row_count] in log(RUL + log_offset), at the same mean."""
    noisy_quantiles = transform_log_quantiles(
        np.maximum(quantiles, 0) + log_offset,
        lambda log_ratios: np.sign(NORMAL_SCORES) * np.hypot(log_ratios, log_std[:, None] * NORMAL_SCORES),
    )
    return np.maximum(noisy_quantiles - log_offset, 0)


def maximize_hazard(quantiles: np.ndarray, other_quantiles: np.ndarray) -> np.ndarray:
    """Returns the quantiles whose hazard rate is at each time the larger of the two. All have shape [len(LEVELS)]."""
    level_hazards, times = -np.log1p(-LEVELS), np.sort(np.r_[quantiles, other_quantiles])
    hazards = [np.interp(times, np.r_[0, values], np.r_[0, level_hazards]) for values in (quantiles, other_quantiles)]
    return np.interp(level_hazards, np.diff(hazards, prepend=0).max(axis=0).cumsum(), times)


def condition_on_survival(forecast: Forecast, elapsed_times: np.ndarray) -> np.ndarray:
    """Returns the quantiles of RUL - t given RUL > t, for t in `elapsed_times` [row_count]."""
    quantiles = forecast.quantiles
    if not forecast.is_point:
        elapsed_cdf = forecast.cdf(elapsed_times)[:, None]
        quantiles = interpolate_columns(quantiles, LEVELS, elapsed_cdf + (1 - elapsed_cdf) * LEVELS)
    return np.maximum(quantiles - elapsed_times[:, None], 0)
