"""Our causal filter bank: four exponentially weighted means of each sensor, and contrasts between them."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from cmapss_jax.data.fleet import Fleet
from cmapss_jax.preprocess import causal

SHORT, MEDIUM, LONG, EXPANDING = range(4)  # indices of the running means
MIN_LOG_DECAY = -40
_RELATIVE_TIME_CONSTANTS = np.array([4 / 30, 2 / 3, 4 / 3, np.inf])  # multiples of the nominal span
_MIN_BETWEEN_UNIT_STD = 0.3  # in noise standard deviations


class Contrasts[T](NamedTuple):
    """Linear combinations of the running means, each of shape [rows, sensors] or [sensors, rows]."""

    trend: T  # the recent rate of change
    drift: T  # the displacement from the unit's own history
    jump: T  # a step in the last few rows
    level: T  # the mean of the whole history


def compute_contrasts[T: (np.ndarray, jax.Array)](running_means: T, drift_allowance: float | T) -> Contrasts[T]:
    """Computes the contrasts of `running_means`, whose axis 1 indexes the four time constants."""
    short, medium, long, expanding = (running_means[:, index] for index in (SHORT, MEDIUM, LONG, EXPANDING))
    trend = medium - long - drift_allowance * (long - expanding)
    return Contrasts[Any](trend=trend, drift=medium - expanding, jump=short - long, level=expanding)


@dataclasses.dataclass(frozen=True)
class FilterBank:
    """Converts z-scores to detector inputs, and those to running means.

    Attributes:
        cycle_step: Cycles between rows in the training data.
        time_constants: Time constants of the running means, in rows, shape [4].
        noise_scale: The z-score of one input unit, shape [sensor_count]. Inputs have unit noise variance, as the
            decoder's likelihood assumes.
        between_unit_std: Standard deviation of the nominal mean inputs across units, shape [sensor_count].
        drift_allowance: Fraction of the long-run drift subtracted from the trend, so that slow, steady degradation
            raises no early alarm.
    """

    cycle_step: float
    time_constants: np.ndarray
    noise_scale: np.ndarray
    between_unit_std: np.ndarray
    drift_allowance: float = 0.2

    def scale_inputs(self, z_scores: np.ndarray) -> np.ndarray:
        """Converts `z_scores`, shape [row_count, sensor_count], to inputs."""
        return np.divide(z_scores, self.noise_scale, order="C")

    def compute_running_means(self, fleet: Fleet, inputs: np.ndarray) -> np.ndarray:
        """Filters `inputs` to shape [row_count, 4, sensor_count]. Weights decay with elapsed cycles, not rows."""
        elapsed_steps = (fleet.cycles - causal.shift_within_units(fleet, fleet.cycles, 0)) / self.cycle_step
        log_decay = -elapsed_steps.astype(np.float32)[:, None] / self.time_constants
        decay = np.exp(np.clip(log_decay, MIN_LOG_DECAY, 0))
        weights = np.ones((len(inputs), 1), np.float32)
        return causal.apply_filter_bank(fleet, inputs, weights, decay, np.arange(len(inputs)))[0]

    def compute_contrasts(self, running_means: np.ndarray) -> Contrasts[np.ndarray]:
        """Computes the contrasts of `running_means`, shape [row_count, 4, sensor_count]."""
        return compute_contrasts(running_means, self.drift_allowance)

    def compute_standardized_drift(self, running_means: np.ndarray) -> np.ndarray:
        """Computes the drift that fault modes are classified by, shape [row_count, sensor_count]."""
        return self.compute_contrasts(running_means).drift / self.between_unit_std

    def scale_contributions(self, changes: np.ndarray) -> np.ndarray:
        """Scales `changes` for ranking sensors: by the larger of the between-unit and noise standard deviations."""
        return changes / np.maximum(self.between_unit_std, 1)


def fit_filter_bank(
    cycle_step: float, nominal_span: int, noise_scale: np.ndarray, unit_means: np.ndarray
) -> FilterBank:
    """Fits the bank to a nominal span in rows and to the nominal mean inputs, shape [unit_count, sensor_count]."""
    time_constants = (nominal_span * _RELATIVE_TIME_CONSTANTS).astype(np.float32)
    between_unit_std = np.maximum(unit_means.std(axis=0), _MIN_BETWEEN_UNIT_STD).astype(np.float32)
    return FilterBank(cycle_step, time_constants, noise_scale, between_unit_std)
