"""A trained model with the metadata that is needed to use and reproduce it."""

import dataclasses
import importlib.metadata
import platform
from typing import NoReturn

import pandas as pd

from cmapss_jax import __version__
from cmapss_jax.data.event_tables import ANY_COMPONENT
from cmapss_jax.data.schema import DataSchema, RequiredColumns
from cmapss_jax.errors import format_names
from cmapss_jax.models.base import Model
from cmapss_jax.transfer.augmentation import TransferSummary

_RECORDED_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "pandas", "scipy")


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The metadata of a training run. With the model's config, it suffices to repeat the training.

    Attributes:
        model: The name of a built-in model or entry point, or `package.module:Class`.
        preset: The preset's name, if any.
        seed: The random seed.
        subset: The C-MAPSS subset, if the data was specified as one.
        data: The name of the training data.
        data_sha256: The digest of the fleet as it was read.
        columns: The resolved schema of the training data.
        borrowed: A summary of the units that `learn_from` added, if any.
    """

    model: str
    preset: str | None
    seed: int
    subset: str | None
    data: str
    data_sha256: str
    columns: DataSchema
    borrowed: TransferSummary | None = None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Run:
    """The result of `train` and `load_run`.

    Attributes:
        recipe: The training metadata.
        model: The fitted model.
        log: The training log, with one row for each ensemble member and epoch.
        environment: The versions of Python and the libraries, and the device.
    """

    recipe: Recipe
    model: Model
    log: pd.DataFrame
    environment: dict[str, str]

    def __repr__(self) -> str:
        return f"Run({self.recipe.model} on {self.recipe.data}, seed {self.recipe.seed})"

    @property
    def required_columns(self) -> RequiredColumns:
        """The columns that a table needs for inference with this run."""
        return self.model.required_columns(self.recipe.columns)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class MultiComponentRun:
    """The result of `train` and `load_run` for several components, or for several causes of failure.

    Attributes:
        runs: The run of each component, by name. For competing risks, each is cause-specific, and the last, "any",
            models the failures of all causes.
    """

    runs: dict[str, Run]

    def __repr__(self) -> str:
        return f"MultiComponentRun({format_names(self.runs)})"

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"MultiComponentRun has no attribute {name!r}. Each component's Run is in `runs`.")

    @property
    def has_competing_risks(self) -> bool:
        """Whether a failure of any cause ends the life of the whole unit."""
        return ANY_COMPONENT in self.runs


def get_environment(device: str) -> dict[str, str]:
    """Returns the versions of Python, this package and its numerical libraries, with `device`."""
    versions = {name: importlib.metadata.version(name) for name in _RECORDED_LIBRARIES}
    return {"python": platform.python_version(), "cmapss_jax": __version__, **versions, "device": device}
