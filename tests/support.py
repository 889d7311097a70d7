"""Builders and subprocess helpers that the tests share."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd

from cmapss_jax.data.fleet import Fleet
from cmapss_jax.data.load import Source

ROOT = Path(__file__).parent.parent
SAVED_RUNS = ROOT / "tests" / "fixtures" / "format_1"


def load_fleet(data, **options):
    return Source(data, **options).for_training()[0]


def make_fleet(*histories, life_left=0.0, settings=None):
    """Returns a fleet made of one [rows, sensors] array for each unit."""
    histories = [np.asarray(history, float).reshape(len(history), -1) for history in histories]
    lengths, sensors = np.array([len(history) for history in histories]), np.concatenate(histories)
    settings = np.empty((len(sensors), 0)) if settings is None else settings
    return Fleet(
        "test",
        np.arange(1, len(lengths) + 1),
        lengths,
        np.broadcast_to(life_left, len(lengths)).astype(float),
        np.concatenate([np.arange(1.0, length + 1) for length in lengths]),
        sensors,
        settings,
        tuple(f"x{index}" for index in range(sensors.shape[1])),
        tuple(f"setting{index}" for index in range(settings.shape[1])),
    )


def compute_rul(table):
    return table.groupby("unit")["cycle"].transform("max") - table["cycle"]


def read_saved_input():
    return pd.read_csv(SAVED_RUNS / "input.csv")


def start_python(*arguments, env=None, **options):
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | (env or {})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, **pipes | options)


def wait_for_process(process):
    stdout, stderr = process.communicate(timeout=240)
    return process.returncode, stdout, stderr


def run_cmapss(*arguments, **options):
    return wait_for_process(start_python("-m", "cmapss_jax", *arguments, **options))
