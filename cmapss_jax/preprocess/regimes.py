"""Operating regimes, and z-scores conditional on the operating settings.

Discrete settings are clustered into regimes, each with its own sensor means and standard deviations. The effect of
continuous settings is removed by ridge regression.
"""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from cmapss_jax.data.fleet import Fleet
from cmapss_jax.data.regression import make_polynomial_features, solve_ridge
from cmapss_jax.preprocess.config import PreprocessConfig
from cmapss_jax.preprocess.trends import compute_between_group_variance
from cmapss_jax.transforms import Array, get_namespace, standardize_values

_MAX_SELECTION_ROW_COUNT = 100_000  # for testing whether a setting affects a sensor
_MAX_REGRESSION_ROW_COUNT = 50_000
_BLOCK_ROW_COUNT = 16_384  # rows whose temporaries are in memory at once
_MAX_Z_SCORE = 1e30  # representable in float32


@dataclasses.dataclass(frozen=True)
class Regimes:
    """Operating settings of the training fleet, and the regimes that the discrete ones define.

    Attributes:
        names: Every setting in the training data.
        low: Lower end of each training range, shape [setting_count].
        high: Upper end, shape [setting_count].
        is_discrete: True for settings that define the regimes, shape [setting_count].
        is_continuous: True for settings that are regressed out, shape [setting_count].
        centers: Regime centers with each range scaled to [0, 1], shape [regime_count, discrete_count].
    """

    names: tuple[str, ...]
    low: np.ndarray
    high: np.ndarray
    is_discrete: np.ndarray
    is_continuous: np.ndarray
    centers: np.ndarray

    @property
    def required_names(self) -> tuple[str, ...]:
        """Settings that inference data must contain."""
        return tuple(itertools.compress(self.names, self.is_discrete | self.is_continuous))


@dataclasses.dataclass(frozen=True)
class RegimeAssignment:
    """Operating condition of each row, relative to the training regimes."""

    regime_index: np.ndarray  # [row_count] nearest regime
    continuous_settings: np.ndarray  # [row_count, continuous_count] with each training range scaled to [-1, 1]
    is_undetermined: np.ndarray  # [row_count] too many settings are missing
    is_unseen_regime: np.ndarray  # [row_count] the settings are outside the training ranges
    interpolated_indices: np.ndarray  # [interpolated_count] rows between regimes
    interpolation_weights: np.ndarray  # [interpolated_count, regime_count]


@dataclasses.dataclass(frozen=True)
class Standardizer:
    """Conditional mean and standard deviation of each selected sensor.

    Attributes:
        names: Selected sensors.
        mean: Shape [regime_count, sensor_count].
        std: Shape [regime_count, sensor_count].
        coefficients: Linear and then quadratic effects of the continuous settings, shape [term_count, sensor_count].
    """

    names: tuple[str, ...]
    mean: np.ndarray
    std: np.ndarray
    coefficients: np.ndarray


