"""Cross-validates RUL models on a directory of fleets, by the IPCW Brier score of `p_fail`.

python -m experiments.measured_fleets --folder=FLEETS    (5 min on two cores)

The directory holds NAME.csv.gz for each fleet, and horizons.csv with the columns fleet and horizons (such as
"7 30 70"). If baselines.csv has other methods' scores by fleet, each score is also given as a ratio to the best.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from absl import app, flags

import cmapss_jax
from cmapss_jax.metrics.survival import compute_brier_score, compute_expected_observed_ratio
from cmapss_jax.survival.kaplan_meier import compute_ipcw_labels
from experiments.common import RESULTS_DIRECTORY, map_in_workers, save_results

DIRECTORY = flags.DEFINE_string("folder", None, "The directory of fleets.", required=True)
MODELS = flags.DEFINE_list("models", ["history", "trees"], "RUL models.")
OUTPUT_PATH = flags.DEFINE_string("out", str(RESULTS_DIRECTORY / "measured_fleets.csv"), "The table to write.")
FOLD_COUNT = 3


def run_trial(path: Path, horizons: list[float], model: str) -> dict[str, object]:
    table = pd.read_csv(path, dtype={"unit": str}).sort_values(["unit", "cycle"], ignore_index=True)
    by_unit = table.groupby("unit")
    residual_times = by_unit["cycle"].transform("max") - table["cycle"]
    if "rul" in table:
        event_observed, residual_times = table["rul"].notna(), table["rul"].fillna(residual_times)
    else:
        event_observed = by_unit["failed"].transform("max") > 0

    # Folds are groups of units, stratified by the event indicator.
    unit_events = event_observed.groupby(table["unit"]).max()
    unit_order = unit_events.sample(frac=1, random_state=0).sort_values(kind="stable").index
    fold_indices = unit_order.get_indexer(table["unit"]) % FOLD_COUNT

    columns = [f"p_fail_{horizon:g}" for horizon in horizons]
    probabilities = np.empty((len(table), len(horizons)))
    for fold_index in range(FOLD_COUNT):
        is_test = fold_indices == fold_index
        run = cmapss_jax.train(table[~is_test], model=model, progress=False)
        inputs = table[is_test].drop(columns=["failed", "rul"], errors="ignore")
        predictions = cmapss_jax.predict(run, inputs, all_cycles=True, horizon=horizons).astype({"unit": str})
        probabilities[is_test] = predictions.sort_values(["unit", "cycle"])[columns]

    targets = residual_times.to_numpy(float), event_observed.to_numpy()
    labels, weights = np.transpose([compute_ipcw_labels(*targets, horizon) for horizon in horizons], (1, 2, 0))
    # A row with no prediction is scored at the base rate.
    is_predicted = ~np.isnan(probabilities)
    probabilities = np.where(is_predicted, probabilities, np.average(labels, axis=0, weights=weights))
    return {
        "fleet": path.name.removesuffix(".csv.gz"),
        "model": model,
        "units": len(unit_events),
        "failures": unit_events.sum(),
        "brier": compute_brier_score(probabilities, labels, weights),
        "forecast_over_observed": compute_expected_observed_ratio(probabilities, labels, weights),
        "answered": is_predicted.mean(),
    }


def main(_: list[str]) -> None:
    directory = Path(DIRECTORY.value)
    jobs = [
        (directory / f"{name}.csv.gz", [float(horizon) for horizon in horizons.split()], model)
        for name, horizons in pd.read_csv(directory / "horizons.csv").itertuples(index=False)
        for model in MODELS.value
    ]
    table = pd.DataFrame(map_in_workers(run_trial, jobs))
    if (directory / "baselines.csv").exists():
        best_scores = pd.read_csv(directory / "baselines.csv", index_col="fleet").min(axis=1)
        table["over_best_baseline"] = table["brier"] / table["fleet"].map(best_scores)
    save_results(table, OUTPUT_PATH.value)


if __name__ == "__main__":
    app.run(main)
