"""Type inference and parsing of columns as numbers, categories or identifiers, and normalization of names."""

import contextlib
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from cmapss_jax.errors import InputError, escape_control_characters, format_names
from cmapss_jax.io.raw_table import RawTable, cache_by_table

type RowIndices = np.ndarray | slice

_YEAR = r"(19|20)\d\d"
_MONTH_NAME = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
DATE_PATTERN = re.compile(
    r"(?i)((mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
    r"(\d{1,4}(?P<mark>[-/.]|\. )\d{1,2}(?P=mark)\d{1,4}(?!\d)|\d{1,2}:\d\d|\d{4}[年년] ?\d+[月월]( ?\d+[日일])?"
    rf"|\d{{1,4}}(st|nd|rd|th)?[- ./]*{_MONTH_NAME}[- ,./]*\d+|{_MONTH_NAME}[-./ ]+\d+(st|nd|rd|th)?[-,/ ]+\d\d+"
    rf"|{_YEAR}\d{{4}}[T_ ]\d{{6}}|{_YEAR}([-/](0[1-9]|1[0-2])|[- ]?(Q[1-4]|W[0-5]\d)|[- ]{_MONTH_NAME})$"
    rf"|((0?[1-9]|1[0-2])[-/]|Q[1-4][-/ ]|{_MONTH_NAME}[-/ ]){_YEAR}$|{_MONTH_NAME}-\d\d$)"
)
_QUANTITY_PATTERN = re.compile(
    r"[-+\u2212(]?([.,]?\d[\d.,'\s]*([eE][-+]?\d+)?|[iI]nf(inity)?)\)?\s*(?P<suffix>\D{0,12})"
)
_INFINITY_PATTERN = r"^[-+]?(inf|infinity|∞)$"
_SPREADSHEET_ERRORS = ["#n/a", "#div/0!", "#value!", "#num!", "#ref!", "#name?", "#null!"]
_MISSING_TOKENS = ["", "na", "n/a", "nan", "-nan", "nat", "null", "<na>", "-", "--", "?", *_SPREADSHEET_ERRORS]
_MISSING_NUMBER_TOKENS = [*_MISSING_TOKENS, "none"]  # "none" is a valid category
_TRUE_TOKENS, _FALSE_TOKENS = ["true", "yes", "on"], ["false", "no", "off"]
_MAX_CATEGORY_COUNT = 20
_SAMPLE_SIZE = 300


def normalize_name(name: str) -> str:
    """Returns a column name in lowercase, without whitespace or punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def get_name_stem(name: str) -> str:
    """Returns the normalized column name without a trailing unit of measurement in brackets."""
    return normalize_name(re.sub(r"\s*[(\[][^)\]]*[)\]]\s*$", "", name)) or normalize_name(name)


def get_natural_sort_key(name: str) -> list[int | str]:
    """Returns a key that sorts e2 before e10."""
    tokens = re.split(r"([0-9]{1,18})", name)
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)]


def normalize_id(value: object) -> str:
    """Returns the canonical string of an identifier: whitespace is collapsed and 1.0 equals 1, but 01 does not."""
    identifier = " ".join(unicodedata.normalize("NFC", str(value)).split())
    return re.sub(r"^(\d+)[.,]0$", r"\1", identifier)


def normalize_category(cell: object) -> str:
    """Returns the canonical string of a category: a lowercase identifier without a trailing period."""
    category = unicodedata.normalize("NFKC", normalize_id(cell)).casefold()
    return re.sub(r"^(\d+)[.,]0+$", r"\1", category).removesuffix(".")


def _get_sentinels(table: RawTable, column_index: int) -> tuple[list[float], list[str]]:
    """Returns the numbers and the normalized words that the user declared missing, as 'value' or 'column=value'."""
    numbers, words = [], []
    for name, _, value in (sentinel.rpartition("=") for sentinel in table.missing_values):
        if not name or normalize_name(name) == normalize_name(table.header[column_index]):
            try:
                numbers.append(float(value))
            except ValueError:
                words.append(normalize_category(value))
    return numbers, words


@cache_by_table
def sample_cells(table: RawTable, column_index: int) -> list[str]:
    """Returns an evenly spaced sample of a column's non-missing cells, as strings."""
    column = table.columns[column_index].drop_null()
    row_indices = np.linspace(0, len(column) - 1, min(_SAMPLE_SIZE, len(column))).astype(int)
    cells = [str(column[int(row_index)].as_py()).strip() for row_index in row_indices]
    missing_tokens = {*_MISSING_NUMBER_TOKENS, *_get_sentinels(table, column_index)[1]}
    return [cell for cell in cells if cell.lower() not in missing_tokens]


