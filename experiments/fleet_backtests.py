"""Backtests the replacement advice on each table of a directory, over folds of units.

python -m experiments.fleet_backtests --folder=FLEETS    (4 min on two cores)

The directory holds NAME.csv.gz for each fleet. Repeat --folder for several directories.
"""

from pathlib import Path

import pandas as pd
from absl import app, flags

import cmapss_jax
from experiments.common import RESULTS_DIRECTORY, map_in_workers, save_results

DIRECTORIES = flags.DEFINE_multi_string("folder", None, "A directory of fleets.", required=True)
OUTPUT_PATH = flags.DEFINE_string("out", str(RESULTS_DIRECTORY / "fleet_backtests.csv"), "The table to write.")


def backtest_fleet(path: Path) -> dict[str, object]:
    """Returns each policy's cost rate, and that of the model over the better simple policy's."""
    rates = cmapss_jax.backtest(path, workers=1).set_index("policy")["cost_rate"].drop("recorded")
    ratio = rates["model"] / rates.drop("model").min()
    return {"fleet": path.name.partition(".")[0], **rates.to_dict(), "over_best_simple": ratio}


def main(_: list[str]) -> None:
    jobs = [(path,) for directory in DIRECTORIES.value for path in sorted(Path(directory).glob("*.csv.gz"))]
    save_results(pd.DataFrame(map_in_workers(backtest_fleet, jobs)), OUTPUT_PATH.value)


if __name__ == "__main__":
    app.run(main)
