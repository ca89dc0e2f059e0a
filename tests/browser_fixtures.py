"""Browser fixtures. Tests that use them are skipped unless Chromium is on the PATH."""

import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=20_000)

BROWSER_NAMES = ("chromium", "chromium-browser", "google-chrome")
# Shortens the page's polling interval and reaction delay, for which tests would otherwise wait.
LIMIT_TIMER_DELAYS = """{
  const setNativeTimeout = window.setTimeout;
  window.setTimeout = (callback, delay = 0) => setNativeTimeout(callback, Math.min(delay, 200));
}"""


@pytest.fixture(scope="module")
def browser():
    executable = next(filter(None, map(shutil.which, BROWSER_NAMES)), None)
    if not executable:
        assert not os.environ.get("HANDFUL_TEST_BROWSER"), "Chromium is not on the PATH"
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture
def open_tab(browser):
    """A function that opens a URL or a file. External requests and script errors fail the test."""
    context = browser.new_context()
    context.add_init_script(LIMIT_TIMER_DELAYS)
    errors = []

    def open_location(location):
        url = location.as_uri() if isinstance(location, Path) else location

        def check_request(request):
            if not request.url.startswith((url, "data:", "blob:")):
                errors.append(request)

        def check_console_message(message):
            if "Failed to load resource" not in message.text:
                errors.append(message.text)

        def reject_dialog(dialog):
            errors.append(dialog.type)
            dialog.dismiss()

        page = context.new_page()
        page.on("request", check_request)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", check_console_message)
        page.on("dialog", reject_dialog)
        page.goto(url)
        return page

    yield open_location
    context.close()
    assert errors == []
