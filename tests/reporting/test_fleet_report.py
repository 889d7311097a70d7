"""End-to-end tests of the fleet report in a browser."""

import datetime
import re
import shutil
import subprocess
from urllib.parse import quote

import numpy as np
import pandas as pd
import pytest
from support import SAVED_RUNS, compute_rul

import cmapss_jax
from cmapss_jax.configs.evaluation import PlanningConfig
from cmapss_jax.data.load import Source
from cmapss_jax.reporting import fleet_report
from cmapss_jax.reporting.formatting import format_number
from cmapss_jax.reporting.predictions import load_report_inputs

MARKUP = '</script><img src=x onerror="window.hit=1">'
SPECIAL_IDS = {1: MARKUP, 2: "=1+1", 3: "Süd/7 #2 & 50%", 4: "Dataset_1_NCA_battery/CY25-025_1-#1_of_a_long_name"}
LATEST_DATE = pd.Timestamp("2025-03-01")
IS_DIALOG_OPEN = "document.querySelector('dialog').open"
RUL_LABEL = "Remaining useful life"


@pytest.fixture(scope="module")
def runs(load_saved_run):
    return [load_saved_run("fisher"), load_saved_run("history")]


@pytest.fixture(scope="module")
def labeled_table(in_service_table):
    return in_service_table.assign(unit=in_service_table["unit"].map(lambda unit: SPECIAL_IDS.get(unit, f"e{unit}")))


@pytest.fixture(scope="module")
def censored_table(run_to_failure_table):
    """Ten failed units and twenty censored ones."""
    table, rul = run_to_failure_table, compute_rul(run_to_failure_table)
    event_observed = table["unit"] <= 10
    return table.assign(failed=(event_observed & (rul == 0)).astype(int))[event_observed | (rul > table["unit"])]


@pytest.fixture(scope="module")
def get_report(tmp_path_factory, load_saved_run, runs, labeled_table, censored_table):
    """Returns the path of a named report, which is written on first use."""
    directory = tmp_path_factory.mktemp("reports")
    unlabeled_table = labeled_table.drop(columns="rul")
    is_recent = labeled_table.groupby("unit").cumcount(ascending=False) < 12
    short_table = unlabeled_table.query("cycle <= 5")
    cases = {
        "clean": (runs, labeled_table),
        "missing": (runs, unlabeled_table.assign(T24=unlabeled_table["T24"].mask(is_recent))),
        "failed": (runs, censored_table),
        "rul": (load_saved_run("wear"), unlabeled_table),
        "large": (
            load_saved_run("wear"),
            pd.concat(short_table.assign(unit=f"{index}-" + short_table["unit"]) for index in range(17)),
        ),
        "detector": (load_saved_run("vae"), unlabeled_table),
        "point": (load_saved_run("caelstm"), unlabeled_table),
    }

    def get_report(name):
        path = directory / f"{name}.html"
        if not path.exists():
            with pytest.MonkeyPatch.context() as patch:
                if name == "large":
                    patch.setattr(fleet_report, "MAX_HISTORY_COUNT", 2)
                cmapss_jax.report(*cases[name], path, coverage=0.8, horizon=30, decision_interval=10)
        return path

    return get_report


def read_unit_table(page):
    """Returns the displayed rows, with the column labels and without the subheadings."""
    labels = page.map_elements("#units th button", "button => button.firstChild.textContent.trim()")
    return pd.DataFrame(page.get_rows("#units"), columns=labels, dtype=object)


def read_unit_ids(page):
    return page.get_texts("#units td:first-child")


def click_header(page, label):
    page.click("#units th button", list(read_unit_table(page)).index(label))


def open_unit(page, unit_id):
    page.evaluate("location.hash = 'unit=' + encodeURIComponent(arguments[0])", str(unit_id))
    page.wait_until(lambda: page.evaluate(IS_DIALOG_OPEN) and page.get_text("#unit-title") == f"Unit {unit_id}")


def read_pdf_pages(page, path):
    """Prints the page, and returns the text of each sheet without whitespace."""
    if not shutil.which("pdftotext"):
        pytest.skip("no pdftotext on PATH")
    page.save_pdf(path)
    text = subprocess.run(["pdftotext", "-raw", path, "-"], capture_output=True, text=True).stdout
    return ["".join(pdf_page.split()) for pdf_page in text.split("\f")]


