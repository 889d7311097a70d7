"""Parsing of delimited text, with inference of the separator and the header row."""

import csv
import re
import statistics
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from cmapss_jax.errors import InputError, escape_control_characters
from cmapss_jax.io.parsing import DATE_PATTERN, get_name_stem, normalize_name
from cmapss_jax.io.raw_table import HeaderHints, RawTable, validate_size

type Row = Sequence[str]

PREVIEW_ROW_COUNT = 120  # the separator and the header are inferred from this many leading rows
_PREVIEW_BYTE_COUNT = 2**21
_MAX_PREVIEW_LINE_LENGTH = 100_000  # below the field size limit of the csv module
_WHITESPACE = " "
_SEPARATORS = ("\t", ";", ",", "|", _WHITESPACE)
_NUMBER_PATTERN = re.compile(r"\s*[-+\u2212]?(\d([\d.,]|[' \xa0\u202f]\d{3}(?!\d))*|[.,]\d+)([eE][-+]?\d+)?\s*")
_CLOCK_TIME_PATTERN = re.compile(r"([\sTZ\d:.,+/-]|[AaPp]\.?[Mm]|UTC|GMT)*")
_UNCLOSED_QUOTE_MESSAGE = "a quotation mark is not closed, so the cell includes the following rows. Close or delete it."


def parse_delimited(source: str, content: bytes, hints: HeaderHints) -> RawTable:
    """Parses delimited text.

    Args:
        source: Name of the file, for error messages.
        content: The text, in UTF-8.
        hints: Column names that identify the header row.

    Returns:
        A table of string columns.
    """
    if b"\0" in content[:4096]:
        raise InputError(f"{source} is not text. Save it as UTF-8 CSV, or use the suffix .xlsx, .parquet or .gz.")

    lines = [line.decode(errors="ignore") for line in content[:_PREVIEW_BYTE_COUNT].splitlines()[:PREVIEW_ROW_COUNT]]
    rows_by_separator = {separator: [_split_line(line, separator) for line in lines] for separator in _SEPARATORS}
    separator = _select_separator(rows_by_separator)
    header, start_index = find_header(source, rows_by_separator[separator], hints)
    if start_index == len(lines) < PREVIEW_ROW_COUNT:
        return RawTable(source, header, [pa.chunked_array([], pa.string()) for _ in header], np.arange(0))
    if start_index > 1 and all(line.count('"') % 2 for line in lines[start_index - 1 : start_index + 1]):
        start_index -= 1  # the first data row has a two-line cell before its first number
    if separator == _WHITESPACE:
        content = _collapse_whitespace(content)
    table = _parse_rows(source, content, separator, header, start_index)
    if b'"' in content:
        _validate_quotes(table, separator)
    return _drop_repeated_headers(table)


def _drop_repeated_headers(table: RawTable) -> RawTable:
    """Drops the copies of the header that concatenating files leaves. Their first cell may have a byte order mark."""
    is_header = None
    for name, column in list(zip(table.header, table.columns))[1:]:
        if name and not _is_value(name):
            matches = pc.equal(column, name).fill_null(False)
            is_header = matches if is_header is None else pc.and_(is_header, matches)
            if not pc.any(is_header).as_py():
                return table
    if is_header is None or pc.all(is_header).as_py():
        return table
    is_data = ~is_header.to_numpy()
    columns = [column.filter(is_data) for column in table.columns]
    return RawTable(table.source, table.header, columns, table.line_numbers[is_data])


def _split_line(line: str, separator: str) -> list[str]:
    if line.lstrip().startswith("#") and not count_values(line.split(separator)[1:]):
        line = line.lstrip("# ")  # NumPy writes the header as a comment
    if separator == _WHITESPACE:
        line = line.replace("\t", " ").strip()
    return next(csv.reader([line[:_MAX_PREVIEW_LINE_LENGTH]], delimiter=separator, skipinitialspace=True), [])


def _select_separator(rows_by_separator: dict[str, list[list[str]]]) -> str:
    """Returns the separator with the best score. Whitespace loses to any that splits a header like the rows."""
    ranked = sorted(_SEPARATORS, key=lambda name: _score_separator(rows_by_separator[name], name), reverse=True)
    delimiter = next(name for name in ranked if name != _WHITESPACE)
    rows = rows_by_separator[delimiter]
    column_count = statistics.mode([len(row) for row in rows if count_values(row)] or [0])
    has_header = column_count > 1 and any(len(row) == column_count and not count_values(row) for row in rows)
    return delimiter if has_header else ranked[0]


