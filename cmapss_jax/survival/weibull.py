"""The Weibull lifetime distribution, and Weibull regression (an accelerated failure time model) under censoring."""

import dataclasses
from statistics import NormalDist

import numpy as np

from cmapss_jax.survival.targets import SurvivalTargets, compute_log_likelihood

_MIN_AGE = 1e-300  # keeps the logarithm of age 0 finite
_MAX_LOG_HAZARD = 100.0
_COMPLEX_STEP = 1e-30
_HESSIAN_STEP = 1e-5
_MAX_ITERATION_COUNT = 200
_LOSS_TOLERANCE = 1e-13
# Normal priors that keep the estimate finite where the likelihood has no maximum, as for a level without failures.
_PARAMETER_PRIOR_STD = 100.0
_COEFFICIENT_PRIOR_STD = 10.0  # for one standard deviation of a covariate


@dataclasses.dataclass(frozen=True)
class WeibullDistribution:
    """A Weibull distribution whose hazard is constant beyond the greatest observed age.

    The data support no trend in the hazard past that age. With h(t) = (shape / scale) (t / scale)^(shape - 1)
    the hazard is h(min(t, max_observed_age)), and with H its integral

        P(RUL <= t | age) = 1 - exp(H(age) - H(age + t)).
    """

    shape: float
    scale: float
    max_observed_age: float

    @property
    def median(self) -> float:
        """The median lifetime."""
        return float(self.invert_cumulative_hazard(np.log(2)))

    def compute_cumulative_hazard(self, ages: np.ndarray) -> np.ndarray:
        """Returns H(age) = -log P(lifetime > age), with the shape of `ages`."""
        observed_ages = np.minimum(ages, self.max_observed_age)
        return (observed_ages / self.scale) ** self.shape + self._tail_hazard * (ages - observed_ages)

    def invert_cumulative_hazard(self, cumulative_hazards: np.ndarray | float) -> np.ndarray:
        """Returns the ages at which H equals `cumulative_hazards`, with the same shape."""
        observed = np.minimum(cumulative_hazards, (self.max_observed_age / self.scale) ** self.shape)
        return self.scale * observed ** (1 / self.shape) + (cumulative_hazards - observed) / self._tail_hazard

    def predict_cdf(self, ages: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Returns P(RUL <= time | age), shape [row_count, time_count], for `ages` [row_count] and `times`."""
        distinct_ages, inverse_indices = self._deduplicate_ages(ages)
        hazards = self.compute_cumulative_hazard(distinct_ages + times) - self.compute_cumulative_hazard(distinct_ages)
        return -np.expm1(-hazards).astype(np.float32)[inverse_indices]

    def predict_quantiles(self, ages: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """Returns the inverse of `predict_cdf`, shape [row_count, level_count], for `ages` [row_count] and `levels`."""
        distinct_ages, inverse_indices = self._deduplicate_ages(ages)
        lifetimes = self.invert_cumulative_hazard(self.compute_cumulative_hazard(distinct_ages) - np.log1p(-levels))
        return np.maximum(lifetimes - distinct_ages, 0).astype(np.float32)[inverse_indices]

    def _deduplicate_ages(self, ages: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the distinct ages as a column, and each row's index into it. The tail is memoryless, so it is one."""
        distinct_ages, inverse_indices = np.unique(np.clip(ages, 0, self.max_observed_age), return_inverse=True)
        return distinct_ages[:, None], inverse_indices

    @property
    def _tail_hazard(self) -> float:
        return self.shape / self.scale * (self.max_observed_age / self.scale) ** (self.shape - 1)


@dataclasses.dataclass(frozen=True)
class WeibullRegression:
    """S(t | x) = exp(-(t / scale(x))^shape), where log scale(x) = intercept + coefficients . x.

    Attributes:
        parameters: The log shape, the intercept and the coefficients, shape [covariate_count + 2].
        covariance: Their covariance, the inverse of the observed information.
    """

    parameters: np.ndarray
    covariance: np.ndarray

    @property
    def shape(self) -> float:
        """The shape parameter: the hazard rises with age if it exceeds 1."""
        return float(np.exp(self.parameters[0]))

    def predict_scales(self, covariates: np.ndarray) -> np.ndarray:
        """Returns the scale, shape [row_count], for `covariates` [row_count, covariate_count]."""
        return np.exp(np.clip(self.parameters[1] + (covariates * self.parameters[2:]).sum(axis=1), -60, 60))

    def predict_quantiles(self, covariates: np.ndarray, ages: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """Returns quantiles of RUL given survival to `ages` [row_count], shape [row_count, level_count]."""
        log_scales, log_ages = np.log(self.predict_scales(covariates))[:, None], np.log(np.maximum(ages, _MIN_AGE))
        log_hazards = np.logaddexp(self.shape * (log_ages[:, None] - log_scales), np.log(-np.log1p(-levels)))
        return np.maximum(np.exp(np.minimum(log_scales + log_hazards / self.shape, 60)) - ages[:, None], 0)

    def estimate_parameter(self, index: int, confidence: float) -> np.ndarray:
        """Returns exp(parameters[index]) and the bounds of its Wald interval, shape [3]."""
        return self._exponentiate_interval(self.parameters[index], np.eye(len(self.parameters))[index], confidence)

    def estimate_life(self, covariates: np.ndarray, failed_fraction: float, confidence: float) -> np.ndarray:
        """Returns the age by which `failed_fraction` of units with `covariates` [covariate_count] fail.

        The result has shape [3]: the estimate, and the bounds of its interval by the delta method on the log scale.
        """
        offset = np.log(-np.log1p(-failed_fraction)) / self.shape
        gradient = np.r_[-offset, 1, covariates]
        return self._exponentiate_interval(gradient[1:] @ self.parameters[1:] + offset, gradient, confidence)

    def _exponentiate_interval(self, log_value: float, gradient: np.ndarray, confidence: float) -> np.ndarray:
        margin = NormalDist().inv_cdf((1 + confidence) / 2) * np.sqrt(gradient @ self.covariance @ gradient)
        with np.errstate(over="ignore"):
            return np.exp(log_value + margin * np.array([0, -1, 1]))


def fit_weibull_regression(
    targets: SurvivalTargets, ages: np.ndarray, covariates: np.ndarray, penalty: float = 0.0
) -> WeibullRegression:
    """Fits the regression by Newton's method with a line search.

    Args:
        targets: One target for each unit. A failure at age 0 counts as one before the least positive age.
        ages: The entry age, from which each target's times are measured, shape [unit_count].
        covariates: Finite values with a mean near 0, shape [unit_count, covariate_count].
        penalty: Precision of a normal prior on each covariate's log hazard ratio per standard deviation.

    Returns:
        The estimate and its covariance.
    """
    rows = np.c_[ages, ages + targets.lower_times, ages + targets.upper_times, targets.event_observed, covariates]
    rows, inverse_indices = np.unique(rows, axis=0, return_inverse=True)
    weights, event_observed = np.bincount(inverse_indices, targets.weights), rows[:, 3] > 0
    rows[event_observed & (rows[:, 2] == 0), 2] = rows[:, 2].min(where=rows[:, 2] > 0, initial=rows[:, 2].max() or 1)
    log_entry, log_lower, log_upper = np.log(np.maximum(rows[:, :3], _MIN_AGE)).T
    stds = np.where(covariates.std(axis=0) > 0, covariates.std(axis=0), 1)
    design = np.c_[np.ones(len(rows)), rows[:, 4:] / stds]
    exposure_per_failure = weights @ (rows[:, 2] - rows[:, 0]) / max(weights @ event_observed, 0.5)
    initial = np.r_[0, np.log(exposure_per_failure or 1), np.zeros(len(stds))]
    precisions = np.r_[[_PARAMETER_PRIOR_STD] * 2, [_COEFFICIENT_PRIOR_STD] * len(stds)] ** -2.0

    def compute_log_likelihoods(log_shape: complex, log_scales: np.ndarray) -> np.ndarray:
        def compute_log_hazard(log_ages: np.ndarray) -> np.ndarray:
            log_hazards = np.exp(log_shape) * (log_ages - log_scales)
            return np.where(log_hazards.real < _MAX_LOG_HAZARD, log_hazards, _MAX_LOG_HAZARD)

        def log_survival(log_ages: np.ndarray) -> np.ndarray:
            return np.exp(compute_log_hazard(log_entry)) - np.exp(compute_log_hazard(log_ages))

        def log_density(log_ages: np.ndarray) -> np.ndarray:
            return log_shape + compute_log_hazard(log_ages) - log_ages + log_survival(log_ages)

        return weights * compute_log_likelihood(log_survival, log_density, log_upper, event_observed, log_lower)

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        """Differentiates by the complex step, which is exact to rounding (Squire and Trapp 1998)."""
        log_shape, log_scales, deviations = parameters[0], design @ parameters[1:], parameters - initial
        by_shape = compute_log_likelihoods(log_shape + _COMPLEX_STEP * 1j, log_scales)
        by_scale = compute_log_likelihoods(log_shape, log_scales + _COMPLEX_STEP * 1j)
        gradient = np.r_[by_shape.imag.sum(), by_scale.imag @ design] / _COMPLEX_STEP
        ridge_gradient = penalty * np.exp(2 * log_shape) * np.r_[parameters[2:] @ parameters[2:], 0, parameters[2:]]
        loss = (precisions @ deviations**2 + ridge_gradient[0]) / 2 - by_shape.real.sum()
        return loss, precisions * deviations + ridge_gradient - gradient

    def compute_hessian(parameters: np.ndarray) -> np.ndarray:
        """Differences each row's derivatives, which depend on the parameters only through its shape and its scale."""
        log_shape, log_scales = parameters[0], design @ parameters[1:]
        scale_step = _HESSIAN_STEP / max(np.exp(log_shape), 1)

        def differentiate(imaginary: np.ndarray, real: np.ndarray) -> np.ndarray:
            steps = (_COMPLEX_STEP * 1j * imaginary + sign * real for sign in (1, -1))
            upper, lower = (compute_log_likelihoods(log_shape + step[0], log_scales + step[1]).imag for step in steps)
            return (lower - upper) / (2 * _COMPLEX_STEP * real.sum())

        along_shape, along_scale = np.eye(2)
        hessian = np.diag(precisions)
        hessian[0, 0] += differentiate(along_shape, _HESSIAN_STEP * along_shape).sum()
        hessian[0, 1:] = hessian[1:, 0] = differentiate(along_scale, _HESSIAN_STEP * along_shape) @ design
        hessian[1:, 1:] += design.T * differentiate(along_scale, scale_step * along_scale) @ design
        ridge = np.diag(np.r_[2 * parameters[2:] @ parameters[2:], 0, np.ones(len(stds))])
        ridge[0, 2:] = ridge[2:, 0] = 2 * parameters[2:]
        return hessian + penalty * np.exp(2 * log_shape) * ridge

    def invert_hessian(parameters: np.ndarray) -> np.ndarray:
        curvatures, directions = np.linalg.eigh(compute_hessian(parameters))
        return directions / np.maximum(np.abs(curvatures), precisions.min()) @ directions.T

    solution, (loss, gradient) = initial, compute_loss_and_gradient(initial)
    for _ in range(_MAX_ITERATION_COUNT):
        step = -invert_hessian(solution) @ gradient
        if -step @ gradient < _LOSS_TOLERANCE * max(abs(loss), 1):
            break
        step /= max(np.abs(step).max(), 1)
        while (trial := compute_loss_and_gradient(solution + step))[0] > loss and np.abs(step).max() > 1e-12:
            step /= 2
        solution, (loss, gradient) = solution + step, trial
    covariance = invert_hessian(solution)
    divisors = np.r_[1, 1, stds]
    return WeibullRegression(solution / divisors, covariance / np.outer(divisors, divisors))
