"""Inference of a time column's format, and parsing of its values as ages or as days since the Unix epoch."""

import dataclasses
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from cmapss_jax.configs.data import TimeFormat
from cmapss_jax.errors import InputError, escape_control_characters, format_names
from cmapss_jax.io import parsing, time_zones
from cmapss_jax.io.date_cells import DATE_ORDERS, NUMERIC_FORMATS, WallTimes, decode_clock_times, decode_times
from cmapss_jax.io.raw_table import RawTable, cache_by_table

_SECONDS_PER_DAY = 86_400
_DATE_HEADER = "date|datum|timestamp|ed(on|at)$"  # as in failed_on
_INSTANT_HEADER = f"{_DATE_HEADER}|stamp|^(unix|epoch|time|ts$)|(event|failure|start|end)time"
# For each format of a numeric column: the header that proposes it, and its range of values from 1990 (or 1800) to 2100.
_NUMERIC_CANDIDATES = {
    "%Y%m%d": (f"{_INSTANT_HEADER}|day", 1800e4, 2100e4),
    "%Y%m%d%H": (_INSTANT_HEADER, 1990e6, 2030e6),  # later years would overlap Unix seconds of the 2030s
    "%Y%m%d%H%M": (_INSTANT_HEADER, 1990e8, 2100e8),
    "%Y%m%d%H%M%S": (_INSTANT_HEADER, 1990e10, 2100e10),
    "unix_s": (_INSTANT_HEADER, 6.3e8, 4.1e9),
    "unix_ms": (_INSTANT_HEADER, 6.3e11, 4.1e12),
    "unix_us": (_INSTANT_HEADER, 6.3e14, 4.1e15),
    "unix_ns": (_INSTANT_HEADER, 6.3e17, 4.1e18),
    "spreadsheet": (_DATE_HEADER, 32_874, 73_051),
    "%Y%m": ("date|month|period", 1800e2, 2100e2),
    "%Y": ("date|year$", 1800, 2100),
}
_MONTH_COUNTS = {"month": 1, "quarter": 3, "year": 12}
_DAY_COUNTS = {"instant": 0, "day": 1, "week": 7}


class AmbiguousDateError(InputError):
    """All dates of a column are valid in two orders of day, month and year."""

    cells: pa.ChunkedArray  # the column, which other tables' dates may disambiguate


def has_dates(table: RawTable, column_index: int) -> bool:
    """Returns whether a column contains dates, as strings or numbers. A year is a number unless it is the time."""
    is_date_type = parsing.infer_column_type(table, column_index) == "dates"
    return is_date_type or _infer_numeric_format(table, column_index, None) not in (None, "%Y")


def has_clock_times(table: RawTable, column_index: int) -> bool:
    """Returns whether a column contains times of day without dates."""
    cells = parsing.sample_cells(table, column_index)
    return bool(cells) and all(re.match(r"\d{1,2}:\d\d", cell) for cell in cells)


def infer_time_format(
    table: RawTable,
    column_index: int,
    date_format: str | None = None,
    date_order: str | None = None,
    time_zone: str | None = None,
    known: TimeFormat | None = None,
    clock_index: int | None = None,
    expected_range: tuple[float, float] | None = None,
) -> TimeFormat:
    """Resolves the format of a time column. Cells that are not times are left for `parse_times` to report.

    Args:
        table: The table.
        column_index: The column of ages or dates.
        date_format: The format that the user specified. A table whose dates are all written otherwise is inferred.
        date_order: The order of day, month and year that the user specified.
        time_zone: The zone of naive times that the user specified.
        known: The format of the run or of the user's other tables, which decides between formats that fit.
        clock_index: The column of the time of day, if it is separate.
        expected_range: The first and last day of the user's other tables, which locates a two-digit year.

    Returns:
        The format, resolution and zone.
    """
    name = _select_format(table, column_index, date_format, date_order, known.format if known else None, expected_range)
    if name == "number":
        return TimeFormat()
    decoded = _decode_timestamps(table, column_index, name, clock_index)
    if time_zone:
        time_zones.load_zone(time_zone)
    zone = time_zone or time_zones.infer_zone(decoded.times, decoded.offsets)
    return TimeFormat(name, "instant" if _has_time_of_day(decoded.times) else decoded.resolution, zone)


