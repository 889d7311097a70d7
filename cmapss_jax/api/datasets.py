"""Data for use outside this package's models: `prepare` gives a table of lives, and `arrays` sliding windows."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from cmapss_jax.configs.evaluation import EvaluationConfig
from cmapss_jax.configs.rul import WindowConfig
from cmapss_jax.data.column_names import PERIOD_END_COLUMN, PREPARED_COLUMNS, SETTING_PATTERN
from cmapss_jax.data.fleet import Fleet
from cmapss_jax.data.load import AUXILIARY_TABLES, Data, Source
from cmapss_jax.data.reading import list_tables
from cmapss_jax.data.records import Records
from cmapss_jax.data.schema import DataSchema, RequiredColumns
from cmapss_jax.errors import InputError, escape_control_characters, logger
from cmapss_jax.io.parsing import get_name_stem
from cmapss_jax.io.readers import is_hdf5
from cmapss_jax.io.writers import write_table
from cmapss_jax.outputs import validate_output_path
from cmapss_jax.preprocess.labels import assign_stratified_group_folds
from cmapss_jax.preprocess.scaling import fit_scaler
from cmapss_jax.transforms import make_window_indices


def prepare(data: Data, out: str | Path | None = None, *, overwrite: bool = False, **read_options: Any) -> pd.DataFrame:
    """Converts records to the table that training uses, which `train` then reads without options.

    Args:
        data: The records.
        out: If given, the file to write.
        overwrite: Whether `out` may replace a file that is not an output of `prepare`.
        **read_options: Fields of `Source`.

    Returns:
        One row for each life and cycle.
    """
    source = Source(data, **read_options)
    auxiliary_tables = [getattr(source, name) for name in AUXILIARY_TABLES]
    tables = list_tables(data, auxiliary_tables)
    if out is not None:
        validate_output_path(out, [tables, auxiliary_tables], "prepare", overwrite)
    if source.split is None and all(map(is_hdf5, tables)):
        source = dataclasses.replace(source, split="all")
    fleet, _, records = source.load_training_records()
    table = make_prepared_table(fleet, records)

    failures = f"{fleet.event_observed.sum():,} failures" if fleet.has_outcomes else "no failure information"
    exclusions = "".join(f"; {count:,} {reason}" for reason, count in records.excluded_row_counts.items())
    summary = (
        f"{len(np.unique(fleet.machine_index)):,} units, {len(fleet.units):,} lives, {failures}, "
        f"{len(fleet.cycles):,} rows. {sum(records.excluded_row_counts.values()):,} rows excluded{exclusions}."
    )
    if out is not None:
        write_table(table, out, decimals=None)
        summary += f" The table is in {escape_control_characters(out)}."
    logger.info(summary)
    return table


def make_prepared_table(fleet: Fleet, records: Records) -> pd.DataFrame:
    """Converts `fleet` to a table whose column names determine the same roles when it is read again."""
    unit_index = fleet.unit_index
    columns: dict[str, Any] = {"unit": fleet.units[unit_index], "cycle": fleet.cycles}
    if fleet.is_life_table:
        columns["cycle"] = fleet.durations
        if fleet.has_outcomes and fleet.cycles.any():
            columns["entry"] = fleet.cycles
        if fleet.failure_interval.any():
            columns["last_inspection"] = np.maximum(
                np.round(fleet.durations - fleet.failure_interval, 10), fleet.cycles
            )
    for name, values in zip(fleet.setting_names, fleet.settings.T):
        columns[name if re.fullmatch(SETTING_PATTERN, get_name_stem(name)) else f"setting_{name}"] = values
    columns |= zip(fleet.sensor_names, fleet.sensors.T)
    columns |= zip(fleet.attribute_names, fleet.attributes[unit_index].T)
    for name, codes, levels in zip(fleet.category_names, fleet.categories.T, fleet.category_levels):
        columns[name] = pd.Categorical.from_codes(codes, levels)
    if "split" in records.rows:
        columns["split"] = records.rows["split"].to_numpy()

    if fleet.has_outcomes and fleet.is_life_table:
        columns["failed"] = fleet.event_observed.astype(int)
    elif fleet.has_outcomes:
        columns["failed"] = np.zeros(len(unit_index), int)
        columns["failed"][fleet.last_rows] = fleet.life_left == 0
        failure_ages = np.where(fleet.event_observed, fleet.durations, np.nan)
        columns["rul"] = np.round(failure_ages[unit_index] - fleet.cycles, 10)
    if fleet.censoring_offset[~fleet.event_observed].any() and not fleet.is_life_table:
        columns[PERIOD_END_COLUMN] = np.roll(fleet.cycles, -1)
        columns[PERIOD_END_COLUMN][fleet.last_rows] = fleet.durations
    columns |= zip(PREPARED_COLUMNS, (fleet.machine_ids[unit_index], fleet.has_known_origin[unit_index].astype(int)))
    return pd.DataFrame(columns)


@dataclasses.dataclass(frozen=True)
class WindowExamples:
    """Sliding windows, each of which ends at one row of one unit. All other arrays have shape [example_count]."""

    windows: np.ndarray  # float32 z-scores in time order, shape [example_count, window, sensor_count]
    labels: np.ndarray  # float32 capped RUL
    weights: np.ndarray  # float32 IPCW loss weights, all 1 without censoring
    units: np.ndarray  # unit ids
    cycles: np.ndarray  # age at the window's last row
    folds: np.ndarray  # the unit's fold index, or -1 for a test unit

    def predictions(self, rul: ArrayLike) -> pd.DataFrame:
        """Converts one predicted RUL for each example to the table that `evaluate(predictions=...)` scores."""
        return pd.DataFrame({"unit": self.units, "cycle": self.cycles, "rul": np.asarray(rul).ravel()})


@dataclasses.dataclass(frozen=True)
class WindowDataset:
    """Windows split by unit. The scaler is fitted to the training units only."""

    training: WindowExamples
    validation: WindowExamples | None
    test: WindowExamples | None  # NASA's test units, at the rows of `select_test_rows`
    sensors: tuple[str, ...]
    rul_cap: float


def arrays(
    data: Data,
    *,
    window: int = 30,
    rul_cap: float | None = None,
    folds: int = 5,
    fold: int | None = 0,
    **read_options: Any,
) -> WindowDataset:
    """Builds the inputs of the window models as NumPy arrays, for a custom training loop.

    Args:
        data: The records.
        window: Rows in each window.
        rul_cap: Maximum label. A censored unit contributes only the rows that it survived by at least this long.
        folds: Number of folds, which are those of `benchmark`.
        fold: Index of the validation fold, or None to train on every unit.
        **read_options: Fields of `Source`.

    Returns:
        The training, validation and test examples.
    """
    # These import JAX, which `prepare` does not need.
    from cmapss_jax.rul.base import validate_failure_count
    from cmapss_jax.rul.windowed import compute_capped_labels, compute_default_rul_cap
    from cmapss_jax.training.devices import get_memory_limit

    WindowConfig(window=window)  # constructing a config validates its fields
    EvaluationConfig(folds=folds, rul_cap=rul_cap)
    if fold is not None and fold not in range(folds):
        raise InputError(f"fold={fold} is out of range: with folds={folds}, expected 0 to {folds - 1}, or None.")
    source = Source(data, **read_options)
    fleet, schema = source.for_training()
    validate_failure_count(fleet)
    fold_indices = assign_stratified_group_folds(fleet, folds)
    is_training = fold_indices != fold
    scaler = fit_scaler(fleet.take_units(is_training))
    byte_count = 4 * len(fleet.cycles) * window * len(scaler.names)
    if byte_count > get_memory_limit() / 2:
        raise InputError(f"The windows need {byte_count / 1e9:.0f} GB with window={window}. Reduce it, or the units.")
    label_cap = float(rul_cap or compute_default_rul_cap(fleet))

    def make_examples(split: Fleet, unit_folds: np.ndarray, row_indices: np.ndarray | None = None) -> WindowExamples:
        labels = compute_capped_labels(split, label_cap)
        row_indices = np.arange(len(split.cycles)) if row_indices is None else row_indices
        row_indices = row_indices[labels.weights[row_indices] > 0]
        values = np.ascontiguousarray(scaler.apply(split).values, np.float32)
        return WindowExamples(
            windows=values[make_window_indices(split.time_index, row_indices, window)],
            labels=labels.rul[row_indices].astype(np.float32),
            weights=labels.weights[row_indices],
            units=split.units[split.unit_index[row_indices]],
            cycles=split.cycles[row_indices],
            folds=unit_folds[split.unit_index[row_indices]],
        )

    test_fleet = read_test_units(source, fleet, schema)
    validation = test = None
    if test_fleet:
        test = make_examples(test_fleet, np.full(len(test_fleet.units), -1), select_test_rows(test_fleet))
    if not is_training.all():
        validation = make_examples(fleet.take_units(~is_training), fold_indices[~is_training])
    training = make_examples(fleet.take_units(is_training), fold_indices[is_training])
    return WindowDataset(training, validation, test, tuple(scaler.names), label_cap)


def read_test_units(source: Source, training: Fleet, schema: DataSchema) -> Fleet | None:
    """Reads the test split of C-MAPSS or N-CMAPSS with the columns of `training`. Returns None for other data."""
    tables: Any = source.data if isinstance(source.data, list | tuple) else [source.data]
    if not all(is_hdf5(table) or Source(table).subset for table in tables):
        return None
    optional_inputs = (*training.setting_names, *training.attribute_names, *training.category_names)
    required = RequiredColumns(schema, training.sensor_names, (), training.cycle_step, optional_inputs)
    return dataclasses.replace(source, split="test").load_inference_data(required, all_lives=True)


def select_test_rows(test_fleet: Fleet) -> np.ndarray:
    """Returns each unit's last row if records end before failure, as in C-MAPSS, and otherwise all rows."""
    return test_fleet.last_rows if np.nansum(test_fleet.life_left) > 0 else np.arange(len(test_fleet.cycles))
