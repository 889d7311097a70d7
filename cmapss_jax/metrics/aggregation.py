"""Per-unit metrics, their aggregation over units, and the bootstrap over units and training seeds."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

BOOTSTRAP_SAMPLE_COUNT = 1000
_SAMPLES_PER_BATCH = 100

type Reduction = Literal["mean", "root_mean", "sum", "median", "fold"]


class PerUnitMetric(NamedTuple):
    """One metric's value and weight for each unit. Rows of a unit are correlated, so the unit is the sample.

    Attributes:
        reduction: How units are combined. "fold" is a mean of a value that only a whole fold has, such as AUROC.
        values: Finite values, shape [unit_count].
        weights: Non-negative weights, shape [unit_count]. A unit of weight 0 is excluded.
    """

    reduction: Reduction
    values: np.ndarray
    weights: np.ndarray


def group_by_unit(
    reduction: Reduction, values: np.ndarray, unit_indices: np.ndarray, weights: np.ndarray | None = None
) -> PerUnitMetric:
    """Reduces per-row `values` to each unit's weighted mean and total weight. All arrays have shape [row_count]."""
    weights = np.ones(len(values)) if weights is None else weights
    total_weights = np.bincount(unit_indices, weights)
    means = np.bincount(unit_indices, weights * values) / np.where(total_weights > 0, total_weights, 1)
    return PerUnitMetric(reduction, means, total_weights)


def aggregate_metrics(metrics: Mapping[str, PerUnitMetric]) -> dict[str, float]:
    """Applies `aggregate_metric` to each entry of a per-unit table."""
    return {name: aggregate_metric(metric) for name, metric in metrics.items()}


def aggregate_metric(metric: PerUnitMetric) -> float:
    """Returns the metric over all units, or NaN if every weight is 0."""
    return float(aggregate_samples(metric, np.ones((1, len(metric.values))))[0])


def aggregate_samples(metric: PerUnitMetric, multiplicities: np.ndarray) -> np.ndarray:
    """Aggregates a metric in several resamples of the units.

    Args:
        metric: The per-unit values and weights.
        multiplicities: How often each sample holds each unit, shape [sample_count, unit_count].

    Returns:
        The metric in each sample, shape [sample_count]. It is NaN where the total weight is 0.
    """
    total_weights = multiplicities @ metric.weights
    if metric.reduction == "sum":
        return np.where(total_weights > 0, multiplicities @ (metric.values * metric.weights), np.nan)
    total_weights = np.where(total_weights > 0, total_weights, np.nan)
    if metric.reduction == "median":
        order = np.argsort(metric.values)
        cdf = np.cumsum((multiplicities * metric.weights)[:, order], axis=1) / total_weights[:, None]
        middle_values = metric.values[order][[(cdf >= 0.5).argmax(axis=1), (cdf > 0.5).argmax(axis=1)]]
        return np.where(np.isnan(total_weights), np.nan, middle_values.mean(axis=0))
    means = multiplicities @ (metric.values * metric.weights) / total_weights
    return np.sqrt(means) if metric.reduction == "root_mean" else means


def draw_bootstrap_multiplicities(unit_count: int) -> Iterator[np.ndarray]:
    """Yields the bootstrap samples of units in batches, each of shape [batch_size, unit_count].

    The samples depend on `unit_count` alone, which pairs all models that are scored on the same units.
    """
    rng = np.random.default_rng(0)
    for _ in range(BOOTSTRAP_SAMPLE_COUNT // _SAMPLES_PER_BATCH):
        yield rng.multinomial(unit_count, np.full(unit_count, 1 / unit_count), _SAMPLES_PER_BATCH)


def bootstrap_metrics(metrics: Sequence[Sequence[PerUnitMetric]], seed: int = 0) -> np.ndarray:
    """Bootstraps each metric's mean over training seeds, resampling both units and training seeds.

    Args:
        metrics: For each metric, its per-unit values for each training seed. All are of the same units.
        seed: Seed for resampling the training seeds. Give two models different ones, as their runs are independent.

    Returns:
        Bootstrap replicates, shape [metric_count, BOOTSTRAP_SAMPLE_COUNT]. Those of a "fold" metric are NaN.
    """
    batches: list[list[np.ndarray]] = [[] for _ in metrics]
    for multiplicities in draw_bootstrap_multiplicities(len(metrics[0][0].values)):
        for metric_batches, by_seed in zip(batches, metrics):
            metric_batches.append(np.stack([aggregate_samples(metric, multiplicities) for metric in by_seed], axis=1))

    replicates = np.full((len(metrics), BOOTSTRAP_SAMPLE_COUNT), np.nan)
    for index, (metric_batches, by_seed) in enumerate(zip(batches, metrics)):
        if by_seed[0].reduction != "fold":
            shape = BOOTSTRAP_SAMPLE_COUNT, len(by_seed)
            seed_indices = np.random.default_rng(seed).integers(len(by_seed), size=shape)
            replicates[index] = np.take_along_axis(np.concatenate(metric_batches), seed_indices, axis=1).mean(axis=1)
    return replicates


def compute_percentile_interval(replicates: np.ndarray) -> tuple[float, float]:
    """Returns the central 95% interval of the bootstrap `replicates` that are not NaN, or NaNs if there are none."""
    defined = replicates[~np.isnan(replicates)]
    low, high = np.quantile(defined, [0.025, 0.975]) if len(defined) else (np.nan, np.nan)
    return float(low), float(high)
