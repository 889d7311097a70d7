"""Failure and censoring times, from flags, status words, RUL columns, failure criteria and period ends."""

import numpy as np
import pandas as pd
import pytest
from records import (
    assert_same_values,
    get_lifetimes,
    get_required_columns,
    load_inference_fleet,
    make_noise_table,
    make_pump_table,
)
from support import compute_rul, load_fleet

import cmapss_jax
from cmapss_jax import InputError
from cmapss_jax.data.failure_times import find_threshold_crossings
from cmapss_jax.data.load import Source
from cmapss_jax.data.schema import parse_failure_criterion
from cmapss_jax.preprocess.labels import compute_residual_times

PUMPS = make_pump_table()
LIFETIMES = get_lifetimes(PUMPS)
IS_CENSORED = PUMPS["unit"] > 8
IS_LAST_ROW = PUMPS["failed"] == 1
WARNING_FLAGS = PUMPS.assign(failed=1 * (compute_rul(PUMPS) < 30))
PERIODS = pd.DataFrame(
    {
        "unit": [1, 1, 1, 2, 2, 3, 3],
        "time": [0, 6, 12, 0, 6, 0, 6],
        "time2": [6, 12, 17, 6, 8.5, 6, 11],
        "heat": [5.1, 5.9, 7.3, 4.2, 6.6, 5.5, 5.4],
        "event": [0, 0, 1, 0, 1, 0, 0],
    }
)


def append_downtime(row_count, flag, noise_std=0.0, **readings):
    """Returns PUMPS with `row_count` more rows after each failure."""
    downtime = PUMPS[IS_LAST_ROW].loc[lambda table: table.index.repeat(row_count)].assign(failed=flag, **readings)
    downtime["cycle"] += np.tile(np.arange(1, row_count + 1), 12)
    downtime[["vibration", "flow"]] += np.random.default_rng(1).normal(0, noise_std, (len(downtime), 2))
    return pd.concat([PUMPS, downtime])


@pytest.mark.parametrize(
    "table",
    [
        append_downtime(30, 1),
        append_downtime(30, 1, noise_std=0.05),
        append_downtime(30, 1, noise_std=0.05, vibration=0.1, flow=0.0),
        append_downtime(1, 1),
        append_downtime(3, 1, vibration=np.nan, flow=np.nan),
        append_downtime(3, 0, noise_std=0.05),
        append_downtime(4, np.nan, noise_std=0.05, vibration=0.1),
        append_downtime(60, 0),
    ],
    ids=["frozen", "stationary", "switched_off", "one_row", "blank", "idle_zero", "idle_blank", "long_frozen"],
)
def test_downtime_rows_excluded(table, caplog):
    assert load_fleet(table).compute_digest() == load_fleet(PUMPS).compute_digest()
    assert f"{len(table) - len(PUMPS)} rows follow their unit's failure" in caplog.text


def test_warning_flags_need_failure_at():
    with pytest.raises(InputError, match=r"row \d+: unit 1 is flagged as failed on 30 rows.*--failure_at=last"):
        load_fleet(WARNING_FLAGS)
    assert load_fleet(WARNING_FLAGS, failure_at="last").durations.tolist() == LIFETIMES
    assert load_fleet(WARNING_FLAGS.assign(rul=compute_rul(PUMPS))).durations.tolist() == LIFETIMES
    fleet = load_inference_fleet(get_required_columns(WARNING_FLAGS, failure_at="first"), WARNING_FLAGS)
    assert (fleet.durations + 29).tolist() == LIFETIMES


