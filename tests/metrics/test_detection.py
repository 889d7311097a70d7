import numpy as np

from cmapss_jax.metrics import detection


def test_alarm_summary():
    rul, first_row_indices = np.array([200, 60, 0] * 4 + [200, 150]), np.arange(0, 13, 3)
    scores = np.array([9, 9, 9, 1, 5, 9, 2, 2, 9, 0, 0, 0, 0, 0])
    expected = {"lead": 0, "false_alarm_rate": 0.2, "false_alarms": 1, "misses": 1, "undecided": 1}
    targets = detection.make_detection_targets(rul, first_row_indices, np.ones(5, bool), 125)
    assert detection.summarize_alarms(scores > 4, targets) == expected | {"caught": 2, "units_at_risk": 5}
    assert detection.compute_threshold_at_rate(scores, targets, rate=0.2) == 2
    assert detection.summarize_alarms(scores > 1.5, targets)["lead"] == 30


def test_false_alarm_risk_set():
    # Failed and at risk; failed too young to be at risk; censored and at risk; censored too soon to be at risk.
    residual_times, event_observed = np.array([200, 0, 100, 0, 200, 0, 100, 0]), np.array([True, True, False, False])
    targets = detection.make_detection_targets(residual_times, np.arange(0, 8, 2), event_observed, 125)
    summary = detection.summarize_alarms(np.array([0, 1, 1, 1, 1, 1, 1, 1], bool), targets)
    assert (summary["units_at_risk"], summary["false_alarm_rate"], summary["lead"]) == (2, 0.5, 50)


def test_ranking_excludes_early_cycles():
    scores, rul, cycles = np.array([9.0, 1, 3, 2, 4]), np.array([99, 60, 31, 30, 0]), np.arange(29, 34)
    assert detection.compute_ranking_metrics(scores, rul, cycles)["auroc"] == 0.75
