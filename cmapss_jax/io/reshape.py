"""Layouts other than one row per unit and time: rows of tag and value, dates in several columns, and wide tables."""

import dataclasses
import itertools
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from cmapss_jax.configs.data import TimeFormat
from cmapss_jax.errors import InputError, escape_control_characters, format_names, logger
from cmapss_jax.io import dates, parsing
from cmapss_jax.io.raw_table import RawTable, validate_size

_TAG_HEADER = (
    "(tag|param(eter)?|variable|sensor|signal|metric|channel|measure(ment)?|quantity|point|field|attribute|feature)"
    "(name|id|type|code|key)?|name|key"
)
_VALUE_HEADER = r"\w*(value|reading)|val|result|measurement"
_UNIT_STEM = "unit|engine|asset|machine|device|battery|pump|turbine|vehicle|specimen"
_TIME_STEM = "cycle|day|week|month|year|hour|time|step|age"
_DATE_FIELDS = {"year": "", "month": "-", "day": "-", "hour": " ", "minute": ":", "second": ":"}  # with prefixes
_MIN_EXPLAINED_FRACTION = 0.9  # of the values' variance by the tag, since different quantities have different scales
_MAX_SCAN_GAP_FRACTION = 0.1  # of the shortest sampling interval of any tag
_MIN_WIDE_COLUMN_COUNT = 3
TAG_UNIT_HEADER = "unit (from tags)"
# A unit id ends with the first number, or else the last, that a separator follows.
_TAG_PATTERNS = (r"^(.*?\d[A-Za-z]?)[./:_ \\-]+(\D.*)$", r"^(.*\d[A-Za-z]?)[./:_ \\-]+(\D.*)$")
_MIN_TAG_UNIT_COUNT = 5  # fewer may be the numbered parts of one machine


def find_tag_columns(table: RawTable, key_indices: Sequence[int]) -> tuple[int, int] | None:
    """Returns the indices of the tag and the value column if each row holds one reading of one quantity.

    Args:
        table: The table.
        key_indices: The unit columns, if any, and then the time column.

    Raises:
        InputError: If the values suggest tags, but neither the header nor coinciding times confirm them.
    """
    stems = {index: parsing.get_name_stem(name) for index, name in enumerate(table.header) if index not in key_indices}
    types = {index: parsing.infer_column_type(table, index) for index in stems}
    named_values = [index for index, stem in stems.items() if re.fullmatch(_VALUE_HEADER, stem)]
    named_tags = [index for index in stems.keys() - named_values if re.fullmatch(_TAG_HEADER, stems[index])]
    is_named = len(named_values) == len(named_tags) == 1
    if is_named and len(key_indices) > 1:
        has_one_tag = not _factorize_rows(table, named_tags).any()  # as in an export of one file per tag
        if has_one_tag or _varies_within_units(table, key_indices[:-1], named_tags[0]):
            return named_tags[0], named_values[0]

    numeric = [index for index in stems if types[index] == "numbers" and not _is_flag(table, index)]
    if not is_named and len(numeric) != 1:
        return None
    value_index = named_values[0] if is_named else numeric[0]
    for tag_index in named_tags if is_named else [index for index in stems if types[index] == "text"]:
        if not _has_distinct_quantities(table, key_indices[:-1], tag_index, value_index):
            continue
        if is_named or np.bincount(_factorize_rows(table, key_indices)).max() > 1:
            return tag_index, value_index
        tag, value = (escape_control_characters(table.header[index]) for index in (tag_index, value_index))
        raise InputError(
            f"{table.source}: '{value}' has a different range for each '{tag}'. If these are different quantities, "
            f"pass --tag_column='{tag}' --value_column='{value}'. If they are one, pass --sensor_columns='{value}'."
        )
    return None


