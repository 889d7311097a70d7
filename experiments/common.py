"""Helpers that the experiment scripts share: fitting, cross-validation, a worker pool, and result files."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cmapss_jax.data.fleet import Fleet
from cmapss_jax.data.load import Data, Source
from cmapss_jax.datasets.cmapss import get_subset_name
from cmapss_jax.evaluation.workers import run_in_workers
from cmapss_jax.io.atomic import atomic_write
from cmapss_jax.models.base import fit_models
from cmapss_jax.models.registry import make_config, model_class
from cmapss_jax.preprocess.labels import assign_stratified_group_folds
from cmapss_jax.preprocess.scaling import fit_scaler
from cmapss_jax.training.devices import compute_worker_count

RESULTS_DIRECTORY = Path(__file__).parent / "results"
WORK_DIRECTORY = RESULTS_DIRECTORY.with_name("work")


def load_training_fleet(data: Data) -> Fleet:
    return Source(data).for_training()[0]


def fit_model(
    fleet: Fleet, model: str, data: Data | None = None, preset: str | None = None, seed: int = 0, **overrides: Any
) -> Any:
    """Fits one model. `data` names the C-MAPSS subset, on which a paper preset may depend."""
    config = make_config(model, preset, get_subset_name(data), overrides)
    return fit_models(fleet, model_class(model), config, [seed])[0][0]


def cross_validate(fleet: Fleet, fold_count: int, score_fold: Callable[[Fleet, Fleet], pd.DataFrame]) -> pd.DataFrame:
    """Concatenates `score_fold(training, validation)`, which has one row per validation row, in the fleet's order."""
    fold_indices, tables = assign_stratified_group_folds(fleet, fold_count), []
    for is_validation in (fold_indices == index for index in range(fold_count)):
        table = score_fold(fleet.take_units(~is_validation), fleet.take_units(is_validation))
        tables.append(table.set_axis(np.flatnonzero(is_validation[fleet.unit_index])))
    return pd.concat(tables).sort_index()


def has_rising_phi(fleet: Fleet) -> np.ndarray:
    """Returns True for engines whose phi ends above its initial level: the proxy for the fan fault mode."""
    phi = pd.Series(fit_scaler(fleet, ["phi"]).apply(fleet).values[:, 0]).groupby(fleet.unit_index)
    return phi.agg(lambda values: values.tail(10).mean() > values.head(30).mean()).to_numpy(bool)


def map_in_workers[Result](function: Callable[..., Result], jobs: Sequence[tuple[Any, ...]]) -> list[Result]:
    """Returns `function(*job)` for each job in order, using one process per usable core."""
    results = dict(run_in_workers(function, jobs, compute_worker_count(len(jobs))))
    return [results[index] for index in range(len(jobs))]


def save_results(table: pd.DataFrame, path: str | Path) -> None:
    """Writes `table` as CSV, and prints it."""
    with atomic_write(path) as temporary_path:
        table.to_csv(temporary_path, index=False, float_format="%.5g")
    print(table.round(3).to_string(index=False))
