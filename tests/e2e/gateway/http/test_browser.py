"""The dashboard in headless Chromium, against brokers in processes of their own."""

import http.server
import shutil
import threading
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest
from e2e.gateway.http.browsing import brokers, go, press, shows
from playwright.sync_api import expect

from mqcluster import blocking

MARKUP = """"'><img src=x onerror=alert(1)><script>alert(2)</script><b id=injected>&amp;"""


@pytest.fixture
def alone(tmp_path):
    with brokers(tmp_path / "group", 1) as (group, client, links):
        yield client, links[group.servers]


def bury(client, count, **attributes):
    client.admin.update_group("billing", max_retries=0)
    client.send_batch("orders", [MARKUP + "body"] * count, **attributes)
    with client.subscribe("orders", group="billing") as messages:
        for _ in range(count):
            next(messages).retry(MARKUP + "error")


def test_logging_in_and_out_and_every_empty_page(page, alone):
    _, link = alone
    page.goto(link.partition("#")[0])
    shows(page, "You are not logged in", "mqcluster dashboard")
    page.goto(link)
    shows(page, "leader", "No messages yet")
    assert ("login" in page.url, page.context.cookies()) == (False, [])
    for name, text in {
        "Topics": "No topics",
        "Consumer groups": "No consumer groups",
        "Timers": "No delayed messages",
        "Transactions": "No open transactions",
        "Dead letters": "No dead letters",
        "Search": "Where is that message?",
    }.items():
        go(page, name)
        shows(page, text)
    page.reload()
    shows(page, "Where is that message?")
    press(page, "Log out")
    page.reload()
    shows(page, "You are not logged in")


def test_markup_stays_text_on_every_page_and_the_actions_work(page, alone):
    def shows_as_text(*fields):
        shows(page, *(MARKUP + field for field in fields))
        assert page.locator("main img, main script, #injected").count() == 0

    client, link = alone
    attributes = {"tag": MARKUP + "tag", "keys": [MARKUP + "key"], "properties": {MARKUP + "name": MARKUP + "value"}}
    bury(client, 3, **attributes)
    client.admin.update_group("audit", topic="orders", where="a = '" + MARKUP.replace("'", "") + "'")
    client.send("mail", b"later", delay_level=17)
    with client.transaction("orders", MARKUP + "half", producer_group="checkout", tag=MARKUP + "tag") as txn:
        txn.defer()
    page.goto(link)
    page.get_by_role("link", name="audit").click()
    shows(page, MARKUP.replace("'", ""), "Lag3, with 0 retrying")
    go(page, "Timers")
    shows(page, "Level 17")
    go(page, "Topics")
    page.get_by_label("Filter by name").fill("ORD")
    expect(page.get_by_role("row")).to_have_count(2)
    page.get_by_role("link", name="orders").click()
    page.get_by_label("Key").fill(MARKUP + "key")
    press(page, "Find by key")
    shows_as_text("body", "tag", "key")
    page.locator("a.mono").first.click()
    shows_as_text("body", "tag", "key", "name", "value", "error")
    page.get_by_label("Message id").fill(MARKUP)
    press(page, "Show by id")
    shows(page, "<img src=x", "is not a message id")

    go(page, "Transactions")
    shows_as_text("half", "tag")
    press(page, "Roll back")
    press(page, "Cancel")
    press(page, "Commit", confirm=True)
    shows(page, "No open transactions")
    assert client.admin.show_message(txn.id).state == "stored"

    go(page, "Dead letters")
    page.get_by_role("link", name="Inspect").click()
    shows_as_text("body", "tag", "key", "error")
    press(page, "Redrive")
    expect(page.get_by_role("row")).to_have_count(3)
    press(page, "Redrive all", confirm=True)
    expect(page.get_by_role("status")).to_have_text("Redrove 2 dead letters.")
    assert client.admin.dead_letters("billing") == []
    # Were a page ever to hand text to the HTML parser, the browser would refuse.
    assert page.evaluate("() => { try { document.body.innerHTML = '<p>' } catch (e) { return e.name } }") == "TypeError"