def parse_number(text):
    return float(re.search(r"\d[\d,]*\.?\d*", text)[0].replace(",", ""))


def read_path(page, chart_title, selector):
    paths = page.map_elements(f'svg[aria-label^="{chart_title}"] {selector}', "path => path.getAttribute('d')")
    return paths[0].replace("h0", "")


def read_segments(page, chart_title, series_label):
    """Returns each segment of a series as [point_count, 2] SVG coordinates, in which y increases downward."""
    path = read_path(page, chart_title, f'[data-series="{series_label}"]')
    return [np.array([point.split(",") for point in segment.split("L")], float) for segment in path.split("M")[1:]]


@pytest.mark.parametrize(
    ("name", "nonempty_tags"),
    [
        ("clean", {"now", "soon", "alarm"}),
        ("missing", {"now", "soon", "alarm", "noted"}),
        ("failed", {"soon", "alarm", "failed"}),
        ("rul", {"now", "soon"}),
        ("detector", {"alarm"}),
        ("point", set()),
    ],
)
def test_tiles_match_rows(open_page, get_report, name, nonempty_tags):
    page = open_page(get_report(name))
    table = read_unit_table(page)
    advice = table["Advice"]
    masks = {
        "all": advice != "",
        "now": advice.str.startswith("Replace now"),
        "soon": advice.str.match("Replace in|Plan replacement"),
        "alarm": table.get("Alarm", pd.Series("", table.index)) != "",
        "noted": advice.str.contains("Note:"),
        "failed": advice.str.startswith("Already failed"),
    }
    assert len(table) == 30 and all(masks[tag].any() for tag in nonempty_tags)
    for tag, mask in masks.items():
        tile_texts = page.get_texts(f"#tiles [data-tag={tag}]")
        assert sum(map(parse_number, tile_texts)) == mask.sum()
        if tile_texts:
            page.map_elements(f"#tiles [data-tag={tag}]", "tile => tile.click()")
            assert read_unit_ids(page) == list(table["Unit"][mask])
    if name not in ("detector", "point"):
        planned_count = int(page.get_rows("#workload-table")[0][1])
        assert planned_count == (masks["now"] | masks["soon"]).sum()


def test_rows_match_predict(open_page, get_report, runs, labeled_table):
    table = read_unit_table(open_page(get_report("clean"))).set_index("Unit")
    expected = cmapss_jax.predict(runs[1], labeled_table, coverage=0.8).set_index("unit").loc[table.index]
    np.testing.assert_allclose(table[RUL_LABEL].map(parse_number), expected["rul"], atol=0.51)
    np.testing.assert_allclose(table["80% interval"].map(parse_number), expected["rul_low"], atol=0.51)
    assert expected["replace_in"].iloc[0] == 0 and expected["replace_in"].iloc[-1] > 30


def test_rul_metrics_match_evaluate(open_page, get_report, runs, labeled_table):
    metrics = cmapss_jax.evaluate(runs[1], labeled_table).set_index(["predictor", "scope", "metric"])["value"]
    sentences = open_page(get_report("clean")).get_texts("#trust li", "MAE")
    for sentence, scope in zip(sentences, ("last_cycle_uncapped", "all_cycles_uncapped"), strict=True):
        expected = [
            metrics[predictor, scope, name] for predictor in ("history", "age_only") for name in ("mae", "rmse")
        ]
        assert re.findall(r"\d+(?:\.\d+)?", sentence)[:4] == list(map(format_number, expected))


def test_alarm_metrics_match_evaluate(open_page, get_report, runs, censored_table):
    metrics = cmapss_jax.evaluate(runs[0], censored_table).query("scope == 'at_own_threshold'")
    expected = metrics.set_index("metric")["value"][["lead", "units_at_risk", "false_alarms", "misses"]]
    sentence = open_page(get_report("failed")).get_text("#trust li", "lead time")
    lead_time, at_risk_count, _, false_alarm_count, miss_count = re.findall(r"\d+(?:\.\d+)?", sentence)
    assert [lead_time, at_risk_count, false_alarm_count, miss_count] == list(map(format_number, expected))
    assert expected["units_at_risk"] > 10  # censored units are at risk too


