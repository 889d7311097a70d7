"""Simulates engines from the Bayesian degradation model, and a plant's maintenance logs.

experiments/fit_simulator.py writes the engines' parameters to simulator.json.
"""

import json
from importlib import resources
from pathlib import Path
from typing import Any, Literal, overload

import numpy as np
import pandas as pd

from cmapss_jax.configs.common import SimulationConfig
from cmapss_jax.datasets.cmapss import COLUMN_NAMES
from cmapss_jax.outputs import validate_output_path
from cmapss_jax.rul.degradation import DegradationParams, sample_units

# The maintenance logs.
_START = pd.Timestamp("2025-01-01")
_DAY_COUNT = 365
_BURN_IN_DAY_COUNT = 1000  # so that the parts' ages are stationary when the records start
_PARTS = {"bearing": (150, "vibration"), "seal": (110, "leak")}  # Weibull scale in days, and the precursor's code
_WEIBULL_SHAPE = 2.5
_SCALE_FACTORS = {"K2": 0.85, "K3": 1.15}  # by machine model
_REPLACEMENT_AGE_RANGE = (0.6, 1.4)  # of the recorded preventive replacements, in Weibull scales
_PRECURSOR_PROBABILITY = 0.9
_PRECURSOR_LEAD_RANGE = (2, 6)  # days
_BACKGROUND_RATES = {"vibration": 0.005, "leak": 0.005, "overload": 0.08}  # entries per machine and day


@overload
def simulate(
    units: int,
    out: str | Path | None = None,
    *,
    logs: Literal[False] = False,
    seed: int = 0,
    regimes: int = 6,
    overwrite: bool = False,
) -> pd.DataFrame: ...
@overload
def simulate(
    units: int, out: str | Path | None = None, *, logs: Literal[True], seed: int = 0, overwrite: bool = False
) -> dict[str, pd.DataFrame]: ...
def simulate(
    units: int,
    out: str | Path | None = None,
    *,
    logs: bool = False,
    seed: int = 0,
    regimes: int = 6,
    overwrite: bool = False,
) -> pd.DataFrame | dict[str, pd.DataFrame]:
    """Simulates run-to-failure engines with two fault modes, or a plant's maintenance logs.

    Args:
        units: Number of engines or machines.
        out: A file to write. A .txt file has the C-MAPSS format, without a header. With `logs`, a directory.
        logs: Whether to simulate a year of `errors`, `failures`, `replacements` and `machines` instead.
        seed: The random seed.
        regimes: Number of operating regimes.
        overwrite: Whether `out` may replace an existing file.

    Returns:
        One row per engine and cycle, in the 26 C-MAPSS columns. With `logs`, the four tables by name.
    """
    SimulationConfig(units=units, seed=seed, regimes=regimes)  # validates the ranges
    if logs:
        tables = _simulate_logs(units, np.random.default_rng(seed))
        if out is not None:
            _write_tables(tables, Path(out).expanduser(), overwrite)
        return tables
    if out is not None:
        validate_output_path(out, [], "simulate", overwrite)
    stored = json.loads(resources.files("cmapss_jax").joinpath("simulator.json").read_text())
    arrays: dict[str, Any] = {name: np.array(value) for name, value in stored["degradation_params"].items()}
    params = DegradationParams(powers=tuple(stored["powers"]), **arrays)
    rng = np.random.default_rng(seed)
    noiseless_precisions = np.full((1, params.coefficients.shape[1]), np.inf)
    fleet = sample_units(params, units, 1.0, noiseless_precisions, rng).fleet

    regime_indices = rng.integers(regimes, size=len(fleet.cycles))
    readings = np.empty((len(COLUMN_NAMES) - 2, len(regime_indices)))
    for regime_index, regime in enumerate(stored["regimes"][:regimes]):
        mask = regime_indices == regime_index
        noise = rng.standard_normal((mask.sum(), len(readings)), np.float32) * regime["noise"]
        readings[:, mask] = (regime["mean"] + fleet.sensors[mask] @ regime["response"] + noise).T

    columns = [fleet.unit_index + 1, fleet.time_index + 1]
    for column, decimals in zip(readings, stored["decimals"]):
        columns.append(column.round(decimals) + 0.0)  # adding 0.0 converts -0.0 to 0.0
    table = pd.DataFrame(dict(zip(COLUMN_NAMES, columns)), copy=False)
    if out is not None:
        from cmapss_jax.io.writers import write_table  # only files need pyarrow

        write_table(table, out, headerless_txt=True)
    return table


def _write_tables(tables: dict[str, pd.DataFrame], directory: Path, overwrite: bool) -> None:
    from cmapss_jax.io.writers import write_table

    for name in tables:
        validate_output_path(directory / f"{name}.csv", [], "simulate", overwrite)
    for name, table in tables.items():
        write_table(table, directory / f"{name}.csv")


def _simulate_logs(machine_count: int, rng: np.random.Generator) -> dict[str, pd.DataFrame]:
    """Returns a year of the tables `errors`, `failures`, `replacements` and `machines`."""
    models = rng.choice(list(_SCALE_FACTORS), machine_count)
    errors, failures, replacements = [], [], []
    for machine, model in enumerate(models, 1):
        for code, rate in _BACKGROUND_RATES.items():
            errors += [(machine, day, code) for day in rng.uniform(0, _DAY_COUNT, rng.poisson(rate * _DAY_COUNT))]
        for part, (scale, code) in _PARTS.items():
            day = -_BURN_IN_DAY_COUNT
            while day < _DAY_COUNT:
                lifetime = scale * _SCALE_FACTORS[model] * rng.weibull(_WEIBULL_SHAPE)
                replacement_age = scale * rng.uniform(*_REPLACEMENT_AGE_RANGE)
                precursor_age = lifetime - rng.uniform(*_PRECURSOR_LEAD_RANGE)
                if rng.random() < _PRECURSOR_PROBABILITY and 0 < precursor_age < replacement_age:
                    errors.append((machine, day + precursor_age, code))
                end_day = day + min(lifetime, replacement_age)
                if end_day >= 0:
                    replacements.append((machine, day, part))
                if lifetime < replacement_age:
                    failures.append((machine, end_day, part))
                day = end_day

    def make_table(rows: list[tuple[int, float, str]], label_name: str, min_day: float = 0) -> pd.DataFrame:
        table = pd.DataFrame(rows, columns=["machine", "time", label_name])
        table = table[table["time"].between(min_day, _DAY_COUNT)].sort_values(["machine", "time"], ignore_index=True)
        return table.assign(time=(_START + pd.to_timedelta(table["time"], "D")).dt.floor("min"))

    return {
        "errors": make_table(errors, "code"),
        "failures": make_table(failures, "part"),
        "replacements": make_table(replacements, "part", -np.inf),
        "machines": pd.DataFrame({"machine": np.arange(machine_count) + 1, "model": models}),
    }
