"""Flags that several commands define, and their conversion to the keywords of the public functions."""

from collections.abc import Callable
from typing import Any

from absl import flags
from absl.flags import FlagValues

import cmapss_jax
from cmapss_jax.configs.data import SegmentationConfig
from cmapss_jax.settings import FieldSpec, get_field_specs, validate_value

_COLUMN_FLAGS = {  # in the order of the fields of `Columns`
    "unit_column": "The unit identifier column, or several separated by commas.",
    "cycle_column": "The column of the unit's age, or of the date.",
    "sensor_columns": "The sensor columns, separated by commas. Double-quote a name that contains a comma.",
    "setting_columns": "The operating setting columns, separated by commas.",
    "rul_column": "The column of the remaining useful life (RUL).",
    "failed_column": "The failure indicator column: true where a unit failed.",
}
_TABLE_FLAGS = {
    "failures": "A table of failures: unit and time.",
    "replacements": "A table of replacements and installations: unit and time.",
    "retirements": "A table of the units that left service: unit and time.",
    "attributes": "A table of static attributes, one row per unit: model, site, year and so on.",
    "split": "The split of NASA's data: dev, test or, in N-CMAPSS, all. Default: dev for training, otherwise test.",
}
_DEFINERS: dict[type, Callable[..., object]] = {
    str: flags.DEFINE_string,
    bool: flags.DEFINE_bool,
    float: flags.DEFINE_float,
}


class _FieldParser(flags.ArgumentParser):
    def __init__(self, spec: FieldSpec) -> None:
        self.spec = spec

    def parse(self, argument: Any) -> Any:
        return self.spec.parse(argument) if isinstance(argument, str) else argument


def define_string(
    flag_values: FlagValues, name: str, help: str, required: bool = False, default: str | None = None
) -> None:
    """Defines a string flag. A required one must not be empty."""
    flags.DEFINE_string(name, default, help + " Required." * required, flag_values=flag_values)
    if required:
        flags.register_validator(name, bool, "this flag is required", flag_values=flag_values)


def define_multi_string(flag_values: FlagValues, name: str, help: str, required: bool = False) -> None:
    """Defines a repeatable string flag. A required one must have at least one value, and no empty value."""
    flags.DEFINE_multi_string(name, None, help + " Required." * required, flag_values=flag_values)
    if required:
        flags.register_validator(
            name, lambda values: bool(values and all(values)), "this flag is required", flag_values=flag_values
        )


def define_bool(flag_values: FlagValues, name: str, help: str) -> None:
    """Defines a boolean flag that defaults to false."""
    flags.DEFINE_bool(name, False, help, flag_values=flag_values)


def define_field(
    flag_values: FlagValues, name: str, spec: FieldSpec, required: bool = False, keep_default: bool = True
) -> None:
    """Defines a flag that is validated against `spec`. With `keep_default=False`, only the help has the default."""
    default = spec.default if keep_default and not required else None
    help = spec.help
    if spec.choices:
        help += f" One of {', '.join(map(str, spec.choices))}."
    if spec.value_type is bool:
        help += f" --no{name} disables it."
    if required:
        help += " Required."
    if not keep_default and spec.default is not None:
        help += f" Default: {spec.default}."
    if spec.value_type is bool:
        flags.DEFINE_bool(name, default, help.strip(), flag_values=flag_values)
    else:
        flags.DEFINE(_FieldParser(spec), name, default, help.strip(), flag_values=flag_values, required=required)

    def validate_flag(value: object) -> bool:
        if value is not None:
            validate_value(name, value, spec)
        return True

    flags.register_validator(name, validate_flag, flag_values=flag_values)


def define_fields(flag_values: FlagValues, config_class: type, exclude: tuple[str, ...] = ()) -> None:
    """Defines a flag for each field of `config_class` that is not in `exclude`."""
    for name, spec in get_field_specs(config_class).items():
        if name not in exclude:
            define_field(flag_values, name, spec)


def define_data_flags(flag_values: FlagValues, split_name: str, required: bool = True) -> None:
    """Defines --data and the reader flags. `split_name` is the C-MAPSS file that a subset's name selects."""
    help = f"A table, a directory of tables, or FD001 to FD004 for NASA's {split_name} file. Repeat it to pool several."
    define_multi_string(flag_values, "data", help, required)
    define_reader_flags(flag_values)


def define_reader_flags(flag_values: FlagValues) -> None:
    """Defines the flags that control how --data is read. They become keywords of `data.load.Source`."""
    for name, help in _COLUMN_FLAGS.items():
        define_flag = flags.DEFINE_list if name.endswith("_columns") else flags.DEFINE_string
        define_flag(name, None, help, flag_values=flag_values)
    for name, help in _TABLE_FLAGS.items():
        define_string(flag_values, name, help)
    for name, spec in get_field_specs(SegmentationConfig).items():
        define_flag = flags.DEFINE_list if spec.allows_sequence else _DEFINERS[spec.value_type]
        define_flag(name, None, spec.help, flag_values=flag_values)
    define_data_dir(flag_values)


def define_data_dir(flag_values: FlagValues) -> None:
    """Defines --data_dir."""
    help = "The directory or zip file with the C-MAPSS files. Default: $CMAPSS_DATA_DIR, or else your cache directory."
    define_string(flag_values, "data_dir", help)


def define_outcome_flags(flag_values: FlagValues, with_truth: bool = False) -> None:
    """Defines the flags that supply outcomes for a table that has none."""
    define_bool(flag_values, "run_to_failure", "Every unit failed at its last row.")
    if with_truth:
        define_string(
            flag_values, "truth", "The RUL at each unit's last row: one number each, or columns unit and rul."
        )


def define_overwrite(flag_values: FlagValues) -> None:
    """Defines --overwrite. A script calls this only if its public function has that keyword; `main` does otherwise."""
    define_bool(flag_values, "overwrite", "Replace the file at --out even if this command did not write it.")


def define_inference_flags(flag_values: FlagValues) -> None:
    """Defines the flags of both `predict` and `detect`."""
    define_string(flag_values, "run", "The run directory.", required=True)
    define_data_flags(flag_values, "test")
    define_string(flag_values, "out", "The CSV file to write. Default: a table on a terminal, or CSV to a pipe.")
    define_bool(flag_values, "all_cycles", "Output one row per input row instead of one per unit.")


def get_keywords(flag_values: FlagValues) -> dict[str, Any]:
    """Returns the flags that have a value or were passed explicitly, as keywords of the public functions."""
    values = flag_values.flag_values_dict()
    keywords = {name: value for name, value in values.items() if value is not None or flag_values[name].present}
    if "unit_column" in flag_values:
        keywords["columns"] = cmapss_jax.Columns(*(keywords.pop(name, None) for name in _COLUMN_FLAGS))
        if len(keywords.get("data", ())) == 1:
            keywords["data"] = keywords["data"][0]
    return keywords


def configure_jax() -> None:
    """Imports JAX and sets the global options that a command may set and the library may not."""
    cmapss_jax.use_all_cores()