def test_missing_sensor_gap(open_page, get_report):
    page = open_page(get_report("missing"))
    advice = read_unit_table(page)["Advice"].iloc[0]
    assert advice.startswith("Replace now") and advice.count("T24") == 1
    page.click("#units td a")
    page.wait_until(IS_DIALOG_OPEN)
    rul_x = read_segments(page, RUL_LABEL, "Forecast")[0][:, 0]
    for series_label in ("Readings", "Trend"):
        last_x = read_segments(page, "T24", series_label)[-1][-1, 0]
        missing_cycle_count = (rul_x[-1] - last_x) / (rul_x[-1] - rul_x[-2])
        assert missing_cycle_count > 11.5


def test_failed_units_listed_last(open_page, get_report):
    page = open_page(get_report("failed"))
    failed_rows = read_unit_table(page).tail(10)
    assert failed_rows["Advice"].str.startswith("Already failed").all() and (failed_rows[RUL_LABEL] == "").all()
    assert "20 running units" in page.get_text("#ahead")
    assert "Allowing for the units that are still running" in page.get_text("#trust")
    assert not page.get_texts("#calibration")


@pytest.mark.parametrize("name", ["clean", "rul"])
def test_print_includes_all_cells(open_page, get_report, tmp_path, name):
    page = open_page(get_report(name), width=390)
    table, pdf_pages = read_unit_table(page), read_pdf_pages(page, tmp_path / "report.pdf")
    for row in table.itertuples(index=False):
        row_text = "".join("".join(row).split())
        (pdf_page,) = (pdf_page for pdf_page in pdf_pages if row_text in pdf_page)
        assert all("".join(label.split()) in pdf_page for label in table.columns)


def test_printed_unit_has_origin(open_page, get_report, tmp_path):
    page = open_page(get_report("clean"), fragment="#unit=e5")
    first_page = read_pdf_pages(page, tmp_path / "unit.pdf")[0]
    assert f"Unite5Fleetreport:theDataFrame.Madeon{page.get_text('#origin time')}" in first_page


def test_fragment_opens_unit(open_page, get_report):
    page = open_page(get_report("clean"), fragment="#unit=" + quote(MARKUP))
    assert page.get_text("#unit-title") == f"Unit {MARKUP}"
    for unit_id in SPECIAL_IDS.values():
        open_unit(page, unit_id)
        assert page.get_texts("#unit-charts h3")[:3] == ["Survival probability", RUL_LABEL, "Anomaly score"]
        assert page.evaluate("window.hit") is None
    page.click("#close")
    page.wait_until(f"!{IS_DIALOG_OPEN} && !location.hash.includes('unit=')")
    assert "no such unit" in open_page(get_report("clean"), fragment="#unit=99%").get_text("#unit-words")


def test_close_restores_table_state(open_page, get_report):
    page = open_page(get_report("clean"))
    click_header(page, "Age")
    page.fill_input("#search", "e")
    state_expression = "[document.getElementById('list').scrollTop, scrollY, document.getElementById('search').value]"
    for close_unit in (lambda: page.click("#close"), lambda: page.press_key("ESCAPE"), page.driver.back):
        page.click("nav a[href='#trust']")
        cell = page.find_element("#units tbody td:nth-child(3)", -1)
        unit_ids, state = read_unit_ids(page), page.evaluate(state_expression)
        cell.click()
        page.wait_until(IS_DIALOG_OPEN)
        assert page.driver.current_url.endswith("#unit=" + quote(unit_ids[-1]))
        close_unit()
        page.wait_until(f"!{IS_DIALOG_OPEN} && !location.hash")
        page.wait_for_frames()
        assert state[0] > 0 and read_unit_ids(page) == unit_ids
        assert page.evaluate(state_expression) == pytest.approx(state, abs=1)  # Firefox restores whole pixels
    page.driver.forward()
    page.wait_until(IS_DIALOG_OPEN)


def test_double_click_opens_unit(open_page, get_report):
    page = open_page(get_report("clean"))
    page.click("#units td:first-child")
    page.wait_until(IS_DIALOG_OPEN)
    # A driver's double click ends before the dialog opens. A user's second click lands on the backdrop.
    for click_count, expected in ((2, True), (1, False)):
        page.map_elements("dialog", f"node => node.dispatchEvent(new MouseEvent('click', {{ detail: {click_count} }}))")
        assert page.evaluate(IS_DIALOG_OPEN) == expected


