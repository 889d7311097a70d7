import numpy as np
import pandas as pd
import pytest
from renewal_models import make_model, make_uniform_predictions
from support import compute_rul, read_saved_input

import cmapss_jax
from cmapss_jax.api.distributions import make_workload_table
from cmapss_jax.configs.evaluation import PlanningConfig
from cmapss_jax.rul.forecast import Forecast

PLANNING = PlanningConfig(horizon=30, decision_interval=10)


def test_failed_or_withheld_excluded():
    table, forecast = make_uniform_predictions(120, 42)
    table.loc[0, "failed"] = True
    table.loc[1, "rul"] = np.nan
    periods = make_workload_table(make_model(), table, forecast, PLANNING, period_count=5)
    np.testing.assert_allclose(periods["failures"], [10, 10, 10, 10, 0], atol=0.01)
    np.testing.assert_allclose(periods["total_failures"], [10, 20, 30, 40, 40], atol=0.01)
    # None is planned, so each fails first, and new units outlast the periods.
    np.testing.assert_allclose(periods["replacements"], periods["failures"], atol=0.3)
    assert list(periods["end"]) == [30, 60, 90, 120, 150] and not periods["planned"].any()


def test_few_lives_widen_intervals():
    widths = []
    for training_count in (10, 1000):
        periods = make_workload_table(make_model(training_count), *make_uniform_predictions(120, 500), PLANNING)
        widths.append(periods["failures_high"][1] - periods["failures_low"][1])
    assert widths[0] > 3 * widths[1]


def test_postponed_replacement_counts():
    table, forecast = make_uniform_predictions(180, 50, replace_in=np.repeat([0, 40], [10, 40]))
    periods = make_workload_table(make_model(), table, forecast, PLANNING)
    assert list(periods["planned"]) == [10, 40, 0, 0, 0, 0]
    assert periods["replacements"][0] == pytest.approx(10 + 40 * 30 / 180, abs=0.2)
    # A unit is replaced by cycle 60 if its RUL is below 40 + (70 - 40) / postponement_fraction.
    probabilities = np.minimum((40 + 30 / np.arange(0.0005, 1, 0.001)) / 180, 1)
    assert periods["total_replacements"][1] == pytest.approx(10 + 40 * probabilities.mean(), abs=0.6)
    assert periods["replacements"].sum() == pytest.approx(50, abs=0.01)


@pytest.mark.parametrize(("until", "end"), [("2024-05-15", 75), ("2024-04", 60), (pd.Timestamp("2024-03-02"), 1)])
def test_last_period_ends_at_until(until, end):
    table, forecast = make_uniform_predictions(120, 12, as_of=pd.Timestamp("2024-03-01"))
    periods = make_workload_table(make_model(), table, forecast, PLANNING, until=until)
    assert list(periods["end"]) == [*range(30, end, 30), end]
    assert periods["total_failures"].iloc[-1] == pytest.approx(end / 10, abs=0.01)


def test_dated_period_origin():
    table, forecast = make_uniform_predictions(120, 3, as_of=pd.Timestamp("2024-03-01"), replace_in=[50, 50, 50])
    periods = make_workload_table(make_model(), table, forecast, PLANNING, period_count=2)
    assert list(periods["end_date"]) == list(pd.to_datetime(["2024-03-31", "2024-04-30"]))


def test_point_model_rul_cap():
    table = pd.DataFrame({"rul": [10, 45, 50, 88], "at_cap": [0, 0, 0, 1], "failed": False})
    periods = make_workload_table(make_model(rul_cap=90), table, Forecast(table[["rul"]].to_numpy()), PLANNING, 4)
    np.testing.assert_array_equal(periods["failures"], [1, 2, 0, np.nan])


def test_first_period_matches_predict(load_saved_run):
    run, data = load_saved_run("history"), read_saved_input()
    periods = cmapss_jax.workload(run, data, horizon=150, periods=2)
    predictions = cmapss_jax.predict(run, data, horizon=150)
    assert periods["failures"][0] == pytest.approx(predictions["p_fail"].sum(), rel=1e-5)
    assert periods["planned"][0] == (predictions["replace_in"] <= 150).sum()


def test_invalid_workload_arguments(load_saved_run):
    with pytest.raises(cmapss_jax.InputError, match="train a RUL model"):
        cmapss_jax.workload(load_saved_run("fisher"), read_saved_input())
    with pytest.raises(cmapss_jax.InputError, match="periods"):
        cmapss_jax.workload(load_saved_run("history"), read_saved_input(), periods=0)


def test_held_out_interval_coverage(history_run, test_engines):
    rul, durations = compute_rul(test_engines), test_engines.groupby("unit")["cycle"].max()
    is_covered = []
    for seed in range(5):
        ages = np.ceil(np.random.default_rng(seed).uniform(0, durations - 1))
        censored = test_engines[test_engines["cycle"] <= ages[test_engines["unit"] - 1]]
        periods = cmapss_jax.workload(history_run, censored)
        final_rul = rul[censored.index].groupby(censored["unit"]).min()
        failure_counts, _ = np.histogram(final_rul, np.r_[0, periods["end"] + 0.5])
        is_covered += list((periods["failures_low"] <= failure_counts) & (failure_counts <= periods["failures_high"]))
        assert (periods["failures_high"] - periods["failures_low"]).max() < 20
    assert np.mean(is_covered) >= 0.8
