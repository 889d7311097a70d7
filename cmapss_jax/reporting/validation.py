"""The report's validation section: each run's held-out metrics, and its metrics on the reported units."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from cmapss_jax.anomaly.base import Detector
from cmapss_jax.errors import escape_control_characters
from cmapss_jax.evaluation.evaluate import format_in_sample_warning
from cmapss_jax.evaluation.scoring import score_detection_scopes, score_forecast
from cmapss_jax.metrics.regression import compute_coverage
from cmapss_jax.models.base import Model
from cmapss_jax.preprocess.labels import compute_linear_rul, compute_residual_times
from cmapss_jax.reporting import model_figures
from cmapss_jax.reporting.formatting import TimeUnit, format_count, format_number, format_percent
from cmapss_jax.reporting.predictions import FleetPredictions, ReportInputs
from cmapss_jax.rul.base import LifeModel
from cmapss_jax.rul.validation import compute_validation_metrics
from cmapss_jax.survival.targets import make_survival_targets

_HEADINGS = {"life": "The forecasts of life left", "detector": "The alarms"}
_MIN_CLEAR_SKILL = 0.1
_WARNING_PHRASES = ("Do not rely on", "barely better than age", "no better than age")
_NO_METRICS_MESSAGE = (
    "This run was saved without validation metrics, so it cannot say how good it is. Train it again to get them."
)

type SentencesAndFigures = tuple[list[str], dict[str, Figure]]


@dataclasses.dataclass(frozen=True)
class ValidationSection:
    """A list of results, with a description of the data that they were measured on."""

    heading: str
    description: str
    sentences: list[str]


def summarize_validation(inputs: ReportInputs) -> list[ValidationSection]:
    """Returns a section for each run, with the metrics that it measured on held-out units during training."""
    sections = []
    for run in inputs.runs:
        data_name = escape_control_characters(Path(run.recipe.data).name)
        target = f" for the failures of {inputs.component}" if inputs.component else ""
        description = f"The model is {run.recipe.model}, trained on {data_name}{target}."
        if sentences := _format_quality(run.model, inputs.time_unit):
            description += (
                " It was validated on held-out units, which are units of that data that it did not learn from."
                " Expect worse for a unit with a note, or one unlike those."
            )
        sections.append(ValidationSection(_HEADINGS[run.model.kind], description, sentences or [_NO_METRICS_MESSAGE]))
    return sections


def list_reliability_warnings(inputs: ReportInputs) -> list[str]:
    """Returns the validation sentences that a reader must see before the recommendations."""
    sentences = [sentence for run in inputs.runs for sentence in _format_quality(run.model, inputs.time_unit)]
    return [sentence for sentence in sentences if any(phrase in sentence for phrase in _WARNING_PHRASES)]


def format_skill(metrics: Mapping[str, float]) -> list[str]:
    """States the skill scores in a RUL model's `held_out`: its errors' relative reductions from the baseline's."""
    skills = {
        label: 1 - metrics[name] / metrics[f"age_{name}"]
        for name, label in (("error", "RMSE"), ("brier", "Brier score"))
        if metrics.get(f"age_{name}")
    }
    if not skills:
        return []
    best_skill = max(skills.values())
    comparison = "better" if best_skill >= _MIN_CLEAR_SKILL else "barely better" if best_skill > 0 else "no better"
    changes = [f"{label} is {abs(skill):.0%} {'lower' if skill >= 0 else 'higher'}" for label, skill in skills.items()]
    return [f"This model is {comparison} than age alone: its {' and its '.join(changes)}."]


def _format_quality(model: Model, time_unit: TimeUnit) -> list[str]:
    return [*map(time_unit.convert_text, model.quality()), *format_skill(model.held_out)]


def summarize_observed_errors(
    history: FleetPredictions, total_unit_count: int
) -> tuple[list[ValidationSection], dict[str, Figure]]:
    """Scores the runs on the reported units.

    Args:
        history: Predictions at every row of a sample of the units.
        total_unit_count: The number of units that the sample was drawn from.

    Returns:
        A list of one section, and its figures by name. Both are empty if every unit is censored.
    """
    fleet = history.inputs.fleet
    if not fleet.event_observed.any():
        return [], {}
    description = f"The true RUL is known for {fleet.event_observed.sum():,} of the {len(fleet.units):,} units checked."
    if len(fleet.units) < total_unit_count:
        description += f" They are an even sample of the {total_unit_count:,}."

    sentences: list[str] = []
    figures: dict[str, Figure] = {}
    for run in history.inputs.runs:
        if isinstance(run.model, LifeModel):
            summarize = _summarize_rul_errors if fleet.event_observed.all() else _summarize_censored_rul_errors
            run_sentences, run_figures = summarize(run.model, history)
        else:
            assert isinstance(run.model, Detector)
            run_sentences, run_figures = _summarize_alarm_errors(run.model, history)
        if warning := format_in_sample_warning(run.model, fleet.take_units(fleet.event_observed)):
            run_sentences = [
                f"No metric is given for {run.recipe.model}, and any chart of it below is no test: {warning}"
            ]
        sentences += run_sentences
        figures |= run_figures
    return [ValidationSection("Checked on the units in this report", description, sentences)], figures


