import numpy as np
import pandas as pd
import pytest
from support import read_saved_input

import cmapss_jax


@pytest.mark.parametrize("convert", [list, lambda values: pd.Series(values, [3, 0, 2, 1])], ids=["list", "series"])
def test_array_like_inputs(convert):
    times, events, risks = convert([3, 1, 2, 5]), convert([1.0, 1.0, 0.0, 1.0]), convert([0.1, 0.9, 0.5, 0.2])
    assert cmapss_jax.kaplan_meier_estimator(times, events).survival.tolist() == [0.75, 0.75, 0.375, 0]
    labels, weights = cmapss_jax.compute_ipcw_labels(times, events, 4)
    assert weights.tolist() == pytest.approx([1.5, 1, 0, 1.5])
    expected_brier = (1.5 * 0.9**2 + 0.1**2 + 1.5 * 0.2**2) / 4
    assert cmapss_jax.compute_brier_score(risks, labels, weights) == pytest.approx(expected_brier)
    assert cmapss_jax.compute_concordance_index(risks, times, events, 4) == pytest.approx(3 / (3 + 1.5**2))


def test_hazard_matches_survival(load_saved_run):
    run, table = load_saved_run("wear"), read_saved_input()
    table = table[table["cycle"] <= 100]
    survival = cmapss_jax.survival_curves(run, table, [120, 140])
    hazard = cmapss_jax.predict_hazard(run, table, [120], interval=20)[120]
    assert hazard.max() > 1e-3
    np.testing.assert_allclose(survival[120] * (1 - 20 * hazard), survival[140])
