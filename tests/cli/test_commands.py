import io
import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import pandas as pd
import pytest
from support import SAVED_RUNS, read_saved_input, run_cmapss, start_python, wait_for_process

import cmapss_jax
from cmapss_jax import InputError
from cmapss_jax.cli.main import COMMANDS, dispatch
from cmapss_jax.models.registry import MODELS, model_class
from cmapss_jax.settings import get_field_specs

RUL_RUN = f"--run={SAVED_RUNS / 'history'}"
DETECTOR_RUN = f"--run={SAVED_RUNS / 'fisher'}"
DATA = f"--data={SAVED_RUNS / 'input.csv'}"
NO_DATA = "--data=missing.csv"


def count_compilations(caplog, function):
    with caplog.at_level("WARNING", "jax"):
        jax.config.update("jax_log_compiles", True)  # the global option also applies to worker threads
        try:
            function()
        finally:
            jax.config.update("jax_log_compiles", False)
    return caplog.text.count("Compiling")


def test_help_avoids_heavy_imports():
    script = f"""
import sys, cmapss_jax
from cmapss_jax.cli.main import dispatch
help_requests = [[name, "--help"] for name in {COMMANDS}]
for arguments in [[], *help_requests, ["train", "--data=a", "--out=b", "--epochs=0"], ["predict"]]:
    try:
        dispatch(arguments)
    except cmapss_jax.InputError as error:
        print(error)
assert not {{"jax", "pandas", "numpy"}} & set(sys.modules)
"""
    exit_code, stdout, stderr = wait_for_process(start_python("-c", script))
    assert exit_code == 0, stderr
    assert "--epochs=0 is out of range" in stdout and stdout.count("Usage:") == len(COMMANDS) + 1


def test_import_preserves_global_state():
    script = """
import logging, os, jax
initial_state = dict(jax.config.values), dict(os.environ), list(logging.root.handlers), logging.root.level
from cmapss_jax import *
assert initial_state == (dict(jax.config.values), dict(os.environ), list(logging.root.handlers), logging.root.level)
"""
    exit_code, _, stderr = wait_for_process(start_python("-c", script))
    assert exit_code == 0, stderr


def test_broken_jax_plugin_reported(tmp_path):
    (tmp_path / "jax_plugins").mkdir()
    (tmp_path / "jax_plugins" / "broken.py").write_text("def initialize(): raise RuntimeError('no cuDNN')")
    (tmp_path / "jax_plugins" / "missing.py").write_text("import missing_cuda_library")
    exit_code, _, stderr = run_cmapss("predict", f"--run={SAVED_RUNS / 'wear'}", DATA, cwd=tmp_path)
    assert exit_code == 0, stderr
    assert "RuntimeError: no cuDNN" in stderr  # logged as an error
    assert "jax_plugins.missing does not exist" in stderr  # logged as a warning


def test_piped_csv_columns(capsys, tmp_path):
    (tmp_path / "flags").write_text(f"{RUL_RUN}\n{DATA}\n")
    dispatch(["predict", f"--flagfile={tmp_path / 'flags'}"])
    assert capsys.readouterr().out.startswith(
        "unit,cycle,rul,rul_low,rul_high,p_fail,replace_in,advice,horizon,time_unit,note\n1,20,"
    )
    dispatch(["detect", DETECTOR_RUN, DATA, "--all_cycles"])
    table = pd.read_csv(io.StringIO(capsys.readouterr().out))
    assert ",".join(table.columns[:8]) == "unit,cycle,score,threshold,alarm,first_alarm_cycle,sensors,fault_mode"
    assert len(table) == len(read_saved_input())


def test_unit_names_are_escaped(capsys, tmp_path, monkeypatch):
    table = read_saved_input()
    table["unit"] = table["unit"].map({1: "=1+1", 2: "[red]b\x1b[2J", 3: 'c,"d"'})
    table.to_csv(tmp_path / "fleet.csv", index=False)
    dispatch(["predict", RUL_RUN, f"--data={tmp_path / 'fleet.csv'}", f"--out={tmp_path / 'out.csv'}"])
    assert pd.read_csv(tmp_path / "out.csv")["unit"].tolist() == ["'=1+1", r"[red]b\x1b[2J", 'c,"d"']
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    dispatch(["predict", RUL_RUN, f"--data={tmp_path / 'fleet.csv'}"])
    stdout = capsys.readouterr().out
    assert "\x1b[2J" not in stdout and stdout.index('c,"d"') < stdout.index("[red]b")


def test_evaluate_writes_json(tmp_path, capsys):
    (tmp_path / "truth.txt").write_text("200\n100\n0\n")
    dispatch(["evaluate", RUL_RUN, DATA, f"--truth={tmp_path / 'truth.txt'}", f"--out={tmp_path / 'out.json'}"])
    metrics = json.loads((tmp_path / "out.json").read_text())
    predictions = cmapss_jax.predict(SAVED_RUNS / "history", SAVED_RUNS / "input.csv")["rul"]
    assert list(metrics) == ["history", "age_only", "constant"]
    assert metrics["history"]["last_cycle_uncapped"]["mae"] == pytest.approx((predictions - [200, 100, 0]).abs().mean())
    assert "capped 125" in capsys.readouterr().out


def test_output_never_replaces_input(tmp_path):
    data_path = shutil.copy(SAVED_RUNS / "input.csv", tmp_path)
    run_directory = shutil.copytree(SAVED_RUNS / "history", tmp_path / "run")
    (tmp_path / "link.csv").symlink_to(data_path)
    for output_path in (data_path, tmp_path / "link.csv", run_directory / "log.csv"):
        with pytest.raises(InputError, match="would be overwritten"):
            dispatch(["predict", f"--run={run_directory}", f"--data={data_path}", f"--out={output_path}"])


