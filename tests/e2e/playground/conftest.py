import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support.prerequisites import require

from .tab import NOT_LOCALHOST, TIMEOUT_MS, fill_settings, fresh_url, visit, wait_until_ready

CHROMIUM = shutil.which("chromium")
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    f"--host-resolver-rules=MAP {NOT_LOCALHOST} 127.0.0.1, MAP *.localhost 127.0.0.1, "
    "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="package")
def browser():
    require(CHROMIUM, "a browser: put chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)


@pytest.fixture(scope="package")
def desktop(browser):
    """Tests share a window, which a blank tab keeps open: a new one costs a second of CPU."""
    return browser.new_context().new_page().context


@pytest.fixture(autouse=True)
def patience(request):
    """Regression tests are also run on old releases, where each must wait in vain once."""
    is_regression = request.node.get_closest_marker("regression")
    expect.set_options(timeout=15_000 if is_regression else TIMEOUT_MS)


@pytest.fixture
def page(desktop, server):
    with visit(desktop, fresh_url(server)) as opened:
        wait_until_ready(opened)
        fill_settings(opened, temperature=0, max_tokens=8)
        yield opened
