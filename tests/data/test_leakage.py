"""Columns with target leakage are excluded, and legitimate covariates that resemble them are kept."""

import numpy as np
import pandas as pd
import pytest
from records import make_noise_table, make_pump_table
from support import compute_rul, load_fleet

from cmapss_jax.data.column_names import is_target_leakage_name
from cmapss_jax.data.load import Source

TABLE = make_pump_table(30)
RUL = compute_rul(TABLE)
AGE, LIFETIME = TABLE["cycle"], TABLE["cycle"] + RUL
RNG = np.random.default_rng(5)


def broadcast_to_rows(unit_values):
    return pd.Series(np.asarray(unit_values)[TABLE["unit"] - 1])


def sample_noise(std):
    return RNG.normal(0, std, len(TABLE))


def get_excluded_names(data):
    return Source(data).for_training()[1].excluded_columns.keys()


RATE = broadcast_to_rows(RNG.uniform(1, 6, 30))
HOURS = pd.Series(RNG.uniform(0.5, 1.5, len(TABLE)) * RATE).groupby(TABLE["unit"]).cumsum()
TOTAL_HOURS = HOURS.groupby(TABLE["unit"]).transform("max")

LEAKING_COLUMNS = {
    "scaled_rul": RUL * RATE,
    "scaled_capped_rul": (RUL.clip(upper=60) * RATE).round(1),
    "remaining_hours": TOTAL_HOURS - HOURS,
    "additive_noise": RUL + sample_noise(8),
    "multiplicative_noise": RUL * (1 + sample_noise(0.1)),
    "quantized_rul": RUL // 7,
    "negated_rul": -RUL * RATE,
    "life_tertile": (3 * AGE - 4) // LIFETIME,
    "text_stage": pd.Series(np.select([RUL < 10, RUL < 40], ["late", "middle"], "early")),
    "fractional_failure_time": LIFETIME + broadcast_to_rows(RNG.uniform(0, 1, 30)),
    "lifetime_in_hours": LIFETIME * broadcast_to_rows(RNG.uniform(2.8, 3.2, 30)),
    "teardown_measurement": TABLE["flow"].where(RUL == 0),
    "cost_at_failure": (RUL == 0) * RATE.round(2),
    "work_order": ("WO-" + TABLE["unit"].astype(str)).where(RUL == 0),
    "unordered_stage_codes": np.select([RUL < 10, RUL < 40], [1, 2], 0),
    "percent_remaining": 100 * RUL / (LIFETIME - 1),
    "log_lifetime": np.log(LIFETIME),
    "status_among_modes": pd.Series(RNG.choice(["idle", "load"], len(TABLE))).mask(RUL < 3, "trip"),
}
VALID_COLUMNS = {
    "usage_counter": HOURS,
    "linear_usage_counter": AGE * RATE,
    "capacity_fade": 1 - 0.2 * (AGE / LIFETIME) ** 2 + sample_noise(0.003),
    "pad_thickness": 10 * RUL / LIFETIME + sample_noise(0.1),
    "noiseless_crack": 9 * (25 / 9) ** (AGE / LIFETIME) ** broadcast_to_rows(RNG.uniform(1, 3, 30)),
    "chip_detector": 1 * ((RUL < 20) & (RNG.random(len(TABLE)) < 0.8)),
    "latching_chip_detector": 1 * (broadcast_to_rows(RNG.integers(15, 26, 30)) > RUL),
    "three_loads": broadcast_to_rows(pd.qcut(LIFETIME.groupby(TABLE["unit"]).first(), 3, labels=False)),
    "rare_error_count": 1 * ((RUL == 0) & (TABLE["unit"] < 4)),
    "precise_wear": (AGE / LIFETIME) ** 2 + sample_noise(0.0005),
    "speed_zero_at_failure": (1500 + sample_noise(20)) * (RUL > 0),
    "missing_at_failure": TABLE["flow"].where(RUL > 0),
    "inspection_grade": np.where(RUL == 0, 4, (9.5 - 4 * AGE / LIFETIME + sample_noise(0.4)).clip(5, 9).round()),
    "first_cycle_marker": 1 * (AGE == 1),
    "rated_flow": broadcast_to_rows(RNG.normal(30, 0.3, 30)),
}


@pytest.mark.parametrize("name", LEAKING_COLUMNS)
def test_leaking_column_excluded(name, caplog):
    fleet, schema = Source(TABLE.assign(x=LEAKING_COLUMNS[name])).for_training()
    assert fleet.sensor_names + fleet.attribute_names + fleet.category_names == ("flow", "vibration")
    assert f"x is not an input: {schema.excluded_columns['x']}" in caplog.text


