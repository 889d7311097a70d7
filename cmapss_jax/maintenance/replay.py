"""The replay of replacement advice on recorded lives, and its cost. A preventive replacement costs 1.

A replay can only shorten a recorded life, so the recorded preventive replacements stay in it.
"""

import dataclasses
from typing import Self

import numpy as np

from cmapss_jax.survival.kaplan_meier import MIN_CENSORING_SURVIVAL, kaplan_meier_estimator
from cmapss_jax.survival.lives import Lives

TIME_TOLERANCE = 1e-6  # in decision intervals; ages derived from dates are rounded


@dataclasses.dataclass(frozen=True)
class Decisions:
    """The rows at which advice is taken. Advice stands until its life's next decision. Shapes are [decision_count]."""

    row_indices: np.ndarray
    life_indices: np.ndarray
    ages: np.ndarray
    expiry_times: np.ndarray  # time to the life's next decision, or infinity


def find_decisions(
    life_indices: np.ndarray, ages: np.ndarray, decision_interval: float, origins: np.ndarray | float = 0.0
) -> Decisions:
    """Selects each life's first row in each decision interval.

    Args:
        life_indices: Non-decreasing index of each row's life, shape [row_count].
        ages: Age at each row, increasing within a life, shape [row_count].
        decision_interval: Time between replacement opportunities.
        origins: An age at which an interval starts: one for all rows, or shape [row_count].
    """
    interval_indices = np.floor((ages - origins) / decision_interval + TIME_TOLERANCE)
    is_new_life = np.diff(life_indices, prepend=-1) > 0
    row_indices = np.flatnonzero(is_new_life | (np.diff(interval_indices, prepend=0) > 0))
    gaps = np.diff(ages[row_indices], append=np.inf) - TIME_TOLERANCE * decision_interval
    expiry_times = np.where(np.roll(is_new_life[row_indices], -1), np.inf, gaps)
    return Decisions(row_indices, life_indices[row_indices], ages[row_indices], expiry_times)


@dataclasses.dataclass(frozen=True)
class Outcomes:
    """How each of `lives` ends under a policy. Every array has shape [life_count]."""

    lives: Lives
    end_ages: np.ndarray
    is_advised: np.ndarray  # True where the policy replaces the unit before its recorded end

    @classmethod
    def from_replacement_ages(cls, lives: Lives, replacement_ages: np.ndarray | float) -> Self:
        """Returns the outcomes of replacements at `replacement_ages`. Only a strictly earlier one avoids a failure."""
        return cls(lives, np.minimum(replacement_ages, lives.durations), replacement_ages < lives.durations)

    @property
    def has_failed(self) -> np.ndarray:
        """True where the life ends in a failure."""
        return self.lives.event_observed & ~self.is_advised

    @property
    def is_replaced(self) -> np.ndarray:
        """True where the life ends in an advised or a recorded preventive replacement."""
        return self.lives.is_replaced | self.is_advised

    @property
    def service_times(self) -> np.ndarray:
        """The time in service under observation."""
        return np.maximum(self.end_ages - self.lives.entry_ages, 0)

    def compute_costs(self, failure_cost: float) -> np.ndarray:
        """Returns the cost of each life. A life that is still running costs nothing."""
        return failure_cost * self.has_failed + self.is_replaced


def replay_advice(lives: Lives, decisions: Decisions, replacement_times: np.ndarray) -> Outcomes:
    """Replaces each unit at the first advised time that comes before the advice expires.

    Args:
        lives: The recorded lives.
        decisions: The result of `find_decisions`.
        replacement_times: `replace_in` at each decision, shape [decision_count]. NaN and infinity advise nothing.
    """
    is_executed = replacement_times < decisions.expiry_times
    replacement_ages = np.full(len(lives.durations), np.inf)
    np.minimum.at(
        replacement_ages, decisions.life_indices[is_executed], (decisions.ages + replacement_times)[is_executed]
    )
    return Outcomes.from_replacement_ages(lives, replacement_ages)


def exclude_overdue_entries(outcomes: Outcomes, first_ages: np.ndarray) -> Outcomes:
    """Gives no weight to a left-truncated life that is replaced at its first row, whose age is in `first_ages`.

    The policy would have replaced it before it entered observation, so it is no part of the long-run cost rate.
    """
    lives = outcomes.lives
    is_overdue = outcomes.is_advised & (lives.entry_ages > 0) & (outcomes.end_ages <= first_ages)
    return dataclasses.replace(outcomes, lives=dataclasses.replace(lives, weights=lives.weights * ~is_overdue))


class CensoringWeights:
    """Inverse-probability-of-censoring weights (IPCW) by age, for the costs of censored or left-truncated lives.

    The weight at age t is S(t-) / Y(t), with S the Kaplan-Meier probability that a life has not ended and Y the size
    of the risk set. Weighted sums are then Aalen-Johansen estimates of one life's expected cost and service time, up
    to the greatest observed age, and their ratio is the renewal-reward cost rate.
    """

    def __init__(self, lives: Lives) -> None:
        self._ages = np.unique(np.r_[0, lives.entry_ages, lives.durations])
        has_ended = lives.event_observed | lives.is_replaced
        # With entries just after their ages, the risk set at each of `_ages` is that of the interval before it.
        entry_times = np.minimum(np.nextafter(lives.entry_ages, np.inf), lives.durations)
        estimate = kaplan_meier_estimator(lives.durations, has_ended, entry_times=entry_times, weights=lives.weights)
        at_risk_counts = np.cumsum(
            np.bincount(np.searchsorted(self._ages, lives.entry_ages), lives.weights, len(self._ages))
            - np.bincount(np.searchsorted(self._ages, lives.durations), lives.weights, len(self._ages))
        )[:-1]
        observed_fractions = at_risk_counts / max(at_risk_counts.max(), 1)
        survival = np.maximum(estimate.predict_survival(self._ages[1:], left_limit=True), 1e-9)
        self._weights = 1 / np.clip(observed_fractions / survival, MIN_CENSORING_SURVIVAL, 1 / MIN_CENSORING_SURVIVAL)
        self._integrals = np.r_[0, np.cumsum(np.diff(self._ages) * self._weights)]

    def compute_totals(self, outcomes: Outcomes, failure_cost: float) -> np.ndarray:
        """Returns the weighted cost and service time of each life, shape [2, life_count]."""
        lives, end_ages = outcomes.lives, outcomes.end_ages
        end_weights = self._weights[np.searchsorted(self._ages[1:], end_ages)]
        entry_integrals, end_integrals = np.interp([lives.entry_ages, end_ages], self._ages, self._integrals)
        totals = np.array([end_weights * outcomes.compute_costs(failure_cost), end_integrals - entry_integrals])
        return totals * lives.weights * (end_ages >= lives.entry_ages)


def sum_by_group(values: np.ndarray, group_indices: np.ndarray) -> np.ndarray:
    """Sums `values` [..., life_count] over the lives of each distinct group, giving shape [..., group_count]."""
    order = np.argsort(group_indices, kind="stable")
    return np.add.reduceat(values[..., order], np.flatnonzero(np.diff(group_indices[order], prepend=-1)), axis=-1)


def compute_cost_rate(totals: np.ndarray) -> np.ndarray:
    """Divides cost by service time, for `totals` of shape [..., 2]. With no service, the rate is infinite."""
    costs, service_times = totals[..., 0], totals[..., 1]
    return np.divide(costs, service_times, out=np.full(costs.shape, np.inf), where=service_times > 0)
