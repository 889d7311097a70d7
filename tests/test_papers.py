"""The command of each paper, in quick mode."""

import pandas as pd
import pytest

from cmapss_jax.metrics.regression import compute_rmse
from cmapss_jax.training import loop
from experiments import caelstm_paper, fisher_paper, papers

pytestmark = pytest.mark.usefixtures("cmapss_directory")


def run_and_resume(reproduce_paper, directory, monkeypatch):
    """Returns results.md. The second call must reproduce it from the cache, without training."""
    reproduce_paper(directory / "first", directory / "cache", 1, quick=True)
    monkeypatch.setattr(loop, "train", lambda *arguments: pytest.fail("a cached result was trained again"))
    monkeypatch.setattr(papers.plotting.StyledFigure, "savefig", lambda *arguments, **options: None)
    reproduce_paper(directory / "second", directory / "cache", 1, quick=True)
    first, second = ((directory / name / "results.md").read_text("utf-8") for name in ("first", "second"))
    assert first == second and "Quick mode" in first and "nan" not in first
    return first


def list_figure_numbers(directory):
    return sorted(int(path.stem.removeprefix("figure_")) for path in directory.glob("figure_*.png"))


def test_caelstm_paper(tmp_path, monkeypatch):
    page = run_and_resume(caelstm_paper.reproduce_paper, tmp_path, monkeypatch)
    directory = tmp_path / "first"
    assert list_figure_numbers(directory) == [*range(3, 12), 13, 15, 17, 19]
    assert "| FD001 | 100 / 100 | 128 / 31 | 128 / 31 |" in page and "14.44 / 10.49 / 282.38" in page
    predictions = pd.read_csv(directory / "paper_predictions.csv")
    table_rmse = pd.read_csv(directory / "paper.csv").query("metric == 'rmse'")["mean"].item()
    assert compute_rmse(predictions["rul"], predictions["true_rul"]) == pytest.approx(table_rmse, abs=0.01)


def test_fisher_paper(tmp_path, monkeypatch):
    page = run_and_resume(fisher_paper.reproduce_paper, tmp_path, monkeypatch)
    assert list_figure_numbers(tmp_path / "first") == list(range(1, 9))
    assert "| latent_size | 2 | 2 |" in page and "| epochs | 50 | 2 |" in page
    auroc = pd.read_csv(tmp_path / "first" / "fisher_claims.csv").query("test == 'as_published' and metric == 'auroc'")
    assert f"| auroc | {auroc.set_index('model')['mean']['fisher']:.3f} |" in page
