"""This package, through the same training loop and forecast that its commands use."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from cmapss_jax.data.load import Source
from cmapss_jax.models.registry import make_config, model_class
from cmapss_jax.preprocess.scaling import Readings
from cmapss_jax.training.devices import describe_devices, use_all_cores
from cmapss_jax.training.loop import TaskGroup
from cmapss_jax.training.task import Task, TrainingResult
from cmapss_jax.transforms import make_window_indices
from experiments.peers.protocol import PARITY_EXAMPLE_COUNT, Arrays, Workload, serve_timing

MATMUL_SIZE = 2048


def prepare_paper_model(name: str, data: str, **overrides: int) -> tuple[Any, Any, Any]:
    """Returns the class, config and preprocessed data of a model under its paper preset."""
    config = make_config(name, "paper", None, overrides)
    model = model_class(name)
    return model, config, model.preprocess(Source(data).for_training()[0], config)


def build_paper_tasks(name: str, seed_count: int = 1, **overrides: int) -> list[Task]:
    """Returns a task for each seed, on FD001. The peers run no validation, so these validate on one example."""
    model, config, prepared = prepare_paper_model(name, "FD001", **overrides)
    tasks = []
    for seed in range(seed_count):
        tasks.append(dataclasses.replace(model.tasks(prepared, config, seed)[0], validation_indices=np.zeros(1, int)))
    return tasks


def make_initial_params(task: Task) -> dict:
    """Returns device-independent weights, perturbed so that the parity check covers the biases too."""
    rng = np.random.default_rng(0)
    with jax.default_device(jax.devices("cpu")[0]):
        params = jax.jit(task.objective.init)(jax.random.key(0), task.data)
    return jax.tree.map(lambda leaf: np.asarray(leaf) + rng.normal(0, 0.02, leaf.shape).astype(np.float32), params)


def make_inference_inputs() -> tuple[Any, Readings]:
    """Returns an untrained CAELSTM for FD004, and that subset's test file."""
    model, config, prepared = prepare_paper_model("caelstm", "FD004")
    params = make_initial_params(model.tasks(prepared, config, 0)[0])
    fitted = model.calibrate(prepared, config, [TrainingResult(params, {})], 0)
    schema = Source("FD004").for_training()[1]
    return fitted, fitted.scaler.apply(Source("FD004").load_inference_data(fitted.required_columns(schema)))


def make_shared_arrays() -> Arrays:
    """Returns the weights and data of every framework. The peers' windows are cut here, outside their timing."""
    (caelstm,), (fisher,) = build_paper_tasks("caelstm"), build_paper_tasks("fisher")
    rng = np.random.default_rng(0)
    arrays = {}
    for task in (caelstm, fisher):
        arrays |= traverse_util.flatten_dict(make_initial_params(task)["params"], sep=".")
    rows = caelstm.sample_indices(0, rng)
    readings = make_inference_inputs()[1]
    return arrays | {
        "windows": caelstm.data["values"][caelstm.data["windows"][rows]],
        "targets": caelstm.data["targets"][rows],
        "test_windows": readings.values[
            make_window_indices(readings.fleet.time_index, np.arange(len(readings.values)), 30)
        ],
        "normal": fisher.data[fisher.sample_indices(0, rng)],
        "noise": rng.standard_normal((PARITY_EXAMPLE_COUNT, 2), np.float32),
    }


def compute_parity_outputs(key: str, task: Task, arrays: Arrays) -> np.ndarray:
    """Returns the outputs that the peers must reproduce at the shared weights."""
    objective: Any = task.objective
    params = make_initial_params(task)
    with jax.default_matmul_precision("highest"):
        if key == "fisher":
            return jax.jit(objective.compute_example_losses)(
                params, arrays["normal"][:PARITY_EXAMPLE_COUNT].T, arrays["noise"].T[:, None]
            )
        windows = arrays["windows"][:PARITY_EXAMPLE_COUNT].swapaxes(0, 1)
        return np.append(*jax.jit(objective.network.apply, static_argnums=2)(params, windows, False))


def build_workload(key: str, variant: str, arrays: Arrays) -> Callable[[], Workload]:
    """Reads files and computes the outputs to compare, which the peers are not timed on either."""
    if key == "matmul":
        square, product = jax.numpy.ones((MATMUL_SIZE, MATMUL_SIZE)), jax.jit(jax.numpy.matmul)
        return lambda: (lambda: product(square, square).block_until_ready(), np.zeros(0))

    seed_count = int(variant.removeprefix("seeds_")) if variant.startswith("seeds_") else 1
    if key == "fisher":
        tasks = build_paper_tasks("fisher", seed_count)
    else:
        tasks = build_paper_tasks("caelstm", seed_count, batch_size=512 if key.endswith("512") else 32)
    outputs = compute_parity_outputs(key, tasks[0], arrays)

    if key == "caelstm_inference":
        model, readings = make_inference_inputs()
        return lambda: (lambda: model.forecast(readings, np.arange(len(readings.values))), outputs)

    def start_training() -> Workload:
        group = TaskGroup(tasks)
        return lambda: group.run_epoch(0), outputs

    return start_training


if __name__ == "__main__":
    use_all_cores()
    serve_timing(build_workload, device=describe_devices())
