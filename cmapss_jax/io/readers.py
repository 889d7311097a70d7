"""Readers of delimited text, gzip, Parquet, JSON, spreadsheets and DataFrames."""

import contextlib
import contextvars
import dataclasses
import gzip
import itertools
import json
import os
import re
import urllib.parse
import zlib
from collections.abc import Generator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from cmapss_jax.configs.data import ReadOptions
from cmapss_jax.errors import InputError, escape_control_characters, format_names, logger
from cmapss_jax.io.delimited import PREVIEW_ROW_COUNT, parse_delimited
from cmapss_jax.io.parsing import get_natural_sort_key, infer_column_type
from cmapss_jax.io.raw_table import HeaderHints, RawTable, convert_dataframe, validate_size
from cmapss_jax.io.suffixes import DELIMITED_SUFFIXES, PARQUET_SUFFIXES
from cmapss_jax.io.workbooks import read_workbook

type TableSource = str | os.PathLike[str] | pd.DataFrame

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (*DELIMITED_SUFFIXES, ".gz", *PARQUET_SUFFIXES, *_WORKBOOK_SUFFIXES, *_JSON_SUFFIXES)
HDF5_SUFFIXES = (".h5", ".hdf5")
_NON_DATA_NAME_PATTERN = r"readme|licen[cs]e|notes|~\$"
_GZIP_UNCHECKED_BYTES = 2**27
_GZIP_BLOCK_BYTES = 2**24
_CALENDAR_PARTITION_PATTERN = "year|quarter|month|week|day|hour|date|dt"
_LEGACY_ENCODINGS = ("cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "gb18030", "cp932", "cp949", "big5")
# A word with three non-ASCII characters in succession. Accents and symbols alone are too little for a detector.
_NON_WESTERN_WORD_PATTERN = re.compile(rb"[@-~]{0,20}(?:[\x80-\xff][@-~]?){3,}")
_ENCODING_SAMPLE_BYTES = 2**18
_DEFAULT_OPTIONS = ReadOptions()
_table_cache: contextvars.ContextVar[dict[str, tuple[TableSource, RawTable]]] = contextvars.ContextVar("table_cache")


@contextlib.contextmanager
def cache_tables() -> Generator[None]:
    """Makes `read_table` read each table once within the block, so that its parsed columns are shared too."""
    token = _table_cache.set(_table_cache.get({}))
    try:
        yield
    finally:
        _table_cache.reset(token)


def read_table(data: TableSource, hints: HeaderHints, options: ReadOptions = _DEFAULT_OPTIONS) -> RawTable:
    """Reads one table.

    Args:
        data: A DataFrame, or the path of a file whose suffix selects the format. The default is delimited text.
            `book.xlsx#name` selects a worksheet. Parent directories named `key=value` become columns.
        hints: Column names that identify the header row.
        options: The encoding, worksheet and sentinel values that the user specified.

    Returns:
        The table's cells, before type inference.
    """
    cache = _table_cache.get({})
    key = repr((data if isinstance(data, str | os.PathLike) else id(data), hints, options))
    if key not in cache:
        cache[key] = data, _read_uncached_table(data, hints, options)  # the reference keeps `id(data)` unique
    return cache[key][1]


def _read_uncached_table(data: TableSource, hints: HeaderHints, options: ReadOptions) -> RawTable:
    if isinstance(data, pd.DataFrame | pd.Series):
        table = convert_dataframe("the DataFrame", pd.DataFrame(data), hints)
        return dataclasses.replace(table, missing_values=options.missing_values)
    if not isinstance(data, str | os.PathLike):
        raise InputError(f"data must be a path or a DataFrame, not {type(data).__name__}.")
    path, source = Path(data).expanduser(), escape_control_characters(data)
    workbook_name, _, sheet = path.name.rpartition("#")
    if workbook_name.lower().endswith(_WORKBOOK_SUFFIXES):
        path, options = path.with_name(workbook_name), dataclasses.replace(options, sheet=sheet)
    if not path.exists() or path.is_dir():
        raise InputError(f"{source} is not a file. Pass the path of a table, or one of FD001 to FD004.")
    validate_size(source, byte_count=path.stat().st_size)
    try:
        table = _add_partition_columns(_read_file(source, path, hints, options), path)
        return dataclasses.replace(table, path=path, missing_values=options.missing_values)
    except (OSError, EOFError, zlib.error, pa.ArrowException) as error:
        cause = escape_control_characters(error)
        raise InputError(f"{source} cannot be read ({cause}). Save or copy it again.") from None


def is_hdf5(data: TableSource) -> bool:
    """Returns whether `data` is a path with an HDF5 suffix."""
    return isinstance(data, str | os.PathLike) and os.fspath(data).lower().endswith(HDF5_SUFFIXES)


def list_table_files(directory: Path) -> list[Path]:
    """Lists the table files under `directory`, recursively and in natural order. Warns of other visible files."""
    table_paths, skipped_names = [], []
    for path in sorted(directory.rglob("*"), key=lambda path: get_natural_sort_key(str(path))):
        is_hidden = any(name.startswith((".", "__MACOSX")) for name in path.relative_to(directory).parts)
        is_marker = path.name.startswith("_") and not path.suffix  # such as Spark's _SUCCESS
        if is_hidden or is_marker or not path.is_file():
            continue
        has_table_suffix = path.suffix.lower() in TABLE_SUFFIXES + HDF5_SUFFIXES
        if has_table_suffix and not re.match(_NON_DATA_NAME_PATTERN, path.name.lower()):
            table_paths.append(path)
        else:
            skipped_names.append(path.name)
    if skipped_names:
        source = escape_control_characters(directory)
        logger.warning(f"{source}: {format_names(skipped_names)} is not read, since it is not named as a table.")
    return table_paths


def _add_partition_columns(table: RawTable, path: Path) -> RawTable:
    """Adds the Hive partition keys in `path`, except calendar keys that only coarsen a date column of the table."""
    header, columns = list(table.header), list(table.columns)
    for directory_name in itertools.takewhile(lambda name: "=" in name, reversed(path.absolute().parent.parts)):
        name, _, value = map(urllib.parse.unquote, directory_name.partition("="))
        is_redundant = re.fullmatch(_CALENDAR_PARTITION_PATTERN, name.lower()) and any(
            infer_column_type(table, index) == "dates" for index in range(len(table.header))
        )
        if name not in header and not is_redundant:
            cell = pa.scalar(None if value == "__HIVE_DEFAULT_PARTITION__" else value, pa.string())
            header.append(name)
            columns.append(pa.chunked_array([pa.repeat(cell, len(table.line_numbers))]))
    return dataclasses.replace(table, header=header, columns=columns)


def _read_file(source: str, path: Path, hints: HeaderHints, options: ReadOptions) -> RawTable:
    suffix = path.suffix.lower()
    if suffix in PARQUET_SUFFIXES:
        return convert_dataframe(source, _read_parquet(source, path), hints)
    if suffix in _WORKBOOK_SUFFIXES:
        return read_workbook(source, path, hints, options.sheet)
    content = _decompress_gzip(source, path) if suffix == ".gz" else path.read_bytes()
    content = _convert_to_utf8(source, content, options.encoding)
    if path.name.lower().removesuffix(".gz").endswith(_JSON_SUFFIXES):
        return convert_dataframe(source, _parse_json(source, content), hints)
    validate_size(source, row_count=_count_lines(content) - PREVIEW_ROW_COUNT)
    table = parse_delimited(source, content, hints)
    validate_size(source, row_count=len(table.line_numbers))
    return table


def _count_lines(content: bytes) -> int:
    """Counts line feeds several times faster than `bytes.count`."""
    blocks = np.array_split(np.frombuffer(content, np.uint8), 1 + len(content) // 2**18)
    return sum(int(np.count_nonzero(block == ord("\n"))) for block in blocks)


def _convert_to_utf8(source: str, content: bytes, encoding: str | None) -> bytes:
    """Transcodes text that is not UTF-8 from `encoding`, or from the encoding that chardet detects."""
    is_wide = b"\0" in content[:4096]  # UTF-16 or UTF-32
    with contextlib.suppress(UnicodeDecodeError):
        if not is_wide:
            return content if content.isascii() else content.decode("utf-8-sig").encode()
    if not encoding:
        import chardet

        words = dict.fromkeys(_NON_WESTERN_WORD_PATTERN.findall(content[:_ENCODING_SAMPLE_BYTES]))
        sample, candidates = (content, None) if is_wide else (b" ".join(words), _LEGACY_ENCODINGS)
        encoding = chardet.detect(sample, include_encodings=candidates)["encoding"] if sample else "cp1252"
        if not encoding:
            return content  # binary data, which the parser rejects
        logger.info(f"{source} is read as {encoding}. If its text is garbled, specify --encoding.")
    try:
        return content.decode(encoding).removeprefix("\ufeff").encode()
    except (UnicodeError, LookupError) as error:
        raise InputError(
            f"{source} is not text in {escape_control_characters(encoding)} ({escape_control_characters(error)}). "
            "Specify --encoding, or save the file as UTF-8."
        ) from None


def _decompress_gzip(source: str, path: Path) -> bytes:
    """Measures a large file in a streaming pass first, so that an oversized one is rejected in bounded memory."""
    with gzip.open(path) as file:
        content = file.read(_GZIP_UNCHECKED_BYTES)
        if len(content) < _GZIP_UNCHECKED_BYTES:
            return content
        byte_count, row_count = len(content), content.count(b"\n") - PREVIEW_ROW_COUNT
        while content := file.read(_GZIP_BLOCK_BYTES):
            byte_count += len(content)
            row_count += content.count(b"\n")
            validate_size(source, byte_count, row_count)
        file.seek(0)
        return file.read(byte_count)


def _read_parquet(source: str, path: Path) -> pd.DataFrame:
    import pyarrow.parquet

    metadata = pyarrow.parquet.read_metadata(path)
    validate_size(source, row_count=metadata.num_rows, column_count=metadata.num_columns)
    validate_size(source, byte_count=8 * metadata.num_rows * metadata.num_columns)
    return pd.read_parquet(path)


def _parse_json(source: str, content: bytes) -> pd.DataFrame:
    """Parses a JSON array of records, or JSON Lines."""
    try:
        if content.lstrip().startswith(b"{"):
            records = [json.loads(line) for line in content.splitlines() if line.strip()]
        else:
            records = json.loads(content)
    except (ValueError, RecursionError) as error:
        cause = escape_control_characters(error)
        raise InputError(f"{source} is not a list of JSON records ({cause}). Save it as CSV.") from None
    if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        raise InputError(f"{source} is not a list of JSON records. Save it as CSV.")
    if len(records) == 1 and any(isinstance(value, list | dict) for value in records[0].values()):
        raise InputError(f"{source} is one JSON object, expected a list of records, one per row. Save it as CSV.")
    return pd.json_normalize(records)
