"""Runs of several components: their selection, a call for each, and the combination of their predictions."""

import contextlib
import functools
import logging
from collections.abc import Callable, Generator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cmapss_jax.data.components import ALL_COMPONENTS, COMPONENT_OPTIONS, get_component_name
from cmapss_jax.data.event_tables import ANY_COMPONENT
from cmapss_jax.errors import InputError, escape_control_characters, filter_messages, format_names
from cmapss_jax.io.readers import cache_tables
from cmapss_jax.models.registry import ModelLike
from cmapss_jax.rul.forecast import Forecast
from cmapss_jax.runs.run import MultiComponentRun, Run
from cmapss_jax.runs.storage import load_run
from cmapss_jax.survival.competing_risks import compute_cumulative_incidence

_OPTIONAL_FLAGS = {"failed": 0, "in_service": 1}  # a table omits a column that has this value throughout
_TIME_COUNT = 33  # points of the integration grid, from 0 to the horizon
_BATCH_ROW_COUNT = 20_000

type RunLike = Run | MultiComponentRun | str | Path
type ModelClasses = ModelLike | Sequence[ModelLike] | None


def open_run(run: RunLike, model: ModelClasses = None) -> Run | MultiComponentRun:
    """Returns `run`, loading it first if it is a directory."""
    return run if isinstance(run, Run | MultiComponentRun) else load_run(run, model)


def resolve_run(run: RunLike, model: ModelClasses = None, component: str | None = None) -> Run:
    """Returns the one run that `split_run` gives for `component`, and raises `InputError` if there are several."""
    runs, _ = split_run(run, model, {"component": component})
    if len(runs) > 1:
        raise InputError(f"This run has the components {format_names(runs)}. Select one with --component.")
    return next(iter(runs.values()))


def split_run(
    run: RunLike, model: ModelClasses, read_options: dict[str, Any], with_causes: bool = False
) -> tuple[dict[str, Run], dict[str, Any]]:
    """Splits any run into single-component runs.

    Args:
        run: A run or its directory.
        model: The run's model class, if it is not installed.
        read_options: Fields of `Source`. Its `component` selects among the components of a `MultiComponentRun`.
        with_causes: Whether to include the cause-specific runs of competing risks. By default only "any" is, because
            the unit fails and is replaced as a whole.

    Returns:
        The runs by component name, which is "unit" for a run without one, and the `read_options` to use with them.
    """
    run = open_run(run, model)
    if isinstance(run, Run):
        return {get_component_name(run.recipe.columns.segmentation.component or "unit"): run}, read_options
    names = select_components(run, read_options.get("component"))
    if run.has_competing_risks and not with_causes:
        if ANY_COMPONENT not in names:
            raise InputError(
                "This run's causes of failure compete for one life, so only predict and evaluate give results by "
                "cause. Omit --component for the results of the whole unit."
            )
        names = [ANY_COMPONENT]
    return {name: run.runs[name] for name in names}, read_options | dict.fromkeys(COMPONENT_OPTIONS)


def select_components(run: MultiComponentRun, component: str | Sequence[str] | None) -> list[str]:
    """Returns the names in `run` that the option `component` lists, or all of them if it is None or "all"."""
    if component is None or component == ALL_COMPONENTS:
        return list(run.runs)
    selectors = component.split(",") if isinstance(component, str) and component not in run.runs else component
    names = [
        get_component_name(str(selector)) for selector in ([selectors] if isinstance(selectors, str) else selectors)
    ]
    if not names or not set(names) <= set(run.runs):
        raise InputError(
            f"--component={escape_control_characters(component)} is not among this run's components: "
            f"{format_names(run.runs, 20)}. Select from those, or omit it."
        )
    return [name for name in run.runs if name in names]


def map_components[Value, Result](
    function: Callable[[Value], Result], values: Mapping[str, Value]
) -> dict[str, Result]:
    """Applies `function` to each component's value. Tables are read once, and messages name their component."""
    results, reader_messages = {}, set()
    with cache_tables():
        for name, value in values.items():
            with _label_messages(name, reader_messages) if len(values) > 1 else contextlib.nullcontext():
                results[name] = function(value)
    return results