def test_another_site_can_neither_frame_nor_read_nor_act_and_gets_no_login(page, alone):
    client, link = alone
    bury(client, 1)
    page.goto(link)
    shows(page, "billing")
    bare, heard = link.partition("#")[0], []

    class OtherSite(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            heard.append(str(self.headers))
            self.wfile.write(f"HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\n<iframe src={bare}></iframe>".encode())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), OtherSite) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        other = page.context.new_page()
        other.goto(f"http://127.0.0.1:{server.server_port}/")
        server.shutdown()
    assert other.frames[1].locator("#nav").count() == 0
    attempts = """async (bare) => {
        const blind = {method: "POST", mode: "no-cors", credentials: "include"};
        await fetch(bare + "api/redrive?group=billing", blind).catch(String);
        const read = (path) => fetch(bare + path, {credentials: "include"}).then((r) => r.text(), () => null);
        return [await read("api/overview"), await read("metrics"), localStorage.length + sessionStorage.length];
    }"""
    assert other.evaluate(attempts, bare) == [None, None, 0]
    assert link.rpartition("~")[2] not in "".join(heard)
    assert len(client.admin.dead_letters("billing")) == 1
    assert other.goto(bare.replace("127.0.0.1", "rebound.test") + "metrics").status == 403


def test_the_page_goes_on_through_failovers(page, tmp_path):
    def shows_role(address, role):
        expect(page.get_by_role("row").filter(has_text=address)).to_contain_text(role)

    def leader():
        client.send("orders", b"x")
        return client.admin.status()[0].leader

    with brokers(tmp_path / "group", 3) as (group, client, links):
        first = leader()
        serving = next(address for address in links if address != first)
        page.goto(links[serving])
        shows_role(first, "leader")
        group.kill(first)
        shows_role(leader(), "leader")
        shows_role(first, "unreachable")
        shows(page, "2 messages")
        assert page.locator("path.line").count() > 0

        group.start(first)
        shows_role(first, "follower")
        client.admin.transfer(serving)
        go(page, "Topics")
        group.kill(serving)
        page.wait_for_url(lambda url: urlsplit(url).netloc != urlsplit(links[serving]).netloc)
        expect(page.get_by_role("row").last).to_contain_text("orders")

        go(page, "Overview")
        serving = page.locator("#who span").inner_text()
        group.kill(*set(group.processes) - {serving})
        shows(page, "no leader", "A majority of the brokers")
        group.kill(serving)
        shows(page, "does not answer", "What is shown is from")


def test_broker_groups_are_added_up_and_one_that_is_down_hides_no_other(page, tmp_path):
    with blocking.embed_name_server(listen="127.0.0.1:0") as names, ExitStack() as stack:
        options = {"listen": "127.0.0.1:0", "namesrv": names}
        with blocking.embed(tmp_path / "east", broker_group="east", http="127.0.0.1:0", **options) as east:
            with blocking.embed(tmp_path / "west", broker_group="west", **options):
                page.goto(east.client.admin.dashboard_links()[east.address])
                shows(page, "Broker group east", "Broker group west")
                client = stack.enter_context(blocking.connect(names))
                client.admin.create_topic("orders", 1)
                for name in ("east", "west"):
                    client.admin.create_topic(f"only-{name}", broker_group=name)
                for number in range(20):
                    client.send("orders", b"x", shard_key=str(number))
                assert all(share.messages for share in client.admin.topic("orders").shares)
                shows(page, "Topics320 messages")
                go(page, "Topics")
                expect(page.get_by_role("row").last.get_by_role("cell").nth(3)).to_have_text("20")
            shows(page, "Figures are missing", "only-east")
    shutil.rmtree(tmp_path)
