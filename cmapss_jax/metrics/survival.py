"""Metrics for right-censored data. `labels` and `weights` are those of `survival.kaplan_meier.compute_ipcw_labels`."""

import itertools

import numpy as np

from cmapss_jax.survival.kaplan_meier import estimate_censoring_survival

RELIABILITY_EDGES = (0, 0.01, 0.05, 0.2, 0.5, 0.8, 1)


def compute_brier_score(probabilities: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> float:
    """Computes the IPCW Brier score (Graf et al. 1999): the weighted mean squared error of failure probabilities.

    Args:
        probabilities: Predicted probabilities of failure within a horizon, shape [row_count].
        labels, weights: The result of `compute_ipcw_labels` for that horizon.

    Returns:
        The score, normalized by the sum of `weights`.
    """
    probabilities, labels, weights = (np.asarray(values, float) for values in (probabilities, labels, weights))
    return float(np.sum(weights * (probabilities - labels) ** 2) / np.sum(weights))


def compute_expected_observed_ratio(probabilities: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> float:
    """Computes the ratio of expected to observed failures (calibration in the large), or NaN with no failure."""
    observed_count = np.sum(weights * labels)
    return float(np.sum(weights * probabilities) / observed_count) if observed_count else float("nan")


def compute_reliability_table(
    probabilities: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> dict[str, dict[str, float]]:
    """Computes the row count, mean probability and observed failure fraction of each non-empty probability bin."""
    bin_indices = np.digitize(probabilities, RELIABILITY_EDGES[1:-1])
    table = {}
    for bin_index, (lower, upper) in enumerate(itertools.pairwise(RELIABILITY_EDGES)):
        mask = (bin_indices == bin_index) & (weights > 0)
        if mask.any():
            table[f"{lower:g}-{upper:g}"] = {
                "rows": float(mask.sum()),
                "forecast": float(np.average(probabilities[mask], weights=weights[mask])),
                "observed": float(np.average(labels[mask], weights=weights[mask])),
            }
    return table


def compute_concordance_index(
    risks: np.ndarray, residual_times: np.ndarray, event_observed: np.ndarray, horizon: float
) -> float:
    """Computes the IPCW concordance index (Uno et al. 2011).

    Args:
        risks: Scores that are higher for an earlier failure, shape [row_count]. A tie counts half.
        residual_times: Time from each row to failure or censoring, shape [row_count].
        event_observed: True where `residual_times` ends in a failure, shape [row_count].
        horizon: Truncation time. A pair is comparable if its earlier row fails at or before it.

    Returns:
        The weighted fraction of comparable pairs in which the earlier failure has the higher risk, or NaN if none.
    """
    residual_times, event_observed = np.asarray(residual_times), np.asarray(event_observed, bool)
    # At a tied time, failures sort before censorings.
    time_ranks = 2 * np.unique(residual_times, return_inverse=True)[1] + ~event_observed
    order = np.argsort(time_ranks, kind="stable")
    risk_ranks = np.unique(risks, return_inverse=True)[1][order]
    case_indices = np.flatnonzero((event_observed & (residual_times <= horizon))[order])
    control_starts = np.searchsorted(time_ranks[order], time_ranks[order][case_indices], side="right")
    weights = estimate_censoring_survival(residual_times, event_observed, residual_times[order][case_indices]) ** -2.0
    pair_weight = np.sum(weights * (len(order) - control_starts))
    if not pair_weight:
        return float("nan")
    concordant_counts = _count_lower_ranks(risk_ranks, control_starts, risk_ranks[case_indices])
    return float(np.sum(weights * concordant_counts) / pair_weight)


def _count_lower_ranks(ranks: np.ndarray, start_indices: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Counts the entries of `ranks[start:]` below the threshold, for each start and threshold. A tie counts half.

    Each suffix is a union of blocks whose sizes are powers of two, and a sorted block is searched in log time.
    """
    suffix_lengths, stride = len(ranks) - start_indices, len(ranks) + 1
    counts = np.zeros(len(start_indices))
    for power in range(len(ranks).bit_length()):
        sorted_keys = np.sort((np.arange(len(ranks)) >> power) * stride + ranks[::-1])
        uses_block = (suffix_lengths >> power) % 2 == 1
        block_indices = (suffix_lengths[uses_block] >> power) - 1
        keys = block_indices * stride + thresholds[uses_block]
        midranks = (np.searchsorted(sorted_keys, keys) + np.searchsorted(sorted_keys, keys, side="right")) / 2
        counts[uses_block] += midranks - (block_indices << power)
    return counts
