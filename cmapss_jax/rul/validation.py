"""Validation metrics of a RUL model on held-out units, against the Weibull baseline and a constant."""

import dataclasses

import numpy as np

from cmapss_jax.data.fleet import Fleet
from cmapss_jax.metrics.aggregation import aggregate_metric
from cmapss_jax.metrics.regression import compute_regression_metrics
from cmapss_jax.metrics.survival import compute_brier_score, compute_expected_observed_ratio
from cmapss_jax.preprocess.labels import BENCHMARK_RUL_CAP
from cmapss_jax.rul.forecast import Forecast
from cmapss_jax.rul.lifetimes import TimeScales, fit_weibull
from cmapss_jax.survival.kaplan_meier import compute_ipcw_labels
from cmapss_jax.survival.targets import SurvivalTargets, make_survival_targets

_MAX_ERROR_RATIO = 0.97  # a model beats a baseline if its error is below this fraction of the baseline's


def compute_validation_metrics(
    targets: SurvivalTargets,
    forecast: Forecast,
    baseline_forecast: Forecast,
    time_scales: TimeScales,
    cap: float | None = None,
    time_step: float | None = None,
) -> dict[str, float]:
    """Computes the IPCW metrics that a model stores as `held_out`.

    Args:
        targets: The validation rows.
        forecast: The model's out-of-sample forecast at those rows.
        baseline_forecast: That of the Weibull baseline.
        time_scales: The fleet's time scales. The Brier score is at their `horizon`.
        cap: The cap on RUL for RMSE and coverage, before `compute_evaluation_cap`.
        time_step: If given, a second horizon for the Brier score, over the rows that precede a failure or censoring.

    Returns:
        Metrics by name: `error` is the RMSE, `age_*` are the baseline's, and `step_*` are at `time_step`. Undefined
        metrics are omitted.
    """
    residual_times, event_observed, horizon = targets.residual_times, targets.event_observed, time_scales.horizon
    cap = compute_evaluation_cap(targets, time_scales, cap)
    capped_rul = np.minimum(residual_times, cap)
    rul_weights = compute_ipcw_labels(residual_times, event_observed, cap, targets.weights)[1]
    unit_count = len(np.unique(targets.unit_indices))
    metrics = {"units": float(unit_count), "failures": float(targets.failure_count), "cap": cap}
    if not rul_weights.any():
        return metrics

    def compute_metric(
        name: str, predictions: np.ndarray, interval: tuple[np.ndarray, np.ndarray] | None = None
    ) -> float:
        per_unit = compute_regression_metrics(predictions, capped_rul, targets.unit_indices, rul_weights, interval)
        return aggregate_metric(per_unit[name])

    capped_forecast = forecast.apply_cap(cap)
    mean_rul = np.average(capped_rul, weights=rul_weights)
    metrics["error"] = compute_metric("rmse", capped_forecast.mean())
    metrics["age_error"] = compute_metric("rmse", baseline_forecast.apply_cap(cap).mean())
    metrics["constant_error"] = compute_metric("rmse", np.full(len(capped_rul), mean_rul))
    if forecast.is_point:
        return metrics

    metrics["coverage"] = compute_metric("coverage", capped_forecast.mean(), capped_forecast.interval(0.9))
    metrics |= _score_horizon(targets, forecast, baseline_forecast, horizon)
    if time_step and time_step < horizon and (is_running := residual_times > 0).any():
        forecasts = forecast.select_rows(is_running), baseline_forecast.select_rows(is_running)
        step_metrics = _score_horizon(targets.select_rows(is_running), *forecasts, time_step)
        metrics |= {f"step_{name}": value for name, value in step_metrics.items()}
    return metrics


