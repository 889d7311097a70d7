"""Checks an accelerator against the CPU: that training repeats, that runs move between them, and that they agree.

python -m experiments.gpu_check --out=gpu.json

It needs no data files. Without an accelerator it compares the CPU with itself.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags, logging

import cmapss_jax
from cmapss_jax.io.atomic import atomic_write

OUT = flags.DEFINE_string("out", None, "The JSON file to write.")
MODELS = flags.DEFINE_list("models", ["history", "wear", "caelstm", "cnn", "lstm", "fisher"], "The models to check.")
WORKER = flags.DEFINE_string("worker", None, "For the script's own use: a directory in which to train on one device.")

# Root mean square differences, over the outputs' standard deviation. Training amplifies rounding, and a GPU
# splits batches differently and so draws other dropout masks, so trained models agree only as two seeds do.
TOLERANCES = {"same_run": 0.005, "trained_apart": 0.5}


def compute_outputs(run: Any) -> list[float]:
    """Returns the run's forecast or anomaly score at every cycle of some new engines."""
    engines = cmapss_jax.simulate(10, seed=1, regimes=1)
    if run.model.kind == "life":
        return cmapss_jax.predict(run, engines, all_cycles=True)["rul"].tolist()
    return cmapss_jax.detect(run, engines, all_cycles=True)["score"].tolist()


def train_on_device(model: str, saved: Path) -> dict[str, Any]:
    """The first worker saves its run and trains again. The second opens that run."""
    engines = cmapss_jax.simulate(60, seed=0, regimes=1)
    is_first = not saved.exists()

    def time_training(out: Path | None) -> tuple[list[float], float]:
        start = time.perf_counter()
        run = cmapss_jax.train(engines, model=model, out=out, run_to_failure=True, progress=False)
        seconds = time.perf_counter() - start
        return compute_outputs(run), seconds

    trained, seconds = time_training(saved if is_first else None)
    result = {"trained": trained, "first_fit_seconds": seconds}
    if not is_first:
        return result | {"opened": compute_outputs(cmapss_jax.load_run(saved))}
    again, seconds = time_training(None)
    return result | {"second_fit_seconds": seconds, "repeatable": np.array_equal(trained, again, equal_nan=True)}


def run_worker(platform: str, directory: str) -> dict[str, Any]:
    """Each device needs its own process, since JAX chooses its platform once."""
    models = ",".join(MODELS.value)
    command = [sys.executable, "-m", "experiments.gpu_check", f"--worker={directory}", f"--models={models}"]
    environment = {"JAX_PLATFORMS": platform}
    done = subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def compute_difference(actual: list[float], expected: list[float]) -> float:
    """Returns the RMS difference over the standard deviation of `expected`, or infinity if the NaNs differ."""
    if not np.array_equal(np.isnan(actual), np.isnan(expected)):
        return np.inf
    return float(np.sqrt(np.nanmean(np.subtract(actual, expected) ** 2)) / np.nanstd(expected))


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    if WORKER.value:
        from cmapss_jax.training.devices import describe_devices

        cmapss_jax.use_all_cores()
        results = {model: train_on_device(model, Path(WORKER.value, model)) for model in MODELS.value}
        print(json.dumps(results | {"device": describe_devices()}))
        return

    with tempfile.TemporaryDirectory() as directory:
        accelerator = run_worker("", directory)
        cpu = run_worker("cpu", directory)
    report = {"device": accelerator["device"], "cpu": cpu["device"], "passed": True}
    for model in MODELS.value:
        row = accelerator[model]
        trained = row.pop("trained")
        row["same_run"] = compute_difference(trained, cpu[model]["opened"])
        row["trained_apart"] = compute_difference(trained, cpu[model]["trained"])
        row["cpu_first_fit_seconds"] = cpu[model]["first_fit_seconds"]
        report[model] = row
        report["passed"] &= row["repeatable"] and all(row[case] < tolerance for case, tolerance in TOLERANCES.items())

    text = json.dumps(report, indent=1)
    print(text)
    if OUT.value:
        with atomic_write(OUT.value) as temporary_path:
            temporary_path.write_text(text + "\n")
    sys.exit(not report["passed"])


if __name__ == "__main__":
    app.run(main)
