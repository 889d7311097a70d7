"""The entry point for data: loads subset names, files, directories and DataFrames as a `Fleet`."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cmapss_jax.configs.data import SegmentationConfig
from cmapss_jax.data import assembly, event_log, failure_times, leakage, outages, validation
from cmapss_jax.data.auxiliary_tables import parse_true_rul, read_attributes
from cmapss_jax.data.clock import Timeline, apply_timeline, build_timeline, cut_records, parse_as_of
from cmapss_jax.data.column_names import get_canonical_name, make_header_hints
from cmapss_jax.data.event_tables import read_events
from cmapss_jax.data.fleet import Fleet
from cmapss_jax.data.reading import aggregate_records, list_tables, read_records
from cmapss_jax.data.records import Records
from cmapss_jax.data.schema import (
    Columns,
    DataSchema,
    ReadRequest,
    RequiredColumns,
    SettingsResponse,
    TableSchema,
    parse_failure_criterion,
)
from cmapss_jax.data.segmentation import segment_lives
from cmapss_jax.datasets import cmapss
from cmapss_jax.errors import InputError, escape_control_characters, filter_messages, logger
from cmapss_jax.io.parsing import normalize_category
from cmapss_jax.io.readers import TableSource, read_table

type Data = TableSource | Sequence[TableSource]

_EVENT_TABLES = ("failures", "replacements", "retirements")
AUXILIARY_TABLES = (*_EVENT_TABLES, "attributes")
_EXPORT_OPTIONS = ("as_of", "encoding", "sheet")  # these describe one export, so a run does not save them
_MODEL_DEFINING_OPTIONS = ("component", "fails_when", "period", "summarise_cycles", "cycle_statistics")


@dataclasses.dataclass(frozen=True)
class _SegmentedRecords:
    records: Records
    segmentation: SegmentationConfig  # including the values inferred from the data
    settings_response: SettingsResponse | None
    joined_names: Sequence[str]  # the columns from the table of attributes
    timeline: Timeline
    table_schemas: dict[str, TableSchema]  # of the auxiliary tables
    log_start: float | None

    def get_schemas(self, fleet: Fleet, excluded_columns: dict[str, str]) -> dict[str, TableSchema]:
        """Returns each table's schema, with the roles that its inputs have in `fleet`."""
        names_by_role = {
            "setting": fleet.setting_names,
            "sensor": fleet.sensor_names,
            "attribute": fleet.attribute_names,
        }
        schemas = {"data": self.records.schema, **self.table_schemas}
        return {
            name: schema if name in _EVENT_TABLES else schema.reassign_roles(names_by_role, excluded_columns)
            for name, schema in schemas.items()
        }