@cache_by_table
def infer_column_type(table: RawTable, column_index: int) -> str:
    """Classifies a column as 'empty', 'dates', 'numbers' or 'text' from a sample of its cells."""
    cells = sample_cells(table, column_index)
    if not cells:
        return "empty"
    if not has_string_type(table.columns[column_index]):
        return "dates" if pa.types.is_timestamp(table.columns[column_index].type) else "numbers"
    if sum(bool(DATE_PATTERN.match(cell)) for cell in cells) > len(cells) / 2:
        return "dates"
    if all(cell.lower() in _TRUE_TOKENS + _FALSE_TOKENS for cell in cells):
        return "numbers"
    # Measurements such as '1.5 bar' count as numbers, so that parsing rejects them. Labels such as '2B' are text.
    matches = [match for match in map(_QUANTITY_PATTERN.fullmatch, cells) if match]
    suffix_counts = Counter(match["suffix"] for match in matches)
    is_measurement = len({match[0] for match in matches}) > _MAX_CATEGORY_COUNT
    numeric_count = max(suffix_counts.values()) if is_measurement else suffix_counts[""]
    return "numbers" if numeric_count > len(cells) / 3 else "text"


def is_blank(table: RawTable, column_index: int) -> np.ndarray:
    """Returns a mask of the null or whitespace-only cells of a column, shape [row_count]."""
    column = table.columns[column_index]
    if not has_string_type(column):
        return column.is_null().to_numpy()
    return pc.or_(pc.equal(column, ""), pc.utf8_is_space(column)).fill_null(True).to_numpy()


def has_string_type(column: pa.ChunkedArray) -> bool:
    """Returns whether a column contains strings instead of typed values."""
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)


def parse_numbers(
    table: RawTable, column_index: int, row_indices: RowIndices, remedy: str = "Correct the value."
) -> np.ndarray:
    """Parses a column as floats. Accepts decimal commas, digit grouping and boolean tokens.

    Args:
        table: The table.
        column_index: Column to parse.
        row_indices: Rows to parse.
        remedy: Last sentence of the error raised for a non-numeric cell.

    Returns:
        Float64 values of shape [len(row_indices)], with NaN for missing and infinite values.
    """
    values, is_valid = coerce_numbers(table, column_index)
    if not is_valid[row_indices].all():
        row_index = int(np.arange(len(values))[row_indices][~is_valid[row_indices]].min())
        cell = format_names([table.columns[column_index][row_index].as_py()])
        raise InputError(f"{table.format_location(row_index, column_index)}: '{cell}' is not a number. {remedy}")
    return values[row_indices]


def parse_readings(table: RawTable, column_index: int, row_indices: RowIndices, remedy: str) -> np.ndarray:
    """Parses a model input as `parse_numbers` does, and also with NaN for the numbers in `table.missing_values`."""
    values = parse_numbers(table, column_index, row_indices, remedy)
    for sentinel in _get_sentinels(table, column_index)[0]:
        values = np.where((values == sentinel) | (values == np.float32(sentinel)), np.nan, values)
    return values