def test_overwrite_flag(tmp_path):
    (tmp_path / "out.csv").write_text("unit,cycle,vibration\n")
    arguments = ["predict", RUL_RUN, DATA, f"--out={tmp_path / 'out.csv'}"]
    with pytest.raises(InputError, match="--overwrite"):
        dispatch(arguments)
    dispatch([*arguments, "--overwrite"])
    dispatch(arguments)  # the file is an output of predict
    assert "rul" in pd.read_csv(tmp_path / "out.csv")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fly"], "no command"),
        (["predict", RUL_RUN, DATA, "--coverage=90"], "^--coverage=90.0 is out of range"),
        (["predict", RUL_RUN, DATA, "--horizon=nan"], "out of range"),
        (["predict", RUL_RUN], r"^--data is required\. See"),
        (["predict", RUL_RUN, DATA, "--horizn=3"], r"Did you mean: horizon\? See"),
        (["predict", RUL_RUN, DATA, "--epochs=3"], "Unknown command line flag"),
        (["predict", RUL_RUN, DATA, "--noexplain=1"], "--noexplain=1 does not take an argument. See `cmapss predict"),
        (["predict", RUL_RUN, DATA, "extra"], "'extra' is not a flag"),
        (["predict", RUL_RUN, NO_DATA], "missing.csv is not a file"),
        (["evaluate", RUL_RUN], "--data"),
        (["evaluate", RUL_RUN, DATA], "--truth"),
        (["report", RUL_RUN, RUL_RUN, DATA, "--out=page.html"], "one of each"),
        (["predict", RUL_RUN, NO_DATA, "--out=x.json"], "cannot be written as .json"),
        (["evaluate", RUL_RUN, NO_DATA, "--out=x.csv"], "cannot be written as .csv"),
        (["explore", NO_DATA, "--out=x.pdf"], "cannot be written as .pdf"),
        (["prepare", DATA, "--component=a", "--component=b"], "--component takes one value, but got both 'a' and 'b'"),
        (["predict", RUL_RUN, DETECTOR_RUN, DATA], "--run takes one value"),
        (["predict", RUL_RUN, DATA, "--explain", "--noexplain"], "--explain takes one value"),
        (["predict", RUL_RUN, DATA, "--sensor_columns=a", "--sensor_columns=b"], "--sensor_columns takes one value"),
        (["train", DATA, "--epochs=1", "--epochs", "2"], "--epochs takes one value"),
        (["predict", RUL_RUN, RUL_RUN, NO_DATA, "--horizon=5", "--horizon=5.0"], "missing.csv is not a file"),
    ],
)
def test_invalid_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        dispatch(arguments)


@pytest.mark.parametrize("name", ["fleet.txt", "fleet.csv", "fleet.tsv.gz", "fleet.parquet"])
def test_simulate_round_trip(tmp_path, load_saved_run, name):
    dispatch(["simulate", "--units=2", "--regimes=2", f"--out={tmp_path / name}"])
    expected = cmapss_jax.predict(load_saved_run("history"), cmapss_jax.simulate(2, regimes=2))
    assert cmapss_jax.predict(load_saved_run("history"), tmp_path / name).equals(expected)


def test_simulate_preserves_existing_file(tmp_path):
    (tmp_path / "fleet.csv").write_text("real data")
    with pytest.raises(InputError, match="exists"):
        dispatch(["simulate", "--units=2", f"--out={tmp_path / 'fleet.csv'}"])
    assert (tmp_path / "fleet.csv").read_text() == "real data"


@pytest.mark.parametrize("model_name", ["history", "wear", "caelstm", "fisher"])
def test_new_shapes_avoid_recompilation(load_saved_run, model_name, caplog):
    infer = cmapss_jax.detect if model_name == "fisher" else cmapss_jax.predict
    run, table = load_saved_run(model_name), read_saved_input()
    infer(run, table)
    assert count_compilations(caplog, lambda: infer(run, table.iloc[:57], all_cycles=True)) == 0


def test_compilation_count_includes_threads(caplog):
    with ThreadPoolExecutor(1) as executor:
        assert count_compilations(caplog, lambda: executor.submit(jax.jit(lambda value: value + 1), 1.0).result()) == 1


@pytest.mark.parametrize("model_name", MODELS)
def test_config_fields_have_flags(model_name, capsys):
    dispatch(["train", "--help"])
    stdout = capsys.readouterr().out
    for name, spec in get_field_specs(model_class(model_name).Config).items():
        assert spec.help and f"  --{name}\n" in stdout, name


def test_train_logs_validation_summary(tmp_path, engines, caplog):
    data_path, run_directory = tmp_path / "fleet.csv", tmp_path / "run"
    engines[engines["unit"] <= 12].to_csv(data_path, index=False)
    with caplog.at_level("INFO", "cmapss_jax"):
        dispatch(["train", f"--data={data_path}", f"--out={run_directory}", "--model=wear", "--run_to_failure"])
    summary = cmapss_jax.load_run(run_directory).model.quality()
    assert summary and caplog.messages[-3 - len(summary) : -3] == summary
    assert all(policy in caplog.messages[-3] for policy in ("running to failure", "best fixed age", "the model"))


def test_demo_runs_offline(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CMAPSS_DATA_DIR", "missing")
    (tmp_path / "cmapss-demo").mkdir()
    dispatch(["demo"])
    stdout = capsys.readouterr().out
    assert "simulated fleet" in stdout and stdout.strip().endswith("cmapss-demo-2/report.html")
    assert "simulated fleet" in (tmp_path / "cmapss-demo-2" / "report.html").read_text()
