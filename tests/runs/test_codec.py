import dataclasses
import json
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import pytest

from cmapss_jax.runs.checkpoint import join_arrays, split_arrays
from cmapss_jax.runs.codec import CodecError, describe_schema, deserialize_value, serialize_value


class Pair(NamedTuple):
    first: int
    second: str


@dataclasses.dataclass(frozen=True)
class Inner:
    gain: float = 2.0


@dataclasses.dataclass(frozen=True)
class Outer:
    maybe: Inner | None
    absent: Inner | None
    arrays: tuple[np.ndarray, ...]
    by_name: dict[str, Pair]
    weights: dict
    limit: float


def run_round_trip(value_type, value, loaded_type=None):
    arrays = {}
    text = json.dumps(split_arrays(serialize_value(value_type, value, "model"), arrays), allow_nan=False)
    return deserialize_value(loaded_type or value_type, join_arrays(json.loads(text), arrays.__getitem__), "model")


def test_round_trip_keeps_types():
    arrays = (np.arange(3, dtype=np.uint8), np.zeros((0, 2)), np.array(["a", "bc"]))
    weights = {"layers": [(jnp.ones(2), 0.5)], "a/b": {"array": np.array(1.5)}}
    actual = run_round_trip(Outer, Outer(Inner(3), None, arrays, {"x": Pair(1, "y")}, weights, -np.inf))
    assert (actual.maybe, actual.absent, actual.limit) == (Inner(3.0), None, -np.inf)
    assert actual.by_name["x"].second == "y"
    assert isinstance(actual.arrays, tuple)
    for one, other in zip(actual.arrays, arrays, strict=True):
        np.testing.assert_array_equal(one, other, strict=True)
    ((kernel, bias),) = actual.weights["layers"]
    assert isinstance(actual.weights["layers"][0], tuple) and kernel.tolist() == [1, 1] and bias == 0.5
    assert actual.weights["a/b"]["array"] == 1.5


def test_changed_default_keeps_saved_value():
    @dataclasses.dataclass(frozen=True)
    class Refactored:
        gain: float = 99.0

    assert run_round_trip(Inner, Inner(), loaded_type=Refactored).gain == 2.0
    assert describe_schema(Refactored, "model") == describe_schema(Inner, "model") == {"gain": "float"}


def test_missing_field_ignores_default():
    @dataclasses.dataclass(frozen=True)
    class Renamed:
        factor: float = 99.0

    with pytest.raises(CodecError, match="the run has no model.factor; Renamed has no field for model.gain"):
        run_round_trip(Inner, Inner(), loaded_type=Renamed)


@dataclasses.dataclass(frozen=True)
class InnerSubclass(Inner):
    pass


@pytest.mark.parametrize("value_type", [Any, set[int], dict[int, float], tuple, list[object], Inner | InnerSubclass])
def test_unsupported_type_rejected(value_type):
    with pytest.raises(CodecError, match="model.part"):
        describe_schema(dataclasses.make_dataclass("Holder", [("part", value_type)]), "model")


@pytest.mark.parametrize(
    ("value_type", "value"),
    [
        (int, 1.5),
        (float, True),
        (float, None),
        (np.ndarray, [1.0]),
        (np.ndarray, np.array([None])),
        (tuple[str, ...], "text"),
        (tuple[int, int], (1,)),
        (Inner, InnerSubclass()),
        (dict, {"function": len}),
    ],
)
def test_mismatched_value_rejected(value_type, value):
    with pytest.raises(CodecError):
        serialize_value(value_type, value, "model")
