"""Records: typed rows keyed by unit and time, not yet segmented into lives."""

import dataclasses
import functools
from collections import Counter
from typing import Any, Self

import numpy as np
import pandas as pd

from cmapss_jax.data.schema import Columns, TableSchema
from cmapss_jax.errors import escape_control_characters


@dataclasses.dataclass(frozen=True, eq=False)
class Records:
    """Row-aligned DataFrames of keys, outcomes and model inputs.

    `rows` always has the columns `unit` (an index into `units`), `time`, `table` (an index into `table_names`) and
    `line`. Depending on the data, it also has `failed` (1 or 0), `rul`, `criterion_value` (the reading that
    `fails_when` tests), `has_outcome` (1 in the rows of a table with an outcome column), `period_end` and, if times
    are days, months or years, `time_end`. `segmentation` adds more.
    """

    table_names: tuple[str, ...]
    units: np.ndarray  # ids as written in the data, [unit_count]
    rows: pd.DataFrame
    settings: pd.DataFrame
    sensors: pd.DataFrame
    categories: pd.DataFrame
    columns: Columns  # the headers of the unit, cycle, rul and failed columns, and the inputs that the user specified
    is_dated: bool = False  # whether times are days since 1970 instead of ages
    date_order: str | None = None
    code_column: str | None = None  # for an event log, the column of `categories` that contains the event codes
    excluded_columns: dict[str, str] = dataclasses.field(default_factory=dict)  # column name to reason
    # The columns are `unit` (the id as written in the data), `time` and `reason`.
    excluded_rows: pd.DataFrame = dataclasses.field(
        default_factory=lambda: pd.DataFrame(columns=["unit", "time", "reason"])
    )
    schema: TableSchema = dataclasses.field(default_factory=TableSchema)

    @property
    def source(self) -> str:
        """Names of the tables, for messages."""
        if len(self.table_names) > 2:
            return f"{self.table_names[0]} and {len(self.table_names) - 1} more"
        return " and ".join(self.table_names)

    @property
    def is_life_table(self) -> bool:
        """Whether each row is a unit's whole life, with covariates in place of readings."""
        return "failure_interval" in self.rows

    @property
    def excluded_row_counts(self) -> dict[str, int]:
        """Number of excluded rows, by reason."""
        return dict(Counter(self.excluded_rows["reason"].tolist()))

    @functools.cached_property
    def unit_index(self) -> np.ndarray:
        """Index of each row's unit, shape [row_count]."""
        return self.rows["unit"].to_numpy()

    @functools.cached_property
    def times(self) -> np.ndarray:
        """Ages, or days since 1970, shape [row_count]."""
        return self.rows["time"].to_numpy()

    @functools.cached_property
    def time_step(self) -> float:
        """Median time between consecutive rows of a unit. The rows must be sorted."""
        steps = np.diff(self.times)[np.diff(self.unit_index) == 0]
        return float(np.median(steps)) if len(steps) else 1.0

    def format_location(self, row_index: int) -> str:
        """Formats a row's table and line number for a message."""
        return f"{self.table_names[self.rows['table'].iat[row_index]]}, row {self.rows['line'].iat[row_index]}"

    def format_unit(self, row_index: int) -> str:
        """Formats a row's unit id for a message."""
        return f"unit {escape_control_characters(self.units[self.unit_index[row_index]])}"

    def take_rows(self, selection: np.ndarray) -> Self:
        """Selects rows by a boolean mask or an index array."""
        frames: dict[str, Any] = {
            name: getattr(self, name).iloc[selection].reset_index(drop=True)
            for name in ("rows", "settings", "sensors", "categories")
        }
        return dataclasses.replace(self, **frames)

    def exclude_rows(self, mask: np.ndarray, reason: str) -> Self:
        """Drops the rows in `mask`, and appends them to `excluded_rows`."""
        excluded = pd.DataFrame({"unit": self.units[self.unit_index[mask]], "time": self.times[mask], "reason": reason})
        if len(self.excluded_rows):
            excluded = pd.concat([self.excluded_rows, excluded], ignore_index=True)
        return dataclasses.replace(self.take_rows(~mask), excluded_rows=excluded)

    def assign_columns(self, **columns: np.ndarray) -> Self:
        """Adds or replaces columns of `rows`."""
        return dataclasses.replace(self, rows=self.rows.assign(**columns))


def find_segments(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the start and (exclusive) stop indices of each sequence of equal consecutive labels."""
    starts = np.flatnonzero(np.append(True, labels[1:] != labels[:-1]))
    return starts, np.append(starts[1:], len(labels))
