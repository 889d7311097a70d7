"""The outcome columns of the readings: failure flags, the RUL and the stop of start and stop rows."""

import contextlib
import dataclasses

import numpy as np

from cmapss_jax.configs.data import TimeFormat
from cmapss_jax.data import column_names, evidence, flags, roles
from cmapss_jax.data.evidence import RowSample
from cmapss_jax.data.records import Records, find_segments
from cmapss_jax.data.roles import ColumnRoles
from cmapss_jax.data.schema import ReadRequest, parse_failure_criterion
from cmapss_jax.errors import InputError, escape_control_characters
from cmapss_jax.io import dates, parsing
from cmapss_jax.io.raw_table import RawTable

_MIN_EVIDENCE_COUNT = 3  # of periods or units; fewer can agree by chance


def get_failed_value(table: RawTable, assigned: ColumnRoles, request: ReadRequest) -> str | None:
    """Returns the `--failed_value` that applies to the table. It is required where the header leaves the sense open."""
    failed_value = request.segmentation.failed_value
    if assigned.failed is None or flags.is_prepared(table):
        return None
    is_specified = assigned.reasons.get(assigned.failed) == "--failed_column"
    is_saved = table.header[assigned.failed] == request.saved_schema.failed
    if is_specified and not (failed_value or is_saved) and flags.is_censoring_indicator(table, assigned.failed):
        raise InputError(
            f"{table.source}: --failed_column='{escape_control_characters(table.header[assigned.failed])}' is named "
            "like a censoring indicator. Add --failed_value=0 if 1 means that the unit is still running, or "
            "--failed_value=1 if it means that the unit failed."
        )
    # The run's value describes the run's column, not another one that a later table has in its place.
    is_inherited = failed_value == request.saved_schema.segmentation.failed_value
    return None if is_inherited and assigned.failed not in assigned.reasons else failed_value


def parse_outcomes(
    table: RawTable, assigned: ColumnRoles, row_indices: np.ndarray, failed_value: str | None, request: ReadRequest
) -> dict[str, np.ndarray]:
    """Returns the columns of `Records.rows` that determine failure times."""
    outcomes = {}
    if assigned.failed is not None:
        is_failed = flags.parse_failure_flags(table, assigned.failed, row_indices, failed_value)
        outcomes["failed"] = is_failed.astype(np.float32)
    # For a forecast, the RUL only tells a warning from a failure. Units in service may have a word in its place.
    if assigned.rul is not None and (request.with_outcomes or parsing.infer_column_type(table, assigned.rul) != "text"):
        outcomes["rul"] = parsing.parse_numbers(table, assigned.rul, row_indices)
    if outcomes:
        outcomes["has_outcome"] = np.ones(len(row_indices), np.float32)
    if request.segmentation.fails_when:
        name = parse_failure_criterion(request.segmentation.fails_when).column
        if not request.required or roles.find_by_name(name, dict(enumerate(table.header))):
            column_index = roles.resolve_column(table, name, "fails_when")
            outcomes["criterion_value"] = parsing.parse_readings(table, column_index, row_indices, "Correct the value.")
    return outcomes


def parse_period_ends(
    table: RawTable, column_index: int, row_indices: np.ndarray, time_format: TimeFormat
) -> np.ndarray:
    """Parses the stop column on the axis of the time column, shape [len(row_indices)]."""
    if time_format.is_dated:
        column_format = dates.infer_time_format(table, column_index, known=time_format)
        time_format = dataclasses.replace(column_format, zone=time_format.zone)
    return dates.parse_times(table, column_index, row_indices, time_format)[0]


def assign_period_end(
    sample: RowSample, assigned: ColumnRoles, time_format: TimeFormat, request: ReadRequest
) -> ColumnRoles:
    """Assigns the stop column, if the table is in counting-process (start, stop] format. `sample` is sorted by time."""
    table, times, saved = sample.table, sample.times, request.saved_schema
    if assigned.period_end is not None or assigned.cycle is None or times is None:
        return assigned
    headers = {
        index: table.header[index]
        for index in assigned.unassigned
        if dates.has_dates(table, index) == time_format.is_dated
        and parsing.infer_column_type(table, index) in ("numbers", "dates")
        and assigned.names[index] not in (*(saved.sensors or ()), *(saved.settings or ()), *saved.attributes)
    }
    known_names = saved.get_table("data").get_names("period_end")
    known_names += () if time_format.is_dated else (column_names.PERIOD_END_COLUMN,)  # `prepare` writes only ages
    known_columns = [index for index, name in headers.items() if name in known_names]
    stop_columns = roles.find_by_pattern(column_names.STOP_PATTERN, headers)
    has_start_header = column_names.matches_pattern(column_names.START_PATTERN, table.header[assigned.cycle])

    def is_supported(index: int) -> bool:
        ends = np.full(len(times), np.nan) if time_format.is_dated else sample.get_numbers(index)
        if time_format.is_dated:
            with contextlib.suppress(InputError):  # the column is then excluded like any other dates
                ends = parse_period_ends(table, index, sample.row_indices, time_format)
        lengths = (ends - times)[~np.isnan(ends)]
        if not evidence.is_mostly_true(lengths >= 0):
            return False
        if index in stop_columns and has_start_header:
            return True
        is_contiguous = np.isclose(ends[:-1], times[1:], rtol=1e-9)[sample.is_same_unit & ~np.isnan(ends[:-1])]
        # A column at a constant offset from the time may be a second counter or a due date.
        is_informative = len(is_contiguous) >= _MIN_EVIDENCE_COUNT and not np.allclose(lengths, lengths[0])
        return is_informative and evidence.is_mostly_true(is_contiguous)

    proposals = [known_columns, stop_columns, list(headers)]
    index = roles.select_column(
        table, "period_end_column", proposals, lambda index: index in known_columns or is_supported(index)
    )
    return dataclasses.replace(
        assigned, period_end=index, unassigned=[other for other in assigned.unassigned if other != index]
    )


