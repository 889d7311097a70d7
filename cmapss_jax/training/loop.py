"""The training loop: shuffling, logging, selection of the best epoch, and checkpoints."""

import functools
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import PyTree
from rich.console import Console
from rich.progress import Progress

from cmapss_jax.errors import DivergedError, InputError
from cmapss_jax.training.devices import plan_layout
from cmapss_jax.training.step import (
    StepConfig,
    compile_epoch,
    compile_init,
    eval_step,
    merge_variables,
    split_variables,
)
from cmapss_jax.training.task import Callback, EpochResult, Task, TrainingResult

_EVAL_BLOCK_SIZE = 64
_MAX_TRAINING_SAMPLE_SIZE = 2048

type NamedArrays = dict[str, np.ndarray]


class Checkpoints(Protocol):
    """Storage for the state of an unfinished training: a flat dict with keys such as "group_0.flat_params"."""

    def load(self) -> NamedArrays | None:
        """Returns the latest saved state, or None."""

    def save(self, epoch: int, get_state: Callable[[], NamedArrays]) -> None:
        """Saves `get_state()`, or skips a save that closely follows another. `epoch` counts over all groups."""


def train(
    tasks: Sequence[Task],
    checkpoints: Checkpoints | None = None,
    progress: bool = False,
    callback: Callback | None = None,
) -> list[TrainingResult]:
    """Trains each task. Tasks that share a compiled epoch train in parallel, and such groups run sequentially.

    Args:
        tasks: One specification per network.
        checkpoints: Storage to resume from and to save to.
        progress: Whether to show a progress bar on a terminal.
        callback: Called with an `EpochResult` for each task after each epoch.

    Returns:
        One result per task, in the order of `tasks`.
    """
    groups: dict[Hashable, list[int]] = {}
    for task_index, task in enumerate(tasks):
        groups.setdefault(get_compilation_key(task), []).append(task_index)
    saved_state = (checkpoints.load() if checkpoints else None) or {}
    results: dict[int, TrainingResult] = {}
    finished_state: NamedArrays = {}
    epoch_offset = 0
    console = Console(stderr=True)
    with Progress(console=console, disable=not (progress and console.is_terminal), transient=True) as bar:
        bar_id = bar.add_task("Training", total=sum(len(tasks[indices[0]].rates) for indices in groups.values()))
        for group_index, task_indices in enumerate(groups.values()):
            group, prefix = TaskGroup([tasks[index] for index in task_indices]), f"group_{group_index}."
            if any(name.startswith(prefix) for name in saved_state):
                group.restore_state(prefix, saved_state)
            get_state = functools.partial(group.export_state, prefix, finished_state)
            for epoch in range(group.completed_epoch_count, group.epoch_count):
                log_row = group.run_epoch(epoch)
                if checkpoints:
                    checkpoints.save(epoch_offset + epoch, get_state)
                if callback:
                    for member, variables in enumerate(group.unstack_variables(group.get_current_variables())):
                        metrics = {name: float(values[member]) for name, values in log_row.items()}
                        callback(EpochResult(task_indices[member], epoch + 1, metrics, variables))
                bar.update(bar_id, completed=epoch_offset + epoch + 1)
            for member, variables in enumerate(group.unstack_variables(group.best_variables)):
                log = {name: values[member] for name, values in group.log.items()}
                results[task_indices[member]] = TrainingResult(variables, log)
            epoch_offset += group.epoch_count
            if checkpoints:
                finished_state = get_state()
    return [results[task_index] for task_index in range(len(tasks))]


def get_compilation_key(task: Task) -> Hashable:
    """Returns the static properties of a task. Tasks with equal keys differ only in array values."""
    arrays, treedef = jax.tree.flatten((task.data, task.initial_params))
    shapes = tuple((array.shape, array.dtype) for array in arrays)
    sizes = task.rates.shape, task.batch_size, task.micro_batch_size, task.single_threaded
    return task.objective, task.optimiser, task.weight_decay, sizes, treedef, shapes


