"""The clock, observation windows, and forecasts for units that have stopped reporting."""

import numpy as np
import pandas as pd
import pytest
from records import (
    START,
    get_required_columns,
    load_inference_fleet,
    make_daily_table,
    make_dates,
    make_events,
    make_machine_logs,
    make_pump_table,
)
from support import compute_rul, load_fleet

import cmapss_jax
from cmapss_jax import InputError
from cmapss_jax.data.load import Source

PUMPS = make_pump_table(6)
DATED_PUMPS = PUMPS.assign(date=START + pd.to_timedelta(PUMPS["cycle"], "D")).drop(columns="cycle")
READINGS, EVENT_TABLES = make_machine_logs(PUMPS)


def make_fleet_table(**day_counts):
    """Returns daily readings from day 0, with the given row count for each unit."""
    table = pd.concat([make_daily_table(count, [unit]) for unit, count in day_counts.items()], ignore_index=True)
    return table.assign(heat=np.random.default_rng(0).normal(50, 1, len(table)))


def cut_table(table, day):
    return table[table["date"] <= make_dates(day)[0]]


@pytest.fixture(scope="module")
def dated_run():
    table = make_pump_table(12)
    table = table.assign(date=START + pd.to_timedelta(table["cycle"], "D")).drop(columns="cycle")
    return cmapss_jax.train(table, model="wear", progress=False)


@pytest.mark.parametrize("as_of", ["2024-07-19", pd.Timestamp("2024-07-19"), "19 Jul 2024"])
def test_as_of_equals_cut_tables(as_of):
    expected = load_fleet(cut_table(READINGS, 200), **{name: cut_table(t, 200) for name, t in EVENT_TABLES.items()})
    fleet, schema = Source(READINGS, **EVENT_TABLES, as_of=as_of).for_training()
    assert fleet.compute_digest() == expected.compute_digest()
    assert fleet.as_of == np.datetime64("2024-07-19") and schema.segmentation.as_of is None


def test_default_clock_excludes_later_events(caplog):
    fleet = load_fleet(make_daily_table(20, "AB"), failures=make_events(9, 20))
    assert (fleet.durations.tolist(), fleet.event_observed.tolist()) == ([9, 10, 19], [True, False, False])
    assert "follow the latest reading, 2024-01-20" in caplog.text
    extended = load_fleet(make_daily_table(20, "AB"), failures=make_events(9, 20), as_of="2024-01-21")
    assert (extended.durations.tolist(), extended.event_observed.tolist()) == ([9, 11, 20], [True, True, False])


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"failed": PUMPS["failed"]}, {}),
        ({"failed": 1}, {}),
        ({"failed": 1 * (compute_rul(PUMPS) < 30)}, {"failure_at": "last"}),
        ({"rul": compute_rul(PUMPS)}, {}),
        ({}, {"run_to_failure": True}),
    ],
)
def test_as_of_censors_later_outcomes(columns, options):
    lifetimes = PUMPS.groupby("unit")["cycle"].max().to_numpy()
    fleet = load_fleet(DATED_PUMPS.drop(columns="failed").assign(**columns), as_of=make_dates(130)[0], **options)
    assert 0 < (lifetimes <= 130).sum() < len(lifetimes)
    assert fleet.event_observed.tolist() == (lifetimes <= 130).tolist()
    assert fleet.durations.tolist() == (np.minimum(lifetimes, 130) - 1).tolist()


def test_as_of_date_includes_its_day():
    table = make_daily_table(96).assign(date=make_dates(*np.arange(96) / 24))
    assert load_fleet(table, as_of="2024-01-02").lengths.tolist() == [48]
    assert load_fleet(table, as_of="2024-01-02 06:00").lengths.tolist() == [31]


def test_as_of_removes_later_units_and_levels():
    late = make_daily_table(20, "C").assign(date=make_dates(*range(30, 50)), mode="boost")
    early = make_daily_table(20, "AB").assign(mode=["low", "high"] * 20)
    options = {"setting_columns": "mode", "as_of": "2024-01-20"}
    fleet = load_fleet(pd.concat([early, late]), failures=make_events(40, unit="C"), **options)
    assert (fleet.units.tolist(), fleet.setting_names) == (["A", "B"], ("mode=high", "mode=low"))


def test_as_of_truncates_open_period():
    starts, stops = make_dates(0, 4, 9, 0, 3, 5), make_dates(4, 9, 20, 3, 5, 8)
    table = pd.DataFrame({"unit": list("AAABBB"), "date": starts, "stop": stops, "heat": [1, 5, 2, 7, 3, 4]})
    fleet = load_fleet(table.assign(failed=[0, 0, 1] * 2), as_of="2024-01-13")
    assert (fleet.durations.tolist(), fleet.event_observed.tolist()) == ([12, 8], [False, True])


@pytest.mark.parametrize(
    ("table", "as_of", "message"),
    [(PUMPS, "2024-01-01", "requires dates"), (READINGS, "2023-01-01", "precedes"), (READINGS, "soon", "not a date")],
)
def test_invalid_as_of_raises(table, as_of, message):
    with pytest.raises(InputError, match=message):
        load_fleet(table, as_of=as_of)