@pytest.mark.parametrize("name", VALID_COLUMNS)
def test_valid_column_kept(name):
    fleet = load_fleet(TABLE.assign(x=VALID_COLUMNS[name]))
    assert "x" in fleet.sensor_names + fleet.attribute_names


@pytest.mark.parametrize("run_to_failure", [True, False])
def test_rul_transforms_excluded(run_to_failure):
    table = make_noise_table(unit_count=12)
    rul = compute_rul(table)
    lifetime = rul + table["cycle"]
    table = table.assign(
        a=rul * 24,
        b=rul.clip(upper=5),
        c=(rul < 4) * 1,
        d=(table["cycle"] / lifetime).round(2),
        e=lifetime,
        f=np.arange(len(table)),
        g=rul + table["unit"] ** 2,
    )
    assert load_fleet(table, run_to_failure=run_to_failure).sensor_names == ("temp_0", "temp_1", "temp_2")


def test_label_with_outlier_excluded():
    table = make_noise_table(unit_count=12)
    grade = np.digitize(compute_rul(table), [3, 6])
    grade[np.flatnonzero(compute_rul(table) == 5)[0]] = 0
    assert "grade" not in load_fleet(table.assign(grade=grade), run_to_failure=True).sensor_names


def test_counter_total_excluded():
    assert get_excluded_names(TABLE.assign(meter=HOURS, x=TOTAL_HOURS)) == {"x"}
    assert get_excluded_names(TABLE.assign(y=RUL * RATE, x=LIFETIME * RATE)) == {"x", "y"}


def test_event_indicator_proxies_excluded():
    is_censored = TABLE["unit"] > 12
    table = TABLE.assign(
        failed=TABLE["failed"] * ~is_censored,
        followed_until=LIFETIME,
        finding=np.where(is_censored, "", "bearing"),
        cost=RATE.where(~is_censored),
        site=np.where(TABLE["unit"] % 2, "north", "south"),
    )
    assert get_excluded_names(table) == {"followed_until", "finding", "cost"}


def test_failure_causes_excluded():
    unit, is_failed = TABLE["unit"], TABLE["unit"] > 10
    table = TABLE.assign(
        failed=TABLE["failed"] * is_failed,
        cost=RATE * (unit > 13),
        dead_seal=1 * (is_failed & (unit % 3 == 0)),
        dead_motor=1 * (is_failed & (unit % 3 > 0)),
        end_code=np.where(is_failed, unit % 2, 2 + unit % 2),
        load=np.select([unit > 22, unit > 14], [2, 1], 0),  # only the lowest load has survivors
    )
    assert get_excluded_names(table) == {"cost", "dead_seal", "dead_motor", "end_code"}


def test_setting_header_not_exempt():
    assert get_excluded_names(TABLE.assign(setting_hours=LIFETIME * 3, setting_load=RATE)) == {"setting_hours"}


def test_criterion_column_kept():
    fleet = load_fleet(TABLE.drop(columns="failed").assign(Wear=AGE / LIFETIME), fails_when="wear>=0.9")
    assert "Wear" in fleet.sensor_names


def test_specified_leaking_column_warns(caplog):
    table = TABLE.assign(load=1 / LIFETIME, x=RUL * RATE)
    fleet = load_fleet(table, setting_columns=["load"], sensor_columns=["vibration", "x"])
    assert (fleet.setting_names, fleet.sensor_names) == (("load",), ("vibration", "x"))
    assert "'load' is used as specified" in caplog.text and "'x' is used as specified" in caplog.text


def test_target_leakage_names():
    leaking = ["rul_hours", "RUL_days", "RulEst", "days_to_failure", "total_hours_at_failure", "will_fail"]
    leaking += ["Failure Mode", "anomaly", "is_anomaly"]
    valid = ["days_since_failure", "age_at_last_failure", "ruler", "failure_count", "fuel_remaining", "left_bearing"]
    assert [name for name in leaking + valid if is_target_leakage_name(name)] == leaking


def test_trending_setting_becomes_sensor():
    table = TABLE.rename(columns={"vibration": "condition"})
    assert load_fleet(table).sensor_names == ("flow", "condition")
    assert load_fleet(table.drop(columns="flow")).sensor_names == ("condition",)
    assert load_fleet(table, setting_columns="condition").setting_names == ("condition",)


def test_measured_fleets_keep_columns(data_directory):
    for path in (data_directory / "fleets").glob("*.csv.gz"):
        assert not get_excluded_names(path), path.name


def test_redundant_rescaled_rul_excluded():
    table = TABLE.assign(hours_to_failure=RUL * RATE)
    for source in (Source(table), Source(table.drop(columns="failed"), run_to_failure=True)):
        fleet, schema = source.for_training()
        assert (fleet.life_left == 0).all() and schema.excluded_columns.keys() == {"hours_to_failure"}
