"""Figures 3 to 11 of the CAELSTM paper, which show the metrics, FD001's training data and its preprocessing."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from cmapss_jax.data.fleet import Fleet
from cmapss_jax.metrics.regression import compute_phm08_penalties
from cmapss_jax.preprocess.labels import BENCHMARK_RUL_CAP, compute_linear_rul
from cmapss_jax.preprocess.scaling import fit_scaler
from cmapss_jax.reporting import plotting
from cmapss_jax.rul.windowed import PAPER_SENSORS

_PLOTTED_ENGINE_COUNT = 5


def plot_lines(lines: pd.DataFrame, title: str, x_label: str, y_label: str) -> Figure:
    """Plots each column of `lines` against the index, with a legend if the palette can distinguish them."""
    figure, axes = plotting.make_figure(title, x_label, y_label, caption="")
    axes.plot(lines.index, lines.to_numpy(), linewidth=1, label=list(lines.columns))
    if 1 < lines.shape[1] <= len(plotting.PALETTE):
        plotting.add_legend(axes)
    return figure


def plot_sensor_boxes(readings: pd.DataFrame) -> Figure:
    figure, panels = plotting.make_figure_grid("FD001: distribution of each sensor", "", list(readings), 7)
    for axes, (_, values) in zip(panels, readings.items()):
        axes.boxplot(values, widths=0.5, flierprops={"marker": ".", "markersize": 2})
        axes.set_xticks([])
    return figure


def plot_sensor_histories(readings: pd.DataFrame) -> Figure:
    title = f"FD001: readings of {_PLOTTED_ENGINE_COUNT} engines, by cycle"
    figure, panels = plotting.make_figure_grid(title, "", list(readings), 7)
    for axes, (_, values) in zip(panels, readings.items()):
        histories = values.unstack("unit").iloc[:, :_PLOTTED_ENGINE_COUNT].dropna(how="all")
        axes.plot(histories.index, histories.to_numpy(), linewidth=0.5)
    return figure


def plot_correlations(readings: pd.DataFrame, title: str) -> Figure:
    """Plots the correlation matrix, in which a constant sensor is gray."""
    figure, axes = plotting.make_figure(title, "", "", caption="", size=(6, 5.2))
    correlations = readings.loc[:, readings.nunique() > 1].corr().reindex(index=list(readings), columns=list(readings))
    axes.set_facecolor("lightgray")
    figure.colorbar(axes.imshow(correlations, cmap="RdBu_r", vmin=-1, vmax=1), label="Correlation")
    axes.set_xticks(range(readings.shape[1]), list(readings), rotation=90, fontsize=8)
    axes.set_yticks(range(readings.shape[1]), list(readings), fontsize=8)
    return figure


def iterate_figures(fleet: Fleet, sensor_names: Sequence[str] | None = None) -> Iterator[tuple[str, Figure]]:
    """Yields the file name and figure of each plot, for `sensor_names` or else all sensors."""
    errors = np.arange(-40.0, 41)
    penalties = pd.DataFrame({"RMSE": np.abs(errors), "PHM08 score": compute_phm08_penalties(errors)}, errors)
    yield "figure_3", plot_lines(penalties, "Metrics of one engine", "Predicted minus true RUL (cycles)", "Value")

    index = pd.MultiIndex.from_arrays([fleet.unit_index, fleet.cycles], names=["unit", "cycle"])
    readings = pd.DataFrame(fleet.sensors, index, list(fleet.sensor_names)).filter(sensor_names or fleet.sensor_names)
    selected = readings.filter(PAPER_SENSORS)
    yield "figure_4", plot_sensor_boxes(readings)
    yield "figure_5", plot_sensor_histories(readings)
    yield "figure_6", plot_correlations(readings, "FD001: all sensors (constant ones in gray)")
    yield "figure_7", plot_correlations(selected, "FD001: the selected sensors")
    z_scores = pd.DataFrame(fit_scaler(fleet, list(selected)).apply(fleet).values, index, list(selected))
    yield "figure_8", plot_lines(selected.loc[0], "Engine 1: the selected sensors", "Cycle", "Reading")
    yield "figure_9", plot_lines(z_scores.loc[0], "Engine 1: the same, standardized", "Cycle", "z-score")

    rul = pd.DataFrame({"Linear": compute_linear_rul(fleet)}, index).loc[0]
    rul["Piecewise linear"] = rul["Linear"].clip(upper=BENCHMARK_RUL_CAP)
    yield "figure_10", plot_lines(rul, "Engine 1: two degradation models", "Cycle", "RUL (cycles)")
    yield "figure_11", plot_lines(rul[["Piecewise linear"]], "Engine 1: the training label", "Cycle", "RUL (cycles)")
