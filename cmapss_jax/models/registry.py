"""Resolves model names to classes: built in, installed as entry points, or in a user's file. Imports are lazy."""

import contextlib
import dataclasses
import hashlib
import importlib
import importlib.metadata
import importlib.util
import inspect
import pkgutil
import sys
import traceback
from collections.abc import Generator, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from cmapss_jax.errors import InputError, escape_control_characters, format_names

if TYPE_CHECKING:
    from cmapss_jax.models.base import Model

type ModelLike = str | type

ENTRY_POINT_GROUP = "cmapss_jax.models"
MODELS = {
    "history": "cmapss_jax.rul.stacking:StackedEnsemble",
    "trees": "cmapss_jax.rul.survival_forest:SurvivalForestModel",
    "wear": "cmapss_jax.rul.degradation_model:BayesianDegradationModel",
    "weibull": "cmapss_jax.rul.weibull_model:WeibullModel",
    "caelstm": "cmapss_jax.rul.caelstm:CAELSTM",
    "cnn": "cmapss_jax.rul.window_baselines:CNN",
    "lstm": "cmapss_jax.rul.recurrent_presets:DeepLSTM",
    "fisher": "cmapss_jax.anomaly.detectors:Fisher",
    "vae": "cmapss_jax.anomaly.detectors:VAE",
    "pca": "cmapss_jax.anomaly.detectors:PCA",
    "gru": "cmapss_jax.rul.recurrent_presets:AttentionGRU",
    "tcn": "cmapss_jax.rul.window_baselines:TCN",
    "transformer": "cmapss_jax.rul.window_baselines:Transformer",
    "rnn": "cmapss_jax.rul.recurrent_presets:RNN",
    "gru_lstm": "cmapss_jax.rul.recurrent_presets:GRULSTM",
    "attention_lstm": "cmapss_jax.rul.recurrent_presets:AttentionLSTM",
    "pca_lstm": "cmapss_jax.rul.recurrent_presets:PCALSTM",
    "cnn_bgru_sa": "cmapss_jax.rul.recurrent_presets:CNNBGRUSA",
    "abgru": "cmapss_jax.rul.recurrent_presets:ABGRU",
    "cnn_lstm_attention": "cmapss_jax.rul.recurrent_presets:CNNLSTMAttention",
    "deep_quantile": "cmapss_jax.rul.recurrent_presets:DeepQuantileRegression",
}

_PATH_HASH_SEPARATOR = "@"
_local_module_directories: dict[str, Path] = {}  # of the top-level modules imported from a user's model directory


def list_installed_models() -> dict[str, str]:
    """Maps the name of each built-in or installed model to its import path, "package.module:Class"."""
    entry_points = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
    return MODELS | {entry.name: f"{entry.module}:{entry.attr}" for entry in entry_points if entry.name not in MODELS}


def model_class(model: ModelLike) -> "type[Model]":
    """Resolves a model to its class.

    Args:
        model: An installed model's name, "package.module:Class", "path/to/file.py:Class", or a class.

    Returns:
        A concrete subclass of `Model`.
    """
    if not isinstance(model, str):
        return _validate_class(model, escape_control_characters(model))
    if model in MODELS:
        return pkgutil.resolve_name(MODELS[model])
    if ":" in model:
        return _import_user_model(model)
    import_paths = list_installed_models()
    if model not in import_paths:
        raise InputError(
            f"There is no model '{escape_control_characters(model)}'. Choose one of {', '.join(import_paths)}, or give "
            "your own as package.module:Class."
        )
    return _import_class(import_paths[model])


def get_model_name(model: ModelLike) -> str:
    """Returns the name used in runs and tables: the installed name if there is one, otherwise the import path."""
    if isinstance(model, str) and ":" not in model:
        return model
    import_path = _get_import_path(model_class(model))
    return {path: name for name, path in list_installed_models().items()}.get(import_path, import_path)


def resolve_run_class(
    run_name: str, saved_name: str, given_models: ModelLike | Sequence[ModelLike] | None
) -> "type[Model]":
    """Resolves a run's `saved_name`. A run is untrusted, so only installed models and `given_models` can match."""
    if saved_name in MODELS:
        return model_class(saved_name)
    if isinstance(given_models, str | type):
        given_models = [given_models]
    candidates = [model_class(model) for model in given_models or []]
    escaped_name = escape_control_characters(saved_name)
    # The class name alone may match, because the file may have moved or have been run as a script.
    matches = {candidate for candidate in candidates if candidate.__name__ == saved_name.rpartition(":")[2]}
    matches = {match for match in matches if _get_import_path(match) == saved_name} or matches
    if len(matches) > 1:
        raise InputError(
            f"{run_name} holds {escaped_name}, which matches {len(matches)} of the given models. "
            "Give only the one that trained it as --model."
        )
    if matches:
        return matches.pop()
    for name, import_path in list_installed_models().items():
        if saved_name in (name, import_path):
            return model_class(name)
    if ":" not in saved_name:
        if len(candidates) == 1:
            return candidates[0]
        raise InputError(
            f"{run_name} holds the model '{escaped_name}', which is not installed. Install the package that provides "
            "it, or give its class as --model=package.module:Class."
        )
    if candidates:
        candidate_names = format_names(candidate.__name__ for candidate in candidates)
        raise InputError(f"{run_name} holds {escaped_name}, not {candidate_names}. Correct --model.")
    raise InputError(
        f"{run_name} holds a model that is not built in, and a run never chooses code to import. If you trust that "
        f"code, give --model={escaped_name.replace('__main__:', 'your_script:')}."
    )


