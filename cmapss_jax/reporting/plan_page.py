"""`plan`: the jobs and the spares up to a date, as two tables and a page."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from cmapss_jax.api.components import ModelClasses, RunLike, open_run, split_run
from cmapss_jax.api.planning import Plan, forecast_component, make_plan
from cmapss_jax.api.prediction import load_components
from cmapss_jax.configs.evaluation import PlanningConfig
from cmapss_jax.configs.plan import PlanConfig
from cmapss_jax.data.load import Data
from cmapss_jax.errors import InputError, escape_control_characters, logger
from cmapss_jax.io.writers import write_table
from cmapss_jax.outputs import validate_output_path
from cmapss_jax.reporting import plotting
from cmapss_jax.reporting.formatting import (
    TimeUnit,
    format_count,
    format_date,
    format_number,
    format_percent,
    format_probability,
    infer_time_unit,
)
from cmapss_jax.reporting.page import TableColumn, embed_figures, get_data_name, write_page
from cmapss_jax.reporting.workload_view import format_expected_counts, style_count_axes

_MAX_LISTED_JOB_COUNT = 500


def plan(
    run: RunLike,
    data: Data,
    out: str | Path | None = None,
    *,
    until: object,
    capacity: int | None = None,
    lead_time: float | Mapping[str, float] | str = 0,
    stock: int | Mapping[str, int] | str = 0,
    service_level: float = PlanConfig.service_level,
    visit_cost: float = PlanConfig.visit_cost,
    week_length: float = PlanConfig.week_length,
    coverage: float = PlanningConfig.coverage,
    failure_cost: float = PlanningConfig.failure_cost,
    decision_interval: float | None = None,
    overwrite: bool = False,
    model: ModelClasses = None,
    **read_options: Any,
) -> Plan:
    """Schedules the advised replacements, and forecasts the demand for spares, including that of later lives.

    Args:
        run, data, coverage, failure_cost, decision_interval, model, **read_options: As for `predict`.
        out: If given, a directory for jobs.csv, spares.csv and plan.html.
        until: The last date of the plan or, for records by age, the number of cycles ahead.
        capacity: Jobs that can be done in a week. By default there is no limit.
        lead_time: Days or cycles from an order to its delivery: one number, or a mapping from each component.
        stock: Spares on hand: one number for every component, or a mapping from each component.
        service_level: Probability that the stock and the orders meet the demand up to any date.
        visit_cost: Cost of a separate visit to a machine, in preventive replacements.
        week_length: Days or cycles in a week.
        overwrite: Whether files in `out` may be replaced even if `plan` did not write them.

    Returns:
        The tables of the plan.
    """
    config = PlanConfig(
        str(until), capacity, _format_option(lead_time), _format_option(stock), service_level, visit_cost, week_length
    )
    planning = PlanningConfig(coverage, failure_cost=failure_cost, decision_interval=decision_interval)
    if out is not None:
        if Path(out).expanduser().is_file():
            raise InputError(f"{escape_control_characters(out)} is a file. Pass a directory as --out.")
        for name in ("jobs.csv", "spares.csv", "plan.html"):
            validate_output_path(Path(out, name), [data, *read_options.values()], "plan", overwrite)
    run = open_run(run, model)
    components = load_components(run, data, False, model, read_options)
    result = make_plan([forecast_component(*component, planning) for component in components], config, planning)

    fleet, first_run = components[0][2], next(iter(split_run(run, model, read_options)[0].values()))
    time_unit = infer_time_unit(fleet, first_run.recipe.columns.cycle)
    warnings = _format_warnings(result, config, time_unit)
    for warning in warnings:
        logger.warning(warning)
    if out is not None:
        write_table(result.jobs, Path(out, "jobs.csv"))
        write_table(result.spares, Path(out, "spares.csv"))
        _write_plan_page(result, config, planning, time_unit, warnings, get_data_name(fleet), Path(out, "plan.html"))
    return result


def _format_option(value: object) -> str:
    return ",".join(f"{name}={number}" for name, number in value.items()) if isinstance(value, Mapping) else str(value)


def _format_warnings(result: Plan, config: PlanConfig, time_unit: TimeUnit) -> list[str]:
    """States by how much the work exceeds the capacity, which stock is at risk, and which units are excluded."""
    sentences, weeks, jobs = [], result.weeks, result.jobs
    if config.capacity is not None:
        late_count, unscheduled_count = (jobs["delay"] > 0).sum(), jobs["week"].isna().sum()
        peak = weeks.loc[weeks["backlog"].idxmax()]
        limit = f"The capacity of {format_count(config.capacity, 'job')} a week"
        if peak["backlog"] >= 1:
            total, duration = weeks["jobs"].sum(), max(weeks["end"].iloc[-1] / config.week_length, 1)
            shortfall = total - weeks["capacity"].sum()
            predicate = (
                f"is short by {format_count(round(shortfall), 'job')}" if shortfall >= 1 else "is exceeded at times"
            )
            sentences.append(
                f"{limit} {predicate}: expect {format_count(round(total), 'job')} in {format_count(duration, 'week')}, "
                f"which take {math.ceil(total / duration):,} a week on average. The expected backlog peaks at "
                f"{format_count(round(peak['backlog']), 'job')} in week {peak['period']:.0f}."
            )
        if late_count or unscheduled_count:
            due_times = np.sort(jobs["replace_in"].to_numpy())
            required = np.searchsorted(due_times, weeks["end"], side="right") / weeks["period"]
            sentences.append(
                f"{limit} delays {late_count:,} of {format_count(len(jobs), 'advised job')}, and leaves "
                f"{unscheduled_count:,} with no week. To do each by its due week takes "
                f"{math.ceil(required.max()):,} a week."
            )
    for row in result.components.to_dict("records"):
        name = escape_control_characters(row["component"])
        if row["early_stockout_probability"] > 1 - config.service_level:
            sentences.append(
                f"{name}: the stock of {row['stock']:,} runs out before an order can arrive, in "
                f"{time_unit.format_duration(row['lead_time'])}, with a probability of "
                f"{format_probability(row['early_stockout_probability'])}."
            )
        if row["unforecast_count"]:
            sentences.append(
                f"{name}: the plan excludes {format_count(row['unforecast_count'], 'running unit')} with no forecast."
            )
    return sentences


@plotting.use_default_style()
def _write_plan_page(
    result: Plan,
    config: PlanConfig,
    planning: PlanningConfig,
    time_unit: TimeUnit,
    warnings: list[str],
    data_name: str,
    out: Path,
) -> None:
    weeks, interval_label = result.weeks, f"{format_percent(planning.coverage)} interval"
    is_dated = "end_date" in weeks
    span = (
        f"by {_format_times(weeks, 'end')[-1]}"
        if is_dated
        else f"in {time_unit.format_duration(weeks['end'].iloc[-1])}"
    )
    time_note = "" if is_dated else f"{time_unit.plural} from now"
    week_columns = [
        TableColumn("Week", list(map(str, weeks["period"])), "short"),
        TableColumn("Ending", _format_times(weeks, "end"), "short", time_note),
    ]
    summary, sections = [], []
    for index, row in enumerate(result.components.to_dict("records")):
        name = escape_control_characters(row["component"])
        spares = result.spares[result.spares["component"] == row["component"]]
        summary.append(
            f"{name}: expect to use {format_expected_counts(spares, 'demand')[-1]} parts {span}, in "
            f"{format_count(row['unit_count'], 'running unit')}. With {row['stock']:,} in stock, order "
            f"{spares['order'].iloc[0]:,} now, and {spares['order'].sum():,} in all. {_format_policy(row, time_unit)} "
            f"Without the advice, expect to use {format_number(spares['baseline_demand'].iloc[-1])}."
        )
        columns = [
            TableColumn("Order", _format_numbers(spares["order"]), "number", "at the week's start"),
            TableColumn("Demand", format_expected_counts(spares, "demand"), "number", "cumulative"),
            TableColumn("Stock and deliveries", _format_numbers(spares["supply"]), "number", "cumulative"),
            TableColumn(
                "Stockout", list(map(format_probability, spares["stockout_probability"])), "number", "probability"
            ),
        ]
        figures = embed_figures({f"demand-{index}": _plot_demand(spares, time_note, interval_label)})
        sections.append({"component": name, "columns": week_columns + columns, "figures": figures})

    load_columns = [
        TableColumn("Scheduled", _format_numbers(weeks["scheduled"]), "number", "on today's advice"),
        TableColumn("Expected", format_expected_counts(weeks, "jobs"), "number", "all jobs"),
    ]
    if "backlog" in weeks:
        load_columns.append(TableColumn("Backlog", format_expected_counts(weeks, "backlog"), "number", "expected"))
    write_page(
        "plan.html",
        out,
        title=f"Maintenance plan: {data_name}",
        data_name=data_name,
        origin=f"It starts on {_format_times(weeks, 'start')[0]}."
        if is_dated
        else f"A week is {time_unit.format_duration(config.week_length)}.",
        summary=summary + warnings,
        load_columns=week_columns + load_columns,
        load_figures=embed_figures({"load": _plot_load(weeks, config.capacity, interval_label)}),
        job_count=len(result.jobs),
        job_columns=_make_job_columns(result.jobs.head(_MAX_LISTED_JOB_COUNT), time_unit, time_note),
        sections=sections,
        interval_label=interval_label,
        service_level=format_percent(config.service_level),
    )


def _format_policy(row: Mapping[Any, Any], time_unit: TimeUnit) -> str:
    age = row["replacement_age"]
    rule = f"replaces by an age of {time_unit.format_duration(age)}" if np.isfinite(age) else "replaces nothing early"
    return (
        f"The advice {'follows the forecasts' if np.isnan(age) else rule}, with a decision every "
        f"{time_unit.format_duration(row['decision_interval'])}."
    )


def _format_numbers(values: pd.Series) -> list[str]:
    return list(map(format_number, values))


def _format_times(table: pd.DataFrame, column_name: str, date_column_name: str = "") -> list[str]:
    dates = table.get(date_column_name or f"{column_name}_date")
    return _format_numbers(table[column_name]) if dates is None else list(map(format_date, dates))


def _make_job_columns(jobs: pd.DataFrame, time_unit: TimeUnit, time_note: str) -> list[TableColumn]:
    return [
        TableColumn("Unit", list(map(escape_control_characters, jobs["unit"]))),
        TableColumn("Component", list(map(escape_control_characters, jobs["component"]))),
        TableColumn("Week", [text or "none" for text in _format_numbers(jobs["week"])], "number"),
        TableColumn("Visit", _format_numbers(jobs["visit"]), "number"),
        TableColumn("Scheduled", _format_times(jobs, "time", "date"), "short", time_note),
        TableColumn("Due", _format_times(jobs, "replace_in", "replace_by"), "short", time_note),
        TableColumn("Delay", _format_numbers(jobs["delay"]), "number", time_unit.plural),
        TableColumn("Cost of a week's delay", _format_numbers(jobs["delay_cost"]), "number", "in replacements"),
    ]


def _plot_load(weeks: pd.DataFrame, capacity: int | None, interval_label: str) -> Figure:
    caption = "Expected jobs include failures, replacements not yet advised, and replacements of new parts."
    figure, axes = plotting.make_figure("Jobs in each week", "Week", "Jobs", caption, size=(11, 3.2))
    axes.bar(weeks["period"], weeks["jobs"], 0.7, color=plotting.BLUE, alpha=0.75, label="Expected")
    axes.vlines(weeks["period"], weeks["jobs_low"], weeks["jobs_high"], color=plotting.GRAY, label=interval_label)
    axes.plot(weeks["period"], weeks["scheduled"], "D", color=plotting.ORANGE, label="Scheduled")
    if capacity is not None:
        axes.axhline(capacity, color=plotting.RED, linestyle="--", label="Capacity")
    axes.xaxis.set_major_locator(plotting.make_integer_locator())
    style_count_axes(axes)
    return figure


def _plot_demand(spares: pd.DataFrame, time_note: str, interval_label: str) -> Figure:
    caption = "Parts used and parts available up to the end of each week, if the orders are placed."
    figure, axes = plotting.make_figure("Cumulative demand", time_note.capitalize(), "Parts", caption, size=(11, 3.2))
    times = spares.get("end_date", spares["end"])
    axes.plot(times, spares["demand"], ".-", color=plotting.BLUE, label="Expected demand")
    axes.fill_between(
        times, spares["demand_low"], spares["demand_high"], color=plotting.BLUE, alpha=0.2, label=interval_label
    )
    axes.plot(times, spares["baseline_demand"], ":", color=plotting.GRAY, label="Without the advice")
    axes.plot(times, spares["supply"], ".--", color=plotting.GREEN, label="Stock and deliveries")
    if "end_date" in spares:
        plotting.set_date_axis(axes, 5, None)
    style_count_axes(axes)
    return figure
