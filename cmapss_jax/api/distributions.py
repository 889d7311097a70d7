"""Tables of the full predictive distribution: quantiles, survival functions, and the fleet's workload."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from cmapss_jax.api.components import ModelClasses, RunLike, for_each_component, open_run, split_run
from cmapss_jax.api.prediction import load_components, load_rul_model_and_fleet, predict_with_distribution
from cmapss_jax.configs.evaluation import PlanningConfig
from cmapss_jax.data.fleet import Fleet
from cmapss_jax.data.load import Data
from cmapss_jax.errors import InputError, logger
from cmapss_jax.maintenance.policy_selection import select_policy
from cmapss_jax.maintenance.renewal import RenewalProcess
from cmapss_jax.maintenance.workload import (
    DEFAULT_PERIOD_COUNT,
    forecast_event_counts,
    is_in_workload,
    is_running,
    make_periods,
    make_periods_until,
    summarize_counts,
)
from cmapss_jax.rul.base import LifeModel
from cmapss_jax.rul.forecast import Forecast
from cmapss_jax.runs.run import Run
from cmapss_jax.settings import FieldSpec, validate_value

_DEFAULT_TIME_COUNT = 51


@for_each_component
def quantiles(
    run: RunLike,
    data: Data,
    levels: Sequence[float] = (0.05, 0.25, 0.5, 0.75, 0.95),
    *,
    all_cycles: bool = False,
    model: ModelClasses = None,
    **read_options: Any,
) -> pd.DataFrame:
    """Predicts quantiles of the RUL.

    Args:
        run, data, all_cycles, model, **read_options: As for `predict`.
        levels: Probability levels, strictly between 0 and 1.

    Returns:
        A table indexed by unit and cycle, with one column for each level.
    """
    if not all(0 < level < 1 for level in levels):
        raise InputError(f"levels must be strictly between 0 and 1, such as [0.05, 0.5, 0.95]; got {levels}.")
    rul_model, fleet = load_rul_model_and_fleet(run, data, all_cycles, model, read_options)
    index, forecast = _predict_distribution(rul_model, fleet, all_cycles)
    return pd.DataFrame({level: forecast.quantile(level) for level in levels}, index)


def survival_curves(
    run: RunLike,
    data: Data,
    times: Sequence[float] | None = None,
    *,
    all_cycles: bool = False,
    model: ModelClasses = None,
    **read_options: Any,
) -> pd.DataFrame:
    """Predicts the survival function, P(RUL > time).

    Args:
        run, data, all_cycles, model, **read_options: As for `predict`.
        times: Cycles after each row. The default is a grid from 0 to the maximum age in training.

    Returns:
        A table indexed by unit and cycle, with one column for each time.
    """
    run = open_run(run, model)
    if times is None:
        models = [part.model for part in split_run(run, None, read_options)[0].values()]
        ages = [part.lifetimes.max_observed_age for part in models if isinstance(part, LifeModel)]
        times = np.linspace(0, max(ages, default=0), _DEFAULT_TIME_COUNT).tolist()
    return _predict_survival(run, data, times, all_cycles, **read_options)


@for_each_component
def _predict_survival(
    run: RunLike, data: Data, times: Sequence[float], all_cycles: bool, **read_options: Any
) -> pd.DataFrame:
    rul_model, fleet = load_rul_model_and_fleet(run, data, all_cycles, None, read_options)
    index, forecast = _predict_distribution(rul_model, fleet, all_cycles)
    survival = pd.DataFrame({time: 1 - forecast.cdf(time) for time in times}, index)
    survival.loc[np.isnan(forecast.mean())] = np.nan
    return survival


@for_each_component
def predict_hazard(
    run: RunLike,
    data: Data,
    times: Sequence[float],
    interval: float | None = None,
    *,
    all_cycles: bool = False,
    model: ModelClasses = None,
    **read_options: Any,
) -> pd.DataFrame:
    """Predicts the hazard rate in failures per cycle, P(RUL <= time + interval | RUL > time) / interval.

    Args:
        run, data, all_cycles, model, **read_options: As for `predict`.
        times: Cycles after each row.
        interval: Cycles over which the rate is taken. Default: the run's decision interval.

    Returns:
        A table indexed by unit and cycle, with one column for each time.
    """
    validate_value("interval", interval, FieldSpec(low=1e-9, allows_none=True))
    rul_model, fleet = load_rul_model_and_fleet(run, data, all_cycles, model, read_options)
    index, forecast = _predict_distribution(rul_model, fleet, all_cycles)
    interval = interval or rul_model.lifetimes.spans.decision_interval
    hazard = pd.DataFrame({time: forecast.hazard(time, interval) for time in times}, index)
    hazard.loc[np.isnan(forecast.mean())] = np.nan
    return hazard


def workload(
    run: RunLike,
    data: Data,
    *,
    periods: int = DEFAULT_PERIOD_COUNT,
    until: object = None,
    horizon: float | None = PlanningConfig.horizon,
    coverage: float = PlanningConfig.coverage,
    failure_cost: float = PlanningConfig.failure_cost,
    decision_interval: float | None = PlanningConfig.decision_interval,
    model: ModelClasses = None,
    **read_options: Any,
) -> pd.DataFrame:
    """Forecasts the number of failures and replacements in each future period.

    Args:
        run, data, coverage, failure_cost, decision_interval, model, **read_options: As for `predict`.
        periods: Number of periods.
        until: If given, the date or the number of cycles at which the last period ends. It replaces `periods`.
        horizon: Length of a period, in cycles.

    Returns:
        One row for each period, and for each `component` if the run has several. `failures` assumes no preventive
        replacement, `planned` counts the current advice, and `replacements` follows the updated advice, and includes
        failures and later lives. The first and last have cumulative `total_` columns, and `_low` and `_high` bounds.
    """
    validate_value("periods", periods, FieldSpec(low=1, high=100, value_type=int))
    planning = PlanningConfig(coverage, horizon, None, failure_cost, decision_interval)
    run, tables = open_run(run, model), {}
    components = load_components(run, data, False, model, read_options)
    planning = planning.resolve_common_horizon(rul_model for _, rul_model, _ in components)
    for name, rul_model, fleet in components:
        table, forecast = predict_with_distribution(rul_model, fleet, planning, all_cycles=False)
        if excluded_count := (is_running(table) & ~is_in_workload(table)).sum():
            logger.warning(
                f"{fleet.source}: the workload excludes {excluded_count:,} running units with no prediction."
            )
        component_planning = planning.resolve_defaults(rul_model)
        tables[name] = make_workload_table(rul_model, table, forecast, component_planning, periods, until)
    table = pd.concat(tables, names=["component", None])
    return (table if isinstance(run, Run) else table.reset_index("component")).reset_index(drop=True)


def make_workload_table(
    model: LifeModel,
    table: pd.DataFrame,
    forecast: Forecast,
    planning: PlanningConfig,
    period_count: int = DEFAULT_PERIOD_COUNT,
    until: object = None,
) -> pd.DataFrame:
    """Builds the table of `workload` from a `predict` table with one row for each unit, and its `forecast`."""
    assert planning.horizon is not None and planning.decision_interval is not None
    origin = table["as_of"].max() if "as_of" in table else None
    if until is None:
        periods = make_periods(origin, planning.horizon * np.arange(period_count + 1))
    else:
        periods = make_periods_until(origin, until, planning.horizon, "horizon")
    ends = periods["end"].to_numpy()

    is_included = is_in_workload(table)
    if forecast.is_point:  # a point model has no interval or replacement time, and no information beyond its cap
        rul = np.where(table.get("at_cap", np.zeros(len(table))) == 0, table["rul"], np.inf)[is_included]
        totals = (rul[:, None] <= ends).sum(axis=0).astype(float)
        totals[ends > (model.training_cap or np.inf)] = np.nan
        return periods.assign(failures=np.diff(totals, prepend=0), total_failures=totals)

    process = RenewalProcess(model, select_policy(model, planning.failure_cost, planning.decision_interval))
    for name, (means, samples) in forecast_event_counts(process, table, forecast, ends).items():
        if name == "replacements":
            planned_totals = (table["replace_in"].to_numpy()[is_included, None] <= ends).sum(axis=0)
            periods["planned"] = np.diff(planned_totals, prepend=0)
        periods = periods.assign(
            **summarize_counts(name, np.diff(means, prepend=0), np.diff(samples, prepend=0), planning.coverage),
            **summarize_counts(f"total_{name}", means, samples, planning.coverage),
        )
    return periods


def _predict_distribution(model: LifeModel, fleet: Fleet, all_cycles: bool) -> tuple[pd.MultiIndex, Forecast]:
    table, forecast = predict_with_distribution(model, fleet, PlanningConfig(), all_cycles)
    if forecast.is_point:
        raise InputError("This run gives point predictions and no distribution. Use predict, or train --model=history.")
    return pd.MultiIndex.from_frame(table[["unit", "cycle"]]), forecast
