"""Detection of target leakage: whether a view of a column is a function of the outcome, regardless of its name.

A sensor that degrades toward a threshold is not leakage. However precise it is, two units at the same RUL differ, so
sorting all units' rows by their RUL does not sort its values. A column that was computed from the outcome is sorted.
"""

import dataclasses
import itertools
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtr

from cmapss_jax.data.evidence import is_mostly_true
from cmapss_jax.data.fleet import Fleet
from cmapss_jax.errors import escape_control_characters, format_names, logger

_TOLERANCE = 0.03  # the relative error up to which a relation is exact; it allows for rounding and a few wrong labels
_MIN_EVIDENCE_COUNT = 3  # of units, and of the discordant pairs that a random order would have
_MIN_CORRELATION = 0.9  # of a noisy estimate with the outcome
_MAX_P_VALUE = 1e-3
_MIN_STD_RATIO = 0.6  # of a countdown's initial values to the lifetimes, in standard deviations of the logarithm
_MAX_LEVEL_COUNT = 10  # a column with more distinct values is continuous
_SAMPLE_ROW_COUNT = 100_000
_MIN_SAMPLE_UNIT_COUNT = 30
_NAME_FIELDS = {
    "sensors": "sensor_names",
    "settings": "setting_names",
    "attributes": "attribute_names",
    "categories": "category_names",
}


class _Outcome:
    """An outcome of rows or of units, against which views of columns are tested."""

    def __init__(self, values: np.ndarray, unit_index: np.ndarray | None = None) -> None:
        self.values = np.round(values, 9)
        self.unit_index = np.arange(len(values)) if unit_index is None else unit_index
        self.random_order = np.random.default_rng(0).permutation(len(values))
        self.order = self.random_order[np.argsort(self.values[self.random_order], kind="stable")]

    def determines(self, view: np.ndarray) -> bool:
        """Returns whether `view`, shaped like the outcome, is a monotone function of it. NaN is skipped.

        The statistic counts the neighbors in the outcome's order, from different units, whose views are discordant.
        It ignores their distance, so the least noise in a continuous reading makes half of them discordant.
        """
        order, random_order = (indices[~np.isnan(view[indices])] for indices in (self.order, self.random_order))
        is_pair = np.diff(self.unit_index[order]) != 0
        if not is_pair.any():
            return False
        steps = np.diff(view[order])[is_pair]
        is_change = np.abs(steps) > 1e-9 * np.abs(view[order]).max()
        is_tie = (np.diff(self.values[order]) == 0)[is_pair]
        discordant_count = min(np.sum(is_change & (is_tie | (sign * steps < 0))) for sign in (1, -1))
        expected_count = np.mean(np.diff(view[random_order]) != 0) * len(steps) / 2
        return bool(expected_count + 0.5 >= _MIN_EVIDENCE_COUNT and discordant_count <= _TOLERANCE * expected_count)

    def is_estimated_by(self, view: np.ndarray) -> bool:
        """Returns whether `view` is a noisy estimate: strongly and significantly correlated with the outcome."""
        is_present = ~np.isnan(view)
        degrees_of_freedom = int(is_present.sum()) - 2
        if degrees_of_freedom < 1 or not (np.ptp(view[is_present]) and np.ptp(self.values[is_present])):
            return False
        correlation = np.corrcoef(view[is_present], self.values[is_present])[0, 1]
        t_statistic = correlation * np.sqrt(degrees_of_freedom / max(1 - correlation**2, 1e-300))
        return bool(correlation > _MIN_CORRELATION and stdtr(degrees_of_freedom, -t_statistic) < _MAX_P_VALUE)

    def order_levels(self, values: np.ndarray) -> np.ndarray:
        """Replaces each level of a discrete column, including NaN, by its mean outcome."""
        codes, _ = pd.factorize(values, use_na_sentinel=False)
        return (np.bincount(codes, self.values) / np.bincount(codes))[codes]


def _count_levels(values: np.ndarray) -> int:
    return len(pd.unique(values))


