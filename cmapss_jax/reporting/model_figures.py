"""Figures of trained models: RUL accuracy and calibration, training curves, attention and the latent space."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from cmapss_jax.anomaly.base import Detector
from cmapss_jax.metrics import regression
from cmapss_jax.preprocess.labels import subsample_indices
from cmapss_jax.reporting import plotting
from cmapss_jax.reporting.formatting import TimeUnit, format_number, format_percent
from cmapss_jax.reporting.plotting import BLUE, GRAY, ORANGE, RED, add_legend, make_figure
from cmapss_jax.reporting.predictions import FleetPredictions
from cmapss_jax.rul.forecast import Forecast

_NOMINAL_COVERAGES = np.r_[np.linspace(0.1, 0.9, 9), 0.95, 0.99]
_MAX_POINT_COUNT = 6000
_MAX_KDE_POINT_COUNT = 2000
_KDE_GRID_SIZE = 80
_MAX_SENSOR_COUNT = 14


def plot_predicted_vs_true(forecast: Forecast, true_rul: np.ndarray, coverage: float, time_unit: TimeUnit) -> Figure:
    """Plots each unit's forecast beside its `true_rul` [unit_count] (Figures 13 and 14 of the CAELSTM paper)."""
    caption = "One dot for each unit, at its latest reading. A dot above the line promised more life than there was."
    y_label = f"RUL ({time_unit.plural})"
    figure, axes = make_figure("Forecast against true RUL", "Units, in order of true RUL", y_label, caption)
    order = np.argsort(true_rul)
    forecast, positions = forecast.select_rows(order), np.arange(1, len(true_rul) + 1)
    if not forecast.is_point:
        label = f"{format_percent(coverage)} interval"
        axes.vlines(positions, *forecast.interval(coverage), color=BLUE, alpha=0.3, linewidth=1, label=label)
    axes.plot(positions, forecast.mean(), ".", color=BLUE, markersize=4, label="Forecast")
    axes.plot(positions, true_rul[order], color=ORANGE, label="True")
    axes.set_ylim(bottom=0)
    axes.xaxis.set_major_locator(plotting.make_integer_locator())
    add_legend(axes)
    return figure


def plot_error_by_rul_band(
    predictions: Mapping[str, np.ndarray], true_rul: np.ndarray, time_scale: float, time_unit: TimeUnit
) -> Figure:
    """Plots the MAE of two labeled `predictions` in each bin of `true_rul`, all of shape [row_count]."""
    caption = "The mean absolute error (MAE), beside that of a forecast from the unit's age alone. Lower is better."
    x_label, y_label = f"True RUL ({time_unit.plural})", f"MAE ({time_unit.plural})"
    figure, axes = make_figure("Error as failure nears", x_label, y_label, caption)
    bin_masks = regression.make_rul_bin_masks(true_rul, time_scale)
    positions = np.arange(len(bin_masks))
    for (label, predicted_rul), color, offset in zip(predictions.items(), (BLUE, "#aaaaaa"), (-0.2, 0.2)):
        errors = [regression.compute_mae(predicted_rul[mask], true_rul[mask]) for mask in bin_masks.values()]
        bars = axes.bar(positions + offset, errors, 0.4, color=color, label=label)
        axes.bar_label(bars, fmt=format_number, fontsize=9)
    axes.set_xticks(positions, list(bin_masks), fontsize=9)
    add_legend(axes)
    return figure


def plot_interval_calibration(forecast: Forecast, true_rul: np.ndarray) -> Figure:
    """Plots the observed against the nominal coverage of prediction intervals, for `true_rul` [row_count]."""
    caption = (
        "Coverage is how often an interval contains the true RUL. Below the dashed line, intervals are too narrow. "
        "Above it, they are wider than they need be."
    )
    figure, axes = make_figure("Calibration of the intervals", "Nominal coverage", "Observed coverage", caption)
    coverages = [regression.compute_coverage(*forecast.interval(nominal), true_rul) for nominal in _NOMINAL_COVERAGES]
    axes.plot([0, 1], [0, 1], "--", color=GRAY, label="Ideal")
    axes.plot(_NOMINAL_COVERAGES, coverages, "o-", label="Measured")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    add_legend(axes)
    return figure


