"""An adapter that gives a Flax NNX module the pure `init` and `apply` of a Linen module."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import nnx, traverse_util
from jaxtyping import Array, PyTree

from cmapss_jax.errors import InputError


@dataclasses.dataclass(frozen=True)
class NNXNetwork:
    """The NNX module, or constructor of one, that `make_network(config)` returns.

    Modules compare by identity, so this holds their factory instead, and equal adapters share a compiled program.
    `nnx.bridge.ToLinen` takes no instance, and its variables have integer keys and metadata, which a run cannot store.
    """

    make_network: Callable[[Any], Any]
    config: Any

    def init(self, key: Array, windows: Array, training: bool) -> PyTree:
        """Returns the initial variables: "params", and "state" if the module has any, such as batch statistics."""
        return _get_variables(self._make_module(key, windows))

    def apply(
        self, variables: PyTree, windows: Array, training: bool, rngs: Mapping | None = None, mutable: Any = False
    ) -> Any:
        """Calls the module. Unless `mutable` is False, it also returns the updated collections named in it."""
        key = rngs["dropout"] if rngs else jax.random.key(0)
        module = self._make_module(key, windows)
        state = nnx.state(module)
        for collection in variables.values():
            nnx.replace_by_pure_dict(state, collection)
        nnx.update(module, state)
        _reseed_streams(module, key)
        (module.train if training else module.eval)()
        keywords = {"training": training} if "training" in inspect.signature(module).parameters else {}
        outputs = module(windows, **keywords)
        if mutable is False:
            return outputs
        return outputs, {name: values for name, values in _get_variables(module).items() if name in mutable}

    def _make_module(self, key: Array, windows: Array) -> Any:
        network = self.make_network(self.config)
        if isinstance(network, nnx.Module):
            return nnx.clone(network)
        try:
            return network(windows.shape[-1], rngs=nnx.Rngs(key))
        except TypeError as error:
            raise InputError(
                f"network(config) returned {network!r}, expected a Linen module, an NNX module, or an NNX constructor "
                f"with the arguments (sensor_count, rngs). Calling it raised: {error}"
            ) from error


def _get_variables(module: nnx.Module) -> dict[str, PyTree]:
    """Returns the module's non-empty collections as nested dicts of arrays, with string keys."""
    _, params, _, state = nnx.split(module, nnx.Param, (nnx.RngState, nnx.Intermediate), ...)
    arrays = traverse_util.flatten_dict({"params": nnx.to_pure_dict(params), "state": nnx.to_pure_dict(state)})
    return traverse_util.unflatten_dict({tuple(map(str, path)): array for path, array in arrays.items()})


def _reseed_streams(module: nnx.Module, key: Array) -> None:
    """Gives every random stream its own key. `nnx.reseed` would give equal keys to two dropout layers."""
    stream_keys = (node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.RngKey))
    for index, stream_key in enumerate(stream_keys):
        stream_key.set_value(jax.random.split(jax.random.fold_in(key, index), stream_key.shape))
