"""A header proposes a role, the values confirm it, and an option or the saved schema overrides both."""

import logging

import numpy as np
import pandas as pd
import pytest
from records import assert_same_values, get_required_columns, load_inference_fleet, make_dates, make_pump_table
from support import compute_rul, load_fleet

import cmapss_jax
from cmapss_jax import InputError
from cmapss_jax.data.load import Source

RNG = np.random.default_rng(0)
PUMPS = make_pump_table(6)
UNIT, CYCLE, RUL = PUMPS["unit"], PUMPS["cycle"], compute_rul(PUMPS)
PUMPS["failed"] *= UNIT > 2
LIFETIMES = CYCLE.groupby(UNIT).max().tolist()
DATED = PUMPS.assign(date=make_dates(*CYCLE)).drop(columns="cycle")
READINGS, FAILURES = DATED.drop(columns="failed"), DATED.query("failed == 1")[["unit", "date"]]
NOISE = RNG.normal(60, 4, len(PUMPS))
STATUS = PUMPS.assign(status=np.where(PUMPS["failed"], "BROKEN", "NORMAL")).drop(columns="failed")


def assert_lives(fleet, first_age=1):
    assert (fleet.durations + 1 - first_age).tolist() == LIFETIMES
    assert fleet.event_observed.tolist() == [False] * 2 + [True] * 4


def get_input_names(fleet):
    return {*fleet.sensor_names, *fleet.attribute_names, *fleet.category_names} - {"flow", "vibration"}


@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize(
    "columns",
    [
        {"run_hours": RNG.uniform(6, 22, len(PUMPS))},
        {"operating_hours": pd.Series(8 * (CYCLE % 7 > 1) * UNIT).groupby(UNIT).cumsum()},
        {"age": UNIT % 4 + 3},
        {"time": NOISE},
    ],
    ids=lambda columns: next(iter(columns)),
)
def test_date_outranks_reading(columns, is_shuffled):
    table = DATED.assign(**columns)
    fleet = load_fleet(table.sample(frac=1, random_state=0) if is_shuffled else table)
    assert_lives(fleet, first_age=0)
    assert get_input_names(fleet) == columns.keys()


def test_cycle_outranks_date():
    table = DATED.assign(cycle=CYCLE, date=make_dates(*3 * CYCLE))
    assert_lives(load_fleet(table))
    assert_lives(load_fleet(table.sample(frac=1, random_state=0)))


def test_reading_is_not_time():
    table = PUMPS.drop(columns="cycle").assign(run_hours=NOISE)
    with pytest.raises(InputError, match="'run_hours' rises and falls.*--sensor_columns"):
        load_fleet(table)
    assert_lives(load_fleet(table, sensor_columns=["run_hours", "flow"]))
    assert_lives(load_fleet(PUMPS.rename(columns={"cycle": "hours"}).sample(frac=1, random_state=0)))


@pytest.mark.parametrize(
    ("name", "columns"), [("tool", {"id": np.arange(len(PUMPS))}), ("id", {"engine": np.where(UNIT % 2, "A", "B")})]
)
def test_key_outranks_header_priority(name, columns):
    assert_lives(load_fleet(PUMPS.rename(columns={"unit": name}).assign(**columns)))


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"event": CYCLE % 5, "failed": 1 * (RUL == 0)}, {}),
        ({"event": CYCLE % 5}, {"run_to_failure": True}),
        ({"status": np.where(CYCLE % 9, "sampling", "fail")}, {"run_to_failure": True}),
        ({"event": 1 * (CYCLE % 37 == 0)}, {"fails_when": "vibration>9"}),
    ],
)
def test_other_events_end_no_life(columns, options):
    assert load_fleet(PUMPS.drop(columns="failed").assign(**columns), **options).durations.tolist() == LIFETIMES


def test_timestamp_outranks_its_day():
    timestamps = make_dates(*CYCLE / 4)
    fleet = load_fleet(DATED.assign(date=timestamps.normalize(), timestamp=timestamps))
    assert (4 * fleet.durations + 1).tolist() == LIFETIMES


