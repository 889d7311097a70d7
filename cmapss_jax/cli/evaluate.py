"""Evaluate a run, or external predictions, against observed outcomes."""

from absl.flags import FlagValues

import cmapss_jax
from cmapss_jax.cli import flags
from cmapss_jax.configs.evaluation import PlanningConfig
from cmapss_jax.settings import get_field_specs


def define_flags(flag_values: FlagValues) -> None:
    flags.define_string(flag_values, "run", "The run directory.")
    help = "Instead of --run: a table with the columns unit and rul, and optionally other columns of predict."
    flags.define_string(flag_values, "predictions", help)
    flags.define_data_flags(flag_values, "test", required=False)
    flags.define_outcome_flags(flag_values, with_truth=True)
    flags.define_string(flag_values, "out", "A JSON file for the metrics.")
    for name in ("rul_cap", "horizon"):
        flags.define_field(flag_values, name, get_field_specs(PlanningConfig)[name])


def run_command(flag_values: FlagValues) -> None:
    flags.configure_jax()
    from cmapss_jax.cli.display import show_metrics

    keywords = flags.get_keywords(flag_values)
    out = keywords.pop("out", None)
    show_metrics(cmapss_jax.evaluate(**keywords), out)
