"""Backtests of the replacement advice: forward in time for dated records, and over folds of units otherwise."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from cmapss_jax.api.prediction import infer_time_unit_name, predict_with_distribution
from cmapss_jax.configs.data import TimeFormat
from cmapss_jax.configs.evaluation import BacktestConfig, PlanningConfig
from cmapss_jax.data.fleet import Fleet
from cmapss_jax.data.load import Source
from cmapss_jax.errors import InputError, escape_control_characters, logger
from cmapss_jax.evaluation.workers import run_in_workers
from cmapss_jax.io.dates import convert_to_datetimes, parse_time_option
from cmapss_jax.maintenance.policy_selection import fit_model_policies
from cmapss_jax.maintenance.replay import (
    CensoringWeights,
    Outcomes,
    compute_cost_rate,
    exclude_overdue_entries,
    find_decisions,
    replay_advice,
    sum_by_group,
)
from cmapss_jax.metrics.aggregation import compute_percentile_interval, draw_bootstrap_multiplicities
from cmapss_jax.models.base import fit_models
from cmapss_jax.monitoring import compute_step_risks
from cmapss_jax.preprocess.labels import assign_stratified_group_folds
from cmapss_jax.rul.base import LifeModel
from cmapss_jax.rul.calibration import CalibratedModel
from cmapss_jax.rul.held_out_forecasts import make_training_lives
from cmapss_jax.rul.lifetimes import fit_time_scales
from cmapss_jax.survival.lives import Lives, make_lives
from cmapss_jax.training.devices import compute_worker_count, is_cpu_backend

_MIN_FAILURE_COUNT = 5
_MAX_TRAINING_COUNT = 200
_FOLD_COUNT = 4
_MAX_CLOCK_CHANGE_DAYS = 1 / 24  # a period of wall-clock time can be this much longer
DAY = np.timedelta64(86_400, "s")


@dataclasses.dataclass(frozen=True)
class AdviceSpec:
    """The model to train, and the planning config with its defaults resolved."""

    model_type: type[CalibratedModel]
    config: Any
    seed: int
    planning: PlanningConfig


@dataclasses.dataclass(frozen=True)
class Backtest:
    """The replay of each policy on the lives of one component."""

    component: str
    fleet: Fleet
    spec: AdviceSpec
    time_unit: str
    start_date: np.datetime64 | None  # None for folds of units
    training_count: int
    advice: pd.DataFrame  # the columns of `_advise_fold`, sorted by `life` and `age`
    outcomes: dict[str, Outcomes]  # of `recorded`, `fixed_age` and `model`, on the lives of `fleet`


def run_backtest(source: Source, spec: AdviceSpec, config: BacktestConfig) -> Backtest:
    """Trains the models of a backtest, and replays their advice and that of the best fixed age."""
    fleet, schema = source.for_training()
    if not fleet.has_outcomes:
        raise InputError(
            f"{fleet.source} has no failure information. Give --failures, --failed_column or --rul_column, or add "
            "--run_to_failure if every unit failed at its last row."
        )
    if schema.is_dated:
        training_dates = _list_training_dates(fleet, config)
        past = dataclasses.replace(source, as_of=training_dates[0]).for_training()[0]
        assert past.as_of is not None
        spec, start_date, start_ages = _resolve_interval(spec, past), past.as_of, compute_ages(fleet, past.as_of)
        day_count = (config.retrain_interval or np.inf) + _MAX_CLOCK_CHANGE_DAYS
        jobs = [(spec, source, date, day_count) for date in training_dates]
        advice = _run_jobs(_advise_period, jobs, config.workers)
        life_keys = pd.MultiIndex.from_arrays([fleet.machine_ids, np.asarray(fleet.origin_dates)])
        advice["life"] = life_keys.get_indexer(pd.MultiIndex.from_frame(advice[["machine", "origin"]]))
        advice = advice[advice["life"] >= 0].drop_duplicates(["life", "age"], keep="last")
        lives = _restrict_lives(make_lives(fleet), start_ages)
    else:
        if config.start or config.retrain_interval:
            raise InputError(
                f"--start and --retrain_interval require dates, but {fleet.source} has ages. Omit them to use folds "
                "of units, or name the dates with --cycle_column."
            )
        if (failure_count := fleet.event_observed.sum()) < _MIN_FAILURE_COUNT:
            raise InputError(f"{fleet.source} has {failure_count} failures, and a backtest needs {_MIN_FAILURE_COUNT}.")
        spec, start_date, start_ages = _resolve_interval(spec, fleet), None, np.zeros(len(fleet.units))
        fold_indices = assign_stratified_group_folds(fleet, _FOLD_COUNT)
        jobs = [(spec, fleet, fold_indices == index) for index in np.unique(fold_indices)]
        advice, lives = _run_jobs(_advise_fold, jobs, config.workers), make_training_lives(fleet)

    advice = advice.sort_values(["life", "age"], ignore_index=True)
    life_indices, interval = advice["life"].to_numpy(), spec.planning.decision_interval
    assert interval is not None
    decisions = find_decisions(life_indices, advice["age"].to_numpy(), interval, start_ages[life_indices])
    outcomes = {"recorded": Outcomes.from_replacement_ages(lives, np.inf)}
    for policy in ("fixed_age", "model"):
        outcomes[policy] = replay_advice(lives, decisions, advice[policy].to_numpy()[decisions.row_indices])
        if start_date is None:
            outcomes[policy] = exclude_overdue_entries(outcomes[policy], fleet.cycles[fleet.first_rows])
    time_unit = infer_time_unit_name(schema.is_dated, schema.cycle)
    return Backtest(source.component or "unit", fleet, spec, time_unit, start_date, len(jobs), advice, outcomes)


def summarize_backtest(backtest: Backtest) -> pd.DataFrame:
    """Returns a row for each policy. Intervals are 95% percentile intervals from resampling machines."""
    failure_cost, recorded = backtest.spec.planning.failure_cost, backtest.outcomes["recorded"]
    lives, has_schedule = recorded.lives, recorded.is_replaced.any()
    # Treating recorded replacements as censoring estimates each policy's cost in their absence.
    unscheduled_lives = dataclasses.replace(lives, is_replaced=np.zeros_like(lives.is_replaced))
    weights, unscheduled_weights = CensoringWeights(lives), CensoringWeights(unscheduled_lives)

    def compute_totals(outcomes: Outcomes, is_unscheduled: bool) -> np.ndarray:
        if is_unscheduled and has_schedule:
            totals = unscheduled_weights.compute_totals(
                dataclasses.replace(outcomes, lives=unscheduled_lives), failure_cost
            )
        elif backtest.start_date is None:
            totals = weights.compute_totals(outcomes, failure_cost)
        else:  # a period of calendar time is observed in full
            totals = np.array([outcomes.compute_costs(failure_cost), outcomes.service_times])
        return sum_by_group(totals, lives.group_indices)

    def bootstrap_cost_rate(totals: np.ndarray) -> np.ndarray:
        batches = draw_bootstrap_multiplicities(totals.shape[1])
        return np.concatenate([compute_cost_rate(multiplicities @ totals.T) for multiplicities in batches])

    recorded_totals, rows = compute_totals(recorded, False), []
    recorded_rate = compute_cost_rate(recorded_totals.sum(axis=1))
    recorded_replicates = bootstrap_cost_rate(recorded_totals)
    for policy, outcomes in ({"recorded": recorded, "run_to_failure": recorded} | backtest.outcomes).items():
        totals = compute_totals(outcomes, is_unscheduled=policy == "run_to_failure")
        cost_rate, replicates = float(compute_cost_rate(totals.sum(axis=1))), bootstrap_cost_rate(totals)
        service_time = outcomes.service_times.sum()
        failure_count, replacement_count = outcomes.has_failed.sum(), outcomes.is_replaced.sum()
        if policy == "run_to_failure" and has_schedule:
            failure_count, replacement_count = round(cost_rate * service_time / failure_cost), 0
        with np.errstate(divide="ignore", invalid="ignore"):  # the recorded cost may be 0
            saving, saving_replicates = 1 - cost_rate / recorded_rate, 1 - replicates / recorded_replicates
        unscheduled_rate = float(compute_cost_rate(compute_totals(outcomes, True).sum(axis=1)))
        rows.append(
            {"component": backtest.component, "policy": policy}
            | _make_interval_columns("cost_rate", cost_rate, replicates)
            | {"failure_count": failure_count, "replacement_count": replacement_count}
            | _make_interval_columns("saving", float(saving), saving_replicates)
            | {
                "failures_avoided": recorded.has_failed.sum() - failure_count,
                "life_given_up": recorded.service_times.sum() - service_time,
                "service_time": service_time,
                "unscheduled_cost_rate": np.nan if policy == "recorded" else unscheduled_rate,
                "time_unit": backtest.time_unit,
            }
        )
    return pd.DataFrame(rows)


def _make_interval_columns(name: str, value: float, replicates: np.ndarray) -> dict[str, float]:
    low, high = compute_percentile_interval(replicates[np.isfinite(replicates)])
    return {name: value if np.isfinite(value) else np.nan, f"{name}_low": low, f"{name}_high": high}


def _list_training_dates(fleet: Fleet, config: BacktestConfig) -> list[str]:
    """Validates `config.start`, and returns the `as_of` of each training."""
    assert fleet.origin_dates is not None and fleet.as_of is not None
    failure_dates = np.sort((fleet.origin_dates + fleet.durations * DAY)[fleet.event_observed])
    if len(failure_dates) < _MIN_FAILURE_COUNT:
        raise InputError(
            f"{fleet.source} has {len(failure_dates)} failures, and a backtest needs {_MIN_FAILURE_COUNT} before "
            "--start."
        )
    first_day = (failure_dates[_MIN_FAILURE_COUNT - 1] + DAY).astype("datetime64[D]")
    remedy = f"Choose a --start from {first_day}, and before {fleet.as_of.astype('datetime64[D]')}."
    if config.start is None:
        raise InputError(f"{fleet.source} has dates, so a backtest needs --start. {remedy}")
    start_date = convert_to_datetimes(np.asarray(parse_time_option("start", config.start, TimeFormat("ISO8601"))[0]))
    option = f"--start={escape_control_characters(config.start)}"
    if (failure_count := (failure_dates <= start_date).sum()) < _MIN_FAILURE_COUNT:
        raise InputError(
            f"Too few failures precede {option}: {failure_count}, expected at least {_MIN_FAILURE_COUNT}. {remedy}"
        )
    day_count = float((fleet.as_of - start_date) / DAY)
    if day_count <= 0:
        raise InputError(f"No records follow {option}. {remedy}")
    interval = config.retrain_interval or day_count
    if day_count / interval > _MAX_TRAINING_COUNT:
        raise InputError(
            f"--retrain_interval={interval:g} needs more than {_MAX_TRAINING_COUNT} trainings. "
            f"Use at least {np.ceil(day_count / _MAX_TRAINING_COUNT):g} days."
        )
    return [str(start_date + offset * DAY).replace("T", " ") for offset in np.arange(0, day_count, interval)]


def _resolve_interval(spec: AdviceSpec, fleet: Fleet) -> AdviceSpec:
    """Returns `spec` with the default decision interval of `fleet` if it has none, so that all trainings share one."""
    interval = spec.planning.decision_interval or fit_time_scales(fleet).decision_interval
    return dataclasses.replace(spec, planning=dataclasses.replace(spec.planning, decision_interval=interval))


def _restrict_lives(lives: Lives, start_ages: np.ndarray) -> Lives:
    """Removes the service and the events up to `start_ages` [life_count]. An earlier life keeps its index."""
    is_later = lives.durations > start_ages
    return dataclasses.replace(
        lives,
        entry_ages=np.clip(start_ages, lives.entry_ages, lives.durations),
        event_observed=lives.event_observed & is_later,
        is_replaced=lives.is_replaced & is_later,
    )


def _run_jobs(
    function: Callable[..., pd.DataFrame], jobs: Sequence[tuple[Any, ...]], workers: int | None
) -> pd.DataFrame:
    """Concatenates the results of `jobs` in their order."""
    worker_count = min(workers or (compute_worker_count(len(jobs)) if is_cpu_backend() else 1), len(jobs))
    logger.info(f"Trainings to run: {len(jobs)}, {worker_count} at a time.")
    results = dict(
        run_in_workers(function, jobs, worker_count) if worker_count > 1 else enumerate(function(*job) for job in jobs)
    )
    advice = pd.concat([results[index] for index in range(len(jobs))], ignore_index=True)
    if advice.empty:
        raise InputError("No unit has a reading after --start. Choose an earlier --start.")
    return advice


def compute_ages(fleet: Fleet, date: np.datetime64) -> np.ndarray:
    """Returns the age of each life of a dated `fleet` at `date`, negative before its origin, shape [unit_count]."""
    assert fleet.origin_dates is not None
    return np.round((date - fleet.origin_dates) / DAY, 10)


def _advise_period(spec: AdviceSpec, source: Source, training_date: str, day_count: float) -> pd.DataFrame:
    """Trains on the records up to `training_date`, and advises at the rows of the next `day_count` days.

    Returns:
        The columns of `_advise_fold`, with the `machine` id, the life's `origin` and the `training_date` for `life`.
    """
    training, schema = dataclasses.replace(source, as_of=training_date).for_training()
    assert training.as_of is not None
    model = _fit_model(spec, training)
    fleet = source.load_inference_data(model.required_columns(schema), all_lives=True)
    start_ages = compute_ages(fleet, training.as_of)[fleet.unit_index]
    is_known = fleet.cycles <= start_ages + day_count
    table = _advise_rows(spec, model, fleet, is_known & (fleet.durations[fleet.unit_index] > start_ages))
    life_indices = table.pop("life").to_numpy()
    assert fleet.origin_dates is not None
    table = table.assign(machine=fleet.machine_ids[life_indices], origin=fleet.origin_dates[life_indices])
    return table[start_ages[table.index] <= table["age"]].assign(training_date=training.as_of)


def _advise_fold(spec: AdviceSpec, fleet: Fleet, is_validation: np.ndarray) -> pd.DataFrame:
    """Trains on the units outside the mask `is_validation` [unit_count], and advises at the rows of those in it.

    Returns:
        For each row: its `life` index, its `age`, `replace_in` under the policies `model` and `fixed_age`, the
        `selected` policy that gave the model's advice, and the probability `p_fail` of a failure before the next row.
    """
    model = _fit_model(spec, fleet.take_units(~is_validation))
    return _advise_rows(spec, model, fleet, is_validation[fleet.unit_index])


def _fit_model(spec: AdviceSpec, fleet: Fleet) -> LifeModel:
    model = fit_models(fleet, spec.model_type, spec.config, [spec.seed])[0][0]
    assert isinstance(model, LifeModel)
    return model


def _advise_rows(spec: AdviceSpec, model: LifeModel, fleet: Fleet, row_mask: np.ndarray) -> pd.DataFrame:
    """Advises at the rows in `row_mask`, which holds a prefix of each life. The index is that of the fleet's rows."""
    planning, ages = spec.planning, fleet.cycles[row_mask]
    table = pd.DataFrame({"life": fleet.unit_index[row_mask], "age": ages}, np.flatnonzero(row_mask))
    if table.empty:
        return table
    assert planning.decision_interval is not None
    comparison = fit_model_policies(model, planning.failure_cost, planning.decision_interval)
    assert comparison is not None
    predictions, forecast = predict_with_distribution(model, fleet.take_rows(row_mask), planning, True, warn=False)
    return table.assign(
        model=predictions["replace_in"].to_numpy(),
        fixed_age=comparison.policies["fixed_age"].compute_replacement_times(forecast, ages),
        selected=comparison.selected_name,
        p_fail=compute_step_risks(fleet, np.flatnonzero(row_mask), forecast),
    )
