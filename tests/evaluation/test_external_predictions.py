"""`evaluate(predictions=...)` matches the rows that `predict --all_cycles` gives, for each kind of record."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from records import make_machine_logs, make_pump_table

import cmapss_jax
from cmapss_jax.data.load import Source


def evaluate_offset_predictions(data, **options):
    """Evaluates the rows that `predict --all_cycles` gives for a run trained on `data`, each with an error of 2."""
    source = Source(data, **options)
    training, schema = source.for_training()
    required = dataclasses.replace(source.infer_required_columns(), schema=schema, sensors=training.sensor_names)
    fleet = source.load_inference_data(required, with_outcomes=False, all_lives=True)
    rul = fleet.durations[fleet.unit_index] - fleet.cycles
    has_failed = fleet.event_observed[fleet.unit_index] & (rul == 0)
    columns = {"cycle": fleet.cycles, "rul": np.where(has_failed, 0, rul + 2), "failed": has_failed.astype(int)}
    table = pd.DataFrame({"unit": fleet.machine_ids[fleet.unit_index]} | columns)
    return cmapss_jax.evaluate(predictions=table, data=data, **options).set_index(["scope", "metric"])["value"]


def test_event_log_predictions():
    log, events = make_machine_logs(make_pump_table(6))
    log = log[["machine", "date"]].assign(error_code=np.resize(["a", "b", "c"], len(log)))
    is_logged = (np.arange(len(log)) % 3 == 0) | (log["date"] == log["date"].max())
    metrics = evaluate_offset_predictions(log[is_logged], **events)
    assert metrics["all_cycles_uncapped", "rmse"] == pytest.approx(2)


def test_new_part_predictions():
    log, events = make_machine_logs(make_pump_table(6))
    events["replacements"] = pd.concat([events["replacements"], events["failures"]])
    metrics = evaluate_offset_predictions(log, **events)
    assert (metrics["units", "scored"], metrics["all_cycles_uncapped", "rmse"]) == (6, pytest.approx(2))


def test_recurrent_failure_predictions():
    table = make_pump_table(6)
    table = table.assign(unit=(table["unit"] - 1) // 3)
    metrics = evaluate_offset_predictions(table.assign(cycle=table.groupby("unit").cumcount() + 1))
    assert (metrics["units", "scored"], metrics["last_cycle_uncapped", "rmse"]) == (6, pytest.approx(2))


def test_truth_without_sensors():
    truth = pd.DataFrame({"unit": [1, 1, 2, 2], "cycle": [1, 2, 1, 2], "rul": [11, 10, 21, 20]})
    metrics = cmapss_jax.evaluate(predictions=truth.assign(rul=truth["rul"] + 3), data=truth)
    assert metrics.set_index(["scope", "metric"])["value"]["last_cycle_uncapped", "rmse"] == pytest.approx(3)
