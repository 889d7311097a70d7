"""`train`, `evaluate`, `benchmark` and `report` give the same value for the same metric."""

import re

import numpy as np
import pytest
from support import compute_rul, load_fleet, make_fleet

import cmapss_jax
from cmapss_jax.anomaly.calibration import DetectionLabels, compute_validation_metrics
from cmapss_jax.configs.evaluation import EvaluationConfig, PlanningConfig
from cmapss_jax.data.load import Source
from cmapss_jax.evaluation.scoring import score_detection_per_unit, score_detection_scopes, score_model_per_unit
from cmapss_jax.evaluation.trials import BenchmarkDataset
from cmapss_jax.metrics.aggregation import aggregate_metrics
from cmapss_jax.reporting import validation
from cmapss_jax.reporting.predictions import load_report_inputs, predict_all_rows
from cmapss_jax.rul.validation import evaluate_validation_rows


def test_rul_metrics_agree(load_saved_run, test_engines, monkeypatch):
    run, table = load_saved_run("wear"), test_engines.assign(rul=compute_rul(test_engines))
    table = table[(table["unit"] <= 4) & (table["rul"] > 0)]  # a report does not score the row of a failure
    model, fleet = run.model, load_fleet(table)
    time_scales, row_indices = model.lifetimes.spans, np.arange(len(fleet.cycles))
    forecast = model.forecast(model.scaler.apply(fleet), row_indices)

    evaluated = cmapss_jax.evaluate(run, table, rul_cap=125).query("predictor == 'wear'")
    evaluated = evaluated.set_index(["scope", "metric"])["value"].sort_index()
    capped, uncapped = evaluated["all_cycles_capped_125"], evaluated["all_cycles_uncapped"]
    brier = evaluated[f"failure_within_{time_scales.horizon:g}", "brier"]
    assert uncapped["rmse"] == pytest.approx(np.sqrt(np.mean((forecast.mean() - table["rul"]) ** 2)))

    trained = evaluate_validation_rows(fleet, row_indices, forecast, time_scales, 125)
    expected = [capped["rmse"], capped["coverage"], brier]
    assert [trained["error"], trained["coverage"], trained["brier"]] == pytest.approx(expected)

    dataset = BenchmarkDataset("test", None, fleet, None, EvaluationConfig(), 1.0, 125, time_scales.horizon)
    benchmarked = aggregate_metrics(score_model_per_unit(model, dataset, np.ones(4, bool)))
    assert benchmarked["brier"] == pytest.approx(brier)
    for name in ("rmse", "mae", "coverage", "width", "crps"):
        assert [benchmarked[name], benchmarked[f"{name}_uncapped"]] == pytest.approx([capped[name], uncapped[name]])

    monkeypatch.setattr(validation, "format_number", "<{}>".format)  # a report rounds its numbers
    predictions = predict_all_rows(load_report_inputs(run, Source(table), PlanningConfig()))
    (section,), _ = validation.summarize_observed_errors(predictions, 4)
    reported_rmse = [float(re.findall("<(.*?)>", sentence)[0]) for sentence in section.sentences]
    assert reported_rmse == pytest.approx([evaluated["last_cycle_uncapped", "rmse"], uncapped["rmse"]])


def test_detection_metrics_agree():
    # The 20 long-lived units are at risk, with early maxima of 1 to 20, so the 5% threshold is 19.
    long_lived = [np.r_[np.full(129, maximum), np.full(71, 30)] for maximum in range(1, 21)]
    short_lived = [np.r_[np.zeros(28), np.full(21, 18), np.full(71, 30)]] * 79
    fleet = make_fleet(*long_lived, *short_lived, np.zeros(120))
    scores = fleet.sensors[:, 0]
    alarms = scores > 19

    evaluated = {scope: metrics for _, scope, metrics in score_detection_scopes("test", fleet, scores, alarms, 125)}
    benchmarked = aggregate_metrics(score_detection_per_unit(fleet, scores, alarms, 1))
    is_early = fleet.durations[fleet.unit_index] - fleet.cycles > 125
    labels = DetectionLabels(fleet, 1, 125, is_early, fleet.event_observed, False, False)
    trained = compute_validation_metrics(alarms, labels, 0.05)
    assert evaluated["at_5%_false_alarms"]["lead"] == benchmarked["lead"] == 70
    assert evaluated["at_own_threshold"]["lead"] == benchmarked["own_lead"] == trained["lead"] == 70
    assert evaluated["at_own_threshold"]["false_alarm_rate"] == benchmarked["own_false_alarm_rate"] == 1 / 20
    assert (trained["false_alarms"], trained["units_far_from_failure"], trained["misses"]) == (1, 20, 1)


def test_lead_time_requires_risk_set():
    fleet = make_fleet([0, 0, 5, 5, 9], [3, 0, 0, 4, 4], [8, 8])
    scores = fleet.sensors[:, 0]
    assert score_detection_per_unit(fleet, scores, scores > 0, time_scale=3 / 125)["lead"].values.tolist() == [2, 1, 1]
    assert not score_detection_per_unit(fleet, scores, scores > 0, time_scale=4 / 125)["lead"].weights.any()