def _score_separator(rows: Sequence[Row], separator: str) -> tuple[float, int]:
    """Rewards cells that are single values, and penalizes unsplit cells such as '5;3'."""
    cells = [cell for row in rows if len(row) > 1 for cell in row if cell.strip()]
    unsplit_count = sum(bool(re.search(r"\d[;\t|]\s*-?\d", cell)) for cell in cells)
    score = count_values(cells) - 3 * unsplit_count
    if separator == _WHITESPACE:
        return score / 2, 0  # spaces also occur inside cells and next to other separators
    return score, len(cells)


def _collapse_whitespace(content: bytes) -> bytes:
    content = content.replace(b"\t", b" ").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    while b"  " in content:
        content = content.replace(b"  ", b" ")
    return content.replace(b" \n", b"\n").replace(b"\n ", b"\n").strip(b" ")


def _parse_rows(source: str, content: bytes, separator: str, header: list[str], start_index: int) -> RawTable:
    skipped_line_numbers, ragged_rows = [], []

    def handle_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
        is_empty = not row.text.strip(separator + ' \t"`\x1a')
        is_comment = row.text.lstrip().startswith("#") and not count_values(row.text.split(separator)[1:2])
        if is_empty or (is_comment and "\n" not in row.text.strip()):
            skipped_line_numbers.append(row.number)
            return "skip"
        ragged_rows.append(row)
        return "error"

    def read_csv(use_threads: bool) -> pa.Table:
        names = [str(index) for index in range(len(header))]
        read_options = pyarrow.csv.ReadOptions(
            use_threads=use_threads, skip_rows=start_index, column_names=names, block_size=2**22
        )
        parse_options = pyarrow.csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=content.rfind(b'"') > content.find(b"\n") or b"\n" not in content,
            ignore_empty_lines=False,
            invalid_row_handler=None if use_threads else handle_invalid_row,
        )
        convert_options = pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()), check_utf8=False, strings_can_be_null=True, null_values=[""]
        )
        return pyarrow.csv.read_csv(pa.BufferReader(content), read_options, parse_options, convert_options)

    try:
        try:
            arrow_table = read_csv(use_threads=True)
        except pa.ArrowInvalid:
            arrow_table = read_csv(use_threads=False)  # only the single-threaded reader reports row numbers
    except pa.ArrowInvalid as error:
        raise InputError(_describe_parse_error(source, content, len(header), ragged_rows, error)) from None
    line_numbers = start_index + 1 + np.arange(len(arrow_table) + len(skipped_line_numbers))
    skipped_indices = np.array(skipped_line_numbers, int) - start_index - 1
    return RawTable(source, header, arrow_table.columns, np.delete(line_numbers, skipped_indices))


def _describe_parse_error(
    source: str, content: bytes, column_count: int, ragged_rows: Sequence[pyarrow.csv.InvalidRow], error: Exception
) -> str:
    if ragged_rows and ragged_rows[0].text.count('"') % 2:
        return f"{source}, row {ragged_rows[0].number}: {_UNCLOSED_QUOTE_MESSAGE}"
    if ragged_rows:
        return (
            f"{source}, row {ragged_rows[0].number} has {ragged_rows[0].actual_columns} cells, expected "
            f"{column_count}. The file may be truncated: export it again, or correct or delete that row."
        )
    if unbalanced_line := re.search(rb'(?m)^(?:[^"\n]*+"[^"\n]*+")*+[^"\n]*+"[^"\n]*+$', content):
        line_number = content.count(b"\n", 0, unbalanced_line.start()) + 1
        return f"{source}, row {line_number}: {_UNCLOSED_QUOTE_MESSAGE}"
    return f"{source} cannot be parsed as a table ({escape_control_characters(error)}). Export it again."


def _validate_quotes(table: RawTable, separator: str) -> None:
    """Rejects a multiline quoted cell that contains more fields than a row has."""
    for column_index, column in enumerate(table.columns):
        buffers = (chunk.buffers()[2].to_pybytes() for chunk in column.chunks)
        if not any(b"\n" in text or b"\r" in text for text in buffers):  # far faster than a search of each cell
            continue
        is_multiline = pc.match_substring_regex(column, "[\r\n]").fill_null(False).to_numpy()
        for row_index in np.flatnonzero(is_multiline).tolist():
            fields = re.split(f"[{separator}\r\n]", column[row_index].as_py())
            if len(fields) > len(table.header) and count_values(fields) > 1:
                raise InputError(f"{table.format_location(row_index, column_index)}: {_UNCLOSED_QUOTE_MESSAGE}")


