import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pytest import approx
from support import make_fleet

from cmapss_jax.survival.targets import compute_log_likelihood, sample_survival_targets


def test_rare_failures_oversampled():
    fleet = make_fleet(*([[0] * 100] * 50), life_left=[0] + [np.nan] * 49)
    targets = sample_survival_targets(fleet, 400)
    assert (len(targets.row_indices), targets.event_observed.sum()) == (400, 100)
    assert np.average(targets.event_observed, weights=targets.weights) == approx(0.02)


def test_last_rows_oversampled():
    targets = sample_survival_targets(make_fleet(*([[0] * 1000] * 10)), 400)
    assert (len(targets.row_indices), (targets.residual_times <= 2).sum()) == (400, 30)
    assert np.average(targets.residual_times, weights=targets.weights) == approx(499.5, rel=0.01)


@pytest.mark.parametrize("xp", [np, jnp])
def test_log_likelihood_hand_computed(xp):
    """Under a hazard of 1/2: a failure at 2, a survivor at 2, a failure in (1, 2], and a failure before 2."""
    lower, upper, event_observed = xp.array([2.0, 2, 1, 0]), xp.full(4, 2.0), xp.array([True, False, True, True])
    actual = compute_log_likelihood(lambda t: -t / 2, lambda t: np.log(0.5) - t / 2, upper, event_observed, lower)
    np.testing.assert_allclose(np.exp(actual), [0.18394, 0.36788, 0.23865, 0.63212], atol=1e-5)


def test_interval_gradient_is_finite():
    def compute_total(rate):
        times = jnp.array([2.0, 1e4]), jnp.ones(2, bool), jnp.array([2.0, 1.0])
        return compute_log_likelihood(lambda t: -rate * t, lambda t: jnp.log(rate) - rate * t, *times).sum()

    assert jax.grad(compute_total)(0.5) == pytest.approx(-1)
