import functools
import gc
import os
import tempfile
from pathlib import Path

import pytest
from filelock import FileLock
from support import SAVED_RUNS

import cmapss_jax

_DATA_DIRECTORY = os.environ.get("CMAPSS_DATA_DIR")
# Always set, so that no test can start a download, and absolute, since some tests change directory.
os.environ["CMAPSS_DATA_DIR"] = str(Path(_DATA_DIRECTORY or "no-data-here").absolute())
if "PYTEST_XDIST_WORKER" not in os.environ:
    # The processes of one test run share a cache, and leave the user's own alone.
    _CACHE = tempfile.TemporaryDirectory()
    os.environ["XDG_CACHE_HOME"] = _CACHE.name
    # The workers fill the cores already, and a waiting BLAS thread would spin on another worker's.
    os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1")
cmapss_jax.use_all_cores()
gc.set_threshold(100_000)  # JAX makes many long-lived objects, which each collection would search


@pytest.fixture(scope="session")
def cmapss_directory():
    if not _DATA_DIRECTORY or not Path(os.environ["CMAPSS_DATA_DIR"]).exists():
        pytest.skip("NASA's files are absent: run `cmapss download` and set CMAPSS_DATA_DIR")
    return Path(os.environ["CMAPSS_DATA_DIR"])


@pytest.fixture(scope="session")
def data_directory(cmapss_directory):
    """The directory of third-party datasets, which contains NASA's."""
    if not (cmapss_directory.parent / "resaved").is_dir():
        pytest.skip("the directories resaved/ and fleets/ are not beside CMAPSS_DATA_DIR")
    return cmapss_directory.parent


@pytest.fixture(scope="session")
def load_saved_run():
    return functools.cache(lambda model: cmapss_jax.load_run(SAVED_RUNS / model))


@pytest.fixture(scope="session")
def engines():
    return cmapss_jax.simulate(80, seed=1, regimes=1)


@pytest.fixture(scope="session")
def test_engines():
    return cmapss_jax.simulate(60, seed=2, regimes=1)


def train_shared_run(engines, model):
    """Returns a run that the first worker process trains, and the others load."""
    directory = Path(os.environ["XDG_CACHE_HOME"], model)
    with FileLock(directory.with_suffix(".lock")):
        if not directory.exists():
            cmapss_jax.train(engines, directory, model=model, run_to_failure=True)
    return cmapss_jax.load_run(directory)


@pytest.fixture(scope="session")
def history_run(engines):
    return train_shared_run(engines, "history")


@pytest.fixture(scope="session")
def fisher_run(engines):
    return train_shared_run(engines, "fisher")
