"""Time formats, resolutions and zones."""

import numpy as np
import pandas as pd
import pytest

from cmapss_jax import InputError
from cmapss_jax.configs.data import TimeFormat
from cmapss_jax.io import dates, time_zones
from cmapss_jax.io.raw_table import HeaderHints, convert_dataframe

DAYS = pd.date_range("2023-01-02", periods=250)
TIMES = DAYS + pd.to_timedelta(np.arange(250) * 331 + 7, "s")
MONTHS = pd.date_range("2019-01-01", periods=60, freq="MS")


def make_table(cells, header="date"):
    return convert_dataframe("a.csv", pd.DataFrame({header: cells}), HeaderHints())


def parse_cells(cells, header="date", unit_index=None, **options):
    table = make_table(cells, header)
    time_format = dates.infer_time_format(table, 0, **options)
    intervals = dates.parse_times(table, 0, np.arange(len(cells)), time_format, unit_index)
    return time_format, *map(dates.convert_to_datetimes, intervals)


@pytest.mark.parametrize(
    "pattern",
    [
        *("%Y-%m-%d", "%Y/%m/%d", "%y/%m/%d", "%y-%m-%d", "%d/%m/%y", "%m/%d/%y", "%d.%m.%Y", "%d. %m. %Y", "%Y%m%d"),
        *("%d-%b-%y", "%d%b%Y", "%Y-%b-%d", "%A, %B %d, %Y", "%b %dth %Y", "%Y年%m月%d日", "%d/%m/%Y 00:00"),
    ],
)
def test_day_formats(pattern):
    time_format, starts, ends = parse_cells(DAYS.strftime(pattern))
    assert time_format.resolution == "day"
    assert (starts == DAYS).all() and (ends == DAYS.shift(1)).all()


@pytest.mark.parametrize(
    "cells",
    [
        *map(TIMES.strftime, ["%Y%m%d%H%M%S", "%Y%m%dT%H%M%S", "%m/%d/%Y %I:%M:%S %p"]),
        *map(TIMES.strftime, ["%d.%m.%y, %H:%M:%S,000", "%Y-%m-%dT%H:%M:%S.%f000Z", "%Y-%m-%d %H:%M:%S UTC"]),
        *(TIMES.as_unit(unit).asi8 for unit in ("s", "ms", "us", "ns")),
        ((TIMES - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1)).to_numpy().round(6),
        TIMES,
        TIMES.tz_localize("UTC").tz_convert("Asia/Kolkata"),
        TIMES.tz_localize("UTC").tz_convert("America/Denver").astype(str),
    ],
    ids=lambda cells: str(cells[0]),
)
def test_instant_formats(cells):
    time_format, starts, ends = parse_cells(cells)
    assert time_format.resolution == "instant"
    assert (starts == TIMES).all() and (ends == TIMES).all()


@pytest.mark.parametrize(
    ("cell", "header", "start", "end"),
    [
        *((cell, "month", "2024-02", "2024-03") for cell in ("2024-02", "02/2024", "Feb 2024", "Feb-24", 202402)),
        ("2024Q4", "period", "2024-10", "2025-01"),
        ("2024-W05", "week", "2024-01-29", "2024-02-05"),
        (1987, "Year", "1987", "1988"),
    ],
)
def test_coarse_intervals(cell, header, start, end):
    _, starts, ends = parse_cells([cell], header)
    assert (starts[0], ends[0]) == (np.datetime64(start), np.datetime64(end))


def test_mixed_spellings_in_one_column():
    _, starts, _ = parse_cells(["31/01/2024", "1.2.24 6:30", "2024-02-02", "3 Feb 2024 1:00 PM", "N/A"])
    expected = ["2024-01-31", "2024-02-01T06:30", "2024-02-02", "2024-02-03T13:00", "NaT"]
    np.testing.assert_equal(starts, np.array(expected, "datetime64[s]"))


def test_year_position():
    monthly = np.tile(MONTHS + pd.Timedelta(days=14), 3)
    assert (parse_cells(pd.DatetimeIndex(monthly).strftime("%d/%m/%y"))[1] == monthly).all()
    year_first = pd.DatetimeIndex(monthly).strftime("%y/%m/%d")
    with pytest.raises(InputError, match="--date_order=day_first or --date_order=year_first"):
        parse_cells(year_first)
    for options in ({"date_order": "year_first"}, {"date_format": "%y/%m/%d"}, {"known": TimeFormat("year_first")}):
        assert (parse_cells(year_first, **options)[1] == monthly).all()


