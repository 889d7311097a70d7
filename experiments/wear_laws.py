"""Simulated fleets whose degradation processes, sensors and lifetimes differ from those of C-MAPSS."""

import numpy as np
import pandas as pd

LAWS = ("linear", "sudden_onset", "load_driven", "short_lives", "long_lives", "random_walk")


def simulate_fleet(process: str, unit_count: int = 100, seed: int = 0) -> pd.DataFrame:
    """Simulates eight sensors, of which five respond to a latent damage that is about 1 at failure."""
    rng = np.random.default_rng(seed)
    typical_life = {"short_lives": 30, "long_lives": 3000}.get(process, 200)
    damage_response = np.r_[rng.uniform(3, 9, 5) * rng.choice([-1, 1], 5), np.zeros(3)]
    load_response = rng.normal(0, 4, 8)
    tables = []
    for unit in range(1, unit_count + 1):
        lifetime = max(round(typical_life * rng.lognormal(0, 0.3)), 5)
        life_fraction, settings = np.arange(1, lifetime + 1) / lifetime, {}
        if process == "linear":
            damage = life_fraction
        elif process == "sudden_onset":
            degrading_fraction = min(rng.uniform(25, 70) / lifetime, 0.9)
            damage = np.maximum(life_fraction - (1 - degrading_fraction), 0) / degrading_fraction
        elif process in ("load_driven", "random_walk"):
            load = rng.uniform(0.7, 1.3) + rng.normal(0, 0.15, 20 * typical_life)
            damage_rate = load**2 if process == "load_driven" else rng.gamma(0.1, 10, len(load))
            damage = np.cumsum(damage_rate) / typical_life
            damage = damage[: max(np.searchsorted(damage, 1) + 1, 5)]
            settings = {"setting_load": load[: len(damage)]} if process == "load_driven" else {}
        else:
            damage = life_fraction ** rng.uniform(1.5, 3)
        values = np.outer(damage * rng.normal(1, 0.05), damage_response) + rng.normal(0, 0.5, 8)
        values += rng.normal(0, 1, values.shape)
        if settings:
            values += np.outer(settings["setting_load"], load_response)
        cycles = np.arange(1, len(damage) + 1)
        sensors = {f"probe_{name}": 50 + column for name, column in zip("abcdefgh", values.T)}
        tables.append(pd.DataFrame({"unit": unit, "cycle": cycles, **settings, **sensors, "rul": cycles[::-1] - 1}))
    return pd.concat(tables, ignore_index=True)
