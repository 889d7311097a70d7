"""Predictions, notes and urgency under sentinel values, sensor bias, unseen fault modes and stale readings."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import compute_rul

import cmapss_jax
from cmapss_jax import InputError, most_urgent_first, predict
from cmapss_jax.rul.forecast import LEVELS, NORMAL_SCORES, Forecast, add_log_normal_noise, condition_on_survival

NUMERIC_COLUMNS = ["rul", "rul_low", "rul_high", "p_fail", "replace_in"]
OUT_OF_DISTRIBUTION_NOTE = "unlike the training data"


def get_final_rul(table):
    return 1 + 2 * table["unit"]


@pytest.fixture(scope="module")
def censored_table(test_engines):
    """60 engines with a final RUL of 3 to 121 cycles, increasing with the unit id."""
    return test_engines[compute_rul(test_engines) >= get_final_rul(test_engines)].reset_index(drop=True)


@pytest.fixture(scope="module")
def clean_predictions(history_run, censored_table):
    return predict(history_run, censored_table)


def get_sensor_names(table):
    return list(table.loc[:, "T2":"W32"])


def compute_coverage(predictions):
    return get_final_rul(predictions).between(predictions["rul_low"], predictions["rul_high"]).mean()


def compute_mean_width(predictions):
    return (predictions["rul_high"] - predictions["rul_low"]).mean()


def get_urgency_rank(predictions, unit):
    return most_urgent_first(predictions)["unit"].tolist().index(unit)


def test_log_normal_noise_moments():
    quantiles = 100 * np.exp(0.3 * NORMAL_SCORES[None]) - 10
    expected = 100 * np.exp(0.5 * NORMAL_SCORES[None] + (0.3**2 - 0.5**2) / 2) - 10
    np.testing.assert_allclose(add_log_normal_noise(quantiles, np.array([0.4]), log_offset=10), expected, rtol=5e-3)


def test_condition_on_survival():
    quantiles = condition_on_survival(Forecast(50 + 10 * NORMAL_SCORES[None].repeat(2, axis=0)), np.array([5.0, 55.0]))
    np.testing.assert_allclose(quantiles[0], 45 + 10 * NORMAL_SCORES, atol=1e-6)
    np.testing.assert_allclose(quantiles[1, 8:-8], stats.truncnorm(0.5, np.inf, -5, 10).ppf(LEVELS[8:-8]), atol=0.3)
    assert condition_on_survival(Forecast(np.array([[8.0], [8.0]])), np.array([3.0, 9.0])).tolist() == [[5], [0]]


def test_clean_units_not_flagged(clean_predictions):
    assert not clean_predictions["note"].str.contains(f"{OUT_OF_DISTRIBUTION_NOTE}|no new readings").any()


@pytest.mark.parametrize("sensor", ["T30", "T50", "Nf", "Nc", "Ps30"])
@pytest.mark.parametrize("factor", [0.99, 1.01])
def test_step_bias_robustness(history_run, censored_table, clean_predictions, sensor, factor):
    biased = censored_table[sensor] * np.where(compute_rul(censored_table) < 20, factor, 1)
    predictions = predict(history_run, censored_table.assign(**{sensor: biased}))
    assert predictions["note"].str.contains(f"{OUT_OF_DISTRIBUTION_NOTE}: .*{sensor}").mean() > 0.9
    assert compute_coverage(predictions) >= 0.8
    assert (predictions["replace_in"] > get_final_rul(predictions)).mean() <= 0.05
    assert compute_mean_width(predictions) > compute_mean_width(clean_predictions)


def test_unseen_fault_mode_coverage(engines, censored_table):
    phi = engines.groupby("unit")["phi"]
    single_fault_table = engines[phi.transform("last") < phi.transform("first")]
    predictions = predict(cmapss_jax.train(single_fault_table, model="wear", run_to_failure=True), censored_table)
    assert predictions["rul"].notna().all() and compute_coverage(predictions) >= 0.8
    assert 0.2 < predictions["note"].str.startswith(OUT_OF_DISTRIBUTION_NOTE).mean() < 0.6


@pytest.mark.parametrize("row_count", [4, 15])
@pytest.mark.parametrize("fault", ["single bias", "amplified drift", "missing", "stuck", "sentinel"])
def test_data_faults_preserve_urgency(history_run, censored_table, clean_predictions, fault, row_count):
    sensor_names = get_sensor_names(censored_table)
    table = censored_table.astype(dict.fromkeys(sensor_names, float))
    mask = (table["unit"] == 2) & (compute_rul(table) < row_count)
    if fault == "single bias":
        table.loc[mask, "T50"] += 90
    elif fault == "amplified drift":
        unit_means = table.loc[table["unit"] == 2, sensor_names].mean()
        table.loc[mask, sensor_names] += 20 * (table.loc[mask, sensor_names] - unit_means)
    else:
        last_valid = table.loc[mask.idxmax() - 1, sensor_names].to_numpy()
        table.loc[mask, sensor_names] = {"missing": np.nan, "sentinel": -999, "stuck": last_valid}[fault]
    predictions = predict(history_run, table)
    assert predictions["replace_in"][1] == 0
    assert get_urgency_rank(predictions, 2) <= max(get_urgency_rank(clean_predictions, 2), 1)
    pd.testing.assert_frame_equal(predictions.drop(index=1), clean_predictions.drop(index=1))


@pytest.mark.parametrize("value", [-999, 0, 65535])
def test_inference_sentinels_equal_missing(history_run, censored_table, caplog, value):
    sensors = censored_table[get_sensor_names(censored_table)].astype(float)
    mask = np.random.default_rng(0).random(sensors.shape) < 0.1
    mask[::3] = False  # a third consecutive 0 or 65535 is a reading
    actual = predict(history_run, censored_table.assign(**sensors.mask(mask, value)))
    assert f"sentinel values ({value})" in caplog.text
    expected = predict(history_run, censored_table.assign(**sensors.mask(mask)))
    pd.testing.assert_frame_equal(actual[NUMERIC_COLUMNS], expected[NUMERIC_COLUMNS])


def test_training_sentinels_equal_missing(engines, censored_table, caplog):
    caplog.set_level("INFO", "cmapss_jax")
    table = engines[engines["unit"] <= 20]
    sensors = table[get_sensor_names(table)].astype(float)
    cell_mask = np.random.default_rng(0).random(sensors.shape) < 0.03
    row_mask = ((table["unit"] <= 5) & table["cycle"].between(10, 14)).to_numpy()[:, None] | np.zeros_like(cell_mask)

    def fit_predict(sensors):
        return predict(cmapss_jax.train(table.assign(**sensors), model="wear", run_to_failure=True), censored_table)

    actual = fit_predict(sensors.mask(cell_mask, -999).mask(row_mask, 0))
    assert "sentinel values (-999, 0)" in caplog.text
    assert "unselected sensors: T2, P2, farB" in caplog.text
    pd.testing.assert_frame_equal(actual, fit_predict(sensors.mask(cell_mask | row_mask)))


def test_weibull_fallback_without_readings(history_run, censored_table):
    table = censored_table[(censored_table["unit"] <= 2) & (censored_table["cycle"] <= 20)].copy()
    table[get_sensor_names(table)] = table[get_sensor_names(table)].where(table["unit"] == 1)
    row = predict(history_run, table).iloc[1]
    assert row["rul"] == pytest.approx(history_run.model.lifetimes.predict_distribution(np.array([20.0])).mean()[0])
    assert row["note"].startswith("no new readings of")


def test_out_of_distribution_rejection(history_run, censored_table):
    sensor_names = get_sensor_names(censored_table)
    table = censored_table[censored_table["unit"] <= 5].astype(dict.fromkeys(sensor_names, float))
    table.loc[table["unit"] == 3, "T50"] /= 1.8
    table.loc[table["unit"] == 4, sensor_names] *= 1.3
    predictions = predict(history_run, table)
    assert predictions["rul"].isna().tolist() == [False, False, False, True, False]
    assert predictions["note"].tolist() == ["", "", f"{OUT_OF_DISTRIBUTION_NOTE}: T50", OUT_OF_DISTRIBUTION_NOTE, ""]
    assert get_urgency_rank(predictions, 4) == 0
    with pytest.raises(InputError, match="the readings of .* are unlike the training data. Check"):
        predict(history_run, table[table["unit"] == 4])
    with pytest.raises(InputError, match="the operating settings are unlike"):
        predict(history_run, cmapss_jax.simulate(3, seed=3, regimes=6))


def test_urgency_sort_order():
    expected = pd.DataFrame(
        [
            [0, np.nan, np.nan, np.nan, 0, 1.0, OUT_OF_DISTRIBUTION_NOTE, 0.1],
            [0, 0, 1, 12, 0, 1.0, "", 0.1],
            [0, 0, 5, 8, 0, 1.0, "", 0.1],
            [0, 10, 2, 20, 1, 0.01, "no new readings of T24", 0.5],
            [0, 10, 2, 20, 1, 0.01, "", 9.0],
            [0, 10, 2, 20, 1, 0.01, "", 3.0],
            [0, 10, 2, 20, 0, 0.2, "", 0.1],
            [0, 10, 2, 20, 0, 0.5, "", 0.4],
            [1, np.nan, 0, 0, 1, 0.01, "already failed", 20.0],
        ],
        columns=["failed", "replace_in", "rul_low", "rul", "alarm", "p_value", "note", "score"],
    )
    pd.testing.assert_frame_equal(most_urgent_first(expected.sample(frac=1, random_state=0)), expected)
    assert most_urgent_first(expected.iloc[7:2:-1, 4:]).index.tolist() == [3, 4, 5, 6, 7]
