"""Schedule the advised jobs by week, and forecast which spares to order and when."""

from absl.flags import FlagValues

import cmapss_jax
from cmapss_jax.cli import flags
from cmapss_jax.configs.evaluation import PlanningConfig
from cmapss_jax.configs.plan import PlanConfig
from cmapss_jax.settings import get_field_specs


def define_flags(flag_values: FlagValues) -> None:
    flags.define_string(flag_values, "run", "The run directory.", required=True)
    flags.define_data_flags(flag_values, "test")
    flags.define_string(flag_values, "until", get_field_specs(PlanConfig)["until"].help, required=True)
    flags.define_fields(flag_values, PlanConfig, exclude=("until",))
    flags.define_fields(flag_values, PlanningConfig, exclude=("horizon", "rul_cap"))
    flags.define_string(flag_values, "out", "The directory for jobs.csv, spares.csv and plan.html.", required=True)
    flags.define_overwrite(flag_values)


def run_command(flag_values: FlagValues) -> None:
    flags.configure_jax()
    from cmapss_jax.cli.display import print_table

    spares = cmapss_jax.plan(**flags.get_keywords(flag_values)).spares.groupby("component", sort=False)
    summary = spares[["demand", "demand_low", "demand_high", "baseline_demand"]].last()
    summary = summary.assign(order_now=spares["order"].first(), order_total=spares["order"].sum())
    print_table(summary.reset_index(), "Spares up to --until")
