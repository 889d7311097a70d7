"""The datasets and the baseline of the cross-validation table, which `experiments.tables` computes."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
import pandas as pd

import cmapss_jax
from cmapss_jax.data.load import Data
from cmapss_jax.datasets.cmapss import SUBSETS
from cmapss_jax.preprocess.labels import compute_linear_rul
from cmapss_jax.preprocess.scaling import Readings
from cmapss_jax.training.task import TrainingResult
from experiments.common import load_training_fleet
from experiments.wear_laws import LAWS, simulate_fleet


@dataclasses.dataclass(frozen=True, kw_only=True)
class AgeAlone(cmapss_jax.LifeModel):
    """The Weibull baseline: the lifetime distribution of the training units, conditioned on age."""

    Config = cmapss_jax.Settings

    @classmethod
    def preprocess(cls, fleet: cmapss_jax.Fleet, config: cmapss_jax.Settings) -> cmapss_jax.Fleet:
        return fleet

    @classmethod
    def calibrate(
        cls, prepared: cmapss_jax.Fleet, config: cmapss_jax.Settings, trained: Sequence[TrainingResult], seed: int
    ) -> Self:
        return cls(config=config, scaler=cmapss_jax.fit_scaler(prepared), lifetimes=cmapss_jax.fit_weibull(prepared))

    def estimate(self, readings: Readings, rows: np.ndarray) -> cmapss_jax.Forecast:
        return self.lifetimes.predict_distribution(readings.fleet.cycles[rows])


def iterate_datasets() -> Iterator[tuple[str, Data]]:
    """Yields the C-MAPSS training files, fleets with other degradation processes, and an anonymized FD002, by name."""
    for subset in SUBSETS:
        yield subset, subset
    for name in LAWS:
        yield name, simulate_fleet(name, 40 if name == "long_lives" else 100)
    yield "FD002_disguised", anonymize_subset("FD002")


def anonymize_subset(subset: str) -> pd.DataFrame:
    """Returns the same engines with every column renamed and rescaled, and the rows and columns shuffled."""
    fleet, rng = load_training_fleet(subset), np.random.default_rng(0)
    values = np.c_[fleet.settings, fleet.sensors]
    values = values * 10 ** rng.uniform(-3, 3, values.shape[1]) + rng.normal(0, 100, values.shape[1])
    setting_names = [f"condition {index}" for index in rng.permutation(len(fleet.setting_names))]
    sensor_names = [f"probe {index}" for index in rng.permutation(len(fleet.sensor_names))]
    table = pd.DataFrame(values, columns=setting_names + sensor_names)
    table = table.assign(asset=fleet.unit_index, age=fleet.cycles, ttf=compute_linear_rul(fleet))
    return table.sample(frac=1, random_state=0).sample(frac=1, axis=1, random_state=0)
