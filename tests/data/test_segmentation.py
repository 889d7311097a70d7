"""Segmentation of machines into lives at tabulated failures and replacements."""

import numpy as np
import pandas as pd
import pytest
from records import (
    assert_same_values,
    get_lifetimes,
    get_required_columns,
    load_inference_fleet,
    make_daily_table,
    make_dates,
    make_events,
    make_machine_logs,
    make_pump_table,
)
from support import compute_rul, load_fleet, read_saved_input

import cmapss_jax
from cmapss_jax.rul.lifetimes import fit_weibull


def make_early_inspections(lifetimes, replacement_age):
    """Returns readings at ages 0 to 2 only, and the event tables of an age-replacement policy."""
    units = np.arange(len(lifetimes))
    table = pd.DataFrame({"unit": np.repeat(units, 3), "cycle": np.tile([0, 1, 2], len(units))})
    table["heat"] = np.random.default_rng(0).normal(size=len(table))
    events = pd.DataFrame({"unit": units, "cycle": np.minimum(lifetimes, replacement_age)})
    return table, {
        "failures": events[lifetimes <= replacement_age],
        "replacements": events[lifetimes > replacement_age],
    }


def test_split_at_component_events():
    failures = make_events(9.5, 14, 29, part=["seal", "motor", "Seal"])
    replacements = make_events(-5, 9.5, 19, part="seal")
    fleet = load_fleet(make_daily_table(35), failures=failures, replacements=replacements, component="seal")
    assert fleet.units.tolist() == ["A#1", "A#2", "A#3", "A#4"]
    assert fleet.cycles[fleet.first_rows].tolist() == [5, 0.5, 1, 1]
    assert fleet.durations.tolist() == [14.5, 9.5, 10, 5]
    np.testing.assert_equal(fleet.life_left, [0.5, np.nan, 0, np.nan])
    assert fleet.has_known_origin.all() and len(set(fleet.machine_index)) == 1


def test_installation_at_first_row():
    fleet = load_fleet(make_daily_table(10, "AB"), replacements=make_events(0), failures=make_events(9))
    assert (fleet.lengths.tolist(), fleet.has_known_origin.tolist()) == ([10, 10], [True, False])


def test_events_by_age():
    table = make_daily_table(20).drop(columns="date").assign(hours=range(1, 21))
    assert load_fleet(table, failures=pd.DataFrame({"machine": ["A"], "when": [12]})).durations.tolist() == [12, 8]


def test_censoring_at_replacement_time():
    lifetimes = 100 * np.random.default_rng(0).weibull(3, 1000)
    table, event_tables = make_early_inspections(lifetimes[lifetimes > 3], replacement_age=80)
    fleet = load_fleet(table, **event_tables)
    assert set(fleet.durations[~fleet.event_observed]) == {80}
    weibull = fit_weibull(fleet)
    assert (weibull.shape, weibull.scale) == pytest.approx((3, 100), rel=0.1)


def test_prepare_preserves_censoring_time():
    table, event_tables = make_early_inspections(np.array([30.0, 50, 99, 70]), replacement_age=60)
    fleet = load_fleet(cmapss_jax.prepare(table, **event_tables))
    assert fleet.durations.tolist() == [30, 50, 60, 60]
    assert fleet.event_observed.tolist() == [True, True, False, False]
    assert fleet.sensor_names == ("heat",)
    assert fleet.take_rows(fleet.cycles < 2).durations.tolist() == [30, 50, 1, 1]


def test_inference_ignores_future_events(caplog):
    required = get_required_columns(make_daily_table(35), failures=make_events(9, 29))

    def load_first_days(**options):
        return load_inference_fleet(required, make_daily_table(20), **options)

    fleet = load_first_days(failures=make_events(9, 29))
    assert (fleet.units.tolist(), fleet.durations.tolist(), fleet.event_observed.tolist()) == (["A"], [10], [False])
    assert_same_values(fleet, load_first_days(failures=make_events(9)))
    assert "follow the latest reading, 2024-01-20" in caplog.text
    assert load_first_days(all_lives=True, failures=make_events(9)).machine_ids.tolist() == ["A", "A"]
    assert load_first_days(failures=make_events(19.5)).life_left.tolist() == [0]

    renewed = load_first_days(failures=make_events(19.5), replacements=make_events(19.6))
    assert (renewed.cycles.tolist(), renewed.event_observed.tolist()) == ([0], [False])
    assert np.isnan(renewed.sensors).all()


