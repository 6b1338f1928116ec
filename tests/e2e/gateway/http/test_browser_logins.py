"""Logging in to the dashboard and out of it, in headless Chromium, against brokers with TLS and users."""

import os
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager

import pytest
from e2e.gateway.http.browsing import brokers, go, press, shows, wait_for_move, watched_page
from playwright.sync_api import Error, expect
from support import PATIENCE_S

from mqcluster import blocking
from tests.cluster.auth.secured import Operator


class Cluster:
    """Brokers with the users `boss`, who sees every topic, and `clerk`, who sees only `public`."""

    def __init__(self, operator, group, visit):
        self.operator = operator
        self.group = group
        self._visit = visit

    def links(self, user):
        """Return a new login's link for each broker, in the order of `group.addresses`."""
        with blocking.connect(self.group.servers, credentials=self.operator.file_of(user)) as client:
            until(lambda: len(client.admin.dashboard_links()) == len(self.group.addresses))
            links = client.admin.dashboard_links()
        return [links[address] for address in self.group.addresses]

    def accepts(self, link):
        site = self._visit(link, self.operator.server / "authorities.pem")
        return site.request("/api/login", Authorization=f"Bearer {site.token}").status == 200

    @contextmanager
    def paused(self, number):
        """A broker that is paused keeps its logins, unlike one that starts again."""
        process = self.group.processes[self.group.addresses[number]]
        process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            process.send_signal(signal.SIGCONT)


@pytest.fixture
def cluster(tmp_path, visit, request):
    size = getattr(request, "param", 3)
    operator = Operator(tmp_path / "access")
    operator.add("boss", "--admin '*'")
    operator.add("clerk", "--consume public")
    with brokers(tmp_path / "group", size, operator.server) as (group, client, _):
        for topic in ("public", "private"):
            client.send(topic, b"x")
        yield Cluster(operator, group, visit)


with_one_broker = pytest.mark.parametrize("cluster", [1], indirect=True)


def until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def log_in(page, link, user):
    """Return once the page knows where else it could go."""
    with page.expect_response("**/api/links?*") as links:
        page.goto(link)
    links.value.finished()
    is_logged_in(page, user)


def is_logged_in(page, user):
    expect(page.locator("#who")).to_contain_text(f"{user} ·")


def is_logged_out(page, *texts):
    shows(page, "You are not logged in", *texts)
    assert page.evaluate("localStorage.length + sessionStorage.length") == 0


def bare(link):
    return link.partition("#")[0]


@with_one_broker
def test_each_tab_has_its_own_login(page, cluster):
    log_in(page, cluster.links("clerk")[0], "clerk")
    other = page.context.new_page()
    log_in(other, cluster.links("boss")[0], "boss")
    for _ in range(2):
        for tab, user, topics in ((page, "clerk", ["public"]), (other, "boss", ["private", "public"])):
            tab.goto(bare(tab.url) + "#/topic?name=private")
            shows(tab, "This cannot be shown" if user == "clerk" else "Next offset")
            go(tab, "Topics")
            expect(tab.get_by_role("row")).to_have_count(1 + len(topics))
            is_logged_in(tab, user)
            tab.reload()
    press(other, "Log out")
    is_logged_out(other, "ended on every broker")
    page.reload()
    is_logged_in(page, "clerk")


@with_one_broker
def test_a_refused_link_does_not_fall_back_on_the_login_before_it(page, cluster):
    link = cluster.links("boss")[0]
    for refused in (link[:-1], bare(link) + "#login=", bare(link) + "#login=订单%0A"):
        log_in(page, link, "boss")
        page.goto(refused)
        is_logged_out(page, "refused this login")
        page.reload()
        is_logged_out(page)


def test_the_page_of_a_removed_user_does_not_become_another_users(page, cluster):
    for link in cluster.links("boss"):
        log_in(page, link, "boss")
    log_in(page, cluster.links("clerk")[0], "clerk")
    cluster.operator.run("user remove clerk --yes")
    is_logged_out(page, "refused this login")


def test_logging_out_ends_the_login_on_every_broker_and_in_every_tab(page, cluster):
    links = cluster.links("clerk")
    another_login = cluster.links("clerk")
    other = page.context.new_page()
    log_in(other, links[1], "clerk")
    log_in(page, links[0], "clerk")
    press(page, "Log out")
    shows(page, "You are not logged in")
    until(lambda: not any(map(cluster.accepts, links)))
    is_logged_out(page, "ended on every broker")
    is_logged_out(other)
    assert all(map(cluster.accepts, another_login))


def test_logging_out_after_a_move_reaches_the_first_broker_when_it_is_back(page, cluster):
    links = cluster.links("boss")
    log_in(page, links[0], "boss")
    with cluster.paused(0):
        wait_for_move(page, links[0])
        is_logged_in(page, "boss")
        serving = page.locator("#who span").inner_text()
        press(page, "Log out")
        shows(page, "You are not logged in")
        (third,) = (link for link in links[1:] if not page.url.startswith(bare(link)))
        until(lambda: not cluster.accepts(third))
        is_logged_out(page, "a broker has not answered")
        cluster.group.kill(serving)  # which leaves it to the third
    until(lambda: not cluster.accepts(links[0]))
    page.goto(bare(links[0]))
    is_logged_out(page)
    expect(page.get_by_role("main")).not_to_contain_text("refused")


def test_logging_out_goes_through_another_broker_if_its_own_does_not_answer(page, cluster):
    links = cluster.links("boss")
    log_in(page, links[0], "boss")
    with cluster.paused(0):
        press(page, "Log out")
        wait_for_move(page, links[0])
        until(lambda: not any(map(cluster.accepts, links[1:])))
        is_logged_out(page, "a broker has not answered")
    until(lambda: not cluster.accepts(links[0]))


def test_a_browser_that_trusts_the_authority_stays_logged_in_through_a_rolling_restart(
    launch, browser, cluster, tmp_path
):
    if shutil.which("certutil") is None:
        pytest.skip("there is no certutil on PATH")
    database = tmp_path / "home/.pki/nssdb"  # where Chromium looks for its user's authorities
    database.mkdir(parents=True)
    authorities = cluster.operator.server / "authorities.pem"
    for options in (["-N", "--empty-password"], ["-A", "-n", "mqcluster", "-t", "C,,", "-i", authorities]):
        subprocess.run(["certutil", "-d", f"sql:{database}", *options], check=True)
    links = cluster.links("boss")
    with watched_page(browser) as page, pytest.raises(Error, match="ERR_CERT_AUTHORITY_INVALID"):
        page.goto(links[0])

    group = cluster.group
    with launch(env=os.environ | {"HOME": str(tmp_path / "home")}) as trusting, watched_page(trusting) as page:
        log_in(page, links[0], "boss")
        go(page, "Topics")
        for address in reversed(group.addresses):  # the page's own is the last, so every link that it began with ends
            group.stop(address)
            group.start(address)
            cluster.links("clerk")  # which waits until all three serve again
        wait_for_move(page, links[0])
        is_logged_in(page, "boss")
        shows(page, "private", f"moved here from broker {group.addresses[0]}")
        assert page.url.startswith("https://")
