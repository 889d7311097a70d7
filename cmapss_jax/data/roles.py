"""Resolution of the unit, time and outcome columns of a table.

Every role is resolved in one order: the user's option, the name in the run or in the user's other tables, and then
the headers, which only propose candidates that the values must support. Two remaining candidates are an error.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from cmapss_jax.data import column_names, evidence, flags
from cmapss_jax.data.column_names import ROLE_PATTERNS, is_target_leakage_name, matches_pattern
from cmapss_jax.data.evidence import RowSample
from cmapss_jax.data.schema import Columns, ReadRequest, split_unit_names
from cmapss_jax.errors import InputError, escape_control_characters, format_names
from cmapss_jax.io import dates
from cmapss_jax.io.dates import has_clock_times
from cmapss_jax.io.parsing import get_name_stem, infer_column_type, normalize_name
from cmapss_jax.io.raw_table import RawTable

type Headers = dict[int, str]  # candidate columns: index to name
type Predicate = Callable[[int], bool]  # of a column index

HEADER_REASON = "header and values"


@dataclasses.dataclass(frozen=True)
class ColumnRoles:
    """Column indices by role, before the model inputs are selected."""

    names: list[str]  # each column's name in the fleet
    unit: list[int]
    cycle: int | None
    clock: int | None  # time of day, if `cycle` is a column of dates
    rul: int | None
    failed: int | None
    period_end: int | None
    specified: dict[str, list[int]]  # the "setting" and "sensor" columns that the user listed
    unassigned: list[int]
    reasons: dict[int, str]  # of the columns that an option or a known name assigned


def find_by_name(name: str, headers: Headers, use_canonical_names: bool = True) -> list[int]:
    """Returns the indices of the columns called `name`, under the strictest normalization that matches any."""
    for normalize in (str, normalize_name, column_names.get_canonical_name if use_canonical_names else get_name_stem):
        if matches := [index for index, header in headers.items() if normalize(header) == normalize(name)]:
            return matches
    return []


def find_by_pattern(pattern: str, headers: Headers) -> list[int]:
    """Returns the indices of the columns whose normalized headers match `pattern`."""
    return [index for index, name in headers.items() if matches_pattern(pattern, name)]


def get_unique_match(table: RawTable, matches: Sequence[int], role: str, remedy: str = "Rename one.") -> int | None:
    """Returns the single element of `matches`, or None if it is empty. Several matches raise `InputError`."""
    if len(matches) > 1:
        names = format_names(table.header[index] for index in matches)
        raise InputError(f"{table.source}: {names} could each be {role}. {remedy}")
    return matches[0] if matches else None


def has_column(table: RawTable, name: str) -> bool:
    """Returns whether `name` is a header of the table, or a column number."""
    return str(name).isdecimal() or bool(find_by_name(str(name), dict(enumerate(table.header))))


def resolve_column(table: RawTable, name: str, flag: str) -> int:
    """Returns the index of the column that `--flag` specifies by header or by one-based number."""
    name = str(name)
    quoted = f"'{escape_control_characters(name)}'"
    index = get_unique_match(table, find_by_name(name, dict(enumerate(table.header))), quoted)
    if index is not None:
        return index
    if name.isdecimal() and 1 <= int(name) <= len(table.header):
        return int(name) - 1
    raise InputError(
        f"{table.source} has no column {quoted} (--{flag}). Its columns are {format_names(table.header, 12)}."
    )


def select_column(
    table: RawTable,
    flag: str,
    proposals: Iterable[Sequence[int]],
    is_supported: Predicate | None = None,
    preferences: Sequence[Predicate] = (),
) -> int | None:
    """Selects the column of one role.

    Args:
        table: The table.
        flag: The option that specifies the column, such as "unit_column".
        proposals: Groups of candidates, in decreasing order of priority.
        is_supported: Whether a candidate's values support the role.
        preferences: Tests that are applied in turn to tied candidates. One that all of them fail is skipped.

    Returns:
        The supported candidate of the first group that has one, or None.
    """
    for candidates in proposals:
        candidates = list(filter(is_supported, candidates) if is_supported else candidates)
        for is_preferred in preferences:
            if len(candidates) > 1:
                candidates = list(filter(is_preferred, candidates)) or candidates
        if candidates:
            distinct = [candidates[0]]
            distinct += [index for index in candidates if not table.columns[index].equals(table.columns[distinct[0]])]
            return get_unique_match(table, distinct, f"the {flag.replace('_', ' ')}", f"Specify --{flag}.")
    return None


def propose_by_header(role: str, headers: Headers) -> list[list[int]]:
    """Returns the matches of each pattern of `role`, in decreasing order of priority."""
    return [find_by_pattern(pattern, headers) for pattern in ROLE_PATTERNS[role]]


def find_known_columns(table: RawTable, names: str | Sequence[str] | None, headers: Headers) -> list[int]:
    """Returns the indices of the columns called `names`, or an empty list unless each has exactly one match."""
    matches = [find_by_name(name, headers, use_canonical_names=False) for name in _split_unit_headers(table, names)]
    return [indices[0] for indices in matches] if all(len(indices) == 1 for indices in matches) else []


def _split_unit_headers(table: RawTable, unit: str | Sequence[str] | None) -> list[str]:
    if isinstance(unit, str) and unit in table.header:
        return [unit]  # even if it contains a comma
    return split_unit_names(unit) if unit else []


def resolve_specified_columns(table: RawTable, request: ReadRequest) -> dict[str, list[int]]:
    """Returns the columns that options specify, by flag."""
    specified, period_end = request.specified_columns, request.segmentation.period_end_column
    names_by_flag = {
        "unit_column": _split_unit_headers(table, specified.unit),
        "cycle_column": [specified.cycle] if specified.cycle else [],
        "setting_columns": specified.settings or (),
        "sensor_columns": specified.sensors or (),
    }
    for flag, name in (("rul", specified.rul), ("failed", specified.failed), ("period_end", period_end)):
        # Units in service have no outcomes, and a prepared table has its own column names.
        is_optional = not request.with_outcomes or flags.is_prepared(table)
        names_by_flag[f"{flag}_column"] = [name] if name and (not is_optional or has_column(table, name)) else []
    indices = {flag: [resolve_column(table, name, flag) for name in names] for flag, names in names_by_flag.items()}
    assigned = [index for group in indices.values() for index in group]
    for index in assigned:
        if assigned.count(index) > 1:
            name = escape_control_characters(table.header[index])
            raise InputError(f"{table.source}: column '{name}' is assigned two roles. Assign it one.")
    return indices


def assign_roles(table: RawTable, request: ReadRequest, known: Columns) -> ColumnRoles:
    """Assigns the unit, time and outcome columns.

    Args:
        table: The table whose columns are assigned.
        request: The options of this read.
        known: The columns of the run, or in training those of another table of the same read.

    Returns:
        The column indices of each role.
    """
    names, saved = column_names.resolve_column_names(table), request.saved_schema
    indices = resolve_specified_columns(table, request)
    reasons = {index: f"--{flag}" for flag, group in indices.items() for index in group}

    def get_free_headers(reserved_names: Iterable[str] = ()) -> Headers:
        assigned, reserved = {index for group in indices.values() for index in group}, set(reserved_names)
        return {index: name for index, name in enumerate(names) if index not in assigned and name not in reserved}

    known_names = {
        "unit_column": known.unit,
        "cycle_column": known.cycle,
        "failed_column": known.failed,
        "rul_column": known.rul,
    }
    for flag, name in known_names.items():
        if not indices[flag]:
            indices[flag] = find_known_columns(table, name, get_free_headers())
            reasons |= dict.fromkeys(indices[flag], "as in the run" if request.required else "as in the other tables")

    def infer_role(flag: str, infer_column: Callable[[Headers], int | None], reserved: Iterable[str]) -> int | None:
        if not indices[flag] and (index := infer_column(get_free_headers(reserved))) is not None:
            indices[flag] = [index]
        return next(iter(indices[flag]), None)

    input_names = [*(saved.sensors or ()), *(saved.settings or ()), *saved.attributes, *saved.categories]
    infer_role("unit_column", lambda headers: _infer_unit_column(table, headers, indices["cycle_column"]), input_names)
    unit = indices["unit_column"]
    cycle = infer_role("cycle_column", lambda headers: _infer_time_column(table, headers, unit, request), input_names)
    date, clock = find_date_clock_pair(table, cycle, get_free_headers())
    indices["cycle_column"] = [index for index in (date, clock) if index is not None]

    non_outcomes = names if request.has_failure_table else [*input_names, *saved.excluded_columns]
    failed = infer_role("failed_column", lambda headers: infer_failed_column(table, headers, request), non_outcomes)
    rul = infer_role("rul_column", lambda headers: infer_rul_column(table, headers), non_outcomes)
    period_end = next(iter(indices["period_end_column"]), None)
    inputs = {"setting": indices["setting_columns"], "sensor": indices["sensor_columns"]}
    return ColumnRoles(names, unit, date, clock, rul, failed, period_end, inputs, list(get_free_headers()), reasons)


def find_unit_columns(table: RawTable, headers: Headers, known_names: str | Sequence[str] | None) -> list[int]:
    """Returns an auxiliary table's columns of unit ids: those called `known_names`, or else any that is inferred."""
    if indices := find_known_columns(table, known_names, headers):
        return indices
    index = _infer_unit_column(table, headers)
    return [] if index is None else [index]


