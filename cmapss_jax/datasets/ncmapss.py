"""Chunked access to NASA's N-CMAPSS files (Arias Chao et al. 2021): HDF5 with one row per second of flight.

Only the flight conditions (W), the measured sensors (X_s), the identifiers (A) and the RUL (Y) are read.
"""

import contextlib
import os
from collections.abc import Generator, Sequence
from pathlib import Path

import h5py
import numpy as np
import pandas as pd

from cmapss_jax.errors import InputError, escape_control_characters, format_names

SPLITS = ("dev", "test")
CHUNK_ROW_COUNT = 2**15
_MAX_FLIGHT_ROW_COUNT = 2**21
_KEY_NAMES = ["unit", "cycle"]


class Split:
    """The dev or test engines of one open file.

    Attributes:
        source: Name of the file, escaped for use in messages.
        name: "dev" or "test".
        arrays: The HDF5 dataset of each of the groups W, X_s, A and Y, shape [row_count, column_count].
        column_names: The column names of the groups W, X_s and A.
        row_count: Number of rows in each dataset.
        flights: One row per flight, with the columns of A at its first row and its row range, `start` and `stop`.
    """

    def __init__(self, source: str, file: h5py.File, name: str) -> None:
        self.source, self.name = source, name
        self.arrays = {group: file[f"{group}_{name}"] for group in ("W", "X_s", "A", "Y")}
        self.column_names = {group: _read_column_names(file[f"{group}_var"]) for group in ("W", "X_s", "A")}
        self.row_count = len(self.arrays["A"])
        for group, array in self.arrays.items():
            column_count = 1 if group == "Y" else len(self.column_names[group])
            if array.size != self.row_count * column_count or len(array) != self.row_count:
                raise InputError(
                    f"{source}: {group}_{name} has shape {array.shape}, expected {(self.row_count, column_count)}."
                )
        self.flights = self._find_flights()

    def read_columns(self, group: str, row_slice: slice, column_names: Sequence[str]) -> np.ndarray:
        """Reads columns by name, since their order differs between files. Returns shape [rows, len(column_names)]."""
        if missing_names := [name for name in column_names if name not in self.column_names[group]]:
            raise InputError(f"{self.source} lacks {format_names(missing_names)}, which the run or other files have.")
        values = self.arrays[group][row_slice]
        if list(column_names) == self.column_names[group]:
            return values
        return values[:, [self.column_names[group].index(name) for name in column_names]]

    def _find_flights(self) -> pd.DataFrame:
        key_indices = [self.column_names["A"].index(name) for name in _KEY_NAMES]
        start_indices, first_rows, previous_row = [], [], np.full(len(self.column_names["A"]), np.nan)
        for offset in range(0, self.row_count, CHUNK_ROW_COUNT):
            chunk = self.arrays["A"][offset : offset + CHUNK_ROW_COUNT]
            is_flight_start = np.zeros(len(chunk), bool)
            for key_index in key_indices:
                is_flight_start |= np.diff(chunk[:, key_index], prepend=previous_row[key_index]) != 0
            start_indices.append(offset + np.flatnonzero(is_flight_start))
            first_rows.append(chunk[is_flight_start])
            previous_row = chunk[-1]
        flights = pd.DataFrame(np.concatenate(first_rows), columns=self.column_names["A"])
        flights["start"] = np.concatenate(start_indices)
        flights["stop"] = np.append(flights["start"][1:], self.row_count)

        is_invalid = flights.duplicated(_KEY_NAMES) | ~np.isfinite(flights[_KEY_NAMES]).all(axis=1)
        is_invalid |= flights["stop"] - flights["start"] > _MAX_FLIGHT_ROW_COUNT
        if is_invalid.any():
            raise InputError(
                f"{self.source}, A_{self.name}, row {flights['start'][is_invalid].iloc[0] + 1}: each flight needs a "
                f"unit and a cycle, and at most {_MAX_FLIGHT_ROW_COUNT:,} contiguous rows."
            )
        return flights


@contextlib.contextmanager
def open_splits(path: str | os.PathLike[str], split: str) -> Generator[list[Split]]:
    """Opens a file and yields the splits that `split` selects: "dev", "test" or "all".

    A file that has only one split yields that one.
    """
    source = escape_control_characters(path)
    with contextlib.ExitStack() as exit_stack:
        with translate_errors(source):
            # HDF5 takes no lock on a file object. With locking=False it would instead reject a file that
            # this process already has open with the default locking.
            stream = exit_stack.enter_context(Path(path).expanduser().open("rb"))
            file = exit_stack.enter_context(h5py.File(stream, "r"))
            available_names = [name for name in SPLITS if len(file.get(f"A_{name}", ()))]
            if not available_names:
                raise KeyError("it has no rows in A_dev or A_test")
            selected_names = [name for name in available_names if split in (name, "all")] or available_names
            splits = [Split(source, file, name) for name in selected_names]
        yield splits


@contextlib.contextmanager
def translate_errors(source: str) -> Generator[None]:
    """Converts the exceptions that h5py raises for an invalid file to `InputError`."""
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        if "truncated" in str(error):
            raise InputError(
                f"{source} is truncated: it is shorter than its header states. Copy it again. "
                "NASA's DS08d is truncated as published, and must be excluded."
            ) from None
        cause = escape_control_characters(error)
        raise InputError(f"{source} cannot be read as HDF5 ({cause}). Copy it again.") from None
    except (KeyError, ValueError, TypeError) as error:
        cause = escape_control_characters(error)
        raise InputError(
            f"{source} is HDF5, but not laid out as N-CMAPSS is ({cause}). Save the table as CSV or Parquet."
        ) from None


def _read_column_names(dataset: h5py.Dataset) -> list[str]:
    return [name.strip() for name in dataset.asstr()[()].ravel()]
