"""The clock of dated records, and each machine's observation window.

The clock is `as_of`, or by default the latest reading. Rows and events after it are ignored. A machine is observed
until the clock, until its retirement, or until its last row or event if it has stopped reporting. Records by age have
no common clock, so there only a retirement or a stop time extends a window past the last row.
"""

import dataclasses
import math

import numpy as np
import pandas as pd

from cmapss_jax.configs.data import TimeFormat
from cmapss_jax.data.fleet import Fleet
from cmapss_jax.data.records import Records
from cmapss_jax.data.schema import ReadRequest
from cmapss_jax.data.service_dates import AGE_HEADER
from cmapss_jax.errors import InputError, escape_control_characters, format_names, logger
from cmapss_jax.io.dates import convert_to_datetimes, format_datetime, parse_time_option
from cmapss_jax.io.parsing import normalize_id

TIME_DECIMALS = 10  # differences of dates have rounding error
_GAP_QUANTILE = 0.99
_MIN_SILENCE_DAYS = 30  # the default `max_silence` is the larger of this and `_SILENCE_GAP_COUNT * max_gap`
_SILENCE_GAP_COUNT = 3
_MAX_MISTYPED_ROW_COUNT = 3


@dataclasses.dataclass(frozen=True)
class Clock:
    """The present, as the interval [start, end) in days since 1970. For an instant, `end` equals `start`."""

    start: float
    end: float
    is_specified: bool

    def includes(self, times: np.ndarray) -> np.ndarray:
        """Returns True where a time is not after the clock."""
        return (times < self.end) | (times <= self.start)


@dataclasses.dataclass(frozen=True)
class Timeline:
    """The events up to the clock, and the observation windows. Arrays have shape [machine_count].

    Attributes:
        clock: None for records by age.
        events: Failures and replacements, with the columns of `read_events` and the machine index `unit`.
        max_gap: The 99th percentile of the time between a machine's consecutive rows in training, if known.
        start_times: Start of each window.
        end_times: End of each window.
        silences: Time from the machine's last row or event to the clock.
        is_retired: Whether the table of retirements ends the window.
        is_in_service: False if the machine is retired or has stopped reporting.
        has_later_event: Whether an event was ignored because it follows the default clock or, by age, the last row.
    """

    clock: Clock | None
    events: pd.DataFrame
    max_gap: float | None
    start_times: np.ndarray
    end_times: np.ndarray
    silences: np.ndarray
    is_retired: np.ndarray
    is_in_service: np.ndarray
    has_later_event: np.ndarray


def find_unit_indices(ids: pd.Series | np.ndarray, records: Records) -> np.ndarray:
    """Returns the index of each normalized id in `records.units`, or -1."""
    return pd.Index([normalize_id(unit) for unit in records.units]).get_indexer(ids)


def get_row_ends(records: Records) -> np.ndarray:
    """Returns each row's stop time in (start, stop] format, and otherwise its time, shape [row_count]."""
    return (
        np.fmax(records.times, records.rows["period_end"].to_numpy()) if "period_end" in records.rows else records.times
    )


def is_truncated(records: Records) -> np.ndarray:
    """Returns True for the rows of the machines that have later rows, which `as_of` excluded, shape [row_count]."""
    return np.asarray(records.rows.get("is_truncated", np.zeros(len(records.rows), bool)))


def parse_as_of(records: Records, as_of: str | None) -> Clock | None:
    """Returns the clock that `as_of` specifies, if any."""
    if as_of is None or records.columns.cycle == AGE_HEADER:  # those ages already end at `as_of`
        return None
    if not records.is_dated:
        raise InputError(
            f"--as_of requires dates, but {records.source} has ages. Omit it, or name the dates with --cycle_column."
        )
    clock = Clock(*parse_time_option("as_of", as_of, records.schema.time_format or TimeFormat()), is_specified=True)
    if not clock.includes(records.times).any():
        raise InputError(
            f"--as_of={escape_control_characters(as_of)} precedes the first row of {records.source}, which is dated "
            f"{format_datetime(records.times.min())}."
        )
    return clock


