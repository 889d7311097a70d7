"""Hyperparameters of the remaining useful life (RUL) models."""

import dataclasses

from cmapss_jax.configs.common import SCALED_DEFAULT_HELP, NetworkConfig
from cmapss_jax.errors import InputError
from cmapss_jax.settings import Settings, setting


@dataclasses.dataclass(frozen=True)
class WearConfig(Settings):
    """Hyperparameters of `wear`, the Bayesian degradation model."""

    components: int = setting(4, "Number of Gaussians in the mixture prior.", 1, 16)


@dataclasses.dataclass(frozen=True)
class TreesConfig(Settings):
    """Hyperparameters of `trees`, the survival forest."""

    trees: int = setting(96, "Number of trees in the survival forest.", 8, 2000)


@dataclasses.dataclass(frozen=True)
class HistoryConfig(NetworkConfig, WearConfig, TreesConfig):
    """Hyperparameters of `history`, the stacked ensemble. Those of training apply to its posterior network."""

    epochs: int = 24
    batch_size: int = 256
    learning_rate: float = 8e-3
    components: int = 7
    width: int = setting(32, "Size of each hidden layer.", 1, 4096)
    sampled_units: int = setting(12_000, "Units sampled from the degradation model per ensemble member.", 1, 100_000)


@dataclasses.dataclass(frozen=True)
class WindowConfig(NetworkConfig):
    """Hyperparameters of every sliding-window model. Subclass it to add fields for a new model."""

    anneal: bool = setting(True, "Warm the learning rate up, then decay it to zero.")
    weight_decay: float = setting(0.0, "Decoupled weight decay, as in AdamW.", 0, 1e3)
    dropout: float = setting(0.3, "Dropout rate.", 0, 0.95)
    window: int = setting(30, "Window length, in rows.", 1, 500)
    training_cap: float | None = setting(None, f"Cap on the RUL labels. {SCALED_DEFAULT_HELP.format(125)}", 1e-9, 1e9)
    loss: str = setting("mse", "Training loss.", choices=("mse", "mae"))
    paper_sensors: bool = setting(False, "On C-MAPSS columns, use only the 14 sensors of the CAELSTM paper.")


@dataclasses.dataclass(frozen=True)
class InputStageConfig(WindowConfig):
    """Hyperparameters of a window model whose network starts with our input stage, which no paper specifies."""

    epochs: int = 5
    weight_decay: float = 0.5
    window: int = 72
    max_step_count: int | None = setting(12, "A longer window is averaged in blocks, to at most this many.", 1, 500)
    input_noise: float = setting(1.0, "Scale of the noise added to training windows; 0 disables it.", 0, 100)
    trend_gain: float = setting(4.0, "Gain applied to the change within a window; 0 disables it.", 0, 100)


@dataclasses.dataclass(frozen=True)
class CAELSTMConfig(InputStageConfig):
    """Hyperparameters of `caelstm`, the convolutional autoencoder with an attention-based LSTM."""

    max_step_count: int | None = 24
    reconstruction_weight: float = setting(0.1, "Weight of the reconstruction loss; 0 disables it.", 0, 1e3)
    attention: bool = setting(True, "Apply attention over the recurrent states.")
    filter_count: int = setting(32, "Number of filters in the autoencoder's convolutions.", 1, 1024)
    latent_size: int = setting(16, "Dimension of the latent space.", 1, 1024)
    lstm_size: int = setting(64, "Size of the LSTM state.", 1, 1024)
    attention_size: int = setting(16, "Size of the attention layer.", 1, 1024)
    head_size: int = setting(64, "Size of the hidden layer of the regression head.", 1, 1024)


@dataclasses.dataclass(frozen=True)
class CNNConfig(InputStageConfig):
    """Hyperparameters of `cnn`."""

    epochs: int = 4
    weight_decay: float = 0.0
    window: int = 96
    input_noise: float = 0.3


@dataclasses.dataclass(frozen=True)
class PlainNetworkConfig(WindowConfig):
    """Hyperparameters of `tcn` and `transformer`."""

    window: int = 45
    dropout: float = 0.1
    width: int = setting(32, "Size of each hidden layer.", 1, 4096)


@dataclasses.dataclass(frozen=True)
class RecurrentConfig(InputStageConfig):
    """Hyperparameters of the configurable recurrent network. Each of its presets overrides some defaults."""

    dropout: float = 0.1
    front_end: str = setting("none", "The layer before the recurrent ones.", choices=("none", "convolution", "pca"))
    principal_components: int = setting(5, "Largest number of components that --front_end=pca keeps.", 1, 1024)
    cells: tuple[str, ...] = setting(("lstm",), "The cell of each recurrent layer.", choices=("rnn", "gru", "lstm"))
    width: int = setting(32, "Size of each hidden layer.", 1, 4096)
    width_multiplier: int = setting(1, "Size of each recurrent layer relative to the previous one.", 1, 8)
    bidirectional: bool = setting(False, "Run each recurrent layer over the window in both directions.")
    self_attention: bool = setting(False, "Apply a residual self-attention layer to the recurrent states.")
    attention: bool = setting(False, "Apply attention over the recurrent states.")
    head_size: int | None = setting(None, "Size of the regression head's hidden layers. Default: --width.", 1, 1024)
    head_layer_count: int = setting(1, "Number of hidden layers in the regression head.", 0, 8)
    quantile_head: bool = setting(False, "Train quantiles with the pinball loss, and predict their median.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.cells:
            raise InputError("--cells is empty. Give at least one cell, as in --cells=gru,lstm.")
