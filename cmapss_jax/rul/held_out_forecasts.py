"""Out-of-fold forecasts along whole training lives, which a run stores to fit replacement policies at inference."""

import dataclasses

import numpy as np

from cmapss_jax.data.fleet import Fleet
from cmapss_jax.rul.forecast import NORMAL_SCORES, Forecast
from cmapss_jax.rul.lifetimes import has_fixed_length_records
from cmapss_jax.survival.lives import Lives, make_lives

MAX_ROW_COUNT = 40_000
_MIN_LIFE_COUNT = 125  # records are decimated until this many of them fit within the row limit
_STORED_SCORES = NORMAL_SCORES[::2]
_MAX_CODE = np.iinfo(np.uint8).max


@dataclasses.dataclass(frozen=True, eq=False)
class HeldOutForecasts:
    """Forecasts at consecutive rows of `lives`, each from a model that was fitted without that life."""

    lives: Lives
    row_counts: np.ndarray  # [life_count]
    ages: np.ndarray  # [row_count]
    quantile_codes: np.ndarray  # [len(_STORED_SCORES), row_count] indices into `code_values`
    code_values: np.ndarray  # [_MAX_CODE + 1] RULs, linear near 0 and then geometric

    def decode_forecast(self, time_resolution: float) -> Forecast:
        """Returns the forecast at every row."""
        interpolation = [np.interp(NORMAL_SCORES, _STORED_SCORES, basis) for basis in np.eye(len(_STORED_SCORES))]
        return Forecast(self.code_values[self.quantile_codes.T] @ np.array(interpolation, np.float32), time_resolution)


@dataclasses.dataclass(frozen=True)
class LifeSample:
    """A sample of a fleet's lives, with the rows at which to forecast them."""

    fleet: Fleet
    lives: Lives
    row_indices: np.ndarray

    @property
    def ages(self) -> np.ndarray:
        """The age at each of `row_indices`."""
        return self.fleet.cycles[self.row_indices]

    def encode_forecast(self, forecast: Forecast) -> HeldOutForecasts:
        """Stores the out-of-fold `forecast` at `row_indices`, in one byte for each quantile."""
        step = self.fleet.cycle_step
        log_quantiles = np.log1p(forecast.quantiles[:, ::2].T / np.float32(step))
        log_step = max(float(log_quantiles.max()), 1) / _MAX_CODE
        row_counts = np.unique(self.fleet.unit_index[self.row_indices], return_counts=True)[1]
        code_values = np.float32(step * np.expm1(log_step * np.arange(_MAX_CODE + 1)))
        codes = np.round(log_quantiles / log_step).astype(np.uint8, order="C")
        return HeldOutForecasts(self.lives, row_counts, self.ages, codes, code_values)


def sample_lives(fleet: Fleet, max_row_count: int = MAX_ROW_COUNT) -> LifeSample:
    """Samples whole lives with about `max_row_count` rows at most. The smaller event stratum gets up to half."""
    is_kept_row = fleet.time_index % np.ceil(_MIN_LIFE_COUNT * fleet.lengths.mean() / max_row_count) == 0
    row_counts = np.bincount(fleet.unit_index, is_kept_row)
    weights, quota = np.zeros(len(row_counts)), max_row_count / 2
    strata = np.flatnonzero(fleet.event_observed), np.flatnonzero(~fleet.event_observed)
    for stratum in sorted(strata, key=lambda indices: row_counts[indices].sum()):
        sample_count = int(np.ceil(len(stratum) * min(quota / max(row_counts[stratum].sum(), 1), 1)))
        sampled_indices = np.random.default_rng(0).permutation(stratum)[:sample_count]
        weights[sampled_indices] = len(stratum) / max(sample_count, 1)
        quota = max(max_row_count - row_counts[sampled_indices].sum(), quota)
    lives = dataclasses.replace(make_training_lives(fleet), weights=weights)
    row_indices = np.flatnonzero(is_kept_row & (weights[fleet.unit_index] > 0))
    return LifeSample(fleet, lives.select_lives(weights > 0), row_indices)


def make_training_lives(fleet: Fleet) -> Lives:
    """Returns the lives of `fleet`, with an entry age of 0 where a late first row does not imply left truncation.

    That holds for the earliest entry, before which no life is known to have ended, and for records of a fixed length,
    whose units were observed from new and had their early rows dropped.
    """
    lives = make_lives(fleet)
    is_truncated = (lives.entry_ages > lives.entry_ages.min()) & (not has_fixed_length_records(fleet))
    return dataclasses.replace(lives, entry_ages=lives.entry_ages * is_truncated)
