"""`monitor`: what changed in a fleet since a date, and whether its data and its model can still be trusted."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cmapss_jax import monitoring
from cmapss_jax.api.components import ModelClasses, RunLike, map_components, split_run
from cmapss_jax.api.data_quality import STALE_SENSOR_NOTE
from cmapss_jax.api.prediction import load_rul_model_and_fleet, make_prediction_table
from cmapss_jax.configs.data import TimeFormat
from cmapss_jax.configs.evaluation import PlanningConfig
from cmapss_jax.data.components import ALL_COMPONENTS
from cmapss_jax.data.fleet import Fleet
from cmapss_jax.data.load import AUXILIARY_TABLES, Data
from cmapss_jax.data.outages import OUTAGE_LEVEL, Activity, compute_activity, compute_unit_silence
from cmapss_jax.data.schema import DataSchema
from cmapss_jax.errors import InputError, MissingInputError, escape_control_characters, logger
from cmapss_jax.io.atomic import atomic_write
from cmapss_jax.io.dates import convert_to_days, format_datetime, parse_time_option
from cmapss_jax.monitoring import DRIFT_LEVELS, FEED_LEVELS, LEVELS, Finding
from cmapss_jax.outputs import validate_output_path
from cmapss_jax.rul.base import LifeModel
from cmapss_jax.runs.run import Run

type _Findings = dict[str, list[Finding]]  # by check

_SHARED_CHECKS = ("stopped_feed", "silent_units", "event_rate")  # these test the records, which components share
_MIN_SILENCE_WINDOW = 64  # periods; silent units remain an alarm for this long, even after `since` has passed them
_COLUMNS = {
    "checks": ["component", "check", "fired", "p_value", "level", "detail"],
    "scores": [
        "component",
        "forecast_count",
        "expected_failure_count",
        "failure_count",
        "horizon",
        "brier",
        "brier_age",
    ],
    "changes": ["component", "unit", "change", "p_fail_before", "p_fail", "replace_in"],
    "stale_units": ["component", "unit", "note"],
}


@dataclasses.dataclass(frozen=True, eq=False)
class MonitoringResult:
    """The result of `monitor`. Each table has the column `component`.

    Attributes:
        checks: One row for each check that applies. It has `fired` if `p_value` is below `level`.
        scores: The forecasts made since the date, against the outcomes.
        changes: The units that failed, were replaced, entered or left service, or became or ceased to be due.
        stale_units: The units whose records or sensors are overdue.
    """

    checks: pd.DataFrame
    scores: pd.DataFrame
    changes: pd.DataFrame
    stale_units: pd.DataFrame

    @property
    def has_alarm(self) -> bool:
        """Whether any check has fired."""
        return bool(self.checks["fired"].any())

    @property
    def should_retrain(self) -> bool:
        """Whether the inputs or the calibration have drifted, and no faulty feed explains it."""
        fired_names = set(self.checks.query("fired")["check"])
        return bool(fired_names & DRIFT_LEVELS.keys()) and not fired_names & FEED_LEVELS.keys()

    @property
    def advice(self) -> str:
        """What to do, in one or two sentences."""
        if self.should_retrain:
            return "Retrain: the fleet differs from the training data. First rule out a faulty sensor or export."
        if self.has_alarm:
            return "Repair the feed, or list retired units in --retirements. Retrain only if the change is permanent."
        return "No check fired. There is no need to retrain."


def monitor(
    run: RunLike,
    data: Data,
    out: str | Path | None = None,
    *,
    since: str,
    horizon: float | None = None,
    failure_cost: float = PlanningConfig.failure_cost,
    decision_interval: float | None = None,
    overwrite: bool = False,
    model: ModelClasses = None,
    **read_options: Any,
) -> MonitoringResult:
    """Lists the changes since a date, scores the forecasts made since then, and tests for outages and drift.

    Args:
        run: A run of a RUL model, or its directory.
        data: Dated records, including the history before `since`.
        out: If given, a JSON file to write.
        since: The date at whose start the monitored window begins. It ends at the clock.
        horizon, failure_cost, decision_interval, model: As for `predict`.
        overwrite: Whether `out` may replace a file that is not an output of `monitor`.
        **read_options: Fields of `Source`.

    Returns:
        The checks, scores, changes and stale units.
    """
    planning = PlanningConfig(horizon=horizon, failure_cost=failure_cost, decision_interval=decision_interval)
    if out is not None:
        validate_output_path(out, [data, *map(read_options.get, AUXILIARY_TABLES)], "monitor", overwrite)
    runs, read_options = split_run(run, model, read_options)

    def monitor_run(component_run: Run) -> tuple[_Findings, dict[str, pd.DataFrame]]:
        try:
            rul_model, fleet = load_rul_model_and_fleet(component_run, data, True, None, read_options)
        except MissingInputError as error:
            return {"stopped_feed": [Finding(0, str(error))]}, {}
        window = _make_window(rul_model, fleet, component_run.recipe.columns, since, read_options.get("as_of"))
        return _monitor_component(window, planning.resolve_defaults(rul_model))

    results = map_components(monitor_run, runs)
    rows = {name: [] for name in _COLUMNS} | {"checks": _list_checks({name: results[name][0] for name in runs})}
    for component, (_, tables) in results.items():
        for name, table in tables.items():
            rows[name] += table.assign(component=component).to_dict("records")
    result = MonitoringResult(**{name: pd.DataFrame(rows[name], columns=_COLUMNS[name]) for name in _COLUMNS})
    if out is not None:
        document = {"has_alarm": result.has_alarm, "should_retrain": result.should_retrain, "advice": result.advice}
        document |= {name: json.loads(getattr(result, name).to_json(orient="records")) for name in _COLUMNS}
        with atomic_write(out) as temporary_path:
            temporary_path.write_text(json.dumps(document, indent=1) + "\n")
    return result


@dataclasses.dataclass(frozen=True)
class _Window:
    """One component's model and every life of its fleet, with the monitored window."""

    model: LifeModel
    fleet: Fleet
    schema: DataSchema
    activity: Activity
    start_time: float  # in days since 1970

    @property
    def period_count(self) -> int:
        return max(math.ceil((self.activity.end_time - self.start_time) / self.activity.period - 1e-3), 1)


