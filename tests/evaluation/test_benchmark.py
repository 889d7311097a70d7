import dataclasses
import io
import logging
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import compute_rul, start_python, wait_for_process

import cmapss_jax
from cmapss_jax import InputError
from cmapss_jax.cli.main import dispatch
from cmapss_jax.evaluation import trials
from cmapss_jax.models.registry import model_class

MODEL_SOURCE = """
import dataclasses

import numpy as np

import cmapss_jax


@dataclasses.dataclass(frozen=True)
class ConstantConfig(cmapss_jax.Settings):
    rul: float = 50.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Constant(cmapss_jax.LifeModel):
    Config = ConstantConfig
    config: ConstantConfig
    seed: int

    @classmethod
    def preprocess(cls, fleet, config):
        if config.rul < 0:
            raise cmapss_jax.InputError("rul must be non-negative.")
        return fleet

    @classmethod
    def calibrate(cls, fleet, config, trained, seed):
        scaler, lifetimes = cmapss_jax.fit_scaler(fleet), cmapss_jax.fit_weibull(fleet)
        return cls(config=config, scaler=scaler, lifetimes=lifetimes, seed=seed)

    def estimate(self, readings, rows):
        assert not self.scaler.sampling.find_training_units(readings.fleet, self.scaler.names).any()
        return cmapss_jax.Forecast(np.full((len(rows), 1), self.config.rul + self.seed))
"""
MODEL = "constant.py:Constant"


