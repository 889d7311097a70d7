"""Trains RUL models on the dev split of N-CMAPSS's per-flight table, and scores every flight of the test split.

python -m experiments.ncmapss_flights --table=flights.csv.gz    (2 min on two cores)

The table has a row for each flight, with the columns dataset, split, unit, cycle and RUL. DS02 is excluded, because
its engines duplicate those of DS01 and DS03. Each model is trained with the settings inferred from the headers, and
with all flight conditions named, which adds the flight class and duration.
"""

import itertools
from typing import Any

import pandas as pd
from absl import app, flags

import cmapss_jax
from experiments.common import RESULTS_DIRECTORY, map_in_workers, save_results

TABLE_PATH = flags.DEFINE_string("table", None, "The per-flight table.", required=True)
SEED_COUNT = flags.DEFINE_integer("seeds", 3, "Number of training seeds.")
OUTPUT_PATH = flags.DEFINE_string("out", str(RESULTS_DIRECTORY / "ncmapss_flights.csv"), "The table to write.")

FLIGHT_CONDITIONS = ["Fc", "n_samples"] + [
    f"{name}_{statistic}" for name in ("alt", "Mach", "TRA", "T2") for statistic in ("mean", "std", "min", "max")
]
SETTING_OPTIONS = {"inferred": {}, "named": {"setting_columns": FLIGHT_CONDITIONS}}


def run_trial(path: str, model: str, settings: str, seed: int) -> dict[str, object]:
    flights = pd.read_csv(path).query("dataset != 'DS02'")
    training_flights, test_flights = flights.query("split == 'dev'"), flights.query("split == 'test'")
    options: dict[str, Any] = {"unit_column": "dataset,unit", **SETTING_OPTIONS[settings]}
    run = cmapss_jax.train(training_flights, model=model, seed=seed, progress=False, **options)
    evaluation = cmapss_jax.evaluate(run, test_flights).query("scope == 'all_cycles_uncapped'")
    metrics = evaluation.set_index(["predictor", "metric"])["value"]
    return {
        "model": model,
        "settings": settings,
        "rmse": metrics[model, "rmse"],
        "coverage": metrics[model, "coverage"],
        "age_rmse": metrics["age_only", "rmse"],
        "answered": cmapss_jax.predict(run, test_flights, all_cycles=True)["rul"].notna().mean(),
    }


def main(_: list[str]) -> None:
    jobs = list(itertools.product([TABLE_PATH.value], ("history", "trees"), SETTING_OPTIONS, range(SEED_COUNT.value)))
    table = pd.DataFrame(map_in_workers(run_trial, jobs))
    save_results(table.groupby(["model", "settings"], as_index=False).mean(), OUTPUT_PATH.value)


if __name__ == "__main__":
    app.run(main)
