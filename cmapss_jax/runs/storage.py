"""Writing, validating and loading a run directory."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from cmapss_jax.errors import InputError, escape_control_characters
from cmapss_jax.io.atomic import atomic_write
from cmapss_jax.models.base import Model
from cmapss_jax.models.registry import ModelLike, resolve_run_class
from cmapss_jax.outputs import RUN_METADATA_FILE
from cmapss_jax.runs import codec
from cmapss_jax.runs.checkpoint import NamedArrays, join_arrays, make_array_reader, save_arrays, split_arrays
from cmapss_jax.runs.migrations import FORMAT_VERSION, migrate_run
from cmapss_jax.runs.run import MultiComponentRun, Recipe, Run

_LOG_FILE = "log.csv"
_WEIGHTS_DIRECTORY = "weights"


def load_run(folder: str | Path, model: ModelLike | Sequence[ModelLike] | None = None) -> Run | MultiComponentRun:
    """Loads a run directory of any released format.

    Args:
        folder: The directory that `train` wrote.
        model: The run's class or its `package.module:Class`, or several candidates. It is required unless the model
            is built in or an installed entry point, because no module is imported merely because a run names it.

    Returns:
        The run, migrated to the current classes.

    Raises:
        InputError: If the run is unfinished, damaged or of a newer format, or its class is unavailable.
    """
    directory = Path(folder).expanduser()
    document = _read_document(directory)
    if "components" not in document:
        return _load_single_run(directory, document, model)
    runs = {}
    for index, name in enumerate(document["components"]):
        subdirectory = get_component_directory(directory, index)
        if not (subdirectory / RUN_METADATA_FILE).is_file():
            raise _make_damage_error(directory, f"{subdirectory.name} is missing")
        runs[name] = _load_single_run(subdirectory, _read_document(subdirectory), model)
    if _compute_manifest_checksum(list(runs), directory) != document.get("checksum"):
        raise _make_damage_error(
            directory, "its checksum does not match, so a component has changed since it was saved"
        )
    return MultiComponentRun(runs)


def get_component_directory(directory: Path, index: int) -> Path:
    """Returns the subdirectory of a component's run. It is numbered, because a name need not be a valid path."""
    return directory / f"component-{index + 1}"


def write_manifest(names: Sequence[str], directory: Path) -> None:
    """Writes the `run.json` of a `MultiComponentRun`, whose components `names` are already saved in `directory`."""
    checksum = _compute_manifest_checksum(names, directory)
    document = {"format_version": FORMAT_VERSION, "components": list(names), "checksum": checksum}
    with atomic_write(directory / RUN_METADATA_FILE) as temporary_path:
        temporary_path.write_text(json.dumps(document, indent=1) + "\n", "utf-8")


def _compute_manifest_checksum(names: Sequence[str], directory: Path) -> str:
    paths = [get_component_directory(directory, index) / RUN_METADATA_FILE for index in range(len(names))]
    checksums = [json.loads(path.read_bytes()).get("checksum") for path in paths]
    return hashlib.sha256(json.dumps([names, checksums]).encode()).hexdigest()


def _load_single_run(directory: Path, document: dict[str, Any], model: ModelLike | Sequence[ModelLike] | None) -> Run:
    if "components" in document:
        raise _make_damage_error(directory, "it has several components, where one is expected")
    model_class = resolve_run_class(escape_control_characters(directory), document["recipe"]["model"], model)
    return _deserialize_run(directory, document, model_class)


def validate_serializable(model_class: type[Model], config: Any) -> None:
    """Raises an `InputError` before training if `model_class` or `config` could not be saved."""
    try:
        codec.describe_schema(model_class, "model")
        codec.serialize_value(model_class.Config, config, "model.config")
    except codec.CodecError as error:
        raise InputError(f"{model_class.__name__} cannot be saved: {error}.") from None


def write_run(run: Run, directory: Path) -> None:
    """Writes `run` to the empty `directory`, and verifies that it loads with the same values."""
    try:
        trees = _serialize_run(run)
    except codec.CodecError as error:
        raise InputError(f"{type(run.model).__name__} cannot be saved: {error}.") from None
    arrays: NamedArrays = {}
    document = {"format_version": FORMAT_VERSION, "environment": run.environment} | split_arrays(trees, arrays)
    save_arrays(directory / _WEIGHTS_DIRECTORY, arrays)
    document["files"] = _list_weight_files(directory)
    document["checksum"] = _compute_checksum(document, directory)
    run.log.to_csv(directory / _LOG_FILE, index=False)
    (directory / RUN_METADATA_FILE).write_text(json.dumps(document, indent=1, allow_nan=False) + "\n", "utf-8")

    reloaded_trees = _serialize_run(_deserialize_run(directory, _read_document(directory), type(run.model)))
    try:
        jax.tree.map(lambda *pair: np.testing.assert_array_equal(*pair, strict=True), reloaded_trees, trees)
    except (AssertionError, ValueError):
        raise InputError(
            f"{type(run.model).__name__} did not read back as it was written. Check that constructing it from its "
            "own fields changes none of them."
        ) from None


