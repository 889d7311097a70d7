"""The migration from run format 2 to format 3, which renames stored keys.

A run names no class, so a record is recognized by its keys. That also finds the package's records in any field of a
user's model.
"""

from typing import Any

import numpy as np

type Tree = dict[str, Any]

# Each record's class in format 3, then the keys that identify it in format 2. A renamed key is written `old>new`.
_RECORD_TABLE = """
DataSchema: unit cycle sensors settings rul failed attributes categories left_out>excluded_columns rules>segmentation
    side_tables>auxiliary_tables dated>is_dated oldest>max_observed_age response>settings_response;
SettingsResponse: settings>setting_names sensors>sensor_names lows>setting_min highs>setting_max degree
    levels>sensor_means coefficients;
TransferSummary: source source_sha256 as_recorded>copied_count redrawn>resimulated_count new_fault_units>new_fault_count
    completed>extrapolated_count sensors>sensor_names;
Scaler: config placeholders>sentinels regimes standardiser>standardizer limits>ranges recording>sampling
    agreement>redundancy keeps_departures>keep_out_of_range;
PreprocessConfig: stray_share>tail_fraction neighbour_share>sentinel_neighbor_fraction
    placeholder_steps>sentinel_jump_multiplier least_placeholder_runs>min_sentinel_run_count
    placeholder_excess>sentinel_frequency_ratio repeat_reach>sentinel_range_multiplier most_states>max_state_count
    most_regimes>max_regime_count level_gap>level_gap_fraction level_scatter>max_level_std
    least_regime_rows>min_regime_row_count least_regime_units>min_regime_unit_count
    least_regime_share>min_regime_row_fraction least_effect>min_setting_effect_fraction
    least_unit_effect>min_between_unit_fraction regime_radius continuous_margin>continuous_setting_margin
    unused_margin>unused_setting_margin most_terms>max_term_count level_weight>undifferenced_weight
    curvature_penalty>quadratic_penalty bulk_share>inlier_fraction bulk_reach>inlier_range_multiplier
    least_noise>min_noise_std spike_size>spike_noise_multiplier outlier_unit_share>outlier_unit_fraction
    outlier_unit_reach>outlier_unit_multiplier range_reach>range_multiplier healthy_range_reach>nominal_range_multiplier
    foreign_share>out_of_distribution_fraction least_zero_share>min_counter_zero_fraction
    most_reset_share>max_counter_reset_fraction least_stale_rows>min_stale_row_count
    stale_record_share>stale_record_fraction stale_reach>stale_run_multiplier recent_rows>short_window_length
    settled_rows>long_window_length most_checked_sensors>max_redundant_sensor_count
    least_explained>min_explained_fraction least_disagreement>min_residual_threshold odd_unit_share>faulty_unit_fraction
    tail_power>threshold_tail_exponent small_fleet_units>small_fleet_unit_count tie_share>residual_tie_fraction
    blind_share>max_lost_relevance_fraction doubt_from>inflation_onset_score least_doubt>min_inflation_log_std
    doubt_per_share>inflation_log_std_per_fraction doubt_knee>inflation_log_offset_fraction;
SentinelValues: names values applies>is_sentinel low high;
Regimes: names low high discrete>is_discrete continuous>is_continuous centres>centers;
Standardizer: names mean spread>std slopes>coefficients;
SensorRanges: noise>noise_std low high counters>is_counter;
SamplingStats: step>time_step max_stale_rows>max_stale_row_counts rows_repeat>has_repeated_rows
    relevance>sensor_relevance fingerprints>unit_hashes;
AnalyticalRedundancyModel: sensors>sensor_indices centre>mean covariance limits>thresholds;
HealthIndicatorProjection: offsets projections precisions responses hold>imputation_penalty
    least_precision>min_precision_fraction;
WeibullBaseline: shape scale longest>max_observed_age spans;
TimeScales: life>typical_life time_scale horizon decision_interval grain>time_resolution;
CalibratedModel: lifetimes pool support failures>failure_count unforeseen>undetected_failure_fraction;
StackedEnsemble: wear_network>posterior_network correction features forest networks;
BayesianDegradationModel: health>health_projection law>degradation_params correction jump_limit>jump_threshold;
WindowModel: lifetimes params cap>rul_cap;
CalibratedLinearPool: times weights sharpness>calibration_slope shift>calibration_intercept tails>tail_weight;
TrainingSupport: reach>max_follow_up doubt>extrapolation_log_std;
DegradationCorrection: age_weight>baseline_weight stretch>dispersion_multiplier knee>log_offset;
AmortizedPosteriorNetwork: health>health_projection summariser>summarizer architecture members>member_params;
HistorySummarizer: life>typical_life youngest>min_age oldest>max_age centre>center whiten>whitening_matrix
    soft_limit>arcsinh_scale powers recent>recent_power_index;
PosteriorArchitecture: width blocks>block_count knee>log_offset least_log_scale>min_log_scale most_skew>max_skew
    most_log_life>max_log_rul;
DegradationParams: shares>mixture_weights log_life>log_life_mean log_life_spread>log_life_std curves>coefficients powers
    grid;
RULGrid: cells>cell_count knee>log_offset reach>std_multiplier least_mass>min_relative_mass;
FeatureExtractor: inputs>input_encoder health>health_projection memories>decay_rates limits>failure_thresholds
    life>time_unit knee>log_offset centre>center scale low>lower_bounds high>upper_bounds;
InputEncoder: series>series_names corrected>is_corrected centre>center scale low>lower_bounds high>upper_bounds
    linear_within>arcsinh_scale settings>setting_names attributes>attribute_names categories>category_names
    levels>category_levels;
DecayRates: powers least_decay>min_decay start_rows>initial_row_count step>time_step;
FailureThresholds: series>series_indices level>thresholds travel>total_drift;
SurvivalForest: roots>root_indices feature>feature_indices threshold>thresholds children>child_indices leaf>leaf_indices
    failed>leaf_values edges>bin_edges depth>max_depth;
Detector: threshold time_scale modes peaks>calibration_scores;
FaultModes: labels signatures examples>example_directions example_modes least_cosine>min_cosine;
DetectionStatistics: smoother>filter_bank healthy>nominal_ensemble outlook>proximity_regressor counters
    start_rows>initial_row_range stuck_limits>stuck_thresholds checks_range>has_range_statistic;
FilterBank: step>cycle_step memories>time_constants scale>noise_scale spread>between_unit_std
    steady_drift>drift_allowance;
NominalEnsemble: network members>member_params use_decoder;
Autoencoder: inputs>input_size outputs>output_size latent_size components>component_count hidden>hidden_size
    log_variance_bound;
FailureProximityRegressor: inputs>features network members>member_params;
ProximityFeatures: weights>projection cycle_unit>cycle_scale longest>max_elapsed_cycles scale centre>center input_gain
    output_gain;
Counters: sensors>sensor_indices usual_change>median_change surprise>event_nll memory>time_constant limits>thresholds;
AttributionConfig: most>max_sensor_count least_share>min_fraction;
"""
_RECORD_KEYS = [
    {key.partition(">")[0]: key.rpartition(">")[2] for key in record.partition(":")[2].split()}
    for record in _RECORD_TABLE.split(";")[:-1]
]
_POOL_COMPONENTS = {
    "limit_network": "threshold_network",
    "wear_network": "posterior_network",
    "wear_law": "degradation_posterior",
}
# The fields of a detector that move into its `scorer`: for the default method, and for the paper's.
_SCORER_KEYS = (
    {
        "channels": "statistics",
        "limits": "thresholds",
        "leader": "primary_statistic",
        "passing": "non_latching_statistics",
        "naming": "attribution",
    },
    {"autoencoder": "ensemble", "smoother": "filter_bank", "naming": "attribution"},
)
_NEW_SEGMENTATION_KEYS = """
as_of date_format time_zone encoding sheet missing_values tag_column value_column max_silence failed_value
event_time_column period_end_column unit_from pool_ids cycle_statistics competing_risks censoring
"""
_REMOVED_THRESHOLDS = ("sentinel_jump_multiplier", "sentinel_frequency_ratio", "sentinel_range_multiplier")
_CAELSTM_SIZES = {"filter_count": 32, "latent_size": 16, "lstm_size": 64, "attention_size": 16, "head_size": 64}
_NO_INPUT_STAGE = {"max_step_count": None, "input_noise": 0.0, "trend_gain": 0.0}
_RECURRENT_CONFIG = _NO_INPUT_STAGE | {
    "front_end": "none", "principal_components": 5, "width": 32, "width_multiplier": 1, "bidirectional": False,
    "self_attention": False, "attention": False, "head_size": None, "head_layer_count": 1, "quantile_head": False,
}  # fmt: skip
_BASELINE_CONFIGS = {
    "cnn": _NO_INPUT_STAGE,
    "lstm": _RECURRENT_CONFIG | {"cells": ["lstm"] * 2, "width_multiplier": 2, "head_size": 8, "head_layer_count": 2},
    "gru": _RECURRENT_CONFIG | {"cells": ["gru"], "attention": True},
}
_GRU_LAYERS = {"GRUCell_0": "gru_1", "Dense_0": "head_1", "Dense_1": "head_2"}


