"""Data-quality diagnostics at prediction time: a note for each row, and warnings about the whole table."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray

from cmapss_jax.anomaly.base import Detector
from cmapss_jax.data.fleet import Fleet
from cmapss_jax.errors import InputError, format_names, logger
from cmapss_jax.models.base import Model
from cmapss_jax.preprocess.causal import shift_within_units
from cmapss_jax.preprocess.redundancy import group_rows_by_mask
from cmapss_jax.preprocess.scaling import Readings, Scaler
from cmapss_jax.preprocess.sentinels import count_sentinels
from cmapss_jax.rul.base import find_last_informative_rows

OUT_OF_DISTRIBUTION_NOTE = "unlike the training data"
OUTDATED_NOTE = "failed or replaced after its last reading"
OUT_OF_SERVICE_NOTE = "out of service"
STALE_SENSOR_NOTE = "no new readings of"
OUTAGE_NOTE = "no longer logged"
_SETTINGS_CAUSE = "the operating settings"
_MAX_UNUSABLE_ROW_FRACTION = 0.5
_MAX_FAULTY_SENSOR_FRACTION = 0.7  # an unseen fault mode affects fewer of a row's sensors than this


class DataQualityCounts(NamedTuple):
    """Counts over all rows of a batch of units. Arrays have shape [sensor_count]."""

    unusable_count: int  # rows from which the model can read nothing
    unseen_regime_count: int
    out_of_distribution_count: int  # rows with `OUT_OF_DISTRIBUTION_NOTE`
    outlier_count: int
    sentinel_counts: np.ndarray
    faulty_counts: np.ndarray  # readings that are out of range, or inconsistent with the other sensors
    stale_counts: np.ndarray


class DataQualityReport(NamedTuple):
    """Diagnostics of the selected rows, each of shape [row_count], and counts over all rows."""

    is_withheld: np.ndarray  # no prediction can be made
    notes: ExtensionArray
    counts: DataQualityCounts


def assess_data_quality(model: Model, readings: Readings, row_indices: np.ndarray) -> DataQualityReport:
    """Diagnoses the rows `row_indices` of `readings`, for a RUL model or a detector."""
    if isinstance(model, Detector):
        is_withheld = is_unusable = model.find_out_of_distribution_rows(readings)
        is_stale = model.find_missing_sensors(readings, row_indices)
    else:
        is_withheld, is_stale = readings.has_no_valid_history, readings.is_stale[row_indices]
        is_unusable = _find_unusable_rows(model.scaler, readings)
    counts = DataQualityCounts(
        unusable_count=int(is_unusable.sum()),
        unseen_regime_count=int(readings.is_unseen_regime.sum()),
        out_of_distribution_count=int((is_withheld | readings.is_unseen_regime | readings.is_faulty.any(axis=1)).sum()),
        outlier_count=int(np.count_nonzero(readings.is_outlier)),
        sentinel_counts=_count_by_sensor(readings.is_sentinel),
        faulty_counts=_count_by_sensor(readings.is_faulty | readings.is_out_of_range),
        stale_counts=_count_by_sensor(readings.is_stale),
    )
    notes = _make_notes(readings, row_indices, is_withheld[row_indices], is_stale)
    fleet = readings.fleet
    unit_indices = np.flatnonzero(
        fleet.has_later_event | (fleet.silence > 0) | ~fleet.is_in_service | (fleet.outage != "")
    )
    if len(unit_indices):
        clock_notes = np.full(len(fleet.cycles), "", object)
        clock_notes[fleet.last_rows[unit_indices]] = [
            _format_clock_note(fleet, index) for index in unit_indices.tolist()
        ]
        notes = append_notes(notes, clock_notes[row_indices])
    return DataQualityReport(is_withheld[row_indices], notes, counts)


def _format_clock_note(fleet: Fleet, unit_index: int) -> str:
    """Describes what is known about a unit between its last row and the clock."""
    silence = fleet.silence[unit_index]
    note = (
        f"no readings for {round(silence, 0 if silence > 10 else 2):g} day{'s' * bool(silence != 1)}" if silence else ""
    )
    if not fleet.is_in_service[unit_index]:
        note = f"{OUT_OF_SERVICE_NOTE}: {note or 'retired'}"
    outage_note = fleet.outage[unit_index] and f"{OUTAGE_NOTE}: {fleet.outage[unit_index]}"
    return "; ".join(filter(None, [note, outage_note, OUTDATED_NOTE * bool(fleet.has_later_event[unit_index])]))


def append_notes(notes: ExtensionArray, suffixes: np.ndarray) -> ExtensionArray:
    """Appends each non-empty suffix to its row's note, after a semicolon. Both have shape [row_count]."""
    row_indices = np.flatnonzero(suffixes != "")
    if not len(row_indices):
        return notes
    prefixes = np.asarray(notes[row_indices], object)
    combined = notes.copy()
    combined[row_indices] = np.where(prefixes == "", prefixes, prefixes + "; ") + suffixes[row_indices]
    return combined


