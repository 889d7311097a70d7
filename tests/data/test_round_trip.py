"""Random fleets, exported in random combinations of forms, give back their lives."""

import dataclasses

import numpy as np
import pandas as pd
import pytest

from cmapss_jax.data.load import Source
from cmapss_jax.io.dates import AmbiguousDateError

SENSORS = ["flow", "heat", "vibration"]
ORDERED_PATTERNS = {"day_first": "%d.%m.%Y", "month_first": "%m/%d/%y", "year_first": "%y/%m/%d"}
ZONES = ["America/Los_Angeles", "Europe/Berlin", "Asia/Tokyo"]


def choose(rng, *choices):
    return choices[rng.integers(len(choices))]


def simulate_fleet(rng):
    """Returns daily readings, with an `event` at the last row of each life that ends: failure or replacement."""
    start = pd.Timestamp("2021-01-01") + pd.Timedelta(days=int(rng.integers(700)))
    prefix, has_repairs, tables = choose(rng, "P-", "", "Süd ", "Двигатель "), rng.random() < 0.5, []
    for number in range(1, rng.integers(6, 10)):
        day = int(rng.integers(20))
        life_count = rng.integers(1, 4) if has_repairs else 1
        for life in range(life_count):
            lifetime, is_last = int(rng.integers(50, 90)), life == life_count - 1
            event = choose(rng, "failure", "failure", "" if is_last else "replacement") if number > 2 else "failure"
            ages = np.arange(1, (lifetime if event == "failure" else int(0.7 * lifetime)) + 1)
            degradation = (ages / lifetime)[:, None] ** 3 * [-1, 9, 2]
            values = [5, 70, 2] + degradation + rng.normal(size=(len(ages), 3)) * [0.1, 0.8, 0.2]
            table = pd.DataFrame(values.round(2), columns=SENSORS)
            dates = start + pd.to_timedelta(day + ages, "D")
            events = np.where(ages == ages[-1], event, "")
            tables.append(table.assign(unit=f"{prefix}{number}", life=life, date=dates, event=events))
            day += len(ages)
    return pd.concat(tables, ignore_index=True)


@dataclasses.dataclass
class Exporter:
    """Writes tables in random forms, and collects the options that those forms need."""

    rng: np.random.Generator
    directory: object
    date_order: str
    options: dict = dataclasses.field(default_factory=dict)

    def format_days(self, days):
        pattern = choose(
            self.rng, ORDERED_PATTERNS[self.date_order], "%Y-%m-%d", "%d-%b-%Y", "%Y%m%d", "spreadsheet", None
        )
        if pattern == "spreadsheet":
            return (days - pd.Timestamp("1899-12-30")).dt.days
        return days.dt.strftime(pattern) if pattern else days

    def format_times(self, times, zone):
        if zone:
            return times.dt.tz_localize(zone).astype(str)
        ordered_pattern = ORDERED_PATTERNS[self.date_order] + choose(self.rng, " %H:%M", " %I:%M %p")
        return times.dt.strftime(choose(self.rng, ordered_pattern, "%Y-%m-%dT%H:%M:%S", "%Y%m%d%H%M%S"))

    def write_table(self, table, name, suffix=None):
        suffix = suffix or choose(self.rng, ".csv", ".csv", ".csv.gz", ".parquet", ".jsonl")
        path = self.directory / f"{name}{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        if suffix == ".parquet":
            table.to_parquet(path, index=False)
        elif suffix == ".jsonl":
            table.to_json(path, orient="records", lines=True, date_format="iso")
        else:
            separator, decimal = choose(self.rng, (",", "."), (";", ","), ("\t", "."))
            code_page = "cp1251" if "unit" in table and "Д" in table["unit"].iloc[0] else "cp1252"
            encoding = choose(self.rng, "utf-8", "utf-8-sig", "utf-16", code_page)
            table.to_csv(path, index=False, sep=separator, decimal=decimal, encoding=encoding)
        return path

    def write_readings(self, table, days):
        """Splits `table`, whose rows have the day numbers `days`, into files under the directory `data`."""
        layout = choose(self.rng, "single", "overlapping", "cumulative", "late", "partitioned", "unit_directories")
        period = days // 60
        if layout == "single":
            parts = {"all": table}
        elif layout == "overlapping":
            parts = {f"q{index}": table[days.between(60 * index, 60 * index + 62)] for index in period.unique()}
        elif layout == "cumulative":
            parts = {f"q{index}": table[period <= index] for index in period.unique()}
        elif layout == "late":
            parts = {f"q{index}": part for index, part in table.groupby(period + (days % 41 == 40))}
        else:
            key = "unit=" if layout == "partitioned" else ""
            groups = table.drop(columns="unit").groupby([table["unit"], days // 150])
            parts = {f"{key}{unit}/part{index}": part for (unit, index), part in groups}
            self.options |= {} if key else {"unit_from": "directory"}
        suffix = choose(self.rng, ".csv", ".csv.gz", ".parquet")
        for name, part in parts.items():
            self.write_table(part, f"data/{name}", suffix)

    def export_fleet(self, fleet):
        days = (fleet["date"] - fleet["date"].min()).dt.days
        has_time, zone = self.rng.random() < 0.6, choose(self.rng, None, None, *ZONES)
        times = fleet["date"] + pd.Timedelta(hours=int(self.rng.integers(4, 23)))
        readings = fleet[["unit", *SENSORS]].assign(
            date=self.format_times(times, zone) if has_time else self.format_days(fleet["date"])
        )
        if (fleet["event"] == "replacement").any() or self.rng.random() < 0.6:
            for event, rows in fleet[fleet["event"] != ""].groupby("event"):
                is_timed = has_time and self.rng.random() < 0.5
                event_zone = zone and choose(self.rng, zone, None)
                dates = self.format_times(times[rows.index], event_zone) if is_timed else self.format_days(rows["date"])
                self.options |= {"time_zone": zone} if is_timed and zone and not event_zone else {}
                self.options[f"{event}s"] = self.write_table(rows[["unit"]].assign(date=dates), event)
            if self.rng.random() < 0.3:
                readings = readings.melt(["unit", "date"], var_name="tag", ignore_index=False).sort_index(kind="stable")
        else:
            readings["failed"] = (fleet["event"] == "failure").astype(int)
        self.write_readings(readings.reset_index(drop=True), days[readings.index].reset_index(drop=True))


@pytest.mark.parametrize("seed", range(16))
def test_exported_fleet_has_same_lives(tmp_path, seed):
    rng = np.random.default_rng(seed)
    table = simulate_fleet(rng)
    exporter = Exporter(rng, tmp_path, choose(rng, *ORDERED_PATTERNS))
    exporter.export_fleet(table)

    try:
        fleet, _ = Source(tmp_path / "data", **exporter.options).for_training()
    except AmbiguousDateError:  # a table of a few dates may fit two orders
        fleet, _ = Source(tmp_path / "data", **exporter.options, date_order=exporter.date_order).for_training()

    lives = table.groupby(["unit", "life"], sort=False)
    assert [str(unit).partition("#")[0] for unit in fleet.units] == lives["unit"].first().tolist()
    assert fleet.lengths.tolist() == lives.size().tolist()
    assert fleet.event_observed.tolist() == (lives["event"].last() == "failure").tolist()
    np.testing.assert_allclose(np.column_stack([fleet.get_sensor(name) for name in SENSORS]), table[SENSORS], 1e-6)
    # A first life is aged from its first row, and a later one from the previous event.
    expected_durations = lives.size() - (lives["life"].first() == 0)
    np.testing.assert_allclose(fleet.durations, expected_durations, atol=1)
