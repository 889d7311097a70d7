"""Fits replacement policies by replaying held-out forecasts, and selects one by cross-validated cost."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np

from cmapss_jax.maintenance.replacement import (
    AgePolicy,
    OpenLoopPolicy,
    Policy,
    RiskLimitPolicy,
    ScheduledRiskLimitPolicy,
)
from cmapss_jax.maintenance.replay import (
    CensoringWeights,
    Decisions,
    Outcomes,
    compute_cost_rate,
    find_decisions,
    replay_advice,
    sum_by_group,
)
from cmapss_jax.rul.base import LifeModel
from cmapss_jax.rul.forecast import LEVELS, NORMAL_SCORES
from cmapss_jax.rul.held_out_forecasts import HeldOutForecasts

_FOLD_COUNT = 10
_MAX_PHASE_COUNT = 5
_AGE_COUNT = 30
_LIMIT_SCORES = NORMAL_SCORES[NORMAL_SCORES < 1.6]
_AGE_SLOPE = 0.25
_SMOOTHING_STD = 1.25  # in steps of `_LIMIT_SCORES`; the cost often rises steeply just above the best limit
_PRIOR_FAILURE_COUNT = 0.5  # the penalty, in failures, per unit of normal score away from the myopic limit
_MIN_GAIN_STD = 0.5  # the model must beat the better simple policy by this many standard errors


@dataclasses.dataclass(frozen=True)
class PolicyComparison:
    """The fitted policies `run_to_failure`, `fixed_age` and `model`, with their cross-validated cost rates."""

    policies: dict[str, Policy]
    cost_rates: dict[str, float]  # preventive replacements per cycle of service
    selected_name: str

    @property
    def replacement_age(self) -> float:
        """The best fixed age, or infinity if none beats running to failure."""
        return cast(AgePolicy, self.policies["fixed_age"]).replacement_age


class HeldOutReplay:
    """Replays policies on held-out lives. Each life is repeated for several phases of the decision times."""

    def __init__(self, held_out: HeldOutForecasts, time_resolution: float, decision_interval: float) -> None:
        ages, life_count = held_out.ages, len(held_out.row_counts)
        life_indices = np.repeat(np.arange(life_count), held_out.row_counts)
        steps = np.diff(ages)[np.diff(life_indices) == 0]
        phase_count = int(np.clip(decision_interval / np.median(steps) + 0.5, 1, _MAX_PHASE_COUNT)) if len(steps) else 1
        phases = np.repeat(np.arange(phase_count), len(ages))
        self.decisions: Decisions = find_decisions(
            np.tile(life_indices, phase_count) + life_count * phases,
            np.tile(ages, phase_count),
            decision_interval,
            decision_interval * phases / phase_count,
        )
        lives = dataclasses.replace(held_out.lives, weights=held_out.lives.weights / phase_count)
        self.lives = lives.select_lives(np.tile(np.arange(life_count), phase_count))
        self.forecast = held_out.decode_forecast(time_resolution).select_rows(self.decisions.row_indices % len(ages))
        self.censoring_weights = CensoringWeights(self.lives)

    def replay_policy(self, policy: Policy) -> Outcomes:
        """Returns how each of `lives` ends under `policy`."""
        replacement_times = policy.compute_replacement_times(self.forecast, self.decisions.ages)
        return replay_advice(self.lives, self.decisions, replacement_times)

    def compute_totals(self, policies: Sequence[Policy], failure_cost: float) -> np.ndarray:
        """Returns the weighted cost and service time by group, shape [policy_count, 2, group_count]."""
        totals = []
        for policy in policies:
            life_totals = self.censoring_weights.compute_totals(self.replay_policy(policy), failure_cost)
            # Under an age policy, a life that entered observation beyond the age would not exist.
            totals.append(life_totals * (self.lives.entry_ages <= getattr(policy, "replacement_age", np.inf)))
        return sum_by_group(np.array(totals), self.lives.group_indices)


def select_policy(model: LifeModel, failure_cost: float, decision_interval: float) -> Policy:
    """Returns the policy that gives the advice of `model`.

    Args:
        model: A fitted RUL model.
        failure_cost: Cost of a failure, in preventive replacements.
        decision_interval: Cycles between replacement opportunities.
    """
    if comparison := fit_model_policies(model, failure_cost, decision_interval):
        policy = comparison.policies[comparison.selected_name]
        is_scheduled = isinstance(policy, RiskLimitPolicy) and not model.requires_sensors
        return ScheduledRiskLimitPolicy(**vars(policy)) if is_scheduled else policy
    cost_rate = (1 + model.undetected_failure_rate * (failure_cost - 1)) / model.lifetimes.spans.typical_life
    return OpenLoopPolicy(decision_interval, failure_cost, cost_rate)


def fit_model_policies(model: LifeModel, failure_cost: float, decision_interval: float) -> PolicyComparison | None:
    """Returns `fit_policies` for the held-out forecasts of `model`, or None if it has none."""
    if (held_out := model.get_held_out_forecasts()) is None:
        return None
    return fit_policies(held_out, model.lifetimes.spans.time_resolution, failure_cost, decision_interval)


@functools.lru_cache(maxsize=8)
def fit_policies(
    held_out: HeldOutForecasts, time_resolution: float, failure_cost: float, decision_interval: float
) -> PolicyComparison:
    """Tunes a replacement age and a risk limit on `held_out`, and selects between them and running to failure.

    Each cost rate is cross-validated over groups of lives, so that tuning does not bias the selection. One fold that
    tunes another age can inflate that estimate, so the model must also be cheaper when both are tuned on all lives.
    """
    replay = HeldOutReplay(held_out, time_resolution, decision_interval)
    run_to_failure = AgePolicy(decision_interval, np.inf, bool(held_out.lives.is_replaced.any()))
    fits = {
        "run_to_failure": (run_to_failure, replay.compute_totals([run_to_failure], failure_cost)[0]),
        "fixed_age": fit_age_policy(replay, run_to_failure, failure_cost),
        "model": fit_risk_limit_policy(replay, failure_cost, decision_interval),
    }
    totals = {name: group_totals for name, (_, group_totals) in fits.items()}
    cost_rates = {name: float(compute_cost_rate(totals[name].sum(axis=1))) for name in fits}
    simple_names = ["run_to_failure"] if fits["fixed_age"][0] == run_to_failure else ["run_to_failure", "fixed_age"]
    selected_name = min(simple_names, key=cost_rates.__getitem__)
    tuned_totals = replay.compute_totals([fits["model"][0], fits[selected_name][0]], failure_cost)
    tuned_model_rate, tuned_simple_rate = compute_cost_rate(tuned_totals.sum(axis=2))
    if tuned_model_rate < tuned_simple_rate and cost_rates["model"] < cost_rates[selected_name]:
        influences = [
            (totals[name][0] - cost_rates[name] * totals[name][1]) / totals[name][1].sum()
            for name in ("model", selected_name)
        ]
        standard_error = np.linalg.norm(np.subtract(*influences))  # of the paired difference, by the delta method
        if cost_rates[selected_name] - cost_rates["model"] > _MIN_GAIN_STD * standard_error:
            selected_name = "model"
    return PolicyComparison({name: policy for name, (policy, _) in fits.items()}, cost_rates, selected_name)


def fit_age_policy(replay: HeldOutReplay, run_to_failure: AgePolicy, failure_cost: float) -> tuple[Policy, np.ndarray]:
    """Returns the best age policy, and its cross-validated totals [2, group_count]."""
    # The cost rate falls with the age until a failure is reached, so the best age is just below an age at failure.
    failure_ages = replay.lives.durations[replay.lives.event_observed]
    ages = np.unique(np.quantile(failure_ages, np.linspace(0, 1, _AGE_COUNT) ** 2, method="lower"))
    ages = np.r_[np.inf, ages[::-1] - 1e-3 * run_to_failure.decision_interval]
    policies = [dataclasses.replace(run_to_failure, replacement_age=float(age)) for age in ages]
    return _tune_policy(policies, replay.compute_totals(policies, failure_cost), compute_cost_rate)


def fit_risk_limit_policy(
    replay: HeldOutReplay, failure_cost: float, decision_interval: float
) -> tuple[Policy, np.ndarray]:
    """Returns the best risk limit policy, and its cross-validated totals [2, group_count].

    If the forecasts are calibrated and risk never falls, the optimal limit is myopic: the risk at which waiting for one
    interval costs as much as its service is worth. Few failures cannot locate a limit, so the fit is shrunk toward it.
    """
    from scipy.ndimage import gaussian_filter1d

    def compute_losses(totals: np.ndarray) -> np.ndarray:
        cost_rates = compute_cost_rate(totals)
        best_index = cost_rates.argmin()
        service_value = cost_rates[best_index] * decision_interval
        myopic_limit = service_value / max(service_value + failure_cost - 1, 1e-12)
        distances = abs(_LIMIT_SCORES - np.interp(myopic_limit, LEVELS, NORMAL_SCORES))
        penalties = _PRIOR_FAILURE_COUNT * (failure_cost - 1) * distances / max(totals[best_index, 1], 1e-12)
        return gaussian_filter1d(np.minimum(cost_rates, 2 * cost_rates[best_index]), _SMOOTHING_STD) + penalties

    def replay_limits(max_unused_life: float) -> tuple[list[RiskLimitPolicy], np.ndarray]:
        policies = [
            RiskLimitPolicy(decision_interval, score, _AGE_SLOPE, reference_age, max_unused_life)
            for score in _LIMIT_SCORES.tolist()
        ]
        return policies, replay.compute_totals(policies, failure_cost)

    reference_age = float(np.median(replay.lives.durations[replay.lives.event_observed])) + decision_interval
    # A date may give up the service that is worth one replacement at the best cost rate.
    best_rate = compute_cost_rate(replay_limits(np.inf)[1].sum(axis=2)).min()
    return _tune_policy(*replay_limits(float(1 / best_rate)), compute_losses)


def _tune_policy(
    policies: Sequence[Policy], totals: np.ndarray, compute_losses: Callable[[np.ndarray], np.ndarray]
) -> tuple[Policy, np.ndarray]:
    """Returns the policy of least loss, and each group's totals under the policy that the other folds select."""
    fold_indices = np.arange(totals.shape[2]) % _FOLD_COUNT
    validation_totals = np.empty(totals.shape[1:])
    for is_validation in (fold_indices == index for index in np.unique(fold_indices)):
        best_index = compute_losses(totals[..., ~is_validation].sum(axis=2)).argmin()
        validation_totals[:, is_validation] = totals[best_index][:, is_validation]
    return policies[int(compute_losses(totals.sum(axis=2)).argmin())], validation_totals
