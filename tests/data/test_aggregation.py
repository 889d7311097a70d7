"""Aggregation of high-rate readings, N-CMAPSS files and event logs."""

import h5py
import numpy as np
import pandas as pd
import pytest
from records import assert_same_values, get_required_columns, load_inference_fleet
from support import load_fleet

import cmapss_jax
from cmapss_jax import InputError
from cmapss_jax.data.load import Source
from cmapss_jax.datasets import ncmapss

FLIGHT_COUNT, ROWS_PER_FLIGHT = 30, 40
GROUPS = {"W": ["alt", "Mach", "TRA", "T2"], "X_s": ["T48", "Wf"], "A": ["unit", "cycle", "Fc", "hs"]}


def make_flight_table(units, seed=0):
    """Returns rows in which T48 is quadratic in the throttle, plus one degree per flight after the tenth."""
    rng = np.random.default_rng(seed)
    keys = [(unit, cycle) for unit in units for cycle in range(1, FLIGHT_COUNT + 1) for _ in range(ROWS_PER_FLIGHT)]
    table, row_count = pd.DataFrame(keys, columns=["unit", "cycle"]), len(keys)
    amplitudes = np.repeat(rng.uniform(2, 30, row_count // ROWS_PER_FLIGHT), ROWS_PER_FLIGHT)
    table = table.assign(**{name: rng.uniform(0, 1, row_count) for name in ("alt", "Mach", "T2", "Wf")})
    table["TRA"] = 50 + amplitudes * rng.uniform(-1, 1, row_count)
    table["T48"] = 1500 + 0.2 * table["TRA"] ** 2 + (table["cycle"] - 10).clip(lower=0) + rng.normal(0, 0.3, row_count)
    return table.assign(Fc=table["unit"] % 2 + 1, hs=1 * (table["cycle"] <= 10))


def write_hdf5(path, groups=GROUPS, **splits):
    with h5py.File(path, "w") as file:
        for group, columns in groups.items():
            file[f"{group}_var"] = np.array(columns, "S")
        for split, table in splits.items():
            for group, columns in groups.items():
                file[f"{group}_{split}"] = table[columns].to_numpy(float)
            file[f"Y_{split}"] = FLIGHT_COUNT - table[["cycle"]].to_numpy()
            file[f"X_v_{split}"] = file[f"T_{split}"] = table[["cycle"]].to_numpy(float)
    return path


def assert_recovers_degradation(fleet):
    np.testing.assert_allclose(fleet.get_sensor("T48_residual"), np.maximum(fleet.cycles - 10, 0), atol=0.5)


@pytest.fixture
def hdf5_path(tmp_path):
    splits = {"dev": make_flight_table(range(1, 7)), "test": make_flight_table([7, 8], seed=1)}
    return write_hdf5(tmp_path / "N-CMAPSS_DS01.h5", **splits)


def test_settings_correction_precedes_mean():
    table = make_flight_table(range(1, 7))
    with pytest.raises(InputError, match="--summarise_cycles"):
        load_fleet(table)
    fleet = load_fleet(table, summarise_cycles=True)
    assert_recovers_degradation(fleet)
    expected_std = table.groupby(["unit", "cycle"])["TRA"].std(ddof=0)
    np.testing.assert_allclose(fleet.settings[:, fleet.setting_names.index("TRA_std")], expected_std)
    assert fleet.attribute_names == ("Fc",)

    # These flights have no early-life rows, so the correction must come from the saved response.
    late_flights = make_flight_table([9], seed=1).query("cycle > 20")
    assert_recovers_degradation(load_inference_fleet(get_required_columns(table, summarise_cycles=True), late_flights))


def test_moments_without_settings():
    readings = [1, 3, np.nan, 5, 9, np.inf, 4, 4, 4, 7, 1, 1]
    table = pd.DataFrame({"unit": 1, "cycle": np.repeat([1, 2, 3, 4], 3), "a": readings, "failed": [0] * 10 + [1, 0]})
    fleet = load_fleet(table, summarise_cycles=True)
    assert (fleet.sensor_names, fleet.life_left.tolist()) == (("a_mean", "a_std"), [0])
    np.testing.assert_allclose(fleet.sensors, [[2, 1], [7, 2], [4, 0], [3, 8**0.5]])


def test_hdf5_default_splits(hdf5_path, monkeypatch):
    fleet = load_fleet(hdf5_path)
    assert (fleet.units.tolist(), fleet.durations.tolist()) == ([1, 2, 3, 4, 5, 6], [FLIGHT_COUNT] * 6)
    assert fleet.sensor_names + fleet.attribute_names == ("T48_residual", "T48_std", "Wf_residual", "Wf_std", "Fc")
    assert len(fleet.setting_names) == 8
    test_fleet = Source(hdf5_path).load_inference_data(get_required_columns(hdf5_path))
    assert (test_fleet.units.tolist(), test_fleet.life_left.tolist()) == ([7, 8], [0, 0])
    assert_recovers_degradation(test_fleet)

    monkeypatch.setattr(ncmapss, "CHUNK_ROW_COUNT", 97)  # chunk boundaries fall within flights
    np.testing.assert_allclose(load_fleet(hdf5_path).sensors, fleet.sensors, atol=1e-3)


def test_hdf5_columns_matched_by_name(hdf5_path, tmp_path):
    reversed_groups = {group: columns[::-1] for group, columns in GROUPS.items()}
    other_path = write_hdf5(tmp_path / "N-CMAPSS_DS03.h5", reversed_groups, dev=make_flight_table([1], seed=2))
    fleet = load_fleet([hdf5_path, other_path])
    assert fleet.units[[0, -1]].tolist() == ["N-CMAPSS_DS01/1", "N-CMAPSS_DS03/1"]
    assert_recovers_degradation(fleet)


def test_hdf5_prepare_round_trip(hdf5_path):
    table = cmapss_jax.prepare(hdf5_path)
    assert table.groupby("split")["unit"].nunique().to_dict() == {"dev": 6, "test": 2}
    assert_same_values(load_fleet(table[table["split"] == "dev"]), load_fleet(hdf5_path))


def test_invalid_hdf5_raises(hdf5_path, tmp_path):
    hdf5_path.write_bytes(hdf5_path.read_bytes()[:-32])
    with pytest.raises(InputError, match="DS01.h5 is truncated"):
        load_fleet(hdf5_path)
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["table"] = np.ones(3)
    with pytest.raises(InputError, match="not laid out as N-CMAPSS"):
        load_fleet(tmp_path / "other.h5")


def test_aggregated_settings_recognized():
    flights = make_flight_table(range(1, 7)).groupby(["unit", "cycle", "Fc", "hs"]).agg(["mean", "std"])
    flights.columns = ["_".join(name) for name in flights.columns]
    fleet = load_fleet(flights.reset_index().assign(split="dev"))
    assert {name.split("_")[0] for name in fleet.setting_names} == set(GROUPS["W"])
    assert fleet.sensor_names + fleet.category_names == ("T48_mean", "T48_std", "Wf_mean", "Wf_std")


def test_cycle_maximum_defines_failure():
    peaks = [1.0, 0.98, 0.95, 0.9, 0.85, 0.79, 0.75, 0.7]
    table = pd.DataFrame(
        {"unit": 1, "cycle": np.arange(8).repeat(3), "capacity": np.outer(peaks, [0.1, 0.5, 1]).ravel()}
    )
    options = {"cycle_statistics": "max", "fails_when": "capacity<=0.8"}
    fleet = load_fleet(table, **options)
    assert (fleet.sensor_names, fleet.event_observed.tolist()) == (("capacity_max",), [True])
    np.testing.assert_allclose(fleet.sensors.ravel(), peaks[:6])
    current = load_inference_fleet(get_required_columns(table, **options), table[:9])
    np.testing.assert_allclose(current.sensors.ravel(), peaks[:3])