def split_tags(table: RawTable, tag_index: int, known_tags: Sequence[str]) -> RawTable:
    """Moves the unit id of tags such as P07.VIB to a new column, `TAG_UNIT_HEADER`.

    Args:
        table: Rows of tag and value without a unit column.
        tag_index: The column of tags.
        known_tags: The quantities that a run requires. Without any, enough ids of one form must share them.

    Returns:
        The table with split tags, or `table` itself if they contain no unit ids.
    """
    cells, codes = parsing.factorize_column(table, tag_index, slice(None))
    tags = pd.Series([str(cell or "").strip() for cell in cells], dtype=object)
    for pattern in _TAG_PATTERNS:
        parts = tags.str.extract(pattern)
        units, quantities = parts[0][tags != ""], parts[1][tags != ""]
        if units.isna().any():
            continue
        has_one_form = units.str.replace(r"\d+[A-Za-z]?", "0", regex=True).nunique() == 1
        is_shared = 2 * len(units) > units.nunique() * quantities.nunique()
        is_fleet = has_one_form and is_shared and units.nunique() >= _MIN_TAG_UNIT_COUNT
        if set(quantities) >= set(known_tags) if known_tags else is_fleet:
            logger.info(
                f"{table.source}: the tags begin with the unit ids {format_names(units.unique(), 3)}. If the file is "
                "one unit, add --unit_from=file."
            )
            unit_cells, tag_cells = (pa.chunked_array([pa.array(parts[i], pa.string()).take(codes)]) for i in (0, 1))
            columns = [tag_cells if index == tag_index else column for index, column in enumerate(table.columns)]
            return dataclasses.replace(table, header=[*table.header, TAG_UNIT_HEADER], columns=[*columns, unit_cells])
    return table


def _is_flag(table: RawTable, column_index: int) -> bool:
    return len(set(parsing.sample_cells(table, column_index))) <= 2


def _factorize_rows(table: RawTable, column_indices: Sequence[int]) -> np.ndarray:
    """Returns the index of each row's combination of cells, shape [row_count]."""
    codes = np.zeros(len(table.line_numbers), np.int64)
    for column_index in column_indices:
        cells, cell_codes = parsing.factorize_column(table, column_index, slice(None))
        codes = pd.factorize(codes * len(cells) + cell_codes)[0]
    return codes


def _varies_within_units(table: RawTable, unit_indices: Sequence[int], tag_index: int) -> bool:
    """Returns whether some unit has several tags, unlike an attribute."""
    unit_count = _factorize_rows(table, unit_indices).max(initial=0) + 1
    series_count = _factorize_rows(table, [*unit_indices, tag_index]).max(initial=0) + 1
    return bool(unit_count < series_count)


def _has_distinct_quantities(table: RawTable, unit_indices: Sequence[int], tag_index: int, value_index: int) -> bool:
    """Returns whether the tag explains the values, and each unit has equally many rows of every tag.

    The counts tell tags from an operating mode, which also explains the values.
    """
    if not _varies_within_units(table, unit_indices, tag_index):
        return False
    frame = pd.DataFrame({"value": parsing.coerce_numbers(table, value_index)[0]})
    frame = frame.assign(unit=_factorize_rows(table, unit_indices), tag=_factorize_rows(table, [tag_index])).dropna()
    explained_variance = frame.groupby("tag")["value"].transform("mean").var()
    counts = frame.groupby(["unit", "tag"]).size().groupby("unit")
    # A label that never recurs explains any values.
    is_balanced = counts.max().max() > 1 and counts.min().sum() >= _MIN_EXPLAINED_FRACTION * counts.max().sum()
    return bool(is_balanced and explained_variance > _MIN_EXPLAINED_FRACTION * frame["value"].var())