def _make_window(model: LifeModel, fleet: Fleet, schema: DataSchema, since: str, as_of: str | None) -> _Window:
    if fleet.as_of is None:
        raise InputError(f"--since requires dates, but {fleet.source} has ages. Name the dates with --cycle_column.")
    start_time, _ = parse_time_option("since", since, schema.get_table("data").time_format or TimeFormat())
    activity = compute_activity(fleet, model.scaler.sampling.time_step, bool(schema.segmentation.code_column))
    if as_of is not None and start_time > activity.end_time:
        raise InputError(f"--since={escape_control_characters(since)} follows --as_of. Give an earlier date.")
    return _Window(model, fleet, schema, activity, max(start_time, activity.row_times.min()))


def _list_checks(findings: dict[str, _Findings]) -> list[dict[str, Any]]:
    """Returns the rows of `checks` from each component's `findings`. The components divide a check's level equally."""
    rows = []
    for check, level in LEVELS.items():
        groups = {name: sorted(results[check]) for name, results in findings.items() if results.get(check)}
        if check in _SHARED_CHECKS and len(groups) > 1:
            groups = {ALL_COMPONENTS: min(groups.values())}
        for name, group in groups.items():
            details = [detail for p_value, detail in group if p_value < level / len(groups)]
            values = [name, check, bool(details), group[0].p_value, level / len(groups), "; ".join(details)]
            rows.append(dict(zip(_COLUMNS["checks"], values)))
    return rows


