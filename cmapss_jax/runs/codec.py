"""Serialization of dataclasses to plain trees and back, directed by their declared types.

A plain tree holds only dicts, lists, NumPy arrays, numbers, strings and None. Every field is written and every field
is required on reading, so a change of default cannot alter a saved run.
"""

import collections.abc
import dataclasses
import numbers
import types
import typing
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

_SCALAR_TYPES: dict[type, Any] = {bool: bool | np.bool_, int: numbers.Integral, float: numbers.Real, str: str}
_SEQUENCE_TYPES = (tuple, list, collections.abc.Sequence)
_MAPPING_TYPES = (dict, collections.abc.Mapping)
_ARRAY_TYPES = (np.ndarray, np.generic, jax.Array)


class CodecError(Exception):
    """An unsupported type, or a value or tree that does not match its declared type."""


def describe_schema(value_type: Any, path: str) -> Any:
    """Returns the stored layout of `value_type` as JSON that names no class. Raises for an unsupported type."""
    category, arguments = _classify_type(value_type, path)
    if category == "record":
        fields = _get_field_types(value_type)
        return {name: describe_schema(field_type, f"{path}.{name}") for name, field_type in fields.items()}
    if category == "scalar":
        return value_type.__name__
    if not arguments:
        return category
    schemas = [describe_schema(argument, path) for argument in arguments]
    key_sets = [frozenset(schema) for schema in schemas if isinstance(schema, dict)]
    if category == "union" and len(set(key_sets)) < len(key_sets):
        raise CodecError(f"{path} is a union of two classes with the same fields, which a run cannot distinguish")
    return [category, *schemas]


def serialize_value(value_type: Any, value: Any, path: str) -> Any:
    """Returns the plain tree of `value`, which has the declared `value_type`. `path` names it in errors."""
    return _convert_value(value_type, value, path, is_saving=True)


def deserialize_value(value_type: Any, tree: Any, path: str) -> Any:
    """Returns the instance of `value_type` that the plain `tree` describes. `path` names it in errors."""
    return _convert_value(value_type, tree, path, is_saving=False)


def _get_field_types(record_type: Any) -> dict[str, Any]:
    """Returns the declared type of each field of a dataclass or named tuple."""
    try:
        hints = typing.get_type_hints(record_type)
    except NameError as error:
        raise CodecError(f"a type in {record_type.__name__} is not imported: {error}") from None
    if hasattr(record_type, "Config"):
        hints["config"] = record_type.Config  # a model's subclass may extend the config that its base declares
    if not dataclasses.is_dataclass(record_type):
        return {name: hints.get(name) for name in record_type._fields}
    for field in dataclasses.fields(record_type):
        if not field.init:
            raise CodecError(f"{_format_type(record_type)}.{field.name} has init=False; make it a property")
    return {field.name: hints[field.name] for field in dataclasses.fields(record_type)}


def _classify_type(value_type: Any, path: str) -> tuple[str, tuple[Any, ...]]:
    """Returns the category of a supported type, and its type arguments."""
    if isinstance(value_type, typing.TypeAliasType):
        return "union", (value_type.__value__,)
    origin = typing.get_origin(value_type) or value_type
    arguments = typing.get_args(value_type)
    if value_type is types.NoneType:
        return "none", ()
    if value_type in _SCALAR_TYPES:
        return "scalar", ()
    if origin in (np.ndarray, jax.Array):
        return "array", ()
    if isinstance(value_type, type) and (dataclasses.is_dataclass(value_type) or hasattr(value_type, "_fields")):
        return "record", ()
    if origin in (types.UnionType, typing.Union):
        return "union", arguments
    if origin in _MAPPING_TYPES and arguments in ((), (str, Any)):
        return "pytree", ()
    if origin in _MAPPING_TYPES and arguments[0] is str:
        return "dict", arguments[1:]
    if origin is tuple and arguments and arguments[-1] is not Ellipsis:
        return "tuple", arguments
    if origin in _SEQUENCE_TYPES and arguments:
        return "list", arguments[:1]
    raise CodecError(
        f"{path} has the unsupported type {_format_type(value_type)}. A run stores arrays, numbers, strings, None, "
        "and dataclasses, dicts, lists and tuples of those"
    )


