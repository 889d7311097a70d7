"""Runs of several components, and of competing causes of failure."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from records import make_component_logs, make_daily_table, make_events

import cmapss_jax
from cmapss_jax.cli.display import show_metrics
from cmapss_jax.data.components import split_source
from cmapss_jax.data.load import Source
from cmapss_jax.errors import InputError
from cmapss_jax.io import readers
from cmapss_jax.outputs import validate_output_path

MODEL = "weibull"


@pytest.fixture(scope="module")
def plant():
    return make_component_logs()


@pytest.fixture(scope="module")
def run_directory(plant, tmp_path_factory):
    directory = tmp_path_factory.mktemp("components") / "run"
    cmapss_jax.train(**plant, out=directory, model=MODEL, component="all")
    return directory


@pytest.fixture(scope="module")
def run(run_directory):
    return cmapss_jax.load_run(run_directory)


def test_components_equal_single_runs(plant, run):
    table = cmapss_jax.predict(run, **plant, horizon=7)
    assert list(run.runs) == ["bearing", "seal"] and list(table)[:3] == ["unit", "component", "cycle"]
    expected = cmapss_jax.predict(cmapss_jax.train(**plant, model=MODEL, component="seal"), **plant, horizon=7)
    selected = cmapss_jax.predict(run, **plant, horizon=7, component="Seal")
    pd.testing.assert_frame_equal(selected[list(expected)], expected)
    pd.testing.assert_frame_equal(selected, table[table["component"] == "seal"].reset_index(drop=True))


def test_risk_of_any_failure(plant, run):
    table = cmapss_jax.predict(run, **plant, horizon=[3, 20])
    wide = table.pivot(index="unit", columns="component")
    for horizon in (3, 20):
        expected = 1 - (1 - wide[f"p_fail_{horizon}"]).prod(axis=1)
        np.testing.assert_allclose(wide[f"p_fail_any_{horizon}", "seal"], expected)
        np.testing.assert_allclose(wide[f"cumulative_incidence_{horizon}"].sum(axis=1), expected)
    assert (table["cumulative_incidence_20"] < table["p_fail_20"]).all()
    assert wide["likeliest_cause", "seal"].tolist() == wide["cumulative_incidence_20"].idxmax(axis=1).tolist()


def test_tables_are_read_once(plant, run, monkeypatch):
    calls, convert = [], readers.convert_dataframe
    monkeypatch.setattr(readers, "convert_dataframe", lambda *arguments: calls.append(1) or convert(*arguments))
    cmapss_jax.predict(run, **plant)
    assert len(calls) == 2


def test_other_outputs_have_component(plant, run, tmp_path):
    table = cmapss_jax.quantiles(run, **plant)
    assert table.index.names == ["unit", "component", "cycle"]
    pd.testing.assert_frame_equal(table.xs("seal", level="component"), cmapss_jax.quantiles(run.runs["seal"], **plant))
    assert cmapss_jax.survival_curves(run, **plant).shape == (24, 51)
    assert cmapss_jax.workload(run, **plant, periods=2).groupby("end")["component"].nunique().tolist() == [2, 2]
    metrics = cmapss_jax.evaluate(run, **plant)
    show_metrics(metrics, tmp_path / "metrics.json")
    validate_output_path(tmp_path / "metrics.json", [], "evaluate")
    saved = json.loads((tmp_path / "metrics.json").read_text())
    assert saved["seal"][MODEL]["units"]["failed"] == (plant["failures"]["part"] == "Seal").sum()
    with pytest.raises(InputError, match="not among this run's components: bearing, seal"):
        cmapss_jax.quantiles(run, **plant, component="motor")


def test_resume_keeps_finished_components(plant, run, run_directory, tmp_path, caplog):
    shutil.copytree(run_directory / "component-1", tmp_path / "run.partial/components/component-1")
    (tmp_path / "run.partial/request.json").write_text('"components"')
    keywords = plant | {"out": tmp_path / "run", "model": MODEL, "component": ["bearing", "seal"]}
    with pytest.raises(InputError, match="Add --resume"):
        cmapss_jax.train(**keywords)
    with pytest.raises(InputError, match="bearing: .*differs"):
        cmapss_jax.train(**keywords, resume=True, seed=1)
    with caplog.at_level("INFO", "cmapss_jax"):
        cmapss_jax.train(**keywords, resume=True)
    assert "seal: Training" in caplog.text and "bearing: Training" not in caplog.text
    pd.testing.assert_frame_equal(cmapss_jax.predict(tmp_path / "run", **plant), cmapss_jax.predict(run, **plant))


def test_swapped_components_are_detected(run_directory, tmp_path):
    directory = shutil.copytree(run_directory, tmp_path / "run")
    for old, new in ((1, 3), (2, 1), (3, 2)):
        (directory / f"component-{old}").rename(directory / f"component-{new}")
    with pytest.raises(InputError, match="checksum does not match"):
        cmapss_jax.load_run(directory)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"component": "seal,motor"}, "no failure of 'motor'. Its names are bearing, seal"),
        ({"component": "seal,SEAL"}, "listed twice"),
        ({"component": "all", "failures": None}, "requires --failures"),
        ({"component": "seal", "competing_risks": True}, "requires several causes"),
    ],
)
def test_invalid_components(plant, options, message):
    with pytest.raises(InputError, match=message):
        cmapss_jax.train(**plant | options, model=MODEL)


def test_causes_renew_the_whole_unit():
    failures = make_events(10, 25, 30, cause=["wear", "shock", "leak, slow"])
    source = Source(make_daily_table(40), failures=failures, replacements=make_events(0), component="wear,shock")
    sources = split_source(source)
    assert list(sources) == ["wear", "shock", "other causes", "any"]
    for part, expected in zip(sources.values(), [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0], [1, 1, 1, 0]]):
        fleet, _ = part.for_training()
        np.testing.assert_array_equal(fleet.durations, [10, 15, 5, 9])
        np.testing.assert_array_equal(fleet.event_observed, expected)
    assert split_source(Source(source.data, failures=failures, component="leak, slow")) == {}


def test_competing_risks_match_aalen_johansen():
    rng, unit_count = np.random.default_rng(0), 400
    latent = np.ceil(
        [rng.uniform(10, 60, unit_count), 30 * rng.weibull(4, unit_count), 45 * rng.weibull(1.5, unit_count)]
    )
    durations, causes = latent.min(axis=0).astype(int), latent.argmin(axis=0)
    units = np.repeat(np.arange(unit_count), durations)
    data = pd.DataFrame({"unit": units, "heat": rng.normal(size=len(units))})
    data["cycle"] = data.groupby("unit").cumcount() + 1
    failures = pd.DataFrame({"unit": range(unit_count), "cycle": durations, "part": np.array(["", "a", "b"])[causes]})
    failures = failures[causes > 0]
    run = cmapss_jax.train(data, failures=failures, model=MODEL, component="all")
    assert run.has_competing_risks

    is_running = durations > 1
    table = cmapss_jax.predict(run, data[data["cycle"] == 1][is_running], failures=failures[:0], horizon=[15, 35])
    times, incidence = cmapss_jax.aalen_johansen_estimator(durations[is_running] - 1, causes[is_running])
    expected = incidence[:, np.searchsorted(times, [15, 35], "right") - 1]
    np.testing.assert_allclose(table.groupby("component")[["p_fail_15", "p_fail_35"]].mean(), expected, atol=0.04)

    latest = cmapss_jax.predict(run, data, failures=failures)
    np.testing.assert_array_equal(latest["failed"], np.tile(causes > 0, 2))
    with pytest.raises(InputError, match="compete for one life"):
        cmapss_jax.survival_curves(run, data, failures=failures, component="a")


def test_backtest_has_each_component(plant):
    table = cmapss_jax.backtest(**plant, component="all", start="2024-04-01", model="trees", trees=8, workers=1)
    failures = plant["failures"][plant["failures"]["date"] >= "2024-04-02"]
    recorded = table[table["policy"] == "recorded"].set_index("component")["failure_count"]
    assert recorded.to_dict() == failures["part"].str.lower().value_counts().to_dict()


def test_life_table_of_causes():
    rng = np.random.default_rng(0)
    latent = np.array([rng.uniform(100, 900, 600), 400 * rng.weibull(4, 600), 600 * rng.weibull(1.2, 600)]).round(1)
    hours, causes = latent.min(axis=0), latent.argmin(axis=0)
    table = pd.DataFrame({"unit": range(600), "hours": hours, "cause": np.array(["running", "a", "b"])[causes]})
    run = cmapss_jax.train(table.assign(status=np.sign(causes)), failed_column="cause", component="all")
    units = pd.DataFrame({"unit": [1, 2], "hours": [0, 50], "cause": ["running", "a"]})
    predicted = cmapss_jax.predict(run, units, horizon=400).set_index("unit")
    times, incidence = cmapss_jax.aalen_johansen_estimator(hours, causes)
    np.testing.assert_allclose(predicted["p_fail"][1], incidence[:, np.searchsorted(times, 400) - 1], atol=0.04)
    assert predicted["p_fail"][2].isna().all() and predicted["p_fail_any"][2].tolist() == [1, 1]
    with pytest.raises(InputError, match="delete the column 'returned'"):
        cmapss_jax.train(table.assign(returned=np.sign(causes)), failed_column="cause", component="all")
