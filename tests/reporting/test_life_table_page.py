import numpy as np
from life_tables import GROUPED, simulate_inspections, simulate_life_table

import cmapss_jax


def test_page_states_parameters(tmp_path):
    text = cmapss_jax.explore(GROUPED, tmp_path / "page.html").read_text()
    assert "shape is 1.74 (1.33 to 2.27)" in text and "B10 life is 760 cycles (641 to 902)" in text


def test_page_without_failures(tmp_path):
    text = cmapss_jax.explore(simulate_life_table().assign(failed=0), tmp_path / "page.html").read_text()
    assert "A Weibull fit needs 3 failures" in text


def test_probability_plot_points():
    table = simulate_inspections()
    ages, scores = cmapss_jax.data_figures(table)["probability_plot"].axes[0].lines[0].get_data()
    assert ages.tolist() == [200, 400, 600, 800]
    np.testing.assert_allclose(-np.expm1(-np.exp(scores)), [(table["stop"] <= age).mean() for age in ages])