def resolve_outcomes(records: Records, request: ReadRequest) -> Records:
    """Excludes an inferred RUL column or failure flag that contradicts better evidence. `records` must be sorted."""
    failed_value, specified = request.segmentation.failed_value, request.specified_columns
    has_flags = "failed" in records.rows and bool(records.rows["failed"].any())
    if failed_value and not (has_flags or request.required or request.has_failure_table or "life_of" in records.rows):
        raise InputError(
            f"{records.source}: no row has --failed_value={escape_control_characters(failed_value)}. "
            "Check the value, and specify its column with --failed_column."
        )
    if "rul" not in records.rows or not records.columns.rul or "life_of" in records.rows:
        return records
    has_other_outcome = "failed" in records.rows or "criterion_value" in records.rows or request.run_to_failure
    if not specified.rul:
        if has_other_outcome and not _is_countdown(records):
            return _exclude_outcome(records, "rul", "it is an RUL that does not decrease as the cycle increases")
        if not request.required and _is_life_limit(records):
            reason = "it counts down to the same age in every unit, like a life limit; to use it, add --rul_column"
            return _exclude_outcome(records, "rul", reason)
    row = _find_contradiction(records) if has_flags else None
    if row is None:
        return records
    if bool(specified.rul) != bool(specified.failed):
        role, other = ("failed", "rul") if specified.rul else ("rul", "failed")
        return _exclude_outcome(records, role, f"it contradicts --{other}_column")
    rul_name, failed_name = (escape_control_characters(name) for name in (records.columns.rul, records.columns.failed))
    raise InputError(
        f"{records.format_location(row)}: '{failed_name}' marks a failure of {records.format_unit(row)} where "
        f"'{rul_name}' is {records.rows['rul'].iat[row]:g}. Specify the one that gives the failure times: "
        f"--failed_column={failed_name} or --rul_column={rul_name}."
    )


def _is_countdown(records: Records) -> bool:
    """Returns whether the RUL decreases by the elapsed time, wherever it decreases."""
    rul_steps, time_steps = np.diff(records.rows["rul"].to_numpy()), np.diff(records.times)
    mask = (np.diff(records.unit_index) == 0) & (rul_steps < 0)
    return not mask.any() or evidence.is_mostly_true(np.isclose(-rul_steps[mask], time_steps[mask], rtol=0.01))


def _is_life_limit(records: Records) -> bool:
    """Returns whether the RUL implies one failure age for units whose records end at different ages."""
    last_rows = find_segments(records.unit_index)[1] - 1
    rul, times = records.rows["rul"].to_numpy()[last_rows], records.times[last_rows]
    return len(np.unique(times[rul > 0])) >= _MIN_EVIDENCE_COUNT and np.allclose(rul + times, rul[0] + times[0])


def _find_contradiction(records: Records) -> int | None:
    """Returns a flagged row if the flags are neither at the end of the RUL nor a warning below some RUL."""
    rul, is_flagged = records.rows["rul"].to_numpy(), records.rows["failed"].to_numpy() > 0
    is_continued = np.append(is_flagged[1:] & (np.diff(records.unit_index) == 0), False)
    last_flags = np.flatnonzero(is_flagged & ~is_continued & ~np.isnan(rul))
    # Either way, an unflagged row is further from its failure than the last row of a sequence of flags.
    unflagged_rul = np.sort(rul[~is_flagged & (rul > 0)])
    is_early = (np.searchsorted(unflagged_rul, rul[last_flags]) > 0) & (rul[last_flags] > 2 * records.time_step)
    return int(last_flags[is_early.argmax()]) if 2 * is_early.sum() > len(last_flags) else None


def _exclude_outcome(records: Records, role: str, reason: str) -> Records:
    excluded = {str(getattr(records.columns, role)): reason}
    rows = records.rows.drop(columns=role)
    return dataclasses.replace(
        records,
        rows=rows if {"failed", "rul"} & set(rows) else rows.drop(columns="has_outcome"),
        columns=dataclasses.replace(records.columns, **{role: None}),
        excluded_columns=records.excluded_columns | excluded,
        schema=records.schema.reassign_roles({}, excluded),
    )
