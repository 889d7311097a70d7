"""The reference values are those of lifelines' `WeibullAFTFitter`."""

import numpy as np
import pandas as pd
import pytest
from life_tables import GROUPED, simulate_delayed_entry, simulate_inspections, simulate_life_table

import cmapss_jax
from cmapss_jax import InputError

IN_SERVICE = pd.DataFrame({"unit": ["x", "y"], "hours": [500, 300], "load": [1, 2], "vendor": ["A", "b"]})


@pytest.fixture(scope="module")
def run():
    return cmapss_jax.train(simulate_life_table())


def assert_parameters(parameters, expected):
    np.testing.assert_allclose(parameters.loc[list(expected)], list(expected.values()), rtol=2e-4)


def test_covariates_match_reference(run):
    expected = {
        "shape": [2.97837, 2.5162, 3.52542],
        "scale": [2023.5, 1499.64, 2730.35],
        "life ratio for load + 1": [0.476332, 0.396391, 0.572396],
        "life ratio for vendor=b against a": [0.754949, 0.642868, 0.886572],
    }
    assert_parameters(run.model.summarize_parameters({"load": 0, "vendor": "a"}), expected)
    b10_life = run.model.summarize_parameters({"load": 2, "vendor": "b"}).loc["B10 life", "estimate"]
    assert b10_life == pytest.approx(162.817, rel=1e-4)


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        (
            GROUPED,
            {
                "shape": [1.7392, 1.33477, 2.26618],
                "scale": [2772.09, 2007.31, 3828.27],
                "B10 life": [760.101, 640.687, 901.773],
            },
        ),
        (simulate_inspections(), {"shape": [2.07135, 1.67496, 2.56154], "scale": [678.907, 608.52, 757.437]}),
        (simulate_delayed_entry(), {"shape": [2.09737, 1.5474, 2.84282], "scale": [787.937, 691.27, 898.122]}),
    ],
    ids=["grouped", "interval", "entry"],
)
def test_censoring_matches_reference(table, expected):
    assert_parameters(cmapss_jax.train(table).model.summarize_parameters(), expected)


def test_predict_conditions_on_age(run):
    np.testing.assert_allclose(cmapss_jax.quantiles(run, IN_SERVICE, [0.5])[0.5], [407.138, 82.7414], rtol=1e-3)
    probabilities = cmapss_jax.predict(run, IN_SERVICE, horizon=100)["p_fail"]
    np.testing.assert_allclose(probabilities, [0.097075, 0.585945], atol=1e-3)


def test_predict_marks_failed_units(run):
    table = simulate_life_table()
    predictions = cmapss_jax.predict(run, table, explain=True)
    assert predictions["failed"].tolist() == table["failed"].tolist()
    assert predictions["cycle"].tolist() == table["hours"].tolist()


def test_saved_run_evaluates_and_reports(tmp_path):
    cmapss_jax.train(simulate_life_table(), tmp_path / "run")
    table = simulate_life_table(300)
    metrics = cmapss_jax.evaluate(tmp_path / "run", table, horizon=500).set_index(["predictor", "scope", "metric"])
    brier = metrics["value"].loc[:, "failure_within_500", "brier"]
    assert brier["weibull"] < 0.85 * brier["age_only"]
    assert "B10 life" in cmapss_jax.report(tmp_path / "run", table[:8], tmp_path / "report.html").read_text()


def test_decreasing_hazard_advises_no_replacement():
    run = cmapss_jax.train(pd.DataFrame({"time": 100 * np.random.default_rng(0).weibull(0.7, 200), "status": 1}))
    assert np.isinf(cmapss_jax.predict(run, pd.DataFrame({"time": [0, 50, 400]}))["replace_in"]).all()


def test_many_covariates_are_shrunk():
    noise = pd.DataFrame(np.random.default_rng(0).normal(size=(340, 18))).add_prefix("x")
    table = simulate_life_table(340).join(noise)
    metrics = cmapss_jax.evaluate(cmapss_jax.train(table[:40]), table[40:], horizon=100)
    brier = metrics.query("metric == 'brier'").set_index("predictor")["value"]
    assert brier["weibull"] < 1.1 * brier["age_only"]


def test_level_without_failures():
    table = simulate_life_table()
    table.loc[table.index[table["failed"] == 0][:5], "vendor"] = "c"
    ratio = cmapss_jax.train(table).model.summarize_parameters().loc["life ratio for vendor=c against a"]
    assert ratio["estimate"] > 1 > ratio["lower"]


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (GROUPED, {"model": "trees"}, "is a life table.*--model=weibull"),
        (pd.DataFrame({"time": [50, 50, 50, 50, 20], "failed": [1, 1, 1, 1, 0]}), {}, "does not determine the Weibull"),
    ],
)
def test_invalid_training_raises(table, options, message):
    with pytest.raises(InputError, match=message):
        cmapss_jax.train(table, **options)
