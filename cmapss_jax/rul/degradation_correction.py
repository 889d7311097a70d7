"""The `wear` model's correction for a misspecified degradation law."""

import dataclasses

import numpy as np

from cmapss_jax.rul.calibration import OutOfFoldData
from cmapss_jax.rul.forecast import LEVELS, Forecast, transform_log_quantiles
from cmapss_jax.rul.lifetimes import WeibullBaseline

_DISPERSION_MULTIPLIERS = (0.8, 0.9, 1.0, 1.1, 1.2, 1.35, 1.5, 1.75, 2.0, 2.5, 3.0)
_BASELINE_WEIGHTS = (0.0, 0.1, 0.2, 0.35, 0.5, 0.7, 0.9)


@dataclasses.dataclass(frozen=True)
class DegradationCorrection:
    """Corrects a misspecified degradation model: shrinkage toward the Weibull baseline, then a change of dispersion."""

    baseline_weight: float
    dispersion_multiplier: float  # of log(RUL + log_offset); the mean is preserved
    log_offset: float

    def correct_forecast(self, forecast: Forecast, shrinkage_target: Forecast) -> Forecast:
        """Returns the corrected `forecast`, given `compute_shrinkage_target` at the same rows."""
        quantiles = forecast.quantiles
        if self.baseline_weight:
            # Weighting by precision too keeps the baseline from diluting a sharp forecast near failure.
            forecast_variance = self.baseline_weight * (np.ptp(forecast.interval(0.8), axis=0) + 1e-9) ** 2
            target_variance = (1 - self.baseline_weight) * (np.ptp(shrinkage_target.interval(0.8), axis=0) + 1e-9) ** 2
            shrinkage = (forecast_variance / (forecast_variance + target_variance)).astype(quantiles.dtype)
            quantiles = quantiles + shrinkage[:, None] * (shrinkage_target.quantiles - quantiles)
        if self.dispersion_multiplier != 1:
            log_offset, multiplier = np.float32(self.log_offset), np.float32(self.dispersion_multiplier)
            shifted = np.maximum(quantiles + log_offset, log_offset / 100)
            quantiles = transform_log_quantiles(shifted, lambda logs: np.minimum(multiplier * logs, 20)) - log_offset
        return Forecast(np.maximum(quantiles, 0))

    def correct_at_ages(self, forecast: Forecast, lifetimes: WeibullBaseline, ages: np.ndarray) -> Forecast:
        """Returns the corrected `forecast` at `ages` [row_count]. The target is computed only if it has weight."""
        shrinkage_target = compute_shrinkage_target(lifetimes, ages) if self.baseline_weight else forecast
        return self.correct_forecast(forecast, shrinkage_target)


def fit_degradation_correction(
    forecast: Forecast, out_of_fold: OutOfFoldData
) -> tuple[DegradationCorrection, Forecast]:
    """Returns the correction that minimizes the loss of an out-of-fold `forecast`, and the corrected `forecast`."""
    shrinkage_target = Forecast(out_of_fold.predict_baselines(lambda *args: compute_shrinkage_target(*args).quantiles))

    def compute_loss(correction: DegradationCorrection) -> float:
        corrected_forecast = correction.correct_forecast(forecast, shrinkage_target)
        return out_of_fold.scoring_rule.compute_loss(out_of_fold.scoring_rule.evaluate_cdf(corrected_forecast))

    correction = DegradationCorrection(0.0, 1.0, 0.1 * out_of_fold.lifetimes.spans.typical_life)
    dispersion_grid = "dispersion_multiplier", _DISPERSION_MULTIPLIERS
    for field, values in (dispersion_grid, ("baseline_weight", _BASELINE_WEIGHTS), dispersion_grid):
        correction = min((dataclasses.replace(correction, **{field: value}) for value in values), key=compute_loss)
    return correction, correction.correct_forecast(forecast, shrinkage_target)


def compute_shrinkage_target(lifetimes: WeibullBaseline, ages: np.ndarray) -> Forecast:
    """Returns the quantiles toward which `DegradationCorrection` shrinks a forecast at each of `ages` [row_count].

    They are those of `lifetimes` with the constant-hazard tail starting beyond the last of `LEVELS`. A saved
    `baseline_weight` is fitted to this target, so the target is part of the run format.
    """
    max_age = lifetimes.max_observed_age
    cumulative_hazard = (max_age / lifetimes.scale) ** lifetimes.shape - np.log1p(-LEVELS[-1])
    tail_start = float(lifetimes.scale * cumulative_hazard ** (1 / lifetimes.shape))
    return dataclasses.replace(lifetimes, max_observed_age=tail_start).predict_distribution(np.minimum(ages, max_age))