def upgrade_run(recipe: Tree, model: Tree) -> tuple[Tree, Tree]:
    """Converts the recipe and model trees of a format 2 run to format 3."""
    recipe, model = _rename_records(recipe), _rename_records(model)
    _upgrade_sentinels(model)
    if {"reconstruction_weight", "trend_gain"} <= model["config"].keys():
        model["config"] = _CAELSTM_SIZES | {"max_step_count": None} | model["config"]
    model["config"] = _BASELINE_CONFIGS.get(recipe.get("model", ""), {}) | model["config"]
    if recipe.get("model") == "gru":
        model["params"]["params"] = _rename_keys(model["params"]["params"], _GRU_LAYERS)
    if {"as_published", "duplication"} <= model["config"].keys():
        model["config"] = {"hidden_size": 32, "divergence_weight": 1.0, "reconstruction_weight": 1.0} | model["config"]
    if "lifetimes" in model:
        model["reference_cases"] = None
    if "undetected_failure_fraction" in model:
        _upgrade_pool(model)
    if "calibration_scores" in model:
        _upgrade_detector(model)
    return recipe, model


def _rename_keys(tree: Tree, new_keys: dict[str, str]) -> Tree:
    return {new_keys.get(key, key): value for key, value in tree.items()}


def _rename_records(tree: Any) -> Any:
    """Returns a copy of `tree` in which every record of `_RECORD_TABLE`, or subclass of one, has its new keys."""
    if isinstance(tree, list):
        return [_rename_records(item) for item in tree]
    if not isinstance(tree, dict):
        return tree
    if {"fails_when", "date_order"} <= tree.keys():
        tree = dict.fromkeys(_NEW_SEGMENTATION_KEYS.split()) | tree
    if {"left_out", "side_tables"} <= tree.keys():
        tree = {"tables": {}, "max_gap": None, "log_start": None, "log_statistics": None} | tree
    new_keys = {old: new for keys in _RECORD_KEYS if keys.keys() <= tree.keys() for old, new in keys.items()}
    return {new_keys.get(key, key): _rename_records(value) for key, value in tree.items()}


