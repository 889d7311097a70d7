"""The untyped table that every reader returns, and the limits on its size."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from cmapss_jax.errors import InputError, escape_control_characters

MAX_BYTES = 4 * 2**30
MAX_ROWS = 20_000_000
MAX_COLUMNS = 500


@dataclasses.dataclass(frozen=True)
class RawTable:
    """The cells of one file or DataFrame, before type and role inference.

    Attributes:
        source: Name of the file or DataFrame, escaped for use in messages.
        header: Column names.
        columns: One array of cells per column, each of shape [row_count].
        line_numbers: One-based row numbers in the source, shape [row_count].
        path: The file, or None for a DataFrame.
        missing_values: Sentinel values that the user specified, which are parsed as missing.
        cache: Results of the functions that `cache_by_table` decorates.
    """

    source: str
    header: list[str]
    columns: list[pa.ChunkedArray]
    line_numbers: np.ndarray
    path: Path | None = None
    missing_values: tuple[str, ...] = ()
    cache: dict[tuple, Any] = dataclasses.field(default_factory=dict, init=False)

    def format_location(self, row_index: int | None, column_index: int | None = None) -> str:
        """Formats the location of a row, a column or a cell for an error message."""
        location = self.source if row_index is None else f"{self.source}, row {self.line_numbers[row_index]}"
        if column_index is None:
            return location
        return f"{location}, column '{escape_control_characters(self.header[column_index])}'"


def cache_by_table[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Memoizes a function of a table and hashable positional arguments for the lifetime of the table."""

    @functools.wraps(function)
    def get_cached_result(table: RawTable, *arguments: object) -> Result:
        key = (function, *arguments)
        if key not in table.cache:
            table.cache[key] = function(table, *arguments)
        return table.cache[key]

    return get_cached_result


@dataclasses.dataclass(frozen=True)
class HeaderHints:
    """Prior knowledge of a table's header, supplied by the caller.

    Attributes:
        key_names: Names of key columns that the user specified. They identify the header row.
        key_pattern: Regular expression that matches the stems of conventional key column names.
        default_names: Column names for a headerless table that has this many columns.
    """

    key_names: Sequence[str] = ()
    key_pattern: str = ""
    default_names: Sequence[str] = ()

    def make_default_header(self, column_count: int) -> list[str]:
        """Returns `default_names` if they fit `column_count`, and otherwise one-based column numbers."""
        # Some readers turn trailing spaces, as in the C-MAPSS files, into up to two empty columns.
        if self.default_names and column_count - len(self.default_names) in (0, 1, 2):
            return [*self.default_names, "", ""][:column_count]
        return [str(number) for number in range(1, column_count + 1)]


def validate_size(source: str, byte_count: int = 0, row_count: int = 0, column_count: int = 0) -> None:
    """Raises `InputError` if a count exceeds its limit."""
    limits = ((byte_count, MAX_BYTES, "bytes"), (row_count, MAX_ROWS, "rows"), (column_count, MAX_COLUMNS, "columns"))
    for count, limit, quantity in limits:
        if count > limit:
            remedy = "Split or subsample it."
            if quantity == "columns":
                remedy = "Delete some, or if it has one for each unit or time, reshape it to a row for each (melt)."
            raise InputError(f"{source} has more than {limit:,} {quantity}, which is the limit. {remedy}")


def convert_dataframe(source: str, frame: pd.DataFrame, hints: HeaderHints) -> RawTable:
    """Converts the columns and the named index levels of `frame` to a `RawTable`."""
    validate_size(source, row_count=len(frame), column_count=frame.shape[1])
    frame = frame.reset_index([name for name in frame.index.names if name is not None and name not in frame])
    columns = [pa.chunked_array([_convert_series(column)]) for _, column in frame.items()]
    header = [str(name) for name in frame.columns]
    if header == [str(index) for index in range(len(header))]:
        header = hints.make_default_header(len(header))
    return RawTable(source, header, columns, np.arange(1, len(frame) + 1))


def _convert_series(column: pd.Series) -> pa.Array:
    if isinstance(column.dtype, pd.SparseDtype):
        column = column.sparse.to_dense()
    if pd.api.types.is_timedelta64_dtype(column):
        column = column / pd.Timedelta(days=1)
    if pd.api.types.is_numeric_dtype(column) or pd.api.types.is_datetime64_any_dtype(column):
        return pa.array(column, from_pandas=True)
    try:
        return pa.array(column.astype("string"), from_pandas=True)
    except (UnicodeDecodeError, pa.ArrowInvalid):  # binary data
        return pa.nulls(len(column), pa.string())
