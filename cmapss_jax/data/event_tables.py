"""Tables of failures, replacements and retirements, and the alignment of their times with the readings."""

import re
from collections.abc import Mapping

import numpy as np
import pandas as pd

from cmapss_jax.configs.data import TimeFormat
from cmapss_jax.data import column_names, flags, roles, work_orders
from cmapss_jax.data.auxiliary_tables import (
    parse_unit_ids,
    read_auxiliary_table,
    resolve_unit_columns,
    validate_ids_match,
)
from cmapss_jax.data.column_names import TIME_WORD_PATTERN
from cmapss_jax.data.records import Records
from cmapss_jax.data.roles import Headers
from cmapss_jax.data.schema import ColumnRole, ReadRequest, TableSchema
from cmapss_jax.data.table_parsing import parse_time_column
from cmapss_jax.errors import InputError, escape_control_characters, format_names, logger
from cmapss_jax.io import dates, parsing, time_zones
from cmapss_jax.io.parsing import get_name_stem, infer_column_type
from cmapss_jax.io.raw_table import RawTable
from cmapss_jax.io.readers import TableSource

ALL_COMPONENTS = "all"
ANY_COMPONENT = "any"
_EVENT_DTYPES = {"id": object, "time": float, "time_end": float, "kind": object, "source": object, "line": int}
_EVENT_WORDS = {
    "failures": "fail(ure|ed)?|breakdown|broke|fault|eol|death|event|occur(red|rence)",
    "replacements": "replace(ment|d)?|install(ation|ed)?|maint(enance)?|changed?|event",
    "retirements": "retire(ment|d)?|decommission(ed)?|remov(al|ed)|scrapped|sold|event",
}
_TIME_UNIT_PATTERN = "cycle|hour|day|week|month|year|km|mile"
_QUANTITY_WORDS = "cost|price|down|duration|repair|labou?r|delay|count|quantity|qty|order|severity|priority|code|id$"


def read_events(
    sources: Mapping[str, TableSource], records: Records, request: ReadRequest
) -> tuple[pd.DataFrame, dict[str, TableSchema]]:
    """Reads the events of the selected component.

    With `competing_risks`, every event ends a life, and a failure of another cause censors its outcome.

    Args:
        sources: Tables by kind: failures, replacements or retirements.
        records: The readings, whose unit ids and time axis the tables share.
        request: The options of this read.

    Returns:
        One row per event, and the schema of each table. The columns are the normalized `id`, the interval from `time`
        to `time_end` (equal for an instant), `kind`, `source` and `line`.
    """
    component = request.segmentation.component
    frames = [pd.DataFrame(columns=list(_EVENT_DTYPES)).astype(_EVENT_DTYPES)]
    schemas, components, has_match = {}, set(), False
    time_range = (records.times.min(), records.times.max())
    for kind, source in sources.items():
        table = read_auxiliary_table(source, records, request)
        schema = schemas[kind] = _resolve_event_table(table, kind, records.schema, time_range, request)
        row_indices, ids = parse_unit_ids(table, schema)
        mask, kinds = np.ones(len(row_indices), bool), np.full(len(row_indices), kind, object)
        if request.segmentation.competing_risks:
            if kind == "failures" and request.with_outcomes:
                kinds[~_select_component(table, schema, row_indices, component)[0]] = "replacements"
        elif kind != "retirements":
            mask, names = _select_component(table, schema, row_indices, component)
            components |= names
            has_match |= bool(names) and bool(mask.any())
        if (time_index := schema.get_index("time")) is None or schema.time_format is None:
            continue
        # A log may lack the units that failed without a precursor.
        requires_match = not (request.required or records.code_column or kind == "retirements")
        validate_ids_match(table.source, ids, records, requires_match)
        mask &= ~parsing.is_blank(table, time_index)[row_indices]  # the unit had no event
        if (flag_index := schema.get_index("failed")) is not None:
            mask &= flags.parse_failure_flags(table, flag_index, row_indices, schema.failed_value)
        if kind == "replacements" and _reads_work_types(kind, request):
            mask &= work_orders.select_renewals(table, row_indices)
        if mask.any():
            clock_index = schema.get_index("clock")
            starts, ends = parse_time_column(table, time_index, clock_index, row_indices[mask], schema.time_format)
            columns = (ids[mask], starts, ends, kinds[mask], table.source, table.line_numbers[row_indices[mask]])
            frames.append(pd.DataFrame(dict(zip(_EVENT_DTYPES, columns))))

    if components and not has_match and not request.required:
        flag = f"--component={escape_control_characters(component)}"
        is_list = component == ALL_COMPONENTS or "," in (component or "")
        problem = f"This command reads one component, not {flag}" if is_list else f"No event matches {flag}"
        raise InputError(f"{problem}. The components are {format_names(sorted(components))}.")
    return pd.concat(frames, ignore_index=True), schemas


