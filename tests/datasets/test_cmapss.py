import functools
import hashlib
import http.server
import threading
import types
import zipfile

import pandas as pd
import pooch
import pytest
from support import load_fleet

import cmapss_jax
from cmapss_jax import InputError
from cmapss_jax.datasets import cmapss
from cmapss_jax.preprocess.scaling import fit_scaler
from cmapss_jax.rul.windowed import PAPER_SENSORS

FILES = {"train_FD001.txt": b"1 2 3\n", "RUL_FD001.txt": b"4\n"}


def write_zip(path, files):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path.read_bytes()


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


class MirrorHandler(http.server.SimpleHTTPRequestHandler):
    """Rejects a default User-Agent, like Zenodo. /flaky.zip returns a 503, then a truncated body, then the file."""

    def do_GET(self):
        self.server.request_count += 1
        if self.headers["User-Agent"] != "cmapss_jax":
            self.send_error(403)
        elif self.path == "/flaky.zip" and self.server.request_count == 1:
            self.send_error(503)
        elif self.path == "/flaky.zip" and self.server.request_count == 2:
            self.path = "/truncated.zip"
            super().do_GET()
        else:
            super().do_GET()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def archives(tmp_path, monkeypatch):
    checksums = {name: hashlib.sha256(content).hexdigest() for name, content in FILES.items()}
    monkeypatch.setattr(cmapss, "SHA256", checksums)
    valid_archive = write_zip(tmp_path / "flaky.zip", FILES)
    write_zip(tmp_path / "nested.zip", {"6. Turbofan/CMAPSSData.zip": valid_archive})
    write_zip(tmp_path / "modified.zip", FILES | {"RUL_FD001.txt": b"5\n"})
    (tmp_path / "truncated.zip").write_bytes(valid_archive[:50])
    return tmp_path


@pytest.fixture
def make_urls(archives, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(pooch.core, "time", types.SimpleNamespace(sleep=lambda seconds: None))
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(MirrorHandler, directory=archives)) as server:
        server.request_count = 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield lambda *names: [f"http://127.0.0.1:{server.server_port}/{name}.zip" for name in names]
        server.shutdown()


def test_download_mirror_fallback(tmp_path, make_urls):
    directory = cmapss_jax.download(tmp_path / "data", make_urls("missing", "truncated", "modified", "nested"))
    assert read_directory(directory) == FILES
    assert cmapss_jax.download(directory, []) == directory


def test_failed_download_writes_nothing(tmp_path, make_urls):
    with pytest.raises(InputError, match="(?s)wrong hash.*--data_dir"):
        cmapss_jax.download(tmp_path / "data", make_urls("truncated", "modified"))
    assert not (tmp_path / "data").exists()


def test_download_retries_transient_errors(tmp_path, make_urls):
    assert read_directory(cmapss_jax.download(tmp_path / "data", make_urls("flaky"))) == FILES


def test_download_error_lists_causes(tmp_path, make_urls):
    with pytest.raises(InputError, match="missing.zip: 404 .*\n.*truncated.zip: the response is not a complete zip"):
        cmapss_jax.download(tmp_path / "data", make_urls("missing", "truncated"))


@pytest.mark.parametrize("damage", ["truncated", "corrupt_stream"])
@pytest.mark.parametrize("name", ["", "CMAPSSData.zip"])
def test_damaged_local_zip(tmp_path, name, damage):
    path = tmp_path / "CMAPSSData.zip"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("RUL_FD001.txt", b"4\n" * 100)
    content, offset = path.read_bytes(), 30 + len("RUL_FD001.txt")  # the size of the member's header
    path.write_bytes(content[:50] if damage == "truncated" else content[:offset] + b"\xff" + content[offset + 1 :])
    with pytest.raises(InputError, match="damaged zip"):
        cmapss_jax.download(tmp_path / name, sources=[])
    with pytest.raises(InputError, match="damaged zip"):
        cmapss.read_file("RUL_FD001.txt", tmp_path / name)


def test_read_file_verifies_checksum(archives):
    assert cmapss.read_file("RUL_FD001.txt", archives / "nested.zip") == b"4\n"
    with pytest.raises(InputError, match="hash differs"):
        cmapss.read_file("RUL_FD001.txt", archives / "modified.zip")
    with pytest.raises(InputError, match="is not in"):
        cmapss.read_file("RUL_FD001.txt", archives / "missing")


@pytest.mark.parametrize(
    ("name", "unit_count", "row_count", "regime_count"),
    [("fd001", 100, 20631, 1), ("FD002", 260, 53759, 6), ("FD003", 100, 24720, 1), ("FD004", 249, 61249, 6)],
)
def test_subset_dimensions(cmapss_directory, name, unit_count, row_count, regime_count):
    fleet = load_fleet(name)
    scaler = fit_scaler(fleet)
    assert (len(fleet.units), len(fleet.cycles), len(scaler.regimes.centers)) == (unit_count, row_count, regime_count)
    assert scaler.names == PAPER_SENSORS if name == "fd001" else set(scaler.names) >= set(PAPER_SENSORS)


@pytest.fixture(scope="module")
def fd001_runs(cmapss_directory):
    """The FD001 run for each inference function."""
    return {cmapss_jax.predict: cmapss_jax.train("FD001"), cmapss_jax.detect: cmapss_jax.train("FD001", model="fisher")}


def test_fd001_rmse(fd001_runs):
    run = fd001_runs[cmapss_jax.predict]
    assert cmapss_jax.predict(run, "FD001")["rul"].notna().sum() == 100
    metrics = cmapss_jax.evaluate(run).set_index(["predictor", "scope", "metric"])["value"]
    assert metrics["history", "last_cycle_capped_125", "rmse"] < 11.38  # the best reproduced result


def test_unseen_regimes_rejected(fd001_runs):
    for infer, run in fd001_runs.items():
        with pytest.raises(InputError, match="unlike the training data"):
            infer(run, "FD002")


def test_resaved_copies_match_original(fd001_runs, data_directory, cmapss_directory):
    original = pd.read_csv(cmapss_directory / "train_FD001.txt", sep=r"\s+", header=None, nrows=658)
    copy_paths = sorted((data_directory / "resaved").glob("*.csv"))
    assert len(copy_paths) == 6
    for infer, run in fd001_runs.items():
        expected = infer(run, original, all_cycles=True)
        for path in copy_paths:
            pd.testing.assert_frame_equal(infer(run, path, all_cycles=True), expected)


def test_hnei_battery_rmse(data_directory):
    table = pd.read_csv(data_directory / "fleets" / "hnei_batteries.csv")
    is_test = table["cell"].isin(["b", "l", "s"])
    predictions = cmapss_jax.predict(cmapss_jax.train(table[~is_test]), table[is_test], all_cycles=True)
    errors = predictions["rul"] - table.loc[is_test, "RUL"].to_numpy()
    assert errors.notna().mean() > 0.97
    assert (errors**2).mean() ** 0.5 < 18
