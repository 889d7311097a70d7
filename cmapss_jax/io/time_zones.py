"""Conversion of wall-clock times to one time axis. Times are datetime64[us] arrays, and offsets timedelta64[us]."""

import dataclasses
import datetime
import re
import zoneinfo
from collections.abc import Mapping

import numpy as np
import pandas as pd

from cmapss_jax.configs.data import TimeFormat
from cmapss_jax.errors import InputError, escape_control_characters

# One zone for each common combination of UTC offset and daylight saving rule. Any other needs `--time_zone`.
_DAYLIGHT_SAVING_ZONES = (
    *("Europe/Berlin", "Europe/London", "Europe/Helsinki", "Asia/Jerusalem", "Africa/Cairo"),
    *("America/New_York", "America/Chicago", "America/Denver", "America/Los_Angeles", "America/Anchorage"),
    *("America/Halifax", "America/Mexico_City", "America/Santiago", "America/Sao_Paulo"),
    *("Australia/Sydney", "Australia/Adelaide", "Pacific/Auckland"),
)
_HOUR_MICROSECONDS = 3_600_000_000


def parse_offset(text: str) -> datetime.timedelta | None:
    """Parses a UTC offset such as Z, UTC, +02 or UTC-08:00. Returns None for any other string."""
    match = re.fullmatch(r"(?i)(?:Z|UTC|GMT)?(?:([-+])([01]?\d):?([0-5]\d)?)?", text)
    if not text or not match:
        return None
    return datetime.timedelta(hours=int(match[2] or 0), minutes=int(match[3] or 0)) * (-1 if match[1] == "-" else 1)


def load_zone(name: str) -> datetime.tzinfo:
    """Returns the time zone for an IANA name or a UTC offset."""
    if (offset := parse_offset(name)) is not None:
        return datetime.timezone(offset)
    try:
        return zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        raise InputError(
            f"--time_zone={escape_control_characters(name)} is not a time zone. Expected an IANA name such as "
            "Europe/Berlin, or an offset such as UTC+01:00."
        ) from None


def infer_zone(wall_times: np.ndarray, offsets: np.ndarray) -> str | None:
    """Returns a zone that has the stated `offsets` at `wall_times`, or None if no offset is stated."""
    has_offset = ~np.isnat(offsets) & ~np.isnat(wall_times)
    if not has_offset.any():
        return None
    wall_times, offsets = wall_times[has_offset], offsets[has_offset]
    if offsets.min() != offsets.max():
        is_first = ~pd.Index(wall_times.astype("datetime64[h]").view(np.int64)).duplicated()
        utc_times = pd.DatetimeIndex((wall_times - offsets)[is_first], tz="UTC")
        for zone in _DAYLIGHT_SAVING_ZONES:
            if (utc_times.tz_convert(zone).tz_localize(None) == wall_times[is_first]).all():
                return zone
    return str(datetime.timezone(offsets.max().item()))


def convert_to_utc(wall_times: np.ndarray, zone: str, unit_index: np.ndarray | None) -> np.ndarray:
    """Converts local times to UTC. In the hour that a clock change repeats, a unit's first row is daylight time."""
    times, time_zone = pd.DatetimeIndex(wall_times), load_zone(zone)
    is_daylight_time = times.tz_localize(time_zone, ambiguous="NaT", nonexistent="shift_forward").isna()
    if unit_index is not None:
        is_daylight_time[is_daylight_time] = ~_is_repeat(wall_times[is_daylight_time], unit_index[is_daylight_time])
    local_times = times.tz_localize(time_zone, ambiguous=is_daylight_time, nonexistent="shift_forward")
    return local_times.tz_convert(None).to_numpy()


def separate_repeated_hours(wall_times: np.ndarray, unit_index: np.ndarray) -> np.ndarray:
    """Makes naive times distinct where a unit repeats the hour at the end of daylight saving time.

    The two passes are compressed into the two halves of that hour, so the axis remains the wall clock of every other
    table. An hour is unchanged if the unit also repeats times in the adjacent hours, as a duplicated export does.
    """
    hours = np.where(np.isnat(wall_times), 0, wall_times.view(np.int64) // _HOUR_MICROSECONDS)
    unique_hours = pd.unique(hours)
    hour_starts = pd.DatetimeIndex(unique_hours.astype("datetime64[h]"))
    is_ambiguous = np.any(
        [
            hour_starts.tz_localize(zone, ambiguous="NaT", nonexistent="shift_forward").isna()
            for zone in _DAYLIGHT_SAVING_ZONES
        ],
        axis=0,
    )
    separated = wall_times.copy()
    nearby_indices = np.flatnonzero(np.isin(hours, unique_hours[is_ambiguous, None] + [-1, 0, 1]))
    for hour in unique_hours[is_ambiguous]:
        indices = nearby_indices[np.abs(hours[nearby_indices] - hour) <= 1]
        units, is_inside = unit_index[indices], hours[indices] == hour
        is_repeat = _is_repeat(wall_times[indices], units)
        is_moved = is_inside & np.isin(units, np.setdiff1d(units[is_repeat & is_inside], units[is_repeat & ~is_inside]))
        midpoints = (wall_times[indices].view(np.int64) + (hour + is_repeat) * _HOUR_MICROSECONDS) // 2
        separated[indices[is_moved]] = midpoints[is_moved].view(wall_times.dtype)
    return separated


def _is_repeat(times: np.ndarray, unit_index: np.ndarray) -> np.ndarray:
    return pd.DataFrame({"unit": unit_index, "time": times}).duplicated().to_numpy()


def reconcile_time_formats(formats: Mapping[str, TimeFormat], time_zone: str | None = None) -> dict[str, TimeFormat]:
    """Places all tables on the time axis of the first, whose format is unchanged.

    The axis is UTC if the first table has a zone, and otherwise the wall clock. A date without a time of day denotes
    the local day of the table that has a zone.

    Args:
        formats: The format of each table, by the table's name. The first is that of the readings.
        time_zone: The zone that the user specified for naive times.

    Returns:
        The formats with which to parse the tables, by name.

    Raises:
        InputError: If one table has a zone, and another has times of day without one.
    """
    reconciled = dict(formats)
    (first_source, first), *later_formats = formats.items()
    for source, other in later_formats:
        if not (first.is_dated and other.is_dated) or bool(first.zone) == bool(other.zone):
            continue
        naive, naive_source, zoned_source = (
            (other, source, first_source) if first.zone else (first, first_source, source)
        )
        if naive.resolution == "instant" and not time_zone:
            raise InputError(
                f"The times of {zoned_source} have a time zone, and those of {naive_source} have none. Specify the "
                "zone of the latter, as in --time_zone=UTC or --time_zone=America/Chicago."
            )
        reconciled[source] = dataclasses.replace(other, zone=first.zone and (time_zone or first.zone))
    return reconciled
