"""End-to-end tests on a fleet unlike C-MAPSS: pumps aged in hours, with one informative sensor and data faults."""

import json

import numpy as np
import pandas as pd
import pytest

import cmapss_jax
from cmapss_jax import Columns, InputError, detect, evaluate, predict

HOURS_PER_ROW = 24


def make_hourly_table(unit_count, seed):
    rng = np.random.default_rng(seed)
    tables = []
    for unit in range(unit_count):
        row_count = int(rng.uniform(150, 280))
        degradation = np.expm1(4 * np.arange(1, row_count + 1) / row_count) / np.expm1(4)
        offset, noise = rng.standard_normal(), rng.standard_normal((3, row_count))
        readings = {
            "vibration": 2 + 0.05 * offset + 5 * degradation + 0.1 * noise[0],
            "temperature": 60 + 0.3 * offset + 3 * degradation + noise[1],
            "flow": 100 + noise[2],
        }
        ages = HOURS_PER_ROW * np.arange(1, row_count + 1)
        tables.append(pd.DataFrame({"unit": unit, "hours": ages, **readings, "rul": ages[-1] - ages}))
    return pd.concat(tables, ignore_index=True)


@pytest.fixture(scope="module")
def rul_run():
    return cmapss_jax.train(make_hourly_table(30, 0), epochs=9, sampled_units=1000)


@pytest.fixture(scope="module")
def detector_run():
    return cmapss_jax.train(make_hourly_table(30, 0), model="fisher")


@pytest.fixture
def in_service():
    table = make_hourly_table(5, 1)
    return table[table["rul"] >= 10 * HOURS_PER_ROW].copy()


def test_time_scales_follow_lifetimes(rul_run, detector_run):
    test_table = make_hourly_table(30, 1)
    metrics = evaluate(detector_run, test_table).set_index(["scope", "metric"])["value"]
    assert metrics["at_own_threshold", "misses"] == 0
    assert metrics["at_own_threshold", "lead"] > 50 * HOURS_PER_ROW
    assert metrics["ranking", "auroc"] > 0.9
    capped_scope = next(scope for scope in evaluate(rul_run, test_table)["scope"] if "_capped_" in scope)
    assert float(capped_scope.rpartition("_")[2]) == pytest.approx(125 * HOURS_PER_ROW, rel=0.2)


@pytest.mark.parametrize("reading", [np.nan, 2.0])
def test_stale_sensor_widens_interval(rul_run, in_service, reading):
    in_service.loc[(in_service["unit"] == 1) & (in_service["hours"] > 1000), "vibration"] = reading
    in_service.loc[(in_service["unit"] == 2) & (in_service["hours"] > 1000), "flow"] = np.nan
    forecast = predict(rul_run, in_service)
    assert forecast["rul_low"][1] <= 10 * HOURS_PER_ROW <= forecast["rul_high"][1]
    assert forecast["note"][1].startswith("no new readings of vibration")
    assert forecast["rul"][2] == pytest.approx(10 * HOURS_PER_ROW, rel=0.7)


def test_detector_notes_missing_sensor(detector_run, in_service):
    in_service.loc[(in_service["unit"] == 1) & (in_service["hours"] > 1000), "vibration"] = np.nan
    assert detect(detector_run, in_service)["note"].tolist() == ["", "no new readings of vibration", "", "", ""]


def test_rescaled_sensor_raises(rul_run, in_service):
    with pytest.raises(InputError, match="vibration are unlike"):
        predict(rul_run, in_service.assign(vibration=in_service["vibration"] / 25.4))


def test_rescaled_age_needs_confirmation(rul_run, in_service):
    table = in_service.rename(columns={"hours": "age"})
    assert predict(rul_run, table).equals(predict(rul_run, in_service))
    with pytest.raises(InputError, match="'age' increases by 1 per row.*'hours' increased by 24"):
        predict(rul_run, table.assign(age=table["age"] / HOURS_PER_ROW))
    assert len(predict(rul_run, table.iloc[::4], columns=Columns(cycle="age"))) == 5


def test_in_sample_evaluation_warns(rul_run, caplog):
    evaluate(rul_run, make_hourly_table(3, 1))
    assert "training saw" not in caplog.text
    evaluate(rul_run, make_hourly_table(3, 0).assign(unit=lambda table: table["unit"] + 100))
    assert "training saw at least 3 of these 3 units" in caplog.text


def test_report_marks_failed_unit(rul_run, in_service, tmp_path):
    table = pd.concat([in_service, make_hourly_table(1, 2).assign(unit=9)])
    page = cmapss_jax.report(rul_run, table, tmp_path / "report.html").read_text()
    lines = json.loads(page.partition('id="csv" type="application/json">')[2].partition("</script>")[0])["lines"]
    assert ["Already failed" in line for line in lines[1:]] == [False] * 5 + [True]