def test_repair_starts_new_life():
    offsets = (PUMPS["unit"] % 2 == 0) * np.repeat([0, *LIFETIMES[:-1]], LIFETIMES)
    repaired = PUMPS.assign(unit=(PUMPS["unit"] + 1) // 2, cycle=PUMPS["cycle"] + offsets)
    fleet = load_fleet(repaired)
    assert_same_values(fleet, load_fleet(PUMPS))
    assert (fleet.units[:3].tolist(), fleet.machine_index[:3].tolist()) == (["1#1", "1#2", "2#1"], [0, 0, 1])

    current = load_inference_fleet(get_required_columns(PUMPS), repaired.head(LIFETIMES[0] + 3))
    assert (current.units.tolist(), current.cycles.tolist()) == ([1], [1, 2, 3])
    assert not current.event_observed.any()


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("failed", 1 * ~IS_CENSORED),
        ("censored", 1 * IS_CENSORED),
        ("censored", 1 * (IS_CENSORED & IS_LAST_ROW)),
        ("is_censored", IS_CENSORED | ~IS_LAST_ROW),
        ("machine_status", np.where(IS_LAST_ROW & ~IS_CENSORED, "BROKEN", "NORMAL")),
        ("event", np.where(IS_LAST_ROW & ~IS_CENSORED, "Yes", "")),
    ],
)
def test_event_indicator_encodings(name, values):
    fleet = load_fleet(PUMPS.drop(columns="failed").assign(**{name: values}))
    assert fleet.event_observed.tolist() == [True] * 8 + [False] * 4
    assert fleet.durations.tolist() == LIFETIMES
    assert fleet.sensor_names + fleet.category_names + fleet.attribute_names == ("flow", "vibration")


def test_inverted_indicator_raises():
    with pytest.raises(InputError, match="--failed_value=0 if 1 means that the unit is still running"):
        load_fleet(PUMPS.assign(censored=1 * IS_CENSORED), failed_column="censored")
    with pytest.raises(InputError, match="row 1: 'up' is true at unit 1's first row"):
        load_fleet(PUMPS.assign(up=1 - PUMPS["failed"]), failed_column="up")


def test_inference_outcome_columns(caplog):
    required = get_required_columns(PUMPS)
    partly_failed = PUMPS.assign(failed=1 * (IS_LAST_ROW & ~IS_CENSORED))
    assert load_inference_fleet(required, partly_failed).event_observed.sum() == 8
    fleet = load_inference_fleet(required, WARNING_FLAGS)
    assert (fleet.event_observed.sum(), len(fleet.cycles)) == (0, len(PUMPS))
    assert "12 units end with a flag that may be only a warning" in caplog.text
    fleet = load_inference_fleet(required, PUMPS.assign(failed=0, rul="soon"))
    assert (fleet.event_observed.sum(), len(fleet.cycles)) == (0, len(PUMPS))


def test_all_censored_has_outcomes():
    assert load_fleet(PUMPS.assign(failed=0)).has_outcomes
    assert not load_fleet(PUMPS.drop(columns="failed")).has_outcomes


def test_run_to_failure_option():
    table = make_noise_table()
    assert not load_fleet(table).event_observed.any()
    assert load_fleet(table, run_to_failure=True).life_left.tolist() == [0, 0, 0]
    flagged = table.assign(failed=(compute_rul(table) == 0) & (table["unit"] != 2), rul=compute_rul(table))
    assert load_fleet(flagged).event_observed.tolist() == [True, False, True]
    with pytest.raises(InputError, match="unit 2 did not fail"):
        load_fleet(flagged, run_to_failure=True)


def test_capped_rul_is_censored():
    table = make_noise_table()
    rul = (compute_rul(table) + table["unit"].map({1: 0, 2: 3, 3: 40})).clip(upper=6)
    np.testing.assert_equal(load_fleet(table.assign(rul=rul)).life_left, [0, 3, np.nan])


@pytest.mark.parametrize(
    ("readings", "expected"),
    [
        ([0, 1, 2, 3, 4, 5, 6, 7], [(5, 8)]),
        ([0, 1, 2, 3, np.nan, 4, 5], [(6, 7)]),  # the record ends at the threshold
        ([0, 0, 0, 99, 99, 99, 1, 1, 2, 2, 3], []),  # a transient spike
        ([0, 0, 1, 1, 1, 1, 1, 99], []),  # a spike on the last row
        ([0, 1, 2, 4, 5, 4, 4, 5, 6, 4, 6, 7], [(7, 12)]),  # noise around the threshold
        ([0, 0, 1, 3, 4, 5, 0, 0, 1, 3, 4, 6, 7], [(5, 6), (11, 13)]),  # a renewal
    ],
)
def test_persistent_threshold_crossings(readings, expected):
    assert find_threshold_crossings(parse_failure_criterion("wear >= 5"), np.array(readings, float)) == expected
    assert find_threshold_crossings(parse_failure_criterion("wear<=-5"), -np.array(readings, float)) == expected


