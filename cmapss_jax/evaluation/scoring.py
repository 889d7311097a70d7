"""Scores of RUL forecasts and anomaly scores against a fleet's ground truth.

`evaluate` reports aggregates by scope (a named subset of rows). `benchmark` keeps the per-unit metrics, so that it can
pool folds and pair models. Both compute them with the same functions.
"""

from collections.abc import Iterator

import numpy as np

from cmapss_jax.anomaly.base import Detector
from cmapss_jax.api.datasets import select_test_rows
from cmapss_jax.api.prediction import make_detection_table
from cmapss_jax.data.fleet import Fleet
from cmapss_jax.evaluation.trials import BenchmarkDataset
from cmapss_jax.metrics import aggregation, detection, regression, survival
from cmapss_jax.metrics.aggregation import PerUnitMetric, group_by_unit
from cmapss_jax.models.base import Model
from cmapss_jax.preprocess.labels import BENCHMARK_RUL_CAP, compute_linear_rul, compute_residual_times
from cmapss_jax.rul.base import LifeModel
from cmapss_jax.rul.forecast import LEVELS, QUADRATURE_WEIGHTS, Forecast
from cmapss_jax.survival.kaplan_meier import compute_ipcw_labels

_NOMINAL_COVERAGE = 0.9
_NEAR_FAILURE_CAP_MULTIPLIER = 1.2  # 150 cycles on C-MAPSS

type ScopeMetrics = tuple[str, dict[str, float]]
type PredictorMetrics = tuple[str, str, dict[str, float]]  # predictor, scope, metrics


def score_forecast_per_unit(
    forecast: Forecast, targets: np.ndarray, unit_indices: np.ndarray, weights: np.ndarray | None = None
) -> dict[str, PerUnitMetric]:
    """Computes `rmse` and `mae` of the mean, and for a distribution `coverage` and `width` at 90%, and `crps`."""
    interval = None if forecast.is_point else forecast.interval(_NOMINAL_COVERAGE)
    metrics = regression.compute_regression_metrics(forecast.mean(), targets, unit_indices, weights, interval)
    if not forecast.is_point:
        crps = regression.compute_crps(forecast.quantiles, LEVELS, QUADRATURE_WEIGHTS, targets)
        metrics["crps"] = group_by_unit("mean", crps, unit_indices, weights)
    return metrics


def score_forecast(forecast: Forecast, targets: np.ndarray) -> dict[str, float]:
    """Aggregates `score_forecast_per_unit` with equal weights for all rows."""
    return aggregation.aggregate_metrics(score_forecast_per_unit(forecast, targets, np.arange(len(targets))))


def score_last_cycle_scopes(
    forecast: Forecast, targets: np.ndarray, rul_cap: float, time_scale: float
) -> list[ScopeMetrics]:
    """Scores one forecast for each unit against `targets` [unit_count], first capped and then uncapped."""

    def compute_metrics(forecast: Forecast, targets: np.ndarray) -> dict[str, float]:
        per_unit = score_forecast_per_unit(forecast, targets, np.arange(len(targets)))
        (replicates,) = aggregation.bootstrap_metrics([[per_unit["rmse"]]])
        metrics = aggregation.aggregate_metrics(per_unit)
        metrics["score"] = regression.compute_phm08_score(forecast.mean() / time_scale, targets / time_scale)
        metrics["rmse_low"], metrics["rmse_high"] = aggregation.compute_percentile_interval(replicates)
        return metrics

    capped = forecast.apply_cap(rul_cap)
    capped_forecast_error = {"rmse_of_capped_forecast": regression.compute_rmse(capped.mean(), targets)}
    return [
        (f"last_cycle_capped_{rul_cap:g}", compute_metrics(capped, np.minimum(targets, rul_cap))),
        ("last_cycle_uncapped", compute_metrics(forecast, targets) | capped_forecast_error),
    ]


