"""`predict` and `detect`: a run's RUL predictions and alarms as tables."""

import dataclasses
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pandas as pd

from cmapss_jax.anomaly.base import Detector
from cmapss_jax.api.components import (
    ModelClasses,
    RunLike,
    combine_predictions,
    for_each_component,
    map_components,
    open_run,
    resolve_run,
    select_components,
    split_run,
)
from cmapss_jax.api.data_quality import DataQualityCounts, append_notes, assess_data_quality, log_data_quality
from cmapss_jax.configs.evaluation import PlanningConfig
from cmapss_jax.data.event_tables import ANY_COMPONENT
from cmapss_jax.data.fleet import Fleet
from cmapss_jax.data.load import Data, Source
from cmapss_jax.errors import InputError, logger
from cmapss_jax.io.dates import add_days
from cmapss_jax.maintenance.policy_selection import select_policy
from cmapss_jax.models.base import Model
from cmapss_jax.preprocess.scaling import Readings
from cmapss_jax.rul.attribution import format_attributions
from cmapss_jax.rul.base import LifeModel
from cmapss_jax.rul.forecast import Forecast, condition_on_survival
from cmapss_jax.runs.run import MultiComponentRun, Run

ALREADY_FAILED_NOTE = "already failed"
_RELIABILITY_WARNING = "Do not rely on"
_TIME_UNIT_NAMES = ("cycle", "hour", "day", "week", "month", "flight")
_ROWS_PER_CHUNK = 120_000
_AT_CAP_FRACTION = 0.95  # a network's output approaches its RUL cap but does not reach it

# Maps (readings, row_indices, is_withheld) to output columns. Its "note" is appended to the data-quality note.
type ColumnFunction = Callable[[Readings, np.ndarray, np.ndarray], dict[str, np.ndarray]]


def predict(
    run: RunLike,
    data: Data,
    *,
    all_cycles: bool = False,
    rul_cap: float | None = PlanningConfig.rul_cap,
    coverage: float = PlanningConfig.coverage,
    horizon: float | Sequence[float] | None = None,
    failure_cost: float = PlanningConfig.failure_cost,
    decision_interval: float | None = None,
    explain: bool = False,
    model: ModelClasses = None,
    **read_options: Any,
) -> pd.DataFrame:
    """Predicts each unit's RUL, failure probability and replacement time.

    Args:
        run: A run of a RUL model, or its directory.
        data: The units' sensor histories.
        all_cycles: Whether to predict at every row, instead of each unit's last row.
        rul_cap: If given, the prediction is of `min(RUL, rul_cap)`.
        coverage: Nominal coverage of the interval from `rul_low` to `rul_high`.
        horizon: Horizon of `p_fail`, in cycles. Several give columns such as `p_fail_10` and `p_fail_30`.
        failure_cost: Cost of a failure, in preventive replacements.
        decision_interval: Cycles between replacement opportunities. Its default and `horizon`'s scale with the fleet.
        explain: Whether to add the column `drivers`, the sensors with the largest attributions.
        model: The run's model class, if it is not installed.
        **read_options: Fields of `Source`.

    Returns:
        One row for each unit, or for each unit and cycle. A run of several components gives those rows for each
        `component`, with `cumulative_incidence`, `p_fail_any` and `likeliest_cause`.
    """
    horizons = [] if horizon is None else np.ravel(horizon).tolist()
    # Constructing a config for each horizon validates all of them.
    configs = [
        PlanningConfig(coverage, value, rul_cap, failure_cost, decision_interval) for value in horizons or [None]
    ]
    run, planning = open_run(run, model), configs[0]
    if isinstance(run, MultiComponentRun):
        table, planning = predict_components(run, data, planning, all_cycles, explain, horizons, read_options)
        run = next(iter(run.runs.values()))
    else:
        rul_model, fleet = load_rul_model_and_fleet(run, data, all_cycles, model, read_options)
        table = make_prediction_table(rul_model, fleet, planning, all_cycles, explain=explain, horizons=horizons)
    position = list(table).index("note")
    table.insert(position, "time_unit", infer_time_unit_name("as_of" in table, run.recipe.columns.cycle))
    if "p_fail" in table:
        table.insert(position, "horizon", float(planning.resolve_defaults(run.model).horizon or 0))
    return table


