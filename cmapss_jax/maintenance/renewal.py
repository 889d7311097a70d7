"""Monte Carlo simulation of a fleet's failures and replacements under a policy, with each unit renewed as new."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from cmapss_jax.maintenance.policy_selection import HeldOutReplay
from cmapss_jax.maintenance.replacement import AgePolicy, OpenLoopPolicy, Policy, RiskLimitPolicy
from cmapss_jax.maintenance.replay import TIME_TOLERANCE, Outcomes
from cmapss_jax.rul.base import LifeModel
from cmapss_jax.rul.forecast import LEVELS, Forecast
from cmapss_jax.survival.kaplan_meier import kaplan_meier_estimator
from cmapss_jax.survival.weibull import WeibullDistribution

_MIN_SAMPLE_COUNT = 200
_TARGET_LIFE_COUNT = 2_000_000  # simulated lives over all samples, which sets the sample count
_LIVES_PER_CHUNK = 200_000
_MAX_GENERATION_COUNT = 10  # later renewals are counted by the elementary renewal theorem
_DEFAULT_TRAINING_COUNT = 20  # for a run that has no validation metrics
_MIN_POOL_SIZE = 500
_POOL_SIZE_FACTOR = 10  # new lives for each training life, so that the pool's error is small beside the model's
# The policy and its lead times are fitted too, so the errors are those of a distribution fitted to fewer lives.
_EFFECTIVE_SAMPLE_FRACTION = 0.5
_NEIGHBOR_FRACTION = 0.2  # a lead time comes from this fraction of the held-out failures, the nearest in age
_LEVEL_EDGES = np.r_[0, LEVELS, 1]

type LevelSampler = Callable[[np.ndarray], np.ndarray]  # maps sample indices to probability levels in [0, 1)


@dataclasses.dataclass(frozen=True)
class AgeDistribution:
    """The age at an event: a Kaplan-Meier estimate up to the last of `ages`, and `tail` beyond it."""

    ages: np.ndarray  # increasing from 0, shape [age_count]
    cumulative_hazards: np.ndarray  # -log survival at each of `ages`
    tail: WeibullDistribution

    def compute_quantiles(self, levels: np.ndarray, ages: np.ndarray | float = 0.0) -> np.ndarray:
        """Returns the age at the event at each of `levels`, given no event up to `ages`."""
        hazards = self.cumulative_hazards[np.searchsorted(self.ages[1:], ages, side="right")] - np.log1p(-levels)
        indices = np.searchsorted(self.cumulative_hazards, hazards, side="right")
        tail_start = self.tail.compute_cumulative_hazard(np.maximum(ages, self.ages[-1]))
        tail_ages = self.tail.invert_cumulative_hazard(tail_start + (hazards - self.cumulative_hazards[-1]).clip(0))
        return np.where(indices < len(self.ages), self.ages.take(indices, mode="clip"), tail_ages)


def fit_age_distribution(
    outcomes: Outcomes, is_event: np.ndarray, tail: WeibullDistribution, reverse: bool = False
) -> AgeDistribution:
    """Estimates the age at an event from `outcomes`. `is_event` and `reverse` are as in `kaplan_meier_estimator`."""
    entry_ages = np.minimum(outcomes.lives.entry_ages, outcomes.end_ages)
    estimate = kaplan_meier_estimator(
        outcomes.end_ages, is_event, entry_times=entry_ages, weights=outcomes.lives.weights, reverse=reverse
    ).add_prior(0.5)  # keeps the cumulative hazard finite where a risk set of one life ends
    return AgeDistribution(np.r_[0, estimate.times], np.r_[0, np.cumsum(-np.log1p(-estimate.hazards))], tail)


@dataclasses.dataclass(frozen=True)
class RenewalCounts:
    """Cumulative counts up to each time in each simulated future. Arrays have shape [sample_count, time_count]."""

    failures: np.ndarray  # of the running units, if none is replaced
    replacements: np.ndarray  # under the policy, including failures and later lives


@dataclasses.dataclass(frozen=True)
class ModelErrors:
    """The errors of the fitted distributions in each sample, which all units and lives of that sample share."""

    sample_failure_levels: LevelSampler
    sample_other_levels: LevelSampler
    postponement_fractions: np.ndarray  # shape [sample_count]


class RenewalProcess:
    """The lives of one component under its policy.

    A life ends at the earliest of its failure, the replacement advised before that failure, and a replacement that
    precedes no observed failure: a false alarm or the recorded schedule. The last two are estimated by replaying the
    policy on the held-out lives of the model. Without those, new lives follow the Weibull baseline.
    """

    def __init__(self, model: LifeModel, policy: Policy) -> None:
        self.policy = policy
        self._time_resolution = model.lifetimes.spans.time_resolution
        new_forecast = model.lifetimes.predict_distribution(np.zeros(1))
        self._new_replacement_time = self.policy.compute_replacement_times(new_forecast, np.zeros(1))
        self._training_count = model.held_out.get("units", _DEFAULT_TRAINING_COUNT)
        self._failure_ages = AgeDistribution(np.zeros(1), np.zeros(1), model.lifetimes)
        self._other_ages: AgeDistribution | None = None
        if (held_out := model.get_held_out_forecasts()) is None:
            return

        replay = HeldOutReplay(held_out, self._time_resolution, policy.decision_interval)
        lives = replay.lives
        recorded = Outcomes.from_replacement_ages(lives, np.inf)
        self._failure_ages = fit_age_distribution(recorded, lives.event_observed, model.lifetimes)
        outcomes = replay.replay_policy(self.policy) if isinstance(self.policy, RiskLimitPolicy) else recorded
        if (is_other := outcomes.is_replaced & ~lives.event_observed).any():
            mean_interval = lives.weights @ outcomes.service_times / (lives.weights @ is_other)
            exponential = WeibullDistribution(1, mean_interval, 1)
            self._other_ages = fit_age_distribution(outcomes, ~is_other, exponential, reverse=True)
        failure_indices = np.flatnonzero(lives.event_observed)
        failure_indices = failure_indices[np.argsort(lives.durations[failure_indices], kind="stable")]
        self._lead_time_ages = lives.durations[failure_indices]
        self._lead_times = (lives.durations - outcomes.end_ages)[failure_indices]

    @functools.cached_property
    def mean_life(self) -> float:
        """The expected time from one replacement to the next."""
        rng = np.random.default_rng(0)
        return float(self._sample_life_pools(sample_model_errors(1e6, 50, rng), _MIN_POOL_SIZE, rng).mean())

    def simulate_counts(
        self,
        forecast: Forecast,
        ages: np.ndarray,
        replacement_times: np.ndarray,
        times: np.ndarray,
        max_sample_count: int = 2000,
    ) -> RenewalCounts:
        """Simulates the futures of a fleet. The result does not depend on the order of its units.

        Args:
            forecast: The present RUL distributions of `unit_count` running units.
            ages: Their present ages, shape [unit_count].
            replacement_times: Their present `replace_in`, shape [unit_count].
            times: Increasing times from the present, shape [time_count].
            max_sample_count: Limit on the number of futures. A large fleet gets fewer.
        """
        unit_count, rng = max(len(ages), 1), np.random.default_rng(0)
        life_count = unit_count * min(1 + times[-1] / self.mean_life, _MAX_GENERATION_COUNT)
        sample_count = min(max(int(_TARGET_LIFE_COUNT / life_count), _MIN_SAMPLE_COUNT), max_sample_count)
        order = np.lexsort([replacement_times, ages, forecast.mean()])
        units = forecast.select_rows(order), ages[order], replacement_times[order]
        times = times + TIME_TOLERANCE * self.policy.decision_interval
        chunk_count = min(sample_count * unit_count // _LIVES_PER_CHUNK + 1, sample_count)
        chunks = np.array_split(np.arange(sample_count), chunk_count)
        counts = [self._simulate_chunk(*units, times, len(chunk), rng) for chunk in chunks]
        return RenewalCounts(*np.concatenate(counts, axis=1))

    def _simulate_chunk(
        self,
        forecast: Forecast,
        ages: np.ndarray,
        replacement_times: np.ndarray,
        times: np.ndarray,
        sample_count: int,
        rng: np.random.Generator,
    ) -> tuple[np.ndarray, np.ndarray]:
        def accumulate_events(weights: np.ndarray | None = None) -> np.ndarray:
            cells = sample_indices * (len(times) + 1) + np.searchsorted(times, end_times)
            counts = np.bincount(cells, weights, sample_count * (len(times) + 1))
            return counts.reshape(sample_count, -1)[:, :-1].cumsum(axis=1)

        errors = sample_model_errors(self._training_count, sample_count, rng)
        sample_indices, unit_indices = np.indices((sample_count, len(ages))).reshape(2, -1)
        positions = np.interp(errors.sample_failure_levels(sample_indices), LEVELS, np.arange(len(LEVELS)))
        lower_indices = np.minimum(positions.astype(int), len(LEVELS) - 2)
        lower, upper = (forecast.quantiles[unit_indices, lower_indices + offset] for offset in (0, 1))
        end_times = lower + (positions - lower_indices) * (upper - lower)
        if self._time_resolution:
            end_times = np.round(end_times / self._time_resolution) * self._time_resolution
        failures = accumulate_events()

        ages, replacement_times = ages[unit_indices], replacement_times[unit_indices]
        end_times = self._sample_end_times(end_times, ages, replacement_times, sample_indices, errors, rng)
        replacements = np.zeros_like(failures)
        # A large fleet resamples its new lives from a pool, which is several times faster than drawing each.
        pool_size = max(round(_POOL_SIZE_FACTOR * self._training_count), _MIN_POOL_SIZE)
        uses_pool = len(forecast.quantiles) * times[-1] / self.mean_life > pool_size
        pools = self._sample_life_pools(errors, pool_size, rng) if uses_pool else None
        for _ in range(_MAX_GENERATION_COUNT):
            is_active = end_times <= times[-1]
            sample_indices, end_times = sample_indices[is_active], end_times[is_active]
            replacements += accumulate_events()
            if pools is None:
                end_times += self._sample_new_lives(sample_indices, errors, rng)
            else:
                end_times += pools.take(sample_indices * pool_size + rng.integers(pool_size, size=len(end_times)))
        if (late_counts := accumulate_events()).any():
            pools = self._sample_life_pools(errors, _MIN_POOL_SIZE, rng) if pools is None else pools
            remaining_times = late_counts * times - accumulate_events(end_times)
            replacements += np.round(late_counts / 2 + remaining_times / pools.mean(axis=1, keepdims=True)).astype(int)
        return failures, replacements

    def _sample_life_pools(self, errors: ModelErrors, pool_size: int, rng: np.random.Generator) -> np.ndarray:
        """Samples the durations of new lives, shape [sample_count, pool_size]."""
        sample_indices = np.repeat(np.arange(len(errors.postponement_fractions)), pool_size)
        return self._sample_new_lives(sample_indices, errors, rng).reshape(-1, pool_size)

    def _sample_new_lives(
        self, sample_indices: np.ndarray, errors: ModelErrors, rng: np.random.Generator
    ) -> np.ndarray:
        # A unit that is due when new is replaced at the next opportunity.
        replacement_times = np.maximum(self._new_replacement_time, self.policy.decision_interval)
        failure_ages = self._failure_ages.compute_quantiles(errors.sample_failure_levels(sample_indices))
        return self._sample_end_times(failure_ages, 0.0, replacement_times, sample_indices, errors, rng)

    def _sample_end_times(
        self,
        failure_times: np.ndarray,
        ages: np.ndarray | float,
        replacement_times: np.ndarray,
        sample_indices: np.ndarray,
        errors: ModelErrors,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Samples the time to the end of each life, given its time to failure and its present advice."""
        interval = self.policy.decision_interval
        if isinstance(self.policy, AgePolicy):
            advised_times = replacement_times
        elif isinstance(self.policy, OpenLoopPolicy):
            # New readings postpone the date by an unknown fraction of the time to failure, common to all units.
            fractions = errors.postponement_fractions[sample_indices]
            postponed_times = (1 - fractions) * replacement_times + fractions * failure_times
            advised_times = np.maximum(np.floor(postponed_times / interval) * interval, replacement_times)
        else:
            count = len(self._lead_times)
            rank_fractions = np.searchsorted(self._lead_time_ages, ages + failure_times) / count
            starts = np.clip(rank_fractions - _NEIGHBOR_FRACTION / 2, 0, 1 - _NEIGHBOR_FRACTION)
            lead_times = self._lead_times[(count * (starts + _NEIGHBOR_FRACTION * rng.random(len(starts)))).astype(int)]
            advised_times = np.maximum(np.round((failure_times - lead_times) / interval), 1) * interval
            advised_times[lead_times == 0] = np.inf
        end_times = np.minimum(failure_times, advised_times)
        if self._other_ages:
            other_ages = self._other_ages.compute_quantiles(errors.sample_other_levels(sample_indices), ages)
            end_times = np.minimum(end_times, other_ages - ages)
        return np.where(replacement_times == 0, 0, end_times)


