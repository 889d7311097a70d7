import contextlib
import functools

import numpy as np
import pytest
from browser import BROWSER_NAMES, Page
from support import compute_rul

import cmapss_jax


@pytest.fixture(scope="session")
def get_page(tmp_path_factory):
    """Returns the one tab of a named browser, since starting a browser takes longer than most tests."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def get_page(browser_name):
            page = Page(browser_name, tmp_path_factory.mktemp("downloads"))
            stack.callback(page.driver.quit)
            return page

        yield get_page


@pytest.fixture(params=BROWSER_NAMES)
def open_page(request, get_page):
    """Opens an HTML file, and fails the test on a script error, a network request or horizontal overflow."""
    page = get_page(request.param)

    def open_page(path, width=1280, fragment=""):
        assert page.evaluate("window.pageErrors?.splice(0) ?? []") == []
        page.load_file(path, width, fragment)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        return page

    yield open_page
    assert page.evaluate("pageErrors.splice(0)") == []


@pytest.fixture(scope="package")
def run_to_failure_table():
    return cmapss_jax.simulate(30, seed=5, regimes=2)


@pytest.fixture(scope="package")
def in_service_table(run_to_failure_table):
    """Thirty engines whose records end 2 to 150 cycles before failure, with their true RUL."""
    final_rul = np.geomspace(2, 150, 30).round()[np.random.default_rng(0).permutation(30)]
    table = run_to_failure_table.assign(rul=compute_rul(run_to_failure_table))
    return table[(table["rul"] >= final_rul[table["unit"] - 1]) | (table["cycle"] <= 20)]
