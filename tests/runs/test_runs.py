import errno
import importlib.metadata
import json
import os
import shutil
import time

import jax
import numpy as np
import pytest
from support import SAVED_RUNS, run_cmapss, start_python, wait_for_process

import cmapss_jax
from cmapss_jax import InputError, load_run
from cmapss_jax.io.atomic import atomic_write
from cmapss_jax.runs.staging import lock_run_directory

TINY_MODEL = {"model": "lstm", "run_to_failure": True, "window": 4}


@pytest.fixture
def small_table(engines):
    return engines[engines["unit"] <= 8]


def test_run_relocation_without_overwrite(tmp_path, small_table):
    tmp_path /= "proj [2027] *50%? #1"  # none of which may be read as a pattern or an address
    run = cmapss_jax.train(small_table, tmp_path / "run", epochs=1, **TINY_MODEL)
    with pytest.raises(InputError, match="already exists"):
        cmapss_jax.train(small_table, tmp_path / "run", epochs=1, **TINY_MODEL)
    with pytest.raises(InputError, match="already exists"):
        cmapss_jax.train(small_table, tmp_path / "run", epochs=2, resume=True, **TINY_MODEL)
    assert cmapss_jax.train(small_table, tmp_path / "run", epochs=1, resume=True, **TINY_MODEL).recipe == run.recipe
    (tmp_path / "run").rename(tmp_path / "moved")
    assert cmapss_jax.predict(tmp_path / "moved", small_table).equals(cmapss_jax.predict(run, small_table))
    assert not (tmp_path / "run.partial").exists()


def test_run_stores_column_roles(tmp_path, small_table):
    table = small_table.rename(columns={"unit": "who", "cycle": "when"})
    cmapss_jax.train(table, tmp_path / "run", columns=cmapss_jax.Columns("who", "when"), epochs=1, **TINY_MODEL)
    assert len(cmapss_jax.predict(tmp_path / "run", table)) == 8


def edit_document(directory, change):
    document = json.loads((directory / "run.json").read_text())
    change(document)
    (directory / "run.json").write_text(json.dumps(document))


def find_largest_weight_file(directory):
    return max((directory / "weights").rglob("d/*"), key=lambda path: path.stat().st_size)


CORRUPTIONS = {
    "newer cmapss_jax, in format 99": lambda run: edit_document(run, lambda saved: saved.update(format_version=99)),
    "checksum does not match": lambda run: edit_document(run, lambda saved: saved["model"].update(threshold=1)),
    "a file has changed": lambda run: find_largest_weight_file(run).write_bytes(b"x"),
    "weights/.* is missing": lambda run: find_largest_weight_file(run).unlink(),
    "log.csv is missing": lambda run: (run / "log.csv").unlink(),
    "not valid JSON": lambda run: (run / "run.json").write_text('{"format_ver'),
    "not written by cmapss_jax": lambda run: (run / "run.json").write_text('{"steps": 3}'),
    "has no run.json": lambda run: (run / "run.json").unlink(),
    "no such directory. Specify": shutil.rmtree,
    "interrupted.*--resume": lambda run: run.rename(run.with_suffix(".partial")),
}


@pytest.mark.parametrize("cause", CORRUPTIONS)
def test_load_error_names_cause(tmp_path, cause):
    directory = shutil.copytree(SAVED_RUNS / "fisher", tmp_path / "run")
    CORRUPTIONS[cause](directory)
    with pytest.raises(InputError, match=cause):
        load_run(directory)


