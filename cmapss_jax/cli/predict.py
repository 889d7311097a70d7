"""Predict each unit's remaining useful life (RUL) and replacement time."""

from absl.flags import FlagValues

import cmapss_jax
from cmapss_jax.cli import flags
from cmapss_jax.configs.evaluation import HorizonsConfig, PlanningConfig


def define_flags(flag_values: FlagValues) -> None:
    flags.define_inference_flags(flag_values)
    flags.define_fields(flag_values, PlanningConfig, exclude=("horizon",))
    flags.define_fields(flag_values, HorizonsConfig)
    flags.define_bool(flag_values, "explain", "Add the inputs with the largest effect on each prediction, in cycles.")


def run_command(flag_values: FlagValues) -> None:
    flags.configure_jax()
    from cmapss_jax.cli.display import emit_table

    keywords = flags.get_keywords(flag_values)
    out = keywords.pop("out", None)
    emit_table(cmapss_jax.predict(**keywords), out)