def pivot_tags(
    table: RawTable,
    unit_indices: Sequence[int],
    time_index: int,
    tag_index: int,
    value_index: int,
    time_format: TimeFormat,
    clock_index: int | None = None,
) -> RawTable:
    """Converts rows of tag and value to one row per scan, with one column per tag.

    A scan is a unit's readings of different tags at nearly the same time. It has the time and the line number of its
    last reading, so that no row contains a later value.

    Args:
        table: The table.
        unit_indices: The unit columns, which may be none.
        time_index: The column of ages or dates.
        tag_index: The column that names the quantity.
        value_index: The column of readings.
        time_format: The format of the time column.
        clock_index: The column of the time of day, if it is separate.

    Returns:
        The columns that describe a whole scan, and then the tags.
    """
    has_tag = ~parsing.is_blank(table, tag_index)
    if not has_tag.any():
        raise InputError(f"{table.format_location(None, tag_index)} is empty. Specify another --tag_column.")
    row_indices = np.flatnonzero(has_tag)
    tags, tag_codes = parsing.parse_ids(table, [tag_index], row_indices)
    validate_size(table.source, column_count=len(tags))
    units = _factorize_rows(table, unit_indices)[row_indices]
    series = units * len(tags) + tag_codes
    times, _ = dates.parse_times(table, time_index, row_indices, time_format, series, clock_index)
    order = np.lexsort((times, units))
    row_indices, tag_codes = row_indices[order], tag_codes[order]
    scans = _assign_scans(units[order], times[order], tag_codes)

    last_indices = np.zeros(scans.max() + 1, int)
    last_indices[scans] = row_indices
    validate_size(table.source, byte_count=8 * len(tags) * len(last_indices))
    header, columns, dropped_names = [], [], []
    for index, name in enumerate(table.header):
        if index in (tag_index, value_index):
            continue
        is_key = index in (*unit_indices, time_index, clock_index)
        source_indices = last_indices if is_key else _select_scan_rows(table, index, row_indices, scans, tag_codes)
        if source_indices is None:
            dropped_names.append(name)
        else:
            header.append(name)
            columns.append(table.columns[index].take(source_indices))
    value_indices = np.full((len(tags), len(last_indices)), -1)
    value_indices[tag_codes, scans] = row_indices
    columns += [table.columns[value_index].take(pa.array(indices, mask=indices < 0)) for indices in value_indices]
    logger.info(
        f"{table.source}: {len(scans):,} rows of tag and value are {len(last_indices):,} rows of {len(tags)} tags."
        + f" Excluded, since they describe single readings: {format_names(dropped_names)}." * bool(dropped_names)
    )
    header += [str(tag) for tag in tags]
    return dataclasses.replace(table, header=header, columns=columns, line_numbers=table.line_numbers[last_indices])


def _assign_scans(units: np.ndarray, times: np.ndarray, tags: np.ndarray) -> np.ndarray:
    """Returns the scan of each reading, given readings sorted by unit and time. All shapes are [reading_count]."""
    frame = pd.DataFrame({"unit": units, "time": times, "tag": tags})
    steps = frame.groupby(["unit", "tag"])["time"].diff()
    max_gap = np.nan_to_num(_MAX_SCAN_GAP_FRACTION * steps.where(steps > 0).groupby(tags).median().min())
    gaps = np.where(np.diff(units, prepend=-1) == 0, np.diff(times, prepend=np.nan), np.nan)
    frame["cluster"] = np.cumsum(~(gaps <= max_gap))
    is_repeat = frame.duplicated(["cluster", "tag"])
    if not is_repeat.any():
        return frame["cluster"].to_numpy() - 1
    # A cluster that samples a tag at several times is split by time. A duplicate reading gets a row of its own.
    is_resampled = (is_repeat & (steps > 0)).groupby(frame["cluster"]).transform("any").to_numpy()
    frame["cluster"] = np.cumsum(~(gaps <= np.where(is_resampled, 0, max_gap)))
    frame["repeat"] = frame.groupby(["cluster", "tag"]).cumcount()
    return frame.groupby(["cluster", "repeat"]).ngroup().to_numpy()


