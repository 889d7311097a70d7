"""Column roles: as specified by the user, as resolved in training, and as required at inference."""

import dataclasses
import operator
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from cmapss_jax.configs.data import SegmentationConfig, TimeFormat
from cmapss_jax.errors import InputError, escape_control_characters, format_names

if TYPE_CHECKING:
    import numpy as np

INPUT_ROLES = {"setting": "settings", "sensor": "sensors", "attribute": "attributes", "category": "categories"}
_KEY_AND_OUTCOME_ROLES = (
    "unit", "time", "clock", "period_end", "entry", "last_inspection", "failed", "quantity", "rul", "code", "component",
)  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Columns:
    """Names of the table columns that have each role. Omitted roles are inferred from the header.

    Attributes:
        unit: Unit id column. A composite id is a list or a comma-separated string.
        cycle: Column of ages or dates.
        sensors: Columns of sensor readings.
        settings: Columns of operating settings.
        rul: Column of remaining useful life.
        failed: Column of failure flags (the event indicator).
    """

    unit: str | Sequence[str] | None = None
    cycle: str | None = None
    sensors: Sequence[str] | None = None
    settings: Sequence[str] | None = None
    rul: str | None = None
    failed: str | None = None

    def __post_init__(self) -> None:
        for role in ("sensors", "settings"):
            value = getattr(self, role)
            if isinstance(value, str):
                object.__setattr__(self, role, [value])


def split_unit_names(unit: str | Sequence[str] | None) -> list[str]:
    """Returns the individual column names in a value of `Columns.unit`."""
    if unit is None:
        return []
    if isinstance(unit, str | int):
        return re.split(r"\s*,\s*", str(unit))
    return [str(name) for name in unit]


@dataclasses.dataclass(frozen=True)
class ColumnRole:
    """The role of one column.

    Attributes:
        name: Header of the column.
        role: One of unit, time, clock, period_end, failed, rul, sensor, setting, attribute, category, code, component
            and excluded, or in a life table entry, last_inspection and quantity.
        reason: The option or evidence that assigned the role, or why the column is excluded.
    """

    name: str
    role: str
    reason: str


@dataclasses.dataclass(frozen=True)
class TableSchema:
    """The resolved interpretation of one table.

    Attributes:
        columns: One role per column, in the table's order.
        time_format: Format of the time column, or None if there is none.
        failed_value: The value of the `failed` column that means failure, if the user specified one.
    """

    columns: tuple[ColumnRole, ...] = ()
    time_format: TimeFormat | None = None
    failed_value: str | None = None

    def get_names(self, role: str) -> tuple[str, ...]:
        """Returns the headers of the columns with `role`."""
        return tuple(column.name for column in self.columns if column.role == role)

    def get_indices(self, role: str) -> list[int]:
        """Returns the indices of the columns with `role`."""
        return [index for index, column in enumerate(self.columns) if column.role == role]

    def get_index(self, role: str) -> int | None:
        """Returns the index of the first column with `role`, or None."""
        return next(iter(self.get_indices(role)), None)

    def reassign_roles(self, names_by_role: Mapping[str, Collection[str]], excluded_columns: Mapping[str, str]) -> Self:
        """Returns the schema with the inputs' final roles, and with the reasons in `excluded_columns`."""

        def reassign_role(column: ColumnRole) -> ColumnRole:
            if column.role != "unit" and column.name in excluded_columns:
                return ColumnRole(column.name, "excluded", excluded_columns[column.name])
            role = next((role for role, names in names_by_role.items() if column.name in names), column.role)
            return dataclasses.replace(column, role=role) if column.role in INPUT_ROLES else column

        return dataclasses.replace(self, columns=tuple(map(reassign_role, self.columns)))


def format_table_schema(schema: TableSchema) -> str:
    """Formats the columns of each role, with the reason for all but the inputs, and the time format."""
    entries = []
    for role in _KEY_AND_OUTCOME_ROLES:
        if columns := [column for column in schema.columns if column.role == role]:
            details = [columns[0].reason]
            if role == "time" and (time_format := schema.time_format):
                resolution = f"resolution {time_format.resolution}"
                details += [time_format.format, resolution] if time_format.is_dated else ["ages"]
                details += [f"zone {time_format.zone}"] if time_format.zone else []
            if role == "failed" and schema.failed_value:
                details.append(f"failed at {schema.failed_value}")
            names = format_names(column.name for column in columns)
            entries.append(f"{role} = {names} ({escape_control_characters(', '.join(details))})")
    for role, plural in INPUT_ROLES.items():
        if names := schema.get_names(role):
            entries.append(f"{plural} = {format_names(names, 24)}")
    return "; ".join(entries)


@dataclasses.dataclass(frozen=True)
class SettingsResponse:
    """Polynomial regression of early-life sensor readings on the operating settings."""

    setting_names: tuple[str, ...]
    sensor_names: tuple[str, ...]
    setting_min: tuple[float, ...]  # settings are clipped to [setting_min, setting_max]
    setting_max: tuple[float, ...]
    degree: int
    sensor_means: tuple[float, ...]
    coefficients: tuple[tuple[float, ...], ...]  # [sensor_count, term_count]


