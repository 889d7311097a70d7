"""Segmentation of each machine's records into lives, at failures and replacements.

Segmentation adds four columns to `Records.rows`: `life`, a label that changes with each life; `start_time`, which is
NaN before a machine's first event; and `failure_time` and `replacement_time`, which are NaN unless the life ended so.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd

from cmapss_jax.data.clock import get_row_ends, is_truncated
from cmapss_jax.data.event_tables import align_events
from cmapss_jax.data.failure_times import (
    DowntimeInterval,
    find_ambiguous_flags,
    find_flagged_intervals,
    find_threshold_crossings,
)
from cmapss_jax.data.records import Records, find_segments
from cmapss_jax.data.schema import ReadRequest, parse_failure_criterion
from cmapss_jax.errors import InputError, escape_control_characters, logger


def segment_lives(records: Records, events: pd.DataFrame, request: ReadRequest) -> tuple[Records, str | None]:
    """Splits records at tabulated events, then at failure flags, then at crossings of the failure criterion.

    Args:
        records: Sorted records, with one row per unit and time.
        events: The failures and replacements of a `Timeline`.
        request: The options of this read.

    Returns:
        The segmented records, and the specified or inferred `failure_at`.
    """
    records, events = align_events(records, events)
    records = _split_at_events(records, events)
    if not request.with_outcomes:
        records = _append_new_lives(records, events, request.saved_schema.attributes)
    failure_at = request.segmentation.failure_at
    if "failed" in records.rows:
        records, failure_at = _split_at_flags(records, request)
    if request.segmentation.fails_when and "criterion_value" in records.rows:
        records = _split_at_crossings(records, request.segmentation.fails_when, request.required is None)
    return records, failure_at


def _split_at_events(records: Records, events: pd.DataFrame) -> Records:
    """Splits at `events`. A row at the time of an event is the last row of the life that ends."""
    start_times, failure_times, replacement_times = np.full((3, len(records.rows)), np.nan)
    prior_event_counts = np.zeros(len(records.rows), int)
    event_units, event_times, event_flags = (events[name].to_numpy() for name in ("unit", "time", "is_failure"))
    unit_range = np.arange(len(records.units) + 1)
    row_bounds, event_bounds = records.unit_index.searchsorted(unit_range), event_units.searchsorted(unit_range)
    for unit in np.unique(event_units):
        rows, unit_events = slice(*row_bounds[unit : unit + 2]), slice(*event_bounds[unit : unit + 2])
        times, is_failure = event_times[unit_events], event_flags[unit_events]
        replacements = np.append(np.where(is_failure, np.nan, times), np.nan)
        counts = np.searchsorted(times, records.times[rows])
        # A row at a replacement, with no earlier row in that life, is the first row of the next life.
        counts += (replacements[counts] == records.times[rows]) & (np.diff(counts, prepend=-1) != 0)
        prior_event_counts[rows] = counts
        start_times[rows] = np.append(np.nan, times)[counts]
        failure_times[rows] = np.append(np.where(is_failure, times, np.nan), np.nan)[counts]
        replacement_times[rows] = replacements[counts]
    is_first = np.append(True, (np.diff(records.unit_index) != 0) | (np.diff(prior_event_counts) != 0))
    return records.assign_columns(
        life=np.cumsum(is_first), start_time=start_times, failure_time=failure_times, replacement_time=replacement_times
    )


def _append_new_lives(records: Records, events: pd.DataFrame, attribute_names: Sequence[str]) -> Records:
    """Appends a row at age 0, with attributes but no readings, for each latest replacement that no row follows."""
    last_indices = find_segments(records.unit_index)[1] - 1
    installations = events[events["is_replacement"]].groupby("unit")["time"].max().reindex(range(len(last_indices)))
    start_times = records.rows["start_time"].to_numpy()[last_indices]
    is_new = ((installations >= records.times[last_indices]) & (installations != start_times)).to_numpy()
    if not is_new.any():
        return records
    later_failures = events[events["time"] > installations.to_numpy()[events["unit"]]].groupby("unit")["time"].min()
    row_indices = np.sort(np.append(np.arange(len(records.rows)), last_indices[is_new]))
    is_copy = np.diff(row_indices, prepend=-1) == 0
    records = records.take_rows(row_indices)
    rows = records.rows.copy()
    rows["life"] += np.cumsum(is_copy)
    outcome_names = ["replacement_time", "failed", "rul", "criterion_value", "period_end"]
    rows.loc[is_copy, rows.columns.intersection(outcome_names)] = np.nan
    rows.loc[is_copy, "time"] = rows.loc[is_copy, "start_time"] = installations.to_numpy()[is_new]
    rows.loc[is_copy, "failure_time"] = later_failures.reindex(installations.index).to_numpy()[is_new]
    sensors = records.sensors.mask(is_copy[:, None] & ~records.sensors.columns.isin(list(attribute_names)))
    return dataclasses.replace(records, rows=rows, sensors=sensors)


def _split_at_flags(records: Records, request: ReadRequest) -> tuple[Records, str | None]:
    intervals, failure_at = find_flagged_intervals(records, request.segmentation), request.segmentation.failure_at
    if failure_at is None and (message := find_ambiguous_flags(records, intervals)):
        if request.with_outcomes:
            raise InputError(message)
        failure_at = "last"  # which keeps every row
    if failure_at is None and any(interval.last_flag > interval.first_flag for interval in intervals):
        failure_at = "first"
    if failure_at == "last":
        # A warning flag that is still set where the record is cut off does not imply that the unit has failed.
        last_indices = find_segments(records.unit_index)[1] - 1
        open_indices = set(last_indices[is_truncated(records)[last_indices] | (not request.with_outcomes)].tolist())
        closed = [interval for interval in intervals if interval.last_flag not in open_indices]
        if len(closed) < len(intervals) and not request.with_outcomes:
            logger.warning(
                f"{records.source}: {len(intervals) - len(closed):,} units end with a flag that may be only a warning, "
                "so they get a forecast. If they have failed, add --failure_at=first."
            )
        intervals = closed
    return _split_at_intervals(records, intervals, failure_at), failure_at


def _split_at_crossings(records: Records, fails_when: str, is_training: bool) -> Records:
    criterion = parse_failure_criterion(fails_when)
    values = records.rows["criterion_value"].to_numpy()
    is_met_initially = criterion.is_met(pd.Series(values).groupby(records.unit_index).first().to_numpy())
    if is_training and is_met_initially.mean() > 0.5:
        raise InputError(
            f"{records.source}: most units meet --fails_when='{escape_control_characters(fails_when)}' at their first "
            "reading. Check the threshold and the direction of the comparison."
        )
    intervals = []
    for start, stop in zip(*find_segments(records.rows["life"].to_numpy())):
        life_start = start
        for first_offset, stop_offset in find_threshold_crossings(criterion, values[start:stop]):
            failure_index = start + first_offset
            intervals.append(DowntimeInterval(life_start, failure_index, failure_index, start + stop_offset))
            life_start = start + stop_offset
    return _split_at_intervals(records, intervals, "first")


def _split_at_intervals(records: Records, intervals: list[DowntimeInterval], failure_at: str | None) -> Records:
    life_labels = records.rows["life"].to_numpy()
    start_times = records.rows["start_time"].to_numpy(copy=True)
    failure_times = records.rows["failure_time"].to_numpy(copy=True)
    is_first = np.diff(life_labels, prepend=-1) != 0
    is_downtime, row_ends = np.zeros(len(life_labels), bool), get_row_ends(records)
    for interval in intervals:
        failure_index = interval.last_flag if failure_at == "last" else interval.first_flag
        failure_times[interval.life_start : failure_index + 1] = records.times[failure_index]
        is_downtime[failure_index + 1 : interval.stop] = True
        life_stop = np.searchsorted(life_labels, life_labels[failure_index], "right")
        if interval.stop < life_stop:
            is_first[interval.stop] = True
            start_times[interval.stop : life_stop] = row_ends[interval.stop - 1]
    records = records.assign_columns(life=np.cumsum(is_first), start_time=start_times, failure_time=failure_times)
    if not is_downtime.any():
        return records
    logger.warning(
        f"{records.source}: {is_downtime.sum():,} rows follow their unit's failure, and are excluded. "
        f"The first is {records.format_location(int(is_downtime.argmax()))}."
    )
    return records.exclude_rows(is_downtime, "after a failure")
