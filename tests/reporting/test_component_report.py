import functools

import pytest
from records import make_component_logs

import cmapss_jax
from cmapss_jax.reporting.formatting import format_probability


@functools.cache
def train_components():
    logs = make_component_logs()
    logs["failures"] = logs["failures"].replace({"bearing": '<b>"bearing"'})
    return cmapss_jax.train(**logs, model="weibull", component="all"), logs


@pytest.fixture(scope="module")
def report_path(tmp_path_factory):
    run, logs = train_components()
    return cmapss_jax.report(run, out=tmp_path_factory.mktemp("components") / "report.html", horizon=9, **logs)


def test_overview_matches_predict(open_page, report_path):
    run, logs = train_components()
    table = cmapss_jax.predict(run, **logs, horizon=9, component="seal").sort_values("p_fail_any", ascending=False)
    expected = [
        [row.unit, format_probability(row.p_fail_any), row.likeliest_cause, format_probability(row.p_fail)]
        for row in table.itertuples()
    ]
    page = open_page(report_path)
    assert [[*row[:3], row[5]] for row in page.get_rows("#risks")] == expected
    assert page.get_texts("nav a") == ['<b>"bearing"', "seal"]
    open_page(report_path, width=360)


def test_embedded_report_opens_unit(open_page, report_path):
    page = open_page(report_path)
    page.click("nav a", 1)
    page.driver.switch_to.frame(1)
    try:
        assert page.get_text("h1") == "Fleet report: seal"
        page.click("#units tbody a")
        page.wait_until("document.querySelector('dialog').open")
        page.click("#close")
        page.wait_until("!document.querySelector('dialog').open && !location.hash")
        assert page.evaluate("pageErrors") == []
    finally:
        page.driver.switch_to.default_content()


def test_figures_require_one_component():
    run, logs = train_components()
    with pytest.raises(cmapss_jax.InputError, match="Select one with --component"):
        cmapss_jax.figures(run, **logs)
