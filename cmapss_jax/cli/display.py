"""Output of result tables to a terminal, a pipe or a file."""

import functools
import json
import math
import sys
from typing import Any

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from cmapss_jax.api.urgency import most_urgent_first
from cmapss_jax.errors import escape_control_characters
from cmapss_jax.io.atomic import atomic_write
from cmapss_jax.io.writers import write_csv, write_table

_MAX_ROW_COUNT = 500
_MIN_FULL_TABLE_WIDTH = 130  # a narrower terminal omits `_SECONDARY_COLUMNS`
_SECONDARY_COLUMNS = [
    "p_value",
    "score_spread",
    "threshold",
    "fault_mode",
    "risk",
    "risk_limit",
    "cumulative_incidence",
]
_BINNED_SCOPE_TITLES = {
    "true_life_": "all cycles, by true RUL",
    "p_fail_": "observed failure fraction, by predicted probability",
}


def print_table(table: pd.DataFrame, title: str | None = None) -> None:
    """Prints a formatted table to standard output."""
    heading = _format_cell(title) if title else None
    rich_table = Table(title=heading, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for name, column in table.items():
        is_numeric = pd.api.types.is_numeric_dtype(column)
        rich_table.add_column(str(name), justify="right" if is_numeric else "left", overflow="fold", no_wrap=is_numeric)
    for row in table.itertuples(index=False):
        rich_table.add_row(*map(_format_cell, row))
    Console(width=None if sys.stdout.isatty() else 160).print(rich_table)


def emit_table(table: pd.DataFrame, out: str | None) -> None:
    """Writes `table` to `out`, or as CSV to a pipe, or prints its most urgent rows on a terminal."""
    if out:
        write_table(table, out)
    elif not sys.stdout.isatty():
        write_csv(table, sys.stdout.buffer)
    else:
        preview = most_urgent_first(table).head(_MAX_ROW_COUNT)
        constants = preview.filter(["horizon", "time_unit"])
        title = ", ".join(f"{name}: {_format_cell(column.iloc[0])}" for name, column in constants.items())
        preview = preview.drop(columns=constants.columns)
        preview = preview.loc[:, (preview.notna() & (preview.astype(str) != "")).any()]
        if Console().width < _MIN_FULL_TABLE_WIDTH:
            if "fault_mode" in preview:
                preview = preview.assign(mode=preview["fault_mode"].str.partition(":")[0])
            preview = preview.drop(columns=_SECONDARY_COLUMNS, errors="ignore")
        print_table(preview, title)
        if len(table) > len(preview):
            print(f"{len(table) - len(preview):,} less urgent rows are not shown. --out saves all rows.")


def show_metrics(metrics: pd.DataFrame, out: str | None) -> None:
    """Prints the table that `evaluate` returns, and saves it as nested JSON if `out` is given."""
    if out:
        nested_metrics: dict[str, Any] = {}
        for *keys, metric, value in metrics.itertuples(index=False):
            scope_metrics = functools.reduce(lambda parent, key: parent.setdefault(key, {}), keys, nested_metrics)
            scope_metrics[metric] = None if pd.isna(value) else value
        with atomic_write(out) as temporary_path:
            temporary_path.write_text(json.dumps(nested_metrics, indent=1) + "\n")
    for component, rows in metrics.groupby("component", sort=False) if "component" in metrics else [("", metrics)]:
        _print_metrics(rows, f"{component}: " if component else "")


def _print_metrics(metrics: pd.DataFrame, title_prefix: str) -> None:
    model_name = metrics["predictor"].iloc[0]  # the other predictors are baselines
    for title, rows in metrics.groupby(metrics["scope"].map(_get_scope_title), sort=False):
        if title in _BINNED_SCOPE_TITLES.values():
            table = rows[rows["predictor"] == model_name].pivot_table("value", "scope", "metric", sort=False)
        else:
            table = rows.pivot_table("value", "metric", "predictor", sort=False)
        print_table(table.reset_index(), f"{title_prefix}{title}")


def _get_scope_title(scope: str) -> str:
    titles = (title for prefix, title in _BINNED_SCOPE_TITLES.items() if scope.startswith(prefix))
    return next(titles, scope.replace("_", " "))


def _format_cell(value: Any) -> Text:
    if pd.isna(value) or value == math.inf:
        return Text("")
    if isinstance(value, pd.Timestamp):
        return Text(f"{value:%Y-%m-%d}")
    if isinstance(value, float):
        format_spec = ".1e" if abs(value) >= 1e9 else ".0f" if value % 1 == 0 else ".3f" if abs(value) < 2 else ".1f"
        return Text(format(value, format_spec))
    return Text(escape_control_characters(value))  # rich does not parse markup in a Text
