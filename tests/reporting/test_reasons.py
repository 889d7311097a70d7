"""The report's reasons and charts, on an event log in which one code precedes every failure."""

import dataclasses
import re

import numpy as np
import pandas as pd
import pytest

import cmapss_jax
from cmapss_jax.configs.evaluation import PlanningConfig
from cmapss_jax.data.load import Source
from cmapss_jax.reporting.formatting import TimeUnit
from cmapss_jax.reporting.predictions import load_report_inputs
from cmapss_jax.reporting.reasons import describe_cases, describe_column
from cmapss_jax.reporting.sensor_history import make_sensor_history
from cmapss_jax.reporting.validation import format_skill
from cmapss_jax.rul.reference_cases import ReferenceCases

START = pd.Timestamp("2024-01-01 06:00")
CASES = ReferenceCases(
    is_sparse=np.array([False]),
    descriptors=np.array([[0.0], [0.1], [0.2], [0.3], [0.4], [9.0]]),
    ages=np.full(6, 50.0),
    residual_times=np.array([2.0, 1, 4, 3, 40, 1]),
    event_observed=np.array([True, True, True, False, True, True]),
    unit_indices=np.array([0, 0, 1, 2, 3, 4]),
)


def make_table(rows, column):
    table = pd.DataFrame(rows, columns=["machine", "day", column])
    return table.assign(date=START + pd.to_timedelta(table.pop("day"), "D"))


@pytest.fixture(scope="module")
def log_case():
    """A run, and the options that read two machines. Machine 1 logged e7 on its last day, 16 February."""
    rng = np.random.default_rng(0)
    failures = [(unit, day) for unit in range(12) for day in np.cumsum(rng.integers(30, 60, 5)) if day < 200]
    log = [(unit, day - rng.integers(1, 5), "e7") for unit, day in failures]
    log += [(unit, day, "e1") for unit in range(12) for day in (0, *rng.integers(0, 200, 10), 200)]
    log += [(unit, 100 + unit, "e7") for unit in range(12)]  # without these, the code would be excluded as a label
    failure_table = make_table([(*failure, "seal") for failure in failures], "component")
    options = {"unit_column": "machine", "code_column": "code", "component": "seal"}
    run = cmapss_jax.train(make_table(log, "code"), model="trees", trees=20, failures=failure_table, **options)
    data = make_table([(1, 0, "e1"), (1, 20, "e1"), (1, 46, "e7"), (2, 0, "e1"), (2, 46, "e1")], "code")
    return run, data, {"failures": make_table([(1, 4, "seal"), (2, 4, "seal")], "component")}


@pytest.fixture(scope="module")
def log_report(log_case, tmp_path_factory):
    run, data, options = log_case
    held_out = run.model.held_out | {"error": 9.9, "age_error": 10.0, "brier": 0.096, "age_brier": 0.1}
    run = dataclasses.replace(run, model=dataclasses.replace(run.model, held_out=held_out))
    return cmapss_jax.report(run, data, tmp_path_factory.mktemp("log") / "report.html", horizon=5, **options)


def test_event_log_reasons(open_page, log_report):
    page = open_page(log_report, fragment="#unit=1")
    age, event, *_, cases = page.get_texts("#unit-reasons li")
    assert age == "The part (seal) is 43 days old, in service since 2024-01-05."
    assert event.startswith("e7 was logged in this life (1 time), most recently on 2024-02-16. This shortens")
    assert cases.startswith("Of the 20 training cases most like this one in code=e7")
    assert int(re.search(r"(\d+) failed within 5 days", cases)[1]) >= 14
    assert page.get_text("h1") == "Fleet report: seal" and "cycle" not in page.get_text("main")
    assert "barely better than age alone" in page.get_text(".warning")


def test_event_log_figure(log_case):
    run, data, options = log_case
    axes_by_title = {axes.get_title("left"): axes for axes in cmapss_jax.unit_figure(run, data, 1, **options).axes}
    assert axes_by_title["Survival probability"].lines[0].get_ydata()[0] == 100
    (line,) = axes_by_title["code=e1"].lines
    days, counts = line.get_data()
    assert set(counts) == {0, 1} and list(pd.to_datetime(days[counts == 1], unit="D")) == [pd.Timestamp("2024-01-22")]


def test_sensor_onset(load_saved_run, run_to_failure_table):
    data = run_to_failure_table.query("unit == 1 and cycle <= 100")
    inputs = load_report_inputs(load_saved_run("wear"), Source(data), PlanningConfig())
    sensors = make_sensor_history(inputs)
    values = np.broadcast_to(np.where(np.arange(1, 101) >= 70, 1450.0, 1400.0)[:, None], sensors.values.shape)
    sensors = dataclasses.replace(sensors, values=values, noise_std=np.ones_like(sensors.noise_std))
    observation = describe_column(inputs, sensors, 0, "T50")
    assert observation.summary == "T50 up since cycle 70"
    assert "is at 1,450," in observation.sentence and "It started at 1,400," in observation.sentence


def test_neighbors_one_per_unit():
    assert list(CASES.find_neighbors(np.array([0.0]), 50.0, {0: 1.0})) == [0, 2, 3, 4]


def test_case_outcomes():
    # Survival is 3/4 at 2 days, and 3/8 at 4 days, after one censoring.
    assert describe_cases(CASES, np.array([0, 2, 3, 4]), ["x"], 10, TimeUnit("day")) == (
        "Of the 4 training cases most like this one in x and age, 2 failed within 10 days, 1 left the records sooner "
        "without failing, and 1 ran on. Their median time to failure was 4 days."
    )
    assert "under 3 cases" in describe_cases(CASES, np.array([0]), [], 10, TimeUnit("day"))


@pytest.mark.parametrize(
    ("error", "expected"), [(5, "better than age alone: its RMSE is 50% lower."), (11, "no better than age alone")]
)
def test_format_skill(error, expected):
    assert format_skill({"error": error, "age_error": 10})[0].startswith(f"This model is {expected}")