def plot_scores_by_rul(
    scores: np.ndarray,
    threshold: float,
    true_rul: np.ndarray,
    title: str = "Score as failure nears",
    time_label: str = "cycles",
) -> Figure:
    """Plots `scores` against `true_rul`, each [row_count] (the Fisher paper's Figures 2 and 4 use the row index)."""
    caption = "One dot for each reading. Scores should stay under the threshold on the left, and pass it before 0."
    figure, axes = make_figure(title, f"True RUL ({time_label})", "Anomaly score", caption)
    row_indices = subsample_indices(len(scores), _MAX_POINT_COUNT)
    clipped_scores = np.maximum(scores[row_indices], threshold / 100)
    axes.plot(true_rul[row_indices], clipped_scores, ".", markersize=2, alpha=0.5, label="Readings", rasterized=True)
    axes.axhline(threshold, color=RED, linestyle="--", label="Threshold")
    if np.nanmax(scores, initial=0) > 20 * threshold:
        axes.set_yscale("log")
    axes.invert_xaxis()
    add_legend(axes)
    return figure


def make_diagnostic_figures(history: FleetPredictions) -> dict[str, Figure]:
    """Plots the diagnostics that the runs support, and returns them by name."""
    inputs = history.inputs
    fleet, rul_model, detector = inputs.fleet, inputs.rul_model, inputs.detector
    figures = {}
    if rul_model:
        weights = rul_model.compute_attention_weights(rul_model.scaler.apply(fleet), fleet.last_rows)
        if weights is not None:
            figures["attention"] = plot_attention_weights(weights)
    if detector:
        latent_means = detector.encode_rows(detector.scaler.apply(fleet))
        if latent_means is not None:
            top_dimensions = np.argsort(-latent_means.std(axis=0))[:2]
            has_alarm = history.table["alarm"].to_numpy() > 0
            figures["latent_space"] = plot_latent_scatter(latent_means[:, top_dimensions], has_alarm)
        if detector.modes.labels:
            figures["fault_signatures"] = plot_fault_signatures(detector)
    for run, name in zip(inputs.runs, ("training_curves", "detector_training_curves")):
        if len(run.log):
            figures[name] = plot_training_curves(run.log, f"Training of {run.recipe.model}")
    return figures


def plot_training_curves(log: pd.DataFrame, title: str) -> Figure:
    """Plots the training and validation loss of each ensemble member in a run's `log`."""
    caption = "One pair of lines for each network. A validation loss that turns upward is a sign of overfitting."
    figure, axes = make_figure(plotting.format_label(title, width=45), "Epoch (pass through the data)", "Loss", caption)
    for label, line_format, color in (("Training", "-", BLUE), ("Validation", "--", ORANGE)):
        losses = log.pivot_table(f"{label.lower()}_loss", "epoch", "member", dropna=False)
        axes.plot(losses.index, losses.to_numpy(), line_format, color=color, linewidth=1)[0].set_label(label)
    axes.xaxis.set_major_locator(plotting.make_integer_locator())
    add_legend(axes)
    return figure


def plot_attention_weights(weights: np.ndarray) -> Figure:
    """Plots the attention `weights` over each unit's last window, shape [unit_count, step_count]."""
    caption = "How much the network weighs each part of the window of readings that it is given."
    figure, axes = make_figure("Attention over the latest window", "Step, oldest first", "Weight", caption)
    steps = np.arange(1, weights.shape[1] + 1)
    axes.fill_between(steps, *np.quantile(weights, [0.05, 0.95], axis=0), alpha=0.25, label="90% of units")
    axes.plot(steps, weights.mean(axis=0), "o-", label="Mean")
    axes.xaxis.set_major_locator(plotting.make_integer_locator())
    add_legend(axes)
    return figure


