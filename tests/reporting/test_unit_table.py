import dataclasses
import math

import numpy as np
import pytest

from cmapss_jax.configs.evaluation import PlanningConfig
from cmapss_jax.data.load import Source
from cmapss_jax.reporting.formatting import TimeUnit
from cmapss_jax.reporting.predictions import load_report_inputs, predict_all_rows, predict_last_rows
from cmapss_jax.reporting.unit_table import Action, Recommendation, get_filter_tags, make_unit_table, recommend_action
from cmapss_jax.reporting.unit_view import make_unit_views
from cmapss_jax.rul.calibration import TrainingSupport


@pytest.mark.parametrize(
    ("record", "action", "text"),
    [
        ({"rul": 5, "replace_in": 0, "note": "no new readings of T24"}, Action.NOW, "Replace now"),
        ({"rul": 50, "replace_in": 30, "alarm": 1}, Action.SOON, "Replace in 30 hours"),
        ({"rul": 60, "replace_in": 40, "alarm": 1}, Action.INSPECT, "Inspect; replace in 40 hours"),
        ({"rul": 60, "replace_in": 40, "alarm": 0}, Action.RUN, "Keep running; replace in 40 hours"),
        ({"rul": 30, "replace_in": math.nan, "at_cap": 0}, Action.SOON, "Plan replacement"),
        ({"rul": 30, "replace_in": math.nan, "at_cap": 1}, Action.RUN, "Keep running"),
        ({"rul": math.nan, "replace_in": math.nan}, Action.INSPECT, "Inspect; the readings cannot be assessed"),
        ({"score": math.nan, "alarm": 0}, Action.INSPECT, "Inspect; the readings cannot be assessed"),
        ({"rul": 1, "replace_in": 0, "failed": True}, Action.FAILED, "Already failed"),
    ],
)
def test_recommend_action(record, action, text):
    recommendation = recommend_action({"failed": False} | record, 30, TimeUnit("hour"))
    assert (recommendation.action, recommendation.text) == (action, text)


def test_out_of_service_not_data_problem():
    record = {"data_problem": "out of service: no readings for 146 days"}
    assert get_filter_tags(record, Recommendation(Action.RETIRED, math.inf, "Out of service")) == ["retired"]


def test_extrapolation_not_data_problem(load_saved_run, run_to_failure_table):
    run = load_saved_run("wear")
    model = dataclasses.replace(run.model, support=TrainingSupport(max_follow_up=5.0, max_age=1e9))
    data = run_to_failure_table.query("unit <= 4 and cycle <= 60")
    data = data.assign(T24=data["T24"].mask((data["unit"] == 1) & (data["cycle"] > 40)))
    inputs = load_report_inputs(dataclasses.replace(run, model=model), Source(data), PlanningConfig())
    latest = predict_last_rows(inputs)

    table = make_unit_table(inputs, latest.table)
    assert [row.note for row in table.rows] == ["no new readings of T24", "", "", ""]
    assert {tile.tag: tile.count for tile in table.tiles}["noted"] == 1

    assert any("For 4 units the forecast extrapolates" in sentence for sentence in table.explanation)
    assert all("is an extrapolation" in line for line in table.csv_lines[1:])
    views = make_unit_views(latest, predict_all_rows(inputs), np.arange(4))
    assert all("is an extrapolation" in view["sentences"][-1] for view in views["units"])
