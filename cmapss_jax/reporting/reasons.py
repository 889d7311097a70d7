"""The reasons for a forecast: the unit's age, what its influential columns showed and when, and similar cases."""

import dataclasses

import numpy as np

from cmapss_jax.data.fleet import Fleet
from cmapss_jax.datasets.cmapss import describe_sensor
from cmapss_jax.errors import escape_control_characters
from cmapss_jax.reporting.formatting import TimeUnit, format_count, format_number, format_reading, format_time
from cmapss_jax.reporting.predictions import FleetPredictions, ReportInputs, predict_attributions
from cmapss_jax.reporting.sensor_history import SensorHistory, compute_trailing_means, make_sensor_history
from cmapss_jax.rul.attribution import parse_attributions
from cmapss_jax.rul.reference_cases import ReferenceCases, compute_descriptors
from cmapss_jax.survival.kaplan_meier import kaplan_meier_estimator

_MAX_LISTED_EVENT_COUNT = 3
_MIN_NEIGHBOR_COUNT = 3
_SECOND_IN_DAYS = 1 / 86_400
_INITIAL_WINDOW_DIVISOR = 5  # the initial level is the mean of the first 1/5 of a record
_ONSET_NOISE_MULTIPLIER = 1.0  # a trend has left its initial level beyond this many noise standard deviations


@dataclasses.dataclass(frozen=True)
class Observation:
    """What one column showed for one unit."""

    summary: str  # for a table cell
    sentence: str


def add_reasons(latest: FleetPredictions, unit_indices: np.ndarray) -> FleetPredictions:
    """Adds the columns `drivers`, `reason_summary` and `reasons` (lists of sentences) for running `unit_indices`."""
    model, table = latest.inputs.rul_model, latest.table
    if model is None:
        return latest
    drivers, summaries = np.full((2, len(table)), "", object)
    reasons: list[list[str]] = [[] for _ in range(len(table))]
    has_forecast = (table["rul"].notna() & (table["failed"] == 0)).to_numpy()
    unit_indices = np.sort(unit_indices[has_forecast[unit_indices]])
    if len(unit_indices):
        inputs = latest.inputs.take_units(unit_indices)
        fleet, cases, sensors = inputs.fleet, model.reference_cases, make_sensor_history(inputs)
        drivers[unit_indices] = predict_attributions(inputs)
        descriptors = cases and compute_descriptors(model.scaler, fleet, cases.is_sparse, fleet.last_rows)
        for index, table_index in enumerate(unit_indices):
            effects = parse_attributions(drivers[table_index])
            observations = [describe_column(inputs, sensors, index, name) for name in effects]
            sentences = [describe_age(inputs, index, table["cycle"].iat[table_index])]
            clauses = []
            for observation, effect in zip(observations, effects.values()):
                verb = "shortens" if effect < 0 else "lengthens"
                duration = inputs.time_unit.format_duration(abs(effect))
                sentences.append(f"{observation.sentence} This {verb} the forecast by {duration}.")
                clauses.append(observation.summary + " (favorable)" * (effect > 0))
            if not effects:
                sentences.append("No single column moves the forecast much.")
            if cases and isinstance(descriptors, np.ndarray):
                names = model.scaler.names
                weights = {names.index(name): abs(effect) for name, effect in effects.items() if name in names}
                case_indices = cases.find_neighbors(descriptors[index], fleet.cycles[fleet.last_rows[index]], weights)
                compared_names = [names[sensor_index] for sensor_index in weights]
                sentences.append(describe_cases(cases, case_indices, compared_names, inputs.horizon, inputs.time_unit))
            summaries[table_index] = escape_control_characters("; ".join(clauses))
            reasons[table_index] = list(map(escape_control_characters, sentences))
    return dataclasses.replace(latest, table=table.assign(drivers=drivers, reason_summary=summaries, reasons=reasons))


def describe_age(inputs: ReportInputs, unit_index: int, age: float) -> str:
    """States the `age` of one unit's part, and the date of its installation if that is known."""
    fleet, duration = inputs.fleet, inputs.time_unit.format_duration(age)
    subject = f"The part ({inputs.component})" if inputs.component else "The unit"
    if not fleet.has_known_origin[unit_index]:
        return f"{subject} is at least {duration} old: the records do not show when it was installed."
    since = (
        ""
        if fleet.origin_dates is None
        else f", in service since {format_time(fleet, unit_index, 0, inputs.time_unit)}"
    )
    return f"{subject} is {duration} old{since}."


