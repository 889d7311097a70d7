import numpy as np
import pandas as pd
import pytest
from life_tables import GROUPED, simulate_delayed_entry, simulate_inspections, simulate_life_table

import cmapss_jax
from cmapss_jax import InputError
from cmapss_jax.data.load import Source

AGES, FAILED = [31, 5, 20, 20, 60, 47], [1, 0, 1, 1, 0, 1]


def load_fleet(data, **options):
    return Source(data, **options).for_training()[0]


@pytest.mark.parametrize(
    "columns",
    [
        {"time": AGES, "status": FAILED},
        {"T": AGES, "E": FAILED},
        {"Time to failure (h)": AGES, "State": [*"FSFFSF"]},
        {"time": AGES, "quantity": 1, "category": [*"FCFFCF"]},
        {"lifetime": AGES, "censored": 1 - np.array(FAILED)},
        {"miles": AGES, "event": FAILED, "load": [1, 2, 1.5, 1, 2, 3]},
        {"serial": [*"abcdef"], "hours": AGES, "status": np.where(FAILED, "Failed", "Running")},
        {"unit": range(6), "hours": AGES, "failed": FAILED, "vendor": [*"aabbab"]},
    ],
    ids=lambda columns: "-".join(columns),
)
def test_headers(columns, tmp_path):
    pd.DataFrame(columns).to_csv(tmp_path / "lives.csv", index=False)
    fleet = load_fleet(tmp_path / "lives.csv")
    assert fleet.is_life_table and not fleet.entry_ages.any()
    assert (fleet.durations.tolist(), fleet.event_observed.tolist()) == (AGES, FAILED)
    assert {*fleet.attribute_names, *fleet.category_names} == {"load", "vendor"} & set(columns)


def test_sorted_table_without_ids():
    table = simulate_life_table().drop(columns="unit")
    for names in (["hours"], ["load", "hours"]):
        assert len(load_fleet(table.sort_values(names)).units) == len(table)


def test_quantities():
    fleet = load_fleet(GROUPED)
    assert (len(fleet.units), fleet.event_observed.sum(), fleet.units[2]) == (350, 50, "2/1")


def test_readings_are_not_life_table():
    rng = np.random.default_rng(0)
    series = pd.DataFrame({"hours": rng.uniform(1, 5, 200).cumsum(), "load": rng.normal(size=200), "failed": 0})
    series.loc[[60, 130, 199], "failed"] = 1
    assert load_fleet(series).lengths.tolist() == [61, 70, 69]
    snapshots = [simulate_life_table(20).assign(hours=hours, failed=0, load=rng.normal(size=20)) for hours in (1, 2)]
    assert load_fleet(snapshots).lengths.tolist() == [2] * 20


def test_start_as_last_inspection():
    table = simulate_inspections()
    with_status = table.assign(failed=table["stop"].notna(), stop=table["stop"].fillna(800))
    for variant in (table, with_status, with_status.assign(start=table["start"].clip(upper=600))):
        fleet = load_fleet(variant)
        assert fleet.durations.tolist() == with_status["stop"].tolist() and not fleet.entry_ages.any()
        assert fleet.failure_interval.tolist() == (200 * with_status["failed"]).tolist()


def test_ambiguous_start():
    table = simulate_delayed_entry().rename(columns={"entry": "start", "hours": "stop"})
    with pytest.raises(InputError, match="--censoring=interval.*--censoring=right"):
        load_fleet(table)
    assert load_fleet(table, censoring="right").entry_ages.tolist() == table["start"].tolist()
    assert load_fleet(table, censoring="interval").failure_interval.any()
    assert not load_fleet(table.assign(start=0)).failure_interval.any()


@pytest.mark.parametrize("table", [GROUPED, simulate_life_table(), simulate_inspections(), simulate_delayed_entry()])
def test_prepared_table_round_trips(table):
    expected, actual = load_fleet(table), load_fleet(cmapss_jax.prepare(table))
    for name in ("durations", "event_observed", "entry_ages", "failure_interval", "attributes", "categories"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), err_msg=name)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (GROUPED.assign(quantity=2.5), "row 1, column 'quantity': the quantity is not a whole number"),
        (GROUPED.assign(quantity=1e9), "expected 1 to 1,000,000"),
        (GROUPED.assign(time=-GROUPED["time"]), "row 1, column 'time': the age is missing or negative"),
        (GROUPED.assign(entry=300), "row 1, column 'entry'"),
        (GROUPED.assign(age=GROUPED["time"] + 3), "could each be the time column. Specify --cycle_column"),
        (pd.DataFrame({"time": AGES, "status": 1 + np.array(FAILED)}), "--failed_value"),
        (simulate_life_table().assign(hours=pd.date_range("2024", periods=120)), "age at failure or censoring"),
    ],
)
def test_invalid_table_raises(table, message):
    with pytest.raises(InputError, match=message):
        load_fleet(table)