def test_mistyped_day_keeps_order():
    with pytest.raises(InputError, match="row 251, column 'date': '31/02/23' is not a date"):
        parse_cells([*DAYS.strftime("%d/%m/%y"), "31/02/23"])


def test_numbers_need_date_header_or_format():
    assert not dates.infer_time_format(make_table([45000, 45001], "Day"), 0).is_dated
    assert not dates.infer_time_format(make_table([45000, 45001]), 0, date_format="number").is_dated
    assert not dates.has_dates(make_table([1990, 2001], "year"), 0)
    assert parse_cells([45000], "Day", date_format="spreadsheet")[1][0] == np.datetime64("2023-03-15")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"date_format": "dd/mm/yyyy"}, "--date_format=dd/mm/yyyy is invalid"), ({"time_zone": "Mars"}, "IANA")],
)
def test_invalid_options(options, message):
    with pytest.raises(InputError, match=message):
        parse_cells(["2024-01-01"], **options)


@pytest.mark.parametrize(("zone", "start"), [("Europe/Berlin", "2023-10-29"), ("America/Chicago", "2023-11-05")])
def test_repeated_hour(zone, start):
    times = pd.date_range(start, periods=16, freq="20min", tz=zone)
    cells, unit_index = np.tile(times.strftime("%Y-%m-%d %H:%M"), 2), np.repeat([0, 1], 16)
    _, starts, _ = parse_cells(cells, unit_index=unit_index)
    assert (np.diff(starts.reshape(2, 16)).astype(int) > 0).all()
    assert (starts[0], starts[-1]) == tuple(times[[0, -1]].tz_localize(None))
    _, starts, _ = parse_cells(cells, unit_index=unit_index, time_zone=zone)
    assert (starts[16:] == times.tz_convert(None)).all()


def test_duplicated_rows_at_clock_change_stay_equal():
    cells = np.tile(pd.date_range("2023-10-29", periods=6, freq="h"), 2)
    assert (parse_cells(cells, unit_index=np.zeros(12, int))[1] == cells).all()


def test_reconcile_zones():
    zoned = parse_cells(DAYS.tz_localize("America/Los_Angeles").astype(str))[0]
    assert zoned == TimeFormat("ISO8601", "day", "America/Los_Angeles")
    day, instant = TimeFormat("ISO8601", "day"), TimeFormat("ISO8601")
    assert time_zones.reconcile_time_formats({"a": zoned, "b": day}, None)["b"].zone == zoned.zone
    assert time_zones.reconcile_time_formats({"a": day, "b": zoned}, None) == {"a": day, "b": day}
    with pytest.raises(InputError, match="of a have a time zone, and those of b have none.*--time_zone"):
        time_zones.reconcile_time_formats({"a": zoned, "b": instant}, None)


def test_time_option():
    assert dates.parse_time_option("as_of", "1970-01-03", TimeFormat("ISO8601")) == (2, 3)
    assert dates.parse_time_option("as_of", "1970-01-03 00:00", TimeFormat("ISO8601")) == (2, 2)
    assert dates.parse_time_option("as_of", "1970-02", TimeFormat("ISO8601", "day", "UTC+06:00")) == (30.75, 58.75)
    assert dates.parse_time_option("as_of", "03/01/1970", TimeFormat("day_first")) == (2, 3)
    for text in ("03/01/1970", "soon", "150"):
        with pytest.raises(InputError, match=f"--as_of={text} is not a date"):
            dates.parse_time_option("as_of", text, TimeFormat("ISO8601"))


def test_other_tables_locate_year():
    expected_range = tuple((DAYS[[0, -1]] - pd.Timestamp(0)).days)
    for cells in (["23/03/15", "23/08/14"], ["15/03/23", "14/08/23"]):
        starts = parse_cells(cells, expected_range=expected_range)[1]
        assert starts.astype("datetime64[D]").astype(str).tolist() == ["2023-03-15", "2023-08-14"]
