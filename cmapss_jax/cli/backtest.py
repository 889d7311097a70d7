"""Replay the replacement advice on recorded history, and compare its cost with simple policies."""

import sys

from absl.flags import FlagValues

import cmapss_jax
from cmapss_jax.cli import flags
from cmapss_jax.configs.common import SeedConfig
from cmapss_jax.configs.evaluation import BacktestConfig, PlanningConfig


def define_flags(flag_values: FlagValues) -> None:
    flags.define_data_flags(flag_values, "training")
    flags.define_outcome_flags(flag_values)
    flags.define_fields(flag_values, BacktestConfig)
    flags.define_fields(flag_values, PlanningConfig, exclude=("coverage", "horizon", "rul_cap"))
    flags.define_string(flag_values, "model", "One of history, trees and wear.", default="history")
    flags.define_fields(flag_values, SeedConfig)
    help = "The table or HTML page to write. Default: a table on a terminal, or CSV to a pipe."
    flags.define_string(flag_values, "out", help)
    flags.define_overwrite(flag_values)


def run_command(flag_values: FlagValues) -> None:
    flags.configure_jax()
    from cmapss_jax.cli.display import print_table
    from cmapss_jax.io.writers import write_csv
    from cmapss_jax.reporting.backtest_page import COST_DECIMALS

    table = cmapss_jax.backtest(**flags.get_keywords(flag_values))
    if not (flag_values.out or sys.stdout.isatty()):
        write_csv(table, sys.stdout.buffer, decimals=COST_DECIMALS)
        return
    costs = 100 * table[["cost_rate", "cost_rate_low", "cost_rate_high"]].set_axis(["cost", "low", "high"], axis=1)
    summary = table[["component", "policy"]].join([costs, table[["failure_count", "replacement_count"]]])
    print_table(summary, f"Cost per 100 {table['time_unit'].iloc[0]}s, in planned replacements")
