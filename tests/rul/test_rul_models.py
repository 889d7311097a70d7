"""RUL models end to end, on simulated engines."""

import numpy as np
import pandas as pd
import pytest
from support import compute_rul, read_saved_input

import cmapss_jax
from cmapss_jax import InputError, predict
from cmapss_jax.models.registry import make_config
from experiments.wear_laws import simulate_fleet


@pytest.mark.parametrize("model", ["history", "wear", "caelstm", "cnn", "lstm", "fisher", "vae"])
def test_inference_is_causal(load_saved_run, model):
    run_inference = cmapss_jax.detect if model in ("fisher", "vae") else predict
    run, table = load_saved_run(model), read_saved_input()
    all_rows = run_inference(run, table, all_cycles=True)
    for cycle in (1, 2, 77):
        actual = run_inference(run, table[(table["unit"] == 3) & (table["cycle"] <= cycle)])
        expected = all_rows[(all_rows["unit"] == 3) & (all_rows["cycle"] == cycle)]
        pd.testing.assert_frame_equal(actual, expected.reset_index(drop=True), rtol=1e-9, atol=1e-9)


def test_history_validation_metrics(history_run):
    table = cmapss_jax.evaluate(history_run, cmapss_jax.simulate(400, seed=2, regimes=1), run_to_failure=True)
    metrics = table.set_index(["predictor", "scope", "metric"])["value"]
    scope = "all_cycles_capped_125"
    assert metrics["history", scope, "rmse"] < 0.5 * metrics["age_only", scope, "rmse"]
    # Rows of a unit are correlated, so calibration on 80 units has a standard error of 0.034.
    assert 0.82 < metrics["history", "all_cycles_uncapped", "coverage"] < 0.96


def test_first_cycle_interval(history_run, test_engines):
    is_first = test_engines["cycle"] == 1
    predictions, rul = predict(history_run, test_engines[is_first]), compute_rul(test_engines)[is_first].to_numpy()
    assert (predictions["rul_high"] - predictions["rul_low"]).min() > 100
    assert ((predictions["rul_low"] <= rul) & (rul <= predictions["rul_high"])).mean() > 0.78


def test_age_beyond_training(history_run, test_engines, engines):
    early_rows = test_engines[(test_engines["unit"] == 1) & (test_engines["cycle"] <= 20)]
    table = early_rows.sample(2000, replace=True, random_state=0).assign(cycle=np.arange(1, 2001))
    prediction = predict(history_run, table).iloc[0]
    assert 0 <= prediction["rul_low"] < prediction["rul"] < prediction["rul_high"]
    assert 30 < prediction["rul"] < 2 * engines["cycle"].max()


@pytest.mark.parametrize("model", ["history", "wear"])
def test_unbiased_under_censoring(model, engines, test_engines):
    censoring_times = engines["unit"].map(lambda unit: 1000 if unit % 2 else 40 + unit)
    table = engines.assign(failed=compute_rul(engines) == 0)[engines["cycle"] <= censoring_times]
    mean_rul = predict(cmapss_jax.train(table, model=model), test_engines[test_engines["cycle"] <= 60])["rul"].mean()
    assert mean_rul == pytest.approx(engines.groupby("unit")["cycle"].max().mean() - 60, rel=0.13)


@pytest.mark.parametrize("is_renumbered", [False, True])
def test_left_truncated_record(history_run, test_engines, is_renumbered):
    table = test_engines[compute_rul(test_engines).between(15, 35)].copy()
    if is_renumbered:
        table["cycle"] = table.groupby("unit").cumcount() + 1
    assert predict(history_run, table)["rul"].median() == pytest.approx(15, abs=8)


def test_robust_to_corrupted_readings(history_run, test_engines):
    table = test_engines[compute_rul(test_engines) >= 40].reset_index(drop=True)
    corrupted = table.copy()
    corrupted.iloc[:, 5:] = corrupted.iloc[:, 5:].mask(np.random.default_rng(0).random((len(table), 21)) < 0.05)
    corrupted.loc[compute_rul(table) == 0, "T50"] = 99999
    assert (predict(history_run, corrupted)["rul"] - predict(history_run, table)["rul"]).abs().max() < 6


def test_unbiased_after_sensor_dropout(history_run, test_engines):
    table = test_engines[compute_rul(test_engines) >= 20]
    corrupted = table.assign(Ps30=table["Ps30"].where(table["cycle"] < 50))
    differences = predict(history_run, corrupted)["rul"] - predict(history_run, table)["rul"]
    assert differences.mean() == pytest.approx(0, abs=1)


def test_missing_sensor_error(history_run, test_engines):
    with pytest.raises(InputError, match="lacks the sensor T50"):
        predict(history_run, test_engines.drop(columns="T50"))


def test_planning_options(history_run, test_engines):
    table = test_engines[test_engines["cycle"] <= 120]
    defaults = predict(history_run, table)
    assert predict(history_run, table, rul_cap=60)[["rul", "rul_high"]].max().max() <= 60.0001
    assert (predict(history_run, table, coverage=0.5)["rul_high"] < defaults["rul_high"]).all()
    assert predict(history_run, table, horizon=100)["p_fail"].mean() > defaults["p_fail"].mean()
    assert predict(history_run, table, failure_cost=50)["replace_in"].mean() < defaults["replace_in"].mean()
    assert (defaults["replace_in"] % 10 == 0).all()


def test_five_training_units(caplog):
    table = simulate_fleet("short_lives", 45)
    run, test_table = cmapss_jax.train(table[table["unit"] <= 5]), table[table["unit"] > 5]
    assert "coverage of at most 83%" in caplog.text
    errors = predict(run, test_table, all_cycles=True)["rul"].to_numpy() - compute_rul(test_table).to_numpy()
    assert np.sqrt(np.mean(errors**2)) < 11


def test_caelstm_capped_predictions(engines, test_engines):
    run = cmapss_jax.train(engines, model="caelstm", run_to_failure=True, epochs=3)
    predictions = predict(run, test_engines, all_cycles=True)
    assert np.sqrt(np.mean((predictions["rul"] - compute_rul(test_engines).clip(upper=125)) ** 2)) < 20
    assert predictions[["rul_low", "rul_high", "p_fail", "replace_in"]].isna().all().all()
    assert predictions.loc[predictions["at_cap"] == 1, "rul"].min() > 118


def test_caelstm_paper_preset():
    configs = [make_config("caelstm", "paper", subset, {}) for subset in ("FD001", "FD003", None)]
    actual = [(config.learning_rate, config.batch_size, config.dropout, config.epochs) for config in configs]
    assert actual == [(1e-3, 512, 0.4, 25), (1e-4, 32, 0.6, 25), (1e-3, 512, 0.4, 25)]


@pytest.mark.parametrize(
    ("unit_count", "options", "message"),
    [
        (9, {}, "--rul_column.*--failed_column.*--run_to_failure"),
        (4, {"run_to_failure": True}, "too few units"),
        (9, {"window": 5}, "history has no hyperparameter window"),
        (9, {"epochs": 0}, "--epochs=0 is out of range"),
        (9, {"preset": "paper"}, "has no paper preset"),
    ],
)
def test_training_input_errors(engines, unit_count, options, message):
    with pytest.raises(InputError, match=message):
        cmapss_jax.train(engines[engines["unit"] <= unit_count], **options)
