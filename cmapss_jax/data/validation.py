"""Checks of a loaded fleet, and log messages that report how its table was interpreted."""

import math
from collections.abc import Mapping

import numpy as np
import pandas as pd

from cmapss_jax.data.clock import Timeline, find_unit_indices
from cmapss_jax.data.fleet import Fleet
from cmapss_jax.data.records import Records
from cmapss_jax.data.schema import ReadRequest, RequiredColumns, TableSchema, format_table_schema
from cmapss_jax.errors import InputError, escape_control_characters, format_names, logger
from cmapss_jax.io.dates import format_datetime
from cmapss_jax.io.parsing import normalize_name

_NEGLIGIBLE_FRACTION = 0.1  # of the rows, of a life, of an age, or of the time at risk
_SENTINEL_DAYS = (-25_569, -25_567, -1, 0)  # day 0 or 1 of spreadsheets, and of Unix time in any zone
_MIN_DATE_GAP_DAYS = 3652
_MIN_CALENDAR_NUMBER = 1900
_MAX_COINCIDENCE_COUNT = 2


def log_schemas(records: Records, fleet: Fleet, schemas: Mapping[str, TableSchema]) -> None:
    """Logs the schema of each table, followed by any assumptions and missing values."""
    columns, source = records.columns, fleet.source
    for name, schema in schemas.items():
        if schema.columns:  # the columns of an N-CMAPSS file have fixed roles
            logger.info(f"{source if name == 'data' else f'--{name}'}: {format_table_schema(schema)}.")
    if fleet.is_life_table:
        logger.info(f"{source} is a life table of {len(fleet.units):,} units.")
    elif not columns.unit and len(records.table_names) == 1:
        logger.warning(f"{source} has no unit column, and is read as one unit. If it has one, add --unit_column.")
    if not columns.cycle:
        logger.warning(f"{source}: no cycle column was found, so each unit's rows are numbered as cycles from 1.")
    if not fleet.has_known_origin.all():
        logger.info(
            f"{source}: {(~fleet.has_known_origin).sum():,} lives started at an unknown date, so their ages count from "
            "their first rows. --replacements can supply the dates."
        )
    if missing_count := sum(np.count_nonzero(np.isnan(column)) for column in (*fleet.sensors.T, *fleet.settings.T)):
        logger.warning(f"{source}: {missing_count:,} readings are missing. They are imputed, never from later cycles.")


def log_excluded_columns(source: str, excluded_columns: dict[str, str]) -> None:
    """Logs one warning per exclusion reason."""
    for reason in dict.fromkeys(excluded_columns.values()):
        names = [name for name, column_reason in excluded_columns.items() if column_reason == reason]
        predicate = "is not an input" if len(names) == 1 else "are not inputs. For each"
        logger.warning(f"{source}: {format_names(names, 24)} {predicate}: {reason}.")


def validate_has_sensors(fleet: Fleet, excluded_columns: dict[str, str]) -> None:
    """Raises `InputError`, with the first exclusion reasons, if the fleet has readings but no sensors."""
    if not fleet.sensor_names and not fleet.is_life_table:
        reasons = "".join(
            f" '{escape_control_characters(name)}' is excluded: {reason}."
            for name, reason in list(excluded_columns.items())[:4]
        )
        remedy = "Add measured sensors." if reasons else "Add some, or list them with --sensor_columns."
        if not reasons and not fleet.has_outcomes:
            remedy += " If each row is a lifetime, add a column of statuses, or --run_to_failure if all units failed."
        raise InputError(f"{fleet.source} has no columns of sensor readings.{reasons} {remedy}")


