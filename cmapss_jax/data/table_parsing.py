"""Parsing of one table into records, once its unit and time columns are resolved."""

import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from cmapss_jax.configs.data import TimeFormat
from cmapss_jax.data import column_names, evidence, flags, outcomes, roles
from cmapss_jax.data.evidence import RowSample
from cmapss_jax.data.inputs import InputColumns, infer_inputs, is_aggregated, match_inputs
from cmapss_jax.data.records import Records
from cmapss_jax.data.roles import ColumnRoles
from cmapss_jax.data.schema import ColumnRole, Columns, ReadRequest, TableSchema
from cmapss_jax.errors import InputError, escape_control_characters, format_names, logger
from cmapss_jax.io import dates, parsing
from cmapss_jax.io.parsing import infer_column_type
from cmapss_jax.io.raw_table import RawTable

_SENSOR_REMEDY = "Correct or clear the cell; if the column is not a sensor, list the sensors with --sensor_columns."
_FOOTER_PATTERN = r"((grand |sub)?totals?|sum|mean|average):?"
_MAX_FOOTER_ROW_COUNT = 5
_ID_SUFFIX_PATTERN = r"\w*(id|serial)|tag"


def get_table_stem(source: str) -> str:
    """Returns a file name without its directory and suffixes."""
    return Path(Path(source).name.removesuffix(".gz")).stem


def parse_records(
    table: RawTable, assigned: ColumnRoles, time_format: TimeFormat | None, request: ReadRequest, is_partial: bool
) -> Records:
    """Parses a table into records.

    Args:
        table: The untyped cells of one file or DataFrame.
        assigned: Its unit, time and outcome columns.
        time_format: The format of its time column, if it has one.
        request: The specified columns and segmentation, and at inference the run's requirements.
        is_partial: Whether other tables may supply the inputs that this one lacks.

    Returns:
        The records, in the table's row order.
    """
    row_indices = _find_data_rows(table, assigned)
    if assigned.unit:
        units, unit_index = parsing.parse_ids(table, assigned.unit, row_indices)
    else:
        units, unit_index = parsing.factorize_ids([get_table_stem(table.source)])[0], np.zeros(len(row_indices), int)
    sample = evidence.sample_rows(table, row_indices, unit_index)
    rows = pd.DataFrame({"unit": unit_index, "table": np.int32(0), "line": table.line_numbers[row_indices]})
    if assigned.cycle is None or time_format is None:
        _validate_no_counter(sample, assigned, request)
        rows["time"] = rows.groupby("unit").cumcount() + 1.0
    else:
        rows["time"], ends = parse_time_column(
            table, assigned.cycle, assigned.clock, row_indices, time_format, unit_index
        )
        if time_format.resolution != "instant":
            rows["time_end"] = ends
        sample = sample.sort_by_time(rows["time"].to_numpy()[np.searchsorted(row_indices, sample.row_indices)])
        assigned = outcomes.assign_period_end(sample, assigned, time_format, request)
        if assigned.period_end is not None:
            period_ends = outcomes.parse_period_ends(table, assigned.period_end, row_indices, time_format)
            rows["period_end"] = np.fmax(period_ends, rows["time"])  # a period with an invalid end has zero length

    code_index = _find_code_column(table, assigned, request)
    if code_index is not None:
        inputs = InputColumns({}, {}, {request.segmentation.code_column or table.header[code_index]: code_index})
    else:
        _validate_key(sample, assigned, request)
        if request.required:
            inputs = match_inputs(table, assigned, request.required, is_partial)
        else:
            inputs = infer_inputs(sample, assigned, request.specified_columns)
    failed_value = outcomes.get_failed_value(table, assigned, request)
    rows = rows.assign(
        **outcomes.parse_outcomes(table, assigned, row_indices, failed_value, request),
        **_parse_prepared_columns(table, row_indices),
    )

    categorical = {name: index for name, index in inputs.settings.items() if infer_column_type(table, index) == "text"}
    numeric = {name: index for name, index in inputs.settings.items() if name not in categorical}
    settings = [_parse_numeric(table, numeric, row_indices), _parse_categorical(table, categorical, row_indices)]
    return Records(
        table_names=(table.source,),
        units=units,
        rows=rows,
        settings=pd.concat(settings, axis=1),
        sensors=_parse_numeric(table, inputs.sensors, row_indices),
        categories=_parse_categorical(table, inputs.categories, row_indices),
        columns=get_role_headers(table, assigned),
        is_dated=bool(time_format and time_format.is_dated),
        date_order=dates.get_date_order(time_format),
        code_column=None if code_index is None else next(iter(inputs.categories)),
        excluded_columns=inputs.excluded_columns,
        schema=TableSchema(_describe_columns(table, assigned, inputs, code_index), time_format, failed_value),
    )


