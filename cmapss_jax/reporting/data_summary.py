"""The exploration page's statistics and text: trendability, lifetimes, missing data and excluded columns."""

import collections
import dataclasses
from collections.abc import Iterable

import numpy as np
import pandas as pd

from cmapss_jax.data.fleet import Fleet
from cmapss_jax.data.records import Records
from cmapss_jax.data.schema import DataSchema
from cmapss_jax.datasets.cmapss import describe_sensor
from cmapss_jax.errors import escape_control_characters, format_names
from cmapss_jax.preprocess.labels import subsample_indices
from cmapss_jax.preprocess.regimes import assign_regimes
from cmapss_jax.preprocess.scaling import Scaler, fit_scaler
from cmapss_jax.preprocess.sentinels import count_sentinels, mask_sentinels
from cmapss_jax.preprocess.trends import compute_trendability
from cmapss_jax.reporting import formatting
from cmapss_jax.reporting.formatting import TimeUnit, format_count, format_number
from cmapss_jax.reporting.page import TableColumn
from cmapss_jax.rul.base import MIN_FAILURE_COUNT
from cmapss_jax.rul.lifetimes import compute_entry_times
from cmapss_jax.survival.kaplan_meier import KaplanMeierEstimate, kaplan_meier_estimator

_MAX_UNIT_COUNT = 1000
_MAX_NAME_COUNT = 8
_STRONG_TREND, _WEAK_TREND, _NO_TREND = "Clearly", "In some units", "No"
_STRONG_TREND_FRACTION, _WEAK_TREND_FRACTION = 0.5, 0.1  # of the units
_MIN_SAME_SIGN_FRACTION = 0.9  # of the trending units, for a sensor to have one direction
_GAP_STEP_MULTIPLIER = 3  # a time step longer than this many typical steps is a gap
SENSOR_EXPLANATION = (
    "Trendability is Spearman's rank correlation between a sensor and age within one unit, averaged over units without "
    "its sign: 1 is a steady drift, and noise is near 0. A unit counts as rising or falling where noise would do the "
    "same less than once in 100 times. A sensor with no trend may still help, if it jumps just before a failure."
)


@dataclasses.dataclass(frozen=True)
class DataSummary:
    """A data set with the preprocessing that training would fit to it."""

    fleet: Fleet
    masked_fleet: Fleet  # with NaN for each sentinel value
    schema: DataSchema
    records: Records  # row-aligned with `fleet`
    regime_index: np.ndarray  # [row_count]
    scaler: Scaler
    sentinel_counts: dict[str, dict[float, int]]  # by column and sentinel value
    sample: Fleet  # the units used for `trendability` and the figures
    trendability: pd.DataFrame  # `compute_trendability` of the retained sensors, indexed by name, highest first
    uses_failed_units: bool  # whether `sample` excludes censored units

    @property
    def time_unit(self) -> TimeUnit:
        """The unit of the fleet's ages."""
        return formatting.infer_time_unit(self.fleet, self.schema.cycle)


def summarize_data(fleet: Fleet, schema: DataSchema, records: Records) -> DataSummary:
    """Fits the default preprocessing, and ranks the retained sensors by trendability."""
    scaler = fit_scaler(fleet)
    uses_failed_units = bool(fleet.event_observed.sum() >= MIN_FAILURE_COUNT)
    candidates = fleet.take_units(fleet.event_observed) if uses_failed_units else fleet
    unit_count = len(candidates.units)
    sample = candidates.take_units(np.isin(np.arange(unit_count), subsample_indices(unit_count, _MAX_UNIT_COUNT)))
    trendability = compute_trendability(sample, scaler.compute_z_scores(sample)).set_axis(list(scaler.names))
    trendability = trendability.sort_values("trendability", ascending=False, kind="stable")
    sentinel_counts = count_sentinels(scaler.sentinels, fleet)
    masked_fleet = mask_sentinels(scaler.sentinels, fleet)
    regime_index = assign_regimes(scaler.regimes, masked_fleet, scaler.config).regime_index
    return DataSummary(
        fleet,
        masked_fleet,
        schema,
        records,
        regime_index,
        scaler,
        sentinel_counts,
        sample,
        trendability,
        uses_failed_units,
    )