def log_data_quality(model: Model, fleet: Fleet, batch_counts: Sequence[DataQualityCounts]) -> None:
    """Logs warnings about `fleet` from the counts of its batches, and raises `InputError` if most rows are unusable."""
    total = DataQualityCounts._make(np.sum(counts, axis=0) for counts in zip(*batch_counts))
    sensor_names, row_count = model.scaler.names, len(fleet.cycles)
    if affected_count := max(total.out_of_distribution_count, total.unusable_count):
        cause = f"the readings of {_format_sensors_by_count(sensor_names, total.faulty_counts)}"
        if 2 * total.unseen_regime_count >= total.out_of_distribution_count:
            cause = _SETTINGS_CAUSE
        message = f"{fleet.source}: in {affected_count:,} of {row_count:,} rows {cause} are {OUT_OF_DISTRIBUTION_NOTE}"
        if total.unusable_count > _MAX_UNUSABLE_ROW_FRACTION * row_count:
            raise InputError(f"{message}. Check the columns and their physical units, or train on similar data.")
        effect = ", and their prediction intervals are wider" if model.kind == "life" else ""
        logger.warning(f"{message}. Those rows are marked in the note column{effect}.")
    if (is_silent := ~fleet.is_in_service & (fleet.silence > 0)).any():
        logger.warning(
            f"{fleet.source}: {is_silent.sum():,} units have had no readings for {fleet.silence[is_silent].min():.3g} "
            f"days or more before {str(fleet.as_of)[:10]}, and count as out of service. --max_silence or "
            "--retirements overrides this."
        )
    if total.stale_counts.any():
        names = _format_sensors_by_count(sensor_names, total.stale_counts)
        logger.warning(f"{fleet.source}: the readings of {names} are missing or frozen for many rows. Check them.")
    if total.sentinel_counts.any():
        log_sentinel_values(model.scaler, fleet)
    if total.outlier_count:
        logger.warning(f"{fleet.source}: {total.outlier_count:,} isolated outliers are treated as missing.")


def log_sentinel_values(scaler: Scaler, fleet: Fleet) -> None:
    """Logs the values of `fleet` that are treated as sentinels for a missing reading, if there are any."""
    if counts_by_column := count_sentinels(scaler.sentinels, fleet):
        total_count = sum(sum(counts.values()) for counts in counts_by_column.values())
        values = format_names(f"{value:.10g}" for value in sorted(set().union(*counts_by_column.values())))
        logger.warning(
            f"{fleet.source}: {total_count:,} sentinel values ({values}) in {format_names(counts_by_column)} "
            "are read as missing."
        )


def log_unused_sensors(scaler: Scaler, fleet: Fleet) -> None:
    """Logs the sensors of the training `fleet` that the model does not read, if there are any."""
    if names := [name for name in fleet.sensor_names if name not in scaler.names]:
        logger.info(
            f"{fleet.source}: the model does not read these constant or unselected sensors: {format_names(names, 24)}."
        )


def _find_unusable_rows(scaler: Scaler, readings: Readings) -> np.ndarray:
    """Finds rows with mostly faulty sensors, or whose unit's informative sensors are faulty from its first row."""
    has_fault = np.asarray(readings.is_faulty.any(axis=1))
    if not has_fault.any():
        return has_fault
    is_never_informative = find_last_informative_rows(scaler, readings) < 0
    is_mostly_faulty = readings.is_faulty.mean(axis=1) > _MAX_FAULTY_SENSOR_FRACTION
    return readings.is_out_of_distribution | is_mostly_faulty | (has_fault & is_never_informative)


def _make_notes(
    readings: Readings, row_indices: np.ndarray, is_withheld: np.ndarray, is_stale: np.ndarray
) -> ExtensionArray:
    """Returns each row's note. A large fleet repeats a few notes, so each distinct one is formatted once."""
    is_sentinel = readings.is_sentinel
    if is_sentinel.any():  # only consecutive sentinel values get a note
        is_stale = is_stale | (is_sentinel & shift_within_units(readings.fleet, is_sentinel, False))[row_indices]
    is_unseen, is_faulty = readings.is_unseen_regime[row_indices], readings.is_faulty[row_indices]

    def format_note(index: int) -> str:
        if is_withheld[index]:
            return OUT_OF_DISTRIBUTION_NOTE
        clauses = []
        if is_unseen[index] or is_faulty[index].any():
            faulty_names = format_names(itertools.compress(readings.names, is_faulty[index]))
            clauses.append(f"{OUT_OF_DISTRIBUTION_NOTE}: {_SETTINGS_CAUSE if is_unseen[index] else faulty_names}")
        if is_stale[index].any():
            clauses.append(
                f"{STALE_SENSOR_NOTE} {format_names(itertools.compress(readings.names, is_stale[index]), 3)}"
            )
        return "; ".join(clauses)

    flagged_indices = np.flatnonzero(is_withheld | is_unseen | is_faulty.any(axis=1) | is_stale.any(axis=1))
    flags = np.column_stack([mask[flagged_indices] for mask in (is_withheld, is_unseen, is_faulty, is_stale)])
    codes, texts = np.zeros(len(row_indices), int), [""]
    for _, group_indices in group_rows_by_mask(flags):
        codes[flagged_indices[group_indices]] = len(texts)
        texts.append(format_note(flagged_indices[group_indices[0]]))
    return pd.array(texts, "string").take(codes)


def _count_by_sensor(mask: np.ndarray) -> np.ndarray:
    return np.array([np.count_nonzero(column) for column in mask.T])


def _format_sensors_by_count(sensor_names: Sequence[str], counts: np.ndarray) -> str:
    order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    return format_names(sensor_names[index] for index in order)
