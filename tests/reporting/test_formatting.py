import math

import pytest

from cmapss_jax.reporting.formatting import format_number, format_probability


@pytest.mark.parametrize(
    ("value", "expected"),
    [(13558.2, "13,558"), (9.96, "10"), (9.94, "9.9"), (3.0, "3"), (0.0456, "0.046"), (0, "0"), (math.nan, "")],
)
def test_format_number(value, expected):
    assert format_number(value) == expected


def test_format_probability_bounds():
    assert list(map(format_probability, [0, 0.01, 0.5, 0.99, 1])) == ["<1%", "1%", "50%", "99%", ">99%"]
