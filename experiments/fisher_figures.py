"""Reproduces Figures 1 to 9 of the Fisher paper (its Examples 1 and 2), with the paper preset on held-out engines.

python -m experiments.fisher_figures    (30 s on two cores)
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from absl import app, flags
from matplotlib.figure import Figure

from cmapss_jax.anomaly.base import Detector
from cmapss_jax.api.prediction import make_detection_table
from cmapss_jax.models.base import fit_models
from cmapss_jax.models.registry import make_config, model_class
from cmapss_jax.preprocess.labels import compute_linear_rul
from cmapss_jax.reporting import model_figures
from experiments import papers
from experiments.common import WORK_DIRECTORY
from experiments.fisher_claims import Protocol

# For each model and subset, the paper's numbers of the loss curves, errors, latent scatter and latent density.
FIGURE_NUMBERS = {
    ("vae", "FD001"): (1, 2, 5, 6),
    ("fisher", "FD001"): (3, 4, 7, 8),
    ("fisher", "FD003"): (None, None, 9, None),
}


def run_example(protocol: Protocol, model: str, subset: str) -> tuple[pd.DataFrame, float, pd.DataFrame, np.ndarray]:
    """Returns the training log, the threshold, and the held-out rows' detections and latent means, for seed 0."""
    training_fleet, test_fleet = protocol.split_engines(subset)
    config = make_config(model, "paper", subset, protocol.overrides)
    ((detector, log),) = fit_models(training_fleet, model_class(model), config, [0])
    assert isinstance(detector, Detector)
    table = make_detection_table(detector, test_fleet, all_cycles=True, warn=False)
    latent_means = np.asarray(detector.encode_rows(detector.scaler.apply(test_fleet)))
    return log, detector.threshold, table.assign(true_rul=compute_linear_rul(test_fleet)), latent_means


def iterate_figures(protocol: Protocol, cache_directory: Path) -> Iterator[tuple[str, Figure]]:
    """Trains the examples that are not cached, and yields the file name and figure of each plot."""
    for (model, subset), figure_numbers in FIGURE_NUMBERS.items():
        if subset not in protocol.subsets:
            continue
        log, threshold, table, latent_means = papers.cache_results(run_example, cache_directory)(
            protocol, model, subset
        )
        scores, rul, is_anomalous = (
            table["score"].to_numpy(),
            table["true_rul"].to_numpy(),
            table["alarm"].to_numpy() > 0,
        )
        title = f"{model} on {subset}"
        figures = [
            model_figures.plot_training_curves(log, f"Loss: {title}"),
            model_figures.plot_scores_by_rul(scores, threshold, rul, f"Reconstruction error: {title}"),
            model_figures.plot_latent_scatter(latent_means, is_anomalous, f"Latent space: {title}"),
            model_figures.plot_latent_density(latent_means[:, :2], is_anomalous, f"Latent density: {title}"),
        ]
        yield from ((f"figure_{number}", figure) for number, figure in zip(figure_numbers, figures) if number)


def main(_: list[str]) -> None:
    options = flags.FLAGS
    papers.save_figures(iterate_figures(Protocol(), Path(options.cache)), Path(options.out), options.format)


if __name__ == "__main__":
    flags.DEFINE_string("out", str(WORK_DIRECTORY / "fisher_figures"), "The output directory.")
    flags.DEFINE_string("cache", str(WORK_DIRECTORY), "Directory of cached results.")
    flags.DEFINE_enum("format", "png", ["png", "svg", "pdf"], "The file format of the figures.")
    app.run(main)
