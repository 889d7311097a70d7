"""Computes the published tables of the RUL models, as benchmark trials.

python -m experiments.tables                            all of them: hours on two cores
python -m experiments.tables --workers=15 --minutes=7   on one GPU

Trials run in order of importance, and each table is written from the finished ones. A repeated command resumes from
the cache. `experiments.caelstm_paper` computes the CAELSTM paper's tables and plots them.
"""

import dataclasses
import functools
import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from absl import app, flags

import cmapss_jax
from cmapss_jax.cli.compilation_cache import enable_compilation_cache
from cmapss_jax.configs.evaluation import EvaluationConfig, ParallelConfig
from cmapss_jax.datasets.cmapss import SUBSETS
from cmapss_jax.errors import logger
from cmapss_jax.evaluation.benchmark import run_trials, summarize_trials
from cmapss_jax.evaluation.trials import BenchmarkDataset, ResultCache, Trial, load_benchmark_dataset, make_trial
from cmapss_jax.io.writers import write_table
from experiments import life_cv
from experiments.common import RESULTS_DIRECTORY, WORK_DIRECTORY

PAPER_SUBSETS = ("FD001", "FD003")
SWEEPS = {
    "window": (30, 35, 40, 45),
    "learning_rate": (0.0001, 0.0005, 0.001, 0.005, 0.01),
    "batch_size": (32, 64, 128, 256, 512),
    "dropout": (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8),
}
ABLATIONS = (
    {},
    {"reconstruction_weight": 0.0},
    {"attention": False},
    {"reconstruction_weight": 0.0, "attention": False},
    {"input_noise": 0.0},
    {"trend_gain": 0.0},
)
COMPARED_MODELS = (
    "caelstm", "cnn", "lstm", "gru_lstm", "rnn", "attention_lstm", "deep_quantile", "pca_lstm", "cnn_bgru_sa", "abgru",
    "cnn_lstm_attention",
)  # fmt: skip
# Overrides of the paper preset, the same for every compared model: a shorter schedule, and our input stage.
COMPARISON_PROTOCOL = {
    "epochs": 4, "batch_size": 64, "learning_rate": 0.002, "anneal": True, "weight_decay": 0.5, "dropout": 0.1,
    "max_step_count": 15, "input_noise": 1.0, "trend_gain": 4.0,
}  # fmt: skip


@functools.cache
def load_subset(subset: str, split: str) -> BenchmarkDataset:
    return load_benchmark_dataset(subset, EvaluationConfig(split))


@dataclasses.dataclass(frozen=True)
class TrialGrid:
    """The seeds of every table, and the datasets and hyperparameters of the CAELSTM paper's tables."""

    seeds: range
    subsets: Sequence[str] = PAPER_SUBSETS
    ablations: Sequence[Mapping[str, Any]] = ABLATIONS
    sweeps: Mapping[str, Sequence[Any]] = dataclasses.field(default_factory=SWEEPS.copy)
    compared_models: Sequence[str] = COMPARED_MODELS
    comparison_protocol: Mapping[str, Any] = dataclasses.field(default_factory=COMPARISON_PROTOCOL.copy)

    def make_preset_trial(self, subset: str, split: str, model: str = "caelstm", **overrides: Any) -> Trial:
        """Builds a trial of `model` with the paper preset."""
        return make_trial(load_subset(subset, split), f"{model}:paper", self.seeds, **overrides)


def make_leaderboard_trials(grid: TrialGrid) -> Iterator[Trial]:
    for model in ("history", "trees", "caelstm", "caelstm:paper", "wear", "cnn", "tcn", "transformer", "gru", "lstm"):
        for subset in SUBSETS:
            yield make_trial(load_subset(subset, "test"), model, grid.seeds)


def make_paper_trials(grid: TrialGrid) -> Iterator[Trial]:
    for subset in grid.subsets:
        yield grid.make_preset_trial(subset, "test")


def make_comparison_trials(grid: TrialGrid) -> Iterator[Trial]:
    for subset in grid.subsets:
        for model in grid.compared_models:
            yield grid.make_preset_trial(subset, "test", model, **grid.comparison_protocol)


