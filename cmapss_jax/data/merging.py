"""Merging of several tables' records into one dataset, sorted by unit and time and without duplicate rows."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd

from cmapss_jax.data import unit_ids
from cmapss_jax.data.column_names import get_canonical_name
from cmapss_jax.data.inputs import get_source_column
from cmapss_jax.data.records import Records, find_segments
from cmapss_jax.data.schema import ReadRequest, TableSchema
from cmapss_jax.errors import InputError, escape_control_characters, format_names, logger
from cmapss_jax.io.dates import convert_to_datetimes
from cmapss_jax.io.parsing import factorize_ids, normalize_id
from cmapss_jax.io.raw_table import validate_size

_RESTART_REMEDY = "After an overhaul, give each life its own unit id, such as 7a and 7b."
_NO_UNIT_REMEDY = "No unit column was recognized, so the table was read as one unit. Specify --unit_column."
_NO_TIME_REMEDY = "The tables have no cycle column. Add one, or --pool_ids=shared to number the rows across tables"
_AGGREGATION_REMEDY = (
    "If each cycle has many rows, add --summarise_cycles, and --cycle_statistics=max for a reading that counts up."
)
_OUTCOME_COLUMNS = ["failed", "rul", "has_outcome", "period_end", "criterion_value"]


def merge_records(parts: Sequence[Records], request: ReadRequest) -> Records:
    """Returns the sorted records of all tables, with one row per unit and time unless they are yet to be aggregated."""
    config = request.segmentation
    has_multiple_rows = bool(parts[0].code_column) or requires_aggregation(parts[0], request)
    pool_ids = config.pool_ids or ("shared" if config.unit_from and not parts[0].columns.unit else None)
    records = sort_records(unit_ids.merge_spellings(combine_tables(parts, pool_ids, has_multiple_rows)))
    if len(parts) > 1:
        _validate_table_inputs(parts, records, request)
    if not records.code_column:
        validate_no_restarts(records)
    return records if has_multiple_rows else merge_duplicate_rows(records)


def requires_aggregation(records: Records, request: ReadRequest) -> bool:
    """Returns whether the rows of each cycle are to be aggregated, which a prepared table's already are."""
    if request.required and set(request.required.sensors) <= set(records.sensors):
        return False
    return bool(request.segmentation.summarise_cycles or request.saved_schema.settings_response)


def combine_tables(parts: Sequence[Records], pool_ids: str | None, has_multiple_rows: bool = False) -> Records:
    """Concatenates and sorts tables. An id is one unit in all of them, unless they are different fleets.

    Args:
        parts: The records of each table.
        pool_ids: "shared" or "per_file", or None to infer it from the rows of the ids that recur.
        has_multiple_rows: Whether a unit may have several rows for one time, as in an event log.

    Returns:
        The sorted records. In different fleets, each id is prefixed with its table's name.
    """
    if len(parts) == 1:
        return sort_records(parts[0])
    ids = [normalize_id(unit) for part in parts for unit in part.units]
    if len(set(ids)) == len(ids):
        return sort_records(_concatenate_records(parts))
    if pool_ids != "per_file":
        records = _concatenate_records(parts)
        if pool_ids and not records.columns.cycle:  # each table numbered its rows from 1
            records = records.assign_columns(time=records.rows.groupby("unit").cumcount().to_numpy() + 1.0)
        records = sort_records(records)
        records = _drop_repeated_exports(records) if has_multiple_rows else records
        if pool_ids or not unit_ids.are_different_units(records, records.rows["table"].to_numpy()):
            remedy = "" if pool_ids else " If the tables are different fleets, add --pool_ids=per_file."
            logger.info(f"{records.source}: an id that recurs in several tables is one unit.{remedy}")
            return records
    records = sort_records(_concatenate_records(unit_ids.prefix_ids(parts)))
    if not pool_ids:
        logger.warning(
            f"{records.source}: equal ids have different readings at the same times, so each table has its own units, "
            f"such as {escape_control_characters(records.units[0])}. If an id is one unit, add --pool_ids=shared."
        )
    return records