def _describe_columns(
    table: RawTable, assigned: ColumnRoles, inputs: InputColumns, code_index: int | None
) -> tuple[ColumnRole, ...]:
    columns = {
        index: ColumnRole(name, "excluded", inputs.excluded_columns.get(name, "it is not read"))
        for index, name in enumerate(assigned.names)
    }
    for role, group in (("setting", inputs.settings), ("sensor", inputs.sensors), ("category", inputs.categories)):
        for name, index in group.items():
            columns[index] = ColumnRole(name, role, assigned.reasons.get(index, roles.HEADER_REASON))
    role_by_index: dict[int | None, str] = {
        assigned.cycle: "time",
        assigned.clock: "clock",
        assigned.period_end: "period_end",
        assigned.rul: "rul",
        assigned.failed: "failed",
        code_index: "code",
    }
    for index, role in (*role_by_index.items(), *((index, "unit") for index in assigned.unit)):
        if index is not None:
            columns[index] = ColumnRole(table.header[index], role, assigned.reasons.get(index, roles.HEADER_REASON))
    return tuple(columns.values())


def get_role_headers(table: RawTable, assigned: ColumnRoles) -> Columns:
    """Returns the headers of the unit, time and outcome columns, and the names of the specified inputs."""

    def get_header(index: int | None) -> str | None:
        return None if index is None else table.header[index]

    unit_names = [table.header[index] for index in assigned.unit]
    return Columns(
        unit=unit_names[0] if len(unit_names) == 1 else unit_names or None,
        cycle=get_header(assigned.cycle),
        sensors=[assigned.names[index] for index in assigned.specified["sensor"]],
        settings=[assigned.names[index] for index in assigned.specified["setting"]],
        rul=get_header(assigned.rul),
        failed=get_header(assigned.failed),
    )


def _find_code_column(table: RawTable, assigned: ColumnRoles, request: ReadRequest) -> int | None:
    """Returns the column of event codes if the table is an event log: one with times and no numeric readings."""
    if request.required and is_aggregated(assigned, request.required):
        return None
    if request.segmentation.code_column:
        return roles.resolve_column(table, request.segmentation.code_column, "code_column")
    if request.required or assigned.cycle is None or assigned.specified["sensor"]:
        return None
    headers = {
        index: table.header[index]
        for index in assigned.unassigned
        if infer_column_type(table, index) in ("numbers", "text")
        and not column_names.matches_pattern(column_names.INDEX_PATTERN, table.header[index])
    }
    code_indices = roles.find_by_pattern(column_names.CODE_PATTERN, headers)
    text_indices = [index for index in headers if infer_column_type(table, index) == "text"]
    id_indices = [index for index in code_indices if parsing.get_name_stem(headers[index]).endswith(("code", "id"))]
    if not headers or set(headers) - {*text_indices, *id_indices}:
        return None
    candidates = code_indices or text_indices
    if len(candidates) > 1:
        raise InputError(
            f"{table.source} has no sensor readings. If it is an event log, specify the column of event codes with "
            f"--code_column: one of {format_names(headers[index] for index in candidates)}."
        )
    return candidates[0]


def validate_unit_ids(
    table: RawTable, unit_column: int, content_columns: Iterable[int], is_ignored: np.ndarray | None = None
) -> None:
    """Raises `InputError` if a row is blank in `unit_column` but not in all of `content_columns`."""
    lacks_id = parsing.is_blank(table, unit_column)
    if is_ignored is not None:
        lacks_id = lacks_id & ~is_ignored
    if not lacks_id.any():
        return
    for column_index in content_columns:
        is_invalid = lacks_id & ~parsing.is_blank(table, column_index)
        if is_invalid.any():
            location = table.format_location(int(is_invalid.argmax()), unit_column)
            raise InputError(f"{location}: the unit id is missing. Enter it on every row, or delete the row.")


