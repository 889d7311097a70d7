"""Writes the table and figures of the Fisher paper (Sanami and Aghdam 2025), and measures its claims beside them.

python -m experiments.fisher_paper            minutes on two cores; a repeated command resumes
python -m experiments.fisher_paper --quick    a check of the command
"""

from pathlib import Path

import pandas as pd
from absl import app, flags

from cmapss_jax.io.writers import write_table
from cmapss_jax.models.registry import make_config
from experiments import fisher_claims, fisher_figures, manual_tables, papers

REPORTED_HYPERPARAMETERS = {"hidden_size": 32, "latent_size": 2, "components": 3, "batch_size": 16, "epochs": 50}
UNREPORTED_HYPERPARAMETERS = ("learning_rate", "samples", "penalty_weight", "duplication", "healthy_cycles")
CLAIMS = {
    "auroc": "Higher than the VAE's",
    "lead": "Timely detection",
    "false_alarm_rate": "Lower than the VAE's",
    "adjusted_rand_index": "Remark 1: components can capture regimes",
    "components_used": "Remark 1",
    "auroc_gain_without_decoder": "Remark 2: little need for a decoder",
    "lead_gain_without_decoder": "Remark 2",
    "agreement_at_0": "Remark 3: the latent space separates faults",
    "agreement_at_50": "Remark 3",
}
INTRODUCTION = """# Fisher autoencoder (Sanami and Aghdam 2025)

The paper reports no detection metric, so each measurement stands beside the claim that it tests. All are on a
held-out third of the training engines, and the figures use seed 0. Parentheses in the claims hold 95% intervals over
{seed_count} seeds."""


def make_hyperparameter_table(protocol: fisher_claims.Protocol) -> pd.DataFrame:
    """Lists the reported hyperparameters of Table I beside those used on FD001."""
    config = make_config("fisher", "paper", "FD001", protocol.overrides)
    reported = REPORTED_HYPERPARAMETERS | dict.fromkeys(UNREPORTED_HYPERPARAMETERS, "not stated")
    rows = [(name, str(value), str(getattr(config, name))) for name, value in reported.items()]
    return pd.DataFrame(rows, columns=["hyperparameter", "reported", "used"]).set_index("hyperparameter")


def reproduce_paper(output_directory: Path, cache_directory: Path, seed_count: int, quick: bool) -> None:
    """Trains what is not cached, and writes the outputs."""
    protocol, seed_count = fisher_claims.Protocol(quick), 1 if quick else seed_count
    results = fisher_claims.measure_claims(protocol, seed_count, cache_directory)
    write_table(results, output_directory / "fisher_claims.csv")
    claims = manual_tables.make_fisher_claims(output_directory)
    page_tables = {
        "Table I: hyperparameters": make_hyperparameter_table(protocol),
        "Claims": claims.assign(reported=claims.index.map(CLAIMS)),
        "Claim of robustness to noisy or incomplete training data: lead (AUROC) on FD001": (
            manual_tables.make_detection_robustness(output_directory)
        ),
    }
    figures = fisher_figures.iterate_figures(protocol, cache_directory)
    papers.write_results_page(INTRODUCTION.format(seed_count=seed_count), page_tables, figures, output_directory, quick)


def main(_: list[str]) -> None:
    options = flags.FLAGS
    reproduce_paper(Path(options.out), Path(options.cache), options.seeds, options.quick)


if __name__ == "__main__":
    papers.define_flags("fisher")
    app.run(main)
