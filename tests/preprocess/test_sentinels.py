import dataclasses

import numpy as np
import pytest
from support import make_fleet

from cmapss_jax.preprocess.config import PreprocessConfig
from cmapss_jax.preprocess.scaling import fit_scaler
from cmapss_jax.preprocess.sentinels import count_sentinels, fit_sentinels, mask_sentinels

CONFIG = PreprocessConfig()
UNIT_COUNT, ROW_COUNT = SHAPE = 12, 100


def sample_measurements(seed=0):
    """Returns [UNIT_COUNT, ROW_COUNT, 3]: a degrading sensor, one with three distant regimes, and a constant."""
    rng = np.random.default_rng(seed)
    noise = rng.standard_normal((2, *SHAPE))
    degrading = 2 + np.linspace(0, 3, ROW_COUNT) + 0.1 * noise[0]
    multimodal = rng.choice([130, 300, 550], SHAPE) + noise[1]
    return np.stack([degrading, multimodal, np.full(SHAPE, 518.67)], axis=2).round(2)


def find_masked_cells(values, training_values=None):
    """Returns the mask of sentinel cells after fitting on `training_values`, which defaults to `values`."""
    sentinels = fit_sentinels(make_fleet(*(values if training_values is None else training_values)), CONFIG)
    sensors = mask_sentinels(sentinels, make_fleet(*values)).sensors.reshape(values.shape)
    np.testing.assert_array_equal(sensors[~np.isnan(sensors)], values[~np.isnan(sensors)])
    return np.isnan(sensors)


@pytest.mark.parametrize("value", [-999, 0, -1, 65535, -9999.9, float(np.float32(-9999.9)), 9.96921e36])
@pytest.mark.parametrize("is_in_training", [True, False])
def test_conventional_sentinels(value, is_in_training):
    expected = np.random.default_rng(1).random((*SHAPE, 2)) < 0.1
    expected[:, ::3] = False  # at most two consecutive rows
    values = np.where(expected, value, sample_measurements()[..., :2])
    training_values = None if is_in_training else sample_measurements(2)[..., :2]
    np.testing.assert_array_equal(find_masked_cells(values, training_values), expected)


@pytest.mark.parametrize(
    ("value", "dropout_length", "expected_count"),
    [(0, 0, 2), (0, 6, 6), (99.9, 0, 2), (65535, 4, 4), (50, 0, 0), (50, 6, 6), (-999, 0, 20), (-32768, 0, 20)],
)
def test_lasting_value_outlasts_dropouts(value, dropout_length, expected_count):
    training_values, values = sample_measurements(), sample_measurements(1)
    training_values[:3, 10 : 10 + dropout_length, 0] = value
    values[0, 80:, 0] = value
    assert np.flatnonzero(find_masked_cells(values, training_values)[0, :, 0]).tolist() == [
        *range(80, 80 + expected_count)
    ]


def test_gap_does_not_end_run():
    values = sample_measurements(1)
    values[0, 80::2, 0], values[0, 81::2, 0] = 0, np.nan
    assert find_masked_cells(values, sample_measurements())[0, 80::2, 0].tolist() == [True] * 2 + [False] * 8


@pytest.mark.parametrize(("value", "is_masked"), [(0, False), (50, False), (99.9, False), (32767, False), (-999, True)])
def test_value_before_failure(value, is_masked):
    values = sample_measurements()
    values[:6, 92::2, 0], values[:6, 97:, 0] = value, value
    np.testing.assert_array_equal(find_masked_cells(values), (values == value) & is_masked)


@pytest.mark.parametrize("value", [0, 9999, -999])
def test_dead_sensor_excluded_from_statistics(value):
    values = sample_measurements()
    values[:3, 30:, 0] = value
    expected = np.nanmean(np.where(values == value, np.nan, values)[..., 0])
    assert fit_scaler(make_fleet(*values)).mean[0, 0] == pytest.approx(expected)


def test_custom_sentinel_counts():
    values = sample_measurements()
    values[:3, 10:15, 0], values[5, 7, 1] = -4321.5, -4321.5
    fleet = make_fleet(*values)
    assert count_sentinels(fit_sentinels(fleet, CONFIG), fleet) == {"x0": {-4321.5: 15}, "x1": {-4321.5: 1}}


@pytest.mark.parametrize(("run_count", "expected_count"), [(2, 0), (3, 3)])
def test_min_sentinel_run_count(run_count, expected_count):
    values = sample_measurements()
    values[:run_count, 10:15, 0] = -4321.5
    assert find_masked_cells(values)[:, 10].sum() == expected_count


def test_in_range_value_is_valid():
    zero_crossing = (np.linspace(-5, 5, ROW_COUNT) + np.zeros((UNIT_COUNT, 1))).round() / 10 + 0.0
    quantized = np.random.default_rng(0).choice([997, 998, 999, 1000, 1001], SHAPE)
    assert not find_masked_cells(np.stack([zero_crossing, quantized], axis=2)).any()


def test_valid_state_values():
    rng = np.random.default_rng(0)
    cumulative_count = np.cumsum((rng.random(SHAPE) < 0.01) * rng.choice([8, 255, 5000], SHAPE), axis=1)
    wear = np.where(np.arange(ROW_COUNT) < 3, 0, 5 + rng.random(SHAPE))
    rare_flag, common_flag = rng.random(SHAPE) < 0.05, rng.random(SHAPE) < 0.95
    flags = [rare_flag, common_flag, 255 * rare_flag, -1 * rare_flag]
    switches = [4.5 * rare_flag, 4.5 * common_flag, rng.normal(4.5, 0.02, SHAPE) * (rng.random(SHAPE) < 0.6)]
    columns = [*flags, rng.poisson(0.1, SHAPE), rng.poisson(4, SHAPE), cumulative_count, wear, *switches]
    values = np.stack(columns, axis=2).astype(float)
    assert not find_masked_cells(values).any()
    values[3, 50:, 6] = 64968
    values[4, 50, 4:7] = -999
    assert np.argwhere(find_masked_cells(values)).tolist() == [[4, 50, 4], [4, 50, 5], [4, 50, 6]]


def test_dropout_masks_entire_row():
    values = np.concatenate([sample_measurements(), np.ones((*SHAPE, 1))], axis=2)
    values[:5, 10:15] = 0
    np.testing.assert_array_equal(find_masked_cells(values), values == 0)


def test_setting_sentinels_exclude_zero():
    settings = np.random.default_rng(0).choice([0, 20.1, 20.2], (UNIT_COUNT * ROW_COUNT, 1))
    settings[::50] = -999
    fleet = make_fleet(*sample_measurements(), settings=settings)
    assert count_sentinels(fit_sentinels(fleet, CONFIG), fleet) == {"setting0": {-999: 24}}


def test_clean_fleet_not_copied():
    fleet = make_fleet(*sample_measurements())
    assert mask_sentinels(fit_sentinels(fleet, CONFIG), fleet) is fleet


def test_columns_matched_by_name():
    fleet = make_fleet(*sample_measurements())
    renamed = dataclasses.replace(fleet, sensors=np.zeros((UNIT_COUNT * ROW_COUNT, 2)), sensor_names=("new", "x1"))
    assert count_sentinels(fit_sentinels(fleet, CONFIG), renamed) == {"x1": {0: 2 * UNIT_COUNT}}
