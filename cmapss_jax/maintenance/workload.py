"""Future periods, and forecasts of the number of failures and replacements in each."""

import numpy as np
import pandas as pd

from cmapss_jax.configs.data import TimeFormat
from cmapss_jax.errors import InputError, escape_control_characters
from cmapss_jax.io.dates import add_days, convert_to_datetimes, parse_time_option
from cmapss_jax.maintenance.renewal import RenewalProcess
from cmapss_jax.maintenance.scheduling import find_week_indices
from cmapss_jax.rul.forecast import Forecast

DEFAULT_PERIOD_COUNT = 6
MAX_PERIOD_COUNT = 530


def make_periods(origin: pd.Timestamp | None, edges: np.ndarray) -> pd.DataFrame:
    """Returns the `period`, `start` and `end` between consecutive `edges`, with their dates if `origin` is given."""
    periods = pd.DataFrame({"period": np.arange(1, len(edges)), "start": edges[:-1], "end": edges[1:]})
    if origin is None:
        return periods
    dates = add_days(origin.to_datetime64(), edges)
    return periods.assign(start_date=dates[:-1], end_date=dates[1:])


def make_periods_until(origin: pd.Timestamp | None, until: object, length: float, length_option: str) -> pd.DataFrame:
    """Returns periods of `length`, the value of the option `length_option`, of which the last ends at `until`.

    `until` is a date after `origin`, or a number of cycles if `origin` is None.
    """
    option = f"--until={escape_control_characters(until)}"
    if origin is not None:
        start, end = parse_time_option("until", str(until), TimeFormat("ISO8601"))
        last_day = convert_to_datetimes(np.asarray(max(start, end - 1)))  # a month denotes its last day
        duration = float((last_day - origin.to_datetime64()) / np.timedelta64(1, "D"))
        if duration <= 0:
            raise InputError(f"{option} must follow the present, {origin:%Y-%m-%d}. Pass a later date, or --as_of.")
    elif not 0 < (duration := pd.to_numeric(str(until), errors="coerce")) < np.inf:
        raise InputError(f"The records have ages and no dates, so {option} must be a positive number of cycles.")
    if duration > MAX_PERIOD_COUNT * length:
        raise InputError(f"{option} is over {MAX_PERIOD_COUNT} periods ahead. Lower it, or raise --{length_option}.")
    starts = length * np.arange(int(find_week_indices(np.asarray(duration), length)) + 1)
    return make_periods(origin, np.r_[starts, duration])


def is_running(table: pd.DataFrame) -> np.ndarray:
    """Returns True for the rows of a `predict` table whose unit is in service and has not failed."""
    return np.asarray(table.get("failed", np.zeros(len(table))) == 0) & np.asarray(table.get("in_service", 1) == 1)


def is_in_workload(table: pd.DataFrame) -> np.ndarray:
    """Returns True for the rows of a `predict` table whose unit is running and has a prediction."""
    return is_running(table) & table["rul"].notna().to_numpy()


def forecast_event_counts(
    process: RenewalProcess, table: pd.DataFrame, forecast: Forecast, times: np.ndarray
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Forecasts the cumulative failures and replacements of the units that `is_in_workload` selects.

    Args:
        process: The renewal process of the model and policy that made `table`.
        table: A `predict` table with one row for each unit.
        forecast: The RUL distribution of each row of `table`.
        times: Increasing times from the present, shape [time_count].

    Returns:
        The mean [time_count] and the samples [sample_count, time_count] of `failures`, if no unit is replaced, and of
        `replacements`, if the advice is updated and followed. The second includes failures and later lives.
    """
    is_included = is_in_workload(table)
    forecast = forecast.select_rows(is_included)
    ages, replacement_times = table.loc[is_included, ["cycle", "replace_in"]].to_numpy(float).T
    counts = process.simulate_counts(forecast, ages, replacement_times, times)
    failure_means = np.array([forecast.cdf(time).sum() for time in times])
    replacement_means = np.maximum(counts.replacements.mean(axis=0), failure_means)  # the bound has no sampling error
    return {"failures": (failure_means, counts.failures), "replacements": (replacement_means, counts.replacements)}


def summarize_counts(name: str, means: np.ndarray, samples: np.ndarray, coverage: float) -> dict[str, np.ndarray]:
    """Returns the columns `name`, `name_low` and `name_high` for `samples` [sample_count, time_count]."""
    lower, upper = np.quantile(samples, [(1 - coverage) / 2, (1 + coverage) / 2], axis=0, method="inverted_cdf")
    return {name: means, f"{name}_low": lower, f"{name}_high": upper}
