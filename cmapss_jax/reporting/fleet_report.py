"""The fleet report: maintenance recommendations, the workload forecast and validation metrics on one HTML page."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from cmapss_jax.api.components import ModelClasses
from cmapss_jax.api.urgency import most_urgent_first
from cmapss_jax.configs.evaluation import PlanningConfig
from cmapss_jax.data.load import Data, Source
from cmapss_jax.errors import InputError, escape_control_characters
from cmapss_jax.outputs import validate_output_path
from cmapss_jax.preprocess.labels import subsample_indices
from cmapss_jax.reporting import plotting, predictions, unit_view, validation
from cmapss_jax.reporting.component_report import has_several_components, write_component_report
from cmapss_jax.reporting.formatting import format_date
from cmapss_jax.reporting.model_figures import make_diagnostic_figures
from cmapss_jax.reporting.page import embed_figures, get_data_name, write_page
from cmapss_jax.reporting.predictions import FleetPredictions, ReportInputs, Runs, load_report_inputs
from cmapss_jax.reporting.reasons import add_reasons
from cmapss_jax.reporting.unit_table import make_unit_table
from cmapss_jax.reporting.workload_view import make_workload_view

MAX_HISTORY_COUNT = 400  # units whose full history is predicted, which bounds the run time and the file size
PAGE_ROW_COUNT = 500


@plotting.use_default_style()
def report(
    runs: Runs,
    data: Data,
    out: str | Path,
    *,
    title: str | None = None,
    overwrite: bool = False,
    coverage: float = PlanningConfig.coverage,
    horizon: float | None = PlanningConfig.horizon,
    until: object = None,
    failure_cost: float = PlanningConfig.failure_cost,
    decision_interval: float | None = PlanningConfig.decision_interval,
    model: ModelClasses = None,
    **read_options: Any,
) -> Path:
    """Writes the fleet report as one self-contained HTML page.

    Args:
        runs: An RUL run, a detector run or one of each, as `Run` objects or directories.
        data: The units to report on.
        out: Path of the HTML file.
        title: Page title. Defaults to one with the name of `data`.
        overwrite: Whether `out` may replace a file that is not an earlier report.
        coverage: Nominal coverage of the prediction intervals.
        horizon: Horizon of the failure probability, and length of a workload period. Defaults to the run's.
        until: The date, or the number of cycles ahead, at which the workload ends. Defaults to six periods.
        failure_cost: Cost of a failure, relative to a planned replacement.
        decision_interval: Time between opportunities to replace a unit. Defaults to the run's.
        model: The class of each run's model that is not installed.
        **read_options: Fields of `Source`, which specify how `data` is read.

    Returns:
        The path of the page.
    """
    validate_output_path(out, [data, *read_options.values()], "report", overwrite)
    planning = PlanningConfig(coverage, horizon, failure_cost=failure_cost, decision_interval=decision_interval)
    runs = predictions.open_runs(runs, model)
    if has_several_components(runs, read_options.get("component")):
        keywords = dict(coverage=coverage, until=until, failure_cost=failure_cost, decision_interval=decision_interval)
        return write_component_report(
            runs, data, out, title, planning, read_options, functools.partial(report, **keywords)
        )
    inputs = load_report_inputs(runs, Source(data, **read_options), planning)
    latest = predictions.predict_last_rows(inputs)
    workload = make_workload_view(latest, until)
    urgency_order = most_urgent_first(latest.table).index.to_numpy()
    latest = add_reasons(latest, urgency_order[:MAX_HISTORY_COUNT])
    table = latest.table.iloc[urgency_order]

    urgent_history = predictions.predict_all_rows(inputs.take_units(urgency_order[:MAX_HISTORY_COUNT]))
    sampled_history = urgent_history if len(table) <= MAX_HISTORY_COUNT else _predict_sampled_units(inputs)
    observed_sections, validation_figures = validation.summarize_observed_errors(sampled_history, len(table))
    data_name = get_data_name(inputs.fleet)
    return write_page(
        "report.html",
        out,
        title=title or f"Fleet report: {inputs.component or data_name}",
        component=inputs.component,
        warnings=validation.list_reliability_warnings(inputs),
        data_name=data_name,
        latest_date=format_date(table["as_of"].max()) if "as_of" in table else "",
        table=make_unit_table(inputs, table),
        page_row_count=PAGE_ROW_COUNT,
        csv_name=f"{Path(out).stem}-units.csv",
        views=unit_view.make_unit_views(latest, urgent_history, urgency_order),
        workload=workload,
        workload_figures=embed_figures(workload.figures if workload else {}),
        validation_sections=[*validation.summarize_validation(inputs), *observed_sections],
        validation_figures=embed_figures(validation_figures),
        diagnostic_figures=embed_figures(make_diagnostic_figures(sampled_history)),
    )


@plotting.use_default_style()
def figures(runs: Runs, data: Data, *, model: ModelClasses = None, **read_options: Any) -> dict[str, Figure]:
    """Plots the figures of the fleet report.

    Args:
        runs: An RUL run, a detector run or one of each.
        data: The units to report on.
        model: The class of each run's model that is not installed.
        **read_options: Fields of `Source`.

    Returns:
        The figures by name. A figure's `get_label()` is its caption.
    """
    inputs = load_report_inputs(runs, Source(data, **read_options), PlanningConfig(), model)
    workload = make_workload_view(predictions.predict_last_rows(inputs))
    history = _predict_sampled_units(inputs)
    _, validation_figures = validation.summarize_observed_errors(history, len(inputs.fleet.units))
    return (workload.figures if workload else {}) | validation_figures | make_diagnostic_figures(history)


@plotting.use_default_style()
def unit_figure(runs: Runs, data: Data, unit: object, *, model: ModelClasses = None, **read_options: Any) -> Figure:
    """Plots the fleet report's view of one unit.

    Args:
        runs: An RUL run, a detector run or one of each.
        data: Records that include the unit.
        unit: The unit's ID. If it has several lives, the last is plotted.
        model: The class of each run's model that is not installed.
        **read_options: Fields of `Source`.

    Returns:
        One figure with the unit's survival curve, and its RUL, anomaly score and sensors against age.
    """
    inputs = load_report_inputs(runs, Source(data, **read_options), PlanningConfig(), model)
    matches = np.flatnonzero(inputs.fleet.machine_ids.astype(str) == str(unit))
    if not len(matches):
        raise InputError(f"{inputs.fleet.source} has no unit {escape_control_characters(unit)}.")
    inputs = inputs.take_units(matches[-1:])
    latest = add_reasons(predictions.predict_last_rows(inputs), np.arange(1))
    (survival_charts,) = unit_view.make_survival_charts(latest)
    (history_charts,) = unit_view.make_history_charts(predictions.predict_all_rows(inputs), latest.table)
    return plotting.plot_charts(
        ", ".join(filter(None, [f"Unit {unit}", inputs.component])), survival_charts + history_charts
    )


def _predict_sampled_units(inputs: ReportInputs) -> FleetPredictions:
    unit_indices = subsample_indices(len(inputs.fleet.units), MAX_HISTORY_COUNT)
    return predictions.predict_all_rows(inputs.take_units(unit_indices))