def test_survivors_censored_at_window_end():
    # Weekly readings end on days 70, 70, 70 and 21. A fails on day 73, and the clock is day 75.
    table = make_fleet_table(A=71, B=71, C=71, D=22)
    table = table[(table["date"] - START).dt.days % 7 == 0]
    options = {"failures": make_events(73), "as_of": make_dates(75)[0]}
    assert load_fleet(table, **options).durations.tolist() == [73, 75, 75, 21]
    assert load_fleet(table, **options, max_silence=60).durations.tolist() == [73, 75, 75, 75]
    assert load_fleet(table, **options, retirements=make_events(30, unit="C")).durations.tolist() == [73, 75, 30, 75]


def test_retirement_by_age_extends_censoring():
    table = make_fleet_table(A=10, B=10).drop(columns="date").assign(cycle=[*range(1, 11)] * 2)
    failures, retirements = (pd.DataFrame({"machine": [unit], "cycle": [age]}) for unit, age in (("A", 30), ("B", 45)))
    assert load_fleet(table, failures=failures, retirements=retirements).durations.tolist() == [30, 45]


def test_silent_units_age_until_out_of_service():
    table = make_fleet_table(A=100, B=90, C=50)
    required = get_required_columns(table)

    def load_state(**options):
        fleet = load_inference_fleet(required, table, **options)
        return fleet.forecast_offset.tolist(), fleet.is_in_service.tolist()

    assert load_state() == ([0, 10, 0], [True, True, False])
    assert load_state(max_silence=5) == ([0, 0, 0], [True, False, False])
    assert load_state(retirements=make_events(95, unit="B")) == ([0, 0, 50], [True, False, True])
    assert load_state(retirements=make_events(95, unit="B"), as_of="2024-04-02") == ([0, 3, 43], [True] * 3)


def test_events_between_last_reading_and_clock():
    table = make_fleet_table(A=50, B=30, C=30, D=30, E=30)
    tables = {
        "failures": make_events(35, 35, 42, unit=list("CDE")),
        "replacements": make_events(40, 38, 33, unit=list("BDE")),
    }
    fleet = load_inference_fleet(get_required_columns(table), table, **tables)
    assert (fleet.cycles[fleet.last_rows] + fleet.forecast_offset).tolist() == [49, 9, 29, 11, 0]
    assert (fleet.life_left == 0).tolist() == [False, False, True, False, True]
    assert np.isnan(fleet.sensors[fleet.last_rows, 0]).tolist() == [False, True, False, True, True]


def test_forecast_conditioned_on_survival(dated_run):
    table = cut_table(DATED_PUMPS.query("unit == 1").drop(columns="failed"), 70)
    survival = cmapss_jax.survival_curves(dated_run, table, [25, 115]).iloc[0]
    row = cmapss_jax.predict(dated_run, table, horizon=90, as_of=make_dates(95)[0]).iloc[0]
    assert 0.1 < row["p_fail"] == pytest.approx(1 - survival[115] / survival[25], abs=0.02)
    assert (row["cycle"], row["as_of"], row["note"]) == (94, make_dates(95)[0], "no readings for 25 days")
    workload = cmapss_jax.workload(dated_run, table, horizon=90, as_of=make_dates(95)[0])
    assert workload["failures"][0] == pytest.approx(row["p_fail"])


def test_forecast_independent_of_other_units(dated_run):
    table = DATED_PUMPS[PUMPS["cycle"] <= 80 - 8 * PUMPS["unit"]].drop(columns="failed")
    options = {"as_of": make_dates(72)[0], "retirements": make_events(60, unit=2).rename(columns={"machine": "unit"})}
    together = cmapss_jax.predict(dated_run, table, **options)
    alone = [cmapss_jax.predict(dated_run, rows, **options) for _, rows in table.groupby("unit")]
    alone = pd.concat(alone, ignore_index=True)[together.columns]
    pd.testing.assert_frame_equal(together.drop(columns="in_service"), alone.drop(columns="in_service"), rtol=1e-4)
    assert together["note"][1] == "out of service: retired" and together["rul"].isna().tolist() == [0, 1, 0, 0, 0, 0]


def test_silent_unit_leaves_workload(dated_run):
    table = DATED_PUMPS[PUMPS["cycle"] <= np.where(PUMPS["unit"] == 1, 30, 75)].drop(columns="failed")
    forecast = cmapss_jax.predict(dated_run, table, horizon=50)
    assert forecast["note"][0] == "out of service: no readings for 45 days" and np.isnan(forecast["p_fail"][0])
    assert cmapss_jax.workload(dated_run, table, horizon=50)["failures"][0] == pytest.approx(forecast["p_fail"].sum())
    assert cmapss_jax.most_urgent_first(forecast)["in_service"].tolist() == [1] * 5 + [0]
    assert cmapss_jax.predict(dated_run, table, all_cycles=True)["rul"].notna().all()


def test_mistyped_year_does_not_set_clock():
    table = make_daily_table(60, units=("A", "B", "C"))
    table.loc[70, "date"] += pd.DateOffset(years=1)
    with pytest.raises(InputError, match="row 71: the date 2025-01-11 .* end on 2024-02-29.*--as_of"):
        load_fleet(table)
    assert load_fleet(table, as_of="2024-02-29").lengths.tolist() == [60, 59, 60]
    assert load_fleet(table, as_of="2025-01-11").lengths.tolist() == [60, 60, 60]