def score_all_cycle_scopes(
    fleet: Fleet, forecast: Forecast, rul_cap: float, time_scale: float
) -> Iterator[ScopeMetrics]:
    """Scores a forecast for every row of an uncensored fleet."""
    targets, predictions = compute_linear_rul(fleet), forecast.mean()
    yield f"all_cycles_capped_{rul_cap:g}", score_forecast(forecast.apply_cap(rul_cap), np.minimum(targets, rul_cap))

    metrics = score_forecast(forecast, targets)
    for life_fraction, accuracy in regression.compute_alpha_lambda_accuracy(predictions, targets, fleet.cycles).items():
        metrics[f"alpha_lambda_{life_fraction}"] = accuracy
    horizons = regression.compute_prognostic_horizons(predictions, targets, fleet.durations, fleet.first_rows)
    yield "all_cycles_uncapped", metrics | {"prognostic_horizon": float(np.median(horizons))}
    for label, mask in regression.make_rul_bin_masks(targets, time_scale).items():
        yield f"true_life_{label}", score_forecast(forecast.select_rows(mask), targets[mask])


def score_horizon_scopes(
    fleet: Fleet, row_indices: np.ndarray, probabilities: np.ndarray, risk_scores: np.ndarray, horizon: float
) -> Iterator[ScopeMetrics]:
    """Scores failure `probabilities` (NaN for a point model) and `risk_scores` at `row_indices`, with IPCW."""
    residual_times, unit_indices = compute_residual_times(fleet)[row_indices], fleet.unit_index[row_indices]
    event_observed = fleet.event_observed[unit_indices]
    labels, weights = compute_ipcw_labels(residual_times, event_observed, horizon)
    if not weights.any():
        return
    metrics = {"concordance": survival.compute_concordance_index(risk_scores, residual_times, event_observed, horizon)}
    reliability_table = {}
    if not np.isnan(probabilities).any():
        metrics["brier"] = aggregation.aggregate_metric(_score_brier(probabilities, labels, unit_indices, weights))
        metrics["forecast_over_observed"] = survival.compute_expected_observed_ratio(probabilities, labels, weights)
        reliability_table = survival.compute_reliability_table(probabilities, labels, weights)
    yield f"failure_within_{horizon:g}", metrics
    for label, bin_metrics in reliability_table.items():
        yield f"p_fail_{label}", bin_metrics


def score_detection_scopes(
    name: str, fleet: Fleet, scores: np.ndarray, alarms: np.ndarray, horizon: float, time_scale: float = 1.0
) -> Iterator[PredictorMetrics]:
    """Yields the aggregate detection metrics of `scores` and `alarms`, each of shape [row_count]."""
    event_observed = fleet.event_observed
    targets = detection.make_detection_targets(compute_residual_times(fleet), fleet.first_rows, event_observed, horizon)
    if event_observed.any():
        yield name, "ranking", {"units": event_observed.sum()} | _score_ranking(fleet, scores, time_scale)
        if targets.is_at_risk.any():
            threshold = detection.compute_threshold_at_rate(scores, targets)
            yield name, "at_5%_false_alarms", detection.summarize_alarms(scores > threshold, targets)
        yield name, "at_own_threshold", detection.summarize_alarms(alarms, targets)
    if not event_observed.all():
        alarmed = detection.compute_alarm_metrics(alarms, targets)["running_alarm_rate"].values[~event_observed]
        yield name, "running_units", {"units": len(alarmed), "alarmed": alarmed.sum(), "share_alarmed": alarmed.mean()}


def score_detection_per_unit(
    fleet: Fleet, scores: np.ndarray, alarms: np.ndarray, time_scale: float
) -> dict[str, PerUnitMetric]:
    """Computes the per-unit detection metrics of `scores` and `alarms`, each of shape [row_count]."""
    horizon = BENCHMARK_RUL_CAP * time_scale  # independent of each detector's config, so that detectors are comparable
    event_observed = fleet.event_observed
    targets = detection.make_detection_targets(compute_residual_times(fleet), fleet.first_rows, event_observed, horizon)
    threshold = detection.compute_threshold_at_rate(scores, targets)
    lead_time = detection.compute_alarm_metrics(scores > threshold, targets)["lead"]
    metrics = {"lead": lead_time._replace(weights=lead_time.weights * targets.is_at_risk.any())}
    metrics |= {f"own_{name}": metric for name, metric in detection.compute_alarm_metrics(alarms, targets).items()}
    ranking_metrics = _score_ranking(fleet, scores, time_scale)
    for name in ("auroc", "average_precision"):
        values = np.full(len(fleet.units), ranking_metrics.get(name, 0.0))
        metrics[name] = PerUnitMetric("fold", values, event_observed * float(name in ranking_metrics))
    return metrics


