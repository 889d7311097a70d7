"""Decoding of a column's cells as wall-clock times under a given format."""

import contextlib
import dataclasses
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from cmapss_jax.errors import InputError, escape_control_characters
from cmapss_jax.io import parsing
from cmapss_jax.io.raw_table import RawTable, cache_by_table
from cmapss_jax.io.time_zones import parse_offset

# Patterns of a date whose fields are joined by hyphens, and the resolution of each.
_ISO_PATTERNS = dict.fromkeys(("%Y-%m-%d", "%d-%b-%Y", "%b-%d-%Y", "%b-%d-%y", "%Y-%b-%d", "%Y%m%d"), "day")
_ISO_PATTERNS |= dict.fromkeys(("%Y-%m", "%m-%Y", "%b-%Y", "%Y-%b", "%b-%y"), "month")
_ISO_PATTERNS |= {"%G-w-%V-%u": "week", "%Y-q-%m": "quarter", "%Y": "year"}
DATE_ORDERS = {
    "day_first": ("%d-%m-%Y", "%d-%m-%y", "%d-%b-%y"),
    "month_first": ("%m-%d-%Y", "%m-%d-%y"),
    "year_first": ("%y-%m-%d", "%y-%b-%d"),
}
# For each numeric format: microseconds per tick, and the tick of 1970-01-01.
NUMERIC_FORMATS = {
    "spreadsheet": (86_400e6, 25_569),
    "unix_s": (1e6, 0),
    "unix_ms": (1e3, 0),
    "unix_us": (1.0, 0),
    "unix_ns": (1e-3, 0),
}
_DATE_AND_HOUR_PATTERN = r"^(?P<date>.*?)[\sT_,]*(?P<hour>\d{1,2})$"
_MINUTE_PATTERN = (
    r"(?i)^(?P<minute>[0-5]\d)(?::(?P<second>[0-6]\d(?:[.,]\d+)?))?\s*(?:(?P<meridiem>[AP])\.?M\.?)?\s*(?P<zone>\S*)$"
)
_NAT = np.datetime64("NaT", "us")
_NO_OFFSET = np.timedelta64("NaT", "us")


@dataclasses.dataclass(frozen=True)
class WallTimes:
    """A decoded column. Each array has shape [row_count].

    Attributes:
        times: The times as written, datetime64[us]. NaT marks an empty or invalid cell.
        offsets: The UTC offset that each cell states, timedelta64[us], or NaT.
        resolution: The resolution of the date, without the time of day.
    """

    times: np.ndarray
    offsets: np.ndarray
    resolution: str = "day"


@cache_by_table
def decode_times(table: RawTable, column_index: int, date_format: str) -> WallTimes:
    """Decodes a column as "ISO8601", a key of `DATE_ORDERS` or `NUMERIC_FORMATS`, or a `strptime` pattern.

    A date that is unambiguous in itself, such as 31 Jan 2024, is valid in "ISO8601" and in every date order.
    """
    column = table.columns[column_index]
    if pa.types.is_timestamp(column.type):
        return _convert_timestamps(column)
    if date_format in NUMERIC_FORMATS:
        return _decode_ticks(parsing.coerce_numbers(table, column_index)[0], date_format)
    column = _convert_to_strings(column)
    if date_format != "ISO8601" and date_format not in DATE_ORDERS:
        return _decode_pattern(column, date_format)
    with contextlib.suppress(pa.ArrowInvalid):
        column[:1].cast(pa.timestamp("us"))  # a cast that fails is slow on a whole column
        return _convert_timestamps(column.cast(pa.timestamp("us")))
    dates, date_index, clock_times, offsets = _split_cells(table, column_index)
    midnights, resolution = _decode_dates(dates, date_format)
    return WallTimes(midnights[date_index] + clock_times, offsets, resolution)


