import numpy as np
import pandas as pd
import pytest
from records import make_component_logs
from renewal_models import make_model, make_uniform_predictions
from support import SAVED_RUNS, read_saved_input

import cmapss_jax
from cmapss_jax.api.planning import ComponentForecast, compute_orders, make_plan
from cmapss_jax.cli.main import dispatch
from cmapss_jax.configs.evaluation import PlanningConfig
from cmapss_jax.configs.plan import PlanConfig
from cmapss_jax.maintenance.renewal import RenewalProcess
from cmapss_jax.maintenance.replacement import AgePolicy
from cmapss_jax.maintenance.scheduling import compute_backlogs

PROCESSES = [RenewalProcess(make_model(), AgePolicy(1, age)) for age in (100, np.inf)]


def make_component(name, replace_in, max_rul=100.0, **columns):
    predictions = make_uniform_predictions(np.array(max_rul), len(replace_in), replace_in=replace_in, **columns)
    return ComponentForecast(name, *PROCESSES, *predictions)


def plan_components(*components, until="28", **options):
    return make_plan(components, PlanConfig(until, **options), PlanningConfig())


def test_costliest_delay_first():
    result = plan_components(make_component("seal", [0, 0, 0, 0, 0], [70, 14, 140, 35, 280]), until="14", capacity=2)
    assert list(result.jobs["unit"]) == [1, 3, 0, 2, 4]
    assert list(result.jobs["week"].fillna(0)) == [1, 1, 2, 2, 0]
    np.testing.assert_allclose(result.jobs["delay_cost"][:3], [4 * 7 / 14, 4 * 7 / 35, 4 * 7 / 63], rtol=1e-4)
    np.testing.assert_array_equal(result.jobs["delay"], [0, 0, 8, 8, np.nan])
    assert list(result.weeks["backlog"]) == [3, 1] and list(result.weeks["scheduled"]) == [2, 2]


def test_peak_is_advanced():
    jobs = plan_components(make_component("seal", [25] * 5 + [40]), capacity=2).jobs
    assert list(jobs["week"]) == [2, 3, 3, 4, 4] and list(jobs["delay"]) == [-11, -4, -4, 0, 0]


@pytest.mark.parametrize(("options", "times"), [({}, [3, 3]), ({"visit_cost": 0}, [3, 10]), ({"capacity": 1}, [3, 15])])
def test_cheap_jobs_share_a_visit(options, times):
    components = make_component("seal", [3, 3]), make_component("pump", [10, 25])
    jobs = plan_components(*components, **options).jobs.sort_values("replace_in")
    assert list(jobs.query("unit == 0")["time"]) == times
    assert list(jobs.groupby("unit")["visit"].nunique()) == [len(set(times)), 2]


def test_backlog_recursion():
    backlogs = compute_backlogs(np.cumsum([1, 5, 0, 4, 4]), np.cumsum([3, 3, 3, 3, 1]))
    assert list(backlogs) == [0, 2, 0, 1, 4]


def test_orders_cover_lead_time():
    weeks = pd.DataFrame({"start": [0, 7, 14], "end": [7, 14, 21]})
    demand = np.outer(np.arange(1, 11), [1, 2, 3])
    columns = compute_orders(weeks, demand, demand[:, [1, 2, 2]], stock=6, lead_time=7, service_level=0.9)
    assert list(columns["order"]) == [12, 9, 0] and list(columns["supply"]) == [6, 18, 27]
    np.testing.assert_allclose(columns["stockout_probability"], [0.4, 0.1, 0.1])


def test_dated_components():
    options = {"as_of": pd.Timestamp("2024-03-01")}
    components = make_component("seal", [0, 0], **options), make_component("pump", [0, 0, 0], **options)
    result = plan_components(*components, until="2024-03-18", stock="pump=1, seal=5", lead_time="10")
    last_rows = result.spares.groupby("component", sort=False).last()
    assert list(last_rows["end_date"]) == [pd.Timestamp("2024-03-18")] * 2 and list(last_rows["demand"]) == [2, 3]
    assert list(last_rows["baseline_demand"]) == pytest.approx([2 * 0.17, 3 * 0.17], abs=0.2)
    assert list(result.spares["order"]) == [0, 0, 0, 2, 0, 0]
    assert list(result.components["early_stockout_probability"]) == [0, 1]


def test_no_running_units():
    result = plan_components(make_component("seal", [0, 0], failed=True), capacity=1)
    assert result.jobs.empty and not result.spares["demand_high"].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"until": "2024-01-01"}, "positive number of cycles"),
        ({"until": "1e6"}, "raise --week_length"),
        ({"stock": "1.5"}, "stock"),
        ({"lead_time": "-1"}, "lead_time"),
        ({"lead_time": "soon"}, "not a number"),
        ({"stock": "pump=1"}, "name each component once: seal"),
    ],
)
def test_invalid_options(options, message):
    with pytest.raises(cmapss_jax.InputError, match=message):
        plan_components(make_component("seal", [0]), **options)


def test_command_agrees_with_workload(tmp_path, caplog):
    run, data = SAVED_RUNS / "history", SAVED_RUNS / "input.csv"
    arguments = ["plan", f"--run={run}", f"--data={data}", "--until=400", "--week_length=50", f"--out={tmp_path}"]
    dispatch([*arguments, "--capacity=0"])
    periods = cmapss_jax.workload(run, read_saved_input(), horizon=50, until=400)
    spares = pd.read_csv(tmp_path / "spares.csv")
    np.testing.assert_allclose(spares["demand"], periods["total_replacements"], atol=1e-4)
    assert spares["demand"].iloc[-1] > 1.5 * read_saved_input()["unit"].nunique()
    assert f"is short by {spares['demand'].iloc[-1]:.0f} jobs" in caplog.text
    assert len(pd.read_csv(tmp_path / "jobs.csv")) == periods["planned"].sum()

    (tmp_path / "spares.csv").write_text("part,count\n")
    with pytest.raises(cmapss_jax.InputError, match="spares.csv exists"):
        dispatch(arguments)


def test_run_of_several_components(tmp_path):
    plant = make_component_logs()
    run = cmapss_jax.train(**plant, model="weibull", component="all")
    until = cmapss_jax.predict(run, **plant)["as_of"].max() + pd.Timedelta(days=200)
    for _ in range(2):  # the second call replaces the files of the first
        result = cmapss_jax.plan(run, **plant, out=tmp_path, until=until, stock={"seal": 3, "bearing": 900})
    periods = cmapss_jax.workload(run, **plant, horizon=7, until=until)
    assert list(result.spares["component"]) == list(periods["component"]) == ["bearing"] * 29 + ["seal"] * 29
    np.testing.assert_allclose(result.spares["demand"], periods["total_replacements"])
    assert list(result.spares.groupby("component")["order"].any()) == [False, True]
