"""Regenerates the result tables of docs/benchmarks.md from experiments/results.

python -m experiments.manual_tables

The page's lines between `<!-- table: NAME -->` and `<!-- end table -->` are replaced by `TABLE_FACTORIES[NAME]()`.
"""

import json
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from absl import app

from experiments.common import RESULTS_DIRECTORY

PAGE_PATH = RESULTS_DIRECTORY.parents[1] / "docs" / "benchmarks.md"
TABLE_FACTORIES: dict[str, Callable[[], pd.DataFrame]] = {}


def register_table(factory: Callable[..., pd.DataFrame]) -> Callable[..., pd.DataFrame]:
    """Registers `make_NAME` as the factory of table NAME. Its result's index becomes the first column."""
    TABLE_FACTORIES[factory.__name__.removeprefix("make_")] = factory
    return factory


def read_results(name: str, query: str | None = None, directory: Path = RESULTS_DIRECTORY) -> pd.DataFrame:
    results = pd.read_csv(directory / f"{name}.csv")
    return results.query(query) if query else results


def format_rows(results: pd.DataFrame, template: str) -> pd.Series:
    """Formats each row with a `str.format` template over its columns."""
    return pd.Series([template.format(**row) for row in results.to_dict("records")], results.index)


def select_columns(results: pd.DataFrame, index: str, templates: dict[str, str]) -> pd.DataFrame:
    """Returns one formatted column per template, with one row per result."""
    results = results.set_index(index, drop=False)
    return pd.DataFrame({header: format_rows(results, template) for header, template in templates.items()})


def pivot_cells(results: pd.DataFrame, index: str, column: str, template: str) -> pd.DataFrame:
    """Pivots formatted rows in order of appearance, and joins those that share a cell with slashes."""
    cells = format_rows(results, template).groupby([results[index], results[column]]).agg(" / ".join)
    return cells.unstack().reindex(index=results[index].unique(), columns=results[column].unique()).rename_axis(index)


def pivot_differences(results: pd.DataFrame, index: str, column: str) -> pd.DataFrame:
    """Pivots benchmark means, each with the interval of its difference from the reference."""
    template = "{mean:.1f} ({difference_low:+.2f} to {difference_high:+.2f})"
    return pivot_cells(results, index, column, template).replace(r" \(\+nan.*", "", regex=True)


@register_table
def make_cmapss_rmse() -> pd.DataFrame:
    results = read_results("leaderboard", "metric == 'rmse'")
    means = results.groupby("model")["mean"].mean().sort_values()
    table = pivot_cells(results, "model", "data", "{mean:.2f} ± {std:.2f}").replace(" ± nan", "", regex=True)
    seed_counts = results.groupby("model")["seeds"].min()
    return table.assign(mean=means.map("{:.2f}".format), seeds=seed_counts.astype(str)).loc[means.index]


@register_table
def make_cmapss_metrics() -> pd.DataFrame:
    results = read_results("leaderboard", "model in ['history', 'wear', 'trees']")
    decimals = {"score": 0, "rmse_of_capped_forecast": 1, "rmse_uncapped": 1, "coverage": 2, "width": 1}
    decimals |= {"coverage_uncapped": 2, "width_uncapped": 1}
    return pd.concat(
        pivot_cells(results[results["metric"] == metric], "metric", "model", f"{{mean:.{count}f}}")
        for metric, count in decimals.items()
    )


@register_table
def make_cross_validation() -> pd.DataFrame:
    coverage = read_results("life_cv", "metric == 'coverage' and model == 'history'")
    table = pivot_differences(read_results("life_cv", "metric == 'rmse'"), "data", "model")
    table["AgeAlone"] = table["AgeAlone"].str.split().str[0]
    return table.join(select_columns(coverage, "data", {"history coverage": "{mean:.2f}"}))


@register_table
def make_small_training_sets() -> pd.DataFrame:
    results = read_results("hard_training_sets")
    results["model"] += " on " + results["data"]
    return pivot_cells(results, "case", "model", "{rmse:.1f} ({coverage:.2f})")


@register_table
def make_maintenance() -> pd.DataFrame:
    results = read_results("maintenance", "policy != 'perfect_foresight'")
    totals = {"failures": "{failures}", "wasted cycles": "{wasted_cycles:.1f}"}
    pooled = select_columns(results.query("data == 'pooled'"), "policy", totals)
    return pivot_cells(results, "policy", "data", "{excess:.1%}").join(pooled)


@register_table
def make_fleet_backtests() -> pd.DataFrame:
    results = read_results("fleet_backtests")
    results[["fixed_age", "model"]] = results[["fixed_age", "model"]].div(results["run_to_failure"], axis=0)
    templates = {"fixed age": "{fixed_age:.2f}", "advice": "{model:.2f}"}
    return select_columns(results, "fleet", templates | {"advice / better simple policy": "{over_best_simple:.2f}"})


