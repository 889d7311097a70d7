"""Transfer learning between the C-MAPSS subsets, for docs/benchmarks.md.

    python -m experiments.transfer --judge=test

- pairs: each subset as the source for each other one, whose training engines are censored at 30 to 90% of their life.
- few: FD001 as the source for ten failed FD003 engines, compared with training on either fleet alone.
- unrelated: a synthetic fleet with another degradation model and NASA's sensor names as the source for those ten.

With --judge=held_out, 30% of the target's training engines replace its test file; use that for model selection.
Each row is one training run of the default model. Rows that the output file already has are not recomputed.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from absl import app, flags

import cmapss_jax
from cmapss_jax.data.fleet import Fleet
from cmapss_jax.data.load import Data, Source
from cmapss_jax.datasets.cmapss import SUBSETS
from cmapss_jax.preprocess.labels import BENCHMARK_RUL_CAP, compute_linear_rul
from experiments.common import RESULTS_DIRECTORY, load_training_fleet, save_results
from experiments.wear_laws import simulate_fleet

STUDIES = flags.DEFINE_list("studies", "pairs,few,unrelated", "Studies to run.")
EVALUATION_SPLIT = flags.DEFINE_enum("judge", "held_out", ["held_out", "test"], "Engines to evaluate on.")
MODEL = flags.DEFINE_string("model", "history", "RUL model.")
DRAW_COUNT = flags.DEFINE_integer("draws", 3, "Number of random samples of ten engines.")
OUTPUT_PATH = flags.DEFINE_string("out", None, "Output CSV file. Default: results/transfer_JUDGE.csv.")

KEY_COLUMNS = ["study", "source", "target", "draw"]
FEW_SHOT_UNIT_COUNT = 10
VALIDATION_FRACTION = 0.3


def convert_to_table(fleet: Fleet) -> pd.DataFrame:
    """Converts a run-to-failure fleet to an input table with a RUL column."""
    columns = {"unit": fleet.units[fleet.unit_index], "cycle": fleet.cycles}
    columns |= dict(zip(fleet.setting_names, fleet.settings.T))
    columns |= dict(zip(fleet.sensor_names, fleet.sensors.T))
    return pd.DataFrame(columns).assign(rul=compute_linear_rul(fleet))


def split_subset(subset: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Splits a training file by unit into training and validation tables. The second is empty with --judge=test."""
    table = convert_to_table(load_training_fleet(subset))
    unit_ids = np.random.default_rng(SUBSETS.index(subset)).permutation(table["unit"].unique())
    validation_ids = unit_ids[: int(VALIDATION_FRACTION * len(unit_ids))]
    is_validation = table["unit"].isin(validation_ids) & (EVALUATION_SPLIT.value == "held_out")
    return table[~is_validation], table[is_validation]


def censor_units(table: pd.DataFrame) -> pd.DataFrame:
    """Right-censors each engine at a uniformly random 30 to 90% of its life."""
    unit_index, unit_ids = pd.factorize(table["unit"])
    life_fractions = np.random.default_rng(0).uniform(0.3, 0.9, len(unit_ids))[unit_index]
    is_observed = table["cycle"] <= life_fractions * (table["cycle"] + table["rul"])
    return table[is_observed].drop(columns="rul").assign(failed=0)


def generate_cases() -> Iterator[tuple[tuple[str, str, str, int], Data, Data | None]]:
    """Yields each result row's key, target data and source data."""
    if "pairs" in STUDIES.value:
        for source, target in itertools.permutations(SUBSETS, 2):
            yield ("pairs", source, target, 0), censor_units(split_subset(target)[0]), source
    if "few" in STUDIES.value:
        yield ("source alone", "FD001", "FD003", 0), "FD001", None
    table = split_subset("FD003")[0]
    for draw in range(DRAW_COUNT.value):
        unit_ids = np.random.default_rng(draw).choice(table["unit"].unique(), FEW_SHOT_UNIT_COUNT, replace=False)
        sample = table[table["unit"].isin(unit_ids)]
        if "few" in STUDIES.value:
            yield ("few", "FD001", "FD003", draw), sample, "FD001"
            yield ("target alone", "none", "FD003", draw), sample, None
        if "unrelated" in STUDIES.value and draw == 0:
            unrelated = simulate_fleet("linear")
            probe_names = unrelated.columns[unrelated.columns.str.startswith("probe")]
            renames = dict(zip(probe_names, ["T24", "T30", "T50", "P30", "Nf", "Nc", "Ps30", "phi"]))
            yield ("unrelated", "made up", "FD003", draw), sample, unrelated.rename(columns=renames)


def score_run(run: cmapss_jax.Run, subset: str) -> dict[str, float]:
    """Computes RMSE and 90% interval coverage against capped RUL. One withheld prediction makes the RMSE NaN."""
    if EVALUATION_SPLIT.value == "test":
        predictions = cmapss_jax.predict(run, subset, rul_cap=BENCHMARK_RUL_CAP)
        true_rul = Source(subset).load_inference_data(run.required_columns).life_left
    else:
        table = split_subset(subset)[1]
        predictions = cmapss_jax.predict(run, table.drop(columns="rul"), all_cycles=True, rul_cap=BENCHMARK_RUL_CAP)
        mask = table["rul"].between(5, 160).to_numpy()  # approximately the RUL range of the test files
        predictions, true_rul = predictions[mask], table["rul"].to_numpy()[mask]
    targets = np.minimum(true_rul, BENCHMARK_RUL_CAP)
    lower, rul, upper = predictions[["rul_low", "rul", "rul_high"]].to_numpy().T
    return {
        "rmse": np.sqrt(np.mean((rul - targets) ** 2)),
        "coverage": np.mean((lower <= targets) & (targets <= upper)),
        "width": np.mean(upper - lower),
        "withheld": np.isnan(rul).sum(),
    }


def main(_: list[str]) -> None:
    output_path = Path(OUTPUT_PATH.value or RESULTS_DIRECTORY / f"transfer_{EVALUATION_SPLIT.value}.csv")
    results = pd.read_csv(output_path).to_dict("records") if output_path.exists() else []
    completed_keys = {tuple(result[name] for name in KEY_COLUMNS) for result in results}
    for key, target, source in generate_cases():
        if key in completed_keys:
            continue
        run = cmapss_jax.train(target, model=MODEL.value, learn_from=source)
        sensor_names = run.recipe.borrowed.sensor_names if run.recipe.borrowed else ()
        transfer_columns = {"made_up": run.model.held_out.get("borrowed_units", 0), "sensors": " ".join(sensor_names)}
        results.append(dict(zip(KEY_COLUMNS, key)) | score_run(run, key[2]) | transfer_columns)
        save_results(pd.DataFrame(results), output_path)


if __name__ == "__main__":
    cmapss_jax.use_all_cores()
    app.run(main)
