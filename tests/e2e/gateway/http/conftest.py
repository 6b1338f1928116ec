import shutil
from functools import partial

import pytest
from e2e.gateway.http.browsing import watched_page
from playwright.sync_api import sync_playwright

from mqcluster import blocking
from tests.gateway.http.conftest import visit as visit

CHROMIUM = shutil.which("chromium")
FLAGS = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"


@pytest.fixture(scope="module")
def launch():
    if CHROMIUM is None:
        pytest.skip("there is no chromium on PATH")
    with sync_playwright() as playwright:
        # No name but one resolves, so that the browser reaches nothing beyond loopback.
        names = "--host-resolver-rules=MAP rebound.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield partial(
            playwright.chromium.launch, executable_path=CHROMIUM, args=[*FLAGS.split(), "--disable-sync", names]
        )


@pytest.fixture(scope="module")
def browser(launch):
    return launch()


@pytest.fixture
def page(browser):
    # The tests' clusters have certificate authorities of their own.
    with watched_page(browser, ignore_https_errors=True) as page:
        yield page


@pytest.fixture
def alone(tmp_path):
    """A client of a lone broker, and a link to its dashboard."""
    with blocking.embed(tmp_path / "broker", listen="127.0.0.1:0", http="127.0.0.1:0") as broker:
        yield broker.client, broker.client.admin.dashboard_links()[broker.address]
    shutil.rmtree(tmp_path / "broker")
