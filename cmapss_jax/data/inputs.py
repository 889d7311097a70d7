"""Selection of a table's model inputs in training, and matching of a run's inputs at inference."""

import dataclasses
from collections.abc import Sequence

from cmapss_jax.data import column_names
from cmapss_jax.data.column_names import ROLE_PATTERNS, is_target_leakage_name, join_role_patterns, matches_pattern
from cmapss_jax.data.evidence import RowSample
from cmapss_jax.data.roles import ColumnRoles, Headers, find_by_name, find_by_pattern, get_unique_match
from cmapss_jax.data.schema import Columns, RequiredColumns
from cmapss_jax.errors import MissingInputError, escape_control_characters, format_names
from cmapss_jax.io.dates import has_dates
from cmapss_jax.io.parsing import get_name_stem, infer_column_type
from cmapss_jax.io.raw_table import RawTable

INTERNAL_STATE_REASON = "it is an internal state of the simulator, which no sensor measures"
_MAX_SMALL_TABLE_ROW_COUNT = 30
_ID_PATTERN = "|".join(ROLE_PATTERNS["unit"][:2])
_CLOCK_PATTERN = f"{ROLE_PATTERNS['cycle'][0]}|{column_names.START_PATTERN}|time|day|week|month|quarter|year"


@dataclasses.dataclass(frozen=True)
class InputColumns:
    """Column indices of the model inputs, keyed by their names in the fleet."""

    settings: dict[str, int]  # numeric or categorical
    sensors: dict[str, int]  # includes attributes, which can be distinguished only after segmentation
    categories: dict[str, int]
    excluded_columns: dict[str, str] = dataclasses.field(default_factory=dict)


def get_exclusion_reason(sample: RowSample, column_index: int, name: str) -> str | None:
    """Returns why a column cannot be a model input in any kind of table, or None if it can."""
    if not name or matches_pattern(column_names.SPLIT_PATTERN, name):
        return "it is unnamed, or a split label"
    has_index_header = matches_pattern(f"{column_names.INDEX_PATTERN}|id", name)
    if (has_index_header and sample.is_row_index(column_index)) or sample.is_row_number(column_index):
        return "it is a row index"
    if is_target_leakage_name(name) or matches_pattern(join_role_patterns("rul", "failed"), name):
        return "its name indicates target leakage"
    if infer_column_type(sample.table, column_index) == "empty":
        return "it is empty"
    return "it contains dates" if has_dates(sample.table, column_index) else None


def _is_second_key(sample: RowSample, column_index: int, name: str) -> bool:
    """Returns whether a column is named like an id or a time, and behaves like one instead of like a reading."""
    if matches_pattern(_ID_PATTERN, name):
        is_text = infer_column_type(sample.table, column_index) == "text"
        return is_text or sample.is_static(column_index) or sample.is_monotone(column_index)
    return matches_pattern(_CLOCK_PATTERN, name) and sample.is_monotone(column_index)


def infer_inputs(sample: RowSample, roles: ColumnRoles, specified: Columns) -> InputColumns:
    """Selects the inputs of a training table: those in `specified`, or else all that have no exclusion reason."""
    table = sample.table
    inlet_indices, internal_indices = column_names.find_ncmapss_columns(roles.names)
    usable, excluded = {}, {}
    for index in roles.unassigned:
        name = roles.names[index]
        reason = get_exclusion_reason(sample, index, name)
        if index in internal_indices:
            reason = INTERNAL_STATE_REASON
        elif not reason and _is_second_key(sample, index, name):
            reason = "it is another id or time column"
        if name in column_names.PREPARED_COLUMNS:
            continue
        if not reason:
            usable[index] = name
        elif name:
            excluded[name] = reason

    numeric = [index for index in usable if infer_column_type(table, index) == "numbers"]
    settings = roles.specified["setting"]
    if specified.settings is None:
        matches = find_by_pattern(column_names.SETTING_PATTERN, usable)
        # Text under the header `condition` is more often a health grade than a load.
        settings = [index for index in matches if index in numeric or "cond" not in get_name_stem(usable[index])]
        settings += [index for index in inlet_indices if index in usable]
    sensors = [index for index in numeric if index not in settings]
    categories = [index for index in usable if index not in numeric + settings]
    if roles.specified["sensor"]:
        excluded |= {usable[index]: "it is not among the specified sensors" for index in sensors + categories}
        sensors, categories = roles.specified["sensor"], []
    else:
        categories += roles.unit[:-1]  # in the composite id `site,unit`, the site is also a covariate

    selected = settings + sensors + categories
    for index in selected:
        duplicates = [other for other in selected if roles.names[other] == roles.names[index]]
        get_unique_match(table, duplicates, f"'{escape_control_characters(roles.names[index])}'")
    groups = [{roles.names[index]: index for index in group} for group in (settings, sensors, categories)]
    return InputColumns(groups[0], groups[1], groups[2], excluded)