def _concatenate_records(parts: Sequence[Records]) -> Records:
    first = parts[0]
    validate_size(first.source + " with the other tables", row_count=sum(len(part.rows) for part in parts))
    for part in parts:
        if part.is_dated != first.is_dated:
            raise InputError(f"Of {first.source} and {part.source}, one has dates and the other ages. Use one of them.")

    units, unit_indices = factorize_ids([unit for part in parts for unit in part.units.tolist()])
    frames, offset = [], 0
    for table_index, part in enumerate(parts):
        frames.append(part.rows.assign(unit=unit_indices[offset + part.unit_index], table=np.int32(table_index)))
        offset += len(part.units)
    rows = pd.concat(frames, ignore_index=True)
    if not all("time_end" in frame for frame in frames):  # a table whose times are all midnight is not coarser
        rows = rows.drop(columns="time_end", errors="ignore")

    settings, sensors, categories = (_concatenate_inputs(parts, name) for name in ("settings", "sensors", "categories"))
    used_names = {*settings, *sensors, *categories}
    excluded = {name: reason for part in parts for name, reason in part.excluded_columns.items()}
    return dataclasses.replace(
        first,
        table_names=tuple(part.source for part in parts),
        units=units,
        rows=rows,
        settings=settings,
        sensors=sensors,
        categories=categories,
        columns=dataclasses.replace(
            first.columns,
            rul=next((part.columns.rul for part in parts if part.columns.rul), None),
            failed=next((part.columns.failed for part in parts if part.columns.failed), None),
        ),
        date_order=next((part.date_order for part in parts if part.date_order), None),
        excluded_columns={name: reason for name, reason in excluded.items() if name not in used_names},
        schema=_merge_schemas([part.schema for part in parts]),
    )


def _merge_schemas(schemas: Sequence[TableSchema]) -> TableSchema:
    """Returns the first table's schema, with the other tables' further inputs and outcomes and the finest times."""
    columns = {(column.name, column.role): column for column in schemas[0].columns}
    names = {get_canonical_name(column.name) for column in schemas[0].columns if column.role != "excluded"}
    for column in (column for schema in schemas[1:] for column in schema.columns):
        if column.role not in ("unit", "time", "clock", "excluded") and get_canonical_name(column.name) not in names:
            names.add(get_canonical_name(column.name))
            columns.pop((column.name, "excluded"), None)
            columns[column.name, column.role] = column
    formats = [schema.time_format for schema in schemas if schema.time_format]
    time_format = min(formats, key=lambda time_format: time_format.resolution != "instant", default=None)
    failed_value = next((schema.failed_value for schema in schemas if schema.failed_value), None)
    return TableSchema(tuple(columns.values()), time_format, failed_value)


def _concatenate_inputs(parts: Sequence[Records], field_name: str) -> pd.DataFrame:
    """Concatenates one input field, aligned by canonical name, with NaN where a table lacks a column."""
    spellings: dict[str, str] = {}
    frames = []
    for part in parts:
        frame = getattr(part, field_name)
        new_names = [name for name in frame if name not in spellings.values()]
        frames.append(frame.rename(columns={name: spellings.get(get_canonical_name(name), name) for name in new_names}))
        for name in frames[-1]:
            spellings.setdefault(get_canonical_name(name), name)
    combined = pd.concat(frames, ignore_index=True)

    for name, column in combined.items():
        if not pd.api.types.is_numeric_dtype(column):
            combined[name] = column.astype("string").astype("category")
    return combined


