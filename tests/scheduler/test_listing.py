"""Listing the delayed messages that wait."""

from datetime import UTC, datetime, timedelta
from random import Random

import pytest
from support import take

from mqcluster.scheduler.leader import listing


async def in_pages(client, limit):
    listed = []
    while page := await client.admin.delayed_messages("t", limit=limit, after=listed[-1] if listed else None):
        assert len(page) <= limit
        listed += page
    return listed


@pytest.mark.parametrize("page_bytes", [1, 4096])
async def test_every_kind_of_timer_is_listed_once_in_order_and_no_other_message(client, monkeypatch, page_bytes):
    monkeypatch.setattr(listing, "_ROWS_PER_SLICE", 3)
    monkeypatch.setattr(listing, "_PAGE_BYTES", page_bytes)
    rng = Random(1)
    start = datetime.now(UTC).replace(microsecond=0) + timedelta(hours=1)
    expected = {}
    async with client.producer() as producer:
        await producer.put("t", "released", delay=0.001, queue=0)
        times = [start + timedelta(seconds=rng.randrange(8)) for _ in range(30)]
        puts = [await producer.put("t", f"{n}", deliver_at=at, tag="x", queue=n % 2) for n, at in enumerate(times)]
    expected |= {put.result().id: (put.result().due_at, b"%d" % n) for n, put in enumerate(puts)}
    for timing in ({"deliver_at": start + timedelta(seconds=3)}, {"delay_level": 18}, {"delay_level": 16}):
        await client.send("other", "", **timing)
        expected |= {each.id: (each.due_at, b"b") for each in await client.send_batch("t", ["b"] * 4, **timing)}
    async with client.transaction("t", "committed", producer_group="p", deliver_at=start) as transaction:
        pass
    for cancelled in rng.sample(sorted(expected), 10):
        await client.cancel(cancelled)
        del expected[cancelled]
    expected[transaction.id] = (start, b"committed")
    async with client.subscribe("t") as subscription:
        await take(subscription, 1)
    for limit in (1, 7, 100):
        listed = await in_pages(client, limit)
        assert {message.id: (message.due_at, message.body) for message in listed} == expected
        assert [message.due_at for message in listed] == sorted(due_at for due_at, _ in expected.values())
    assert {(message.offset, message.tag) for message in listed} == {(-1, None), (-1, "x")}
    rest = await client.admin.delayed_messages("t", after=(listed[9].due_at, listed[9].id))
    assert [message.id for message in rest] == [message.id for message in listed[10:]]
    assert [message.topic for message in await client.admin.delayed_messages()].count("other") == 3