def match_inputs(table: RawTable, roles: ColumnRoles, required: RequiredColumns, is_partial: bool) -> InputColumns:
    """Selects the inputs that a run reads. A missing one raises `InputError`, unless another table may have it."""
    schema = required.schema
    all_sensors = list(schema.sensors or ())
    settings, required_settings = list(schema.settings or ()), required.settings
    sensors, required_sensors = [*required.sensors], required.sensors
    sensors += [name for name in required.optional_inputs if name in all_sensors and name not in sensors]
    if schema.settings_response and not is_aggregated(roles, required):
        settings = required_settings = list(schema.settings_response.setting_names)
        sensors = required_sensors = all_sensors = list(schema.settings_response.sensor_names)

    setting_indices = _match_group(table, roles, "setting", settings, [settings])
    sensor_indices = _match_group(table, roles, "sensor", sensors, [required_sensors, sensors, all_sensors])
    if not is_partial:
        _validate_matches(table, "setting", setting_indices, required_settings, settings)
        _validate_matches(table, "sensor", sensor_indices, required_sensors, required_sensors)
    headers = {index: roles.names[index] for index in roles.unassigned + roles.unit[:-1]}
    attribute_indices, category_indices = match_covariates(table, headers, required)
    return InputColumns(setting_indices, sensor_indices | attribute_indices, category_indices)


def match_covariates(
    table: RawTable, headers: Headers, required: RequiredColumns
) -> tuple[dict[str, int], dict[str, int]]:
    """Returns the column indices of those of the run's attributes and categories that the table has."""

    def match_names(names: Sequence[str]) -> dict[str, int]:
        matches = {name: _find_input(table, name, headers) for name in names if name in required.optional_inputs}
        return {name: index for name, index in matches.items() if index is not None}

    return match_names(required.schema.attributes), match_names(required.schema.categories)


def is_aggregated(roles: ColumnRoles, required: RequiredColumns) -> bool:
    """Returns whether the table already has the sensors that training derived by aggregating rows or events."""
    return set(required.sensors) <= set(roles.names)


def get_source_column(name: str) -> str:
    """Returns the column from which a one-hot input such as `mode=high` was derived."""
    return name.partition("=")[0]


def _find_input(table: RawTable, name: str, headers: Headers) -> int | None:
    raw_headers = {index: table.header[index] for index in headers}
    matches = find_by_name(name, headers) or find_by_name(name, raw_headers) or find_by_name(f"setting_{name}", headers)
    index = get_unique_match(table, matches, f"'{escape_control_characters(name)}'")
    # A column of a small table may be empty by chance. In a larger table, an empty column counts as missing.
    is_small = len(table.line_numbers) <= _MAX_SMALL_TABLE_ROW_COUNT
    return index if index is None or is_small or infer_column_type(table, index) != "empty" else None


def _match_group(
    table: RawTable, roles: ColumnRoles, role: str, expected_names: Sequence[str], orders: Sequence[Sequence[str]]
) -> dict[str, int]:
    """Matches by name. Columns specified under other names match by position in the first order of equal length."""
    specified = roles.specified[role]
    candidates = specified or [*roles.unassigned, *roles.specified["setting"], *roles.specified["sensor"]]
    headers = {index: roles.names[index] for index in candidates}
    matches, missing = {}, []
    for name in expected_names:
        index = _find_input(table, name, headers)
        if index is None and "=" in name:
            name = get_source_column(name)
            index = _find_input(table, name, headers)
        if index is None:
            missing.append(name)
        else:
            matches[name] = index
    if specified and missing:
        for order in orders:
            names = dict.fromkeys(map(get_source_column, order) if role == "setting" else order)
            if len(names) == len(specified):
                return {name: index for name, index in zip(names, specified) if name in [*matches, *missing]}
    return matches


def _validate_matches(
    table: RawTable, role: str, matches: dict[str, int], required_names: Sequence[str], order: Sequence[str]
) -> None:
    missing = [name for name in required_names if not {name, get_source_column(name)} & matches.keys()]
    if missing:
        raise MissingInputError(
            f"{table.source} lacks the {role} {format_names(dict.fromkeys(map(get_source_column, missing)))}, which "
            f"the run requires. Add or rename it, or list your columns in --{role}_columns in this order: "
            f"{format_names(dict.fromkeys(map(get_source_column, order)), 30)}."
        )
