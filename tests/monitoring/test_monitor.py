import json

import numpy as np
import pandas as pd
import pytest
from records import make_machine_logs, make_pump_table

import cmapss_jax
from cmapss_jax.cli.main import dispatch
from cmapss_jax.runs.run import MultiComponentRun

SINCE, AS_OF = "2025-10-01", "2025-10-28"


@pytest.fixture(scope="module")
def logs():
    tables = cmapss_jax.simulate(60, logs=True)
    return {"data": tables["errors"], "failures": tables["failures"], "replacements": tables["replacements"]}


@pytest.fixture(scope="module")
def log_run(logs):
    return cmapss_jax.train(**logs, model="trees", component="seal", as_of="2025-09-30")


def change_recent_rows(tables, name, change):
    table = tables[name]
    is_recent = table["time"] >= SINCE
    return tables | {name: pd.concat([table[~is_recent], change(table[is_recent])], ignore_index=True)}


def multiply_events(rows):
    return pd.concat([rows.assign(machine=(rows["machine"] + 7 * shift) % 60 + 1) for shift in range(5)])


def get_details(result):
    return result.checks.query("fired").set_index("check")["detail"].to_dict()


def test_clean_log(log_run, logs):
    assert not cmapss_jax.monitor(log_run, **logs, since=SINCE).has_alarm
    result = cmapss_jax.monitor(log_run, **logs, since=SINCE, as_of=AS_OF)
    assert list(result.checks["check"]) == ["stopped_feed", "silent_units", "event_rate", "calibration"]
    assert not result.has_alarm and not result.should_retrain
    failures, replacements = (
        logs[name].query(f"part == 'seal' and '{SINCE}' < time < '2025-10-29'") for name in ("failures", "replacements")
    )
    (scores,) = result.scores.itertuples()
    assert scores.failure_count == len(failures) and scores.brier < scores.brier_age
    changed_units = result.changes.query("change in ('failed', 'replaced', 'replace now', 'due')")["unit"]
    assert set(replacements["machine"]) <= set(changed_units)
    assert set(result.changes.query("change == 'failed'")["unit"]) <= set(failures["machine"])


@pytest.mark.parametrize(
    ("name", "change", "check", "detail", "should_retrain"),
    [
        ("data", lambda rows: rows.query("code != 'leak'"), "stopped_feed", "code=leak has no entry", False),
        ("data", lambda rows: rows.replace("leak", "drip"), "stopped_feed", "renamed to code=drip", False),
        ("data", lambda rows: rows.query("machine > 30"), "silent_units", "units are silent", False),
        ("data", multiply_events, "event_rate", "the log has", True),
        ("failures", multiply_events, "calibration", "failures in the last", True),
    ],
    ids=["stopped", "renamed", "silent", "errors", "failures"],
)
def test_log_faults(log_run, logs, name, change, check, detail, should_retrain):
    result = cmapss_jax.monitor(log_run, **change_recent_rows(logs, name, change), since=SINCE, as_of=AS_OF)
    assert detail in get_details(result)[check] and result.should_retrain == should_retrain
    if check == "silent_units":
        assert set(range(1, 31)) <= set(result.stale_units["unit"])


@pytest.mark.parametrize(
    ("since", "as_of", "detail"),
    [("2025-10-05", None, "before --since"), ("2025-09-20", None, "before events"), (SINCE, "2028-01-01", "no unit")],
)
def test_log_has_ended(log_run, logs, since, as_of, detail):
    tables = change_recent_rows(logs, "data", lambda rows: rows[:0])
    assert detail in get_details(cmapss_jax.monitor(log_run, **tables, since=since, as_of=as_of))["stopped_feed"]


def test_outage_does_not_lower_risk(log_run, logs):
    stopped_logs = change_recent_rows(logs, "data", lambda rows: rows.query("code != 'leak'"))
    clean, stopped = (cmapss_jax.predict(log_run, **tables, as_of=AS_OF, horizon=3) for tables in (logs, stopped_logs))
    assert stopped["note"].str.contains("no longer logged: code=leak").all()
    assert not clean["note"].str.contains("no longer logged").any()
    baseline = log_run.model.lifetimes.predict_cdf(stopped["cycle"].to_numpy(), np.array([3.0]))[:, 0]
    assert (stopped["p_fail"] > 0.9 * baseline - 1e-3).all() and (clean["p_fail"] < 0.5 * baseline).mean() > 0.5


def test_components_share_levels(log_run, logs):
    run = MultiComponentRun({"a": log_run, "b": log_run})
    checks = cmapss_jax.monitor(run, **logs, since=SINCE, as_of=AS_OF).checks
    assert list(checks["component"]) == ["all", "all", "all", "a", "b"]
    assert checks["level"].sum() == pytest.approx(0.017)


@pytest.mark.parametrize(("since", "message"), [("2025-11-01", "follows --as_of"), ("soon", "is not a date")])
def test_invalid_since(log_run, logs, since, message):
    with pytest.raises(cmapss_jax.InputError, match=message):
        cmapss_jax.monitor(log_run, **logs, since=since, as_of=AS_OF)


@pytest.fixture(scope="module")
def pumps(tmp_path_factory):
    readings, event_tables = make_machine_logs(make_pump_table(90))
    directory = tmp_path_factory.mktemp("pumps") / "run"
    cmapss_jax.train(readings, directory, model="wear", as_of="2024-08-01", **event_tables)
    return directory, readings, event_tables


@pytest.mark.parametrize(
    ("change", "expected_checks"),
    [
        (lambda rows: rows, set()),
        (lambda rows: rows.assign(flow=rows["flow"] + 1), {"sensor_drift"}),
        (lambda rows: rows.rename(columns={"flow": "flow_rate"}), {"stale_sensors"}),
        (lambda rows: rows.query("machine < 15"), {"silent_units"}),
    ],
    ids=["clean", "drift", "renamed", "silent"],
)
def test_sensor_faults(pumps, change, expected_checks):
    run, readings, event_tables = pumps
    is_recent = readings["date"] >= "2024-09-01"
    readings = pd.concat([readings[~is_recent], change(readings[is_recent])])
    result = cmapss_jax.monitor(run, readings, since="2024-09-01", as_of="2024-09-20", **event_tables)
    assert set(get_details(result)) == expected_checks


def test_command_exit_status(pumps, tmp_path, capsys):
    run, readings, event_tables = pumps
    arguments = ["monitor", f"--run={run}", "--since=2024-09-01", "--as_of=2024-09-20", f"--out={tmp_path}/out.json"]
    for name, table in {"data": readings, **event_tables}.items():
        table.to_csv(tmp_path / f"{name}.csv", index=False)
        arguments.append(f"--{name}={tmp_path}/{name}.csv")
    dispatch(arguments)
    assert "No check fired" in capsys.readouterr().out
    readings.rename(columns={"flow": "flow_rate"}).to_csv(tmp_path / "data.csv", index=False)
    with pytest.raises(SystemExit, match="3"):
        dispatch(arguments)
    document = json.loads((tmp_path / "out.json").read_text())
    assert document["has_alarm"] and "lacks the sensor flow" in document["checks"][0]["detail"]


def test_undated_records_rejected(load_saved_run, engines):
    with pytest.raises(cmapss_jax.InputError, match="--since requires dates"):
        cmapss_jax.monitor(load_saved_run("wear"), engines.query("unit < 3"), since=SINCE)
