"""Brokers that serve the dashboard, and what a person does with its pages."""

import shutil
import time
from contextlib import contextmanager

from playwright.sync_api import expect
from support import PATIENCE_S

from mqcluster import blocking
from mqcluster.cli.runtime.local_group import LocalGroup
from mqcluster.protocol.net.address import free_addresses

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


def go(page, name):
    page.get_by_role("navigation").get_by_role("link", name=name).click()


def press(page, name, *, confirm=False):
    page.get_by_role("button", name=name, exact=True).first.click()
    if confirm:
        page.get_by_role("dialog").get_by_role("button", name=name).click()


def shows(page, *texts):
    for text in texts:
        expect(page.get_by_role("main")).to_contain_text(text)
