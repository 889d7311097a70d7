"""Cross-validates the detectors and simpler baseline scores by engine, on NASA's training files.

python -m experiments.detection_cv    (5 min on two cores)
"""

from typing import Any

import numpy as np
import pandas as pd
from absl import app, flags

from cmapss_jax.anomaly.detectors import fit_proximity_features, make_proximity_examples
from cmapss_jax.anomaly.nominal import NominalData, fit_nominal_data
from cmapss_jax.anomaly.scorers import MultiStatisticScorer
from cmapss_jax.anomaly.statistics import TREND
from cmapss_jax.api.prediction import make_detection_table
from cmapss_jax.configs.anomaly import AutoencoderConfig
from cmapss_jax.data.fleet import Fleet
from cmapss_jax.datasets.cmapss import SUBSETS
from cmapss_jax.metrics import aggregation, detection
from cmapss_jax.preprocess.labels import BENCHMARK_RUL_CAP, compute_linear_rul
from experiments import common

DETECTORS: dict[str, dict[str, Any]] = {
    "fisher": {"model": "fisher"},
    "pca": {"model": "pca"},
    "vae": {"model": "vae"},
    "fisher_latent": {"model": "fisher", "score": "latent"},
    "fisher_paper": {"model": "fisher", "preset": "paper"},
}
MULTI_SEED_METHODS = ("fisher", "vae")
BASELINES = ("age", "forest_on_rows", "forest_on_trend", "trend_alone", "linear_outlook")

DATA = flags.DEFINE_list("data", list(SUBSETS), "The C-MAPSS subsets.")
METHODS = flags.DEFINE_list("methods", [*DETECTORS, *BASELINES], "The methods to compare.")
FOLDS = flags.DEFINE_integer("folds", 4, "Number of folds, grouped by engine.")
SEEDS = flags.DEFINE_integer("seeds", 3, "Number of seeds for fisher and vae. The other methods get one.")
OUT = flags.DEFINE_string("out", str(common.RESULTS_DIRECTORY / "detection_cv.csv"), "Path of the output table.")


def compute_baseline_scores(method: str, data: NominalData, test_fleet: Fleet) -> np.ndarray:
    """Scores each row of `test_fleet` from the default detector's inputs, with no network."""
    from sklearn.ensemble import IsolationForest
    from sklearn.linear_model import Ridge

    bank = data.filter_bank
    inputs = bank.scale_inputs(data.scaler.apply(test_fleet).values)
    running_means = bank.compute_running_means(test_fleet, inputs)
    if method == "forest_on_rows":
        return -IsolationForest(random_state=0).fit(data.inputs[data.is_nominal]).score_samples(inputs)
    if method == "forest_on_trend":
        # The trend of the nominal rows is pure noise, so the forest also gets every row far from failure.
        is_early = compute_linear_rul(data.fleet) > BENCHMARK_RUL_CAP
        training_trends = bank.compute_contrasts(data.running_means[data.is_nominal | is_early]).trend
        forest = IsolationForest(random_state=0).fit(training_trends)
        return -forest.score_samples(bank.compute_contrasts(running_means).trend)
    if method == "trend_alone":
        return np.linalg.norm(bank.compute_contrasts(running_means).trend, axis=1)
    if method == "linear_outlook":
        features = fit_proximity_features(data, AutoencoderConfig())
        assert features is not None
        examples = make_proximity_examples(data, features)
        regressor = Ridge().fit(examples[:, :-1], examples[:, -1])
        return np.maximum(regressor.predict(features.transform(test_fleet, running_means)), 0)
    return test_fleet.cycles


def run_detector(detector: Any, test_fleet: Fleet) -> pd.DataFrame:
    """Returns the table of `detect`, with scores relative to the threshold and each fault mode's sign of phi."""
    table = make_detection_table(detector, test_fleet, all_cycles=True, warn=False)
    # A mode's sign of phi comes from its signature, not from the test engines.
    phi_signatures = detector.modes.signatures[:, detector.scaler.names.index("phi")]
    table = table.assign(
        score=table["score"] / table["threshold"],
        has_rising_phi=table["fault_mode"].map(dict(zip(detector.modes.labels, phi_signatures > 0))),
        mode_count=len(detector.modes.labels),
    )
    if isinstance(detector.scorer, MultiStatisticScorer):
        table["trend"] = detector.scorer.statistics.compute_values(detector.scaler.apply(test_fleet)).values[TREND]
    return table