def _validate_table_inputs(parts: Sequence[Records], records: Records, request: ReadRequest) -> None:
    """Checks the inputs that a table lacks and that no other table has for its units."""
    inputs = pd.concat([records.sensors, records.settings, records.categories], axis=1)
    has_input = inputs.notna().groupby(records.unit_index).any()
    table_units = records.rows.groupby("table")["unit"].unique()
    required = request.required
    required_names = (
        {get_source_column(name) for name in (*required.sensors, *required.settings)} if required else set()
    )
    for table_index, unit_indices in table_units.items():
        part = parts[table_index]  # ty: ignore[invalid-argument-type]
        table_input_names = {get_canonical_name(name) for name in (*part.sensors, *part.settings, *part.categories)}
        is_supplied = has_input.loc[unit_indices].any()
        missing = [
            name for name in inputs if get_canonical_name(name) not in table_input_names and not is_supplied[name]
        ]
        if lacking := [name for name in missing if name in required_names]:
            raise InputError(f"{part.source} lacks {format_names(lacking)}, which the run requires. Add or rename it.")
        if not records.sensors.columns.empty and (
            part.sensors.columns.empty or (table_index and set(missing) >= set(parts[0].sensors) != set())
        ):
            other = next(other for other in parts if other is not part and not other.sensors.columns.empty)
            raise InputError(f"{part.source} shares no sensor with {other.source}. Combine only tables of one kind.")
        if missing:
            logger.warning(f"{part.source} lacks {format_names(missing)}, which other tables have.")


def sort_records(records: Records) -> Records:
    """Sorts stably by unit and then by time."""
    unit_steps, time_steps = np.diff(records.unit_index), np.diff(records.times)
    if not (unit_steps < 0).any() and not (time_steps[unit_steps == 0] < 0).any():
        return records
    return records.take_rows(np.lexsort((records.times, records.unit_index)))


def validate_no_restarts(records: Records) -> None:
    """Raises `InputError` if a cycle counter restarts below its earlier values, so that sorting joins two lives.

    In the sorted records, a restart is a rare decrease of the line number that coincides with a gap in time.
    """
    if records.is_dated:
        return
    is_same_series = (np.diff(records.unit_index) == 0) & (np.diff(records.rows["table"].to_numpy()) == 0)
    is_reordered = is_same_series & (np.diff(records.rows["line"].to_numpy()) < 0)
    time_steps = np.diff(records.times)
    starts, stops = find_segments(records.unit_index)
    for unit in np.unique(np.searchsorted(starts, np.flatnonzero(is_reordered), "right") - 1):
        start = starts[unit]
        steps, mask = time_steps[start : stops[unit] - 1], is_reordered[start : stops[unit] - 1]
        if mask.mean() > 0.1:
            continue
        is_restart = mask & (steps > 2 * np.quantile(steps[~mask], 0.95))
        if is_restart.any():
            remedy = f"{_RESTART_REMEDY} If it is one life, sort its rows by cycle."
            raise InputError(
                f"{records.format_location(start)}: {records.format_unit(start)}'s cycle counter appears to restart at "
                f"{records.times[start]:g}, after rows from cycle {records.times[start + is_restart.argmax() + 1]:g} "
                f"on. {remedy if records.columns.unit else _NO_UNIT_REMEDY}"
            )


def _find_ties(records: Records) -> np.ndarray:
    """Returns True where a sorted row has the unit and time of the previous one, shape [row_count]."""
    return np.append(False, (np.diff(records.unit_index) == 0) & (np.diff(records.times) == 0))


def _drop_repeated_exports(records: Records) -> Records:
    """Drops the rows that an earlier table also has. Equal rows within one table are distinct observations."""
    group_index = np.cumsum(~_find_ties(records))
    is_junction = np.append(False, (np.diff(group_index) == 0) & (np.diff(records.rows["table"]) != 0))
    row_indices = np.flatnonzero(np.isin(group_index, group_index[is_junction]))
    if not len(row_indices):
        return records
    tied = records.take_rows(row_indices)
    cells = pd.concat(
        [tied.rows[["unit", "time"]], tied.sensors, tied.settings, tied.categories], axis=1, ignore_index=True
    )
    keys = pd.DataFrame(
        {"row": cells.groupby(list(cells), dropna=False, observed=True).ngroup(), "table": tied.rows["table"]}
    )
    keys["occurrence"] = keys.groupby(["row", "table"]).cumcount()
    is_repeated = np.zeros(len(group_index), bool)
    is_repeated[row_indices] = keys.duplicated(["row", "occurrence"])
    return records.exclude_rows(is_repeated, "repeated") if is_repeated.any() else records