@cache_by_table
def decode_clock_times(table: RawTable, column_index: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the time since midnight, NaT if invalid, and the UTC offset of each cell. An empty cell is midnight."""
    dates, date_index, clock_times, offsets = _split_cells(table, column_index)
    is_clock_time = np.array([not date for date in dates])[date_index]
    return np.where(is_clock_time, clock_times, _NO_OFFSET), offsets


def _convert_to_strings(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return (column if parsing.has_string_type(column) else column.cast(pa.int64(), safe=False)).cast(pa.string())


def _convert_timestamps(column: pa.ChunkedArray) -> WallTimes:
    utc_times = column.to_numpy().astype("datetime64[us]")
    if not column.type.tz:
        return WallTimes(utc_times, np.full(len(column), _NO_OFFSET))
    times = pc.local_timestamp(column).to_numpy().astype("datetime64[us]")
    return WallTimes(times, times - utc_times)


def _decode_ticks(ticks: np.ndarray, date_format: str) -> WallTimes:
    tick_length, epoch = NUMERIC_FORMATS[date_format]
    is_unix = date_format != "spreadsheet"
    precision = 1 if is_unix else 1e6  # a spreadsheet writes a rounded fraction of a day
    microseconds = np.round((ticks - epoch) * (tick_length / precision)) * precision
    times = np.where(np.abs(microseconds) < 2**57, microseconds, np.nan).astype("datetime64[us]")
    return WallTimes(times, np.full(len(times), np.timedelta64(0, "us") if is_unix else _NO_OFFSET))


def _factorize_strings(column: pa.ChunkedArray) -> tuple[pa.Array, np.ndarray]:
    encoded = column.fill_null("").dictionary_encode().combine_chunks()
    return pc.utf8_trim_whitespace(encoded.dictionary), encoded.indices.to_numpy()


def _decode_pattern(column: pa.ChunkedArray, pattern: str) -> WallTimes:
    cells, codes = _factorize_strings(column)
    try:
        if "%" not in pattern:
            raise ValueError("it has no % directive")
        times = pd.to_datetime(cells.to_pandas(), format=pattern, errors="coerce", utc=True)
    except (ValueError, re.error) as error:
        raise InputError(
            f"--date_format={escape_control_characters(pattern)} is invalid ({escape_control_characters(error)}). "
            f"Expected a strptime pattern such as %d.%m.%Y, ISO8601, number, or one of {', '.join(NUMERIC_FORMATS)}."
        ) from None
    offset = np.timedelta64(0, "us") if re.search("%[zZ]", pattern) else _NO_OFFSET
    resolution = "day" if re.search("%[djuwaAcx]", pattern) else "month" if re.search("%[mbB]", pattern) else "year"
    wall_times = times.dt.tz_localize(None).to_numpy().astype("datetime64[us]")
    return WallTimes(wall_times[codes], np.full(len(codes), offset), resolution)


@cache_by_table
def _split_cells(table: RawTable, column_index: int) -> tuple[list[str], np.ndarray, np.ndarray, np.ndarray]:
    """Returns the normalized dates, and each row's index into them, time since midnight (or NaT) and offset.

    Cells are split at the first colon, since both parts have few unique values even if every timestamp differs.
    """
    column = _convert_to_strings(table.columns[column_index])
    if pc.any(pc.match_substring_regex(column[:100], r"^\d{8}[T_ ]\d{4}")).as_py():  # the basic format of ISO 8601
        column = pc.replace_substring_regex(column, r"^(\d{8})[T_ ](\d\d)(\d\d)(\d\d)", r"\1 \2:\3:\4")
    parts = pc.split_pattern(column.fill_null(""), ":", max_splits=1)
    strings, codes = _factorize_strings(pc.list_flatten(parts))
    has_clock = pc.list_value_length(parts).to_numpy() == 2
    last_indices = np.cumsum(1 + has_clock) - 1
    head_index, tail_index = codes[last_indices - has_clock].astype(np.intp), codes[last_indices].astype(np.intp)

    head_fields = pc.extract_regex(strings, _DATE_AND_HOUR_PATTERN)
    is_head, is_bare_date = (np.isin(np.arange(len(strings)), rows) for rows in (head_index, head_index[~has_clock]))
    date_cells = pc.if_else(is_bare_date, strings, pc.if_else(is_head, pc.struct_field(head_fields, "date"), ""))
    dates, date_index = _factorize_strings(pa.chunked_array([date_cells]))
    tail_fields = pc.extract_regex(strings, _MINUTE_PATTERN)
    zones, zone_index = _factorize_strings(pa.chunked_array([pc.struct_field(tail_fields, "zone")]))
    zone_offsets = np.array([parse_offset(zone) for zone in zones.to_pylist()], "timedelta64[us]")
    is_unknown_zone = np.isnat(zone_offsets) & (np.array(zones.to_pylist(), object) != "")

    def parse_field(fields: pa.Array, name: str) -> np.ndarray:
        digits = pc.utf8_lpad(pc.replace_substring(pc.struct_field(fields, name), ",", "."), 1, "0")
        return digits.cast(pa.float64()).to_numpy(zero_copy_only=False)

    seconds = 60 * parse_field(tail_fields, "minute") + parse_field(tail_fields, "second")
    meridiem_index = pc.index_in(pc.utf8_upper(pc.struct_field(tail_fields, "meridiem")), pa.array(["", "A", "P"]))
    meridiem_index = meridiem_index.fill_null(0).to_numpy()
    seconds = np.where(is_unknown_zone[zone_index], np.nan, seconds + 12 * 3600 * (meridiem_index == 2))
    hours = parse_field(head_fields, "hour")
    hours = np.where(hours > 24, np.nan, [hours, hours % 12, hours % 12])  # for each value of `meridiem_index`
    clock_times = (3600e6 * hours).astype("timedelta64[us]")[meridiem_index[tail_index], head_index]
    clock_times += np.round(1e6 * seconds).astype("timedelta64[us]")[tail_index]
    offsets = zone_offsets[zone_index][tail_index]
    clock_times[~has_clock], offsets[~has_clock] = np.timedelta64(0, "us"), _NO_OFFSET
    normalized_dates = list(map(_normalize_date, dates.to_pylist()))
    return normalized_dates, date_index[head_index], clock_times, offsets


def _normalize_date(date: str) -> str:
    """Joins the fields of a date by hyphens, without the weekday: 'Monday, March 4th 2024' becomes 'mar-4-2024'."""
    date = re.sub(r"\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b", "", date.lower())
    date = "-".join(field if field.isdigit() else field[:3] for field in re.findall("[0-9]+|[a-z]+", date))
    if quarter := re.fullmatch(r"(\d{4})-q-([1-4])|q-([1-4])-(\d{4})", date):
        return f"{quarter[1] or quarter[4]}-q-{3 * int(quarter[2] or quarter[3]) - 2}"
    return re.sub(r"^\d{4}-w-\d+$", r"\g<0>-1", date)


def _decode_dates(dates: list[str], date_order: str) -> tuple[np.ndarray, str]:
    """Returns the midnight of each date, and their most common resolution. A date of another resolution is NaT."""
    normalized = pd.Series(dates, dtype=object)
    midnights, resolutions = np.full(len(dates), _NAT), np.full(len(dates), "", object)
    is_pending = normalized.to_numpy() != ""
    for pattern, resolution in (dict.fromkeys(DATE_ORDERS.get(date_order, ()), "day") | _ISO_PATTERNS).items():
        if not is_pending.any():
            break
        indices = np.flatnonzero(is_pending & ((normalized.str.len() == 8) | (pattern != "%Y%m%d")))
        midnights[indices] = pd.to_datetime(normalized[indices], format=pattern, errors="coerce").to_numpy()
        resolutions[indices] = resolution
        is_pending &= np.isnat(midnights)
    valid_resolutions = resolutions[~np.isnat(midnights)].tolist()
    resolution = max(dict.fromkeys(["day", *valid_resolutions]), key=valid_resolutions.count)
    return np.where(resolutions == resolution, midnights, _NAT), resolution
