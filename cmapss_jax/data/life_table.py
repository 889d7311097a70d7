"""Life tables: one row for each unit or group of units, with its age at failure or censoring and no readings.

Their records have one row for each unit, in (start, stop] format from the entry age, or at the current age for a
forecast. `Records.rows` has the further column `failure_interval`.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from cmapss_jax.data import column_names, evidence, flags, merging, roles, service_dates
from cmapss_jax.data.records import Records
from cmapss_jax.data.schema import ColumnRole, ReadRequest
from cmapss_jax.data.table_parsing import parse_records
from cmapss_jax.errors import InputError, escape_control_characters
from cmapss_jax.io import dates, parsing
from cmapss_jax.io.raw_table import RawTable

MAX_UNIT_COUNT = 1_000_000
_DURATION = "(time|age|cycles?|minutes|hours?|hrs|days?|weeks?|months?|years|miles|mileage|km|distance)"
_TIME_PATTERNS = (
    f"(operating|run(ning)?|service|survival|failure|fu|stateend|total)?{_DURATION}(in)?({_DURATION}|service)?"
    f"|life(time)?{_DURATION}?|duration{_DURATION}?|{column_names.ROLE_PATTERNS['cycle'][0]}",
    f"{_DURATION}(to|at)(fail(ure)?|event)|ttf|t",
)
_PATTERNS = {
    "entry": f"{_DURATION}?(at)?entry{_DURATION}?",
    "last_inspection": f"(lower(bound)?|left|last(inspected|inspection|ok|good)){_DURATION}?",
    "start": column_names.START_PATTERN,
    "stop": f"{column_names.STOP_PATTERN}|(upper(bound)?|right|exit){_DURATION}?",
    "quantity": "quantity|qty|numberinstate|(number|no)ofunits",
}
_GROUP_SIZE_PATTERN = "count|number|n|freq(uency)?"  # beside unit ids, these headers name covariates
_STATUS_PATTERN = f"{column_names.STATUS_PATTERN}|statefors|f(or)?[cs]|e|observed|cens(oring)?|suspended"
_CENSORING_LETTERS = {"c", "s"}  # censored or suspended, beside F for failed
_MIN_SERIES_COUNT = 6  # fewer sequences of increasing times may be the groups of a sorted life table
_MIN_STATUS_CHANGE_FRACTION = 0.1  # of the rows of a sorted table, which is otherwise one unit's readings

type _Layout = dict[str, int]  # column index by role


def read_life_tables(tables: Sequence[RawTable], request: ReadRequest) -> Records | None:
    """Returns the records of `tables` if they are life tables, or if the run was trained on one, and otherwise None."""
    config, is_expected = request.segmentation, request.saved_schema.is_life_table
    has_readings = config.code_column or config.fails_when or config.summarise_cycles or config.tag_column
    if not is_expected and (request.required or has_readings or config.unit_from or request.has_failure_table):
        return None
    resolved, ids = [], set()
    for table in tables:
        table = _compute_ages(table, request)
        unit_columns = _find_unit_columns(table, request)
        if unit_columns is None or not (unit_columns or is_expected or len(tables) == 1):
            return None
        if unit_columns:
            row_indices = np.flatnonzero(~parsing.is_blank(table, unit_columns[0]))
            table_ids = set(map(parsing.normalize_id, parsing.parse_ids(table, unit_columns, row_indices)[0]))
            if len(table_ids) < len(row_indices) or not ids.isdisjoint(table_ids):
                if is_expected:
                    raise InputError(f"{table.source} repeats a unit id. The run expects one row for each unit.")
                return None
            ids |= table_ids
        if (layout := _resolve_layout(table, unit_columns, request)) is None:
            return None
        resolved.append((table, unit_columns, layout))
    if not is_expected and (len(ids) == 1 or not any(len(table.line_numbers) > 1 for table in tables)):
        return None
    return merging.combine_tables([_parse_life_table(*arguments, request) for arguments in resolved], "per_file")


def _compute_ages(table: RawTable, request: ReadRequest) -> RawTable:
    """Converts the dates of a table that has no column of ages. Returns any other table unchanged."""
    headers, saved = dict(enumerate(table.header)), request.saved_schema
    if request.specified_columns.cycle or (saved.is_life_table and saved.cycle != service_dates.AGE_HEADER):
        return table
    time_columns = roles.find_by_pattern("|".join(_TIME_PATTERNS), headers)
    has_ages = any(parsing.infer_column_type(table, index) == "numbers" for index in time_columns)
    if has_ages or (unit_columns := _find_unit_columns(table, request)) is None:
        return table
    status_columns = roles.resolve_specified_columns(table, request)["failed_column"] or [
        index
        for index in roles.find_by_pattern(f"{column_names.join_role_patterns('failed')}|{_STATUS_PATTERN}", headers)
        if parsing.infer_column_type(table, index) in ("numbers", "text") and _has_statuses(table, index, request)
    ]
    return service_dates.convert_service_dates(table, unit_columns, status_columns, request)


def _find_unit_columns(table: RawTable, request: ReadRequest) -> list[int] | None:
    """Returns the columns of unit ids, or None if the table is empty or its headers do not determine them."""
    saved = request.saved_schema
    headers = {
        index: name for index, name in enumerate(table.header) if name not in (*saved.attributes, *saved.categories)
    }
    try:
        specified = roles.resolve_specified_columns(table, request)
        headers = {
            index: name for index, name in headers.items() if not any(index in group for group in specified.values())
        }
        unit_columns = specified["unit_column"] or roles.find_unit_columns(table, headers, saved.unit)
    except InputError:
        if saved.is_life_table:
            raise
        return None  # the reader of readings resolves it, or reports it
    return unit_columns if len(table.line_numbers) else None


def _resolve_layout(table: RawTable, unit_columns: list[int], request: ReadRequest) -> _Layout | None:
    """Assigns the columns of times, status and quantity. Returns None if the rows are not lifetimes."""
    specified, saved = roles.resolve_specified_columns(table, request), request.saved_schema
    reserved = [*unit_columns, *(index for indices in specified.values() for index in indices)]
    headers = {
        index: name
        for index, name in enumerate(table.header)
        if index not in reserved and name not in (*saved.attributes, *saved.categories)
    }
    failed_columns = specified["failed_column"] or roles.find_known_columns(table, saved.failed, headers)
    for pattern in (*column_names.ROLE_PATTERNS["failed"], _STATUS_PATTERN):
        matches = roles.find_by_pattern(pattern, headers)
        failed_columns = failed_columns or [index for index in matches if _has_statuses(table, index, request)]
    failed_columns = failed_columns or [index for index in headers if _has_status_letters(table, index)]
    numeric = {
        index: name
        for index, name in headers.items()
        if index not in failed_columns
        and parsing.infer_column_type(table, index) in ("numbers", "empty")
        and not dates.has_dates(table, index)
    }
    candidates = {role: roles.find_by_pattern(pattern, numeric) for role, pattern in _PATTERNS.items()}
    if not unit_columns:
        matches = roles.find_by_pattern(_GROUP_SIZE_PATTERN, numeric)
        candidates["quantity"] = candidates["quantity"] or [
            index for index in matches if evidence.has_integers(table, index)
        ]
    time_columns, stop_columns = specified["cycle_column"], specified["period_end_column"] or candidates["stop"]
    del candidates["stop"]
    if time_columns and (specified["period_end_column"] or (stop_columns and not candidates["start"])):
        candidates["start"], time_columns = time_columns, stop_columns
    if not time_columns and (candidates["start"] or candidates["entry"] or candidates["last_inspection"]):
        time_columns = stop_columns
    if not (time_columns and time_columns == stop_columns):
        candidates["start"] = []
    time_columns = time_columns or roles.find_known_columns(table, saved.cycle, numeric)
    for pattern in _TIME_PATTERNS:
        time_columns = time_columns or roles.find_by_pattern(pattern, numeric)
    candidates |= {"time": time_columns, "failed": failed_columns}

    has_ages = bool(time_columns) and not dates.has_dates(table, time_columns[0])
    layout = {role: indices[0] for role, indices in candidates.items() if indices}
    if saved.is_life_table and not has_ages:
        raise InputError(f"{table.source} has no column of ages, which the run requires. Specify --cycle_column.")
    if not saved.is_life_table:
        rul_columns = roles.find_by_pattern(column_names.join_role_patterns("rul"), numeric)
        covariates = {*numeric, *specified["sensor_columns"]} - set(layout.values())
        if not has_ages or specified["rul_column"] or set(rul_columns) - set(time_columns):
            return None
        if not _has_lifetimes(table, layout, bool(unit_columns), bool(covariates), request):
            return None
    for role, indices in candidates.items():
        remedy = {"time": "Specify --cycle_column.", "failed": "Specify --failed_column."}.get(role, "Rename one.")
        roles.get_unique_match(table, indices, f"the {role.replace('_', ' ')} column", remedy)
    return layout


def _has_statuses(table: RawTable, column_index: int, request: ReadRequest) -> bool:
    if parsing.infer_column_type(table, column_index) == "text":
        failed_values = flags.split_failed_values(request.segmentation.failed_value)
        levels = flags.get_levels(table, column_index)
        return flags.has_flags(table, column_index) or not levels.isdisjoint({*failed_values, *_CENSORING_LETTERS})
    return evidence.has_integers(table, column_index)


def _has_status_letters(table: RawTable, column_index: int) -> bool:
    cells = {cell.lower() for cell in parsing.sample_cells(table, column_index)}
    return cells in [{"f", letter} for letter in _CENSORING_LETTERS]


def _has_lifetimes(table: RawTable, layout: _Layout, has_ids: bool, has_covariates: bool, request: ReadRequest) -> bool:
    """Returns whether the rows are units, and not the readings of one unit or of units with an unrecognized id."""
    sample = evidence.sample_table(table)
    steps = np.diff(sample.get_numbers(layout["time"]))
    has_bounds = bool({"start", "last_inspection"} & layout.keys())
    if "quantity" in layout and ("failed" in layout or has_bounds) and not has_covariates:
        return True
    if len(steps) > 1 and np.median(steps) > 0 and np.isclose(steps, np.median(steps)).mean() > 0.75:
        return has_ids and not has_covariates  # the time is a counter
    if has_ids:
        return True
    if not ("failed" in layout or has_bounds or (request.run_to_failure and len(table.header) == 1)):
        return False
    if "start" in layout:
        starts, stops = sample.get_numbers(layout["start"]), sample.get_numbers(layout["time"])
        return not np.mean(starts[1:] == stops[:-1]) > 0.5 or "quantity" in layout
    if not has_covariates or "quantity" in layout or "failed" not in layout:
        return True
    covariate_columns = [index for index in range(len(table.header)) if index not in layout.values()]
    if sample.find_duplicates(layout["time"]).mean() > 0.5 and any(
        2 * sample.get_codes(index).max() < len(steps) and sample.is_key(layout["time"], index)
        for index in covariate_columns
    ):
        return False
    if np.mean(steps > 0) < 2 / 3:
        return True
    status_change_fraction = np.mean(np.diff(sample.get_codes(layout["failed"]))[steps > 0] != 0)
    is_constant = not sample.get_codes(layout["failed"]).any()
    has_mixed_statuses = bool(status_change_fraction > _MIN_STATUS_CHANGE_FRACTION)
    return int(np.sum(steps < 0)) < _MIN_SERIES_COUNT and (is_constant or has_mixed_statuses)


def _parse_life_table(table: RawTable, unit_columns: list[int], layout: _Layout, request: ReadRequest) -> Records:
    column_count, specified = len(table.header), roles.resolve_specified_columns(table, request)
    if not unit_columns:
        is_blank = np.logical_and.reduce([parsing.is_blank(table, index) for index in range(column_count)])
        row_numbers = pa.chunked_array([pa.array(np.cumsum(~is_blank), mask=is_blank)])
        table = dataclasses.replace(table, header=[*table.header, "row"], columns=[*table.columns, row_numbers])
    failed_column = layout.get("failed")
    if failed_column is not None and not request.segmentation.failed_value:
        levels = flags.get_levels(table, failed_column)
        if levels <= {"f", *_CENSORING_LETTERS} and levels:
            request = dataclasses.replace(
                request, segmentation=dataclasses.replace(request.segmentation, failed_value="F")
            )
    listed = [] if request.required else [*specified["sensor_columns"], *specified["setting_columns"]]
    reasons = {index: f"--{flag}" for flag, indices in specified.items() for index in indices}
    if failed_column is not None and request.segmentation.failed_value:
        reasons.setdefault(failed_column, roles.HEADER_REASON)
    assigned = roles.ColumnRoles(
        names=list(table.header),
        unit=unit_columns or [column_count],
        cycle=None,
        clock=None,
        rul=None,
        failed=failed_column,
        period_end=None,
        specified={"setting": [], "sensor": []},
        unassigned=[index for index in range(column_count) if index not in (*unit_columns, *layout.values())],
        reasons=reasons,
    )
    if request.segmentation.competing_risks:  # a status beside the cause is the outcome of all causes
        statuses = roles.find_by_pattern(_STATUS_PATTERN, {index: table.header[index] for index in assigned.unassigned})
        assigned = dataclasses.replace(
            assigned, unassigned=[index for index in assigned.unassigned if index not in statuses]
        )
    if listed and specified["sensor_columns"]:
        assigned = dataclasses.replace(assigned, unassigned=listed)
    columns = dataclasses.replace(request.specified_columns, settings=[])
    records = parse_records(table, assigned, None, dataclasses.replace(request, specified_columns=columns), False)
    row_indices = np.searchsorted(table.line_numbers, records.rows["line"])
    layout = _resolve_start_column(table, layout, records, row_indices, request)
    records = records.assign_columns(**_parse_times(table, layout, records, row_indices, request))

    column_roles = list(records.schema.columns[:column_count])
    for role, index in layout.items():
        column_roles[index] = ColumnRole(table.header[index], role, reasons.get(index, roles.HEADER_REASON))
    records = dataclasses.replace(
        records,
        columns=dataclasses.replace(
            records.columns,
            unit=records.columns.unit if unit_columns else None,
            cycle=table.header[layout["time"]],
            sensors=[table.header[index] for index in listed],
        ),
        schema=dataclasses.replace(records.schema, columns=tuple(column_roles)),
    )
    return _expand_groups(records, table, layout["quantity"], row_indices) if "quantity" in layout else records


def _resolve_start_column(
    table: RawTable, layout: _Layout, records: Records, row_indices: np.ndarray, request: ReadRequest
) -> _Layout:
    """Decides whether `start` is the entry age, or the last inspection before a failure that `stop` found."""
    if "start" not in layout:
        return layout
    starts, stops = (parsing.parse_numbers(table, layout[role], row_indices) for role in ("start", "time"))
    is_failed = records.rows["failed"].to_numpy() > 0 if "failed" in records.rows else ~np.isnan(stops)
    saved_columns = request.saved_schema.get_table("data").columns
    role = {"right": "entry", "interval": "last_inspection"}.get(request.segmentation.censoring or "")
    role = role or next((column.role for column in saved_columns if column.role in ("entry", "last_inspection")), None)
    widths = np.round(stops - np.nan_to_num(starts), 9)
    if role is None and not (widths[~is_failed] > 0).any():  # a survivor has one time, its last inspection
        role = "last_inspection" if (starts > 0).any() else "entry"
    elif role is None and np.mean(starts > 0) <= 0.5 and len(np.unique(stops[is_failed])) > is_failed.sum() / 2:
        role = "entry"  # most units are observed from new, and fail at distinct ages
    elif role is None and 2 * np.unique(widths, return_counts=True)[1].max() > len(widths):
        role = "last_inspection"  # most rows span one inspection interval
    elif role is None:
        start, stop = (escape_control_characters(table.header[layout[name]]) for name in ("start", "time"))
        raise InputError(
            f"{table.source}: add --censoring=interval if each failure is known only to lie between '{start}' and "
            f"'{stop}', or --censoring=right if observation began at '{start}' and the failure was at '{stop}'."
        )
    return {role if name == "start" else name: index for name, index in layout.items()}


def _parse_times(
    table: RawTable, layout: _Layout, records: Records, row_indices: np.ndarray, request: ReadRequest
) -> dict[str, np.ndarray]:
    """Returns the columns of `Records.rows` that hold each unit's observation."""

    def parse_role(role: str) -> np.ndarray:
        if role not in layout:
            return np.full(len(row_indices), np.nan)
        return parsing.parse_numbers(table, layout[role], row_indices)

    def validate_rows(is_valid: np.ndarray, role: str, problem: str) -> None:
        if not is_valid.all():
            location = table.format_location(row_indices[is_valid.argmin()], layout[role])
            raise InputError(f"{location}: {problem}. Correct it, or delete the row.")

    stops, lower_bounds = parse_role("time"), parse_role("last_inspection")
    entry_ages = np.nan_to_num(parse_role("entry"))
    has_bounds = "last_inspection" in layout
    has_outcomes = "failed" in records.rows or has_bounds or request.run_to_failure
    is_failed = ~np.isnan(stops) & has_outcomes
    if "failed" in records.rows:
        is_failed = records.rows["failed"].to_numpy() > 0
    ages = np.where(np.isnan(stops) & ~is_failed, lower_bounds, stops)
    validate_rows(ages >= 0, "time", "the age is missing or negative")
    validate_rows((entry_ages >= 0) & (entry_ages <= ages), "entry", "the entry age is not between 0 and the age")
    lower_bounds = np.where(np.isnan(lower_bounds), entry_ages if has_bounds else ages, lower_bounds)
    is_ordered = (lower_bounds >= entry_ages) & (lower_bounds <= ages)
    validate_rows(is_ordered, "last_inspection", "the last inspection is not between the entry age and the age")

    columns = {"time": ages, "failure_interval": (ages - lower_bounds) * is_failed}
    if has_outcomes:
        columns |= {"failed": is_failed.astype(np.float32), "has_outcome": np.ones(len(ages), np.float32)}
    if has_outcomes and request.with_outcomes and not request.is_forecast:
        columns |= {"time": entry_ages, "period_end": ages}
    return columns


def _expand_groups(records: Records, table: RawTable, column_index: int, row_indices: np.ndarray) -> Records:
    """Repeats each row by its quantity. The units of row or group 7 are 7/1, 7/2 and so on."""
    quantities = parsing.parse_numbers(table, column_index, row_indices)
    is_valid = (quantities >= 0) & (quantities % 1 == 0)
    if not is_valid.all():
        location = table.format_location(row_indices[is_valid.argmin()], column_index)
        raise InputError(f"{location}: the quantity is not a whole number of units. Correct it, or delete the row.")
    if not 0 < quantities.sum() <= MAX_UNIT_COUNT:
        raise InputError(
            f"{table.format_location(None, column_index)}: the quantities sum to {quantities.sum():,.0f} units, "
            f"expected 1 to {MAX_UNIT_COUNT:,}. If it is a covariate, list it in --sensor_columns."
        )
    order = np.argsort(records.unit_index)
    counts = quantities[order].astype(int)
    ids = [f"{unit}/{number + 1}" for unit, count in zip(records.units, counts) for number in range(count)]
    records = records.take_rows(np.repeat(order, counts)).assign_columns(unit=np.arange(len(ids)))
    return dataclasses.replace(records, units=np.array(ids, object))