def sample_model_errors(training_count: float, sample_count: int, rng: np.random.Generator) -> ModelErrors:
    """Samples the errors of a model that was fitted to `training_count` lives."""
    concentration = _EFFECTIVE_SAMPLE_FRACTION * training_count
    failure_sampler, other_sampler = (make_level_sampler(concentration, sample_count, rng) for _ in range(2))
    return ModelErrors(failure_sampler, other_sampler, rng.random(sample_count))


def make_level_sampler(concentration: float, sample_count: int, rng: np.random.Generator) -> LevelSampler:
    """Returns a sampler of probability levels that are uniform overall, but share an error within each sample.

    Each sample has its own distribution of levels, from a Dirichlet process. The fraction of its levels below p thus
    has variance p (1 - p) / (concentration + 1), like a distribution function fitted to `concentration` lives.
    """
    masses = rng.dirichlet(concentration * np.diff(_LEVEL_EDGES), sample_count)
    # Adding the sample index to each distribution function lets one interpolation invert them all.
    knots = np.c_[np.zeros(sample_count), masses.cumsum(axis=1).clip(0, 1)] + np.arange(sample_count)[:, None]
    levels = np.tile(_LEVEL_EDGES * (1 - 1e-12), sample_count)
    return lambda sample_indices: np.interp(sample_indices + rng.random(len(sample_indices)), knots.ravel(), levels)