def _monitor_component(window: _Window, planning: PlanningConfig) -> tuple[_Findings, dict[str, pd.DataFrame]]:
    """Returns the findings by check, and the other tables of `MonitoringResult`."""
    model, fleet, schema, activity = window.model, window.fleet, window.schema, window.activity
    current, period_count = fleet.select_current_lives(), window.period_count
    silence = compute_unit_silence(fleet, activity, max(period_count, _MIN_SILENCE_WINDOW))
    findings = {"stopped_feed": _check_log_end(window), "silent_units": monitoring.describe_silence(silence, activity)}
    if schema.log_statistics:
        findings["stopped_feed"] += monitoring.check_stopped_codes(fleet, activity, schema.log_statistics)
        findings["event_rate"] = monitoring.check_event_rates(fleet, activity, schema.log_statistics, period_count)
    elif schema.segmentation.code_column:
        logger.warning("This run has no statistics of its training log, so event codes are not checked. Retrain it.")
    else:
        findings |= monitoring.check_sensor_flags(model.scaler, current)
        findings["sensor_drift"] = monitoring.check_sensor_drift(model.scaler, fleet, activity, period_count)

    latest = make_prediction_table(model, current, planning, all_cycles=False, warn=False)
    is_silent = silence.is_suspect[current.machine_index] & (silence.p_value < OUTAGE_LEVEL)
    is_stale = is_silent | (current.silence > 0) | latest["note"].str.contains(STALE_SENSOR_NOTE).to_numpy(bool)
    tables = {"changes": _list_changes(window, latest, planning), "stale_units": latest[is_stale]}

    assert planning.horizon is not None
    horizon = min(planning.horizon, period_count * activity.period / 2)  # or too few outcomes would be known
    records_failures = "failures" in schema.auxiliary_tables or schema.failed or schema.segmentation.fails_when
    replay = monitoring.replay_forecasts(model, fleet, activity, period_count, horizon) if records_failures else None
    if replay is None or replay.empty:
        logger.info("Calibration is not checked: that needs recorded failures, and forecasts of a distribution.")
    else:
        findings["calibration"] = monitoring.check_calibration(model, replay, activity.period, period_count)
        tables["scores"] = pd.DataFrame([monitoring.score_forecasts(replay, horizon)])
    return findings, tables


def _check_log_end(window: _Window) -> list[Finding]:
    """Finds records that have stopped altogether. The default clock stops with them."""
    fleet, end = window.fleet, format_datetime(window.activity.end_time)
    if window.start_time > window.activity.end_time:
        return [Finding(0, f"{fleet.source} ends at {end}, before --since")]
    is_running = fleet.is_last_life & ~fleet.event_observed
    if fleet.silence.any() and not fleet.is_in_service[is_running].any():
        return [Finding(0, "no unit has reported within --max_silence")]
    # While records arrive, the number of events after the latest period with a record is geometric.
    is_recent = window.activity.period_indices[fleet.last_rows] < window.activity.is_active.shape[1]
    event_count, later_count = np.sum(is_recent & ~is_running) + 1, fleet.has_later_event.sum()
    p_value = (event_count / (event_count + window.activity.is_active.any(axis=0).sum())) ** later_count
    return [Finding(p_value, f"{fleet.source} ends at {end}, before events of {later_count:,} units")]


def _list_changes(window: _Window, latest: pd.DataFrame, planning: PlanningConfig) -> pd.DataFrame:
    """Compares `latest`, the prediction table of the current lives, with that at the start of the window."""
    fleet, table = window.fleet, latest.set_index("unit")
    earlier = table.iloc[:0]
    if (is_earlier := window.activity.row_times <= window.start_time).any():
        known = dataclasses.replace(fleet, is_in_service=None, forecast_offset=None, outage=None).take_rows(is_earlier)
        earlier = make_prediction_table(window.model, known.select_current_lives(), planning, False, warn=False)
        earlier = earlier.set_index("unit")
    is_new = ~table.index.isin(earlier.index)
    earlier = earlier.reindex(table.index)

    assert fleet.origin_dates is not None
    is_recent = convert_to_days(fleet.origin_dates) + fleet.durations > window.start_time
    is_due, was_due = (rows["replace_in"] <= planning.horizon for rows in (table, earlier))

    def select_machines(life_mask: np.ndarray) -> np.ndarray:
        return table.index.isin(fleet.machine_ids[life_mask])

    is_renewed = select_machines(is_recent & ~fleet.is_last_life)
    conditions = {
        "replace now": (table["replace_in"] == 0) & ((earlier["replace_in"] != 0) | is_renewed),
        "due": is_due & ~was_due,
        "failed": select_machines(is_recent & fleet.event_observed),
        "replaced": is_renewed,
        "left service": select_machines(~fleet.is_in_service & is_recent),
        "new": is_new,
        "no longer due": was_due & ~is_due & table["rul"].notna(),
    }
    ranks = np.select(list(conditions.values()), range(len(conditions)), -1)
    table = table.assign(rank=ranks, change=np.array(list(conditions))[ranks], p_fail_before=earlier["p_fail"])
    return table[ranks >= 0].sort_values(["rank", "p_fail"], ascending=[True, False]).reset_index()
