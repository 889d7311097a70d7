"""Compute each unit's anomaly score, alarm and contributing sensors."""

from absl.flags import FlagValues

import cmapss_jax
from cmapss_jax.cli import flags


def define_flags(flag_values: FlagValues) -> None:
    flags.define_inference_flags(flag_values)


def run_command(flag_values: FlagValues) -> None:
    flags.configure_jax()
    from cmapss_jax.cli.display import emit_table

    keywords = flags.get_keywords(flag_values)
    out = keywords.pop("out", None)
    emit_table(cmapss_jax.detect(**keywords), out)