def _find_data_rows(table: RawTable, assigned: ColumnRoles) -> np.ndarray:
    """Returns the indices of the rows that are neither blank nor a footer of totals."""
    keys = [index for index in (*assigned.unit, assigned.cycle) if index is not None]
    input_columns = [*assigned.specified["sensor"], *assigned.unassigned]
    content_columns = keys + [
        index
        for index in input_columns
        if not column_names.matches_pattern(column_names.INDEX_PATTERN, table.header[index])
    ]
    is_footer = np.zeros(len(table.line_numbers), bool)
    for row_index in range(len(is_footer))[-_MAX_FOOTER_ROW_COUNT:]:
        if _is_summary_row(table, row_index, keys):
            logger.warning(f"{table.format_location(row_index)} is a summary row, and is excluded.")
            is_footer[row_index] = True
    for column_index in assigned.unit:
        validate_unit_ids(table, column_index, content_columns, is_footer)

    is_blank = np.ones(len(is_footer), bool)
    for column_index in assigned.unit or content_columns:
        is_blank &= parsing.is_blank(table, column_index)
    if (is_blank | is_footer).all():
        raise InputError(f"{table.source} has no rows of numbers. Expected one row for each unit and cycle.")
    return np.flatnonzero(~is_blank & ~is_footer)


def _is_summary_row(table: RawTable, row_index: int, keys: list[int]) -> bool:
    """Returns whether a row has a label such as Total in place of a key or a number, or beside a blank key."""
    cells = [str(column[row_index].as_py() or "").strip().lower() for column in table.columns]
    lacks_key = any(table.columns[index][row_index].as_py() in (None, "") for index in keys)
    return any(
        lacks_key or index in keys or infer_column_type(table, index) != "text"
        for index, cell in enumerate(cells)
        if re.fullmatch(_FOOTER_PATTERN, cell)
    )


