"""Preprocessing thresholds. A run saves them, so changing a default does not affect saved runs."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class PreprocessConfig:
    """Thresholds of each stage. `noise_std` is a sensor's noise, estimated from its first differences."""

    tail_fraction: float = 0.002  # of rows, trimmed from each tail when estimating a range

    # Sentinel values
    sentinel_neighbor_fraction: float = 0.1  # a sentinel's gap exceeds the span of this nearest fraction of readings
    min_sentinel_run_count: int = 3  # separate runs of a value that make it recurrent
    min_state_fraction: float = 0.2  # of rows that a real value fills, or of a record in whose end it mostly occurs
    max_state_count: int = 10  # a column with at most this many values is discrete, so 0 is valid in it

    # Operating regimes
    max_regime_count: int = 24
    level_gap_fraction: float = 0.04  # of a setting's range: a wider gap separates two levels
    max_level_std: float = 0.02  # within-level standard deviation of a discrete setting, as a fraction of its range
    min_regime_row_count: int = 20
    min_regime_unit_count: int = 3  # with fewer units, a regime is confounded with those units' health
    min_regime_row_fraction: float = 0.95  # covered by the regimes; otherwise all settings are continuous
    min_setting_effect_fraction: float = 0.05  # a setting is used if it explains this fraction of a sensor's variance
    min_between_unit_fraction: float = 0.2  # or if this fraction of its own variance is between units
    regime_radius: float = 0.08  # maximum Chebyshev distance from a regime's center, in setting ranges
    continuous_setting_margin: float = 0.5  # extrapolation allowed for a continuous setting, in training ranges
    unused_setting_margin: float = 5.0  # the same for a setting that had no effect in training
    max_term_count: int = 300  # above it, the regression on continuous settings is linear instead of quadratic
    undifferenced_weight: float = 0.01  # of raw readings relative to first differences in that regression
    quadratic_penalty: float = 0.3  # ridge penalty on its quadratic terms, relative to one unit's total weight

    # Screening
    inlier_fraction: float = 0.96  # central fraction of readings that defines a sensor's interquantile range
    inlier_range_multiplier: float = 3.0  # interquantile ranges beyond which a reading is excluded from statistics
    min_noise_std: float = 0.02  # as a z-score; without it, each turning point of a smooth sensor would be a spike
    spike_noise_multiplier: float = 8.0  # minimum spike amplitude, in noise_std
    outlier_unit_fraction: float = 0.05  # maximum fraction of units excluded from a sensor's range
    outlier_unit_multiplier: float = 10.0  # a unit is excluded if its extreme is this multiple of the other units'
    range_multiplier: float = 1.0  # training ranges beyond which a reading is out of range
    nominal_range_multiplier: float = 10.0  # the same in ranges of nominal rows, which degradation far exceeds
    out_of_distribution_fraction: float = 0.5  # a row with more of its sensors out of range is out of distribution
    min_counter_zero_fraction: float = 0.1  # an integer column with this fraction of zeros is an event count
    max_counter_reset_fraction: float = 0.01  # one with at most this many decreases per increase is a cumulative count
    min_stale_row_count: int = 5  # rows without a new reading before a sensor can be stale
    stale_record_fraction: float = 0.025  # or this fraction of the median record length, if larger
    stale_run_multiplier: float = 3.0  # times the 99th percentile of such runs in training, added to that minimum

    # Analytical redundancy
    short_window_length: int = 3  # rows in the moving mean that detects a step
    long_window_length: int = 32  # rows in the moving mean that detects a small persistent bias
    max_redundant_sensor_count: int = 32  # the sensors of highest relevance are modeled
    min_explained_fraction: float = 0.5  # R^2 given the other sensors that is required to test or impute a sensor
    min_residual_threshold: float = 6.0  # in standard deviations
    faulty_unit_fraction: float = 0.02  # of training units, assumed faulty and excluded from the thresholds
    threshold_tail_exponent: float = 0.5  # threshold = max_peak * (max_peak / median_peak) ** exponent, out of fold
    small_fleet_unit_count: float = 12.0  # thresholds are doubled at this fleet size, and widened less above it
    residual_tie_fraction: float = 0.9  # a sensor with this fraction of the largest residual is isolated too

    # Uncertainty inflation by RUL models when sensors are faulty
    max_lost_relevance_fraction: float = 0.9  # above it, the last informative forecast is conditioned on survival
    inflation_onset_score: float = 0.65  # residual_score at which the inflation starts to ramp up
    min_inflation_log_std: float = 0.25  # added to log RUL for any faulty sensor or unseen regime
    inflation_log_std_per_fraction: float = 0.4  # times the fraction of sensor relevance that is faulty, also added
    inflation_log_offset_fraction: float = 0.05  # of the typical life, added to RUL before taking the log
