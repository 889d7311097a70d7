"""Tests the Fisher paper's claims, and robustness to corrupted training data, on a held-out third of the engines.

python -m experiments.fisher_claims    (3 min on two cores; a repeated command resumes)
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
from absl import app, flags
from scipy import stats

from cmapss_jax.anomaly.losses import mixture_log_joint
from cmapss_jax.api.prediction import make_detection_table
from cmapss_jax.data.fleet import Fleet
from cmapss_jax.datasets.cmapss import SUBSETS
from cmapss_jax.metrics import detection
from cmapss_jax.preprocess.config import PreprocessConfig
from cmapss_jax.preprocess.labels import BENCHMARK_RUL_CAP, assign_stratified_group_folds, compute_linear_rul
from cmapss_jax.preprocess.regimes import assign_regimes, fit_regimes
from cmapss_jax.rul.windowed import PAPER_SENSORS
from experiments import common, papers

CORRUPTIONS = ("clean", "noisy", "incomplete", "contaminated")

load_subset = functools.cache(common.load_training_fleet)


@dataclasses.dataclass(frozen=True)
class Protocol:
    """The data and training of every case. `quick` selects a few engines of FD001, and two epochs."""

    quick: bool = False

    @property
    def subsets(self) -> tuple[str, ...]:
        return SUBSETS[:1] if self.quick else SUBSETS

    @property
    def overrides(self) -> dict[str, Any]:
        return {"epochs": 2} if self.quick else {}

    def split_engines(self, subset: str) -> tuple[Fleet, Fleet]:
        """Splits a subset's training engines into two thirds for training and one third for testing."""
        fleet = load_subset(subset)
        fleet = papers.select_quick_engines(fleet) if self.quick else fleet
        is_test = assign_stratified_group_folds(fleet, 3) == 1
        return fleet.take_units(~is_test), fleet.take_units(is_test)


def evaluate_detector(detector: Any, fleet: Fleet) -> dict[str, float]:
    """Computes the AUROC, the lead time at 5% false alarms, and the false-alarm rate at the fitted threshold."""
    table, rul = make_detection_table(detector, fleet, all_cycles=True, warn=False), compute_linear_rul(fleet)
    scores = table["score"].to_numpy()
    targets = detection.make_detection_targets(rul, fleet.first_rows, fleet.event_observed, BENCHMARK_RUL_CAP)
    threshold = detection.compute_threshold_at_rate(scores, targets)
    return {
        "auroc": detection.compute_ranking_metrics(scores, rul, fleet.cycles)["auroc"],
        "lead": detection.summarize_alarms(scores > threshold, targets)["lead"],
        "false_alarm_rate": detection.summarize_alarms(table["alarm"].to_numpy() > 0, targets)["false_alarm_rate"],
    }


def evaluate_paper_preset(protocol: Protocol, model: str, _: str, seed: int) -> dict[str, float]:
    """Averages the metrics over the subsets, with their change when the same networks omit the decoder (Remark 2)."""
    rows = []
    for subset in protocol.subsets:
        training_fleet, test_fleet = protocol.split_engines(subset)
        detector = common.fit_model(training_fleet, model, subset, "paper", seed, **protocol.overrides)
        metrics = evaluate_detector(detector, test_fleet)
        latent_ensemble = dataclasses.replace(detector.scorer.ensemble, use_decoder=False)
        latent_scorer = dataclasses.replace(detector.scorer, ensemble=latent_ensemble)
        latent_metrics = evaluate_detector(dataclasses.replace(detector, scorer=latent_scorer), test_fleet)
        for name in ("auroc", "lead"):
            metrics[f"{name}_gain_without_decoder"] = latent_metrics[name] - metrics[name]
        rows.append(metrics)
    return pd.DataFrame(rows).mean().to_dict()


def evaluate_regime_recovery(protocol: Protocol, model: str, component_count: str, seed: int) -> dict[str, float]:
    """Tests Remark 1: whether, without regime scaling, the mixture components match the regimes of FD002."""
    from sklearn.metrics import adjusted_rand_score

    training_fleet, test_fleet = protocol.split_engines("FD002")
    detector = common.fit_model(
        training_fleet, model, preset="paper", seed=seed, regime_scaling=False, components=int(component_count)
    )
    nominal_fleet = test_fleet.take_rows(test_fleet.cycles <= 30)
    latent_means = detector.encode_rows(detector.scaler.apply(nominal_fleet))
    ensemble = detector.scorer.ensemble
    member = ensemble.network.bind(jax.tree.map(lambda leaf: leaf[0], ensemble.member_params))
    component_indices = np.argmax(mixture_log_joint(latent_means, member.logits, member.means, member.log_variances), 0)
    config = PreprocessConfig()
    regime_indices = assign_regimes(fit_regimes(training_fleet, config), nominal_fleet, config).regime_index
    return {
        "adjusted_rand_index": adjusted_rand_score(regime_indices, component_indices),
        "components_used": len(np.unique(component_indices)),
    }


def evaluate_mode_separation(protocol: Protocol, model: str, _: str, seed: int) -> dict[str, float]:
    """Tests Remark 3: whether two clusters of FD003's latent means, at a RUL of 50 and 0, match the fault modes."""
    from sklearn.cluster import KMeans

    training_fleet, test_fleet = protocol.split_engines("FD003")
    detector = common.fit_model(training_fleet, model, "FD003", "paper", seed)

    def encode_units(fleet: Fleet, min_rul: int) -> np.ndarray:
        rul = compute_linear_rul(fleet)
        latent_means = detector.encode_rows(detector.scaler.apply(fleet))[(rul >= min_rul) & (rul < min_rul + 5)]
        return latent_means.reshape(len(fleet.units), 5, -1).mean(axis=1)

    metrics = {}
    for min_rul in (50, 0):
        clusters = KMeans(2, n_init=10, random_state=0).fit(encode_units(training_fleet, min_rul))
        is_flipped = np.mean(clusters.labels_ == common.has_rising_phi(training_fleet)) < 0.5
        is_fan_fault = clusters.predict(encode_units(test_fleet, min_rul)) != is_flipped
        metrics[f"agreement_at_{min_rul}"] = np.mean(is_fan_fault == common.has_rising_phi(test_fleet))
    return metrics


