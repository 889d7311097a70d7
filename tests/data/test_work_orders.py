import numpy as np
import pandas as pd
import pytest

from cmapss_jax import InputError
from cmapss_jax.data.load import Source

READINGS = pd.DataFrame({"unit": np.repeat(["a", "b"], 50), "cycle": np.tile(np.arange(1, 51), 2)}).assign(
    vibration=np.random.default_rng(0).normal(size=100)
)


def make_orders(types, header="Work Type"):
    return pd.DataFrame({"unit": "a", "cycle": [10, 20, 30], header: types})


def get_failure_ages(orders, **options):
    fleet = Source(READINGS, failures=orders, **options).for_training()[0]
    return fleet.durations[fleet.event_observed].tolist()


@pytest.mark.parametrize(
    "types",
    [["Inspection", "Preventive", "Corrective"], ["PM", "PM", "CM"], ["Planned work", "Lubrication", "Unplanned work"]],
)
def test_planned_work_is_not_failure(types):
    assert get_failure_ages(make_orders(types)) == [30]


def test_other_columns_keep_all_failures():
    assert get_failure_ages(make_orders(["leak", "wear", "leak"], "type")) == [10, 10, 10]
    assert get_failure_ages(make_orders(["inspection", "breakdown", "breakdown"], "found by")) == [10, 10, 10]


@pytest.mark.parametrize("unknown_type", ["Project", "Planned repair", "Non-routine"])
def test_unknown_type_requires_failed_value(unknown_type):
    orders = make_orders(["Preventive", unknown_type, "Corrective"])
    with pytest.raises(InputError, match=r"lists planned work.*--failed_value"):
        get_failure_ages(orders)
    assert get_failure_ages(orders, failed_value=f"Corrective,{unknown_type}") == [20, 10]


def test_absent_failed_value():
    with pytest.raises(InputError, match="no row has --failed_value=M3"):
        get_failure_ages(make_orders(["M1", "M1", "M2"]), failed_value="M3")


def test_inspection_is_not_replacement():
    orders = make_orders(["Inspection", "Preventive", "Corrective"])
    assert get_failure_ages(orders, replacements=orders) == [10]


def test_component_list_in_single_component_command():
    with pytest.raises(InputError, match=r"reads one component, not --component=all\. The components are pump, seal"):
        get_failure_ages(make_orders(["seal", "pump", "seal"], "part"), component="all")
