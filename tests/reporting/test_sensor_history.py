import numpy as np

from cmapss_jax.reporting.sensor_history import compute_trailing_means


def test_trailing_means_causal():
    values = np.r_[np.zeros(150), np.ones(50)]
    means = compute_trailing_means(values)
    assert not means[:150].any() and means[150] == 1 / 17 and means[-1] == 1


def test_trailing_means_preserve_gaps():
    values = np.arange(200.0)
    values[50:60] = np.nan
    np.testing.assert_array_equal(np.isnan(compute_trailing_means(values)), np.isnan(values))
