import dataclasses

import numpy as np
import pytest

from cmapss_jax.data.fleet import Fleet

FLEET = Fleet(
    source="a.csv",
    units=np.array([1, 2]),
    lengths=np.array([1, 2]),
    life_left=np.array([0, np.nan]),
    cycles=np.array([1.0, 2.0, 3.0]),
    sensors=np.array([[0.0, 1.0], [np.nan, 2.0], [3.0, 4.0]]),
    settings=np.ones((3, 1)),
    sensor_names=("flow", "speed"),
    setting_names=("load",),
    attributes=np.ones((2, 1)),
    attribute_names=("size",),
    categories=np.zeros((3, 2), np.int32),
    category_names=("site", "shift"),
    category_levels=(("north", "south"), ("day",)),
)
CHANGED_VALUES = {
    "units": np.array([1, 3]),
    "lengths": np.array([2, 1]),
    "life_left": np.array([1, np.nan]),
    "cycles": np.array([1.0, 2.0, 4.0]),
    "sensors": FLEET.sensors[:, ::-1],
    "settings": np.zeros((3, 1)),
    "sensor_names": ("speed", "flow"),
    "setting_names": ("altitude",),
    "attributes": np.zeros((2, 1)),
    "attribute_names": ("year",),
    "categories": np.full((3, 2), -1),
    "category_names": ("plant", "shift"),
    "category_levels": (("north",), ("south", "day")),
    "machine_index": np.array([0, 0]),
    "machine_ids": np.array([1, 1]),
    "has_known_origin": np.array([True, False]),
    "origin_dates": np.array(["2024-01-01", "2024-01-02"], "datetime64[s]"),
    "has_outcomes": True,
    "censoring_offset": np.array([0.0, 5.0]),
    "forecast_offset": np.array([0.0, 5.0]),
    "is_in_service": np.array([True, False]),
    "silence": np.array([0.0, 5.0]),
    "failure_interval": np.array([2.0, 0.0]),
    "outage": np.array(["", "code=a"], object),
    "unknown_codes": ("code=b",),
    "as_of": np.datetime64("2024-02-01", "s"),
    "has_later_event": np.array([False, True]),
}


@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(Fleet) if field.name != "source"])
def test_digest_covers_field(name):
    assert dataclasses.replace(FLEET, **{name: CHANGED_VALUES[name]}).compute_digest() != FLEET.compute_digest()


def test_digest_ignores_representation():
    sensors = np.asfortranarray([[-0.0, 1], [-np.nan, 2], [3, 4]], np.float32)
    copy = dataclasses.replace(FLEET, source="b.parquet", units=np.array(["1", "2"], object), sensors=sensors)
    assert copy.compute_digest() == FLEET.compute_digest()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"sensor_names": ("a",)}, r"sensors has shape \(3, 2\), expected \(3, 1\)"),
        ({"lengths": np.array([2, 2])}, "cycles has shape"),
        ({"cycles": np.array([1.0, 2, 2])}, r"strictly increasing within a unit; unit 2 has cycles\[2\]=2"),
        ({"cycles": np.array([np.nan, 1, 2])}, r"finite.*unit 1 has cycles\[0\]=nan"),
        ({"life_left": np.array([0, -1.0])}, "life_left must be at least 0; unit 2 has -1"),
    ],
)
def test_invalid_fleet_raises(overrides, message):
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(FLEET, **overrides)