def _select_component(
    table: RawTable, schema: TableSchema, row_indices: np.ndarray, component: str | None
) -> tuple[np.ndarray, set[str]]:
    """Returns the mask of the events of `component`, shape [len(row_indices)], and the table's component names.

    `component` lists spellings, separated by "|". Another name that contains one of them is an error, unless
    `component` starts with "=".
    """
    types = {index: infer_column_type(table, index) for index in range(len(table.header))}
    component_indices = [index for index in schema.get_indices("component") if types[index] != "empty"]
    text_indices = [index for index in schema.get_indices("excluded") if types[index] == "text"]
    values = {index: parsing.parse_categories(table, index, row_indices) for index in component_indices + text_indices}
    if component is None:
        for index in component_indices:
            if len(values[index].categories) > 1:
                raise InputError(
                    f"{table.source}: '{escape_control_characters(table.header[index])}' lists several components, "
                    f"each with its own lives: {format_names(values[index].categories)}. Select one with --component, "
                    "train with --component=all, or pool them with --component=any."
                )
    if component is None or component == ANY_COMPONENT:
        return np.ones(len(row_indices), bool), set()

    spellings = [parsing.normalize_category(name) for name in component.removeprefix("=").split("|")]
    matches = [index for index in values if values[index].categories.isin(spellings).any()] or component_indices
    if not matches:
        return np.ones(len(row_indices), bool), {name for index in text_indices for name in values[index].categories}
    names = values[matches[0]]
    pattern = rf"(?<![^\W_])({'|'.join(map(re.escape, spellings))})s?(?![^\W_])"
    similar = [name for name in names.categories if name not in spellings and re.search(pattern, name)]
    if similar and not component.startswith("="):
        location = table.format_location(row_indices[names.isin(np.array(similar, object)).argmax()], matches[0])
        pooled, exact = (escape_control_characters("|".join(group)) for group in ([*spellings, *similar], spellings))
        raise InputError(
            f"{location}: the names {format_names(similar)} resemble '{exact}'. If they are the same component, pass "
            f"--component='{pooled}'; otherwise pass --component='={exact}'."
        )
    if names.isna().any():
        logger.warning(
            f"{table.format_location(row_indices[names.isna().argmax()], matches[0])}: {names.isna().sum():,} events "
            "have no component, and are ignored."
        )
    return np.array(names.isin(np.array(spellings, object))), set(names.categories)


def align_events(records: Records, events: pd.DataFrame) -> tuple[Records, pd.DataFrame]:
    """Assigns an instant to each event, and merges a unit's simultaneous events.

    An event with a coarse time, such as a day, lies somewhere in an interval. It is placed at the interval's last row
    if that is its only row or the unit's last, and at its start if it has no row or if the event is an installation.
    Otherwise it is placed at the midpoint, and the interval's rows, which could belong to either life, are excluded.

    Args:
        records: Sorted records.
        events: Failures and replacements, with the machine index `unit`.

    Returns:
        The remaining records, and sorted events with the columns `unit`, `time`, `is_failure` and `is_replacement`.
    """
    is_ambiguous, aligned = np.zeros(len(records.rows), bool), []
    events = events.sort_values(["unit", "time", "time_end"], ascending=[True, True, False])
    row_bounds = records.unit_index.searchsorted(np.arange(len(records.units) + 1))
    previous_unit, previous_stop = -1, 0
    for unit, start, end, kinds in _merge_nested_events(events):
        unit_start, unit_stop = row_bounds[unit : unit + 2]
        first, stop = unit_start + np.searchsorted(records.times[unit_start:unit_stop], [start, end])
        life_start = previous_stop if unit == previous_unit else unit_start
        if first == stop or (first == life_start and "failures" not in kinds):
            time, stop = start, first
        elif stop in (first + 1, unit_stop):
            time = records.times[stop - 1]
        else:
            time, is_ambiguous[first:stop] = (start + end) / 2, True
        aligned.append((unit, time, "failures" in kinds, "replacements" in kinds))
        previous_unit, previous_stop = unit, stop
    if is_ambiguous.any():
        logger.info(
            f"{records.source}: {is_ambiguous.sum():,} rows could precede or follow an event that has a coarser time, "
            "and are excluded."
        )
        records = records.exclude_rows(is_ambiguous, "at the time of an event")
    dtypes = {"unit": int, "time": float, "is_failure": bool, "is_replacement": bool}
    table = pd.DataFrame(aligned, columns=list(dtypes)).astype(dtypes)
    return records, table.groupby(["unit", "time"], as_index=False).max()


