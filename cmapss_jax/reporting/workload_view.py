"""The report's workload section: a summary, a table and bar charts, all derived from one workload table."""

import base64
import dataclasses
import io
import math

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cmapss_jax.api.distributions import make_workload_table
from cmapss_jax.io.writers import write_csv
from cmapss_jax.maintenance.workload import is_in_workload, is_running
from cmapss_jax.reporting import plotting
from cmapss_jax.reporting.formatting import format_count, format_date, format_interval, format_number, format_percent
from cmapss_jax.reporting.page import TableColumn
from cmapss_jax.reporting.plotting import BLUE, GRAY, ORANGE, RED
from cmapss_jax.reporting.predictions import FleetPredictions, ReportInputs

_MIN_RELIABLE_FAILURE_COUNT = 20  # with fewer training failures, the intervals of cumulative counts can undercover
_MAX_TICK_COUNT = 6
_COLUMN_HEADINGS = {
    "planned": ("Due on today's advice", "in the period"),
    "replacements": ("Replacements expected", "in the period"),
    "total_replacements": ("Spares needed", "cumulative"),
    "failures": ("Failures if nothing is replaced", "in the period"),
    "total_failures": ("Failures if nothing is replaced", "cumulative"),
}


@dataclasses.dataclass(frozen=True)
class WorkloadView:
    """The template context of the workload section."""

    summary: str
    columns: list[TableColumn]
    explanation: list[str]
    figures: dict[str, Figure]
    csv_url: str


def make_workload_view(latest: FleetPredictions, until: object = None) -> WorkloadView | None:
    """Builds the workload section, or returns None if no running unit has an RUL forecast."""
    inputs = latest.inputs
    if inputs.rul_model is None or latest.forecast is None or not is_in_workload(latest.table).any():
        return None
    periods = make_workload_table(inputs.rul_model, latest.table, latest.forecast, inputs.planning, until=until)
    periods = periods.dropna(subset="failures")
    if periods.empty:
        return None

    title = "Failures if nothing is replaced"
    caption = "Units expected to fail in each period, if none is replaced first."
    figures = {"failures_ahead": _plot_counts(inputs, periods, "failures", RED, title, caption)}
    if "replacements" in periods:
        caption = "Units expected to be replaced in each period, if you renew the advice and follow it."
        figures["replacements_ahead"] = _plot_counts(inputs, periods, "replacements", BLUE, "Replacements", caption)
    summary, columns = _format_summary(inputs, periods), _make_columns(inputs, periods)
    write_csv(periods, buffer := io.BytesIO())
    csv_url = "data:text/csv;base64," + base64.b64encode(buffer.getvalue()).decode()
    return WorkloadView(summary, columns, _explain_workload(latest), figures, csv_url)


def format_expected_counts(periods: pd.DataFrame, column_name: str) -> list[str]:
    """Formats each period's expected count, followed by its interval if it has one."""
    means = [format_number(round(count, 1)) for count in periods[column_name]]
    if f"{column_name}_low" not in periods:
        return means
    intervals = map(format_interval, periods[f"{column_name}_low"], periods[f"{column_name}_high"])
    return [f"{mean} ({interval})" for mean, interval in zip(means, intervals)]


def _format_summary(inputs: ReportInputs, periods: pd.DataFrame) -> str:
    period = f"In the next {inputs.time_unit.format_duration(periods['end'].iloc[0])}"
    if "end_date" in periods:
        period = f"By {format_date(periods['end_date'].iloc[0])}"
    failures = format_expected_counts(periods, "failures")[0]
    if "replacements" not in periods:
        return f"{period}, expect {failures} to fail if nothing is replaced."
    replacements = format_expected_counts(periods, "replacements")[0]
    return (
        f"{period}, today's advice is to replace {format_count(periods['planned'].iloc[0], 'unit')}. As new readings "
        f"come in, expect to replace {replacements}. If nothing is replaced, expect {failures} to fail. "
        f"Over all periods, expect to use {format_expected_counts(periods, 'total_replacements')[-1]} spares."
    )