class TaskGroup:
    """The data, train state and log of tasks with one compilation key. Every array has a leading member axis."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self.tasks, task = tasks, tasks[0]
        self.epoch_count, self.completed_epoch_count = len(task.rates), 0
        self._variable_shapes = jax.eval_shape(task.objective.init, jax.random.key(0), task.data)
        if task.initial_params is not None:
            chex.assert_trees_all_equal_shapes(task.initial_params, self._variable_shapes)
        params, model_state = split_variables(self._variable_shapes)
        shapes, treedef = jax.tree.flatten(params)
        # Splitting a batch into micro-batches would change batch statistics, such as BatchNorm's.
        layout = plan_layout(len(tasks), task.batch_size, None if model_state else task.micro_batch_size)
        self.config = StepConfig(
            task.objective, task.optimiser, task.weight_decay, layout, task.single_threaded, treedef, tuple(shapes)
        )
        self._train_epoch = compile_epoch(self.config)
        self._sharding = NamedSharding(layout.mesh, PartitionSpec("members"))

        self.data = jax.tree.map(self._stack_on_devices, *(task.data for task in tasks))
        initial_params = jax.tree.map(self._stack_on_devices, *(task.initial_params for task in tasks))
        rngs = self._make_rngs(0)
        self.state = compile_init(self.config)(_sample_keys(rngs), self.data, initial_params, self._get_rates(0))
        self._training_samples = [_sample_training_indices(task, rng) for task, rng in zip(tasks, rngs)]
        self._eval_indices = self._make_eval_indices()
        self.best_variables = jax.tree.map(np.array, self.get_current_variables())
        self.best_losses = np.full(len(tasks), np.inf, np.float32)
        self.log: NamedArrays = {}  # each of shape [member_count, epoch_count]

    def run_epoch(self, epoch: int) -> NamedArrays:
        """Trains for `epoch`, counted from 0, and returns its log row: one [member_count] array per metric."""
        rngs = self._make_rngs(epoch + 1)
        batch_indices = np.stack([self._sample_batches(task, epoch, rng) for task, rng in zip(self.tasks, rngs)])
        self.state, losses, metrics = self._train_epoch(
            self.state, _sample_keys(rngs), self.data, batch_indices, self._get_rates(epoch), self._eval_indices
        )
        log_row = self._make_log_row(*jax.device_get((losses, metrics)))
        self.log = self.log or self._make_empty_log(log_row)
        for name, values in log_row.items():
            self.log[name][:, epoch] = values
        self.completed_epoch_count = epoch + 1
        self._update_best_variables(epoch, log_row)
        return log_row

    def get_current_variables(self) -> PyTree:
        """Returns `(flat_params, model_state)` on the host."""
        return jax.device_get((self.state.flat_params, self.state.model_state))

    def unstack_variables(self, variables: PyTree) -> list[PyTree]:
        """Converts `(flat_params, model_state)` to one pytree per member, structured like `Objective.init`'s."""
        members = (jax.tree.map(lambda array, i=index: array[i], variables) for index in range(len(self.tasks)))
        return [merge_variables(self.config.unflatten_params(flat), model_state) for flat, model_state in members]

    def export_state(self, prefix: str, earlier_state: NamedArrays) -> NamedArrays:
        """Returns `earlier_state` plus all that this group needs to resume, under keys that start with `prefix`."""
        leaves = jax.tree.leaves_with_path(self._get_checkpoint_tree())
        return earlier_state | {prefix + _format_key(path): np.array(leaf) for path, leaf in leaves}

    def restore_state(self, prefix: str, saved_state: NamedArrays) -> None:
        """Inverts `export_state`. Raises `InputError` if an array is missing or has another shape."""

        def restore_leaf(path: jax.tree_util.KeyPath, expected: np.ndarray) -> np.ndarray:
            name = prefix + _format_key(path)
            if name not in saved_state or saved_state[name].shape != expected.shape:
                actual = f"has shape {saved_state[name].shape}" if name in saved_state else "is missing"
                raise InputError(
                    f"Cannot resume from the checkpoint: {name} {actual}, expected shape {expected.shape}. "
                    "Delete the interrupted run's directory or restore the original config."
                )
            return np.array(saved_state[name])

        task = self.tasks[0]
        evaluate = functools.partial(eval_step, task.objective)
        metric_shapes = jax.eval_shape(evaluate, self._variable_shapes, task.data, self._eval_indices[0, 0])
        zeros = {name: np.zeros(self._eval_indices.shape) for name in metric_shapes}
        self.log = self._make_empty_log(self._make_log_row(np.zeros(len(self.tasks)), zeros))
        tree = jax.tree.map_with_path(restore_leaf, self._get_checkpoint_tree())
        self.completed_epoch_count = int(tree["completed_epoch_count"][0])
        self.best_losses, self.best_variables = tree["best_losses"], tree["best_variables"]
        self.log = {name: tree["log"][name] for name in self.log}  # JAX sorts the keys of a dict
        self.state = jax.device_put(self.state._make(tree[name] for name in self.state._fields), self._sharding)

    def _get_checkpoint_tree(self) -> dict[str, PyTree]:
        return self.state._asdict() | {
            "completed_epoch_count": np.array([self.completed_epoch_count]),
            "best_losses": self.best_losses,
            "best_variables": self.best_variables,
            "log": self.log,
        }

    def _update_best_variables(self, epoch: int, log_row: NamedArrays) -> None:
        current_leaves = jax.tree.leaves(self.get_current_variables())
        for member, task in enumerate(self.tasks):
            has_validation = len(task.validation_indices) > 0
            loss_name = "validation_loss" if has_validation else "training_loss"
            for name in (loss_name, "minimised_loss"):
                if not np.isfinite(log_row[name][member]):
                    raise DivergedError(
                        f"{name} is {log_row[name][member]} at epoch {epoch + 1} for member {member} "
                        f"(learning_rate={task.rates.max():.3g}). Reduce --learning_rate."
                    )
            if log_row[loss_name][member] < self.best_losses[member]:
                for best_leaf, current_leaf in zip(jax.tree.leaves(self.best_variables), current_leaves):
                    best_leaf[member] = current_leaf[member]
                if has_validation and epoch >= task.first_eligible_epoch:
                    self.best_losses[member] = log_row[loss_name][member]

    def _make_empty_log(self, log_row: NamedArrays) -> NamedArrays:
        return {name: np.full((len(self.tasks), self.epoch_count), np.nan, np.float32) for name in log_row}

    def _make_log_row(self, losses: np.ndarray, metrics: NamedArrays) -> NamedArrays:
        log_row = {}
        for name in ("loss", *sorted(metrics.keys() - {"loss"})):
            training, validation = np.full((2, len(self.tasks)), np.nan, np.float32)
            for member, task in enumerate(self.tasks):
                values, sample_size = metrics[name][member].ravel(), len(self._training_samples[member])
                training[member] = values[:sample_size].mean()
                if len(task.validation_indices):
                    validation[member] = values[sample_size : sample_size + len(task.validation_indices)].mean()
            log_row |= {f"training_{name}": training, f"validation_{name}": validation}
        return log_row | {"minimised_loss": losses}

    def _get_rates(self, epoch: int) -> np.ndarray:
        return np.stack([task.rates[epoch] for task in self.tasks]).astype(np.float32)

    def _stack_on_devices(self, *arrays: Any) -> jax.Array:
        """Stacks one array per member on that member's devices. JAX arrays do not pass through the host."""
        if not isinstance(arrays[0], jax.Array):
            return jax.device_put(np.stack(arrays), self._sharding)
        shape = (len(arrays), *arrays[0].shape)
        shards = []
        for device, (members, *_) in self._sharding.addressable_devices_indices_map(shape).items():  # ty: ignore[not-iterable]
            shards.append(jnp.stack(jax.device_put(arrays[members], device)))
        return jax.make_array_from_single_device_arrays(shape, self._sharding, shards)

    def _make_eval_indices(self) -> np.ndarray:
        """Returns [member_count, block_count, block_size]: the training sample, the validation indices, padding."""
        indices = [np.r_[sample, task.validation_indices] for sample, task in zip(self._training_samples, self.tasks)]
        multiple = self.config.layout.data_shard_count * _EVAL_BLOCK_SIZE
        padded_length = -(-max(map(len, indices)) // multiple) * multiple
        padded = np.stack([np.resize(member_indices, padded_length) for member_indices in indices])
        return padded.astype(np.int32).reshape(len(self.tasks), -1, _EVAL_BLOCK_SIZE)

    def _make_rngs(self, stream_index: int) -> list[np.random.Generator]:
        # Each epoch has its own stream, so that a resumed run makes the same draws as an uninterrupted one.
        return [np.random.default_rng([stream_index, *task.seed]) for task in self.tasks]

    def _sample_batches(self, task: Task, epoch: int, rng: np.random.Generator) -> np.ndarray:
        """Returns shuffled indices, shape [step_count, micro_batch_count, example_count]."""
        step_count = task.rates.shape[1]
        indices = np.resize(rng.permutation(task.sample_indices(epoch, rng)), step_count * task.batch_size)
        return indices.reshape(step_count, self.config.layout.micro_batch_count, -1).astype(np.int32)


def _format_key(path: jax.tree_util.KeyPath) -> str:
    """Joins a pytree path with dots, escaping characters outside [A-Za-z0-9_.] as hexadecimal code points."""
    key = jax.tree_util.keystr(path, simple=True, separator=".")
    return re.sub(r"[^A-Za-z0-9_.]", lambda match: f"_{ord(match[0]):x}_", key)


def _sample_keys(rngs: Sequence[np.random.Generator]) -> np.ndarray:
    return np.stack([rng.integers(2**32, size=2, dtype=np.uint32) for rng in rngs])


def _sample_training_indices(task: Task, rng: np.random.Generator) -> np.ndarray:
    """Samples about as many training examples as there are validation examples, to compute comparable metrics."""
    indices = task.sample_indices(len(task.rates) - 1, rng)
    sample_size = np.clip(len(task.validation_indices), _EVAL_BLOCK_SIZE, _MAX_TRAINING_SAMPLE_SIZE)
    return rng.choice(indices, min(sample_size, len(indices)), replace=False)
