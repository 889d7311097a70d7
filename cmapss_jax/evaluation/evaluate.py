"""`evaluate`: metrics of a run or of external predictions against the ground truth."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from cmapss_jax.anomaly.base import Detector
from cmapss_jax.api.components import ModelClasses, RunLike, concatenate_components, map_components, open_run, split_run
from cmapss_jax.api.data_quality import assess_data_quality, log_data_quality
from cmapss_jax.api.prediction import make_detection_table
from cmapss_jax.configs.evaluation import PlanningConfig
from cmapss_jax.data.fleet import Fleet
from cmapss_jax.data.load import Data, Source
from cmapss_jax.data.schema import RequiredColumns
from cmapss_jax.errors import InputError, logger
from cmapss_jax.evaluation import scoring
from cmapss_jax.evaluation.external_predictions import read_predictions
from cmapss_jax.evaluation.scoring import PredictorMetrics, ScopeMetrics
from cmapss_jax.io.readers import TableSource
from cmapss_jax.metrics.aggregation import aggregate_metrics
from cmapss_jax.metrics.regression import compute_regression_metrics
from cmapss_jax.models.base import Model
from cmapss_jax.preprocess.labels import BENCHMARK_RUL_CAP, compute_residual_times
from cmapss_jax.rul.base import LifeModel
from cmapss_jax.rul.forecast import Forecast
from cmapss_jax.rul.lifetimes import fit_time_scales
from cmapss_jax.runs.run import MultiComponentRun
from cmapss_jax.survival.lives import resample_lives

_MAX_RESAMPLED_ROW_COUNT = 200_000


def evaluate(
    run: RunLike | None = None,
    data: Data | None = None,
    *,
    predictions: TableSource | None = None,
    rul_cap: float | None = None,
    horizon: float | None = None,
    model: ModelClasses = None,
    **read_options: Any,
) -> pd.DataFrame:
    """Scores a run, or a table of predictions from any source, on units with known outcomes.

    Args:
        run: A run or its directory. A RUL model is compared with a Weibull baseline and a constant.
        data: The units to score. The default for a run trained on a C-MAPSS subset is that subset's test file.
        predictions: Instead of `run`, a table of `unit`, `rul` and optionally `cycle`, `rul_low`, `rul_high`, `p_fail`.
        rul_cap: RUL cap of the capped scopes. Its default and `horizon`'s scale with the fleet.
        horizon: Horizon of the Brier score and concordance index, in cycles.
        model: The run's model class, if it is not installed.
        **read_options: Fields of `Source`, such as `truth` and `run_to_failure`.

    Returns:
        A long table with the columns `predictor`, `scope`, `metric` and `value`, and `component` for several.
    """
    planning = PlanningConfig(horizon=horizon, rul_cap=rul_cap)
    if run is None and predictions is not None and data is not None:
        source = Source(data, **read_options)
        table, fleet = read_predictions(predictions, _load_labeled_fleet(source, source.infer_required_columns()))
        _log_censoring_bias(fleet)
        return _make_long_table(_score_external_predictions(table, fleet, planning))
    if run is None or predictions is not None:
        raise InputError("Give either --run, or --predictions with --data.")

    run = open_run(run, model)
    if isinstance(run, MultiComponentRun):
        runs, read_options = split_run(run, None, read_options, with_causes=True)
        evaluate_part = functools.partial(evaluate, data=data, rul_cap=rul_cap, horizon=horizon, **read_options)
        return concatenate_components(map_components(evaluate_part, runs))
    data = run.recipe.subset if data is None else data
    if data is None:
        raise InputError("This run's training data has no test split. Give --data: other units with known outcomes.")
    fleet = _load_labeled_fleet(Source(data, **read_options), run.required_columns)
    if isinstance(run.model, LifeModel):
        _log_censoring_bias(fleet)
    if warning := format_in_sample_warning(run.model, fleet):
        logger.warning(f"{fleet.source}: {warning}")
    return make_evaluation_table(run.model, run.recipe.model, fleet, planning=planning)


def format_in_sample_warning(model: Model, fleet: Fleet) -> str:
    """Returns a warning if any unit of `fleet` was in the training data, and otherwise an empty string."""
    in_sample_count = model.scaler.sampling.find_training_units(fleet, model.scaler.names).sum()
    if not in_sample_count:
        return ""
    return (
        f"training saw at least {in_sample_count:,} of these {len(fleet.units):,} units, so their metrics are "
        "optimistically biased. Evaluate the model on other units."
    )


def make_evaluation_table(
    model: Model, name: str, fleet: Fleet, warn: bool = True, planning: PlanningConfig | None = None
) -> pd.DataFrame:
    """Builds the table of `evaluate`, with `name` as the model's `predictor`."""
    if isinstance(model, LifeModel):
        planning = (planning or PlanningConfig()).resolve_defaults(model)
        return _make_long_table(_score_rul_model(model, name, fleet, planning, warn))
    assert isinstance(model, Detector)
    table = make_detection_table(model, fleet, all_cycles=True, warn=warn)
    scores, alarms = table["score"].to_numpy(), table["alarm"].to_numpy() > 0
    return _make_long_table(
        scoring.score_detection_scopes(name, fleet, scores, alarms, model.warning_horizon, model.time_scale)
    )


