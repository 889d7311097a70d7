import numpy as np
import pytest
from scipy import stats

from cmapss_jax.data import outages
from cmapss_jax.data.fleet import Fleet
from cmapss_jax.monitoring import LEVELS, check_event_rates, compute_rate_p_value
from cmapss_jax.rul.forecast import LEVELS as QUANTILE_LEVELS
from cmapss_jax.rul.forecast import maximize_hazard


def make_log_fleet(counts):
    """Returns the fleet of one code's daily `counts` [machine_count, day_count]."""
    machine_count, day_count = counts.shape
    return Fleet(
        source="log",
        units=np.arange(machine_count),
        lengths=np.full(machine_count, day_count),
        life_left=np.full(machine_count, np.nan),
        cycles=np.tile(np.arange(1.0, day_count + 1), machine_count),
        sensors=counts.reshape(-1, 1).astype(float),
        settings=np.empty((counts.size, 0)),
        sensor_names=("code=a",),
        origin_dates=np.zeros(machine_count, "datetime64[s]"),
        as_of=np.datetime64(day_count, "D"),
    )


def test_false_alarm_budget():
    assert sum(LEVELS.values()) < 0.05


def test_rate_p_value_matches_binomial_test():
    # At 1.5 times the reference rate, the window has 15 of 115 expected events.
    expected = 2 * stats.binomtest(30, 130, 15 / 115, "greater").pvalue
    assert compute_rate_p_value(30, 10, 100) == pytest.approx(expected)
    assert compute_rate_p_value(60, 20, 200, dispersion=2) == pytest.approx(expected)
    assert compute_rate_p_value(0, 15, 100) == pytest.approx(2 * (100 / 110) ** 100)


def test_log_statistics_by_hand():
    statistics = outages.fit_log_statistics(make_log_fleet(np.array([[1, 0, 0, 2], [1, 0, 0, 0]])), 1)
    code = statistics.codes["code=a"]
    assert (code.entry_count, code.mean_silence, statistics.exposure) == (4, (0 + 1 + 2 + 0) / 4, 8)
    assert code.dispersion == pytest.approx(4 / 3)


def test_no_false_alarm_on_weekends_or_bursts():
    rng = np.random.default_rng(0)
    rates = rng.gamma(0.5, 0.6, (80, 1)) * (np.arange(300) % 7 < 5) * rng.gamma(3, 1 / 3, 300)
    counts = rng.poisson(rates) * rng.geometric(0.3, rates.shape)
    statistics = outages.fit_log_statistics(make_log_fleet(counts[:, :150]), 1)
    for day_count in range(151, 300, 4):
        fleet = make_log_fleet(counts[:, :day_count])
        assert not outages.mark_outages(fleet, 1, statistics).outage.any()
        findings = check_event_rates(fleet, outages.compute_activity(fleet, 1, True), statistics, 28)
        assert min(findings).p_value > LEVELS["event_rate"]
    counts[:, -21:] = 0
    assert outages.mark_outages(make_log_fleet(counts), 1, statistics).outage.all()
    assert not outages.mark_outages(make_log_fleet(counts[:1]), 1, statistics).outage.any()


def test_maximize_hazard():
    hazards = -np.log1p(-QUANTILE_LEVELS)
    # The cumulative hazards t and t^2 have the rates 1 and 2t, which cross at t = 1/2.
    expected = np.where(hazards < 0.5, hazards, np.sqrt(np.abs(hazards - 0.25)))
    np.testing.assert_allclose(maximize_hazard(hazards, np.sqrt(hazards)), expected, rtol=0.01)
