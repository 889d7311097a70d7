"""Reading of the tables of readings as one set of records: list the files, resolve each schema, parse and merge."""

import dataclasses
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from cmapss_jax.configs.data import TimeFormat
from cmapss_jax.data import (
    aggregation,
    assembly,
    merging,
    outcomes,
    roles,
    unit_ids,
)
from cmapss_jax.data.auxiliary_tables import parse_true_rul
from cmapss_jax.data.column_names import make_header_hints
from cmapss_jax.data.life_table import read_life_tables
from cmapss_jax.data.records import Records, find_segments
from cmapss_jax.data.roles import ColumnRoles
from cmapss_jax.data.schema import (
    Columns,
    ReadRequest,
    SettingsResponse,
    split_unit_names,
)
from cmapss_jax.data.table_parsing import get_role_headers, parse_records
from cmapss_jax.datasets import cmapss
from cmapss_jax.errors import InputError, escape_control_characters, logger
from cmapss_jax.io import dates, reshape, time_zones
from cmapss_jax.io.delimited import parse_delimited
from cmapss_jax.io.raw_table import RawTable
from cmapss_jax.io.readers import TableSource, is_hdf5, list_table_files, read_table


def _resolve_path(table: object) -> Path | None:
    if isinstance(table, str | os.PathLike) and not cmapss.get_subset_name(table):
        return Path(table).expanduser().resolve()
    return None


def list_tables(
    data: TableSource | Sequence[TableSource], auxiliary_tables: Iterable[TableSource | None]
) -> list[TableSource]:
    """Lists the tables in `data`, expanding each directory to its files other than `auxiliary_tables`."""
    sources = list(data) if isinstance(data, list | tuple) else [data]
    if not sources:
        raise InputError("data is empty. Expected at least one table.")
    auxiliary_paths = {_resolve_path(table) for table in auxiliary_tables}
    tables: list[TableSource] = []
    for source in sources:
        path = _resolve_path(source)
        if path and path.is_dir():
            files = list_table_files(Path(str(source)).expanduser())
            tables += [file for file in files if file.resolve() not in auxiliary_paths]
        else:
            tables.append(source)

    seen_keys = set()
    for table in tables:
        key = _resolve_path(table) or cmapss.get_subset_name(table) or id(table)
        if key in seen_keys:
            name = escape_control_characters(table) if isinstance(table, str | os.PathLike) else "A DataFrame"
            raise InputError(f"{name} is given twice. List each table once.")
        seen_keys.add(key)
    if not tables:
        raise InputError(f"{escape_control_characters(sources[0])} contains no table of readings.")
    return tables


@dataclasses.dataclass(frozen=True)
class _ResolvedTable:
    table: RawTable  # with one row per unit and time
    assigned: ColumnRoles
    time_format: TimeFormat | None


def read_records(
    sources: Sequence[TableSource], request: ReadRequest, split: str, data_dir: str | Path | None
) -> tuple[Records, SettingsResponse | None]:
    """Reads files, DataFrames and C-MAPSS subsets as one dataset.

    Args:
        sources: The tables.
        request: The options of this read.
        split: "test" for the test file of a subset, and otherwise its training file is read.
        data_dir: Location of the C-MAPSS files.

    Returns:
        The records sorted by unit and time, with one row for each unless they are yet to be aggregated or counted,
        and for N-CMAPSS files the response with which they were aggregated.
    """
    if not any(map(is_hdf5, sources)):
        return _read_tables(sources, request, split, data_dir), None
    if not all(map(is_hdf5, sources)):
        raise InputError("HDF5 files cannot be combined with other tables. Convert them with prepare first.")
    if request.specified_columns.sensors or request.specified_columns.settings or request.segmentation.fails_when:
        raise InputError("An N-CMAPSS file's columns have fixed roles. To choose others, use prepare first.")
    parts, response = aggregation.read_flights(list(map(str, sources)), split, request.saved_schema.settings_response)
    records = merging.combine_tables(parts, request.segmentation.pool_ids or "per_file")
    _log_refitted_response(records, request)
    return records, response


