import struct

import flax.linen as nn
import numpy as np
import pandas as pd
import pytest
from tensorboardX.proto.event_pb2 import Event

import cmapss_jax
from cmapss_jax.cli.main import dispatch
from cmapss_jax.evaluation.exports import write_document_table

TABLE = pd.DataFrame(
    [
        ["b|<i>", "lstm", "batch_size=8", "rmse", 13.256, 0.304],
        ["b|<i>", "lstm", "batch_size=8", "score", 1282.4, 31.6],
        ["a_5%", "cnn", "", "rmse", 0.5, np.nan],
    ],
    columns=["data", "model", "settings", "metric", "mean", "std"],
)


def test_markdown_table(tmp_path):
    write_document_table(TABLE, tmp_path / "table.md")
    assert (tmp_path / "table.md").read_text("utf-8").splitlines()[2:] == [
        r"| metric | model | b\|\<i\> | a_5% |",
        "|---|---|--:|--:|",
        "| rmse | lstm batch_size=8 | 13.26 ± 0.30 |  |",
        "| rmse | cnn |  | 0.500 |",
        "| score | lstm batch_size=8 | 1282 ± 32 |  |",
    ]


def test_latex_table(tmp_path):
    write_document_table(TABLE, tmp_path / "table.tex")
    lines = (tmp_path / "table.tex").read_text("utf-8").splitlines()
    assert lines[1] == r"\begin{tabular}{llrr}" and lines[3].endswith(r"& a\_5\% \\")
    assert lines[5] == r"rmse & lstm batch\_size=8 & 13.26 $\pm$ 0.30 &  \\"


def read_scalars(directory, tag):
    """Returns the values by step, from the directory's single TFRecord file."""
    (path,) = directory.iterdir()
    content, scalars = path.read_bytes(), {}
    while content:
        (length,) = struct.unpack_from("<Q", content)
        event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
        scalars.update((event.step, value.simple_value) for value in event.summary.value if value.tag == tag)
    return scalars


class Linear(cmapss_jax.WindowModel):
    @classmethod
    def network(cls, config):
        return nn.Sequential([lambda windows, training: windows[-1], nn.Dense(1), lambda rul: rul[:, 0]])


def test_tensorboard_flags(engines, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    engines[engines["unit"] <= 10].to_csv("fleet.csv", index=False)
    model = f"{__name__}:Linear"
    shared = ["--data=fleet.csv", "--run_to_failure"]
    dispatch(["train", *shared, f"--model={model}", "--epochs=2", "--out=run", "--tensorboard_dir=train"])
    log = cmapss_jax.load_run("run", Linear).log.set_index("epoch")
    scalars = read_scalars(tmp_path / "train", "validation_mae/member_0")
    assert scalars == pytest.approx(log["validation_mae"].to_dict())

    options = [f"--models={model}", "--vary=epochs=2", "--seeds=3", "--judge=validation", "--workers=1", "--per_seed"]
    for _ in range(2):  # the second command finds the cached trial, and must not log it again
        dispatch(["benchmark", *shared, *options, "--cache=cache", "--out=table.csv", "--tensorboard_dir=benchmark"])
    (directory,) = tmp_path.glob("benchmark/fleet.csv/*_Linear_epochs=2/seed_3_fold_2_*")
    assert list(read_scalars(directory, "training_loss/member_0")) == [1, 2]
    with pytest.raises(cmapss_jax.InputError, match="inside --out"):
        cmapss_jax.train("fleet.csv", "other", tensorboard_dir="other/events")
