"""The tables of a maintenance plan: the jobs in each week, the demand and orders for spares, and the weekly load."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd

from cmapss_jax.api.prediction import predict_with_distribution
from cmapss_jax.configs.evaluation import PlanningConfig
from cmapss_jax.configs.plan import PlanConfig, parse_component_values
from cmapss_jax.data.fleet import Fleet
from cmapss_jax.errors import InputError
from cmapss_jax.io.dates import add_days
from cmapss_jax.maintenance.policy_selection import select_policy
from cmapss_jax.maintenance.renewal import RenewalProcess
from cmapss_jax.maintenance.replacement import AgePolicy
from cmapss_jax.maintenance.replay import TIME_TOLERANCE
from cmapss_jax.maintenance.scheduling import Jobs, assign_weeks, compute_backlogs, find_week_indices, join_visits
from cmapss_jax.maintenance.workload import (
    forecast_event_counts,
    is_in_workload,
    is_running,
    make_periods_until,
    summarize_counts,
)
from cmapss_jax.rul.base import LifeModel
from cmapss_jax.rul.forecast import Forecast

_BASELINE_SAMPLE_COUNT = 100  # only their mean is reported


@dataclasses.dataclass(frozen=True)
class ComponentForecast:
    """One component's `predict` table with one row for each unit, its `forecast`, and its renewal `process`."""

    name: str
    process: RenewalProcess
    baseline_process: RenewalProcess  # without the advice: failures and any recorded schedule
    table: pd.DataFrame
    forecast: Forecast


@dataclasses.dataclass(frozen=True)
class Plan:
    """The result of `plan`.

    Attributes:
        jobs: A row for each unit and component whose replacement is advised by `until`, in the order of the work.
        spares: A row for each component and week, with the cumulative `demand` and the `order` to place.
        weeks: A row for each week, with the scheduled and the expected jobs, and the expected `backlog`.
        components: A row for each component, with its counts of units, its policy, its stock and its lead time.
    """

    jobs: pd.DataFrame
    spares: pd.DataFrame
    weeks: pd.DataFrame
    components: pd.DataFrame


def forecast_component(name: str, model: LifeModel, fleet: Fleet, planning: PlanningConfig) -> ComponentForecast:
    """Forecasts the running units of one component."""
    planning = planning.resolve_defaults(model)
    table, forecast = predict_with_distribution(model, fleet, planning, all_cycles=False)
    if forecast.is_point:
        raise InputError("This run gives point predictions, and a plan needs a distribution. Train --model=history.")
    assert planning.decision_interval is not None
    process = RenewalProcess(model, select_policy(model, planning.failure_cost, planning.decision_interval))
    baseline_process = RenewalProcess(model, AgePolicy(planning.decision_interval, np.inf))
    return ComponentForecast(name, process, baseline_process, table, forecast)


def make_plan(components: Sequence[ComponentForecast], config: PlanConfig, planning: PlanningConfig) -> Plan:
    """Builds the plan of `components` from the present to `config.until`."""
    origin = max((item.table["as_of"].max() for item in components if "as_of" in item.table), default=None)
    weeks = make_periods_until(origin, config.until, config.week_length, "week_length")
    names, ends = [component.name for component in components], weeks["end"].to_numpy()
    stocks = parse_component_values("stock", config.stock, names, int)
    lead_times = parse_component_values("lead_time", config.lead_time, names, float)
    spares, rows, demand_samples = [], [], []
    for component, stock, lead_time in zip(components, stocks, lead_times):
        # An order must cover the demand until the next week's order arrives.
        covered_times = np.minimum(np.r_[lead_time, ends + lead_time], ends[-1])
        times, time_indices = np.unique(np.r_[ends, covered_times], return_inverse=True)
        counts = forecast_event_counts(component.process, component.table, component.forecast, times)
        means, samples = counts["replacements"]
        demand, lead_time_demand, covered_demand = np.split(samples[:, time_indices], [len(ends), len(ends) + 1], 1)
        columns = summarize_counts("demand", means[time_indices[: len(ends)]], demand, planning.coverage)
        columns |= compute_orders(weeks, demand, covered_demand, stock, lead_time, config.service_level)
        spares.append(weeks.assign(**columns, baseline_demand=_forecast_baseline_demand(component, ends)))
        demand_samples.append(demand)
        rows.append(
            {
                "component": component.name,
                "unit_count": is_in_workload(component.table).sum(),
                "unforecast_count": (is_running(component.table) & ~is_in_workload(component.table)).sum(),
                "decision_interval": component.process.policy.decision_interval,
                "replacement_age": getattr(component.process.policy, "replacement_age", np.nan),
                "stock": stock,
                "lead_time": lead_time,
                "early_stockout_probability": (lead_time_demand > stock).mean() if lead_time else 0.0,
            }
        )
    spares = pd.concat(spares, keys=names, names=["component", None]).reset_index("component").reset_index(drop=True)

    if config.capacity is not None:  # the last week may be partial
        week_fractions = (weeks["end"] - weeks["start"]) / config.week_length
        weeks = weeks.assign(capacity=np.ceil(config.capacity * week_fractions - TIME_TOLERANCE).astype(int))
    jobs = _schedule_jobs(components, weeks, config, planning.failure_cost)
    # Components are independent. Each is simulated from one seed, so the samples are permuted before their sum.
    rng, sample_count = np.random.default_rng(0), min(map(len, demand_samples))
    totals = np.sum([rng.permutation(samples)[:sample_count] for samples in demand_samples], axis=0)
    mean_totals = spares.groupby("period")["demand"].sum().to_numpy()
    weeks = weeks.assign(
        scheduled=np.bincount(jobs["week"].dropna().to_numpy(int) - 1, minlength=len(weeks)),
        **summarize_counts("jobs", np.diff(mean_totals, prepend=0), np.diff(totals, prepend=0), planning.coverage),
    )
    if config.capacity is not None:
        backlogs = compute_backlogs(totals, weeks["capacity"].to_numpy().cumsum())
        weeks = weeks.assign(**summarize_counts("backlog", backlogs.mean(axis=0), backlogs, planning.coverage))
    return Plan(jobs, spares, weeks, pd.DataFrame(rows))


