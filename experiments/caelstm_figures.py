"""Draws Figures 13 to 24 of the CAELSTM paper, and its sweep of the window, from saved tables.

python -m experiments.caelstm_figures --out=figures

`experiments.caelstm_paper` writes all of these tables, and `experiments.tables` those of Figures 15 to 24.
"""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from absl import app, flags
from matplotlib.figure import Figure

from cmapss_jax.metrics.regression import compute_rmse
from cmapss_jax.reporting import plotting
from experiments import papers
from experiments.common import RESULTS_DIRECTORY
from experiments.manual_tables import read_results

# The paper's number for FD001. FD003's is the next.
CURVES = {15: ("mae", "MAE (cycles)"), 17: ("loss", "Loss (error / cap)²")}
SWEEPS = {19: "learning_rate", 21: "batch_size", 23: "dropout", None: "window"}
METRICS = {"rmse": "RMSE (cycles)", "mae": "MAE (cycles)", "score": "PHM08 score"}


def plot_predictions(predictions: pd.DataFrame, subset: str) -> Figure:
    """Plots each test engine's predicted and capped true RUL, with our RMSE and the reported one."""
    rmse = compute_rmse(predictions["rul"].to_numpy(), predictions["true_rul"].to_numpy())
    reported = read_results("reported", f"model == 'caelstm' and metric == 'rmse' and data == '{subset}'")["reported"]
    title = f"CAELSTM on {subset}: RMSE {rmse:.2f} with seed 0 (reported: {reported.item():.2f})"
    figure, axes = plotting.make_figure(title, "Test engines, in order of true RUL", "RUL (cycles)", "", (7, 3.5))
    ordered = predictions.sort_values("true_rul", kind="stable").set_axis(range(1, len(predictions) + 1))
    axes.plot(ordered["rul"], "o", markersize=3, label="Predicted")
    axes.plot(ordered["true_rul"], label="True, capped")
    plotting.add_legend(axes)
    return figure


def plot_training_curve(curves: pd.DataFrame, metric: str, label: str, title: str) -> Figure:
    """Plots one subset's metric at each epoch, measured alike on training and held-out engines."""
    figure, axes = plotting.make_figure(title, "Epoch", label, caption="")
    axes.plot(curves["epoch"], curves[f"training_{metric}"], label="Training engines")
    axes.plot(curves["epoch"], curves[f"validation_{metric}"], "--", label="Held-out engines")
    axes.set_ylim(bottom=0)
    axes.xaxis.set_major_locator(plotting.make_integer_locator())
    plotting.add_legend(axes)
    return figure


def plot_sweep(rows: pd.DataFrame, hyperparameter: str, title: str) -> Figure:
    """Plots one subset's three metrics at each value of a hyperparameter."""
    figure = plotting.StyledFigure((11, 3.4), layout="constrained")
    plotting.set_title(figure, title)
    for axes, (metric, label) in zip(figure.subplots(1, len(METRICS)), METRICS.items()):
        metric_rows = rows[rows["metric"] == metric]
        values = metric_rows["settings"].str.removeprefix(f"{hyperparameter}=")
        plotting.style_axes(axes, hyperparameter.replace("_", " ").capitalize(), label)
        axes.set_xticks(range(len(metric_rows)), values)
        axes.errorbar(range(len(metric_rows)), metric_rows["mean"], metric_rows["std"], fmt="o-", capsize=3)
    note = f"Held-out training engines. Mean and standard deviation over {rows['seeds'].min()} seeds."
    figure.supxlabel(note, fontsize=9, color=plotting.GRAY)
    return figure


def iterate_figures(directory: Path) -> Iterator[tuple[str, Figure]]:
    """Yields the file name and figure of each plot for which the tables have rows."""
    curves = _read_table(directory / "paper_curves.csv")
    sweeps = _read_table(directory / "sweeps.csv")
    predictions = _read_table(directory / "paper_predictions.csv")
    for offset, subset in enumerate(("FD001", "FD003")):
        if len(subset_predictions := predictions[predictions["data"] == subset]):
            yield f"figure_{13 + offset}", plot_predictions(subset_predictions, subset)
        subset_curves = curves[curves["data"] == subset]
        for number, (metric, label) in CURVES.items():
            if len(subset_curves):
                title = f"CAELSTM on {subset}: {label.split()[0]} in each epoch"
                yield f"figure_{number + offset}", plot_training_curve(subset_curves, metric, label, title)
        for sweep_number, hyperparameter in SWEEPS.items():
            rows = sweeps[
                (sweeps["data"] == subset) & sweeps["settings"].str.startswith(f"{hyperparameter}=", na=False)
            ]
            if len(rows):
                name = f"figure_{sweep_number + offset}" if sweep_number else f"{hyperparameter}_{subset}"
                yield (
                    name,
                    plot_sweep(rows, hyperparameter, f"CAELSTM on {subset}, by {hyperparameter.replace('_', ' ')}"),
                )


def _read_table(path: Path) -> pd.DataFrame:
    if not path.exists():
        return pd.DataFrame(columns=["data", "settings"], dtype=str)
    return pd.read_csv(path, dtype={"settings": str})


def main(_: list[str]) -> None:
    papers.save_figures(iterate_figures(Path(flags.FLAGS.tables)), Path(flags.FLAGS.out))


if __name__ == "__main__":
    flags.DEFINE_string("tables", str(RESULTS_DIRECTORY), "The directory of the tables.")
    flags.DEFINE_string("out", "figures", "The directory for the figures.")
    app.run(main)