def parse_time_column(
    table: RawTable,
    time_column: int,
    clock_column: int | None,
    row_indices: np.ndarray,
    time_format: TimeFormat,
    unit_index: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the result of `dates.parse_times`. A missing time or a negative age raises `InputError`."""
    starts, ends = dates.parse_times(table, time_column, row_indices, time_format, unit_index, clock_column)
    is_valid = ~np.isnan(starts) if time_format.is_dated else starts >= 0
    if not is_valid.all():
        raise InputError(
            f"{table.format_location(row_indices[is_valid.argmin()], time_column)}: the cycle or date is missing or "
            "negative. Correct it, or delete the row."
        )
    return starts, ends


def _validate_no_counter(sample: RowSample, assigned: ColumnRoles, request: ReadRequest) -> None:
    """Raises `InputError` if a table without a time column appears to have one under an unrecognized header."""
    table = sample.table
    problem = f"{table.source}: no cycle column was recognized among {format_names(table.header, 8)}"
    remedy = "Specify --cycle_column." if assigned.unit else "Specify --cycle_column, and any --unit_column."
    if request.required and request.saved_schema.cycle and request.required.cycle_step not in (None, 1):
        raise InputError(f"{problem}. {remedy}")
    for index in assigned.unassigned:
        is_row_index = column_names.matches_pattern(column_names.INDEX_PATTERN, table.header[index])
        if is_row_index or infer_column_type(table, index) != "numbers":
            continue
        steps = sample.get_steps(index)
        if len(steps) > 1 and evidence.is_mostly_true(steps > 0) and np.isclose(steps, np.median(steps)).mean() > 0.5:
            name = escape_control_characters(table.header[index])
            raise InputError(f"{problem}, but '{name}' increases by a constant step. {remedy}")


def _validate_key(sample: RowSample, assigned: ColumnRoles, request: ReadRequest) -> None:
    """Raises `InputError` if an unassigned column separates what would otherwise be read as one unit's series."""
    table, config = sample.table, request.segmentation
    if sample.times is None or config.summarise_cycles or config.unit_from or request.saved_schema.settings_response:
        return
    has_duplicates = not sample.is_key()
    if assigned.unit and not has_duplicates:
        return
    numeric = [index for index in assigned.unassigned if infer_column_type(table, index) == "numbers"]
    readings = [index for index in (*numeric, *assigned.specified["sensor"]) if not evidence.has_integers(table, index)]
    if has_duplicates and readings and np.array_equal(sample.find_duplicates(*readings), sample.find_duplicates()):
        return  # overlapping exports in one table
    candidates = [index for index in assigned.unassigned if dates.has_dates(table, index) and has_duplicates]
    candidates += [index for index in assigned.unassigned if evidence.has_identifiers(table, index)]
    for index in sorted(
        candidates, key=lambda index: (not dates.has_dates(table, index), sample.get_codes(index).max())
    ):
        if not sample.is_key(index):
            continue
        name = escape_control_characters(table.header[index])
        if dates.has_dates(table, index):
            raise InputError(
                f"{table.source}: units have several rows for one cycle. "
                f"If '{name}' is their time, add --cycle_column={name}; otherwise add --summarise_cycles."
            )
        if _has_parallel_series(sample, index, has_duplicates):
            composite = ",".join([name, *(escape_control_characters(table.header[other]) for other in assigned.unit)])
            alternative = "add --summarise_cycles" if has_duplicates else "add --unit_from=file"
            problem = "" if assigned.unit else " has no recognized unit column, and would be read as one unit, but"
            raise InputError(
                f"{table.source}{problem or ':'} each value of '{name}' has its own series of times. If it identifies "
                f"the unit, add --unit_column={composite}; otherwise {alternative}."
            )


def _has_parallel_series(sample: RowSample, column_index: int, has_duplicates: bool) -> bool:
    """Returns whether the levels of a column repeat, and report at the same times or at one interval each."""
    codes, times = sample.get_codes(column_index), pd.Series(sample.times)
    level_count = codes.max() + 1
    is_id = column_names.matches_pattern(_ID_SUFFIX_PATTERN, sample.table.header[column_index])
    if level_count == 1 or level_count > len(codes) / 2:
        return False
    if has_duplicates:
        return True
    steps = times.groupby(codes).diff().dropna().to_numpy()
    level_step, row_step = np.median(steps), times.diff().median()
    # A category of one unit, such as its shift, recurs after about `level_count` rows. Units that report in a burst
    # recur after far more time than those rows take.
    is_regular = evidence.is_mostly_true(np.isclose(steps, level_step, rtol=0.5))
    return bool(is_regular and level_step > 2 * row_step * (0.75 if is_id else level_count))


def _parse_prepared_columns(table: RawTable, row_indices: np.ndarray) -> dict[str, np.ndarray]:
    if not flags.is_prepared(table):
        return {}
    last_index = len(table.header) - 1
    machine_ids, machine_index = parsing.parse_ids(table, [last_index - 1], row_indices)
    return {"life_of": machine_ids[machine_index], "age_known": parsing.parse_numbers(table, last_index, row_indices)}


def _parse_numeric(table: RawTable, columns: dict[str, int], row_indices: np.ndarray) -> pd.DataFrame:
    selection = slice(None) if len(row_indices) == len(table.line_numbers) else row_indices
    matrix = np.empty((len(columns), len(row_indices)))

    def parse_into(output: np.ndarray, column_index: int) -> None:
        output[:] = parsing.parse_readings(table, column_index, selection, _SENSOR_REMEDY)

    with ThreadPoolExecutor(pa.cpu_count()) as executor:
        list(executor.map(parse_into, matrix, columns.values()))
    return pd.DataFrame(matrix.T, columns=list(columns), copy=False)


def _parse_categorical(table: RawTable, columns: dict[str, int], row_indices: np.ndarray) -> pd.DataFrame:
    values = {name: parsing.parse_categories(table, index, row_indices) for name, index in columns.items()}
    return pd.DataFrame(values, index=pd.RangeIndex(len(row_indices)))