def compute_orders(
    weeks: pd.DataFrame,
    demand: np.ndarray,
    covered_demand: np.ndarray,
    stock: int,
    lead_time: float,
    service_level: float,
) -> dict[str, np.ndarray]:
    """Computes the order at each week's start under a periodic-review, order-up-to rule.

    Args:
        weeks: The result of `make_periods_until`.
        demand: Samples of the cumulative demand at each week's end, shape [sample_count, week_count].
        covered_demand: The same, `lead_time` later.
        stock: Parts on hand.
        lead_time: Time from an order to its delivery.
        service_level: The probability with which the stock and the orders so far cover `covered_demand`.

    Returns:
        The columns `order`, and at each week's end the cumulative `supply` and the `stockout_probability`.
    """
    supplies = np.maximum(np.quantile(covered_demand, service_level, axis=0, method="inverted_cdf"), stock)
    supplies = np.r_[stock, supplies]
    delivered_supplies = supplies[np.searchsorted(weeks["start"] + lead_time, weeks["end"])]
    return {
        "order": np.diff(supplies),
        "supply": delivered_supplies,
        "stockout_probability": (demand > delivered_supplies).mean(axis=0),
    }


def _forecast_baseline_demand(component: ComponentForecast, times: np.ndarray) -> np.ndarray:
    is_included = is_in_workload(component.table)
    forecast, ages = component.forecast.select_rows(is_included), component.table["cycle"].to_numpy(float)[is_included]
    counts = component.baseline_process.simulate_counts(
        forecast, ages, np.full(len(ages), np.inf), times, _BASELINE_SAMPLE_COUNT
    )
    return counts.replacements.mean(axis=0)


def _schedule_jobs(
    components: Sequence[ComponentForecast], weeks: pd.DataFrame, config: PlanConfig, failure_cost: float
) -> pd.DataFrame:
    starts, ends, week_length = weeks["start"].to_numpy(), weeks["end"].to_numpy(), config.week_length
    tables, delay_costs = [], []
    for component in components:
        table = component.table
        is_due = is_in_workload(table) & (table["replace_in"] <= ends[-1] + TIME_TOLERANCE * week_length).to_numpy()
        forecast = component.forecast.select_rows(is_due)
        tables.append(table[is_due].assign(component=component.name, cost_rate=1 / component.process.mean_life))
        risks = [forecast.hazard(start, week_length) * week_length for start in starts[1:]]
        delay_costs.append((failure_cost - 1) * np.column_stack([forecast.cdf(week_length), *risks]))
    table = pd.concat(tables, ignore_index=True)
    due_times, cost_rates = table[["replace_in", "cost_rate"]].to_numpy(float).T
    jobs = Jobs(pd.factorize(table["unit"], sort=True)[0], due_times, cost_rates, np.concatenate(delay_costs))
    first_job_indices = join_visits(jobs, config.visit_cost, config.capacity)
    capacities = np.asarray(weeks.get("capacity", np.full(len(weeks), np.inf)))
    week_indices = assign_weeks(jobs, first_job_indices, week_length, capacities)

    is_scheduled, week_indices = week_indices < len(weeks), np.minimum(week_indices, len(weeks) - 1)
    earliest_times = np.where(week_indices > 0, np.minimum(starts + week_length / 7, ends)[week_indices], 0)
    is_on_time = week_indices == find_week_indices(due_times[first_job_indices], week_length)
    times = np.clip(due_times[first_job_indices], np.where(is_on_time, 0, earliest_times), ends[week_indices])
    table = table.assign(
        week=pd.Series(week_indices + 1, dtype="Int64").where(is_scheduled),
        time=np.where(is_scheduled, times, np.nan),
        visit=first_job_indices,
        delay=np.where(is_scheduled, times - due_times, np.nan),
        delay_cost=jobs.delay_costs[np.arange(len(table)), week_indices],
    )
    if "start_date" in weeks:
        table["date"] = add_days(weeks["start_date"].to_numpy()[0], table["time"].to_numpy())
    table["visit_priority"] = -table.groupby("visit")["delay_cost"].transform("mean")
    table = table.sort_values(["week", "visit_priority", "visit"], kind="stable", ignore_index=True)
    table["visit"] = pd.factorize(table["visit"])[0] + 1
    columns = ["week", "time", "date", "visit", "unit", "component", "replace_in", "replace_by", "delay", "delay_cost"]
    return table.filter([*columns, "rul", "rul_low", "rul_high", "note"])
