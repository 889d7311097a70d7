"""The report's view of one unit: its survival curve, its feature attributions and its history."""

import dataclasses
import re
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from cmapss_jax.datasets.cmapss import describe_sensor
from cmapss_jax.errors import escape_control_characters
from cmapss_jax.maintenance.workload import is_in_workload
from cmapss_jax.preprocess.labels import compute_linear_rul, subsample_indices
from cmapss_jax.reporting import plotting
from cmapss_jax.reporting.formatting import TimeUnit, format_percent, format_time
from cmapss_jax.reporting.plotting import BLUE, GRAY, ORANGE, RED, AxisMarker, Chart, ChartSpec, SeriesSpec, make_chart
from cmapss_jax.reporting.predictions import FleetPredictions, ReportInputs, is_alarm_latched
from cmapss_jax.reporting.sensor_history import SensorHistory, compute_trailing_means, make_sensor_history

_SUBSAMPLED_POINT_COUNT = 90
_RECENT_POINT_COUNT = 10
_SURVIVAL_POINT_COUNT = 25
_MIN_SENSOR_COUNT, _MAX_SENSOR_COUNT = 4, 6

type UnitColumns = dict[str, np.ndarray]  # the numeric prediction columns of one unit, each [row_count]


def make_unit_views(latest: FleetPredictions, history: FleetPredictions, unit_indices: np.ndarray) -> dict[str, object]:
    """Builds the JSON that unit.js reads.

    Args:
        latest: Predictions at the last row of every unit.
        history: Predictions at every row of the units in a prefix of `unit_indices`.
        unit_indices: The units in display order, shape [unit_count].

    Returns:
        Each unit's sentences and serialized charts, and the chart specs that they share.
    """
    table = latest.table
    history_indices = np.sort(unit_indices[: len(history.inputs.fleet.units)])
    charts = make_survival_charts(latest)
    for index, history_charts in zip(history_indices, make_history_charts(history, table.iloc[history_indices])):
        charts[index] += history_charts

    sentences: list[list[str]] = [[] for _ in unit_indices]
    for index, note in enumerate(map(escape_control_characters, table["extrapolation_note"])):
        if note:
            sentences[index].append(f"Beyond the training data: {note}.")
    for index, sensors in zip(history_indices, map(escape_control_characters, _find_latched_alarm_sensors(history))):
        if sensors:
            sentences[index].append(f"The score is back under its threshold. When the alarm began: {sensors}.")

    spec_indices: dict[ChartSpec, int] = {}
    reasons = list(table["reasons"]) if "reasons" in table else [[]] * len(table)
    views = [
        {
            "reasons": reasons[index],
            "sentences": sentences[index],
            "charts": [plotting.serialize_chart(chart, spec_indices) for chart in charts[index]],
        }
        for index in unit_indices
    ]
    return {
        "units": views,
        "specs": [dataclasses.asdict(spec) for spec in spec_indices],
        "history_count": len(history_indices),
        "no_history_message": f"To keep this file small, only the {len(history_indices):,} most urgent units have "
        "their reasons and history in it. A report on fewer units has this one's too.",
    }


def make_survival_charts(latest: FleetPredictions) -> list[list[Chart]]:
    """Returns for each unit a list of its survival curve, empty if it has failed or has no RUL distribution."""
    forecast, table, inputs = latest.forecast, latest.table, latest.inputs
    charts: list[list[Chart]] = [[] for _ in range(len(table))]
    if forecast is None or forecast.is_point:
        return charts
    unit_indices = np.flatnonzero(is_in_workload(table))
    forecast = forecast.select_rows(unit_indices)
    replacement_times = table["replace_in"].to_numpy()[unit_indices]

    # Truncate long tails, which would compress the part of the curve that matters for planning.
    max_times = np.minimum(forecast.quantile(0.995), 3 * forecast.quantile(0.5))
    max_times = np.maximum(max_times, np.nan_to_num(replacement_times, posinf=0)).clip(
        min=inputs.planning.decision_interval
    )
    magnitudes = 10 ** np.floor(np.log10(max_times / _SURVIVAL_POINT_COUNT))
    time_steps = np.ceil(2 * max_times / (_SURVIVAL_POINT_COUNT - 1) / magnitudes) * magnitudes / 2
    times = time_steps[:, None] * np.arange(_SURVIVAL_POINT_COUNT)
    survival_percents = 100 - 100 * np.stack([forecast.cdf(column) for column in times.T], axis=1)
    survival_percents[:, 0] = 100  # the unit is running; `cdf(0)` counts failures in the next half time step

    caption = "The probability that the unit is still running after this much more use, if it is not replaced."
    x_label = f"{inputs.time_unit.plural.capitalize()} from now"
    spec = ChartSpec("Survival probability", caption, x_label, "Probability (%)", (0, 100))
    series = SeriesSpec("Still running", "line", BLUE)
    for index, x, y, replacement_time in zip(unit_indices, times, survival_percents, replacement_times.tolist()):
        marker = (replacement_time, "Replace") if np.isfinite(replacement_time) else None
        charts[index].append(make_chart(spec, x, {series: y}, marker))
    return charts


