"""Hyperparameters of the anomaly detectors."""

import dataclasses

from cmapss_jax.configs.common import SCALED_DEFAULT_HELP, NetworkConfig
from cmapss_jax.settings import Settings, setting


@dataclasses.dataclass(frozen=True)
class DetectorConfig(Settings):
    """Hyperparameters of every built-in detector."""

    healthy_cycles: int | None = setting(
        None, "Number of a new unit's first rows that are nominal. Default: 15% of a typical record.", 2, 1_000_000
    )
    false_alarm_rate: float = setting(0.05, "Target fraction of units with a false alarm.", 1e-4, 0.5)
    warning_horizon: float | None = setting(
        None, f"An alarm at a larger RUL is a false alarm. {SCALED_DEFAULT_HELP.format(125)}", 1e-9, 1e9
    )
    score: str = setting("decoder", "Score by reconstruction or in the latent space.", choices=("decoder", "latent"))
    regime_scaling: bool = setting(True, "Correct the sensors for the operating settings.")
    latent_size: int = setting(4, "Dimension of the latent space.", 1, 64)


@dataclasses.dataclass(frozen=True)
class AutoencoderConfig(DetectorConfig, NetworkConfig):
    """Hyperparameters of `fisher` and `vae`."""

    epochs: int = 30
    learning_rate: float = 5e-3
    components: int = setting(3, "Number of Gaussians in the mixture prior.", 1, 16)
    samples: int = setting(1, "Number of latent samples per example (L).", 1, 256)
    divergence_weight: float = setting(1.0, "Weight of the Fisher divergence, or of the VAE's KL divergence.", 0, 1e3)
    reconstruction_weight: float = setting(1.0, "Weight of the reconstruction loss; 0 disables it.", 0, 1e3)
    penalty_weight: float = setting(1.0, "Weight of the Fisher loss's input-gradient penalty (k).", 0, 1e3)
    duplication: int = setting(2, "Number of copies of each nominal row per epoch.", 1, 100)
    as_published: bool = setting(False, "Score each cycle independently against the 90th percentile, as in the paper.")
    hidden_size: int = setting(32, "Size of the hidden layer of the encoder and of the decoder.", 1, 1024)
