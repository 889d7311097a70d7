"""The end-to-end demo: trains both default models, evaluates them on other units, and writes a report."""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd

from cmapss_jax.api.training import train
from cmapss_jax.datasets.cmapss import get_subset_name
from cmapss_jax.errors import InputError, escape_control_characters, logger
from cmapss_jax.evaluation.evaluate import evaluate
from cmapss_jax.io.writers import write_table
from cmapss_jax.reporting.fleet_report import report
from cmapss_jax.runs.staging import is_occupied
from cmapss_jax.simulator import simulate

_UNIT_COUNT = 100


def run_demo(data: str | None = None, out: str | Path | None = None, data_dir: str | Path | None = None) -> str:
    """Runs the demo on the C-MAPSS subset `data`, or on a simulated fleet, and returns a summary of the results."""
    if data is not None and not get_subset_name(data):
        raise InputError(f"The demo takes --data=FD001 to FD004, got {data!r}. For your own table, use `cmapss train`.")
    candidates = (Path("cmapss-demo" + f"-{number}" * (number > 1)) for number in itertools.count(1))
    directory = Path(out).expanduser() if out else next(path for path in candidates if not path.exists())
    if is_occupied(directory):
        name = escape_control_characters(directory)
        raise InputError(f"{name} already exists, and is never replaced. Choose another --out, or delete it.")
    if data:
        training_data = test_data = data
        description = f"NASA's {data.upper()}"
    else:
        description = "a simulated fleet, not NASA's data"
        logger.info(f"This demo uses {description}.")
        training_data, test_data = directory / "simulated_history.csv", directory / "simulated_in_service.csv"
        simulate(_UNIT_COUNT, training_data, seed=0)
        write_table(_censor_randomly(simulate(_UNIT_COUNT, seed=1)), test_data)

    runs = [
        train(training_data, directory / name, model=name, run_to_failure=True, data_dir=data_dir)
        for name in ("history", "fisher")
    ]
    table = pd.concat(evaluate(run, test_data, data_dir=data_dir) for run in runs)
    metrics = table.set_index(["predictor", "scope", "metric"])["value"].to_dict()
    report_path = report(runs, test_data, directory / "report.html", data_dir=data_dir, title=f"Demo on {description}")
    capped, uncapped, alarms = "last_cycle_capped_125", "last_cycle_uncapped", "at_own_threshold"
    return (
        f"Results on {description}, for {metrics['history', 'units', 'scored']:.0f} engines that training never saw:\n"
        f"  RMSE of remaining useful life: {metrics['history', capped, 'rmse']:.1f} cycles capped at 125 "
        f"(Weibull baseline: {metrics['age_only', capped, 'rmse']:.1f}), "
        f"{metrics['history', uncapped, 'rmse']:.1f} uncapped\n"
        f"  Coverage of the 90% intervals: {metrics['history', uncapped, 'coverage']:.0%}\n"
        f"  Median lead time of the alarms so far: {metrics['fisher', alarms, 'lead']:.0f} cycles, "
        f"at a false-alarm rate of {metrics['fisher', alarms, 'false_alarm_rate']:.0%}\n"
        f"Report: {escape_control_characters(report_path.absolute())}"
    )


def _censor_randomly(table: pd.DataFrame) -> pd.DataFrame:
    """Cuts each unit's record at a random fraction of its lifetime, and adds the true RUL."""
    lifetimes = table.groupby("unit")["cycle"].transform("max")
    fractions = np.random.default_rng(0).uniform(0.2, 0.99, _UNIT_COUNT)[table["unit"] - 1]
    return table.assign(rul=lifetimes - table["cycle"])[table["cycle"] <= fractions * lifetimes]
