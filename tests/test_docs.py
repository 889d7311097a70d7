"""The examples of the manual run as written, and so do those of every released manual."""

import json
import re
import shlex
import shutil
from pathlib import Path

import chex
import jax
import numpy as np
import pandas as pd
import pytest
from records import make_machine_logs, make_pump_table
from support import ROOT, SAVED_RUNS, start_python, wait_for_process

import cmapss_jax
from cmapss_jax.cli.main import COMMANDS, dispatch
from experiments import manual_tables

MANUAL = ROOT / "docs"
MANUAL_0_1 = ROOT / "tests" / "fixtures" / "manual_0.1.0"
MANUAL_0_2 = ROOT / "tests" / "fixtures" / "manual_0.2.0"


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_examples(page, language, indices=None):
    """Joins the page's code blocks in `language`, or only those at `indices`."""
    blocks = re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.S)
    return "\n".join(blocks if indices is None else [blocks[index] for index in indices])


def parametrize_examples(language, page, released_page, *older_pages, indices=None, released_indices=None):
    """Parametrizes `code` with each manual's examples, except those with which a newer manual's begin."""
    sources = [(MANUAL / page, indices), (MANUAL_0_2 / released_page, released_indices or indices)]
    examples = {}
    for path, block_indices in sources + [(path, None) for path in older_pages]:
        code = read_examples(path, language, block_indices)
        assert code, path
        if not any(newer.startswith(code) for newer in examples.values()):
            examples[path.parent.name] = code
    return pytest.mark.parametrize("code", examples.values(), ids=list(examples))


def run_commands(code):
    for line in filter(None, code.splitlines()):
        dispatch(shlex.split(line)[1:])


def run_example(code):
    namespace = {"__name__": __name__}
    exec(code, namespace)
    return namespace


@parametrize_examples("sh", "tutorial.md", "your-data.md", MANUAL_0_1 / "your-data.md")
def test_tutorial_commands(code):
    run_commands(code)
    assert pd.read_csv("forecast.csv")["rul"].notna().sum() == 30
    assert Path("report.html").exists()


def test_tutorial_nightly_job():
    page = MANUAL / "tutorial.md"
    code = read_examples(page, "bash")
    here_document = re.search(r"cat > (\S+) <<END\n(.*?)END\n", code, re.S)
    Path(here_document[1]).write_text(here_document[2])
    run_commands(code.replace(here_document[0], ""))
    costs = pd.read_csv("backtest.csv").groupby("policy")["cost_rate"].sum()
    assert costs.idxmin() == "model"
    assert set(pd.read_csv("plan/spares.csv")["component"]) == {"bearing", "seal"}
    assert not json.loads(Path("monitor.json").read_text())["has_alarm"]

    # The simulated records end before these dates, so the crontab line must raise an alarm.
    cron_command = re.search(r"&& (cmapss monitor .*?) >", read_examples(page, "text"))[1]
    dates = iter(["2026-01-01", "2026-01-28"])
    with pytest.raises(SystemExit, match="3"):
        run_commands(re.sub(r"\$\(date .*?\)", lambda _: next(dates), cron_command))


@parametrize_examples("python", "python.md", "python.md", MANUAL_0_1 / "python.md")
def test_python_api_examples(code):
    run_example(code)
    assert Path("unit_3.pdf").exists() and Path("latent.svg").exists()


@parametrize_examples("python", "development.md", "architecture.md")
def test_pipeline_example_shapes(code):
    assert run_example(code)["forecast"].mean().shape == (12,)


@parametrize_examples("shell", "tutorial.md", "your-data.md")
def test_tutorial_data_layouts(code):
    table = make_pump_table(9)
    readings, event_tables = make_machine_logs(table)
    readings.to_csv("readings.csv", index=False)
    for name, events in event_tables.items():
        events.assign(part="seal").to_csv(f"{name}.csv", index=False)
    Path("machines.csv").write_text("machine,model,year\n0,K2,2016\n1,K3,2019\n2,K2,2017\n")
    Path("cells").mkdir()
    for unit, rows in table.groupby("unit"):
        rows[["flow"]].assign(capacity=3.6 - rows["vibration"] / 5).to_csv(f"cells/A{unit}.csv", index=False)
    seconds = table.loc[table.index.repeat(3)].assign(load=np.random.default_rng(0).random(3 * len(table)))
    seconds.assign(vibration=seconds["vibration"] + seconds["load"] ** 2).to_csv("seconds.csv", index=False)

    for line in filter(None, code.splitlines()):
        arguments = shlex.split(line)[1:]
        dispatch(arguments + ["--model=wear"] * (arguments[0] == "train"))  # the fastest model
    assert [len(pd.read_csv(f"{name}.csv")) for name in ("lives", "seals", "cells", "flights")] == [len(table), 3, 9, 9]


