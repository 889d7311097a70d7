import dataclasses

import chex
import numpy as np
import pandas as pd
import pytest
from support import compute_rul, load_fleet

import cmapss_jax
from cmapss_jax import InputError
from cmapss_jax.transfer.augmentation import augment_from_source_domain

SENSOR_NAMES = list("abcdef")
KNOWN_FAULT = np.array([8, 8, 8, -6, -6, 0])
NEW_FAULT = np.array([8, 8, 8, 9, 2, -15])  # the failure levels match only on a, b and c


def simulate_table(faults, unit_count=40, seed=0, median_life=100, loads=(1.0,), observed_range=None):
    """Simulates units that drift from 0 to their fault's levels. The load shifts the readings and scales the drift."""
    rng = np.random.default_rng(seed)
    tables = []
    for unit in range(unit_count):
        lifetime = round(median_life * rng.lognormal(0, 0.2))
        ages = np.arange(1, lifetime + 1)
        load = rng.choice(loads, lifetime)
        drift = np.outer(load * (ages / lifetime) ** 3, faults[unit % len(faults)])
        readings = 100 * load[:, None] + drift + rng.normal(0, 0.7, drift.shape)
        table = pd.DataFrame(readings.round(3), columns=SENSOR_NAMES)
        table = table.assign(unit=unit, cycle=ages, setting_load=load, failed=(ages == lifetime).astype(int))
        tables.append(table.head(round(lifetime * rng.uniform(*observed_range))) if observed_range else table)
    return pd.concat(tables, ignore_index=True)


def simulate_censored_table(faults, **options):
    return simulate_table(faults, seed=1, observed_range=(0.3, 0.9), **options)


def get_added_units(target_table, source_table):
    target = load_fleet(target_table)
    augmented, summary = augment_from_source_domain(target, load_fleet(source_table), seed=0)
    np.testing.assert_array_equal(augmented.sensors[: len(target.cycles)], target.sensors)
    return augmented.take_units(np.arange(len(augmented.units)) >= len(target.units)), summary


def test_resimulation_in_new_regime():
    target = simulate_censored_table([KNOWN_FAULT], loads=(1.0, 1.5))
    added, summary = get_added_units(target, simulate_table([KNOWN_FAULT]))
    assert (summary.resimulated_count, summary.extrapolated_count) == (40, 0) and added.event_observed.all()
    final_levels, final_loads = added.sensors[added.last_rows], added.settings[added.last_rows, 0]
    chex.assert_shape(final_levels, (40, 6))
    for load in (1.0, 1.5):
        np.testing.assert_allclose(final_levels[final_loads == load].mean(axis=0), load * (100 + KNOWN_FAULT), atol=0.9)


def test_unequal_fleet_sizes():
    target = simulate_censored_table([KNOWN_FAULT], unit_count=25, loads=(1.0, 1.5))
    added, summary = get_added_units(target, simulate_table([KNOWN_FAULT]))
    assert len(added.units) == summary.resimulated_count == 40 and added.is_in_service.all()


def test_matching_source_copied():
    source, target = simulate_table([KNOWN_FAULT]), simulate_censored_table([KNOWN_FAULT])
    source["site"] = np.where(source["unit"] % 2, "east", "south")
    target["site"] = np.where(target["unit"] % 2, "south", "north")
    added, summary = get_added_units(target, source[source.columns[::-1]])
    assert (summary.copied_count, summary.resimulated_count) == (40, 0)
    np.testing.assert_array_equal(added.sensors, source[SENSOR_NAMES])
    south_code = added.category_levels[0].index("south")
    np.testing.assert_array_equal(added.categories[:, 0], np.where(source["site"] == "south", south_code, -1))


def test_new_fault_extrapolation():
    added, summary = get_added_units(simulate_censored_table([KNOWN_FAULT, NEW_FAULT]), simulate_table([KNOWN_FAULT]))
    assert summary.sensor_names == ("a", "b", "c")
    final_levels = added.sensors[added.last_rows[summary.copied_count :]]
    np.testing.assert_allclose(final_levels.mean(axis=0), 100 + NEW_FAULT, atol=1.2)
    assert np.median(added.durations[summary.copied_count :]) == pytest.approx(100, rel=0.15)