def predict_components(
    run: MultiComponentRun,
    data: Data,
    planning: PlanningConfig,
    all_cycles: bool,
    explain: bool,
    horizons: Sequence[float],
    read_options: dict[str, Any],
) -> tuple[pd.DataFrame, PlanningConfig]:
    """Builds the table of `predict` for several components, and returns it with `planning` at their common horizon.

    The option `component` selects rows. The risk of any failure always includes every component.
    """
    selected_names = select_components(run, read_options.get("component"))
    planning = planning.resolve_common_horizon(part.model for part in run.runs.values())

    def predict_component(part: Run) -> tuple[pd.DataFrame, Forecast]:
        rul_model, fleet = load_rul_model_and_fleet(part, data, all_cycles, None, read_options | {"component": None})
        return predict_with_distribution(rul_model, fleet, planning, all_cycles, explain=explain, horizons=horizons)

    predictions = map_components(predict_component, run.runs)
    table = combine_predictions(predictions, horizons or [planning.horizon or 0], all_cycles)
    if ANY_COMPONENT not in selected_names:
        table = table[table["component"].isin(selected_names)].reset_index(drop=True)
    return table, planning


@for_each_component
def detect(
    run: RunLike, data: Data, *, all_cycles: bool = False, model: ModelClasses = None, **read_options: Any
) -> pd.DataFrame:
    """Computes each unit's anomaly score, alarm and diagnosis.

    Args:
        run: A run of a detector, or its directory.
        data, all_cycles, model, **read_options: As for `predict`.

    Returns:
        One row for each unit, or for each unit and cycle.
    """
    run = resolve_run(run, model)
    if not isinstance(run.model, Detector):
        raise InputError(f"This run is a RUL model ({run.recipe.model}). Use predict, or train --model=fisher.")
    return make_detection_table(run.model, _load_inference_fleet(run, data, all_cycles, read_options), all_cycles)


def infer_time_unit_name(is_dated: bool, cycle_column: object) -> str:
    """Returns "day" for dated records, and otherwise the unit of time that `cycle_column` names, or "cycle"."""
    if is_dated:
        return "day"
    return next((name for name in _TIME_UNIT_NAMES if name in str(cycle_column).lower()), "cycle")


def load_components(
    run: RunLike, data: Data, all_cycles: bool, model: ModelClasses, read_options: dict[str, Any]
) -> list[tuple[str, LifeModel, Fleet]]:
    """Loads the name, the RUL model and the fleet of each component that `split_run` gives."""
    runs, read_options = split_run(run, model, read_options)
    loaded = map_components(lambda part: load_rul_model_and_fleet(part, data, all_cycles, None, read_options), runs)
    return [(name, rul_model, fleet) for name, (rul_model, fleet) in loaded.items()]


def load_rul_model_and_fleet(
    run: RunLike, data: Data, all_cycles: bool, model: ModelClasses, read_options: dict[str, Any]
) -> tuple[LifeModel, Fleet]:
    """Loads a run's RUL model, and the fleet to predict."""
    run = resolve_run(run, model)
    if not isinstance(run.model, LifeModel):
        raise InputError(f"This run is a detector ({run.recipe.model}). Use detect, or train a RUL model.")
    return run.model, _load_inference_fleet(run, data, all_cycles, read_options)