@parametrize_examples("sh", "operations.md", "report.md", indices=[0])
def test_report_commands(code):
    for name in ("past_units.csv", "in_service.csv"):
        shutil.copy(SAVED_RUNS / "input.csv", name)
    shutil.copytree(SAVED_RUNS / "wear", "runs/life")
    shutil.copytree(SAVED_RUNS / "fisher", "runs/alarms")
    run_commands(code)
    assert Path("past_units.html").exists() and Path("report.html").exists()


@parametrize_examples("python", "operations.md", "report.md", indices=[0])
def test_workload_example(code):
    periods = run_example(code)["ahead"]
    assert list(periods["end"]) == [25, 50, 75, 100] and periods["failures"].sum() > 1


@parametrize_examples("python", "extending.md", "research.md", indices=[0])
def test_custom_model_example(code, tmp_path):
    assert len(code.splitlines()) < 40
    Path("compare.py").write_text(code)
    process = start_python("compare.py", cwd=tmp_path, env={"XDG_CACHE_HOME": str(tmp_path)})
    exit_code, stdout, stderr = wait_for_process(process)
    assert exit_code == 0, stderr
    caelstm, pooled = (line.split()[1:] for line in stdout.splitlines()[1:])
    mean, _, difference, lower, upper = map(float, pooled[1:])
    assert (caelstm[0], pooled[0]) == ("caelstm", "Pooled")
    assert lower < difference < upper and difference == pytest.approx(mean - float(caelstm[1]), abs=1e-4)


@parametrize_examples("python", "extending.md", "research.md", indices=[0, 1, 2])
def test_callback_fine_tuning_examples(code):
    # test_custom_model_example runs the benchmark.
    namespace = run_example(re.sub(r"^table =.*?^print.*?$", "", code, count=1, flags=re.S | re.M))
    (event_file,) = Path("curves").iterdir()
    assert event_file.read_bytes().count(b"validation_mae/member_0") == 3
    initial_losses, tuned_losses = (namespace[name].log["minimised_loss"] for name in ("run", "tuned"))
    assert tuned_losses[0] < 0.7 * initial_losses[0]


@parametrize_examples("python", "extending.md", "research.md", indices=[3])
def test_custom_loop_example(code, cmapss_directory):
    metrics = run_example(f"import cmapss_jax\n{code}")["figures"]
    assert 12 < metrics.query("scope == 'last_cycle_capped_125' and metric == 'rmse'")["value"].item() < 30


@parametrize_examples("python", "extending.md", "detectors.md", indices=[4], released_indices=[0])
def test_fisher_loss_example(code):
    namespace = run_example(code)
    chex.assert_trees_all_equal_shapes(namespace["gradient"], namespace["params"])
    assert all(np.abs(leaf).max() > 0 for leaf in jax.tree.leaves(namespace["gradient"]))


def test_research_examples():
    namespace = run_example(read_examples(MANUAL / "extending.md", "python", [5, 6, 7, 8, 9, 10]))
    log = namespace["robust"].log
    np.testing.assert_allclose(log["training_loss"], log["training_divergence"] + log["training_reconstruction"], 1e-5)
    # The network averages over time, so a reading's effect does not depend on its position.
    saliency = np.asarray(namespace["saliency"])
    assert saliency.all() and np.allclose(saliency, saliency[0])
    assert namespace["search"].best_params_ == {"learning_rate": 1e-2}
    assert namespace["brier"] < 0.1 and namespace["concordance"] > 0.9
    assert namespace["quantiles"].shape == (namespace["fleet"]["unit"].nunique(), 5)


def test_result_tables_current():
    page = manual_tables.PAGE_PATH.read_text("utf-8")
    assert set(re.findall(r"<!-- table: (\w+) -->", page)) == set(manual_tables.TABLE_FACTORIES)
    assert manual_tables.update_tables(page) == page, "Run `python -m experiments.manual_tables`."


def test_released_custom_model(engines):
    Path("linear.py").write_text(read_examples(MANUAL_0_1 / "architecture.md", "python"))
    cmapss_jax.train(engines, "run", model="linear:Linear", run_to_failure=True, epochs=3)
    assert cmapss_jax.predict("run", engines, model="linear:Linear")["rul"].median() < 50


def test_public_names_documented():
    assert [name for name in COMMANDS if f"`{name} " not in (MANUAL / "commands.md").read_text("utf-8")] == []
    assert [name for name in cmapss_jax.__all__ if f"`{name}" not in (MANUAL / "python.md").read_text("utf-8")] == []


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_links_resolve():
    broken_links = []
    for page in [ROOT / "README.md", *MANUAL.glob("*.md")]:
        for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / link if link else page
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken_links.append(f"{page.name}: {link}#{anchor}")
    assert broken_links == []
