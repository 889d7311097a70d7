"""Table writers. Strings are escaped against spreadsheet formula injection and terminal control sequences."""

import gzip
import re
from pathlib import Path
from typing import IO, cast

import pandas as pd
import pyarrow as pa
import pyarrow.csv

from cmapss_jax.errors import escape_control_characters
from cmapss_jax.io.atomic import atomic_write
from cmapss_jax.io.suffixes import OUTPUT_TABLE_SUFFIXES, PARQUET_SUFFIXES, validate_suffix

_DEFAULT_DECIMALS = 4


def write_table(
    table: pd.DataFrame, path: str | Path, headerless_txt: bool = False, decimals: int | None = _DEFAULT_DECIMALS
) -> None:
    """Writes a table atomically.

    Args:
        table: The table. Its index is not written.
        path: Output file. The suffix selects the format, CSV by default; a final .gz compresses delimited text.
        headerless_txt: Whether a .txt file is space-separated and has no header, like the C-MAPSS files.
        decimals: Number of decimal digits in delimited text, or None for full precision.
    """
    suffix = validate_suffix(path, OUTPUT_TABLE_SUFFIXES)
    is_headerless = headerless_txt and suffix.startswith(".txt")
    separator = " " if is_headerless else "\t" if suffix.startswith(".tsv") else ","
    with atomic_write(path) as temporary_path:
        if suffix in PARQUET_SUFFIXES:
            table.to_parquet(temporary_path, index=False)
            return
        is_compressed = suffix.endswith(".gz")
        with gzip.open(temporary_path, "wb", compresslevel=1) if is_compressed else temporary_path.open("wb") as file:
            write_csv(table, cast(IO[bytes], file), separator, not is_headerless, decimals)


def write_csv(
    table: pd.DataFrame,
    file: IO[bytes],
    separator: str = ",",
    header: bool = True,
    decimals: int | None = _DEFAULT_DECIMALS,
) -> None:
    """Writes a table as delimited text to a binary stream. `decimals=None` keeps full precision."""
    columns, needs_quotes = {}, False
    for name, column in table.items():
        if pd.api.types.is_numeric_dtype(column):
            columns[name] = pa.array(column if decimals is None else column.round(decimals), from_pandas=True)
            continue
        codes, unique_values = pd.factorize(column, use_na_sentinel=False)
        cells = ["" if pd.isna(value) else _escape_cell(str(value)) for value in unique_values]
        needs_quotes |= any(_has_reserved_character(cell, separator) for cell in cells)
        columns[name] = pa.array([cell or None for cell in cells], pa.string()).take(codes)
    if header:
        column_names = [_quote_cell(_escape_cell(str(name)), separator) for name in table.columns]
        file.write(separator.join(column_names).encode() + b"\n")
    quoting_style = "needed" if needs_quotes else "none"
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter=separator, quoting_style=quoting_style)
    pyarrow.csv.write_csv(pa.table(columns), file, options)


def _escape_cell(cell: str) -> str:
    cell = escape_control_characters(cell)
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(r"[-+]\d+(\.\d+)?", cell)
    return "'" + cell if is_formula else cell


def _has_reserved_character(cell: str, separator: str) -> bool:
    # Some spreadsheets also split at semicolons, and would evaluate a formula after one.
    return bool(re.search(f'[";{separator}]', cell))


def _quote_cell(cell: str, separator: str) -> str:
    return '"' + cell.replace('"', '""') + '"' if _has_reserved_character(cell, separator) else cell
