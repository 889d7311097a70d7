"""Writes the tables and figures of the CAELSTM paper (Elsherif et al. 2025), beside its reported values.

python -m experiments.caelstm_paper            trains about 200 networks; a repeated command resumes
python -m experiments.caelstm_paper --quick    a check of the command
"""

import dataclasses
import itertools
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from absl import app, flags

import cmapss_jax
from cmapss_jax.cli.compilation_cache import enable_compilation_cache
from cmapss_jax.configs.evaluation import ParallelConfig
from cmapss_jax.data.fleet import Fleet
from cmapss_jax.evaluation.trials import ResultCache, Trial, make_trial
from cmapss_jax.io.writers import write_table
from cmapss_jax.models.registry import make_config
from experiments import caelstm_data_figures, caelstm_figures, common, manual_tables, papers, tables

TABLE_NAMES = ("paper", "comparison", "ablation", "sweeps")
REPORTED_MIN_LENGTHS = {"FD001": "128 / 31", "FD003": "145 / 38"}
QUICK_OVERRIDES = {"epochs": 2, "window": 8, "batch_size": 64}
QUICK_SENSORS = ("T2", "T24", "phi")
INTRODUCTION = """# CAELSTM (Elsherif et al. 2025)

Our copy of the paper lacks its method section and tables, so **every network is our reading**, and the reported values
are those of its text or of other papers. Tables 1 to 3 and Figures 1, 2 and 12 hold no result, and are not reproduced.
The true RUL is capped at 125 cycles unless a metric says otherwise. Parentheses hold 95% intervals over engines and
seeds; the CSV files have every metric and the number of seeds.

Table 8 omits MODBNE, the bi-RNN autoencoder, the chain graph, VAE-RNN and THGNN, and Li's network stands in for its
CNN. All its models use the paper preset with {protocol}."""


class QuickTrial(Trial):
    """A trial whose label omits `QUICK_OVERRIDES`, because the tables identify a sweep by its label."""

    @property
    def overrides_label(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.overrides.items() if name not in QUICK_OVERRIDES)


class QuickTrialGrid(tables.TrialGrid):
    """Trains briefly on a few engines, the same for both splits so that they share a compiled program."""

    def make_preset_trial(self, subset: str, split: str, model: str = "caelstm", **overrides: Any) -> Trial:
        dataset = tables.load_subset(subset, split)
        dataset = dataclasses.replace(dataset, fleet=papers.select_quick_engines(dataset.fleet))
        if dataset.test_fleet:
            validation = dataclasses.replace(dataset, test_fleet=None)
            dataset = dataclasses.replace(dataset, fleet=validation.split_units(*validation.fold_indices)[0])
        return QuickTrial(**vars(make_trial(dataset, f"{model}:paper", self.seeds, **overrides | QUICK_OVERRIDES)))


def predict_test_engines(name: str, fleet: Fleet, test_fleet: Fleet, overrides: dict[str, Any]) -> pd.DataFrame:
    """Trains the paper preset with seed 0, and returns each test engine's predicted and capped true RUL."""
    model = common.fit_model(fleet, "caelstm", name, "paper", **overrides)
    rul = model.forecast(model.scaler.apply(test_fleet), test_fleet.last_rows).mean()
    true_rul = np.minimum(test_fleet.life_left, model.rul_cap)
    return pd.DataFrame({"data": name, "unit": test_fleet.units, "rul": rul, "true_rul": true_rul})


def make_dataset_table(grid: tables.TrialGrid) -> pd.DataFrame:
    """Counts the engines and their shortest records, for the training file and then the test file."""
    rows = {}
    for subset in grid.subsets:
        dataset = tables.load_subset(subset, "test")
        fleets = dataset.fleet, dataset.scored_fleet
        rows[subset] = {
            "engines": " / ".join(str(len(fleet.units)) for fleet in fleets),
            "shortest record": " / ".join(str(fleet.lengths.min()) for fleet in fleets),
            "reported shortest record": REPORTED_MIN_LENGTHS[subset],
        }
    return pd.DataFrame(rows).T.rename_axis("data")


def make_hyperparameter_table(grid: tables.TrialGrid, overrides: dict[str, Any]) -> pd.DataFrame:
    """Lists every hyperparameter of the paper preset with `overrides`, and where its value is from."""
    configs = {subset: make_config("caelstm", "paper", subset, overrides) for subset in grid.subsets}
    table = pd.DataFrame({name: dataclasses.asdict(config) for name, config in configs.items()}).map(str)
    is_reported = table.index.isin([*tables.SWEEPS, "epochs", "training_cap", "paper_sensors"])
    sources = np.select([table.index.isin([*overrides]), is_reported], ["--quick", "paper"], "ours")
    return table.assign(source=sources).rename_axis("hyperparameter")


def reproduce_paper(output_directory: Path, cache_directory: Path, seed_count: int, quick: bool) -> list[str]:
    """Trains what is not cached and writes the outputs. Returns the errors of failed jobs, and then writes no page."""
    grid = tables.TrialGrid(range(seed_count))
    if quick:  # every trial has the same config, since each other config would need its own compilation
        grid = QuickTrialGrid(range(1), ["FD001"], [{}], {"learning_rate": [0.001]}, ["caelstm"], QUICK_OVERRIDES)
    config, cache = ParallelConfig(workers=1 if quick else None), ResultCache(cache_directory.resolve())
    if errors := tables.compute_tables(TABLE_NAMES, grid, config, cache, output_directory):
        return errors

    datasets = {trial.dataset.name: trial.dataset for trial in tables.make_paper_trials(grid)}
    predict, overrides = papers.cache_results(predict_test_engines, cache_directory), QUICK_OVERRIDES if quick else {}
    predictions = [predict(name, dataset.fleet, dataset.scored_fleet, overrides) for name, dataset in datasets.items()]
    write_table(pd.concat(predictions), output_directory / "paper_predictions.csv")
    page_tables = {
        "Tables 4 and 5: training / test files": make_dataset_table(grid),
        "Table 6: hyperparameters": make_hyperparameter_table(grid, overrides),
        "Table 7: test errors": manual_tables.make_caelstm_paper(output_directory),
        "Table 8: test errors, with the difference from the first model": manual_tables.make_caelstm_comparison(
            output_directory
        ),
        "Sweeps: RMSE near failure on held-out engines": manual_tables.make_caelstm_sweeps(output_directory),
        "Ablations (ours): the same RMSE, and its change": manual_tables.make_caelstm_ablation(output_directory),
    }
    figures = itertools.chain(
        caelstm_data_figures.iterate_figures(datasets["FD001"].fleet, QUICK_SENSORS if quick else None),
        caelstm_figures.iterate_figures(output_directory),
    )
    protocol = ", ".join(f"`{name}={value}`" for name, value in grid.comparison_protocol.items())
    papers.write_results_page(INTRODUCTION.format(protocol=protocol), page_tables, figures, output_directory, quick)
    return []


def main(_: list[str]) -> None:
    enable_compilation_cache()  # so that the workers share compiled programs
    cmapss_jax.use_all_cores()
    options = flags.FLAGS
    sys.exit(bool(reproduce_paper(Path(options.out), Path(options.cache), options.seeds, options.quick)))


if __name__ == "__main__":
    papers.define_flags("caelstm")
    app.run(main)