def get_numeric_columns(fleet: Fleet) -> pd.DataFrame:
    """Returns the sensors and the operating settings by name."""
    return pd.DataFrame(np.c_[fleet.sensors, fleet.settings], columns=[*fleet.sensor_names, *fleet.setting_names])


def find_gap_rows(fleet: Fleet) -> np.ndarray:
    """Returns the index of the first row after each gap within a unit."""
    time_steps = np.diff(fleet.cycles, prepend=0)
    return np.flatnonzero((fleet.time_index > 0) & (time_steps > _GAP_STEP_MULTIPLIER * fleet.cycle_step))


def estimate_survival(fleet: Fleet) -> KaplanMeierEstimate:
    """Estimates the survival function of age, under right censoring and left truncation."""
    fleet = fleet.take_rows_at_risk()
    return kaplan_meier_estimator(fleet.imputed_durations, fleet.event_observed, entry_times=compute_entry_times(fleet))


def make_regime_columns(summary: DataSummary) -> list[TableColumn]:
    """Builds the table of each regime's size and settings, which is empty if no setting is used."""
    fleet, regimes = summary.masked_fleet, summary.scaler.regimes
    if not regimes.required_names:
        return []
    settings = get_numeric_columns(fleet)[list(regimes.required_names)].groupby(summary.regime_index)
    row_counts = settings.size()
    unit_counts = pd.Series(fleet.machine_index[fleet.unit_index]).groupby(summary.regime_index).nunique()
    columns = [
        TableColumn("Regime", [f"Regime {index + 1}" for index in row_counts.index], "short"),
        TableColumn("Rows", list(map(format_number, row_counts)), "number"),
        TableColumn("Units", list(map(format_number, unit_counts)), "number"),
    ]
    for name in regimes.required_names:
        texts, subheading = formatting.format_values(settings[name].median(), "{:.5g}"), "median"
        if regimes.is_continuous[regimes.names.index(name)]:
            texts, subheading = list(_format_ranges(settings[name].min(), settings[name].max())), "continuous"
        columns.append(TableColumn(escape_control_characters(name), texts, "number", subheading))
    return columns


def make_schema_columns(schema: DataSchema) -> list[TableColumn]:
    """Builds the table of each column's role and the reason for it. Columns that share both share a row."""
    names_by_key: dict[tuple[str, str, str], list[str]] = collections.defaultdict(list)
    for table_name, table_schema in schema.tables.items():
        for column in table_schema.columns:
            names_by_key[table_name, column.role, column.reason].append(column.name)
    rows = [(", ".join(names), *key) for key, names in names_by_key.items()]
    layout = {"Columns": "text", "Table": "short", "Role": "short", "Reason": "text"}
    return [
        TableColumn(label, list(map(escape_control_characters, texts)), css_classes)
        for (label, css_classes), texts in zip(layout.items(), zip(*rows))
    ]


def format_findings(summary: DataSummary) -> dict[str, list[str]]:
    """Returns the page's sentences by heading."""
    return {
        "Which columns follow degradation": _describe_trends(summary),
        "Lifetimes": _describe_lifetimes(summary),
        "Gaps, sentinel values and dropped rows": _describe_missing_data(summary),
        "What training will use and leave out": _describe_inputs(summary),
    }


def make_sensor_columns(summary: DataSummary) -> list[TableColumn]:
    """Builds the table of sensors by decreasing trendability, then the settings and the excluded columns."""
    trends = summary.trendability
    statuses = dict(_classify_trends(trends))
    statuses |= dict.fromkeys(summary.fleet.setting_names, "Operating setting")
    statuses |= {name: f"Left out: {reason}" for name, reason in _get_exclusion_reasons(summary).items()}
    readings = get_numeric_columns(summary.masked_fleet)
    sentinel_counts = {name: sum(counts.values()) for name, counts in summary.sentinel_counts.items()}
    statistics = [
        ("Trendability", "0 to 1", trends["trendability"], "{:.2f}"),
        ("Rises in", "of units", trends["rising_fraction"], "{:.0%}"),
        ("Falls in", "of units", trends["falling_fraction"], "{:.0%}"),
        ("Range", "of valid readings", _format_ranges(readings.min(), readings.max()), "{}"),
        ("Distinct", "values", readings.nunique(), "{:,.0f}"),
        ("Empty", "cells", get_numeric_columns(summary.fleet).isna().sum(), "{:,.0f}"),
        ("Sentinel values", "cells", pd.Series(sentinel_counts, dtype=float), "{:,.0f}"),
    ]
    columns = [
        TableColumn("Column", [escape_control_characters(describe_sensor(name)) for name in statuses], "text"),
        TableColumn("Follows degradation", list(map(escape_control_characters, statuses.values()))),
    ]
    for label, subheading, values, template in statistics:
        texts = formatting.format_values(values.reindex(list(statuses)), template)
        columns.append(TableColumn(label, texts, "number", subheading))
    return [column for column in columns if any(column.texts)]


