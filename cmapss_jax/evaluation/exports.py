"""A benchmark's results for other tools: Markdown and LaTeX tables, and learning curves for TensorBoard."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from cmapss_jax.errors import escape_control_characters
from cmapss_jax.evaluation.trials import ResultCache, Trial
from cmapss_jax.io.atomic import atomic_write
from cmapss_jax.training.tensorboard import open_epoch_writer

_DESCRIPTION = "cmapss_jax benchmark: mean and standard deviation over seeds"
_SIGNIFICANT_DIGIT_COUNT = 4


def write_document_table(table: pd.DataFrame, path: str | Path) -> None:
    """Writes mean ± std, with a row per metric and model and a column per dataset: LaTeX for .tex, else Markdown."""
    labels = (table["model"] + " " + table["settings"]).str.strip()
    values = dict(zip(zip(table["metric"], labels, table["data"]), map(_format_cell, table["mean"], table["std"])))
    dataset_names = table["data"].unique()
    cells = [["metric", "model", *dataset_names]] + [
        [metric, label, *(values.get((metric, label, name), "") for name in dataset_names)]
        for metric in table["metric"].unique()
        for label in labels[table["metric"] == metric].unique()
    ]
    format_table = _format_latex if Path(path).suffix.lower() == ".tex" else _format_markdown
    with atomic_write(path) as temporary_path:
        lines = format_table([list(map(escape_control_characters, row)) for row in cells])
        temporary_path.write_text("\n".join(lines) + "\n", "utf-8")


def write_learning_curves(trials: Sequence[Trial], cache: ResultCache, directory: Path) -> None:
    """Writes one TensorBoard run for each finished trial, seed and fold, whichever process or host trained it."""
    for trial in trials:
        trial_directory = directory / _make_file_name(trial.dataset.name) / _make_file_name(trial.label)
        for seed, results in cache.load_finished_seeds(trial).items():
            for fold_index, result in zip(trial.dataset.fold_indices, results):
                # The key separates the runs of changed data or code. An unchanged run is not logged twice.
                run_directory = trial_directory / f"seed_{seed}_fold_{fold_index}_{trial.cache_key[:6]}"
                if result["log"]["epoch"] and not run_directory.exists():
                    with open_epoch_writer(run_directory) as write_epoch:
                        for row in pd.DataFrame(result["log"]).to_dict("records"):
                            write_epoch(row.pop("member"), row.pop("epoch"), row)


def _make_file_name(label: str) -> str:
    return re.sub(r"^\.|[^\w.=-]+", "_", label)[-200:]


def _format_cell(mean: float, std: float) -> str:
    if not np.isfinite(mean):
        return ""
    decimal_count = max(0, _SIGNIFICANT_DIGIT_COUNT - len(str(int(abs(mean)))))
    return " ± ".join(f"{value:.{decimal_count}f}" for value in (mean, std) if np.isfinite(value))


def _format_markdown(cells: list[list[str]]) -> list[str]:
    reserved = r"[\\`*|<>\[\]&$~]|(?<![^\W_])_|_(?![^\W_])"  # an underscore within a word is no markup
    header, *body = ("| " + " | ".join(re.sub(reserved, r"\\\g<0>", cell) for cell in row) + " |" for row in cells)
    return [f"<!-- {_DESCRIPTION} -->", "", header, "|---|---|" + "--:|" * (len(cells[0]) - 2), *body]


def _format_latex(cells: list[list[str]]) -> list[str]:
    styler = pd.DataFrame(cells[1:], columns=cells[0]).style.hide()
    styler.format(escape="latex").format_index(escape="latex", axis=1)
    tabular = styler.to_latex(column_format="ll" + "r" * (len(cells[0]) - 2), hrules=True)
    return [f"% {_DESCRIPTION}. Requires booktabs.", *tabular.replace("±", r"$\pm$").splitlines()]