def cut_records(records: Records, events: pd.DataFrame, clock: Clock | None) -> tuple[Records, pd.DataFrame]:
    """Drops the rows and events that follow a specified `clock` or their machine's retirement."""
    is_later = np.zeros(len(records.rows), bool)
    if clock:
        is_later, is_known = ~clock.includes(records.times), clock.includes(events["time"].to_numpy())
        if is_later.any() or not is_known.all():
            logger.info(f"{records.source}: {is_later.sum():,} rows and {(~is_known).sum():,} events follow --as_of.")
        events = events[is_known]
        if "period_end" in records.rows:
            is_open = ~clock.includes(get_row_ends(records))
            rows = records.rows.copy()
            rows.loc[is_open, "period_end"] = np.maximum(clock.start, records.times[is_open])
            rows.loc[is_open, rows.columns.intersection(["failed"])] = 0
            records = dataclasses.replace(records, rows=rows)
    if is_later.any():
        records = records.assign_columns(is_truncated=np.isin(records.unit_index, records.unit_index[is_later]))
        records = records.exclude_rows(is_later, "after --as_of")

    retirements = events[events["kind"] == "retirements"].sort_values("time").drop_duplicates("id", keep="last")
    if len(retirements):
        # The upper bound of the times that do not follow each retirement.
        limits = np.maximum(retirements["time"], np.nextafter(retirements["time_end"], -np.inf))
        limits = pd.Series(limits.to_numpy(), retirements["id"])
        events = events[~(events["time"] > events["id"].map(limits))]
        is_retired = records.times > limits.reindex(map(normalize_id, records.units)).to_numpy()[records.unit_index]
        if is_retired.all():
            raise InputError(f"Every row of {records.source} follows its unit's time in --retirements.")
        if is_retired.any():
            logger.warning(
                f"{records.source}: {is_retired.sum():,} rows follow their unit's retirement, and are excluded. "
                f"The first is {records.format_location(int(is_retired.argmax()))}."
            )
            records = records.exclude_rows(is_retired, "after a retirement")
    return (_remove_unused_levels(records) if len(records.rows) < len(is_later) else records), events


def _remove_unused_levels(records: Records) -> Records:
    """Removes the units and the category levels that no row has."""

    def remove_unused(frame: pd.DataFrame) -> pd.DataFrame:
        columns = frame.select_dtypes("category").items()
        return frame.assign(**{str(name): column.cat.remove_unused_categories() for name, column in columns})

    used_indices, unit_index = np.unique(records.unit_index, return_inverse=True)
    return dataclasses.replace(
        records.assign_columns(unit=unit_index),
        units=records.units[used_indices],
        settings=remove_unused(records.settings),
        categories=remove_unused(records.categories),
    )


def build_timeline(
    records: Records, events: pd.DataFrame, clock: Clock | None, request: ReadRequest, has_retirements: bool
) -> Timeline:
    """Computes each machine's observation window.

    Args:
        records: The result of `cut_records`, with one row per machine and time, or the entries of an event log.
        events: The result of `cut_records`.
        clock: The specified clock, if any.
        request: The options of this read. For an event log, its `period` is resolved.
        has_retirements: Whether retirements are tabulated, in which case every other machine is in service.

    Returns:
        The timeline. With a specified clock and a run, a machine's window does not depend on the other machines.
    """
    machine_count, is_log = len(records.units), bool(records.code_column)
    trained_step = request.required.cycle_step if request.required else None
    step = (request.segmentation.period if is_log else trained_step) or records.time_step
    last_times = _compute_maxima(records.unit_index, get_row_ends(records), machine_count)
    clock = clock or _infer_clock(records, last_times.max(), step)
    events, has_later_event = _join_known_events(records, events, clock, last_times + step, request)
    retirements, events = events[events["kind"] == "retirements"], events[events["kind"] != "retirements"]
    retirement_times = _compute_maxima(retirements["unit"], retirements["time"], machine_count)
    is_retired = np.isfinite(retirement_times)

    max_gap = request.saved_schema.max_gap if request.required else _compute_max_gap(records, events)
    max_gap = max_gap or (None if is_log else step)
    max_silence = _resolve_max_silence(request, max_gap, is_log)
    if clock and not clock.is_specified:
        _validate_latest_rows(records, max(max_silence, _MIN_SILENCE_DAYS, _SILENCE_GAP_COUNT * (max_gap or np.inf)))
    start_times = -_compute_maxima(records.unit_index, -records.times, machine_count)
    end_times, silences, is_in_service = np.maximum(last_times, retirement_times), np.zeros(machine_count), ~is_retired
    if clock:
        last_times = np.maximum(last_times, _compute_maxima(events["unit"], events["time"], machine_count))
        silences = np.round(np.maximum(clock.start - last_times, 0), TIME_DECIMALS)
        if not has_retirements or request.segmentation.max_silence is not None:
            is_in_service &= silences <= max_silence
        end_times = np.maximum(last_times, np.where(is_in_service, clock.start, retirement_times))
    if clock and is_log:
        start_times = _find_log_starts(start_times, events, clock, request, max_silence)
        if (is_silent := ~is_in_service & ~is_retired).any():
            logger.info(
                f"{records.source}: units {format_names(records.units[is_silent])} have no entry or event in the last "
                f"{max_silence:.3g} days, so their records end earlier. --max_silence or --retirements overrides this."
            )
    return Timeline(
        clock, events, max_gap, start_times, end_times, silences, is_retired, is_in_service, has_later_event
    )


