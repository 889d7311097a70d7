import chex
import jax
import numpy as np
import pandas as pd
import pytest

from cmapss_jax import transforms

VALUES = np.array([[2.0, 5], [4, 5], [12, 5], [10, 1], [20, 3]], np.float32)
TIME_INDICES = np.array([0, 1, 2, 0, 1])
REGIME_INDICES = np.array([0, 0, 2, 1, 1])


def compute_z_scores(values):
    mean, std = transforms.compute_regime_statistics(values, REGIME_INDICES, 4)
    return transforms.standardize_values(values, mean, std, REGIME_INDICES)


def make_inputs(values):
    return transforms.make_windows(transforms.smooth_values(compute_z_scores(values), 2), 3)


class TransformsTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_regime_z_scores(self):
        assert self.variant(compute_z_scores)(VALUES).tolist() == [[-1, 0], [1, 0], [0, 0], [-1, -1], [1, 1]]

    @chex.variants(with_jit=True, without_jit=True)
    def test_smoothing_within_units(self):
        smooth = self.variant(lambda values, indices: transforms.smooth_values(values, (1, 2, 9), indices))
        expected = [[2, 4, 12, 10, 20], [2, 3, 8, 10, 15], [2, 3, 6, 10, 15]]
        np.testing.assert_allclose(smooth(VALUES[:, 0], TIME_INDICES), expected)

    @chex.variants(with_jit=True, without_jit=True)
    def test_censored_labels(self):
        compute_labels = self.variant(transforms.compute_piecewise_rul)
        np.testing.assert_array_equal(compute_labels(np.arange(1, 5), 4, 2), [2, 2, 1, 0])
        np.testing.assert_array_equal(compute_labels(np.arange(1, 5), 4, 2, False), [2, 2, np.nan, np.nan])

    @chex.variants(with_jit=True, without_jit=True)
    def test_windows(self):
        make_windows = self.variant(transforms.make_windows, static_argnums=(1, 2))
        np.testing.assert_array_equal(make_windows(VALUES, 4, False), [VALUES[:4], VALUES[1:]])
        assert make_windows(VALUES[:3], 3, True)[..., 0].tolist() == [[2, 2, 2], [2, 2, 4], [2, 4, 12]]
        chex.assert_shape(make_windows(VALUES, 9, False), (0, 9, 2))

    @chex.variants(with_jit=True, without_jit=True)
    def test_window_indices_within_units(self):
        make_indices = self.variant(lambda row_indices: transforms.make_window_indices(TIME_INDICES, row_indices, 3))
        assert make_indices(np.array([2, 3, 4])).tolist() == [[0, 1, 2], [3, 3, 3], [3, 3, 4]]


def test_smoothing_matches_pandas():
    values = np.random.default_rng(0).integers(9, size=(40, 3))
    np.testing.assert_allclose(transforms.smooth_values(values, 7), pd.DataFrame(values).rolling(7, 1).mean())


def test_vmap_matches_numpy():
    batch = np.random.default_rng(0).standard_normal((3, 5, 2), np.float32)
    expected = list(map(make_inputs, batch))
    assert type(expected[0]) is np.ndarray
    np.testing.assert_allclose(jax.jit(jax.vmap(make_inputs))(batch), expected, atol=1e-5)


def test_gradients():
    def sum_windows(values):
        z_scores = transforms.standardize_values(values, np.zeros((3, 2)), np.full((3, 2), 0.5), REGIME_INDICES)
        return transforms.make_windows(transforms.smooth_values(z_scores, 2), 4).sum()

    # The smoothed rows are in 1, 2, 2, 2 and 1 windows.
    assert jax.jit(jax.grad(sum_windows))(VALUES)[:, 0].tolist() == [4, 4, 4, 3, 1]
    assert np.isfinite(jax.jit(jax.jacobian(make_inputs))(VALUES)).all()  # with constant and empty regimes
    compute_slope = jax.grad(lambda cycle: transforms.compute_piecewise_rul(cycle, 9, 5))
    assert jax.jit(jax.vmap(compute_slope))(np.array([1.0, 8.0])).tolist() == [0, -1]


@pytest.mark.parametrize("transform", [transforms.make_windows, transforms.smooth_values])
def test_invalid_window(transform):
    with pytest.raises(ValueError, match="window must be at least 1, got 0"):
        transform(VALUES, 0)