def _convert_value(value_type: Any, value: Any, path: str, is_saving: bool) -> Any:
    category, arguments = _classify_type(value_type, path)
    match category:
        case "none" if value is None:
            return None
        case "scalar" if _is_scalar(value_type, value):
            return value_type(value)
        case "array" if isinstance(value, _ARRAY_TYPES):
            return _convert_array(value, path)
        case "pytree" if isinstance(value, Mapping):
            return _convert_pytree(value, path)
        case "union":
            return _convert_union(arguments, value, path, is_saving)
        case "record" if is_saving and type(value) is value_type:
            return {
                name: serialize_value(field_type, getattr(value, name), f"{path}.{name}")
                for name, field_type in _get_field_types(value_type).items()
            }
        case "record" if not is_saving and isinstance(value, dict):
            return _deserialize_record(value_type, value, path)
        case "dict" if isinstance(value, Mapping):
            return {
                _validate_key(key, path): _convert_value(arguments[0], item, f"{path}.{key}", is_saving)
                for key, item in value.items()
            }
        case "list" | "tuple" if isinstance(value, list | tuple):
            item_types = arguments * len(value) if category == "list" else arguments
            if len(item_types) != len(value):
                raise CodecError(f"{path} has {len(value)} items, expected {len(item_types)}")
            items = [
                _convert_value(item_types[index], item, f"{path}.{index}", is_saving)
                for index, item in enumerate(value)
            ]
            return items if is_saving or typing.get_origin(value_type) is list else tuple(items)
    raise CodecError(f"{path} is {type(value).__name__}, expected {_format_type(value_type)}")


def _is_scalar(scalar_type: type, value: Any) -> bool:
    if isinstance(value, np.ndarray | jax.Array) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool):  # a subclass of int
        return scalar_type is bool
    return isinstance(value, _SCALAR_TYPES[scalar_type])


def _convert_union(member_types: tuple[Any, ...], value: Any, path: str, is_saving: bool) -> Any:
    if value is None and types.NoneType in member_types:
        return None
    errors = []
    for member_type in member_types:
        try:
            return _convert_value(member_type, value, path, is_saving)
        except CodecError as error:
            errors.append(error)
    raise errors[0]


def _deserialize_record(record_type: type, tree: dict[str, Any], path: str) -> Any:
    fields = _get_field_types(record_type)
    mismatches = [f"the run has no {path}.{name}" for name in fields if name not in tree]
    mismatches += [f"{record_type.__name__} has no field for {path}.{name}" for name in tree if name not in fields]
    if mismatches:
        raise CodecError("; ".join(mismatches[:4]))
    return record_type(**{name: deserialize_value(fields[name], tree[name], f"{path}.{name}") for name in fields})


def _convert_pytree(value: Any, path: str) -> Any:
    """Converts a tree whose structure no type declares, such as Flax variables."""
    if isinstance(value, Mapping):
        return {_validate_key(key, path): _convert_pytree(item, f"{path}.{key}") for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_convert_pytree(item, f"{path}.{index}") for index, item in enumerate(value))
    if isinstance(value, _ARRAY_TYPES):
        return _convert_array(value, path)
    if value is None or type(value) in _SCALAR_TYPES:
        return value
    raise CodecError(f"{path} is {type(value).__name__}, expected an array, a number or a string")


def _convert_array(value: Any, path: str) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.kind not in "biufU" and array.dtype.name != "bfloat16":
        raise CodecError(f"{path} has dtype {array.dtype.name}, expected numbers or strings")
    return array


def _validate_key(key: Any, path: str) -> str:
    if not isinstance(key, str):
        raise CodecError(f"{path} has the key {key!r}, expected a string")
    return key


def _format_type(value_type: Any) -> str:
    return value_type.__name__ if isinstance(value_type, type) else str(value_type)