def _infer_unit_column(table: RawTable, headers: Headers, time_columns: Sequence[int] = ()) -> int | None:
    """Returns the column of unit ids: no continuous reading, and among equals one that forms a key with a time."""
    get_sample = functools.cache(lambda: evidence.sample_table(table))
    time_columns = time_columns or find_by_pattern(column_names.join_role_patterns("cycle"), headers)
    proposals = propose_by_header("unit", headers)

    def is_supported(index: int) -> bool:
        has_measurement_unit = get_name_stem(headers[index]) != normalize_name(headers[index])
        if infer_column_type(table, index) != "numbers" or (
            evidence.has_integers(table, index) and not has_measurement_unit
        ):
            return True
        # Ids such as 1.1 and 1.2 are constant from row to row, or are the few values that distinguish a time's rows.
        sample = get_sample()
        return evidence.is_mostly_true(sample.get_steps(index) == 0) or any(
            sample.is_key(index, time)
            and sample.get_codes(index).max() < 2 * np.bincount(sample.get_codes(time)).max()
            and not sample.is_key(time)
            for time in time_columns
        )

    def is_first_of_equivalents(index: int) -> bool:
        """Returns False for a second id of the same units, such as their serial numbers."""
        group, codes = next(group for group in proposals if index in group), get_sample().get_codes(index)
        return not any(np.array_equal(get_sample().get_codes(other), codes) for other in group if other < index)

    preferences: list[Predicate] = [
        lambda index: not get_sample().is_key(index),
        lambda index: any(not get_sample().find_duplicates(index, time).any() for time in time_columns),
        is_first_of_equivalents,
    ]

    def completes_key(index: int) -> bool:
        """Returns whether the ids repeat, and distinguish the rows that share a time, unlike a row id or a type."""
        sample = get_sample()
        has_key = any(sample.is_key(index, time) and not sample.is_key(time) for time in time_columns)
        return has_key and not sample.is_key(index) and is_supported(index)

    index = (
        select_column(table, "unit_column", proposals, completes_key, preferences)
        if sum(map(bool, proposals)) > 1
        else None
    )
    return select_column(table, "unit_column", proposals, is_supported, preferences) if index is None else index


