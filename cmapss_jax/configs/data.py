"""Options for reading records and segmenting them into lives."""

import dataclasses
from typing import Self

from cmapss_jax.settings import Settings, setting

_STRING_FIELDS = ("as_of", "time_zone", "sheet", "failed_value")  # Python callers may pass a date or a number


@dataclasses.dataclass(frozen=True)
class TimeFormat:
    """The resolved format of a time column.

    Attributes:
        format: "number" (an age), "ISO8601" (any text that is unambiguous in itself), "day_first", "month_first",
            "year_first", a `strptime` pattern, "spreadsheet", "unix_s", "unix_ms", "unix_us" or "unix_ns".
        resolution: The interval that one value denotes: "instant", "day", "week", "month", "quarter" or "year".
        zone: The time zone of cells that state no UTC offset, if times are converted to UTC. None keeps them naive.
    """

    format: str = "number"
    resolution: str = "instant"
    zone: str | None = None

    @property
    def is_dated(self) -> bool:
        """Whether the values are calendar times instead of ages."""
        return self.format != "number"


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """The options of `SegmentationConfig` that determine a file's cells."""

    encoding: str | None = None
    sheet: str | None = None
    missing_values: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class SegmentationConfig(Settings):
    """User-specified rules for reading records, saved in the run. None means unspecified."""

    component: str | None = setting(
        None, "The component whose failures and replacements end a life. Several: a,b or all. Pooled: any."
    )
    competing_risks: bool | None = setting(
        None, "Whether the several components are causes of failure, each of which ends the whole unit's life."
    )
    fails_when: str | None = setting(None, "Failure threshold that a sensor crosses persistently: 'capacity<=2.8'.")
    failure_at: str | None = setting(
        None,
        "The failure row when a failure flag is set on consecutive rows: first or last.",
        choices=("first", "last"),
    )
    censoring: str | None = setting(
        None,
        "Whether failure times are exact (right) or lie between two inspections (interval). Default: inferred.",
        choices=("right", "interval"),
    )
    summarise_cycles: bool | None = setting(None, "Aggregate the rows of each cycle into one row.")
    date_order: str | None = setting(
        None,
        "Order of dates such as 01/02/24: day_first, month_first or year_first.",
        choices=("day_first", "month_first", "year_first"),
    )
    code_column: str | None = setting(None, "Read the table as an event log with event codes in this column.")
    period: float | None = setting(None, "Interval over which logged events are counted, in days or cycles.", 1e-6, 1e9)
    as_of: str | None = setting(None, "Ignore rows and events after this date. Default: the latest reading.")
    date_format: str | None = setting(
        None,
        "Format of the time column: a strptime pattern such as %d.%m.%Y, ISO8601, spreadsheet, unix_s, unix_ms, "
        "unix_us, unix_ns, or number for ages.",
    )
    time_zone: str | None = setting(None, "Time zone of the times that state none, such as Europe/Berlin.")
    encoding: str | None = setting(None, "Encoding of the text files that are not UTF-8, such as cp1251.")
    sheet: str | None = setting(
        None, "The worksheet of --data, by name, one-based position or a pattern such as Channel*."
    )
    missing_values: tuple[str, ...] | None = setting(
        None, "Sentinel values that mean missing, separated by commas: -999,Bad,flow=0."
    )
    tag_column: str | None = setting(None, "The column that names the quantity in each row of tag and value.")
    value_column: str | None = setting(None, "The column of the values in rows of tag and value.")
    max_silence: float | None = setting(None, "Days without a reading after which a unit is out of service.", 0)
    failed_value: str | None = setting(None, "The values that mean failed, in --failed_column or in --failures.")
    event_time_column: str | None = setting(None, "The time column of the tables of events.")
    period_end_column: str | None = setting(None, "The stop column of start and stop rows.")
    unit_from: str | None = setting(
        None, "What names the unit of a table without a unit column: file or directory.", choices=("file", "directory")
    )
    pool_ids: str | None = setting(
        None, "Whether equal ids in several files are one unit: shared or per_file.", choices=("shared", "per_file")
    )
    cycle_statistics: tuple[str, ...] | None = setting(
        None,
        "Statistics of --summarise_cycles, separated by commas: mean, std, min, max. Default: mean,std.",
        choices=("mean", "std", "min", "max"),
    )

    def __post_init__(self) -> None:
        if isinstance(self.component, list | tuple):
            object.__setattr__(self, "component", ",".join(map(str, self.component)))
        for name in _STRING_FIELDS:
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, str(value))
        for name in ("missing_values", "cycle_statistics"):
            if (value := getattr(self, name)) is not None:
                elements = value if isinstance(value, list | tuple | set) else str(value).split(",")
                object.__setattr__(self, name, tuple(map(str, elements)))
        if self.cycle_statistics:
            object.__setattr__(self, "summarise_cycles", True)
        super().__post_init__()

    @property
    def read_options(self) -> ReadOptions:
        """The options of `read_table`."""
        return ReadOptions(self.encoding, self.sheet, self.missing_values or ())

    def fill_defaults(self, saved: Self) -> Self:
        """Returns this config with its unspecified fields taken from `saved`."""
        specified_fields = {name: value for name, value in vars(self).items() if value is not None}
        return dataclasses.replace(saved, **specified_fields)
