import base64
import io
import re

import pandas as pd
import pytest
from support import read_saved_input

import cmapss_jax


@pytest.fixture(scope="module")
def written_plan(load_saved_run, tmp_path_factory):
    table = read_saved_input().assign(unit=lambda rows: "<b>" + rows["unit"].map(str))
    directory = tmp_path_factory.mktemp("plan")
    options = {"until": 400, "week_length": 100, "capacity": 1, "lead_time": 200}
    return cmapss_jax.plan(load_saved_run("history"), table, directory, **options), directory


def test_page_matches_tables(written_plan, open_page):
    result, directory = written_plan
    page = open_page(directory / "plan.html", width=380)
    assert [row[0] for row in page.get_rows("#job-table")] == list(result.jobs["unit"]) != []
    assert [int(row[2]) for row in page.get_rows("#spares-0")] == list(result.spares["order"])
    assert "is short by" in page.get_text("#summary") and "runs out before an order" in page.get_text("#summary")


def test_report_saves_workload_until(load_saved_run, tmp_path):
    run, data = load_saved_run("history"), read_saved_input()
    html = cmapss_jax.report(run, data, tmp_path / "report.html", until=91).read_text("utf-8")
    periods = pd.read_csv(io.BytesIO(base64.b64decode(re.findall(r'"data:text/csv;base64,(.*?)"', html)[0])))
    assert periods["end"].iloc[-1] == 91
    expected = cmapss_jax.workload(run, data, until=91)["total_replacements"]
    assert list(periods["total_replacements"]) == pytest.approx(list(expected), abs=1e-4)
