import dataclasses

import pytest
from support import read_saved_input

import cmapss_jax

RUL_METRICS = {"units": 9, "failures": 9, "cap": 125, "age_error": 30, "constant_error": 40}
DETECTOR_METRICS = {
    "warning_horizon": 125, "false_alarm_rate": 0.05, "units_far_from_failure": 40, "failures": 40,
    "failures_assumed": 0, "seen_only_late": 0, "caught": 15, "misses": 0, "lead": 80,
}  # fmt: skip


@pytest.mark.parametrize(
    ("model_name", "function_name", "metrics", "expected_count"),
    [
        ("wear", "predict", RUL_METRICS | {"error": 40}, 1),
        ("wear", "workload", RUL_METRICS | {"error": 40}, 1),
        ("wear", "predict", RUL_METRICS | {"error": 10}, 0),
        ("fisher", "detect", DETECTOR_METRICS | {"false_alarms": 25}, 1),
        ("fisher", "detect", DETECTOR_METRICS | {"false_alarms": 1}, 0),
    ],
)
def test_reliability_warning_repeated(load_saved_run, caplog, model_name, function_name, metrics, expected_count):
    run = load_saved_run(model_name)
    run = dataclasses.replace(run, model=dataclasses.replace(run.model, held_out=metrics))
    getattr(cmapss_jax, function_name)(run, read_saved_input())
    assert caplog.text.count("Do not rely on") == expected_count
