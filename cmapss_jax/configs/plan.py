"""Options of a maintenance plan."""

import dataclasses
from collections.abc import Sequence

from cmapss_jax.errors import InputError, escape_control_characters
from cmapss_jax.settings import FieldSpec, Settings, setting, validate_value

_PER_COMPONENT_HELP = "One number for every component, or one for each, as in pump=3,seal=10."


@dataclasses.dataclass(frozen=True)
class PlanConfig(Settings):
    """The end of a plan, the limit on its jobs, and the supply of spares."""

    until: str = setting("", "The last date of the plan or, for records by age, the number of cycles ahead.")
    capacity: int | None = setting(None, "Jobs that can be done in a week. Default: no limit.", 0, 1e9)
    lead_time: str = setting("0", f"Days or cycles from an order to its delivery. {_PER_COMPONENT_HELP}")
    stock: str = setting("0", f"Spares on hand. {_PER_COMPONENT_HELP}")
    service_level: float = setting(0.95, "Probability that the spares meet the demand up to any date.", 0.01, 0.999)
    visit_cost: float = setting(
        0.1, "Cost of a separate visit to a machine, relative to a planned replacement.", 0, 1e6
    )
    week_length: float = setting(7, "Days or cycles in a week.", 1e-9, 1e9)


def parse_component_values[T: (int, float)](
    option: str, text: str, component_names: Sequence[str], value_type: type[T]
) -> list[T]:
    """Parses `text`, one number or `name=number` pairs separated by commas, into a value for each component."""
    pairs = [item.rpartition("=") for item in text.split(",")]
    texts = {name.strip(): value for name, _, value in pairs} if "=" in text else dict.fromkeys(component_names, text)
    source = f"--{option}={escape_control_characters(text)}"
    if "=" in text and sorted(name.strip() for name, _, _ in pairs) != sorted(component_names):
        expected_names = escape_control_characters(", ".join(component_names))
        raise InputError(f"{source} must be one number, or name each component once: {expected_names}.")
    try:
        numbers = [float(texts[name]) for name in component_names]
    except ValueError:
        raise InputError(f"{source} is not a number. {_PER_COMPONENT_HELP}") from None
    values = [int(number) if number.is_integer() else number for number in numbers]
    for value in values:
        validate_value(option, value, FieldSpec(low=0, high=1e9, value_type=value_type))
    return [value_type(value) for value in values]