def test_failure_criterion_ends_lives():
    table = PUMPS.drop(columns="failed")
    fleet = load_fleet(table, fails_when="vibration>4")
    np.testing.assert_allclose(fleet.durations, table[table["vibration"] > 4].groupby("unit")["cycle"].min(), atol=3)
    assert fleet.event_observed.all() and "vibration" in fleet.sensor_names
    required = get_required_columns(table, fails_when="vibration>4")
    current = load_inference_fleet(required, table[(table["unit"] == 1) | (table["cycle"] < 50)])
    assert current.event_observed.tolist() == [True] + [False] * 11


@pytest.mark.parametrize(
    ("fails_when", "message"),
    [
        ("vibration<4", "direction of the comparison"),
        ("vibration", "is not a failure criterion"),
        ("wear>4", "no column 'wear'"),
    ],
)
def test_invalid_criterion_raises(fails_when, message):
    with pytest.raises(InputError, match=message):
        load_fleet(PUMPS, fails_when=fails_when)


@pytest.mark.parametrize("order", [slice(None), slice(None, None, -1)])
def test_period_end_sets_duration(order):
    fleet = load_fleet(PERIODS[order])
    assert fleet.sensor_names == ("heat",)
    assert fleet.event_observed.tolist() == [True, True, False]
    assert compute_residual_times(fleet).tolist() == [17, 11, 5, 8.5, 2.5, 11, 5]


@pytest.mark.parametrize("date_format", ["%Y-%m-%d %H:%M", "%d/%m/%Y %H:%M", "%m/%d/%Y %H:%M"])
def test_dated_periods(date_format):
    table = PERIODS.copy()
    for name in ("time", "time2"):
        table[name] = (pd.Timestamp("2024-03-05") + pd.to_timedelta(table[name], "D")).dt.strftime(date_format)
    fleet = load_fleet(table)
    assert fleet.durations.tolist() == [17, 8.5, 11] and fleet.event_observed.tolist() == [True, True, False]
    assert load_fleet(cmapss_jax.prepare(table)).durations.tolist() == [17, 8.5, 11]


@pytest.mark.parametrize("name", ["next_due", "period_end"])
def test_due_date_ignored(name):
    dates = pd.Timestamp("2024-03-05") + pd.to_timedelta(PERIODS["time"], "D")
    table = PERIODS.drop(columns="time2").assign(time=dates, **{name: dates + pd.Timedelta(days=6)})
    assert load_fleet(table).durations.tolist() == [12, 6, 6]


def test_second_counter_ignored():
    table = make_pump_table(4)
    assert load_fleet(table.assign(flight_no=table["cycle"] + 1)).life_left.tolist() == [0] * 4


@pytest.mark.parametrize(("row_index", "durations"), [(1, [17, 8.5, 11]), (4, [17, 6, 11])])
def test_missing_period_end(row_index, durations):
    fleet = load_fleet(PERIODS.assign(time2=PERIODS["time2"].mask(PERIODS.index == row_index)))
    assert fleet.sensor_names == ("heat",) and fleet.durations.tolist() == durations


def test_periods_at_inference():
    required = get_required_columns(PERIODS)
    assert Source(PERIODS).load_inference_data(required, all_lives=True).durations.tolist() == [17, 8.5, 11]
    np.testing.assert_array_equal(load_inference_fleet(required, PERIODS).life_left, [0, 0, np.nan])


def test_repeated_failures_in_periods():
    table = pd.DataFrame({"unit": list("AAAABB"), "time": [0, 5, 7, 16, 0, 3], "time2": [5, 7, 16, 20, 3, 11]})
    table = table.assign(heat=[3, 1, 4, 1, 5, 9], failed=[1, 1, 0, 1, 1, 0])
    assert load_inference_fleet(get_required_columns(table), table).forecast_offset.tolist() == [0, 8]
    fleet = load_fleet(table)
    assert fleet.durations.tolist() == [5, 2, 13, 3, 8]
    assert fleet.event_observed.tolist() == [True, True, True, True, False]


def test_inverted_indicator_raises_at_inference():
    with pytest.raises(InputError, match="--failed_value=0"):
        load_inference_fleet(get_required_columns(PUMPS), PUMPS.assign(failed=1 * ~IS_LAST_ROW))