def _merge_nested_events(events: pd.DataFrame) -> list[tuple[int, float, float, set[str]]]:
    """Merges each sorted event with the previous one if it lies in that one's interval, keeping the finer time."""
    merged: list[tuple[int, float, float, set[str]]] = []
    for unit, start, end, kind in events[["unit", "time", "time_end", "kind"]].itertuples(index=False):
        kinds = {kind}
        if merged and merged[-1][0] == unit and start < merged[-1][2]:
            kinds |= merged.pop()[3]
        merged.append((unit, start, end, kinds))
    return merged


def _resolve_event_table(
    table: RawTable, kind: str, data_schema: TableSchema, time_range: tuple[float, float], request: ReadRequest
) -> TableSchema:
    """Resolves the roles unit, time, clock, component and failed in a table of events.

    Args:
        table: The table of events.
        kind: One of failures, replacements and retirements.
        data_schema: The schema of the readings, whose unit ids and time axis the table must share.
        time_range: The first and the last time of the readings.
        request: The options of this read.

    Returns:
        The table's schema. It has no time column if the table has no events.
    """
    config, saved = request.segmentation, request.saved_schema.get_table(kind)
    unit = resolve_unit_columns(table, data_schema.get_names("unit"))
    headers = {
        index: name
        for index, name in enumerate(table.header)
        if index not in unit and infer_column_type(table, index) != "empty"
    }
    time, reason = _find_time_column(table, kind, headers, data_schema, request)
    time, clock = roles.find_date_clock_pair(table, time, {index: headers[index] for index in headers if index != time})
    headers = {index: name for index, name in headers.items() if index not in (time, clock)}
    failed, failed_value = None, None
    if kind == "failures":
        failed, failed_value = _find_failed_column(table, headers, data_schema, request)

    columns = [ColumnRole(name, "excluded", "it is not read") for name in table.header]
    components = roles.find_by_pattern(column_names.COMPONENT_PATTERN, headers) + [
        index
        for index in roles.find_by_pattern(column_names.COMPONENT_TEXT_PATTERN, headers)
        if not flags.has_flags(table, index)
    ]
    groups = {"component": components, "unit": unit, "time": [time], "clock": [clock], "failed": [failed]}
    for role, indices in groups.items():
        for index in indices:
            if index is not None:
                columns[index] = ColumnRole(
                    table.header[index], role, reason if role == "time" else roles.HEADER_REASON
                )
    if time is None:
        return TableSchema(tuple(columns))

    data_format = data_schema.time_format or TimeFormat()
    time_format = data_format
    if data_format.is_dated:
        known = saved.time_format if saved.time_format and dates.get_date_order(saved.time_format) else data_format
        options = (config.date_format, config.date_order, config.time_zone, known)
        formats = {
            "--data": data_format,
            table.source: dates.infer_time_format(table, time, *options, clock, time_range),
        }
        time_format = time_zones.reconcile_time_formats(formats, config.time_zone)[table.source]
    return TableSchema(tuple(columns), time_format, failed_value)


def _reads_work_types(kind: str, request: ReadRequest) -> bool:
    """Returns False for a run that saved no schema of the table, since its training counted every row as an event."""
    return not request.required or bool(request.saved_schema.get_table(kind).columns)


