"""`benchmark`: trains and scores trials, and compares them with paired bootstrap intervals."""

import dataclasses
import itertools
import os
import traceback
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import platformdirs

from cmapss_jax.configs.common import SeedConfig
from cmapss_jax.configs.evaluation import EvaluationConfig, ParallelConfig
from cmapss_jax.data.load import AUXILIARY_TABLES, Data, Source
from cmapss_jax.errors import InputError, escape_control_characters, format_names, logger
from cmapss_jax.evaluation.exports import write_document_table, write_learning_curves
from cmapss_jax.evaluation.scoring import score_model_per_unit
from cmapss_jax.evaluation.trials import (
    BenchmarkDataset,
    ResultCache,
    Trial,
    load_benchmark_dataset,
    make_trial,
    split_preset,
)
from cmapss_jax.evaluation.workers import run_in_workers
from cmapss_jax.io.suffixes import DOCUMENT_SUFFIXES
from cmapss_jax.io.writers import write_table
from cmapss_jax.metrics.aggregation import (
    PerUnitMetric,
    aggregate_metric,
    bootstrap_metrics,
    compute_percentile_interval,
)
from cmapss_jax.models.base import fit_models
from cmapss_jax.models.registry import ModelLike, make_config, model_class
from cmapss_jax.outputs import validate_output_path
from cmapss_jax.settings import get_field_specs, pop_fields
from cmapss_jax.training.devices import compute_worker_count, describe_devices, is_cpu_backend
from cmapss_jax.training.tensorboard import make_event_directory

BENCHMARK_COLUMNS = (
    "data", "model", "settings", "metric", "seeds", "units", "mean", "std", "low", "high",
    "reference", "difference", "difference_low", "difference_high",
)  # fmt: skip
PER_SEED_COLUMNS = ("data", "model", "settings", "metric", "seed", "units", "value")


class _Job(NamedTuple):
    """Seeds of one trial and fold. They share preprocessing and compilation, and a GPU trains them as one batch."""

    trial: Trial
    fold_index: int
    seeds: tuple[int, ...]

    def __str__(self) -> str:
        dataset, seeds = self.trial.dataset, ",".join(map(str, self.seeds))
        fold = f", fold {self.fold_index + 1}" if len(dataset.fold_indices) > 1 else ""
        return escape_control_characters(f"{self.trial.label} on {dataset.name}{fold}, seeds {seeds}")


class _Estimate(NamedTuple):
    """One metric of one trial."""

    seeds: list[int]
    seed_values: np.ndarray  # shape [seed_count]
    replicates: np.ndarray  # bootstrap replicates of the mean over seeds
    unit_count: int


