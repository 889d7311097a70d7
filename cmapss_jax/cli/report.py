"""Write a fleet report as one self-contained HTML page."""

from absl.flags import FlagValues

import cmapss_jax
from cmapss_jax.cli import flags
from cmapss_jax.configs.evaluation import PlanningConfig
from cmapss_jax.errors import escape_control_characters


def define_flags(flag_values: FlagValues) -> None:
    flags.define_multi_string(flag_values, "run", "A run of a RUL model or a detector, or one of each.", required=True)
    flags.define_data_flags(flag_values, "test")
    flags.define_outcome_flags(flag_values, with_truth=True)
    flags.define_string(flag_values, "out", "The HTML file to write.", required=True)
    flags.define_overwrite(flag_values)
    flags.define_fields(flag_values, PlanningConfig, exclude=("rul_cap",))
    help = "The date, or the number of cycles ahead, at which the workload ends. Default: six periods of --horizon."
    flags.define_string(flag_values, "until", help)


def run_command(flag_values: FlagValues) -> None:
    flags.configure_jax()
    keywords = flags.get_keywords(flag_values)
    print(escape_control_characters(cmapss_jax.report(keywords.pop("run"), **keywords)))