def score_model_per_unit(model: Model, dataset: BenchmarkDataset, is_scored: np.ndarray) -> dict[str, PerUnitMetric]:
    """Computes a model's per-unit metrics on the units of `dataset.scored_fleet` where `is_scored` is True."""
    if isinstance(model, LifeModel):
        return _score_rul_model(model, dataset, is_scored)
    assert isinstance(model, Detector)
    fleet = dataset.scored_fleet.take_units(is_scored)
    table = make_detection_table(model, fleet, all_cycles=True, warn=False)
    return score_detection_per_unit(fleet, table["score"].to_numpy(), table["alarm"].to_numpy() > 0, dataset.time_scale)


def _score_rul_model(model: LifeModel, dataset: BenchmarkDataset, is_scored: np.ndarray) -> dict[str, PerUnitMetric]:
    all_units, rul_cap = dataset.scored_fleet, dataset.rul_cap
    is_eligible = np.zeros(len(all_units.cycles), bool)
    is_eligible[select_test_rows(all_units) if dataset.test_fleet else slice(None)] = True
    is_eligible &= all_units.is_at_risk
    is_in_fold = is_scored[all_units.unit_index]

    def compute_fold_labels(horizon: float) -> tuple[np.ndarray, np.ndarray]:
        """Estimates the censoring distribution from all units, so that all folds have comparable weights."""
        event_observed = all_units.event_observed[all_units.unit_index[is_eligible]]
        labels, weights = compute_ipcw_labels(compute_residual_times(all_units)[is_eligible], event_observed, horizon)
        return labels[is_in_fold[is_eligible]], weights[is_in_fold[is_eligible]]

    fleet, row_indices = all_units.take_units(is_scored), np.flatnonzero(is_eligible[is_in_fold])
    unit_indices, targets = fleet.unit_index[row_indices], compute_residual_times(fleet)[row_indices]
    forecast = model.forecast(model.scaler.apply(fleet), row_indices)
    capped, capped_targets = forecast.apply_cap(rul_cap), np.minimum(targets, rul_cap)
    _, weights = compute_fold_labels(rul_cap)
    metrics = score_forecast_per_unit(capped, capped_targets, unit_indices, weights)

    labels, brier_weights = compute_fold_labels(dataset.horizon)
    # A point forecast is scored as a point mass, with a failure probability of 0 or 1.
    probabilities = forecast.mean() <= dataset.horizon if forecast.is_point else forecast.cdf(dataset.horizon)
    brier = {"brier": _score_brier(probabilities, labels, unit_indices, brier_weights)}
    if not all_units.event_observed.all():
        return brier | metrics  # the other metrics would use only the failed units, which are a biased sample

    def score_capped_rmse(targets: np.ndarray, weights: np.ndarray) -> PerUnitMetric:
        return regression.compute_regression_metrics(capped.mean(), targets, unit_indices, weights)["rmse"]

    penalties = regression.compute_phm08_penalties((capped.mean() - capped_targets) / dataset.time_scale)
    metrics["score"] = group_by_unit("sum", penalties, unit_indices, weights)._replace(
        weights=np.ones(len(fleet.units))
    )
    if is_eligible.all():
        is_near_failure = targets <= _NEAR_FAILURE_CAP_MULTIPLIER * rul_cap
        metrics["rmse_near_failure"] = score_capped_rmse(capped_targets, weights * is_near_failure)
    for name, metric in score_forecast_per_unit(forecast, targets, unit_indices, weights).items():
        metrics[f"{name}_uncapped"] = metric
    return metrics | {"rmse_of_capped_forecast": score_capped_rmse(targets, weights)} | brier


def _score_brier(
    probabilities: np.ndarray, labels: np.ndarray, unit_indices: np.ndarray, weights: np.ndarray
) -> PerUnitMetric:
    return group_by_unit("mean", (probabilities.astype(float) - labels) ** 2, unit_indices, weights)


def _score_ranking(fleet: Fleet, scores: np.ndarray, time_scale: float) -> dict[str, float]:
    is_uncensored = fleet.event_observed[fleet.unit_index]
    rul, ages = compute_residual_times(fleet)[is_uncensored], fleet.cycles[is_uncensored]
    return detection.compute_ranking_metrics(scores[is_uncensored], rul / time_scale, ages / time_scale)
