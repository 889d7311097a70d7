"""The order of urgency that the terminal, the report and the Python API share."""

import pandas as pd

# Sort keys in order of precedence. Faulty readings lower `rul_low`, and `alarm` and `p_value` are monotonic in time,
# so neither bad data nor a later low score can reduce a unit's urgency.
_IS_ASCENDING = {
    "failed": True,
    "in_service": False,
    "replace_in": True,
    "rul_low": True,
    "rul": True,
    "alarm": False,
    "p_value": True,
    "note": False,
    "score": False,
}


def most_urgent_first(table: pd.DataFrame) -> pd.DataFrame:
    """Sorts rows by urgency.

    Withheld predictions come first, as nothing bounds their risk. Units that are out of service or failed come last.

    Args:
        table: The result of `predict` or `detect`, or their join.

    Returns:
        The sorted rows, with their original index.
    """

    def get_sort_key(column: pd.Series) -> pd.Series:
        return column.fillna("") != "" if column.name == "note" else column

    names = [name for name in _IS_ASCENDING if name in table]
    ascending = [_IS_ASCENDING[name] for name in names]
    return table.sort_values(names, ascending=ascending, key=get_sort_key, na_position="first", kind="stable")
