"""The targets of the failure-proximity regressor, against hand-computed values."""

import numpy as np
from support import make_fleet

from cmapss_jax.anomaly.failure_proximity import compute_proximity_targets, estimate_progress


def test_progress_per_mode():
    life_fraction = np.linspace(0, 1, 11)[:, None]
    complete_units = [life_fraction * [10, 0]] * 6 + [life_fraction * [0, -40]] * 6
    censored_unit = life_fraction[:6] * [10, 0]
    fleet = make_fleet(*complete_units, censored_unit)
    progress = estimate_progress(fleet, fleet.sensors, fleet.sensors[fleet.first_rows])
    np.testing.assert_allclose(progress, fleet.time_index / 10, atol=1e-6)


def test_noise_has_no_progress():
    fleet = make_fleet(*np.random.default_rng(0).normal(0, 0.5, (20, 30, 3)))
    assert estimate_progress(fleet, fleet.sensors, fleet.sensors[fleet.first_rows]) is None


def test_proximity_targets():
    fleet = make_fleet(np.zeros(6), np.zeros(2))
    progress = np.array([0, 0.2, 0.4, 0.6, 0.96, 1, 0, 0.475])
    # The second unit has half of its path remaining, so its extrapolated RUL is a quarter of the horizon.
    np.testing.assert_allclose(compute_proximity_targets(fleet, progress, 4), [0, 0.25, 0.5, 0.75, 1, 1.25, 0.5, 0.75])
