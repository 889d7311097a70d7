"""The report's table of units: recommendations, formatted cells, filter tiles and the CSV export."""

import dataclasses
import enum
import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from cmapss_jax.api.policies import format_policy_summary
from cmapss_jax.errors import escape_control_characters
from cmapss_jax.io.writers import write_csv
from cmapss_jax.reporting import formatting
from cmapss_jax.reporting.formatting import TimeUnit, format_date, format_number, format_percent
from cmapss_jax.reporting.page import TableColumn
from cmapss_jax.reporting.predictions import ReportInputs, is_alarm_latched

_SECONDARY_NUMBER = "number secondary"  # on a phone, secondary columns appear only in the unit view


class Action(enum.IntEnum):
    """The kinds of recommendation, by decreasing urgency. The lowercase names are the page's filter tags."""

    NOW = enum.auto()
    SOON = enum.auto()
    INSPECT = enum.auto()
    RUN = enum.auto()
    RETIRED = enum.auto()  # or silent for longer than `max_silence`
    FAILED = enum.auto()


@dataclasses.dataclass(frozen=True, order=True)
class Recommendation:
    """The maintenance recommendation for one unit. Instances sort by decreasing urgency."""

    action: Action
    replacement_time: float  # infinite if no replacement is scheduled
    text: str


@dataclasses.dataclass(frozen=True)
class FilterTile:
    """A button that counts the units with one tag, and filters the table by it."""

    tag: str
    label: str
    count: int


@dataclasses.dataclass(frozen=True)
class UnitRow:
    """One unit's row of the table."""

    tags: list[str]
    note: str
    cells: tuple[tuple[str, str | None], ...]  # text, sort key


@dataclasses.dataclass(frozen=True)
class UnitTable:
    """The template context of the table of units."""

    tiles: list[FilterTile]
    columns: list[TableColumn]
    rows: list[UnitRow]
    csv_lines: list[str]  # the header, then one line per row
    explanation: list[str]


def make_unit_table(inputs: ReportInputs, table: pd.DataFrame) -> UnitTable:
    """Formats the `table` of `predict_last_rows`, preserving the order of its rows."""
    time_unit, records = inputs.time_unit, table.to_dict("records")
    recommendations = [recommend_action(record, inputs.horizon, time_unit) for record in records]
    row_tags = list(map(get_filter_tags, records, recommendations))

    columns = _make_common_columns(inputs, table, recommendations)
    if inputs.rul_model:
        columns += _make_rul_columns(inputs, table)
    if inputs.detector:
        columns += _make_alarm_columns(inputs, table)
    elif "reason_summary" in table:  # beside the alarm columns, it would not fit on a page
        columns.append(TableColumn("Reasons", list(table["reason_summary"]), "text secondary abstract"))
    columns = [column for column in columns if any(column.texts)]

    row_cells = zip(*(column.get_cells() for column in columns))
    rows = list(map(UnitRow, row_tags, map(escape_control_characters, table["data_problem"]), row_cells))
    tiles = make_filter_tiles(row_tags, _get_tile_labels(inputs, table))
    return UnitTable(tiles, columns, rows, _format_csv_lines(table, recommendations), _explain_table(inputs, table))


def recommend_action(record: Mapping[Any, Any], horizon: float, time_unit: TimeUnit) -> Recommendation:
    """Returns the recommendation for one row of `predict`, `detect` or both. It does not depend on `note`."""
    replacement_time = record.get("replace_in", math.nan)
    duration = time_unit.format_duration(replacement_time)
    if record["failed"]:
        return Recommendation(Action.FAILED, math.inf, "Already failed")
    if not record.get("in_service", True):
        return Recommendation(Action.RETIRED, math.inf, "Out of service")
    if replacement_time == 0:
        return Recommendation(Action.NOW, replacement_time, "Replace now")
    if replacement_time <= horizon:
        return Recommendation(Action.SOON, replacement_time, f"Replace in {duration}")

    action, text = (Action.INSPECT, "Inspect") if record.get("alarm") else (Action.RUN, "Keep running")
    if math.isinf(replacement_time):
        return Recommendation(action, replacement_time, f"{text}; {record['advice']}")
    if not math.isnan(replacement_time):
        return Recommendation(action, replacement_time, f"{text}; replace in {duration}")
    # A point model predicts an RUL but no replacement time.
    if record.get("rul", math.inf) <= horizon and not record.get("at_cap"):
        return Recommendation(Action.SOON, math.inf, "Plan replacement")
    if math.isnan(record["rul"] if "rul" in record else record["score"]):
        return Recommendation(Action.INSPECT, math.inf, "Inspect; the readings cannot be assessed")
    return Recommendation(action, math.inf, text)