def find_header(source: str, rows: Sequence[Row], hints: HeaderHints) -> tuple[list[str], int]:
    """Finds the header among a table's leading rows, skipping titles, notes and a row of measurement units.

    Returns:
        The column names, and the index of the first data row.
    """
    value_counts = [count_values(row) for row in rows]
    if not any(value_counts):  # a table without numbers, such as each unit's model, is identified by its key column
        for index, row in enumerate(rows):
            if len(row) > 1 and count_key_names(row, hints):
                return [cell.strip() for cell in row], index + 1
        raise InputError(f"{source} has no rows of numbers. It may be empty or truncated; export it again.")

    median_count = statistics.median_high(count for count in value_counts if count)
    data_row_indices = [index for index, count in enumerate(value_counts) if count >= median_count]
    column_count = statistics.mode(len(rows[index]) for index in data_row_indices)
    validate_size(source, column_count=column_count)
    first_data_index = next(index for index in data_row_indices if len(rows[index]) >= column_count - 1)
    if _is_pandas_range_header(rows[first_data_index], column_count):
        return hints.make_default_header(column_count), first_data_index + 1

    header_index = _select_header_row(rows[: first_data_index + 1], column_count, hints)
    if header_index is None:
        start_index = next(index for index, count in enumerate(value_counts) if count >= min(2, median_count))
        return hints.make_default_header(column_count), start_index

    start_index = header_index + 1
    while start_index < len(rows) and not value_counts[start_index] and not _has_unsplit_cell(rows[start_index]):
        start_index += 1
    if start_index == len(rows):
        raise InputError(f"{source} has a header but no rows. It may be truncated; export it again.")
    next_row = rows[header_index + 1]
    if median_count == 1 and len(next_row) == column_count and next_row[0].strip():
        start_index = header_index + 1  # in a table of mostly strings, a row without a value is still data
    header = [cell.strip() for cell in rows[header_index]]
    if len(header) == column_count - 1 and rows[first_data_index][-1].strip():
        header.insert(0, "")  # R writes no header for its row names
    if any(header[column_count:]):
        raise InputError(
            f"{source}: the header has {len(header)} cells but the rows have {column_count}. Export it again."
        )
    return (header + [""] * column_count)[:column_count], start_index


def count_values(row: Row) -> int:
    """Counts the cells that are numbers or dates."""
    return sum(map(_is_value, row))


def count_key_names(row: Row, hints: HeaderHints) -> int:
    """Counts the distinct cells that match `hints.key_names` or `hints.key_pattern`."""
    key_names = {normalize_name(name) for name in hints.key_names if not name.isdigit()}
    return sum(
        normalize_name(cell) in key_names
        or bool(hints.key_pattern and re.fullmatch(hints.key_pattern, get_name_stem(cell)))
        for cell in set(row)
    )


def _is_value(cell: str) -> bool:
    if _NUMBER_PATTERN.fullmatch(cell):
        return True
    date_match = DATE_PATTERN.match(cell.strip())
    return bool(date_match and _CLOCK_TIME_PATTERN.fullmatch(cell.strip(), date_match.end()))


def _has_unsplit_cell(row: Row) -> bool:
    """Returns whether an unclosed quotation mark has merged several numbers into one cell."""
    return any(len(re.findall(r"\d[,;\t|]|[,;\t|]\d", cell)) > 1 for cell in row)


def _is_pandas_range_header(row: Row, column_count: int) -> bool:
    expected_cells = [str(index) for index in range(column_count - 3, column_count)]
    return column_count > 3 and row[0].strip() in ("", "0") and [cell.strip() for cell in row[-3:]] == expected_cells


def _select_header_row(rows: Sequence[Row], column_count: int, hints: HeaderHints) -> int | None:
    """Ranks rows by key names, then distinct labels, then closeness to `column_count`. The last row wins a tie."""
    candidates = []
    for index, row in enumerate(rows):
        labels = {cell.strip() for cell in row if cell.strip() and not _is_value(cell)}
        if not labels or len(row) < column_count - 2:
            continue
        key_count = count_key_names(row, hints)
        if key_count >= 2 or (not count_values(row) and len(labels) >= column_count / 2):
            candidates.append((key_count, len(labels), -abs(len(row) - column_count), index))
    return max(candidates)[-1] if candidates else None
