import numpy as np
import pytest

from cmapss_jax.metrics.aggregation import (
    PerUnitMetric,
    aggregate_samples,
    bootstrap_metrics,
    compute_percentile_interval,
)


def test_reductions_match_numpy():
    values, weights, multiplicities = np.array([4.0, 1, 9, 16]), np.array([1.0, 1, 0, 1]), np.array([[1, 2, 5, 1]])
    sample = [4, 1, 1, 16]
    expected = {"mean": np.mean(sample), "root_mean": np.sqrt(np.mean(sample)), "sum": 22, "median": np.median(sample)}
    for reduction, value in expected.items():
        assert aggregate_samples(PerUnitMetric(reduction, values, weights), multiplicities)[0] == value


def test_bootstrap_matches_normal_theory():
    errors = np.random.default_rng(0).normal(0, 10, 100)
    (replicates,) = bootstrap_metrics([[PerUnitMetric("root_mean", errors**2, np.ones(100))]])
    lower, upper = compute_percentile_interval(replicates)
    assert upper - lower == pytest.approx(2 * 1.96 * errors.std() / np.sqrt(200), rel=0.2)


def test_paired_bootstrap_coverage():
    rng, is_covered, widths = np.random.default_rng(0), [], []
    for _ in range(100):
        unit_effects = rng.normal(0, 10, 20)  # much larger than the other noise, and canceled by pairing
        replicates = []
        for seed in range(2):
            values = unit_effects + rng.normal(0, 1, 20) + rng.normal(0, 1, (8, 1))
            replicates.append(bootstrap_metrics([[PerUnitMetric("mean", row, np.ones(20)) for row in values]], seed)[0])
        lower, upper = np.quantile(replicates[0] - replicates[1], [0.025, 0.975])
        is_covered.append(lower < 0 < upper)
        widths.append(upper - lower)
    assert np.mean(is_covered) >= 0.88 and np.mean(widths) < 3
