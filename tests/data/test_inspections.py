import numpy as np
import pandas as pd
import pytest

import cmapss_jax
from cmapss_jax.data.load import Source


def simulate_inspections(gap, is_exact=False, unit_count=300):
    """Simulates Weibull lives of shape 2 and scale 300, with an uninformative reading at each inspection up to 600."""
    rng, rows = np.random.default_rng(0), []
    for unit, lifetime in enumerate(300 * rng.weibull(2, unit_count)):
        ages = np.arange(0, min(lifetime + gap, 600.5), gap)
        rows += [(unit, min(age, lifetime) if is_exact else age, age >= lifetime) for age in ages]
    return pd.DataFrame(rows, columns=["unit", "age", "failed"]).assign(play=rng.normal(size=len(rows)))


@pytest.mark.parametrize(
    ("gap", "is_exact", "censoring", "expected"),
    [
        (100, False, None, 100),
        (100, True, None, 0),
        (10, False, None, 0),
        (100, False, "right", 0),
        (10, False, "interval", 10),
    ],
)
def test_failure_interval(gap, is_exact, censoring, expected):
    fleet, _ = Source(simulate_inspections(gap, is_exact, 60), censoring=censoring).for_training()
    assert fleet.failure_interval.tolist() == (expected * fleet.event_observed).tolist()


def test_consecutive_cycles_are_exact():
    table = simulate_inspections(100, unit_count=60).eval("age = age // 100")
    assert not Source(table).for_training()[0].failure_interval.any()


@pytest.mark.parametrize(("model", "options"), [("trees", {"trees": 8}), ("weibull", {})])
def test_forecast_is_of_failure_not_discovery(model, options):
    table = simulate_inspections(100)
    run = cmapss_jax.train(table, model=model, **options)
    predictions = cmapss_jax.predict(run, table, horizon=20, all_cycles=True).query("failed == 0")
    expected = -np.expm1((predictions["cycle"] ** 2 - (predictions["cycle"] + 20) ** 2) / 300**2)
    assert predictions["p_fail"].mean() == pytest.approx(expected.mean(), abs=0.015)
    metrics = cmapss_jax.evaluate(run, table, horizon=50).set_index(["predictor", "scope", "metric"])["value"]
    assert metrics["age_only", "failure_within_50", "forecast_over_observed"] == pytest.approx(1, abs=0.1)
