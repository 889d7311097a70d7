"""Identification of units across tables: which ids, spellings, files and directories are one unit."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from cmapss_jax.data.records import Records
from cmapss_jax.data.table_parsing import get_table_stem
from cmapss_jax.errors import InputError, format_names, logger
from cmapss_jax.io.parsing import factorize_ids, normalize_id

_MIN_OVERLAP_FRACTION = 0.5  # of the shortest series, in time and in rows
_MIN_EXCESS_DIFFERENCE = 0.5  # between series, relative to the difference between consecutive rows of one
_MIN_ALTERNATION_COUNT = 20  # to compare series that share no time
_SAMPLE_ROW_COUNT = 100_000


def name_units(parts: Sequence[Records], paths: Sequence[Path | None], unit_from: str | None) -> list[Records]:
    """Names the unit of each table without a unit column after its file or its directory."""
    path_by_index = {
        index: path.absolute() for index, path in enumerate(paths) if path and not parts[index].columns.unit
    }
    if unit_from == "directory" and not path_by_index and not all(part.columns.unit for part in parts):
        raise InputError("--unit_from=directory requires files. Add a unit column to each DataFrame.")
    files = pd.DataFrame(
        [
            (get_table_stem(path.name), str(path.parent), parts[index].times.min(), parts[index].times.max())
            for index, path in path_by_index.items()
        ],
        index=list(path_by_index),
        columns=["file", "directory", "start", "end"],
    )
    unit_from = unit_from or _infer_unit_source(files, parts[0])
    names = files["file"]
    if unit_from == "directory":
        names = files["directory"].map(lambda directory: Path(directory).name)
        names = names if names.nunique() == files["directory"].nunique() else files["directory"]
    elif unit_from is None and names.duplicated().any():
        names = pd.Series([_get_path_stem(parts[index]) for index in files.index], files.index)
    return [
        dataclasses.replace(part, units=factorize_ids([names[index]])[0]) if index in path_by_index else part
        for index, part in enumerate(parts)
    ]


def _get_path_stem(part: Records) -> str:
    return str(Path(part.source).parent / get_table_stem(part.source))


def _infer_unit_source(files: pd.DataFrame, first: Records) -> str | None:
    """Returns "file" if files of one name continue one another, "directory" if those of one directory do, or None."""

    def are_consecutive(key: str) -> bool:
        groups = files.sort_values("start").groupby(key)
        has_groups = 1 < groups.ngroups < len(files)
        return has_groups and not (groups["start"].shift(-1) < files.sort_values("start")["end"]).any()

    sources = list(filter(are_consecutive, ("file", "directory")))
    # Specimens that one rig tested in turn are also consecutive by date, but their file names do not recur.
    if len(sources) > 1 or (sources == ["directory"] and first.is_dated and not files["file"].duplicated().any()):
        raise InputError(
            f"{first.source} and the other files have no unit column, and those in each directory are consecutive in "
            "time. Add --unit_from=directory if a directory is one unit, or --unit_from=file if a file name is."
        )
    if sources:
        logger.info(f"{first.source} and the other files have no unit column. Each {sources[0]} name is one unit.")
    return next(iter(sources), None)


def prefix_ids(parts: Sequence[Records]) -> list[Records]:
    """Prefixes each table's ids with the shortest of its name, its path and its position that is unique."""
    prefixes = [get_table_stem(part.source).removeprefix("train_").removeprefix("test_") for part in parts]
    if len(set(prefixes)) < len(prefixes):
        prefixes = [_get_path_stem(part) for part in parts]
    if len(set(prefixes)) < len(prefixes):
        prefixes = [str(number) for number in range(1, len(parts) + 1)]
    return [
        dataclasses.replace(
            part, units=np.array([f"{prefix}/{unit}" if part.columns.unit else prefix for unit in part.units], object)
        )
        for prefix, part in zip(prefixes, parts)
    ]


