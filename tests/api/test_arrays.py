import chex
import numpy as np
import pytest
from support import compute_rul

import cmapss_jax


@pytest.fixture(scope="module")
def table(engines):
    return engines[engines["unit"] <= 10]


def test_windows_split_by_unit(table):
    dataset = cmapss_jax.arrays(table, window=4, fold=1, run_to_failure=True)
    training, validation = dataset.training, dataset.validation
    chex.assert_shape(training.windows, (len(table) - len(validation.labels), 4, len(dataset.sensors)))
    assert len(set(validation.units)) == 2 and not set(validation.units) & set(training.units)
    assert set(validation.folds) == {1} and set(training.folds) == {0, 2, 3, 4} and dataset.test is None

    training_table = table[table["unit"].isin(training.units.astype(int))]
    np.testing.assert_array_equal(training.labels, compute_rul(training_table).clip(upper=125))
    z_scores = (training_table["T50"] - training_table["T50"].mean()) / training_table["T50"].std()
    windows = training.windows[:, :, dataset.sensors.index("T50")]
    np.testing.assert_allclose(windows[:, -1], z_scores, atol=0.02)
    np.testing.assert_array_equal(windows[2], windows[[0, 0, 1, 2], -1])


def test_censored_unit_labels(table):
    censored = table[(table["unit"] != 1) | (table["cycle"] <= 100)]
    censored = censored.assign(failed=(censored["unit"] != 1) & (compute_rul(censored) == 0))
    training = cmapss_jax.arrays(censored, rul_cap=60, fold=None).training
    assert training.labels[training.units.astype(int) == 1].tolist() == [60] * 40


def test_window_predictions_evaluated(cmapss_directory):
    examples = cmapss_jax.arrays("FD001", window=2).test
    metrics = cmapss_jax.evaluate(predictions=examples.predictions(examples.labels), data="FD001")
    assert metrics.query("scope == 'last_cycle_capped_125' and metric == 'rmse'")["value"].tolist() == [0]
