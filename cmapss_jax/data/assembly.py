"""Construction of a `Fleet` from segmented records."""

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from cmapss_jax.data.clock import TIME_DECIMALS
from cmapss_jax.data.column_names import get_canonical_name
from cmapss_jax.data.fleet import Fleet
from cmapss_jax.data.inputs import get_source_column
from cmapss_jax.data.records import Records, find_segments
from cmapss_jax.data.schema import RequiredColumns
from cmapss_jax.errors import InputError, MissingInputError, escape_control_characters, format_names, logger
from cmapss_jax.io.dates import convert_to_datetimes
from cmapss_jax.io.parsing import factorize_ids, get_natural_sort_key, normalize_id

MAX_UNIT_ROW_COUNT = 200_000
MAX_LEVEL_COUNT = 50


@dataclasses.dataclass(frozen=True)
class InputSelection:
    """Names of the columns of `Records` that become each kind of model input."""

    settings: Sequence[str]
    sensors: Sequence[str]
    attributes: Sequence[str]
    categories: Sequence[str]
    excluded_columns: dict[str, str] = dataclasses.field(default_factory=dict)


def sort_column_names(names: Iterable[str]) -> list[str]:
    """Sorts by canonical name, so that a model does not depend on the order of a file's columns."""
    return sorted(names, key=lambda name: (get_natural_sort_key(get_canonical_name(name)), name))


def encode_categorical_settings(records: Records, trained_names: Sequence[str] | None) -> Records:
    """One-hot encodes text settings as columns such as `mode=high`. At inference, `trained_names` fixes the levels."""
    settings = records.settings
    for name, column in records.settings.items():
        if pd.api.types.is_numeric_dtype(column):
            continue
        levels = list(column.cat.categories)
        if trained_names is not None:
            levels = [other.partition("=")[2] for other in trained_names if get_source_column(other) == name]
        if len(levels) > MAX_LEVEL_COUNT or "" in levels:
            raise InputError(
                f"{records.source}: the setting '{escape_control_characters(name)}' contains text, such as "
                f"{format_names(column.cat.categories, 3)}. Expected numbers, or in training at most "
                f"{MAX_LEVEL_COUNT} named modes."
            )
        indicators = {f"{name}={level}": (column == level).astype(float).where(column.notna()) for level in levels}
        settings = pd.concat([settings.drop(columns=name), pd.DataFrame(indicators)], axis=1)
    return dataclasses.replace(records, settings=settings)


def join_attributes(records: Records, attributes: pd.DataFrame) -> Records:
    """Broadcasts `attributes`, indexed by normalized unit id, to the rows of `records`."""
    duplicates = attributes.columns.intersection([*records.sensors, *records.settings, *records.categories])
    if len(duplicates):
        logger.warning(f"{records.source} has its own {format_names(duplicates)}, which overrides the attribute.")
    unit_values = attributes.drop(columns=duplicates).reindex([normalize_id(unit) for unit in records.units])
    row_values = unit_values.iloc[records.unit_index].reset_index(drop=True)
    return dataclasses.replace(
        records,
        sensors=pd.concat([records.sensors, row_values.select_dtypes("number")], axis=1),
        categories=pd.concat([records.categories, row_values.select_dtypes(exclude="number")], axis=1),
    )


def select_training_inputs(records: Records, joined_names: Sequence[str]) -> InputSelection:
    """Selects the inputs. Numeric columns that are static within each life or in `joined_names` are attributes."""
    starts, _ = find_segments(records.rows["life"].to_numpy())
    specified_names = records.columns.sensors or ()
    attributes = [
        name
        for name in records.sensors.columns
        if name not in specified_names and (name in joined_names or _is_static(records.sensors[name], starts))
    ]
    if len(attributes) == records.sensors.shape[1]:
        attributes = [name for name in attributes if name in joined_names]

    excluded = {}
    if records.is_life_table:
        excluded = {str(name): "it is constant" for name, column in records.sensors.items() if column.nunique() < 2}
        attributes = [name for name in records.sensors.columns if name not in excluded]
    for name in records.categories.columns:
        column = records.categories[name]
        level_count = column.nunique()
        if level_count + column.isna().any() < 2:
            excluded[name] = "it is constant"
        elif level_count > MAX_LEVEL_COUNT or (
            level_count == len(records.units) > 2 and _is_static(column.cat.codes, starts)
        ):
            excluded[name] = "it has too many distinct text values"
    return InputSelection(
        settings=sort_column_names(records.settings),
        sensors=sort_column_names(name for name in records.sensors if name not in (*attributes, *excluded)),
        attributes=sort_column_names(attributes),
        categories=sort_column_names(name for name in records.categories if name not in excluded),
        excluded_columns=excluded,
    )


def _is_static(column: pd.Series, starts: np.ndarray) -> bool:
    """Returns whether `column` varies between lives, and is constant within each life from its first row."""
    values = np.asarray(column, float)
    minima, maxima = np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)
    is_constant = (minima == maxima) & (values[starts] == minima)
    return bool(is_constant[~np.isnan(minima)].all() and len(np.unique(minima)) > 1)


