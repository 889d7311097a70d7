"""Evaluates the default RUL model on the C-MAPSS test engines with corrupted or out-of-distribution data.

python -m experiments.bad_data    (2 min on two cores)

Every engine is scored at its last cycle. Coverage is that of the 90% interval, against uncapped RUL. A replacement
is late if `replace_in` exceeds the true RUL.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np
import pandas as pd
from absl import app, flags

from cmapss_jax.api.data_quality import OUT_OF_DISTRIBUTION_NOTE
from cmapss_jax.api.prediction import predict_with_distribution
from cmapss_jax.api.urgency import most_urgent_first
from cmapss_jax.configs.evaluation import PlanningConfig
from cmapss_jax.data.fleet import Fleet
from cmapss_jax.data.load import Source
from cmapss_jax.datasets.cmapss import SUBSETS
from cmapss_jax.metrics.regression import compute_coverage, compute_rmse
from cmapss_jax.preprocess.labels import BENCHMARK_RUL_CAP
from cmapss_jax.rul.base import LifeModel
from experiments.common import RESULTS_DIRECTORY, fit_model, load_training_fleet, map_in_workers, save_results

OUTPUT_PATH = flags.DEFINE_string("out", str(RESULTS_DIRECTORY / "bad_data.csv"), "Output CSV file.")
FAN_FAULT_SUBSETS = {"FD001": "FD003", "FD002": "FD004"}  # the same regimes, with a second fault mode
BIASED_ROW_COUNT = 20


def load_test_fleet(model: LifeModel, subset: str) -> Fleet:
    """Loads a subset's test engines with their true RUL."""
    _, schema = Source(subset).for_training()
    return Source(subset).load_inference_data(model.required_columns(schema))


def compute_metrics(model: LifeModel, fleet: Fleet, faulty_sensor: str | None = None) -> dict[str, float]:
    """Computes one result row. `faulty_sensor` is the sensor that the notes are expected to name."""
    table, forecast = predict_with_distribution(model, fleet, PlanningConfig(), all_cycles=False, warn=False)
    true_rul, capped_predictions = fleet.life_left, forecast.apply_cap(BENCHMARK_RUL_CAP).mean()
    return {
        "answered": table["rul"].notna().mean(),
        "rmse_capped": compute_rmse(capped_predictions, np.minimum(true_rul, BENCHMARK_RUL_CAP)),
        "coverage": compute_coverage(table["rul_low"].to_numpy(), table["rul_high"].to_numpy(), true_rul),
        "width": (table["rul_high"] - table["rul_low"]).mean(),
        "late": (table["replace_in"] > true_rul).mean(),
        "noted": (table["note"] != "").mean(),
        "noted_unlike": table["note"].str.contains(OUT_OF_DISTRIBUTION_NOTE).mean(),
        "named": table["note"].str.contains(faulty_sensor).mean() if faulty_sensor else np.nan,
        "place_of_nearest_failure": 1 + most_urgent_first(table).index.tolist().index(true_rul.argmin()),
    }


def make_tail_mask(fleet: Fleet, row_count: int) -> np.ndarray:
    """Marks each unit's last `row_count` rows, shape [rows, 1]."""
    return (fleet.lengths[fleet.unit_index] - fleet.time_index <= row_count)[:, None]


def sample_cell_mask(fleet: Fleet, fraction: float) -> np.ndarray:
    """Marks a random `fraction` of the sensor cells."""
    return np.random.default_rng(0).random(fleet.sensors.shape) < fraction


def corrupt_cells(fleet: Fleet, mask: np.ndarray, values: np.ndarray | float) -> Fleet:
    """Writes `values` to the sensors where `mask`, which broadcasts to [rows, sensors], is true."""
    return dataclasses.replace(fleet, sensors=np.where(mask, values, fleet.sensors))


def generate_corrupted_fleets(model: LifeModel, fleet: Fleet) -> Iterator[tuple[str, Fleet, str | None]]:
    """Yields each case's name, fleet and faulty sensor."""
    names = np.array(fleet.sensor_names)
    for sensor in model.scaler.names:
        for bias in (-0.01, 0.01):
            mask = make_tail_mask(fleet, BIASED_ROW_COUNT) & (names == sensor)
            yield f"step {sensor} {bias:+.0%}", corrupt_cells(fleet, mask, fleet.sensors * (1 + bias)), sensor
    mask = (fleet.unit_index == fleet.life_left.argmin())[:, None] & make_tail_mask(fleet, 4) & (names == "T50")
    yield "T50 +90 in 4 rows of the nearest failure", corrupt_cells(fleet, mask, fleet.sensors + 90), None
    yield "no readings in 12 rows", corrupt_cells(fleet, make_tail_mask(fleet, 12), np.nan), None
    yield "-999 in 2 rows", corrupt_cells(fleet, make_tail_mask(fleet, 2), -999), None
    for value in (-999, 0, 65535):
        yield f"{value} in 10% of cells", corrupt_cells(fleet, sample_cell_mask(fleet, 0.1), value), None


def evaluate_inference_faults(subset: str) -> list[dict[str, object]]:
    """Trains on clean data, and evaluates on clean, corrupted and out-of-distribution engines."""
    model = fit_model(load_training_fleet(subset), "history")
    fleet = load_test_fleet(model, subset)
    ablated_model = dataclasses.replace(model, scaler=dataclasses.replace(model.scaler, redundancy=None))
    results = {"clean": compute_metrics(model, fleet), "clean, unchecked": compute_metrics(ablated_model, fleet)}
    if fan_fault_subset := FAN_FAULT_SUBSETS.get(subset):
        fan_fault_fleet = load_test_fleet(model, fan_fault_subset)
        results[f"on {fan_fault_subset}"] = compute_metrics(model, fan_fault_fleet)
        results[f"on {fan_fault_subset}, unchecked"] = compute_metrics(ablated_model, fan_fault_fleet)
    for case, corrupted_fleet, faulty_sensor in generate_corrupted_fleets(model, fleet):
        results[case] = compute_metrics(model, corrupted_fleet, faulty_sensor)
    return [{"data": subset, "case": case, **metrics} for case, metrics in results.items()]


def evaluate_training_faults(subset: str, case: str) -> list[dict[str, object]]:
    """Trains on corrupted data, and evaluates on clean engines."""
    fleet = load_training_fleet(subset)
    if case == "dropouts":
        row_mask = (fleet.unit_index < 5) & (fleet.cycles >= 10) & (fleet.cycles <= 14)
        fleet = corrupt_cells(fleet, row_mask[:, None], 0)
    else:
        fleet = corrupt_cells(fleet, sample_cell_mask(fleet, 0.03), -999)
    model = fit_model(fleet, "history")
    return [{"data": subset, "case": f"{case} in training", **compute_metrics(model, load_test_fleet(model, subset))}]


def main(_: list[str]) -> None:
    results = map_in_workers(evaluate_inference_faults, [(subset,) for subset in SUBSETS])
    results += map_in_workers(evaluate_training_faults, [("FD001", "dropouts"), ("FD001", "placeholders")])
    save_results(pd.DataFrame([row for rows in results for row in rows]), OUTPUT_PATH.value)


if __name__ == "__main__":
    app.run(main)
