import dataclasses

import chex
import jax.numpy as jnp
import numpy as np
import pytest
from support import make_fleet

from cmapss_jax.preprocess.config import PreprocessConfig
from cmapss_jax.preprocess.redundancy import (
    AnalyticalRedundancyModel,
    group_rows_by_mask,
    hold_pre_fault_values,
    impute_by_regression,
    isolate_faulty_sensors,
)
from cmapss_jax.preprocess.scaling import fit_scaler

CONFIG = PreprocessConfig()
LOADINGS = np.array([1.0, -1, 1, 1, -1, 1, 0])


def sample_degrading_units(unit_count, seed, offset_scale=0.0):
    """Returns [unit_count, 100, 7]: six sensors that share one degradation factor, and one of pure unit noise."""
    rng = np.random.default_rng(seed)
    degradation = rng.uniform(0, 2, (unit_count, 1, 1)) + 12 * np.linspace(0, 1, 100)[:, None] ** 2
    offsets = offset_scale * rng.standard_t(3, (unit_count, 1, 7))
    return 100 + degradation * LOADINGS + offsets + rng.standard_normal((unit_count, 100, 7))


@pytest.fixture(scope="module")
def scaler():
    return fit_scaler(make_fleet(*sample_degrading_units(40, 0)))


def make_one_factor_model(sensor_count):
    """Returns a model with a common variance of 100, a specific variance of 1, and thresholds of 6."""
    covariance, shape = np.tile(100 + np.eye(sensor_count), (3, 1, 1)), (3, sensor_count)
    return AnalyticalRedundancyModel(np.arange(sensor_count), np.zeros(shape), covariance, np.full(shape, 6.0))


def isolate_faults(values, is_excluded=False, interpolated_indices=slice(0)):
    model, is_imputed = make_one_factor_model(values.shape[1]), np.zeros(values.shape, bool)
    return isolate_faulty_sensors(
        model, make_fleet(values), values, is_imputed, is_imputed | is_excluded, interpolated_indices, CONFIG
    )


@pytest.mark.parametrize("ratio", [0.98, 1.02])
def test_conditional_residual_threshold(ratio):
    # Given three other sensors, the common factor has variance 1 / (3 + 1 / 100).
    values = np.zeros((40, 4))
    values[:, 2] = 6 * ratio * np.sqrt(1 + 1 / 3.01)
    is_faulty, residual_score = isolate_faults(values)
    assert residual_score[-1] == pytest.approx(ratio)
    assert is_faulty[-1].tolist() == [False, False, ratio > 1, False]
    assert residual_score[0] == pytest.approx(ratio / np.sqrt(3), abs=0.01)  # one reading in a window of three


def test_tied_residuals_isolate_both():
    assert isolate_faults(np.tile([0.0, 12], (5, 1)))[0][-1].all()


def test_excluded_sensor_ignored():
    values = np.tile([0.0, 50, 0], (5, 1))
    assert not isolate_faults(values, is_excluded=np.array([False, True, False]))[0].any()


def test_interpolated_rows_use_drift():
    values = np.tile([0.0, 20, 0, 0], (40, 1))
    values[30:, 3] = 20
    is_faulty, _ = isolate_faults(values, interpolated_indices=np.arange(40))
    assert np.flatnonzero(is_faulty.any(axis=0)).tolist() == [3]


def test_step_bias_reconstruction(scaler):
    values = sample_degrading_units(20, 1)
    expected = scaler.apply(make_fleet(*values))
    assert not expected.is_faulty.any()
    values[:, 70:, 3] -= 6
    readings = scaler.apply(make_fleet(*values))
    is_faulty = readings.is_faulty.reshape(values.shape)
    chex.assert_shape(readings.residual_score, (2000,))
    assert is_faulty[:, 76:, 3].all() and not is_faulty[:, :70].any() and not np.delete(is_faulty, 3, axis=2).any()
    errors = (readings.values - expected.values)[readings.is_faulty] / scaler.noise_std[3]
    assert abs(errors.mean()) < 0.2


def test_unseen_fault_mode_isolation(scaler):
    values = sample_degrading_units(20, 1)
    values[..., :2] = 200 - values[..., :2]
    assert (scaler.apply(make_fleet(*values)).is_faulty[99::100] == (np.arange(7) < 2)).all()


def test_unpredictable_sensor_untested(scaler):
    assert np.isinf(scaler.redundancy.thresholds).all(axis=0).tolist() == [False] * 6 + [True]
    assert fit_scaler(make_fleet(*sample_degrading_units(40, 0)[..., 5:])).redundancy is None


def test_small_fleet_false_positives():
    scores = []
    for seed in range(10):
        scaler = fit_scaler(make_fleet(*sample_degrading_units(8, seed, offset_scale=2)))
        scores.append(scaler.apply(make_fleet(*sample_degrading_units(20, 100 + seed, offset_scale=2))).residual_score)
    assert np.mean(np.array(scores) > 1) < 0.02


def test_missing_values_not_faulty(scaler):
    values = sample_degrading_units(20, 1)
    values[np.random.default_rng(0).random(values.shape) < 0.2] = np.nan
    values[0, :, 0], values[1, 30:60], values[2, 40:, 1] = np.nan, np.nan, np.nan
    assert not scaler.apply(make_fleet(*values)).is_faulty.any()


def test_causality_on_jax_prefix(scaler):
    values = sample_degrading_units(4, 1).astype(np.float32)
    values[1, 50:, 2] += 7
    values[0, ::3, 1], values[3, 20:, 0] = np.nan, 1e4
    expected = scaler.apply(make_fleet(*values))
    prefix = make_fleet(values[1, :60])
    actual = scaler.apply(dataclasses.replace(prefix, sensors=jnp.asarray(prefix.sensors)))
    assert actual.is_faulty.any()
    for name in ("values", "is_faulty", "is_imputed", "residual_score"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name)[100:160], atol=1e-6)


@pytest.mark.parametrize(("noise_std", "expected"), [(6.9, 10 * 100 / 101), (7.1, -3)])
def test_imputation_r_squared_threshold(noise_std, expected):
    # With a coefficient of 100 / 101, R^2 is (99.01 - 0.9803 * noise_std^2) / 101, which is 0.5 at 7.03.
    values, is_excluded = np.array([[10.0, -3]]), np.array([[False, True]])
    imputed = impute_by_regression(make_one_factor_model(2), np.full(2, noise_std), values, is_excluded, CONFIG)
    np.testing.assert_allclose(imputed, [[10, expected]])


def test_hold_pre_fault_values():
    fleet = make_fleet([1, 2, 3, 9, 9, 9, 9], [9, 9], [5, 9])
    is_faulty = np.array([0, 0, 0, 0, 1, 0, 1, 1, 1, 0, 1], bool)[:, None]
    is_imputed = is_faulty | (np.arange(11) == 5)[:, None]
    values = hold_pre_fault_values(fleet, fleet.sensors, is_faulty, is_imputed, lag=2)
    assert values[:, 0].tolist() == [1, 2, 3, 9, 2, 9, 2, 0, 0, 5, 5]


def test_group_rows_by_mask():
    masks = np.random.default_rng(0).random((200, 11)) < 0.1
    groups = list(group_rows_by_mask(masks))
    assert len(groups) == len(np.unique(masks, axis=0))
    assert all((masks[row_indices] == mask).all() for mask, row_indices in groups)
    assert sorted(np.concatenate([row_indices for _, row_indices in groups])) == list(range(200))