def _make_columns(inputs: ReportInputs, periods: pd.DataFrame) -> list[TableColumn]:
    if "end_date" in periods:
        period_column = TableColumn("Period ending", list(map(format_date, periods["end_date"])), "short")
    else:
        intervals = map(format_interval, periods["start"], periods["end"])
        texts = [f"{interval} {inputs.time_unit.plural}" for interval in intervals]
        period_column = TableColumn("Period", texts, "short", "from now")
    return [period_column] + [
        TableColumn(label, format_expected_counts(periods, name), "number", subheading)
        for name, (label, subheading) in _COLUMN_HEADINGS.items()
        if name in periods
    ]


def _explain_workload(latest: FleetPredictions) -> list[str]:
    inputs, table = latest.inputs, latest.table
    is_included = is_in_workload(table)
    sentences = [f"This counts {format_count(is_included.sum(), 'running unit')}."]
    if table["replace_in"].notna().any():
        sentences += [
            f"Brackets hold the {format_percent(inputs.planning.coverage)} prediction interval, which allows for "
            "errors that the units' forecasts share.",
            "Replacements include failures, replacements of the new units, and any recorded schedule.",
            "Today's advice replaces distant units early, to be safe. New readings usually move those dates back, and "
            "the expected replacements allow for that.",
        ]
    else:
        sentences.append("This model gives no interval, and cannot count past its RUL cap.")
    if (failure_count := inputs.runs[0].model.held_out.get("failures", np.inf)) < _MIN_RELIABLE_FAILURE_COUNT:
        sentences.append(f"The model was validated on only {failure_count:g} failures, so totals may be off by more.")
    if excluded_count := (~is_included & is_running(table)).sum():
        sentences.append(f"It leaves out {format_count(excluded_count, 'unit')} with no forecast.")
    if stale_count := (inputs.fleet.silence[is_included] > inputs.horizon).sum():
        sentences.append(
            f"It includes {format_count(stale_count, 'unit')} not read for over "
            f"{inputs.time_unit.format_duration(inputs.horizon)}: list in --retirements any that have left service."
        )
    return sentences


def _plot_counts(
    inputs: ReportInputs, periods: pd.DataFrame, column_name: str, color: str, title: str, caption: str
) -> Figure:
    is_dated = "end_date" in periods
    x_label = "Period ending" if is_dated else f"Period ending ({inputs.time_unit.plural} from now)"
    figure, axes = plotting.make_figure(title, x_label, "Units", caption, size=(5, 3))
    positions = np.arange(len(periods))
    axes.bar(positions, periods[column_name], 0.7, color=color, alpha=0.75, label="Expected")
    if column_name == "replacements":
        axes.plot(positions, periods["planned"], "D", color=ORANGE, zorder=3, label="Today's advice")
    if f"{column_name}_low" in periods:
        lower, upper = periods[f"{column_name}_low"], periods[f"{column_name}_high"]
        label = f"{format_percent(inputs.planning.coverage)} interval"
        axes.vlines(positions, lower, upper, color=GRAY, linewidth=2, label=label)
    ticks = positions[:: -math.ceil(len(periods) / _MAX_TICK_COUNT)][::-1]
    if is_dated:
        axes.set_xticks(ticks, list(map(format_date, periods["end_date"].iloc[ticks])), fontsize=8, rotation=20)
    else:
        axes.set_xticks(ticks, list(map(format_number, periods["end"].iloc[ticks])))
    style_count_axes(axes)
    return figure


def style_count_axes(axes: Axes) -> None:
    """Gives `axes` an integer y axis from 0, and a legend."""
    axes.set_ylim(0, max(axes.get_ylim()[1], 1))
    axes.yaxis.set_major_locator(plotting.make_integer_locator())
    plotting.add_legend(axes)
