"""The scoring rule for censored RUL that calibration minimizes."""

import numpy as np

from cmapss_jax.metrics.survival import compute_brier_score
from cmapss_jax.rul.forecast import Forecast, apply_continuity_correction, interpolate_columns
from cmapss_jax.survival.kaplan_meier import compute_ipcw_labels
from cmapss_jax.survival.targets import SurvivalTargets

_HORIZON_LEVELS = (0.05, 0.15, 0.3, 0.5, 0.7, 0.85)  # quantile levels of the uncensored RULs
_SHORT_HORIZONS = np.array([1, 2, 4])  # in time steps
_LOG_BIN_WIDTH = 0.05
_LIKELIHOOD_FLOOR = 3e-4  # without censoring; it bounds the influence of an outlier unit
_BRIER_FLOOR = 1.0  # in rows; it keeps the ratio of two nearly perfect scores near 1
_EFFECTIVE_ROWS_PER_UNIT = 3  # rows of a unit are correlated


class CensoredScoringRule:
    """A scoring rule for censored RUL: the IPCW Brier score for the bulk, a binned likelihood for the tails.

    It scores a CDF at `times` [row_count, horizon_count + 2]: `horizons`, which start at one time step, then the
    lower and upper edge of the target's bin, or of its interval if it is interval-censored.
    """

    def __init__(self, targets: SurvivalTargets, time_resolution: float, time_step: float) -> None:
        self.targets = targets
        self.failure_count = targets.failure_count
        residual_times, event_observed = targets.residual_times, targets.event_observed
        failure_times, failure_weights = residual_times[event_observed], targets.weights[event_observed]
        horizons = np.quantile(failure_times, _HORIZON_LEVELS, weights=failure_weights, method="inverted_cdf")
        horizons = np.union1d(horizons, [time for time in time_step * _SHORT_HORIZONS if time < horizons[1]])
        self.horizons = apply_continuity_correction(horizons, time_resolution)
        ipcw_labels = [compute_ipcw_labels(residual_times, event_observed, time, targets.weights) for time in horizons]
        self.labels, self._ipcw_weights = map(np.transpose, zip(*ipcw_labels))

        log_offset = 0.25 * np.average(failure_times, weights=failure_weights) or 1.0
        lower_edges, upper_edges = _find_bin_edges(residual_times, log_offset, time_resolution)
        is_interval = targets.is_interval_censored
        lower_edges = np.where(is_interval, targets.lower_times, lower_edges)
        upper_edges = np.where(is_interval, targets.upper_times, upper_edges)
        self._fails_in_first_bin = event_observed & (lower_edges < 0)
        self._likelihood_floor = _LIKELIHOOD_FLOOR * np.average(event_observed, weights=targets.weights)
        censoring_times = apply_continuity_correction(residual_times, time_resolution)
        lower_edges = np.where(event_observed, np.maximum(lower_edges, 0), censoring_times)
        self.times = np.c_[np.tile(self.horizons, (len(residual_times), 1)), lower_edges, upper_edges]

    def evaluate_cdf(self, forecast: Forecast) -> np.ndarray:
        """Returns the CDF of `forecast` at `times`."""
        return np.transpose([forecast.cdf(times) for times in self.times.T])

    def interpolate_cdf(self, cdf: np.ndarray, grid: np.ndarray) -> np.ndarray:
        """Interpolates `cdf` [row_count, len(grid)] at `times`."""
        return interpolate_columns(cdf, grid, self.times)

    def compute_brier_ratio(self, cdf: np.ndarray, reference_cdf: np.ndarray) -> float:
        """Computes the ratio of two Brier scores, averaged over `horizons`, so that a short horizon counts equally."""
        scores = [
            (self._ipcw_weights * (values[:, :-2] - self.labels) ** 2).sum(axis=0) for values in (cdf, reference_cdf)
        ]
        return float(np.mean((scores[0] + _BRIER_FLOOR) / (scores[1] + _BRIER_FLOOR)))

    def compute_effective_weights(self) -> np.ndarray:
        """Returns IPCW weights [row_count, horizon_count], under which the rarer label counts once per failed unit."""
        label_totals = [(self._ipcw_weights * is_label).sum(axis=0) for is_label in (self.labels, ~self.labels)]
        rarer_totals = np.maximum(np.min(label_totals, axis=0), self.failure_count * self.targets.weights.min())
        return self._ipcw_weights * self.failure_count / rarer_totals

    def compute_loss(self, cdf: np.ndarray) -> float:
        """Computes the loss of the CDF at `times`, on the scale of the whole fleet's negative log likelihood."""
        event_observed, weights = self.targets.event_observed, self.targets.weights
        likelihoods = np.where(event_observed, cdf[:, -1], 1) - np.where(self._fails_in_first_bin, 0, cdf[:, -2])
        nll = -weights @ np.log(np.maximum(likelihoods, 0) + self._likelihood_floor) / weights[event_observed].sum()
        log_brier = np.log(compute_brier_score(cdf[:, :-2], self.labels, self._ipcw_weights) + 1e-9)
        return float(_EFFECTIVE_ROWS_PER_UNIT * self.failure_count * (log_brier / 2 + nll) / 2)


def _find_bin_edges(times: np.ndarray, log_offset: float, time_resolution: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns the edges of each time's bin. Bins are fixed: centering them on `times` would reward overconfidence."""
    log_edges = np.arange(0, np.log1p(times.max() / log_offset) + 2 * _LOG_BIN_WIDTH, _LOG_BIN_WIDTH)
    edges = np.r_[-1, np.unique(apply_continuity_correction(log_offset * np.expm1(log_edges), time_resolution))]
    upper_indices = np.minimum(np.searchsorted(edges, times), len(edges) - 1)
    return edges[upper_indices - 1], edges[upper_indices]
