"""Reading a table of predictions from any source, and matching its rows to a fleet's."""

import numpy as np
import pandas as pd

from cmapss_jax.data.column_names import make_header_hints
from cmapss_jax.data.fleet import Fleet
from cmapss_jax.errors import InputError, escape_control_characters, format_names
from cmapss_jax.io.parsing import is_blank, normalize_id, normalize_name, parse_ids, parse_numbers
from cmapss_jax.io.raw_table import RawTable
from cmapss_jax.io.readers import TableSource, read_table

_OPTIONAL_COLUMNS = ("rul_low", "rul_high", "p_fail")


def read_predictions(predictions: TableSource, fleet: Fleet) -> tuple[pd.DataFrame, Fleet]:
    """Reads a table of predictions, and matches it to the rows of `fleet`.

    Without a `cycle` column, each prediction is for its unit's last row. Every unit's last row must have one.

    Returns:
        The columns `rul` and, if present, `rul_low`, `rul_high` and `p_fail`, indexed by row index, and the fleet that
        those indices refer to. It excludes the failure rows that the table marks as `failed`: `predict` copies their
        RUL of 0 from the data, so they are outcomes and not predictions.
    """
    raw = read_table(predictions, make_header_hints(("unit", "rul")))
    column_indices = {normalize_name(name): index for index, name in enumerate(raw.header)}
    if not {"unit", "rul"} <= column_indices.keys():
        raise InputError(
            f"{raw.source} needs the columns unit and rul, and has {format_names(raw.header)}. Rename them."
        )
    line_indices = np.flatnonzero(~is_blank(raw, column_indices["unit"]))
    line_indices = _drop_new_parts(raw, column_indices, line_indices, fleet)
    row_indices = _match_rows(raw, column_indices, line_indices, fleet)

    table = pd.DataFrame({"rul": parse_numbers(raw, column_indices["rul"], line_indices)}, row_indices)
    for name in _OPTIONAL_COLUMNS:
        if normalize_name(name) in column_indices:
            values = parse_numbers(raw, column_indices[normalize_name(name)], line_indices)
            if not np.isnan(values).all():  # a point model leaves these columns empty
                table[name] = values
    for is_invalid, message in (
        (table.isna().any(axis=1).to_numpy(), "a forecast is missing. Every row is scored, so fill it in."),
        (table.index.duplicated(), "this unit and cycle already has a forecast. Keep one."),
    ):
        if is_invalid.any():
            raise InputError(f"{raw.format_location(line_indices[is_invalid.argmax()])}: {message}")
    if (is_missing := ~np.isin(fleet.last_rows, row_indices)).any():
        raise InputError(
            f"{raw.source} has no forecast for the last cycle of unit {format_names(fleet.units[is_missing])}. "
            "Every unit is scored, so give one for each."
        )

    is_scored = fleet.is_at_risk
    if "failed" in column_indices:
        is_outcome = (parse_numbers(raw, column_indices["failed"], line_indices) == 1) & (table["rul"].to_numpy() == 0)
        is_scored[np.intersect1d(row_indices[is_outcome], fleet.last_rows[fleet.life_left == 0])] = False
    table = table[is_scored[row_indices]]
    table.index = np.cumsum(is_scored)[table.index] - 1
    fleet = fleet.take_rows(is_scored)
    if table.empty or not np.isin(fleet.last_rows, table.index).all():
        raise InputError(
            f"{raw.source} has only the row with failed=1 for some units, which is an outcome and not a forecast. "
            "Give the table of predict --all_cycles."
        )
    return table.sort_index(), fleet


def _drop_new_parts(
    raw: RawTable, column_indices: dict[str, int], line_indices: np.ndarray, fleet: Fleet
) -> np.ndarray:
    """Drops the age-0 row that `predict` appends for a part that was replaced at the last reading."""
    if "cycle" not in column_indices:
        return line_indices
    ids, codes = parse_ids(raw, [column_indices["unit"]], line_indices)
    row_counts = pd.Series(fleet.lengths).groupby(list(map(normalize_id, fleet.machine_ids))).sum()
    has_extra_line = np.bincount(codes) == row_counts.reindex(list(map(normalize_id, ids))).to_numpy() + 1
    is_last_line = ~pd.Series(codes).duplicated(keep="last").to_numpy()
    is_new = parse_numbers(raw, column_indices["cycle"], line_indices) == 0
    return line_indices[~(has_extra_line[codes] & is_last_line & is_new)]


def _match_rows(raw: RawTable, column_indices: dict[str, int], line_indices: np.ndarray, fleet: Fleet) -> np.ndarray:
    """Returns the fleet's row index for each line. Lines identify lives or, as in `predict`'s table, machines."""
    ids, codes = parse_ids(raw, [column_indices["unit"]], line_indices)
    table_ids, fleet_ids = list(map(normalize_id, ids)), list(map(normalize_id, fleet.units))
    has_machine_ids = not set(table_ids) <= set(fleet_ids)
    if has_machine_ids:
        fleet_ids = list(map(normalize_id, fleet.machine_ids))
    latest_unit_indices = {unit_id: index for index, unit_id in enumerate(fleet_ids)}
    unit_indices = np.array([latest_unit_indices.get(unit_id, -1) for unit_id in table_ids])[codes]
    row_indices = np.where(unit_indices >= 0, fleet.last_rows[unit_indices], -1)

    def make_row_keys(unit_indices: np.ndarray, cycles: np.ndarray) -> pd.MultiIndex:
        keys = pd.DataFrame({"unit": unit_indices, "cycle": cycles.round(4)})  # the decimals that `predict` writes
        if has_machine_ids:  # a machine reaches an age once in each life, so repeats are numbered from the latest
            keys["later_life_count"] = keys.groupby(["unit", "cycle"], dropna=False).cumcount(ascending=False)
        return pd.MultiIndex.from_frame(keys)

    if "cycle" in column_indices:
        fleet_unit_indices = np.array([latest_unit_indices[unit_id] for unit_id in fleet_ids])[fleet.unit_index]
        line_keys = make_row_keys(unit_indices, parse_numbers(raw, column_indices["cycle"], line_indices))
        row_indices = make_row_keys(fleet_unit_indices, fleet.cycles).get_indexer(line_keys)
    if (row_indices < 0).any():
        index = int(np.argmax(row_indices < 0))
        raise InputError(
            f"{raw.format_location(line_indices[index])}: {fleet.source} has no such row for unit "
            f"{escape_control_characters(ids[codes[index]])}. Give the data that the predictions were made from."
        )
    return row_indices
