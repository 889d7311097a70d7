"""The in-memory representation of a fleet: multivariate time series with right-censored failure times."""

import dataclasses
import functools
import hashlib
import itertools
import json
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

_UNIT_FIELDS = (
    "units", "lengths", "life_left", "censoring_offset", "has_later_event", "attributes", "machine_index",
    "machine_ids", "has_known_origin", "origin_dates", "forecast_offset", "is_in_service", "silence",
    "failure_interval", "outage",
)  # fmt: skip
_ROW_FIELDS = ("cycles", "sensors", "settings", "categories")
# These are 0 or empty in a subset that lacks the unit's last row.
_LAST_ROW_FIELDS = ("censoring_offset", "forecast_offset", "silence", "has_later_event", "outage")
_ID_FIELDS = ("units", "machine_ids")
_GOLDEN_RATIO = (1 + 5**0.5) / 2
_HASH_BLOCK_SIZE = 2**20  # elements, which bounds the temporary copies


@dataclasses.dataclass(frozen=True, eq=False)
class Fleet:
    """Sensor histories of a set of units, with rows sorted by unit and then by cycle.

    A unit is one life, from installation to failure or censoring, so a repaired machine contributes several units.
    Omitted arrays default to no such columns, one machine per unit, known origins and censoring at the last row.

    Attributes:
        source: Name of the data, for messages.
        units: Unit ids as written in the data, shape [unit_count].
        lengths: Row count of each unit, shape [unit_count].
        life_left: RUL at each unit's last row, shape [unit_count]: 0 if it failed there, NaN if right-censored.
        cycles: Age at each row, shape [row_count].
        sensors: Readings, NaN where missing, shape [row_count, len(sensor_names)].
        settings: Operating settings, NaN where missing, shape [row_count, len(setting_names)].
        attributes: Static numeric covariates, shape [unit_count, len(attribute_names)].
        categories: Indices into `category_levels`, -1 where missing, shape [row_count, len(category_names)].
        machine_index: Index of each unit's machine, shape [unit_count].
        has_known_origin: False where the installation time is unknown and ages count from the first row,
            shape [unit_count].
        origin_dates: Datetime at age 0, shape [unit_count], or None unless cycles are days derived from dates.
        machine_ids: Id of each unit's machine as written in the data, shape [unit_count].
        has_outcomes: Whether the data records failure or censoring, even if no unit has failed.
        censoring_offset: Cycles from the last row to the censoring time, shape [unit_count].
        has_later_event: True where an event after the default clock was ignored, shape [unit_count].
        forecast_offset: Cycles from the last row to the present (`as_of`, or the last stop time) for the current
            life of a unit in service, and otherwise 0, shape [unit_count].
        is_in_service: False for the last life of a machine that was retired or has stopped reporting,
            shape [unit_count].
        silence: Days since the last reading of a running unit whose next one is overdue, and otherwise 0,
            shape [unit_count].
        as_of: The datetime up to which the records are read, or None unless they are dated.
        failure_interval: The failure occurred within this many cycles before `durations`, shape [unit_count]. It is 0
            unless the failure is interval-censored.
        outage: The part of an event log that is known to be missing at a unit's last row, or "", shape [unit_count].
        unknown_codes: The codes in an event log that the training log did not have.
    """

    source: str
    units: np.ndarray
    lengths: np.ndarray
    life_left: np.ndarray
    cycles: np.ndarray
    sensors: np.ndarray
    settings: np.ndarray
    sensor_names: tuple[str, ...]
    setting_names: tuple[str, ...] = ()
    attributes: np.ndarray = None  # ty: ignore[invalid-assignment]
    attribute_names: tuple[str, ...] = ()
    categories: np.ndarray = None  # ty: ignore[invalid-assignment]
    category_names: tuple[str, ...] = ()
    category_levels: tuple[tuple[str, ...], ...] = ()
    machine_index: np.ndarray = None  # ty: ignore[invalid-assignment]
    has_known_origin: np.ndarray = None  # ty: ignore[invalid-assignment]
    origin_dates: np.ndarray | None = None
    machine_ids: np.ndarray = None  # ty: ignore[invalid-assignment]
    has_outcomes: bool = False
    censoring_offset: np.ndarray = None  # ty: ignore[invalid-assignment]
    has_later_event: np.ndarray = None  # ty: ignore[invalid-assignment]
    forecast_offset: np.ndarray = None  # ty: ignore[invalid-assignment]
    is_in_service: np.ndarray = None  # ty: ignore[invalid-assignment]
    silence: np.ndarray = None  # ty: ignore[invalid-assignment]
    as_of: np.datetime64 | None = None
    failure_interval: np.ndarray = None  # ty: ignore[invalid-assignment]
    outage: np.ndarray = None  # ty: ignore[invalid-assignment]
    unknown_codes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        unit_count = len(self.units)
        defaults = {
            "attributes": np.empty((unit_count, 0)),
            "categories": np.empty((len(self.cycles), 0), np.int32),
            "machine_index": np.arange(unit_count),
            "machine_ids": self.units,
            "censoring_offset": np.zeros(unit_count),
            "has_later_event": np.zeros(unit_count, bool),
            "forecast_offset": np.zeros(unit_count),
            "silence": np.zeros(unit_count),
            "outage": np.full(unit_count, "", object),
            "failure_interval": np.zeros(unit_count),
            "is_in_service": np.ones(unit_count, bool),
            "has_known_origin": np.ones(unit_count, bool),
        }
        for name, default in defaults.items():
            if getattr(self, name) is None:
                object.__setattr__(self, name, default)
        self._validate_shapes()
        self._validate_values()

    def _validate_shapes(self) -> None:
        unit_count, row_count = len(self.units), int(np.sum(self.lengths))
        expected_shapes: dict[str, tuple[int, ...]] = dict.fromkeys(_UNIT_FIELDS, (unit_count,))
        expected_shapes["attributes"] = (unit_count, len(self.attribute_names))
        expected_shapes["cycles"] = (row_count,)
        expected_shapes["sensors"] = (row_count, len(self.sensor_names))
        expected_shapes["settings"] = (row_count, len(self.setting_names))
        expected_shapes["categories"] = (row_count, len(self.category_names))
        for name, expected in expected_shapes.items():
            array = getattr(self, name)
            if array is not None and array.shape != expected:
                raise ValueError(f"Fleet.{name} has shape {array.shape}, expected {expected}.")
        if len(self.category_levels) != len(self.category_names):
            raise ValueError(
                f"Fleet.category_levels has length {len(self.category_levels)}, expected {len(self.category_names)}."
            )

    def _validate_values(self) -> None:
        for name, minimum in (("lengths", 1), ("life_left", 0)):
            values = getattr(self, name)
            if np.any(values < minimum):
                index = np.argmax(values < minimum)
                raise ValueError(
                    f"Fleet.{name} must be at least {minimum}; unit {self.units[index]} has {values[index]}."
                )
        is_valid = np.diff(self.cycles, prepend=-np.inf) > 0
        is_valid[self.first_rows] = True
        is_valid &= np.isfinite(self.cycles)
        if not is_valid.all():
            row = is_valid.argmin()
            raise ValueError(
                "Fleet.cycles must be finite and strictly increasing within a unit; "
                f"unit {self.units[self.unit_index[row]]} has cycles[{row}]={self.cycles[row]:g}."
            )

    def replace_units(self, **fields: Any) -> Self:
        """Returns a fleet of other units with the same columns. Per-unit fields that are omitted get their defaults."""
        return dataclasses.replace(self, **dict.fromkeys(_UNIT_FIELDS) | fields)

    def _select_subset(self, units: np.ndarray | slice, rows: np.ndarray | slice, **overrides: Any) -> Self:
        unit_arrays = {name: getattr(self, name)[units] for name in _UNIT_FIELDS if getattr(self, name) is not None}
        row_arrays = {name: getattr(self, name)[rows] for name in _ROW_FIELDS}
        return dataclasses.replace(self, **unit_arrays | row_arrays | overrides)

    @functools.cached_property
    def last_rows(self) -> np.ndarray:
        """Index of each unit's last row, shape [unit_count]."""
        return np.cumsum(self.lengths) - 1

    @functools.cached_property
    def first_rows(self) -> np.ndarray:
        """Index of each unit's first row, shape [unit_count]."""
        return self.last_rows - self.lengths + 1

    @functools.cached_property
    def unit_index(self) -> np.ndarray:
        """Index of each row's unit, shape [row_count]."""
        return np.repeat(np.arange(len(self.units)), self.lengths)

    @functools.cached_property
    def time_index(self) -> np.ndarray:
        """Zero-based index of each row within its unit, shape [row_count]."""
        return np.arange(len(self.cycles)) - self.first_rows[self.unit_index]

    @property
    def event_observed(self) -> np.ndarray:
        """True where the failure time is known and False where it is right-censored, shape [unit_count]."""
        return ~np.isnan(self.life_left)

    @property
    def durations(self) -> np.ndarray:
        """Age at failure or censoring, or at the inspection that found the failure, shape [unit_count]."""
        return self.cycles[self.last_rows] + np.where(self.event_observed, self.life_left, self.censoring_offset)

    @property
    def imputed_durations(self) -> np.ndarray:
        """`durations`, with each interval-censored failure at a point of its interval, shape [unit_count].

        The points follow a low-discrepancy sequence, so a mean over units integrates over uniform failure times.
        """
        fractions = (0.5 + self.machine_index * _GOLDEN_RATIO) % 1
        return self.durations - fractions * self.failure_interval * self.event_observed

    @property
    def is_life_table(self) -> bool:
        """Whether each unit has one row and no sensors. For outcomes that row is at its entry age."""
        return not self.sensor_names and len(self.cycles) == len(self.units)

    @property
    def entry_ages(self) -> np.ndarray:
        """Age at which observation began, shape [unit_count]. A reading, unlike an inspection, covers a time step."""
        step = 0 if self.is_life_table or self.failure_interval.any() else self.cycle_step
        return np.maximum(self.cycles[self.first_rows] - step, 0)

    @functools.cached_property
    def is_last_life(self) -> np.ndarray:
        """True for the latest life of each machine, shape [unit_count]."""
        _, reversed_indices = np.unique(self.machine_index[::-1], return_index=True)
        return np.isin(np.arange(len(self.units))[::-1], reversed_indices)

    @property
    def is_at_risk(self) -> np.ndarray:
        """False at an inspection that found an earlier failure, where there is no RUL to predict, shape [row_count]."""
        mask = np.ones(len(self.cycles), bool)
        mask[self.last_rows] = (self.failure_interval == 0) | (self.life_left != 0)
        return mask

    @property
    def cycle_step(self) -> float:
        """Median number of cycles between consecutive rows of a unit."""
        steps = np.diff(self.cycles)[self.time_index[1:] > 0]
        return float(np.median(steps)) if len(steps) else 1.0

    def get_sensor(self, name: str) -> np.ndarray:
        """Returns the readings of one sensor, shape [row_count]."""
        return self.sensors[:, self.sensor_names.index(name)]

    def is_repeated(self, values: np.ndarray) -> np.ndarray:
        """Returns True where `values` equals the previous value of the same unit, shape [row_count]."""
        equals_previous = np.r_[False, values[1:] == values[:-1]]
        equals_previous[self.first_rows] = False
        return equals_previous

    def take_rows(self, mask: np.ndarray) -> Self:
        """Selects the rows in `mask`, shape [row_count]. Failure times are preserved and empty units are dropped."""
        row_counts = np.bincount(self.unit_index[mask], minlength=len(self.units))
        has_rows = row_counts > 0
        row_counts = row_counts[has_rows]
        failure_times = np.where(self.event_observed, self.durations, np.nan)[has_rows]
        end_arrays = {name: (getattr(self, name) * mask[self.last_rows])[has_rows] for name in _LAST_ROW_FIELDS}
        life_left = failure_times - self.cycles[mask][np.cumsum(row_counts) - 1]
        return self._select_subset(has_rows, mask, lengths=row_counts, life_left=life_left, **end_arrays)

    def take_rows_at_risk(self) -> Self:
        """Selects the rows in `is_at_risk`."""
        return self if self.is_at_risk.all() else self.take_rows(self.is_at_risk)

    def take_units(self, mask: np.ndarray) -> Self:
        """Selects the units in `mask`, shape [unit_count]."""
        return self.take_rows(mask[self.unit_index])

    def select_current_lives(self) -> Self:
        """Selects the latest life of each machine, with the machine id as its unit id."""
        if self.is_last_life.all():
            return self
        latest = self.take_units(self.is_last_life)
        return dataclasses.replace(latest, units=latest.machine_ids)

    def iterate_batches(self, row_count: int) -> Iterator[Self]:
        """Yields views of whole units, with approximately `row_count` rows each."""
        starts = np.flatnonzero(np.diff(self.first_rows // row_count, prepend=-1))
        for start, stop in itertools.pairwise([*starts, len(self.units)]):
            yield self._select_subset(slice(start, stop), slice(self.first_rows[start], self.last_rows[stop - 1] + 1))

    def compute_digest(self) -> str:
        """Returns a SHA-256 of every field except `source`, independent of the file's path, format and dtypes."""
        digest = hashlib.sha256()
        for field in dataclasses.fields(self):
            if field.name == "source":
                continue
            values = np.asarray(getattr(self, field.name), object if field.name == "category_levels" else None)
            digest.update(json.dumps([field.name, values.shape]).encode())
            if values.dtype.kind in "biuf" and field.name not in _ID_FIELDS:
                for block in np.array_split(np.atleast_1d(values), values.size // _HASH_BLOCK_SIZE + 1):
                    # Equal values can differ in their bits: NaN has many encodings, and zero has two.
                    canonical = np.where(np.isnan(block), np.nan, block.astype(np.float64) + 0.0)
                    digest.update(canonical.tobytes())
            else:
                digest.update(json.dumps([str(value) for value in values.flat]).encode())
        return digest.hexdigest()
