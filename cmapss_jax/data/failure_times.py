"""Failure and censoring times, from flags, a failure criterion, an RUL column, `run_to_failure` or inspections."""

import dataclasses
import warnings

import numpy as np

from cmapss_jax.configs.data import SegmentationConfig
from cmapss_jax.data.clock import is_truncated
from cmapss_jax.data.column_names import is_censoring_name
from cmapss_jax.data.evidence import is_mostly_true
from cmapss_jax.data.fleet import Fleet
from cmapss_jax.data.records import Records, find_segments
from cmapss_jax.data.schema import FailureCriterion
from cmapss_jax.errors import InputError, escape_control_characters, logger

_SHORT_ROW_COUNT = 5
_Z_THRESHOLD = 4  # in standard errors or standard deviations
_PERSISTENCE_COUNT = 3  # readings that confirm a threshold crossing
_MIN_GAP_FRACTION = 1 / 8  # of the age at failure; below it, exact times overstate life by about 6% at most
# The last gap is on average a whole gap if an inspection finds the failure, and half a gap if the failure adds a row.
_MIN_GAP_RATIO = 0.8


@dataclasses.dataclass
class DowntimeInterval:
    """Row indices of one failure: its life's first row, its flagged rows, and the first row of any next life."""

    life_start: int
    first_flag: int
    last_flag: int
    stop: int


def find_flagged_intervals(records: Records, config: SegmentationConfig) -> list[DowntimeInterval]:
    """Returns one interval per failure in the `failed` column, including the idle rows among and after its flags."""
    is_flagged = records.rows["failed"].to_numpy() > 0
    if "rul" in records.rows:
        is_flagged &= ~(records.rows["rul"].to_numpy() > 0)  # a flag at a positive RUL is a warning
    starts, stops = find_segments(records.rows["life"].to_numpy())
    if is_censoring_name(records.columns.failed or ""):
        # A censoring indicator may be set on the last row only.
        is_flagged &= np.repeat(is_flagged[stops - 1], stops - starts)
    # An indicator on every row states how the whole record ends, which is after the clock if the record is truncated.
    is_constant = np.logical_and.reduceat(is_flagged, starts)
    has_flag = np.logical_or.reduceat(is_flagged, starts)
    if "period_end" in records.rows and not config.failure_at and (has_flag & ~is_constant).any():
        # In (start, stop] format, each flagged period ends in a failure.
        flag_indices = np.flatnonzero(is_flagged)
        life_starts = np.maximum(np.repeat(starts, stops - starts)[flag_indices], np.append(0, flag_indices[:-1] + 1))
        return [
            DowntimeInterval(start, index, index, index + 1)
            for start, index in np.c_[life_starts, flag_indices].tolist()
        ]
    has_flag &= ~(is_constant & is_truncated(records)[starts])

    is_inverted = is_flagged[starts] & ~is_flagged[stops - 1]
    if config.failed_value is None and is_inverted.sum() > (~is_flagged[starts] & has_flag).sum():
        row = starts[is_inverted.argmax()]
        raise InputError(
            f"{records.format_location(row)}: '{escape_control_characters(records.columns.failed)}' is true at "
            f"{records.format_unit(row)}'s first row and false at its last. Specify the value that means failed, "
            "as in --failed_value=0 if 1 means that the unit is running, and otherwise --failed_value=1."
        )
    readings = records.sensors.to_numpy()
    intervals = []
    for start, stop in zip(starts[has_flag].tolist(), stops[has_flag].tolist()):
        intervals += _find_life_intervals(is_flagged, readings, start, stop)
    return intervals


