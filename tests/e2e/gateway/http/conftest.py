import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import sync_playwright

from tests.gateway.http.conftest import visit as visit

CHROMIUM = shutil.which("chromium")
FLAGS = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None:
        pytest.skip("there is no chromium on PATH")
    with sync_playwright() as playwright:
        # No name but one resolves, so that the browser reaches nothing beyond loopback.
        names = "--host-resolver-rules=MAP rebound.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=[*FLAGS.split(), "--disable-sync", names])


@pytest.fixture
def page(browser):
    """It fails the test if a script does, or opens a dialog, or if anything is asked of another host."""
    # The tests' clusters have certificate authorities of their own.
    with browser.new_context(ignore_https_errors=True) as context:
        page, faults = context.new_page(), []
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        hosts = ("127.0.0.1", "rebound.test")
        page.on("request", lambda request: urlsplit(request.url).hostname in hosts or faults.append(request.url))
        yield page
    assert faults == []