def _infer_clock(records: Records, latest_time: float, step: float) -> Clock | None:
    """Returns the latest reading's interval if it is coarse, or else its day up to the time when the next is due."""
    if not records.is_dated:
        return None
    if "time_end" in records.rows:
        return Clock(latest_time, max(records.rows["time_end"].max(), latest_time), is_specified=False)
    return Clock(latest_time, min(math.floor(latest_time) + 1, latest_time + step), is_specified=False)


def _validate_latest_rows(records: Records, max_silence: float) -> None:
    """Rejects a few rows, as with a mistyped year, that would move the clock past every other machine's service."""
    if len(records.units) == 1 or len(records.rows) <= _MAX_MISTYPED_ROW_COUNT:
        return
    rank = -_MAX_MISTYPED_ROW_COUNT - 1
    latest_times = np.sort(np.partition(records.times, rank)[rank:])
    is_gap = np.diff(latest_times) > max_silence
    if not is_gap.any():
        return
    previous_time = latest_times[is_gap.argmax()]
    is_later = records.times > previous_time
    is_resumed = is_later & np.isin(records.unit_index, records.unit_index[~is_later])
    if is_resumed.any() and len(np.unique(records.unit_index[is_later])) < len(records.units):
        row = int(is_resumed.argmax())
        raise InputError(
            f"{records.format_location(row)}: the date {format_datetime(records.times[row])} would set the clock, but "
            f"the other readings end on {format_datetime(previous_time)}. Correct or delete it, or specify the date "
            "of the records with --as_of."
        )


def _join_known_events(
    records: Records, events: pd.DataFrame, clock: Clock | None, due_times: np.ndarray, request: ReadRequest
) -> tuple[pd.DataFrame, np.ndarray]:
    """Returns the events up to the clock, with the machine index `unit`, and a mask of the machines with later ones.

    By age, a forecast uses only the events before `due_times`, when each machine's next row is due.
    """
    events = events.assign(unit=find_unit_indices(events["id"], records))
    unmatched_ids = events.loc[(events["unit"] < 0) & (events["kind"] != "retirements"), "id"].unique()
    if len(unmatched_ids) and (records.code_column or not request.required):
        logger.warning(
            f"{records.source}: units {format_names(unmatched_ids)} have no readings, so their events are ignored."
        )
    events = events[events["unit"] >= 0]
    times, unit_index = events["time"].to_numpy(), events["unit"].to_numpy()
    is_retirement = (events["kind"] == "retirements").to_numpy()
    is_known = (
        clock.includes(times) if clock else request.with_outcomes | is_retirement | (times < due_times[unit_index])
    )
    is_later = ~is_known & ~is_retirement
    has_later_event = np.isin(np.arange(len(records.units)), unit_index[is_later])
    if is_later.any():
        limit = f"the latest reading, {format_datetime(clock.start)}" if clock else "their last readings"
        logger.warning(
            f"{records.source}: {is_later.sum():,} events of units {format_names(records.units[has_later_event])} "
            f"follow {limit}, and are ignored.{' --as_of sets a later date.' * bool(clock)}"
        )
    return events[is_known], has_later_event


def _resolve_max_silence(request: ReadRequest, max_gap: float | None, is_log: bool) -> float:
    """Returns the longest time without a row or an event for which a machine is assumed to remain in service."""
    if request.segmentation.max_silence is not None:
        return request.segmentation.max_silence
    if max_gap is None:
        return np.inf
    # Outcomes assume survival only until the next reading is due. A log's entries are never due.
    return max(_MIN_SILENCE_DAYS, _SILENCE_GAP_COUNT * max_gap) if is_log or request.is_forecast else max_gap