def describe_column(inputs: ReportInputs, sensors: SensorHistory, unit_index: int, name: str) -> Observation:
    """Describes what the sensor, operating setting, attribute or category `name` showed in one unit's current life."""
    fleet = inputs.fleet
    if name not in sensors.names:
        value = _format_covariate(fleet, unit_index, name)
        return Observation(f'"{name}" is {value}', f'The column "{name}" is {value}.')
    sensor_index = sensors.names.index(name)
    row_slice = slice(fleet.first_rows[unit_index], fleet.last_rows[unit_index] + 1)
    values = sensors.values[row_slice, sensor_index]
    ages, values = fleet.cycles[row_slice][~np.isnan(values)], values[~np.isnan(values)]
    if not len(values):
        return Observation(f"{name} not read", f"{name} has no valid reading in this life.")

    def format_age(age: float) -> str:
        return format_time(fleet, unit_index, age, inputs.time_unit)

    preposition = "at" if fleet.origin_dates is None else "on"
    segmentation = inputs.runs[0].recipe.columns.segmentation
    is_event_code = bool(segmentation.code_column) and name.startswith(f"{segmentation.code_column}=")
    if is_event_code or (sensors.is_counter[sensor_index] and not values[-2:].all()):
        label, verb = name, "above 0"
        event_ages = ages[values != 0][::-1]
        count = format_count(len(event_ages), "reading")
        if is_event_code:
            label, verb = name.removeprefix(f"{segmentation.code_column}="), "logged"
            count = format_count(values.sum(), "time")
            if fleet.origin_dates is not None:  # a row is dated by the end of the period that it counts
                event_ages, preposition = event_ages - _SECOND_IN_DAYS, "by" if (segmentation.period or 0) > 1 else "on"
        if not len(event_ages):
            return Observation(f"{label} not {verb}", f"{label} has not been {verb} in this life.")
        times = list(map(format_age, event_ages[:_MAX_LISTED_EVENT_COUNT]))
        sentence = f"{label} was {verb} in this life ({count}), most recently {preposition} {', '.join(times)}."
        return Observation(f"{label} {verb} {preposition} {times[0]}", sentence)

    trend = values if sensors.is_counter[sensor_index] else compute_trailing_means(values)
    initial_level = values[: len(values) // _INITIAL_WINDOW_DIVISOR + 1].mean()
    level, reference = trend[-1], sensors.training_means[unit_index, sensor_index]
    noise_std = sensors.noise_std[unit_index, sensor_index]
    level_text, initial_text, reference_text = (
        format_reading(value, noise_std) for value in (level, initial_level, reference)
    )
    sentence = f"{describe_sensor(name)} is at {level_text}, against a training mean of {reference_text}."
    is_at_initial_level = (
        np.sign(level - initial_level) * (trend - initial_level) <= _ONSET_NOISE_MULTIPLIER * noise_std
    )
    if is_at_initial_level[-1]:
        summary = f"{name} {'above' if level > reference else 'below'} average"
        return Observation(summary, f"{sentence} It has changed little in this life.")
    onset = format_age(ages[np.flatnonzero(is_at_initial_level)[-1] + 1])
    direction, relation = ("up", "above") if level > initial_level else ("down", "below")
    sentence += f" It started at {initial_text}, and has been {relation} that since {onset}."
    return Observation(f"{name} {direction} since {onset}", sentence)


def describe_cases(
    cases: ReferenceCases, case_indices: np.ndarray, compared_names: list[str], horizon: float, time_unit: TimeUnit
) -> str:
    """States the outcomes within `horizon`, and the Kaplan-Meier median, of the cases at `case_indices`."""
    criteria = " and ".join(filter(None, [", ".join(compared_names), "age"]))
    if len(case_indices) < _MIN_NEIGHBOR_COUNT:
        return f"Training had under {_MIN_NEIGHBOR_COUNT} cases like this one in {criteria}."
    residual_times, event_observed = cases.residual_times[case_indices], cases.event_observed[case_indices]
    failed_count = np.sum(event_observed & (residual_times <= horizon))
    censored_count = np.sum(~event_observed & (residual_times < horizon))
    sentence = (
        f"Of the {len(case_indices)} training cases most like this one in {criteria}, "
        f"{failed_count} failed within {time_unit.format_duration(horizon)}"
    )
    if censored_count:
        sentence += f", {censored_count} left the records sooner without failing,"
    sentence += f" and {format_number(len(case_indices) - failed_count - censored_count)} ran on."
    median = kaplan_meier_estimator(residual_times, event_observed).median
    return sentence + (f" Their median time to failure was {time_unit.format_duration(median)}." * (median < np.inf))


def _format_covariate(fleet: Fleet, unit_index: int, name: str) -> str:
    row_index = fleet.last_rows[unit_index]
    if name in fleet.category_names:
        index = fleet.category_names.index(name)
        return (*fleet.category_levels[index], "missing")[fleet.categories[row_index, index]]
    values = dict(zip(fleet.setting_names, fleet.settings[row_index]))
    value = (values | dict(zip(fleet.attribute_names, fleet.attributes[unit_index])))[name]
    return "missing" if np.isnan(value) else f"{value:.6g}"