def _is_discrete(values: np.ndarray) -> bool:
    """Returns whether there are few levels, and enough samples of each that `order_levels` cannot overfit."""
    return _count_levels(values) <= max(2, min(_MAX_LEVEL_COUNT, len(values) // 5))


def _iterate_row_views(values: np.ndarray, outcome: _Outcome, is_category: bool) -> Iterator[np.ndarray]:
    """Yields the views of a time-varying column, shape [row_count]."""
    codes, _ = pd.factorize(values, use_na_sentinel=False)
    counts = np.bincount(codes)
    if is_category:
        yield from (1.0 * (codes == code) for code in range(len(counts)))
        return
    yield values
    if _is_discrete(values):
        yield outcome.order_levels(values)
    if 2 * counts.max() > len(values):  # such as a cost or a finding, which is 0 or missing until a failure
        yield 1.0 * (codes != counts.argmax())


class _RowTester:
    """Tests time-varying columns, shape [row_count], against the outcomes of the rows of a fleet."""

    def __init__(self, fleet: Fleet) -> None:
        self.fleet = fleet
        self.rul = fleet.durations[fleet.unit_index] - fleet.cycles
        initial_rul = np.maximum(self.rul[fleet.first_rows], 1e-9)[fleet.unit_index]
        targets = {
            "RUL": self.rul,
            "life fraction": _compute_life_fraction(fleet),
            "remaining fraction of the record": self.rul / initial_rul,
        }
        self.outcomes = {name: _Outcome(target, fleet.unit_index) for name, target in targets.items()}
        self.age = _Outcome(fleet.cycles, fleet.unit_index)

    def find_reason(self, values: np.ndarray, is_category: bool) -> str | None:
        """Returns why the column is leakage, or None."""
        if not is_category and self._is_cycle_counter(values):
            return "it only counts cycles or rows"
        if len(self.fleet.units) < _MIN_EVIDENCE_COUNT:
            return None  # within one unit, any monotone trend is a function of the RUL
        for name, outcome in self.outcomes.items():
            views = _iterate_row_views(values, outcome, is_category)
            if any(outcome.determines(view) and not self.age.determines(view) for view in views):
                return f"it is a function of the {name}"
        return "it counts down to zero at each failure" if not is_category and self._is_countdown(values) else None

    def _is_cycle_counter(self, values: np.ndarray) -> bool:
        """Returns whether `values` changes at exactly one rate, per row or per cycle, in every unit."""
        mask = (self.fleet.time_index[1:] > 0) & ~np.isnan(np.diff(values))
        steps = np.diff(values)[mask]
        if len(steps) <= _MIN_EVIDENCE_COUNT or steps[0] == 0:
            return False
        if steps[0] > 0 and not self.fleet.has_known_origin.all():
            return False  # an hour meter then supplies the age, which the dates do not
        rates = (steps, steps / np.diff(self.fleet.cycles)[mask])
        return any(np.allclose(rate, rate[0], rtol=1e-6, atol=0) for rate in rates)

    def _is_countdown(self, values: np.ndarray) -> bool:
        """Returns whether the column estimates the RUL on each unit's own scale, as the remaining hours do.

        A part that wears linearly to nothing has the same shape, but starts at a similar level in every unit.
        """
        fleet = self.fleet
        is_capped = values == values[fleet.first_rows][fleet.unit_index]
        start_rows = fleet.first_rows + np.maximum(np.add.reduceat(is_capped, fleet.first_rows, dtype=int), 1) - 1
        initial_values, initial_rul = values[start_rows], self.rul[start_rows]
        is_valid = (np.abs(initial_values) > 0) & (start_rows + _MIN_EVIDENCE_COUNT <= fleet.last_rows)
        mask = is_valid[fleet.unit_index] & ~is_capped & ~np.isnan(values)
        if 2 * is_valid.sum() <= len(is_valid) or not mask.any():
            return False
        unit_index = fleet.unit_index[mask]
        ratios, fractions = values[mask] / initial_values[unit_index], self.rul[mask] / initial_rul[unit_index]
        return (
            abs(np.median(ratios - fractions)) < 1 - _MIN_CORRELATION
            and _Outcome(fractions).is_estimated_by(ratios)
            and np.log(np.abs(initial_values[is_valid])).std()
            > max(_TOLERANCE, _MIN_STD_RATIO * np.log(initial_rul[is_valid]).std())
        )


def _find_lifetime_reasons(fleet: Fleet, columns: dict[str, np.ndarray], totals: list[np.ndarray]) -> dict[str, str]:
    """Tests static numeric columns against the lifetime, in cycles or as one of `totals`. Shapes are [unit_count]."""
    is_tested = _select_tested_units(fleet)
    duration, reasons = _Outcome(fleet.durations[is_tested]), {}
    # A covariate with few levels, such as three loads, may legitimately determine the lifetime.
    min_level_count = max(_MIN_EVIDENCE_COUNT, min(_count_levels(duration.values) / 2, _MAX_LEVEL_COUNT))
    for name, values in columns.items():
        tested = values[is_tested]
        if _count_levels(tested) < min_level_count:
            continue
        if duration.determines(tested) or duration.is_estimated_by(tested):
            reasons[name] = "it is a function of the lifetime"
        elif any(is_mostly_true(np.isclose(total[is_tested], tested, rtol=_TOLERANCE, atol=0)) for total in totals):
            reasons[name] = "it is the final value of another column in each life"
    return reasons


def _find_event_reasons(fleet: Fleet, columns: dict[str, np.ndarray]) -> dict[str, str]:
    """Tests static columns, shape [unit_count], against the event indicator."""
    is_failed = fleet.event_observed
    event, reasons, causes = _Outcome(1.0 * is_failed), {}, {}
    for name, values in columns.items():
        failed_only, censored_only = (_mark_other_values(values, values[mask]) for mask in (~is_failed, is_failed))
        views = [failed_only, censored_only, *([event.order_levels(values)] if _is_discrete(values) else [])]
        # Unlike the lowest of a few loads, a blank or a zero among amounts means that there was nothing to record.
        baseline = values[~is_failed]
        is_record = np.isnan(baseline).all() or (not baseline.any() and _count_levels(values) > _MAX_LEVEL_COUNT)
        is_partial_record = is_record and _compute_containment_p_value(failed_only > 0, is_failed) < _MAX_P_VALUE
        if is_partial_record or any(map(event.determines, views)):
            reasons[name] = "it is a function of whether the unit failed"
        elif failed_only.any():
            causes[name] = failed_only
    # One indicator for each cause of failure is too rare to be significant, but they partition the failed units.
    names = sorted(causes, key=lambda name: -causes[name].sum())
    for first_name in names:
        group, union = [first_name], causes[first_name]
        for name in names:
            if not (union * causes[name]).any():
                group, union = [*group, name], union + causes[name]
        if event.determines(union):
            reasons |= dict.fromkeys(group, "it is one of several columns that together mark exactly the failed units")
    return reasons


def _mark_other_values(values: np.ndarray, baseline: np.ndarray) -> np.ndarray:
    """Returns 1 where `values` differs from the single value of `baseline`, or all 0 if it has several."""
    return 1.0 * ~pd.Series(values).isin(baseline[:1]).to_numpy() * (_count_levels(baseline) == 1)


def _compute_containment_p_value(is_member: np.ndarray, is_failed: np.ndarray) -> float:
    """Returns the probability that a random set of as many units as `is_member` contains only failed ones."""
    draw_indices = np.arange(is_member.sum())
    return float(np.prod((is_failed.sum() - draw_indices) / (len(is_failed) - draw_indices)))


def _select_tested_units(fleet: Fleet) -> np.ndarray:
    """Selects the failed units. Without enough, a label would have been derived from the time to the last row."""
    return fleet.event_observed | (fleet.event_observed.sum() < _MIN_EVIDENCE_COUNT)


def detect_leakage(fleet: Fleet) -> dict[str, str]:
    """Tests every input of a training fleet for target leakage, and returns the reasons by column name."""
    unit_indices = np.flatnonzero(_select_tested_units(fleet))
    stride = min(fleet.lengths[unit_indices].sum() // _SAMPLE_ROW_COUNT, len(unit_indices) // _MIN_SAMPLE_UNIT_COUNT)
    is_sampled = np.isin(np.arange(len(fleet.units)), unit_indices[:: max(1, stride)])
    tester, row_indices = _RowTester(fleet.take_units(is_sampled)), np.flatnonzero(is_sampled[fleet.unit_index])

    reasons, totals = {}, []
    static_columns = dict(zip(fleet.attribute_names, fleet.attributes.T))
    categories = [np.where(codes < 0, np.nan, codes) for codes in fleet.categories.T]
    names = fleet.sensor_names + fleet.setting_names + fleet.category_names
    for name, values in zip(names, (*fleet.sensors.T, *fleet.settings.T, *categories)):
        sampled, first, last = values[row_indices], values[fleet.first_rows], values[fleet.last_rows]
        if ((sampled == first[fleet.unit_index[row_indices]]) | np.isnan(sampled)).all():
            static_columns[name] = first
        elif reason := tester.find_reason(sampled, name in fleet.category_names):
            reasons[name] = reason
            totals.append(first)  # a countdown starts at its total
        elif np.median(np.abs(first)) < np.median(np.abs(last - first)):  # a counter, unlike a reading near its rating
            totals.append(last)
    numeric_columns = {name: values for name, values in static_columns.items() if name not in fleet.category_names}
    return reasons | _find_event_reasons(fleet, static_columns) | _find_lifetime_reasons(fleet, numeric_columns, totals)


def _compute_life_fraction(fleet: Fleet) -> np.ndarray:
    return fleet.cycles / np.maximum(fleet.durations[fleet.unit_index], 1e-9)


def remove_leakage(fleet: Fleet, specified_names: Collection[str]) -> tuple[Fleet, dict[str, str]]:
    """Drops leaking columns, and returns the reasons. Those in `specified_names` are kept, with a warning."""
    reasons = {}
    for name, reason in detect_leakage(fleet).items():
        if name in specified_names:
            logger.warning(
                f"{fleet.source}: '{escape_control_characters(name)}' is used as specified, although {reason}."
            )
        else:
            reasons[name] = f"{reason}; if it is known in advance, list it among the sensors or settings"
    if not reasons:
        return fleet, {}

    fields: dict[str, Any] = {}
    for array_field, name_field in _NAME_FIELDS.items():
        mask = np.array([name not in reasons for name in getattr(fleet, name_field)], bool)
        fields[array_field] = getattr(fleet, array_field)[:, mask]
        fields[name_field] = tuple(itertools.compress(getattr(fleet, name_field), mask))
    levels = dict(zip(fleet.category_names, fleet.category_levels))
    fields["category_levels"] = tuple(levels[name] for name in fields["category_names"])
    return dataclasses.replace(fleet, **fields), reasons


def reclassify_trending_settings(fleet: Fleet) -> Fleet:
    """Converts settings that correlate with the life fraction to sensors.

    A column such as `condition` may be a health grade, and correcting the sensors for it would remove degradation.
    """
    life_fraction = pd.Series(_compute_life_fraction(fleet))
    with np.errstate(invalid="ignore", divide="ignore"):
        correlations = np.array([life_fraction.corr(pd.Series(setting)) for setting in fleet.settings.T])
    is_sensor = (np.abs(correlations) > 0.5) | (not fleet.sensor_names)  # without sensors, settings correct nothing
    if not is_sensor.any():
        return fleet
    names = tuple(itertools.compress(fleet.setting_names, is_sensor))
    logger.warning(
        f"{fleet.source}: {format_names(names)} is read as a sensor, since it appears to reflect degradation. "
        "If it is an operating setting, list it in --setting_columns."
    )
    return dataclasses.replace(
        fleet,
        sensors=np.c_[fleet.sensors, fleet.settings[:, is_sensor]],
        settings=fleet.settings[:, ~is_sensor],
        sensor_names=fleet.sensor_names + names,
        setting_names=tuple(itertools.compress(fleet.setting_names, ~is_sensor)),
    )