def _score_horizon(
    targets: SurvivalTargets, forecast: Forecast, baseline_forecast: Forecast, horizon: float
) -> dict[str, float]:
    """Returns the metrics of the failure probability within `horizon`, or none if no row fails within it."""
    labels, weights = compute_ipcw_labels(targets.residual_times, targets.event_observed, horizon, targets.weights)
    if not labels.any():
        return {}
    probabilities = forecast.cdf(horizon)
    baseline_probabilities = dataclasses.replace(baseline_forecast, time_resolution=forecast.time_resolution).cdf(
        horizon
    )
    return {
        "horizon": horizon,
        "brier": compute_brier_score(probabilities, labels, weights),
        "age_brier": compute_brier_score(baseline_probabilities, labels, weights),
        "forecast_over_observed": compute_expected_observed_ratio(probabilities, labels, weights),
    }


def evaluate_validation_rows(
    fleet: Fleet, row_indices: np.ndarray, forecast: Forecast, time_scales: TimeScales, cap: float
) -> dict[str, float]:
    """Computes the validation metrics of `forecast` at `row_indices`, with a baseline fitted to the other units."""
    targets = make_survival_targets(fleet, row_indices)
    is_training_unit = ~np.isin(np.arange(len(fleet.units)), targets.unit_indices)
    has_failures = fleet.event_observed[is_training_unit].any()
    baseline = fit_weibull(fleet.take_units(is_training_unit) if has_failures else fleet)
    baseline_forecast = baseline.predict_distribution(fleet.cycles[row_indices])
    return compute_validation_metrics(targets, forecast, baseline_forecast, time_scales, cap)


def compute_evaluation_cap(targets: SurvivalTargets, time_scales: TimeScales, cap: float | None = None) -> float:
    """Returns `cap` (default: the scaled benchmark cap), lowered under censoring to the upper quartile of follow-up."""
    follow_up = np.inf if targets.event_observed.all() else np.quantile(targets.residual_times, 0.75)
    return float(f"{min(cap or BENCHMARK_RUL_CAP * time_scales.time_scale, max(follow_up, time_scales.horizon)):.3g}")


def format_validation_summary(metrics: dict[str, float], inputs: str = "sensors") -> list[str]:
    """Formats the result of `compute_validation_metrics` as sentences, with a warning last if a baseline is as good."""
    if "error" not in metrics:
        return []
    rmse, baseline_rmse = (float(f"{metrics[name]:.3g}") for name in ("error", "age_error"))
    sentences = [
        f"Validated on {metrics['units']:,.0f} held-out lives, of which {metrics['failures']:,.0f} failed.",
        f"The RMSE of remaining life, capped at {metrics['cap']:g} cycles, is {rmse:,g} cycles. "
        f"From age alone (the Weibull baseline) it is {baseline_rmse:,g}.",
    ]
    if "coverage" in metrics:
        sentences.append(f"The 90% interval has a coverage of {metrics['coverage']:.0%}.")
    prefixes = [prefix for prefix in ("", "step_") if f"{prefix}brier" in metrics]
    for prefix in prefixes:
        horizon = "one time step" if prefix else f"{metrics['horizon']:g} cycles"
        sentences.append(
            f"The model predicted {100 * metrics[f'{prefix}forecast_over_observed']:.0f} failures within "
            f"{horizon} per 100 observed. "
            f"Its Brier score (lower is better) is {metrics[f'{prefix}brier']:.3g}, "
            f"against {metrics[f'{prefix}age_brier']:.3g} from age alone."
        )
    if metrics.get("borrowed_units"):
        sentences.append(
            f"These metrics include {metrics['borrowed_units']:,.0f} units derived from another fleet, so they are "
            "optimistically biased: evaluate the model on this fleet's own failures as they occur."
        )
    if any(metrics[f"{prefix}brier"] < _MAX_ERROR_RATIO * metrics[f"{prefix}age_brier"] for prefix in prefixes):
        return sentences
    if metrics["error"] >= _MAX_ERROR_RATIO * metrics["constant_error"]:
        sentences.append(f"This model is no better than a constant, and the {inputs} add nothing. Do not rely on it.")
    elif metrics["error"] >= _MAX_ERROR_RATIO * metrics["age_error"]:
        sentences.append(f"The {inputs} add nothing: the Weibull baseline is as accurate.")
    return sentences
