"""Tables that are joined to the records by unit id: their ids, attributes and true RUL."""

import dataclasses
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from cmapss_jax.data import column_names, evidence, inputs, roles
from cmapss_jax.data.clock import find_unit_indices
from cmapss_jax.data.records import Records
from cmapss_jax.data.schema import ColumnRole, ReadRequest, TableSchema, split_unit_names
from cmapss_jax.data.table_parsing import validate_unit_ids
from cmapss_jax.errors import InputError, escape_control_characters, format_names, logger
from cmapss_jax.io import parsing
from cmapss_jax.io.parsing import infer_column_type, normalize_id
from cmapss_jax.io.raw_table import RawTable
from cmapss_jax.io.readers import TableSource, read_table


def read_auxiliary_table(source: TableSource, records: Records, request: ReadRequest) -> RawTable:
    """Reads a table that shares the key columns of `records`."""
    hints = column_names.make_header_hints([*split_unit_names(records.columns.unit), records.columns.cycle or "date"])
    return read_table(source, hints, dataclasses.replace(request.segmentation.read_options, sheet=None))


def parse_unit_ids(table: RawTable, schema: TableSchema) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices of the nonblank rows, and their normalized unit ids."""
    unit_columns = schema.get_indices("unit")
    validate_unit_ids(
        table, unit_columns[-1], [index for index in range(len(table.header)) if index not in unit_columns]
    )
    row_indices = np.flatnonzero(~parsing.is_blank(table, unit_columns[-1]))
    units, unit_index = parsing.parse_ids(table, unit_columns, row_indices)
    return row_indices, np.array([normalize_id(unit) for unit in units], object)[unit_index]


def validate_ids_match(source: str, ids: np.ndarray, records: Records, requires_match: bool) -> None:
    """Raises `InputError` if the normalized `ids` appear to be formatted differently from those of the records.

    Unless `requires_match`, a table may lack every unit of `records`, provided that its ids have the same format.
    """

    def make_fuzzy_key(unit: object) -> str:
        return str(parsing.get_natural_sort_key(parsing.normalize_name(normalize_id(unit))))

    ids = pd.unique(ids)
    unmatched = ids[find_unit_indices(ids, records) < 0]
    if not len(unmatched):
        return
    units_by_key = {make_fuzzy_key(unit): unit for unit in records.units}
    for unit in unmatched:
        if make_fuzzy_key(unit) in units_by_key:
            raise InputError(
                f"{source} has a unit {escape_control_characters(unit)}, where {records.source} has "
                f"{escape_control_characters(units_by_key[make_fuzzy_key(unit)])}. Use the same id format in both."
            )
    # The format of an id is its text without the numbers. Ids have one only if they repeat it, unlike names.
    formats = [{re.sub(r"\d+", "0", normalize_id(unit)) for unit in group} for group in (ids, records.units)]
    has_formats = any(len(distinct) < len(group) for distinct, group in zip(formats, (ids, records.units)))
    if len(unmatched) == len(ids) and (requires_match or (has_formats and formats[0].isdisjoint(formats[1]))):
        raise InputError(
            f"{source} has the units {format_names(unmatched, 3)}, and {records.source} has none of them, "
            f"but {format_names(records.units, 3)}. Use the same id format in both"
            f"{'' if requires_match else ', or a table with only its header if these units have no rows in it'}."
        )


def read_attributes(source: TableSource, records: Records, request: ReadRequest) -> tuple[pd.DataFrame, TableSchema]:
    """Returns static covariates indexed by normalized unit id, and the table's schema."""
    table = read_auxiliary_table(source, records, request)
    schema = _resolve_attribute_table(table, records.schema, request)
    row_indices, ids = parse_unit_ids(table, schema)
    columns: dict[str, object] = {}
    for index, column in enumerate(schema.columns):
        if column.role == "attribute":
            columns[column.name] = parsing.parse_readings(table, index, row_indices, "Correct the value.")
        elif column.role == "category":
            columns[column.name] = parsing.parse_categories(table, index, row_indices)
    attributes = pd.DataFrame(columns, index=pd.RangeIndex(len(row_indices)))
    is_distinct = ~attributes.assign(**{"": ids}).duplicated().to_numpy()
    attributes = attributes.set_axis(ids)[is_distinct]
    if attributes.index.has_duplicates:
        index = int(attributes.index.duplicated().argmax())
        raise InputError(
            f"{table.format_location(row_indices[is_distinct][index])}: unit "
            f"{escape_control_characters(attributes.index[index])} has a second, different row. Keep one row per unit."
        )
    validate_ids_match(table.source, ids, records, requires_match=True)
    if missing := [unit for unit in records.units if normalize_id(unit) not in attributes.index]:
        logger.warning(f"{table.source} has no row for units {format_names(missing)}, so their attributes are missing.")
    return attributes, schema