def test_resume_after_kill(tmp_path, small_table):
    small_table.to_csv(tmp_path / "fleet.csv", index=False)
    flags = [
        f"--data={tmp_path / 'fleet.csv'}",
        f"--out={tmp_path / 'run'}",
        "--model=lstm",
        "--run_to_failure",
        "--window=4",
        "--epochs=60",
    ]
    process = start_python("-m", "cmapss_jax", "train", *flags)
    while not list(tmp_path.glob("run.partial/epoch-?????")):
        assert process.poll() is None, wait_for_process(process)
        time.sleep(0.005)
    process.kill()
    wait_for_process(process)
    assert not (tmp_path / "run").exists()
    with pytest.raises(InputError, match="--resume"):
        cmapss_jax.train(small_table, tmp_path / "run", epochs=60, **TINY_MODEL)
    with pytest.raises(InputError, match="other data or hyperparameters"):
        cmapss_jax.train(small_table, tmp_path / "run", epochs=60, seed=1, resume=True, **TINY_MODEL)
    code, _, stderr = run_cmapss("train", *flags, "--resume")
    assert code == 0 and "Resuming after epoch" in stderr
    resumed, uninterrupted = load_run(tmp_path / "run"), cmapss_jax.train(small_table, epochs=60, **TINY_MODEL)
    jax.tree.map(np.testing.assert_array_equal, resumed.model.params, uninterrupted.model.params)
    np.testing.assert_allclose(resumed.log, uninterrupted.log, rtol=1e-6)


def test_concurrent_writer_rejected(tmp_path, small_table):
    with lock_run_directory(tmp_path / "run"), pytest.raises(InputError, match="Another command"):
        cmapss_jax.train(small_table, tmp_path / "run", **TINY_MODEL)


def test_relative_path_with_parent_directory(tmp_path, monkeypatch):
    shutil.copytree(SAVED_RUNS / "fisher", tmp_path / "run")
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    assert load_run("../run").recipe.model == "fisher"


def test_save_from_uninstalled_checkout(tmp_path, small_table, monkeypatch):
    get_version = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: get_version(name.replace("cmapss_jax", "absent")))
    cmapss_jax.train(small_table, tmp_path / "run", model="pca")
    assert load_run(tmp_path / "run").environment["cmapss_jax"] == cmapss_jax.__version__


def test_save_without_chmod_or_locks(tmp_path, small_table, monkeypatch):
    chmod = os.chmod

    def reject_chmod(path, *arguments, **options):
        if str(path).startswith(str(tmp_path)):
            raise OSError(errno.EPERM, "Operation not permitted")
        chmod(path, *arguments, **options)

    def reject_lock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(os, "chmod", reject_chmod)
    monkeypatch.setattr("fcntl.flock", reject_lock)
    with lock_run_directory(tmp_path / "run"), pytest.raises(InputError, match="Another command"):
        cmapss_jax.train(small_table, tmp_path / "run", model="pca")
    cmapss_jax.train(small_table, tmp_path / "run", model="pca")
    assert load_run(tmp_path / "run").recipe.model == "pca"


def test_full_disk_preserves_outputs(tmp_path, small_table):
    small_table.to_csv(tmp_path / "fleet.csv", index=False)
    (tmp_path / "old.csv").write_text("earlier")
    limit = "import resource as r, runpy; r.setrlimit(r.RLIMIT_FSIZE, (4000, 4000)); runpy.run_module('cmapss_jax')"
    commands = [
        ["train", "--data=fleet.csv", "--out=run", "--model=lstm", "--run_to_failure", "--window=4", "--epochs=1"],
        [
            "predict",
            "--data=fleet.csv",
            "--out=old.csv",
            f"--run={SAVED_RUNS / 'history'}",
            "--all_cycles",
            "--overwrite",
        ],
    ]
    for process in [start_python("-B", "-c", limit, *command, cwd=tmp_path) for command in commands]:
        code, _, stderr = wait_for_process(process)
        assert code == 1 and "could not be written" in stderr and "Traceback" not in stderr, stderr
    assert (tmp_path / "old.csv").read_text() == "earlier"
    assert not (tmp_path / "run").exists() and not list(tmp_path.glob(".*old.csv"))


def test_failed_write_leaves_nothing(tmp_path):
    with pytest.raises(KeyError), atomic_write(tmp_path / "out.csv") as temporary_path:
        temporary_path.write_text("half")
        raise KeyError
    assert not list(tmp_path.iterdir())
