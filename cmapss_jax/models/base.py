"""The base class of RUL models and anomaly detectors, and the function that fits them."""

import abc
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import pandas as pd

from cmapss_jax.data.fleet import Fleet
from cmapss_jax.data.schema import DataSchema, RequiredColumns
from cmapss_jax.errors import InputError
from cmapss_jax.preprocess.scaling import Scaler
from cmapss_jax.settings import Settings
from cmapss_jax.training import loop
from cmapss_jax.training.task import Callback, Task, TrainingResult, make_training_log

MIN_UNIT_COUNT = 5


@dataclasses.dataclass(frozen=True, kw_only=True)
class Model(abc.ABC):
    """A fitted model: a frozen dataclass of arrays, numbers, strings and other such dataclasses.

    Fitting has three stages, which can be called separately:

        prepared = cls.preprocess(fleet, config)
        trained = training.loop.train(cls.tasks(prepared, config, seed))
        model = cls.calibrate(prepared, config, trained, seed)
    """

    Config: ClassVar[type[Settings]] = Settings
    kind: ClassVar[str]  # "life" or "detector"
    requires_sensors: ClassVar[bool] = True

    config: Settings
    scaler: Scaler
    held_out: dict[str, float] = dataclasses.field(default_factory=dict)  # validation metrics

    @classmethod
    def get_paper_preset(cls, subset: str | None) -> dict[str, Any]:
        """Returns the config values of `--preset=paper`. No other method may depend on the C-MAPSS `subset`."""
        return {}

    @classmethod
    @abc.abstractmethod
    def preprocess(cls, fleet: Fleet, config: Any) -> Any:
        """Prepares the training data of `fleet`. The result must not depend on a seed: all seeds share it."""

    @classmethod
    def tasks(cls, prepared: Any, config: Any, seed: int) -> Sequence[Task]:
        """Builds one training specification per network from `prepared`, the result of `preprocess`."""
        return []

    @classmethod
    @abc.abstractmethod
    def calibrate(cls, prepared: Any, config: Any, trained: Sequence[TrainingResult], seed: int) -> Self:
        """Builds the fitted model from `trained`, one result per task, and computes its validation metrics."""

    @property
    def extra_input_names(self) -> tuple[str, ...]:
        """The input columns other than the scaler's: sensors, operating settings, attributes or categories."""
        return ()

    def required_columns(self, schema: DataSchema) -> RequiredColumns:
        """Returns the columns that inference data must have, given the `schema` of the training data."""
        scaler = self.scaler
        return RequiredColumns(
            schema, scaler.names, scaler.regimes.required_names, scaler.sampling.time_step, self.extra_input_names
        )

    @abc.abstractmethod
    def quality(self) -> list[str]:
        """Formats the validation metrics as sentences. The list is empty if `held_out` is."""


def fit_models(
    fleet: Fleet,
    model_class: type[Model],
    config: Any,
    seeds: Sequence[int],
    checkpoints: loop.Checkpoints | None = None,
    progress: bool = False,
    callback: Callback | None = None,
) -> list[tuple[Model, pd.DataFrame]]:
    """Fits one model per seed. The networks of all seeds train in parallel.

    Args:
        fleet: The training units.
        model_class: The class to fit.
        config: An instance of `model_class.Config`.
        seeds: One random seed per model.
        checkpoints: Storage to resume from and to save to.
        progress: Whether to show a progress bar on a terminal.
        callback: Called for each network after each epoch.

    Returns:
        `(model, training_log)` for each seed.
    """
    if len(fleet.units) < MIN_UNIT_COUNT:
        raise InputError(
            f"{fleet.source} has too few units: {len(fleet.units)}, expected at least {MIN_UNIT_COUNT}. Add more units."
        )
    prepared = model_class.preprocess(fleet.take_rows_at_risk() if model_class.kind == "life" else fleet, config)
    tasks_by_seed = [model_class.tasks(prepared, config, seed) for seed in seeds]
    results = iter(loop.train(list(itertools.chain(*tasks_by_seed)), checkpoints, progress, callback))
    fitted = []
    for seed, tasks in zip(seeds, tasks_by_seed):
        members = list(itertools.islice(results, len(tasks)))
        fitted.append((model_class.calibrate(prepared, config, members, seed), make_training_log(members)))
    return fitted
