"""Write a simulated run-to-failure fleet with the 26 C-MAPSS columns, or a plant's maintenance logs."""

from absl.flags import FlagValues

import cmapss_jax
from cmapss_jax.cli import flags
from cmapss_jax.configs.common import SimulationConfig
from cmapss_jax.errors import escape_control_characters, logger
from cmapss_jax.settings import get_field_specs


def define_flags(flag_values: FlagValues) -> None:
    flags.define_field(flag_values, "units", get_field_specs(SimulationConfig)["units"], required=True)
    help = "The file to write: .csv, .parquet, or .txt for the C-MAPSS format. With --logs, a directory."
    flags.define_string(flag_values, "out", help, required=True)
    flags.define_fields(flag_values, SimulationConfig, exclude=("units",))
    flags.define_bool(flag_values, "logs", "Write a year of errors, failures, replacements and machines instead.")
    flags.define_overwrite(flag_values)


def run_command(flag_values: FlagValues) -> None:
    flags.configure_jax()
    cmapss_jax.simulate(**flags.get_keywords(flag_values))
    out = escape_control_characters(flag_values.out)
    description = "machines' logs" if flag_values.logs else "engines, each run to failure,"
    logger.info(f"Wrote {flag_values.units:,} simulated {description} to {out}.")
