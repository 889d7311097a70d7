"""Entry point of `cmapss`: selects a command, parses its flags, and reports errors without a traceback."""

import functools
import gc
import importlib
import logging
import os
import re
import sys
from types import ModuleType
from typing import NoReturn

from absl import flags as absl_flags
from absl.flags import FlagValues

from cmapss_jax import __version__
from cmapss_jax.cli import flags
from cmapss_jax.cli.compilation_cache import enable_compilation_cache
from cmapss_jax.errors import InputError, escape_control_characters, logger
from cmapss_jax.outputs import validate_output_path

COMMANDS = (
    "demo",
    "download",
    "simulate",
    "prepare",
    "explore",
    "train",
    "evaluate",
    "predict",
    "detect",
    "report",
    "plan",
    "backtest",
    "monitor",
    "benchmark",
)
_DIRECTORY_OUTPUT_COMMANDS = ("demo", "simulate", "train", "plan")
_INPUT_FLAGS = ("data", "truth", "failures", "replacements", "retirements", "attributes", "predictions", "data_dir")
_HELP_FLAGS = {"-h", "--help", "-help", "--helpshort", "--helpfull"}


def dispatch(arguments: list[str]) -> None:
    """Runs the command `arguments[0]` with the flags `arguments[1:]`."""
    if not arguments or arguments[0] in _HELP_FLAGS | {"help", "--version"}:
        print(__version__ if arguments == ["--version"] else _format_usage())
        return
    command = arguments[0]
    if command not in COMMANDS:
        name = escape_control_characters(command)
        raise InputError(f"There is no command '{name}'. Choose one of {', '.join(COMMANDS)}.")
    try:
        _run_script(command, arguments)
    except absl_flags.Error as error:
        message = re.sub(r"^flag (--\w+)=\S*: this flag", r"\1", escape_control_characters(error).rstrip("."))
        sentence = message.removesuffix(" ?") + ("?" if message.endswith(" ?") else ".")
        raise InputError(f"{sentence} See `cmapss {command} --help`.") from None


def _import_script(command: str) -> ModuleType:
    return importlib.import_module(f"cmapss_jax.cli.{command}")


def _run_script(command: str, arguments: list[str]) -> None:
    script, flag_values = _import_script(command), FlagValues()
    is_help_request = bool(_HELP_FLAGS & set(arguments))
    script.define_flags(flag_values)
    if "run" in flag_values and "model" not in flag_values:
        help = "For a run of a custom model: its class, as the package.module:Class that was passed to train."
        flags.define_multi_string(flag_values, "model", help)
    writes_file = "out" in flag_values and command not in _DIRECTORY_OUTPUT_COMMANDS
    consumes_overwrite = writes_file and "overwrite" not in flag_values
    if consumes_overwrite:
        flags.define_overwrite(flag_values)
    if hasattr(script, "define_model_flags"):
        script.define_model_flags(flag_values, _parse_model_flag(arguments), is_help_request)
    if is_help_request:
        print(f"Usage: cmapss {command} [--flags]\n\n{script.__doc__}\n")
        print("\n".join(_format_flag_help(flag_values[name]) for name in flag_values))
        print("  --flagfile\n      A file of additional flags, one per line.")
        return
    _parse_flags(flag_values, arguments)
    if writes_file and flag_values.out:
        inputs = [flag_values[name].value for name in _INPUT_FLAGS if name in flag_values]
        validate_output_path(flag_values.out, inputs, command, flag_values.overwrite)
    if consumes_overwrite:
        del flag_values.overwrite
    script.run_command(flag_values)


def _parse_flags(flag_values: FlagValues, arguments: list[str]) -> None:
    """Parses `arguments`. Unlike absl, rejects a single-valued flag that is given two different values."""

    def parse_single_value(flag: absl_flags.Flag, argument: str) -> None:
        previous_value = flag.value
        type(flag).parse(flag, argument)
        if flag.present > 1 and flag.value != previous_value:
            raise absl_flags.IllegalFlagValueError(
                f"--{flag.name} takes one value, but got both {previous_value!r} and {flag.value!r}. Pass it once"
            )

    for name in flag_values:
        flag = flag_values[name]
        if not isinstance(flag, absl_flags.MultiFlag):
            flag.parse = functools.partial(parse_single_value, flag)
    try:
        positional_arguments = flag_values(arguments)[1:]
    except InputError:
        raise
    except ValueError as error:  # absl raises a plain ValueError for --noflag=value
        raise absl_flags.IllegalFlagValueError(str(error)) from None
    if positional_arguments:
        raise absl_flags.Error(f"'{positional_arguments[0]}' is not a flag. Write --name=value")


def _parse_model_flag(arguments: list[str]) -> str | None:
    """Parses --model alone, because it determines which hyperparameter flags exist."""
    flag_values = FlagValues()
    flags.define_string(flag_values, "model", "")
    flag_values(arguments, known_only=True)
    return flag_values.model


def _format_usage() -> str:
    lines = [f"  {command:9} {_import_script(command).__doc__}" for command in COMMANDS]
    return "\n".join(["Usage: cmapss COMMAND [--flags]", "", *lines, "", "`cmapss COMMAND --help` lists its flags."])


def _format_flag_help(flag: absl_flags.Flag) -> str:
    default = "" if flag.default is None or flag.default is False else f" Default: {flag.default}."
    help = flag.help.replace(";\n    repeat this option to specify a list of values", "")  # appended by absl
    return f"  --{flag.name}\n      {help}{default}"


class _DuplicateFilter(logging.Filter):
    """Drops repeated messages, such as the warnings about a file that is read once for each of two runs."""

    def __init__(self) -> None:
        self.logged_messages: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        is_new = record.getMessage() not in self.logged_messages
        self.logged_messages.add(record.getMessage())
        return is_new


def main() -> NoReturn:
    """Configures the process, runs the command in `sys.argv` and exits."""
    logging.basicConfig(level=logging.ERROR, format="%(message)s")
    logging.getLogger("jax").setLevel(logging.WARNING)  # the level at which JAX reports a fallback to the CPU
    logger.setLevel(logging.INFO)
    logger.addFilter(_DuplicateFilter())
    enable_compilation_cache()
    gc.set_threshold(1_000_000)  # at the default threshold, garbage collection takes a tenth of the import time
    try:
        dispatch(sys.argv[1:])
        sys.stdout.flush()
    except InputError as error:
        sys.exit(f"Error: {error}")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        sys.exit(f"Error: {escape_control_characters(error)}. Check the path, its permissions and the free disk space.")
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
    gc.freeze()  # skips the collection of JAX's objects at interpreter shutdown
    sys.exit(0)
