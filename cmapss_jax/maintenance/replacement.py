"""Replacement policies: rules that turn a unit's age and RUL distribution into a time to preventive replacement."""

import abc
import dataclasses

import numpy as np

from cmapss_jax.maintenance.replay import TIME_TOLERANCE
from cmapss_jax.rul.forecast import LEVELS, NORMAL_SCORES, QUADRATURE_WEIGHTS, Forecast, interpolate_columns

REPLACE_NOW, REPLACE_LATER, AWAIT_WARNING = "replace now", "replace later", "wait for a warning"
RUN_TO_FAILURE, KEEP_SCHEDULE = "run to failure", "keep the current schedule"
_UNUSED_LIFE_LEVEL = 0.8
_EARLY_DATE_FRACTION = 0.25  # of the median RUL; an earlier date may give up only half of `max_unused_life`


@dataclasses.dataclass(frozen=True)
class Policy(abc.ABC):
    """A replacement policy with an opportunity now and after every `decision_interval`."""

    decision_interval: float

    @abc.abstractmethod
    def compute_replacement_times(self, forecast: Forecast, ages: np.ndarray) -> np.ndarray:
        """Computes `replace_in` for rows with these forecasts and `ages` [row_count].

        Returns:
            Multiples of `decision_interval`, shape [row_count]. Infinity means that no replacement is planned.
        """

    @property
    def unplanned_advice(self) -> str:
        """The advice for a unit with no planned replacement."""
        return RUN_TO_FAILURE

    def disable_waiting(self) -> "Policy":
        """Returns the policy for a unit whose faulty or stale sensors may give no warning."""
        return self

    def format_advice(self, replacement_times: np.ndarray) -> np.ndarray:
        """Returns the advice in words for each of `replacement_times` [row_count], or an empty string for NaN."""
        conditions = [replacement_times == 0, np.isfinite(replacement_times), np.isinf(replacement_times)]
        return np.array(["", REPLACE_NOW, REPLACE_LATER, self.unplanned_advice], object)[
            np.select(conditions, [1, 2, 3])
        ]

    def compute_reason_columns(self, forecast: Forecast, ages: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the columns of the prediction table that justify the advice."""
        return {}

    def _round_to_opportunity(self, times: np.ndarray) -> np.ndarray:
        """Returns the last opportunity at or before each of `times`, and 0 for a negative time."""
        return np.floor(np.maximum(times, 0) / self.decision_interval + TIME_TOLERANCE) * self.decision_interval


@dataclasses.dataclass(frozen=True)
class AgePolicy(Policy):
    """Replaces at the last opportunity up to `replacement_age`. With an infinite age, units run to failure."""

    replacement_age: float
    has_schedule: bool = False  # whether it was fitted on top of recorded preventive replacements

    def compute_replacement_times(self, forecast: Forecast, ages: np.ndarray) -> np.ndarray:
        return self._round_to_opportunity(self.replacement_age - ages)

    @property
    def unplanned_advice(self) -> str:
        return KEEP_SCHEDULE if self.has_schedule else RUN_TO_FAILURE


@dataclasses.dataclass(frozen=True)
class RiskLimitPolicy(Policy):
    """Replaces at the last opportunity up to which the probability of failure stays within a control limit.

    A unit is thus replaced now if its risk before the next opportunity exceeds the limit. An older unit has less life
    to lose, so its limit is lower:

        limit = Phi(limit_score - age_slope * log((age + decision_interval) / reference_age))

    A later date is given only if it precedes the median life, and is unlikely to give up more than `max_unused_life`.
    Otherwise new readings would postpone it indefinitely, and the advice is to wait for a warning.
    """

    limit_score: float
    age_slope: float
    reference_age: float
    max_unused_life: float

    def compute_replacement_times(self, forecast: Forecast, ages: np.ndarray) -> np.ndarray:
        quantiles = interpolate_columns(forecast.quantiles, NORMAL_SCORES, self._compute_limit_scores(ages)[:, None])
        times = self._round_to_opportunity(quantiles[:, 0] - forecast.time_resolution / 2)
        median_rul = forecast.quantile(0.5)
        max_unused_life = self.max_unused_life * np.where(times < _EARLY_DATE_FRACTION * median_rul, 0.5, 1)
        is_diffuse = forecast.quantile(_UNUSED_LIFE_LEVEL) - times > max_unused_life
        return np.where((times > 0) & (is_diffuse | (times > median_rul)), np.inf, times)

    @property
    def unplanned_advice(self) -> str:
        return AWAIT_WARNING

    def disable_waiting(self) -> Policy:
        return dataclasses.replace(self, max_unused_life=np.inf)

    def compute_reason_columns(self, forecast: Forecast, ages: np.ndarray) -> dict[str, np.ndarray]:
        return {"risk": forecast.cdf(self.decision_interval), "risk_limit": self.compute_risk_limits(ages)}

    def compute_risk_limits(self, ages: np.ndarray) -> np.ndarray:
        """Returns the limit on the probability of failure at each of `ages`."""
        return np.interp(self._compute_limit_scores(ages), NORMAL_SCORES, LEVELS)

    def _compute_limit_scores(self, ages: np.ndarray) -> np.ndarray:
        relative_ages = (np.maximum(ages, 0) + self.decision_interval) / self.reference_age
        return self.limit_score - self.age_slope * np.log(relative_ages)


@dataclasses.dataclass(frozen=True)
class ScheduledRiskLimitPolicy(RiskLimitPolicy):
    """Gives the first opportunity at which the risk will exceed the limit, for a model that reads no sensor.

    No reading can revise its forecast, so there is no warning to wait for. The hazard must be monotone.
    """

    def compute_replacement_times(self, forecast: Forecast, ages: np.ndarray) -> np.ndarray:
        def exceeds_limit(step_counts: np.ndarray) -> np.ndarray:
            times = step_counts * self.decision_interval
            risks = forecast.hazard(times, self.decision_interval) * self.decision_interval
            return risks > self.compute_risk_limits(ages + times)

        lower, upper = np.zeros(len(ages)), np.floor(forecast.quantile(0.99) / self.decision_interval)
        is_due, is_planned = exceeds_limit(lower), exceeds_limit(upper)
        while (upper - lower > 1).any():
            middle = np.floor((lower + upper) / 2)
            lower, upper = np.where(exceeds_limit(middle), [lower, middle], [middle, upper])
        return np.select([is_due, is_planned], [0, upper * self.decision_interval], np.inf)

    @property
    def unplanned_advice(self) -> str:
        return RUN_TO_FAILURE


@dataclasses.dataclass(frozen=True)
class OpenLoopPolicy(Policy):
    """Minimizes the expected cost as if no further reading will come, for a model with no held-out forecasts.

    A delay of t cycles risks the excess cost of a failure, and earns service time at the fleet's cost rate:

        minimize  (failure_cost - 1) P(RUL <= t) - cost_rate E[min(RUL, t)]

    A point forecast gets NaN.
    """

    failure_cost: float
    cost_rate: float

    def compute_replacement_times(self, forecast: Forecast, ages: np.ndarray) -> np.ndarray:
        failure_cost, cost_rate, decision_interval = self.failure_cost, self.cost_rate, self.decision_interval
        quantiles = forecast.quantiles
        if forecast.is_point:
            return np.full(len(quantiles), np.nan)
        weights = QUADRATURE_WEIGHTS.astype(quantiles.dtype)

        def compute_expected_cost(times: np.ndarray) -> np.ndarray:
            service_times = np.einsum("rq,q->r", np.minimum(quantiles, times[:, None].astype(quantiles.dtype)), weights)
            return (failure_cost - 1) * forecast.cdf(times) * (times > 0) - cost_rate * service_times

        # Minimize over the quantiles, then compare the two opportunities on either side of that minimum.
        restricted_means = np.cumsum(quantiles * weights, axis=1) + quantiles * (1 - np.cumsum(weights))
        costs = (failure_cost - 1) / cost_rate * LEVELS.astype(restricted_means.dtype) - restricted_means
        optimal_times = quantiles[np.arange(len(quantiles)), costs.argmin(axis=1)].astype(float)
        earlier_times = np.floor(optimal_times / decision_interval) * decision_interval
        later_times = earlier_times + decision_interval
        is_later_cheaper = compute_expected_cost(later_times) < compute_expected_cost(earlier_times)
        return np.where(is_later_cheaper, later_times, earlier_times)
