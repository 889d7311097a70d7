"""Tables of events, attributes and true RUL."""

import numpy as np
import pandas as pd
import pytest
from records import get_required_columns, load_inference_fleet, make_daily_table, make_events, make_pump_table
from support import load_fleet

from cmapss_jax import InputError
from cmapss_jax.data.load import Source

PUMPS = make_pump_table(3).round(3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"failures": make_events(3, 5, part=["seal", "motor"])}, "several components.*motor, seal.*--component"),
        ({"failures": make_events(3, part="seal"), "component": "seel"}, "The components are seal"),
        ({"failures": make_events(3, unit="Z")}, "has the units Z.*has none of them"),
        ({"failures": make_events(3, 4, unit=["A", "a"])}, "has a unit a, where the DataFrame has A"),
        ({"failures": pd.DataFrame({"machine": ["A"], "cycle": [3]})}, "no column of dates"),
        ({"component": "seal"}, "--failures or --replacements"),
        ({"attributes": pd.DataFrame({"machine": ["A", "A"], "size": [1, 2]})}, "row 2: unit A has a second"),
    ],
)
def test_invalid_auxiliary_table_raises(options, message):
    with pytest.raises(InputError, match=message):
        load_fleet(make_daily_table(10), **options)


def test_empty_event_table(tmp_path):
    table, path = make_daily_table(9), tmp_path / "failures.csv"
    path.write_text("machine,date\n")
    assert not load_inference_fleet(get_required_columns(table), table, failures=path).event_observed.any()


def test_component_name_matching(caplog):
    failures = make_events(3, 7, 11, 15, 17, part=["Seal.", None, "Seal leak", "sealant", "mech. seal"])

    def load_lengths(component):
        return load_fleet(make_daily_table(20), failures=failures, component=component).lengths.tolist()

    with pytest.raises(InputError, match=r"row 3.*--component='seal\|mech. seal\|seal leak'.*--component='=seal'"):
        load_lengths("SEAL")
    assert load_lengths("=SEAL") == [4, 16]
    assert load_lengths("seal|mech. seal|seal leak") == [4, 8, 6, 2]
    assert "1 events have no component" in caplog.text


def test_static_covariates(tmp_path):
    path = tmp_path / "models.csv"
    path.write_text("machine;model\nC;Big\nA;small\nB;big\n")
    table = make_daily_table(8, "ABC").assign(year=np.repeat([2001, 2005, 2003], 8), shift=["day", "night"] * 12)
    fleet = load_fleet(table, attributes=path)
    assert (fleet.attribute_names, fleet.attributes.ravel().tolist()) == (("year",), [2001, 2005, 2003])
    assert (fleet.category_names, fleet.category_levels) == (("model", "shift"), (("big", "small"), ("day", "night")))
    assert fleet.categories[[0, 9]].tolist() == [[1, 0], [0, 1]]
    with pytest.raises(InputError, match="trained with --attributes"):
        load_inference_fleet(get_required_columns(table, attributes=path), table)


@pytest.mark.parametrize(
    "text",
    ["12 \n7 \n30 \n", "0\n12\n7\n30\n", ",0\n0,12\n1,7\n2,30\n", "3,30\n1,12\n2,7\n", "RUL;Unit\n30;3\n12;1\n7;2"],
)
def test_truth_layouts(tmp_path, text):
    (tmp_path / "truth.csv").write_text(text)
    fleet = Source(PUMPS, truth=tmp_path / "truth.csv").load_inference_data(get_required_columns(PUMPS))
    assert fleet.life_left.tolist() == [12, 7, 30]


@pytest.mark.parametrize(
    ("table", "rul", "message"),
    [
        (PUMPS, [1, 2], "has 2 values.*3 units"),
        (PUMPS.assign(unit=4 - PUMPS["unit"]), [1, 2, 3], r"their order in the DataFrame \(3, 2, 1\)"),
    ],
)
def test_unmatched_truth_raises(table, rul, message):
    with pytest.raises(InputError, match=message):
        Source(table, truth=pd.DataFrame({"rul": rul})).load_inference_data(get_required_columns(PUMPS))
