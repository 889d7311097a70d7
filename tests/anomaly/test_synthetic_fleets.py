"""Detection on fleets unlike C-MAPSS. `pca` shares all but the networks with `fisher`, and is much faster to fit."""

import numpy as np
import pandas as pd
import pytest
from support import compute_rul

import cmapss_jax
from cmapss_jax import detect

SENSORS = ["a", "b", "c"]


def simulate_pumps(unit_count, seed, mean_life=200, degradation=12.0):
    """Returns run-to-failure units whose three sensors degrade exponentially."""
    rng = np.random.default_rng(seed)
    tables = []
    for unit in range(unit_count):
        row_count = round(mean_life * rng.uniform(0.7, 1.3))
        state = rng.normal(0, 0.5) + degradation * np.expm1(4 * np.arange(row_count) / row_count) / np.expm1(4)
        readings = 50 + np.outer(state, [1, 0.7, -0.8]) + rng.standard_normal((row_count, 3))
        tables.append(pd.DataFrame(readings, columns=SENSORS).assign(unit=unit, cycle=np.arange(1, row_count + 1)))
    return pd.concat(tables, ignore_index=True)


def add_error_counter(table):
    """Adds a counter that starts to increase, irregularly, 0 to 19 rows before each unit's end."""
    increments = np.random.default_rng(0).geometric(0.3, len(table)) * (compute_rul(table) <= table["unit"] % 20)
    return table.assign(errors=increments.groupby(table["unit"]).cumsum())


def train_pca(table, **options):
    return cmapss_jax.train(table, model="pca", **options)


def compute_lead_times(run, table):
    """Returns the cycles from each unit's first alarm to its last row, or NaN."""
    result = detect(run, table)
    return (result["cycle"] - result["first_alarm_cycle"]).astype(float)


@pytest.fixture(scope="module")
def held_out_pumps():
    return simulate_pumps(60, seed=1)


@pytest.fixture(scope="module")
def clean_lead_time(held_out_pumps):
    return compute_lead_times(train_pca(simulate_pumps(60, seed=0), run_to_failure=True), held_out_pumps).median()


@pytest.mark.parametrize(("mean_life", "nominal_span"), [(10, 2), (200, 30), (1000, 150)])
def test_time_constants_follow_lifetime(mean_life, nominal_span):
    run = train_pca(simulate_pumps(100, seed=0, mean_life=mean_life))
    lead_times = compute_lead_times(run, simulate_pumps(100, seed=1, mean_life=mean_life))
    assert run.model.scorer.statistics.filter_bank.time_constants[2] == pytest.approx(4 / 3 * nominal_span, rel=0.1)
    assert lead_times.notna().mean() >= 0.9
    assert (lead_times > 0.625 * mean_life).mean() <= 0.1


@pytest.mark.parametrize("corruption", ["dropouts", "sentinels", "degraded_starts"])
def test_corrupted_training_data(corruption, held_out_pumps, clean_lead_time):
    table = simulate_pumps(60, seed=0)
    if corruption == "dropouts":
        table.loc[(table["unit"] < 5) & table["cycle"].between(10, 14), SENSORS] = 0
    elif corruption == "sentinels":
        table[SENSORS] = table[SENSORS].mask(np.random.default_rng(0).random((len(table), 3)) < 0.03, -999)
    else:
        is_corrupted = table["unit"] < 6
        final_readings = table.loc[is_corrupted & (compute_rul(table) < 30), SENSORS].values
        table.loc[is_corrupted & (table["cycle"] <= 30), SENSORS] = final_readings
    lead_times = compute_lead_times(train_pca(table, run_to_failure=True), held_out_pumps)
    assert clean_lead_time > 50
    assert lead_times.notna().all() and abs(lead_times.median() - clean_lead_time) <= 10


