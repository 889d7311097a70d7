"""Reading of spreadsheet workbooks, and selection of their worksheets."""

import fnmatch
import re
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from cmapss_jax.errors import InputError, escape_control_characters, format_names
from cmapss_jax.io.delimited import PREVIEW_ROW_COUNT, count_key_names, count_values, find_header
from cmapss_jax.io.raw_table import MAX_COLUMNS, HeaderHints, RawTable, convert_dataframe, validate_size

type Rows = list[list[str]]

_SHEET_COLUMN = "sheet"
_XML_BLOCK_BYTES = 2**22
_XML_CELL_PATTERN = re.compile(rb'<(?:\w+:)?c [^>]*?\br="([A-Z]+)(\d+)"[^>]*(?<!/)>')  # a non-empty cell
_MAX_SPARSE_CELL_COUNT = 5_000_000


def read_workbook(source: str, path: Path, hints: HeaderHints, sheet: str | None) -> RawTable:
    """Reads the worksheets that `sheet` selects, or the only one that contains a table.

    Args:
        source: Name of the file, for error messages.
        path: The workbook.
        hints: Column names that identify the header row. If they include "sheet", that column is the worksheet's name.
        sheet: A name, a one-based position, or a wildcard pattern of worksheets that have the same header.

    Returns:
        A table of string columns.
    """
    worksheets = _read_worksheets(source, path, sheet)
    if sheet is None:
        worksheets = _select_table_worksheet(source, worksheets, hints)
    tables = [_convert_worksheet(source, name, rows, hints) for name, rows in worksheets.items()]
    for name, table in zip(worksheets, tables):
        if table.header != tables[0].header:
            names = format_names([next(iter(worksheets)), name])
            raise InputError(f"{source}: the sheets {names} have different columns. Select one with --sheet.")
    columns = [
        pa.chunked_array([chunk for part in parts for chunk in part.cast(pa.large_string()).chunks], pa.large_string())
        for parts in zip(*(table.columns for table in tables))
    ]
    return RawTable(source, tables[0].header, columns, np.concatenate([table.line_numbers for table in tables]))


def _select_table_worksheet(source: str, worksheets: dict[str, Rows], hints: HeaderHints) -> dict[str, Rows]:
    previews = {name: rows[:PREVIEW_ROW_COUNT] for name, rows in worksheets.items() if rows}
    numeric_names = [name for name, rows in previews.items() if any(map(count_values, rows))]
    keyed_names = [name for name in numeric_names if any(count_key_names(row, hints) >= 2 for row in previews[name])]
    names = keyed_names or numeric_names or list(previews)
    if not names:
        raise InputError(f"{source} has no rows of numbers. It may be empty; export it again.")
    if len(names) > 1:
        raise InputError(
            f"{source} has tables on {len(names)} sheets: {format_names(names)}. Select one with --sheet=NAME or, for "
            "any table, append #NAME to the path. If each sheet is a unit, pass --sheet='*' --unit_column=sheet."
        )
    return {names[0]: worksheets[names[0]]}


def _convert_worksheet(source: str, name: str, rows: Rows, hints: HeaderHints) -> RawTable:
    header, start_index = find_header(source, rows[:PREVIEW_ROW_COUNT], hints)
    frame = pd.DataFrame(rows[start_index:], columns=range(len(header)), dtype="string")
    if _SHEET_COLUMN in hints.key_names and _SHEET_COLUMN not in header:
        header, frame[len(header)] = [*header, _SHEET_COLUMN], np.where(frame.ne("").any(axis=1), name, "")
    body = convert_dataframe(source, frame.mask(frame == ""), hints)
    return RawTable(source, header, body.columns, body.line_numbers + start_index)


def _match_worksheets(source: str, names: list[str], sheet: str) -> list[str]:
    matches = [name for name in names if name.casefold() == sheet.casefold()]
    matches = matches or [name for number, name in enumerate(names, 1) if str(number) == sheet]
    matches = matches or [name for name in names if fnmatch.fnmatchcase(name.casefold(), sheet.casefold())]
    if not matches:
        raise InputError(
            f"{source} has no sheet '{escape_control_characters(sheet)}'. Pass --sheet with one of "
            f"{format_names(names)}, a position such as 2, or a pattern such as 'Channel*'."
        )
    return matches


def _read_worksheets(source: str, path: Path, sheet: str | None) -> dict[str, Rows]:
    """Returns the selected worksheets as rows of strings. A merged range has its value in its first cell only."""
    import python_calamine

    worksheets = {}
    try:
        _validate_workbook_extent(source, path)
        with python_calamine.CalamineWorkbook.from_path(path) as workbook:
            worksheet_type = python_calamine.SheetTypeEnum.WorkSheet
            names = [metadata.name for metadata in workbook.sheets_metadata if metadata.typ == worksheet_type]
            for name in names if sheet is None else _match_worksheets(source, names, sheet):
                rows = workbook.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False)
                worksheets[name] = [list(map(_format_cell, row)) for row in rows]
    except (python_calamine.CalamineError, zipfile.BadZipFile) as error:
        cause = escape_control_characters(error)
        raise InputError(f"{source} is not a readable workbook ({cause}). Save it again.") from None
    return worksheets


def _format_cell(cell: object) -> str:
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def _validate_workbook_extent(source: str, path: Path) -> None:
    """Rejects a sparse worksheet: calamine allocates its bounding rectangle, so one stray cell can take gigabytes."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        validate_size(source, byte_count=sum(member.file_size for member in archive.infolist()))
        for member_name in archive.namelist():
            if not re.fullmatch(r"xl/worksheets/[^/]+\.xml", member_name):
                continue
            cell_count, last_column, row_count = _measure_worksheet(archive, member_name)
            column_count = 0
            for letter in last_column:
                column_count = 26 * column_count + ord(letter) - ord("A") + 1
            if column_count * row_count > max(_MAX_SPARSE_CELL_COUNT, 20 * cell_count) or column_count > MAX_COLUMNS:
                raise InputError(
                    f"{source} extends to column {last_column} and row {row_count}, with {cell_count:,} non-empty "
                    f"cells. Delete any cell outside the table, which may have at most {MAX_COLUMNS} columns."
                )


def _measure_worksheet(archive: zipfile.ZipFile, member_name: str) -> tuple[int, str, int]:
    """Returns the number of non-empty cells, the letters of the last column, and the number of the last row."""
    cell_count, last_column, last_row = 0, b"", 0
    with archive.open(member_name) as file:
        partial_tag = b""
        while block := file.read(_XML_BLOCK_BYTES):
            markup, bracket, remainder = (partial_tag + block).rpartition(b">")
            partial_tag = remainder[-4096:]
            if cells := _XML_CELL_PATTERN.findall(markup + bracket):
                column_letters, row_numbers = zip(*cells)
                cell_count += len(cells)
                last_column = max({last_column, *column_letters}, key=lambda letters: (len(letters), letters))
                last_row = max(last_row, *map(int, set(row_numbers)))
    return cell_count, last_column.decode(), last_row
