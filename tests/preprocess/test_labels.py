import numpy as np
from support import make_fleet

from cmapss_jax.preprocess import labels


def test_rul_labels_with_censoring():
    fleet = make_fleet([0] * 4, [0] * 2, [0] * 4, life_left=[0, 5, np.nan])
    np.testing.assert_equal(labels.compute_linear_rul(fleet), [3, 2, 1, 0, 6, 5] + [np.nan] * 4)


def test_stratified_folds():
    fleet = make_fleet(*([0] * length for length in (5, 1, 3, 2, 9, 8)), life_left=[0, 0, 0, 0, np.nan, np.nan])
    assert labels.assign_stratified_group_folds(fleet, 2).tolist() == [1, 0, 0, 1, 1, 0]


def test_time_scale():
    assert [labels.compute_time_scale(life) for life in (30, 160, 280, 340, 5130)] == [0.15, 1, 1, 1.5, 26]
