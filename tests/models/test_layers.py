import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cmapss_jax.models import layers

KEY = jax.random.key(0)
INPUTS = np.random.default_rng(0).standard_normal((7, 3, 4), np.float32)


def test_lstm_matches_flax():
    lstm = layers.LSTM(5)
    variables = jax.jit(lstm.init)(KEY, INPUTS)

    def apply_reference(variables, inputs):
        params = variables["params"]
        input_kernels, recurrent_kernels, biases = (
            jnp.split(array, 4, axis=-1)
            for array in (params["input"]["kernel"], params["recurrent"], params["input"]["bias"])
        )
        cell = {f"i{gate}": {"kernel": kernel} for gate, kernel in zip("ifgo", input_kernels)}
        cell |= {
            f"h{gate}": {"kernel": kernel, "bias": bias + (gate == "f")}
            for gate, kernel, bias in zip("ifgo", recurrent_kernels, biases)
        }
        return nn.RNN(nn.LSTMCell(5), time_major=True).apply({"params": {"cell": cell}}, inputs)

    def compute_value_and_grad(apply):
        return jax.jit(jax.value_and_grad(lambda *args: jnp.sin(3 * apply(*args)).sum(), (0, 1)))(variables, INPUTS)

    chex.assert_trees_all_close(compute_value_and_grad(lstm.apply), compute_value_and_grad(apply_reference), atol=2e-5)


@pytest.mark.parametrize("width", [3, 10])
@pytest.mark.parametrize("padding", ["SAME", "CAUSAL"])
def test_convolution_matches_flax(width, padding):
    class Convolution(nn.Module):
        @nn.compact
        def __call__(self, inputs):
            return layers.convolve(inputs, 2, width, "layer", causal=padding == "CAUSAL")

    actual, variables = jax.jit(Convolution().init_with_output)(KEY, INPUTS)
    params = variables["params"]["layer"]
    reference_variables = {"params": params | {"kernel": params["kernel"].reshape(width, 4, 2)}}
    expected = nn.Conv(2, (width,), padding=padding).apply(reference_variables, INPUTS.swapaxes(0, 1))
    np.testing.assert_allclose(actual, expected.swapaxes(0, 1), atol=1e-5)


def test_dropout_preserves_mean():
    outputs = np.asarray(jax.jit(layers.apply_dropout, static_argnums=2)(KEY, np.ones((301, 101)), 0.4))
    assert (outputs == 0).mean() == pytest.approx(0.4, abs=0.01)
    assert outputs.mean() == pytest.approx(1, abs=0.02)