def make_history_charts(history: FleetPredictions, latest_table: pd.DataFrame) -> Iterator[list[Chart]]:
    """Yields each unit's charts of RUL, anomaly score and sensors against age. `latest_table` has one row per unit."""
    inputs, fleet, time_unit = history.inputs, history.inputs.fleet, history.inputs.time_unit
    columns = {name: history.table[name].to_numpy(float) for name in history.table.select_dtypes("number")}
    columns["true_rul"] = compute_linear_rul(fleet)
    sensors = make_sensor_history(inputs)
    diagnoses = zip(
        _get_text_column(latest_table, "data_problem"),
        _find_latched_alarm_sensors(history),
        np.where(latest_table.get("alarm", 0), _get_text_column(latest_table, "sensors"), ""),
        _get_text_column(latest_table, "drivers"),
    )
    x_label = f"Age ({time_unit.plural})" if fleet.origin_dates is None else "Date"
    for unit_index, diagnosis_texts in enumerate(diagnoses):
        row_slice = slice(fleet.first_rows[unit_index], fleet.last_rows[unit_index] + 1)
        unit_columns = {name: column[row_slice] for name, column in columns.items()}
        point_indices = _select_chart_rows(unit_columns)
        points = {name: column[point_indices] for name, column in unit_columns.items()}
        alarm_marker = _make_alarm_marker(unit_columns, inputs, unit_index)
        charts = []
        if inputs.rul_model:
            charts.append(_make_rul_chart(points, inputs.planning.coverage, x_label, time_unit))
        if inputs.detector:
            charts.append(_make_score_chart(points, alarm_marker, x_label))
        for sensor_index in _select_sensors(sensors, row_slice, diagnosis_texts):
            spec, values = _make_sensor_spec(sensors, sensor_index, x_label), sensors.values[row_slice, sensor_index]
            if sensors.is_counter[sensor_index]:
                series_values = {SeriesSpec("Readings", "stems", BLUE): values}
                event_indices = np.flatnonzero(np.diff(values, prepend=0) > 0)  # an even subsample would omit most
                indices = np.union1d(point_indices, event_indices[-_SUBSAMPLED_POINT_COUNT:])
            else:
                readings, trend = SeriesSpec("Readings", "dots", GRAY), SeriesSpec("Trend", "line", BLUE)
                series_values, indices = {readings: values, trend: compute_trailing_means(values)}, point_indices
            series_values = {series: y[indices] for series, y in series_values.items()}
            charts.append(make_chart(spec, unit_columns["cycle"][indices], series_values, alarm_marker))
        origin_date = None if fleet.origin_dates is None else fleet.origin_dates[unit_index]
        yield [dataclasses.replace(chart, origin_date=origin_date) for chart in charts if chart.values]


def _get_text_column(table: pd.DataFrame, name: str) -> np.ndarray:
    return table[name].fillna("").to_numpy(object) if name in table else np.full(len(table), "", object)


