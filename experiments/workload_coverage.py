"""Measures the empirical coverage of the 90% intervals of `workload` and `plan`, in replays of held-out lives.

python -m experiments.workload_coverage    (about a minute)
python -m experiments.workload_coverage --logs=machine_logs    (about two minutes)

By default, models are fitted to a few of a fleet's failed units. The other units are repeatedly censored at random
ages and follow the advice, and each is succeeded by other held-out units. With `--logs`, a model of each component is
fitted to the records before each of several dates, and each machine follows the advice through its later lives.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from absl import app, flags

from cmapss_jax.api.distributions import make_workload_table
from cmapss_jax.api.prediction import predict_with_distribution
from cmapss_jax.configs.evaluation import PlanningConfig
from cmapss_jax.data.fleet import Fleet
from cmapss_jax.data.load import Source
from cmapss_jax.evaluation.backtest import compute_ages
from cmapss_jax.maintenance.replay import find_decisions, replay_advice
from cmapss_jax.rul.base import LifeModel
from cmapss_jax.survival.lives import make_lives
from experiments.common import RESULTS_DIRECTORY, fit_model, load_training_fleet, save_results

DATA = flags.DEFINE_string("data", "FD004", "A C-MAPSS subset, or a table with failed units.")
LOGS = flags.DEFINE_string("logs", None, "The directory of Microsoft's PdM tables, to use instead of --data.")
MODEL = flags.DEFINE_string("model", "trees", "The model to fit.")
SIZES = flags.DEFINE_list("sizes", ["10", "10", "30", "30", "100"], "Sizes of the models' disjoint training sets.")
DATES = flags.DEFINE_list("dates", ["2020-03-31", "2020-06-30", "2020-09-30"], "With --logs, the dates of the plans.")
REPETITION_COUNT = 20
RUNNING_UNIT_COUNT = 40


def replay_lives(fleet: Fleet, replace_in: np.ndarray, start_ages: np.ndarray, interval: float) -> np.ndarray:
    """Returns the time from `start_ages` [unit_count] until each life ends under `replace_in` [row_count]."""
    row_indices = np.flatnonzero(fleet.cycles >= start_ages[fleet.unit_index] - 1e-6)
    life_indices = fleet.unit_index[row_indices]
    decisions = find_decisions(life_indices, fleet.cycles[row_indices], interval, start_ages[life_indices])
    outcomes = replay_advice(make_lives(fleet), decisions, replace_in[row_indices][decisions.row_indices])
    return outcomes.end_ages - start_ages


def compare_counts(periods: pd.DataFrame, event: str, times: np.ndarray) -> Iterator[dict[str, object]]:
    """Yields the mean coverage, width, forecast and observed count, for the `times` of events of one kind."""
    totals = (times.reshape(-1, 1) <= periods["end"].to_numpy() + 1e-6).sum(axis=0)
    for column, counts in ((event, np.diff(totals, prepend=0)), (f"total_{event}", totals)):
        lower, upper = periods[f"{column}_low"], periods[f"{column}_high"]
        yield {
            "count": column,
            "coverage": ((lower <= counts) & (counts <= upper)).mean(),
            "width": (upper - lower).mean(),
            "forecast": periods[column].mean(),
            "observed": counts.mean(),
        }


def measure_coverage(model: LifeModel, fleet: Fleet, rng: np.random.Generator) -> pd.DataFrame:
    """Compares the workload for six periods of two horizons with replays of `fleet`, whose units all failed."""
    planning = PlanningConfig(horizon=2 * model.lifetimes.spans.horizon).resolve_defaults(model)
    interval = planning.decision_interval
    assert interval is not None
    table, forecast = predict_with_distribution(model, fleet, planning, all_cycles=True, warn=False)
    replace_in, rows = table["replace_in"].to_numpy(), []
    new_lives = replay_lives(fleet, replace_in, np.zeros(len(fleet.units)), interval)
    for _ in range(REPETITION_COUNT):
        # Sampling rows gives the length-biased lives of a fleet in its steady state.
        row_indices = rng.permutation(np.flatnonzero(fleet.cycles < new_lives[fleet.unit_index]))
        row_indices = row_indices[~pd.Index(fleet.unit_index[row_indices]).duplicated()][:RUNNING_UNIT_COUNT]
        periods = make_workload_table(model, table.iloc[row_indices], forecast.select_rows(row_indices), planning)
        start_ages = np.zeros(len(fleet.units))
        start_ages[fleet.unit_index[row_indices]] = fleet.cycles[row_indices]
        first_lives = replay_lives(fleet, replace_in, start_ages, interval)[fleet.unit_index[row_indices]]
        replacement_times = np.c_[first_lives, rng.choice(new_lives, (len(row_indices), 100))].cumsum(axis=1)
        rows += compare_counts(periods, "failures", (fleet.durations[fleet.unit_index] - fleet.cycles)[row_indices])
        rows += compare_counts(periods, "replacements", replacement_times)
    return pd.DataFrame(rows).groupby("count", as_index=False, sort=False).mean()


def measure_log_coverage(model: LifeModel, past: Fleet, full_fleet: Fleet, failure_cost: float) -> pd.DataFrame:
    """Compares the workload of `past` for 13 weeks with a replay of `full_fleet`, which has every life in the records.

    An advised replacement starts the machine's next recorded life early. A `failure_cost` of 1 keeps the records.
    """
    planning = PlanningConfig(horizon=7, failure_cost=failure_cost).resolve_defaults(model)
    assert planning.decision_interval is not None
    table, forecast = predict_with_distribution(model, past, planning, all_cycles=False, warn=False)
    periods = make_workload_table(model, table, forecast, planning, period_count=13)
    replace_in = predict_with_distribution(model, full_fleet, planning, True, False)[0]["replace_in"].to_numpy()
    start_ages = compute_ages(full_fleet, table["as_of"].max().to_datetime64())
    lives = pd.Series(replay_lives(full_fleet, replace_in, start_ages.clip(0), planning.decision_interval))
    times = (
        lives[full_fleet.durations > start_ages]
        .groupby(full_fleet.machine_index[full_fleet.durations > start_ages])
        .cumsum()
    )
    # The replay is complete only until the first machine reaches the end of its last recorded life.
    periods = periods[periods["end"] < times.groupby(full_fleet.machine_index[times.index]).max().min()]
    table = pd.DataFrame(compare_counts(periods, "replacements", times.to_numpy()) if len(periods) else [])
    return table.assign(period_count=len(periods))


def iterate_log_fleets(directory: Path) -> Iterator[tuple[str, str, LifeModel, Fleet, Fleet]]:
    """Yields each component and date, with a model and the running units at that date, and all recorded lives."""
    names = {"data": "errors", "failures": "failures", "replacements": "maint", "attributes": "machines"}
    paths: dict = {keyword: directory / f"PdM_{name}.csv" for keyword, name in names.items()}
    for component, date in itertools.product(("comp1", "comp2", "comp3", "comp4"), DATES.value):
        source = Source(**paths, component=component)
        past_source = dataclasses.replace(source, as_of=date)
        training, schema = past_source.for_training()
        model = fit_model(training, MODEL.value)
        columns = model.required_columns(schema)
        past = past_source.load_inference_data(columns, with_outcomes=False, all_lives=False)
        yield component, date, model, past, source.load_inference_data(columns, all_lives=True)


def main(_: list[str]) -> None:
    tables = []
    if LOGS.value:
        for component, date, model, past, full_fleet in iterate_log_fleets(Path(LOGS.value)):
            for failure_cost in (1, 5):
                table = measure_log_coverage(model, past, full_fleet, failure_cost)
                tables.append(table.assign(component=component, date=date, failure_cost=failure_cost))
    else:
        fleet = load_training_fleet(DATA.value)
        fleet = fleet.take_units(fleet.event_observed)
        rng = np.random.default_rng(0)
        ranks = rng.permutation(len(fleet.units))
        for start, stop in itertools.pairwise(np.cumsum([0, *map(int, SIZES.value)])):
            is_training = (start <= ranks) & (ranks < stop)
            model = fit_model(fleet.take_units(is_training), MODEL.value)
            table = measure_coverage(model, fleet.take_units(~is_training), rng)
            tables.append(table.assign(learned_from=is_training.sum(), held_out=(~is_training).sum()))
    name = Path(LOGS.value or DATA.value).name.partition(".")[0]
    save_results(pd.concat(tables), RESULTS_DIRECTORY / f"workload_coverage_{name}.csv")


if __name__ == "__main__":
    app.run(main)
