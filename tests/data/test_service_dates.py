import numpy as np
import pandas as pd
import pytest

import cmapss_jax
from cmapss_jax import InputError
from cmapss_jax.data.load import Source

INSTALLED = ["2024-01-01", "2024-01-11", "2024-01-05", "2024-01-21"]
TABLE = pd.DataFrame(
    {"Asset": [*"abcd"], "Install Date": INSTALLED, "Failure Date": ["2024-01-08", None, "2024-01-31", None]}
)
REMOVED = ["2024-01-08", "2024-01-15", "2024-01-31", None]
STATUS_TABLE = pd.DataFrame({"serial": [*"abcd"], "installed": INSTALLED, "removed": REMOVED, "status": [*"FSFS"]})


def load_lives(data, **options):
    fleet = Source(data, **options).for_training()[0]
    assert fleet.is_life_table
    return fleet.durations.tolist(), fleet.event_observed.astype(int).tolist()


@pytest.mark.parametrize(
    ("table", "as_of", "expected"),
    [
        (TABLE, None, ([7, 20, 26, 10], [1, 0, 1, 0])),
        (TABLE.drop(columns="Asset"), None, ([7, 20, 26, 10], [1, 0, 1, 0])),
        (TABLE, "2024-02-10", ([7, 30, 26, 20], [1, 0, 1, 0])),
        (TABLE, "2024-01-20", ([7, 9, 15], [1, 0, 0])),
        (TABLE.assign(removed=REMOVED), None, ([7, 4, 26, 10], [1, 0, 1, 0])),
        (TABLE.assign(Asset=[*"aabb"]), None, ([7, 20, 26, 10], [1, 0, 1, 0])),
        (TABLE.assign(Asset=[*"abcb"]), None, ([7, 10, 10, 26], [1, 0, 0, 1])),
        (TABLE.assign(status="Active"), None, ([7, 20, 26, 10], [1, 0, 1, 0])),
        (TABLE.assign(status=["Retired", "Active"] * 2), None, ([7, 20, 26, 10], [1, 0, 1, 0])),
        (TABLE.assign(status=[*"FSSS"]), None, ([7, 20, 26, 10], [1, 0, 0, 0])),
        (STATUS_TABLE, None, ([7, 4, 26, 10], [1, 0, 1, 0])),
        (STATUS_TABLE, "2024-01-20", ([7, 4, 15], [1, 0, 0])),
    ],
)
def test_ages_from_dates(table, as_of, expected, tmp_path):
    table.to_csv(tmp_path / "lives.csv", index=False)
    assert load_lives(tmp_path / "lives.csv", as_of=as_of) == expected


def test_recorded_age_outranks_dates():
    assert load_lives(TABLE.assign(hours=[5, 90, 40, 12], failed=[1, 0, 1, 0]))[0] == [5, 90, 40, 12]


def test_readings_with_service_dates():
    readings = TABLE.merge(pd.DataFrame({"date": pd.date_range("2024-02-01", periods=9)}), how="cross")
    assert not Source(readings.assign(flow=np.sin(np.arange(36)))).for_training()[0].is_life_table


def test_forecast_of_current_lives():
    ages = pd.to_timedelta(np.random.default_rng(0).integers(20, 200, 12), "D")
    installed = pd.date_range("2023-01-01", periods=12)
    run = cmapss_jax.train(pd.DataFrame({"asset": range(12), "installed": installed, "failed on": installed + ages}))
    table = TABLE.assign(Asset=[*"aacd"], removed=[None, None, "2024-01-31", None])
    forecast = cmapss_jax.predict(run, table, as_of="2024-02-10")
    assert (forecast["unit"].tolist(), forecast["cycle"].tolist()) == (["a", "d"], [30, 20])
    with pytest.raises(InputError, match="only installation dates"):
        cmapss_jax.predict(run, TABLE[["Asset", "Install Date"]])
