"""Runs of every released format load with the same outputs."""

import dataclasses
import json
import shutil

import numpy as np
import pandas as pd
import pytest
from fixtures.make_runs import describe_run_format
from support import ROOT, SAVED_RUNS

import cmapss_jax
from cmapss_jax.models.registry import MODELS
from cmapss_jax.runs.migrations import FORMAT_VERSION, migrate_run
from cmapss_jax.runs.storage import write_run

CURRENT_FORMAT_DIRECTORY = SAVED_RUNS.with_name(f"format_{FORMAT_VERSION}")
RUN_DIRECTORIES = [path.parent for path in sorted(ROOT.glob("tests/fixtures/format_*/*/run.json"))]


def assert_saved_outputs(directory):
    run = cmapss_jax.load_run(directory)
    infer = cmapss_jax.predict if run.model.kind == "life" else cmapss_jax.detect
    actual = infer(run, directory.parent / "input.csv", all_cycles=True).iloc[::10].reset_index(drop=True)
    for name, expected in pd.read_csv(directory.with_suffix(".csv")).items():
        if pd.api.types.is_numeric_dtype(actual[name]):
            np.testing.assert_allclose(actual[name].astype(float), expected, rtol=1e-3, atol=2e-3, err_msg=name)
        else:
            assert actual[name].tolist() == expected.astype(object).fillna("").tolist()


@pytest.mark.parametrize("directory", RUN_DIRECTORIES, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_saved_run_outputs(directory):
    assert_saved_outputs(directory)


def test_every_model_has_fixture():
    """A format gets its runs at its release, so until then the models that it introduces have none."""
    is_released = any(path.parent == CURRENT_FORMAT_DIRECTORY for path in RUN_DIRECTORIES)
    names = {path.name for path in RUN_DIRECTORIES}
    assert names == set(MODELS) if is_released else names <= set(MODELS)


@pytest.mark.parametrize("model", ["history", "wear", "caelstm", "fisher", "vae", "pca"])
def test_migrated_run_resaves(model, tmp_path):
    source_directory = SAVED_RUNS.with_name("format_2")
    (tmp_path / model).mkdir()
    write_run(cmapss_jax.load_run(source_directory / model), tmp_path / model)
    for name in ("input.csv", f"{model}.csv"):
        shutil.copy(source_directory / name, tmp_path)
    assert json.loads((tmp_path / model / "run.json").read_text())["format_version"] == FORMAT_VERSION
    assert_saved_outputs(tmp_path / model)


def test_classes_match_format_schema():
    """A change to the stored fields of a released format needs a new format and a migration."""
    assert describe_run_format() == json.loads((CURRENT_FORMAT_DIRECTORY / "schema.json").read_text())


def test_migration_inside_user_fields():
    standardizer = {"names": ["x"], "mean": 1.0, "spread": 2.0, "slopes": 3.0}
    _, model = migrate_run(2, {}, {"config": {}, "spread": 4.0, "extras": [standardizer]})
    assert model["spread"] == 4.0
    assert model["extras"] == [{"names": ["x"], "mean": 1.0, "std": 2.0, "coefficients": 3.0}]


def iterate_saved_classes(value):
    if dataclasses.is_dataclass(value):
        yield type(value)
        for field in dataclasses.fields(value):
            yield from iterate_saved_classes(getattr(value, field.name))


@pytest.mark.parametrize("model", ["history", "fisher"])
def test_saved_run_ignores_defaults(model, load_saved_run, monkeypatch):
    default_count = 0
    for saved_class in set(iterate_saved_classes(load_saved_run(model).model)):
        constructor = saved_class.__init__
        keywords, positional = constructor.__kwdefaults__ or {}, constructor.__defaults__ or ()
        monkeypatch.setattr(constructor, "__kwdefaults__", dict.fromkeys(keywords, "invalid"))
        monkeypatch.setattr(constructor, "__defaults__", ("invalid",) * len(positional))
        default_count += len(keywords) + len(positional)
    assert default_count > 5
    assert_saved_outputs(SAVED_RUNS / model)