def _read_tables(
    sources: Sequence[TableSource], request: ReadRequest, split: str, data_dir: str | Path | None
) -> Records:
    tables = [_read_source(source, request, split, data_dir) for source in sources]
    if any(len(table.line_numbers) for table in tables):
        idle_indices = [index for index, table in enumerate(tables) if table.header and not len(table.line_numbers)]
        for index in idle_indices:
            logger.warning(f"{tables[index].source} has only a header, and is skipped.")
        sources = [source for index, source in enumerate(sources) if index not in idle_indices]
        tables = [table for index, table in enumerate(tables) if index not in idle_indices]
    if life_records := read_life_tables(tables, request):
        return outcomes.resolve_outcomes(life_records, request)
    parts = []
    for source, resolved in zip(sources, _resolve_tables(tables, request)):
        part = parse_records(resolved.table, resolved.assigned, resolved.time_format, request, len(sources) > 1)
        if (subset := cmapss.get_subset_name(source)) and request.with_outcomes:
            part = _add_subset_outcomes(part, subset, split, data_dir)
        parts.append(part)
    parts = unit_ids.name_units(parts, [table.path for table in tables], request.segmentation.unit_from)
    return outcomes.resolve_outcomes(merging.merge_records(parts, request), request)


def _read_subset_file(name: str, data_dir: str | Path | None) -> RawTable:
    return parse_delimited(name, cmapss.read_file(name, data_dir), make_header_hints())


def _read_source(source: TableSource, request: ReadRequest, split: str, data_dir: str | Path | None) -> RawTable:
    if subset := cmapss.get_subset_name(source):
        return _read_subset_file(f"{'test' if split == 'test' else 'train'}_{subset}.txt", data_dir)
    key_names = []
    for columns in (request.specified_columns, request.saved_schema):
        key_names += [*split_unit_names(columns.unit), *filter(None, [columns.cycle])]
    return read_table(source, make_header_hints(list(map(str, key_names))), request.segmentation.read_options)


def _add_subset_outcomes(records: Records, subset: str, split: str, data_dir: str | Path | None) -> Records:
    rul, last_rows = np.full(len(records.rows), np.nan), find_segments(records.unit_index)[1] - 1
    rul[last_rows] = 0
    if split == "test":
        rul[last_rows] = parse_true_rul(_read_subset_file(f"RUL_{subset}.txt", data_dir), records.units, records)
    return records.assign_columns(rul=rul, has_outcome=np.ones(len(rul)))


def _resolve_tables(tables: Sequence[RawTable], request: ReadRequest) -> list[_ResolvedTable]:
    """Resolves the tables from the largest, whose evidence is best, and places them on one time axis."""
    known_columns: Columns = request.saved_schema
    known_format = request.saved_schema.get_table("data").time_format
    if request.default_date_order and not known_format:
        known_format = TimeFormat(request.default_date_order)
    resolved: dict[int, _ResolvedTable] = {}
    ordered_cells = {}  # by table, the time columns whose dates depend on an order
    indices = sorted(range(len(tables)), key=lambda index: -len(tables[index].line_numbers))
    for index in indices:
        try:
            resolved[index] = _resolve_table(tables[index], request, known_columns, known_format)
        except dates.AmbiguousDateError as error:
            ordered_cells[index] = error.cells
            continue  # raised below, unless the other tables decide the order
        if not request.required and len(resolved) == 1:
            known_columns = get_role_headers(resolved[index].table, resolved[index].assigned)
    # A table of a few days says little about the order of its dates, so the tables decide it together.
    date_orders = {index: dates.get_date_order(table.time_format) for index, table in resolved.items()}
    for index, table in resolved.items():
        if date_orders[index] and table.assigned.cycle is not None:
            ordered_cells[index] = table.table.columns[table.assigned.cycle]
    if len(ordered_cells) > 1 and not request.segmentation.date_order:
        columns = [ordered_cells[index] for index in sorted(ordered_cells)]
        source = f"{tables[min(ordered_cells)].source} and the other tables"
        known_format = dates.infer_pooled_format(source, columns, known_format)
    for index in sorted(ordered_cells):
        if index not in resolved or dates.get_date_order(known_format) not in (None, date_orders[index]):
            resolved[index] = _resolve_table(tables[index], request, known_columns, known_format)

    ordered = [resolved[index] for index in range(len(tables))]
    formats = {table.table.source: table.time_format for table in ordered if table.time_format}
    if len({time_format.zone for time_format in formats.values()}) < 2:
        return ordered
    formats = time_zones.reconcile_time_formats(formats, request.segmentation.time_zone)
    zones = {source: time_format.zone for source, time_format in formats.items()}
    return [
        dataclasses.replace(table, time_format=dataclasses.replace(table.time_format, zone=zones[table.table.source]))
        if table.time_format
        else table
        for table in ordered
    ]