def make_ablation_trials(grid: TrialGrid) -> Iterator[Trial]:
    for subset in grid.subsets:
        for overrides in grid.ablations:
            yield grid.make_preset_trial(subset, "validation", **overrides)


def make_sweep_trials(grid: TrialGrid) -> Iterator[Trial]:
    for subset in grid.subsets:
        for overrides in [{}, *({name: value} for name, values in grid.sweeps.items() for value in values)]:
            yield grid.make_preset_trial(subset, "validation", **overrides)


def make_cross_validation_trials(grid: TrialGrid) -> Iterator[Trial]:
    """Uses only the first seed, since the five folds already train each model five times."""
    for name, data in life_cv.iterate_datasets():
        dataset = load_benchmark_dataset(data, EvaluationConfig("folds"), name)
        for model in ("history", "trees", life_cv.AgeAlone):
            yield make_trial(dataset, model, grid.seeds[:1])


TRIAL_FACTORIES = {
    "leaderboard": make_leaderboard_trials,
    "paper": make_paper_trials,
    "comparison": make_comparison_trials,
    "ablation": make_ablation_trials,
    "sweeps": make_sweep_trials,
    "life_cv": make_cross_validation_trials,
}


def compute_learning_curves(trials: list[Trial], cache: ResultCache) -> pd.DataFrame:
    """Averages each epoch's losses and MAE over the seeds."""
    logs = [
        pd.DataFrame(result["log"]).drop(columns="member").assign(data=trial.dataset.name)
        for trial in trials
        for (result,) in cache.load_finished_seeds(trial).values()
    ]
    return pd.concat(logs).groupby(["data", "epoch"], as_index=False).mean()


def compute_tables(
    names: Sequence[str], grid: TrialGrid, config: ParallelConfig, cache: ResultCache, output_directory: Path
) -> list[str]:
    """Runs the uncached trials, writes each table from its finished ones, and returns the errors of failed jobs."""
    logger.setLevel(logging.WARNING)
    trials_by_table = {name: list(TRIAL_FACTORIES[name](grid)) for name in names}
    logger.setLevel(logging.INFO)
    try:
        return run_trials([trial for trials in trials_by_table.values() for trial in trials], cache, config)
    finally:
        for name, trials in trials_by_table.items():
            finished_count = sum(len(cache.load_finished_seeds(trial)) == len(trial.seeds) for trial in trials)
            print(f"{name}: {finished_count} of {len(trials)} trials are finished.")
            table = summarize_trials(trials, cache)
            if len(table):
                write_table(table, output_directory / f"{name}.csv")
            if len(table) and name == "paper":
                write_table(compute_learning_curves(trials, cache), output_directory / "paper_curves.csv", decimals=6)


def main(_: list[str]) -> None:
    enable_compilation_cache()  # so that the workers share compiled programs
    cmapss_jax.use_all_cores()
    options = flags.FLAGS
    config = ParallelConfig(options.workers, options.hosts, options.host, options.minutes)
    grid, cache = TrialGrid(range(options.seeds)), ResultCache(Path(options.cache).resolve())
    sys.exit(bool(compute_tables(options.tables, grid, config, cache, Path(options.out))))


if __name__ == "__main__":
    flags.DEFINE_list("tables", list(TRIAL_FACTORIES), "The tables to compute, in order.")
    flags.DEFINE_integer("seeds", 5, "Number of seeds.")
    flags.DEFINE_integer("workers", None, "Number of processes. Several can share a GPU.")
    flags.DEFINE_float("minutes", None, "Stop training after this long, and write the tables.")
    flags.DEFINE_integer("hosts", 1, "Number of hosts that share --cache.")
    flags.DEFINE_integer("host", 0, "Index of this host.")
    flags.DEFINE_string("cache", str(WORK_DIRECTORY), "Directory of cached results.")
    flags.DEFINE_string("out", str(RESULTS_DIRECTORY), "Directory of the tables.")
    app.run(main)
