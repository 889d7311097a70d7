"""A report's inputs, and the predictions from which all its tiles, rows and charts are derived."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from cmapss_jax.anomaly.base import Detector
from cmapss_jax.api import prediction
from cmapss_jax.api.components import ModelClasses, RunLike, open_run, resolve_run
from cmapss_jax.configs.evaluation import PlanningConfig
from cmapss_jax.data.event_tables import ANY_COMPONENT
from cmapss_jax.data.fleet import Fleet
from cmapss_jax.data.load import Source
from cmapss_jax.errors import InputError, escape_control_characters
from cmapss_jax.io.dates import add_days
from cmapss_jax.reporting.formatting import TimeUnit, infer_time_unit
from cmapss_jax.rul.base import LifeModel
from cmapss_jax.rul.forecast import Forecast
from cmapss_jax.runs.run import MultiComponentRun, Run

type Runs = RunLike | Sequence[RunLike]


@dataclasses.dataclass(frozen=True)
class ReportInputs:
    """A fleet, the runs that score it, and the planning config with its defaults resolved."""

    runs: tuple[Run, ...]  # the RUL run precedes the detector run
    fleet: Fleet
    planning: PlanningConfig

    @property
    def rul_model(self) -> LifeModel | None:
        """The model of the RUL run, if there is one."""
        model = self.runs[0].model
        return model if isinstance(model, LifeModel) else None

    @property
    def detector(self) -> Detector | None:
        """The model of the detector run, if there is one."""
        model = self.runs[-1].model
        return model if isinstance(model, Detector) else None

    @property
    def horizon(self) -> float:
        """The planning horizon, which is also the length of a workload period."""
        assert self.planning.horizon is not None
        return self.planning.horizon

    @property
    def component(self) -> str:
        """The name of the part whose failures the runs model, or '' if they model whole units."""
        component = self.runs[0].recipe.columns.segmentation.component
        return "" if component in (None, ANY_COMPONENT) else escape_control_characters(component)

    @property
    def time_unit(self) -> TimeUnit:
        """The unit of the fleet's ages."""
        return infer_time_unit(self.fleet, self.runs[0].recipe.columns.cycle)

    def take_units(self, unit_indices: np.ndarray) -> Self:
        """Selects the units at `unit_indices`, preserving the fleet's order."""
        mask = np.isin(np.arange(len(self.fleet.units)), unit_indices)
        return dataclasses.replace(self, fleet=self.fleet.take_units(mask))


@dataclasses.dataclass(frozen=True)
class FleetPredictions:
    """Predictions at each unit's last row (conventionally named `latest`) or at every row (`history`)."""

    inputs: ReportInputs
    table: pd.DataFrame  # the columns of `predict` and of `detect`
    forecast: Forecast | None  # the RUL distribution of each row of `table`


def open_runs(runs: Runs, model: ModelClasses) -> list[Run | MultiComponentRun]:
    """Loads one run or a sequence of runs."""
    is_single = isinstance(runs, Run | MultiComponentRun | str | Path)
    return [open_run(run, model) for run in ([runs] if is_single else runs)]


def load_report_inputs(
    runs: Runs, source: Source, planning: PlanningConfig, model: ModelClasses = None
) -> ReportInputs:
    """Loads an RUL run, a detector run or one of each, and the columns of `source` that they require."""
    opened_runs = open_runs(runs, model)
    loaded_runs = [resolve_run(run, component=source.component) for run in opened_runs]
    if any(isinstance(run, MultiComponentRun) for run in opened_runs):
        source = dataclasses.replace(source, component=None)  # the runs' own spellings apply
    kinds = [run.model.kind for run in loaded_runs]
    if not kinds or len(set(kinds)) < len(kinds):
        raise InputError(
            f"A report takes a life run, a detector run, or one of each, but got runs of kinds {kinds}. "
            "Give --run at most once for each kind."
        )
    loaded_runs.sort(key=lambda run: run.model.kind != "life")
    # Event tables are read as `predict` reads them, so that both segment the records into the same lives.
    has_events = source.failures is not None or source.replacements is not None
    fleet = source.load_inference_data([run.required_columns for run in loaded_runs], with_outcomes=not has_events)
    return ReportInputs(tuple(loaded_runs), fleet, planning.resolve_defaults(loaded_runs[0].model))


def predict_last_rows(inputs: ReportInputs) -> FleetPredictions:
    """Predicts at each unit's last row, and logs the data quality warnings.

    `note` is also split into the columns `data_problem` and `extrapolation_note`. A model trained on few failures
    extrapolates for most units, which must not hide the few units with a data problem.
    """
    latest = _predict_rows(inputs, all_cycles=False)
    table = latest.table.assign(failed=(inputs.fleet.life_left == 0).astype(int), extrapolation_note="")
    if inputs.rul_model and latest.forecast is not None:
        reasons = inputs.rul_model.describe_extrapolation(table["cycle"].to_numpy(float), latest.forecast)
        table["extrapolation_note"] = [reason if reason in note else "" for reason, note in zip(reasons, table["note"])]
    table["data_problem"] = [
        _merge_notes([note.replace(reason, "")]) for note, reason in zip(table["note"], table["extrapolation_note"])
    ]
    for name in ("data_problem", "extrapolation_note"):
        table[name] = table[name].map(inputs.time_unit.convert_text)
    if inputs.fleet.origin_dates is not None and "as_of" not in table:
        table["as_of"] = add_days(inputs.fleet.origin_dates, table["cycle"].to_numpy(float))
    return dataclasses.replace(latest, table=table)


def predict_all_rows(inputs: ReportInputs) -> FleetPredictions:
    """Predicts at every row of the fleet, without notes or warnings."""
    return _predict_rows(inputs, all_cycles=True)


def predict_attributions(inputs: ReportInputs) -> np.ndarray:
    """Returns `predict`'s column `drivers` for each unit of `inputs`, which must have an RUL model."""
    model, fleet = inputs.rul_model, inputs.fleet
    assert model is not None
    table = prediction.make_prediction_table(model, fleet, inputs.planning, False, warn=False, explain=True)
    return table["drivers"].to_numpy()


def is_alarm_latched(table: pd.DataFrame) -> np.ndarray:
    """Returns a mask of the rows whose alarm is on although their score does not exceed the threshold."""
    return ((table["alarm"] == 1) & (table["score"] <= table["threshold"])).to_numpy(bool)


def _predict_rows(inputs: ReportInputs, all_cycles: bool) -> FleetPredictions:
    fleet, planning, warn = inputs.fleet, inputs.planning, not all_cycles
    tables, forecast = [], None
    if inputs.rul_model:
        table, forecast = prediction.predict_with_distribution(inputs.rul_model, fleet, planning, all_cycles, warn)
        tables.append(table)
    if inputs.detector:
        tables.append(prediction.make_detection_table(inputs.detector, fleet, all_cycles, warn))
    merged = tables[-1].assign(**tables[0])
    merged["note"] = "" if all_cycles else list(map(_merge_notes, zip(*(table["note"] for table in tables))))
    return FleetPredictions(inputs, merged, forecast)


def _merge_notes(notes: Sequence[str]) -> str:
    """Joins the distinct clauses of `notes`, except the failure note, which the recommendation repeats."""
    clauses = dict.fromkeys("; ".join(notes).split("; "))
    return "; ".join(clause for clause in clauses if clause not in ("", prediction.ALREADY_FAILED_NOTE))
