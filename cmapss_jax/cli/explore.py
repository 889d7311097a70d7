"""Summarize a dataset before training, as one HTML page."""

from absl.flags import FlagValues

import cmapss_jax
from cmapss_jax.cli import flags
from cmapss_jax.errors import escape_control_characters


def define_flags(flag_values: FlagValues) -> None:
    flags.define_data_flags(flag_values, "training")
    flags.define_outcome_flags(flag_values)
    flags.define_string(flag_values, "out", "The HTML file to write.", required=True)
    flags.define_overwrite(flag_values)


def run_command(flag_values: FlagValues) -> None:
    flags.configure_jax()
    print(escape_control_characters(cmapss_jax.explore(**flags.get_keywords(flag_values))))
