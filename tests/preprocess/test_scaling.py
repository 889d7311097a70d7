"""Standardization, screening and imputation, each tested at its thresholds."""

import dataclasses

import chex
import jax.numpy as jnp
import numpy as np
import pytest
from support import make_fleet

from cmapss_jax.preprocess import screening
from cmapss_jax.preprocess.config import PreprocessConfig
from cmapss_jax.preprocess.health_indicators import fit_health_projection
from cmapss_jax.preprocess.redundancy import impute_last_valid
from cmapss_jax.preprocess.regimes import Regimes, assign_regimes, find_inliers
from cmapss_jax.preprocess.scaling import fit_scaler

CONFIG = PreprocessConfig()
NAN = np.nan


def sample_noise(unit_count=10, sensor_count=2, seed=0):
    return np.random.default_rng(seed).standard_normal((unit_count, 100, sensor_count))


def make_ranges(sensor_count=1):
    ones = np.ones(sensor_count)
    return screening.SensorRanges(ones, -5 * ones, 5 * ones, np.zeros(sensor_count, bool))


def make_temperature_fleet(*temperatures):
    """Returns one unit per temperature setting, whose sensors read `2 * temperature` plus noise."""
    temperatures = np.array(temperatures, float)
    values = sample_noise(len(temperatures)) + 2 * temperatures[:, None, None]
    return make_fleet(*values, settings=np.repeat(temperatures, 100)[:, None])


def test_sensor_selection():
    values = sample_noise(sensor_count=4)
    values[..., 0], values[..., 2], values[..., 3] = 7, 21.6 + 0.01 * (values[..., 2] > 2), values[..., 3] > 2
    scaler = fit_scaler(make_fleet(*values))
    assert (scaler.names, scaler.is_counter.tolist()) == (("x1", "x3"), [False, True])


@pytest.mark.parametrize("levels", [(0, 4.5), (4.5, 0), (4, 20), (1, 2), (0, 0.1), (4.5, np.linspace(4, 3, 3))])
def test_switch_is_read(levels):
    values = sample_noise()
    values[:, :-3, 1], values[:, -3:, 1] = levels
    fleet = make_fleet(*values)
    readings = fit_scaler(fleet).apply(fleet)
    assert readings.names == ("x0", "x1") and not readings.is_imputed[:, 1].any()
    assert abs(np.corrcoef(readings.values[:, 1], fleet.sensors[:, 1])[0, 1]) == pytest.approx(1)


def test_per_regime_standardization():
    rng = np.random.default_rng(0)
    regime_index = rng.integers(3, size=1000)
    settings = np.c_[10 * regime_index + rng.normal(0, 0.01, 1000), rng.standard_normal(1000)]
    levels = regime_index.reshape(10, 100, 1)
    fleet = make_fleet(*(sample_noise() * (1 + levels) + 100 * levels), settings=settings)
    scaler = fit_scaler(fleet)
    readings = scaler.apply(fleet)
    chex.assert_shape([readings.values, readings.is_imputed, readings.is_faulty], (1000, 2))
    chex.assert_shape([scaler.mean, scaler.std], (3, 2))
    assert scaler.regimes.required_names == ("setting0",)
    for index in range(3):
        values = fleet.sensors[regime_index == index]
        expected = (values - values.mean(0)) / values.std(0)
        np.testing.assert_allclose(readings.values[regime_index == index], expected, atol=1e-5)
    assert not readings.is_unseen_regime.any()


def test_regime_interpolation():
    scaler = fit_scaler(make_temperature_fleet(*[25, 45] * 5))
    readings = scaler.apply(make_temperature_fleet(30, 35))
    assert not readings.is_unseen_regime.any()
    np.testing.assert_allclose(readings.values, sample_noise(2).reshape(-1, 2), atol=0.25)
    assert scaler.apply(make_temperature_fleet(60)).is_unseen_regime.all()


def test_failed_interpolation_is_unseen():
    scaler, fleet = fit_scaler(make_temperature_fleet(*[25, 45] * 5)), make_temperature_fleet(35)
    assert scaler.apply(dataclasses.replace(fleet, sensors=fleet.sensors + 300)).is_unseen_regime.all()


@pytest.mark.parametrize(
    ("is_discrete", "is_continuous", "bound"), [(True, False, 1.08), (False, True, 1.5), (False, False, 6.0)]
)
def test_setting_margins(is_discrete, is_continuous, bound):
    centers = np.array([[0.0], [1.0]]) if is_discrete else np.zeros((1, 0))
    masks = np.array([[is_discrete], [is_continuous]])
    regimes = Regimes(("setting0",), np.zeros(1), np.ones(1), *masks, centers)
    fleet = make_fleet([0] * 4, settings=np.array([[bound - 0.01], [bound + 0.01], [1.01 - bound], [0.99 - bound]]))
    assert assign_regimes(regimes, fleet, CONFIG).is_unseen_regime.tolist() == [False, True, False, True]


