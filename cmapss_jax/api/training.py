"""`train`: from records to a saved run, or to one for each of several components."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import numpy as np

from cmapss_jax.api.components import map_components
from cmapss_jax.api.data_quality import log_sentinel_values, log_unused_sensors
from cmapss_jax.configs.common import SeedConfig
from cmapss_jax.data.components import COMPONENT_OPTIONS, lists_components, split_source
from cmapss_jax.data.fleet import Fleet
from cmapss_jax.data.load import AUXILIARY_TABLES, Data, Source
from cmapss_jax.errors import DivergedError, InputError, escape_control_characters, format_names, logger
from cmapss_jax.io.readers import cache_tables
from cmapss_jax.models.base import fit_models
from cmapss_jax.models.registry import ModelLike, get_model_name, make_config, model_class
from cmapss_jax.rul.base import LifeModel
from cmapss_jax.rul.reference_cases import fit_reference_cases
from cmapss_jax.runs.codec import serialize_value
from cmapss_jax.runs.run import MultiComponentRun, Recipe, Run, get_environment
from cmapss_jax.runs.staging import ComponentStagingDirectory, is_occupied, lock_run_directory, validate_run_directory
from cmapss_jax.runs.storage import get_component_directory, load_run, validate_serializable
from cmapss_jax.settings import Settings, pop_fields
from cmapss_jax.training.devices import describe_devices
from cmapss_jax.training.loop import Checkpoints
from cmapss_jax.training.task import Callback, EpochResult
from cmapss_jax.training.tensorboard import open_epoch_writer
from cmapss_jax.transfer.augmentation import augment_from_source_domain


def _train_each_component[**Parameters](
    train: Callable[Parameters, Run],
) -> Callable[Parameters, Run | MultiComponentRun]:
    """Extends `train` to `component="all"` and to a list of components."""
    call: Callable[..., Run] = train

    @functools.wraps(train)
    def train_components(data: Data, out: str | Path | None = None, **keywords: Any) -> Run | MultiComponentRun:
        source = Source(data, **pop_fields(Source, dict(keywords)))
        if not lists_components(source):
            return call(data, out, **keywords)
        resume, log_directory = keywords.get("resume", False), keywords.get("tensorboard_dir")
        if out is not None:
            validate_run_directory(out, resume, log_directory)

        def train_sources(directory: Path | None) -> MultiComponentRun:
            def train_source(index: int) -> Run:
                part = list(sources.values())[index]
                overrides: dict[str, Any] = {name: getattr(part, name) for name in COMPONENT_OPTIONS}
                if log_directory:
                    overrides["tensorboard_dir"] = get_component_directory(Path(log_directory), index)
                return call(data, directory and get_component_directory(directory, index), **keywords | overrides)

            return MultiComponentRun(map_components(train_source, {name: index for index, name in enumerate(sources)}))

        with cache_tables():
            sources = split_source(source)
            if not sources:
                return call(data, out, **keywords)
            if out is None:
                return train_sources(None)
            return _train_components_and_save(train_sources, list(sources), out, resume, keywords.get("model"))

    return train_components  # ty: ignore[invalid-explicit-return]


@_train_each_component
def train(
    data: Data,
    out: str | Path | None = None,
    *,
    model: ModelLike | None = None,
    seed: int = 0,
    preset: str | None = None,
    learn_from: Data | None = None,
    source_run_to_failure: bool = False,
    resume: bool = False,
    progress: bool = True,
    callback: Callback | None = None,
    tensorboard_dir: str | Path | None = None,
    **options: Any,
) -> Run:
    """Trains a RUL model or a detector.

    Args:
        data: The training records.
        out: If given, a new directory in which to save the run.
        model: A model name, a class, or "package.module:Class". Default: "history", or for a life table "weibull".
        seed: Random seed.
        preset: "paper" selects the hyperparameters of the model's paper.
        learn_from: A source domain for transfer learning: another fleet, whose failures augment `data`.
        source_run_to_failure: Whether every unit of `learn_from` failed at its last row.
        resume: Whether to continue an interrupted run in `out`.
        progress: Whether to display progress.
        callback: Called with an `EpochResult` for each network after each epoch.
        tensorboard_dir: If given, a directory in which to log each epoch's metrics for TensorBoard.
        **options: Hyperparameters, such as `epochs=10`, and fields of `Source`.

    Returns:
        The fitted model, with its recipe and training log. With `component="all"` or a list of components, a
        `MultiComponentRun` that has one for each.
    """
    SeedConfig(seed)  # constructing a config validates its fields
    source = Source(data, **pop_fields(Source, options))
    is_default_model, model = model is None, model or "history"
    model_type, config = model_class(model), make_config(model, preset, source.subset, options)
    if learn_from is not None and model_type.kind != "life":
        raise InputError("--learn_from transfers failures to a RUL model, and a detector needs none. Remove it.")
    if out is not None:
        validate_serializable(model_type, config)
        validate_run_directory(out, resume, tensorboard_dir)
    elif resume:
        raise InputError("--resume requires --out, the directory of the interrupted run.")

    fleet, schema = source.for_training()
    if fleet.is_life_table and learn_from is not None:
        raise InputError(f"--learn_from transfers sensor histories, but {fleet.source} is a life table. Remove it.")
    if fleet.is_life_table and is_default_model:
        model, model_type, config = "weibull", model_class("weibull"), make_config("weibull", preset, None, options)
    recorded_fleet = fleet  # without the units that `learn_from` adds
    data_name = source.subset or Path(fleet.source).name
    recipe = Recipe(get_model_name(model), preset, int(seed), source.subset, data_name, fleet.compute_digest(), schema)
    if learn_from is not None:
        fleet, recipe = _augment_fleet(fleet, recipe, _load_source_domain(learn_from, source, source_run_to_failure))
    elif model_type.kind == "life" and not fleet.has_outcomes:
        raise InputError(
            f"{fleet.source} has no failure information. Name a RUL column with --rul_column or a failure flag with "
            "--failed_column, or add --run_to_failure if every unit failed at its last row."
        )

    def fit_run(checkpoints: Checkpoints | None) -> Run:
        name = escape_control_characters(recipe.model)
        logger.info(f"Training {name} on {len(fleet.units):,} lives with {describe_devices()}.")
        with _add_tensorboard_logging(callback, tensorboard_dir) as on_epoch:
            ((fitted, training_log),) = fit_models(fleet, model_type, config, [seed], checkpoints, progress, on_epoch)
        log_sentinel_values(fitted.scaler, fleet)
        log_unused_sensors(fitted.scaler, fleet)
        if isinstance(fitted, LifeModel) and fitted.requires_sensors:
            fitted = dataclasses.replace(fitted, reference_cases=fit_reference_cases(fitted.scaler, recorded_fleet))
        if recipe.borrowed and recipe.borrowed.added_count:
            metrics = fitted.held_out | {"borrowed_units": float(recipe.borrowed.added_count)}
            fitted = dataclasses.replace(fitted, held_out=metrics)
        return Run(recipe, fitted, training_log, get_environment(describe_devices()))

    if out is None:
        return fit_run(None)
    return _fit_and_save(fit_run, out, model_type, _make_resume_key(recipe, config), resume)


@contextlib.contextmanager
def _add_tensorboard_logging(callback: Callback | None, directory: str | Path | None) -> Generator[Callback | None]:
    if directory is None:
        yield callback
        return
    with open_epoch_writer(directory) as write_epoch:

        def log_epoch(result: EpochResult) -> None:
            write_epoch(result.member, result.epoch, result.metrics)
            if callback:
                callback(result)

        yield log_epoch


def _augment_fleet(fleet: Fleet, recipe: Recipe, source_domain: Fleet) -> tuple[Fleet, Recipe]:
    if not fleet.has_outcomes:
        logger.info(f"{fleet.source} has no failure information, so all its units are treated as censored.")
    augmented, summary = augment_from_source_domain(fleet, source_domain, recipe.seed)
    logger.log(logging.WARNING if augmented is fleet else logging.INFO, summary.format_summary())
    schema = dataclasses.replace(recipe.columns, max_observed_age=float(augmented.durations.max()))
    return augmented, dataclasses.replace(recipe, columns=schema, borrowed=summary)


def _load_source_domain(data: Data, target: Source, run_to_failure: bool) -> Fleet:
    """Loads the `learn_from` fleet with the column options of `target`, or with inferred roles if those do not fit."""
    inferred = Source(data, data_dir=target.data_dir)
    target_only_options: dict[str, Any] = dict.fromkeys([*AUXILIARY_TABLES, "component", "competing_risks"])
    inherited = dataclasses.replace(target, data=data, run_to_failure=False, **target_only_options)
    try:
        fleet, _ = (inferred if inferred.subset else inherited).for_training()
    except InputError:
        fleet, _ = inferred.for_training()
    fleet = dataclasses.replace(fleet, source=inferred.subset or escape_control_characters(Path(fleet.source).name))
    if fleet.has_outcomes:
        return fleet
    if not (run_to_failure or target.run_to_failure):
        raise InputError(
            f"{fleet.source} has no failure information. Give it a RUL column or a failure flag, or add "
            "--source_run_to_failure if each of its units failed at its last row."
        )
    if not run_to_failure:
        logger.warning(
            "--run_to_failure applies to the units of both fleets. If only the units of "
            f"{fleet.source} failed at their last rows, give --source_run_to_failure instead."
        )
    return dataclasses.replace(fleet, life_left=np.zeros(len(fleet.units)))


def _fit_and_save(
    fit_run: Callable[[Checkpoints], Run], out: str | Path, model: ModelLike, resume_key: list[Any], resume: bool
) -> Run:
    directory, name = Path(out).expanduser().resolve(), escape_control_characters(out)
    with lock_run_directory(directory) as staging:
        validate_run_directory(out, resume)  # another process may have finished before the lock was acquired
        if is_occupied(directory):
            run = load_run(directory, model)
            if not isinstance(run, Run) or _make_resume_key(run.recipe, run.model.config) != resume_key:
                raise InputError(
                    f"{name} already exists, and its model, seed, config or data digest differs from this "
                    "command's, so --resume does not accept it. Use the run as it is, or choose another --out."
                )
            logger.info(f"{name} is already finished.")
            return run
        staging.start_training(resume_key, resume)
        try:
            run = fit_run(staging)
        except InputError as error:
            if isinstance(error, DivergedError) or not staging.list_checkpoints():
                staging.discard_files()
            raise
        staging.publish_run(run)
    return run


def _make_resume_key(recipe: Recipe, config: Settings) -> list[Any]:
    """Returns everything that determines the fitted parameters, as JSON values. A resumed run must match it."""
    source_digest = recipe.borrowed and recipe.borrowed.source_sha256
    return [
        recipe.model,
        recipe.seed,
        recipe.data_sha256,
        source_digest,
        serialize_value(type(config), config, "config"),
    ]


def _train_components_and_save(
    train_sources: Callable[[Path], MultiComponentRun], names: list[str], out: str | Path, resume: bool, model: Any
) -> MultiComponentRun:
    """Trains in `RUN.partial`. On resuming, each component's `train` checks that its data and config are the same."""
    directory = Path(out).expanduser().resolve()
    with lock_run_directory(directory):
        validate_run_directory(out, resume)  # another process may have finished before the lock was acquired
        if is_occupied(directory):
            run = load_run(directory, model)
            if not isinstance(run, MultiComponentRun) or list(run.runs) != names:
                raise InputError(
                    f"{escape_control_characters(out)} already exists, and its components are not "
                    f"{format_names(names)}, so --resume does not accept it. Choose another --out."
                )
            return train_sources(directory)
        staging = ComponentStagingDirectory(directory)
        staging.start_training("components", resume)
        try:
            run = train_sources(staging.run_directory)
        except InputError:
            if not staging.list_checkpoints():
                staging.discard_files()
            raise
        staging.publish_components(names)
    return run
