"""Consistency of inference data with training."""

import pandas as pd
import pytest
from records import (
    get_lifetimes,
    get_required_columns,
    load_inference_fleet,
    make_events,
    make_machine_logs,
    make_pump_table,
)

import cmapss_jax
from cmapss_jax import InputError

PUMPS = make_pump_table(6)
READINGS, TABLES = make_machine_logs(PUMPS)
TABLES["failures"] = pd.concat([TABLES["failures"].assign(part="seal"), make_events(50, unit=0, part="motor")])
UNFLAGGED = PUMPS.drop(columns="failed")
EVENT_LOG = PUMPS[["unit", "cycle"]].sample(frac=0.3, random_state=0).sort_index().assign(code="E1")


@pytest.mark.parametrize(
    ("data", "tables", "name", "trained", "equivalent", "conflicting"),
    [
        (READINGS, TABLES, "component", "seal", "SEAL", "motor"),
        (READINGS, TABLES, "component", "seal", None, "any"),
        (UNFLAGGED, {}, "fails_when", "vibration>=4", "Vibration >= 4.0", "vibration>=3"),
        (UNFLAGGED, {}, "fails_when", "vibration>=4", None, "flow>=4"),
        (EVENT_LOG, {}, "period", 10, 10.0, 5),
        (UNFLAGGED, {}, "summarise_cycles", True, True, False),
    ],
)
def test_conflicting_option_raises(data, tables, name, trained, equivalent, conflicting):
    required = get_required_columns(data, **tables, **{name: trained})
    expected = load_inference_fleet(required, data, **tables).compute_digest()
    assert load_inference_fleet(required, data, **tables, **{name: equivalent}).compute_digest() == expected
    with pytest.raises(InputError, match=f"--{name}={conflicting}.* conflicts .* --{name}={trained}"):
        load_inference_fleet(required, data, **tables, **{name: conflicting})


def test_conflicting_runs_raise():
    requirements = [get_required_columns(READINGS, **TABLES, component=component) for component in ("seal", "motor")]
    with pytest.raises(InputError, match="--component=seal and --component=motor"):
        load_inference_fleet(requirements, READINGS, **TABLES)


def test_second_run_option_applies():
    requirements = [get_required_columns(UNFLAGGED), get_required_columns(UNFLAGGED, fails_when="vibration>=4")]
    assert load_inference_fleet(requirements, UNFLAGGED).event_observed.all()


def test_component_added_at_inference():
    required = get_required_columns(cmapss_jax.prepare(READINGS, **TABLES, component="seal"))
    fleet = load_inference_fleet(required, READINGS, all_lives=True, **TABLES, component="seal", cycle_column="date")
    assert fleet.durations.tolist() == get_lifetimes(PUMPS)


def test_criterion_follows_renamed_sensor():
    required = get_required_columns(UNFLAGGED, fails_when="vibration>=4")
    renamed = UNFLAGGED.rename(columns={"vibration": "rms"})
    fleet = load_inference_fleet(required, renamed, sensor_columns=["flow", "rms"], fails_when="rms>=4")
    assert fleet.compute_digest() == load_inference_fleet(required, UNFLAGGED).compute_digest()


def test_resume_rejects_renamed_sensor(tmp_path):
    options = {"model": "pca", "resume": True, "progress": False}
    run = cmapss_jax.train(PUMPS, tmp_path / "run", **options)
    assert cmapss_jax.train(PUMPS.copy(), tmp_path / "run", **options).recipe.data_sha256 == run.recipe.data_sha256
    with pytest.raises(InputError, match="already exists"):
        cmapss_jax.train(PUMPS.rename(columns={"flow": "flux"}), tmp_path / "run", **options)


@pytest.mark.parametrize("factor", [24, 1 / 24])
def test_changed_time_unit_raises(factor):
    required, rescaled = get_required_columns(PUMPS), PUMPS.assign(cycle=PUMPS["cycle"] * factor)
    with pytest.raises(InputError, match="the run's 'cycle' increased by 1.*--date_format=number"):
        load_inference_fleet(required, rescaled, cycle_column="cycle")
    assert len(load_inference_fleet(required, rescaled, date_format="number").units) == 6


def test_unchanged_time_unit_accepted():
    required = get_required_columns(PUMPS)
    assert load_inference_fleet(required, PUMPS[PUMPS["cycle"] % 24 == 0]).cycle_step == 24
    assert load_inference_fleet(required, PUMPS.assign(cycle=PUMPS["cycle"] + 500)).cycles[0] == 501