def plot_latent_scatter(latent_means: np.ndarray, is_anomalous: np.ndarray, title: str = "Latent space") -> Figure:
    """Plots `latent_means` [row_count, 1 to 3] by alarm state (Figures 5, 7 and 9 of the Fisher paper)."""
    caption = "Each reading as the detector encodes it in a few numbers. Units in alarm should leave the healthy cloud."
    if latent_means.shape[1] == 3:
        figure = plotting.StyledFigure((5, 4.5), layout="constrained", label=caption)
        axes = figure.add_subplot(projection="3d", xlabel="Latent 1", ylabel="Latent 2", zlabel="Latent 3", title=title)
        axes.set_box_aspect(None, zoom=0.85)
        axes.locator_params(nbins=4)
        axes.zaxis.labelpad = 12
    else:
        figure, axes = make_figure(title, "Latent 1", "Latent 2", caption)
        latent_means = np.pad(latent_means, [(0, 0), (0, 2 - latent_means.shape[1])])
    row_indices = subsample_indices(len(latent_means), _MAX_POINT_COUNT)
    for state, color, marker, label in ((True, RED, "x", "In alarm"), (False, BLUE, ".", "Normal")):
        points = latent_means[row_indices][is_anomalous[row_indices] == state]
        axes.plot(*points.T, marker, color=color, markersize=3, alpha=0.5, label=label, rasterized=True)
    add_legend(axes)
    return figure


def plot_latent_density(latent_means: np.ndarray, is_anomalous: np.ndarray, title: str) -> Figure:
    """Plots kernel density estimates of `latent_means` [row_count, 2] (Figures 6 and 8 of the Fisher paper)."""
    from scipy.stats import gaussian_kde

    figure, axes = make_figure(title, "Latent 1", "Latent 2", "The density of readings in the detector's latent space.")
    grid = np.meshgrid(*np.linspace(latent_means.min(axis=0), latent_means.max(axis=0), _KDE_GRID_SIZE).T)
    for state, color, line_style, label in ((True, RED, "--", "In alarm"), (False, BLUE, "-", "Normal")):
        points = latent_means[is_anomalous == state]
        kde = gaussian_kde(points[subsample_indices(len(points), _MAX_KDE_POINT_COUNT)].T)
        density = kde(np.reshape(grid, (2, -1))).reshape(_KDE_GRID_SIZE, _KDE_GRID_SIZE)
        axes.contour(*grid, density, density.max() * np.linspace(0.1, 0.9, 5), colors=color, linestyles=line_style)
        axes.plot([], [], line_style, color=color, label=label)
    add_legend(axes)
    return figure


def plot_fault_signatures(detector: Detector) -> Figure:
    """Plots each fault mode's drift direction, for the sensors with the largest components."""
    signatures = detector.modes.signatures
    sensor_indices = np.sort(np.argsort(-np.abs(signatures).max(axis=0))[:_MAX_SENSOR_COUNT])
    caption = "How each kind of fault moves the sensors: up to the right, down to the left."
    figure, axes = make_figure("Signature of each fault mode", "Component of the drift", "Sensor", caption)
    positions, bar_height = np.arange(len(sensor_indices)), 0.8 / len(signatures)
    for index, (label, signature) in enumerate(zip(detector.modes.labels, signatures)):
        offset = bar_height * (index + 0.5) - 0.4
        axes.barh(positions + offset, signature[sensor_indices], bar_height, label=f"Mode {label[0]}")
    sensor_labels = plotting.format_unique_labels(detector.scaler.names)
    axes.set_yticks(positions, [sensor_labels[index] for index in sensor_indices], fontsize=8)
    axes.invert_yaxis()
    add_legend(axes)
    return figure
