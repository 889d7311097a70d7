"""Work order types in a table of events, which tell failures from planned work and replacements from inspections."""

import re

import numpy as np

from cmapss_jax.data import flags, roles
from cmapss_jax.data.roles import Headers
from cmapss_jax.errors import InputError, escape_control_characters, format_names, logger
from cmapss_jax.io import parsing
from cmapss_jax.io.raw_table import RawTable

_TYPE_HEADER = "(work|job|order|wo|maint(enance)?|activity|task|event|action|service)*(type|class|category)|activity"
_CORRECTIVE_WORDS = "corrective|breakdown|emergency|unplanned|unscheduled|reactive|failure|repair|cm|em"
_NON_RENEWAL_WORDS = "inspection|lubrication|calibration|cleaning"
_PLANNED_WORDS = f"prevent(at)?ive|predictive|planned|scheduled|routine|pm|pdm|{_NON_RENEWAL_WORDS}"


def _select_levels(levels: set[str], words: str) -> set[str]:
    """Returns the levels that contain one of `words` without a negation."""
    return {level for level in levels if re.search(rf"(?<!no )(?<!no[nt][ -])\b({words})\b", level)}


def _get_text_levels(table: RawTable, headers: Headers) -> dict[int, set[str]]:
    """Returns the distinct values of each text column, starting with the columns that are headed as types."""
    indices = dict.fromkeys([*roles.find_by_pattern(_TYPE_HEADER, headers), *headers])
    return {i: flags.get_levels(table, i) for i in indices if parsing.infer_column_type(table, i) == "text"}


def find_value_column(table: RawTable, headers: Headers, failed_value: str) -> int | None:
    """Returns the index of the text column that contains one of the values in `failed_value`, or None."""
    values = flags.split_failed_values(failed_value)
    return next((i for i, levels in _get_text_levels(table, headers).items() if not levels.isdisjoint(values)), None)


def infer_failure_types(table: RawTable, headers: Headers) -> tuple[int | None, str | None]:
    """Returns the column of types and its `failed_value`, or (None, None) if the table lists no planned work.

    Raises:
        InputError: If the table lists planned work, and also a type that may or may not be a failure.
    """
    type_headers = {index: headers[index] for index in roles.find_by_pattern(_TYPE_HEADER, headers)}
    for index, levels in _get_text_levels(table, type_headers).items():
        corrective, planned = _select_levels(levels, _CORRECTIVE_WORDS), _select_levels(levels, _PLANNED_WORDS)
        if not planned:
            continue
        if levels != corrective ^ planned or any("," in level for level in corrective):
            raise InputError(
                f"{table.format_location(None, index)} lists planned work among the failures. Its types are "
                f"{format_names(sorted(levels), 12)}. List those that are failures in --failed_value."
            )
        return index, ",".join(sorted(corrective)) or "corrective"
    return None, None


def select_renewals(table: RawTable, row_indices: np.ndarray) -> np.ndarray:
    """Returns False for the work orders that replace no part, such as inspections, shape [len(row_indices)]."""
    is_renewal = np.ones(len(row_indices), bool)
    for index in roles.find_by_pattern(_TYPE_HEADER, dict(enumerate(table.header))):
        levels = flags.get_levels(table, index)
        skipped = sorted(_select_levels(levels, _NON_RENEWAL_WORDS) - _select_levels(levels, r"(replac|renew)\w*"))
        if skipped:
            is_renewal &= ~parsing.parse_categories(table, index, row_indices).isin(np.array(skipped, object))
            header = escape_control_characters(table.header[index])
            logger.info(f"{table.source}: rows whose '{header}' is {format_names(skipped)} are not replacements.")
    return is_renewal
