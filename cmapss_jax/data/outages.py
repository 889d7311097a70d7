"""Tests for outages in dated records: an event code that is no longer logged, and units that went silent together.

In an event log, an outage is indistinguishable from good health in any single unit, so both tests use the whole fleet.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cmapss_jax.data.fleet import Fleet
from cmapss_jax.data.schema import CodeStatistics, LogStatistics
from cmapss_jax.errors import format_names, logger
from cmapss_jax.io.dates import convert_to_days

OUTAGE_LEVEL = 0.001  # significance level of each of the two tests
_MAX_PERIOD_COUNT = 512
_LOOKBACK_PERIOD_COUNT = 32  # a machine can go silent only if it was active within this many periods
_MIN_BLOCK_COUNT = 8  # for an estimate of dispersion


@dataclasses.dataclass(frozen=True)
class Activity:
    """A dated fleet's records by period. Period 0 is the latest, and ends at `end_time`.

    Attributes:
        period: Length of a period, in days.
        end_time: The clock, in days since 1970.
        row_times: Time of each row, in days since 1970, shape [row_count].
        period_indices: Period of each row, shape [row_count].
        exposures: Days that each machine's rows cover, shape [machine_count, period_count].
        is_active: Whether a machine has a reading or a log entry, shape [machine_count, period_count].
        entry_counts: For an event log, the fleet's entries of each code, shape [period_count, sensor_count].
    """

    period: float
    end_time: float
    row_times: np.ndarray
    period_indices: np.ndarray
    exposures: np.ndarray
    is_active: np.ndarray
    entry_counts: np.ndarray


class SilenceTest(NamedTuple):
    """The number of machines without activity in the latest `period_count` periods, against earlier such windows."""

    p_value: float
    period_count: int
    silent_count: int
    expected_count: float
    is_suspect: np.ndarray  # [machine_count] silent for over half of the window, the resolution of the outage's start


def compute_activity(fleet: Fleet, time_step: float, is_log: bool) -> Activity:
    """Bins every life of a dated `fleet` into periods of a day, or of `time_step` if that is longer."""
    assert fleet.origin_dates is not None and fleet.as_of is not None
    times = np.round(convert_to_days(fleet.origin_dates)[fleet.unit_index] + fleet.cycles, 4)
    period, end_time = max(time_step, 1), max(float(convert_to_days(fleet.as_of)), times.max())
    period_indices = np.floor((end_time - times) / period + 1e-3).astype(int)
    machine_index = fleet.machine_index[fleet.unit_index]
    period_count = min(period_indices.max() + 1, _MAX_PERIOD_COUNT)
    is_first = np.diff(machine_index, prepend=-1) != 0
    row_exposures = np.where(is_first, time_step, np.minimum(np.diff(times, prepend=0), time_step))
    has_reading = (fleet.sensors > 0 if is_log else ~np.isnan(fleet.sensors)).any(axis=1)

    is_recent, shape = period_indices < period_count, (machine_index.max() + 1, period_count)
    cell_indices = (machine_index * period_count + period_indices)[is_recent]
    exposures, reading_counts = (
        np.bincount(cell_indices, weights[is_recent], np.prod(shape)).reshape(shape)
        for weights in (row_exposures, has_reading)
    )
    entry_counts = np.zeros((period_count, len(fleet.sensor_names)))
    for index, column in enumerate(fleet.sensors.T if is_log else ()):
        entry_counts[:, index] = np.bincount(period_indices, np.nan_to_num(column))[:period_count]
    return Activity(period, end_time, times, period_indices, exposures, reading_counts > 0, entry_counts)


def list_windows(max_period_count: int) -> list[int]:
    """Returns the powers of two below `max_period_count`, and `max_period_count` itself."""
    return [2**exponent for exponent in range((max_period_count - 1).bit_length())] + [max_period_count]


def fit_log_statistics(fleet: Fleet, time_step: float) -> LogStatistics:
    """Summarizes the dated event log of a training `fleet`, whose counting period is `time_step`."""
    activity = compute_activity(fleet, time_step, is_log=True)
    exposures = activity.exposures.sum(axis=0)
    period_indices, codes = np.arange(len(exposures)), {}
    for name, counts in zip(fleet.sensor_names, activity.entry_counts.T):
        previous_entry_indices = np.minimum.accumulate(np.where(counts > 0, period_indices, len(counts))[::-1])[::-1]
        mean_silence = float(np.mean(previous_entry_indices - period_indices))
        codes[name] = CodeStatistics(int(counts.sum()), mean_silence, _estimate_dispersion(counts, exposures))
    totals = activity.entry_counts.sum(axis=1)
    return LogStatistics(codes, float(exposures.sum()), len(exposures), _estimate_dispersion(totals, exposures))


def _estimate_dispersion(counts: np.ndarray, exposures: np.ndarray) -> float:
    """Returns the largest Pearson dispersion of `counts` [period_count] over block lengths, and at least 1."""
    dispersions = [1.0]
    for block_length in list_windows(max(len(counts) // _MIN_BLOCK_COUNT, 1)):
        starts = np.arange(0, len(counts), block_length)
        expected = np.add.reduceat(exposures, starts) * counts.sum() / exposures.sum()
        squared_errors = (np.add.reduceat(counts, starts) - expected) ** 2
        dispersions.append(np.sum(squared_errors / np.maximum(expected, 1e-12)) / max(len(starts) - 1, 1))
    return float(max(dispersions))


def compute_code_silences(
    activity: Activity, names: Sequence[str], statistics: LogStatistics
) -> dict[str, tuple[float, int]]:
    """Tests the time since each code's latest entry in the whole fleet.

    The silence must be improbable under two models. In one, the fleet's silences are geometric with their mean in
    training, which allows for weekends and bursts. In the other, each machine has an exponentially distributed rate,
    which allows for a fleet smaller than in training.

    Returns:
        For each code in `names`, the Bonferroni-adjusted p-value and the number of periods without an entry.
    """
    results = {}
    for name, counts in zip(names, activity.entry_counts.T):
        code, silence = statistics.codes[name], int(np.argmax(np.append(counts, 1) > 0))
        gap_count = statistics.period_count / (1 + code.mean_silence)
        steps = gap_count * code.mean_silence + 0.5 + np.arange(silence)
        geometric_p_value = np.prod(steps / (steps + gap_count))  # beta-geometric, with the Jeffreys prior
        expected_counts = activity.exposures[:, :silence].sum(axis=1) * code.entry_count / statistics.exposure
        rate_p_value = np.exp(-np.log1p(expected_counts).sum())
        results[name] = float(min(len(names) * max(geometric_p_value, rate_p_value), 1)), silence
    return results


def compute_unit_silence(fleet: Fleet, activity: Activity, max_period_count: int = _MAX_PERIOD_COUNT) -> SilenceTest:
    """Tests whether more machines are silent than in earlier windows of the same length, by a beta-binomial test.

    Returns:
        The most significant window of up to `max_period_count` periods, with its Bonferroni-adjusted p-value.
    """
    from scipy.stats import betabinom  # slow to import

    is_tracked = np.zeros(len(activity.is_active), bool)  # a failed or retired machine is expected to be silent
    is_tracked[fleet.machine_index] = ~fleet.event_observed & (fleet.is_in_service | (fleet.silence > 0))
    active_counts = np.pad(
        np.cumsum(activity.is_active & is_tracked[:, None], axis=1, dtype=np.int16), [(0, 0), (1, 0)]
    )
    period_count = activity.is_active.shape[1]
    windows = list_windows(max(min(max_period_count, period_count // 3), 1))
    best = SilenceTest(1.0, 1, 0, 0.0, np.zeros_like(is_tracked))
    for window in windows if period_count >= 3 else ():
        starts = np.arange(window, period_count)
        lookback_starts = np.minimum(starts + _LOOKBACK_PERIOD_COUNT, period_count)
        is_at_risk = active_counts[:, lookback_starts] > active_counts[:, starts]
        is_silent = is_at_risk & (active_counts[:, starts] == active_counts[:, starts - window])
        risk_counts, silent_counts = is_at_risk.sum(axis=0), is_silent.sum(axis=0)
        # Consecutive windows overlap, so `window` of them count as one observation.
        prior = np.array([silent_counts[window:].sum(), (risk_counts - silent_counts)[window:].sum()]) / window + 0.5
        fraction = prior[0] / prior.sum()
        squared_errors = (silent_counts - fraction * risk_counts)[window:] ** 2
        dispersion = max(squared_errors.sum() / (fraction * (1 - fraction) * max(risk_counts[window:].sum(), 1)), 1)
        silent_count, risk_count = np.floor(silent_counts[0] / dispersion), np.ceil(risk_counts[0] / dispersion)
        p_value = len(windows) * betabinom.sf(silent_count - 1, risk_count, *(prior - 0.5) / dispersion + 0.5)
        if p_value < best.p_value:
            is_suspect = is_tracked & (active_counts[:, window // 2 + 1] == 0)
            best = SilenceTest(float(p_value), window, silent_counts[0], fraction * risk_counts[0], is_suspect)
    return best


def mark_outages(fleet: Fleet, time_step: float, statistics: LogStatistics) -> Fleet:
    """Sets `outage` for the running units of a dated event log. `fleet` must have every life of each machine."""
    activity = compute_activity(fleet, time_step, is_log=True)
    silences = compute_code_silences(activity, fleet.sensor_names, statistics)
    stopped_names = [name for name, (p_value, _) in silences.items() if p_value < OUTAGE_LEVEL]
    outages = np.full(len(activity.is_active), format_names(stopped_names, 3), object)
    if (unit_silence := compute_unit_silence(fleet, activity)).p_value < OUTAGE_LEVEL:
        outages[unit_silence.is_suspect] = "possibly every code"
    is_running = fleet.is_last_life & ~fleet.event_observed & fleet.is_in_service
    outages = np.where(is_running, outages[fleet.machine_index], "")
    if affected_count := np.count_nonzero(outages != ""):
        logger.warning(
            f"{fleet.source}: {format_names(stopped_names) or 'part of the fleet'} is no longer logged, so "
            f"{affected_count:,} units get at least the risk of their age. Check the feed, or retrain."
        )
    return dataclasses.replace(fleet, outage=outages)
