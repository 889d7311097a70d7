"""Conversion of a life table's dates of installation, failure and removal to ages in days."""

import dataclasses

import numpy as np
import pandas as pd
import pyarrow as pa

from cmapss_jax.configs.data import TimeFormat
from cmapss_jax.data import flags, roles
from cmapss_jax.data.column_names import TIME_WORD_PATTERN
from cmapss_jax.data.schema import ReadRequest
from cmapss_jax.errors import InputError, format_names, logger
from cmapss_jax.io import dates, parsing
from cmapss_jax.io.raw_table import RawTable

AGE_HEADER = "days (from dates)"
_DATE_WORDS = {
    "installation": "install(ation|ed)?|commission(ing|ed)?|inservice|fitted|start(up)?",
    "failure": "fail(ure|ed)?|breakdown",
    "removal": "remov(al|ed)|replace(ment|d)|retire(ment|d)|decommission(ed)?|scrapped",
    "end": "end|stop|last(seen|observed)",  # of the observation, after which the unit may run on
}


def _find_date_columns(table: RawTable) -> dict[str, int]:
    """Returns the index of the column of each kind in `_DATE_WORDS` that the table has."""
    columns = {}
    for kind, words in _DATE_WORDS.items():
        matches = roles.find_by_pattern(
            f"{TIME_WORD_PATTERN}({words}){TIME_WORD_PATTERN}", dict(enumerate(table.header))
        )
        matches = [i for i in matches if dates.has_dates(table, i) or parsing.infer_column_type(table, i) == "empty"]
        if len(matches) == 1:
            columns[kind] = matches[0]
    return columns


def _parse_dates(table: RawTable, columns: dict[str, int], request: ReadRequest) -> tuple[pd.DataFrame, TimeFormat]:
    """Returns the days since 1970 of each kind of date, NaN where there is none, and the format of the dates."""
    config, row_indices = request.segmentation, np.arange(len(table.line_numbers))
    days, known = pd.DataFrame(np.nan, row_indices, list(_DATE_WORDS)), None
    for kind, index in columns.items():
        if dates.has_dates(table, index):
            date_order = config.date_order or request.default_date_order
            known = dates.infer_time_format(table, index, config.date_format, date_order, config.time_zone, known)
            days[kind] = dates.parse_times(table, index, row_indices, known)[0]
    return days, known or TimeFormat()


def _marks_failures(table: RawTable, column_index: int) -> bool:
    """Returns False for a status without a value for failure, such as active or retired in an asset register."""
    others = flags.get_levels(table, column_index) - flags.NON_FAILURE_WORDS
    has_true_flag = bool(others) and flags.has_only_flags(table, column_index)
    return "f" in others or has_true_flag or flags.has_failed_words(table, column_index)


def convert_service_dates(
    table: RawTable, unit_columns: list[int], status_columns: list[int], request: ReadRequest
) -> RawTable:
    """Replaces the dates of a table with one row per life by the column `AGE_HEADER`, and by a failure flag.

    A life without an end is censored at `as_of`, by default the table's latest date. The successive lives of one id
    are numbered, as in 7#1 and 7#2. A forecast omits the lives that ended in a removal or were succeeded.

    Args:
        table: A table without a column of ages.
        unit_columns: The columns of unit ids, which may be none.
        status_columns: The columns that state whether a life ended in a failure. If none, its failure date does.
        request: The options of this read.

    Returns:
        The converted table, or `table` itself if it lacks the dates or has several rows per life.
    """
    columns = _find_date_columns(table)
    has_outcome = "failure" in columns or (len(columns) > 1 and bool(status_columns or request.run_to_failure))
    if "installation" not in columns or not dates.has_dates(table, columns["installation"]):
        return table
    if not (has_outcome or request.saved_schema.is_life_table):
        return table
    row_indices = np.arange(len(table.line_numbers))
    keys = [*unit_columns, columns["installation"]] if unit_columns else list(columns.values())
    codes = pd.DataFrame({index: parsing.factorize_column(table, index, row_indices)[1] for index in keys})
    if codes.duplicated().mean() > 0.5 and not request.saved_schema.is_life_table:
        return table  # readings that repeat their unit's dates
    is_period = table.header[columns["installation"]].casefold().count("start") and "failure" not in columns
    if is_period and (not unit_columns or codes.duplicated(unit_columns).any()):
        return table  # start-stop rows

    consumed_indices = list(columns.values())
    if "failure" in columns and not (request.segmentation.failed_value or request.specified_columns.failed):
        consumed_indices += [index for index in status_columns if not _marks_failures(table, index)]
        status_columns = [index for index in status_columns if index not in consumed_indices]
    days, time_format = _parse_dates(table, columns, request)
    ends = days[["failure", "removal", "end"]].bfill(axis=1)["failure"]
    clock_start = clock_end = days.max().max()
    if as_of := request.segmentation.as_of:
        clock_start, clock_end = dates.parse_time_option("as_of", as_of, time_format)
    elif ends.isna().all():
        raise InputError(f"{table.source} has only installation dates. Give the present date in --as_of.")
    is_known = (days <= clock_start) | (days < clock_end)
    has_ended = (ends <= clock_start) | (ends < clock_end)
    is_kept = is_known["installation"] | (days["installation"].isna() & days.notna().any(axis=1))
    if not is_kept.any():
        raise InputError(f"--as_of precedes every installation in {table.source}. Give a later date.")

    cells = dict(enumerate(table.columns))
    if unit_columns and codes[is_kept].duplicated(unit_columns).any():
        lives = days["installation"][is_kept].groupby([codes[index] for index in unit_columns])
        successions = days["installation"][is_kept].sort_values().groupby([codes[i] for i in unit_columns]).shift(-1)
        is_succeeded = successions.reindex(days.index).notna()
        ends, has_ended = ends.where(has_ended, successions), has_ended | is_succeeded
        if request.is_forecast:
            is_kept &= ~is_succeeded
        else:
            numbers = lives.rank(method="first", na_option="bottom").reindex(days.index, fill_value=0).astype(int)
            ids = zip(cells[unit_columns[-1]].to_pylist(), numbers)
            cells[unit_columns[-1]] = pa.chunked_array([[f"{id}#{number}" for id, number in ids]])
    if request.is_forecast and (is_kept & ~is_known["removal"]).any():
        is_kept &= ~is_known["removal"]
    for index in status_columns:  # a later failure was not known at the clock
        cells[index] = cells[index].take(pa.array(row_indices, mask=(ends.notna() & ~has_ended).to_numpy()))

    added = {AGE_HEADER: ends.where(has_ended, np.maximum(clock_start, days["installation"])) - days["installation"]}
    if "failure" in columns and not status_columns:
        added["failed (from dates)"] = is_known["failure"].astype(int)
    logger.info(
        f"{table.source}: the ages are computed from {format_names(table.header[i] for i in columns.values())}. "
        f"Units without an end are running at {dates.format_datetime(clock_start)}"
        + ("." if as_of else ", the latest date; --as_of sets another.")
    )
    cells = {index: column for index, column in cells.items() if index not in consumed_indices}
    new_columns = [*cells.values(), *(pa.chunked_array([pa.array(values)]) for values in added.values())]
    return dataclasses.replace(
        table,
        header=[*(table.header[index] for index in cells), *added],
        columns=[column.filter(is_kept.to_numpy()) for column in new_columns],
        line_numbers=table.line_numbers[is_kept.to_numpy()],
    )