def test_page_down_scrolls_unit(open_page, get_report):
    page = open_page(get_report("clean"), fragment="#unit=e5")
    for _ in range(4):
        page.press_key("PAGE_DOWN")
    page.wait_until("document.getElementById('unit-body').scrollTop > 0")
    page.evaluate("document.getElementById('close').focus()")
    page.press_key("PAGE_DOWN")
    page.wait_for_frames()
    assert page.evaluate("scrollY") == 0


def test_reload_keeps_table_state(open_page, get_report):
    page = open_page(get_report("clean"))
    assert page.get_text("#shown") == "30 of 30 units, most urgent first"
    page.click("#tiles [data-tag=alarm]")
    click_header(page, "Age")
    page.fill_input("#search", "e1")
    page.click("nav a[href='#trust']")
    unit_ids = read_unit_ids(page)
    page.driver.refresh()
    assert read_unit_ids(page) == unit_ids != []
    assert page.get_text("#shown") == f"{len(unit_ids)} of 30 units, in alarm, matching “e1”, by Age, ascending"
    assert "urgent" not in page.evaluate("document.querySelector('main').innerText")


def test_column_sort_order(open_page, get_report):
    page = open_page(get_report("failed"))
    urgency_order = read_unit_ids(page)
    actions = ["Replace now", "Replace in", "Inspect", "Keep running", "Already failed"]

    def get_natural_key(text):
        return [int(part) if part.isdigit() else part for part in re.split(r"(\d+)", text.lower())]

    def get_urgency_key(text):
        advice = text.partition(" Note:")[0]
        return next(index for index, action in enumerate(actions) if advice.startswith(action)), get_natural_key(advice)

    def get_probability_key(text):
        return parse_number(text) + {"<": -0.5, ">": 0.5}.get(text[0], 0)

    key_functions = dict.fromkeys(["Unit", "Fault", "Sensors behind the alarm"], get_natural_key)
    key_functions |= {"Advice": get_urgency_key, "Failure probability": get_probability_key}
    for index, label in enumerate(read_unit_table(page).columns):
        for descending in (False, True):
            page.map_elements(f"#units th:nth-child({index + 1})", "cell => cell.click()")
            texts = list(read_unit_table(page)[label])
            nonempty_texts = list(filter(None, texts))
            keys = list(map(key_functions.get(label, parse_number), nonempty_texts))
            assert texts[: len(nonempty_texts)] == nonempty_texts and keys == sorted(keys, reverse=descending), label
    page.click("#units th button", -1)
    assert read_unit_ids(page) == urgency_order


def test_search_matches_cells(open_page, get_report):
    page = open_page(get_report("clean"))
    table = read_unit_table(page)
    page.evaluate("document.getElementById('list').scrollTop = 200")
    page.fill_input("#search", "e")
    assert page.evaluate("document.getElementById('list').scrollTop") == 0
    fault_mode = table["Fault"][table["Fault"].str.startswith("mode")].iloc[0]
    expected_masks = {
        "Replace in 10": table["Advice"].str.startswith("Replace in 10 cycles"),
        "alarm": table["Alarm"] != "",
        "in alarm": table["Alarm"] != "",
        "Nc": table["Sensors behind the alarm"].str.contains(r"\bNc") | table["Unit"].str.contains("NC"),
        "unit e10": table["Unit"] == "e10",
        fault_mode.upper(): table["Fault"] == fault_mode,
        "SCRIPT><": table["Unit"] == MARKUP,
        "süd": table["Unit"] == SPECIAL_IDS[3],
    }
    for query, mask in expected_masks.items():
        page.fill_input("#search", query)
        assert mask.any() and read_unit_ids(page) == list(table["Unit"][mask]), query
    page.fill_input("#search", "replace in 1")
    assert read_unit_ids(page) == []


def test_alarm_marker_at_crossing(open_page, get_report):
    page = open_page(get_report("clean"))
    table = read_unit_table(page).query("Alarm != ''")
    for unit_id, alarm_text in zip(table["Unit"].head(4), table["Alarm"]):
        open_unit(page, unit_id)
        (scores,), (threshold,) = (read_segments(page, "Anomaly score", label) for label in ("Score", "Threshold"))
        marker_x = parse_number(read_path(page, "Anomaly score", ".marker path").partition(",")[0])
        onset_index = np.abs(scores[:, 0] - marker_x).argmin()
        assert scores[onset_index, 0] == pytest.approx(marker_x, abs=0.01)
        assert scores[onset_index, 1] <= threshold[0, 1] and (scores[:onset_index, 1] >= threshold[0, 1]).all()
        assert parse_number(page.get_texts(".marker text", "Alarm")[0]) == parse_number(alarm_text)


