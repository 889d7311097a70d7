"""A recalibrated linear pool of predictive distributions, whose parameters depend on the horizon."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from cmapss_jax.rul.forecast import LEVEL_LOGITS, LEVELS, Forecast, apply_continuity_correction
from cmapss_jax.rul.lifetimes import WeibullBaseline
from cmapss_jax.rul.scoring_rule import CensoredScoringRule
from cmapss_jax.training.devices import get_compiler_options, map_blocks

type ComponentPrediction = Forecast | np.ndarray  # quantiles, or a CDF [row_count, time_count] on the pool's times

MAX_RUL_MULTIPLIER = 5  # times the greatest observed age
_TIME_COUNT = 96
_MIN_PROBABILITY = 1e-6
_PROBABILITY_FLOOR = 1e-4
_OPTIMIZER_OPTIONS = {"maxiter": 30, "ftol": 1e-5}
_MAX_LOGIT = 12.0  # below logit(1 - _MIN_PROBABILITY)
# Pruning saves inference time. A component needs this weight, or twice as much at some horizon. A dominant component
# that predicts quantiles, and so needs no grid, is used alone unless the pool has this relative Brier gain.
_MIN_WEIGHT, _DOMINANT_WEIGHT, _MIN_BRIER_GAIN = 0.1, 0.7, 0.02
# Penalties toward the prior weights, a slope of 1 and an intercept of 0, on the scale of the scoring rule's loss.
_WEIGHT_PENALTY, _SLOPE_PENALTY, _INTERCEPT_PENALTY = 5.0, 5.0, 20.0
_HORIZON_PENALTY = 3.0  # toward the parameters that all horizons share


@dataclasses.dataclass(frozen=True)
class CalibratedLinearPool:
    """A mixture F of component CDFs, recalibrated to G: logit G(t) = slope(t) * logit F(t) + intercept(t).

    The arrays have one value for each of `times`, or a single value that applies at all times.
    """

    times: np.ndarray  # [time_count] the RUL grid of the CDFs
    horizon_weights: dict[str, np.ndarray]  # by component; a component that is absent is not evaluated
    calibration_slopes: np.ndarray
    calibration_intercepts: np.ndarray

    @property
    def weights(self) -> dict[str, float]:
        """The weight of each component, averaged over `times`."""
        return {name: float(weights.mean()) for name, weights in self.horizon_weights.items()}

    def combine_predictions(
        self, predictions: Mapping[str, ComponentPrediction], level_logits: np.ndarray = LEVEL_LOGITS
    ) -> Forecast:
        """Returns the pooled quantiles at `level_logits`, from a prediction for each component in `weights`."""
        slopes, intercepts = np.float32([self.calibration_slopes, self.calibration_intercepts])
        first_prediction = predictions[next(iter(self.horizon_weights))]
        if len(self.horizon_weights) == len(slopes) == 1 and isinstance(first_prediction, Forecast):
            return _resample_quantiles(first_prediction, (level_logits - intercepts) / slopes)
        mixture_cdf = sum(
            weights.astype(np.float32) * evaluate_cdf_on_grid(predictions[name], self.times)
            for name, weights in self.horizon_weights.items()
        )
        # Parameters that vary with the horizon could otherwise make the CDF decrease.
        logits = np.maximum.accumulate(slopes * _compute_logits(np.asarray(mixture_cdf)) + intercepts, axis=1)
        bounds = intercepts[0] - _MAX_LOGIT * slopes[0], intercepts[-1] + _MAX_LOGIT * slopes[-1]
        return Forecast(_interpolate_rows(logits, self.times, np.clip(level_logits, *bounds)))


def fit_linear_pool(
    predictions: Mapping[str, ComponentPrediction],
    prior_weights: Mapping[str, float],
    times: np.ndarray,
    scoring_rule: CensoredScoringRule,
) -> CalibratedLinearPool:
    """Fits the weights and the recalibration for all horizons and then for each, and prunes weak components.

    Args:
        predictions: Each component's out-of-fold prediction at the rows of `scoring_rule.targets`.
        prior_weights: The weights toward which the fit is shrunk. They dominate where failures are few.
        times: The grid of `make_time_grid`, shape [time_count].
        scoring_rule: The loss to minimize.

    Returns:
        The pool of the components that survive pruning.
    """
    names = np.array(list(predictions))
    grid_cdfs = (evaluate_cdf_on_grid(prediction, times) for prediction in predictions.values())
    cdfs = np.stack([scoring_rule.interpolate_cdf(cdf, times) for cdf in grid_cdfs], axis=-1).astype(float)
    prior = np.array([prior_weights[name] for name in names], float)

    params = _fit_shared_params(cdfs, prior, scoring_rule)
    horizon_params = _fit_horizon_params(cdfs, params, scoring_rule)
    weights = _compute_weights(params)
    is_kept = (weights >= _MIN_WEIGHT) | (_compute_weights(horizon_params).max(axis=0) >= 2 * _MIN_WEIGHT)
    if not is_kept.all():
        names, cdfs, prior = names[is_kept], cdfs[..., is_kept], prior[is_kept]
        params = _fit_shared_params(cdfs, prior, scoring_rule)
        horizon_params, weights = _fit_horizon_params(cdfs, params, scoring_rule), _compute_weights(params)

    top = [weights.argmax()]
    if weights.max() >= _DOMINANT_WEIGHT and isinstance(predictions[names[top].item()], Forecast):
        top_params = _fit_shared_params(cdfs[..., top], prior[top], scoring_rule)
        top_cdf = _pool_cdfs(cdfs[..., top], top_params)
        if scoring_rule.compute_brier_ratio(top_cdf, _pool_cdfs(cdfs, params)) <= 1 + _MIN_BRIER_GAIN:
            return _make_pool(times, names[top], top_params[None])
    time_params = np.transpose([np.interp(times, scoring_rule.horizons, column) for column in horizon_params.T])
    return _make_pool(times, names, time_params)


def make_time_grid(lifetimes: WeibullBaseline, mean_rul: float, time_step: float) -> np.ndarray:
    """Returns times from 0 to the greatest RUL, linear near 0 and then geometric, between the possible RULs."""
    log_offset, resolution = min(0.1 * max(mean_rul, time_step), 10 * time_step), lifetimes.spans.time_resolution
    max_rul = MAX_RUL_MULTIPLIER * lifetimes.max_observed_age
    times = log_offset * np.expm1(np.linspace(0, np.log1p(max_rul / log_offset), _TIME_COUNT))
    min_times = resolution * np.arange(_TIME_COUNT - 1)
    return np.r_[0, np.maximum.accumulate(apply_continuity_correction(times[1:], resolution) - min_times) + min_times]


def evaluate_cdf_on_grid(prediction: ComponentPrediction, times: np.ndarray) -> np.ndarray:
    """Returns the CDF of `prediction` at `times`, shape [row_count, time_count]."""
    if not isinstance(prediction, Forecast):
        return prediction
    return 1 / (1 + np.exp(-_interpolate_rows(prediction.quantiles, LEVEL_LOGITS, times)))


def _fit_shared_params(cdfs: np.ndarray, prior_weights: np.ndarray, scoring_rule: CensoredScoringRule) -> np.ndarray:
    """Returns the log slope, intercept and weight logits for `cdfs` [*scoring_rule.times.shape, component_count]."""
    from scipy.optimize import minimize

    prior_weights = prior_weights / prior_weights.sum()

    def compute_penalized_loss(params: np.ndarray) -> float:
        penalty = _SLOPE_PENALTY * params[0] ** 2 + _INTERCEPT_PENALTY * params[1] ** 2
        log_prior = _WEIGHT_PENALTY * prior_weights @ np.log(_compute_weights(params))
        return scoring_rule.compute_loss(_pool_cdfs(cdfs, params)) + penalty - log_prior

    initial_params = np.r_[0, 0, np.log(prior_weights)]
    return minimize(compute_penalized_loss, initial_params, method="L-BFGS-B", options=_OPTIMIZER_OPTIONS).x


def _fit_horizon_params(cdfs: np.ndarray, shared_params: np.ndarray, scoring_rule: CensoredScoringRule) -> np.ndarray:
    """Returns a row like `shared_params` for each horizon, which minimizes the log loss of failure within it."""
    from scipy.optimize import minimize
    from scipy.special import expit

    shared_weights = _compute_weights(shared_params)

    def compute_loss_and_gradient(
        params: np.ndarray, cdfs: np.ndarray, labels: np.ndarray, row_weights: np.ndarray
    ) -> tuple[float, np.ndarray]:
        weights, slope, offsets = _compute_weights(params), np.exp(params[0]), (params - shared_params)[:2]
        # Unlike clipping, the floor keeps the loss smooth.
        mixture = cdfs @ weights * (1 - 2 * _PROBABILITY_FLOOR) + _PROBABILITY_FLOOR
        scaled_logits = slope * _compute_logits(mixture)
        logits = scaled_logits + params[1]
        loss = row_weights @ (np.logaddexp(0, logits) - labels * logits)
        residuals = row_weights * (expit(logits) - labels)
        mixture_gradient = (slope * residuals / (mixture * (1 - mixture))) @ cdfs
        weight_gradient = weights * (mixture_gradient - weights @ mixture_gradient)
        gradient = np.r_[residuals @ scaled_logits, residuals.sum(), weight_gradient]
        penalty = offsets @ offsets - shared_weights @ np.log(weights)
        penalty_gradient = np.r_[2 * offsets, weights - shared_weights]
        return loss + _HORIZON_PENALTY * penalty, gradient + _HORIZON_PENALTY * penalty_gradient

    horizon_data = zip(cdfs.swapaxes(0, 1).copy(), scoring_rule.labels.T, scoring_rule.compute_effective_weights().T)
    fit = functools.partial(minimize, method="L-BFGS-B", jac=True, options=_OPTIMIZER_OPTIONS)
    return np.array([fit(compute_loss_and_gradient, shared_params, data).x for data in horizon_data])


def _make_pool(times: np.ndarray, names: np.ndarray, params: np.ndarray) -> CalibratedLinearPool:
    weights = dict(zip(names.tolist(), _compute_weights(params).T.copy()))
    return CalibratedLinearPool(times, weights, np.exp(params[:, 0]), params[:, 1].copy())


def _pool_cdfs(cdfs: np.ndarray, params: np.ndarray) -> np.ndarray:
    from scipy.special import expit

    return expit(np.exp(params[0]) * _compute_logits(cdfs @ _compute_weights(params)) + params[1])


def _compute_weights(params: np.ndarray) -> np.ndarray:
    from scipy.special import softmax

    return softmax(params[..., 2:], axis=-1)


def _compute_logits(probabilities: np.ndarray) -> np.ndarray:
    probabilities = np.clip(probabilities, _MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    return np.log(probabilities / (1 - probabilities))


def _resample_quantiles(forecast: Forecast, logits: np.ndarray) -> Forecast:
    """Returns the quantiles at the levels with these `logits`, extrapolating the tails linearly."""
    lower_indices = np.clip(np.searchsorted(LEVEL_LOGITS, logits, side="right") - 1, 0, len(LEVELS) - 2)
    offsets = np.clip(logits, -_MAX_LOGIT, _MAX_LOGIT) - LEVEL_LOGITS[lower_indices]
    fractions = offsets / np.diff(LEVEL_LOGITS)[lower_indices]
    lower, upper = forecast.quantiles.take(lower_indices, axis=1), forecast.quantiles.take(lower_indices + 1, axis=1)
    return Forecast(np.maximum(lower + fractions * (upper - lower), 0))


def _interpolate_rows(knots: np.ndarray, values: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Computes `np.interp(points, row, values)` for each increasing row of `knots`, shape [row_count, point_count]."""
    shared = values.astype(np.float32), points.astype(np.float32)
    gather = functools.partial(np.ascontiguousarray(knots, np.float32).take, axis=0)
    return map_blocks(_compile_interpolation(), shared, gather, np.arange(len(knots)), block_size=1024)


@functools.cache
def _compile_interpolation() -> Callable[..., jax.Array]:
    def interpolate_block(
        shared: tuple[Float[Array, " knots"], Float[Array, " points"]], knots: Float[Array, "rows knots"]
    ) -> Float[Array, "rows points"]:
        values, points = shared
        chex.assert_shape(knots, (None, len(values)))
        slopes = 1 / jnp.maximum(jnp.diff(knots), 1e-12)

        # A sum of ramps needs no search, so it vectorizes.
        def add_ramp(total: jax.Array, ramp: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
            upper_knots, slope, increment = ramp
            return total + increment * jnp.clip(1 + (points[:, None] - upper_knots) * slope, 0, 1), None

        initial_total = jnp.full((len(points), len(knots)), values[0])
        return jax.lax.scan(add_ramp, initial_total, (knots.T[1:], slopes.T, jnp.diff(values)), unroll=8)[0].T

    return jax.jit(interpolate_block, compiler_options=get_compiler_options(single_threaded=True))
