"""Times the shipped networks beside the same ones in PyTorch and in Keras on TensorFlow.

uv venv .venv-peers && uv pip install --python .venv-peers -r experiments/peers/requirements.txt
python -m experiments.speed --peer_python=.venv-peers/bin/python --out=experiments/results/speed.json    (7 min)
python -m experiments.speed --device=gpu --compile_together --out=experiments/results/speed_gpu.json

Each variant runs in its own process, is timed alone, and must give this package's outputs at the same weights.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from absl import app, flags

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))  # so that it also runs as a plain script

from cmapss_jax.io.atomic import atomic_write  # noqa: E402
from experiments.peers.protocol import READY, Arrays, describe_processor  # noqa: E402

ALL_KEYS = ["caelstm_batch32", "caelstm_batch512", "caelstm_inference", "fisher"]
MODULES = {"torch": "torch", "keras": "tensorflow"}
# For each device and peer: its variants of CAELSTM, and of the Fisher model.
KERAS_VARIANTS = ["graph", "xla", "xla_products"], ["graph", "xla", "xla_epoch", "xla_epoch_examples_last"]
VARIANTS = {
    "cpu": {
        "torch": (["eager", "eager_products", "compiled_products"], ["eager", "compiled"]),
        "keras": KERAS_VARIANTS,
    },
    "gpu": {
        "torch": (["graphed", "graphed_products", "compiled_graphed_products"], ["graphed", "compiled_graphed"]),
        "keras": KERAS_VARIANTS,
    },
}
MAX_OUTPUT_DIFFERENCE = 1e-4

OUT = flags.DEFINE_string("out", None, "The JSON file to write.")
PEER_PYTHON = flags.DEFINE_string("peer_python", sys.executable, "The interpreter of the peers' environment.")
KEYS = flags.DEFINE_list("keys", ALL_KEYS, "The work to time.")
DEVICE = flags.DEFINE_enum("device", "cpu", list(VARIANTS), "Where every framework runs.")
SEEDS = flags.DEFINE_integer(
    "seeds", None, "Also time an epoch of this many seeds at once. On a GPU the default is 32."
)
COMPILE_TOGETHER = flags.DEFINE_bool(
    "compile_together", False, "Let all variants compile at once before they are timed in turn. Takes about 40 GB."
)


class Job(NamedTuple):
    framework: str
    key: str
    variant: str


class TimedProcess:
    """One job in a process of its own."""

    def __init__(self, job: Job, arrays_path: Path) -> None:
        self.job = job
        self.errors = arrays_path.with_name("-".join(job) + ".log")
        # No framework may reuse what an earlier run of this script compiled.
        environment = {
            "KERAS_BACKEND": "tensorflow",
            "JAX_ENABLE_COMPILATION_CACHE": "false",
            "TORCHINDUCTOR_CACHE_DIR": str(arrays_path.with_name("inductor")),
        }
        if DEVICE.value == "cpu":
            environment |= {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
        else:
            environment |= {"JAX_PLATFORMS": "cuda,cpu", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        python = sys.executable if job.framework == "jax" else os.path.abspath(PEER_PYTHON.value)
        command = [python, "-m", f"experiments.peers.with_{job.framework}", str(arrays_path), job.key, job.variant]
        with self.errors.open("w") as errors:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
            self.process = subprocess.Popen(command, text=True, env=os.environ | environment, cwd=ROOT, **pipes)

    def wait_until_compiled(self) -> None:
        for line in self.process.stdout:
            if line.strip() == READY:
                return

    def measure_timing(self) -> dict:
        """Returns the job's seconds, compile seconds and outputs."""
        output = self.process.communicate("go\n")[0]
        if self.process.returncode:
            raise RuntimeError(f"{self.job} failed:\n{self.errors.read_text()[-3000:]}")
        timing = json.loads(output.splitlines()[-1])
        print(
            f"{' '.join(self.job):60} {timing['seconds']:.4f} s, compile {timing['compile_seconds']:.1f} s", flush=True
        )
        return timing


def time_jobs(jobs: list[Job], arrays_path: Path) -> dict[Job, dict]:
    """Times each job while all other processes are idle."""
    groups = [jobs] if COMPILE_TOGETHER.value else [[job] for job in jobs]
    timings = {}
    for group in groups:
        processes = [TimedProcess(job, arrays_path) for job in group]
        for process in processes:
            process.wait_until_compiled()
        for process in processes:
            timings[process.job] = process.measure_timing()
    return timings