def select_inference_inputs(records: Records, required: RequiredColumns) -> InputSelection:
    """Selects the inputs that a run reads. Optional inputs that the records lack become missing values."""
    schema, optional = required.schema, required.optional_inputs
    present = [*records.sensors, *records.settings, *records.categories]
    if missing := [name for name in (*required.sensors, *required.settings) if name not in present]:
        raise MissingInputError(
            f"{records.source} lacks {format_names(missing)}, which the run requires. Prepare it as in training."
        )
    if missing := [name for name in optional if name not in present]:
        logger.warning(f"{records.source} lacks {format_names(missing)}, which the run reads. It counts as missing.")
    optional_sensors = [name for name in schema.sensors or () if name in optional and name not in required.sensors]
    return InputSelection(
        settings=[name for name in schema.settings or () if name in present or name in optional],
        sensors=[*required.sensors, *optional_sensors],
        attributes=[name for name in schema.attributes if name in optional],
        categories=[name for name in schema.categories if name in optional],
    )


def build_fleet(records: Records, selection: InputSelection) -> Fleet:
    """Builds a fleet with one unit per life and the rows of `records`. A life without `failure_time` is censored."""
    starts, stops = find_segments(records.rows["life"].to_numpy())
    row_counts, last_times = stops - starts, records.times[stops - 1]
    first_rows = records.rows.iloc[starts]
    machine_index = first_rows["unit"].to_numpy()
    if row_counts.max() > MAX_UNIT_ROW_COUNT:
        raise InputError(
            f"{records.source}: {records.format_unit(starts[row_counts.argmax()])} has {row_counts.max():,} rows, and "
            f"the limit is {MAX_UNIT_ROW_COUNT:,}. Use longer cycles, and add --summarise_cycles."
        )

    has_known_origin = first_rows["start_time"].notna().to_numpy() | (not records.is_dated)
    origins = first_rows["start_time"].fillna(first_rows["time"] if records.is_dated else 0).to_numpy()
    cycles = records.times
    if origins.any():
        cycles = np.round(cycles - np.repeat(origins, row_counts), TIME_DECIMALS)
    units, machine_ids = _make_life_ids(records.units, machine_index), records.units[machine_index]
    if "life_of" in first_rows:
        has_known_origin &= first_rows["age_known"].to_numpy() != 0
        ids, machine_index = factorize_ids(first_rows["life_of"].fillna(pd.Series(units, first_rows.index)).tolist())
        machine_ids = ids[machine_index]

    categories = [_get_categorical(records.categories, name) for name in selection.categories]
    codes = np.array([category.codes for category in categories], np.int32).reshape(len(categories), len(cycles))
    return Fleet(
        source=records.source,
        units=units,
        lengths=row_counts,
        life_left=np.round(first_rows["failure_time"].to_numpy() - last_times, TIME_DECIMALS),
        censoring_offset=np.nan_to_num(np.round(first_rows["replacement_time"].to_numpy() - last_times, TIME_DECIMALS)),
        failure_interval=np.asarray(first_rows.get("failure_interval", np.zeros(len(starts)))),
        cycles=cycles,
        sensors=_extract_matrix(records.sensors, selection.sensors),
        settings=_extract_matrix(records.settings, selection.settings),
        sensor_names=tuple(selection.sensors),
        setting_names=tuple(selection.settings),
        attributes=_extract_matrix(records.sensors.iloc[starts], selection.attributes),
        attribute_names=tuple(selection.attributes),
        categories=codes.T,
        category_names=tuple(selection.categories),
        category_levels=tuple(tuple(category.categories) for category in categories),
        machine_index=machine_index,
        machine_ids=machine_ids,
        has_known_origin=has_known_origin,
        origin_dates=convert_to_datetimes(origins) if records.is_dated else None,
    )


def _make_life_ids(machine_ids: np.ndarray, machine_index: np.ndarray) -> np.ndarray:
    """Returns each life's machine id, with a suffix (7#1, 7#2, ...) where the machine has several lives."""
    starts, stops = find_segments(machine_index)
    if len(starts) == len(machine_index):
        return machine_ids[machine_index]
    ids = []
    for machine, life_count in zip(machine_ids[machine_index[starts]], stops - starts):
        ids += [str(machine)] if life_count == 1 else [f"{machine}#{number + 1}" for number in range(life_count)]
    return np.array(ids, object)


def _extract_matrix(frame: pd.DataFrame, names: Sequence[str]) -> np.ndarray:
    matrix = frame.reindex(columns=list(names)).to_numpy(float)
    matrix.setflags(write=True)  # pandas returns read-only views, and copying a large fleet would cost gigabytes
    return matrix


def _get_categorical(frame: pd.DataFrame, name: str) -> pd.Categorical:
    return frame[name].array.remove_unused_categories() if name in frame else pd.Categorical([None] * len(frame))
