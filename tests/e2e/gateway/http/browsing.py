"""Brokers that serve the dashboard, and what a person does with its pages."""

import shutil
import time
from contextlib import contextmanager
from urllib.parse import urlencode, urlsplit

from playwright.sync_api import expect
from support import PATIENCE_S

from mqcluster import blocking
from mqcluster.cli.runtime.local_group import LocalGroup
from mqcluster.protocol.net.address import free_addresses

PHONE = {"width": 360, "height": 740}
LAPTOP = {"width": 1280, "height": 800}

expect.set_options(timeout=PATIENCE_S * 1000)


@contextmanager
def brokers(root, size, credentials=None):
    options = ["--http", "127.0.0.1:0", *(["--credentials", str(credentials)] if credentials else [])]
    with LocalGroup(root, free_addresses(size), options) as group:
        with blocking.connect(group.servers, credentials=credentials) as client:
            deadline = time.monotonic() + PATIENCE_S
            while len(links := client.admin.dashboard_links()) < size:
                assert time.monotonic() < deadline
            yield group, client, links
        group.kill(*group.processes)
    shutil.rmtree(root)


@contextmanager
def watched_page(browser, **options):
    """It fails the test if a script does, or opens a dialog, or if anything is asked of another host."""
    with browser.new_context(**options) as context:
        page, faults = context.new_page(), []
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        hosts = ("127.0.0.1", "rebound.test")
        page.on("request", lambda request: urlsplit(request.url).hostname in hosts or faults.append(request.url))
        yield page
    assert faults == []


def bury(client, topic, group, count, error="it broke", broadcast=None):
    """Make dead letters of the next messages that a group gets."""
    client.admin.update_group(group, max_retries=0)
    with client.subscribe(topic, group=group, broadcast=broadcast, start="earliest") as messages:
        for _ in range(count):
            next(messages).retry(error)


def leave_undecided(client, topic, body):
    with client.transaction(topic, body, producer_group="checkout") as txn:
        txn.defer()
    return txn.id


def open_at(page, link, address):
    page.goto(f"{link}&{urlencode({'page': address})}")


def row_with(page, text):
    return page.get_by_role("row").filter(has_text=text)


def centre_of(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def wait_for_move(page, link):
    page.wait_for_url(lambda url: urlsplit(url).netloc != urlsplit(link).netloc, timeout=2 * PATIENCE_S * 1000)


def go(page, name):
    page.get_by_role("navigation").get_by_role("link", name=name).click()


def press(page, name, *, confirm=False):
    page.get_by_role("button", name=name, exact=True).first.click()
    if confirm:
        page.get_by_role("dialog").get_by_role("button", name=name).click()


def shows(page, *texts):
    for text in texts:
        expect(page.get_by_role("main")).to_contain_text(text)
