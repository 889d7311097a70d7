"""Compare models across datasets, seeds and hyperparameters, with paired differences."""

import sys

from absl.flags import FlagValues

import cmapss_jax
from cmapss_jax.cli import flags
from cmapss_jax.configs.evaluation import EvaluationConfig, ParallelConfig
from cmapss_jax.errors import InputError

_SUMMARY_METRICS = ("rmse", "coverage", "brier", "lead", "own_false_alarm_rate", "auroc")
_SUMMARY_COLUMNS = ("model", "seed", "value", "seeds", "mean", "std", "difference", "difference_low", "difference_high")


def define_flags(flag_values: FlagValues) -> None:
    help = "Tables, directories or C-MAPSS subsets, separated by commas and evaluated separately. Repeat it to pool."
    flags.define_multi_string(flag_values, "data", help, required=True)
    flags.define_reader_flags(flag_values)
    flags.define_outcome_flags(flag_values)
    help = "Model names, or package.module:Class. Append :paper for a preset. Each is compared with the first."
    flags.define_string(flag_values, "models", help, default="history,trees")
    flags.define_string(flag_values, "seeds", "Seeds, separated by commas.", default="0,1,2")
    help = "A hyperparameter and its values, as window=20,30. Repeat it for a grid search."
    flags.define_multi_string(flag_values, "vary", help)
    flags.define_fields(flag_values, EvaluationConfig)
    flags.define_fields(flag_values, ParallelConfig)
    help = "The directory of finished trials, which are not rerun. Default: in your cache directory."
    flags.define_string(flag_values, "cache", help)
    flags.define_string(flag_values, "metrics", "The metrics to report, separated by commas. Default: all.")
    flags.define_bool(flag_values, "per_seed", "Output each seed's value instead of the statistics over seeds.")
    flags.define_string(flag_values, "tensorboard_dir", "A directory in which to log learning curves for TensorBoard.")
    help = "A CSV file, or .md or .tex for mean and std. Default: the main metrics on a terminal, or CSV to a pipe."
    flags.define_string(flag_values, "out", help)
    flags.define_overwrite(flag_values)


def run_command(flag_values: FlagValues) -> None:
    if flag_values.judge == "test" and flag_values["folds"].present:
        raise InputError("--judge=test uses no folds. Pass only one of --folds and --judge=test.")
    flags.configure_jax()
    from cmapss_jax.cli.display import print_table
    from cmapss_jax.io.writers import write_csv

    keywords = flags.get_keywords(flag_values)
    data = keywords.pop("data")
    table = cmapss_jax.benchmark(data if isinstance(data, str) else [data], **keywords)  # a nested list is pooled
    if not (flag_values.out or sys.stdout.isatty()):
        write_csv(table, sys.stdout.buffer, decimals=6)
        return
    summary = table if flag_values.metrics else table[table["metric"].isin(_SUMMARY_METRICS)]
    summary = summary.assign(model=summary["model"] + " " + summary["settings"])
    summary = summary.filter(_SUMMARY_COLUMNS).rename(columns=lambda name: name.removeprefix("difference_"))
    for title, rows in summary.groupby(table["data"] + ": " + table["metric"], sort=False):
        print_table(rows.dropna(axis=1, how="all"), str(title))
