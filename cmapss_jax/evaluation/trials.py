"""A benchmark's datasets, its trials (one model and config on one dataset), and the cache of their results."""

import dataclasses
import functools
import hashlib
import importlib.metadata
import json
import os
import sys
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cmapss_jax.api.datasets import read_test_units
from cmapss_jax.configs.evaluation import EvaluationConfig
from cmapss_jax.data.fleet import Fleet
from cmapss_jax.data.load import Data, Source
from cmapss_jax.errors import InputError
from cmapss_jax.io.atomic import atomic_write
from cmapss_jax.models.registry import ModelLike, get_model_name, make_config, model_class
from cmapss_jax.preprocess.labels import assign_stratified_group_folds
from cmapss_jax.rul.lifetimes import fit_time_scales
from cmapss_jax.rul.windowed import compute_default_rul_cap

_PAPER_SUFFIX = ":paper"
_PACKAGE_DIRECTORY = Path(__file__).resolve().parent.parent
_PRESENTATION_PACKAGES = ("cli", "reporting")  # these cannot change a result
_NUMERICAL_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "numpy", "scipy", "scikit-learn")
_initial_source_hashes: dict[type, str] = {}


@dataclasses.dataclass(frozen=True, eq=False)
class BenchmarkDataset:
    """A fleet, and the splits by unit on which every model is trained and scored."""

    name: str
    subset: str | None  # the C-MAPSS subset, on which a paper preset may depend
    fleet: Fleet
    test_fleet: Fleet | None  # if None, folds of `fleet` are scored
    evaluation_config: EvaluationConfig
    time_scale: float
    rul_cap: float
    horizon: float

    @property
    def scored_fleet(self) -> Fleet:
        """The fleet that contains the scored units."""
        return self.test_fleet or self.fleet

    @property
    def fold_indices(self) -> Sequence[int]:
        """The scored folds. A single fold is the middle one, which is typical as folds are assigned by lifetime."""
        config = self.evaluation_config
        return range(config.folds) if config.judge == "folds" else [config.folds // 2]

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of everything in the data and the evaluation protocol that can change a result."""
        protocol = self.evaluation_config.folds, bool(self.test_fleet), self.rul_cap, self.horizon
        return _hash_values(protocol, self.fleet.compute_digest(), self.scored_fleet.compute_digest())

    def split_units(self, fold_index: int) -> tuple[Fleet, np.ndarray]:
        """Returns the training fleet, and a mask of the units of `scored_fleet` to score."""
        if self.test_fleet:
            return self.fleet, np.ones(len(self.test_fleet.units), bool)
        is_scored = assign_stratified_group_folds(self.fleet, self.evaluation_config.folds) == fold_index
        return self.fleet.take_units(~is_scored), is_scored


def load_benchmark_dataset(
    data: Data, config: EvaluationConfig, name: str | None = None, **read_options: Any
) -> BenchmarkDataset:
    """Loads `data` once for all models, and resolves the default RUL cap and horizon."""
    source = Source(data, **read_options)
    fleet, schema = source.for_training()
    if not fleet.event_observed.any():
        raise InputError(
            f"{fleet.source} has no observed failure to score against. Name a RUL column with --rul_column, "
            "a failure flag with --failed_column or a table with --failures, or add --run_to_failure."
        )
    test_fleet = None
    if config.judge == "test":
        test_fleet = read_test_units(source, fleet, schema)
        if test_fleet is None:
            raise InputError(f"{fleet.source} has no test units. Remove --judge=test to cross-validate.")
    elif len(fleet.units) < config.folds:
        raise InputError(f"{fleet.source} has {len(fleet.units)} units, too few for --folds={config.folds}.")

    time_scales = fit_time_scales(fleet)
    rul_cap = config.rul_cap or compute_default_rul_cap(fleet)
    horizon = time_scales.horizon if config.horizon is None else config.horizon
    name = name or source.subset or Path(fleet.source).name
    return BenchmarkDataset(name, source.subset, fleet, test_fleet, config, time_scales.time_scale, rul_cap, horizon)


@dataclasses.dataclass(frozen=True)
class Trial:
    """One model and config on one dataset. It is trained once for each seed and scored fold."""

    dataset: BenchmarkDataset
    model: ModelLike  # as the user gave it, so that a worker process resolves it in the same way
    preset: str | None
    overrides: dict[str, Any]
    seeds: tuple[int, ...]
    cache_key: str  # a hash of everything that determines a result, except the seed and the fold

    @property
    def model_label(self) -> str:
        """The model's name in tables."""
        name = get_model_name(self.model).rpartition(":")[2] if isinstance(self.model, type) else self.model
        return name + _PAPER_SUFFIX if self.preset else name

    @property
    def overrides_label(self) -> str:
        """The overridden hyperparameters, such as "window=30 dropout=0.1"."""
        return " ".join(f"{name}={value}" for name, value in self.overrides.items())

    @property
    def label(self) -> str:
        """The model's name and its overridden hyperparameters."""
        return f"{self.model_label} {self.overrides_label}".strip()


def make_trial(dataset: BenchmarkDataset, model: ModelLike, seeds: Sequence[int], **overrides: Any) -> Trial:
    """Builds a trial. The suffix ":paper" on `model` selects its paper preset."""
    model, preset = split_preset(model)
    config = make_config(model, preset, dataset.subset, overrides)
    cache_key = _hash_values(dataset.fingerprint, compute_code_fingerprint(model_class(model)), config)[:24]
    return Trial(dataset, model, preset, overrides, tuple(seeds), cache_key)


def split_preset(model: ModelLike) -> tuple[ModelLike, str | None]:
    """Splits "name:paper" into the model and the preset, which is None without that suffix."""
    if isinstance(model, str) and model.endswith(_PAPER_SUFFIX):
        return model.removesuffix(_PAPER_SUFFIX), "paper"
    return model, None


@dataclasses.dataclass(frozen=True)
class ResultCache:
    """A directory with one JSON file for each trial, fold and seed."""

    directory: Path

    def load_result(self, trial: Trial, fold_index: int, seed: int) -> dict[str, Any] | None:
        """Returns the saved result, or None if it is missing or corrupt."""
        try:
            return json.loads(self._get_path(trial, fold_index, seed).read_bytes())
        except (FileNotFoundError, ValueError):
            return None

    def save_result(self, trial: Trial, fold_index: int, seed: int, result: dict[str, Any]) -> None:
        """Writes `result` atomically."""
        with atomic_write(self._get_path(trial, fold_index, seed)) as temporary_path:
            temporary_path.write_text(json.dumps(result))

    def load_finished_seeds(self, trial: Trial) -> dict[int, list[dict[str, Any]]]:
        """Returns the results of all folds, for each seed whose folds are all finished."""
        fold_indices = trial.dataset.fold_indices
        by_seed = {seed: [self.load_result(trial, index, seed) or {} for index in fold_indices] for seed in trial.seeds}
        return {seed: results for seed, results in by_seed.items() if all(results)}

    def _get_path(self, trial: Trial, fold_index: int, seed: int) -> Path:
        return self.directory / f"{trial.cache_key}-fold{fold_index}-seed{seed}.json"


def compute_code_fingerprint(model: type) -> str:
    """Hashes this package, the numerical libraries' versions, and every module in a user model's source tree.

    A class that is not defined at the top level of a file, as in a notebook or a function, gets a random fingerprint.
    """
    # After an edit, this process still runs the code that it imported, so it must not use the new code's cache key.
    source_hash = _hash_model_source(model)
    return _hash_values(_initial_source_hashes.setdefault(model, source_hash), source_hash)


def _hash_model_source(model: type) -> str:
    hashes = []
    for base_class in model.__mro__:
        module = sys.modules.get(base_class.__module__)
        if getattr(module, base_class.__qualname__, None) is not base_class:
            return uuid.uuid4().hex
        top_name = base_class.__module__.partition(".")[0]
        if top_name == _PACKAGE_DIRECTORY.name or top_name in sys.stdlib_module_names:
            continue
        path = Path(getattr(module, "__file__", None) or "").resolve()
        if not path.is_file():
            return uuid.uuid4().hex
        root = path.parents[base_class.__module__.count(".") + (path.name == "__init__.py")]
        is_installed = root.name in ("site-packages", "dist-packages")  # where the other modules are unrelated
        module_paths = {path, *_list_modules(root / top_name if is_installed else root)}
        hashes.append((str(path.relative_to(root)), _hash_files(root, module_paths)))
    return _hash_values(_compute_package_fingerprint(), model.__qualname__, hashes)


@functools.cache
def _compute_package_fingerprint() -> str:
    paths = [path for path in _list_modules(_PACKAGE_DIRECTORY) if path.parent.name not in _PRESENTATION_PACKAGES]
    return _hash_values(_hash_files(_PACKAGE_DIRECTORY, paths), *map(importlib.metadata.version, _NUMERICAL_LIBRARIES))


def _list_modules(root: Path) -> Iterator[Path]:
    """Yields the Python files under `root`, except in directories that `import` cannot name, such as ".venv"."""
    # `walk` follows no symbolic links, so linked packages are walked separately.
    linked_packages = [path.parent for path in root.glob("*/__init__.py") if path.parent.is_symlink()]
    for top in [root, *linked_packages]:
        for directory, directory_names, file_names in top.walk():
            directory_names[:] = filter(str.isidentifier, directory_names)
            paths = (directory / name for name in file_names if name.endswith(".py"))
            yield from (path for path in paths if path.is_file() and os.access(path, os.R_OK))


def _hash_files(root: Path, paths: Iterable[Path]) -> str:
    """Hashes contents and relative paths, so that hosts with the same code in different directories agree."""
    return _hash_values(sorted((path.relative_to(root).parts, path.read_bytes()) for path in paths))


def _hash_values(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()
