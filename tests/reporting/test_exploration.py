"""The exploration page's findings, on a fleet with known answers."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import spearmanr
from support import make_fleet

import cmapss_jax
from cmapss_jax.preprocess.trends import compute_trendability
from cmapss_jax.reporting import page as page_module

MARKUP = '</script><img src=x onerror="window.hit=1"> $\\x$'
LONG_PREFIX = "Vibration of the drive end bearing, horizontal, band "


def make_pump_table():
    """Returns twelve pumps aged 60 to 115, of which the first eight failed."""
    rng = np.random.default_rng(0)
    unit_tables = []
    for unit in range(12):
        cycles = np.arange(1, 61 + 5 * unit)
        degradation = (cycles / cycles[-1]) ** 2
        noise = rng.normal(size=(4, len(cycles)))
        columns = {
            "unit": unit,
            "cycle": cycles,
            "hum": 5 + noise[0],
            LONG_PREFIX + "1": 20 - 2 * degradation + noise[1],
            LONG_PREFIX + "2": 20 + (-1) ** unit * 6 * degradation + noise[2],
            MARKUP: 50 + 30 * degradation + noise[3],
            "stuck": 7.0,
            "failed": (cycles == cycles[-1]) & (unit < 8),
        }
        unit_tables.append(pd.DataFrame(columns))
    table = pd.concat(unit_tables, ignore_index=True)
    table.loc[10:14, "hum"] = np.nan
    table.loc[100::40, MARKUP] = -999
    return table.drop(index=range(20, 29))


def make_fan_table():
    """Returns six dated fans with 33 sensors, two regimes of speed and a continuous setting. Each fails twice."""
    rng = np.random.default_rng(0)
    unit_indices, days = np.divmod(np.arange(600), 100)
    speed, ambient = 10.0 + 10 * (days % 4 == 0), rng.uniform(0, 40, 600)
    sensors = {f"v{index}": speed + ambient + days % 50 / 5 + rng.normal(size=600) for index in range(32)}
    keys = {"unit": [f"{LONG_PREFIX}{index}" for index in unit_indices], "date": pd.Timestamp("2024-01-01")}
    table = pd.DataFrame(keys | sensors | {"inlet": 50 * speed, "speed": speed, "ambient": ambient})
    table["date"] += pd.to_timedelta(days, "D")
    table.loc[[5, 6, 7], "ambient"] = np.nan
    table["failed"] = (days % 50 == 49).astype(int)
    return pd.concat([table, table.iloc[[110]]]).sort_index()


@pytest.fixture(scope="module")
def pump_path(tmp_path_factory):
    return cmapss_jax.explore(make_pump_table(), tmp_path_factory.mktemp("pumps") / "explore.html")


@pytest.fixture(scope="module")
def fan_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("fans") / "explore.html"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(page_module, "_render_svg", render_without_drawing)
        return cmapss_jax.explore(make_fan_table(), path, setting_columns=["speed", "ambient"])


def render_without_drawing(figure):
    """Returns an empty image, since laying out a hundred subplots takes seconds."""
    assert len(figure.axes) <= 30
    return b'<svg xmlns="http://www.w3.org/2000/svg" width="1" height="1"/>'


def test_exploration_findings(open_page, pump_path):
    page = open_page(pump_path, width=390)
    findings = page.get_text("#findings")
    assert f"strongest first: {MARKUP} (rises), {LONG_PREFIX}2 (either way), {LONG_PREFIX}1 (falls)." in findings
    assert "No more trend than noise has: hum." in findings
    assert "8 failures in 8 units, at ages of 60 to 95 cycles." in findings
    assert "the median life is 85 cycles" in findings  # the sixth failure of twelve units; the failures' median is 78
    assert "4 of the 12 lives (33%), at ages of 100 to 115 cycles" in findings
    assert "in hum (5)" in findings and "1 longer gap of up to 10 cycles" in findings
    assert "-999 stands for no reading in 24 cells" in findings
    assert "Left out: does not vary" in page.get_text("#sensors tr", "stuck")
    assert page.get_texts("#sensors td:first-child")[:4] == [MARKUP, LONG_PREFIX + "2", LONG_PREFIX + "1", "hum"]
    assert "-999" not in page.get_text("#sensors")
    assert page.get_rows("#gaps") == [["0", "20 to 30", "10 cycles"]]
    assert page.get_rows("#empty-cells") == [["0", "11 to 15", "hum"]]
    assert len(page.get_rows("#sentinels")) == 24 and page.get_rows("#sentinels")[0][:2] == ["1", "41"]
    assert page.evaluate("[...document.querySelectorAll('.scroll')].every(box => box.scrollWidth <= box.clientWidth)")
    assert page.evaluate("window.hit") is None
    assert all(len(caption) > 30 for caption in page.get_texts("figcaption"))


def test_exploration_of_settings(open_page, fan_path):
    page = open_page(fan_path, width=390)
    findings = page.get_text("#findings")
    assert "12 failures in 6 units" in findings and "Empty cells: 3 (<1%), in ambient (3)." in findings
    assert "Left out (varies only with the regime): inlet." in findings
    assert [row[:3] + row[4:] for row in page.get_rows("#regime-table")] == [
        ["Regime 1", "450", "6", "10"],
        ["Regime 2", "150", "6", "20"],
    ]
    assert page.get_text("#regime-table th", "ambient") == "ambient continuous"
    assert len(page.get_rows("#sensors")) == 35 and "first 30 sensors" in page.get_text("#raw_trajectories")
    assert "setting" in page.get_text("#schema tr", "--setting_columns")
    page.click("summary", -1)
    assert page.get_rows("#excluded-rows") == [[LONG_PREFIX + "1", "2024-01-11", "repeated"]]
    assert page.count_visible("#excluded-rows") and page.evaluate("document.documentElement.scrollWidth") <= 390


def test_figures_omit_sentinels():
    figures = cmapss_jax.data_figures(make_pump_table())
    for name in ("raw_trajectories", "box_plots"):
        assert min(min(axes.dataLim.x0, axes.dataLim.y0) for axes in figures[name].axes) > -10


def test_trendability_matches_scipy():
    rng = np.random.default_rng(1)
    histories = [(rng.normal(size=40) + slope * np.arange(40)).round() for slope in (0.2, -0.1, 0, 0.03)]  # with ties
    histories[0][5:9] = np.nan
    fleet = make_fleet(*histories)
    (actual,) = compute_trendability(fleet, fleet.sensors).to_dict("records")
    results = [spearmanr(np.arange(40), history, nan_policy="omit") for history in histories]
    correlations, p_values = np.transpose([(result.statistic, result.pvalue) for result in results])
    assert actual["trendability"] == pytest.approx(np.abs(correlations).mean())
    assert actual["rising_fraction"] == np.mean((p_values < 0.01) & (correlations > 0)) > 0
    assert actual["falling_fraction"] == np.mean((p_values < 0.01) & (correlations < 0)) > 0
