"""The configurable recurrent window model: a front end, recurrent layers, attention, and a point or quantile head."""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from cmapss_jax import transforms
from cmapss_jax.configs.rul import RecurrentConfig
from cmapss_jax.errors import InputError
from cmapss_jax.models import layers
from cmapss_jax.preprocess.scaling import Readings
from cmapss_jax.rul.input_stage import DISABLED_INPUT_STAGE, apply_input_stage
from cmapss_jax.rul.windowed import OUTPUT_OFFSET, WindowModel, WindowObjective, Windows, WindowTrainingData
from cmapss_jax.training.task import Task

type States = Float[Array, "steps batch features"]

QUANTILE_LEVELS = (0.05, 0.25, 0.5, 0.75, 0.95)
_FLAX_CELLS = {"rnn": nn.SimpleCell, "gru": nn.GRUCell}


class RecurrentNetwork(nn.Module):
    """Maps windows to the RUL as a fraction of the cap: the median, if the head predicts quantiles."""

    config: RecurrentConfig

    def __call__(self, windows: Windows, training: bool) -> Float[Array, " batch"]:
        outputs = self.compute_outputs(windows, training)
        return outputs[:, outputs.shape[1] // 2]

    @nn.compact
    def compute_outputs(self, windows: Windows, training: bool) -> Float[Array, "batch outputs"]:
        """Computes one output per window, or with `quantile_head` one for each of `QUANTILE_LEVELS`."""
        config = self.config
        hidden = self._summarize_sequence(self._apply_front_end(apply_input_stage(self, windows, config, training)))
        if training:
            hidden = layers.apply_dropout(self.make_rng("dropout"), hidden, config.dropout)
        for index in range(config.head_layer_count):
            hidden = nn.relu(layers.apply_dense(hidden, config.head_size or config.width, f"head_{index + 1}"))
        output_count = len(QUANTILE_LEVELS) if config.quantile_head else 1
        outputs = layers.apply_dense(hidden, output_count, f"head_{config.head_layer_count + 1}") + OUTPUT_OFFSET
        return jnp.sort(outputs, axis=1) if config.quantile_head else outputs  # so that quantiles do not cross

    def _apply_front_end(self, steps: Windows) -> States:
        if self.config.front_end == "convolution":
            return nn.relu(layers.convolve(steps, self.config.width, 3, "convolution"))
        if self.config.front_end == "pca":
            sensor_count = steps.shape[-1]
            shape = sensor_count, min(sensor_count, self.config.principal_components)
            mean = self.variable("pca", "mean", jnp.zeros, sensor_count).value
            return (steps - mean) @ self.variable("pca", "axes", jnp.zeros, shape).value
        return steps

    def _summarize_sequence(self, states: States) -> Float[Array, "batch features"]:
        """Returns each direction's final state, and with `attention` the attention-weighted mean of the states."""
        config = self.config
        for index, cell in enumerate(config.cells):
            width, name = config.width * config.width_multiplier**index, f"{cell}_{index + 1}"
            directions = [_apply_recurrent_layer(states, cell, width, name)]
            if config.bidirectional:
                directions.append(_apply_recurrent_layer(states[::-1], cell, width, f"{name}_reverse")[::-1])
            states = jnp.concatenate(directions, axis=-1)
        if config.self_attention:
            states += nn.MultiHeadAttention(1, name="self_attention")(states.swapaxes(0, 1)).swapaxes(0, 1)
        summaries = [states[-1, :, :width], states[0, :, width:]]  # the second is empty without `bidirectional`
        if config.attention:
            context, weights = layers.apply_attention(states, config.width, "attention")
            self.sow("intermediates", "attention", weights)
            summaries.append(context)
        return jnp.concatenate(summaries, axis=-1)


def _apply_recurrent_layer(inputs: States, cell: str, width: int, name: str) -> States:
    if cell == "lstm":
        return layers.LSTM(width, name=name)(inputs)
    return jnp.asarray(nn.RNN(_FLAX_CELLS[cell](width, name=name), time_major=True)(inputs))


class QuantileObjective(WindowObjective):
    """The IPCW-weighted pinball loss at `QUANTILE_LEVELS`. The median's `loss_name` error selects the epoch."""

    def compute_loss(self, params: PyTree, data: PyTree, example_indices: Array, key: Array) -> tuple[Array, PyTree]:
        windows = data["values"][data["windows"][example_indices].T]
        quantiles = self.network.apply(params, windows, True, rngs={"dropout": key}, method="compute_outputs")
        residuals = data["targets"][example_indices, None] - quantiles
        losses = residuals * (jnp.array(QUANTILE_LEVELS) - (residuals < 0))
        return jnp.mean(data["weights"][example_indices, None] * losses), {}


def fit_pca(values: np.ndarray, component_count: int) -> dict[str, np.ndarray]:
    """Returns the `mean` [sensors] and the leading principal `axes` [sensors, components] of `values`."""
    mean = values.mean(axis=0)
    axes = np.linalg.eigh((values - mean).T @ (values - mean)).eigenvectors
    return {"mean": mean, "axes": axes[:, ::-1][:, :component_count]}


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecurrentModel(WindowModel):
    """The base class of the models in `recurrent_presets`, which differ only in the defaults of their `Config`."""

    Config = RecurrentConfig
    config: RecurrentConfig

    @classmethod
    def network(cls, config: RecurrentConfig) -> nn.Module:
        return RecurrentNetwork(config)

    @classmethod
    def get_paper_preset(cls, subset: str | None) -> dict[str, Any]:
        return super().get_paper_preset(subset) | DISABLED_INPUT_STAGE

    @classmethod
    def tasks(cls, prepared: WindowTrainingData, config: Any, seed: int) -> list[Task]:
        """Builds the training specification, with a PCA of the training units and the pinball loss if configured."""
        (task,) = super().tasks(prepared, config, seed)
        if config.front_end == "pca":
            pca = fit_pca(prepared.readings.values[~prepared.is_validation], config.principal_components)
            task = dataclasses.replace(task, data=task.data | {"fitted_variables": {"pca": pca}})
        if config.quantile_head:
            objective = QuantileObjective(cls.network(config), config.loss, prepared.labels.rul_cap)
            task = dataclasses.replace(task, objective=objective)
        return [task]

    def estimate_quantiles(self, readings: Readings, row_indices: np.ndarray) -> np.ndarray:
        """Predicts uncalibrated quantiles of the capped RUL, if the model was trained with `quantile_head`.

        Args:
            readings: The preprocessed fleet.
            row_indices: The last row of each window, shape [row_count].

        Returns:
            The quantiles at `QUANTILE_LEVELS` in cycles, shape [row_count, 5].
        """
        if not self.config.quantile_head:
            raise InputError("This model has quantile_head=False. Train it with --quantile_head.")
        indices = transforms.make_window_indices(readings.fleet.time_index, row_indices, self.config.window)
        apply = functools.partial(self.network(self.config).apply, training=False, method="compute_outputs")
        with jax.default_matmul_precision("highest"):
            return self.rul_cap * np.clip(jax.jit(apply)(self.params, readings.values[indices.T]), 0, 1)