def _load_labeled_fleet(source: Source, required: RequiredColumns) -> Fleet:
    fleet = source.load_inference_data(required, all_lives=True)
    if not (fleet.has_outcomes or fleet.event_observed.any()):
        raise InputError(
            f"{fleet.source} gives no unit's true RUL. Add --truth, --rul_column, --failed_column or --run_to_failure."
        )
    return fleet


def _log_censoring_bias(fleet: Fleet) -> None:
    if 0 < (failure_count := fleet.event_observed.sum()) < len(fleet.units):
        logger.warning(
            f"{fleet.source}: RUL errors and coverage use only the {failure_count:,} units that failed, and so favor "
            "short predictions. The failure_within metrics include the censored units."
        )


def _make_long_table(results: Iterable[PredictorMetrics]) -> pd.DataFrame:
    rows = [
        (predictor, scope, metric, float(value))
        for predictor, scope, metrics in results
        for metric, value in metrics.items()
    ]
    return pd.DataFrame(rows, columns=["predictor", "scope", "metric", "value"])


def _count_units(fleet: Fleet) -> dict[str, float]:
    return {"scored": len(fleet.units), "failed": fleet.event_observed.sum(), "running": (~fleet.event_observed).sum()}


def _score_rul_model(
    model: LifeModel, name: str, fleet: Fleet, planning: PlanningConfig, warn: bool
) -> Iterator[PredictorMetrics]:
    """Scores the model and its baselines on every unit, including those whose prediction `predict` withholds."""
    assert planning.horizon is not None
    fleet = fleet.take_rows_at_risk()
    if is_life_table := fleet.is_life_table:  # its units have no rows of their own at which to be scored
        fleet = resample_lives(fleet, model.lifetimes.spans.decision_interval, _MAX_RESAMPLED_ROW_COUNT)
    readings, row_indices = model.scaler.apply(fleet), np.arange(len(fleet.cycles))
    report = assess_data_quality(model, readings, fleet.last_rows)
    if warn:
        log_data_quality(model, fleet, [report.counts])
    yield name, "units", _count_units(fleet) | {"withheld": report.is_withheld.sum()}

    rul_cap, weibull = planning.rul_cap or BENCHMARK_RUL_CAP * model.time_scale, model.lifetimes
    # The constant baseline is the mean capped label of a unit of median lifetime.
    constant = np.minimum(np.linspace(0, weibull.median, 1000), rul_cap).mean()
    forecasts = {
        name: model.forecast(readings, row_indices),
        "age_only": Forecast(weibull.predict_distribution(fleet.cycles).quantiles, weibull.spans.time_resolution),
        "constant": Forecast(np.full((len(row_indices), 1), constant)),
    }
    for predictor, forecast in forecasts.items():
        probabilities = forecast.cdf(planning.horizon)
        risk_scores = -forecast.mean() if forecast.is_point else probabilities
        horizon_scopes = scoring.score_horizon_scopes(fleet, row_indices, probabilities, risk_scores, planning.horizon)
        rul_scopes = _score_uncensored_units(fleet, row_indices, forecast, rul_cap, model.time_scale)
        rul_scopes = [scope for scope in rul_scopes if not (is_life_table and scope[0].startswith("last_cycle"))]
        yield from _order_scopes(predictor, fleet, list(horizon_scopes), rul_scopes)