@pytest.mark.parametrize(("value", "expected_label"), [(0, "b down"), (999.9, "b up"), (65535, "b up"), (5000, "b up")])
def test_lasting_value_raises_alarm(value, expected_label):
    table = simulate_pumps(30, seed=0).eval("b = b + 100")
    run = train_pca(table, run_to_failure=True)
    table = table[table["cycle"] <= 20].copy()
    table.loc[table["cycle"] > 17, "b"] = value
    result = detect(run, table)
    assert result["alarm"].all() and (result["sensors"] == expected_label).all()


def test_constant_offset_is_nominal(caplog):
    table = simulate_pumps(60, seed=0)
    table.loc[table["unit"] < 8, "b"] -= 15
    assert detect(train_pca(table, run_to_failure=True), table[table["cycle"] <= 20])["alarm"].sum() == 0
    assert "abnormal" not in caplog.text


def test_left_truncated_units(held_out_pumps):
    after_entry = "cycle >= 20 + unit % 60"
    run = train_pca(simulate_pumps(120, seed=0).query(after_entry), run_to_failure=True)
    lead_times = compute_lead_times(run, held_out_pumps.query(after_entry))
    assert lead_times.notna().all() and lead_times.median() > 45 and (lead_times > 125).mean() <= 0.1


@pytest.mark.parametrize("has_failed_column", [False, True])
def test_fully_censored_fleet(has_failed_column, held_out_pumps):
    table = simulate_pumps(60, seed=0).query("cycle <= 100")
    run = train_pca(table.assign(failed=0) if has_failed_column else table)
    lead_times = compute_lead_times(run, held_out_pumps)
    assert detect(run, table)["alarm"].mean() <= 0.1
    assert lead_times.notna().all() and (lead_times > 125).mean() <= 0.1
    assert "untested" in run.model.quality()[0]


def test_heavily_censored_fleet(held_out_pumps):
    table = simulate_pumps(100, seed=0)
    table = table.assign(failed=(compute_rul(table) == 0).astype(int)).query("cycle <= 155")
    assert (compute_lead_times(train_pca(table), held_out_pumps) > 125).mean() <= 0.1


def test_noise_false_alarm_rate():
    table = simulate_pumps(400, seed=0, mean_life=100, degradation=0)
    run = train_pca(table[table["unit"] < 200], false_alarm_rate=0.1)
    assert 0.04 < detect(run, table[table["unit"] >= 200])["alarm"].mean() < 0.17


def test_missed_failures_warning(caplog):
    run = train_pca(simulate_pumps(60, seed=0, degradation=0), run_to_failure=True)
    assert "Do not rely on this detector: it misses" in caplog.text
    assert run.model.quality()[0].startswith("Do not rely")


def test_late_records_warning():
    table = simulate_pumps(30, seed=0)
    run = train_pca(table[compute_rul(table) < 60], run_to_failure=True)
    assert "Fewer than 5 training units were observed" in run.model.quality()[0]


@pytest.mark.parametrize("columns", [[*SENSORS, "errors"], ["errors"]])
def test_counter_onset(columns, tmp_path):
    table = add_error_counter(simulate_pumps(30, seed=0, degradation=0))[["unit", "cycle", *columns]]
    train_pca(table, out=tmp_path / "run", run_to_failure=True, sensor_columns=columns)
    result = detect(tmp_path / "run", add_error_counter(simulate_pumps(20, seed=1, degradation=0)))
    assert (result["cycle"] - result["first_alarm_cycle"] == np.arange(20)).mean() >= 0.9
    assert (result["sensors"] == "errors up").all()


def test_counter_constant_in_training():
    run = train_pca(simulate_pumps(30, seed=0, degradation=0).assign(errors=0))
    result = detect(run, add_error_counter(simulate_pumps(5, seed=1, degradation=0)))
    assert (result["cycle"] - result["first_alarm_cycle"]).tolist() == [0, 1, 2, 3, 4]
    assert (result["sensors"] == "errors up").all()
