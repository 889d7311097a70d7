"""Formatting of numbers, dates and durations for the pages. A missing value becomes the empty string."""

import dataclasses
import math
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from cmapss_jax.api.prediction import infer_time_unit_name
from cmapss_jax.data.fleet import Fleet
from cmapss_jax.io.dates import add_days


def format_number(value: float) -> str:
    """Formats `value` with two significant digits, or as the nearest integer if that is more precise."""
    if pd.isna(value):
        return ""
    if abs(value) >= 9.95 or value == round(value):
        return f"{value:,.0f}"
    return f"{value:.1f}" if abs(value) >= 0.995 else f"{round(value, 3):.2g}"


def format_reading(value: float, noise_std: float) -> str:
    """Formats a sensor reading to the first significant digit of its `noise_std`."""
    return f"{value:z,.{max(-math.floor(math.log10(noise_std)), 0)}f}"


def format_values(values: Iterable[Any], template: str) -> list[str]:
    """Formats each value with a `template` such as '{:.2f}'."""
    return ["" if pd.isna(value) else template.format(value) for value in values]


def format_interval(lower: float, upper: float) -> str:
    """Formats an interval, such as '12 to 30'."""
    return "" if pd.isna(lower) else f"{format_number(lower)} to {format_number(upper)}"


def format_probability(probability: float) -> str:
    """Formats a probability as a percentage that is never 0% or 100%."""
    if pd.isna(probability):
        return ""
    if probability < 0.01:
        return "<1%"
    return ">99%" if probability > 0.99 else f"{probability:.0%}"


def format_percent(fraction: float) -> str:
    """Formats a user-specified fraction as a percentage with all its digits."""
    return f"{100 * fraction:g}%"


def format_count(count: float, noun: str) -> str:
    """Formats a count with its noun, such as '1 unit' or '2 units'."""
    return f"{format_number(count)} {noun}{'' if count == 1 else 's'}"


def format_date(timestamp: pd.Timestamp) -> str:
    """Formats an ISO 8601 date."""
    return "" if pd.isna(timestamp) else f"{timestamp:%Y-%m-%d}"


@dataclasses.dataclass(frozen=True)
class TimeUnit:
    """The unit of ages and RUL values."""

    singular: str
    explanation: str = ""

    @property
    def plural(self) -> str:
        """The name in the plural."""
        return self.singular + "s"

    def format_duration(self, duration: float) -> str:
        """Formats a duration, such as '30 cycles'."""
        return format_count(duration, self.singular)

    def convert_text(self, text: str) -> str:
        """Renames the unit of each duration in a model's `text`, which counts every time unit as a cycle."""
        return re.sub(r"(?<=\d )cycle(?=s?\b)", self.singular, text)


def format_time(fleet: Fleet, unit_index: int, age: float, time_unit: TimeUnit) -> str:
    """Formats the time at which one unit had `age`: a date if the fleet has dates, and otherwise like 'cycle 12'."""
    if fleet.origin_dates is None:
        return f"{time_unit.singular} {age:,.7g}"
    return np.datetime_as_string(add_days(fleet.origin_dates[unit_index], age), "D").item()


def infer_time_unit(fleet: Fleet, cycle_column: object) -> TimeUnit:
    """Infers the time unit from the fleet's dates, or else from the name of its `cycle_column`."""
    name = infer_time_unit_name(fleet.origin_dates is not None, cycle_column)
    if name != "cycle" or name in str(cycle_column or name).lower():
        return TimeUnit(name)
    return TimeUnit("cycle", f'A cycle is one unit of the column "{cycle_column}".')