def get_filter_tags(record: Mapping[Any, Any], recommendation: Recommendation) -> list[str]:
    """Returns the tags of the tiles that count this row."""
    conditions = {
        recommendation.action.name.lower(): True,
        "alarm": record.get("alarm"),
        "noted": record["data_problem"] and recommendation.action != Action.RETIRED,
    }
    return [tag for tag, applies in conditions.items() if applies]


def make_filter_tiles(row_tags: Sequence[list[str]], labels_by_tag: Mapping[str, str]) -> list[FilterTile]:
    """Creates a tile for all units, one per label, and, unless empty, those for data problems and stopped units."""
    tiles = [FilterTile("all", "unit" if len(row_tags) == 1 else "units", len(row_tags))]
    optional_labels = {"noted": "with a data problem", "retired": "out of service", "failed": "already failed"}
    for tag, label in {**labels_by_tag, **optional_labels}.items():
        matches = [tags for tags in row_tags if tag in tags]
        failed_count = sum("failed" in tags for tags in matches)
        suffix = f" ({failed_count:,} already failed)" if failed_count and tag != "failed" else ""
        if matches or tag in labels_by_tag:
            tiles.append(FilterTile(tag, label + suffix, len(matches)))
    return tiles


def _has_replacement_times(table: pd.DataFrame) -> bool:
    return "replace_in" in table and bool(table["replace_in"].notna().any())


def _get_tile_labels(inputs: ReportInputs, table: pd.DataFrame) -> dict[str, str]:
    horizon = inputs.time_unit.format_duration(inputs.horizon)
    labels = {}
    if _has_replacement_times(table):
        labels = {"now": "to replace now", "soon": f"more within {horizon}"}
    elif inputs.rul_model:
        labels = {"soon": f"with under {horizon} left"}
    if inputs.detector:
        labels["alarm"] = "in alarm"
    return labels


def _make_common_columns(
    inputs: ReportInputs, table: pd.DataFrame, recommendations: Sequence[Recommendation]
) -> list[TableColumn]:
    ranks = {recommendation: rank for rank, recommendation in enumerate(sorted(set(recommendations)))}
    texts = [recommendation.text for recommendation in recommendations]
    columns = [
        TableColumn("Unit", list(map(escape_control_characters, table["unit"])), "name"),
        TableColumn("Advice", texts, "action", sort_keys=[ranks[recommendation] for recommendation in recommendations]),
    ]
    for name, label in (("replace_by", "Replace by"), ("as_of", "As of")):
        if name in table:
            columns.append(TableColumn(label, list(map(format_date, table[name])), "short secondary"))
    ages = table["cycle"]
    return [
        *columns,
        TableColumn("Age", list(map(format_number, ages)), _SECONDARY_NUMBER, inputs.time_unit.plural, ages),
    ]


def _make_rul_columns(inputs: ReportInputs, table: pd.DataFrame) -> list[TableColumn]:
    time_unit = inputs.time_unit
    running = table[["rul", "rul_low", "rul_high", "p_fail"]].where(table["failed"] == 0)
    rul, lower, upper, probabilities = (column for _, column in running.items())
    rul_texts = rul.map(format_number)
    if "at_cap" in table:
        rul_texts = rul_texts.mask((table["at_cap"] == 1) & (rul_texts != ""), rul_texts + "+")
    interval_label = f"{format_percent(inputs.planning.coverage)} interval"
    interval_texts = list(map(formatting.format_interval, lower, upper))
    probability_texts = list(map(formatting.format_probability, probabilities))
    horizon_text = f"within {time_unit.format_duration(inputs.horizon)}"
    columns = [
        TableColumn("Remaining useful life", list(rul_texts), "number", time_unit.plural, rul),
        TableColumn(interval_label, interval_texts, _SECONDARY_NUMBER, time_unit.plural, lower),
        TableColumn("Failure probability", probability_texts, _SECONDARY_NUMBER, horizon_text, probabilities),
    ]
    if "risk" in table and inputs.planning.decision_interval:
        risks = table["risk"].where(table["failed"] == 0)
        texts = [
            f"{risk:.1%}, limit {limit:.1%}" if risk >= 0 else "" for risk, limit in zip(risks, table["risk_limit"])
        ]
        interval_text = f"within {time_unit.format_duration(inputs.planning.decision_interval)}"
        columns.append(TableColumn("Risk of waiting", texts, _SECONDARY_NUMBER, interval_text, risks))
    return columns