def _find_life_intervals(is_flagged: np.ndarray, readings: np.ndarray, start: int, stop: int) -> list[DowntimeInterval]:
    if is_flagged[start:stop].all():  # the unit's event indicator, repeated on every row
        return [DowntimeInterval(start, stop - 1, stop - 1, stop)]
    intervals: list[DowntimeInterval] = []
    for flag_start, flag_stop in np.transpose(find_segments(is_flagged[start:stop])) + start:
        if not is_flagged[flag_start]:
            continue
        if intervals and _is_idle(readings, intervals[-1], flag_start, _SHORT_ROW_COUNT):
            intervals[-1].last_flag, intervals[-1].stop = flag_stop - 1, flag_stop
        else:
            life_start = intervals[-1].stop if intervals else start
            intervals.append(DowntimeInterval(life_start, flag_start, flag_stop - 1, flag_stop))
    last = intervals[-1]
    if last.stop < stop and _is_idle(readings, last, stop, max(_SHORT_ROW_COUNT, (last.first_flag - start) // 10)):
        last.stop = stop
    return intervals


def _is_idle(readings: np.ndarray, interval: DowntimeInterval, stop: int, max_row_count: int) -> bool:
    """Returns whether the unflagged rows from `interval` to `stop` are frozen, or are few and show no renewal."""
    before, after = readings[interval.life_start : interval.first_flag + 1], readings[interval.stop : stop]
    if _is_frozen(before, after):
        return True
    return len(after) <= min(max_row_count, len(before) // 3) and not _is_renewed(before, after)


def _compute_change_fraction(readings: np.ndarray) -> float:
    return float(np.mean((np.abs(np.diff(readings, axis=0)) > 0).any(axis=1)))


def _is_frozen(before: np.ndarray, after: np.ndarray) -> bool:
    """Returns whether the readings `after` a failure are missing, or are constant although those `before` varied."""
    if np.isnan(after).all():
        return True
    has_steps = min(len(before), len(after)) > 1
    return has_steps and _compute_change_fraction(before) > 0.5 and _compute_change_fraction(after) < 0.2


def _is_renewed(before: np.ndarray, after: np.ndarray) -> bool:
    """Returns whether degraded readings `before` a failure return to their early-life distribution `after` it."""
    early = before[: max(_SHORT_ROW_COUNT, len(before) // 5)]
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # all-NaN columns
        mean, std = np.nanmean(early, axis=0), np.nanstd(early, axis=0)
        deviates_before = np.abs(before[-1] - mean) > _Z_THRESHOLD * std
        deviates_after = np.abs(np.nanmedian(after, axis=0) - mean) > _Z_THRESHOLD * std
    return bool(deviates_before.any() and not deviates_after.any())


def find_ambiguous_flags(records: Records, intervals: list[DowntimeInterval]) -> str | None:
    """Returns an error message if consecutive flags could warn of a failure, instead of persisting after one."""
    persistent = [interval for interval in intervals if interval.last_flag > interval.first_flag]
    if not persistent:
        return None
    readings = records.sensors.to_numpy()
    active = []
    for interval in persistent:
        before = readings[interval.life_start : interval.first_flag + 1]
        # A single additional row can be compared only with the row of the failure.
        after = readings[min(interval.first_flag + 1, interval.last_flag - 1) : interval.last_flag + 1]
        if not _is_frozen(before, after) and not np.isnan(readings[interval.last_flag]).all():
            active.append(interval)
    # A warning label would precede nearly every failure.
    if len(active) < len(intervals) / 2 or _has_degradation_stopped(readings, active):
        return None
    first_flag, last_flag = active[0].first_flag, active[0].last_flag
    return (
        f"{records.format_location(first_flag)}: {records.format_unit(first_flag)} is flagged as failed on "
        f"{last_flag - first_flag + 1} rows, while its readings keep changing. Add --failure_at=first if it failed at "
        "the first of them, or --failure_at=last if the flag is a warning."
    )


def _has_degradation_stopped(readings: np.ndarray, intervals: list[DowntimeInterval]) -> bool:
    """Returns whether the sensors that trend before the flags have significantly less than half that slope after."""
    slopes = []
    for interval in intervals:
        after = readings[interval.first_flag + 1 : interval.last_flag + 1]
        window_length = max(len(after), (interval.first_flag - interval.life_start) // 8)
        before = readings[max(interval.first_flag - window_length, interval.life_start) : interval.first_flag + 1]
        if min(len(after), len(before)) > 1:
            slopes.append((_estimate_slopes(before), _estimate_slopes(after)))
    if len(slopes) < 3:
        return False
    mean_before, mean_after = np.mean(slopes, axis=0)
    error_before, error_after = np.std(slopes, axis=0, ddof=1) / np.sqrt(len(slopes))
    has_trend = np.abs(mean_before) > _Z_THRESHOLD * error_before
    upper_bound = np.sign(mean_before) * mean_after + 2 * error_after
    return bool(has_trend.any() and np.median(upper_bound[has_trend] / np.abs(mean_before[has_trend])) < 0.5)


def _estimate_slopes(readings: np.ndarray) -> np.ndarray:
    """Returns each sensor's change per row, from the medians of the two halves of `readings`."""
    half_count = len(readings) // 2
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # all-NaN columns
        change = np.nanmedian(readings[-half_count:], axis=0) - np.nanmedian(readings[:half_count], axis=0)
    return np.nan_to_num(change) / (len(readings) - half_count)


def find_threshold_crossings(criterion: FailureCriterion, values: np.ndarray) -> list[tuple[int, int]]:
    """Returns the (start, stop) rows of each persistent crossing in one unit's `values`, shape [row_count].

    A crossing stops at the end of the record, or where the reading returns to its initial level.
    """
    measured_indices = np.flatnonzero(~np.isnan(values))
    if not len(measured_indices):
        return []
    readings = values[measured_indices]
    is_met = criterion.is_met(readings)
    initial = np.median(readings[:_PERSISTENCE_COUNT]) if len(readings) > 2 * _PERSISTENCE_COUNT else readings[0]
    with np.errstate(divide="ignore", invalid="ignore"):
        degradation = (readings - initial) / (criterion.threshold - initial)  # 0 when new, 1 at the threshold

    crossings, start = [], 0
    row_indices = np.append(measured_indices, len(values))
    for stop in [*_find_renewals(is_met, degradation), len(readings)]:
        offset = _find_persistent_crossing(is_met[start:stop], degradation[start:stop])
        if offset is not None:
            crossings.append((int(row_indices[start + offset]), int(row_indices[stop])))
        start = stop
    return crossings


def _find_renewals(is_met: np.ndarray, degradation: np.ndarray) -> list[int]:
    """Returns the indices at which a reading that crossed the threshold gradually is back at its initial level."""
    renewals = []
    entry_indices = np.flatnonzero(~is_met[:-1] & is_met[1:]) + 1
    for exit_index in np.flatnonzero(is_met[:-1] & ~is_met[1:]) + 1:
        earlier_entries = entry_indices[entry_indices < exit_index]
        is_gradual = len(earlier_entries) > 0 and degradation[earlier_entries[-1] - 1] > 0.5
        after = degradation[exit_index : exit_index + _PERSISTENCE_COUNT]
        if is_gradual and len(after) > 1 and np.median(after) < 0.3:
            renewals.append(int(exit_index))
    return renewals


def _find_persistent_crossing(is_met: np.ndarray, degradation: np.ndarray) -> int | None:
    """Returns the change point from which readings beyond the threshold outnumber the others by the most."""
    margins = np.cumsum(np.where(is_met, 1, -1)[::-1])[::-1]
    index = int(margins.argmax())
    if margins[index] >= _PERSISTENCE_COUNT:
        return index
    # A record may end at the threshold. That crossing counts only if it is gradual, unlike a sensor dropout.
    if margins[index] > 0 and index > 0 and degradation[index - 1] > 0.4 and degradation[index] < 2:
        return index
    return None


def apply_rul_column(fleet: Fleet, records: Records) -> Fleet:
    """Sets the failure times implied by the `rul` column of `records`, whose rows must be those of `fleet`."""
    rul = records.rows["rul"].to_numpy()
    column = f"column '{escape_control_characters(records.columns.rul)}'"
    if (rul < 0).any():
        location = records.format_location(int((rul < 0).argmax()))
        raise InputError(f"{location}, {column}: the RUL is negative. Correct it.")
    max_rul = np.nanmax(rul, initial=0)
    if ((rul == max_rul) & fleet.is_repeated(rul)).any() and (rul < max_rul).any():
        rul = np.where(rul == max_rul, np.nan, rul)  # a capped RUL does not determine the failure time

    failure_times = rul + fleet.cycles
    earliest = np.fmin.reduceat(failure_times, fleet.first_rows)
    latest = np.fmax.reduceat(failure_times, fleet.first_rows)
    is_inconsistent = latest - earliest > np.maximum(1.5 * fleet.cycle_step, 0.01 * latest)
    if is_inconsistent.any():
        unit = int(is_inconsistent.argmax())
        row_indices = np.flatnonzero((fleet.unit_index == unit) & ~np.isnan(failure_times))
        row = row_indices[1 + np.abs(np.diff(failure_times[row_indices])).argmax()]
        raise InputError(
            f"{records.format_location(row)}, {column}: unit {escape_control_characters(fleet.units[unit])}'s RUL does "
            "not decrease as its cycle increases. Use one time unit for both, and a new unit id after each overhaul."
        )
    final_rul = np.maximum(latest - fleet.cycles[fleet.last_rows], 0)
    if "failed" in records.rows:
        # A column that counts down to the last row is 0 there even for a censored unit.
        lacks_flag = records.rows["failed"].isna().to_numpy()[fleet.last_rows]
        final_rul = np.where((final_rul > 0) | lacks_flag, final_rul, np.nan)
    return dataclasses.replace(fleet, life_left=np.where(fleet.event_observed, fleet.life_left, final_rul))


def apply_period_ends(fleet: Fleet, records: Records) -> Fleet:
    """Moves failure and censoring times to the end of the last period, for records in (start, stop] format."""
    if "period_end" not in records.rows:
        return fleet
    last_rows = records.rows.iloc[fleet.last_rows]
    period_lengths = (last_rows["period_end"] - last_rows["time"]).fillna(0).round(10).to_numpy()
    is_flagged = last_rows["failed"].to_numpy() > 0 if "failed" in last_rows else False
    is_replaced = last_rows["replacement_time"].notna().to_numpy()
    return dataclasses.replace(
        fleet,
        life_left=np.where(is_flagged & (fleet.life_left == 0), period_lengths, fleet.life_left),
        censoring_offset=np.where(is_replaced, fleet.censoring_offset, period_lengths),
    )


def apply_run_to_failure(fleet: Fleet, records: Records, has_outcome: np.ndarray) -> Fleet:
    """Sets a failure at each machine's last row. Units in `has_outcome`, shape [unit_count], must already agree."""
    is_last_life = fleet.is_last_life & ~is_truncated(records)[fleet.last_rows]
    is_conflict = is_last_life & (fleet.life_left != 0) & (has_outcome | fleet.event_observed)
    if is_conflict.any():
        unit = escape_control_characters(fleet.units[is_conflict.argmax()])
        raise InputError(
            f"{fleet.source}: according to its outcome columns, unit {unit} did not fail at its last row. "
            "Omit --run_to_failure, or correct the table."
        )
    return dataclasses.replace(fleet, life_left=np.where(is_last_life, 0.0, fleet.life_left))


def resolve_censoring(fleet: Fleet, censoring: str | None, is_inferred: bool) -> tuple[Fleet, str | None]:
    """Returns `fleet` with its failure intervals, and the value of `censoring` that reproduces them.

    Args:
        fleet: Units with their outcomes. A life table states its own intervals.
        censoring: "right", "interval", or None if it is unspecified.
        is_inferred: Whether the records decide an unspecified value. Otherwise failure times are exact.
    """
    if fleet.is_life_table:
        return fleet, censoring
    if censoring is None and is_inferred and _has_inspected_failures(fleet):
        censoring = "interval"
        logger.info(
            f"{fleet.source}: failures are found at inspections, so each is taken to lie after the previous one. "
            "If their times are exact, add --censoring=right."
        )
    return _apply_interval_censoring(fleet) if censoring == "interval" else fleet, censoring


def _has_inspected_failures(fleet: Fleet) -> bool:
    """Returns whether failures fall on the schedule of sparse readings, instead of at their own times.

    Records with a row for every cycle count whole cycles, so their failure times are exact.
    """
    is_at_row = fleet.life_left == 0
    if not is_mostly_true(is_at_row[fleet.event_observed]) or fleet.cycle_step == 1:
        return False
    gaps = np.where(fleet.time_index > 0, np.diff(fleet.cycles, prepend=0), np.nan)
    last_rows = fleet.last_rows[is_at_row & (fleet.lengths > 1)]
    if gaps[last_rows].sum() <= _MIN_GAP_FRACTION * fleet.cycles[last_rows].sum():
        return False
    previous_gaps = np.nan_to_num(gaps[last_rows - 1], nan=fleet.cycle_step)
    return bool(gaps[last_rows].sum() > _MIN_GAP_RATIO * previous_gaps.sum())


def _apply_interval_censoring(fleet: Fleet) -> Fleet:
    """Places each failure after the last reading before it, or after age 0 if its unit has no earlier reading."""
    previous_ages = np.where(fleet.lengths > 1, fleet.cycles[fleet.last_rows - 1], 0)
    lower_bounds = np.where(fleet.life_left > 0, fleet.cycles[fleet.last_rows], previous_ages)
    return dataclasses.replace(fleet, failure_interval=(fleet.durations - lower_bounds) * fleet.event_observed)
