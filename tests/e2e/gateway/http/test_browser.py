"""The dashboard in headless Chromium, against brokers in processes of their own."""

import http.server
import shlex
import threading

import click
from e2e.gateway.http.browsing import go, press, row_with, shows
from playwright.sync_api import expect

from mqcluster.cli.main import main

MARKUP = """"'><img src=x onerror=alert(1)><script>alert(2)</script><b id=injected>&amp;"""


def bury(client, count, **attributes):
    client.admin.update_group("billing", max_retries=0)
    client.send_batch("orders", [MARKUP + "body"] * count, **attributes)
    with client.subscribe("orders", group="billing") as messages:
        for _ in range(count):
            next(messages).retry(MARKUP + "error")


def parse(command_line):
    """Raise if the command lacks an argument, or has one that the command line does not take."""
    command, (name, *words) = main, shlex.split(command_line)
    while isinstance(command, click.Group):
        name, command, words = command.resolve_command(click.Context(command), words)
    command.make_context(name, words)


def test_logging_in_and_out_and_every_empty_page(page, alone):
    _, link = alone
    page.goto(link.partition("#")[0])
    shows(page, "You are not logged in", "mqcluster dashboard")
    page.goto(link)
    shows(page, "leader", "No messages yet")
    hints = page.locator("code").all_inner_texts()
    assert ("login" in page.url, page.context.cookies()) == (False, [])
    for name, text in {
        "Topics": "No topics",
        "Consumer groups": "No consumer groups",
        "Timers": "No delayed messages",
        "Transactions": "No open transactions",
        "Dead letters": "No dead letters",
        "Quotas": "No quotas",
        "Search": "Where is that message?",
    }.items():
        go(page, name)
        shows(page, text)
        hints += page.locator("code").all_inner_texts()
        if name == "Timers":
            page.get_by_role("link", name="Recurring").click()
            shows(page, "No recurring messages")
            hints += page.locator("code").all_inner_texts()
    assert len(hints) == 6
    for hint in hints:
        parse(hint)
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
    client.send("mail", MARKUP + "later", delay_level=17)
    with client.transaction("orders", MARKUP + "half", producer_group="checkout", tag=MARKUP + "tag") as txn:
        txn.defer()
    page.goto(link)
    page.get_by_role("link", name="audit").click()
    shows(page, MARKUP.replace("'", ""), "Lag3, with 0 retrying")
    go(page, "Timers")
    shows_as_text("later")
    page.get_by_role("link", name="Levels").click()
    expect(row_with(page, "Level 17").get_by_role("cell").nth(2)).to_have_text("1")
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
    press(page, "Go back")
    press(page, "Commit", confirm=True)
    page.mouse.move(0, 0)
    shows(page, "No open transactions")
    assert client.admin.show_message(txn.id).state == "stored"

    go(page, "Dead letters")
    page.get_by_role("link", name="Inspect").click()
    shows_as_text("body", "tag", "key", "error")
    press(page, "Redrive")
    page.mouse.move(0, 0)
    expect(page.get_by_role("row")).to_have_count(3)
    press(page, "Redrive all", confirm=True)
    expect(page.get_by_role("status")).to_contain_text("Redrove 2 dead letters")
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