def make_prediction_table(
    model: LifeModel,
    fleet: Fleet,
    planning: PlanningConfig,
    all_cycles: bool,
    warn: bool = True,
    explain: bool = False,
    horizons: Sequence[float] = (),
    on_forecast: Callable[[Fleet, np.ndarray], None] | None = None,
) -> pd.DataFrame:
    """Builds the table of `predict`.

    Several `horizons` replace `planning.horizon`. `on_forecast` receives each batch of units and its quantiles, in no
    fixed order.
    """
    planning = planning.resolve_defaults(model)
    if warn and planning.coverage > model.max_supported_coverage:
        logger.warning(
            f"coverage={planning.coverage:g} exceeds {model.max_supported_coverage:.0%}, the highest coverage that "
            "this run's training units can validate."
        )

    def compute_columns(readings: Readings, row_indices: np.ndarray, is_withheld: np.ndarray) -> dict[str, np.ndarray]:
        columns, forecast = _predict_columns(model, readings, row_indices, is_withheld, planning, horizons, explain)
        if on_forecast:
            on_forecast(readings.fleet, np.where(is_withheld[:, None], np.nan, forecast.quantiles))
        return columns

    table = _make_table(model, compute_columns, fleet, all_cycles, warn)
    return table if (fleet.life_left == 0).any() else table.drop(columns="failed")


def predict_with_distribution(
    model: LifeModel,
    fleet: Fleet,
    planning: PlanningConfig,
    all_cycles: bool,
    warn: bool = True,
    explain: bool = False,
    horizons: Sequence[float] = (),
) -> tuple[pd.DataFrame, Forecast]:
    """Returns the table of `predict` and its predictive distribution, which is NaN in withheld rows."""
    quantiles_by_first_unit = {}

    def store_quantiles(batch: Fleet, quantiles: np.ndarray) -> None:
        quantiles_by_first_unit[batch.units[0]] = quantiles

    table = make_prediction_table(model, fleet, planning, all_cycles, warn, explain, horizons, store_quantiles)
    batches = [quantiles_by_first_unit[unit] for unit in fleet.units if unit in quantiles_by_first_unit]
    return table, Forecast(np.concatenate(batches), model.lifetimes.spans.time_resolution)


def make_detection_table(model: Detector, fleet: Fleet, all_cycles: bool, warn: bool = True) -> pd.DataFrame:
    """Builds the table of `detect`."""
    return _make_table(model, model.assess, fleet, all_cycles, warn)


def _load_inference_fleet(run: Run, data: Data, all_cycles: bool, read_options: dict[str, Any]) -> Fleet:
    """Loads the units to score, and repeats any reliability warning from the run's validation."""
    for sentence in run.model.quality():
        if _RELIABILITY_WARNING in sentence:
            logger.warning(sentence)
    source = Source(data, **read_options)
    return source.load_inference_data(run.required_columns, with_outcomes=False, all_lives=all_cycles)