def count_flops(key: str, arrays: Arrays) -> float:
    """Counts the operations in the network's matrix products, counting a backward pass as two forward ones."""
    if key == "fisher":
        weights = sum(
            arrays[f"{part}_{layer}.kernel"].size for part in ("encoder", "decoder") for layer in ("hidden", "output")
        )
        return 2 * 3 * 2 * weights * len(arrays["normal"])  # the scores double the forward pass
    step_counts = {
        "encoder_1": 16,
        "encoder_2": 8,
        "lstm.input": 8,
        "attention_1": 8,
        "attention_2": 8,
        "head_1": 1,
        "head_2": 1,
    }
    if key != "caelstm_inference":
        step_counts |= {"decoder_1": 8, "decoder_2": 16}
    forward = 2 * (
        8 * arrays["lstm.recurrent"].size
        + sum(count * arrays[f"{name}.kernel"].size for name, count in step_counts.items())
    )
    return forward * (len(arrays["test_windows"]) if key == "caelstm_inference" else 3 * len(arrays["windows"]))


def list_peer_jobs(peers: list[str], key: str) -> list[Job]:
    jobs = []
    for peer in peers:
        caelstm_variants, fisher_variants = VARIANTS[DEVICE.value][peer]
        for variant in fisher_variants if key == "fisher" else caelstm_variants:
            jobs.append(Job(peer, key, variant))
    return jobs


def validate_outputs(job: Job, timing: dict, expected: list[float]) -> dict:
    """Returns a peer's timing, after checking that its outputs equal `expected`."""
    difference = float(np.abs(np.divide(timing.pop("outputs"), expected) - 1).max())
    if not difference <= MAX_OUTPUT_DIFFERENCE:
        raise RuntimeError(f"{job} computes another function: its outputs differ by {difference:.2g}.")
    return timing | {"output_difference": difference}


def is_installed_for_peers(module: str) -> bool:
    """Returns whether the interpreter `--peer_python` can find `module`."""
    code = f"import importlib.util, sys; sys.exit(importlib.util.find_spec({module!r}) is None)"
    return subprocess.run([PEER_PYTHON.value, "-c", code], check=False).returncode == 0


def main(_: list[str]) -> None:
    import jax

    from cmapss_jax.training.devices import get_cpu_count
    from experiments.peers.with_jax import MATMUL_SIZE, make_shared_arrays

    peers = [peer for peer, module in MODULES.items() if is_installed_for_peers(module)]
    if "torch" not in peers:
        raise SystemExit(
            f"{PEER_PYTHON.value} has no torch. Install experiments/peers/requirements.txt; see --peer_python."
        )
    jax.config.update("jax_platforms", "cpu")  # this process leaves a GPU to those that are timed
    arrays = make_shared_arrays()
    seed_count = SEEDS.value or (32 if DEVICE.value == "gpu" else 1)
    multi_seed_variant = f"seeds_{seed_count}"

    jobs = [Job("jax", "matmul", "shipped")]
    for key in KEYS.value:
        jobs += [Job("jax", key, "shipped"), *list_peer_jobs(peers, key)]
        if seed_count > 1 and key != "caelstm_inference":
            jobs.append(Job("jax", key, multi_seed_variant))
    with tempfile.TemporaryDirectory() as scratch:
        arrays_path = Path(scratch, "arrays.npz")
        np.savez(arrays_path, **arrays)
        timings = time_jobs(jobs, arrays_path)

    matmul = timings[jobs[0]]
    rate = 2 * MATMUL_SIZE**3 / matmul["seconds"]
    report: dict = {"speedup": {}, "peers": peers, "device": matmul["device"], "processor": describe_processor()}
    report |= {"cores": get_cpu_count(), "matmul_gflops": rate / 1e9, "timings": {}}
    for key in KEYS.value:
        jax_timing = timings[Job("jax", key, "shipped")]
        expected = jax_timing.pop("outputs")
        peer_timings = {}
        for job in list_peer_jobs(peers, key):
            peer_timings[f"{job.framework}_{job.variant}"] = validate_outputs(job, timings[job], expected)
        jax_timing["matmul_rate_fraction"] = count_flops(key, arrays) / jax_timing["seconds"] / rate
        if Job("jax", key, multi_seed_variant) in timings:
            jax_timing[f"{multi_seed_variant}_over_one"] = (
                timings[Job("jax", key, multi_seed_variant)]["seconds"] / jax_timing["seconds"]
            )
        report["timings"][key] = {"cmapss_jax": jax_timing} | peer_timings
        report["speedup"][key] = min(peer["seconds"] for peer in peer_timings.values()) / jax_timing["seconds"]
    print(json.dumps(report["speedup"], indent=1))
    if OUT.value:
        with atomic_write(OUT.value) as temporary_path:
            temporary_path.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    app.run(main)
