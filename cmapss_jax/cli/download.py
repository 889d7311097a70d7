"""Download and verify NASA's C-MAPSS files."""

from absl.flags import FlagValues

import cmapss_jax
from cmapss_jax.cli import flags
from cmapss_jax.errors import escape_control_characters


def define_flags(flag_values: FlagValues) -> None:
    flags.define_data_dir(flag_values)


def run_command(flag_values: FlagValues) -> None:
    print(f"NASA's files are in {escape_control_characters(cmapss_jax.download(flag_values.data_dir))}")
