import dataclasses
from typing import Literal

import pytest

from cmapss_jax import InputError, Settings, setting
from cmapss_jax.settings import get_field_specs


@dataclasses.dataclass(frozen=True)
class BaseConfig(Settings):
    width: int = setting(4, "Hidden layer size.", 1, 8)
    horizon: float | tuple[float, ...] | None = setting(None, "Prediction horizon.", 0)
    loss: Literal["mse", "mae"] = "mse"
    attention: bool = True


@dataclasses.dataclass(frozen=True)
class DerivedConfig(BaseConfig):
    width: int = 8


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("width", 0),
        ("width", 9),
        ("width", None),
        ("width", 2.5),
        ("width", True),
        ("horizon", (1, -1)),
        ("loss", "l3"),
    ],
)
def test_subclass_inherits_validation(name, value):
    with pytest.raises(InputError, match=f"--{name}=.* is out of range"):
        DerivedConfig(**{name: value})


def test_bounds_are_inclusive():
    assert BaseConfig(width=1).width == 1 and DerivedConfig().width == 8


def test_list_becomes_tuple():
    assert BaseConfig(horizon=[0, 5]).horizon == (0, 5)


@pytest.mark.parametrize(
    ("name", "argument", "expected"),
    [
        ("width", "3", 3),
        ("horizon", "2.5", 2.5),
        ("horizon", "1, 2", (1, 2)),
        ("horizon", "None", None),
        ("attention", "False", False),
    ],
)
def test_parse_flag_argument(name, argument, expected):
    assert get_field_specs(BaseConfig)[name].parse(argument) == expected


def test_error_note_names_keyword():
    error = InputError("Add --run_to_failure.")
    assert error.__notes__ == ["In Python, --run_to_failure is the keyword run_to_failure=."]
