"""Trains every built-in model at a fixed seed, and writes or checks its outputs, to verify a refactoring.

python -m experiments.reference_outputs --write    (before the change; two minutes on two cores)
python -m experiments.reference_outputs            (after it)

Training is bit-reproducible only on one machine with one set of library versions, so write and check on the same one.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from absl import app, flags, logging

import cmapss_jax
from cmapss_jax.models.registry import MODELS, model_class

REFERENCE_PATH = Path(__file__).parent / "results" / "reference_outputs.csv"
TOLERANCE = 1e-5  # relative to the largest value of a column

WRITE = flags.DEFINE_bool("write", False, "Replace the reference outputs instead of checking them.")
MODEL_NAMES = flags.DEFINE_list("models", [*MODELS, "caelstm:paper", "fisher:paper"], "Models, as name[:preset].")


def compute_outputs(model_name: str) -> pd.DataFrame:
    """Returns the last-row outputs for 12 simulated units, after training on 24 of which a quarter are censored."""
    training_table = cmapss_jax.simulate(24, seed=0, regimes=2)
    training_table["failed"] = training_table["cycle"] == training_table.groupby("unit")["cycle"].transform("max")
    training_table = training_table.query("unit % 4 != 0 or cycle <= 110")
    test_table = cmapss_jax.simulate(12, seed=1, regimes=2).query("cycle <= 20 * unit")

    name, _, preset = model_name.partition(":")
    options = {"epochs": 3} if hasattr(model_class(name).Config(), "epochs") else {}
    run = cmapss_jax.train(training_table, model=name, preset=preset or None, seed=0, progress=False, **options)
    if run.model.kind == "life":
        outputs = cmapss_jax.predict(run, test_table)[["unit", "rul", "rul_low", "rul_high", "p_fail"]]
    else:
        outputs = cmapss_jax.detect(run, test_table)[["unit", "score", "threshold"]]
    return outputs.assign(model=model_name).set_index(["model", "unit"]).astype(float)


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.ERROR)
    cmapss_jax.use_all_cores()
    if WRITE.value:
        pd.concat(map(compute_outputs, MODEL_NAMES.value)).to_csv(REFERENCE_PATH, float_format="%.8g")
        return
    reference = pd.read_csv(REFERENCE_PATH, index_col=["model", "unit"])
    has_passed = True
    for model_name in MODEL_NAMES.value:
        actual = compute_outputs(model_name)
        expected = reference.loc[actual.index, actual.columns]
        difference = ((actual - expected).abs() / expected.abs().max()).max().max()
        has_passed &= difference <= TOLERANCE and np.array_equal(actual.isna(), expected.isna())
        print(f"{model_name:14} largest relative difference {difference:.1e}", flush=True)
    sys.exit(not has_passed)


if __name__ == "__main__":
    app.run(main)
