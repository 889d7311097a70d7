"""The train state, the training step, and an epoch of steps compiled as one program for any number of members."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int, PyTree

from cmapss_jax.training.devices import DeviceLayout, get_compiler_options, is_cpu_backend
from cmapss_jax.training.task import Objective, OptimizerFactory

_MAX_GRADIENT_NORM = 10.0


class TrainState(NamedTuple):
    """The state that one member carries between steps."""

    flat_params: Float[Array, " params"]  # one vector, so that Adam is a few large operations and not many small ones
    model_state: dict[str, PyTree]
    optimizer_state: PyTree


@dataclasses.dataclass(frozen=True)
class StepConfig:
    """The static arguments of the step, and the cache key of its compilation."""

    objective: Objective
    optimizer_factory: OptimizerFactory | None
    weight_decay: float
    layout: DeviceLayout
    single_threaded: bool
    params_treedef: Any
    param_shapes: tuple[jax.ShapeDtypeStruct, ...]

    def unflatten_params(self, flat_params: Any) -> PyTree:
        """Reshapes a NumPy or JAX vector into the parameter pytree."""
        leaves, start = [], 0
        for leaf in self.param_shapes:
            leaves.append(flat_params[start : start + leaf.size].reshape(leaf.shape))
            start += leaf.size
        return jax.tree.unflatten(self.params_treedef, leaves)


def split_variables(variables: PyTree) -> tuple[PyTree, dict[str, PyTree]]:
    """Splits the output of `Objective.init` into trainable parameters and model state."""
    if not isinstance(variables, Mapping) or "params" not in variables:
        return variables, {}
    model_state = dict(variables)
    return {"params": model_state.pop("params")}, model_state


def merge_variables(params: PyTree, model_state: dict[str, PyTree]) -> PyTree:
    """Inverts `split_variables`."""
    return params | model_state if model_state else params


def init_train_state(
    config: StepConfig, key: Array, data: PyTree, variables: PyTree, rates: Float[Array, " steps"]
) -> TrainState:
    """Creates the state before the first step, from `variables` or, if that is None, from `Objective.init`."""
    params, model_state = split_variables(config.objective.init(key, data) if variables is None else variables)
    flat_params = ravel_pytree(params)[0]
    return TrainState(flat_params, model_state, _make_optimizer(config, rates[0]).init(flat_params))


def train_step(
    config: StepConfig, data: PyTree, state: TrainState, inputs: tuple[Array, Array, Array]
) -> tuple[TrainState, Float[Array, ""]]:
    """Applies one optimizer update for `inputs = (example_indices, noise, rate)`. Returns the new state and loss."""
    example_indices, noise, rate = inputs
    loss, gradient, model_state = _compute_gradient(config, state, data, example_indices, noise)
    optimizer: Any = _make_optimizer(config, rate)
    update, optimizer_state = optimizer.update(gradient, state.optimizer_state, state.flat_params)
    if config.weight_decay:
        update -= rate * config.weight_decay * state.flat_params  # decoupled, as in AdamW
    return TrainState(state.flat_params + update, model_state, optimizer_state), loss


def eval_step(objective: Objective, variables: PyTree, data: PyTree, example_indices: Array) -> dict[str, Array]:
    """Computes the objective's per-example metrics, always as a dict of [batch] arrays."""
    metrics = objective.compute_metrics(variables, data, example_indices)
    return dict(metrics) if isinstance(metrics, Mapping) else {"loss": metrics}


def train_epoch(
    config: StepConfig,
    state: TrainState,
    key: Array,
    data: PyTree,
    batch_indices: Int[Array, "steps micro_batches examples"],
    rates: Float[Array, " steps"],
    eval_indices: Int[Array, "blocks block_size"],
) -> tuple[TrainState, Float[Array, ""], dict[str, Float[Array, "blocks block_size"]]]:
    """Scans `train_step` over this device's micro-batches. Returns the new state, the mean loss and eval metrics."""
    chex.assert_rank([batch_indices, rates, eval_indices], [3, 1, 2])
    noise = _sample_epoch_noise(config, key, batch_indices)
    state, losses = jax.lax.scan(functools.partial(train_step, config, data), state, (batch_indices, noise, rates))
    variables = merge_variables(config.unflatten_params(state.flat_params), state.model_state)
    metrics = jax.lax.map(functools.partial(eval_step, config.objective, variables, data), eval_indices)
    return state, losses.mean(), metrics


def _sample_epoch_noise(config: StepConfig, key: Array, batch_indices: Array) -> Array:
    """Samples noise from one key per micro-batch, so that the draws do not depend on the device count."""
    step_count, local_count, example_count = batch_indices.shape
    keys = jax.random.split(key, (step_count, config.layout.micro_batch_count))
    keys = jax.lax.dynamic_slice_in_dim(keys, jax.lax.axis_index("data_shards") * local_count, local_count, axis=1)
    noise = jax.vmap(lambda key: config.objective.sample_noise(key, example_count))(keys.reshape(-1, 2))
    return noise.reshape(step_count, local_count, *noise.shape[1:])


