"""Baseline window models without recurrence. Each network maps windows to the RUL as a fraction of the cap."""

import dataclasses
from typing import Any, ClassVar

import chex
import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from cmapss_jax.configs.rul import CNNConfig, PlainNetworkConfig
from cmapss_jax.models.layers import apply_dense, apply_dropout, convolve
from cmapss_jax.rul.input_stage import DISABLED_INPUT_STAGE, apply_input_stage
from cmapss_jax.rul.windowed import OUTPUT_OFFSET, WindowModel, Windows


class CNNNetwork(nn.Module):
    """Five convolutions over time, shared between sensors, and one dense layer (Li et al. 2018)."""

    config: CNNConfig

    @nn.compact
    def __call__(self, windows: Windows, training: bool) -> Float[Array, " batch"]:
        feature_maps = apply_input_stage(self, windows, self.config, training)[..., None]
        for index, (filter_count, width) in enumerate([(10, 10)] * 4 + [(1, 3)]):
            feature_maps = jnp.tanh(convolve(feature_maps, filter_count, width, f"convolution_{index + 1}"))
        hidden = feature_maps.swapaxes(0, 1).reshape(windows.shape[1], -1)
        if training:
            hidden = apply_dropout(self.make_rng("dropout"), hidden, self.config.dropout)
        return apply_dense(jnp.tanh(apply_dense(hidden, 100, "head_1")), 1, "head_2")[:, 0] + OUTPUT_OFFSET


class TCNNetwork(nn.Module):
    """A temporal convolutional network: residual blocks of causal convolutions whose dilation doubles."""

    width: int
    dropout: float
    kernel_size: int = 3

    @nn.compact
    def __call__(self, windows: Windows, training: bool) -> Float[Array, " batch"]:
        chex.assert_rank(windows, 3)
        hidden, block_index = apply_dense(windows, self.width, "input"), 0
        while len(hidden) > 1:
            residual = hidden
            for layer_index in range(2):
                name = f"block_{block_index}_{layer_index}"
                residual = nn.relu(convolve(residual, self.width, self.kernel_size, name, causal=True))
                if training:
                    residual = apply_dropout(self.make_rng("dropout"), residual, self.dropout)
            # Only the last step is used, so keeping every second step is equivalent to doubling the dilation.
            hidden = (hidden + residual)[(len(hidden) - 1) % 2 :: 2]
            block_index += 1
        return nn.Dense(1, kernel_init=nn.initializers.zeros)(hidden[-1])[:, 0] + OUTPUT_OFFSET


class TransformerNetwork(nn.Module):
    """A pre-norm Transformer encoder whose tokens are patches of `patch_length` cycles."""

    width: int
    dropout: float
    patch_length: int = 3
    layer_count: int = 2
    head_count: int = 2

    @nn.compact
    def __call__(self, windows: Windows, training: bool) -> Float[Array, " batch"]:
        window_length, batch_size, sensor_count = windows.shape
        padded = jnp.pad(windows, [(-window_length % self.patch_length, 0), (0, 0), (0, 0)], mode="edge")
        patches = padded.swapaxes(0, 1).reshape(batch_size, -1, self.patch_length * sensor_count)
        positions = self.param("positions", nn.initializers.normal(1.0), (patches.shape[1], self.width))
        tokens = nn.Dense(self.width)(patches) + positions

        dropout = nn.Dropout(self.dropout, deterministic=not training)
        qkv_size = self.head_count * -(-self.width // self.head_count)
        for _ in range(self.layer_count):
            attention = nn.MultiHeadAttention(self.head_count, qkv_features=qkv_size)
            tokens += dropout(attention(nn.LayerNorm()(tokens)))
            hidden = nn.gelu(nn.Dense(2 * self.width)(nn.LayerNorm()(tokens)))
            tokens += dropout(nn.Dense(self.width)(hidden))
        summary = nn.LayerNorm()(tokens).mean(axis=1)
        return nn.Dense(1, kernel_init=nn.initializers.zeros)(summary)[:, 0] + OUTPUT_OFFSET


@dataclasses.dataclass(frozen=True)
class CNN(WindowModel):
    """The `cnn` model."""

    Config = CNNConfig
    config: CNNConfig

    @classmethod
    def network(cls, config: CNNConfig) -> nn.Module:
        return CNNNetwork(config)

    @classmethod
    def get_paper_preset(cls, subset: str | None) -> dict[str, Any]:
        return super().get_paper_preset(subset) | DISABLED_INPUT_STAGE


@dataclasses.dataclass(frozen=True, kw_only=True)
class _PlainNetworkModel(WindowModel):
    """A window model whose network takes `width` and `dropout`."""

    Config = PlainNetworkConfig
    network_class: ClassVar[type]
    config: PlainNetworkConfig

    @classmethod
    def network(cls, config: PlainNetworkConfig) -> nn.Module:
        return cls.network_class(config.width, config.dropout)


class TCN(_PlainNetworkModel):
    """The `tcn` model."""

    network_class = TCNNetwork


class Transformer(_PlainNetworkModel):
    """The `transformer` model."""

    network_class = TransformerNetwork
