"""Messages with deduplication keys share batches, and each still gets its own receipt."""

import random

import pytest
import trio
from support import until

import mqcluster
from mqcluster.cluster.handlers.repeated_keys import RepeatedKeys
from mqcluster.testing.hooks import lead_clock


async def stored(client, topic="t"):
    async with client.subscribe(topic, idle=0) as messages:
        return [message async for message in messages]


async def put_each(client, numbers):
    async with client.producer() as producer:
        handles = [
            await producer.put("t", str(n), tag=f"t{n}", shard_key=str(n % 7), dedup_key=str(n)) for n in numbers
        ]
    return producer, [handle.result() for handle in handles]


async def test_repeats_near_and_far_store_nothing_and_get_the_first_receipt(client, monkeypatch):
    searches = []
    search = RepeatedKeys._search
    monkeypatch.setattr(RepeatedKeys, "_search", lambda *given: searches.append(1) or search(*given))
    numbers = random.Random(0).choices(range(4000), k=5000)
    producer, receipts = await put_each(client, numbers)
    messages = {int(message.body): message for message in await stored(client)}
    assert (await client.admin.topic("t")).messages == len(messages) == len(set(numbers))
    assert (producer.stored, producer.duplicates) == (5000, 5000 - len(messages))
    seen = set()
    for number, receipt in zip(numbers, receipts, strict=True):
        message = messages[number]
        assert (receipt.id, receipt.queue, receipt.offset) == (message.id, message.queue, message.offset)
        assert (receipt.duplicate, message.tag) == (number in seen, f"t{number}")
        seen.add(number)
    for key in range(7):
        assert [n for n in messages if n % 7 == key] == [n for n in dict.fromkeys(numbers) if n % 7 == key]
    assert len(searches) == 5  # one for each request, so none had to be sent again
    assert (await client.admin.show_message(receipts[-1].id)).message.body == b"%d" % numbers[-1]


async def test_timers_with_one_delay_share_a_batch_and_each_is_released_once(broker, client):
    async def put_timers(delays_s):
        async with client.producer() as producer:
            handles = [await producer.put("t", key, dedup_key=key, delay=delay_s) for key, delay_s in delays_s]
        return [handle.result() for handle in handles]

    await client.admin.create_topic("t", 1)
    a, b, c = await put_timers([("a", 600), ("b", 600), ("c", 600)])
    assert [int(each.id[-8:], 16) - int(a.id[-8:], 16) for each in (b, c)] == [1, 2]
    d, c_again, e, d_again, b_again, f = await put_timers([*((key, 900) for key in "dcedb"), ("f", 800)])
    assert [b_again, c_again, d_again] == [each._replace(duplicate=True) for each in (b, c, d)]
    assert b.due_at == c.due_at < f.due_at < d.due_at == e.due_at
    await client.cancel(c_again.id)
    lead_clock(broker._broker.service, 1000)

    async def all_released():
        return len(messages := await stored(client)) >= 5 and messages

    assert [(message.body, message.id) for message in await until(all_released)] == [
        (b"a", a.id),
        (b"b", b.id),
        (b"f", f.id),
        (b"d", d.id),
        (b"e", e.id),
    ]


@pytest.mark.parametrize("claims", [True, False], ids=["", "the leader's search is out of date"])
async def test_producers_that_race_store_each_key_once(client, monkeypatch, claims):
    if not claims:
        monkeypatch.setattr(RepeatedKeys, "_is_claimed", lambda *_: False)
    await client.admin.create_topic("t")
    async with trio.open_nursery() as nursery:
        for start in (0, 100, 700):
            nursery.start_soon(put_each, client, range(start, start + 2500))
    assert sorted(int(message.body) for message in await stored(client)) == list(range(3200))


async def test_a_conflict_fails_only_its_own_send_of_those_that_share_a_batch(client):
    await client.admin.create_topic("t", 1)
    await client.send_batch("t", [b"x", b"y"], dedup_key="of two")
    timer = await client.send("t", b"timer", delay=3600, dedup_key="timer")
    results = {}

    async def send(key):
        try:
            results[key] = await client.send("t", key, dedup_key=key)
        except mqcluster.Conflict as error:
            results[key] = error

    async with trio.open_nursery() as nursery:
        for key in ("a", "b", "c", "of two", "timer", "d", "e"):
            nursery.start_soon(send, key)
    assert "'of two' was used for a send of 2" in str(results.pop("of two"))
    assert results.pop("timer") == timer._replace(duplicate=True)
    assert {key: receipt.id for key, receipt in results.items()} == {
        message.body.decode(): message.id for message in (await stored(client))[2:]
    }
