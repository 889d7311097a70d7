"""Fits the built-in simulator to FD004's training engines, which have six regimes and two fault modes.

python -m experiments.fit_simulator    (5 s on two cores)
"""

import json
from pathlib import Path

import numpy as np
from absl import app, flags

import cmapss_jax
from cmapss_jax.preprocess.health_indicators import fit_health_projection
from cmapss_jax.preprocess.scaling import fit_scaler
from cmapss_jax.preprocess.trends import make_trend_smoother
from cmapss_jax.rul.degradation_em import fit_degradation_params
from experiments.common import load_training_fleet

DEFAULT_PATH = Path(cmapss_jax.__file__).with_name("simulator.json")
OUTPUT_PATH = flags.DEFINE_string("out", str(DEFAULT_PATH), "The file to write.")
PARAM_NAMES = ("mixture_weights", "log_life_mean", "log_life_std", "coefficients")


def round_to_list(array: np.ndarray, digit_count: int = 5) -> list:
    """Returns `array` as nested lists, rounded to `digit_count` significant digits."""
    array = np.where(np.abs(array) < 1e-9, 0, array)
    return np.vectorize(lambda value: float(f"{value:.{digit_count}g}"))(array).tolist()


def count_decimals(column: np.ndarray) -> int:
    return next(count for count in range(6) if np.allclose(column, column.round(count), 0, 1e-9))


def fit_regime(trends: np.ndarray, columns: np.ndarray) -> dict[str, list]:
    """Regresses `columns` on `trends`, whose last column is 1. The first three, the settings, get only a mean."""
    coefficients = np.linalg.lstsq(trends, columns)[0]
    coefficients[:-1, :3], coefficients[-1, :3] = 0, columns[:, :3].mean(axis=0)
    return {
        "mean": round_to_list(coefficients[-1], 8),
        "response": round_to_list(coefficients[:-1]),
        "noise": round_to_list((columns - trends @ coefficients).std(axis=0)),
    }


def main(_: list[str]) -> None:
    fleet = load_training_fleet("FD004")
    scaler = fit_scaler(fleet)
    readings = scaler.apply(fleet)
    indicators = fit_health_projection(readings, scaler.noise_std).apply(readings)
    params = fit_degradation_params(indicators, 4, np.random.default_rng(0), mixture_count=1)[0]
    trends = np.c_[make_trend_smoother(fleet)[0](indicators.fleet.sensors), np.ones(len(fleet.cycles))]
    columns = np.c_[fleet.settings, fleet.sensors]
    regime_masks = [readings.regime_index == index for index in range(readings.regime_index.max() + 1)]
    simulator = {
        "powers": params.powers,
        "degradation_params": {name: round_to_list(getattr(params, name)) for name in PARAM_NAMES},
        "regimes": [fit_regime(trends[mask], columns[mask]) for mask in regime_masks],
        "decimals": [count_decimals(column) for column in columns.T],
    }
    Path(OUTPUT_PATH.value).write_text(json.dumps(simulator) + "\n")


if __name__ == "__main__":
    app.run(main)