@register_table
def make_fleets() -> pd.DataFrame:
    results = read_results("measured_fleets").eval("baseline = brier / over_best_baseline")
    templates = {"units": "{units}", "failures": "{failures}", "baseline Brier score": "{baseline:.4f}"}
    templates["history expected / observed"] = "{forecast_over_observed:.2f}"
    table = select_columns(results.query("model == 'history'"), "fleet", templates)
    table = pivot_cells(results, "fleet", "model", "{over_best_baseline:.2f}").join(table)
    log_ratios = np.log(results["over_best_baseline"]).groupby(results["model"]).mean()
    table.loc["geometric mean"] = np.exp(log_ratios).map("{:.2f}".format)
    return table


@register_table
def make_ncmapss() -> pd.DataFrame:
    templates = {"RMSE in flights": "{rmse:.1f}", "coverage": "{coverage:.2f}", "Weibull RMSE": "{age_rmse:.1f}"}
    return select_columns(read_results("ncmapss_flights"), "model", {"settings": "{settings}"} | templates)


@register_table
def make_detection() -> pd.DataFrame:
    results = read_results("detection_cv").groupby(["method", "data"], as_index=False).mean()
    means = results.groupby("method", as_index=False).mean(numeric_only=True).sort_values("lead", ascending=False)
    templates = {"mean": "{lead:.1f} ({auroc:.3f})", "fisher's gain": "{fisher_gain_low:.0f} to {fisher_gain_high:.0f}"}
    return select_columns(means, "method", templates).join(pivot_cells(results, "method", "data", "{lead:.0f}"))


@register_table
def make_fitted_thresholds() -> pd.DataFrame:
    results = read_results("detection_cv", "method in ['fisher', 'pca']").groupby(["method", "data"]).mean()
    means = results.groupby("method", as_index=False).mean().eval("rate = own_false_alarms / units")
    templates = {"mean lead": "{own_lead:.1f}", "false alarms": "{rate:.1%}"}
    return select_columns(means, "method", templates | {"fault mode matches the sign of phi": "{mode_agreement:.1%}"})


@register_table
def make_detection_fleets() -> pd.DataFrame:
    results = read_results("detection_fleets")
    templates = {"failures": "{failures}", "units at risk": "{could_be_early}", "horizon": "{horizon:.0f}"}
    table = select_columns(results.query("model == 'fisher'"), "fleet", templates)
    for header, column in {"caught": "with_an_alarm", "false alarms": "early", "lead": "median_lead"}.items():
        table = table.join(pivot_cells(results.assign(header=header), "fleet", "header", f"{{{column}:.0f}}"))
    return table.replace("nan / nan", "")


@register_table
def make_detection_robustness(directory: Path = RESULTS_DIRECTORY) -> pd.DataFrame:
    results = read_results("fisher_claims", "test == 'robustness' and model != 'difference'", directory)
    results = results.pivot(index=["case", "model"], columns="metric", values="mean").reset_index()
    results[["preset", "corruption"]] = results["case"].str.split(expand=True)
    results["model"] += results["preset"].map({"default": "", "paper": ":paper"})
    return pivot_cells(results, "model", "corruption", "{lead:.0f} ({auroc:.3f})")


@register_table
def make_caelstm_paper(directory: Path = RESULTS_DIRECTORY) -> pd.DataFrame:
    results = read_results("paper", "metric in ['rmse', 'mae', 'score', 'rmse_uncapped']", directory)
    table = pivot_cells(results, "data", "metric", "{mean:.1f} ({low:.1f} to {high:.1f})")
    reported = read_results("reported", "model == 'caelstm'").assign(header="reported rmse / mae / score")
    return table.join(pivot_cells(reported, "data", "header", "{reported:.2f}"))


@register_table
def make_caelstm_comparison(directory: Path = RESULTS_DIRECTORY) -> pd.DataFrame:
    results = read_results("comparison", "metric in ['rmse', 'score']", directory)
    results["model"] = results["model"].str.removesuffix(":paper")
    rmse = pivot_differences(results.query("metric == 'rmse'"), "model", "data").add_suffix(" RMSE")
    scores = pivot_cells(results.query("metric == 'score'").assign(header="score"), "model", "header", "{mean:.0f}")
    reported = read_results("reported", "metric == 'rmse'").assign(header="reported RMSE")
    reported = reported[reported["data"].isin(results["data"])]
    return rmse.join([scores, pivot_cells(reported, "model", "header", "{reported:.2f}")])


@register_table
def make_caelstm_ablation(directory: Path = RESULTS_DIRECTORY) -> pd.DataFrame:
    results = read_results("ablation", "metric == 'rmse_near_failure'", directory)
    return pivot_differences(
        results.assign(ablation=results["settings"].astype("str").fillna("none")), "ablation", "data"
    )


@register_table
def make_caelstm_sweeps(directory: Path = RESULTS_DIRECTORY) -> pd.DataFrame:
    results = read_results("sweeps", "metric == 'rmse_near_failure'", directory).dropna(subset="settings")
    results[["sweep", "value"]] = results["settings"].str.split("=", expand=True)
    values = pivot_cells(results.query("data == 'FD001'").assign(header="values"), "sweep", "header", "{value}")
    return values.join(pivot_cells(results, "sweep", "data", "{mean:.1f}"))


