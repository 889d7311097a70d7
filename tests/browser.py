"""A driver of Chromium and Firefox for the pages' tests. Neither browser can resolve a host name."""

import base64
import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.common.print_page_options import PrintOptions
from selenium.webdriver.support.wait import WebDriverWait

BROWSER_NAMES = ("chromium", "firefox")
_TIMEOUT_SECONDS = 30
_CHROMIUM_ARGUMENTS = (
    "--headless",
    "--no-sandbox",  # the sandbox refuses to run as root, as in a container
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-dev-shm-usage",
    "--disable-gpu",
    "--disable-smooth-scrolling",
)
_FIREFOX_PREFERENCES = {
    "network.dns.disabled": True,
    "network.trr.mode": 5,  # no DNS over HTTPS
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "toolkit.telemetry.enabled": False,
    "browser.download.folderList": 2,
    "browser.download.alwaysOpenPanel": False,
    "general.smoothScroll": False,
    "dom.ipc.processPrelaunch.enabled": False,
}
# The pages' content security policy turns any attempted request into a violation.
_RECORD_ERRORS = """() => {
  window.pageErrors = [];
  addEventListener("error", event => pageErrors.push(event.message));
  addEventListener("securitypolicyviolation", event => pageErrors.push(event.blockedURI));
}"""


def _find_executable(*names):
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip(f"no {names[0]} on PATH")


def _start_driver(name, download_directory):
    """Starts a browser. With explicit paths, Selenium neither downloads a driver nor reports usage."""
    if name == "chromium":
        options = webdriver.ChromeOptions()
        options.binary_location = _find_executable("chromium", "chromium-browser", "google-chrome")
        for argument in _CHROMIUM_ARGUMENTS:
            options.add_argument(argument)
        options.add_experimental_option("prefs", {"download.default_directory": str(download_directory)})
        options.enable_bidi = True
        return webdriver.Chrome(options, webdriver.ChromeService(_find_executable("chromedriver")))
    options = webdriver.FirefoxOptions()
    options.binary_location = _find_executable("firefox-esr", "firefox")
    options.add_argument("--headless")
    for key, value in (_FIREFOX_PREFERENCES | {"browser.download.dir": str(download_directory)}).items():
        options.set_preference(key, value)
    options.enable_bidi = True
    environment = os.environ | {"MOZ_DISABLE_NONLOCAL_CONNECTIONS": "1"}
    return webdriver.Firefox(options, webdriver.FirefoxService(_find_executable("geckodriver"), env=environment))


class Page:
    """One browser tab. Selectors are CSS, and clicks and key presses are native input events."""

    def __init__(self, browser_name, download_directory):
        self.download_directory = download_directory
        self.driver = _start_driver(browser_name, download_directory)
        self.driver.script.pin(_RECORD_ERRORS)

    def load_file(self, path, width=1280, fragment=""):
        self.driver.get("about:blank")
        viewport = {"width": width, "height": 800}
        self.driver.browsing_context.set_viewport(context=self.driver.current_window_handle, viewport=viewport)
        self.driver.get(path.absolute().as_uri() + fragment)
        assert self.evaluate("innerWidth") == width

    def evaluate(self, expression, *arguments):
        return self.driver.execute_script(f"return {expression}", *arguments)

    def map_elements(self, selector, function):
        return self.evaluate(f"[...document.querySelectorAll(arguments[0])].map({function})", selector)

    def get_texts(self, selector, substring=""):
        return [text for text in self.map_elements(selector, "node => node.textContent") if substring in text]

    def get_text(self, selector, substring=""):
        (text,) = self.get_texts(selector, substring)
        return text

    def get_rows(self, table_selector):
        return self.map_elements(f"{table_selector} tbody tr", "row => [...row.cells].map(cell => cell.textContent)")

    def count_visible(self, selector):
        return sum(self.map_elements(selector, "node => node.checkVisibility()"))

    def find_element(self, selector, index=0):
        """Returns a matching element, scrolled into view."""
        element = self.evaluate("[...document.querySelectorAll(arguments[0])].at(arguments[1])", selector, index)
        self.evaluate("arguments[0].scrollIntoView({ block: 'nearest' })", element)
        return element

    def click(self, selector, index=0):
        self.find_element(selector, index).click()

    def fill_input(self, selector, text):
        element = self.find_element(selector)
        element.clear()
        element.send_keys(text)

    def press_key(self, name, with_shift=False):
        actions = webdriver.ActionChains(self.driver)
        if with_shift:
            actions.key_down(Keys.SHIFT)
        actions.send_keys(getattr(Keys, name))
        if with_shift:
            actions.key_up(Keys.SHIFT)
        actions.perform()

    def wait_until(self, condition):
        """Waits for a JavaScript expression or a Python callable to be true, and returns its value."""
        predicate = condition if callable(condition) else lambda: self.evaluate(condition)
        return WebDriverWait(self.driver, _TIMEOUT_SECONDS, 0.05).until(lambda _: predicate(), str(condition))

    def wait_for_frames(self):
        """Lets queued events and rendering finish, so that a test can assert that nothing changed."""
        self.driver.execute_async_script("requestAnimationFrame(() => requestAnimationFrame(arguments[0]))")

    def save_pdf(self, path):
        """Prints on A5 paper."""
        options = PrintOptions()
        options.page_width, options.page_height = 14.8, 21.0
        path.write_bytes(base64.b64decode(self.driver.print_page(options)))