def test_regime_from_partial_settings():
    is_discrete, centers = np.ones(2, bool), np.array([[0.0, 0], [1, 0], [0.5, 1]])
    regimes = Regimes(("setting0", "setting1"), np.zeros(2), np.ones(2), is_discrete, ~is_discrete, centers)
    fleet = make_fleet([0] * 3, settings=np.array([[1, NAN], [NAN, 1], [NAN, 0]]))
    assignment = assign_regimes(regimes, fleet, CONFIG)
    assert assignment.regime_index[:2].tolist() == [1, 2]
    assert assignment.is_undetermined.tolist() == [False, False, True]


@pytest.mark.parametrize(("unit_count", "regime_count"), [(3, 2), (2, 1)])
def test_min_regime_unit_count(unit_count, regime_count):
    assert len(fit_scaler(make_temperature_fleet(*[25] * 5, *[45] * unit_count)).regimes.centers) == regime_count


def test_collinear_settings_preserve_degradation():
    rng = np.random.default_rng(1)
    mixing_matrix, degradation = rng.standard_normal((4, 16)), np.linspace(0, 10, 100)[:, None]

    def sample_flights(unit_count, seed):
        factors = rng.uniform(-1, 1, (unit_count, 100, 4))
        settings = factors @ mixing_matrix + 0.001 * rng.standard_normal((unit_count, 100, 16))
        signal = sample_noise(unit_count, seed=seed) + degradation
        effects = 200 * factors[..., :2] + 100 * factors[..., 2:] * factors[..., :1]
        return make_fleet(*(signal + effects), settings=settings.reshape(-1, 16)), signal

    scaler = fit_scaler(sample_flights(12, 0)[0])
    fleet, expected = sample_flights(10, 1)
    assert np.corrcoef(scaler.apply(fleet).values[:, 0], expected[..., 0].ravel())[0, 1] > 0.97


def test_weak_setting_regressed_out():
    settings = np.random.default_rng(1).uniform(-1, 1, (10, 100, 2))
    fleet = make_fleet(*(sample_noise() + (settings @ [200, 10])[..., None]), settings=settings.reshape(-1, 2))
    assert np.corrcoef(fit_scaler(fleet).apply(fleet).values[:, 0], sample_noise()[..., 0].ravel())[0, 1] > 0.99


def test_inlier_bounds():
    values = np.r_[np.repeat([0.0, 1.0], 200), 3.99, 4.01, -2.99, -3.01, NAN]
    assert find_inliers(values, CONFIG)[-5:].tolist() == [True, False, True, False, False]


@pytest.mark.parametrize(
    ("z_scores", "expected_indices"),
    [
        ([0, 0, 7.9, 0], []),
        ([0, 0, 8.1, 0], [2]),
        ([0, 0, 9, 9, 9], [2]),  # a step change passes at its second reading
        ([2, 2, 11.9], []),  # the tolerance grows with the unit's offset
        ([2, 2, 12.1], [2]),
        ([0, 0, NAN, 9], [3]),
    ],
)
def test_spike_threshold(z_scores, expected_indices):
    is_spike = screening.find_spikes(make_fleet(z_scores), np.array(z_scores, float), 1.0, CONFIG)
    assert np.flatnonzero(is_spike).tolist() == expected_indices


def test_outlier_becomes_out_of_range():
    fleet = make_fleet([[4.9, 0], [5.1, 0], [NAN, 0], [5.1, 0], [0, 0], [-5.1, 6]])
    masks = screening.screen_readings(make_ranges(2), fleet, fleet.sensors, CONFIG)
    assert masks.is_outlier[:, 0].tolist() == [False, True, False, False, False, True]
    assert masks.is_out_of_range[:, 0].tolist() == [False, False, False, True, False, True]
    assert masks.is_out_of_distribution.tolist() == [False] * 5 + [True]


@pytest.mark.parametrize("time_index", [0, 1, 50, 99])
@pytest.mark.parametrize("outlier", [-9999, 1e300, 123456, 15])
def test_single_outlier_robustness(time_index, outlier):
    values = sample_noise()
    clean_fleet = make_fleet(*values)
    values[3, time_index, 0] = outlier
    corrupted_fleet = make_fleet(*values)
    readings = fit_scaler(corrupted_fleet).apply(corrupted_fleet)
    assert np.argwhere(readings.is_imputed).tolist() == [[300 + time_index, 0]]
    assert not readings.is_out_of_range.any()
    assert (np.abs(readings.values - fit_scaler(clean_fleet).apply(clean_fleet).values) > 0.35).sum() <= 1


def test_stale_threshold_with_counters():
    sampling = screening.SamplingStats(1.0, np.full(3, 2), True, np.ones(3), np.zeros(0))
    fleet = make_fleet(np.array([[1, 1, NAN, 1, 1, 2], [1, 1, 1, 1, 1, 1], [1, NAN, NAN, NAN, 1, 1]]).T)
    is_stale = screening.find_stale_readings(sampling, fleet, fleet.sensor_names, np.array([False, True, True]))
    assert np.argwhere(is_stale).tolist() == [[3, 0], [3, 2], [4, 0]]


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        ([0] * 10 + [7, 3] * 45, True),
        ([0] * 8 + [7, 3] * 46, False),
        ([*range(1, 52), *range(1, 51)], False),
        ([*range(1, 52), *range(1, 52)], True),  # one reset per 100 increases
        ([0] + [1] * 99, True),
        ([0] * 50 + [0.5] * 50, False),
        ([3] * 100, False),
    ],
)
def test_counter_classification(column, expected):
    assert screening.is_counter(make_fleet(column), np.array(column, float), CONFIG) == expected