def _select_scan_rows(
    table: RawTable, column_index: int, row_indices: np.ndarray, scans: np.ndarray, tags: np.ndarray
) -> np.ndarray | None:
    """Returns the row that represents each scan in a column, or None if the column describes single readings.

    A 0/1 flag is set for a scan if it is set in any of its rows.
    """
    codes = pd.Series(_factorize_rows(table, [column_index])[row_indices])
    values = parsing.coerce_numbers(table, column_index)[0][row_indices]
    is_blank = parsing.is_blank(table, column_index)[row_indices]
    is_flag = (np.isin(values, (0, 1)) | is_blank).all()
    is_tag_property = codes.max() > 0 and codes.groupby(tags).nunique().max() == 1
    if is_tag_property or (not is_flag and codes.mask(is_blank).groupby(scans).nunique().max() > 1):
        return None
    priorities = pd.Series(np.where(is_blank, -1, values if is_flag else 0))
    return row_indices[priorities.groupby(scans).idxmax().to_numpy()]


def join_date_fields(table: RawTable, time_index: int | None) -> RawTable:
    """Replaces the columns year, month and so on by a column of dates, unless `time_index` is another column."""
    stems = [parsing.get_name_stem(name) for name in table.header]
    indices = [stems.index(field) for field in itertools.takewhile(stems.__contains__, _DATE_FIELDS)]
    if len(indices) < 2 or time_index not in (None, *indices):
        return table
    if not all(re.fullmatch(r"(19|20)\d\d(\.0)?", cell) for cell in parsing.sample_cells(table, indices[0])):
        return table
    parts = []
    for index, prefix in zip(indices, _DATE_FIELDS.values()):
        cells = pc.utf8_lpad(table.columns[index].cast(pa.string()), 2, "0")
        parts += [prefix, cells]
    timestamps = pc.binary_join_element_wise(*parts, ":00" if parts[-2] == " " else "", "")
    remaining_indices = [index for index in range(len(stems)) if index not in indices]
    name = "-".join(table.header[index] for index in indices)
    header, columns = (
        [table.header[index] for index in remaining_indices],
        [table.columns[index] for index in remaining_indices],
    )
    return dataclasses.replace(table, header=[*header, name], columns=[*columns, timestamps])


def reject_wide_table(table: RawTable) -> None:
    """Raises `InputError` if `table`, which lacks a unit or a time column, has a column for each unit or time."""
    first_cells = [str(column[0].as_py()) for column in table.columns] if len(table.line_numbers) else []
    has_numbered_header = table.header == [str(number) for number in range(1, len(table.header) + 1)]
    labels = first_cells if has_numbered_header else table.header  # a header of times is read as the first row
    templates = pd.Series([re.sub(r"\d+", "0", parsing.normalize_name(label)) for label in labels], dtype=object)
    if len(labels) < _MIN_WIDE_COLUMN_COUNT:
        return
    template = templates.mode()[0]
    indices = np.flatnonzero(templates == template).tolist()
    if len(indices) < max(_MIN_WIDE_COLUMN_COUNT, len(labels) / 2) or "0" not in template:
        return
    series_labels = [labels[index].strip() for index in indices]
    is_date = all(map(parsing.DATE_PATTERN.match, series_labels))
    is_age = all(map(str.isdecimal, series_labels)) and len(set(np.diff(list(map(int, series_labels)))) - {0}) == 1
    last_rows = {np.flatnonzero(~parsing.is_blank(table, index)).max(initial=0) for index in indices}
    if is_date or is_age or re.fullmatch(f"({_TIME_STEM})0", template):
        kind, melt_arguments = "time", "var_name='cycle'" if not is_date else "var_name='date'"
    elif re.fullmatch(f"({_UNIT_STEM})(id|no)?0", template) or len(last_rows) > len(indices) / 2:
        kind, melt_arguments = "unit", "var_name='unit'"
    else:
        return
    id_names = [escape_control_characters(label) for index, label in enumerate(labels) if index not in indices]
    raise InputError(
        f"{table.source} is a wide table, with a column for each {kind} ({format_names(series_labels, 3)}). Reshape it "
        f"to one row for each unit and time: in pandas, table.melt({id_names}, {melt_arguments}).dropna(); in Excel, "
        "Unpivot Columns. If these are sensors of one unit, list them with --sensor_columns."
    )