def _infer_time_column(table: RawTable, headers: Headers, unit: Sequence[int], request: ReadRequest) -> int | None:
    """Returns the column of ages or dates: one that advances within units, in file order or in the order of a date."""
    # An uppercase T is a temperature.
    headers = {index: name for index, name in headers.items() if get_name_stem(name) != "t" or "T" not in name}
    date_columns = [index for index in _find_date_columns(table, headers) if not is_target_leakage_name(headers[index])]
    proposals = [
        *propose_by_header("cycle", headers),
        find_by_pattern(column_names.START_PATTERN, headers),
        date_columns,
    ]
    candidates = {index for group in proposals for index in group}
    if len(candidates) < 2 and candidates <= {*proposals[0], *date_columns}:
        return next(iter(candidates), None)
    sample = evidence.sample_table(table, unit)
    date_keys = [index for index in sorted(candidates) if dates.has_dates(table, index) and sample.is_key(index)]

    def is_supported(index: int) -> bool:
        if dates.has_dates(table, index):
            return has_clock_times(table, index) or not sample.is_static(index)
        ordered = sample
        if date_keys and not sample.is_monotone(index):
            ordered = _sort_by_date(sample, date_keys[0], request)
        # A meter that stalls on idle days is a reading. A cycle that repeats has several rows, which merging reports.
        may_be_meter = date_keys and index not in proposals[0] and not request.segmentation.summarise_cycles
        is_meter = may_be_meter and ordered.get_steps(index).min(initial=1) == 0
        return ordered.is_monotone(index) and not is_meter

    index = select_column(table, "cycle_column", proposals, is_supported, [sample.is_key])
    if index is not None:
        return index
    # Shuffled rows, or one row per unit, are no evidence for any candidate.
    index = select_column(table, "cycle_column", proposals)
    if index is not None and not dates.has_dates(table, index) and _is_file_order_smoother(sample, index, headers):
        name = escape_control_characters(headers[index])
        raise InputError(
            f"{table.source}: '{name}' rises and falls within units, and the readings follow the order of the rows "
            f"instead. Specify --cycle_column, or if '{name}' is a reading, list it in --sensor_columns."
        )
    return index


