"""Small synthetic tables and helpers for the tests of data loading."""

import numpy as np
import pandas as pd

from cmapss_jax.data.load import Source
from cmapss_jax.data.schema import RequiredColumns

START = pd.Timestamp("2024-01-01")


def make_pump_table(unit_count=12, seed=0):
    """Returns run-to-failure records whose vibration grows exponentially toward failure."""
    rng = np.random.default_rng(seed)
    tables = []
    for unit, lifetime in enumerate(rng.integers(80, 200, unit_count), 1):
        cycle = np.arange(1, lifetime + 1)
        degradation = np.expm1(4 * cycle / lifetime) / np.expm1(4)
        vibration = 2 + 3 * degradation + rng.normal(0, 0.05, lifetime)
        readings = {"vibration": vibration, "flow": rng.normal(30, 1, lifetime)}
        tables.append(pd.DataFrame({"unit": unit, "cycle": cycle, **readings, "failed": 1 * (cycle == lifetime)}))
    return pd.concat(tables, ignore_index=True)


def make_noise_table(seed=0, unit_count=3, sensor_count=3):
    """Returns short records of white noise, without outcomes."""
    rng = np.random.default_rng(seed)
    row_counts = rng.integers(8, 20, unit_count)
    units = np.repeat(np.arange(1, unit_count + 1), row_counts)
    cycles = np.concatenate([np.arange(1, row_count + 1) for row_count in row_counts])
    sensors = {f"temp_{index}": rng.normal(1500, 40, len(units)).round(2) for index in range(sensor_count)}
    return pd.DataFrame({"unit": units, "cycle": cycles, **sensors})


def make_dates(*days):
    return START + pd.to_timedelta(list(days), "D")


def make_daily_table(day_count, units=("A",)):
    keys = [(unit, date) for unit in units for date in make_dates(*range(day_count))]
    table = pd.DataFrame(keys, columns=["machine", "date"])
    return table.assign(heat=np.random.default_rng(0).normal(50, 1, len(table)))


def make_events(*days, unit="A", **columns):
    return pd.DataFrame({"machine": unit, "date": make_dates(*days), **columns})


def make_machine_logs(table):
    """Converts a pump table to dated readings with three lives per machine, and the event tables."""
    machine = (table["unit"] - 1) // 3
    dates = START + pd.to_timedelta(table.groupby(machine).cumcount() + 1, "D")
    readings = table.drop(columns=["unit", "cycle", "failed"]).assign(machine=machine, date=dates)
    failures = readings.loc[table["failed"] == 1, ["machine", "date"]]
    return readings, {"failures": failures, "replacements": pd.DataFrame({"machine": machine.unique(), "date": START})}


def make_component_logs():
    """Returns 120 days of 12 machines, whose seals fail about three times as often as their bearings."""
    rng, rows = np.random.default_rng(0), []
    machines = [f"M{index}" for index in range(12)]
    for machine in machines:
        for part, scale in (("Seal", 20), ("bearing", 60)):
            days = np.cumsum(np.ceil(scale * rng.weibull(2.5, 20)) + 1)
            rows += [(machine, START + pd.Timedelta(days=day), part) for day in days[days < 118]]
    failures = pd.DataFrame(rows, columns=["machine", "date", "part"])
    return {"data": make_daily_table(120, machines), "failures": failures}


def get_lifetimes(table):
    return table.groupby("unit")["cycle"].max().tolist()


def assert_same_values(fleet, expected):
    """Compares two fleets, ignoring their ids, column names and dates."""
    for name in ("lengths", "event_observed", "durations", "cycles", "sensors", "settings", "categories", "attributes"):
        np.testing.assert_array_equal(getattr(fleet, name), getattr(expected, name), err_msg=name)


def get_required_columns(data, **options):
    """Returns the requirements of a model that reads every input of `data`."""
    fleet, schema = Source(data, **options).for_training()
    covariates = [*schema.attributes, *schema.categories]
    return RequiredColumns(schema, schema.sensors, schema.settings, fleet.cycle_step, covariates)


def load_inference_fleet(required, data, all_lives=False, **options):
    return Source(data, **options).load_inference_data(required, with_outcomes=False, all_lives=all_lives)
