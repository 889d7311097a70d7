"""Header patterns for each column role, and recognition of C-MAPSS columns under other names."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from cmapss_jax.datasets.cmapss import COLUMN_NAMES, SENSOR_DESCRIPTIONS, SETTING_NAMES
from cmapss_jax.io.parsing import get_name_stem, normalize_name, sample_cells
from cmapss_jax.io.raw_table import HeaderHints, RawTable

# Columns that `prepare` writes so that its output can be read back.
PREPARED_COLUMNS = ("life_of", "age_known")
PERIOD_END_COLUMN = "period_end"

_ASSET = "unit|engine|asset|machine|device|equipment|cell|battery|motor|pump|turbine|bearing|vehicle|serial"
_NUMBER = "(id|no|nr|num|number|name|index|idx|count)?"
_LIFE = "(useful)?(life(time)?|cycles?|time|hours)"
# The patterns of each role, in decreasing order of priority.
ROLE_PATTERNS = {
    "unit": (
        f"({_ASSET})({_ASSET})?s?{_NUMBER}|esn|id({_ASSET})",
        "id",
        f"(case|tool|disk|drive|specimen|truck|aircraft|compressor|tail){_NUMBER}",
    ),
    "cycle": (
        f"(time(in)?|flight|operating|n|num)?cycles?(time)?{_NUMBER}",
        f"age|(operating|flight|run)?hours|flights?{_NUMBER}|(time)?steps?",
        "time",
        "date|datetime|timestamp|day",
        "t",
    ),
    "rul": (
        f"(true|actual)?rul(cycles)?|remaining{_LIFE}?|{_LIFE}(left|remaining|tofail(ure)?)|ttf",
        "rul(capped|clipped)|(capped|clipped|piecewise)rul",
    ),
    "failed": ("(is|has)?(failed|failure|fail|broken)(flag)?|event(observed)?", "(is|right)?censored|censor"),
}
STATUS_PATTERN = r"\w*(status|state)|outcome"
CODE_PATTERN = "(error|event|alarm|fault|alert)(id|code|type|name)?|code"
COMPONENT_PATTERN = "(comp|component|part|subsystem|module)(id|name|type)?"
COMPONENT_TEXT_PATTERN = f"{COMPONENT_PATTERN}|fail(ure|ed)(comp|component|part)?|replaced"
SPLIT_PATTERN = "split|fold|partition"
INDEX_PATTERN = rf"|unnamed\d+|index|idx|level0|indexlevel\d+|row(id|no|number)?|{SPLIT_PATTERN}"
TIME_WORD_PATTERN = "(date|time|datetime|timestamp|day|age|cycle|hours|at|on|of)*"
START_PATTERN = f"(t|period)?{TIME_WORD_PATTERN}(start|begin|from){TIME_WORD_PATTERN}"
STOP_PATTERN = f"(t|period)?{TIME_WORD_PATTERN}(stop|end|to){TIME_WORD_PATTERN}"
_STATISTIC = "(mean|avg|average|std|sd|min|max|median|rms|var|range)"
_SETTING = r"(op|oper|operating|operation|operational)?(setting|set|condition|cond|regime)s?|os|op"
_FLIGHT_CONDITION = "alt|altitude|mach(number|no)?|tra|throttle.*"
SETTING_PATTERN = rf"setting\D.*|{_STATISTIC}?(({_SETTING})\d*|{_FLIGHT_CONDITION}){_STATISTIC}?"

_DURATION = "(useful )?(life|lifetime|cycles?|time|hours|days|weeks|flights|km|miles)"
_EVENT = "(fail|fails|failure|eol|breakdown|death|event)"
_LEAKAGE_PHRASES = (
    rf"rul\d*|ttf\d*|eol|remaining {_DURATION}|{_DURATION} (left|remaining)|(to|until|till|before|at|of|will) {_EVENT}"
    rf"|{_EVENT} (in|within|next|time|date|cycle|age|hours|mode|type|cause|reason)|end of life"
)
_LEAKAGE_NAMES = (
    r"(rul|ttf)(\d+|true|pred\w*|class|label|norm\w*)?|remaininguseful\w+|labels?(\d+|bnc|mcc)?|target"
    r"|(is)?anomal(y|ous)(label|flag|class)?"
    r"|(max|last|final)cycles?|(total|cycle)?life(time|span)?"
)
_PAST_WORDS = "since|last|previous|prior|mean"

_CANONICAL_NAMES = {
    **{"alt": "setting1", "machnumber": "setting2", "machno": "setting2"},
    **dict.fromkeys(("tra", "throttleresolverangle", "throttleangle"), "setting3"),
    **{name: f"setting{number}" for number, name in enumerate(SETTING_NAMES, 1)},
    **{name.lower().replace("_", ""): f"sensor{number}" for number, name in enumerate(SENSOR_DESCRIPTIONS, 1)},
}
# The range of each C-MAPSS sensor over all regimes, rounded outward.
_SENSOR_RANGES = np.array([
    (440, 520), (530, 650), (1230, 1630), (1010, 1450), (3.8, 14.7), (5.5, 21.8), (130, 580), (1900, 2400),
    (7900, 9300), (0.9, 1.35), (35, 49), (125, 545), (2020, 2400), (7800, 8400), (8, 11.2), (0.015, 0.035),
    (295, 405), (1900, 2400), (84, 101), (10, 40), (6, 24),
])  # fmt: skip
_NCMAPSS_SIGNATURE = {"t48", "wf", "tra"}
_NCMAPSS_INTERNAL_STATES = r"hs|\w+(eff|flow)mod|t40|p30|p45|w(21|22|25|31|32|48|50)|sm(fan|lpc|hpc)|phi"


def join_role_patterns(*roles: str) -> str:
    """Returns one pattern that matches the header of any of `roles`."""
    return "|".join(pattern for role in roles for pattern in ROLE_PATTERNS[role])


def matches_pattern(pattern: str, name: str) -> bool:
    """Returns whether a header matches `pattern`, ignoring case, punctuation and a bracketed unit."""
    return bool(re.fullmatch(pattern, get_name_stem(name)))


def make_header_hints(key_names: Sequence[str] = ()) -> HeaderHints:
    """Returns the hints by which a reader locates a header row. `key_names` are known unit and cycle headers."""
    return HeaderHints(
        key_names=tuple(key_names), key_pattern=join_role_patterns("unit", "cycle"), default_names=COLUMN_NAMES
    )


def is_censoring_name(name: str) -> bool:
    """Returns whether a header, such as `censored`, names a censoring indicator: true means not failed."""
    return matches_pattern(r"(is|right)?(cens(or\w*|flag)?|suspen\w+|running|alive|survived)", name)


def is_target_leakage_name(name: str) -> bool:
    """Returns whether a header, such as `days_to_failure` or `RulHours`, names a value derived from the outcome."""
    if matches_pattern(_LEAKAGE_NAMES, name):
        return True
    words = " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()))
    return bool(re.search(rf"\b({_LEAKAGE_PHRASES})\b", words)) and not re.search(rf"\b({_PAST_WORDS})\b", words)


def get_canonical_name(name: str) -> str:
    """Maps all spellings of a C-MAPSS column to one: T24, s_2 and 'Sensor measurement 2' become sensor2."""
    stem = get_name_stem(name)
    for prefix, pattern in (("sensor", "s|sm|sensor(?:measure(?:ment)?s?)?"), ("setting", _SETTING)):
        if match := re.fullmatch(rf"(?:{pattern})0*(?P<number>\d+)", stem):
            return prefix + match["number"]
    return _CANONICAL_NAMES.get(stem, stem)


def resolve_column_names(table: RawTable) -> list[str]:
    """Returns the header, with C-MAPSS names substituted where a copy of C-MAPSS has uninformative or wrong ones."""
    renamed = _identify_by_numbering(table) or _identify_by_values(table)
    return [renamed.get(index, name) for index, name in enumerate(table.header)]


def _identify_by_numbering(table: RawTable) -> dict[int, str]:
    """Identifies settings numbered as the first 3 of 24 sensors, or as a separate series beside 21 sensors."""
    indices = {get_canonical_name(name): index for index, name in enumerate(table.header)}
    sensor_indices = [indices[f"sensor{number}"] for number in range(1, 25) if f"sensor{number}" in indices]
    if len(sensor_indices) == 24 and _is_throttle(table, sensor_indices[2]):
        return dict(zip(sensor_indices, COLUMN_NAMES[2:]))
    if len(sensor_indices) != 21:
        return {}
    indices = {normalize_name(name): index for index, name in enumerate(table.header)}
    for prefix in [name[:-1] for name in indices if name.endswith("3")]:
        setting_indices = [indices[prefix + digit] for digit in "1234" if prefix + digit in indices]
        if len(setting_indices) == 3 and _is_throttle(table, setting_indices[2]):
            return dict(zip(setting_indices, SETTING_NAMES))
    return {}


def _identify_by_values(table: RawTable) -> dict[int, str]:
    """Identifies columns in C-MAPSS order: a throttle, then 21 sensors whose medians are in `_SENSOR_RANGES`."""
    sensor_count = len(_SENSOR_RANGES)
    for throttle_index in range(2, len(table.header) - sensor_count):
        if not _is_throttle(table, throttle_index):
            continue
        medians = np.array([_compute_median(table, throttle_index + 1 + offset) for offset in range(sensor_count)])
        if ((medians >= _SENSOR_RANGES[:, 0]) & (medians <= _SENSOR_RANGES[:, 1])).all():
            return _rename_unrecognized(table.header, first_index=throttle_index - COLUMN_NAMES.index("throttle"))
    return {}


def _rename_unrecognized(header: list[str], first_index: int) -> dict[int, str]:
    """Assigns C-MAPSS names to the columns from `first_index`, except those whose headers are already recognized."""
    canonical_names = set(map(get_canonical_name, COLUMN_NAMES[2:]))
    renamed = {}
    for index, name in enumerate(COLUMN_NAMES, first_index):
        if index < 0:
            continue
        if name in ROLE_PATTERNS:
            has_role = any(matches_pattern(join_role_patterns(name), other) for other in header)
            is_recognized = first_index < 0 or has_role or matches_pattern(INDEX_PATTERN, header[index])
        else:
            is_recognized = get_canonical_name(header[index]) in canonical_names
        if not is_recognized:
            renamed[index] = name
    return renamed


def _is_throttle(table: RawTable, column_index: int) -> bool:
    cells = sample_cells(table, column_index)  # the third C-MAPSS setting is always 60 or 100
    return bool(cells) and all(re.fullmatch(r"(60|100)([.,]0*)?", cell) for cell in cells)


def _compute_median(table: RawTable, column_index: int) -> float:
    cells = [cell.replace(",", ".") for cell in sample_cells(table, column_index)]
    return float(pd.to_numeric(pd.Series(cells, dtype=object), errors="coerce").median())


def find_ncmapss_columns(names: list[str]) -> tuple[list[int], list[int]]:
    """Returns the indices of inlet temperatures (settings) and of simulator states, if the table is N-CMAPSS."""
    channels = [re.sub(f"{_STATISTIC}$|residual$", "", get_name_stem(name)) for name in names]
    if not set(channels) >= _NCMAPSS_SIGNATURE:
        return [], []
    return (
        [index for index, channel in enumerate(channels) if channel == "t2"],
        [index for index, channel in enumerate(channels) if re.fullmatch(_NCMAPSS_INTERNAL_STATES, channel)],
    )
