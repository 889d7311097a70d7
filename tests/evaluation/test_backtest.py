import numpy as np
import pandas as pd
import pytest

import cmapss_jax
from cmapss_jax.cli.main import dispatch
from cmapss_jax.configs.evaluation import BacktestConfig, PlanningConfig
from cmapss_jax.configs.rul import TreesConfig
from cmapss_jax.data.load import Source
from cmapss_jax.evaluation.backtest import AdviceSpec, run_backtest, summarize_backtest
from cmapss_jax.reporting.backtest_page import write_backtest_page
from cmapss_jax.rul.survival_forest import SurvivalForestModel

DATES = pd.date_range("2024-01-01", periods=240)
START = DATES[120]


@pytest.fixture(scope="module")
def tables():
    """Twelve machines whose vibration jumps up to three days before a failure. One life in four is replaced early."""
    rng, readings, events = np.random.default_rng(0), [], []
    for unit in range(12):
        end_indices = np.cumsum(rng.integers(10, 60, 30))
        end_indices = end_indices[end_indices < len(DATES) - 1]
        is_failure = rng.random(len(end_indices)) < 0.75
        vibration = rng.normal(1, 0.1, len(DATES))
        vibration[end_indices[is_failure, None] - np.arange(4)] += 1
        readings.append(pd.DataFrame({"unit": unit, "date": DATES, "vibration": vibration}))
        events.append(pd.DataFrame({"unit": unit, "date": DATES[end_indices], "is_failure": is_failure}))
    events = pd.concat(events)
    is_failure = events.pop("is_failure")
    return {"data": pd.concat(readings), "failures": events[is_failure], "replacements": events[~is_failure]}


def run_dated_backtest(tables):
    spec = AdviceSpec(SurvivalForestModel, TreesConfig(trees=16), 0, PlanningConfig(decision_interval=1))
    return run_backtest(Source(**tables), spec, BacktestConfig(str(START.date()), 70, workers=1))


@pytest.fixture(scope="module")
def result(tables):
    return run_dated_backtest(tables)


def test_recorded_cost_matches_tables(tables, result):
    table = summarize_backtest(result).set_index("policy")
    failure_count, replacement_count = ((tables[name]["date"] > START).sum() for name in ("failures", "replacements"))
    recorded = table.loc["recorded"]
    assert (recorded["failure_count"], recorded["replacement_count"]) == (failure_count, replacement_count)
    assert recorded["cost_rate"] == pytest.approx((5 * failure_count + replacement_count) / (12 * 119))
    assert table.index.tolist() == ["recorded", "run_to_failure", "fixed_age", "model"]
    assert table.eval("cost_rate_low < cost_rate < cost_rate_high").all()
    assert table.loc["run_to_failure", "failure_count"] > failure_count
    assert table.loc["model", "cost_rate_high"] < table["cost_rate_low"].drop("model").min()


@pytest.mark.parametrize("day_index", [150, 205])
def test_decisions_ignore_later_records(tables, result, day_index):
    date, changed = DATES[day_index], {name: table.copy() for name, table in tables.items()}
    readings = changed["data"]
    readings.loc[readings["date"] > date, "vibration"] *= 3
    changed["data"] = readings[(readings["date"] <= date) | (readings["unit"] % 3 > 0)]
    changed["failures"] = changed["failures"].query("date <= @date or unit % 3 == 1")
    changed["replacements"] = changed["replacements"].query("date <= @date")

    def select_advice(backtest):
        advice = backtest.advice.assign(date=backtest.advice["origin"] + pd.to_timedelta(backtest.advice["age"], "D"))
        return advice.set_index(["date", "machine"])[["model", "fixed_age", "training_date"]].sort_index()

    expected, actual = select_advice(result), select_advice(run_dated_backtest(changed))
    assert len(expected.loc[:date]) == 12 * (day_index - 119) and (expected.loc[:date, "model"] == 0).any()
    pd.testing.assert_frame_equal(actual.loc[:date], expected.loc[:date])
    assert (actual.loc[date:, "model"] == 0).mean() > 2 * (expected.loc[date:, "model"] == 0).mean()


def test_retraining_dates(result):
    assert result.advice["training_date"].drop_duplicates().sort_values().tolist() == [START, DATES[190]]


def test_forecast_failures_track_observed(result):
    assert result.advice["p_fail"].sum() == pytest.approx(result.outcomes["recorded"].has_failed.sum(), rel=0.3)


def test_page_states_results(result, tmp_path):
    table = summarize_backtest(result)
    html = write_backtest_page([result], [table], tmp_path / "backtest.html").read_text()
    assert f"{table['saving'].iloc[-1]:.0%} less than the recorded practice" in html
    assert "What a replay cannot know" in html and html.count("<figure") == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start": "2024-01-05"}, "Too few failures precede --start=2024-01-05: 0.*Choose a --start from 2024-0"),
        ({"start": "2025-01-01"}, "No records follow"),
        ({"start": "soon"}, "not a date"),
        ({}, "needs --start"),
        ({"start": START, "retrain_interval": 0.1}, "more than 200 trainings"),
        ({"start": START, "model": "caelstm"}, "fits no replacement policy"),
    ],
)
def test_invalid_options(tables, options, message):
    with pytest.raises(cmapss_jax.InputError, match=message):
        cmapss_jax.backtest(**tables, **options)


def test_undated_records_use_folds(engines, tmp_path):
    records = engines.loc[(engines["unit"] <= 16) & (engines["cycle"] % 5 == 0), ["unit", "cycle", "T50", "Ps30"]]
    records.to_csv(tmp_path / "fleet.csv", index=False)
    arguments = ["backtest", f"--data={tmp_path / 'fleet.csv'}", "--run_to_failure", "--model=trees", "--workers=1"]
    with pytest.raises(cmapss_jax.InputError, match="require dates"):
        dispatch([*arguments, "--start=2024-01-01"])
    dispatch([*arguments, f"--out={tmp_path / 'costs.csv'}"])
    rates = pd.read_csv(tmp_path / "costs.csv", index_col="policy")["cost_rate"]
    assert (
        rates["recorded"] == rates["run_to_failure"] == pytest.approx(5 / records.groupby("unit")["cycle"].max().mean())
    )
    assert rates["model"] < rates["fixed_age"] < rates["recorded"]