def _find_latched_alarm_sensors(history: FleetPredictions) -> np.ndarray:
    """Returns each unit's `sensors` at the onset of its alarm if that alarm is latched, and otherwise ''."""
    table, fleet = history.table, history.inputs.fleet
    sensors = np.full(len(fleet.units), "", object)
    if history.inputs.detector:
        latest_table = table.iloc[fleet.last_rows]
        is_onset = fleet.cycles == latest_table["first_alarm_cycle"].to_numpy(float)[fleet.unit_index]
        sensors[fleet.unit_index[is_onset]] = _get_text_column(table, "sensors")[is_onset]
        sensors[~is_alarm_latched(latest_table)] = ""
    return sensors


def _select_chart_rows(columns: UnitColumns) -> np.ndarray:
    """Selects evenly spaced rows, the most recent rows, and those of the alarm onset and the maximum score."""
    row_count = len(columns["cycle"])
    row_indices = [*subsample_indices(row_count, _SUBSAMPLED_POINT_COUNT)]
    row_indices += range(row_count - _RECENT_POINT_COUNT, row_count)
    if "score" in columns:
        onset_index = np.argmax(columns["cycle"] == columns["first_alarm_cycle"][-1])
        row_indices += [onset_index - 1, onset_index, np.nan_to_num(columns["score"]).argmax()]
    return np.unique(np.maximum(row_indices, 0))


def _select_sensors(sensors: SensorHistory, row_slice: slice, diagnosis_texts: Sequence[str]) -> list[int]:
    """Selects the sensors named in `diagnosis_texts`, so that text and charts agree, then those with most drift."""
    if not sensors.names:
        return []
    name_pattern = "|".join(map(re.escape, sorted(sensors.names, key=len, reverse=True)))
    matches = re.findall(rf"(?<!\w)(?:{name_pattern})(?!\w)", "; ".join(diagnosis_texts))
    named_indices = list(dict.fromkeys(map(sensors.names.index, matches)))
    drift_order = np.argsort(-sensors.compute_drift(row_slice), kind="stable")
    sensor_indices = named_indices + [index for index in drift_order if index not in named_indices]
    return sensor_indices[: np.clip(len(named_indices), _MIN_SENSOR_COUNT, _MAX_SENSOR_COUNT)]


def _make_alarm_marker(columns: UnitColumns, inputs: ReportInputs, unit_index: int) -> AxisMarker | None:
    if "alarm" not in columns or not columns["alarm"][-1]:
        return None
    onset_age = float(columns["first_alarm_cycle"][-1])
    return onset_age, f"Alarm: {format_time(inputs.fleet, unit_index, onset_age, inputs.time_unit)}"


def _make_rul_chart(points: UnitColumns, coverage: float, x_label: str, time_unit: TimeUnit) -> Chart:
    caption = "The forecast as it stood at each time, from the readings up to then."
    spec = ChartSpec("Remaining useful life", caption, x_label, f"RUL ({time_unit.plural})", (0,))
    interval = np.stack([points["rul_low"], points["rul_high"]])
    values = {
        SeriesSpec(f"{format_percent(coverage)} interval", "band", BLUE): interval,
        SeriesSpec("Forecast", "line", BLUE): points["rul"],
        SeriesSpec("True", "dashes", ORANGE): points["true_rul"],
    }
    return make_chart(spec, points["cycle"], values)


def _make_score_chart(points: UnitColumns, alarm_marker: AxisMarker | None, x_label: str) -> Chart:
    caption = "How far the unit is from healthy. The alarm starts where the score first passes the threshold."
    spec = ChartSpec("Anomaly score", caption, x_label, "Score", (0,))
    score, threshold = SeriesSpec("Score", "line", BLUE), SeriesSpec("Threshold", "dashes", RED)
    return make_chart(spec, points["cycle"], {score: points["score"], threshold: points["threshold"]}, alarm_marker)


def _make_sensor_spec(sensors: SensorHistory, sensor_index: int, x_label: str) -> ChartSpec:
    title = escape_control_characters(describe_sensor(sensors.names[sensor_index]))
    if sensors.is_counter[sensor_index]:
        return ChartSpec(title, "A count or a flag, as recorded. A gap is a missing reading.", x_label, "Count", (0, 1))
    prefix = "As if always in its latest operating regime. " if sensors.is_corrected else ""
    caption = f"{prefix}The trend averages earlier readings only. A gap is a missing reading or an isolated outlier."
    return ChartSpec(title, caption, x_label, "Reading")
