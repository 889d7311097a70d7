"""Configs that several models or commands share."""

import dataclasses

from cmapss_jax.settings import Settings, setting

SCALED_DEFAULT_HELP = "Default: {} for lifetimes of about 200 cycles; otherwise scaled with the fleet's lifetimes."


@dataclasses.dataclass(frozen=True)
class NetworkConfig(Settings):
    """Training hyperparameters of a neural network. Each model overrides the defaults."""

    epochs: int = setting(12, "Number of passes over the training data.", 1, 10_000)
    batch_size: int = setting(64, "Number of examples per training step.", 1, 65_536)
    learning_rate: float = setting(2e-3, "Learning rate of Adam.", 1e-8, 1e6)


@dataclasses.dataclass(frozen=True)
class SeedConfig(Settings):
    """The random seed of a command."""

    seed: int = setting(0, "Seed of all random number generators.", 0, 2**31 - 1)


@dataclasses.dataclass(frozen=True)
class SimulationConfig(SeedConfig):
    """Parameters of `simulate`."""

    units: int = setting(100, "Number of units to simulate.", 1, 50_000)
    regimes: int = setting(6, "Number of operating regimes to simulate.", 1, 6)
