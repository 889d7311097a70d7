"""Conversion of an event log, such as error codes or work orders, to counts per period."""

import dataclasses

import numpy as np
import pandas as pd

from cmapss_jax.data.clock import Timeline
from cmapss_jax.data.records import Records
from cmapss_jax.data.schema import RequiredColumns
from cmapss_jax.errors import format_names, logger
from cmapss_jax.io.parsing import factorize_ids
from cmapss_jax.io.raw_table import validate_size

UNUSED_CODE_REASON = "the run does not use this event"
_MIN_DAILY_LOG_DAYS = 30
_MAX_SPARSE_ENTRY_COUNT = 2


def compute_default_period(records: Records) -> float:
    """Returns the counting period of an event log: one day or cycle, or one hour if it spans less than a month."""
    return 1 / 24 if records.is_dated and np.ptp(records.times) < _MIN_DAILY_LOG_DAYS else 1.0


def add_unlogged_units(records: Records, events: pd.DataFrame) -> Records:
    """Adds the units that have failures or replacements but no entry, if some logged unit has very few entries.

    Without them, training would miss the failures that have no precursor. A denser log more likely omits them.
    """
    if not records.is_dated or np.bincount(records.unit_index).min() > _MAX_SPARSE_ENTRY_COUNT:
        return records
    is_in_span = (events["kind"] != "retirements") & (events["time"] < np.floor(records.times.max()) + 1)
    units, unit_indices = factorize_ids([*records.units.tolist(), *events.loc[is_in_span, "id"].unique()])
    return dataclasses.replace(records.assign_columns(unit=unit_indices[records.unit_index]), units=units)


def count_events(records: Records, period: float, timeline: Timeline, required: RequiredColumns | None) -> Records:
    """Converts an event log to counts of each event code.

    Args:
        records: The log, with one row per event.
        period: Length of the counting period, in days or cycles.
        timeline: The window in which each unit is counted. A log by age starts at age 0.
        required: At inference, the run's columns, which fix the event codes.

    Returns:
        One row per unit and period. Its time is the end of the period, so it contains no later information.
    """

    def find_periods(times: np.ndarray) -> np.ndarray:
        return np.ceil(np.round(times / period, 9)).astype(np.int64)

    clock, units, entry_units = timeline.clock, records.units, records.unit_index
    max_time, is_coarse = clock.end if clock else np.inf, "time_end" in records.rows
    # An entry with a coarse time is known only at the end of its interval.
    entry_times = np.minimum(records.rows["time_end"].to_numpy(), max_time) if is_coarse else records.times
    entry_periods, end_times = find_periods(entry_times), timeline.end_times
    first_periods = find_periods(timeline.start_times) if clock else np.full(len(units), min(entry_periods.min(), 1))
    if is_coarse:
        first_periods = np.floor(timeline.start_times / period).astype(np.int64) + 1
    if clock and (clock.is_specified or is_coarse):
        end_times = np.where(timeline.is_in_service, max_time, end_times)
    last_periods = np.maximum(find_periods(np.minimum(end_times, max_time)), first_periods)
    np.minimum.at(first_periods, entry_units, entry_periods)
    np.maximum.at(last_periods, entry_units, entry_periods)
    period_counts = last_periods - first_periods + 1
    row_count = int(period_counts.sum())

    codes = records.categories[records.code_column].array
    logged_names = [f"{records.code_column}={code}" for code in codes.categories]
    names = list(required.schema.sensors or ()) if required else logged_names
    validate_size(f"{records.source}, counted for each --period,", 8 * row_count * len(names), row_count, len(names))
    if unused_names := [name for name in logged_names if name not in names]:
        logger.warning(f"{records.source}: the run does not use the events {format_names(unused_names)}.")
        excluded_columns = records.excluded_columns | dict.fromkeys(unused_names, UNUSED_CODE_REASON)
        records = dataclasses.replace(records, excluded_columns=excluded_columns)

    starts = np.cumsum(period_counts) - period_counts
    entry_rows = starts[entry_units] + entry_periods - first_periods[entry_units]
    entry_columns = np.append(pd.Index(names).get_indexer(logged_names), -1)[codes.codes]
    # An entry at the instant of a failure, such as its work order, must not be an input of the life that it ends.
    failures = pd.MultiIndex.from_frame(timeline.events.query("kind == 'failures'")[["unit", "time"]])
    is_simultaneous = pd.MultiIndex.from_arrays([entry_units, records.times]).isin(failures)
    is_counted = (entry_columns >= 0) & ~(is_simultaneous & (entry_periods * period <= records.times + 1e-9))
    counts = np.zeros((row_count, len(names)))
    np.add.at(counts, (entry_rows[is_counted], entry_columns[is_counted]), 1)

    unit_index = np.repeat(np.arange(len(units)), period_counts)
    # The clock may end the last period early.
    times = np.minimum((np.arange(row_count) + (first_periods - starts)[unit_index]) * period, max_time)
    entries = records.rows.drop(columns=["unit", "time"]).groupby(entry_rows).max().reindex(range(row_count))
    locations = entries[["table", "line"]].bfill().ffill().astype(int)
    outcomes = entries.filter(["failed", "has_outcome"]).fillna({"failed": 0, "has_outcome": 1})
    rows = pd.concat([pd.DataFrame({"unit": unit_index, "time": times}), locations, outcomes], axis=1)
    empty, sensors = pd.DataFrame(index=rows.index), pd.DataFrame(counts, columns=names)
    logger.info(f"{records.source}: {len(records.rows):,} events were counted in {row_count:,} periods.")
    return dataclasses.replace(records, units=units, rows=rows, sensors=sensors, settings=empty, categories=empty)
