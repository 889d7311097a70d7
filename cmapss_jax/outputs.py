"""Validation of output paths: a command may replace its own earlier output, and never an input."""

import gzip
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from cmapss_jax.errors import InputError, escape_control_characters
from cmapss_jax.io.suffixes import (
    DOCUMENT_SUFFIXES,
    OUTPUT_TABLE_SUFFIXES,
    PAGE_SUFFIXES,
    PARQUET_SUFFIXES,
    validate_suffix,
)

RUN_METADATA_FILE = "run.json"
_PREFIX_LENGTH = 2**16
_PAGE_SIGNATURE = r'(?s)<!doctype html>.*(content="cmapss_jax {command}"|href="data:,">\n<title>.*{marker})'
# For each command, a pattern that matches the start of its output. A table's header is matched comma-separated.
# `simulate` has none, because its output is indistinguishable from measured data.
_SIGNATURES = {
    "predict": r"unit,(component,)?cycle,(.*,)?rul,rul_low,rul_high,",
    "detect": r"unit,(component,)?cycle,(.*,)?score,(.*,)?threshold,(.*,)?alarm,",
    "evaluate": r'\{(\s*"[^"]*": \{){1,2}\s*"(units|ranking|running_units)": \{\s*"(scored|units)": \d',
    "benchmark": r"data,model,settings,metric,(seeds,units,mean,|seed,units,value)|(%|<!--) cmapss_jax benchmark",
    "backtest": r'component,policy,cost_rate,|(?s:<!doctype html>.*content="cmapss_jax backtest")',
    "plan": r'week,time,|component,period,start,end,|(?s:<!doctype html>.*content="cmapss_jax plan")',
    "monitor": r'\{\s*"has_alarm": (true|false),\s*"should_retrain"',
    "prepare": r"unit,cycle,.*,life_of,age_known\n",
    "report": _PAGE_SIGNATURE.format(command="report", marker='<table id="units">'),
    "explore": _PAGE_SIGNATURE.format(command="explore", marker="</b> known failures"),
}
_SUFFIXES = {
    "benchmark": (*OUTPUT_TABLE_SUFFIXES, *DOCUMENT_SUFFIXES),
    "evaluate": (".json",),
    "monitor": (".json",),
    "report": PAGE_SUFFIXES,
    "explore": PAGE_SUFFIXES,
    "plan": (".csv", ".html"),
    "backtest": (*OUTPUT_TABLE_SUFFIXES, *PAGE_SUFFIXES),
}


def validate_output_path(out: str | Path, inputs: Iterable[object], command: str, overwrite: bool = False) -> None:
    """Rejects an output path that has an unsupported suffix or would destroy data. Call it before any computation.

    Args:
        out: Path of the output file.
        inputs: The command's inputs: paths and nested lists of paths. Other values are ignored.
        command: Name of the command, which may replace a file that it wrote.
        overwrite: Whether other files may be replaced. Directories, inputs, runs and the C-MAPSS files never are.
    """
    path, display_path = Path(out).expanduser(), escape_control_characters(out)
    if path.is_dir():
        raise InputError(f"{display_path} is a directory. Pass a file name as --out.")
    is_replaceable = not path.is_file() or _matches_signature(path, command)
    if path.is_file() and (reason := _describe_protection(path.resolve(), inputs, is_replaceable)):
        raise InputError(f"{display_path} is {reason}, and would be overwritten. Choose another --out.")
    validate_suffix(out, _SUFFIXES.get(command, OUTPUT_TABLE_SUFFIXES))
    if not (is_replaceable or overwrite):
        raise InputError(
            f"{display_path} exists, and is not recognized as an output of {command}. "
            "Choose another --out, or add --overwrite to replace it."
        )


def _describe_protection(path: Path, inputs: Iterable[object], is_replaceable: bool) -> str | None:
    """Returns the reason that `path` must never be overwritten, or None."""
    for input_path in _iterate_paths(inputs):
        if input_path.exists() and path.samefile(input_path):
            return "also an input"
        if not is_replaceable and input_path.is_dir() and path.is_relative_to(input_path.resolve()):
            return "in an input directory"
    for directory in path.parents:
        entry_name = path.relative_to(directory).parts[0]
        if entry_name in (RUN_METADATA_FILE, "log.csv", "weights") and (directory / RUN_METADATA_FILE).is_file():
            return "part of a run"
    if re.fullmatch(r"(train|test|RUL)_FD00[1-4]\.txt", path.name):
        return "a C-MAPSS data file"
    return None


def _iterate_paths(inputs: Iterable[object]) -> Iterator[Path]:
    for value in inputs:
        if isinstance(value, list | tuple):
            yield from _iterate_paths(value)
        elif isinstance(value, str | os.PathLike):
            yield Path(value).expanduser()


def _matches_signature(path: Path, command: str) -> bool:
    if path.stat().st_size == 0:
        return True  # created by mktemp or by a shell redirection
    try:
        return command in _SIGNATURES and bool(re.match(_SIGNATURES[command], _read_prefix(path)))
    except (OSError, EOFError, ValueError, zlib.error):
        return False


def _read_prefix(path: Path) -> str:
    suffix = path.suffix.lower()
    if suffix in PARQUET_SUFFIXES:
        import pyarrow.parquet

        return ",".join(pyarrow.parquet.read_schema(path).names) + "\n"
    open_file = gzip.open if suffix == ".gz" else open
    with open_file(path, "rt", encoding="utf-8-sig", errors="replace") as file:
        return file.read(_PREFIX_LENGTH).replace("\t", ",")