@dataclasses.dataclass(frozen=True)
class CodeStatistics:
    """How often a fleet logged one event code."""

    entry_count: int
    mean_silence: float  # periods since the fleet's latest entry, averaged over all periods
    dispersion: float  # ratio of the variance of the fleet's counts to their mean


@dataclasses.dataclass(frozen=True)
class LogStatistics:
    """Statistics of a dated training log, with which later logs are compared."""

    codes: dict[str, CodeStatistics]
    exposure: float  # machine-days
    period_count: int
    dispersion: float  # of the total of all codes


@dataclasses.dataclass(frozen=True)
class DataSchema(Columns):
    """The column roles and segmentation resolved in training, which a run saves and applies at inference."""

    attributes: Sequence[str] = ()
    categories: Sequence[str] = ()
    excluded_columns: dict[str, str] = dataclasses.field(default_factory=dict)  # column name to reason
    segmentation: SegmentationConfig = dataclasses.field(default_factory=SegmentationConfig)
    auxiliary_tables: Sequence[str] = ()  # a subset of failures, replacements and attributes
    is_dated: bool = False  # whether ages were derived from dates
    max_observed_age: float | None = None
    settings_response: SettingsResponse | None = None  # present if rows were aggregated by cycle
    # The keys are "data" and the names of the auxiliary tables. Empty in runs of formats 1 and 2.
    tables: dict[str, TableSchema] = dataclasses.field(default_factory=dict)
    max_gap: float | None = None  # 99th percentile of the time between a unit's consecutive rows
    log_start: float | None = None  # time of the first entry of a dated event log
    log_statistics: LogStatistics | None = None

    @property
    def is_life_table(self) -> bool:
        """Whether the training data had one row for each unit or group of units, and so no sensors."""
        return bool(self.tables) and not self.sensors

    def get_table(self, name: str) -> TableSchema:
        """Returns the schema of "data" or of an auxiliary table, which is empty if training had no such table."""
        return self.tables.get(name, TableSchema())


@dataclasses.dataclass(frozen=True)
class RequiredColumns:
    """The columns that a trained model reads at inference."""

    schema: DataSchema
    sensors: Sequence[str]
    settings: Sequence[str]
    cycle_step: float | None = None  # cycles between rows in training
    optional_inputs: Sequence[str] = ()  # other sensors, settings, attributes and categories, which may be missing

    @classmethod
    def merge_requirements(cls, requirements: Sequence[Self]) -> Self:
        """Returns the union of several models' columns, with the segmentation and cycle step of the first."""

        def merge_names(groups: Iterable[Sequence[str] | None]) -> list[str]:
            return list(dict.fromkeys(name for group in groups for name in group or ()))

        inputs: dict[str, Any] = {
            role: merge_names(getattr(required.schema, role) for required in requirements)
            for role in ("sensors", "settings", "attributes", "categories")
        }
        return cls(
            schema=dataclasses.replace(requirements[0].schema, **inputs),
            sensors=merge_names(required.sensors for required in requirements),
            settings=merge_names(required.settings for required in requirements),
            cycle_step=requirements[0].cycle_step,
            optional_inputs=merge_names(required.optional_inputs for required in requirements),
        )


@dataclasses.dataclass(frozen=True)
class ReadRequest:
    """The options that apply to every table of one read."""

    specified_columns: Columns
    segmentation: SegmentationConfig
    required: RequiredColumns | None = None  # None in training
    with_outcomes: bool = True  # if False, the specified outcome columns are optional
    default_date_order: str | None = None
    has_failure_table: bool = False  # if True, no header alone makes a column of the readings an outcome
    is_forecast: bool = False  # whether the units are read for their present state, not for their outcomes
    run_to_failure: bool = False

    @property
    def saved_schema(self) -> DataSchema:
        """The run's schema, which is empty in training."""
        return self.required.schema if self.required else DataSchema()


@dataclasses.dataclass(frozen=True)
class FailureCriterion:
    """A parsed `fails_when`: a unit fails when the reading in `column` crosses `threshold`."""

    column: str
    comparison: str
    threshold: float

    def is_met(self, readings: "np.ndarray") -> "np.ndarray":
        """Returns True where a reading is beyond the threshold."""
        compare = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}[self.comparison]
        return compare(readings, self.threshold)


def parse_failure_criterion(text: str) -> FailureCriterion:
    """Parses a value of `fails_when`, such as 'capacity<=2.8'."""
    pattern = r"\s*(\S.*?)\s*([<>]=?)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*"
    match = re.fullmatch(pattern, text.replace("≤", "<=").replace("≥", ">="))
    if not match:
        raise InputError(
            f"--fails_when={escape_control_characters(text)} is not a failure criterion. Expected a column, one of "
            "< <= > >=, and a number, in quotes: --fails_when='capacity<=2.8'."
        )
    return FailureCriterion(match[1], match[2], float(match[3]))
