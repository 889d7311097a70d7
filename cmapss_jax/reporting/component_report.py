"""The report of several components: each unit's risks in one table, followed by each component's own report."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cmapss_jax.api.components import map_components, select_components, split_run
from cmapss_jax.api.prediction import infer_time_unit_name, predict_components
from cmapss_jax.configs.evaluation import PlanningConfig
from cmapss_jax.data.load import Data
from cmapss_jax.errors import escape_control_characters, filter_messages, format_names
from cmapss_jax.io.readers import cache_tables
from cmapss_jax.reporting.formatting import TimeUnit, format_date, format_probability
from cmapss_jax.reporting.page import TableColumn, write_page
from cmapss_jax.runs.run import MultiComponentRun, Run

MAX_OVERVIEW_ROW_COUNT = 2000


def has_several_components(runs: Sequence[Run | MultiComponentRun], component: str | None) -> bool:
    """Returns whether the option `component` selects more than one component, or cause, of any of `runs`."""
    return any(isinstance(run, MultiComponentRun) and len(select_components(run, component)) > 1 for run in runs)


def write_component_report(
    runs: Sequence[Run | MultiComponentRun],
    data: Data,
    out: str | Path,
    title: str | None,
    planning: PlanningConfig,
    read_options: dict[str, Any],
    write_report: Callable[..., Path],
) -> Path:
    """Writes the report of `runs`, of which at least one has several components.

    Args:
        runs, data, out, title, planning, read_options: As for `report`.
        write_report: The function `report` with its other keywords bound, which is called for each component.

    Returns:
        The path of the page.
    """
    main_run = max((run for run in runs if isinstance(run, MultiComponentRun)), key=_is_rul_run)
    names = list(split_run(main_run, None, read_options)[0])
    with cache_tables(), tempfile.TemporaryDirectory() as directory:
        table = pd.DataFrame()
        if _is_rul_run(main_run):
            with filter_messages(lambda _: False):  # each component's report logs the same messages
                table, planning = predict_components(main_run, data, planning, False, False, [], read_options)

        def render_page(name: str) -> str:
            path = Path(directory, f"{Path(out).stem}-{names.index(name) + 1}.html")
            write_report(runs, data, path, horizon=planning.horizon, **read_options | {"component": name})
            return path.read_text("utf-8")

        pages = map_components(render_page, dict(zip(names, names)))

    schema = next(iter(main_run.runs.values())).recipe.columns
    time_unit = TimeUnit(infer_time_unit_name(schema.is_dated, schema.cycle))
    data_name = escape_control_characters(Path(data).name) if isinstance(data, str | Path) else "the given tables"
    has_risks = "p_fail_any" in table
    return write_page(
        "components.html",
        out,
        title=title or f"Fleet report: {format_names(table['component'].unique() if len(table) else names)}",
        data_name=data_name,
        latest_date=format_date(table["as_of"].max()) if "as_of" in table else "",
        horizon=time_unit.format_duration(planning.horizon or 0),
        has_competing_risks=main_run.has_competing_risks,
        columns=_make_columns(table, main_run.has_competing_risks, time_unit) if has_risks else [],
        omitted_count=max(table["unit"].nunique() - MAX_OVERVIEW_ROW_COUNT, 0) if has_risks else 0,
        # Without its own base, an embedded page resolves a link to a fragment against the outer page.
        pages={
            escape_control_characters(name): html.replace("<head>", '<head><base href="about:srcdoc">', 1)
            for name, html in pages.items()
        },
    )


def _is_rul_run(run: MultiComponentRun) -> bool:
    return next(iter(run.runs.values())).model.kind == "life"


def _make_columns(table: pd.DataFrame, has_competing_risks: bool, time_unit: TimeUnit) -> list[TableColumn]:
    """Formats a row for each unit: those without a forecast, then the others by risk, then those out of service."""
    flags = table.reindex(columns=["failed", "in_service"]).fillna({"failed": 0, "in_service": 1})
    status = np.select([flags["failed"] == 1, flags["in_service"] == 0], ["failed", "out of service"], "no forecast")
    table = table.assign(
        status=status,
        is_inactive=(flags["in_service"] == 0) | ((flags["failed"] == 1) & has_competing_risks),
        advice=[time_unit.convert_text(text) for text in table["advice"].fillna("")],
    )
    units = table.drop_duplicates("unit").set_index("unit")
    units = units.sort_values(["is_inactive", "p_fail_any"], ascending=[True, False], na_position="first")
    units = units.head(MAX_OVERVIEW_ROW_COUNT)

    def format_probabilities(probabilities: pd.Series, statuses: pd.Series) -> list[str]:
        return [
            status if status == "failed" or pd.isna(probability) else format_probability(probability)
            for probability, status in zip(probabilities, statuses.fillna("no forecast"))
        ]

    failed_statuses = units["status"].mask(units.index.isin(table["unit"][flags["failed"] == 1]), "failed")
    columns = [
        TableColumn("Unit", list(map(escape_control_characters, units.index)), "name"),
        TableColumn("Any failure", format_probabilities(units["p_fail_any"], failed_statuses), "number"),
        TableColumn("Likeliest cause", list(map(escape_control_characters, units["likeliest_cause"])), "name"),
    ]
    for name, rows in table.groupby("component", sort=False):
        label, rows = escape_control_characters(name), rows.set_index("unit").reindex(units.index)
        texts = format_probabilities(rows["p_fail"], rows["status"])
        columns.append(
            TableColumn(
                label, [text * (text != "failed" or not has_competing_risks) for text in texts], "number", "failure"
            )
        )
        if not has_competing_risks:
            columns.append(TableColumn(label, rows["advice"].fillna("").tolist(), "", "advice"))
    return columns + [TableColumn("Advice", units["advice"].tolist(), "text")] * has_competing_risks
