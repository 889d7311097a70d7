"""`backtest`: the cost of the replacement advice on recorded history, as a table or a page."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cmapss_jax.api.components import map_components
from cmapss_jax.configs.common import SeedConfig
from cmapss_jax.configs.evaluation import BacktestConfig, PlanningConfig
from cmapss_jax.data.components import split_source
from cmapss_jax.data.event_tables import ANY_COMPONENT
from cmapss_jax.data.load import Data, Source
from cmapss_jax.errors import InputError, escape_control_characters
from cmapss_jax.evaluation.backtest import DAY, AdviceSpec, Backtest, compute_ages, run_backtest, summarize_backtest
from cmapss_jax.io.readers import cache_tables
from cmapss_jax.io.suffixes import PAGE_SUFFIXES
from cmapss_jax.io.writers import write_table
from cmapss_jax.models.registry import ModelLike, get_model_name, make_config, model_class
from cmapss_jax.outputs import validate_output_path
from cmapss_jax.reporting import plotting
from cmapss_jax.reporting.formatting import format_count, format_number, format_values
from cmapss_jax.reporting.page import TableColumn, embed_figures, get_data_name, write_page
from cmapss_jax.rul.calibration import CalibratedModel
from cmapss_jax.settings import pop_fields

COST_DECIMALS = 8
_LABELS = {
    "recorded": "As recorded",
    "run_to_failure": "Run to failure",
    "fixed_age": "Best fixed age",
    "model": "The model's advice",
}
_COLORS = {"recorded": plotting.GRAY, "fixed_age": plotting.ORANGE, "model": plotting.BLUE}


def backtest(
    data: Data,
    out: str | Path | None = None,
    *,
    start: object = None,
    retrain_interval: float | None = None,
    failure_cost: float = PlanningConfig.failure_cost,
    decision_interval: float | None = None,
    model: ModelLike = "history",
    seed: int = 0,
    workers: int | None = None,
    overwrite: bool = False,
    **options: Any,
) -> pd.DataFrame:
    """Replays the replacement advice on records that its model has not seen, beside three simple policies.

    Args:
        data: The records, with their failures.
        out: If given, a table or an HTML page to write.
        start: The date from which the advice is followed. Records without dates use folds of units instead.
        retrain_interval: Days between trainings. By default the model is trained once, at `start`.
        failure_cost, decision_interval: As for `predict`.
        model, seed, **options: As for `train`.
        workers: Number of processes for the trainings. By default, one for each CPU core.
        overwrite: Whether `out` may replace a file that is not an earlier backtest.

    Returns:
        A row for each `component` and `policy`, with its `cost_rate` in preventive replacements per unit of time.
    """
    if out is not None:
        validate_output_path(out, [data, *options.values()], "backtest", overwrite)
    SeedConfig(seed)  # constructing a config validates its fields
    config = BacktestConfig(None if start is None else str(start), retrain_interval, workers)
    planning = PlanningConfig(failure_cost=failure_cost, decision_interval=decision_interval)
    source, model_type = Source(data, **pop_fields(Source, options)), model_class(model)
    if not issubclass(model_type, CalibratedModel):
        name = escape_control_characters(get_model_name(model))
        raise InputError(f"--model={name} fits no replacement policy. Use history, trees or wear.")
    spec = AdviceSpec(model_type, make_config(model, None, source.subset, options), seed, planning)

    with cache_tables():
        sources = split_source(source) or {"": source}
        if ANY_COMPONENT in sources:  # competing risks, for which the unit is replaced as a whole
            sources = {ANY_COMPONENT: sources[ANY_COMPONENT]}
        results = list(map_components(lambda part: run_backtest(part, spec, config), sources).values())
    tables = [summarize_backtest(result) for result in results]
    table = pd.concat(tables, ignore_index=True)
    if out is not None and Path(out).suffix.lower() in PAGE_SUFFIXES:
        write_backtest_page(results, tables, out)
    elif out is not None:
        write_table(table, out, decimals=COST_DECIMALS)
    return table


@plotting.use_default_style()
def write_backtest_page(results: list[Backtest], tables: list[pd.DataFrame], out: str | Path) -> Path:
    """Writes a section for each component, from its result and the table of `summarize_backtest`."""
    sections = [
        {
            "component": escape_control_characters(result.component),
            "summary": _format_summary(result, table.set_index("policy")),
            "columns": _make_columns(result, table),
            "figures": embed_figures(
                {
                    f"cost-{index}": _plot_cumulative_cost(result),
                    f"failures-{index}": _plot_cumulative_failures(result),
                }
            ),
            "method": _format_method(result),
        }
        for index, (result, table) in enumerate(zip(results, tables))
    ]
    has_schedule = any(result.outcomes["recorded"].is_replaced.any() for result in results)
    data_name = get_data_name(results[0].fleet)
    title = f"Backtest of the replacement advice: {data_name}"
    return write_page(
        "backtest.html", out, title=title, data_name=data_name, sections=sections, has_schedule=has_schedule
    )


def _format_summary(result: Backtest, table: pd.DataFrame) -> list[str]:
    recorded, model, fixed_age = (table.loc[policy].to_dict() for policy in ("recorded", "model", "fixed_age"))
    sentences = []
    for subject, row in (("Following the model's advice", model), ("The best fixed age", fixed_age)):
        if np.isfinite(row["saving"]):
            change = f"{abs(row['saving']):.0%} {'less' if row['saving'] >= 0 else 'more'} than"
            is_uncertain = row["saving_low"] < 0 < row["saving_high"]
            sentences.append(
                f"{subject} would have cost {'the same as' if row['saving'] == 0 else change} the recorded practice, "
                f"for the same time in service.{' That difference could be chance.' if is_uncertain else ''}"
            )
    advised_count = result.outcomes["model"].is_advised.sum()
    sentences.insert(
        1,
        f"The advice avoids {model['failures_avoided']:,} of {format_count(recorded['failure_count'], 'failure')} "
        f"with {format_count(advised_count, 'early replacement')}, which give up at least "
        f"{format_count(model['life_given_up'], result.time_unit)} of life "
        f"({model['life_given_up'] / recorded['service_time']:.1%} of the recorded service).",
    )
    return sentences


def _format_method(result: Backtest) -> str:
    planning, fleet = result.spec.planning, result.fleet
    assert planning.decision_interval is not None
    trainings = format_count(result.training_count, "training")
    if result.start_date is None:
        protocol = f"The records have no dates, so the replay uses {trainings}, each without the units that it advises."
    else:
        dates = " to ".join(np.datetime_as_string(np.array([result.start_date, fleet.as_of]), "D"))
        protocol = f"The replay runs from {dates}, with {trainings} on earlier records only."
    if fallback_fraction := (result.advice["selected"] != "model").mean():
        protocol += f" At {fallback_fraction:.0%} of the readings the advice was a simple policy, as training chose."
    return (
        f"{protocol} A planned replacement costs 1 and a failure {planning.failure_cost:g}, and decisions come every "
        f"{format_count(planning.decision_interval, result.time_unit)}. Intervals are 95% intervals from resampling "
        "units."
    )


def _make_columns(result: Backtest, table: pd.DataFrame) -> list[TableColumn]:
    def format_intervals(name: str, template: str) -> list[str]:
        values, lows, highs = (format_values(100 * table[name + suffix], template) for suffix in ("", "_low", "_high"))
        return [f"{value} ({low} to {high})" if value else "" for value, low, high in zip(values, lows, highs)]

    has_schedule, unit = result.outcomes["recorded"].is_replaced.any(), result.time_unit
    labels = _LABELS | ({"run_to_failure": "Run to failure (estimated)"} if has_schedule else {})
    columns = [
        TableColumn("Policy", list(table["policy"].map(labels)), "name"),
        TableColumn("Cost", format_intervals("cost_rate", "{:#.3g}"), "number", f"per 100 {unit}s in service"),
        TableColumn("Saving", ["", *format_intervals("saving", "{:.0f}%")[1:]], "number"),
    ]
    for name, label, subheading in (
        ("failure_count", "Failures", ""),
        ("failures_avoided", "Failures avoided", ""),
        ("replacement_count", "Planned replacements", ""),
        ("life_given_up", "Life given up", f"{unit}s"),
    ):
        columns.append(TableColumn(label, list(map(format_number, table[name])), "number", subheading))
    if has_schedule:
        texts = format_values(100 * table["unscheduled_cost_rate"], "{:#.3g}")
        columns.append(TableColumn("Cost without the recorded schedule", texts, "number", "estimated"))
    return columns


def _plot_cumulative_cost(result: Backtest) -> Figure:
    caption = "Each policy's cost is scaled to the recorded time in service, since early replacements shorten it."
    figure, axes = _make_time_figure(result, "Cumulative cost", "Cost, in planned replacements", caption)
    recorded_time = result.outcomes["recorded"].service_times.sum()
    for policy, outcomes in result.outcomes.items():
        costs = outcomes.compute_costs(result.spec.planning.failure_cost)
        costs = costs * recorded_time / (outcomes.service_times.sum() or np.nan)
        _plot_cumulative_sum(
            axes, result, np.arange(len(costs)), outcomes.end_ages, costs, _LABELS[policy], _COLORS[policy]
        )
    plotting.add_legend(axes)
    return figure


def _plot_cumulative_failures(result: Backtest) -> Figure:
    caption = (
        "The forecast is of the recorded lives, from one reading to the next, and should track the observed failures."
    )
    figure, axes = _make_time_figure(result, "Forecast and observed failures", "Cumulative failures", caption)
    advice, life_indices = result.advice, np.arange(len(result.fleet.units))
    for policy, label in (("recorded", "Observed"), ("model", "Left under the advice")):
        outcomes = result.outcomes[policy]
        _plot_cumulative_sum(axes, result, life_indices, outcomes.end_ages, outcomes.has_failed, label, _COLORS[policy])
    forecast_arrays = advice["life"].to_numpy(), advice["age"].to_numpy(), advice["p_fail"].fillna(0).to_numpy()
    _plot_cumulative_sum(axes, result, *forecast_arrays, "Forecast", plotting.GREEN)
    plotting.add_legend(axes)
    return figure


def _make_time_figure(result: Backtest, title: str, y_label: str, caption: str) -> tuple[Figure, Axes]:
    x_label = f"Age ({result.time_unit}s)" if result.start_date is None else ""
    figure, axes = plotting.make_figure(title, x_label, y_label, caption)
    if result.start_date is not None:
        plotting.set_date_axis(axes)
    return figure, axes


def _plot_cumulative_sum(
    axes: Axes, result: Backtest, life_indices: np.ndarray, ages: np.ndarray, values: np.ndarray, label: str, color: str
) -> None:
    """Plots the sum of `values`, which occur at `ages` of the lives at `life_indices`, against date or age."""
    fleet, start_date = result.fleet, result.start_date
    if start_date is None:
        times, max_time = ages, fleet.durations.max()
    else:
        assert fleet.as_of is not None
        times, max_time = ages - compute_ages(fleet, start_date)[life_indices], (fleet.as_of - start_date) / DAY
    sums, edges = np.histogram(times.clip(0, max_time), 300, (0, max_time), weights=values.astype(float))
    axes.plot(edges if start_date is None else start_date + edges * DAY, np.r_[0, sums.cumsum()], color, label=label)
