"""What the dashboard says is so."""

import random
import re
import time
from traceback import format_exception

from e2e.gateway.http.browsing import bury, go, open_at, press, row_with, shows
from playwright.sync_api import expect

from mqcluster import blocking
from mqcluster.cluster.handlers import statistics
from tests.cluster.auth.secured import Operator

TRACEBACK = "Traceback (most recent call last):\n  File \"jobs.py\", line 7, in charge\n    pay()\nKeyError: 'card'\n"


def raised_in_a_group(error):
    try:
        raise ExceptionGroup("a task failed", [error])
    except ExceptionGroup as group:
        return group


def test_many_topics_and_a_wide_group_hide_nothing(page, alone, monkeypatch):
    monkeypatch.setattr(statistics, "_STUCK_MS", 0)
    client, link = alone
    client.send("events", b"x")
    client.admin.update_group("long-stuck", topic="events", tags="*")
    client.send("mail", b"x")
    client.admin.update_group("retrying", retry_delays="1h")
    with client.subscribe("mail", group="retrying") as messages:
        next(messages).retry()
    client.consume("mail", lambda message: None, group="healthy", idle=0)
    tenants = [f"events.tenant-{number:04}" for number in range(600)]
    with client.producer() as producer:
        for topic in tenants:
            producer.put_many(topic, [b"x"] * 5)
    for topic in tenants[:300]:
        client.admin.update_group("a-wide-one", topic=topic, tags="*")

    open_at(page, link, "groups")
    names = page.locator("tbody td:first-child")
    expect(names).to_have_text(["long-stuck", "a-wide-one", "retrying", "healthy"])
    expect(row_with(page, "a-wide-one")).to_contain_text("1,500")
    page.get_by_role("link", name="a-wide-one").click()
    expect(page.locator(".tile").first).to_have_text("Lag1,500")

    go(page, "Topics")
    shows(page, "602 topics in all")
    page.get_by_label("Filter by name").press_sequentially("events", delay=60)
    expect(names).to_have_text(["events", *tenants[:49]])
    for step, expected in (("Next", tenants[49:99]), ("Next", tenants[99:149]), ("Previous", tenants[49:99])):
        page.get_by_role("link", name=step).click()
        expect(names).to_have_text(expected)
    page.get_by_role("link", name="First").click()
    page.get_by_role("link", name="events", exact=True).click()
    expect(row_with(page, "long-stuck")).to_be_visible()


def test_a_new_topic_s_first_messages_are_in_the_rate(page, alone):
    client, link = alone
    client.send("old", b"x")
    page.goto(link)
    incoming = page.locator(".tile").filter(has_text="Incoming").locator("strong")
    expect(incoming).to_have_text("0")
    client.send_batch("new", [b"x"] * 5000)
    page.wait_for_function("(element) => /^[1-9]/.test(element.textContent)", arg=incoming.element_handle())
    expect(incoming).to_have_text("0")


def test_bytes_and_tracebacks_are_shown_as_they_are(page, alone):
    client, link = alone
    client.send("orders", b"\0\0\0*", queue=0)
    client.send("orders", "pay \u202e001", tag="a\u202eb", queue=0)
    client.send("orders", b"\xff\0", queue=0)
    bury(client, "orders", "billing", 2, error=TRACEBACK)
    bury(client, "orders", "billing", 1, error="".join(format_exception(raised_in_a_group(KeyError("card")))))
    open_at(page, link, "letters?group=billing")
    shows(page, r"\x00\x00\x00*", r"pay \u202e001", r"a\u202eb", "ff 00")
    expect(page.locator(".clamp.warn")).to_have_text(["KeyError: 'card'"] * 3)
    page.locator("a.mono").first.click()
    expect(page.locator("pre").last).to_have_text(r"\x00\x00\x00*")
    assert page.locator("pre.warn").inner_text().strip() == TRACEBACK.strip()

    client.send("orders", b"unwanted")
    with client.subscribe("orders", group="billing") as messages:
        next(messages).reject(TRACEBACK.replace("    pay()\n", "    pay()\n" * 200))  # too long to be kept whole
    page.go_back()
    expect(row_with(page, "rejected")).to_have_count(1)
    expect(row_with(page, "rejected")).to_contain_text("unwantedKeyError: 'card'")
    row_with(page, "rejected").get_by_role("link").first.click()
    shows(page, "Failures", "deadrejected")


def test_the_newest_messages_come_first_and_a_pasted_key_finds_them(page, alone):
    client, link = alone
    client.send_batch("orders", [f"step {number}." for number in range(130)], keys=["o-1"], queue=0)
    bodies = page.locator(".clamp")
    open_at(page, link, "topic?name=orders")
    page.get_by_role("link", name="Newest messages").click()
    expect(bodies.first).to_have_text("step 129.")
    page.get_by_label("Key").fill("o-1 ")
    press(page, "Find by key")
    shows(page, 'No message has the key "o-1 ", with its spaces')
    for first in (129, 79):
        expect(bodies.first).to_have_text(f"step {first}.")
        page.get_by_role("link", name="Next").click()
    expect(bodies.last).to_have_text("step 0.")