def _make_alarm_columns(inputs: ReportInputs, table: pd.DataFrame) -> list[TableColumn]:
    has_alarm = table["alarm"] == 1
    onsets = table["first_alarm_cycle"].astype(float).where(has_alarm)
    onset_texts = f"{inputs.time_unit.singular} " + onsets.map(format_number)
    if "as_of" in table:
        onset_dates = table["as_of"] - pd.to_timedelta(table["cycle"] - onsets, "D").dt.round("s")
        onset_texts, onsets = onset_dates.map(format_date), onset_dates.rank()
    alarm_texts = np.where(has_alarm, "since " + onset_texts.astype(object), "")
    mode_parts = table["fault_mode"].str.partition(":")
    mode_texts = np.where(mode_parts[1] == ":", "mode " + mode_parts[0], mode_parts[0])
    # The attribution of a latched alarm does not describe the unit's current state.
    sensor_texts = table["sensors"].map(escape_control_characters).mask(is_alarm_latched(table), "score back to normal")
    score_texts = formatting.format_values(table["score"], "{:,.2f}")
    threshold_text = f"threshold {table['threshold'].max():.2f}"
    return [
        TableColumn("Alarm", list(alarm_texts), "short secondary" if inputs.rul_model else "short", sort_keys=onsets),
        TableColumn("Anomaly score", score_texts, _SECONDARY_NUMBER, threshold_text, table["score"]),
        TableColumn("Fault", list(mode_texts), "short secondary"),
        TableColumn("Sensors behind the alarm", list(sensor_texts.where(has_alarm, "")), "text secondary"),
    ]


def _format_csv_lines(table: pd.DataFrame, recommendations: Sequence[Recommendation]) -> list[str]:
    export_table = table.drop(
        columns=["extrapolation_note", "data_problem", "reason_summary", "advice"], errors="ignore"
    )
    if "reasons" in table:
        export_table["reasons"] = table["reasons"].map(" ".join)
    export_table.insert(1, "advice", [recommendation.text for recommendation in recommendations])
    buffer = io.BytesIO()
    write_csv(export_table, buffer)
    # `write_csv` escapes line breaks within cells, so each row is one line.
    return buffer.getvalue().decode().removesuffix("\n").split("\n")


def _explain_table(inputs: ReportInputs, table: pd.DataFrame) -> list[str]:
    planning, time_unit = inputs.planning, inputs.time_unit
    sentences = [time_unit.explanation]
    if inputs.rul_model:
        sentences.append("RUL is remaining useful life.")
    if _has_replacement_times(table) and planning.decision_interval:
        sentences.append(
            f"The advice assumes that a failure costs as much as {planning.failure_cost:g} planned replacements, and "
            f"that you can act now and every {time_unit.format_duration(planning.decision_interval)}. The prediction "
            f"interval should contain the true RUL {format_percent(planning.coverage)} of the time."
        )
    sentences += format_policy_summary(inputs.runs[0], planning)
    if "risk" in table:
        sentences.append(
            "A unit is replaced now if its risk of failing before the next opportunity exceeds the limit, which is "
            "lower for an older unit. Later dates usually move back, so renew the advice at each opportunity."
        )
    if extrapolated_count := (table["extrapolation_note"] != "").sum():
        sentences.append(
            f"For {formatting.format_count(extrapolated_count, 'unit')} the forecast extrapolates beyond the training "
            "data. A unit's own view says why."
        )
    if "at_cap" in table:
        sentences.append("A + marks the model's RUL cap, the longest life that it can give: read it as at least that.")
    if inputs.detector:
        sentences.append("The anomaly score says how far a unit is from healthy.")
        sentences += [f"Fault mode {escape_control_characters(label)}." for label in inputs.detector.modes.labels]
    return sentences