def parse_true_rul(table: RawTable, units: np.ndarray, records: Records) -> np.ndarray:
    """Returns the RUL at each unit's last row, shape [len(units)], from a list in unit order or a keyed table."""
    unit_columns, rul_column = _find_truth_columns(table, records.columns.unit)
    row_indices = np.flatnonzero(~parsing.is_blank(table, rul_column))
    rul = parsing.parse_numbers(table, rul_column, row_indices)
    if not unit_columns and len(rul) == len(units) + 1 and rul[0] == 0:
        row_indices, rul = row_indices[1:], rul[1:]  # pandas writes the header "0" for an unnamed column
    if len(rul) != len(units):
        raise InputError(
            f"{table.source} has {len(rul)} values, but {records.source} has {len(units)} units. "
            "Expected one RUL per unit."
        )
    is_valid = rul >= 0
    if not is_valid.all():
        location = table.format_location(int(row_indices[is_valid.argmin()]))
        raise InputError(f"{location}: the RUL is missing or negative. Correct it.")
    if not unit_columns:
        _validate_unit_order(table, records)
        return rul

    ids, id_indices = parsing.parse_ids(table, unit_columns, row_indices)
    rul_by_id = {normalize_id(ids[index]): value for index, value in zip(id_indices, rul)}
    if missing := [unit for unit in units if normalize_id(unit) not in rul_by_id]:
        raise InputError(f"{table.source} has no row for unit {format_names(missing)}. Expected one row per unit.")
    return np.array([rul_by_id[normalize_id(unit)] for unit in units])


def _find_truth_columns(table: RawTable, unit_names: str | Sequence[str] | None) -> tuple[list[int], int]:
    headers = {index: name for index, name in enumerate(table.header) if infer_column_type(table, index) != "empty"}
    if all(name.isdigit() for name in headers.values()) and len(headers) in (1, 2):
        *unit_columns, last_column = headers
        # pandas writes the header ",0", which the reader skips, and a zero-based row index.
        has_header = bool(unit_columns) and table.line_numbers[0] > 1
        is_row_index = has_header and parsing.sample_cells(table, unit_columns[0])[:2] == ["0", "1"]
        return [] if is_row_index else unit_columns, last_column
    unit_columns = roles.find_unit_columns(table, headers, unit_names)
    key_columns = unit_columns + roles.find_by_pattern(column_names.INDEX_PATTERN, headers)
    headers = {index: name for index, name in headers.items() if index not in key_columns}
    rul_column = next(iter(headers)) if len(headers) == 1 else roles.infer_rul_column(table, headers)
    if rul_column is None:
        raise InputError(f"{table.source}: expected one column of true RUL values, or the columns unit and rul.")
    return unit_columns, rul_column


def _validate_unit_order(table: RawTable, records: Records) -> None:
    """Checks that id order, which a list without ids follows, is also the order of the units in the records' files."""
    rows = records.rows
    positions = pd.Series(rows["table"].to_numpy() * (rows["line"].max() + 1.0) + rows["line"].to_numpy())
    ranges = pd.DataFrame(positions.groupby(records.unit_index).agg(["min", "max"])).sort_values("min")
    if ranges.index.is_monotonic_increasing:
        return
    id_order = format_names(records.units, 3)
    if (ranges["min"].to_numpy()[1:] > ranges["max"].to_numpy()[:-1]).all():
        raise InputError(
            f"{table.source} has no unit ids, and could follow the units' ids ({id_order}) or their order in "
            f"{records.source} ({format_names(records.units[ranges.index], 3)}). Use the columns unit and rul."
        )
    logger.warning(f"{table.source} has no unit ids, so its values are assigned to {id_order}, in that order.")


def resolve_unit_columns(table: RawTable, unit_names: tuple[str, ...]) -> list[int]:
    indices = roles.find_unit_columns(table, dict(enumerate(table.header)), unit_names)
    if not indices:
        raise InputError(
            f"{table.source} has no unit column among {format_names(table.header)}. "
            f"Rename it to {format_names(unit_names or ['unit'])}."
        )
    return indices


def _resolve_attribute_table(table: RawTable, data_schema: TableSchema, request: ReadRequest) -> TableSchema:
    """Resolves the roles unit, attribute and category in a table of static covariates. Inputs have the run's names."""
    unit = resolve_unit_columns(table, data_schema.get_names("unit"))
    headers = {index: name for index, name in enumerate(table.header) if index not in unit}
    columns = [ColumnRole(name, "unit", roles.HEADER_REASON) for name in table.header]
    sample = evidence.sample_table(table)
    for index, name in headers.items():
        reason = "the run does not use it" if request.required else inputs.get_exclusion_reason(sample, index, name)
        role = "attribute" if infer_column_type(table, index) == "numbers" else "category"
        columns[index] = ColumnRole(name, "excluded" if reason else role, reason or roles.HEADER_REASON)
    if request.required:
        for role, group in zip(("attribute", "category"), inputs.match_covariates(table, headers, request.required)):
            for name, index in group.items():
                columns[index] = ColumnRole(name, role, "as in the run")
    return TableSchema(tuple(columns))