def _score_external_predictions(
    table: pd.DataFrame, fleet: Fleet, planning: PlanningConfig
) -> Iterator[PredictorMetrics]:
    time_scales, row_indices, event_observed = fit_time_scales(fleet), table.index.to_numpy(), fleet.event_observed
    rul_cap = planning.rul_cap or BENCHMARK_RUL_CAP * time_scales.time_scale
    forecast = Forecast(table[["rul"]].to_numpy())
    rul_scopes = _score_uncensored_units(fleet, row_indices, forecast, rul_cap, time_scales.time_scale)
    if {"rul_low", "rul_high"} <= set(table) and event_observed.any():
        last_rows = table.loc[fleet.last_rows[event_observed], ["rul", "rul_low", "rul_high"]]
        values = np.vstack([last_rows.to_numpy().T, compute_residual_times(fleet)[fleet.last_rows[event_observed]]])
        for (_, metrics), scope_cap in zip(rul_scopes, (rul_cap, np.inf)):  # the two last-cycle scopes
            rul, lower, upper, targets = np.minimum(values, scope_cap)
            per_unit = compute_regression_metrics(rul, targets, np.arange(len(rul)), interval=(lower, upper))
            metrics |= aggregate_metrics(per_unit)

    horizon = time_scales.horizon if planning.horizon is None else planning.horizon
    probabilities = table.reindex(columns=["p_fail"])["p_fail"].to_numpy(float)
    risk_scores = probabilities if "p_fail" in table else -forecast.mean()
    horizon_scopes = scoring.score_horizon_scopes(fleet, row_indices, probabilities, risk_scores, horizon)
    yield "predictions", "units", _count_units(fleet)
    yield from _order_scopes("predictions", fleet, list(horizon_scopes), rul_scopes)


def _score_uncensored_units(
    fleet: Fleet, row_indices: np.ndarray, forecast: Forecast, rul_cap: float, time_scale: float
) -> list[ScopeMetrics]:
    """Scores `forecast` at the sorted `row_indices`, which must include each unit's last row."""
    event_observed = fleet.event_observed
    if not event_observed.any():
        return []
    last_forecast = forecast.select_rows(np.searchsorted(row_indices, fleet.last_rows[event_observed]))
    last_ruls = compute_residual_times(fleet)[fleet.last_rows[event_observed]]
    scopes = scoring.score_last_cycle_scopes(last_forecast, last_ruls, rul_cap, time_scale)
    if len(row_indices) == len(fleet.cycles):
        forecast = forecast.select_rows(event_observed[fleet.unit_index])
        scopes += scoring.score_all_cycle_scopes(fleet.take_units(event_observed), forecast, rul_cap, time_scale)
    return scopes


def _order_scopes(
    predictor: str, fleet: Fleet, horizon_scopes: list[ScopeMetrics], rul_scopes: list[ScopeMetrics]
) -> list[PredictorMetrics]:
    """Puts informative scopes first: censoring biases the RUL scopes, and a prediction at failure is trivial."""
    if not fleet.life_left[fleet.event_observed].any():
        rul_scopes = sorted(rul_scopes, key=lambda scope: scope[0].startswith("last_cycle"))
    scopes = rul_scopes + horizon_scopes if fleet.event_observed.all() else horizon_scopes + rul_scopes
    return [(predictor, scope, metrics) for scope, metrics in scopes]