def _resolve_table(
    table: RawTable, request: ReadRequest, known_columns: Columns, known_format: TimeFormat | None
) -> _ResolvedTable:
    """Resolves the key columns and the time format, and converts rows of tag and value to one column per tag."""
    if not len(table.line_numbers):
        raise InputError(f"{table.source} has no rows of numbers. It may be empty or truncated; export it again.")
    config, specified = request.segmentation, request.specified_columns
    # A specified input or outcome may be a tag, which is not a column yet.
    present = dataclasses.replace(
        specified,
        sensors=specified.sensors and [name for name in specified.sensors if roles.has_column(table, name)],
        settings=specified.settings and [name for name in specified.settings if roles.has_column(table, name)],
        rul=specified.rul if specified.rul and roles.has_column(table, specified.rul) else None,
        failed=specified.failed if specified.failed and roles.has_column(table, specified.failed) else None,
    )
    assigned = roles.assign_roles(table, dataclasses.replace(request, specified_columns=present), known_columns)
    if not specified.cycle and (joined := reshape.join_date_fields(table, assigned.cycle)) is not table:
        return _resolve_table(joined, request, known_columns, known_format)
    if not (assigned.unit and assigned.cycle is not None) and not (request.required or specified.sensors):
        reshape.reject_wide_table(table)
    time_format, tag_columns = None, _find_tag_columns(table, assigned, request)
    if tag_columns and not assigned.unit and not config.unit_from:
        split_table = reshape.split_tags(table, tag_columns[0], request.saved_schema.sensors or ())
        if split_table is not table:
            return _resolve_table(split_table, request, known_columns, known_format)
    if assigned.cycle is not None:
        options = (config.date_format, config.date_order, config.time_zone, known_format, assigned.clock)
        time_format = dates.infer_time_format(table, assigned.cycle, *options)
        if tag_columns:
            table = reshape.pivot_tags(table, assigned.unit, assigned.cycle, *tag_columns, time_format, assigned.clock)
    if tag_columns or present != specified:
        assigned = roles.assign_roles(table, request, known_columns)
    return _ResolvedTable(table, assigned, time_format)


def _find_tag_columns(table: RawTable, assigned: ColumnRoles, request: ReadRequest) -> tuple[int, int] | None:
    config = request.segmentation
    names = {"tag_column": config.tag_column, "value_column": config.value_column}
    # The run's options describe its training files. A later table may already have a column for each tag.
    if any(name and (not request.required or roles.has_column(table, name)) for name in names.values()):
        if not all(names.values()) or assigned.cycle is None:
            raise InputError(
                f"{table.source}: rows of tag and value require --tag_column, --value_column and a time column "
                "(--cycle_column)."
            )
        tag, value = (roles.resolve_column(table, str(name), flag) for flag, name in names.items())
        return tag, value
    if assigned.cycle is None or assigned.specified["sensor"] or config.code_column:
        return None
    if set(request.saved_schema.sensors or ()) & set(assigned.names):
        return None
    return reshape.find_tag_columns(table, [*assigned.unit, assigned.cycle])


def aggregate_records(records: Records, request: ReadRequest) -> tuple[Records, SettingsResponse | None]:
    """Encodes text settings, and aggregates the rows of each cycle if the options or the run require it."""
    saved_response = request.saved_schema.settings_response
    trained_names = saved_response.setting_names if saved_response else request.saved_schema.settings
    records = assembly.encode_categorical_settings(records, trained_names)
    if not merging.requires_aggregation(records, request):
        return records, None
    row_count = len(records.rows)
    records, response = aggregation.aggregate_cycles(records, saved_response, request.segmentation.cycle_statistics)
    logger.info(f"{records.source}: {row_count:,} rows were aggregated into {len(records.rows):,} cycles.")
    _log_refitted_response(records, request)
    return records, response


def _log_refitted_response(records: Records, request: ReadRequest) -> None:
    if request.required and not request.saved_schema.settings_response:
        logger.warning(
            f"{records.source}: the run did not aggregate cycles, so the correction for operating settings is fitted "
            "to the first cycles of these units."
        )