def test_rare_fault_oversampled():
    target = simulate_table([NEW_FAULT] + 9 * [KNOWN_FAULT], unit_count=10, seed=2)
    _, summary = get_added_units(target, simulate_table([KNOWN_FAULT]))
    assert (summary.new_fault_count, summary.extrapolated_count) == (1, 27)  # ceil(40 * 0.10 / 0.15)


def test_rescaled_renamed_source():
    source = simulate_table([KNOWN_FAULT], median_life=300)
    source[SENSOR_NAMES] = 32 + 1.8 * source[SENSOR_NAMES]
    added, _ = get_added_units(simulate_censored_table([KNOWN_FAULT]), source.rename(columns=str.upper))
    assert np.median(added.durations) == pytest.approx(100, rel=0.15)
    np.testing.assert_allclose(added.sensors[added.last_rows].mean(axis=0), 100 + KNOWN_FAULT, atol=0.9)


def test_source_truncated_near_failure():
    source = simulate_table([KNOWN_FAULT])
    source = source.assign(rul=compute_rul(source)).query("rul >= 3").drop(columns="failed")
    added, summary = get_added_units(simulate_censored_table([KNOWN_FAULT]), source)
    assert summary.added_count == 40 and (added.life_left == 3).all()


def simulate_random_failures():
    table = simulate_table([KNOWN_FAULT], observed_range=(0.2, 0.9))
    return table.assign(failed=(compute_rul(table) == 0).astype(int))


UNRELATED_SOURCES = {
    "disjoint sensors": lambda: simulate_table([KNOWN_FAULT]).rename(columns={n: f"probe_{n}" for n in SENSOR_NAMES}),
    "zero drift": lambda: simulate_table([0 * KNOWN_FAULT]),
    "opposite drift": lambda: simulate_table([-KNOWN_FAULT]),
    "triple drift": lambda: simulate_table([3 * KNOWN_FAULT]),
    "random failures": simulate_random_failures,
}


@pytest.mark.parametrize("source_name", UNRELATED_SOURCES)
def test_unrelated_source_rejected(source_name):
    target = load_fleet(simulate_table([KNOWN_FAULT], unit_count=10, seed=2))
    augmented, summary = augment_from_source_domain(target, load_fleet(UNRELATED_SOURCES[source_name]()), seed=0)
    assert augmented is target and "is not used" in summary.format_summary()


def test_fully_censored_target_accuracy(tmp_path):
    options = {"faults": [KNOWN_FAULT, NEW_FAULT], "loads": (1.0, 1.5)}
    source, target = simulate_table([KNOWN_FAULT]).drop(columns="failed"), simulate_censored_table(**options)
    with pytest.raises(InputError, match="--source_run_to_failure"):
        cmapss_jax.train(target, learn_from=source)
    cmapss_jax.train(target, tmp_path / "run", model="wear", learn_from=source, source_run_to_failure=True)
    run = cmapss_jax.load_run(tmp_path / "run")
    assert run.recipe.borrowed.sensor_names == ("a", "b", "c") and run.model.held_out["borrowed_units"] == 80

    test_table = simulate_table(seed=3, **options)
    predictions = cmapss_jax.predict(run, test_table.drop(columns="failed"), all_cycles=True)
    true_rul = compute_rul(test_table)
    is_near_failure = true_rul.between(5, 40)
    assert np.sqrt(((predictions["rul"] - true_rul)[is_near_failure] ** 2).mean()) < 5
    assert true_rul.between(predictions["rul_low"], predictions["rul_high"])[is_near_failure].mean() > 0.8


def test_censored_source_rejected():
    target = load_fleet(simulate_censored_table([KNOWN_FAULT]))
    with pytest.raises(InputError, match="other has 0 units recorded up to their failure"):
        augment_from_source_domain(target, dataclasses.replace(target, source="other"), seed=0)


def test_detector_rejects_source():
    with pytest.raises(InputError, match="a detector needs none"):
        cmapss_jax.train(
            simulate_censored_table([KNOWN_FAULT]), model="fisher", learn_from=simulate_table([KNOWN_FAULT])
        )
