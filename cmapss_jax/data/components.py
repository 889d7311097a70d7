"""Expansion of `--component=a,b` and `--component=all` into one `Source` for each component."""

import dataclasses
import re
from collections.abc import Sequence

import numpy as np

from cmapss_jax.data import flags, roles
from cmapss_jax.data.auxiliary_tables import read_auxiliary_table
from cmapss_jax.data.column_names import make_header_hints
from cmapss_jax.data.event_tables import ALL_COMPONENTS, ANY_COMPONENT
from cmapss_jax.data.load import Source
from cmapss_jax.data.reading import list_tables
from cmapss_jax.data.records import Records
from cmapss_jax.data.schema import ReadRequest, TableSchema
from cmapss_jax.errors import InputError, escape_control_characters, filter_messages, format_names, logger
from cmapss_jax.io import parsing
from cmapss_jax.io.raw_table import RawTable
from cmapss_jax.io.readers import read_table

COMPONENT_OPTIONS = ("component", "competing_risks", "failed_value")  # these differ among the split sources
_OTHER_CAUSES = "other causes"
_MAX_COMPONENT_COUNT = 50
_CAUSE_PATTERN = "cause|mode(?!l)|mechanism|reason"


def get_component_name(selector: str) -> str:
    """Returns the name of a component in outputs: the first spelling in `selector`, normalized."""
    return parsing.normalize_category(selector.strip().removeprefix("=").split("|")[0])


def lists_components(source: Source) -> bool:
    """Returns whether `component` is "all" or has a comma. Raises `InputError` if not, but `competing_risks` is set."""
    component = source.segmentation.component or ""
    is_list = component == ALL_COMPONENTS or "," in component
    if source.competing_risks and not is_list:
        raise InputError("--competing_risks requires several causes: --component=all or --component=a,b.")
    return is_list


def split_source(source: Source) -> dict[str, Source]:
    """Splits a source whose `component` is "all" or a list.

    Returns:
        The source of each component by name. For competing risks, "other causes" pools any that are not listed, and
        the last is "any". It is empty if `source` has one component or none.
    """
    component = source.segmentation.component or ""
    if not lists_components(source):
        return {}
    if source.failures is None:
        return _split_life_table(source, component)
    pooled_source = dataclasses.replace(source, component=ANY_COMPONENT, competing_risks=None)
    with filter_messages(lambda _: False):  # each component's own read logs the same messages
        fleet, schema, records = pooled_source.load_training_records()
    table = _read_failures(source, records)
    names_by_column = _list_names(table, schema.tables["failures"])
    if any(get_component_name(component) in names for names in names_by_column.values()):
        return {}  # one name, which contains a comma

    selectors = _split_selectors(component)
    column_index = _find_name_column(table, schema.tables["failures"], names_by_column, selectors)
    recorded_names = names_by_column[column_index]
    selectors = recorded_names if component == ALL_COMPONENTS else selectors
    names = [get_component_name(selector) for selector in selectors]
    _validate_selectors(selectors, recorded_names, table.format_location(None, column_index))

    has_competing_risks = source.competing_risks
    if has_competing_risks is None:
        has_replaced_parts = schema.get_table("replacements").get_indices("component")
        is_cause = re.search(_CAUSE_PATTERN, table.header[column_index].lower()) and not has_replaced_parts
        has_competing_risks = bool(is_cause) or len(np.unique(fleet.machine_index)) == len(fleet.units)
        logger.info(
            f"{format_names(names)} are read as competing risks: any failure ends the life of the whole unit. If each "
            "has its own life, add --nocompeting_risks."
            if has_competing_risks
            else f"{format_names(names)} are read as components, each with its own life. If any failure renews the "
            "whole unit, add --competing_risks."
        )
    sources = {
        name: dataclasses.replace(source, component=selector, competing_risks=has_competing_risks)
        for name, selector in zip(names, selectors)
    }
    if not has_competing_risks:
        return sources
    if omitted_names := sorted(set(recorded_names) - _list_spellings(selectors)):
        sources[_OTHER_CAUSES] = dataclasses.replace(sources[names[0]], component="=" + "|".join(omitted_names))
    return sources | {ANY_COMPONENT: pooled_source}


