import numpy as np
import pandas as pd
import pytest
from records import START, assert_same_values, get_required_columns, load_inference_fleet, make_dates, make_events
from support import load_fleet


def test_event_log_counts():
    event_log = make_events(0.25, 0.5, 0.5, 2, 39.5, unit=list("AAABA"), code=["E1", "E2", "E2", "E1", "E1"])
    fleet = load_fleet(event_log, failures=make_events(20.5, unit="C"))
    assert fleet.sensor_names == ("code=e1", "code=e2")
    assert fleet.units.tolist() == ["A", "B", "C#1", "C#2"]
    assert (fleet.origin_dates[0], fleet.lengths.tolist()) == (make_dates(1)[0], [40, 40, 20, 20])
    assert fleet.sensors[[0, 1, 39, 40, 41]].tolist() == [[1, 2], [0, 0], [1, 0], [0, 0], [1, 0]]
    required = get_required_columns(event_log, period=2)
    current = load_inference_fleet(required, make_events(1, 3, 4, code=["E2", "E9", "E2"]))
    assert current.sensors.tolist() == [[0, 1], [0, 1]]


def test_dense_log_omits_unlogged_unit(caplog):
    event_log = make_events(*range(40), unit=list("AB") * 20, code="E1")
    assert load_fleet(event_log, failures=make_events(9, 20, unit=["A", "C"])).machine_ids.tolist() == ["A", "A", "B"]
    assert "units C have no readings" in caplog.text


def make_periodic_log(**spans):
    """Returns an entry every fifth day of each unit's (first day, last day)."""
    tables = [make_events(*np.arange(first, last, 5) + 0.5, unit=unit) for unit, (first, last) in spans.items()]
    return pd.concat(tables, ignore_index=True).assign(code="E1")


def test_units_counted_in_own_windows():
    event_log = make_periodic_log(A=(0, 1000), B=(600, 1000), C=(3, 200))
    fleet = load_fleet(event_log)
    assert fleet.lengths.tolist() == [996, 396, 199]
    retired = load_fleet(event_log, retirements=make_events(300, unit="C"))
    assert retired.lengths.tolist() == [996, 396, 300]
    current = load_inference_fleet(get_required_columns(event_log), event_log)
    assert current.is_in_service.tolist() == [True, True, False]


def test_default_clock_cuts_events_of_log():
    fleet = load_fleet(make_periodic_log(A=(0, 100)), failures=make_events(50.25, 95.75, 96.25, 300.25))
    assert fleet.event_observed.tolist() == [True, True, False]


@pytest.mark.parametrize("period", [1, 7])
def test_counts_independent_of_other_units(period):
    event_log = make_periodic_log(A=(0, 200), B=(13, 190))
    required = get_required_columns(event_log, period=period)
    together = load_inference_fleet(required, event_log, as_of="2024-07-15")
    alone = load_inference_fleet(required, event_log.query("machine == 'B'"), as_of="2024-07-15")
    assert_same_values(together.take_units(together.units == "B"), alone)
    assert alone.origin_dates[0] + np.timedelta64(int(alone.cycles[-1]), "D") == np.datetime64("2024-07-16")
    assert alone.forecast_offset.tolist() == [0]


@pytest.mark.parametrize(("entry_hours", "failure_hours"), [(0, 0), (0, 14), (14, 0), (14, 14), (None, None)])
def test_work_order_not_counted_before_its_failure(entry_hours, failure_hours):
    days = np.array([3, 10, 17, 20, 31, 40, 55])
    event_log = make_events(*days + (entry_hours or 0) / 24, code=np.where(days % 20, "inspect", "repair"))
    failures = make_events(*np.array([20, 40]) + (failure_hours or 0) / 24)
    if entry_hours is None:  # by age
        event_log, failures = (
            table.drop(columns="date").assign(cycle=(table["date"] - START).dt.days) for table in (event_log, failures)
        )
    fleet = load_fleet(event_log, failures=failures)
    assert fleet.event_observed.tolist() == [True, True, False]
    assert not fleet.get_sensor("code=repair")[fleet.last_rows].any()
    assert fleet.get_sensor("code=inspect").sum() == 5