def _serialize_run(run: Run) -> dict[str, Any]:
    return {
        "recipe": codec.serialize_value(Recipe, run.recipe, "recipe"),
        "model": codec.serialize_value(type(run.model), run.model, "model"),
    }


def _deserialize_run(directory: Path, document: dict[str, Any], model_class: type[Model]) -> Run:
    try:
        trees = join_arrays([document["recipe"], document["model"]], make_array_reader(directory / _WEIGHTS_DIRECTORY))
        training_log = pd.read_csv(directory / _LOG_FILE)
    except FileNotFoundError:
        raise _make_damage_error(directory, f"{_LOG_FILE} is missing") from None
    except ValueError as error:
        raise _make_damage_error(directory, str(error).partition("\n")[0][:120]) from None
    recipe_tree, model_tree = migrate_run(document["format_version"], *trees)
    try:
        recipe = codec.deserialize_value(Recipe, recipe_tree, "recipe")
        model = codec.deserialize_value(model_class, model_tree, "model")
    except (codec.CodecError, InputError) as error:
        message = f"{directory} is intact, but {model_class.__name__} is not the class that saved it: {error}"
        raise InputError(
            f"{escape_control_characters(message).rstrip('.')}. Load it with the code that trained it, or retrain."
        ) from None
    return Run(recipe, model, training_log, document["environment"])


def _list_weight_files(directory: Path) -> list[str]:
    paths = (directory / _WEIGHTS_DIRECTORY).rglob("*")
    return sorted(path.relative_to(directory).as_posix() for path in paths if path.is_file())


def _compute_checksum(document: dict[str, Any], directory: Path) -> str:
    """Returns the SHA-256 of the recipe, the model and the weight files."""
    digest = hashlib.sha256(json.dumps([document["recipe"], document["model"]], sort_keys=True).encode())
    existing_files = set(_list_weight_files(directory))
    for file_name in document["files"]:
        if file_name not in existing_files:
            raise _make_damage_error(directory, f"{file_name} is missing")
        digest.update((directory / file_name).read_bytes())
    return digest.hexdigest()


def _read_document(directory: Path) -> dict[str, Any]:
    """Returns the contents of `run.json`, after validating its format version and checksum."""
    name, path = escape_control_characters(directory), directory / RUN_METADATA_FILE
    try:
        if not path.is_file():
            raise InputError(f"{name} {_explain_missing_run(directory)}")
        document = json.loads(path.read_bytes())
        version = document["format_version"]
        if version > FORMAT_VERSION:
            raise InputError(
                f"{name} was saved by a newer cmapss_jax, in format {version}; this release reads formats up to "
                f"{FORMAT_VERSION}. Upgrade to load it."
            )
        if version not in range(1, FORMAT_VERSION + 1):
            raise _make_damage_error(directory, f"there is no format {version}")
        if "components" in document:
            document["components"] = [str(name) for name in document["components"]]
        elif _compute_checksum(document, directory) != document["checksum"]:
            raise _make_damage_error(directory, "its checksum does not match, so a file has changed since it was saved")
    except OSError as error:
        raise InputError(f"{escape_control_characters(error.filename)} could not be read: {error.strerror}.") from None
    except (json.JSONDecodeError, UnicodeDecodeError):
        raise _make_damage_error(directory, f"{RUN_METADATA_FILE} is not valid JSON") from None
    except (KeyError, TypeError):
        raise InputError(f"{name} is not a run: its {RUN_METADATA_FILE} was not written by cmapss_jax.") from None
    return document


def _explain_missing_run(directory: Path) -> str:
    if directory.is_dir():
        cause = f"is not a finished run: it has no {RUN_METADATA_FILE}"
    elif directory.exists():
        cause = "is a file, not a run directory"
    else:
        cause = "is not a finished run: there is no such directory"
    if Path(f"{directory}.partial").is_dir() or directory.suffix == ".partial":
        return f"{cause}. Its training is in progress or was interrupted: wait, or repeat it with --resume."
    return f"{cause}. Specify the directory that `cmapss train` wrote."


def _make_damage_error(directory: Path, cause: str) -> InputError:
    message = escape_control_characters(f"{directory} is damaged: {cause}")
    return InputError(f"{message}. Restore it from a copy, or retrain.")
