"""Tests of user-defined models."""

import dataclasses
import io
import sys
from collections.abc import Callable

import pandas as pd
import pytest
from support import start_python, wait_for_process

import cmapss_jax
from cmapss_jax import InputError
from cmapss_jax.cli.main import dispatch
from cmapss_jax.models.registry import get_model_name, model_class, resolve_run_class

BATCH_NORM_SOURCE = """
import dataclasses

import flax.linen as nn

from cmapss_jax import WindowConfig, WindowModel, setting


@dataclasses.dataclass(frozen=True)
class Config(WindowConfig):
    layers: tuple[int, ...] = setting((8,), "Width of each hidden layer.", 1, 64)


class Network(nn.Module):
    layers: tuple[int, ...]

    @nn.compact
    def __call__(self, windows, training):
        hidden = windows.mean(axis=0)
        for width in self.layers:
            hidden = nn.relu(nn.BatchNorm(use_running_average=not training)(nn.Dense(width)(hidden)))
        return nn.Dense(1)(hidden)[:, 0], 0.0


class Normed(WindowModel):
    Config = Config

    @classmethod
    def network(cls, config):
        return Network(config.layers)
"""

COUNTDOWN_SOURCE = """
import dataclasses

import numpy as np

from cmapss_jax import Forecast, LifeModel, fit_scaler, fit_weibull


@dataclasses.dataclass(frozen=True, kw_only=True)
class Countdown(LifeModel):
    mean_life: float

    @classmethod
    def preprocess(cls, fleet, config):
        return fleet

    @classmethod
    def calibrate(cls, fleet, config, trained, seed):
        mean_life = fleet.durations.mean()
        return cls(config=config, scaler=fit_scaler(fleet), lifetimes=fit_weibull(fleet), mean_life=mean_life)

    def estimate(self, readings, rows):
        return Forecast(np.maximum(self.mean_life - readings.fleet.cycles[rows, None], 0))
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch, engines):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "normed.py").write_text(BATCH_NORM_SOURCE)
    (tmp_path / "countdown.py").write_text(COUNTDOWN_SOURCE)
    engines[engines["unit"] <= 8].to_csv("fleet.csv", index=False)
    yield
    for module in ("normed", "countdown", "on_device"):
        sys.modules.pop(module, None)


def test_batch_norm_subprocess_roundtrip():
    flags = ["--data=fleet.csv", "--model=normed:Normed"]
    dispatch(["train", *flags, "--out=run", "--run_to_failure", "--epochs=3", "--window=5", "--layers=6,4"])
    run = cmapss_jax.load_run("run", "normed:Normed")
    assert run.model.config.layers == (6, 4)
    assert abs(run.model.params["batch_stats"]["BatchNorm_0"]["mean"]).max() > 0.01
    # -P omits the working directory from `sys.path`, as the `cmapss` script does.
    process = start_python("-P", "-m", "cmapss_jax", "predict", "--run=run", "--all_cycles", *flags)
    exit_code, stdout, stderr = wait_for_process(process)
    assert exit_code == 0, stderr
    expected = cmapss_jax.predict(run, "fleet.csv", all_cycles=True)["rul"]
    assert expected.std() > 10
    assert pd.read_csv(io.StringIO(stdout))["rul"].tolist() == pytest.approx(expected.tolist(), abs=1e-3)


def test_config_fields_become_flags(capsys):
    dispatch(["train", "--model=normed.py:Normed", "--help"])
    assert "--layers\n      Width of each hidden layer. Default: (8,)." in capsys.readouterr().out
    with pytest.raises(InputError, match="--layers=.* from 1 to 64"):
        dispatch(["train", "--model=normed:Normed", "--data=fleet.csv", "--out=run", "--layers=4,100"])


def test_run_cannot_trigger_import(tmp_path, monkeypatch):
    cmapss_jax.train("fleet.csv", "run", model=model_class("countdown:Countdown"), run_to_failure=True)
    del sys.modules["countdown"]
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match="give --model=countdown:Countdown"):
        cmapss_jax.load_run("run")
    with pytest.raises(InputError, match="holds countdown:Countdown, not Normed"):
        cmapss_jax.load_run("run", "normed:Normed")
    assert "countdown" not in sys.modules

    for command in (["evaluate", "--run_to_failure"], ["report", "--out=page.html"]):
        dispatch([*command, "--run=run", "--data=fleet.csv", "--model=countdown:Countdown"])


def test_entry_point_resolution(tmp_path, monkeypatch):
    package = tmp_path / "plugin-1.0.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: plugin\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text("[cmapss_jax.models]\ncount = countdown:Countdown\n")
    monkeypatch.syspath_prepend(tmp_path)
    cmapss_jax.train("fleet.csv", "run", model="count", run_to_failure=True)
    assert cmapss_jax.load_run("run").model.mean_life == pd.read_csv("fleet.csv").groupby("unit").size().mean()
    (package / "entry_points.txt").unlink()
    with pytest.raises(InputError, match="'count', which is not installed"):
        cmapss_jax.load_run("run")


def test_changed_class_error(tmp_path):
    cmapss_jax.train("fleet.csv", "run", model="countdown:Countdown", run_to_failure=True)
    (tmp_path / "later.py").write_text(COUNTDOWN_SOURCE.replace("mean_life: float", "span: float = 1"))
    with pytest.raises(InputError, match="is intact, but .* the run has no model.span"):
        cmapss_jax.load_run("run", "later:Countdown")


def test_unserializable_model_fails_early(tmp_path):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Closure(model_class("countdown:Countdown")):
        function: Callable

        @classmethod
        def preprocess(cls, fleet, config):
            pytest.fail("preprocess was called")

    with pytest.raises(InputError, match="Closure cannot be saved: model.function"):
        cmapss_jax.train("fleet.csv", "run", model=Closure, run_to_failure=True)
    assert not list(tmp_path.glob("run*"))


def test_failed_roundtrip_not_published(tmp_path):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Drifting(model_class("countdown:Countdown")):
        def __post_init__(self):
            object.__setattr__(self, "mean_life", self.mean_life + 1)

    with pytest.raises(InputError, match="did not read back"):
        cmapss_jax.train("fleet.csv", "run", model=Drifting, run_to_failure=True)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("histroy", "no model 'histroy'. Choose one of history"),
        ("absent:Model", "No module named 'absent'"),
        ("absent.py:Model", "no file absent.py"),
        ("normed:Absent", "has no attribute 'Absent'"),
        ("normed:Network", "is not a model"),
        ("countdown:LifeModel", "must define calibrate, estimate, preprocess"),
        ("plain:Countdown", "needs @dataclasses.dataclass"),
        ("broken:Model", r"ZeroDivisionError.*broken.py, line 2"),
    ],
)
def test_invalid_model_errors(tmp_path, model, message):
    (tmp_path / "plain.py").write_text(COUNTDOWN_SOURCE.replace("@dataclasses", "# @dataclasses"))
    (tmp_path / "broken.py").write_text("\n1 / 0\n")
    with pytest.raises(InputError, match=message):
        model_class(model)


@pytest.mark.parametrize("stem", ["model", "json"])
def test_equal_file_names(tmp_path, stem):
    for directory in ("a", "b"):
        (tmp_path / directory).mkdir()
        (tmp_path / directory / "sibling.py").write_text(f"ORIGIN = {directory!r}")
        source = f"{COUNTDOWN_SOURCE}\nimport sibling\nCountdown.origins = {directory!r}, sibling.ORIGIN\n"
        (tmp_path / directory / f"{stem}.py").write_text(source)
    first, second, first_again = (model_class(f"{directory}/{stem}.py:Countdown") for directory in "aba")
    assert (first.origins, second.origins) == (("a", "a"), ("b", "b"))
    assert first_again is first
    assert get_model_name(second) == f"{stem}:Countdown"
    assert resolve_run_class("run", get_model_name(second), [second, second]) is second
    with pytest.raises(InputError, match="matches 2 of the given models"):
        resolve_run_class("run", get_model_name(second), [first, second])


def test_importable_file_loaded_once(tmp_path, monkeypatch):
    (tmp_path / "importable_model.py").write_text(COUNTDOWN_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    assert model_class("importable_model.py:Countdown") is model_class("importable_model:Countdown")


def test_jax_array_forecast(tmp_path):
    (tmp_path / "on_device.py").write_text(COUNTDOWN_SOURCE.replace("import numpy as np", "import jax.numpy as np"))
    table = pd.read_csv("fleet.csv")
    run = cmapss_jax.train(table, model="on_device:Countdown", run_to_failure=True)
    at_age_50 = table[table["cycle"] <= 50]
    is_failure_row = (at_age_50["unit"] == 1) & (at_age_50["cycle"] == 50)
    forecast = cmapss_jax.predict(run, at_age_50.assign(failed=is_failure_row))
    assert forecast["rul"].tolist() == pytest.approx([0] + [run.model.mean_life - 50] * 7)