def _format_ranges(minima: pd.Series, maxima: pd.Series) -> pd.Series:
    return (minima.map("{:.6g}".format) + " to " + maxima.map("{:.6g}".format)).where(minima.notna(), "")


def _format_full_names(names: Iterable[str]) -> str:
    """Joins the first names without truncating any, since long names often differ only at the end."""
    return format_names(names, _MAX_NAME_COUNT, max_length=None)


def _classify_trends(trends: pd.DataFrame) -> pd.Series:
    fractions = trends["rising_fraction"] + trends["falling_fraction"]
    conditions = [fractions >= _STRONG_TREND_FRACTION, fractions >= _WEAK_TREND_FRACTION]
    return pd.Series(np.select(conditions, [_STRONG_TREND, _WEAK_TREND], _NO_TREND), trends.index)


def _get_exclusion_reasons(summary: DataSummary) -> dict[str, str]:
    reasons = {}
    for name in summary.fleet.sensor_names:
        if name not in summary.scaler.names:
            level_count = (
                pd.Series(summary.masked_fleet.get_sensor(name)).groupby(summary.regime_index).median().nunique()
            )
            reasons[name] = "varies only with the regime" if level_count > 1 else "does not vary"
    return reasons | summary.schema.excluded_columns


def _describe_trends(summary: DataSummary) -> list[str]:
    trends = summary.trendability
    classes, rising, falling = _classify_trends(trends), trends["rising_fraction"], trends["falling_fraction"]
    min_fractions = _MIN_SAME_SIGN_FRACTION * (rising + falling)
    conditions = [rising >= min_fractions, falling >= min_fractions]
    labels = trends.index + np.select(conditions, [" (rises)", " (falls)"], " (either way)")

    sentences = ["No sensor drifts in most units. Training will say whether they add anything to age alone."]
    if names := _format_full_names(labels[classes == _STRONG_TREND]):
        sentences = [f"In most units, strongest first: {names}."]
    if names := _format_full_names(labels[classes == _WEAK_TREND]):
        sentences.append(f"In some units only: {names}.")
    if names := _format_full_names(trends.index[classes == _NO_TREND]):
        sentences.append(f"No more trend than noise has: {names}.")
    if summary.uses_failed_units:
        return [*sentences, f"This comes from the lives before {format_count(len(summary.sample.units), 'failure')}."]
    units = format_count(len(summary.sample.units), "unit")
    return [*sentences, f"Too few failures are known to tell degradation from age, so this is the drift of {units}."]


def _format_duration_range(durations: np.ndarray, time_unit: TimeUnit) -> str:
    prefix = f"{format_number(durations.min())} to " if np.ptp(durations) else ""
    return prefix + time_unit.format_duration(durations.max())