def test_csv_export(open_page, get_report):
    page = open_page(get_report("clean"))
    click_header(page, "Age")
    page.click("#save")
    path = page.download_directory / "clean-units.csv"
    page.wait_until(lambda: list(page.download_directory.iterdir()) == [path] and path.stat().st_size)
    table = pd.read_csv(path)
    assert list(table["unit"]) == [unit_id.replace("=1+1", "'=1+1") for unit_id in read_unit_ids(page)]
    assert table["cycle"].is_monotonic_increasing and {"advice", "rul", "p_fail", "alarm", "note", "reasons"} <= set(
        table
    )


def test_mobile_layout(open_page, get_report):
    page = open_page(get_report("missing"), width=390)
    assert page.evaluate("[...document.querySelectorAll('.scroll')].every(box => box.scrollWidth <= box.clientWidth)")
    assert page.count_visible("#units td small")
    heights = page.map_elements("button, input, a", "node => node.getBoundingClientRect().height")
    assert min(filter(None, heights)) >= 44
    labels = page.map_elements("#workload-table tr:first-child td", "td => td.dataset.label")
    assert "Spares needed (cumulative)" in labels and any("in the period" in label for label in labels)
    page.click("#units td a")
    page.wait_until(IS_DIALOG_OPEN)
    page.find_element("#unit-charts figure", -1)
    assert page.map_elements("#close", "button => button.getBoundingClientRect().top")[0] >= 0
    assert "80% interval (cycles)" in page.get_texts("#unit-facts dt")


def test_keyboard_navigation(open_page, get_report):
    page = open_page(get_report("clean"))
    unit_ids = read_unit_ids(page)
    page.map_elements("#units tr:last-child a", "link => link.focus()")
    is_below_header = (
        "document.activeElement.getBoundingClientRect().top"
        " >= document.querySelector('#units th').getBoundingClientRect().bottom"
    )
    for _ in unit_ids[1:]:
        page.press_key("TAB", with_shift=True)
        assert page.evaluate(is_below_header)
    page.press_key("ENTER")
    page.wait_until(IS_DIALOG_OPEN)
    assert page.get_text("#unit-title") == f"Unit {unit_ids[0]}"
    page.press_key("ESCAPE")
    page.wait_until("!location.hash && document.activeElement === document.querySelector('#units a')")
    page.press_key("TAB", with_shift=True)
    page.press_key("SPACE")
    page.wait_until("document.querySelector('#units th:last-child').ariaSort === 'ascending'")


def test_search_finds_driver(open_page, get_report):
    page = open_page(get_report("rul"))
    table = read_unit_table(page)
    driver_name = table["Reasons"].iloc[0].split()[0]
    page.fill_input("#search", driver_name)
    assert read_unit_ids(page) == list(table["Unit"][table["Reasons"].str.contains(driver_name)])


def test_large_fleet_pagination(open_page, get_report):
    page = open_page(get_report("large"))
    assert page.count_visible("#units tbody tr") == 500
    page.click("#more")
    assert page.count_visible("#units tbody tr") == 510 and not page.count_visible("#more")
    page.click("#units td a", -1)
    page.wait_until(IS_DIALOG_OPEN)
    assert "only the 2 most urgent" in page.get_text("#unit-words")
    assert page.get_texts("#unit-charts h3") == ["Survival probability"]


def test_page_sections(open_page, get_report):
    page = open_page(get_report("clean"))
    creation_date = datetime.date.fromisoformat(page.get_text("#origin time"))
    assert (datetime.date.today() - creation_date).days in (0, 1) and "the DataFrame" in page.get_text("#origin")
    text = page.get_text("#trust")
    assert text.count("saved without validation metrics") == 2
    assert "Weibull baseline" in text and "80% interval contained" in text and "90% interval" not in text
    assert "a false alarm" in text and "failed with no alarm" not in text  # no record reaches its failure
    assert all(len(caption) > 30 for caption in page.get_texts("main figure figcaption"))
    assert len(page.get_texts("#trust #calibration, #specialists #latent_space, #specialists #training_curves")) == 3
    assert len(open_page(get_report("point")).get_texts("#specialists #attention")) == 1


