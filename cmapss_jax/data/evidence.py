"""Tests of whether a column's values support a role that its header proposes."""

import dataclasses
import functools
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from cmapss_jax.io import parsing
from cmapss_jax.io.raw_table import RawTable

# The fraction of rows or steps that must show a property. The remainder allows for resets, gaps and typing errors.
MIN_SUPPORT_FRACTION = 0.9
_SAMPLE_ROW_COUNT = 20_000


def is_mostly_true(mask: np.ndarray) -> bool:
    """Returns whether `mask` is nonempty, and true in at least `MIN_SUPPORT_FRACTION` of its elements."""
    return bool(len(mask) and np.mean(mask) >= MIN_SUPPORT_FRACTION)


@dataclasses.dataclass(frozen=True, eq=False)
class RowSample:
    """The rows of a table's first units, sorted by unit and then by `times`, or without them in file order.

    Attributes:
        table: The table.
        row_indices: The sampled rows, shape [sample_count].
        unit_index: Index of each sampled row's unit, shape [sample_count].
        times: Each sampled row's time, shape [sample_count], or None if the time column is not resolved yet.
    """

    table: RawTable
    row_indices: np.ndarray
    unit_index: np.ndarray
    times: np.ndarray | None = None

    def sort_by_time(self, times: np.ndarray) -> "RowSample":
        """Returns the sample sorted by unit and then by `times`, shape [sample_count]."""
        order = np.lexsort((times, self.unit_index))
        return RowSample(self.table, self.row_indices[order], self.unit_index[order], times[order])

    @functools.cached_property
    def is_same_unit(self) -> np.ndarray:
        """True where a row and the next belong to one unit, shape [sample_count - 1]."""
        return np.diff(self.unit_index) == 0

    def get_codes(self, column_index: int) -> np.ndarray:
        """Returns an integer for each distinct cell, in order of appearance, shape [sample_count]."""
        cells = self.table.columns[column_index].take(self.row_indices).combine_chunks()
        return cells.dictionary_encode(null_encoding="encode").indices.to_numpy()

    def get_numbers(self, column_index: int) -> np.ndarray:
        """Returns the cells as floats, with NaN for any other content, shape [sample_count]."""
        cells = self.table.columns[column_index].take(self.row_indices)
        try:
            return cells.cast(pa.float64(), safe=False).to_numpy()
        except pa.ArrowInvalid:
            return np.asarray(pd.to_numeric(cells.to_pandas().str.replace(",", "."), errors="coerce"), float)

    def get_steps(self, column_index: int) -> np.ndarray:
        """Returns the differences of a numeric column between consecutive rows of a unit, without NaN."""
        steps = np.diff(self.get_numbers(column_index))[self.is_same_unit]
        return steps[~np.isnan(steps)]

    def find_duplicates(self, *column_indices: int) -> np.ndarray:
        """Returns True where an earlier row has the same unit, time and cells, shape [sample_count]."""
        keys = [self.unit_index, *map(self.get_codes, column_indices), *([] if self.times is None else [self.times])]
        return pd.DataFrame(dict(enumerate(keys))).duplicated().to_numpy()

    def is_key(self, *column_indices: int) -> bool:
        """Returns whether the columns distinguish the rows of each unit."""
        return is_mostly_true(~self.find_duplicates(*column_indices))

    def is_static(self, column_index: int) -> bool:
        """Returns whether a column is constant within every unit."""
        return not np.diff(self.get_codes(column_index))[self.is_same_unit].any()

    def is_monotone(self, column_index: int) -> bool:
        """Returns whether a numeric column changes within units, and nearly always in one direction."""
        steps = self.get_steps(column_index)
        is_increase = steps[steps != 0] > 0
        return is_mostly_true(is_increase) or is_mostly_true(~is_increase)

    def is_row_index(self, column_index: int) -> bool:
        """Returns whether a column has integers that never repeat within a unit."""
        return has_integers(self.table, column_index) and not self.is_static(column_index) and self.is_key(column_index)

    def is_row_number(self, column_index: int) -> bool:
        """Returns whether a column counts the table's rows across several units that each have several."""
        if self.is_same_unit.all() or not is_mostly_true(self.is_same_unit):
            return False
        return has_integers(self.table, column_index) and np.ptp(self.get_numbers(column_index) - self.row_indices) == 0


def sample_rows(table: RawTable, row_indices: np.ndarray, unit_index: np.ndarray) -> RowSample:
    """Samples whole units, up to about `_SAMPLE_ROW_COUNT` rows. `unit_index` has the shape of `row_indices`."""
    last_unit = np.searchsorted(np.cumsum(np.bincount(unit_index)), _SAMPLE_ROW_COUNT)
    selection = np.flatnonzero(unit_index <= last_unit)
    selection = selection[np.argsort(unit_index[selection], kind="stable")][: 2 * _SAMPLE_ROW_COUNT]
    return RowSample(table, row_indices[selection], unit_index[selection])


def sample_table(table: RawTable, unit_columns: Sequence[int] = ()) -> RowSample:
    """Samples a table whose unit ids are in `unit_columns`. Without them, the table is one unit."""
    row_indices = np.arange(len(table.line_numbers))
    unit_index = parsing.parse_ids(table, unit_columns, row_indices)[1] if unit_columns else np.zeros_like(row_indices)
    return sample_rows(table, row_indices, unit_index)


def has_integers(table: RawTable, column_index: int) -> bool:
    """Returns whether a column is numeric, and has no fractional part."""
    is_numeric = parsing.infer_column_type(table, column_index) == "numbers"
    return is_numeric and not any(
        re.search(r"[.,]\d*[1-9]", cell) for cell in parsing.sample_cells(table, column_index)
    )


def has_identifiers(table: RawTable, column_index: int) -> bool:
    """Returns whether a column has text or integers, unlike a continuous reading or a date."""
    return parsing.infer_column_type(table, column_index) == "text" or has_integers(table, column_index)
