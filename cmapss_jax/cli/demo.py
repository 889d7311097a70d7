"""Train both default models on a simulated fleet and write a report, offline."""

from absl.flags import FlagValues

from cmapss_jax.cli import flags


def define_flags(flag_values: FlagValues) -> None:
    flags.define_string(flag_values, "data", "FD001 to FD004, to use C-MAPSS instead of the simulated fleet.")
    flags.define_data_dir(flag_values)
    help = "A new directory for the runs and the report. Default: cmapss-demo, with a number if that exists."
    flags.define_string(flag_values, "out", help)


def run_command(flag_values: FlagValues) -> None:
    flags.configure_jax()
    from cmapss_jax.demo import run_demo

    print(run_demo(**flags.get_keywords(flag_values)))
