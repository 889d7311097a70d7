"""The exploration page, its listings of data issues, and its figures (Figures 3 to 12 of the CAELSTM paper)."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cmapss_jax.data.fleet import Fleet
from cmapss_jax.data.load import Data, Source
from cmapss_jax.errors import escape_control_characters, format_names
from cmapss_jax.metrics.regression import compute_phm08_penalties
from cmapss_jax.outputs import validate_output_path
from cmapss_jax.preprocess.labels import BENCHMARK_RUL_CAP, compute_time_scale, subsample_indices
from cmapss_jax.reporting import data_summary, life_table_page, plotting
from cmapss_jax.reporting.formatting import TimeUnit, format_count
from cmapss_jax.reporting.page import TableColumn, embed_figures, get_data_name, write_page
from cmapss_jax.reporting.plotting import BLUE, GRAY, ORANGE, add_legend, format_label, make_figure

_MAX_SENSOR_COUNT = 30
_MAX_TRAJECTORY_COUNT, _MAX_TRAJECTORY_POINT_COUNT = 5, 250
_MAX_REGIME_POINT_COUNT = 3000
_WINDOW_LENGTH = 30
_MAX_ENTRY_COUNT = 1000  # per listing, which bounds the file size


@plotting.use_default_style()
def explore(data: Data, out: str | Path, *, overwrite: bool = False, **read_options: Any) -> Path:
    """Writes a self-contained HTML page that describes a data set as training would read it.

    Args:
        data: The records to describe.
        out: Path of the HTML file.
        overwrite: Whether `out` may replace a file that is not an earlier exploration page.
        **read_options: Fields of `Source`, which specify how `data` is read.

    Returns:
        The path of the page.
    """
    validate_output_path(out, [data, *read_options.values()], "explore", overwrite)
    fleet, schema, records = Source(data, **read_options).load_training_records()
    if fleet.is_life_table:
        return life_table_page.write_life_table_page(fleet, schema, out)
    summary = data_summary.summarize_data(fleet, schema, records)
    overview_figures, diagnostic_figures = make_summary_figures(summary)
    counts = {"units": len(set(fleet.machine_index))}
    if counts["units"] < len(fleet.units):
        counts["lives"] = len(fleet.units)
    counts |= {
        "rows": len(fleet.cycles),
        "known failures": fleet.event_observed.sum(),
        "censored (still running, or not known)": (~fleet.event_observed).sum(),
    }
    return write_page(
        "explore.html",
        out,
        title=f"Data: {get_data_name(fleet)}",
        data_name=get_data_name(fleet),
        counts=counts,
        findings=data_summary.format_findings(summary),
        issue_listings=_make_issue_listings(summary),
        schema_columns=data_summary.make_schema_columns(summary.schema),
        regime_columns=data_summary.make_regime_columns(summary),
        sensor_columns=data_summary.make_sensor_columns(summary),
        sensor_explanation=data_summary.SENSOR_EXPLANATION,
        figures=embed_figures(overview_figures),
        diagnostic_figures=embed_figures(diagnostic_figures),
    )


@plotting.use_default_style()
def data_figures(data: Data, **read_options: Any) -> dict[str, Figure]:
    """Plots the figures of the exploration page.

    Args:
        data: The records to describe.
        **read_options: Fields of `Source`.

    Returns:
        The figures by name. A figure's `get_label()` is its caption.
    """
    fleet, schema, records = Source(data, **read_options).load_training_records()
    if fleet.is_life_table:
        return life_table_page.make_probability_plots(fleet, schema)
    overview_figures, diagnostic_figures = make_summary_figures(data_summary.summarize_data(fleet, schema, records))
    return overview_figures | diagnostic_figures


def make_summary_figures(summary: data_summary.DataSummary) -> tuple[dict[str, Figure], dict[str, Figure]]:
    """Returns the overview figures and the diagnostic figures by name, with sensors by decreasing trendability."""
    fleet, time_unit = summary.sample, summary.time_unit
    retained_names = list(summary.trendability.index)
    all_names = retained_names + [name for name in fleet.sensor_names if name not in retained_names]
    readings = summary.scaler.apply(fleet)
    scaled = pd.DataFrame(np.where(readings.is_imputed, np.nan, readings.values), columns=list(summary.scaler.names))
    scaled = scaled[retained_names[:_MAX_SENSOR_COUNT]]
    raw = pd.DataFrame({name: readings.fleet.get_sensor(name) for name in all_names[:_MAX_SENSOR_COUNT]})
    suffix = f" These are the first {_MAX_SENSOR_COUNT} sensors of the table." * (len(all_names) > _MAX_SENSOR_COUNT)

    overview = {
        "survival": plot_survival(summary.fleet, time_unit),
        "lifetimes": plot_lifetimes(summary.fleet, time_unit),
    }
    if fleet.setting_names:
        overview["regimes"] = plot_regimes(summary.masked_fleet, summary.regime_index)
    caption = (
        "Each color is one unit, and a sensor that follows degradation drifts as it ages. Readings are corrected for "
        f"the operating settings, and given in standard deviations from the fleet's mean (z-scores).{suffix}"
    )
    title = "Readings as models see them"
    overview["scaled_trajectories"] = plot_trajectories(fleet, scaled, title, caption, time_unit)
    title = "Readings as recorded"
    caption = (
        f"The same units as recorded, without sentinel values. A change of settings may hide the degradation.{suffix}"
    )
    overview["raw_trajectories"] = plot_trajectories(fleet, raw[scaled.columns], title, caption, time_unit)
    return overview, {
        "box_plots": plot_sensor_boxes(raw, retained_names, suffix),
        "correlations": plot_correlations(raw, "Correlation of sensors, as recorded", suffix),
        "scaled_correlations": plot_correlations(scaled, "Correlation of kept sensors, scaled", suffix),
        "labels": plot_rul_labels(float(np.median(fleet.durations)), time_unit),
        "windows": plot_sliding_windows(fleet, scaled[retained_names[0]], time_unit),
        "score_against_rmse": plot_phm08_penalty(),
    }


def plot_lifetimes(fleet: Fleet, time_unit: TimeUnit) -> Figure:
    """Plots a stacked histogram of the failure times and the censoring times."""
    caption = "A censored unit is still running, or has no known outcome. It will live longer than is shown here."
    figure, axes = make_figure("Lifetimes", f"Age at failure or censoring ({time_unit.plural})", "Units", caption)
    groups = {"Failed": fleet.durations[fleet.event_observed], "Censored": fleet.durations[~fleet.event_observed]}
    axes.hist([*groups.values()], bins=25, range=(0, max(fleet.durations.max(), 1e-9)), stacked=True, label=[*groups])
    axes.set_xlim(left=0)
    axes.yaxis.set_major_locator(plotting.make_integer_locator())
    add_legend(axes)
    return figure


def plot_survival(fleet: Fleet, time_unit: TimeUnit) -> Figure:
    """Plots the Kaplan-Meier estimate of the survival function."""
    caption = "The fraction of lives that last to each age. A censored life counts for as long as it was observed."
    figure, axes = make_figure("Kaplan-Meier survival", f"Age ({time_unit.plural})", "Surviving (%)", caption)
    estimate = data_summary.estimate_survival(fleet)
    axes.step(np.r_[0, estimate.times], 100 * np.r_[1, estimate.survival], where="post")
    axes.set(xlim=(0, None), ylim=(0, 102))
    return figure


def plot_regimes(fleet: Fleet, regime_index: np.ndarray) -> Figure:
    """Plots each operating setting against `regime_index` [row_count], or its histogram if there is one regime."""
    names, has_regimes = fleet.setting_names[:_MAX_SENSOR_COUNT], regime_index.any()
    caption = "The distribution of each operating setting. The settings form no separate regimes."
    if has_regimes:
        caption = "A regime is a group of like settings. Each reading is compared with others of its own regime."
    figure, subplots = plotting.make_figure_grid("Operating settings", caption, names)
    sampled_indices = subsample_indices(len(fleet.cycles), _MAX_REGIME_POINT_COUNT)
    row_indices = np.union1d(sampled_indices, np.unique(regime_index, return_index=True)[1])
    for axes, column in zip(subplots, fleet.settings.T):
        if has_regimes:
            axes.plot(regime_index[row_indices] + 1, column[row_indices], "o", markersize=4, rasterized=True)
            axes.xaxis.set_major_locator(MaxNLocator(10, integer=True))
        else:
            axes.hist(column[~np.isnan(column)], bins=25)
    figure.set_figheight(figure.get_figheight() + 0.6)
    figure.supxlabel("Regime" if has_regimes else "Setting", fontsize=10)
    figure.supylabel("Setting" if has_regimes else "Rows", fontsize=10)
    return figure


def plot_trajectories(fleet: Fleet, values: pd.DataFrame, title: str, caption: str, time_unit: TimeUnit) -> Figure:
    """Plots `values` [row_count, sensor_count] against age for a few units."""
    figure, subplots = plotting.make_figure_grid(title, caption, list(values.columns))
    for axes, column in zip(subplots, values.to_numpy().T):
        for index in subsample_indices(len(fleet.units), _MAX_TRAJECTORY_COUNT):
            row_indices = fleet.first_rows[index] + subsample_indices(fleet.lengths[index], _MAX_TRAJECTORY_POINT_COUNT)
            axes.plot(fleet.cycles[row_indices], column[row_indices], linewidth=0.7)
    figure.supxlabel(f"Age ({time_unit.plural})", fontsize=10)
    figure.supylabel("Reading", fontsize=10)
    return figure


def plot_sensor_boxes(values: pd.DataFrame, retained_names: Sequence[str], caption_suffix: str) -> Figure:
    """Plots a box plot of each column of `values` [row_count, sensor_count]."""
    caption = "A box holds half of the readings, and its whiskers 99%. Training leaves out those with a gray name."
    figure, subplots = plotting.make_figure_grid("Distribution of each sensor", caption + caption_suffix, list(values))
    for axes, (name, column) in zip(subplots, values.items()):
        axes.boxplot(
            column.dropna(),
            orientation="horizontal",
            whis=(0.5, 99.5),
            showfliers=False,
            widths=0.5,
            medianprops={"color": BLUE},
        )
        axes.set_yticks([])
        axes.locator_params("x", nbins=2)
        axes.spines["left"].set_visible(False)
        axes.title.set_color("black" if name in retained_names else "#808080")
    figure.set_figheight(0.8 + 0.55 * (figure.get_figheight() - 0.8))
    figure.supxlabel("Reading", fontsize=10)
    return figure


def plot_correlations(values: pd.DataFrame, title: str, caption_suffix: str) -> Figure:
    """Plots the Pearson correlation matrix of `values` [row_count, sensor_count]."""
    caption = "Red sensors rise together, and blue ones move opposite ways. Gray ones are constant."
    figure, axes = make_figure(title, "Sensor, by its number", "Sensor", caption + caption_suffix, size=(5, 4.6))
    image = axes.imshow(values.corr(), cmap="RdBu_r", vmin=-1, vmax=1, aspect="auto")
    labels = [f"{format_label(name, width=26, line_count=1)} ({number})" for number, name in enumerate(values, 1)]
    axes.set_xticks(range(len(labels)), [str(index + 1) for index in range(len(labels))], rotation=90, fontsize=7)
    axes.set_yticks(range(len(labels)), labels, fontsize=7)
    axes.set_facecolor("#bbbbbb")
    figure.colorbar(image, label="Pearson correlation", ticks=[-1, 0, 1])
    return figure


def plot_rul_labels(median_life: float, time_unit: TimeUnit) -> Figure:
    """Plots the linear and the piecewise-linear RUL label of a unit that fails at `median_life`."""
    caption = "The life left (RUL) that a model learns to predict. Many papers cap it, as a young unit shows no wear."
    title = "Two labels for an example unit"
    figure, axes = make_figure(title, f"Age ({time_unit.plural})", f"RUL ({time_unit.plural})", caption)
    ages, rul_cap = np.linspace(0, median_life, 400), BENCHMARK_RUL_CAP * compute_time_scale(median_life)
    axes.plot(ages, median_life - ages, label="Linear")
    axes.plot(ages, np.minimum(median_life - ages, rul_cap), "--", label=f"Piecewise, capped at {rul_cap:g}")
    axes.set_ylim(bottom=0)
    add_legend(axes)
    return figure


def plot_sliding_windows(fleet: Fleet, values: pd.Series, time_unit: TimeUnit) -> Figure:
    """Plots two input windows over one sensor's `values` [row_count], for the unit with the most rows."""
    row_count = min(fleet.lengths.max(), 3 * _WINDOW_LENGTH)
    row_indices = fleet.first_rows[fleet.lengths.argmax()] + np.arange(row_count)
    ages, window_length = fleet.cycles[row_indices], max(row_count // 3, 1)
    caption = "A window model sees only the latest rows, and learns from every such stretch of a life."
    y_label = format_label(f"{values.name}, scaled", width=30, line_count=2)
    figure, axes = make_figure(f"Windows of {window_length} rows", f"Age ({time_unit.plural})", y_label, caption)
    axes.plot(ages, values.to_numpy()[row_indices], color=GRAY, linewidth=1)
    for start, color, label in ((0, BLUE, "First window"), (window_length // 3, ORANGE, "A later one")):
        axes.axvspan(ages[start], ages[start + window_length - 1], color=color, alpha=0.25, label=label)
    add_legend(axes)
    return figure


def plot_phm08_penalty() -> Figure:
    """Plots the PHM08 score and the RMSE of a single unit against its error."""
    caption = "Two metrics that papers use. The PHM08 score penalizes a forecast that promises too much life more."
    figure, axes = make_figure("The PHM08 score beside RMSE", "Forecast minus true RUL (cycles)", "Penalty", caption)
    errors = np.linspace(-50, 50, 201)
    axes.plot(errors, compute_phm08_penalties(errors), label="PHM08 score")
    axes.plot(errors, np.abs(errors), "--", label="RMSE")
    add_legend(axes)
    return figure


@dataclasses.dataclass(frozen=True)
class IssueListing:
    """The template context of one collapsible table."""

    name: str
    title: str
    columns: list[TableColumn]
    note: str


def _make_issue_listings(summary: data_summary.DataSummary) -> list[IssueListing]:
    """Builds a listing for each kind of issue that the data has."""
    fleet, records = summary.fleet, summary.records
    raw, masked = data_summary.get_numeric_columns(fleet), data_summary.get_numeric_columns(summary.masked_fleet)
    gap_indices = data_summary.find_gap_rows(fleet)
    gap_lengths = fleet.cycles[gap_indices] - fleet.cycles[gap_indices - 1]
    gaps = _make_entries(
        summary, gap_indices - 1, gap_indices, list(map(summary.time_unit.format_duration, gap_lengths))
    )
    excluded = records.excluded_rows
    excluded_entries = pd.DataFrame(
        {"unit": excluded["unit"], "start": excluded["time"], "end": excluded["time"], "detail": excluded["reason"]}
    )
    kinds = [
        ("gaps", "Gaps", "Length", gaps),
        ("sentinels", "Sentinel values", "Columns", _find_spans(summary, masked.isna() & raw.notna())),
        ("empty-cells", "Empty cells", "Columns", _find_spans(summary, raw.isna())),
        ("excluded-rows", "Duplicate and other dropped rows", "Reason", excluded_entries),
    ]
    return [_make_listing(summary, *kind) for kind in kinds if len(kind[-1])]


def _make_entries(
    summary: data_summary.DataSummary, first_indices: np.ndarray, last_indices: np.ndarray, details: Sequence[str]
) -> pd.DataFrame:
    fleet, times = summary.fleet, summary.records.times
    unit_ids = fleet.machine_ids[fleet.unit_index[first_indices]]
    return pd.DataFrame(
        {"unit": unit_ids, "start": times[first_indices], "end": times[last_indices], "detail": details}
    )


def _find_spans(summary: data_summary.DataSummary, cell_mask: pd.DataFrame) -> pd.DataFrame:
    """Returns an entry for each run of a unit's consecutive rows with the same columns in `cell_mask`."""
    fleet = summary.fleet
    mask = cell_mask.to_numpy(bool)
    is_start = np.r_[True, (mask[1:] != mask[:-1]).any(axis=1)] | (fleet.time_index == 0)
    first_indices = np.flatnonzero(is_start)
    last_indices = np.r_[first_indices[1:], len(mask)] - 1
    is_affected = mask[first_indices].any(axis=1)
    first_indices, last_indices = first_indices[is_affected], last_indices[is_affected]
    details = [format_names(cell_mask.columns[mask[index]]) for index in first_indices[:_MAX_ENTRY_COUNT]]
    return _make_entries(summary, first_indices, last_indices, details + [""] * (len(first_indices) - len(details)))


def _make_listing(
    summary: data_summary.DataSummary, name: str, title: str, detail_label: str, entries: pd.DataFrame
) -> IssueListing:
    listed = entries.head(_MAX_ENTRY_COUNT)
    times = listed[["start", "end"]].to_numpy(float).ravel()
    if summary.records.is_dated:  # pandas omits the time of day if it is always midnight
        texts = pd.to_datetime(times, unit="D").round("s").astype(str).to_numpy()
    else:
        texts = np.array([f"{time:.10g}" for time in times])
    spans = [start if start == end else f"{start} to {end}" for start, end in texts.reshape(-1, 2)]
    columns = [
        TableColumn("Unit", list(map(escape_control_characters, listed["unit"])), "name"),
        TableColumn("Time", spans, "short", escape_control_characters(summary.schema.cycle or "cycle")),
        TableColumn(detail_label, list(map(escape_control_characters, listed["detail"])), "text"),
    ]
    note = f"These are the first {len(listed):,}." if len(listed) < len(entries) else ""
    return IssueListing(name, f"{title}: {format_count(len(entries), 'location')}", columns, note)