def _describe_lifetimes(summary: DataSummary) -> list[str]:
    fleet, time_unit = summary.fleet, summary.time_unit
    failure_times, censoring_times = fleet.durations[fleet.event_observed], fleet.durations[~fleet.event_observed]
    sentences = []
    if len(failure_times):
        durations = _format_duration_range(failure_times, time_unit)
        units = format_count(len(np.unique(fleet.machine_index[fleet.event_observed])), "unit")
        sentences.append(f"{format_count(len(failure_times), 'failure')} in {units}, at ages of {durations}.")
        estimate = estimate_survival(fleet)
        max_age = time_unit.format_duration(estimate.times[-1])
        median = f"beyond the records: {estimate.survival[-1]:.0%} survive to {max_age}"
        if estimate.median < np.inf:
            median = time_unit.format_duration(estimate.median)
        sentences.append(f"By the Kaplan-Meier estimate, which allows for censoring, the median life is {median}.")
    if len(censoring_times):
        ages, fraction = _format_duration_range(censoring_times, time_unit), len(censoring_times) / len(fleet.units)
        sentences.append(
            f"Censored (still running, replaced, or with no known outcome): {len(censoring_times):,} of the "
            f"{len(fleet.units):,} lives ({fraction:.0%}), at ages of {ages}."
        )
    else:
        sentences.append("None is still running.")
    if len(failure_times) < MIN_FAILURE_COUNT:
        sentences.append(
            f"An RUL model needs {MIN_FAILURE_COUNT} known failures, and a detector needs none. "
            "If units did fail, say so with --failed_column, --rul_column or --run_to_failure."
        )
    if unknown_origin_count := (~fleet.has_known_origin).sum():
        units = format_count(unknown_origin_count, "unit")
        sentences.append(f"First seen in mid-life, with age counted from the first row: {units}.")
    return sentences + ([time_unit.explanation] if time_unit.explanation else [])


def _describe_missing_data(summary: DataSummary) -> list[str]:
    fleet, time_unit = summary.fleet, summary.time_unit
    cell_masks = get_numeric_columns(fleet).isna()
    cell_masks[list(fleet.category_names)] = fleet.categories < 0
    cell_masks[list(fleet.attribute_names)] = np.isnan(fleet.attributes)[fleet.unit_index]
    missing_counts = cell_masks.sum().sort_values(ascending=False, kind="stable")
    sentences = ["No cell is empty."]
    if missing_counts.any():
        names = _format_full_names(f"{name} ({count:,})" for name, count in missing_counts.items() if count)
        fraction = formatting.format_probability(missing_counts.sum() / cell_masks.size)
        sentences = [f"Empty cells: {missing_counts.sum():,} ({fraction}), in {names}."]
    for reason, count in summary.records.excluded_row_counts.items():
        sentences.append(f"Dropped ({reason}): {format_count(count, 'row')}.")

    gaps = np.diff(fleet.cycles)[find_gap_rows(fleet) - 1]
    gap_text = "no long gap"
    if len(gaps):
        gap_text = f"{format_count(len(gaps), 'longer gap')} of up to {time_unit.format_duration(gaps.max())}"
    sentences.append(f"Rows are usually {time_unit.format_duration(fleet.cycle_step)} apart, with {gap_text}.")

    counts_by_value: dict[float, dict[str, int]] = collections.defaultdict(dict)
    for name, counts in summary.sentinel_counts.items():
        for value, count in counts.items():
            counts_by_value[value][name] = count
    sentinel_sentences = [
        f"{value:.10g} stands for no reading in {format_count(sum(counts.values()), 'cell')} of "
        f"{_format_full_names(counts)}, and is treated as missing."
        for value, counts in counts_by_value.items()
    ]
    return sentences + (sentinel_sentences or ["No sentinel value, such as -999 for a missing reading, was found."])


def _describe_inputs(summary: DataSummary) -> list[str]:
    fleet, regimes = summary.fleet, summary.scaler.regimes
    sentences = [f"It will use {format_count(len(summary.trendability), 'sensor')}."]
    if regimes.required_names:
        count = format_count(len(regimes.centers), "operating regime")
        sentences.append(f"It will correct them for {_format_full_names(regimes.required_names)}, which give {count}.")
    else:
        sentences.append(
            "It will correct them for no operating setting. If a column is a load or a surrounding condition, "
            "name it with --setting_columns."
        )
    if names := _format_full_names(fleet.attribute_names + fleet.category_names):
        sentences.append(f"Fixed attributes and categories: {names}.")

    names_by_reason: dict[str, list[str]] = collections.defaultdict(list)
    for name, reason in _get_exclusion_reasons(summary).items():
        names_by_reason[escape_control_characters(reason)].append(name)
    exclusions = [f"Left out ({reason}): {_format_full_names(names)}." for reason, names in names_by_reason.items()]
    return sentences + (exclusions or ["No column is left out."])