def _is_file_order_smoother(sample: RowSample, time_column: int, headers: Headers) -> bool:
    """Returns whether sorting by a numeric column at least doubles the steps of some continuous reading."""
    table, ordered = sample.table, sample.sort_by_time(sample.get_numbers(time_column))
    return any(
        np.abs(ordered.get_steps(index)).sum() > 2 * np.abs(sample.get_steps(index)).sum()
        for index in headers
        if infer_column_type(table, index) == "numbers" and not evidence.has_integers(table, index)
    )


def _sort_by_date(sample: RowSample, column_index: int, request: ReadRequest) -> RowSample:
    config = request.segmentation
    with contextlib.suppress(InputError):  # reported if the column becomes the time
        time_format = dates.infer_time_format(sample.table, column_index, config.date_format, config.date_order)
        return sample.sort_by_time(dates.parse_times(sample.table, column_index, sample.row_indices, time_format)[0])
    return sample


def _find_date_columns(table: RawTable, headers: Headers) -> list[int]:
    return [index for index in headers if dates.has_dates(table, index) and not has_clock_times(table, index)]


def find_date_clock_pair(table: RawTable, cycle: int | None, headers: Headers) -> tuple[int | None, int | None]:
    """Returns the indices of the date and the time of day if they are separate columns, else `(cycle, None)`."""
    if cycle is None or infer_column_type(table, cycle) != "dates":
        return cycle, None
    if has_clock_times(table, cycle):
        date = get_unique_match(table, _find_date_columns(table, headers), "the date", "Specify --cycle_column.")
        return (cycle, None) if date is None else (date, cycle)
    candidates = find_by_pattern("time|clock|timeofday", headers)
    return cycle, next((index for index in candidates if has_clock_times(table, index)), None)


def infer_rul_column(table: RawTable, headers: Headers) -> int | None:
    """Returns the candidate for the RUL, which `outcomes.resolve_outcomes` compares with the times and the flags."""
    return select_column(table, "rul_column", propose_by_header("rul", headers))


def infer_failed_column(table: RawTable, headers: Headers, request: ReadRequest) -> int | None:
    """Returns the column of failure flags, or else a column of statuses of which one means failure."""
    failed_values = flags.split_failed_values(request.segmentation.failed_value)
    status_columns = find_by_pattern(column_names.STATUS_PATTERN, headers)

    has_criterion = bool(request.segmentation.fails_when)
    has_other_outcome = has_criterion or request.run_to_failure or request.has_failure_table

    def is_supported(index: int) -> bool:
        if not flags.get_levels(table, index).isdisjoint(failed_values):
            return True
        if has_criterion and get_name_stem(headers[index]) == "event":  # which could be any event
            return False
        # Where the column is the only outcome, an unknown value is reported when the column is parsed.
        is_required = not has_other_outcome or (request.has_failure_table and index not in status_columns)
        has_flags = flags.has_failed_words if index in status_columns else flags.has_flags
        return has_flags(table, index) and (is_required or flags.has_only_flags(table, index))

    proposals = [*propose_by_header("failed", headers), status_columns]
    return select_column(
        table, "failed_column", proposals, is_supported, [lambda index: flags.has_only_flags(table, index)]
    )
