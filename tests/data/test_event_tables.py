"""Alignment of events that have a coarser time than the readings."""

import numpy as np
import pytest
from records import make_daily_table, make_dates, make_events
from support import load_fleet


def make_table(days):
    return make_daily_table(len(days)).assign(date=make_dates(*days))


SIX_HOURLY = make_table(np.arange(40) / 4)


def test_single_row_in_interval_ends_life():
    fleet = load_fleet(make_table(np.arange(10) + 0.25), failures=make_events(4, 9))
    assert (fleet.lengths.tolist(), fleet.life_left.tolist()) == ([5, 5], [0, 0])


def test_last_rows_in_interval_end_life():
    fleet = load_fleet(SIX_HOURLY[:-1], failures=make_events(9))
    assert (fleet.lengths.tolist(), fleet.life_left.tolist()) == ([39], [0])


def test_ambiguous_rows_excluded():
    fleet = load_fleet(SIX_HOURLY, failures=make_events(4))
    assert (fleet.lengths.tolist(), fleet.durations.tolist()) == ([16, 20], [4.5, 5.25])


def test_installation_keeps_first_rows():
    fleet = load_fleet(
        SIX_HOURLY[1:].drop(index=range(12, 21)), replacements=make_events(0, 5), failures=make_events(2)
    )
    assert (fleet.lengths.tolist(), fleet.cycles[fleet.first_rows].tolist()) == ([7, 19], [0.25, 0.25])


@pytest.mark.parametrize(("failure_day", "replacement_day"), [(4, 4.25), (4.25, 4)])
def test_same_day_failure_and_replacement_merge(failure_day, replacement_day):
    fleet = load_fleet(SIX_HOURLY, failures=make_events(failure_day), replacements=make_events(replacement_day))
    assert (fleet.lengths.tolist(), fleet.event_observed.tolist()) == ([18, 22], [True, False])
