"""Models and predictions with known distributions, for the tests of the workload and the plan."""

import types

import numpy as np
import pandas as pd

from cmapss_jax.rul.forecast import LEVELS, Forecast
from cmapss_jax.rul.lifetimes import TimeScales, WeibullBaseline


def make_model(training_count=100, rul_cap=None, shape=20, scale=1e4, held_out_forecasts=None):
    return types.SimpleNamespace(
        held_out={"units": training_count},
        training_cap=rul_cap,
        undetected_failure_rate=0,
        lifetimes=WeibullBaseline(shape, scale, 10 * scale, TimeScales(scale, 1, 30, 10, 0)),
        get_held_out_forecasts=lambda: held_out_forecasts,
    )


def make_uniform_predictions(max_rul, unit_count, **columns):
    """Returns the table and forecast of units whose RUL is uniform from 0 to `max_rul`: one, or one for each unit."""
    defaults = {"unit": range(unit_count), "cycle": 0, "rul": max_rul / 2, "replace_in": 1e6, "failed": False}
    table = pd.DataFrame(defaults | columns, index=range(unit_count))
    return table, Forecast(np.outer(np.broadcast_to(max_rul, unit_count), LEVELS))