@dataclasses.dataclass(frozen=True)
class Source(SegmentationConfig):
    """A data source with its reading options. Each field is a flag, and a keyword of the public functions.

    Attributes:
        data: A C-MAPSS subset name, a file, a directory or a DataFrame, or a sequence of them.
        columns: Column roles. The fields `unit_column` to `failed_column` each override one role.
        run_to_failure: Whether every unit failed at its last row.
        truth: Table of the true RUL at each unit's last row.
        data_dir: Location of the C-MAPSS files.
        failures: Table of failure times by unit.
        replacements: Table of preventive replacement times by unit, at which lives are censored.
        retirements: Table of the times at which units left service.
        attributes: Table of static covariates by unit.
        split: Part of a C-MAPSS or N-CMAPSS dataset: dev (default in training), test (default at inference) or all.
    """

    data: Data
    columns: Columns | None = None
    run_to_failure: bool = False
    truth: TableSource | None = None
    data_dir: str | Path | None = None
    _: dataclasses.KW_ONLY
    unit_column: str | Sequence[str] | None = None
    cycle_column: str | None = None
    sensor_columns: Sequence[str] | None = None
    setting_columns: Sequence[str] | None = None
    rul_column: str | None = None
    failed_column: str | None = None
    failures: TableSource | None = None
    replacements: TableSource | None = None
    retirements: TableSource | None = None
    attributes: TableSource | None = None
    split: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.columns, Columns | None):
            raise InputError(
                f"columns has type {type(self.columns).__name__}, expected "
                "cmapss_jax.Columns(unit=..., cycle=..., sensors=[...])."
            )
        if self.split not in (None, "dev", "test", "all"):
            split = escape_control_characters(self.split)
            raise InputError(f"--split={split} is out of range: expected one of dev, test, all.")
        if self.segmentation.fails_when:
            parse_failure_criterion(self.segmentation.fails_when)

    @property
    def subset(self) -> str | None:
        """Name of the C-MAPSS subset, if `data` is exactly one."""
        data = self.data[0] if isinstance(self.data, list | tuple) and len(self.data) == 1 else self.data
        return cmapss.get_subset_name(data)

    @property
    def segmentation(self) -> SegmentationConfig:
        """The specified segmentation options."""
        fields = dataclasses.fields(SegmentationConfig)
        return SegmentationConfig(**{field.name: getattr(self, field.name) for field in fields})

    @property
    def specified_columns(self) -> Columns:
        """The column roles specified in `columns` or in the individual fields."""
        names_by_role: dict[str, Any] = {
            "unit": self.unit_column,
            "cycle": self.cycle_column,
            "sensors": self.sensor_columns,
            "settings": self.setting_columns,
            "rul": self.rul_column,
            "failed": self.failed_column,
        }
        overrides = {role: name for role, name in names_by_role.items() if name is not None}
        return dataclasses.replace(self.columns or Columns(), **overrides)

    def for_training(self) -> tuple[Fleet, DataSchema]:
        """Loads the training data. A subset name refers to its training file.

        Returns:
            A fleet with one unit per life, and the schema with which a run reads later data.
        """
        fleet, schema, _ = self.load_training_records()
        return fleet, schema

    def load_training_records(self) -> tuple[Fleet, DataSchema, Records]:
        """Returns the results of `for_training`, and the records, which are row-aligned with the fleet."""
        request = self._make_request(self.segmentation)
        segmented = self._read_segmented_records(request, self.split or "dev")
        selection = assembly.select_training_inputs(segmented.records, segmented.joined_names)
        records = segmented.records
        fleet = self._apply_outcomes(assembly.build_fleet(records, selection), records)
        fleet = apply_timeline(failure_times.apply_period_ends(fleet, records), records, segmented.timeline, request)
        validation.validate_lives(fleet, records, segmented.timeline, request)
        fleet, censoring = failure_times.resolve_censoring(fleet, self.censoring, is_inferred=True)
        specified_names = [*(records.columns.sensors or ()), *(records.columns.settings or ())]
        if self.fails_when:
            criterion_name = get_canonical_name(parse_failure_criterion(self.fails_when).column)
            specified_names += [name for name in fleet.sensor_names if get_canonical_name(name) == criterion_name]
        fleet, leaking_columns = leakage.remove_leakage(fleet, specified_names)
        if request.specified_columns.settings is None and segmented.settings_response is None:
            fleet = leakage.reclassify_trending_settings(fleet)
        excluded_columns = records.excluded_columns | selection.excluded_columns | leaking_columns
        tables = segmented.get_schemas(fleet, excluded_columns)
        attribute_columns = tables.get("attributes", TableSchema()).columns
        excluded_columns |= {column.name: column.reason for column in attribute_columns if column.role == "excluded"}
        validation.validate_has_sensors(fleet, excluded_columns)
        validation.log_schemas(records, fleet, tables)
        validation.log_excluded_columns(fleet.source, excluded_columns)

        schema = DataSchema(
            unit=records.columns.unit,
            cycle=records.columns.cycle,
            sensors=fleet.sensor_names,
            settings=fleet.setting_names,
            rul=records.columns.rul,
            failed=records.columns.failed,
            attributes=fleet.attribute_names,
            categories=fleet.category_names,
            excluded_columns=excluded_columns,
            segmentation=dataclasses.replace(
                segmented.segmentation, censoring=censoring, **dict.fromkeys(_EXPORT_OPTIONS)
            ),
            auxiliary_tables=tuple(name for name in AUXILIARY_TABLES if getattr(self, name) is not None),
            is_dated=records.is_dated,
            max_observed_age=float(fleet.durations.max()),
            settings_response=segmented.settings_response,
            tables=tables,
            max_gap=segmented.timeline.max_gap,
            log_start=segmented.log_start,
        )
        if segmented.log_start is not None:
            schema = dataclasses.replace(schema, log_statistics=outages.fit_log_statistics(fleet, fleet.cycle_step))
        return fleet, schema, records

    def load_inference_data(
        self, required: RequiredColumns | Sequence[RequiredColumns], with_outcomes: bool = True, all_lives: bool = False
    ) -> Fleet:
        """Loads the columns that trained models read. A subset name refers to its test file and its true RUL.

        Args:
            required: The columns of one run or of several.
            with_outcomes: Whether to load outcomes for evaluation. If False, `life_left` only marks the units that
                have already failed.
            all_lives: Whether to return every life of each machine, instead of its current life.

        Returns:
            A fleet with the inputs in `required`.
        """
        requirements = [required] if isinstance(required, RequiredColumns) else required
        merged = RequiredColumns.merge_requirements(requirements)
        segmentation = self._resolve_segmentation([requirement.schema.segmentation for requirement in requirements])
        request = self._make_request(
            segmentation,
            required=merged,
            with_outcomes=with_outcomes,
            default_date_order=merged.schema.segmentation.date_order,
            is_forecast=self.truth is None and not (with_outcomes and all_lives),
        )
        segmented = self._read_segmented_records(request, self.split or "test")
        records = segmented.records
        self._validate_auxiliary_tables(records, merged)
        fleet = assembly.build_fleet(records, assembly.select_inference_inputs(records, merged))
        if with_outcomes:
            fleet = self._apply_outcomes(fleet, records)
        if all_lives:  # for evaluation; among current units, a flagged unit is reported as already failed
            fleet = failure_times.apply_period_ends(fleet, records)
        fleet = apply_timeline(fleet, records, segmented.timeline, request)
        validation.validate_time_unit(fleet, records, merged, self.specified_columns.cycle, self.date_format)
        validation.validate_lives(fleet, records, segmented.timeline, request)
        validation.log_schemas(records, fleet, segmented.get_schemas(fleet, {}))
        if with_outcomes and self.truth is None:  # a run's outcomes are read as in its training
            fleet, _ = failure_times.resolve_censoring(fleet, segmentation.censoring, is_inferred=not merged.cycle_step)
        if request.is_forecast and segmented.log_start is not None and (statistics := merged.schema.log_statistics):
            unused = [
                name for name, reason in records.excluded_columns.items() if reason == event_log.UNUSED_CODE_REASON
            ]
            unknown_codes = tuple(name for name in unused if name not in merged.schema.excluded_columns)
            fleet = outages.mark_outages(fleet, merged.cycle_step or fleet.cycle_step, statistics)
            fleet = dataclasses.replace(fleet, unknown_codes=unknown_codes)
        if self.truth is not None or not all_lives:
            fleet = fleet.select_current_lives()
        if self.truth is None:
            return fleet
        true_rul = parse_true_rul(read_table(self.truth, make_header_hints()), fleet.units, records)
        return dataclasses.replace(fleet, life_left=true_rul, has_outcomes=True)

    def infer_required_columns(self) -> RequiredColumns:
        """Returns the schema that training would infer, so that records can be segmented without a run."""
        request = self._make_request(self.segmentation)
        with filter_messages(lambda _: False):  # `load_inference_data` logs the same messages
            segmented = self._read_segmented_records(request, self.split or "test")
        selection = assembly.select_training_inputs(segmented.records, segmented.joined_names)
        schema = DataSchema(
            cycle=segmented.records.columns.cycle,
            sensors=selection.sensors,
            settings=selection.settings,
            segmentation=segmented.segmentation,
            is_dated=segmented.records.is_dated,
            max_gap=segmented.timeline.max_gap,
            settings_response=segmented.settings_response,
            tables={"data": segmented.records.schema} if segmented.records.is_life_table else {},
        )
        return RequiredColumns(schema, selection.sensors, ())

    def _make_request(self, segmentation: SegmentationConfig, **fields: Any) -> ReadRequest:
        return ReadRequest(
            self.specified_columns,
            segmentation,
            has_failure_table=self.failures is not None,
            run_to_failure=self.run_to_failure,
            **fields,
        )

    def _resolve_segmentation(self, saved_configs: Sequence[SegmentationConfig]) -> SegmentationConfig:
        """Merges the specified segmentation options with those of the runs.

        An option that defines a model's target or inputs must agree everywhere. One that only describes a file
        (`date_order`, `code_column`, `failure_at`) may differ from training.
        """
        resolved = dataclasses.replace(
            self.segmentation.fill_defaults(saved_configs[0]),
            date_order=self.date_order,
            competing_risks=saved_configs[0].competing_risks,
        )
        for name in _MODEL_DEFINING_OPTIONS:
            saved_values = [getattr(config, name) for config in saved_configs if getattr(config, name)]
            if not saved_values:
                continue
            saved, specified = saved_values[0], getattr(self, name)
            saved_flag = f"--{name}={escape_control_characters(saved)}"
            for other in saved_values[1:]:
                if not _is_equivalent_option(name, other, saved):
                    raise InputError(
                        f"The runs were trained with {saved_flag} and --{name}={escape_control_characters(other)}, "
                        "so they cannot read the same lives. Use each run in a separate command."
                    )
            if specified is None:
                resolved = dataclasses.replace(resolved, **{name: saved})
            elif not _is_equivalent_option(name, specified, saved, self.specified_columns.sensors or ()):
                raise InputError(
                    f"--{name}={escape_control_characters(specified)} conflicts with the run, which was trained with "
                    f"{saved_flag}. Omit --{name}, or train a run with the new value."
                )
        return resolved

    def _read_segmented_records(self, request: ReadRequest, split: str) -> _SegmentedRecords:
        tables = list_tables(self.data, [self.truth, *(getattr(self, name) for name in AUXILIARY_TABLES)])
        records, response = read_records(tables, request, split, self.data_dir)
        date_order = records.date_order or request.default_date_order
        config = dataclasses.replace(request.segmentation, date_order=request.segmentation.date_order or date_order)
        request = dataclasses.replace(request, default_date_order=date_order)

        event_tables = {name: getattr(self, name) for name in _EVENT_TABLES if getattr(self, name) is not None}
        if self.component and not request.required and self.failures is None and self.replacements is None:
            raise InputError("--component selects among events, and requires --failures or --replacements.")
        event_table, table_schemas = read_events(event_tables, records, request)
        validation.validate_date_range(records, event_table, config.max_silence)
        clock = parse_as_of(records, self.as_of)
        records, event_table = cut_records(records, event_table, clock)
        if response is None and not records.code_column:
            records, response = aggregate_records(records, request)

        attributes, log_start = pd.DataFrame(), None
        if self.attributes is not None:
            attributes, table_schemas["attributes"] = read_attributes(self.attributes, records, request)
        if records.code_column:
            period = config.period or event_log.compute_default_period(records)
            config = dataclasses.replace(config, code_column=records.code_column, period=period)
            log_start = float(records.times.min()) if records.is_dated else None
            if not request.required:
                records = event_log.add_unlogged_units(records, event_table)
        request = dataclasses.replace(request, segmentation=config)
        timeline = build_timeline(records, event_table, clock, request, has_retirements=self.retirements is not None)
        if records.code_column:
            records = event_log.count_events(records, period, timeline, request.required)
        if self.attributes is not None:
            records = assembly.join_attributes(records, attributes)

        records, failure_at = segment_lives(records, timeline.events, request)
        config = dataclasses.replace(config, failure_at=failure_at)
        return _SegmentedRecords(records, config, response, list(attributes), timeline, table_schemas, log_start)

    def _apply_outcomes(self, fleet: Fleet, records: Records) -> Fleet:
        """Adds the failure times from an RUL column and from `run_to_failure` to those found by segmentation."""
        if "rul" in records.rows:
            fleet = failure_times.apply_rul_column(fleet, records)

        has_outcome = np.full(len(fleet.units), "criterion_value" in records.rows)
        if "has_outcome" in records.rows:
            has_outcome |= records.rows["has_outcome"].notna().to_numpy()[fleet.last_rows]
        if self.run_to_failure:
            fleet = failure_times.apply_run_to_failure(fleet, records, has_outcome)
        has_outcome |= self.run_to_failure or self.failures is not None
        if has_outcome.any() and not has_outcome.all():
            logger.warning(
                f"{fleet.source}: {(~has_outcome).sum():,} units are in tables without outcomes, and count as censored."
            )
        return dataclasses.replace(fleet, has_outcomes=bool(has_outcome.any()))

    def _validate_auxiliary_tables(self, records: Records, required: RequiredColumns) -> None:
        schema = required.schema
        omitted = [name for name in schema.auxiliary_tables if getattr(self, name) is None]
        covariates = {*schema.attributes, *schema.categories} & set(required.optional_inputs)
        if "attributes" in omitted and covariates - {*records.sensors, *records.categories}:
            raise InputError("The run was trained with --attributes, and reads them. Pass that table for these units.")
        missing = [f"--{name}" for name in omitted if name in ("failures", "replacements")]
        if missing and "life_of" not in records.rows:  # the output of `prepare` is already segmented
            raise InputError(
                f"The run was trained with {' and '.join(missing)}, where each life starts. Pass the same for these "
                "units, or a table with only its header if they have no such event."
            )


def _is_equivalent_option(name: str, value: Any, saved: Any, specified_sensors: Sequence[str] = ()) -> bool:
    """Compares two values of a segmentation option. `specified_sensors` may rename the column of `fails_when`."""
    if name == "component":
        return normalize_category(value) == normalize_category(saved)
    if name == "period":
        return math.isclose(value, saved, rel_tol=1e-3)  # an hour is 0.04167 days to four digits
    if name == "fails_when":
        criterion, saved_criterion = parse_failure_criterion(value), parse_failure_criterion(saved)
        column, saved_column = get_canonical_name(criterion.column), get_canonical_name(saved_criterion.column)
        is_renamed = set(map(get_canonical_name, specified_sensors)) & {column, saved_column} == {column}
        is_same_test = dataclasses.replace(criterion, column=saved_criterion.column) == saved_criterion
        return is_same_test and (column == saved_column or is_renamed)
    return value == saved
