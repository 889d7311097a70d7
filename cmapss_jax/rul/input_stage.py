"""The input stage of `caelstm`, `cnn` and the recurrent networks: pooling, noise and trend gain. No paper has it."""

import chex
import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array

from cmapss_jax.configs.rul import InputStageConfig
from cmapss_jax.models.layers import sample_bytes
from cmapss_jax.rul.windowed import Windows

DISABLED_INPUT_STAGE = {"max_step_count": None, "input_noise": 0.0, "trend_gain": 0.0}
_READING_NOISE_WIDTH, _LEVEL_NOISE_WIDTH = 0.5, 0.7  # of the uniform input noise, in z-scores


def apply_input_stage(network: nn.Module, windows: Windows, config: InputStageConfig, training: bool) -> Windows:
    """Pools the windows, adds noise from `network`'s dropout stream if `training`, and amplifies the trend."""
    chex.assert_rank(windows, 3)
    steps = pool_windows(windows, config.max_step_count)
    if training and config.input_noise:
        steps = add_input_noise(network.make_rng("dropout"), steps, config.input_noise)
    return amplify_trend(steps, config.trend_gain)


def pool_windows(windows: Windows, max_step_count: int | None) -> Windows:
    """Averages equal blocks of rows into at most `max_step_count` steps. The first row pads the first block."""
    block_size = -(-len(windows) // (max_step_count or len(windows)))
    padded = jnp.pad(windows, [(-len(windows) % block_size, 0), (0, 0), (0, 0)], mode="edge")
    blocks = padded.reshape(-1, block_size, *windows.shape[1:])
    return sum((blocks[:, index] for index in range(1, block_size)), blocks[:, 0]) / block_size


def add_input_noise(key: Array, windows: Windows, scale: float) -> Windows:
    """Adds uniform noise to each reading and each sensor's level, so that a network cannot memorize its units."""
    uniform = sample_bytes(key, (len(windows) + 1, *windows.shape[1:])) / 255 - 0.5
    return windows + _READING_NOISE_WIDTH * scale * uniform[1:] + _LEVEL_NOISE_WIDTH * scale * uniform[0]


def amplify_trend(windows: Windows, gain: float) -> Windows:
    """Amplifies deviations from the window mean, which are small relative to it and otherwise learned slowly."""
    return windows + gain * (windows - windows.mean(axis=0))