@pytest.mark.parametrize("keep_out_of_range", [False, True])
def test_counter_jump_is_valid(keep_out_of_range):
    values = sample_noise()
    values[..., 1] = 0
    values[0, 80:, 1] = 8
    scaler = fit_scaler(make_fleet(*values), keep_out_of_range=keep_out_of_range)
    values[0, 20:, 1], values[1, -1, 1] = 64968, 16
    readings = scaler.apply(make_fleet(*values))
    assert not readings.is_imputed.any()
    assert readings.values[[20, 199], 1].min() > readings.values[:20, 1].max() + 5


def test_detector_keeps_zero_counter():
    fleet = make_fleet(*(sample_noise() * [1, 0]))
    assert fit_scaler(fleet).names == ("x0",)
    assert fit_scaler(fleet, keep_out_of_range=True).is_counter.tolist() == [False, True]


def test_quantized_sensor_not_stale():
    regime_index = np.random.default_rng(1).integers(2, size=(10, 100, 1))
    values = np.where(regime_index, sample_noise() + 50, np.dstack([sample_noise()[..., 0], np.full((10, 100), 21.6)]))
    scaler = fit_scaler(make_fleet(*values, settings=regime_index.reshape(-1, 1).astype(float)))
    single_regime = make_fleet(values[regime_index[..., 0] == 0], settings=np.zeros((np.sum(regime_index == 0), 1)))
    assert not scaler.apply(single_regime).is_stale.any()


def test_nominal_scaling_preserves_degradation():
    fleet = make_fleet(*(sample_noise() + np.maximum(np.arange(100) - 30, 0)[:, None] ** 2))
    nominal_mask = fleet.cycles <= 30
    values = fit_scaler(fleet, keep_out_of_range=True, nominal_mask=nominal_mask).apply(fleet).values
    np.testing.assert_allclose(values[nominal_mask].std(axis=0), 1, rtol=1e-5)
    np.testing.assert_allclose(values[fleet.last_rows], 69**2, rtol=0.1)


def test_impute_last_valid():
    fleet = make_fleet([1, 2, 9], [3, 4])
    is_invalid = np.array([[False], [True], [False], [True], [False]])
    assert impute_last_valid(make_ranges(), fleet, fleet.sensors, is_invalid)[:, 0].tolist() == [1, 1, 5, 0, 4]


def test_read_only_numpy_jax_parity():
    values = sample_noise(sensor_count=4) + np.linspace(0, 10, 100)[:, None] + 50
    values[sample_noise(sensor_count=4, seed=1) > 2] = NAN
    values[sample_noise(sensor_count=4, seed=2) > 2] = -999.9
    fleet = make_fleet(*values.astype(np.float32), settings=np.tile([0.0, 1.0], 500)[:, None])
    for array in (fleet.sensors, fleet.settings, fleet.cycles):
        array.flags.writeable = False
    device_arrays = {name: jnp.asarray(getattr(fleet, name)) for name in ("sensors", "settings", "cycles")}

    def run_pipeline(fleet, convert):
        scaler = fit_scaler(fleet)
        readings = scaler.apply(fleet)
        names = ("values", "is_imputed", "regime_index", "continuous_settings")
        readings = dataclasses.replace(readings, **{name: convert(getattr(readings, name)) for name in names})
        indicators = fit_health_projection(readings, convert(scaler.noise_std)).apply(readings)
        return np.asarray(readings.values), indicators.fleet.sensors, indicators.precision

    expected = run_pipeline(fleet, np.asarray)
    chex.assert_shape(expected[1:], (1000, 1))
    actual = run_pipeline(dataclasses.replace(fleet, **device_arrays), jnp.asarray)
    chex.assert_trees_all_close(actual, expected, atol=1e-4)


def test_unit_hashes_with_shared_prefix():
    def sample_crack_growth(seed):
        increments = np.random.default_rng(seed).uniform(0, 1, (14, 30)) * (np.arange(30) > 5)
        return make_fleet(*np.cumsum(increments, axis=1))

    scaler = fit_scaler(sample_crack_growth(0))
    assert scaler.sampling.find_training_units(sample_crack_growth(0), scaler.names).all()
    assert not scaler.sampling.find_training_units(sample_crack_growth(1), scaler.names).any()


def test_relevance_is_signal_to_noise_fraction():
    trends = np.outer(np.linspace(0, 1, 200), [30, 10, 0])
    values = trends + np.random.default_rng(0).standard_normal((20, 200, 3))
    actual = fit_scaler(make_fleet(*values)).sampling.sensor_relevance
    np.testing.assert_allclose(actual, [0.9, 0.1, 0], atol=0.01)
