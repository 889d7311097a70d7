"""The default model and its features on fleets unlike C-MAPSS: flags, categories, thresholds and heavy censoring."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from support import compute_rul, load_fleet

import cmapss_jax
from cmapss_jax import InputError, evaluate, predict
from cmapss_jax.preprocess.scaling import fit_scaler
from cmapss_jax.rul.features import (
    DecayRates,
    compute_schedule_features,
    compute_trend_statistics,
    fit_feature_extractor,
)
from cmapss_jax.rul.lifetimes import has_fixed_length_records
from cmapss_jax.survival.targets import sample_survival_targets

SMALL_CONFIG = {"epochs": 6, "sampled_units": 1000, "trees": 32}
MEAN_LIFETIMES = {"Steel": 1500, "brass": 250}


def simulate_gearboxes(unit_count, seed):
    """Returns a mostly censored fleet and its true RUL. Hazard depends on material, and a flag precedes failure."""
    rng = np.random.default_rng(seed)
    tables = []
    for unit in range(unit_count):
        material = "brass" if unit % 4 == 0 else "Steel"
        lifetime, censoring_time = 25 + int(rng.exponential(MEAN_LIFETIMES[material])), rng.integers(40, 160)
        cycles = np.arange(1, min(lifetime, censoring_time) + 1)
        rul = lifetime - cycles
        sensors = {"chips": (rul <= rng.integers(4, 25)) * 1, "hum": rng.standard_normal(len(cycles))}
        tables.append(pd.DataFrame({"unit": unit, "cycle": cycles, **sensors, "material": material, "rul": rul}))
    table = pd.concat(tables, ignore_index=True)
    return table.drop(columns="rul").assign(failed=table["rul"] == 0), table["rul"]


def simulate_cracks(unit_count, seed, censoring_time=np.inf):
    """Returns a fleet in which each crack grows linearly, at its own rate, to failure at 30 mm."""
    rng = np.random.default_rng(seed)
    tables = []
    for unit in range(unit_count):
        lifetime = round(60 * rng.lognormal(0, 0.35))
        cycles = np.arange(1, min(lifetime, censoring_time) + 1)
        lengths = 20 + 10 * cycles / lifetime + rng.normal(0, 0.05, len(cycles))
        sensors = {"crack": lengths, "hum": rng.standard_normal(len(cycles))}
        tables.append(pd.DataFrame({"unit": unit, "cycle": cycles, **sensors, "failed": cycles == lifetime}))
    return pd.concat(tables, ignore_index=True)


def predict_all_rows(run, table, **options):
    return predict(run, table.drop(columns="failed"), all_cycles=True, **options)


def predict_with_coverage(run, table):
    predictions = predict_all_rows(run, table)
    return predictions.assign(is_covered=compute_rul(table).between(predictions["rul_low"], predictions["rul_high"]))


@pytest.fixture(scope="module")
def gearbox_run():
    table, _ = simulate_gearboxes(300, 0)
    assert table.groupby("unit")["failed"].max().mean() < 0.13
    return cmapss_jax.train(table, **SMALL_CONFIG)


@pytest.fixture(scope="module")
def crack_run():
    return cmapss_jax.train(simulate_cracks(30, 0), **SMALL_CONFIG)


def test_calibration_under_heavy_censoring(gearbox_run):
    table, rul = simulate_gearboxes(600, 1)
    predictions = predict_all_rows(gearbox_run, table, horizon=30, decision_interval=5)
    assert predictions["p_fail"].mean() == approx((rul <= 30).mean(), rel=0.25)
    is_flagged, is_replaced = table["chips"] == 1, predictions["replace_in"] == 0
    assert is_replaced[~is_flagged].mean() < 0.01
    assert is_replaced[is_flagged & (rul <= 5)].mean() > 0.95


def test_discrete_covariate_effects(gearbox_run):
    table, _ = simulate_gearboxes(200, 1)
    probabilities, is_flagged = predict_all_rows(gearbox_run, table, horizon=30)["p_fail"], table["chips"] == 1
    assert probabilities[is_flagged].mean() > 0.9
    by_material = probabilities[~is_flagged].groupby(table["material"]).mean()
    assert by_material["brass"] > 2 * by_material["Steel"]
    uppercase_table = table.assign(material=table["material"].str.upper())
    assert predict_all_rows(gearbox_run, uppercase_table, horizon=30)["p_fail"].equals(probabilities)


def test_evaluate_censored_units(gearbox_run):
    table, rul = simulate_gearboxes(600, 1)
    evaluation, scope = evaluate(gearbox_run, table, horizon=30), "failure_within_30"
    assert evaluation["scope"].unique()[:2].tolist() == ["units", scope]
    metrics = evaluation.set_index(["predictor", "scope", "metric"])["value"]
    assert metrics["history", "units", "scored"] == 600
    probabilities = predict_all_rows(gearbox_run, table, horizon=30)["p_fail"]
    assert metrics["history", scope, "brier"] == approx(((probabilities - (rul <= 30)) ** 2).mean(), rel=0.2)
    assert metrics["history", scope, "brier"] < 0.75 * metrics["age_only", scope, "brier"]
    assert metrics["history", scope, "concordance"] > 0.75


def test_already_failed_unit(crack_run):
    table = simulate_cracks(3, 1)
    predictions = predict(crack_run, table[(table["unit"] == 0) | (table["cycle"] <= 10)])
    assert predictions["failed"].tolist() == [1, 0, 0]
    assert predictions.loc[0, ["rul", "p_fail", "note"]].tolist() == [0, 1, "already failed"]


def test_threshold_crossing(crack_run):
    table = simulate_cracks(40, 1)
    predictions = predict_with_coverage(crack_run, table)
    assert (predictions["rul"] - compute_rul(table))[table["cycle"] >= 10].abs().mean() < 2.5
    assert predictions["is_covered"].mean() > 0.85
    extractor = crack_run.model.features
    assert extractor.input_encoder.series_names[extractor.failure_thresholds.series_indices[0]] == "crack"
    assert crack_run.model.held_out["error"] < 0.4 * crack_run.model.held_out["age_error"]


def test_short_lifetime_time_scales(crack_run):
    time_scales = crack_run.model.lifetimes.spans
    assert (time_scales.horizon, time_scales.decision_interval) == approx((9, 3), rel=0.15)
    table = simulate_cracks(20, 1, censoring_time=10).drop(columns="failed")
    assert (predict(crack_run, table)["replace_in"] > 0).all()


def test_attribution_finds_cause(crack_run, gearbox_run):
    table = simulate_cracks(10, 1)
    drivers = predict(crack_run, table[compute_rul(table) >= 5].drop(columns="failed"), explain=True)["drivers"]
    assert drivers.str.match(r"crack -\d").all() and not drivers.str.contains(r"hum -\d\d").any()
    table, rul = simulate_gearboxes(100, 1)
    failing_units = table[table["unit"].isin(table["unit"][rul == 0]) & (rul >= 3)].drop(columns="failed")
    assert predict(gearbox_run, failing_units, explain=True)["drivers"].str.match(r"chips -\d").all()


def test_distribution_matches_summary(crack_run):
    table = simulate_cracks(5, 1, censoring_time=20).drop(columns="failed")
    predictions = predict(crack_run, table, horizon=[10, 40])
    quantiles = cmapss_jax.quantiles(crack_run, table, [0.05, 0.95])
    np.testing.assert_allclose(quantiles, predictions[["rul_low", "rul_high"]])
    survival = cmapss_jax.survival_curves(crack_run, table, [10, 40])
    np.testing.assert_allclose(1 - survival, predictions[["p_fail_10", "p_fail_40"]], atol=1e-9)
    assert predictions["p_fail_40"].equals(predict(crack_run, table, horizon=40)["p_fail"])


def test_evaluate_external_predictions(crack_run):
    table = simulate_cracks(12, 1).assign(rul=compute_rul).drop(columns="failed").query("cycle <= 25")
    predictions = predict(crack_run, table)

    def compute_metrics(**source):
        evaluation = evaluate(data=table, rul_cap=30, **source).query("predictor in ['history', 'predictions']")
        return evaluation.set_index(["scope", "metric"])["value"].sort_index()

    actual = compute_metrics(predictions=predictions.sample(frac=1, random_state=0))
    expected = compute_metrics(run=crack_run)
    for metric in ("rmse", "coverage", "width"):
        assert actual["last_cycle_uncapped", metric] == approx(expected["last_cycle_uncapped", metric])
    errors = predictions["rul"].clip(upper=30).to_numpy() - table.groupby("unit")["rul"].last().clip(upper=30)
    assert actual["last_cycle_capped_30", "mae"] == approx(errors.abs().mean())
    for invalid_predictions, message in (
        (predictions.iloc[1:], "no forecast for the last cycle of unit 0"),
        (predictions.assign(rul=predictions["rul"].mask(predictions["unit"] == 3)), "row 4: a forecast is missing"),
        (predictions.assign(cycle=999), "no such row"),
    ):
        with pytest.raises(InputError, match=message):
            evaluate(data=table, predictions=invalid_predictions)


def test_coverage_beyond_max_age():
    run = cmapss_jax.train(simulate_cracks(80, 0, censoring_time=42), **SMALL_CONFIG)
    predictions = predict_with_coverage(run, simulate_cracks(40, 1))
    extrapolated = predictions[predictions["cycle"] > 42]
    assert extrapolated["is_covered"].mean() >= 0.8 and predictions["is_covered"].mean() >= 0.8
    assert extrapolated["note"].str.contains("older than any unit in training").all()


def test_constant_hazard_beyond_max_age():
    """Every unit is observed from one date, so later ages are unseen. The true hazard is 0.002 at all of them."""
    rng = np.random.default_rng(0)
    lifetimes = rng.geometric(0.002, 800)
    units = np.repeat(np.arange(800), np.minimum(lifetimes, 60))
    table = pd.DataFrame({"unit": units, "hum": rng.standard_normal(len(units))})
    table["cycle"] = table.groupby("unit").cumcount() + 1
    run = cmapss_jax.train(table.assign(failed=table["cycle"] == lifetimes[units]), model="trees", trees=32)
    old_units = pd.DataFrame({"unit": np.repeat(np.arange(20), 150), "cycle": np.tile(np.arange(1, 151), 20)})
    predictions = predict(run, old_units.assign(hum=rng.standard_normal(3000)), all_cycles=True, horizon=10)
    assert predictions.query("cycle > 60")["p_fail"].mean() == approx(1 - 0.998**10, rel=0.35)


def simulate_error_codes(unit_count, seed):
    """Returns memoryless lifetimes. A code precedes each failure by one step, and is false half the time."""
    rng = np.random.default_rng(seed)
    lifetimes = 1 + rng.geometric(0.007, unit_count)
    table = pd.DataFrame({"unit": np.repeat(np.arange(unit_count), lifetimes)})
    table["cycle"] = table.groupby("unit").cumcount() + 1
    table["rul"] = lifetimes[table["unit"]] - table["cycle"]
    table["code"] = 1 * ((table["rul"] == 1) | (rng.random(len(table)) < 0.007))
    return table.assign(hum=rng.standard_normal(len(table))).query("rul > 0")


def test_one_step_calibration():
    run = cmapss_jax.train(simulate_error_codes(150, 0), model="trees", trees=32)
    table = simulate_error_codes(100, 1)
    probabilities = predict(run, table.drop(columns="rul"), all_cycles=True, horizon=1)["p_fail"].to_numpy()
    assert probabilities[table["code"] == 1].mean() == approx(0.5, abs=0.1)
    assert probabilities[table["code"] == 0].mean() < 0.001
    assert run.model.held_out["step_brier"] == approx(0.5 * run.model.held_out["step_age_brier"], rel=0.2)
    assert "within one time step" in run.model.quality()[-1]


def test_no_record_length_leakage():
    table, test_table = simulate_cracks(60, 0), simulate_cracks(40, 1)
    last_rows = table[compute_rul(table) < 25]
    assert has_fixed_length_records(load_fleet(last_rows)) and not has_fixed_length_records(load_fleet(table))
    predictions = predict_with_coverage(cmapss_jax.train(last_rows, **SMALL_CONFIG), test_table)
    assert predictions["is_covered"].mean() >= 0.8
    assert predictions["note"][compute_rul(test_table) > 50].str.contains("extrapolation").mean() > 0.9


def test_uninformative_sensors_warning():
    run = cmapss_jax.train(simulate_cracks(60, 0).drop(columns="crack"), model="trees", trees=32)
    assert "sensors add nothing" in run.model.quality()[-1]


def test_forest_run_round_trip(tmp_path):
    run = cmapss_jax.train(simulate_cracks(30, 0), tmp_path / "run", model="trees", trees=32)
    table = simulate_cracks(5, 1, censoring_time=20)
    assert predict(tmp_path / "run", table).equals(predict(run, table))
    summary = " ".join(cmapss_jax.load_run(tmp_path / "run").model.quality())
    assert "Weibull baseline" in summary and "add nothing" not in summary


def test_linear_trend_with_gaps():
    fleet = load_fleet(simulate_cracks(1, 0))
    values = (3 + 0.5 * fleet.cycles)[:, None].astype(np.float32)
    values[5::3] = np.nan
    decay_rates = DecayRates(np.array([24.0, 6, 0]), np.array([0.3, 0.55, 1]), 3, 1.0)
    trends = compute_trend_statistics(fleet, values, decay_rates, np.array([20, 30]))
    np.testing.assert_allclose(trends.slopes, 0.5, rtol=1e-3)
    np.testing.assert_allclose((trends.levels + 0.5 * trends.lags)[..., 0].T, [[13.5, 18.5]] * 3, rtol=1e-4)
    np.testing.assert_allclose(trends.initial_levels, 4)


def test_schedule_features():
    fleet = load_fleet(simulate_cracks(2, 0))
    fleet, row_indices = fleet.take_rows(np.isin(fleet.cycles, [3, 5, 11])), np.array([2, 3, 4])
    expected = [[6, 4, 8], [np.nan, np.nan, 0], [2, 2, 2]]
    np.testing.assert_allclose(compute_schedule_features(fleet, row_indices, may_read_length=True), expected)
    assert np.isnan(compute_schedule_features(fleet, row_indices, may_read_length=False)[:, 1:]).all()


def test_features_are_causal():
    fleet = load_fleet(simulate_cracks(8, 0))
    scaler = fit_scaler(fleet)
    extractor, features = fit_feature_extractor(scaler, scaler.apply(fleet), sample_survival_targets(fleet, 10_000))
    mask = (fleet.unit_index == 3) & (fleet.time_index < 12)
    actual = extractor.compute_features(scaler, scaler.apply(fleet.take_rows(mask)), np.arange(12))
    np.testing.assert_allclose(actual, features[mask], atol=1e-5)
