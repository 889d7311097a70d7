"""Statistical checks of a deployed model: stopped feeds, silent units, event rates, sensor drift and calibration."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from cmapss_jax.data.fleet import Fleet
from cmapss_jax.data.outages import OUTAGE_LEVEL, Activity, SilenceTest, compute_code_silences, list_windows
from cmapss_jax.data.schema import LogStatistics
from cmapss_jax.errors import escape_control_characters, format_names
from cmapss_jax.metrics.survival import compute_brier_score
from cmapss_jax.preprocess.labels import compute_residual_times
from cmapss_jax.preprocess.scaling import Scaler
from cmapss_jax.rul.base import MIN_FAILURE_COUNT, LifeModel
from cmapss_jax.rul.forecast import Forecast
from cmapss_jax.survival.kaplan_meier import compute_ipcw_labels

# The significance level of each check. Their sum bounds the probability of any false alarm in one call.
FEED_LEVELS = {"stopped_feed": OUTAGE_LEVEL, "silent_units": OUTAGE_LEVEL, "stale_sensors": 0.005}
DRIFT_LEVELS = {"event_rate": 0.005, "out_of_distribution": 0.005, "sensor_drift": 0.01, "calibration": 0.01}
LEVELS = FEED_LEVELS | DRIFT_LEVELS

# A large fleet would reject any exact null hypothesis, so each null includes differences too small to act on.
RATE_TOLERANCE = 1.5  # a ratio of rates
SHIFT_TOLERANCE = 0.25  # in training standard deviations
FLAGGED_FRACTION_TOLERANCE = 0.05  # of the units in service
_AGE_BIN_COUNT = 20
_MIN_MACHINE_COUNT = 3
_ROWS_PER_BATCH = 120_000


class Finding(NamedTuple):
    """The result of a check for one subject, such as a sensor. `p_value` is adjusted for the check's other tests."""

    p_value: float
    detail: str


def _adjust_findings(findings_by_subject: Iterable[list[Finding]]) -> list[Finding]:
    """Returns each subject's most significant finding, with the Bonferroni adjustment for all the findings."""
    groups = [findings for findings in findings_by_subject if findings]
    test_count = sum(map(len, groups))
    return [Finding(float(min(test_count * p_value, 1)), detail) for p_value, detail in map(min, groups)]


def compute_rate_p_value(
    observed_count: float, expected_count: float, reference_count: float, dispersion: float = 1
) -> float:
    """Tests whether an event rate differs from the expected one by more than the factor `RATE_TOLERANCE`.

    This is the two-sided conditional binomial test of two Poisson rates, on counts divided by `dispersion`.

    Args:
        observed_count: Events observed.
        expected_count: Events expected at the reference rate.
        reference_count: Events from which the reference rate was estimated.
        dispersion: Ratio of a count's variance to its mean.
    """
    observed, reference = observed_count / dispersion, reference_count / dispersion
    odds = expected_count / reference_count * np.array([RATE_TOLERANCE, 1 / RATE_TOLERANCE])
    high_fraction, low_fraction = odds / (1 + odds)
    upper_tail = special.betainc(observed, reference + 1, high_fraction) if observed else 1
    lower_tail = special.betaincc(observed + 1, reference, low_fraction)
    return float(min(2 * upper_tail, 2 * lower_tail, 1))


def _format_days(day_count: float) -> str:
    """Formats a duration that ends at the clock."""
    return "the last day" if day_count == 1 else f"the last {day_count:.4g} days"


def check_stopped_codes(fleet: Fleet, activity: Activity, statistics: LogStatistics) -> list[Finding]:
    """Finds the codes of an event log that are no longer logged, and names the codes that may have replaced them."""
    suffix = f", and may have been renamed to {format_names(fleet.unknown_codes)}" if fleet.unknown_codes else ""
    return [
        Finding(p_value, f"{format_names([name])} has no entry in {_format_days(silence * activity.period)}{suffix}")
        for name, (p_value, silence) in compute_code_silences(activity, fleet.sensor_names, statistics).items()
    ]


def describe_silence(silence: SilenceTest, activity: Activity) -> list[Finding]:
    """Converts the test for silent units to a finding."""
    duration = _format_days(silence.period_count * activity.period)
    detail = f"{silence.silent_count:,} units are silent for {duration}, expected {silence.expected_count:.1f}"
    return [Finding(silence.p_value, detail)]


