import errno
import os

import pandas as pd
import pytest

from cmapss_jax import InputError
from cmapss_jax.io.writers import write_table
from cmapss_jax.outputs import validate_output_path


@pytest.mark.parametrize(
    ("name", "expected_prefix"),
    [
        ("x.csv", b"a,b\n"),
        ("x.TSV", b"a\tb\n"),
        ("x.tsv.csv", b"a,b\n"),
        ("x.pq", b"PAR1"),
        ("x.parquet", b"PAR1"),
        ("x.gz", b"\x1f\x8b"),
        ("x_2024.01.31.gz", b"\x1f\x8b"),
        ("x", b"a,b\n"),
        ("x_2024.01.31", b"a,b\n"),
        ("tmp.Ab3dE9xYz1", b"a,b\n"),
    ],
)
def test_suffix_selects_format(tmp_path, name, expected_prefix):
    validate_output_path(tmp_path / name, [], "predict")
    write_table(pd.DataFrame({"a": [1], "b": [2]}), tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(expected_prefix)


@pytest.mark.parametrize("name", ["x.json", "x.tex", "x.csv.zip", "x.xlsx", "x.parquet.gz", "x.7z"])
def test_unsupported_suffix_rejected(tmp_path, name):
    with pytest.raises(InputError, match="cannot be written as"):
        write_table(pd.DataFrame({"a": [1]}), tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_file_mode_preservation(tmp_path, monkeypatch):
    def reject_chmod(*arguments, **keywords):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    path = tmp_path / "x.csv"
    path.touch(0o600)
    write_table(pd.DataFrame({"a": [1]}), path)
    assert path.stat().st_mode & 0o777 == 0o600
    monkeypatch.setattr(os, "chmod", reject_chmod)
    write_table(pd.DataFrame({"a": [2]}), path)
    assert path.read_text() == "a\n2\n"