def validate_date_range(records: Records, events: pd.DataFrame, max_silence: float | None) -> None:
    """Raises `InputError` for a few dates that are separated from all others by more than those span, like 1970-01-01.

    Installations may be old, so a replacement counts only if it has the date that a missing value becomes. A
    `max_silence` that covers the gap confirms the dates.
    """
    if not records.is_dated:
        return
    is_checked = (events["kind"] == "failures") | np.isin(np.floor(events["time"]), _SENTINEL_DAYS)
    events = events[is_checked & (events["time"] <= records.times.max())]  # the clock excludes later events
    times = np.append(records.times, events["time"])
    if np.ptp(times) <= _MIN_DATE_GAP_DAYS:
        return
    tail_count = min(math.ceil(_NEGLIGIBLE_FRACTION * len(times)), (len(times) - 1) // 2)
    ordered = np.sort(times)
    gaps = np.diff(ordered)
    gaps[tail_count : len(gaps) - tail_count] = 0
    index = int(gaps.argmax())
    is_early = index < tail_count
    inlier_times = ordered[index + 1 :] if is_early else ordered[: index + 1]
    if gaps[index] <= max(np.ptp(ordered[tail_count : len(times) - tail_count]), _MIN_DATE_GAP_DAYS, max_silence or 0):
        return
    # Units that have records on only one side of the gap, as from an earlier test campaign, are no contradiction.
    unit_index = np.append(records.unit_index, find_unit_indices(events["id"], records))
    is_outlier = (times <= ordered[index]) == is_early
    is_outlier &= np.isin(unit_index, unit_index[~is_outlier]) & (unit_index >= 0)
    if not is_outlier.any():
        return
    row = int(is_outlier.argmax())
    if row < len(records.rows):
        location = records.format_location(row)
    else:
        location = "{source}, row {line}".format(**events.iloc[row - len(records.rows)])
    raise InputError(
        f"{location}: the date {format_datetime(times[row])} is {gaps[index] / 365.25:.0f} years or more from the "
        f"other records, which run from {format_datetime(inlier_times[0])} to {format_datetime(inlier_times[-1])}. "
        f"Correct or delete it, or if it is right, add --max_silence={math.ceil(gaps[index])}."
    )


def validate_lives(fleet: Fleet, records: Records, timeline: Timeline, request: ReadRequest) -> None:
    """Raises `InputError` if the lives in `fleet` contradict `records`, whose rows must be those of `fleet`."""
    _validate_restarts(fleet, records, timeline)
    if not (request.required or records.is_life_table):  # a forecast may be of a few recent rows, without outcomes
        _validate_histories(fleet, records)
        _validate_ages(fleet, records, request)
    if request.has_failure_table and not request.required:
        _validate_follow_up(fleet, records, timeline)


def _validate_restarts(fleet: Fleet, records: Records, timeline: Timeline) -> None:
    """Rejects a table of failures if the records of most failed units end a few rows after their last failure."""
    if records.code_column or not (timeline.events["kind"] == "failures").any():
        return
    machine_index = records.unit_index[fleet.first_rows]
    is_last_life = np.append(np.diff(machine_index) != 0, True)
    follows_failure = np.append(False, (fleet.event_observed & ~is_last_life)[:-1])
    is_short = fleet.lengths <= _NEGLIGIBLE_FRACTION * np.roll(fleet.lengths, 1)
    # A unit that was repaired just before the clock has a short life too, but it is still reporting.
    has_stopped = timeline.silences[machine_index] > (timeline.max_gap or 0) if timeline.clock else True
    has_stopped &= ~timeline.is_retired[machine_index] & ~np.isnan(fleet.sensors[fleet.last_rows]).all(axis=1)
    is_remainder = follows_failure & is_short & is_last_life & has_stopped & ~fleet.event_observed
    failed_count = len(np.unique(machine_index[fleet.event_observed]))
    if is_remainder.sum() > max(failed_count / 2, _MAX_COINCIDENCE_COUNT):
        index = is_remainder.argmax()
        row = fleet.first_rows[index]
        raise InputError(
            f"{records.format_location(row)}: {records.format_unit(row)}'s record ends {fleet.lengths[index]} rows "
            f"after its time in --failures, as for {is_remainder.sum()} of {failed_count} failed units, so those rows "
            "would be new lives. If the tables' times differ, specify --time_zone or --event_time_column. If the rows "
            "were recorded after the failures, pass the table of failures as --retirements too."
        )


def _validate_histories(fleet: Fleet, records: Records) -> None:
    """Rejects one row for each unit, unless it was read as a life table."""
    if len(fleet.cycles) == len(records.units) > 1:
        raise InputError(
            f"{fleet.source} has one row for each unit. If it has several readings for each, specify --unit_column "
            "and --cycle_column. If it is a life table, it needs each unit's age at failure or censoring as a number "
            "(--cycle_column) and its status (--failed_column), in place of dates, an RUL column or --failures."
        )


def _validate_ages(fleet: Fleet, records: Records, request: ReadRequest) -> None:
    """Rejects ages that are calendar positions, such as years or a spreadsheet's day numbers."""
    if records.is_dated or request.segmentation.date_format or "life_of" in records.rows:
        return
    first_age = records.times.min()
    max_span = (fleet.cycles[fleet.last_rows] - fleet.cycles[fleet.first_rows]).max()
    if first_age > max(_MIN_CALENDAR_NUMBER, max_span / _NEGLIGIBLE_FRACTION, np.ptp(records.times)):
        date_format = "%Y" if first_age < 3000 else "spreadsheet" if first_age < 1e5 else "unix_s"
        raise InputError(
            f"{records.format_location(int(records.times.argmin()))}: "
            f"'{escape_control_characters(records.columns.cycle)}' starts at {first_age:.10g}, but no life is observed "
            f"for more than {max_span:g}. If it is a calendar time, specify its format, as in "
            f"--date_format={date_format}. If it is an age, add --date_format=number."
        )


def _validate_follow_up(fleet: Fleet, records: Records, timeline: Timeline) -> None:
    """Rejects failures that count long after the last reading while survivors do not, which shortens every forecast."""
    machine_index = records.unit_index[fleet.first_rows]
    is_open = ~fleet.event_observed & (fleet.censoring_offset == 0) & ~timeline.is_retired[machine_index]
    is_open &= records.rows["replacement_time"].isna().to_numpy()[fleet.last_rows]
    if timeline.clock:
        is_open &= ~timeline.is_in_service[machine_index]
    if not fleet.event_observed.any() or not is_open.any():
        return
    mean_delay = np.nanmean(fleet.life_left)
    if is_open.sum() * mean_delay > _NEGLIGIBLE_FRACTION * (fleet.durations - fleet.cycles[fleet.first_rows]).sum():
        row = fleet.last_rows[np.nanargmax(fleet.life_left)]
        raise InputError(
            f"{records.format_location(row)}: {records.format_unit(row)} failed {np.nanmax(fleet.life_left):.3g} after "
            f"this last reading, and failures do so by {mean_delay:.3g} on average, but {is_open.sum():,} surviving "
            "units are known to have run only until theirs. List when each was last known to run in --retirements"
            f"{', which may omit the units that ran until --as_of' * bool(timeline.clock)}."
        )


def validate_time_unit(
    fleet: Fleet, records: Records, required: RequiredColumns, cycle_column: str | None, date_format: str | None
) -> None:
    """Raises `InputError` if ages appear to use another time unit than in training, unless an option confirms them."""
    # Repeating the `cycle_column` of training, as a shared flag file does, confirms nothing about ages.
    names_other_column = cycle_column not in (None, required.schema.cycle)
    is_confirmed = cycle_column if records.is_dated else names_other_column or date_format == "number"
    if not is_confirmed and (mismatch := _describe_time_unit_mismatch(fleet, records, required)):
        raise InputError(
            f"{fleet.source}: {mismatch}. Convert it to the same time unit, or if it is the same, confirm that with "
            f"{'--cycle_column' if records.is_dated else '--date_format=number'}."
        )


def _describe_time_unit_mismatch(fleet: Fleet, records: Records, required: RequiredColumns) -> str | None:
    schema = required.schema
    if (
        not (schema.sensors or schema.is_life_table)
        or not records.columns.cycle
        or (records.is_dated and schema.is_dated)
    ):
        return None
    name = escape_control_characters(records.columns.cycle)
    trained_name = escape_control_characters(schema.cycle or "count of rows")
    if records.is_dated:
        return f"'{name}' contains dates, which give ages in days, but the run's '{trained_name}' contained ages"

    ages = fleet.cycles[fleet.last_rows]
    median_age, max_age = np.median(ages), schema.max_observed_age or np.inf
    if not required.cycle_step or fleet.lengths.max() == 1:
        if median_age > 3 * max_age:
            return f"'{name}' has median {median_age:.3g}, but the run's '{trained_name}' never exceeded {max_age:.3g}"
        return None

    step_ratio = fleet.cycle_step / required.cycle_step
    stems = {"cycle" if "cycle" in stem else stem for stem in map(normalize_name, (name, trained_name))}
    is_renamed = len(stems) > 1 and not 1 / 3 < step_ratio < 3
    # A different sampling rate also changes the step, but leaves the ages in the range of the training data.
    is_scaled_up = step_ratio > 1.5 and median_age > max_age
    is_scaled_down = (
        step_ratio < 1 / 3 and schema.max_observed_age is not None and ages.max() < 2 * step_ratio * max_age
    )
    if is_renamed or is_scaled_up or is_scaled_down:
        return (
            f"'{name}' increases by {fleet.cycle_step:.3g} per row, but the run's '{trained_name}' increased by "
            f"{required.cycle_step:.3g}"
        )
    return None
