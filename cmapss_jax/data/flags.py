"""Parsing of a column of failure flags or status words."""

import numpy as np

from cmapss_jax.data import column_names
from cmapss_jax.errors import InputError, escape_control_characters
from cmapss_jax.io.parsing import infer_column_type, normalize_category, parse_categories
from cmapss_jax.io.raw_table import RawTable

_TRUE_WORDS = ("1", "true", "t", "yes", "y", "x")
_FALSE_WORDS = ("0", "false", "f", "no", "n", "none")
_FAILED_WORDS = ("failed", "failure", "fail", "broken", "breakdown", "dead", "recovering")
_CENSORED_WORDS = (
    "running", "normal", "ok", "good", "healthy", "working", "operating", "operational", "active", "alive",
    "in service", "censored", "suspended", "no failure", "warning", "degraded", "idle",
)  # fmt: skip
_FLAG_WORDS = _TRUE_WORDS + _FALSE_WORDS + _FAILED_WORDS + _CENSORED_WORDS
NON_FAILURE_WORDS = frozenset(_FALSE_WORDS + _CENSORED_WORDS) - {"f"}  # F also means failed


def is_prepared(table: RawTable) -> bool:
    """Returns whether `table` is an output of `prepare`, whose outcome columns need no options."""
    return tuple(table.header[-2:]) == column_names.PREPARED_COLUMNS


def split_failed_values(failed_value: str | None) -> list[str]:
    """Returns the normalized values in a comma-separated `--failed_value`."""
    return [normalize_category(value) for value in failed_value.split(",")] if failed_value else []


def get_levels(table: RawTable, column_index: int) -> set[str]:
    """Returns the distinct normalized values of a column."""
    return set(parse_categories(table, column_index, slice(None)).categories)


def has_failed_words(table: RawTable, column_index: int) -> bool:
    """Returns whether a column records failures in words, such as BROKEN."""
    is_text = infer_column_type(table, column_index) == "text"
    return is_text and not get_levels(table, column_index).isdisjoint(_FAILED_WORDS)


def has_flags(table: RawTable, column_index: int) -> bool:
    """Returns False for text without any flag value, as when `event` contains the names of events."""
    is_text = infer_column_type(table, column_index) == "text"
    return not is_text or not get_levels(table, column_index).isdisjoint(_FLAG_WORDS)


def has_only_flags(table: RawTable, column_index: int) -> bool:
    """Returns whether every value of a column is a known flag or status."""
    return get_levels(table, column_index) <= set(_FLAG_WORDS)


def is_censoring_indicator(table: RawTable, column_index: int) -> bool:
    """Returns whether the header suggests that a true value means that the unit has not failed."""
    return column_names.is_censoring_name(table.header[column_index]) and not has_failed_words(table, column_index)


def parse_failure_flags(
    table: RawTable, column_index: int, row_indices: np.ndarray, failed_value: str | None = None
) -> np.ndarray:
    """Returns True where a row records a failure, shape [len(row_indices)]. Empty cells are False."""
    values = parse_categories(table, column_index, row_indices)
    if failed_values := split_failed_values(failed_value):
        for synonyms in (("1", "true"), ("0", "false")):
            failed_values += synonyms if set(synonyms) & set(failed_values) else ()
        return values.isin(np.array(failed_values))
    is_invalid = ~values.isin(np.array(_FLAG_WORDS)) & ~values.isna()
    if is_invalid.any():
        index = int(is_invalid.argmax())
        raise InputError(
            f"{table.format_location(row_indices[index], column_index)}: "
            f"'{escape_control_characters(values[index])[:40]}' is not a failure flag. Use 1 or 0, or list the "
            "values that mean failure in --failed_value."
        )
    boolean_words = _FALSE_WORDS if is_censoring_indicator(table, column_index) else _TRUE_WORDS
    return values.isin(np.array(_FAILED_WORDS + boolean_words))
