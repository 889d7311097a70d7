"""Cross-validates detectors on measured fleets, and counts the detected failures and the false alarms.

python -m experiments.detection_fleets --folder=DIR    (2 min on one core)

Each `*.csv.gz` in the directory is a table with the columns `unit`, `cycle`, and `failed` or `rul`.
"""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from absl import app, flags

import cmapss_jax
from experiments.common import RESULTS_DIRECTORY, save_results

DIRECTORY = flags.DEFINE_string("folder", None, "The directory of fleets.", required=True)
FLEETS = flags.DEFINE_list("fleets", [], "The fleets to evaluate. Default: all in the directory.")
MODELS = flags.DEFINE_list("models", ["fisher", "pca"], "The detectors to compare.")
SEEDS = flags.DEFINE_list("seeds", ["0"], "The training seeds.")
OUT = flags.DEFINE_string("out", str(RESULTS_DIRECTORY / "detection_fleets.csv"), "Path of the output table.")

FOLD_COUNT = 3


def summarize_units(table: pd.DataFrame) -> pd.DataFrame:
    """Returns each unit's entry age, its age at failure or censoring, its event indicator and its stratified fold."""
    groups = table.groupby("unit")
    units = pd.DataFrame({"entry_age": groups["cycle"].min(), "exit_age": groups["cycle"].max()})
    if "rul" in table:
        final_rul = groups["rul"].min()
        units = units.assign(failed=final_rul.notna(), exit_age=units["exit_age"] + final_rul.fillna(0))
    else:
        units = units.assign(failed=groups["failed"].max() > 0)
    unit_order = units["failed"].sample(frac=1, random_state=0).sort_values(kind="stable").index
    return units.assign(fold=pd.Series(np.arange(len(units)) % FOLD_COUNT, unit_order))


def evaluate_detector(table: pd.DataFrame, model: str, seed: int) -> dict[str, object]:
    """Computes the metrics of one detector from out-of-fold alarms."""
    units = summarize_units(table).assign(first_alarm=np.nan, horizon=np.nan)
    primary_statistics = set()
    for fold in range(FOLD_COUNT):
        is_test = table["unit"].map(units["fold"]) == fold
        run: Any = cmapss_jax.train(table[~is_test], model=model, seed=seed, progress=False)
        test_table = table[is_test].drop(columns=["failed", "rul"], errors="ignore")
        alarms = cmapss_jax.detect(run, test_table, all_cycles=True)
        first_alarms = alarms[alarms["alarm"] == 1].groupby("unit")["cycle"].min()
        units.loc[first_alarms.index.astype(str), "first_alarm"] = first_alarms.to_numpy(float)
        units.loc[units["fold"] == fold, "horizon"] = run.model.warning_horizon
        primary_statistics.add(run.model.scorer.primary_statistic)
    lead_times = units["exit_age"] - units["first_alarm"]
    has_false_alarm = lead_times > units["horizon"]
    return {
        "failures": units["failed"].sum(),
        "with_an_alarm": (units["failed"] & lead_times.notna()).sum(),
        "could_be_early": (units["exit_age"] - units["entry_age"] > units["horizon"]).sum(),
        "early": has_false_alarm.sum(),
        "median_lead": lead_times[units["failed"] & ~has_false_alarm].median(),
        "horizon": units["horizon"].mean(),
        "leading_channels": " ".join(sorted(primary_statistics)),
    }


def main(_: list[str]) -> None:
    logging.getLogger("cmapss_jax").setLevel(logging.ERROR)
    directory = Path(DIRECTORY.value)
    rows = []
    for name in FLEETS.value or sorted(path.name.removesuffix(".csv.gz") for path in directory.glob("*.csv.gz")):
        table = pd.read_csv(directory / f"{name}.csv.gz", dtype={"unit": str})
        for model in MODELS.value:
            for seed in map(int, SEEDS.value):
                rows.append({"fleet": name, "model": model, "seed": seed} | evaluate_detector(table, model, seed))
    save_results(pd.DataFrame(rows), OUT.value)


if __name__ == "__main__":
    app.run(main)