@register_table
def make_fisher_claims(directory: Path = RESULTS_DIRECTORY) -> pd.DataFrame:
    results = read_results("fisher_claims", "test != 'robustness'", directory)
    table = pivot_cells(results, "metric", "model", "{mean:.3f} ({low:.3f} to {high:.3f})")
    return table[["fisher", "vae", "difference"]].replace(r" \(nan.*", "", regex=True)  # one seed has no interval


def read_transfer_results() -> pd.DataFrame:
    names = {"history": "transfer_test", "trees": "transfer_test_trees"}
    return pd.concat([read_results(name).assign(model=model) for model, name in names.items()], ignore_index=True)


@register_table
def make_transfer_pairs() -> pd.DataFrame:
    results = read_transfer_results().query("study == 'pairs' and model == 'history'")
    return pivot_cells(results, "source", "target", "{rmse:.1f} ({coverage:.2f})").sort_index(axis=1)


@register_table
def make_transfer_few() -> pd.DataFrame:
    results = read_transfer_results()
    labels = {"few": "ten with FD001", "target alone": "ten alone", "source alone": "FD001 alone"}
    labels |= {"unrelated": "ten with an unrelated fleet, first draw", "pairs": "mean of the 12 pairs above"}
    results["study"] = results["study"].map(labels)
    means = results.groupby(["study", "model"], as_index=False)[["rmse", "coverage"]].mean()
    return pivot_cells(means, "study", "model", "{rmse:.1f} ({coverage:.2f})")


@register_table
def make_bad_data() -> pd.DataFrame:
    results = read_results("bad_data")
    is_step = results["case"].str.startswith("step")
    is_shown = results["case"].str.startswith("on ") | ((results["data"] == "FD001") & ~is_step)
    results = pd.concat([results[is_shown], results[is_step].nlargest(1, "rmse_capped")])
    results["training set: case"] = results["data"] + ": " + results["case"]
    templates = {"RMSE": "{rmse_capped:.1f}", "coverage": "{coverage:.2f}", "late": "{late:.0%}"}
    return select_columns(results, "training set: case", templates | {"noted": "{noted:.0%}"})


@register_table
def make_workload() -> pd.DataFrame:
    fleets = ("FD004", "FD003", "batteries_mit")
    results = pd.concat(read_results(f"workload_coverage_{fleet}").assign(fleet=fleet) for fleet in fleets)
    results = results.assign(period_count=1).reset_index()
    results["training lives"] = format_rows(results, "{fleet}: {learned_from}")
    logs = read_results("workload_coverage_machine_logs")
    logs["training lives"] = format_rows(logs, "machine_logs: to {date}")
    results = pd.concat([results, logs]).eval("covered_count = coverage * period_count")
    totals = results.groupby(["training lives", "count"], as_index=False, sort=False)[
        ["covered_count", "period_count"]
    ].sum()
    totals["coverage"] = totals["covered_count"] / totals["period_count"]
    return pivot_cells(totals, "training lives", "count", "{coverage:.2f}")


@register_table
def make_frameworks() -> pd.DataFrame:
    results = json.loads((RESULTS_DIRECTORY / "speed.json").read_text("utf-8"))
    timings = pd.DataFrame(
        {"task": task, "framework": re.sub("^(torch|keras)_.*", r"\1", variant), **timing}
        for task, variants in results["timings"].items()
        for variant, timing in variants.items()
    ).eval("milliseconds = 1000 * seconds")
    fastest = timings.loc[timings.groupby(["task", "framework"], sort=False)["seconds"].idxmin()]
    table = pivot_cells(fastest, "task", "framework", "{milliseconds:.1f} ms ({compile_seconds:.1f} s)")
    return table.assign(speedup=pd.Series(results["speedup"]).map("{:.2f}".format))


@register_table
def make_commands() -> pd.DataFrame:
    results = read_results("commands")
    results["command"] = "`" + results["command"].str.replace(r" --out=\S+|\.\./", "", regex=True) + "`"
    templates = {"cold, s": "{first_seconds:.1f}", "warm, s": "{seconds:.1f}", "peak GB": "{peak_gb:.1f}"}
    return select_columns(results, "command", templates)


def format_markdown(table: pd.DataFrame) -> str:
    table = table.fillna("").reset_index()
    header, *rows = (f"| {' | '.join(row)} |\n" for row in [table.columns, *table.to_numpy()])
    return header + "|---" * table.shape[1] + "|\n" + "".join(rows)


def update_tables(page: str) -> str:
    """Returns `page` with each marked table regenerated."""
    return re.sub(
        r"(<!-- table: (\w+) -->\n).*?(?=<!-- end table -->)",
        lambda match: f"{match[1]}{format_markdown(TABLE_FACTORIES[match[2]]())}\n",
        page,
        flags=re.DOTALL,
    )


def main(_: list[str]) -> None:
    PAGE_PATH.write_text(update_tables(PAGE_PATH.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    app.run(main)