def check_event_rates(fleet: Fleet, activity: Activity, statistics: LogStatistics, period_count: int) -> list[Finding]:
    """Compares the rate of each code, and of all codes, with training, in windows of up to `period_count` periods."""
    codes = [statistics.codes[name] for name in fleet.sensor_names]
    subjects = [
        (format_names([name]), counts, code.entry_count, code.dispersion)
        for name, counts, code in zip(fleet.sensor_names, activity.entry_counts.T, codes)
    ]
    total_count = sum(code.entry_count for code in codes)
    subjects.append(("the log", activity.entry_counts.sum(axis=1), total_count, statistics.dispersion))
    exposures = activity.exposures.sum(axis=0)

    def compare_rate(name: str, counts: np.ndarray, training_count: int, dispersion: float, window: int) -> Finding:
        observed, expected = counts[:window].sum(), training_count * exposures[:window].sum() / statistics.exposure
        duration = _format_days(window * activity.period)
        p_value = compute_rate_p_value(observed, expected, training_count, dispersion)
        return Finding(p_value, f"{name} has {observed:,.0f} entries in {duration}, expected {expected:,.1f}")

    windows = list_windows(period_count)
    return _adjust_findings(
        [compare_rate(*subject, window) for window in windows] for subject in subjects if subject[2]
    )


def check_sensor_flags(scaler: Scaler, fleet: Fleet) -> dict[str, list[Finding]]:
    """Tests the fraction of the running units in `fleet` whose latest reading of a sensor is stale or faulty."""
    if not (is_running := fleet.is_in_service & ~fleet.event_observed).any():
        return {}
    readings = scaler.apply(fleet.take_units(is_running))
    row_indices = readings.fleet.last_rows

    def check_flags(names: list[str], flags: np.ndarray, description: str) -> list[Finding]:
        counts = flags[row_indices].sum(axis=0)
        p_values = special.bdtrc(counts - 1, len(row_indices), FLAGGED_FRACTION_TOLERANCE)
        return _adjust_findings(
            [Finding(p_value, f"{format_names([name])} is {description} in {count:,} of {len(row_indices):,} units")]
            for name, count, p_value in zip(names, counts, p_values)
        )

    is_faulty = np.c_[readings.is_faulty, readings.is_unseen_regime]
    return {
        "stale_sensors": check_flags([*scaler.names], readings.is_stale, "missing or frozen"),
        "out_of_distribution": check_flags([*scaler.names, "a setting"], is_faulty, "unlike the training data"),
    }


