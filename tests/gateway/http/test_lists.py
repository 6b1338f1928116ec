"""The dashboard's lists go on page by page, miss nothing, and add up over the broker groups."""

import random
from contextlib import AsyncExitStack
from urllib.parse import quote

import pytest
import trio
from support import lone_broker, take, until

import mqcluster
from mqcluster.cluster.handlers import lookups, statistics
from mqcluster.cluster.stats.rates import Rates


async def every_row(site, call):
    rows = []
    page = (await site.api(call)).json
    while page["next"]:
        rows += page["rows"]
        page = (await site.api(f"{call}&after={quote(page['next'])}")).json
    return rows + page["rows"]


async def bodies(site, call):
    return [row["body"] for row in await every_row(site, call)]


@pytest.fixture
async def two_groups(visit, tmp_path):
    """A client of the broker groups east and west, and east's dashboard."""
    async with mqcluster.embed_name_server(listen="127.0.0.1:0") as names, AsyncExitStack() as stack:
        for name in ("west", "east"):
            broker = lone_broker(tmp_path / name, broker_group=name, namesrv=names, http="127.0.0.1:0")
            east = await stack.enter_async_context(broker)
        site = visit((await east.client.admin.dashboard_links())[east.address])

        async def knows_both():
            return len((await site.api("overview")).json["groups"]) == len(await east.client.admin.status()) == 2

        await until(knows_both)
        yield east.client, site


async def test_rows_that_stand_apart_in_two_broker_groups_come_once_and_whole(two_groups, monkeypatch):
    client, site = two_groups
    for module in (statistics, mqcluster.client.admin.figures):
        monkeypatch.setattr(module, "ROWS_PER_PAGE", 3)
    counts = {"a": (9, 1), "b": (1, 8), "c": (7, 2), "d": (2, 6), "e": (5, 0), "f": (0, 4), "g": (3, 3)}
    for topic, shares in counts.items():
        only = {"e": "east", "f": "west"}.get(topic)
        await client.admin.create_topic(topic, 1, broker_group=only)
        await client.admin.update_group("wide", topic=topic, tags="*")
        for name, count in zip(("east", "west"), shares, strict=True):
            if count:
                await client.send_batch(topic, [random.randbytes(1000) for _ in range(count)], broker_group=name)

    async def is_counted():
        return (totals := (await site.api("overview")).json["totals"])["messages"] == 51 and totals

    assert (await until(is_counted))["topics"] == 7
    whole = [(topic, sum(shares)) for topic, shares in counts.items()]
    for order in ("name", "size"):  # the larger of a topic's two parts ranks it
        assert [(row["name"], row["messages"]) for row in await every_row(site, f"topics?order={order}")] == whole
    for text in ("", "f"):
        (row,) = await every_row(site, f"groups?filter={text}")
        assert (row["group"], row["lag"], row["has_others"]) == ("wide", 51, True)
    group = (await site.api("group?name=wide")).json
    assert (group["totals"]["lag"], len(group["subscriptions"]["rows"])) == (51, 3)
    assert len(await bodies(site, "newest?topic=a")) == 10
    assert len(await bodies(site, "newest?topic=f")) == 4


async def test_a_topic_and_a_key_are_listed_from_the_newest_to_the_oldest(client, site, monkeypatch):
    monkeypatch.setattr(lookups, "_PAGE_RECORDS", 4)
    sent = []
    for count in (1, 120, 1, 1, 7, *[1] * 20, 49, 2):
        batch = [str(len(sent) + number) for number in range(count)]
        await client.send_batch("orders", batch, keys=["k"], queue=len(sent) % 3)
        await client.send("other", b"x" * count, keys=["k"])
        sent += batch
    assert await bodies(site, "newest?topic=orders") == sent[::-1]
    assert await bodies(site, "find?topic=orders&key=k") == sent[::-1]
    assert await bodies(site, "find?topic=orders&key=absent") == []


async def test_dead_letters_are_paged_and_a_redrive_keeps_to_its_topic(client, site):
    await client.admin.update_group("g", max_retries=0)
    sent = [str(number) for number in range(60)]
    for topic in ("a", "b"):
        await client.send_batch(topic, sent, queue=0)
        async with client.subscribe(topic, group="g") as messages:
            for message in await take(messages, len(sent)):
                message.retry()
    assert await bodies(site, "dead-letters?group=g") == sent * 2
    assert await bodies(site, "dead-letters?group=g&topic=b&broadcast=") == sent
    assert (await site.api("count-dead-letters?group=g&topic=b")).json == {"count": 60}
    assert await client.admin.redrive("g", broadcast="nobody") == 0
    assert await client.admin.redrive("g", topic="b") == 60
    assert {letter.message.topic for letter in await client.admin.dead_letters("g")} == {"a"}


async def test_held_messages_are_paged_from_the_longest_held(client, site):
    async def listed():
        return [row["id"] for row in await every_row(site, "held?group=g")]

    held = []
    async with client.subscribe("jobs", group="g") as messages:
        for queue in (2, 1, 0):
            await client.send_batch("jobs", [b"x"] * 40, queue=queue)
            held += await take(messages, 40)
        held.pop(85).ack()
        await messages.commit()
        assert await listed() == [message.id for message in held]
    assert await listed() == []


async def test_transactions_are_paged_from_the_middle_of_a_batch(client, site):
    async def begin(body):
        async with client.transaction("orders", body, producer_group="checkout", queue=0) as txn:
            txn.defer()

    sent = [str(number) for number in range(120)]
    async with trio.open_nursery() as nursery:
        for body in sent:
            nursery.start_soon(begin, body)
    assert sorted(await bodies(site, "transactions?state=undecided")) == sorted(sent)
    assert await bodies(site, "transactions?state=parked") == []


def test_a_new_counter_has_grown_from_zero_but_not_by_what_it_skipped():
    def count(now, **counters):
        rates.begin_count(now)
        found = [rates.of(ord(name), value, most_if_new=5000) for name, value in counters.items()]
        rates.end_count()
        return found

    rates = Rates()
    assert count(0, a=10) == [None]
    assert count(0.1, a=10, b=4000) == [None, None]
    assert count(2, a=30, b=4000, c=1_000_000) == [10, 2000, 2500]
    assert count(2.1, a=99) == [10]


async def test_an_average_from_long_ago_is_not_shown_as_a_rate(client, site, clock):
    async def rate():
        return (await site.api("topics")).json["rows"][0]["rate"]

    await client.send("orders", b"x")
    await rate()
    await client.send_batch("orders", [b"x"] * 1000)
    clock.jump(60)
    assert await rate() is None
