"""Checks the segmentation of dated logs, and times the aggregation of an N-CMAPSS file.

    python -m experiments.records

FD001 is recast as dated logs of machines with four lives each, and scored beside plain FD001. Then an HDF5 file of ten
million rows in N-CMAPSS's layout is prepared, and timed beside a bare read. It takes two minutes and 2 GB of disk.
"""

import resource
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
from absl import app

import cmapss_jax

_GROUPS = {
    "W": ["alt", "Mach", "TRA", "T2"],
    "X_s": ["T24", "T30", "T48", "T50", "P15", "P2", "P21", "P24", "Ps30", "P40", "P50", "Nf", "Nc", "Wf"],
    "A": ["unit", "cycle", "Fc", "hs"],
}
_FLIGHT_COUNT, _ROWS_PER_FLIGHT = 100, 10_000


def write_engines(path: Path, rng: np.random.Generator) -> None:
    """Writes ten engines whose sensors are curves of the settings plus degradation and noise."""
    slopes = rng.normal(0, 0.3, (4, 14))
    with h5py.File(path, "w") as file:
        for group, columns in _GROUPS.items():
            file[f"{group}_var"] = np.array(columns, "S")
        for split, units in (("dev", range(1, 7)), ("test", range(7, 11))):
            length = len(units) * _FLIGHT_COUNT * _ROWS_PER_FLIGHT
            for group, columns in _GROUPS.items():
                file.create_dataset(f"{group}_{split}", (length, len(columns)), float)
            file.create_dataset(f"Y_{split}", (length, 1), int)
            for index in range(len(units) * _FLIGHT_COUNT):
                unit, cycle = units[index // _FLIGHT_COUNT], index % _FLIGHT_COUNT + 1
                rows = slice(index * _ROWS_PER_FLIGHT, (index + 1) * _ROWS_PER_FLIGHT)
                settings = rng.random((_ROWS_PER_FLIGHT, 4))
                degradation = 5 * (cycle / _FLIGHT_COUNT) ** 4
                file[f"W_{split}"][rows] = settings
                file[f"X_s_{split}"][rows] = (
                    1000 * np.exp(settings @ slopes) + degradation + rng.random((_ROWS_PER_FLIGHT, 14))
                )
                file[f"A_{split}"][rows] = np.tile([unit, cycle, unit % 3 + 1, 1], (_ROWS_PER_FLIGHT, 1))
                file[f"Y_{split}"][rows] = np.full((_ROWS_PER_FLIGHT, 1), _FLIGHT_COUNT - cycle)


def time_hdf5(rng: np.random.Generator) -> None:
    """Prints the best of three times, and the peak memory before any bare read."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "engines.h5")
        write_engines(path, rng)

        def read_bare() -> None:
            with h5py.File(path) as file:
                for array in file.values():
                    array[()]

        for name, workload in (("prepare", lambda: cmapss_jax.prepare(path)), ("bare read", read_bare)):
            times = []
            for _ in range(3):
                wall_seconds, cpu_seconds = time.perf_counter(), time.process_time()
                workload()
                times.append((time.perf_counter() - wall_seconds, time.process_time() - cpu_seconds))
            wall_seconds, cpu_seconds = np.min(times, axis=0)
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
            print(f"{name}: {wall_seconds:.2f} s, {cpu_seconds:.2f} s of CPU, {peak:.0f} MiB at most so far")


def make_dated_logs(
    table: pd.DataFrame, lives_per_machine: int, failed: bool, rng: np.random.Generator
) -> dict[str, pd.DataFrame]:
    """Returns the keywords `data`, `failures` and `replacements`. A repair takes up to three days."""
    logs, failures, replacements = [], [], []
    for machine, rows in table.groupby((table["unit"] - 1) // lives_per_machine + 1):
        current_date = pd.Timestamp("2020-01-01") + pd.Timedelta(days=int(rng.integers(90)))
        for _, life in rows.groupby("unit"):
            replacements.append((machine, current_date))
            dates = current_date + pd.to_timedelta(life["cycle"], "D")
            logs.append(life.drop(columns=["unit", "cycle"]).assign(machine=machine, date=dates))
            if failed:
                failures.append((machine, dates.max()))
            current_date = dates.max() + pd.Timedelta(days=int(rng.integers(4)))
    return {
        "data": pd.concat(logs),
        "failures": pd.DataFrame(failures, columns=["machine", "date"]),
        "replacements": pd.DataFrame(replacements, columns=["machine", "date"]),
    }


def score_dated_logs(rng: np.random.Generator) -> None:
    """Prints the default model's RMSE on the test engines, capped at 125."""
    outcomes = ["failed", "rul", "life_of", "age_known"]
    training = cmapss_jax.prepare("FD001").drop(columns=outcomes)
    test = cmapss_jax.prepare("FD001", split="test")
    truth = test.groupby("unit")["rul"].last().clip(upper=125).to_numpy()
    exports = {
        "plain": ({"data": "FD001"}, {"data": "FD001"}),
        "dated logs": (
            make_dated_logs(training, 4, True, rng),
            make_dated_logs(test.drop(columns=outcomes), 1, False, rng),
        ),
    }
    for name, (training_options, prediction_options) in exports.items():
        run = cmapss_jax.train(**training_options, progress=False)
        # The truth is at each engine's last row, whereas a fleet's forecast is as of its latest date.
        forecasts = cmapss_jax.predict(run, **prediction_options, rul_cap=125, all_cycles=True)
        errors = forecasts.groupby("unit")["rul"].last() - truth
        print(f"{name}: RMSE {np.sqrt(np.mean(errors**2)):.2f}")


def main(_: list[str]) -> None:
    time_hdf5(np.random.default_rng(0))
    score_dated_logs(np.random.default_rng(0))


if __name__ == "__main__":
    app.run(main)
