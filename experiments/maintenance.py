"""Replays held-out run-to-failure engines under replacement policies, and compares their cost rates.

python -m experiments.maintenance    (3 min on two cores)

The age-replacement baseline is tuned for each fold on the other folds.
"""

import numpy as np
import pandas as pd
from absl import app, flags

from cmapss_jax.api.prediction import make_prediction_table
from cmapss_jax.configs.evaluation import PlanningConfig
from cmapss_jax.datasets.cmapss import SUBSETS
from cmapss_jax.maintenance.policy_selection import fit_model_policies
from cmapss_jax.maintenance.replay import Outcomes, find_decisions, replay_advice
from cmapss_jax.preprocess.labels import assign_stratified_group_folds
from cmapss_jax.survival.lives import make_lives
from experiments import common

FAILURE_COST = flags.DEFINE_float("failure_cost", 5, "Cost of a failure, in preventive replacements.")
DECISION_INTERVAL = flags.DEFINE_integer("decision_interval", 10, "Cycles between replacement opportunities.")
FOLD_COUNT = flags.DEFINE_integer("folds", 4, "Number of folds of engines.")
OUTPUT_PATH = flags.DEFINE_string("out", str(common.RESULTS_DIRECTORY / "maintenance.csv"), "The table to write.")


def replay_fold(subset: str, fold_index: int, failure_cost: float, interval: float, fold_count: int) -> pd.DataFrame:
    """Returns the cost, service time, failure indicator and unused life of each policy and held-out engine."""
    fleet = common.load_training_fleet(subset)
    is_validation = assign_stratified_group_folds(fleet, fold_count) == fold_index
    training, validation = fleet.take_units(~is_validation), fleet.take_units(is_validation)
    planning, lives = PlanningConfig(failure_cost=failure_cost, decision_interval=interval), make_lives(validation)
    decisions = find_decisions(validation.unit_index, validation.cycles, interval)

    last_opportunities = (np.ceil(lives.durations / interval) - 1) * interval
    outcomes = {"perfect_foresight": Outcomes.from_replacement_ages(lives, last_opportunities)}
    for name in ("history", "trees"):
        model = common.fit_model(training, name)
        table = make_prediction_table(model, validation, planning, all_cycles=True)
        outcomes[name] = replay_advice(lives, decisions, table["replace_in"].to_numpy()[decisions.row_indices])
    comparison = fit_model_policies(model, failure_cost, interval)
    assert comparison is not None
    replacement_age = comparison.replacement_age // interval * interval
    outcomes["best_fixed_age"] = Outcomes.from_replacement_ages(lives, replacement_age)
    return pd.concat(
        pd.DataFrame(
            {
                "data": subset,
                "policy": policy,
                "cost": outcome.compute_costs(failure_cost),
                "service_time": outcome.service_times,
                "failures": outcome.has_failed,
                "wasted_cycles": lives.durations - outcome.end_ages,
            }
        )
        for policy, outcome in outcomes.items()
    )


def main(_: list[str]) -> None:
    options = FAILURE_COST.value, DECISION_INTERVAL.value, FOLD_COUNT.value
    jobs = [(subset, fold_index, *options) for subset in SUBSETS for fold_index in range(FOLD_COUNT.value)]
    engines = pd.concat(common.map_in_workers(replay_fold, jobs))
    groups = pd.concat([engines, engines.assign(data="pooled")]).groupby(["data", "policy"], sort=False)
    rates = groups["cost"].sum() / groups["service_time"].sum()
    table = pd.DataFrame({"excess": rates / rates.xs("perfect_foresight", level="policy") - 1, "rate": rates})
    table = table.assign(failures=groups["failures"].sum(), wasted_cycles=groups["wasted_cycles"].mean())
    common.save_results(table.reset_index(), OUTPUT_PATH.value)


if __name__ == "__main__":
    app.run(main)
