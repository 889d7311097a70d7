"""Segment records into lives, and write the table that the other commands use."""

from absl.flags import FlagValues

import cmapss_jax
from cmapss_jax.cli import flags


def define_flags(flag_values: FlagValues) -> None:
    flags.define_data_flags(flag_values, "training")
    flags.define_outcome_flags(flag_values)
    flags.define_string(flag_values, "out", "The table to write: .csv, .csv.gz or .parquet.", required=True)
    flags.define_overwrite(flag_values)


def run_command(flag_values: FlagValues) -> None:
    cmapss_jax.prepare(**flags.get_keywords(flag_values))
