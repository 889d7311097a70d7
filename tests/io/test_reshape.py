"""Rows of tag and value, and wide tables."""

import numpy as np
import pandas as pd
import pytest
from records import assert_same_values
from support import load_fleet

from cmapss_jax import InputError
from cmapss_jax.configs.data import TimeFormat
from cmapss_jax.io import reshape
from cmapss_jax.io.raw_table import HeaderHints, convert_dataframe
from cmapss_jax.io.readers import read_table

NOISE = np.random.default_rng(0).normal(size=(2, 40))
WIDE = pd.DataFrame({"unit": np.repeat(["a", "b"], 20), "hours": [*range(1, 21)] * 2}).assign(
    flow=5 + NOISE[0], heat=70 + NOISE[1]
)
LONG = WIDE.melt(["unit", "hours"], var_name="tag")
JITTERED = LONG.assign(hours=LONG["hours"] - 0.01 * (LONG["tag"] == "heat"))


def make_table(frame):
    return convert_dataframe("a.csv", frame, HeaderHints())


def pivot_frame(frame):
    table = reshape.pivot_tags(make_table(frame), [0], 1, 2, 3, TimeFormat())
    pivoted = pd.DataFrame({name: column.to_pandas() for name, column in zip(table.header, table.columns)})
    return pivoted.sort_values(["unit", "hours"], ignore_index=True, kind="stable")


@pytest.mark.parametrize("frame", [LONG, JITTERED, JITTERED.sample(frac=1, random_state=0)])
def test_pivot_recovers_rows(frame):
    pd.testing.assert_frame_equal(pivot_frame(frame), WIDE, check_dtype=False)


def test_missing_reading_shifts_no_scan():
    expected = WIDE.assign(heat=WIDE["heat"].mask(WIDE.index == 3))
    pd.testing.assert_frame_equal(pivot_frame(JITTERED.drop(index=43)), expected, check_dtype=False)


def test_conflicting_reading_is_kept():
    pivoted = pivot_frame(pd.concat([LONG, LONG[:1].assign(value=9.0)]))
    assert pivoted["flow"][:3].tolist() == [WIDE["flow"][0], 9, WIDE["flow"][1]]


def test_other_columns():
    frame = LONG.assign(symbol=LONG["tag"].str[0], model=LONG["unit"], failed=(LONG.index == 19).astype(int))
    pivoted = pivot_frame(frame.assign(quality=np.where(LONG.index == 5, "bad", "good")))
    assert list(pivoted) == ["unit", "hours", "model", "failed", "flow", "heat"]
    assert np.flatnonzero(pivoted["failed"]).tolist() == [19]


def test_find_tag_columns():
    names = {"tag": "Größe", "value": "Wert"}
    for frame in (LONG, JITTERED, LONG[:40], LONG[::40], LONG.rename(columns=names)):
        assert reshape.find_tag_columns(make_table(frame), [0, 1]) == (2, 3)
    with pytest.raises(InputError, match="--tag_column='Größe' --value_column='Wert'.*--sensor_columns"):
        reshape.find_tag_columns(make_table(JITTERED.rename(columns=names)), [0, 1])
    modes = WIDE[["unit", "hours"]].assign(mode=np.where(WIDE["hours"] % 4, "run", "idle"))
    for frame in (WIDE, modes.assign(value=NOISE[0] + 50 * (modes["mode"] == "run")), LONG[20:60]):
        assert reshape.find_tag_columns(make_table(frame), [0, 1]) is None


@pytest.mark.parametrize(
    ("header", "kind"),
    [
        ("cycle,pump_1,pump_2,pump_3", "unit"),
        ("unit,day 1,day 2,day 3", "time"),
        ("unit,10,20,30", "time"),
        ("unit,1,2,3", "time"),
        ("unit,2024-01-01,2024-02-01,2024-03-01", "time"),
    ],
)
def test_wide_table_rejected(tmp_path, header, kind):
    (tmp_path / "a.csv").write_text(f"{header}\n1,2.5,3.5,4.5\n2,2.1,3.1,4.1\n3,2.2,3.2,4.2\n")
    with pytest.raises(InputError, match=f"a column for each {kind}.*melt"):
        reshape.reject_wide_table(read_table(tmp_path / "a.csv", HeaderHints()))


def test_numbered_columns_are_units_if_they_end_apart():
    frame = pd.DataFrame(NOISE.reshape(20, 4), columns=["P1", "P2", "P3", "P4"]).assign(cycle=range(20))
    reshape.reject_wide_table(make_table(frame))
    with pytest.raises(InputError, match="a column for each unit"):
        reshape.reject_wide_table(make_table(frame.where(np.arange(20)[:, None] < [9, 12, 15, 20, 20])))


@pytest.mark.parametrize(("frequency", "field_count"), [("MS", 2), ("D", 3), ("h", 4), ("min", 5)])
def test_date_fields_are_joined(frequency, field_count):
    times = pd.date_range("2023-12-01", periods=40, freq=frequency)
    fields = {name: getattr(times, name) for name in ["year", "month", "day", "hour", "minute"][:field_count]}
    frame = WIDE[["flow", "heat"]].assign(unit="a")
    assert_same_values(load_fleet(frame.assign(**fields)), load_fleet(frame.assign(date=times)))


@pytest.mark.parametrize(("template", "unit_count"), [("P{}.{}", 5), ("site1/P-{}/{}", 5), ("bearing{}_{}", 4)])
def test_unit_ids_in_tags(template, unit_count):
    rows = [
        (template.format(unit, tag), cycle, level + np.sin(unit + cycle))
        for unit in range(unit_count)
        for tag, level in (("flow", 10), ("temp", 90))
        for cycle in range(1, 9)
    ]
    fleet = load_fleet(pd.DataFrame(rows, columns=["tag", "cycle", "value"]))
    assert (len(fleet.units), len(fleet.sensor_names)) == ((5, 2) if unit_count == 5 else (1, 8))