def infer_pooled_format(source: str, columns: Sequence[pa.ChunkedArray], known: TimeFormat | None) -> TimeFormat | None:
    """Returns the format of several tables' text dates as one column, or None if their orders contradict each other."""
    cells = pa.chunked_array([column.cast(pa.string()).unique() for column in columns])
    try:
        return infer_time_format(RawTable(source, ["date"], [cells], np.arange(len(cells))), 0, known=known)
    except AmbiguousDateError:
        raise
    except InputError:
        return None


def get_date_order(time_format: TimeFormat | None) -> str | None:
    """Returns the value of `--date_order` that `time_format` implies, if any."""
    return time_format.format if time_format and time_format.format in DATE_ORDERS else None


def parse_times(
    table: RawTable,
    column_index: int,
    row_indices: np.ndarray,
    time_format: TimeFormat,
    unit_index: np.ndarray | None = None,
    clock_index: int | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Parses a time column as intervals.

    Args:
        table: The table.
        column_index: The column of ages or dates.
        row_indices: Rows to parse.
        time_format: The result of `infer_time_format`. Times are UTC if it has a zone, and otherwise as written.
        unit_index: The unit of each of these rows, which separates the two passes of an hour that a clock repeats.
        clock_index: The column of the time of day, if it is separate.

    Returns:
        The start and the exclusive end of each time, as ages or days since 1970, each of shape [len(row_indices)].
        They are equal for an age or an instant, and NaN for an empty cell.
    """
    if not time_format.is_dated:
        remedy = "Write ages as plain numbers, or specify --date_format."
        ages = parsing.parse_numbers(table, column_index, row_indices, remedy)
        return ages, ages
    decoded = _decode_timestamps(table, column_index, time_format.format, clock_index)
    starts, offsets = decoded.times[row_indices], decoded.offsets[row_indices]
    _validate_dates(table, column_index, row_indices[np.isnat(starts)], time_format, clock_index)
    resolution = time_format.resolution
    if clock_index is not None and _has_time_of_day(starts):
        resolution = "instant"

    def count_epoch_days(wall_times: np.ndarray) -> np.ndarray:
        times = wall_times
        if time_format.zone:
            times, is_naive = wall_times - offsets, np.isnat(offsets)
            naive_units = None if unit_index is None else unit_index[is_naive]
            times[is_naive] = time_zones.convert_to_utc(wall_times[is_naive], time_format.zone, naive_units)
        elif resolution == "instant" and unit_index is not None:
            times = time_zones.separate_repeated_hours(wall_times, unit_index)
        return (times - np.datetime64(0, "us")) / np.timedelta64(1, "D")

    start_days = count_epoch_days(starts)
    if resolution == "instant":
        return start_days, start_days
    if resolution in _MONTH_COUNTS:
        ends = starts.astype("datetime64[M]") + np.timedelta64(_MONTH_COUNTS[resolution], "M")
        return start_days, count_epoch_days(ends.astype(starts.dtype))
    return start_days, count_epoch_days(starts + np.timedelta64(_DAY_COUNTS[resolution], "D"))


def parse_time_option(name: str, text: str, time_format: TimeFormat) -> tuple[float, float]:
    """Returns the interval that the option `name` denotes, in days since 1970 on the axis of `time_format`."""
    source = f"--{name}={escape_control_characters(text)}"
    table = RawTable(source, ["date"], [pa.chunked_array([[str(text)]])], np.ones(1, int))
    try:
        option_format = infer_time_format(table, 0, known=time_format)
        is_instant = ":" in str(text) and time_format.resolution == "instant"
        resolution = "instant" if is_instant else option_format.resolution
        option_format = TimeFormat(option_format.format, resolution, time_format.zone)
        starts, ends = parse_times(table, 0, np.arange(1), option_format)
        if option_format.is_dated and not np.isnan(starts[0]):
            return float(starts[0]), float(ends[0])
    except InputError:
        pass  # its message locates a cell of a table
    raise InputError(f"{source} is not a date, or is ambiguous. Use ISO 8601, as in 2024-01-31.")


def convert_to_datetimes(days: np.ndarray) -> np.ndarray:
    """Converts days since 1970 to datetime64, rounded to the second."""
    return np.round(days * _SECONDS_PER_DAY).astype("datetime64[s]")


def add_days(dates: np.ndarray | np.datetime64, days: np.ndarray | float) -> np.ndarray:
    """Returns the datetimes that are `days` after `dates`, rounded to the second. NaN and infinity give NaT."""
    seconds = np.where(np.isinf(days), np.nan, np.round(_SECONDS_PER_DAY * days))
    return dates.astype("datetime64[s]") + seconds.astype("timedelta64[s]")


def convert_to_days(dates: np.ndarray | np.datetime64) -> np.ndarray:
    """Converts datetimes to days since 1970."""
    return np.asarray(dates, "datetime64[s]").astype(float) / _SECONDS_PER_DAY


def format_datetime(days: float) -> str:
    """Formats days since 1970 for a message."""
    return str(convert_to_datetimes(np.asarray(days))).replace("T", " ").removesuffix(" 00:00:00")


def _has_time_of_day(times: np.ndarray) -> bool:
    return bool(np.any(times.view(np.int64) % (_SECONDS_PER_DAY * 10**6), where=~np.isnat(times)))


def _decode_timestamps(table: RawTable, column_index: int, name: str, clock_index: int | None) -> WallTimes:
    decoded = decode_times(table, column_index, name)
    if clock_index is None:
        return decoded
    clock_times, offsets = decode_clock_times(table, clock_index)
    offsets = np.where(np.isnat(offsets), decoded.offsets, offsets)
    return dataclasses.replace(decoded, times=decoded.times + clock_times, offsets=offsets)


def _validate_dates(
    table: RawTable, column_index: int, unparsed_indices: np.ndarray, time_format: TimeFormat, clock_index: int | None
) -> None:
    """Raises `InputError` unless the rows that have no time are empty."""
    if not len(unparsed_indices):
        return
    invalid_indices = unparsed_indices[~parsing.parse_categories(table, column_index, unparsed_indices).isna()]
    if not len(invalid_indices):
        return
    row_index = int(invalid_indices[0])
    problem = f"a date in the format {time_format.format}. Use ISO 8601, as in 2024-01-31, or specify --date_format"
    if clock_index is not None and np.isnat(decode_clock_times(table, clock_index)[0][row_index]):
        column_index, problem = clock_index, "a time of day. Write it as in 14:30:00"
    cell = format_names([table.columns[column_index][row_index].as_py()])
    raise InputError(f"{table.format_location(row_index, column_index)}: '{cell}' is not {problem}.")


def _count_valid(table: RawTable, column_index: int, name: str) -> int:
    return int((~np.isnat(decode_times(table, column_index, name).times)).sum())


def _select_format(
    table: RawTable,
    column_index: int,
    date_format: str | None,
    date_order: str | None,
    knoption_format: str | None,
    expected_range: tuple[float, float] | None,
) -> str:
    if pa.types.is_timestamp(table.columns[column_index].type):
        return "ISO8601"
    if date_format not in (None, "number") and _count_valid(table, column_index, date_format):
        return date_format
    if parsing.infer_column_type(table, column_index) == "dates":
        return _select_date_order(table, column_index, date_order, knoption_format, expected_range)
    if date_format == "number":
        return date_format
    name = _infer_numeric_format(table, column_index, knoption_format) or date_format
    if not name and knoption_format and parsing.infer_column_type(table, column_index) != "numbers":
        return knoption_format
    return name or "number"


@cache_by_table
def _infer_numeric_format(table: RawTable, column_index: int, knoption_format: str | None) -> str | None:
    """Returns the date format of a numeric column, if its header or `knoption_format` proposes one that fits."""
    stem = parsing.get_name_stem(table.header[column_index])
    names = [
        name for name, (header, *_) in _NUMERIC_CANDIDATES.items() if name == knoption_format or re.search(header, stem)
    ]
    if not names or parsing.infer_column_type(table, column_index) != "numbers":
        return None
    cells = pd.Series(parsing.sample_cells(table, column_index), dtype="string")
    values = pd.to_numeric(cells.str.replace(",", "."), errors="coerce").dropna()
    for name in names:
        _, low, high = _NUMERIC_CANDIDATES[name]
        if not len(values) or not values.between(low, high).all():
            continue
        if name in NUMERIC_FORMATS:
            return name
        digits = values.astype("int64").astype("string")
        if (values % 1 == 0).all() and pd.to_datetime(digits, format=name, errors="coerce").notna().all():
            return name
    return None


def _select_date_order(
    table: RawTable,
    column_index: int,
    date_order: str | None,
    knoption_format: str | None,
    expected_range: tuple[float, float] | None,
) -> str:
    """Returns the order under which the most cells are dates, or "ISO8601" if the order changes nothing."""
    iso_count = _count_valid(table, column_index, "ISO8601")
    if iso_count == len(table.line_numbers) - table.columns[column_index].null_count:
        return "ISO8601"
    counts = {order: _count_valid(table, column_index, order) for order in DATE_ORDERS}
    if max(counts.values()) == iso_count:
        return "ISO8601"
    if date_order and counts[date_order] > iso_count:
        return date_order
    times = {order: decode_times(table, column_index, order).times for order in DATE_ORDERS}
    # One mistyped day, as in 31/02/24, is a valid year, so the year-last orders compete only with each other.
    year_last_count = max(counts["day_first"], counts["month_first"], counts["year_first"] // 2 + 1)
    orders = [order for order in DATE_ORDERS if counts[order] >= year_last_count]
    if knoption_format in orders:
        return knoption_format
    if orders[:2] == ["day_first", "month_first"] and np.array_equal(
        times[orders[0]], times[orders[1]], equal_nan=True
    ):
        del orders[1]
    if orders[1:] == ["year_first"]:
        orders = _select_year_position(times, orders[0], expected_range)
    _validate_single_order(table, column_index, times, orders)
    return orders[0]


def _select_year_position(
    times: dict[str, np.ndarray], year_last: str, expected_range: tuple[float, float] | None
) -> list[str]:
    """Returns the plausible orders for dates such as 23/01/24, whose two-digit year may be first or last.

    A wrong order exchanges days and years. It therefore misses `expected_range`, reverses the sequence of the rows more
    often, and usually spans more time. If the range does not decide, the year is first only if both other tests agree.
    """
    if expected_range:
        first, last = convert_to_datetimes(np.array(expected_range)) + np.array([-1, 1], "timedelta64[D]")
        counts = {
            order: ((times[order] >= first) & (times[order] <= last)).sum() for order in (year_last, "year_first")
        }
        if len(set(counts.values())) > 1 and 2 * max(counts.values()) > (~np.isnat(times[year_last])).sum():
            return [max(counts, key=counts.__getitem__)]
    reversal_counts, spans = [], []
    for order in (year_last, "year_first"):
        ticks = times[order][~np.isnat(times[order])].view(np.int64)
        reversal_counts.append(1 + min((np.diff(ticks) < 0).sum(), (np.diff(ticks) > 0).sum()))
        spans.append(np.ptp(ticks))
    if 2 * reversal_counts[0] < reversal_counts[1]:
        return [year_last]
    vote_count = int(2 * reversal_counts[1] < reversal_counts[0]) + int(spans[1] < spans[0])
    return [[year_last], [year_last, "year_first"], ["year_first"]][vote_count]


def _validate_single_order(table: RawTable, column_index: int, times: dict[str, np.ndarray], orders: list[str]) -> None:
    """Raises `InputError` if several `orders` fit, or if some cells are day-first and others month-first."""
    location, column = table.format_location(None, column_index), table.columns[column_index]
    is_valid = {order: ~np.isnat(values) for order, values in times.items()}
    is_day_first, is_month_first = (
        is_valid[order] & ~is_valid[other]
        for order, other in (("day_first", "month_first"), ("month_first", "day_first"))
    )
    if orders != ["year_first"] and is_day_first.any() and is_month_first.any():
        day_first, month_first = (
            format_names([column[int(np.flatnonzero(mask)[-1])].as_py()]) for mask in (is_day_first, is_month_first)
        )
        raise InputError(
            f"{location}: {day_first} has the day first, and {month_first} the month. Use ISO 8601, as in 2024-01-31."
        )
    if len(orders) > 1:
        row_index = int((is_valid[orders[0]] & (times[orders[0]] != times[orders[1]])).argmax())
        options = " or ".join(f"--date_order={order}" for order in orders)
        example = format_names([column[row_index].as_py()])
        error = AmbiguousDateError(f"{location}: {example} and all other dates are ambiguous. Pass {options}.")
        error.cells = column
        raise error