def benchmark(
    data: Data | Sequence[Data] | Mapping[str, Data],
    models: ModelLike | Sequence[ModelLike] = ("history", "trees"),
    *,
    seeds: int | str | Sequence[int] = (0, 1, 2),
    vary: Mapping[str, Any] | str | Sequence[str] | None = None,
    out: str | Path | None = None,
    overwrite: bool = False,
    cache: str | Path | None = None,
    metrics: str | Sequence[str] | None = None,
    per_seed: bool = False,
    tensorboard_dir: str | Path | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Trains and scores each model on each dataset, and compares it with the first model of its kind.

    Args:
        data: One dataset, a list of datasets, or a dict of them by name. A dataset that is itself a list is merged.
        models: Model names or classes. The suffix ":paper" selects a paper preset.
        seeds: Training seeds.
        vary: A hyperparameter grid, such as `{"window": [20, 30]}`.
        out: If given, the file to write. The suffixes .md and .tex select a table of mean ± standard deviation.
        overwrite: Whether `out` may replace a file that is not an output of `benchmark`.
        cache: Directory of finished results. A repeated call trains only what is missing.
        metrics: The metrics to report. Default: all.
        per_seed: Whether to return a row for each seed, with the columns `PER_SEED_COLUMNS`.
        tensorboard_dir: If given, a directory in which to log the learning curves when training ends.
        **options: Fields of `EvaluationConfig`, `ParallelConfig` and `Source`, and fixed hyperparameters.

    Returns:
        One row for each dataset, model, config and metric, with the columns `BENCHMARK_COLUMNS`.
    """
    evaluation_config = EvaluationConfig(**pop_fields(EvaluationConfig, options))
    parallel_config = ParallelConfig(**pop_fields(ParallelConfig, options))
    read_options = pop_fields(Source, options)
    grid = {name: [value] for name, value in options.items()} | _parse_grid(vary)
    candidates = _expand_grid(_parse_list(models, "models"), grid)
    seed_list = _parse_seeds(seeds)
    named_data = (
        list(data.items()) if isinstance(data, Mapping) else [(None, item) for item in _parse_list(data, "data")]
    )
    if out is not None:
        inputs = [item for _, item in named_data] + [read_options.get(name) for name in AUXILIARY_TABLES]
        validate_output_path(out, inputs, "benchmark", overwrite)
    is_document = Path(out or "").suffix.lower() in DOCUMENT_SUFFIXES
    if is_document and per_seed:
        raise InputError("A .md or .tex table summarizes the seeds. Remove --per_seed, or end --out with .csv.")
    metric_names = None if metrics is None else _parse_list(metrics, "metrics")
    event_directory = None if tensorboard_dir is None else make_event_directory(tensorboard_dir)
    result_cache = _open_cache(cache, parallel_config)

    trials = []
    names: list[str] = []
    for name, item in named_data:
        dataset = load_benchmark_dataset(item, evaluation_config, name, **read_options)
        names.append(dataset.name)
        if names.count(dataset.name) > 1:
            dataset = dataclasses.replace(dataset, name=f"{dataset.name} ({names.count(dataset.name)})")
        logger.info(
            f"{escape_control_characters(dataset.name)}: scoring with rul_cap={dataset.rul_cap:g} and "
            f"horizon={dataset.horizon:g}."
        )
        trials += [make_trial(dataset, model, seed_list, **overrides) for model, overrides in candidates]
    errors = run_trials(trials, result_cache, parallel_config)

    if event_directory:
        write_learning_curves(trials, result_cache, event_directory)
    table = (_list_seed_values if per_seed else summarize_trials)(trials, result_cache)
    if metric_names and len(table):
        table = _select_metrics(table, metric_names)
    if out is not None and len(table):
        if is_document:
            write_document_table(table, out)
        else:
            write_table(table, out, decimals=6)
    if errors:
        raise InputError(f"Jobs that failed: {len(errors)}. The other results are cached. The first was {errors[0]}")
    if missing_count := sum(len(trial.seeds) - len(result_cache.load_finished_seeds(trial)) for trial in trials):
        logger.warning(
            f"The table lacks {missing_count} of {len(trials) * len(seed_list)} results. Repeat the command to "
            "continue, or to collect the results of other hosts."
        )
    return table


def run_trials(trials: Sequence[Trial], cache: ResultCache, config: ParallelConfig) -> list[str]:
    """Runs this host's uncached jobs in the order of `trials`, and returns an error message for each that failed."""
    jobs = []
    for job in _assign_host_jobs(trials, config):
        if seeds := tuple(seed for seed in job.seeds if cache.load_result(job.trial, job.fold_index, seed) is None):
            jobs.append(job._replace(seeds=seeds))
    if not jobs:
        return []
    single_seed_jobs = [job._replace(seeds=(seed,)) for job in jobs for seed in job.seeds]
    worker_count = config.workers or (compute_worker_count(len(single_seed_jobs)) if is_cpu_backend() else 1)
    if is_cpu_backend() and len(jobs) < worker_count:
        jobs = single_seed_jobs
    worker_count = min(worker_count, len(jobs))
    directory = escape_control_characters(cache.directory)
    logger.info(f"Jobs to run: {len(jobs)}, {worker_count} at a time. Results are cached in {directory}.")

    if worker_count == 1 and config.minutes is None:
        outcomes: Iterator[tuple[int, str]] = enumerate(_run_job(job, cache) for job in jobs)
    else:
        timeout_seconds = None if config.minutes is None else 60 * config.minutes
        outcomes = run_in_workers(_run_job, [(job, cache) for job in jobs], worker_count, timeout_seconds)
    errors = []
    for finished_count, (job_index, error) in enumerate(outcomes, 1):
        if error:
            errors.append(f"{jobs[job_index]}: {error}")
            logger.warning(f"[{finished_count}/{len(jobs)}] Failed: {errors[-1]}")
        else:
            logger.info(f"[{finished_count}/{len(jobs)}] Finished {jobs[job_index]}")
    return errors


def summarize_trials(trials: Sequence[Trial], cache: ResultCache) -> pd.DataFrame:
    """Aggregates each metric over units and seeds, for the trials that have a finished seed.

    A trial's paired difference is from its reference: the first trial with the same dataset and kind of model.
    """
    rows = []
    references: dict[tuple[BenchmarkDataset, str], tuple[Trial, dict[str, _Estimate]]] = {}
    for trial in trials:
        estimates = _estimate_metrics(trial, cache)
        group = trial.dataset, model_class(trial.model).kind
        reference_trial, reference_estimates = references.setdefault(group, (trial, estimates))
        for name, (_, seed_values, replicates, unit_count) in estimates.items():
            row: dict[str, Any] = {"data": trial.dataset.name, "model": trial.model_label, "metric": name}
            row |= {"settings": trial.overrides_label, "seeds": len(seed_values), "units": unit_count, "reference": ""}
            row |= {"mean": seed_values.mean(), "std": seed_values.std(ddof=1) if len(seed_values) > 1 else np.nan}
            row["low"], row["high"] = compute_percentile_interval(replicates)
            if trial is not reference_trial and (reference := reference_estimates.get(name)):
                row |= {"reference": reference_trial.label, "difference": row["mean"] - reference.seed_values.mean()}
                differences = replicates - reference.replicates
                row["difference_low"], row["difference_high"] = compute_percentile_interval(differences)
            rows.append(row)
    return pd.DataFrame(rows, columns=list(BENCHMARK_COLUMNS))


def _list_seed_values(trials: Sequence[Trial], cache: ResultCache) -> pd.DataFrame:
    rows = [
        (trial.dataset.name, trial.model_label, trial.overrides_label, name, seed, estimate.unit_count, value)
        for trial in trials
        for name, estimate in _estimate_metrics(trial, cache).items()
        for seed, value in zip(estimate.seeds, estimate.seed_values)
    ]
    return pd.DataFrame(rows, columns=list(PER_SEED_COLUMNS))


def _select_metrics(table: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    available_names = table["metric"].unique().tolist()
    if missing_names := [name for name in names if name not in available_names]:
        raise InputError(
            f"The results are cached, but have no metric {format_names(missing_names)}. Choose --metrics from "
            f"{', '.join(available_names)}."
        )
    return table[table["metric"].isin(names)].reset_index(drop=True)


def _estimate_metrics(trial: Trial, cache: ResultCache) -> dict[str, _Estimate]:
    metrics: dict[str, dict[int, PerUnitMetric]] = {}
    for seed, fold_results in cache.load_finished_seeds(trial).items():
        for name, (reduction, _, _) in fold_results[0]["metrics"].items():
            fold_arrays = [result["metrics"][name][1:] for result in fold_results if name in result["metrics"]]
            metrics.setdefault(name, {})[seed] = PerUnitMetric(reduction, *np.concatenate(fold_arrays, axis=1))
    if not metrics:
        return {}
    # The seed depends on the model's name and hyperparameters, and never on its source code or path.
    identity = model_class(trial.model).__name__, trial.preset, sorted(trial.overrides_label.split())
    metric_lists = [list(by_seed.values()) for by_seed in metrics.values()]
    all_replicates = bootstrap_metrics(metric_lists, seed=zlib.crc32(repr(identity).encode()))
    estimates = {}
    for (name, by_seed), replicates in zip(metrics.items(), all_replicates):
        if unit_count := max(int(np.count_nonzero(metric.weights)) for metric in by_seed.values()):
            seed_values = np.array(list(map(aggregate_metric, by_seed.values())))
            estimates[name] = _Estimate(list(by_seed), seed_values, replicates, unit_count)
    return estimates


def _run_job(job: _Job, cache: ResultCache) -> str:
    """Trains, scores and caches `job`. Returns an error message instead of raising, so that other jobs continue."""
    trial = job.trial
    try:
        training_fleet, is_scored = trial.dataset.split_units(job.fold_index)
        config = make_config(trial.model, trial.preset, trial.dataset.subset, trial.overrides)
        fitted = fit_models(training_fleet, model_class(trial.model), config, job.seeds)
        for seed, (model, training_log) in zip(job.seeds, fitted):
            metrics = {
                name: [metric.reduction, metric.values.tolist(), metric.weights.tolist()]
                for name, metric in score_model_per_unit(model, trial.dataset, is_scored).items()
            }
            result = {"trial": trial.label, "device": describe_devices(), "log": training_log.to_dict("list")}
            cache.save_result(trial, job.fold_index, seed, result | {"metrics": metrics})
    except InputError as error:
        return str(error)
    except Exception:  # a user's model may raise anything, and its author needs the traceback
        return traceback.format_exc()
    return ""


def _assign_host_jobs(trials: Sequence[Trial], config: ParallelConfig) -> list[_Job]:
    """Returns this host's jobs. They do not depend on the cache, so hosts need no communication."""
    jobs: dict[tuple[str, int], _Job] = {}
    for trial in trials:
        for fold_index in trial.dataset.fold_indices:
            job = jobs.get((trial.cache_key, fold_index), _Job(trial, fold_index, ()))
            jobs[trial.cache_key, fold_index] = job._replace(seeds=tuple(sorted({*job.seeds, *trial.seeds})))
    shard_count = -(-config.hosts // len(jobs))  # with more hosts than jobs, each job's seeds are sharded too
    shards = [
        job._replace(seeds=job.seeds[index::shard_count]) for index in range(shard_count) for job in jobs.values()
    ]
    return shards[config.host :: config.hosts]


def _expand_grid(
    models: Sequence[ModelLike], grid: Mapping[str, Sequence[Any]]
) -> list[tuple[ModelLike, dict[str, Any]]]:
    """Pairs each model with every combination of the `grid` hyperparameters that it has. Strings are parsed."""
    candidates, unused_names = [], set(grid)
    for model in models:
        base_model, preset = split_preset(model)
        specs = get_field_specs(model_class(base_model).Config)
        model_grid = {
            name: [specs[name].parse(value) if isinstance(value, str) else value for value in values]
            for name, values in grid.items()
            if name in specs
        }
        unused_names -= set(model_grid)
        for values in itertools.product(*model_grid.values()):
            overrides = dict(zip(model_grid, values))
            make_config(base_model, preset, None, overrides)  # validates the values before any data is read
            candidates.append((model, overrides))
    if unused_names:
        name = escape_control_characters(min(unused_names))
        raise InputError(f"None of these models has a hyperparameter {name}. Correct --vary.")
    return candidates


def _parse_list(value: Any, flag_name: str) -> list[Any]:
    """Converts a single value, an iterable, or a comma-separated string to a non-empty list."""
    if isinstance(value, str) and not os.path.exists(value):
        items = [item.strip() for item in value.split(",") if item.strip()]
    elif isinstance(value, str | pd.DataFrame | type) or not hasattr(value, "__iter__"):
        items = [value]
    else:
        items = list(value)
    if not items:
        raise InputError(f"--{flag_name} is empty. Give at least one value.")
    return items


def _parse_seeds(seeds: int | str | Sequence[int]) -> list[int]:
    items = _parse_list(seeds, "seeds")
    values: list[Any] = [int(item) if isinstance(item, str) and item.isdecimal() else item for item in items]
    return list(dict.fromkeys(int(SeedConfig(value).seed) for value in values))


def _parse_grid(vary: Mapping[str, Any] | str | Sequence[str] | None) -> dict[str, list[Any]]:
    if isinstance(vary, Mapping):
        return {name: _parse_list(values, "vary") for name, values in vary.items()}
    grid = {}
    for entry in [vary] if isinstance(vary, str) else vary or []:
        name, _, values = entry.partition("=")
        if not values or name in grid:
            raise InputError(
                f"--vary={escape_control_characters(entry)}: give each hyperparameter once, as in --vary=window=20,30."
            )
        grid[name] = _parse_list(values, "vary")
    return grid


def _open_cache(path: str | Path | None, config: ParallelConfig) -> ResultCache:
    if path is None and config.hosts > 1:
        raise InputError(f"--hosts={config.hosts} requires --cache, a directory that all hosts share.")
    directory = Path(path or platformdirs.user_cache_path("cmapss_jax") / "benchmark").expanduser().resolve()
    try:
        directory.mkdir(parents=True, exist_ok=True)
        is_writable = os.access(directory, os.W_OK)
    except OSError:
        is_writable = False
    if not is_writable:
        raise InputError(f"{escape_control_characters(directory)} is not writable. Give another directory as --cache.")
    return ResultCache(directory)
