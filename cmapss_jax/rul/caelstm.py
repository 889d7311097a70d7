"""CAELSTM: a convolutional autoencoder, an LSTM and attention (Elsherif et al. 2025, Scientific Reports 15, 26251).

Our copy of the paper has no method section, no tables and no section numbers, and its only numbered equations are the
metrics. Sections are therefore cited by heading. The method, in order:

1. Use 14 sensors and no operating settings ("Sensor selection"): `windowed.PAPER_SENSORS`.
2. Standardize each sensor to z-scores ("Data normalization"): `preprocess.scaling.fit_scaler`.
3. Cap the RUL labels at 125 cycles ("Piecewise degradation model"): `windowed.compute_capped_labels`.
4. Form windows of 30 cycles with stride 1 ("Time window processing"): `transforms.make_window_indices`.
5. Map each window to an RUL with the three components ("Experimental setting and description"): `CAELSTMNetwork`.
6. Train for 25 epochs, with each subset's learning rate, batch size and dropout (the three "Impact of" sections):
   `WindowModel.get_paper_preset`.
7. Report RMSE (Eq. 26), MAE (Eq. 27) and the asymmetric score (Eq. 28): `metrics.regression`.

Our reading: the order and sizes of the layers, the joint reconstruction loss, and the mean squared error as the default
loss (the text at Eq. 27 calls MAE a loss function; `loss="mae"` selects it).

Our additions: the `input_stage` (`max_step_count=None`, `input_noise=0` and `trend_gain=0` disable it), standardization
per operating regime, and IPCW for censored units.
"""

import dataclasses
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from cmapss_jax.configs.rul import CAELSTMConfig
from cmapss_jax.models import layers
from cmapss_jax.rul.input_stage import apply_input_stage, pool_windows
from cmapss_jax.rul.windowed import OUTPUT_OFFSET, WindowModel, Windows

LATENT_STRIDE = 4  # input steps per latent step, after two pooling layers
_MAX_OUTPUT = 1.1  # above 1, so that the sigmoid reaches the RUL cap without saturating


class CAELSTMNetwork(nn.Module):
    """Maps windows to the RUL as a fraction of the cap, and to the weighted reconstruction loss."""

    config: CAELSTMConfig

    @nn.compact
    def __call__(self, windows: Windows, training: bool) -> tuple[Float[Array, " batch"], Float[Array, ""]]:
        latents = self.encode_windows(apply_input_stage(self, windows, self.config, training))
        reconstruction_loss = self.compute_reconstruction_loss(
            latents, pool_windows(windows, self.config.max_step_count)
        )
        return self.predict_rul(self.summarize_sequence(latents), training), reconstruction_loss

    def encode_windows(self, windows: Windows) -> Float[Array, "steps batch latent"]:
        """Applies the encoder: two convolutions over time, each followed by average pooling."""
        padded = jnp.pad(windows, [(-len(windows) % LATENT_STRIDE, 0), (0, 0), (0, 0)])
        hidden = nn.relu(layers.convolve_and_pool(padded, self.config.filter_count, "encoder_1"))
        return layers.convolve_and_pool(hidden, self.config.latent_size, "encoder_2")

    def compute_reconstruction_loss(self, latents: Float[Array, "steps batch latent"], windows: Windows) -> Array:
        """Applies the decoder, two transposed convolutions, and returns its weighted mean squared error."""
        if not self.config.reconstruction_weight:
            return jnp.zeros(())
        hidden = nn.relu(layers.convolve_transposed(latents, self.config.filter_count, "decoder_1"))
        reconstruction = layers.convolve_transposed(hidden, windows.shape[-1], "decoder_2")[-len(windows) :]
        return self.config.reconstruction_weight * jnp.mean((reconstruction - windows) ** 2)

    def summarize_sequence(self, latents: Float[Array, "steps batch latent"]) -> Float[Array, "batch features"]:
        """Applies the LSTM, and concatenates its last state with the attention-weighted mean of its states."""
        states = layers.LSTM(self.config.lstm_size, name="lstm")(latents)
        last_state = states[-1]
        if not self.config.attention:
            return last_state
        context, weights = layers.apply_attention(states, self.config.attention_size, "attention")
        self.sow("intermediates", "attention", weights)
        return jnp.concatenate([last_state, context], axis=-1)

    def predict_rul(self, summary: Float[Array, "batch features"], training: bool) -> Float[Array, " batch"]:
        """Applies the regression head: a dense layer, dropout and a scaled sigmoid."""
        hidden = nn.relu(layers.apply_dense(summary, self.config.head_size, "head_1"))
        if training:
            hidden = layers.apply_dropout(self.make_rng("dropout"), hidden, self.config.dropout)
        return _MAX_OUTPUT * nn.sigmoid(layers.apply_dense(hidden, 1, "head_2")[:, 0] + OUTPUT_OFFSET)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CAELSTM(WindowModel):
    """The `caelstm` model."""

    Config = CAELSTMConfig
    config: CAELSTMConfig

    @classmethod
    def network(cls, config: CAELSTMConfig) -> nn.Module:
        return CAELSTMNetwork(config)

    @classmethod
    def get_paper_preset(cls, subset: str | None) -> dict[str, Any]:
        """Returns the paper's hyperparameters, with our input noise and trend gain but without pooling."""
        return super().get_paper_preset(subset) | {"max_step_count": None, "input_noise": 1.0, "trend_gain": 4.0}
