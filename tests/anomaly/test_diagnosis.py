"""Fault-mode clustering and sensor attribution, against hand-computed values."""

import numpy as np

from cmapss_jax.anomaly.diagnosis import AttributionConfig, fit_fault_modes


def test_single_linkage_modes():
    angles = np.linspace(0, 1.2, 50)
    arc = np.c_[np.cos(angles), np.sin(angles)]
    assert len(fit_fault_modes(arc, "ab", AttributionConfig()).labels) == 1
    modes = fit_fault_modes(np.r_[arc, -arc[:10]], "ab", AttributionConfig())
    labels = modes.classify(np.array([[-3, 0], [1, 1], [0, -1]]))
    assert labels.tolist() == ["B: a down", "A: a up; b up", "unclassified"]


def test_attribution_labels():
    assert AttributionConfig().format_contributions(np.array([[0.1, -2, 1]]), "xyz").tolist() == ["y down; z up"]
