"""Time-major layers, written for speed inside a scanned epoch. Sequences have shape [time, batch, features]."""

import math

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt8

type _Arrays = tuple[Array, ...]


def apply_dense(
    inputs: Float[Array, "*batch channels"], feature_count: int, name: str, use_bias: bool = True
) -> Float[Array, "*batch features"]:
    """Applies a dense layer as one two-dimensional matrix product, for any leading axes."""
    outputs = nn.Dense(feature_count, use_bias=use_bias, name=name)(inputs.reshape(-1, inputs.shape[-1]))
    return outputs.reshape(*inputs.shape[:-1], feature_count)


def convolve(
    inputs: Float[Array, "time *batch channels"], feature_count: int, width: int, name: str, causal: bool = False
) -> Float[Array, "time *batch features"]:
    """Convolves over time with "same" or causal padding, as shifted slices and one matrix product.

    On a CPU, the gradient of XLA's convolution is over ten times slower inside a scan.
    """
    left_padding = width - 1 if causal else (width - 1) // 2
    padded = jnp.pad(inputs, [(left_padding, width - 1 - left_padding)] + [(0, 0)] * (inputs.ndim - 1))
    patches = jnp.concatenate([padded[shift : shift + len(inputs)] for shift in range(width)], axis=-1)
    return apply_dense(patches, feature_count, name)


def convolve_and_pool(
    inputs: Float[Array, "time batch channels"], feature_count: int, name: str
) -> Float[Array, "time/2 batch features"]:
    """Applies a convolution of width 3 and average pooling of width 2. Both are linear, so pooling runs first."""
    chex.assert_rank(inputs, 3)
    padded = jnp.pad(inputs, [(1, 1), (0, 0), (0, 0)]).reshape(-1, 2, *inputs.shape[1:])
    even, odd = padded[:, 0], padded[:, 1]
    patches = [even[:-1] + odd[:-1], odd[:-1] + even[1:], even[1:] + odd[1:]]
    return apply_dense(jnp.concatenate(patches, axis=-1) / 2, feature_count, name)


def convolve_transposed(
    inputs: Float[Array, "time batch channels"], feature_count: int, name: str
) -> Float[Array, "2*time batch features"]:
    """Doubles the time axis with a transposed convolution of width 2 and stride 2."""
    step_count, batch_size, _ = inputs.shape
    pairs = apply_dense(inputs, 2 * feature_count, name).reshape(step_count, batch_size, 2, feature_count)
    return pairs.swapaxes(1, 2).reshape(2 * step_count, batch_size, feature_count)


def _activate_gates(gates: Array) -> _Arrays:
    def apply_sigmoid(logits: Array) -> Array:
        return 0.5 * jnp.tanh(0.5 * logits) + 0.5

    input_gate, forget_gate, candidate, output_gate = jnp.split(gates, 4, axis=-1)
    return apply_sigmoid(input_gate), apply_sigmoid(forget_gate), jnp.tanh(candidate), apply_sigmoid(output_gate)


def _run_lstm_forward(projected_inputs: Array, kernel: Array) -> tuple[Array, _Arrays]:
    def run_step(carry: _Arrays, inputs: Array) -> tuple[_Arrays, _Arrays]:
        cell, hidden = carry
        gates = inputs + hidden @ kernel
        input_gate, forget_gate, candidate, output_gate = _activate_gates(gates)
        new_cell = forget_gate * cell + input_gate * candidate
        hidden = output_gate * jnp.tanh(new_cell)
        return (new_cell, hidden), (hidden, gates, cell)

    zeros = jnp.zeros((projected_inputs.shape[1], len(kernel)), projected_inputs.dtype)
    hidden, gates, cells = jax.lax.scan(run_step, (zeros, zeros), projected_inputs)[1]
    return hidden, (hidden, gates, cells, kernel)


def _run_lstm_backward(residuals: _Arrays, d_outputs: Array) -> tuple[Array, Array]:
    hidden, gates, cells, kernel = residuals
    transposed_kernel = kernel.T

    def run_step(carry: _Arrays, inputs: _Arrays) -> tuple[_Arrays, Array]:
        d_cell, d_hidden = carry
        d_output, gates, cell = inputs
        input_gate, forget_gate, candidate, output_gate = _activate_gates(gates)
        tanh_cell = jnp.tanh(forget_gate * cell + input_gate * candidate)
        d_hidden = d_hidden + d_output
        d_cell = d_cell + d_hidden * output_gate * (1 - tanh_cell**2)
        gate_cotangents = [
            d_cell * candidate * input_gate * (1 - input_gate),
            d_cell * cell * forget_gate * (1 - forget_gate),
            d_cell * input_gate * (1 - candidate**2),
            d_hidden * tanh_cell * output_gate * (1 - output_gate),
        ]
        d_gates = jnp.concatenate(gate_cotangents, axis=-1)
        return (d_cell * forget_gate, d_gates @ transposed_kernel), d_gates

    zeros = jnp.zeros_like(hidden[0])
    d_gates = jax.lax.scan(run_step, (zeros, zeros), (d_outputs, gates, cells), reverse=True)[1]
    # The kernel's gradient is one product over all steps, where autodiff would compute one per step.
    return d_gates, hidden[:-1].reshape(-1, len(kernel)).T @ d_gates[1:].reshape(-1, kernel.shape[1])


@jax.custom_vjp
def _run_lstm(projected_inputs: Array, kernel: Array) -> Array:
    return _run_lstm_forward(projected_inputs, kernel)[0]


_run_lstm.defvjp(_run_lstm_forward, _run_lstm_backward)


class LSTM(nn.Module):
    """An LSTM that returns every hidden state. The gate order is input, forget, candidate, output."""

    features: int

    @nn.compact
    def __call__(self, inputs: Float[Array, "time batch channels"]) -> Float[Array, "time batch features"]:
        chex.assert_rank(inputs, 3)
        kernel = self.param("recurrent", nn.initializers.lecun_normal(), (self.features, 4 * self.features))
        forget_bias = jnp.repeat(jnp.array([0.0, 1.0, 0.0, 0.0]), self.features)
        return _run_lstm(apply_dense(inputs, 4 * self.features, "input") + forget_bias, kernel)


def apply_attention(
    states: Float[Array, "time batch channels"], feature_count: int, name: str
) -> tuple[Float[Array, "batch channels"], Float[Array, "time batch"]]:
    """Applies additive attention over time. Returns the context vector and the attention weights."""
    chex.assert_rank(states, 3)
    hidden = jnp.tanh(apply_dense(states, feature_count, f"{name}_1"))
    weights = nn.softmax(apply_dense(hidden, 1, f"{name}_2", use_bias=False), axis=0)
    return (weights * states).sum(axis=0), weights[..., 0]


def sample_bytes(key: Array, shape: tuple[int, ...]) -> UInt8[Array, "..."]:
    """Samples uniform integers in 0..255. JAX draws 32 bits per value, and noise and dropout need only 8."""
    size = math.prod(shape)
    random_bits = jax.random.bits(key, (-(-size // 4),), jnp.uint32)
    return jax.lax.bitcast_convert_type(random_bits, jnp.uint8).ravel()[:size].reshape(shape)


def apply_dropout(key: Array, inputs: Float[Array, "..."], rate: float) -> Float[Array, "..."]:
    """Applies inverted dropout, with `rate` rounded to a multiple of 1/256."""
    threshold = round(256 * rate)
    return jnp.where(sample_bytes(key, inputs.shape) >= threshold, inputs * (256 / (256 - threshold)), 0)