def fit_regimes(fleet: Fleet, config: PreprocessConfig, use_settings: bool = True) -> Regimes:
    """Selects the settings that affect a sensor or vary between units, and clusters the discrete ones."""
    is_available = ~np.isnan(fleet.settings).all(axis=0) & use_settings
    names = tuple(itertools.compress(fleet.setting_names, is_available))
    settings = fleet.settings[:, is_available]
    low, high = np.nanquantile(settings, [config.tail_fraction, 1 - config.tail_fraction], axis=0).reshape(2, -1)
    scaled = _scale_settings(settings, low, high)
    is_in_range = np.abs(scaled - 0.5) < 0.5 + config.regime_radius
    stride = -(-len(scaled) // _MAX_SELECTION_ROW_COUNT)
    sensors, unit_index = _winsorize_sensors(fleet.sensors[::stride], config), fleet.unit_index

    is_used, is_discrete = np.zeros((2, len(names)), bool)
    levels = np.zeros(scaled.shape, int)
    for index in range(len(names)):
        column, mask = scaled[:, index], is_in_range[:, index]
        sample = mask[::stride]
        is_used[index] = _is_relevant(column[::stride][sample], sensors[sample], unit_index[::stride][sample], config)
        if is_used[index]:
            levels[mask, index], is_discrete[index] = _cluster_levels(column[mask], config)

    mask = is_in_range[:, is_discrete].all(axis=1)
    centers = _fit_centers(scaled[mask][:, is_discrete], levels[mask][:, is_discrete], unit_index[mask], config)
    if centers is None:
        is_discrete, centers = np.zeros_like(is_discrete), np.zeros((1, 0))
    # A setting with a small marginal effect may have a large partial effect, so all or none are regressed out.
    is_continuous = (high > low) & ~is_discrete & (is_used & ~is_discrete).any()
    return Regimes(names, low, high, is_discrete, is_continuous, centers)


def assign_regimes(regimes: Regimes, fleet: Fleet, config: PreprocessConfig) -> RegimeAssignment:
    """Assigns each row to its nearest regime, and flags settings that are missing or outside the training ranges."""
    scaled = np.full((len(fleet.cycles), len(regimes.names)), np.nan, np.float32, order="F")
    for index, name in enumerate(regimes.names):
        if name in fleet.setting_names:
            column = np.asarray(fleet.settings)[:, fleet.setting_names.index(name)]
            scaled[:, index] = _scale_settings(column, regimes.low[index], regimes.high[index])

    # A setting with no effect in training still indicates an unseen regime when it is far outside its range.
    margins = [config.regime_radius, config.continuous_setting_margin]
    margin = np.select([regimes.is_discrete, regimes.is_continuous], margins, config.unused_setting_margin)
    is_unseen = (np.abs(scaled - 0.5) > (0.5 + margin).astype(np.float32)).any(axis=1)

    discrete = scaled[:, regimes.is_discrete]
    distances = _compute_chebyshev_distances(discrete, regimes.centers)
    match_counts = (distances <= config.regime_radius).sum(axis=0)
    # The observed settings of an incomplete row may still identify its regime.
    is_incomplete = np.isnan(discrete).any(axis=1)
    continuous = 2 * scaled[:, regimes.is_continuous] - 1
    is_undetermined = (is_incomplete & (match_counts != 1)) | np.isnan(continuous).any(axis=1)
    interpolated_indices = np.flatnonzero((match_counts == 0) & ~is_incomplete)
    weights = _compute_interpolation_weights(np.clip(discrete[interpolated_indices], 0, 1), regimes.centers)
    return RegimeAssignment(
        distances.argmin(axis=0), np.nan_to_num(continuous), is_undetermined, is_unseen, interpolated_indices, weights
    )


def has_fixed_regimes(fleet: Fleet, regime_index: np.ndarray) -> bool:
    """Tests whether there are several regimes and most units stay in one.

    Each regime then has its own units, so its variance and its sensors' response to degradation are confounded with
    those units' fault modes. Estimated per regime, they would put the same degradation on different scales.
    """
    switching_units = np.unique(fleet.unit_index[(fleet.time_index > 0) & ~fleet.is_repeated(regime_index)])
    return bool(np.ptp(regime_index) and 2 * len(switching_units) < len(fleet.units))


def get_regime_row_indices(assignment: RegimeAssignment, regime_count: int) -> list[np.ndarray]:
    """Returns each regime's row indices, excluding unseen, undetermined and interpolated rows."""
    is_assigned = ~assignment.is_unseen_regime & ~assignment.is_undetermined
    is_assigned[assignment.interpolated_indices] = False
    return [np.flatnonzero(is_assigned & (assignment.regime_index == index)) for index in range(regime_count)]


def _scale_settings(values: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Maps [low, high] to [0, 1]. A constant setting gets a range of 1% of its value."""
    width = np.where(high > low, high - low, 0.01 * np.abs(high) + 1e-9)
    return standardize_values(values, low, width).clip(-1e6, 1e6)


def _compute_chebyshev_distances(points: np.ndarray, centers: np.ndarray) -> np.ndarray:
    """Returns distances over the observed coordinates, shape [regime_count, row_count]."""
    xp = get_namespace(points)
    distances = xp.broadcast_to(np.float32(0), (len(centers), len(points)))
    for index, column in enumerate(points.T):
        distances = xp.fmax(distances, abs(column - centers[:, index, None].astype(np.float32)))
    return distances


def _compute_interpolation_weights(points: np.ndarray, centers: np.ndarray) -> np.ndarray:
    """Returns linear radial basis function weights, shape [row_count, regime_count]; piecewise linear in 1-D."""

    def evaluate_basis(queries: np.ndarray) -> np.ndarray:
        xp = get_namespace(queries)
        distances = xp.sqrt(((queries[:, None] - centers) ** 2).sum(axis=2) + 1e-30)  # differentiable at a center
        return xp.column_stack([distances, xp.ones(len(queries))])

    system = np.vstack([evaluate_basis(centers), np.r_[np.ones(len(centers)), 0]])
    return (evaluate_basis(points) @ np.linalg.pinv(system))[:, :-1]


def _winsorize_sensors(sensors: np.ndarray, config: PreprocessConfig) -> np.ndarray:
    """Returns winsorized, median-centered sensors, with 0 for missing values."""
    sensors = sensors[:, ~np.isnan(sensors).all(axis=0)]
    tail = (1 - config.inlier_fraction) / 2
    low, median, high = np.nanquantile(sensors, [tail, 0.5, 1 - tail], axis=0).reshape(3, -1)
    return np.nan_to_num(np.clip(sensors, low, high) - median)


def _is_relevant(setting: np.ndarray, sensors: np.ndarray, unit_index: np.ndarray, config: PreprocessConfig) -> bool:
    """Tests whether a setting explains a sensor (cubic fit) or varies between units, beyond sampling error."""
    if len(setting) < config.min_regime_row_count or np.ptp(setting) == 0:
        return False
    design = np.vander(setting, 4)
    residuals = sensors - design @ np.linalg.lstsq(design, sensors)[0]
    max_residual_fraction = 1 - config.min_setting_effect_fraction - 20 / len(setting)
    if (residuals.var(axis=0) < max_residual_fraction * sensors.var(axis=0)).any():
        return True
    min_fraction = config.min_between_unit_fraction + 2 * np.count_nonzero(np.bincount(unit_index)) / len(setting)
    return bool(compute_between_group_variance(setting, unit_index) > min_fraction * setting.var())


def _cluster_levels(setting: np.ndarray, config: PreprocessConfig) -> tuple[np.ndarray, bool]:
    """Returns each row's level by single-linkage clustering, and whether the setting is discrete."""
    sorted_values = np.sort(setting)
    level_starts = sorted_values[1:][np.diff(sorted_values) > config.level_gap_fraction]
    level_index = np.searchsorted(level_starts, setting, side="right")
    level_means = np.bincount(level_index, setting) / np.bincount(level_index)
    return level_index, bool(len(level_starts) and np.std(setting - level_means[level_index]) < config.max_level_std)


def _fit_centers(
    points: np.ndarray, levels: np.ndarray, unit_index: np.ndarray, config: PreprocessConfig
) -> np.ndarray | None:
    """Returns the centers of frequent level combinations, or None if they are too many or cover too few rows."""
    if not levels.size:
        return None
    combination_index = np.zeros(len(levels), int)
    for level_index in levels.T:
        combination_index = np.unique(combination_index * (level_index.max() + 1) + level_index, return_inverse=True)[1]
    row_counts = np.bincount(combination_index)
    centers, covered_count = [], 0
    for index in np.flatnonzero(row_counts >= max(config.min_regime_row_count, config.tail_fraction * len(points))):
        mask = combination_index == index
        if len(np.unique(unit_index[mask])) >= config.min_regime_unit_count:
            centers.append(points[mask].mean(axis=0))
            covered_count += row_counts[index]
    if len(centers) > config.max_regime_count or covered_count < config.min_regime_row_fraction * len(points):
        return None
    return np.array(centers)


def fit_standardizer(
    fleet: Fleet,
    names: Sequence[str],
    continuous_settings: np.ndarray,
    regime_row_indices: Sequence[np.ndarray],
    nominal_mask: np.ndarray,
    config: PreprocessConfig,
    pool_variances: bool = False,
) -> Standardizer:
    """Fits on each regime's inliers within `nominal_mask`, or on all its inliers if too few rows are nominal.

    With `pool_variances`, the regimes have their own means and share one standard deviation.
    """
    setting_count = continuous_settings.shape[1]
    quadratic_count = setting_count + setting_count * (setting_count + 1) // 2
    term_count = quadratic_count if quadratic_count <= config.max_term_count else setting_count
    nominal_indices = [
        indices[nominal_mask[indices]] if nominal_mask[indices].sum() >= config.min_regime_row_count else indices
        for indices in regime_row_indices
    ]
    columns = [fleet.get_sensor(name) for name in names]
    inlier_indices = [
        [indices[find_inliers(column[indices], config)] for indices in nominal_indices] for column in columns
    ]
    coefficients = np.zeros((term_count, len(names)))
    if setting_count:
        for index, (column, groups) in enumerate(zip(columns, inlier_indices)):
            coefficients[:, index] = _fit_coefficients(fleet, column, continuous_settings, groups, term_count, config)
    effects = _compute_setting_effects(continuous_settings, coefficients)

    mean, std = np.zeros((len(nominal_indices), len(names))), np.ones((len(nominal_indices), len(names)))
    for index, column in enumerate(columns):
        for regime_index, row_indices in enumerate(inlier_indices[index]):
            if not len(row_indices):
                continue
            corrected = column[row_indices] - effects[row_indices, index]
            mean[regime_index, index] = corrected.mean()
            is_constant = np.ptp(column[row_indices]) == 0 or np.ptp(corrected) == 0
            fallback_std = 0.01 * abs(mean[regime_index, index]) or 1.0
            std[regime_index, index] = fallback_std if is_constant else corrected.std()
    if pool_variances:
        std[:] = np.sqrt(np.average(std**2, axis=0, weights=[len(indices) for indices in nominal_indices]))
    return Standardizer(tuple(names), mean, std, coefficients)


def compute_z_scores(standardizer: Standardizer, fleet: Fleet, assignment: RegimeAssignment) -> np.ndarray:
    """Returns float32 z-scores, NaN where a reading or its regime is missing, shape [row_count, sensor_count]."""
    sensors = np.asarray(fleet.sensors)
    effects = _compute_setting_effects(assignment.continuous_settings, standardizer.coefficients)
    # Each row between regimes gets statistics of its own, after those of the regimes.
    interpolated = _interpolate_statistics(standardizer, assignment.interpolation_weights)
    mean, std = map(np.concatenate, zip((standardizer.mean, standardizer.std), interpolated))
    statistic_indices = assignment.regime_index.copy()
    statistic_indices[assignment.interpolated_indices] = np.arange(len(standardizer.mean), len(mean))
    # One contiguous block of one column at a time, so that the temporaries stay in cache.
    z_scores = np.empty((len(sensors), len(standardizer.names)), np.float32, order="F")
    for index, name in enumerate(standardizer.names):
        column = sensors[:, fleet.sensor_names.index(name)]
        if len(standardizer.coefficients):
            column = column - effects[:, index]
        statistics = mean[:, index].copy(), std[:, index].copy()  # `take` would copy a strided column for each block
        for start in range(0, len(column), _BLOCK_ROW_COUNT):
            block = slice(start, start + _BLOCK_ROW_COUNT)
            scores = standardize_values(column[block], *statistics, statistic_indices[block])
            scores.clip(-_MAX_Z_SCORE, _MAX_Z_SCORE, out=z_scores[block, index])
    z_scores[assignment.is_undetermined] = np.nan
    return z_scores


def standardize_raw_rows(standardizer: Standardizer, regimes: Regimes, rows: Array, config: PreprocessConfig) -> Array:
    """Computes the z-scores of `compute_z_scores` from an array, so that JAX can trace and differentiate them.

    `rows` has finite values, and the columns `standardizer.names` and then `regimes.required_names`.
    """
    xp, sensor_count = get_namespace(rows), len(standardizer.names)
    is_required = regimes.is_discrete | regimes.is_continuous
    scaled = _scale_settings(rows[:, sensor_count:], regimes.low[is_required], regimes.high[is_required])
    discrete, continuous = scaled[:, regimes.is_discrete[is_required]], scaled[:, regimes.is_continuous[is_required]]
    distances = _compute_chebyshev_distances(discrete, regimes.centers)
    weights = xp.where(
        (distances <= config.regime_radius).any(axis=0)[:, None],
        distances.argmin(axis=0)[:, None] == xp.arange(len(regimes.centers)),
        _compute_interpolation_weights(discrete.clip(0, 1), regimes.centers),
    )
    mean, std = _interpolate_statistics(standardizer, weights)
    linear, (first, second) = 2 * continuous - 1, np.triu_indices(continuous.shape[1])
    terms = xp.hstack([linear, linear[:, first] * linear[:, second]])[:, : len(standardizer.coefficients)]
    return standardize_values(rows[:, :sensor_count] - terms @ standardizer.coefficients, mean, std)


def _interpolate_statistics(standardizer: Standardizer, weights: Array) -> tuple[Array, Array]:
    """Returns the mean and standard deviation [row_count, sensor_count] for `weights` [row_count, regime_count]."""
    return weights @ standardizer.mean, get_namespace(weights).exp(weights @ np.log(standardizer.std))


def find_inliers(values: np.ndarray, config: PreprocessConfig) -> np.ndarray:
    """Marks the observed `values` within `inlier_range_multiplier` interquantile ranges of the central interval."""
    observed = values[~np.isnan(values)]
    if not len(observed):
        return np.zeros(len(values), bool)
    tail = (1 - config.inlier_fraction) / 2
    low, high = np.quantile(observed, [tail, 1 - tail])
    margin = config.inlier_range_multiplier * (high - low) or 0.01 * abs(high) or np.inf
    return (values >= low - margin) & (values <= high + margin)


def is_varying(column: np.ndarray, regime_row_indices: Sequence[np.ndarray], config: PreprocessConfig) -> bool:
    """Tests whether some regime has over two distinct inliers. For two values, see `screening.is_switch`."""
    regime_values = (column[row_indices] for row_indices in regime_row_indices)
    return any(len(np.unique(values[find_inliers(values, config)])) > 2 for values in regime_values)


def _make_design_matrix(settings: np.ndarray, term_count: int) -> np.ndarray:
    """Returns the linear terms, and the quadratic terms if `term_count` includes them, shape [rows, term_count]."""
    if term_count == settings.shape[1]:
        return settings
    return np.ascontiguousarray(make_polynomial_features(settings.T, 2)[1:].T)


def _compute_setting_effects(settings: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
    effects = np.zeros((len(settings), coefficients.shape[1]), order="F")
    if len(coefficients):
        for start in range(0, len(settings), _BLOCK_ROW_COUNT):
            block = slice(start, start + _BLOCK_ROW_COUNT)
            effects[block] = _make_design_matrix(settings[block], len(coefficients)) @ coefficients
    return effects


def _fit_coefficients(
    fleet: Fleet,
    column: np.ndarray,
    settings: np.ndarray,
    regime_row_indices: Sequence[np.ndarray],
    term_count: int,
    config: PreprocessConfig,
) -> np.ndarray:
    """Fits a within-regime ridge regression of one sensor on the continuous settings, shape [term_count].

    Degradation and unit effects cancel in first differences, so these get most of the weight. The undifferenced
    readings identify only what the differences cannot, such as a setting that is constant within each unit.
    """
    unit_stride = max(-(-sum(map(len, regime_row_indices)) // _MAX_REGRESSION_ROW_COUNT), 1)
    scatter = np.zeros((term_count + 1, term_count + 1))
    sampled_indices = [indices[fleet.unit_index[indices] % unit_stride == 0] for indices in regime_row_indices]
    for row_indices in filter(len, sampled_indices):
        table = np.c_[_make_design_matrix(settings[row_indices], term_count), column[row_indices]]
        centered = table - table.mean(axis=0)
        differences = np.diff(table, axis=0)[np.diff(fleet.unit_index[row_indices]) == 0]
        scatter += config.undifferenced_weight * centered.T @ centered + differences.T @ differences / 2
    if not any(map(len, sampled_indices)):
        return np.zeros(term_count)
    unit_index = fleet.unit_index[np.concatenate(sampled_indices)]
    unit_weight = config.undifferenced_weight * len(unit_index) / len(np.unique(unit_index))
    penalty = np.full(term_count, config.quadratic_penalty * unit_weight)
    penalty[: settings.shape[1]] *= 1e-3  # only enough to split an effect between collinear settings
    gram, moments, total = scatter[:-1, :-1], scatter[:-1, -1], scatter[-1, -1]
    # The penalty is rescaled by a pilot fit's residual variance: an accurate fit needs less shrinkage.
    residual_fraction = max(1 - solve_ridge(gram, moments, penalty) @ moments / total, 1e-4) if total else 1.0
    return solve_ridge(gram, moments, residual_fraction * penalty)