def test_later_event_marks_last_life():
    table = make_daily_table(20, "AB")
    required = get_required_columns(table, failures=make_events(9))
    fleet = load_inference_fleet(required, table, all_lives=True, failures=make_events(9, 29))
    assert fleet.machine_ids.tolist() == ["A", "A", "B"]
    assert fleet.has_later_event.tolist() == [False, True, False]
    assert not fleet.take_rows(fleet.time_index < 5).has_later_event.any()


@pytest.mark.parametrize(("model", "function_name"), [("history", "predict"), ("fisher", "detect")])
def test_later_event_only_adds_note(model, function_name, load_saved_run):
    run, apply_run = load_saved_run(model), getattr(cmapss_jax, function_name)
    table = read_saved_input().query("cycle <= 60")
    expected = apply_run(run, table, all_cycles=True)
    actual = apply_run(run, table, all_cycles=True, failures=pd.DataFrame({"unit": [2], "cycle": [75]}))
    pd.testing.assert_frame_equal(actual.drop(columns="note"), expected.drop(columns="note"))
    changed = actual.loc[actual["note"] != expected["note"], ["unit", "cycle", "note"]]
    assert changed.to_numpy().tolist() == [[2, 60, "failed or replaced after its last reading"]]


def test_machine_logs_round_trip(tmp_path):
    pumps = make_pump_table()
    readings, event_tables = make_machine_logs(pumps)
    sites = np.where(readings["machine"] < 2, "=north", "south, east")
    readings = readings.assign(load=readings["flow"].round(), site=sites)
    fleet = load_fleet(readings, setting_columns="load", **event_tables)
    assert fleet.durations.tolist() == get_lifetimes(pumps)
    np.testing.assert_equal(fleet.sensors, load_fleet(pumps).sensors)

    for _ in range(2):  # prepare may overwrite its own output
        cmapss_jax.prepare(readings, tmp_path / "lives.csv", setting_columns="load", **event_tables)
    reloaded = load_fleet(tmp_path / "lives.csv")
    assert_same_values(reloaded, fleet)
    assert reloaded.machine_index.tolist() == fleet.machine_index.tolist()
    assert reloaded.setting_names == ("setting_load",)


def test_saved_run_keeps_segmentation(tmp_path):
    readings, event_tables = make_machine_logs(make_pump_table())
    motor_failure = make_events(50, unit=0, part="motor")
    event_tables["failures"] = pd.concat([event_tables["failures"].assign(part="seal"), motor_failure])
    cmapss_jax.train(readings, tmp_path / "run", model="wear", component="seal", **event_tables)
    (as_of,) = make_dates(70)
    forecast = cmapss_jax.predict(tmp_path / "run", readings[readings["date"] <= as_of], **event_tables)
    assert (forecast["unit"].tolist(), forecast["cycle"].tolist()) == ([0, 1, 2, 3], [70] * 4)
    assert (forecast["as_of"] == as_of).all() and (forecast["replace_by"] >= forecast["as_of"]).all()


def test_machine_predictions_scored_per_life():
    table = make_pump_table(6)
    readings, event_tables = make_machine_logs(table)
    predictions = pd.DataFrame({"unit": readings["machine"], "cycle": table["cycle"], "rul": compute_rul(table) + 2})
    results = cmapss_jax.evaluate(predictions=predictions, data=readings, **event_tables)
    metrics = results.set_index(["scope", "metric"])["value"]
    assert metrics["units", "scored"] == 6
    assert metrics["all_cycles_uncapped", "rmse"] == pytest.approx(2)