def _find_failed_column(
    table: RawTable, headers: Headers, data_schema: TableSchema, request: ReadRequest
) -> tuple[int | None, str | None]:
    """Returns the column that tells which rows are failures, if any, and the values that mean failure."""
    # If the readings have flags of their own, --failed_value describes those.
    failed_value = None if data_schema.get_names("failed") else request.segmentation.failed_value
    if (index := roles.infer_failed_column(table, headers, request)) is not None:
        return index, failed_value
    if not headers or not _reads_work_types("failures", request):
        return None, None
    if failed_value:
        saved = roles.find_known_columns(table, request.saved_schema.get_table("failures").get_names("failed"), headers)
        index = saved[0] if saved else work_orders.find_value_column(table, headers, failed_value)
        if index is not None:
            return index, failed_value
        if not request.required:
            value = escape_control_characters(failed_value)
            raise InputError(f"{table.source}: no row has --failed_value={value}. Check the value.")
    spellings = (request.segmentation.component or "").removeprefix("=").replace("|", ",")
    component_index = work_orders.find_value_column(table, headers, spellings)  # --component may select the types
    return work_orders.infer_failure_types(table, {i: name for i, name in headers.items() if i != component_index})


def _find_time_column(
    table: RawTable, kind: str, headers: Headers, data_schema: TableSchema, request: ReadRequest
) -> tuple[int | None, str]:
    """Returns the column of event times, which are dates or ages like those of the readings, and the reason."""
    has_times = any(infer_column_type(table, index) in ("dates", "numbers") for index in headers)
    if not has_times and any(infer_column_type(table, index) == "empty" for index in range(len(table.header))):
        return None, ""
    # One option serves all tables of events, so a table that lacks its column is inferred.
    specified_name = request.segmentation.event_time_column
    if specified := roles.find_known_columns(table, specified_name, headers):
        return specified[0], "--event_time_column"
    if specified_name and not request.required and kind == "failures":
        return roles.resolve_column(table, specified_name, "event_time_column"), "--event_time_column"

    is_dated = bool(data_schema.time_format and data_schema.time_format.is_dated)
    date_columns = [index for index in headers if dates.has_dates(table, index)]
    non_times = roles.find_by_pattern(
        f"{column_names.INDEX_PATTERN}|{column_names.join_role_patterns('failed')}", headers
    )
    ages = [index for index in headers if infer_column_type(table, index) == "numbers"]
    candidates = {
        index: headers[index]
        for index in (date_columns if is_dated else sorted(set(ages) - {*date_columns, *non_times}))
        if not dates.has_clock_times(table, index)
    }
    saved_names = request.saved_schema.get_table(kind).get_names("time")
    if saved := roles.find_known_columns(table, saved_names, candidates):
        return saved[0], "as in the run"

    same_name = roles.find_known_columns(table, data_schema.get_names("time"), headers)
    if is_dated and request.segmentation.date_format and same_name and not candidates:
        return same_name[0], roles.HEADER_REASON  # numbers that only --date_format makes dates
    same_name = [index for index in same_name if index in candidates]
    rejected_names = list(candidates.values())
    if not is_dated and (time_unit := re.search(_TIME_UNIT_PATTERN, "".join(data_schema.get_names("time")).lower())):
        other_unit = f"(?!{time_unit[0]})({_TIME_UNIT_PATTERN})"
        candidates = {
            index: name
            for index, name in candidates.items()
            if not re.search(other_unit, name.lower()) or index in same_name
        }
    event_name = roles.find_by_pattern(f"{TIME_WORD_PATTERN}({_EVENT_WORDS[kind]}){TIME_WORD_PATTERN}", candidates)
    # `date` beside `failure_date` is the date of the report. Among ages, only the same name implies the same scale.
    proposals = [event_name, same_name] if is_dated else [same_name, event_name]
    if is_dated or not date_columns:  # beside a date, a number is as likely a duration as an age
        time_indices = [
            index for index in candidates if is_dated or not re.search(_QUANTITY_WORDS, get_name_stem(headers[index]))
        ]
        outcome_names = [index for index in time_indices if column_names.is_target_leakage_name(headers[index])]
        proposals += [*roles.propose_by_header("cycle", candidates), outcome_names]
        proposals += [
            roles.find_by_pattern(column_names.START_PATTERN, candidates) if kind == "failures" else [],
            time_indices,
        ]
    index = roles.select_column(table, "event_time_column", proposals)
    if index is None:
        remedy = f"If {format_names(rejected_names)} is one, specify --event_time_column. " if rejected_names else ""
        raise InputError(
            f"{table.source} has no column of {'dates' if is_dated else 'ages'}, which the readings use. {remedy}"
            "Use the same time scale in both; if the readings have another time column, specify --cycle_column."
        )
    return index, roles.HEADER_REASON