def coerce_numbers(table: RawTable, column_index: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns a column's numbers (NaN for other cells), and a mask of the cells that are numbers or missing."""
    column = table.columns[column_index]
    decimal_mark = _infer_decimal_mark(table, column_index) if has_string_type(column) else "."
    if decimal_mark == ".":
        with contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            return _mask_infinities(column.cast(pa.float64(), safe=False).to_numpy()), np.ones(len(column), bool)
    missing_tokens = [*_MISSING_NUMBER_TOKENS, *_get_sentinels(table, column_index)[1]]
    values, is_valid = _parse_formatted_numbers(column, decimal_mark, missing_tokens)
    return _mask_infinities(values), is_valid


def _mask_infinities(values: np.ndarray) -> np.ndarray:
    is_infinite = np.isinf(values)
    return np.where(is_infinite, np.nan, values) if is_infinite.any() else values


def _infer_decimal_mark(table: RawTable, column_index: int) -> str:
    """Infers the decimal mark from the column or, if that is ambiguous, from all numeric columns."""
    marked_cells = [cell for cell in sample_cells(table, column_index) if re.search("[.,]", cell)]
    if not marked_cells:
        return "."
    decimal_mark = _select_majority_mark(marked_cells)
    if decimal_mark is None:
        numeric_indices = [index for index in range(len(table.header)) if infer_column_type(table, index) == "numbers"]
        decimal_mark = _select_majority_mark([cell for index in numeric_indices for cell in sample_cells(table, index)])
    if decimal_mark is None and "," in marked_cells[0]:
        raise InputError(
            f"{table.format_location(None, column_index)}: the comma in '{escape_control_characters(marked_cells[0])}' "
            "could mark decimals or thousands. Save the file with decimal points and no thousands separators."
        )
    return decimal_mark or "."


def _select_majority_mark(cells: list[str]) -> str | None:
    """Returns the decimal mark that most cells imply: '1,5' and '1.234,567' imply a comma, and '1,234' nothing."""
    vote_counts = {".": 0, ",": 0}
    for cell in cells:
        marks = re.findall("[.,]", cell)
        if not marks:
            continue
        if marks.count(marks[-1]) > 1:
            vote_counts["." if marks[-1] == "," else ","] += 1
        elif not re.fullmatch(r"\D?[1-9]\d{0,2}[.,]\d{3}", cell):
            vote_counts[marks[-1]] += 1
    return max(vote_counts, key=vote_counts.__getitem__) if any(vote_counts.values()) else None


def _parse_formatted_numbers(
    column: pa.ChunkedArray, decimal_mark: str, missing_tokens: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the values, and a mask of the cells that are numbers or missing-value tokens."""
    cells = pc.utf8_trim_whitespace(column.cast(pa.string()).fill_null(""))
    cells = pc.utf8_lower(pc.replace_substring(cells, "\u2212", "-"))
    cells = pc.if_else(pc.is_in(cells, pa.array(_TRUE_TOKENS)), "1", cells)
    cells = pc.if_else(pc.is_in(cells, pa.array(_FALSE_TOKENS)), "0", cells)
    thousands_mark = "," if decimal_mark == "." else "."
    grouping_pattern = f"[{thousands_mark}' \xa0\u202f]"
    integer_pattern = rf"(\d+|\d{{1,3}}({grouping_pattern}\d{{3}})+)"
    number_pattern = rf"^[-+]?({integer_pattern}([{decimal_mark}]\d*)?|[{decimal_mark}]\d+)(e[-+]?\d+)?$"
    is_number = pc.match_substring_regex(cells, number_pattern)
    is_missing = pc.or_(pc.is_in(cells, pa.array(missing_tokens)), pc.match_substring_regex(cells, _INFINITY_PATTERN))
    digits = pc.replace_substring(pc.replace_substring_regex(cells, grouping_pattern, ""), decimal_mark, ".")
    values = pc.if_else(is_number, digits, "nan").cast(pa.float64())
    return values.to_numpy(), pc.or_(is_number, is_missing).to_numpy()


def factorize_column(table: RawTable, column_index: int, row_indices: RowIndices) -> tuple[list, np.ndarray]:
    """Returns a column's unique cells (None for a null) and each row's index into them."""
    encoded = table.columns[column_index].combine_chunks().dictionary_encode(null_encoding="encode")
    codes, dictionary_indices = pd.factorize(encoded.indices.to_numpy()[row_indices])
    return encoded.dictionary.take(dictionary_indices).to_pylist(), codes


def parse_categories(table: RawTable, column_index: int, row_indices: RowIndices) -> pd.Categorical:
    """Parses a column as normalized categories, shape [len(row_indices)]."""
    unique_cells, codes = factorize_column(table, column_index, row_indices)
    missing_tokens = {*_MISSING_TOKENS, *_get_sentinels(table, column_index)[1]}
    names = ["" if cell is None else normalize_category(cell) for cell in unique_cells]
    categories = [None if name in missing_tokens else name for name in names]
    return pd.Categorical(categories).take(codes)


def parse_ids(table: RawTable, column_indices: Sequence[int], row_indices: RowIndices) -> tuple[np.ndarray, np.ndarray]:
    """Parses one or more key columns as identifiers. A composite key is joined with slashes.

    Returns:
        The unique identifiers in natural order, and each row's index into them, shape [len(row_indices)].
    """
    raw_ids, codes = factorize_column(table, column_indices[0], row_indices)
    raw_ids = [raw_id.strip() if isinstance(raw_id, str) else raw_id for raw_id in raw_ids]
    for column_index in column_indices[1:]:
        suffixes, suffix_codes = factorize_column(table, column_index, row_indices)
        pair_codes, codes = np.unique(codes * len(suffixes) + suffix_codes, return_inverse=True)
        index_pairs = zip(*np.divmod(pair_codes, len(suffixes)))
        raw_ids = [f"{normalize_id(raw_ids[first])}/{normalize_id(suffixes[second])}" for first, second in index_pairs]
    unique_ids, ranks = factorize_ids(raw_ids)
    return unique_ids, ranks[codes]


def factorize_ids(raw_ids: Sequence[object]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the unique identifiers in natural order (int64 if all are integers), and each input's index into them."""
    keys = [normalize_id(raw_id) for raw_id in raw_ids]
    first_id_by_key = dict(zip(reversed(keys), reversed(raw_ids)))
    sorted_keys = sorted(first_id_by_key, key=lambda key: (get_natural_sort_key(key), key))
    rank_by_key = {key: rank for rank, key in enumerate(sorted_keys)}
    unique_ids = np.array([first_id_by_key[key] for key in sorted_keys], object)
    if all(re.fullmatch("0|[1-9][0-9]{0,14}", str(unique_id)) for unique_id in unique_ids):
        unique_ids = unique_ids.astype(np.int64)
    return unique_ids, np.array([rank_by_key[key] for key in keys], int)
