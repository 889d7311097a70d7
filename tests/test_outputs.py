"""Without --overwrite, a command replaces only its own earlier output."""

import pandas as pd
import pytest
from records import make_pump_table
from support import read_saved_input

import cmapss_jax
from cmapss_jax import InputError
from cmapss_jax.cli.display import show_metrics
from cmapss_jax.evaluation.benchmark import BENCHMARK_COLUMNS
from cmapss_jax.io.writers import write_table
from cmapss_jax.outputs import validate_output_path

COMMANDS = ("predict", "detect", "evaluate", "benchmark", "prepare", "simulate", "report", "explore")


def list_permitted_commands(path):
    permitted_commands = []
    for command in COMMANDS:
        try:
            validate_output_path(path, [], command)
        except InputError as error:
            assert "--overwrite" in str(error) or "cannot be written as" in str(error)
        else:
            permitted_commands.append(command)
    return permitted_commands


@pytest.fixture(scope="module")
def output_tables(load_saved_run):
    return {
        "predict": cmapss_jax.predict(load_saved_run("wear"), read_saved_input()),
        "detect": cmapss_jax.detect(load_saved_run("fisher"), read_saved_input()),
        "prepare": cmapss_jax.prepare(make_pump_table(3)),
        "benchmark": pd.DataFrame(1, [0], BENCHMARK_COLUMNS),
    }


@pytest.mark.parametrize("name", ["out.csv", "out.tsv", "out.csv.gz", "out.pq"])
def test_table_signatures(tmp_path, output_tables, name):
    for command, table in output_tables.items():
        write_table(table, tmp_path / name)
        assert list_permitted_commands(tmp_path / name) == [command]
    for records in (make_pump_table(3).assign(rul=1), cmapss_jax.simulate(1)):
        write_table(records, tmp_path / name)
        assert list_permitted_commands(tmp_path / name) == []


@pytest.mark.parametrize("model_name", ["wear", "fisher"])
def test_metrics_json_signature(tmp_path, load_saved_run, model_name):
    metrics = cmapss_jax.evaluate(load_saved_run(model_name), read_saved_input(), run_to_failure=True)
    show_metrics(metrics, str(tmp_path / "out.json"))
    assert list_permitted_commands(tmp_path / "out.json") == ["evaluate"]


@pytest.mark.parametrize(
    "content", [b"<!doctype html><p>Mine", b'{"a": {"b": {"c": 1}}}', b"\xff\xd8\xff", b"model,seed,rmse\ngru,0,12.5\n"]
)
def test_unrecognized_file_requires_overwrite(tmp_path, content):
    (tmp_path / "out").write_bytes(content)
    assert list_permitted_commands(tmp_path / "out") == []
    validate_output_path(tmp_path / "out", [], "predict", overwrite=True)


def test_overwrite_never_replaces_input(tmp_path):
    path = tmp_path / "a.csv"
    make_pump_table(3).to_csv(path)
    with pytest.raises(InputError, match="also an input"):
        validate_output_path(path, [None, ["FD001", str(path)]], "predict", overwrite=True)
    with pytest.raises(InputError, match="also an input"):
        cmapss_jax.prepare(tmp_path, path, overwrite=True)
    with pytest.raises(InputError, match="in an input directory"):
        cmapss_jax.explore(tmp_path, path, overwrite=True)