@pytest.fixture(autouse=True)
def model_directory(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    Path("constant.py").write_text(MODEL_SOURCE)
    caplog.set_level(logging.INFO, "cmapss_jax")
    yield
    sys.modules.pop("constant", None)


@pytest.fixture(scope="module")
def records(engines):
    return engines[engines["unit"] <= 12].assign(failed=lambda table: compute_rul(table) == 0)


def run_benchmark(data, models=MODEL, **options):
    return cmapss_jax.benchmark(data, models, **{"seeds": [0], "folds": 2, "workers": 1, "cache": "cache"} | options)


def get_metric(table, metric, column="mean"):
    return table.loc[table["metric"] == metric, column].tolist()


def test_cross_validated_paired_metrics(records):
    table = run_benchmark(records, seeds=[0, 2], vary={"rul": [20, 90]})
    targets = compute_rul(records).to_numpy()
    predictions = np.add.outer([20, 90], [0, 2])
    rmse = np.sqrt(np.mean((predictions[..., None] - np.minimum(targets, 125)) ** 2, axis=-1))
    assert get_metric(table, "rmse", "settings") == ["rul=20", "rul=90"]
    assert get_metric(table, "rmse", "units") == [12, 12]
    assert get_metric(table, "rmse") == pytest.approx(rmse.mean(axis=1))
    assert get_metric(table, "rmse", "std") == pytest.approx(rmse.std(axis=1, ddof=1))
    lower, difference, upper = (get_metric(table, "rmse", f"difference{suffix}")[1] for suffix in ("_low", "", "_high"))
    assert lower < difference < upper < 0 and difference == pytest.approx(rmse[1].mean() - rmse[0].mean())
    assert get_metric(table, "brier") == pytest.approx([np.mean(targets > 30), np.mean(targets <= 30)])


def test_per_seed_rows(records):
    table = run_benchmark(records, seeds=[7, 0], metrics="mae", per_seed=True, out="seeds.csv")
    targets = compute_rul(records).clip(upper=125)
    assert table["seed"].tolist() == [7, 0]
    assert table["value"].tolist() == pytest.approx([(targets - rul).abs().mean() for rul in (57, 50)])
    for name in ("seeds.csv", "table.md", "table.md", "table.tex", "table.tex"):  # each may replace its own output
        summary = run_benchmark(records, seeds=[7, 0], out=name)
    assert f"{get_metric(summary, 'mae')[0]:.2f} ± {table['value'].std():.2f}" in Path("table.md").read_text("utf-8")
    with pytest.raises(InputError, match="no metric rsme"):
        run_benchmark(records, seeds=[0], metrics="rsme")
    with pytest.raises(InputError, match="Remove --per_seed"):
        run_benchmark(records, per_seed=True, out="table.tex")


def test_brier_unbiased_under_censoring(engines):
    uncensored = engines[engines["unit"] <= 60].assign(failed=lambda table: compute_rul(table) == 0)
    censoring_ages = np.random.default_rng(0).uniform(60, 300, 61)  # independent of the units' health
    censored = uncensored[uncensored["cycle"] <= censoring_ages[uncensored["unit"]]]
    table = run_benchmark(censored)
    assert table["metric"].tolist() == ["brier", "rmse", "mae"] and get_metric(table, "brier", "units") == [60]
    true_fraction = (compute_rul(uncensored)[censored.index] <= 30).mean()
    complete_case_fraction = (compute_rul(censored)[censored.groupby("unit")["failed"].transform("any")] <= 30).mean()
    assert get_metric(table, "brier")[0] == pytest.approx(true_fraction, abs=0.015)
    assert complete_case_fraction > true_fraction + 0.05


def test_cmapss_split_matches_evaluate(cmapss_directory):
    table = run_benchmark("fd001", judge="test")
    run = cmapss_jax.train("FD001", model=MODEL)
    expected = cmapss_jax.evaluate(run).set_index(["predictor", "scope", "metric"])["value"][run.recipe.model]
    assert get_metric(table, "rmse", "units") == [100]
    for metric in ("rmse", "mae", "score"):
        assert get_metric(table, metric) == pytest.approx([expected["last_cycle_capped_125", metric]])
    assert get_metric(table, "rmse_uncapped") == pytest.approx([expected["last_cycle_uncapped", "rmse"]])


def test_reference_per_model_kind(engines):
    table = run_benchmark(engines[engines["unit"] <= 24], [MODEL, "pca"], run_to_failure=True)
    assert set(table["reference"]) == {""}
    assert get_metric(table, "auroc")[0] > 0.9 and 30 < get_metric(table, "lead")[0] <= 125
    assert get_metric(table, "own_miss_rate") == [0]


def test_intervals_independent_of_fingerprint(records, monkeypatch):
    expected = run_benchmark(records, seeds=[0, 1, 2])
    assert (expected["std"] > 0).any()
    monkeypatch.setattr(trials, "compute_code_fingerprint", lambda model: "edited")
    pd.testing.assert_frame_equal(run_benchmark(records, seeds=[0, 1, 2]), expected)


def test_cache_invalidation(records, caplog):
    def list_trained_seeds(data=records, **options):
        caplog.clear()
        run_benchmark(data, **options)
        return [message.rpartition("seeds ")[2] for message in caplog.messages if "Finished" in message]

    assert list_trained_seeds() == ["0", "0"]
    assert list_trained_seeds() == list_trained_seeds(rul=50.0) == list_trained_seeds(judge="validation") == []
    next(Path("cache").iterdir()).write_text("{")
    assert sorted(list_trained_seeds(seeds=[0, 1])) == ["0,1", "1"]
    assert len(list_trained_seeds(records.assign(T24=records["T24"] + 1))) == 2
    Path("constant.py").write_text(MODEL_SOURCE + "# edited\n")
    assert len(list_trained_seeds()) == 2


@pytest.mark.parametrize(
    ("relative_path", "is_source"),
    [("sizes.py", True), ("src/layers/sizes.py", True), (".venv/sizes.py", False), ("results.csv", False)],
)
def test_fingerprint_covers_source_tree(relative_path, is_source):
    path, fingerprints = Path(relative_path), []
    path.parent.mkdir(parents=True, exist_ok=True)
    for width in (1, 2):
        path.write_text(f"WIDTH = {width}")
        fingerprints.append(trials.compute_code_fingerprint(model_class(MODEL)))
    assert (fingerprints[0] != fingerprints[1]) == is_source


def test_stale_import_fingerprint():
    stale_class = model_class(MODEL)
    trials.compute_code_fingerprint(stale_class)
    Path("constant.py").write_text(MODEL_SOURCE + "# edited\n")
    stale_fingerprint = trials.compute_code_fingerprint(stale_class)
    del sys.modules[stale_class.__module__]
    assert trials.compute_code_fingerprint(model_class(MODEL)) != stale_fingerprint


def test_local_class_never_cached():
    local_class = dataclasses.make_dataclass("Local", [], bases=(model_class(MODEL),), frozen=True)
    assert trials.compute_code_fingerprint(local_class) != trials.compute_code_fingerprint(local_class)


def test_failed_trial_keeps_others(records):
    with pytest.raises(InputError, match="failed: 2.*rul=-1.*rul must be non-negative"):
        run_benchmark(records, vary="rul=-1,50", out="table.csv")
    assert set(pd.read_csv("table.csv")["settings"]) == {"rul=50.0"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vary": "width=1,2"}, "None of these models has a hyperparameter width"),
        ({"vary": "rul"}, "as in --vary=window=20,30"),
        ({"models": "cnn", "vary": "window=0"}, "--window=0 is out of range"),
        ({"seeds": "0,x"}, "--seed=x is out of range"),
        ({"judge": "test"}, "no test units"),
        ({"folds": 13}, "too few for --folds=13"),
        ({"hosts": 2, "host": 2}, "--host=2 is out of range.* 0 to 1"),
        ({"out": "unrelated.csv"}, "--overwrite"),
    ],
)
def test_invalid_benchmark_options(records, options, message):
    Path("unrelated.csv").write_text("name,price\nbolt,2\n")
    with pytest.raises(InputError, match=message):
        run_benchmark(records, **options)


def test_multi_host_matches_single(records, capfd):
    records.to_csv("fleet.csv", index=False)
    flags = ["benchmark", "--data=fleet.csv", f"--models={MODEL}", "--seeds=0,1", "--folds=2", "--vary=rul=20,90"]
    first_host = start_python("-m", "cmapss_jax", *flags, "--cache=shared", "--hosts=2", "--host=0", "--workers=2")
    exit_code, _, stderr = wait_for_process(first_host)
    assert exit_code == 0 and stderr.count("Finished") == 2 and "lacks 4 of 4" in stderr, stderr

    dispatch([*flags, "--cache=shared", "--hosts=2", "--host=1", "--workers=1"])
    multi_host_table = pd.read_csv(io.StringIO(capfd.readouterr().out))
    dispatch([*flags, "--cache=single", "--workers=1", "--out=single.csv"])
    assert "fleet.csv: rmse" in capfd.readouterr().out
    assert set(multi_host_table["seeds"]) == {2}
    pd.testing.assert_frame_equal(multi_host_table, pd.read_csv("single.csv"))
