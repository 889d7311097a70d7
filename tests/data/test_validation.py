"""Checks of lives against the records, and ordinary records that resemble a contradiction."""

import numpy as np
import pandas as pd
import pytest
from records import START, get_required_columns, load_inference_fleet, make_daily_table, make_events, make_pump_table
from support import load_fleet

from cmapss_jax import InputError

PUMPS = make_pump_table(6)
READINGS = PUMPS.assign(date=START + pd.to_timedelta(PUMPS["cycle"], "D")).drop(columns=["cycle", "failed"])
FAILURES = READINGS.loc[PUMPS["failed"] == 1, ["unit", "date"]]


@pytest.mark.parametrize("date", ["1970-01-01", "1900-01-01", "2204-03-01"])
def test_outlying_reading_date_raises(date):
    table = READINGS.assign(date=READINGS["date"].mask(READINGS.index == 7, pd.Timestamp(date)))
    with pytest.raises(InputError, match=f"row 8: the date {date} .* run from 2024-01-02 .*--max_silence"):
        load_fleet(table)
    assert len(load_fleet(table, max_silence=1e5).cycles) == len(table)


@pytest.mark.parametrize("kind", ["failures", "replacements"])
def test_sentinel_event_date_raises(kind):
    with pytest.raises(InputError, match="row 2: the date 1970-01-01"):
        load_fleet(make_daily_table(30), **{kind: make_events(9, -19_723)})


def test_earlier_campaign_accepted():
    earlier = READINGS.query("unit == 1")[:40].assign(unit=0, date=lambda rows: rows["date"] - pd.DateOffset(years=20))
    assert len(load_fleet(pd.concat([earlier, READINGS])).units) == 7


def test_old_installation_accepted():
    assert load_fleet(make_daily_table(30), replacements=make_events(-15_000)).cycles[0] == 15_000


def test_rows_after_most_failures_raise():
    early_failures = FAILURES.assign(date=FAILURES["date"] - pd.Timedelta(days=2))
    with pytest.raises(InputError, match="ends 2 rows after its time in --failures, as for 5 of 6.*--retirements"):
        load_fleet(READINGS, failures=early_failures)
    assert load_fleet(READINGS, failures=early_failures, retirements=early_failures).event_observed.tolist() == [1] * 6


def test_recent_repairs_accepted():
    assert (
        len(load_fleet(make_daily_table(50, "ABCD"), failures=make_events(48, 48, 47, 48, unit=list("ABCD"))).units)
        == 8
    )


@pytest.mark.parametrize(("offset", "date_format"), [(45_000, "spreadsheet"), (1_700_000_000, "unix_s")])
def test_calendar_position_raises(offset, date_format):
    table = PUMPS.assign(cycle=PUMPS["cycle"] + offset)
    with pytest.raises(InputError, match=f"--date_format={date_format}.*--date_format=number"):
        load_fleet(table)
    assert load_fleet(table, date_format="number").cycles[0] == offset + 1


def test_late_entry_accepted():
    assert load_fleet(PUMPS.assign(cycle=PUMPS["cycle"] + 5000 * PUMPS["unit"])).cycles[0] == 5001


def test_unequal_follow_up_raises():
    table = PUMPS[PUMPS["cycle"] % 100 == 1].drop(columns="failed")
    ends = PUMPS.loc[PUMPS["failed"] == 1, ["unit", "cycle"]]
    with pytest.raises(InputError, match="3 surviving units are known to have run only until.*--retirements"):
        load_fleet(table, failures=ends[:3])
    assert load_fleet(table, failures=ends[:3], retirements=ends[3:]).durations.tolist() == ends["cycle"].tolist()
    assert len(load_fleet(PUMPS.drop(columns="failed"), failures=ends[:3].eval("cycle = cycle + 1")).units) == 6


def test_event_ids_checked_at_inference():
    table, failures = (frame.assign(unit="P-" + frame["unit"].astype(str)) for frame in (READINGS, FAILURES))
    required = get_required_columns(table, failures=failures)
    with pytest.raises(InputError, match="has none of them.*same id format"):
        load_inference_fleet(
            required, table, failures=failures.assign(unit=failures["unit"].str.replace("P-", "pump "))
        )
    assert not load_inference_fleet(required, table.query("unit == 'P-1'"), failures=failures[1:]).event_observed.any()


def test_omitted_event_table_raises():
    required = get_required_columns(READINGS, failures=FAILURES)
    with pytest.raises(InputError, match="trained with --failures"):
        load_inference_fleet(required, READINGS)
    assert np.isnan(load_inference_fleet(required, READINGS, failures=FAILURES[:0]).life_left).all()
