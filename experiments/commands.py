"""Times commands as whole processes, from their start to their end. It runs on Linux.

python -m experiments.commands    (about 6 min on two cores)

Each command runs twice. The first run starts with an empty compilation cache, and the second finds it filled.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from absl import app, flags

import cmapss_jax
from experiments.common import RESULTS_DIRECTORY, save_results
from experiments.peers.protocol import describe_processor

ROOT = Path(__file__).resolve().parent.parent
OUT = flags.DEFINE_string("out", None, "The table to write. Default: results/commands.csv.")
LARGE_UNITS = flags.DEFINE_integer("large_units", 8200, "Simulated units in the large file. 8200 make 2 million rows.")
ONLY = flags.DEFINE_string("only", "", "Time only the commands that match this pattern.")

TRAIN_FD001 = "train --data=FD001 --out=history1"
TRAIN_FD004 = "train --data=FD004 --out=history4"
TRAIN_FISHER = "train --data=FD004 --model=fisher --out=fisher4"
PREDICT = "predict --run=history1 --data=FD001"
PREDICT_LARGE = "predict --run=history4 --data=../large.csv --all_cycles --out=predictions.csv"
DETECT_LARGE = "detect --run=fisher4 --data=../large.csv --out=alarms.csv"
EVERY_COMMAND = [
    "--help",
    TRAIN_FD001,
    TRAIN_FD004,
    "train --data=FD001 --model=wear --out=wear1",
    "train --data=FD001 --model=caelstm --preset=paper --out=caelstm1",
    TRAIN_FISHER,
    "evaluate --run=history1",
    PREDICT,
    "detect --run=fisher4 --data=FD004",
    "explore --data=FD001 --out=explore.html",
    "report --run=history4 --run=fisher4 --data=FD004 --out=report4.html",
    "demo --out=demo",
    "simulate --units=1000 --out=simulated.csv",
    "predict --run=history4 --data=../large.csv --out=predictions.csv",
    PREDICT_LARGE,
    DETECT_LARGE,
    "report --run=history4 --run=fisher4 --data=../large.csv --out=large.html",
]
READ_WITH_PANDAS = ["-c", "import pandas; pandas.read_csv('../large.csv')"]


class Timing(NamedTuple):
    seconds: float
    peak_gb: float


class CommandTimer:
    """Runs commands in a working directory with its own compilation cache."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        directory.mkdir()

    def time_process(self, arguments: list[str]) -> Timing:
        """Times one Python process."""
        search_path = os.pathsep.join([str(ROOT), *os.environ.get("PYTHONPATH", "").split(os.pathsep)])
        environment = {"PYTHONPATH": search_path, "XDG_CACHE_HOME": str(self.directory / "cache")}
        with tempfile.TemporaryFile("w+") as output:
            start = time.perf_counter()
            process = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=self.directory,
                env=os.environ | environment,
                stdout=output,
                stderr=output,
            )
            _, status, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - start
            if status:
                output.seek(0)
                raise RuntimeError(f"{arguments} ended with status {status}:\n{output.read()[-3000:]}")
        peak_bytes = 1024 * usage.ru_maxrss
        print(f"{seconds:6.2f} s {peak_bytes / 1e9:4.1f} GB  {' '.join(arguments)}", flush=True)
        return Timing(seconds, peak_bytes / 1e9)

    def time_command(self, command: str) -> Timing:
        """Times a command, after deleting the output of its previous run."""
        out = command.partition("--out=")[2]
        if out and (self.directory / out).is_dir():
            shutil.rmtree(self.directory / out)
        elif out:
            (self.directory / out).unlink(missing_ok=True)
        return self.time_process(["-m", "cmapss_jax", *command.split()])

    def time_cold_and_warm(self, command: str) -> dict[str, Any]:
        """Returns the timings of `command` with an empty compilation cache, and then with a filled one."""
        shutil.rmtree(self.directory / "cache", ignore_errors=True)
        first = self.time_command(command)
        second = self.time_command(command)
        return {"command": command, "first_seconds": first.seconds} | second._asdict()


def time_commands(timer: CommandTimer) -> list[dict[str, Any]]:
    rows = []
    for command in EVERY_COMMAND:
        if re.search(ONLY.value, command):
            rows.append(timer.time_cold_and_warm(command))
            if command.endswith(".html"):
                rows[-1]["page_mb"] = (timer.directory / command.partition("--out=")[2]).stat().st_size / 1e6
    return [*rows, {"command": "pandas.read_csv"} | timer.time_process(READ_WITH_PANDAS)._asdict()]


def main(_: list[str]) -> None:
    # The commands get a cache directory of their own, so they must be told where NASA's files are.
    os.environ["CMAPSS_DATA_DIR"] = str(Path(cmapss_jax.download()).resolve())
    for name in ("JAX_COMPILATION_CACHE_DIR", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"):
        os.environ.pop(name, None)  # the commands are timed with their defaults
    with tempfile.TemporaryDirectory() as scratch:
        timer = CommandTimer(Path(scratch, "work"))
        timer.time_command(f"simulate --units={LARGE_UNITS.value} --out=../large.csv")
        rows = time_commands(timer)
    table = pd.DataFrame(rows).assign(processor=describe_processor())
    save_results(table, OUT.value or RESULTS_DIRECTORY / "commands.csv")


if __name__ == "__main__":
    app.run(main)
