"""The migration from run format 1 to format 2.

Format 1 did not store the constants of its code, so this step writes them out. The keys are those of the two formats,
not the field names of the current classes.
"""

import math
from typing import Any

import numpy as np

type Tree = dict[str, Any]

_PREPROCESS_CONFIG = {
    "stray_share": 0.002,
    "neighbour_share": 0.1,
    "placeholder_steps": 4.0,
    "least_placeholder_runs": 3,
    "placeholder_excess": 5.0,
    "repeat_reach": 10.0,
    "most_states": 10,
    "most_regimes": 24,
    "level_gap": 0.04,
    "level_scatter": 0.02,
    "least_regime_rows": 20,
    "least_regime_units": 3,
    "least_regime_share": 0.95,
    "least_effect": 0.05,
    "least_unit_effect": 0.2,
    "regime_radius": 0.08,
    "continuous_margin": 0.5,
    "unused_margin": 5.0,
    "most_terms": 300,
    "level_weight": 0.01,
    "curvature_penalty": 0.3,
    "bulk_share": 0.96,
    "bulk_reach": 3.0,
    "least_noise": 0.02,
    "spike_size": 8.0,
    "outlier_unit_share": 0.05,
    "outlier_unit_reach": 10.0,
    "range_reach": 1.0,
    "healthy_range_reach": 10.0,
    "foreign_share": 0.5,
    "least_zero_share": 0.1,
    "most_reset_share": 0.01,
    "least_stale_rows": 5,
    "stale_record_share": 0.025,
    "stale_reach": 3.0,
    "recent_rows": 3,
    "settled_rows": 32,
    "most_checked_sensors": 32,
    "least_explained": 0.5,
    "least_disagreement": 6.0,
    "odd_unit_share": 0.02,
    "tail_power": 0.5,
    "small_fleet_units": 12.0,
    "tie_share": 0.9,
    "blind_share": 0.9,
    "doubt_from": 0.65,
    "least_doubt": 0.25,
    "doubt_per_share": 0.4,
    "doubt_knee": 0.05,
}
_SENTINELS = np.array([-99999, -32768, -9999, -999, -99, -1, 0, 999, 9999, 32767, 65535, 99999], float)
_RULE_KEYS = ("component", "fails_when", "failure_at", "summarise_cycles", "date_order", "code_column", "period")
_DETECTION_STATISTICS = ("trend", "drift", "jump", "start_state", "start_error")
_TIME_CONSTANTS = np.array([4 / 30, 2 / 3, 4 / 3, np.inf])  # in units of `healthy_cycles`


def upgrade_run(recipe: Tree, model: Tree) -> tuple[Tree, Tree]:
    """Converts the recipe and model trees of a format 1 run to format 2."""
    model = model | {"scaler": _upgrade_scaler(model["scaler"]), "held_out": {}}
    if "health" in model:
        model["health"] = model["health"] | {"hold": 3e-3, "least_precision": 1e-3}
    if "lifetimes" in model:
        model["lifetimes"] = _upgrade_lifetimes(model["lifetimes"])
    schema = recipe["columns"] | {
        "attributes": [],
        "categories": [],
        "left_out": {},
        "rules": dict.fromkeys(_RULE_KEYS),
        "side_tables": [],
        "dated": False,
        "oldest": model["lifetimes"]["longest"] if "lifetimes" in model else None,
        "response": None,
    }
    upgraders = {
        "history": _upgrade_history,
        "wear": _upgrade_wear,
        "fisher": _upgrade_detector,
        "vae": _upgrade_detector,
    }
    upgrade_model = upgraders.get(recipe["model"], _upgrade_window_model)  # a user could add only a window model
    return recipe | {"columns": schema, "borrowed": None}, upgrade_model(model)


def _upgrade_scaler(scaler: Tree) -> Tree:
    sampling = scaler["habits"]
    return {
        "config": dict(_PREPROCESS_CONFIG),
        "placeholders": _derive_sentinels(scaler),
        "regimes": scaler["regimes"],
        "standardiser": {key: scaler[key] for key in ("names", "mean", "spread", "slopes")},
        "limits": {key: scaler[key] for key in ("noise", "low", "high")}
        | {"counters": np.zeros(len(scaler["names"]), bool)},
        "recording": {
            "step": sampling["step"],
            "max_stale_rows": sampling["patience"],
            "rows_repeat": True,
            "relevance": sampling["relevance"],
            "fingerprints": sampling["fingerprints"],
        },
        "agreement": None,
        "keeps_departures": scaler["keeps_departures"],
    }


def _derive_sentinels(scaler: Tree) -> Tree:
    """Returns the common sentinel values that are out of range under every operating condition."""
    setting_effect = np.abs(scaler["slopes"]).sum(axis=0)
    low = (scaler["mean"] + scaler["spread"] * scaler["low"]).min(axis=0) - setting_effect
    high = (scaler["mean"] + scaler["spread"] * scaler["high"]).max(axis=0) + setting_effect
    return {
        "names": scaler["names"],
        "values": _SENTINELS,
        "applies": (low[:, None] > _SENTINELS) | (high[:, None] < _SENTINELS),
        "low": np.full(len(low), -np.inf),
        "high": np.full(len(high), np.inf),
    }