@pytest.mark.parametrize(
    ("name", "values", "is_input"),
    [
        ("Bearing (°C)", NOISE, True),
        ("Motor", NOISE.round(), True),
        ("row", UNIT % 2, True),
        ("index", NOISE, True),
        ("serial", "SN" + (7 - UNIT).astype(str), False),
        ("row", RNG.permutation(len(PUMPS)), False),
        ("id", RNG.permutation(len(PUMPS)), False),
        ("month", CYCLE // 30, False),
    ],
)
def test_key_header_requires_values(name, values, is_input):
    fleet = load_fleet(PUMPS.assign(**{name: values}))
    assert_lives(fleet)
    assert (fleet.units.tolist(), get_input_names(fleet)) == ([1, 2, 3, 4, 5, 6], {name} if is_input else set())


@pytest.mark.parametrize(("name", "minutes"), [("Pumpe", 0), ("Pumpe", 1), ("SensorID", 240)])
def test_unrecognized_unit_named(name, minutes):
    table = DATED.assign(date=DATED["date"] + pd.to_timedelta(UNIT * minutes, "min")).rename(columns={"unit": name})
    with pytest.raises(InputError, match=f"--unit_column={name};"):
        load_fleet(table)
    assert_lives(load_fleet(table, unit_column=name), first_age=0)


def test_category_of_one_unit_accepted():
    timestamps = make_dates(*np.arange(90) / 3)
    table = pd.DataFrame({"date": timestamps, "shift": list("ABC") * 30, "operator_id": RNG.integers(4, size=90)})
    assert load_fleet(table.assign(heat=NOISE[:90])).lengths.tolist() == [90]


def test_summary_row_requires_evidence():
    table = PUMPS.assign(duty=np.where(RUL < 3, "average", RNG.choice(["high", "average"], len(PUMPS))))
    table = table[["duty", *PUMPS]]
    total = pd.DataFrame({"duty": ["Total"], "flow": [table["flow"].sum()]})
    assert load_fleet(table).lengths.tolist() == load_fleet(pd.concat([table, total])).lengths.tolist() == LIFETIMES


@pytest.mark.parametrize("limit", [1000, 1000 + 100 * UNIT])
def test_flag_outranks_life_limit(limit):
    assert_lives(load_fleet(PUMPS.assign(cycles_remaining=limit - CYCLE), failed_column="failed"))


def test_common_life_limit_is_no_outcome():
    table = PUMPS.assign(cycles_remaining=1000 - CYCLE)
    assert_lives(load_fleet(table))
    assert not load_fleet(table.drop(columns="failed")).has_outcomes


def test_contradicting_outcomes_raise():
    table = PUMPS.assign(rul=RUL + 100 * UNIT)
    with pytest.raises(InputError, match="marks a failure of unit 3.*--failed_column=failed or --rul_column=rul"):
        load_fleet(table)
    assert load_fleet(table, rul_column="rul").life_left.tolist() == [100, 200, 300, 400, 500, 600]


@pytest.mark.parametrize("columns", [{"event": 1 * (CYCLE % 37 == 0)}, {"days_to_failure": 300 + UNIT - CYCLE}])
def test_failure_table_outranks_headers(columns):
    assert_lives(load_fleet(READINGS.assign(**columns), failures=FAILURES), first_age=0)


@pytest.mark.parametrize(
    ("name", "values", "failed_value"),
    [
        ("cens", 1 * (UNIT <= 2), 0),
        ("cens", 1 * (UNIT > 2), 1),
        ("up", PUMPS["failed"] == 0, 0),
        ("Zustand", np.where(PUMPS["failed"], np.where(UNIT % 2, "defekt", "Bruch"), "läuft"), "defekt,bruch"),
    ],
)
def test_failed_value(name, values, failed_value):
    table, options = PUMPS.drop(columns="failed").assign(**{name: values}), {"failed_value": failed_value}
    required = get_required_columns(table, failed_column=name, **options)
    for data in (table, PUMPS, cmapss_jax.prepare(table, failed_column=name, **options)):
        assert_lives(load_inference_fleet(required, data))


def test_unmatched_failed_value_raises():
    with pytest.raises(InputError, match="no row has --failed_value=brocken"):
        load_fleet(STATUS, failed_value="brocken")


def test_unknown_status_raises_at_inference():
    required, table = get_required_columns(STATUS), STATUS.assign(status=STATUS["status"].mask(CYCLE == 4, "Standby"))
    for load in (load_fleet, lambda data, **options: load_inference_fleet(required, data, **options)):
        with pytest.raises(InputError, match="row 4, column 'status': 'standby'.*--failed_value"):
            load(table)
        assert_lives(load(table, failed_value="BROKEN"))


def test_saved_schema_outranks_headers():
    table = DATED.assign(hours=CYCLE * UNIT, event=RNG.choice(["start", "stop"], len(PUMPS)))
    required = get_required_columns(table.drop(columns="failed"), cycle_column="date", run_to_failure=True)
    later = table.drop(columns="failed").assign(event="fail", cycle=CYCLE * 9)
    fleet = load_inference_fleet(required, later)
    assert (fleet.durations + 1).tolist() == LIFETIMES and not fleet.event_observed.any()


@pytest.mark.parametrize(
    "failures",
    [
        FAILURES.assign(failure_date=FAILURES["date"], date=FAILURES["date"] + pd.Timedelta(days=30)),
        FAILURES.assign(repair_date=FAILURES["date"] + pd.Timedelta(days=3), downtime_h=5),
        FAILURES.rename(columns={"date": "Failed on"}).assign(closed=pd.Timestamp("2024-12-01")),
        FAILURES.rename(columns={"date": "Ausfall"}),
        FAILURES.rename(columns={"date": "start"}).assign(end=FAILURES["date"] + pd.Timedelta(days=3)),
        FAILURES.assign(status=["closed", "closed", "closed", "failed"]),
    ],
)
def test_event_time_inferred(failures):
    assert_lives(load_fleet(READINGS, failures=failures), first_age=0)


@pytest.mark.parametrize(
    "columns",
    [
        {"downtime_h": 5, "date": pd.Timestamp("2024-12-01")},
        {"hours": 5, "date": pd.Timestamp("2024-12-01")},
        {"cost": 70},
        {"hours": 5},
    ],
)
def test_quantity_is_not_event_time(columns):
    with pytest.raises(InputError, match="--event_time_column"):
        load_fleet(PUMPS.drop(columns="failed"), failures=FAILURES[["unit"]].assign(**columns))


def test_event_time_column_saved():
    failures = FAILURES.rename(columns={"date": "seen"}).assign(logged=FAILURES["date"] + pd.Timedelta(days=30))
    with pytest.raises(InputError, match="seen, logged could each be the event time.*--event_time_column"):
        load_fleet(READINGS, failures=failures)
    required = get_required_columns(READINGS, failures=failures, event_time_column="seen")
    assert_lives(load_inference_fleet(required, READINGS, failures=failures), first_age=0)


@pytest.mark.parametrize(
    ("names", "options"), [(("start", "stop"), {}), (("t0", "t1"), {"cycle_column": "t0", "period_end_column": "t1"})]
)
def test_equal_periods(names, options):
    table = PUMPS.drop(columns="cycle").assign(**{names[0]: CYCLE - 1, names[1]: CYCLE})
    assert_lives(load_fleet(table, **options))


def test_tag_rows_with_specified_sensors():
    table = READINGS.melt(["unit", "date"], var_name="what", value_name="x")
    options = {"tag_column": "what", "value_column": "x", "sensor_columns": ["flow", "vibration"]}
    required = get_required_columns(table, **options)
    assert_same_values(load_inference_fleet(required, table), load_inference_fleet(required, READINGS))


def test_schemas_saved_and_logged(caplog):
    caplog.set_level(logging.INFO)
    readings = READINGS.rename(columns={"unit": "Tag"}).assign(size=UNIT % 3, label=0)
    attributes = pd.DataFrame({"index": range(6), "Tag": range(1, 7), "row": list("AAABBA")})
    failures = FAILURES.rename(columns={"unit": "Tag"})
    tables = Source(readings, unit_column="Tag", failures=failures, attributes=attributes).for_training()[1].tables
    assert {name: [column.role for column in table.columns] for name, table in tables.items()} == {
        "data": ["unit", "sensor", "sensor", "time", "attribute", "excluded"],
        "failures": ["unit", "time"],
        "attributes": ["excluded", "unit", "category"],
    }
    assert "unit = Tag (--unit_column); time = date (header and values, ISO8601, resolution day)" in caplog.text
    assert "--attributes: unit = Tag (header and values); categories = row." in caplog.text