def test_next_due_goes_by_the_brokers_clock_and_an_address_without_a_name_leads_to_the_list(page, alone):
    client, link = alone
    client.send("mail", b"later", delay=7200)
    page.clock.set_system_time(time.time() + 86_400)
    open_at(page, link, "timers")
    expect(page.locator(".tile").filter(has_text="Next due")).to_contain_text(re.compile("in (1h59m|2h)"))
    for address, title in (("topic", "Topics"), ("group?name=", "Consumer groups"), ("message", "Search")):
        page.goto(f"{link.partition('#')[0]}#/{address}")
        expect(page.get_by_role("heading", level=1)).to_have_text(title)


def test_a_user_who_is_slowed_is_named_to_an_admin_and_not_to_others(page, tmp_path):
    def link_of(user):
        with blocking.connect(broker.address, credentials=operator.file_of(user)) as client:
            return client.admin.dashboard_links()[broker.address]

    operator = Operator(tmp_path / "access")
    for user, rights in (("boss", "--admin '*'"), ("flood", "--produce logs"), ("clerk", "--consume logs")):
        operator.add(user, rights)
    operator.run("user quota flood --send-rate 1KiB --topics 3")
    options = {"listen": "127.0.0.1:0", "http": "127.0.0.1:0", "credentials": operator.server}
    with blocking.embed(tmp_path / "broker", **options) as broker:
        open_at(page, link_of("boss"), "quotas")
        shows(page, "1.0 KiB/s", "0 of 3")
        with blocking.connect(broker.address, credentials=operator.file_of("flood")) as client:
            for _ in range(2):
                client.send("logs", b"x" * 1500)
        shows(page, "KiB/s slowed", "1 of 3", "mqcluster user quota flood --send-rate")
        open_at(page, link_of("clerk"), "quotas")
        shows(page, "No quotas")
        expect(page.get_by_role("main")).not_to_contain_text("flood")


def test_a_hidden_group_looks_like_one_that_does_not_exist(page, tmp_path):
    def seen_of(group, address):
        page.goto(f"{link.partition('#')[0]}#/{address}={group}")
        expect(page.get_by_role("heading", level=1)).to_contain_text(group)
        expect(page.locator(".empty")).to_be_visible()
        return page.get_by_role("main").inner_text().replace(group, "GROUP")

    operator = Operator(tmp_path / "access")
    clerk = operator.add("clerk", "--consume public")
    options = {"listen": "127.0.0.1:0", "http": "127.0.0.1:0", "credentials": operator.server}
    with blocking.embed(tmp_path / "broker", **options) as broker:
        broker.client.send_batch("private", ["dead", "held"], queue=0)
        bury(broker.client, "private", "hidden", 1)
        with blocking.connect(broker.address, credentials=clerk) as client:
            link = client.admin.dashboard_links()[broker.address]
        with broker.client.subscribe("private", group="hidden") as messages:
            next(messages)
            open_at(page, link, "groups")
            shows(page, "No consumer groups")
            for address in ("group?name", "letters?group", "held?group"):
                assert seen_of("hidden", address) == seen_of("absent", address)


def test_a_topic_s_retention_its_size_and_what_holds_it_are_shown(page, alone):
    client, link = alone
    client.admin.create_topic("audit", retention="forever")
    client.admin.create_topic("logs", retention=3600, retention_size="1GiB")
    client.send("audit", b"x")
    client.send("logs", random.randbytes(2**20))
    open_at(page, link, "topics")
    page.get_by_role("link", name="Largest").click()
    expect(page.locator("tbody tr")).to_contain_text(["1.0 MiB1hat most 1.0 GiB", "forever"])
    page.get_by_role("link", name="logs").click()
    shows(page, "1.0 MiB on each broker", "for 1h", "Size limit1.0 GiB")

    client.admin.create_topic("clicks", retention=1)
    client.admin.update_group("sleepy", topic="clicks", tags="*")
    client.send("clicks", b"x")
    go(page, "Topics")
    row_with(page, "held").get_by_role("link", name="clicks").click()
    shows(page, "Held bysleepy", "mqcluster group delete 'sleepy'")


def test_each_job_is_shown_with_the_member_that_holds_it(page, alone):
    client, link = alone
    client.admin.create_topic("jobs")
    options = {"group": "workers", "prefetch": 1}
    with client.subscribe("jobs", **options) as first, client.subscribe("jobs", **options) as second:
        client.send_batch("jobs", ["job 1", "job 2"])
        jobs = [next(first), next(second)]
        open_at(page, link, "group?name=workers")
        page.get_by_role("link", name="Who holds what").click()
        for job in jobs:
            (progress,) = client.admin.show_message(job.id).groups
            expect(row_with(page, job.id)).to_contain_text(progress.member)
        jobs[0].ack()
        page.mouse.move(0, 0)
        expect(page.locator("tbody td:first-child")).to_have_text([jobs[1].id])
