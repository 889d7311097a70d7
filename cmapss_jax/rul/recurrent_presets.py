"""Presets of the recurrent network: `lstm`, `gru`, and eight methods that the CAELSTM paper compares itself with.

Each of the eight is our reading of the method's name in that paper's comparison, not a reproduction of its own paper.
`lstm` is the comparison's Deep LSTM, and `cnn` stands in for its CNN. The network cannot express the other five:
MODBNE, the bi-RNN autoencoder, the chain graph, VAE-RNN and THGNN.
"""

import dataclasses
from typing import Any

from cmapss_jax.configs.rul import RecurrentConfig
from cmapss_jax.rul.recurrent import RecurrentModel


@dataclasses.dataclass(frozen=True)
class DeepLSTMConfig(RecurrentConfig):
    cells: tuple[str, ...] = ("lstm", "lstm")
    width_multiplier: int = 2
    head_layer_count: int = 2


class DeepLSTM(RecurrentModel):
    """The `lstm` model: two LSTMs and two dense layers (Zheng et al. 2017)."""

    Config = DeepLSTMConfig

    @classmethod
    def get_paper_preset(cls, subset: str | None) -> dict[str, Any]:
        """Returns the shared preset, with Zheng's dense layers of size 8."""
        return super().get_paper_preset(subset) | {"head_size": 8}


@dataclasses.dataclass(frozen=True)
class AttentionGRUConfig(RecurrentConfig):
    cells: tuple[str, ...] = ("gru",)
    attention: bool = True


class AttentionGRU(RecurrentModel):
    """The `gru` model: a GRU with attention. It follows no paper."""

    Config = AttentionGRUConfig


@dataclasses.dataclass(frozen=True)
class RNNConfig(RecurrentConfig):
    cells: tuple[str, ...] = ("rnn",)


class RNN(RecurrentModel):
    """The `rnn` model, our reading: a tanh RNN."""

    Config = RNNConfig


@dataclasses.dataclass(frozen=True)
class GRULSTMConfig(RecurrentConfig):
    cells: tuple[str, ...] = ("gru", "lstm")


class GRULSTM(RecurrentModel):
    """The `gru_lstm` model, our reading: a GRU, then an LSTM."""

    Config = GRULSTMConfig


@dataclasses.dataclass(frozen=True)
class AttentionLSTMConfig(RecurrentConfig):
    attention: bool = True


class AttentionLSTM(RecurrentModel):
    """The `attention_lstm` model, our reading: an LSTM with attention."""

    Config = AttentionLSTMConfig


@dataclasses.dataclass(frozen=True)
class PCALSTMConfig(RecurrentConfig):
    front_end: str = "pca"


class PCALSTM(RecurrentModel):
    """The `pca_lstm` model, our reading: an LSTM on principal components."""

    Config = PCALSTMConfig


@dataclasses.dataclass(frozen=True)
class CNNBGRUSAConfig(RecurrentConfig):
    front_end: str = "convolution"
    cells: tuple[str, ...] = ("gru",)
    bidirectional: bool = True
    self_attention: bool = True


class CNNBGRUSA(RecurrentModel):
    """The `cnn_bgru_sa` model, our reading: a convolution, a bidirectional GRU and self-attention."""

    Config = CNNBGRUSAConfig


@dataclasses.dataclass(frozen=True)
class ABGRUConfig(RecurrentConfig):
    cells: tuple[str, ...] = ("gru",)
    bidirectional: bool = True
    attention: bool = True


class ABGRU(RecurrentModel):
    """The `abgru` model, our reading: a bidirectional GRU with attention."""

    Config = ABGRUConfig


@dataclasses.dataclass(frozen=True)
class CNNLSTMAttentionConfig(RecurrentConfig):
    front_end: str = "convolution"
    attention: bool = True


class CNNLSTMAttention(RecurrentModel):
    """The `cnn_lstm_attention` model, our reading: a convolution, an LSTM and attention."""

    Config = CNNLSTMAttentionConfig


@dataclasses.dataclass(frozen=True)
class DeepQuantileRegressionConfig(RecurrentConfig):
    quantile_head: bool = True


class DeepQuantileRegression(RecurrentModel):
    """The `deep_quantile` model, our reading: an LSTM with a quantile head."""

    Config = DeepQuantileRegressionConfig
