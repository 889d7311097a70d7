"""The observation model: what the records state about the RUL at each row, and its likelihood.

A target is conditional on survival to its row, which accounts for delayed entry. It is exact, right-censored at the
end of the unit's observation window (which may follow its last reading), or interval-censored between two inspections.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from cmapss_jax.data.fleet import Fleet
from cmapss_jax.preprocess.labels import compute_residual_times, subsample_indices

_NEAR_FAILURE_STEP_COUNT = 2.5
_MAX_LOG_RATIO = -1e-18


@dataclasses.dataclass(frozen=True)
class SurvivalTargets:
    """One target for each example. Every array has shape [example_count]."""

    row_indices: np.ndarray
    weights: np.ndarray  # inverse sampling probabilities, normalized to a mean of 1
    residual_times: np.ndarray  # time from the row to failure or censoring, imputed if it is interval-censored
    event_observed: np.ndarray  # True where `residual_times` ends in a failure
    unit_indices: np.ndarray
    # An interval-censored RUL lies in (lower, upper]. Otherwise both equal `residual_times`, which is their default.
    lower_times: np.ndarray = None  # ty: ignore[invalid-assignment]
    upper_times: np.ndarray = None  # ty: ignore[invalid-assignment]

    def __post_init__(self) -> None:
        for name in ("lower_times", "upper_times"):
            if getattr(self, name) is None:
                object.__setattr__(self, name, self.residual_times)

    @property
    def is_interval_censored(self) -> np.ndarray:
        """True where the failure is known only to lie between `lower_times` and `upper_times`."""
        return self.lower_times < self.upper_times

    @property
    def failure_count(self) -> int:
        """The number of failed units. Rows of a unit are correlated, so this is the effective sample size."""
        return len(np.unique(self.unit_indices[self.event_observed]))

    def select_rows(self, selection: np.ndarray) -> Self:
        """Returns the examples that a mask or an index array selects."""
        return type(self)(*(array[selection] for array in vars(self).values()))

    def subsample_rows(self, max_count: int, time_step: float) -> tuple[Self, np.ndarray]:
        """Returns up to `max_count` evenly spaced examples, reweighted, and their indices.

        The strata are the last rows before a failure, which inform short horizons, the other rows of failed units,
        and censored rows. They share `max_count` in the ratio 1:4:4, and what one leaves goes to the larger ones.
        """
        is_near_failure = self.event_observed & (self.residual_times <= _NEAR_FAILURE_STEP_COUNT * time_step)
        strata = [(is_near_failure, 1), (self.event_observed & ~is_near_failure, 4), (~self.event_observed, 4)]
        weights, remaining_count, remaining_weight = np.zeros(len(self.weights)), max_count, 9
        for mask, stratum_weight in sorted(strata, key=lambda stratum: stratum[0].sum() / stratum[1]):
            indices = np.flatnonzero(mask)
            sample_count = min(len(indices), max(remaining_count * stratum_weight // remaining_weight, 1))
            sampled_indices = indices[subsample_indices(len(indices), sample_count)]
            weights[sampled_indices] = self.weights[sampled_indices] * len(indices) / max(sample_count, 1)
            remaining_count, remaining_weight = remaining_count - sample_count, remaining_weight - stratum_weight
        indices = np.flatnonzero(weights)
        sample = dataclasses.replace(self.select_rows(indices), weights=weights[indices] / weights[indices].mean())
        return sample, indices

    def concatenate(self, other: Self) -> Self:
        """Returns these examples followed by those of `other`."""
        return type(self)(*map(np.concatenate, zip(vars(self).values(), vars(other).values())))


def make_survival_targets(fleet: Fleet, row_indices: np.ndarray, weights: np.ndarray | None = None) -> SurvivalTargets:
    """Returns the targets at `row_indices`, with the sampling `weights` (default: 1) normalized."""
    unit_indices = fleet.unit_index[row_indices]
    weights = np.ones(len(row_indices)) if weights is None else weights / weights.mean()
    residual_times = compute_residual_times(fleet)[row_indices]
    event_observed = fleet.event_observed[unit_indices]
    upper_times = fleet.durations[unit_indices] - fleet.cycles[row_indices]
    lower_times = np.maximum(upper_times - fleet.failure_interval[unit_indices] * event_observed, 0)
    return SurvivalTargets(row_indices, weights, residual_times, event_observed, unit_indices, lower_times, upper_times)


def make_lifetime_targets(fleet: Fleet, entry_ages: np.ndarray) -> SurvivalTargets:
    """Returns one target for each unit, with times measured from its age in `entry_ages` [unit_count]."""
    targets, offsets = make_survival_targets(fleet, fleet.first_rows), fleet.cycles[fleet.first_rows] - entry_ages
    times = {name: getattr(targets, name) + offsets for name in ("residual_times", "lower_times", "upper_times")}
    return dataclasses.replace(targets, **times)


def sample_survival_targets(fleet: Fleet, max_count: int) -> SurvivalTargets:
    """Samples up to `max_count` rows of `fleet`, as `SurvivalTargets.subsample_rows` does."""
    targets = make_survival_targets(fleet, np.arange(len(fleet.cycles)))
    return targets.subsample_rows(max_count, fleet.cycle_step)[0]


def compute_log_likelihood[Array: Any](
    log_survival: Callable[[Array], Array],
    log_density: Callable[[Array], Array],
    upper_times: Array,
    event_observed: Array,
    lower_times: Array | None = None,
) -> Array:
    """Computes each target's log likelihood, in NumPy or JAX.

    It is log f(upper) for an exact failure, log S(upper) if right-censored, and log(S(lower) - S(upper)) if
    interval-censored.

    Args:
        log_survival: Maps times [example_count] to log S, shape [..., example_count].
        log_density: Maps times [example_count] to log f, with the same shape.
        upper_times: Those of `SurvivalTargets`, under any increasing transformation that the two functions expect.
        event_observed: True for a failure, shape [example_count].
        lower_times: Transformed like `upper_times`, or None if no target is interval-censored.

    Returns:
        Shape [..., example_count].
    """
    xp, upper = upper_times.__array_namespace__(), log_survival(upper_times)
    log_likelihoods = xp.where(event_observed, log_density(upper_times), upper)
    if lower_times is None:
        return log_likelihoods
    lower, is_interval = log_survival(lower_times), lower_times < upper_times
    # The bound keeps the value and the gradient finite where the interval is empty or its probability underflows.
    log_ratios = xp.where((upper - lower).real < _MAX_LOG_RATIO, upper - lower, _MAX_LOG_RATIO)
    return xp.where(is_interval, lower + xp.log(-xp.expm1(log_ratios)), log_likelihoods)
