"""The inputs and outputs of the training loop: objectives, training specifications and results."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import numpy as np
import pandas as pd
from jaxtyping import Array, Int, PyTree

LOSS_COLUMNS = ("training_loss", "validation_loss")
_WARMUP_FRACTION = 0.02

type OptimizerFactory = Callable[[Any], Any]  # maps a learning rate to an optax optimizer, as `optax.sgd` does


class Objective(Protocol):
    """A network and its loss. It must be hashable, because it is the cache key of the compiled epoch."""

    def __hash__(self) -> int: ...

    def init(self, key: Array, data: PyTree, /) -> PyTree:
        """Initializes the variables. As in Flax, collections other than "params" are model state."""

    def sample_noise(self, key: Array, example_count: int, /) -> Array:
        """Samples the noise of one batch before the epoch starts, or returns `key` if the noise is large."""

    def compute_loss(self, params: PyTree, data: PyTree, example_indices: Int[Array, " batch"], noise: Array, /) -> Any:
        """Computes the mean training loss of a batch. A stateful network returns `(loss, new_model_state)`."""

    def compute_metrics(self, params: PyTree, data: PyTree, example_indices: Int[Array, " batch"], /) -> Any:
        """Computes each example's loss in evaluation mode, shape [batch], or a dict of such arrays with "loss"."""


@dataclasses.dataclass(frozen=True)
class Task:
    """The training specification of one network.

    Attributes:
        objective: The network and its loss.
        data: A pytree of NumPy or JAX arrays, which stays on the device.
        sample_indices: Maps `(epoch, rng)` to that epoch's training indices into `data`.
        validation_indices: Indices that select the best epoch. If empty, the last epoch is kept.
        rates: The learning rate schedule, shape [epoch_count, step_count].
        batch_size: Examples per step.
        seed: The seed of initialization, shuffling and noise.
        micro_batch_size: Examples whose activations fit in a CPU's cache.
        first_eligible_epoch: The first epoch, counted from 0, that validation may select.
        single_threaded: Whether the matrix products are too small to gain from threads.
        initial_params: Variables to start from, instead of `objective.init`.
        optimiser: The optimizer factory. The default is Adam with the gradient norm clipped at 10.
        weight_decay: Decoupled weight decay, as in AdamW.
    """

    objective: Objective
    data: PyTree
    sample_indices: Callable[[int, np.random.Generator], np.ndarray]
    validation_indices: np.ndarray
    rates: np.ndarray
    batch_size: int
    seed: tuple[int, ...]
    micro_batch_size: int | None = None
    first_eligible_epoch: int = 0
    single_threaded: bool = False
    initial_params: PyTree = None
    optimiser: OptimizerFactory | None = None
    weight_decay: float = 0.0


@dataclasses.dataclass(frozen=True)
class TrainingResult:
    """A network's variables at the selected epoch, and its log of one [epoch_count] array per metric.

    `training_*` and `validation_*` metrics are both computed in evaluation mode after each epoch. `minimised_loss` is
    the training objective averaged over the epoch's steps, including noise, dropout and penalties.
    """

    params: PyTree
    log: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class EpochResult:
    """The argument of a callback: one network after one epoch."""

    member: int  # the index of the task
    epoch: int  # counted from 1
    metrics: dict[str, float]  # this epoch's row of the log
    params: PyTree


type Callback = Callable[[EpochResult], object]


def make_learning_rates(peak_rate: float, epoch_count: int, step_count: int, anneal: bool = True) -> np.ndarray:
    """Returns rates [epoch_count, step_count]: linear warmup times cosine decay if `anneal`, otherwise constant."""
    if not anneal:
        return np.full((epoch_count, step_count), peak_rate, float)
    total_step_count = epoch_count * step_count
    progress = (np.arange(total_step_count).reshape(epoch_count, step_count) + 0.5) / total_step_count
    warmup = np.minimum(progress / _WARMUP_FRACTION, 1)
    return peak_rate * (warmup * (1 + np.cos(np.pi * progress)) / 2)


def scheduled_rates(schedule: Callable[[Any], Any], epoch_count: int, step_count: int) -> np.ndarray:
    """Evaluates an optax schedule at every training step.

    Args:
        schedule: Maps global step numbers to learning rates.
        epoch_count: Number of epochs.
        step_count: Steps per epoch.

    Returns:
        The value of `Task.rates`, shape [epoch_count, step_count].
    """
    step_numbers = np.arange(epoch_count * step_count).reshape(epoch_count, step_count)
    return np.broadcast_to(schedule(step_numbers), step_numbers.shape)


def make_training_log(members: Sequence[TrainingResult]) -> pd.DataFrame:
    """Builds a table with one row per member and epoch: `member`, `epoch` and every logged metric."""
    tables = []
    for member_index, member in enumerate(members):
        epochs = np.arange(1, len(member.log["training_loss"]) + 1)
        tables.append(pd.DataFrame({"member": member_index, "epoch": epochs, **member.log}))
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=["member", "epoch", *LOSS_COLUMNS])


def stack_members(params: Sequence[PyTree]) -> dict:
    """Stacks the members' parameters into one pytree with a leading member axis."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *params)
