"""File name suffixes of the output formats. Imports no pandas, so that `--out` is validated quickly."""

import re
from collections.abc import Sequence
from pathlib import Path

from cmapss_jax.errors import InputError, escape_control_characters

PAGE_SUFFIXES = (".html", ".htm")
PARQUET_SUFFIXES = (".parquet", ".pq")
DELIMITED_SUFFIXES = (".csv", ".tsv", ".txt", ".dat")
OUTPUT_TABLE_SUFFIXES = (*DELIMITED_SUFFIXES, *(f"{name}.gz" for name in DELIMITED_SUFFIXES), ".gz", *PARQUET_SUFFIXES)
DOCUMENT_SUFFIXES = (".md", ".tex")
# Does not match the end of forecast_2024.01.31, or of mktemp's tmp.XXXXXXXXXX, which name no format.
_FORMAT_SUFFIX_PATTERN = re.compile(r"(\.(?!\d+\.)[a-z0-9]{1,8})?\.gz$|\.(?!\d+$)[a-z0-9]{1,8}$")


def validate_suffix(path: str | Path, supported_suffixes: Sequence[str]) -> str:
    """Returns the lowercase format suffix of `path`, such as ".tsv.gz" or "", and raises if it is unsupported."""
    match = _FORMAT_SUFFIX_PATTERN.search(Path(path).name.lower())
    if match and match[0] not in supported_suffixes:
        raise InputError(
            f"{escape_control_characters(path)}: this output cannot be written as {match[0]}. "
            f"End --out with one of {', '.join(supported_suffixes)}."
        )
    return match[0] if match else ""