def concatenate_components(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """Concatenates the components' tables, with `component` as the key that follows `unit`, or else as the first."""
    table = pd.concat(tables, names=["component"])
    if "unit" in table.index.names:
        return table.swaplevel(0, 1)
    table = table.reset_index("component").reset_index(drop=True)
    for name, default in _OPTIONAL_FLAGS.items():
        if name in table:
            table[name] = table[name].fillna(default).astype(int)
    names = list(max(tables.values(), key=lambda part: len(part.columns)))
    names.insert(int(names[0] == "unit"), "component")
    return table[names + [name for name in table if name not in names]]


def for_each_component[**Parameters](
    function: Callable[Parameters, pd.DataFrame],
) -> Callable[Parameters, pd.DataFrame]:
    """Extends a function of `run` and `model` to a `MultiComponentRun`, over the runs that `split_run` gives."""
    call: Callable[..., pd.DataFrame] = function

    @functools.wraps(function)
    def call_for_each(*arguments: Any, **keywords: Any) -> pd.DataFrame:
        if not arguments and "run" not in keywords:
            return call(**keywords)
        run = open_run(arguments[0] if arguments else keywords.pop("run"), keywords.get("model"))
        if isinstance(run, Run):
            return call(run, *arguments[1:], **keywords)
        runs, _ = split_run(run, None, {"component": keywords.pop("component", None)})
        return concatenate_components(map_components(lambda part: call(part, *arguments[1:], **keywords), runs))

    return call_for_each


@contextlib.contextmanager
def _label_messages(name: str, reader_messages: set[str]) -> Generator[None]:
    """Prefixes the block's log messages and input errors with the component `name`.

    The messages about the shared tables accumulate in `reader_messages`, and are logged once.
    """
    prefix = f"{escape_control_characters(name)}: "

    def add_prefix(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        is_new = message not in reader_messages
        if Path(record.pathname).parent.name in ("data", "io"):
            reader_messages.add(message)
        record.msg, record.args = prefix + message, None
        return is_new

    try:
        with filter_messages(add_prefix):
            yield
    except InputError as error:
        error.args = (f"{prefix}{error}",)
        raise


def combine_predictions(
    predictions: Mapping[str, tuple[pd.DataFrame, Forecast]], horizons: Sequence[float], all_cycles: bool
) -> pd.DataFrame:
    """Builds the table of `predict` for a `MultiComponentRun`.

    Components with their own lives are taken as independent, given the readings. Competing risks share the RUL and the
    advice of "any", and the `p_fail` of each is its cumulative incidence.

    Args:
        predictions: Each component's table and forecast, which include "any" for competing risks.
        horizons: The horizons of the tables' `p_fail` columns.
        all_cycles: Whether the tables have every row, which components with their own lives do not have in common.

    Returns:
        A row for each unit and component, with `cumulative_incidence`, `p_fail_any` and `likeliest_cause` added.
    """
    pooled_table, _ = predictions.get(ANY_COMPONENT, (None, None))
    causes = {name: prediction for name, prediction in predictions.items() if name != ANY_COMPONENT}
    tables = {name: table if pooled_table is None else pooled_table for name, (table, _) in causes.items()}
    if (all_cycles and pooled_table is None) or any(forecast.is_point for _, forecast in predictions.values()):
        return concatenate_components(tables)

    # A unit may be absent from the table of a component, if all its rows were excluded there.
    keys = [table.index if all_cycles else pd.Index(table["unit"]) for table in tables.values()]
    all_keys = keys[0].append(keys[1:]).unique()
    forecasts = [
        Forecast(pd.DataFrame(forecast.quantiles, key).reindex(all_keys).to_numpy(), forecast.time_resolution)
        for key, (_, forecast) in zip(keys, causes.values())
    ]
    incidences = {horizon: _compute_incidence(forecasts, horizon) for horizon in horizons}
    has_failed = np.zeros(len(all_keys), bool)
    if pooled_table is not None and "failed" in pooled_table:  # the forecasts do not say of which cause
        has_failed = pooled_table["failed"].to_numpy() > 0
        incidences = {horizon: np.where(has_failed, np.nan, values) for horizon, values in incidences.items()}
    final_incidence = incidences[max(horizons)]
    scores = np.where(final_incidence.any(axis=0), final_incidence, [-forecast.mean() for forecast in forecasts])
    likeliest_causes = np.where(np.isnan(final_incidence[0]), "", np.array(list(causes))[scores.argmax(axis=0)])

    for cause_index, (name, table) in enumerate(tables.items()):
        row_indices = all_keys.get_indexer(keys[cause_index])
        table, columns = table.copy(), {}
        for horizon, incidence in incidences.items():
            suffix = f"_{horizon:g}" if len(horizons) > 1 else ""
            columns[f"cumulative_incidence{suffix}"] = incidence[cause_index, row_indices]
            columns[f"p_fail_any{suffix}"] = np.where(has_failed, 1, np.minimum(incidence.sum(axis=0), 1))[row_indices]
            if pooled_table is not None:
                table[f"p_fail{suffix}"] = incidence[cause_index, row_indices]
        position = list(table).index("replace_in")
        tables[name] = table.iloc[:, :position].assign(
            **columns, likeliest_cause=likeliest_causes[row_indices], **table.iloc[:, position:]
        )
    return concatenate_components(tables)


def _compute_incidence(forecasts: Sequence[Forecast], horizon: float) -> np.ndarray:
    """Returns the probability that each cause is the first to fail within `horizon`, shape [cause_count, row_count].

    It is NaN in a row that any of the forecasts withholds.
    """

    def compute_survival(forecast: Forecast, rows: slice) -> np.ndarray:
        forecast = forecast.select_rows(rows)
        survival = 1 - np.column_stack([forecast.cdf(time) for time in np.linspace(0, horizon, _TIME_COUNT)])
        return np.where(np.isnan(forecast.quantiles[:, :1]), np.nan, survival)

    batches = []
    for start in range(0, len(forecasts[0].quantiles), _BATCH_ROW_COUNT):
        rows = slice(start, start + _BATCH_ROW_COUNT)
        cause_survival = np.array([compute_survival(forecast, rows) for forecast in forecasts])
        batches.append(compute_cumulative_incidence(cause_survival)[..., -1])
    return np.concatenate(batches, axis=1)
