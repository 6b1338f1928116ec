"""Look-up while retention cuts the log, and carries forward what is still owed."""

import random

import pytest
import trio
from support import lone_broker, take, until

import mqcluster
from mqcluster.protocol.util.tasks import background
from mqcluster.testing.hooks import lead_clock
from tests.cluster.lookup.asking import (
    check_found,
    fail_next,
    ids,
    index_files,
    progress,
    send_numbered,
    states,
    undecided,
)
from tests.cluster.retention.cutting import SHORT_S, cut_past_now, fill, quick_cuts, service_of  # noqa: F401


@pytest.fixture
async def broker(tmp_path):
    async with lone_broker(tmp_path / "broker", retention=SHORT_S) as broker:
        await broker.client.admin.create_topic("orders", 1)
        yield broker


async def hold(client):
    """Keep all that is sent to `orders` from now on, for a group that never reads it."""
    await client.admin.update_group("idle", topic="orders", tags="*")


async def test_what_is_cut_is_not_found_and_its_index_goes_with_it(tmp_path, broker, client):
    await hold(client)
    await check_found(client, sent := await send_numbered(client, range(9)))
    old = index_files(tmp_path / "broker")
    await client.admin.delete_group("idle")
    await cut_past_now(broker)
    await until(lambda: old and not any(path.exists() for path in old))
    assert await ids(client, "1") == []
    with pytest.raises(mqcluster.NotFound, match="retention"):
        await client.admin.show_message(sent["1"])
    await hold(client)
    await check_found(client, await send_numbered(client, range(9)))


async def test_moved_timers_and_transactions_keep_their_traces(forget, broker, client):
    async with client.producer() as producer:  # one batch, which loses its first message before it is moved
        delays = {b"gone": 0.01, b"late": 7200, b"never": 3600}
        handles = [await producer.put("orders", body, keys=["k"], delay=delay) for body, delay in delays.items()]
    _, late, never = [await handle for handle in handles]
    await client.send("orders", b"level", keys=["k"], delay_level=18)
    half = await undecided(client, b"half", keys=["k"])
    delayed_half = await undecided(client, b"delayed half", keys=["k"], delay=3600)
    await client.admin.commit_transaction(delayed_half)
    await client.cancel(never.id)
    for _ in range(2):
        await cut_past_now(broker)
    await hold(client)
    expected = {b"late": "scheduled", b"never": "cancelled", b"half": "undecided", b"delayed half": "scheduled"}
    assert sorted(await states(client, "k")) == sorted([*expected.items(), (b"level", "scheduled")])
    assert (await client.admin.show_message(late.id)).message.due_at == late.due_at
    await client.admin.commit_transaction(half)
    await client.cancel(late.id)
    await forget()
    assert (await client.admin.show_message(half)).state == "stored"
    assert (await ids(client, "k")).count(half) == 1


async def test_a_timer_whose_send_is_cut_is_found_in_its_queue(broker, client):
    receipts = await client.send_batch("orders", [b"a", b"b"], keys=["k"], delay=3600)
    await cut_past_now(broker)
    await hold(client)
    await client.admin.update_group("billing", topic="orders", tags="*")
    lead_clock(service_of(broker), 3600)
    async with client.subscribe("orders") as messages:
        await take(messages, 2)
    assert await states(client, "k") == [(b"a", "stored"), (b"b", "stored")]
    assert await ids(client, "k") == [receipt.id for receipt in receipts]


async def test_a_dead_letter_and_a_retry_outlive_their_message(broker, client):
    await client.admin.update_group("billing", topic="orders", tags="*", max_retries=0)
    await client.admin.update_group("patient", topic="orders", tags="*", retry_delays=[3600])
    await client.send("orders", b"", keys=["other"], tag="x")
    receipt = await client.send("orders", b"failing", keys=["k"])
    for group in ("billing", "patient"):
        async with client.subscribe("orders", group=group) as messages:
            first, second = await take(messages, 2)
            first.ack(), second.retry("declined")
    for _ in range(2):
        await cut_past_now(broker)
    assert await states(client, "k") == [(b"failing", "stored")]
    story = await client.admin.show_message(receipt.id)
    assert story.message.offset == receipt.offset == 1
    assert [found[2:5] for found in story.groups] == [("dead", 1, "declined"), ("retrying", 1, None)]
    await client.admin.redrive("billing")
    assert (await progress(client, "k")).state == "retrying"
    await fail_next(client, "again")
    assert (await progress(client, "k"))[2:5] == ("dead", 1, "again")


async def test_waiting_messages_are_each_listed_once_while_they_are_moved(broker, client, monkeypatch):
    monkeypatch.setattr("mqcluster.cluster.handlers.lookups.PAGE_MESSAGES", 2)
    chance = random.Random(1)
    sent = [(await client.send("orders", b"", keys=["k"], delay=chance.randint(1000, 9000))).id for _ in range(6)]
    sent += [await undecided(client, b"", keys=["k"]) for _ in range(2)]
    store, fronts = service_of(broker).node.store, set()

    async def keep_filling():
        while True:
            await fill(client, 1)
            await trio.sleep(0.02)

    async with background() as nursery:
        nursery.start_soon(keep_filling)
        while len(fronts) < 25:
            assert sorted(await ids(client, "k")) == sent
            assert (await client.admin.show_message(chance.choice(sent))).state in ("scheduled", "undecided")
            fronts.add(store.log_start)
