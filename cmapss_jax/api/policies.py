"""`compare_policies`: the held-out cost of a run's advice, beside that of the simple policies."""

import numpy as np
import pandas as pd

from cmapss_jax.api.components import ModelClasses, RunLike, for_each_component, resolve_run
from cmapss_jax.api.prediction import infer_time_unit_name
from cmapss_jax.configs.evaluation import PlanningConfig
from cmapss_jax.errors import InputError
from cmapss_jax.maintenance.policy_selection import PolicyComparison, fit_model_policies
from cmapss_jax.maintenance.replacement import AgePolicy
from cmapss_jax.rul.base import LifeModel
from cmapss_jax.runs.run import Run


@for_each_component
def compare_policies(
    run: RunLike,
    *,
    failure_cost: float = PlanningConfig.failure_cost,
    decision_interval: float | None = None,
    model: ModelClasses = None,
) -> pd.DataFrame:
    """Compares running to failure, the best fixed age and the model on the run's held-out training units.

    Args:
        run, failure_cost, decision_interval, model: As for `predict`.

    Returns:
        A row for each `policy`, with its `cost_rate` in preventive replacements per cycle, its `replacement_age`, and
        `selected`, which is 1 for the policy that gives the advice.
    """
    run = resolve_run(run, model)
    comparison = _fit_run_policies(run, PlanningConfig(failure_cost=failure_cost, decision_interval=decision_interval))
    if comparison is None:
        raise InputError(
            f"This run of {run.recipe.model} stores no held-out forecasts. Train --model=history, trees or wear."
        )
    table = pd.DataFrame(comparison.cost_rates.items(), columns=["policy", "cost_rate"])
    ages = [
        policy.replacement_age if isinstance(policy, AgePolicy) else np.nan for policy in comparison.policies.values()
    ]
    return table.assign(replacement_age=ages, selected=(table["policy"] == comparison.selected_name).astype(int))


def format_policy_summary(run: Run, planning: PlanningConfig) -> list[str]:
    """Formats the costs of `compare_policies` as sentences. The list is empty if the run has no held-out forecasts."""
    if (comparison := _fit_run_policies(run, planning)) is None:
        return []
    unit = infer_time_unit_name(run.recipe.columns.is_dated, run.recipe.columns.cycle)
    age_policy, costs = comparison.policies["fixed_age"], comparison.cost_rates
    assert isinstance(age_policy, AgePolicy)
    rounded_age = float(f"{age_policy.replacement_age:.3g}")
    age = f"under {rounded_age:,g} {unit}s" if np.isfinite(rounded_age) else "none"
    interval = unit if age_policy.decision_interval == 1 else f"{age_policy.decision_interval:g} {unit}s"
    baseline = "under the recorded replacements alone" if age_policy.has_schedule else "when running to failure"
    advice = {
        "run_to_failure": f"No policy clearly saves money, so the advice is to {age_policy.unplanned_advice}.",
        "fixed_age": "The model does not clearly beat the fixed age, so the advice is to replace at that age.",
        "model": "The advice follows the model.",
    }
    return [
        f"With a failure costing {planning.failure_cost:g} replacements and a decision every {interval}, the held-out "
        f"cost per 100 {unit}s is {100 * costs['run_to_failure']:.3g} {baseline}, {100 * costs['fixed_age']:.3g} with "
        f"the best fixed age ({age}), and {100 * costs['model']:.3g} with the model.",
        advice[comparison.selected_name],
    ]


def _fit_run_policies(run: Run, planning: PlanningConfig) -> PolicyComparison | None:
    if not isinstance(run.model, LifeModel):
        return None
    decision_interval = planning.resolve_defaults(run.model).decision_interval
    assert decision_interval is not None
    return fit_model_policies(run.model, planning.failure_cost, decision_interval)