def _predict_columns(
    model: LifeModel,
    readings: Readings,
    row_indices: np.ndarray,
    is_withheld: np.ndarray,
    planning: PlanningConfig,
    horizons: Sequence[float],
    explain: bool,
) -> tuple[dict[str, np.ndarray], Forecast]:
    assert planning.horizon is not None and planning.decision_interval is not None
    fleet = readings.fleet
    unit_indices = fleet.unit_index[row_indices]
    offsets = fleet.forecast_offset[unit_indices]
    ages = fleet.cycles[row_indices] + offsets
    has_failed = (fleet.life_left[unit_indices] == 0) & (row_indices == fleet.last_rows[unit_indices])
    forecast = model.forecast(readings, row_indices)
    rul_at_reading = forecast.mean()
    if offsets.any():
        quantiles = np.where(offsets[:, None] > 0, condition_on_survival(forecast, offsets), forecast.quantiles)
        forecast = Forecast(quantiles, forecast.time_resolution)
    if has_failed.any():
        forecast = Forecast(np.where(has_failed[:, None], 0, forecast.quantiles), forecast.time_resolution)
    is_withheld = is_withheld & ~has_failed

    capped = forecast.apply_cap(planning.rul_cap)
    lower, upper = capped.interval(planning.coverage)
    columns = {"rul": capped.mean(), "rul_low": lower, "rul_high": upper}
    if len(horizons) > 1:
        columns |= {f"p_fail_{horizon:g}": forecast.cdf(horizon) for horizon in horizons}
    else:
        columns["p_fail"] = forecast.cdf(planning.horizon)
    policy = select_policy(model, planning.failure_cost, planning.decision_interval)
    replacement_times = policy.compute_replacement_times(forecast, ages)
    has_invalid_sensor = (readings.is_faulty[row_indices] | readings.is_stale[row_indices]).any(axis=1)
    if has_invalid_sensor.any():
        planned_times = policy.disable_waiting().compute_replacement_times(forecast, ages)
        replacement_times = np.where(has_invalid_sensor, planned_times, replacement_times)
    columns["replace_in"] = np.where(has_failed, np.nan, np.minimum(replacement_times, planning.rul_cap or np.inf))
    columns |= policy.compute_reason_columns(forecast, ages)
    columns |= model.compute_extra_columns(ages, forecast)
    columns = {name: np.where(is_withheld, np.nan, values) for name, values in columns.items()}
    if not forecast.is_point:
        columns["advice"] = policy.format_advice(np.where(is_withheld | has_failed, np.nan, replacement_times))

    if model.training_cap:
        columns["at_cap"] = (
            (rul_at_reading >= _AT_CAP_FRACTION * model.training_cap) & ~is_withheld & ~has_failed
        ).astype(int)
    if fleet.origin_dates is not None:
        columns["as_of"] = add_days(fleet.origin_dates[unit_indices], ages)
        columns["replace_by"] = add_days(fleet.origin_dates[unit_indices], ages + columns["replace_in"])
    if explain:
        attributions = format_attributions(model, readings, row_indices, rul_at_reading)
        columns["drivers"] = np.where(is_withheld | has_failed, "", attributions)
    columns["failed"] = has_failed.astype(int)
    columns["note"] = model.describe_extrapolation(ages, forecast)
    columns["note"][is_withheld] = ""
    columns["note"][has_failed] = ALREADY_FAILED_NOTE
    return columns, forecast


def _make_table(
    model: Model, compute_columns: ColumnFunction, fleet: Fleet, all_cycles: bool, warn: bool
) -> pd.DataFrame:
    """Processes the fleet in batches, so that memory scales with the output and not with intermediate arrays.

    `warn=False` skips the data-quality warnings, for a second pass over the same units.
    """

    is_rul_model = isinstance(model, LifeModel)
    if all_cycles or not is_rul_model:  # the result refers to a row, not to the clock
        fleet = dataclasses.replace(fleet, forecast_offset=None)

    def process_batch(batch: Fleet) -> tuple[pd.DataFrame, DataQualityCounts]:
        readings = model.scaler.apply(batch)
        row_indices = np.arange(len(batch.cycles)) if all_cycles else batch.last_rows
        report = assess_data_quality(model, readings, row_indices)
        unit_indices = batch.unit_index[row_indices]
        ages = batch.cycles[row_indices] + batch.forecast_offset[unit_indices]
        keys = {"unit": batch.machine_ids[unit_indices], "cycle": ages}
        is_out_of_service = ~batch.is_in_service[unit_indices] & (not all_cycles)
        columns = compute_columns(readings, row_indices, report.is_withheld | (is_out_of_service & is_rul_model))
        if not (all_cycles or fleet.is_in_service.all()):
            columns["in_service"] = (~is_out_of_service).astype(int)
        notes = append_notes(report.notes, columns.pop("note")) if "note" in columns else report.notes
        return pd.DataFrame(keys | columns | {"note": notes}), report.counts

    with ThreadPoolExecutor(2) as executor:
        tables, batch_counts = zip(*executor.map(process_batch, fleet.iterate_batches(_ROWS_PER_CHUNK)))
    if warn:
        log_data_quality(model, fleet, batch_counts)
    table = pd.concat(tables, ignore_index=True)
    if not (fleet.cycles % 1).any() and not (fleet.forecast_offset % 1).any():
        integer_dtypes = {"cycle": "int64", "first_alarm_cycle": "Int64"}
        table = table.astype({name: dtype for name, dtype in integer_dtypes.items() if name in table})
    return table