def _upgrade_lifetimes(weibull: Tree) -> Tree:
    median = weibull["scale"] * math.log(2) ** (1 / weibull["shape"])
    time_scale = 1.0 if 0.7 <= median / 200 <= 1.75 else float(f"{median / 200:.2g}")
    time_scales = {"life": median, "time_scale": time_scale, "horizon": 30.0, "decision_interval": 10.0, "grain": 0.0}
    return weibull | {"spans": time_scales}


def _upgrade_history(model: Tree) -> Tree:
    # Format 1 added these offsets to the last layer's outputs.
    layers = model["members"]["params"]
    head = layers["Dense_3"] | {"bias": layers["Dense_3"]["bias"] + np.array([-0.7, 1.75, 0], np.float32)}
    # It also tripled the age and the unobserved fraction before whitening them.
    summarizer = model["summariser"]
    gains = np.ones(len(summarizer["centre"]))
    gains[-4:-2] = 3
    network = {
        "health": model["health"],
        "summariser": summarizer
        | {
            "youngest": 1e-3 * summarizer["life"],
            "centre": summarizer["centre"] / gains,
            "whiten": gains[:, None] * summarizer["whiten"],
            "soft_limit": 3.0,
            "powers": [0.0, 1.0, 2.0, 4.0, 8.0, 16.0, 40.0, 100.0],
            "recent": 4,
        },
        "architecture": {
            "width": model["config"]["width"],
            "blocks": 2,
            "knee": 0.1,
            "least_log_scale": -5.0,
            "most_skew": 0.5,
            "most_log_life": 5.0,
        },
        "members": {"params": layers | {"Dense_3": head}},
    }
    components = {"wear_network": network, "features": None, "forest": None, "networks": {}}
    return _make_single_component_pool(model, "wear_network") | {"config": model["config"] | {"trees": 96}} | components


def _upgrade_wear(model: Tree) -> Tree:
    grid = {"cells": 40, "knee": 0.02, "reach": 5.0, "least_mass": 1e-5}
    params = model["law"] | {"powers": [0.0, 1.5, 3.0, 6.0, 12.0], "grid": grid}
    return _make_single_component_pool(model, "wear_law") | {
        "health": model["health"],
        "law": params,
        "jump_limit": None,
    }


def _make_single_component_pool(model: Tree, component: str) -> Tree:
    """Returns the fields of a calibrated model whose pool passes the forecast of `component` through unchanged."""
    calibration = model["calibration"]
    return {key: model[key] for key in ("config", "scaler", "held_out", "lifetimes")} | {
        "correction": {
            "age_weight": calibration["age_weight"],
            "stretch": calibration["stretch"],
            "knee": 0.1 * model["lifetimes"]["spans"]["life"],
        },
        "pool": {"times": np.zeros(0), "weights": {component: 1.0}, "sharpness": 1.0, "shift": 0.0, "tails": 0.0},
        "support": {"reach": 1e30, "doubt": 0.0},
        "failures": calibration["units"],
        "unforeseen": 0.0,
    }


def _upgrade_window_model(model: Tree) -> Tree:
    config = model["config"] | {"weight_decay": 0.0}
    if "reconstruction_weight" in config:
        config |= {"input_noise": 1.0, "trend_gain": 4.0}
    rul_cap = config["training_cap"] or 125.0 * model["lifetimes"]["spans"]["time_scale"]
    return model | {"config": config, "cap": float(rul_cap)}


def _upgrade_detector(model: Tree) -> Tree:
    scorer = model["scorer"]
    config, sensor_count = scorer["config"], len(scorer["scale"])
    network = {
        "inputs": sensor_count,
        "outputs": sensor_count,
        "latent_size": config["latent_size"],
        "components": config["components"],
        "hidden": 32,
        "log_variance_bound": 6.0,
    }
    ensemble = {"network": network, "members": scorer["members"], "use_decoder": config["score"] == "decoder"}
    filter_bank = {key: scorer[key] for key in ("step", "scale", "spread")} | {
        "memories": (config["healthy_cycles"] * _TIME_CONSTANTS).astype(np.float32),
        "steady_drift": 0.2,
    }
    detector = {key: model[key] for key in ("scaler", "held_out", "threshold", "time_scale", "peaks")} | {
        "config": config,
        "modes": model["modes"] | {"least_cosine": 0.6},
        "naming": {"most": 3, "least_share": 0.4},
    }
    if config["as_published"]:
        return detector | {"autoencoder": ensemble, "smoother": filter_bank}
    statistics = {
        "smoother": filter_bank,
        "healthy": ensemble,
        "outlook": None,
        "counters": None,
        "start_rows": [1, 8],
        "stuck_limits": model["stuck_limits"],
        "checks_range": False,
    }
    thresholds = dict(zip(_DETECTION_STATISTICS, model["limits"].tolist())) | {"stuck": 1.0}
    return detector | {"channels": statistics, "limits": thresholds, "leader": "trend", "passing": []}