def merge_duplicate_rows(records: Records) -> Records:
    """Merges the sorted rows of one unit and time, which fill each other's empty cells and must otherwise agree."""
    is_duplicate = _find_ties(records)
    if not is_duplicate.any():
        return records
    row_indices = np.flatnonzero(is_duplicate | np.append(is_duplicate[1:], False))
    group_index = (np.cumsum(~is_duplicate) - 1)[row_indices]  # the group's row in the result
    merged = records.exclude_rows(is_duplicate, "repeated")
    frames = {}
    for field_name in ("sensors", "settings", "categories"):
        cells, frames[field_name] = getattr(records, field_name).iloc[row_indices], getattr(merged, field_name).copy()
        for name, column in cells.items():
            first_values = column.groupby(group_index).transform("first")
            frames[field_name].loc[group_index, name] = first_values.to_numpy()
            if pd.api.types.is_numeric_dtype(column):  # the tolerance is that of a float32 export
                is_equal = np.isclose(column, first_values, rtol=1e-6, atol=0)
            else:  # a category such as the source file may differ
                is_equal = (column == first_values).to_numpy() | (field_name == "categories")
            if (is_conflict := column.notna().to_numpy() & ~is_equal).any() and not _is_row_number(records, name):
                raise InputError(_describe_conflict(records, row_indices[is_conflict], name))

    # A later export may know of a failure that an earlier one did not.
    outcomes = records.rows.filter(_OUTCOME_COLUMNS).iloc[row_indices].groupby(group_index).max()
    frames["rows"] = merged.rows.copy()
    frames["rows"].loc[outcomes.index, outcomes.columns] = outcomes
    logger.warning(
        f"{records.source}: {is_duplicate.sum():,} rows repeat a unit and time without conflict, and count once."
    )
    return dataclasses.replace(merged, **frames)


def _is_row_number(records: Records, name: object) -> bool:
    """Returns whether a sensor is the line number plus a constant in each of several tables."""
    if name not in records.sensors or len(records.table_names) == 1:
        return False
    offsets = (records.sensors[name] - records.rows["line"]).groupby(records.rows["table"])
    return bool(offsets.nunique().max() == 1 and offsets.count().max() > 1)


def _describe_conflict(records: Records, conflict_indices: np.ndarray, name: object) -> str:
    """Describes the first of the rows that share a unit and time, with the remedy for the most likely cause."""
    row = conflict_indices[0]
    lines, table_index = records.rows["line"].to_numpy(), records.rows["table"].to_numpy()
    time = convert_to_datetimes(records.times[row]) if records.is_dated else f"cycle {records.times[row]:g}"
    problem = f"{records.format_unit(row)} has two different rows for {time} (in '{escape_control_characters(name)}')"
    if table_index[row - 1] != table_index[row]:
        remedy = "Delete the outdated rows" if records.columns.cycle else _NO_TIME_REMEDY
        return (
            f"{records.format_location(row - 1)} and {records.format_location(row)}: {problem}. {remedy}, or if the "
            "tables are different fleets, add --pool_ids=per_file."
        )
    problem = f"{records.table_names[table_index[row]]}, rows {lines[row - 1]} and {lines[row]}: {problem}"
    starts, stops = find_segments(records.unit_index)
    if not records.columns.unit:
        return f"{problem}. {_AGGREGATION_REMEDY} {_NO_UNIT_REMEDY if len(records.table_names) == 1 else ''}".rstrip()
    if len(starts) > 1 and (records.times[starts] == records.times[stops - 1]).all():
        return (
            f"{problem}. '{escape_control_characters(records.columns.cycle)}' was read as the cycle, but is constant "
            "within each unit. Specify --cycle_column."
        )
    if np.median(np.abs(lines[conflict_indices] - lines[conflict_indices - 1])) == 1 or len(conflict_indices) == 1:
        return f"{problem}. Delete the duplicate, or correct its cycle. {_AGGREGATION_REMEDY}"
    return f"{problem}, and for later cycles too, so its cycle counter appears to restart. {_RESTART_REMEDY}"