@pytest.fixture(scope="module")
def validated_report(history_run, fisher_run, test_engines, tmp_path_factory):
    data = test_engines.query("unit <= 3 and cycle <= 100")
    return cmapss_jax.report([history_run, fisher_run], data, tmp_path_factory.mktemp("validated") / "report.html")


def test_validation_without_outcomes(open_page, validated_report, history_run, fisher_run):
    page = open_page(validated_report)
    skill_sentence = page.get_text("#trust li", "This model is better than age alone")
    expected = [*history_run.model.quality(), skill_sentence, *fisher_run.model.quality()]
    assert len(expected) > 2 and page.get_texts("#trust li") == expected and not page.get_texts(".warning")
    open_unit(page, 1)
    assert page.get_texts("#unit-reasons li")[0] == "The unit is 100 cycles old."


@pytest.fixture(scope="module")
def dated_case(run_to_failure_table, tmp_path_factory):
    """The runs, records and report of three engines, of which one is stale and one is out of service."""
    dates = pd.Timestamp("2024-01-01") + pd.to_timedelta(run_to_failure_table["cycle"], "D")
    records = run_to_failure_table[["unit", "altitude", "T50", "Ps30"]].assign(date=dates)
    runs = [cmapss_jax.train(records.query("unit <= 20"), model=name, run_to_failure=True) for name in ("trees", "pca")]
    data = records[(records["unit"] > 27) & (compute_rul(run_to_failure_table) >= 30)]
    silences = pd.to_timedelta(data["unit"].map({28: 60, 29: 10, 30: 0}), "D")
    data = data.assign(date=data["date"] - data.groupby("unit")["date"].transform("max") + LATEST_DATE - silences)
    return runs, data, cmapss_jax.report(runs, data, tmp_path_factory.mktemp("dated") / "report.html", horizon=30)


def test_dated_records(open_page, dated_case):
    runs, data, path = dated_case
    page, last_dates = open_page(path), data.groupby("unit")["date"].max()
    table = read_unit_table(page).astype({"Unit": int}).set_index("Unit")
    assert table.index[-1] == 28 and table["Advice"][28].startswith("Out of service")
    assert page.get_text("#tiles [data-tag=retired]") == "1 out of service"
    assert "no readings for 10 days" in table["Advice"][29]
    assert (pd.to_datetime(table["As of"][[29, 30]]) == LATEST_DATE).all()
    assert (table["Replace by"] >= table["As of"])[[29, 30]].all()
    alarms = cmapss_jax.detect(runs[1], data).set_index("unit").query("alarm == 1")
    alarm_durations = pd.to_timedelta((alarms["cycle"] - alarms["first_alarm_cycle"]).astype(int), "D")
    onset_dates = last_dates[alarms.index] - alarm_durations
    assert len(alarms) and list(table["Alarm"][alarms.index]) == list(onset_dates.dt.strftime("since %Y-%m-%d"))
    assert pd.Timestamp(page.get_rows("#workload-table")[0][0]) == LATEST_DATE + pd.Timedelta(days=30)
    assert "cycle" not in page.get_text("main")
    open_unit(page, 29)
    assert page.get_texts(f'svg[aria-label="{RUL_LABEL}"] .x-tick')[0] == "2025-02-19"


def test_report_reads_data_once(dated_case, caplog):
    runs, data, _ = dated_case
    with caplog.at_level("INFO", "cmapss_jax"):
        load_report_inputs(runs, Source(data), PlanningConfig())
    assert caplog.text.count("sensors =") == 1


def test_unit_figure_formats(runs, tmp_path):
    figure = cmapss_jax.unit_figure(runs, SAVED_RUNS / "input.csv", 3)
    assert all(axes.get_xlabel() and axes.get_ylabel() for axes in figure.axes)
    assert [axes.get_ylim()[0] for axes in figure.axes[:3]] == [0, 0, 0]
    for suffix, signature in (("png", b"PNG"), ("svg", b"<svg"), ("pdf", b"%PDF")):
        figure.savefig(tmp_path / f"unit.{suffix}", dpi=40)
        assert signature in (tmp_path / f"unit.{suffix}").read_bytes()[:400]


def test_fd004_scale_file_size(runs, tmp_path):
    data = cmapss_jax.simulate(248, seed=6, regimes=2)
    data = data.assign(rul=compute_rul(data)).query("cycle <= 170")
    assert cmapss_jax.report(runs, data, tmp_path / "report.html").stat().st_size < 5e6
