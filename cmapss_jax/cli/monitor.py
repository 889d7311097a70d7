"""Check a run and its data for outages and drift, and list the changes since a date. Exit status 3: a check fired."""

import sys

from absl.flags import FlagValues

import cmapss_jax
from cmapss_jax.cli import flags
from cmapss_jax.configs.evaluation import PlanningConfig

_ALARM_EXIT_STATUS = 3
_MAX_ROW_COUNT = 20


def define_flags(flag_values: FlagValues) -> None:
    flags.define_string(flag_values, "run", "The run directory.", required=True)
    flags.define_data_flags(flag_values, "test")
    flags.define_string(flag_values, "since", "The first date of the monitored window.", required=True)
    flags.define_fields(flag_values, PlanningConfig, exclude=("coverage", "rul_cap"))
    flags.define_string(flag_values, "out", "A JSON file to write, with every row of each table.")
    flags.define_overwrite(flag_values)


def run_command(flag_values: FlagValues) -> None:
    flags.configure_jax()
    from cmapss_jax.cli.display import print_table

    result = cmapss_jax.monitor(**flags.get_keywords(flag_values))
    for title, table in (("Changes", result.changes), ("Stale units", result.stale_units)):
        if len(table):
            leading_rows = table.groupby("component").head(max(_MAX_ROW_COUNT // table["component"].nunique(), 1))
            print_table(leading_rows, f"{title}: {len(leading_rows):,} of {len(table):,}")
    if len(result.scores):
        print_table(result.scores, "Forecasts against outcomes")
    statuses = result.checks["fired"].map({True: "FIRED", False: "ok"})
    print_table(result.checks[["component", "check"]].assign(status=statuses, detail=result.checks["detail"]), "Checks")
    print(result.advice)
    if result.has_alarm:
        sys.exit(_ALARM_EXIT_STATUS)
