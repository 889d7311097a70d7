"""Self-validating config dataclasses. Each field declares its help text and valid range once."""

import dataclasses
import json
import math
import numbers
import types
import typing
from collections.abc import Sequence
from typing import Any

from cmapss_jax.errors import InputError, escape_control_characters


@dataclasses.dataclass(frozen=True)
class FieldSpec:
    """The help text, type and valid values of a config field. `value_type` is the type of one element."""

    help: str = ""
    low: float = -math.inf
    high: float = math.inf
    choices: tuple[str, ...] = ()
    value_type: Any = float
    allows_none: bool = False
    allows_sequence: bool = False
    allows_scalar: bool = True
    default: Any = None

    def describe_violation(self, value: object) -> str | None:
        """Returns a description of the expected value, or None if `value` is valid."""
        if value is None and self.allows_none:
            return None
        if self.allows_sequence and isinstance(value, tuple | list):
            return next(filter(None, map(self._describe_scalar_violation, value)), None)
        return self._describe_scalar_violation(value) if self.allows_scalar else "a list"

    def parse(self, argument: str) -> Any:
        """Converts a flag's argument to the field's type. A sequence is comma-separated."""
        if self.allows_none and argument.lower() == "none":
            return None
        if self.allows_sequence and ("," in argument or not self.allows_scalar):
            return tuple(self._parse_scalar(element.strip()) for element in argument.split(",") if element)
        return self._parse_scalar(argument)

    def _parse_scalar(self, argument: str) -> Any:
        try:
            if self.value_type in (int, float, str):
                return self.value_type(argument)
            return json.loads(argument.lower() if self.value_type is bool else argument)
        except ValueError:
            return argument  # `describe_violation` reports it

    def _describe_scalar_violation(self, value: Any) -> str | None:
        if self.choices:
            return None if value in self.choices else "one of " + ", ".join(map(str, self.choices))
        if self.value_type is str:
            return None if isinstance(value, str) else "a string"
        if self.value_type is bool:
            return None if isinstance(value, bool) else "true or false"
        if self.value_type not in (int, float):
            return None
        is_number = isinstance(value, numbers.Integral if self.value_type is int else numbers.Real)
        if is_number and not isinstance(value, bool) and self.low <= value <= self.high:
            return None
        type_name = "an integer" if self.value_type is int else "a number"
        if math.isinf(self.high):
            return type_name if math.isinf(self.low) else f"{type_name} of at least {self.low:.10g}"
        return f"{type_name} from {self.low:.10g} to {self.high:.10g}"


def setting(
    default: Any, help: str, low: float = -math.inf, high: float = math.inf, choices: tuple[str, ...] = ()
) -> Any:
    """Defines a validated field of a `Settings` dataclass. The field's annotation gives its type.

    Args:
        default: Default value.
        help: Help text of the field's command-line flag.
        low: Inclusive lower bound of a numeric field.
        high: Inclusive upper bound of a numeric field.
        choices: Valid values of a string field; empty allows any.

    Returns:
        A `dataclasses.Field`.
    """
    return dataclasses.field(default=default, metadata={"spec": FieldSpec(help, low, high, choices)})


def get_field_specs(config_class: type[Any]) -> dict[str, FieldSpec]:
    """Returns the spec of each field. A subclass that overrides only a default inherits the help text and range."""
    declared_specs: dict[str, FieldSpec] = {}
    for ancestor in reversed(config_class.__mro__):
        for field in vars(ancestor).get("__dataclass_fields__", {}).values():
            if "spec" in field.metadata:
                declared_specs[field.name] = field.metadata["spec"]

    annotations = typing.get_type_hints(config_class)
    specs = {}
    for field in dataclasses.fields(config_class):
        default = None if field.default is dataclasses.MISSING else field.default
        spec = dataclasses.replace(declared_specs.get(field.name, FieldSpec()), default=default)
        specs[field.name] = _apply_annotation(spec, annotations[field.name])
    return specs


def _apply_annotation(spec: FieldSpec, annotation: object) -> FieldSpec:
    """Sets the type attributes of `spec` from an annotation such as `float | tuple[float, ...] | None`."""
    is_union = typing.get_origin(annotation) in (types.UnionType, typing.Union)
    spec = dataclasses.replace(spec, allows_scalar=False)
    for member_type in typing.get_args(annotation) if is_union else [annotation]:
        origin, type_arguments = typing.get_origin(member_type), typing.get_args(member_type)
        if member_type is types.NoneType:
            spec = dataclasses.replace(spec, allows_none=True)
        elif origin in (tuple, list, Sequence):
            spec = dataclasses.replace(spec, value_type=type_arguments[0], allows_sequence=True)
        elif origin is typing.Literal:
            value_type = type(type_arguments[0])
            spec = dataclasses.replace(spec, value_type=value_type, choices=type_arguments, allows_scalar=True)
        else:
            spec = dataclasses.replace(spec, value_type=member_type, allows_scalar=True)
    return spec


def pop_fields(dataclass_type: type[Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """Removes the entries of `keywords` that are fields of `dataclass_type`, and returns them."""
    field_names = [field.name for field in dataclasses.fields(dataclass_type)]
    return {name: keywords.pop(name) for name in field_names if name in keywords}


def validate_value(name: str, value: object, spec: FieldSpec) -> None:
    """Raises `InputError` if `value` violates `spec`."""
    if expected := spec.describe_violation(value):
        raise InputError(f"--{name}={escape_control_characters(value)} is out of range: expected {expected}.")


@dataclasses.dataclass(frozen=True)
class Settings:
    """Base class of every config: a frozen dataclass whose fields are validated on construction."""

    def __post_init__(self) -> None:
        for name, spec in get_field_specs(type(self)).items():
            value = getattr(self, name)
            validate_value(name, value, spec)
            if isinstance(value, list):
                object.__setattr__(self, name, tuple(value))  # `jit` needs a hashable config
