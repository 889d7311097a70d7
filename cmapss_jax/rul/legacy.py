"""Adjustments that runs of formats 1 and 2 store. Training no longer fits them, so this code is for inference only."""

import dataclasses

import numpy as np

from cmapss_jax.rul.forecast import LEVEL_LOGITS, NORMAL_SCORES, Forecast


@dataclasses.dataclass(frozen=True)
class SeriesScaling:
    """A robust scaling of the sensor series before their features are computed. Arrays have shape [series_count]."""

    center: np.ndarray
    scale: np.ndarray
    lower_bounds: np.ndarray  # the training range, after scaling
    upper_bounds: np.ndarray
    arcsinh_scale: float  # larger scaled values are compressed

    def scale_series(self, series: np.ndarray) -> np.ndarray:
        """Scales, clips and compresses `series` [row_count, series_count]."""
        scaled = np.clip((series - self.center) / self.scale, self.lower_bounds, self.upper_bounds).astype(np.float32)
        return self.arcsinh_scale * np.arcsinh(scaled / self.arcsinh_scale)


@dataclasses.dataclass(frozen=True)
class IntervalWidening:
    """Heavier tails for the pooled distribution, and more dispersion beyond the training data."""

    tail_weight: float
    extrapolation_log_std: float  # of the part of a lifetime beyond the greatest observed age

    @property
    def level_logits(self) -> np.ndarray:
        """The logits of the levels at which the pooled distribution gives the quantiles of `LEVELS`."""
        return np.sinh(self.tail_weight * LEVEL_LOGITS) / self.tail_weight if self.tail_weight else LEVEL_LOGITS

    def widen_forecast(self, forecast: Forecast, times_to_max_age: np.ndarray) -> Forecast:
        """Multiplies the part of each quantile beyond `times_to_max_age` [row_count] by log-normal noise."""
        excess_times = np.maximum(forecast.quantiles - np.maximum(times_to_max_age, 0)[:, None], 0)
        relative_noise = np.expm1(self.extrapolation_log_std * NORMAL_SCORES - self.extrapolation_log_std**2 / 2)
        return Forecast((forecast.quantiles + excess_times * relative_noise).astype(forecast.quantiles.dtype))