def _find_scored_rows(history: FleetPredictions) -> np.ndarray:
    """Returns the indices of the rows that have a forecast and precede their unit's failure or censoring."""
    return np.flatnonzero((compute_residual_times(history.inputs.fleet) > 0) & history.table["rul"].notna())


def _summarize_rul_errors(model: LifeModel, history: FleetPredictions) -> SentencesAndFigures:
    fleet, time_unit, coverage = history.inputs.fleet, history.inputs.time_unit, history.inputs.planning.coverage
    row_indices = _find_scored_rows(history)
    if history.forecast is None or not len(row_indices):
        return [], {}
    true_rul, baseline = compute_linear_rul(fleet), model.lifetimes.predict_distribution(fleet.cycles)
    last_row_indices = np.intersect1d(row_indices, fleet.last_rows)

    sentences = []
    for scope, indices in (("At each unit's latest reading", last_row_indices), ("Over all readings", row_indices)):
        if not len(indices):
            continue
        forecast, targets = history.forecast.select_rows(indices), true_rul[indices]
        metrics = score_forecast(forecast, targets)
        baseline_metrics = score_forecast(baseline.select_rows(indices), targets)
        sentence = (
            f"{scope}, the mean absolute error (MAE) was {time_unit.format_duration(metrics['mae'])} and the root mean "
            f"square error (RMSE) {format_number(metrics['rmse'])}. From age alone (the Weibull baseline) they were "
            f"{format_number(baseline_metrics['mae'])} and {format_number(baseline_metrics['rmse'])}."
        )
        if not forecast.is_point:
            sentence += (
                f" The {format_percent(coverage)} interval contained the true RUL "
                f"{compute_coverage(*forecast.interval(coverage), targets):.0%} of the time (its coverage)."
            )
        sentences.append(sentence)

    figures = {}
    if len(last_row_indices):
        forecast, targets = history.forecast.select_rows(last_row_indices), true_rul[last_row_indices]
        figures["predicted_against_true"] = model_figures.plot_predicted_vs_true(forecast, targets, coverage, time_unit)
    forecast, targets = history.forecast.select_rows(row_indices), true_rul[row_indices]
    predictions = {"This model": forecast.mean(), "Age alone (Weibull)": baseline.mean()[row_indices]}
    figures["error_by_band"] = model_figures.plot_error_by_rul_band(predictions, targets, model.time_scale, time_unit)
    if not forecast.is_point:
        figures["calibration"] = model_figures.plot_interval_calibration(forecast, targets)
    return sentences, figures


def _summarize_censored_rul_errors(model: LifeModel, history: FleetPredictions) -> SentencesAndFigures:
    """Reports the IPCW RMSE. Failed units are the shorter-lived, so scoring only them would favor short forecasts."""
    fleet, time_unit = history.inputs.fleet, history.inputs.time_unit
    row_indices = _find_scored_rows(history)
    if history.forecast is None or not len(row_indices):
        return [], {}
    targets, forecast = make_survival_targets(fleet, row_indices), history.forecast.select_rows(row_indices)
    baseline = model.lifetimes.predict_distribution(fleet.cycles[row_indices])
    metrics = compute_validation_metrics(targets, forecast, baseline, model.lifetimes.spans, model.training_cap)
    if "error" not in metrics:
        return [], {}
    sentence = (
        "Allowing for the units that are still running (censored), the root mean square error (RMSE) of RUL, capped at "
        f"{time_unit.format_duration(metrics['cap'])}, was {time_unit.format_duration(metrics['error'])}. "
        f"From age alone (the Weibull baseline) it was {format_number(metrics['age_error'])}."
    )
    return [sentence], {}


def _summarize_alarm_errors(detector: Detector, history: FleetPredictions) -> SentencesAndFigures:
    fleet, time_unit, horizon = history.inputs.fleet, history.inputs.time_unit, detector.warning_horizon
    scores, alarms = history.table["score"].to_numpy(), history.table["alarm"].to_numpy() > 0
    scopes = score_detection_scopes("detector", fleet, scores, alarms, horizon, detector.time_scale)
    metrics = next(metrics for _, scope, metrics in scopes if scope == "at_own_threshold")
    sentence = (
        f"Of {format_count(metrics['units_at_risk'], 'unit')} read with over {time_unit.format_duration(horizon)} "
        f"left, {metrics['false_alarms']:,.0f} alarmed that early (a false alarm)."
    )
    if (fleet.life_left == 0).any():
        sentence += f" {format_count(metrics['misses'], 'unit')} failed with no alarm (a miss)."
    if metrics["lead"] > 0:
        lead_time = time_unit.format_duration(metrics["lead"])
        sentence = f"The median lead time, from the alarm to the failure, was {lead_time}. {sentence}"
    is_known = fleet.event_observed[fleet.unit_index]
    scores, true_rul = scores[is_known], compute_linear_rul(fleet)[is_known]
    figure = model_figures.plot_scores_by_rul(scores, detector.threshold, true_rul, time_label=time_unit.plural)
    return [sentence], {"score_against_life": figure}
