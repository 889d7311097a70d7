"""Life tables whose reference values were computed with lifelines 0.30.3."""

import numpy as np
import pandas as pd

GROUPED = pd.DataFrame(
    {"time": [120, 250, 250, 400, 610, 800, 1000], "quantity": [2, 5, 30, 9, 14, 20, 270], "state": [*"FFCFFFC"]}
)


def simulate_life_table(unit_count=120):
    rng = np.random.RandomState(0)  # its stream is frozen across NumPy versions
    load, vendor = rng.choice([1.0, 1.5, 2.0], unit_count), rng.choice(["a", "b"], unit_count, p=[0.7, 0.3])
    lifetimes = 1000 / load * np.where(vendor == "b", 0.7, 1) * rng.weibull(3, unit_count)
    censoring_times = rng.uniform(200, 1500, unit_count)
    hours, failed = np.minimum(lifetimes, censoring_times).round(1), 1 * (lifetimes <= censoring_times)
    return pd.DataFrame({"unit": range(unit_count), "hours": hours, "load": load, "vendor": vendor, "failed": failed})


def simulate_inspections():
    """Inspects every 200 hours up to 800. A survivor has no stop."""
    starts = np.minimum(700 * np.random.RandomState(1).weibull(2, 100) // 200 * 200, 800)
    return pd.DataFrame({"unit": range(100), "start": starts, "stop": np.where(starts < 800, starts + 200, np.nan)})


def simulate_delayed_entry():
    rng = np.random.RandomState(2)
    entry, lifetimes = rng.uniform(0, 600, 150).round(1), (700 * rng.weibull(2, 150)).round(2)
    table = pd.DataFrame({"entry": entry, "hours": np.minimum(lifetimes, entry + rng.uniform(100, 700, 150).round(1))})
    return table.assign(failed=1 * (table["hours"] == lifetimes))[lifetimes > entry]
