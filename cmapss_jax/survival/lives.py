"""Observed lives: when each entered observation, and when and how it ended."""

import dataclasses
from typing import Self

import numpy as np

from cmapss_jax.data.fleet import Fleet
from cmapss_jax.preprocess.labels import assign_unit_groups


@dataclasses.dataclass(frozen=True)
class Lives:
    """Left-truncated, right-censored lives. Every array has shape [life_count]."""

    entry_ages: np.ndarray
    durations: np.ndarray  # age at failure, recorded replacement or censoring
    event_observed: np.ndarray  # True where `durations` ends in a failure
    is_replaced: np.ndarray  # True where it ends in a recorded preventive replacement
    group_indices: np.ndarray  # lives of one machine are dependent, and share a group
    weights: np.ndarray  # inverse sampling probabilities

    def select_lives(self, selection: np.ndarray) -> Self:
        """Returns the lives that a mask or an index array selects."""
        return type(self)(*(array[selection] for array in vars(self).values()))


def make_lives(fleet: Fleet) -> Lives:
    """Returns the lives of `fleet`. A censored life that precedes another life of its machine was replaced."""
    return Lives(
        entry_ages=fleet.entry_ages,
        durations=fleet.imputed_durations,
        event_observed=fleet.event_observed,
        is_replaced=~fleet.event_observed & ~fleet.is_last_life,
        group_indices=assign_unit_groups(fleet),
        weights=np.ones(len(fleet.units)),
    )


def resample_lives(fleet: Fleet, min_step: float, max_row_count: int) -> Fleet:
    """Repeats each unit's first row at regular ages up to its failure or censoring, for a model of age alone.

    Args:
        fleet: The units.
        min_step: The time between rows, unless that would give over `max_row_count` rows besides the first ones.
        max_row_count: See `min_step`.
    """
    first_ages = fleet.cycles[fleet.first_rows]
    spans = fleet.imputed_durations - first_ages
    step = max(min_step, spans.sum() / max_row_count)
    lengths = np.maximum(np.ceil(spans / step), 1).astype(int)
    last_rows, row_indices = lengths.cumsum() - 1, np.repeat(fleet.first_rows, lengths)
    ages = fleet.cycles[row_indices] + step * (np.arange(lengths.sum()) - np.repeat(last_rows + 1 - lengths, lengths))
    offsets = np.maximum(fleet.durations - ages[last_rows], 0)
    return dataclasses.replace(
        fleet,
        lengths=lengths,
        cycles=ages,
        life_left=np.where(fleet.event_observed, offsets, np.nan),
        censoring_offset=offsets,
        **{name: getattr(fleet, name)[row_indices] for name in ("sensors", "settings", "categories")},
    )