def bootstrap_lead_times(scores: np.ndarray, targets: detection.DetectionTargets) -> np.ndarray:
    """Computes the lead time at 5% false alarms in each bootstrap sample of engines, refitting the threshold."""
    lead_times = []
    for multiplicities in np.concatenate(list(aggregation.draw_bootstrap_multiplicities(len(targets.event_observed)))):
        threshold = detection.compute_threshold_at_rate(scores, targets, multiplicities=multiplicities)
        metric = detection.compute_alarm_metrics(scores > threshold, targets)["lead"]
        lead_times.append(aggregation.aggregate_samples(metric, multiplicities[None]))
    return np.concatenate(lead_times)


def evaluate_scores(fleet: Fleet, scores: np.ndarray) -> dict[str, Any]:
    """Computes the ranking metrics, and the lead time and misses at 5% false alarms."""
    rul = compute_linear_rul(fleet)
    targets = detection.make_detection_targets(rul, fleet.first_rows, fleet.event_observed, BENCHMARK_RUL_CAP)
    summary = detection.summarize_alarms(scores > detection.compute_threshold_at_rate(scores, targets), targets)
    return {
        "units": len(fleet.units),
        **detection.compute_ranking_metrics(scores, rul, fleet.cycles),
        "lead": summary["lead"],
        "misses": summary["misses"],
        "bootstrap_leads": bootstrap_lead_times(scores, targets),
    }


def evaluate_alarms(fleet: Fleet, table: pd.DataFrame) -> dict[str, Any]:
    """Computes the metrics at the fitted threshold, and the agreement of the fault modes with the sign of phi."""
    alarms, rul = table["alarm"].to_numpy() > 0, compute_linear_rul(fleet)
    targets = detection.make_detection_targets(rul, fleet.first_rows, fleet.event_observed, BENCHMARK_RUL_CAP)
    summary = detection.summarize_alarms(alarms, targets)
    is_evaluated = alarms & (rul == 50)
    is_correct = table["has_rising_phi"][is_evaluated] == common.has_rising_phi(fleet)[fleet.unit_index[is_evaluated]]
    return {
        "own_lead": summary["lead"],
        "own_false_alarms": summary["false_alarms"],
        "own_misses": summary["misses"],
        "fewest_modes": table["mode_count"].min(),
        "most_modes": table["mode_count"].max(),
        "in_alarm_at_50": is_evaluated.sum(),
        "mode_agreement": is_correct.mean(),
    }


def evaluate_method(subset: str, method: str, seed: int, fold_count: int) -> list[dict[str, Any]]:
    """Returns the result rows of one method on one subset."""

    def score_fold(training_fleet: Fleet, test_fleet: Fleet) -> pd.DataFrame:
        if method in BASELINES:
            data = fit_nominal_data(training_fleet, AutoencoderConfig())
            return pd.DataFrame({"score": compute_baseline_scores(method, data, test_fleet)})
        return run_detector(common.fit_model(training_fleet, data=subset, seed=seed, **DETECTORS[method]), test_fleet)

    fleet = common.load_training_fleet(subset)
    table = common.cross_validate(fleet, fold_count, score_fold)
    key = {"data": subset, "method": method, "seed": seed}
    rows = [key | evaluate_scores(fleet, table["score"].to_numpy())]
    if method in DETECTORS:
        rows[0] |= evaluate_alarms(fleet, table)
    if method in ("fisher", "pca"):
        rows.append(key | {"method": f"{method}_trend_channel"} | evaluate_scores(fleet, table["trend"].to_numpy()))
    return rows


def add_gain_intervals(table: pd.DataFrame) -> pd.DataFrame:
    """Adds the 95% bootstrap interval of `fisher`'s lead time minus each method's, averaged over subsets and seeds."""
    mean_leads = table.groupby("method")["bootstrap_leads"].apply(lambda samples: np.mean(list(samples), axis=0))
    if "fisher" in mean_leads:
        for method, lead_times in mean_leads.items():
            interval = aggregation.compute_percentile_interval(mean_leads["fisher"] - lead_times)
            table.loc[table["method"] == method, ["fisher_gain_low", "fisher_gain_high"]] = interval
    return table.drop(columns="bootstrap_leads")


def main(_: list[str]) -> None:
    jobs = []
    for method in METHODS.value:
        for seed in range(SEEDS.value if method in MULTI_SEED_METHODS else 1):
            jobs += [(subset, method, seed, FOLDS.value) for subset in DATA.value]
    rows = [row for result in common.map_in_workers(evaluate_method, jobs) for row in result]
    common.save_results(add_gain_intervals(pd.DataFrame(rows)), OUT.value)


if __name__ == "__main__":
    app.run(main)
