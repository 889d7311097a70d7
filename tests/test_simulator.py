import pytest

import cmapss_jax


def test_simulate_seeded_cmapss_columns():
    table = cmapss_jax.simulate(20, seed=3)
    assert table.shape[1] == 26 and table["altitude"].round().nunique() == 6
    assert table.equals(cmapss_jax.simulate(20, seed=3)) and not table.equals(cmapss_jax.simulate(20, seed=4))


def test_simulate_overwrite_guard(tmp_path):
    path = tmp_path / "fleet.csv"
    cmapss_jax.simulate(2, path)
    original_text = path.read_text()
    with pytest.raises(cmapss_jax.InputError, match="--overwrite"):
        cmapss_jax.simulate(3, path)
    assert path.read_text() == original_text
    cmapss_jax.simulate(3, path, overwrite=True)
    assert path.read_text() != original_text


def test_simulate_logs(tmp_path):
    tables = cmapss_jax.simulate(5, tmp_path / "plant", logs=True)
    assert sorted(path.stem for path in (tmp_path / "plant").iterdir()) == sorted(tables)
    assert len(tables["failures"].merge(tables["replacements"])) == len(tables["failures"]) > 0
    with pytest.raises(cmapss_jax.InputError, match="--overwrite"):
        cmapss_jax.simulate(5, tmp_path / "plant", logs=True)
