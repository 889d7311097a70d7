"""Trains RUL models on small, censored or truncated training sets, and scores them on every C-MAPSS test engine.

python -m experiments.hard_training_sets    (5 min on two cores)

The cases are 5, 10 or 20 random engines, a fleet censored at age 155, and only the last 60 cycles of each engine.
"""

import dataclasses

import numpy as np
import pandas as pd
from absl import app, flags

from cmapss_jax.data.fleet import Fleet
from cmapss_jax.data.load import Source
from cmapss_jax.data.schema import RequiredColumns
from cmapss_jax.evaluation.scoring import score_forecast
from cmapss_jax.preprocess.labels import BENCHMARK_RUL_CAP, compute_linear_rul
from experiments.common import RESULTS_DIRECTORY, fit_model, map_in_workers, save_results

MODELS = flags.DEFINE_list("models", ["history", "trees"], "RUL models.")
DRAW_COUNT = flags.DEFINE_integer("draws", 5, "Random draws for each number of engines.")
OUTPUT_PATH = flags.DEFINE_string("out", str(RESULTS_DIRECTORY / "hard_training_sets.csv"), "The table to write.")
CENSORING_AGE, LAST_CYCLE_COUNT = 155, 60


def make_training_set(fleet: Fleet, case: str, seed: int) -> Fleet:
    if case == "last_cycles":
        return fleet.take_rows(compute_linear_rul(fleet) < LAST_CYCLE_COUNT)
    if case == "young":
        censored_fleet = fleet.take_rows(fleet.cycles <= CENSORING_AGE)
        return dataclasses.replace(censored_fleet, life_left=np.where(censored_fleet.life_left > 0, np.nan, 0))
    return fleet.take_units(np.random.default_rng(seed).permutation(len(fleet.units)) < int(case))


def run_trial(subset: str, case: str, seed: int, model_name: str) -> dict[str, object]:
    fleet, schema = Source(subset).for_training()
    test_fleet = Source(subset).load_inference_data(RequiredColumns(schema, fleet.sensor_names, fleet.setting_names))
    model = fit_model(make_training_set(fleet, case, seed), model_name)
    forecast, rul = model.forecast(model.scaler.apply(test_fleet), test_fleet.last_rows), test_fleet.life_left
    capped_metrics = score_forecast(forecast.apply_cap(BENCHMARK_RUL_CAP), np.minimum(rul, BENCHMARK_RUL_CAP))
    is_older = test_fleet.cycles[test_fleet.last_rows] > CENSORING_AGE
    return {
        "data": subset,
        "case": case,
        "model": model_name,
        **{name: capped_metrics[name] for name in ("rmse", "width", "coverage")},
        "coverage_uncapped": score_forecast(forecast, rul)["coverage"],
        "coverage_past_155": score_forecast(forecast.select_rows(is_older), rul[is_older])["coverage"],
    }


def main(_: list[str]) -> None:
    cases = [("FD001", "young", 0), ("FD001", "last_cycles", 0)]
    for subset in ("FD001", "FD004"):
        for unit_count in ("5", "10", "20"):
            cases += [(subset, unit_count, seed) for seed in range(DRAW_COUNT.value)]
    table = pd.DataFrame(map_in_workers(run_trial, [(*case, model) for case in cases for model in MODELS.value]))
    save_results(table.groupby(["data", "case", "model"], sort=False, as_index=False).mean(), OUTPUT_PATH.value)


if __name__ == "__main__":
    app.run(main)