def _upgrade_sentinels(tree: Any) -> None:
    """Converts every scaler in `tree`. Format 2 masked a sentinel value for any number of rows."""
    if isinstance(tree, dict) and {"sentinels", "standardizer"} <= tree.keys():
        sentinels = tree["sentinels"]
        max_run_lengths = np.where(sentinels["is_sentinel"], np.inf, 0)
        tree["sentinels"] = {"names": sentinels["names"], "values": sentinels["values"]}
        tree["sentinels"]["max_run_lengths"] = max_run_lengths
        kept_items = {key: value for key, value in tree["config"].items() if key not in _REMOVED_THRESHOLDS}
        tree["config"] = kept_items | {"min_state_fraction": 0.2}
    elif isinstance(tree, dict | list):
        for child in tree.values() if isinstance(tree, dict) else tree:
            _upgrade_sentinels(child)


def _upgrade_pool(model: Tree) -> None:
    model["held_out_forecasts"] = None
    model["pool"]["weights"] = _rename_keys(model["pool"]["weights"], _POOL_COMPONENTS)
    pool = model["pool"]
    pool["horizon_weights"] = {name: np.array([weight]) for name, weight in pool.pop("weights").items()}
    pool |= {f"{key}s": np.array([pool.pop(key)]) for key in ("calibration_slope", "calibration_intercept")}
    log_std, tail_weight = model["support"].pop("extrapolation_log_std"), model["pool"].pop("tail_weight")
    model["legacy_widening"] = {"tail_weight": tail_weight, "extrapolation_log_std": log_std}
    model["support"]["max_age"] = model["lifetimes"]["max_observed_age"] if log_std else 1e30
    if model.get("features"):
        model["features"]["lifetime_prior"] = None
        encoder, keys = model["features"]["input_encoder"], "center scale lower_bounds upper_bounds arcsinh_scale"
        encoder["legacy_scaling"] = {key: encoder.pop(key) for key in keys.split()}
        for key, value in {"center": 0, "scale": np.inf, "lower_bounds": 0, "upper_bounds": 0}.items():
            model["features"][key] = _append_schedule_features(model["features"][key], value)
    if "networks" in model:
        model["legacy_correction"] = model.pop("correction")
        networks = _rename_keys(model["networks"], _POOL_COMPONENTS)
        model["networks"] = {name: _upgrade_survival_network(network) for name, network in networks.items()}
        model["boosting"] = None
    if forest := model.get("forest"):
        model["forest"] = {"bin_edges": forest.pop("bin_edges"), "trees": forest}


def _upgrade_survival_network(network: Tree) -> Tree:
    """Moves the mask on the features into their gates."""
    layers = network["params"]["params"]
    layers = layers | {"gates": layers["gates"] * network["mask"][:, None, None]}
    layers |= {key: _append_schedule_features(layers[key], 0) for key in ("gates", "first_kernel", "linear_kernel")}
    return {"params": {"params": layers}}


def _append_schedule_features(array: np.ndarray, value: float) -> np.ndarray:
    """Extends the feature axis of `array` by the three features of the inspection schedule, which format 2 lacks."""
    return np.concatenate([array, np.full((3, *array.shape[1:]), value, array.dtype)])


def _upgrade_detector(model: Tree) -> None:
    for keys in _SCORER_KEYS:
        if keys.keys() <= model.keys():
            model["scorer"] = {new: model.pop(old) for old, new in keys.items()}
    if ensemble := model.get("scorer", {}).get("statistics", {}).get("nominal_ensemble"):
        ensemble["member_params"] = _rename_keys(ensemble["member_params"], {"centre": "center"})  # of a PCA