def _compute_maxima(unit_index: np.ndarray | pd.Series, values: np.ndarray | pd.Series, count: int) -> np.ndarray:
    """Returns each unit's maximum of `values`, or -inf, shape [count]."""
    maxima = np.full(count, -np.inf)
    np.maximum.at(maxima, np.asarray(unit_index, int), np.asarray(values, float))
    return maxima


def _compute_max_gap(records: Records, events: pd.DataFrame) -> float | None:
    """Returns a high quantile of the time between a machine's rows. In a log, failures and replacements count too."""
    unit_index, times = records.unit_index, records.times
    if records.code_column:
        logged = events[events["time"] >= times.min()]
        activity = pd.concat([records.rows[["unit", "time"]], logged[["unit", "time"]]]).sort_values(["unit", "time"])
        unit_index, times = activity["unit"].to_numpy(), activity["time"].to_numpy()
    gaps = np.diff(times)[np.diff(unit_index) == 0]
    gaps = np.round(gaps[gaps > 0], TIME_DECIMALS)
    return float(np.quantile(gaps, _GAP_QUANTILE, method="higher")) if len(gaps) else None


def _find_log_starts(
    first_entries: np.ndarray, events: pd.DataFrame, clock: Clock, request: ReadRequest, max_silence: float
) -> np.ndarray:
    """Returns each machine's first entry or event, or the start of the log if that is within `max_silence` of it."""
    log_start = first_entries.min()
    if clock.is_specified and request.saved_schema.log_start is not None:
        log_start = np.minimum(request.saved_schema.log_start, first_entries)
    first_events = -_compute_maxima(events["unit"], -events["time"], len(first_entries))
    # Observation that an event starts does not include that event, which would be a failure without exposure.
    first_times = np.minimum(first_entries, first_events + (request.segmentation.period or 0) / 1e3)
    return np.where(first_times - log_start <= max_silence, log_start, first_times)


def apply_timeline(fleet: Fleet, records: Records, timeline: Timeline, request: ReadRequest) -> Fleet:
    """Extends each machine's last life to the end of its window. The rows of `records` must be those of `fleet`."""
    last_rows = records.rows.iloc[fleet.last_rows]
    machine_index, last_times, clock = last_rows["unit"].to_numpy(), last_rows["time"].to_numpy(), timeline.clock
    is_last_life = np.append(np.diff(machine_index) != 0, True)
    offsets = np.round(np.maximum(timeline.end_times[machine_index] - last_times, 0), TIME_DECIMALS)
    life_left, censoring_offset = fleet.life_left, fleet.censoring_offset
    if clock and clock.is_specified:  # an RUL column can state failures after the clock
        is_future = fleet.event_observed & ~clock.includes(last_times + life_left)
        life_left = np.where(is_future, np.nan, life_left)
        censoring_offset = np.where(is_future, np.maximum(clock.start - last_times, 0), censoring_offset)
    if not request.with_outcomes:  # `life_left` then only marks the units that have failed
        life_left = np.where(is_last_life & fleet.event_observed, 0, life_left)
    fleet = dataclasses.replace(
        fleet,
        life_left=life_left,
        censoring_offset=censoring_offset,
        as_of=convert_to_datetimes(np.asarray(clock.start))[()] if clock else None,
    )

    if not request.is_forecast:
        # Flags are recorded only on rows, whereas a table of failures covers the whole window.
        is_open = is_last_life & np.isnan(life_left) & last_rows["replacement_time"].isna().to_numpy()
        extensions = offsets * (is_open & request.has_failure_table)
        return dataclasses.replace(fleet, censoring_offset=np.maximum(censoring_offset, extensions))
    is_running = is_last_life & (life_left != 0)
    silences = (timeline.silences * ~timeline.is_retired)[machine_index]
    is_in_service = timeline.is_in_service[machine_index]
    return dataclasses.replace(
        fleet,
        forecast_offset=offsets * (is_running & is_in_service),
        is_in_service=is_in_service | ~is_running,
        silence=silences * (is_running & ((silences > (timeline.max_gap or np.inf)) | ~is_in_service)),
        has_later_event=is_last_life & timeline.has_later_event[machine_index],
    )