def are_different_units(records: Records, series: np.ndarray) -> bool:
    """Returns whether the series that share an id cover the same times with unrelated readings.

    Args:
        records: Sorted records.
        series: Label of each row's table or spelling, shape [row_count].
    """
    is_junction = (np.diff(records.unit_index) == 0) & (np.diff(series) != 0)
    row_indices = np.flatnonzero(np.isin(records.unit_index, records.unit_index[1:][is_junction]))
    rows = pd.DataFrame({"unit": records.unit_index, "series": series, "time": records.times}).iloc[row_indices]
    spans = rows.groupby("series")["time"].agg(["min", "max"])
    if not spans["max"].min() - spans["min"].max() >= _MIN_OVERLAP_FRACTION * (spans["max"] - spans["min"]).min():
        return False
    time_counts = rows.groupby(["unit", "series"])["time"].nunique().groupby("unit").min()
    if is_junction.sum() < _MIN_OVERLAP_FRACTION * time_counts.sum():
        return False

    rows = rows.iloc[:_SAMPLE_ROW_COUNT]
    # The square root limits the weight of outliers, and unlike a median it keeps sparse counts informative.
    readings = records.sensors.iloc[rows.index]
    within = np.sqrt(readings.groupby([rows["unit"], rows["series"]]).diff().abs()).mean()
    differences = np.sqrt(readings.diff().abs())
    is_junction = (rows["unit"].diff() == 0) & (rows["series"].diff() != 0)
    is_tied = is_junction & (rows["time"].diff() == 0)
    within = within.where(within > 0)
    if is_tied.sum() >= _MIN_OVERLAP_FRACTION * time_counts.loc[rows["unit"].unique()].sum():
        return bool((differences[is_tied].mean() / within).dropna().median() > _MIN_EXCESS_DIFFERENCE)
    # One unit's readings are no further apart across its interleaved series than within each.
    excess = (differences[is_junction].mean() / within).max() - 1
    return bool(is_junction.sum() >= _MIN_ALTERNATION_COUNT and excess > _MIN_EXCESS_DIFFERENCE)


def _get_spelling_key(unit: object) -> str:
    key = re.sub(r"(?<!\d)0+(?=\d)", "", normalize_id(unit).casefold())
    return re.sub(r"(?<=[^\W\d])[-_ ]+(?=\d)", "", key)


def merge_spellings(records: Records) -> Records:
    """Merges ids that differ only in letter case or padding, unless their rows conflict. `records` is sorted."""
    if records.units.dtype != object:  # integers have one spelling
        return records
    keys = pd.Series([_get_spelling_key(unit) for unit in records.units])
    if not keys.duplicated().any():
        return records
    ids, bounds = records.units.astype(object), np.searchsorted(records.unit_index, np.arange(len(keys) + 1))
    separate_ids, merged_ids = [], []
    for unit_indices in keys[keys.duplicated(keep=False)].groupby(keys).groups.values():
        row_indices = np.concatenate([np.arange(bounds[unit], bounds[unit + 1]) for unit in unit_indices])
        group = records.take_rows(row_indices[np.argsort(records.times[row_indices], kind="stable")])
        if are_different_units(group.assign_columns(unit=np.zeros(len(row_indices), int)), group.unit_index):
            separate_ids += ids[unit_indices].tolist()
        else:
            merged_ids += ids[unit_indices].tolist()
            ids[unit_indices] = ids[unit_indices[0]]
    for group_ids, conclusion in (
        (separate_ids, "conflict, so they are separate units"),
        (merged_ids, "are one series"),
    ):
        if group_ids:
            logger.warning(
                f"{records.source}: the ids {format_names(group_ids)} differ only in letter case or padding. "
                f"Their rows {conclusion}."
            )
    units, unit_indices = factorize_ids(ids.tolist())
    return dataclasses.replace(records.assign_columns(unit=unit_indices[records.unit_index]), units=units)
