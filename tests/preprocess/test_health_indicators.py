import dataclasses

import numpy as np
import pytest
from support import make_fleet

from cmapss_jax.preprocess.health_indicators import HealthIndicators, fit_health_projection
from cmapss_jax.preprocess.scaling import fit_scaler


def test_weighted_means_match_definition():
    rng = np.random.default_rng(0)
    fleet = make_fleet(*(rng.standard_normal((length, 2)) for length in (7, 1, 12)))
    fleet = dataclasses.replace(fleet, cycles=fleet.cycles**2 + 3)
    precision, powers = rng.uniform(0.5, 2, (20, 2)), np.array([0, 1.5, 4])
    means, _ = HealthIndicators(fleet, precision).compute_weighted_means(powers, np.arange(20))
    for row_index in range(20):
        history = slice(row_index - fleet.time_index[row_index], row_index + 1)
        weights = precision[history, None] * (fleet.cycles[history, None] ** powers)[..., None]
        np.testing.assert_allclose(means[row_index], (weights * fleet.sensors[history, None]).sum(0) / weights.sum(0))


def test_projection_recovers_drift_direction():
    degradation, noise = np.linspace(0, 10, 100), np.random.default_rng(0).standard_normal((20, 100, 5))
    fleet = make_fleet(*(noise + np.outer(degradation, [1, -2, 0, 0, 0.5])))
    scaler = fit_scaler(fleet)
    readings = scaler.apply(fleet)
    indicators = fit_health_projection(readings, scaler.noise_std).apply(readings).fleet.sensors
    assert indicators.shape == (2000, 1)
    slope = np.polyfit(np.tile(degradation, 20), indicators[:, 0], 1)[0]
    assert abs(slope) == pytest.approx(np.sqrt(5.25), rel=0.1)


def test_fixed_regimes_share_one_scale():
    """Units 0 and 5 degrade alike, but the other units of the second regime have a much larger fault."""
    rng = np.random.default_rng(0)
    responses = np.array([[1, 1]] * 6 + [[10, 0]] * 4)
    values = np.linspace(0, 5, 100)[:, None] * responses[:, None] + 0.05 * rng.standard_normal((10, 100, 2))
    fleet = make_fleet(*values, settings=np.repeat([0.0, 1.0], 500)[:, None])
    scaler = fit_scaler(fleet)
    readings = scaler.apply(fleet)
    indicators = fit_health_projection(readings, scaler.noise_std).apply(readings).fleet.sensors
    assert len(scaler.regimes.centers) == 2
    for series in (readings.values, indicators):
        drifts = series[fleet.last_rows] - series[fleet.first_rows]
        assert np.linalg.norm(drifts[0] - drifts[5]) < 0.1 * np.linalg.norm(drifts[0])