def check_sensor_drift(scaler: Scaler, fleet: Fleet, activity: Activity, period_count: int) -> list[Finding]:
    """Compares each sensor in windows of up to `period_count` periods with earlier readings at the same ages.

    Matching by age separates drift from degradation. The t-test treats machines as its samples. Its variance is at
    least that between earlier windows, which allows for seasons.
    """
    is_reference = activity.period_indices >= period_count
    if not is_reference.any():
        return []
    z_scores = pd.DataFrame(np.clip(scaler.compute_z_scores(fleet), -5, 5))  # an outlier must not mask a shift
    reference_ages = pd.Series(fleet.cycles)[is_reference]
    age_bins = pd.qcut(reference_ages, _AGE_BIN_COUNT, labels=False, duplicates="drop")
    bin_ages = reference_ages.groupby(age_bins).mean()
    if bin_ages.empty:
        return []
    residuals = z_scores - z_scores[is_reference].groupby(age_bins).mean().apply(
        lambda means: pd.Series(np.interp(fleet.cycles, bin_ages, means))
    )
    residuals = residuals.where(pd.Series(fleet.cycles).between(bin_ages.min(), bin_ages.max()), axis=0)
    machine_index = fleet.machine_index[fleet.unit_index]
    reference_means = residuals[is_reference].groupby(machine_index[is_reference]).mean()

    findings: list[list[Finding]] = [[] for _ in scaler.names]
    for window in list_windows(period_count):
        is_recent = activity.period_indices < window
        means = residuals[is_recent].groupby(machine_index[is_recent]).mean()
        block_means = residuals[is_reference].groupby(activity.period_indices[is_reference] // window).mean()
        variances = reference_means.sem() ** 2 + np.fmax(means.sem() ** 2, block_means.var())
        shifts, counts = means.mean(), np.minimum(means.count(), reference_means.count())
        t_values = (shifts.abs() - SHIFT_TOLERANCE) / np.sqrt(variances)
        for index in np.flatnonzero((counts >= _MIN_MACHINE_COUNT) & t_values.notna()):
            detail = (
                f"{escape_control_characters(scaler.names[index])} has shifted by {shifts[index]:+.2f} standard "
                f"deviations in {_format_days(window * activity.period)}"
            )
            findings[index].append(Finding(2 * special.stdtr(counts[index] - 1, -t_values[index]), detail))
    return _adjust_findings(findings)


def compute_step_risks(fleet: Fleet, row_indices: np.ndarray, forecast: Forecast) -> np.ndarray:
    """Returns the probability of a failure before the next row, from the `forecast` at `row_indices` [row_count]."""
    probabilities = forecast.cdf(_compute_exposures(fleet)[row_indices])
    return (probabilities - forecast.cdf(0)) / np.maximum(1 - forecast.cdf(0), 1e-9)


def _compute_exposures(fleet: Fleet) -> np.ndarray:
    # A failure ends the exposure early, so a failed life's last row counts until the next row would have come.
    exposures = np.diff(fleet.cycles, append=0)
    remaining_times = fleet.durations - fleet.cycles[fleet.last_rows]
    is_interrupted = fleet.event_observed & (remaining_times > 0)
    exposures[fleet.last_rows] = np.maximum(remaining_times, fleet.cycle_step * is_interrupted)
    return exposures


def replay_forecasts(
    model: LifeModel, fleet: Fleet, activity: Activity, period_count: int, horizon: float
) -> pd.DataFrame:
    """Forecasts at each row from which the last `period_count` periods were predicted, and joins the outcomes.

    Returns:
        For each row: `period_index`, `residual_time`, `event_observed`, `step_risk` (see `compute_step_risks`),
        `validated_risk` (that risk without the bias that validation measured), their outcome `step_failed`, and the
        probability of failure within `horizon` by `model` and by `age` alone. It is empty for a point model.
    """
    fleet = dataclasses.replace(fleet, censoring_offset=np.maximum(fleet.censoring_offset, fleet.forecast_offset))
    residual_times = compute_residual_times(fleet)
    is_scored = (activity.period_indices <= period_count) & (residual_times > 0)
    if not is_scored.any():
        return pd.DataFrame()
    has_scored_row = np.bincount(fleet.unit_index, is_scored) > 0
    row_indices, forecasts, offset = np.flatnonzero(is_scored), [], 0
    for batch in fleet.take_units(has_scored_row).iterate_batches(_ROWS_PER_BATCH):
        batch_mask = is_scored[has_scored_row[fleet.unit_index]][offset : offset + len(batch.cycles)]
        forecasts.append(model.forecast(model.scaler.apply(batch), np.flatnonzero(batch_mask)))
        offset += len(batch.cycles)
    forecast = dataclasses.replace(forecasts[0], quantiles=np.concatenate([part.quantiles for part in forecasts]))
    if forecast.is_point:
        return pd.DataFrame()
    unit_indices = fleet.unit_index[row_indices]
    event_observed = fleet.event_observed[unit_indices]
    step_risks = validated_risks = compute_step_risks(fleet, row_indices, forecast)
    if validation_ratio := model.held_out.get("step_forecast_over_observed"):
        validated_risks = forecast.cdf(_compute_exposures(fleet)[row_indices]) / validation_ratio
    columns = {
        "period_index": activity.period_indices[row_indices],
        "residual_time": residual_times[row_indices],
        "event_observed": event_observed,
        "step_risk": step_risks,
        "validated_risk": validated_risks,
        "step_failed": event_observed & (np.diff(unit_indices, append=-1) != 0),
        "model": forecast.cdf(horizon),
        "age": model.lifetimes.predict_distribution(fleet.cycles[row_indices]).cdf(horizon),
    }
    return pd.DataFrame(columns)


def score_forecasts(replay: pd.DataFrame, horizon: float) -> dict[str, float]:
    """Returns the expected and observed failures in `replay`, and the IPCW Brier scores at `horizon`."""
    labels, weights = compute_ipcw_labels(
        replay["residual_time"].to_numpy(), replay["event_observed"].to_numpy(), horizon
    )
    scores = {
        name: compute_brier_score(replay[column].to_numpy(), labels, weights) if weights.any() else np.nan
        for name, column in (("brier", "model"), ("brier_age", "age"))
    }
    counts = {"expected_failure_count": replay["step_risk"].sum(), "failure_count": replay["step_failed"].sum()}
    return {"forecast_count": len(replay), **counts, "horizon": horizon, **scores}


def check_calibration(model: LifeModel, replay: pd.DataFrame, period: float, period_count: int) -> list[Finding]:
    """Tests whether failures match the forecasts as they did in validation, in windows of up to `period_count` periods.

    Each forecast counts only until the next one, so the terms are martingale differences. The low-risk forecasts,
    which together expect half of the failures, are also tested apart: that finds failures that come without warning.
    """
    replay = replay.sort_values("validated_risk")
    is_low_risk = replay["validated_risk"].cumsum() <= replay["validated_risk"].sum() / 2
    training_count = max(model.held_out.get("failures", 0), MIN_FAILURE_COUNT)

    def compare_counts(name: str, rows: pd.DataFrame, reference_count: float, window: int) -> Finding:
        observed, expected = rows.loc[rows["period_index"] <= window, ["step_failed", "validated_risk"]].sum()
        detail = f"{name} had {observed:,.0f} failures in {_format_days(window * period)}, expected {expected:,.1f}"
        return Finding(compute_rate_p_value(observed, expected, reference_count), detail)

    windows = list_windows(period_count)
    subjects = [("the fleet", replay, training_count), ("low-risk units", replay[is_low_risk], training_count / 2)]
    return _adjust_findings([compare_counts(*subject, window) for window in windows] for subject in subjects)