def make_config(model: ModelLike, preset: str | None, subset: str | None, overrides: dict[str, Any]) -> Any:
    """Builds a model's config from its defaults, then `preset` for the C-MAPSS `subset`, then `overrides`."""
    model_type = model_class(model)
    model_name = model if isinstance(model, str) else model_type.__name__
    if preset not in (None, "paper"):
        raise InputError(f"There is no preset {preset!r}. Use --preset=paper, or omit it.")
    preset_values = model_type.get_paper_preset(subset) if preset else {}
    if preset and not preset_values:
        raise InputError(f"{model_name} has no paper preset. Omit --preset, or choose another --model.")
    field_names = [field.name for field in dataclasses.fields(model_type.Config)]
    for name in overrides:
        if name not in field_names:
            raise InputError(
                f"{model_name} has no hyperparameter {escape_control_characters(name)}. "
                f"It has {', '.join(field_names) or 'none'}."
            )
    return model_type.Config(**(preset_values | overrides))


def _get_import_path(model_type: type) -> str:
    """Returns "package.module:Class", without the hash of a file's path, which differs between machines."""
    return f"{model_type.__module__.partition(_PATH_HASH_SEPARATOR)[0]}:{model_type.__name__}"


def _import_user_model(import_path: str) -> "type[Model]":
    """Imports "package.module:Class", searching the working directory first, or "path/to/file.py:Class"."""
    module_name, _, class_name = import_path.rpartition(":")
    if not module_name.endswith(".py"):
        with _search_directory(Path.cwd()):  # `python -m cmapss_jax` searches it, but the `cmapss` script does not
            return _import_class(import_path)
    path = Path(module_name).expanduser().resolve()
    if not path.is_file():
        raise InputError(escape_control_characters(f"--model={import_path}: there is no file {module_name}."))
    spec = importlib.util.find_spec(path.stem) if path.stem.isidentifier() else None
    if spec and spec.origin == str(path) and path.stem not in _local_module_directories:
        # The file is on `sys.path`: its own name gives the class that `import` gives, here and in worker processes.
        return _import_class(f"{path.stem}:{class_name}")
    with _search_directory(path.parent):
        return _import_class(import_path, path)


@contextlib.contextmanager
def _search_directory(directory: Path) -> Generator[None]:
    """Puts `directory` first on `sys.path`, and unloads modules of the same names from other models' directories."""
    importlib.invalidate_caches()  # a file may be newer than the cached directory listing
    local_names = {module.name for module in pkgutil.iter_modules([str(directory)])}
    shadowing_names = {name for name in local_names if _local_module_directories.get(name, directory) != directory}
    for name in list(sys.modules):
        if name.partition(".")[0] in shadowing_names:
            del sys.modules[name]
    unloaded_names = local_names - sys.modules.keys()
    sys.path.insert(0, str(directory))
    try:
        yield
    finally:
        sys.path.remove(str(directory))
        _local_module_directories.update(dict.fromkeys(unloaded_names & sys.modules.keys(), directory))


def _import_file(path: Path) -> ModuleType:
    """Imports the file once, under a module name that is unique to `path`."""
    name = f"{path.stem.replace('.', '_')}{_PATH_HASH_SEPARATOR}{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    if name not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _import_class(import_path: str, path: Path | None = None) -> "type[Model]":
    class_name, escaped_path = import_path.rpartition(":")[2], escape_control_characters(import_path)
    try:
        imported = getattr(_import_file(path), class_name) if path else pkgutil.resolve_name(import_path)
    except Exception as error:  # the user's code may raise anything
        frames = (frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>")
        location = next((f" ({frame.filename}, line {frame.lineno})" for frame in frames), "")
        cause = escape_control_characters(f"{type(error).__name__}: {error}{location}")
        raise InputError(f"The model {escaped_path} could not be imported. {cause}.") from error
    return _validate_class(imported, escaped_path)


def _validate_class(candidate: Any, name: str) -> "type[Model]":
    from cmapss_jax.models.base import Model

    if not (isinstance(candidate, type) and issubclass(candidate, Model) and hasattr(candidate, "kind")):
        raise InputError(f"{name} is not a model. Give a subclass of cmapss_jax.LifeModel or cmapss_jax.Detector.")
    if inspect.isabstract(candidate):
        raise InputError(f"{name} must define {', '.join(sorted(candidate.__abstractmethods__))}.")
    for cls in (candidate, candidate.Config):
        has_fields = any("ClassVar" not in str(hint) for hint in inspect.get_annotations(cls).values())
        if has_fields and "__dataclass_fields__" not in vars(cls):
            raise InputError(
                f"{cls.__name__} has fields, so it needs @dataclasses.dataclass(frozen=True, kw_only=True)."
            )
    return candidate