def _compute_gradient(
    config: StepConfig, state: TrainState, data: PyTree, example_indices: Array, noise: Array
) -> tuple[Float[Array, ""], Float[Array, " params"], dict[str, PyTree]]:
    """Computes the loss, flat gradient and new model state, averaged over all devices' micro-batches."""
    params = config.unflatten_params(state.flat_params)

    @functools.partial(jax.value_and_grad, has_aux=True)
    def compute_loss_and_gradient(params: PyTree, indices: Array, noise: Array) -> tuple[Array, PyTree]:
        output = config.objective.compute_loss(merge_variables(params, state.model_state), data, indices, noise)
        return output if isinstance(output, tuple) else (output, {})

    def accumulate_gradient(totals: PyTree, micro_batch: tuple[Array, Array]) -> tuple[PyTree, None]:
        (loss, _), gradient = compute_loss_and_gradient(params, *micro_batch)
        return jax.tree.map(jnp.add, totals, (loss, gradient)), None

    if len(example_indices) == 1:
        (loss, state_updates), gradient = compute_loss_and_gradient(params, example_indices[0], noise[0])
    else:
        zeros = jnp.zeros(()), jax.tree.map(jnp.zeros_like, params)
        (loss, gradient), _ = jax.lax.scan(accumulate_gradient, zeros, (example_indices, noise))
        state_updates = {}  # the batches of a stateful network are never split
    packed = ravel_pytree((loss, gradient))[0] / config.layout.micro_batch_count
    if config.layout.data_shard_count > 1:
        packed = jax.lax.psum(packed, "data_shards")
    return packed[0], packed[1:], state.model_state | dict(state_updates)


def _make_optimizer(config: StepConfig, rate: Array) -> optax.GradientTransformation:
    """Returns the transformation of the flat gradient at the traced `rate`.

    The rate is an input of the scan because a schedule under `optax.inject_hyperparams`, which adds step counters and
    a lookup, makes the step of a small network over 50% slower on a CPU.
    """
    if config.optimizer_factory is None:
        return optax.chain(optax.clip_by_global_norm(_MAX_GRADIENT_NORM), optax.adam(rate))
    optimizer = config.optimizer_factory(rate)  # may treat layers separately, so it gets unflattened pytrees

    def init_state(params: Any) -> PyTree:
        return optimizer.init(config.unflatten_params(params))

    def select_leaf(path: jax.tree_util.KeyPath, carried: Array, initial: Array) -> Array:
        return initial if jax.tree_util.GetAttrKey("hyperparams") in path else carried

    def compute_update(updates: Any, state: PyTree, params: Any = None) -> tuple[Array, PyTree]:
        # `optax.inject_hyperparams` reads its hyperparameters from the state, so they are refreshed from `init` at
        # each step. XLA removes the rest of that call.
        state = jax.tree.map_with_path(select_leaf, state, init_state(params))
        updates, state = optimizer.update(config.unflatten_params(updates), state, config.unflatten_params(params))
        return ravel_pytree(updates)[0], state

    return optax.GradientTransformation(init_state, compute_update)


@functools.lru_cache(maxsize=16)
def compile_init(config: StepConfig) -> Callable[..., TrainState]:
    """Returns the jitted `init_train_state`, with a leading member axis on every argument and result."""
    options = get_compiler_options(config.single_threaded)
    if is_cpu_backend():
        options |= {"xla_backend_optimization_level": 0}  # it runs only once
    sharded = _shard_over_members(init_train_state, config, (P("members"),) * 4, P("members"))
    return jax.jit(sharded, compiler_options=options)


@functools.lru_cache(maxsize=16)
def compile_epoch(config: StepConfig) -> Callable[..., tuple[TrainState, Array, dict[str, Array]]]:
    """Returns the jitted `train_epoch`, with a leading member axis on every argument and result."""
    member_spec, batch_spec, eval_spec = P("members"), P("members", None, "data_shards"), P("members", "data_shards")
    in_specs = (member_spec, member_spec, member_spec, batch_spec, member_spec, eval_spec)
    sharded = _shard_over_members(train_epoch, config, in_specs, (member_spec, member_spec, eval_spec))
    return jax.jit(sharded, compiler_options=get_compiler_options(config.single_threaded))


def _shard_over_members(
    function: Callable[..., PyTree], config: StepConfig, in_specs: tuple[P, ...], out_specs: PyTree
) -> Callable[..., PyTree]:
    member_function = functools.partial(function, config)

    def map_members(*arguments: PyTree) -> PyTree:
        if len(jax.tree.leaves(arguments)[0]) == 1:  # a loop would copy the member's data
            outputs = member_function(*jax.tree.map(lambda array: array[0], arguments))
            return jax.tree.map(lambda array: array[None], outputs)
        if config.layout.vectorize_members:
            return jax.vmap(member_function)(*arguments)
        return jax.lax.map(lambda member: member_function(*member), arguments)

    return jax.shard_map(map_members, mesh=config.layout.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