def _split_life_table(source: Source, component: str) -> dict[str, Source]:
    """Splits a life table whose `failed_column` names each unit's cause of failure, as competing risks."""
    error = InputError(
        f"--component={escape_control_characters(component)} requires --failures, a table with the unit, the time and "
        "the component or cause of each failure, or else a life table with the causes in --failed_column."
    )
    column_name = source.specified_columns.failed
    if not column_name or source.competing_risks is False:
        raise error
    levels = set()
    for data in list_tables(source.data, [source.attributes]):
        table = read_table(data, make_header_hints(), source.segmentation.read_options)
        levels |= flags.get_levels(table, roles.resolve_column(table, column_name, "failed_column"))
    causes = flags.split_failed_values(source.segmentation.failed_value) or levels - flags.NON_FAILURE_WORDS
    causes = sorted(causes, key=parsing.get_natural_sort_key)
    selectors = causes if component == ALL_COMPONENTS else _split_selectors(component)
    _validate_selectors(selectors, causes, f"--failed_column={escape_control_characters(column_name)}")
    groups = {get_component_name(selector): _list_spellings([selector]) for selector in selectors}
    groups |= {_OTHER_CAUSES: set(causes) - _list_spellings(selectors), ANY_COMPONENT: set(causes)}
    sources = {
        name: dataclasses.replace(source, component=None, competing_risks=True, failed_value=",".join(sorted(values)))
        for name, values in groups.items()
        if values
    }
    with filter_messages(lambda _: False):
        pooled_fleet, pooled_schema = sources[ANY_COMPONENT].for_training()
        if not pooled_fleet.is_life_table:
            raise error
        fleets = [part.for_training()[0] for part in sources.values()]
    # A column that reveals whether a unit failed does not reveal the cause, so only the pooled read detects it.
    input_names = {name for fleet in fleets for name in (*fleet.attribute_names, *fleet.category_names)}
    for name in sorted(input_names & set(pooled_schema.excluded_columns)):
        raise InputError(
            f"{pooled_fleet.source}: delete the column '{escape_control_characters(name)}', or list the covariates in "
            f"--sensor_columns. It is not an input: {pooled_schema.excluded_columns[name]}."
        )
    logger.info(f"{format_names(causes)} are read as competing risks. --failed_value lists the values that are causes.")
    return sources


def _split_selectors(component: str) -> list[str]:
    return [selector.strip() for selector in component.split(",") if selector.strip()]


def _read_failures(source: Source, records: Records) -> RawTable:
    assert source.failures is not None
    return read_auxiliary_table(source.failures, records, ReadRequest(source.specified_columns, source.segmentation))


def _list_names(table: RawTable, schema: TableSchema) -> dict[int, list[str]]:
    """Returns the distinct values of each column that may name a component, in natural order."""
    text_indices = [
        index for index in schema.get_indices("excluded") if parsing.infer_column_type(table, index) == "text"
    ]
    row_indices = np.arange(len(table.line_numbers))
    return {
        index: sorted(parsing.parse_categories(table, index, row_indices).categories, key=parsing.get_natural_sort_key)
        for index in [*schema.get_indices("component"), *text_indices]
    }


def _list_spellings(selectors: Sequence[str]) -> set[str]:
    return {get_component_name(spelling) for selector in selectors for spelling in selector.split("|")}


def _find_name_column(
    table: RawTable, schema: TableSchema, names_by_column: dict[int, list[str]], selectors: Sequence[str]
) -> int:
    """Returns the column that contains a listed name, or else the one that is headed as components or as causes."""
    listed_indices = [index for index, names in names_by_column.items() if _list_spellings(selectors) & set(names)]
    cause_indices = [index for index in names_by_column if re.search(_CAUSE_PATTERN, table.header[index].lower())]
    indices = listed_indices[:1] or schema.get_indices("component") or cause_indices or list(names_by_column)
    if len(indices) != 1:
        raise InputError(
            f"{table.source} has no single column of components or causes among {format_names(table.header)}. Name "
            "one column component or cause, or list its values as --component=a,b."
        )
    return indices[0]


def _validate_selectors(selectors: Sequence[str], recorded_names: Sequence[str], location: str) -> None:
    if not 0 < len(selectors) <= _MAX_COMPONENT_COUNT:
        raise InputError(
            f"{location} gives {len(selectors):,} components, expected 1 to {_MAX_COMPONENT_COUNT}. List them as "
            "--component=a,b."
        )
    seen_spellings = {ANY_COMPONENT, ALL_COMPONENTS, _OTHER_CAUSES}
    for selector in selectors:
        spellings, name = _list_spellings([selector]), escape_control_characters(selector)
        if spellings & seen_spellings:
            raise InputError(f"The component '{name}' is listed twice, or is a reserved name. Remove or rename it.")
        if spellings.isdisjoint(recorded_names):
            raise InputError(
                f"{location} has no failure of '{name}'. Its names are {format_names(recorded_names, 20)}."
            )
        seen_spellings |= spellings