def corrupt_fleet(fleet: Fleet, corruption: str, rng: np.random.Generator) -> Fleet:
    """Returns the fleet with one type of corruption."""
    sensors = fleet.sensors.copy()
    if corruption == "noisy":  # noise with the nominal rows' standard deviation, on the sensors that vary
        std = sensors[fleet.cycles <= 30].std(axis=0) * np.isin(fleet.sensor_names, PAPER_SENSORS)
        sensors += rng.standard_normal(sensors.shape) * std
    elif corruption == "incomplete":
        sensors[rng.random(sensors.shape) < 0.3] = np.nan
    elif corruption == "contaminated":  # in a tenth of the engines, the last 30 cycles replace the first 30
        for index in rng.choice(len(fleet.units), len(fleet.units) // 10, replace=False):
            sensors[fleet.first_rows[index] + np.arange(30)] = sensors[fleet.last_rows[index] - np.arange(30)]
    elif corruption == "cut":  # records stop at 30 to 130% of the life, so seven in ten omit the end of life
        last_cycles = fleet.durations * rng.uniform(0.3, 1.3, len(fleet.units))
        return fleet.take_rows(fleet.cycles <= last_cycles[fleet.unit_index])
    return dataclasses.replace(fleet, sensors=sensors)


def evaluate_robustness(protocol: Protocol, model: str, case: str, seed: int) -> dict[str, float]:
    """Trains on corrupted FD001 engines, and evaluates on clean ones."""
    preset, corruption = case.split()
    training_fleet, test_fleet = protocol.split_engines("FD001")
    corrupted_fleet = corrupt_fleet(training_fleet, corruption, np.random.default_rng(seed))
    preset = None if preset == "default" else preset
    detector = common.fit_model(corrupted_fleet, model, preset=preset, seed=seed, **protocol.overrides)
    return evaluate_detector(detector, test_fleet)


EVALUATORS: dict[str, Callable[[Protocol, str, str, int], dict[str, float]]] = {
    "as_published": evaluate_paper_preset,
    "regimes_found": evaluate_regime_recovery,
    "modes_in_latent_space": evaluate_mode_separation,
    "robustness": evaluate_robustness,
}
AUTOENCODERS = ("fisher", "vae")
CASES = [
    ("robustness", [f"default {corruption}" for corruption in (*CORRUPTIONS, "cut")], ("fisher", "pca")),
    ("as_published", ["paper"], AUTOENCODERS),
    ("robustness", [f"paper {corruption}" for corruption in CORRUPTIONS], AUTOENCODERS),
    ("modes_in_latent_space", ["paper"], AUTOENCODERS),
    ("regimes_found", ["6"], AUTOENCODERS),
]
QUICK_CASES = [("as_published", ["paper"], AUTOENCODERS), ("robustness", ["paper clean"], AUTOENCODERS)]


def run_case(protocol: Protocol, test: str, model: str, case: str, seed: int) -> list[dict[str, object]]:
    """Returns a row for each metric of `test`."""
    key = {"test": test, "case": case, "model": model, "seed": seed}
    metrics = EVALUATORS[test](protocol, model, case, seed)
    return [key | {"metric": metric, "value": value} for metric, value in metrics.items()]


def summarize_seeds(table: pd.DataFrame) -> pd.DataFrame:
    """Computes the mean over seeds and its 95% t interval, for each model and for `fisher` minus its baseline."""
    keys = ["test", "case", "metric", "seed"]
    fisher_values = table[table["model"] == "fisher"].set_index(keys)["value"]
    baseline_values = table[table["model"] != "fisher"].set_index(keys)["value"]
    differences = (fisher_values - baseline_values).reset_index().assign(model="difference")
    groups = pd.concat([table, differences]).groupby(["test", "case", "metric", "model"])["value"]
    half_width = stats.t.ppf(0.975, groups.count() - 1) * groups.sem()
    mean = groups.mean()
    return pd.DataFrame({"mean": mean, "low": mean - half_width, "high": mean + half_width}).reset_index()


def measure_claims(protocol: Protocol, seed_count: int, cache_directory: Path) -> pd.DataFrame:
    """Runs each case that is not cached, and summarizes all cases over the seeds."""
    jobs = []
    for test, cases, models in QUICK_CASES if protocol.quick else CASES:
        jobs += itertools.product([protocol], [test], models, cases, range(seed_count))
    map_jobs = itertools.starmap if protocol.quick else common.map_in_workers
    results = map_jobs(papers.cache_results(run_case, cache_directory), jobs)
    return summarize_seeds(pd.DataFrame([row for result in results for row in result]))


def main(_: list[str]) -> None:
    from experiments import fisher_claims  # the cache identifies a function by its module, which must not be __main__

    options = flags.FLAGS
    results = fisher_claims.measure_claims(fisher_claims.Protocol(), options.seeds, Path(options.cache))
    common.save_results(results, options.out)


if __name__ == "__main__":
    flags.DEFINE_string("out", str(common.RESULTS_DIRECTORY / "fisher_claims.csv"), "Path of the output table.")
    flags.DEFINE_string("cache", str(common.WORK_DIRECTORY), "Directory of cached results.")
    flags.DEFINE_integer("seeds", 3, "Number of seeds for each case.")
    app.run(main)
