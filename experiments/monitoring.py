"""Measures the false alarms of `monitor` on clean nights, and its delay after injected faults.

python -m experiments.monitoring --directory=DIRECTORY_WITH_THE_PdM_TABLES
"""

import itertools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from absl import app, flags

import cmapss_jax

_DIRECTORY = flags.DEFINE_string("directory", None, "Microsoft's PdM_*.csv tables. Default: simulated sensors.")
_STRIDE = flags.DEFINE_integer("stride", 1, "Days between the clean nights.")
_SEED = flags.DEFINE_integer("seed", 1, "Seed of the simulated sensors.")
_TRAINING_END = pd.Timestamp("2020-06-30")
_NIGHTS = pd.date_range("2020-07-01", "2020-12-31")
_ONSETS = pd.date_range("2020-07-15", periods=5, freq="31D")
_WINDOW_DAY_COUNTS = (1, 7, 28, 365)  # used in turn, and cut at the end of training
_DELAYS = (1, 2, 4, 7, 14, 28)

type Tables = dict[str, pd.DataFrame]
type Fault = Callable[[Tables, pd.Timestamp], Tables]


def change_rows(name: str, change: Callable[[pd.DataFrame], pd.DataFrame]) -> Fault:
    """Returns the fault that applies `change` to the rows of table `name` from the onset."""

    def inject_fault(tables: Tables, onset: pd.Timestamp) -> Tables:
        is_late = tables[name]["datetime"] >= onset
        return tables | {name: pd.concat([tables[name][~is_late], change(tables[name][is_late])], ignore_index=True)}

    return inject_fault


def multiply_events(rows: pd.DataFrame) -> pd.DataFrame:
    """Adds four copies of each event on random machines."""
    rng = np.random.default_rng(0)
    return pd.concat([rows, *(rows.assign(machineID=rng.integers(1, 101, len(rows))) for _ in range(4))])


_LOG_FAULTS = {
    "commonest code stops": change_rows("data", lambda rows: rows.query("errorID != 'error1'")),
    "rarest code stops": change_rows("data", lambda rows: rows.query("errorID != 'error5'")),
    "code renamed": change_rows("data", lambda rows: rows.replace("error2", "E-02")),
    "half the machines silent": change_rows("data", lambda rows: rows.query("machineID % 2 == 0")),
    "errors five times as frequent": change_rows("data", multiply_events),
    "failures five times as frequent": change_rows("failures", multiply_events),
}
_SENSOR_FAULTS = {
    "sensor renamed": change_rows("data", lambda rows: rows.rename(columns={"T50": "T50_new"})),
    "sensor shifted by 1 SD": change_rows("data", lambda rows: rows.assign(T50=rows["T50"] + rows["T50"].std())),
    "half the machines silent": _LOG_FAULTS["half the machines silent"],
}


def simulate_sensor_tables(machine_count: int = 50, life_count: int = 5) -> Tables:
    """Returns daily readings of 2020, from machines whose simulated engines are replaced at failure."""
    engines = cmapss_jax.simulate(machine_count * life_count, seed=_SEED.value, regimes=1)
    machines = (engines["unit"] - 1) // life_count + 1
    days = engines.groupby(machines).cumcount() - machines * 200 // machine_count
    readings = engines.assign(machineID=machines, datetime=pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D"))
    failures = readings.drop_duplicates("unit", keep="last")[["machineID", "datetime"]]
    installations = readings.drop_duplicates("machineID")[["machineID", "datetime"]]
    data = readings[readings["datetime"].dt.year == 2020].drop(columns=["unit", "cycle"])
    return {"data": data, "failures": failures, "replacements": installations}


def list_alarms(run: Any, tables: dict[str, Any], since: pd.Timestamp, night: pd.Timestamp) -> list[str]:
    """Returns the checks that fire on `night`."""
    checks = cmapss_jax.monitor(run, since=f"{since:%F}", as_of=f"{night:%F}", **tables).checks
    return sorted(set(checks.query("fired")["check"]))


def main(_: list[str]) -> None:
    logging.disable(logging.WARNING)
    options: dict[str, Any] = {"model": "trees", "as_of": f"{_TRAINING_END:%F}"}
    if _DIRECTORY.value:
        names = {"data": "errors", "failures": "failures", "replacements": "maint", "attributes": "machines"}
        paths = {key: Path(_DIRECTORY.value, f"PdM_{name}.csv") for key, name in names.items()}
        tables = {
            key: pd.read_csv(path, parse_dates=["datetime"] * (key != "attributes")) for key, path in paths.items()
        }
        faults, options["component"] = _LOG_FAULTS, "all"
    else:
        tables, faults = simulate_sensor_tables(), _SENSOR_FAULTS
    options.update(tables)
    run = cmapss_jax.train(**options)

    for name, inject_fault in faults.items():
        results = []
        for onset in _ONSETS:
            faulty_tables, since = inject_fault(tables, onset), onset - pd.Timedelta(days=7)
            for delay in _DELAYS:
                if alarms := list_alarms(run, faulty_tables, since, onset + pd.Timedelta(days=delay - 1)):
                    break
            results.append(f"{delay} ({', '.join(alarms)})" if alarms else "missed")
        print(f"{name}, days until an alarm: {'; '.join(results)}", flush=True)

    nights, alarm_count = _NIGHTS[:: _STRIDE.value], 0
    for night, day_count in zip(nights, itertools.cycle(_WINDOW_DAY_COUNTS)):
        since = max(night - pd.Timedelta(days=day_count - 1), _NIGHTS[0])
        if alarms := list_alarms(run, tables, since, night):
            alarm_count += 1
            print(f"False alarm from {since:%F} to {night:%F}: {', '.join(alarms)}", flush=True)
    print(f"False alarms on {alarm_count} of {len(nights)} clean nights.")


if __name__ == "__main__":
    app.run(main)
