"""`consume`: order, concurrency and draining."""

import random
from collections import defaultdict

import pytest
import trio
from support import PATIENCE_S, fast_forward, take

import mqcluster
from mqcluster.client.consumer import membership
from tests.cluster.groups.members import feed, fill, numbers, owed


async def send_keyed(client, keys):
    await client.admin.create_topic("t", 1)
    for number, key in enumerate(keys):
        await client.send("t", str(number), shard_key=key)


async def test_an_ordered_consumer_runs_keys_side_by_side_and_each_in_order(client):
    chance, running, done, widths = random.Random(1), set(), defaultdict(list), []
    async with client.producer() as producer:
        for number in range(200):
            await producer.put("t", str(number), shard_key=f"k{number % 10}")
    await client.admin.update_group("g", retry_delays=[0])

    async def handler(message):
        widths.append(None if message.shard_key in running else len(running))
        running.add(message.shard_key)
        await trio.sleep(chance.random() / 500)
        running.discard(message.shard_key)
        if int(message.body) % 7 == 0 and message.attempt < 3:
            message.retry()
        else:
            done[message.shard_key].append(int(message.body))

    await client.consume("t", handler, group="g", ordered=True, concurrency=8, prefetch=50, idle=0)
    assert done == {f"k{key}": list(range(key, 200, 10)) for key in range(10)}
    assert None not in widths
    assert 0 < max(widths) < 8


async def test_a_retry_in_place_holds_up_its_key_alone_and_the_next_owner_goes_on_counting(client):
    await send_keyed(client, "aabb")
    await client.admin.update_group("g", retry_delays="1h")
    async with client.subscribe("t", group="g", ordered=True) as subscription:
        stuck, other = await take(subscription, 2)
        stuck.retry()
        await subscription.commit()
        other.ack()
        (last,) = await take(subscription, 1)
        last.ack()
        assert numbers([stuck, other, last]) == [0, 2, 3]
    async with client.subscribe("t", group="g", ordered=True) as subscription:
        assert [(message.body, message.attempt) for message in await subscription.receive()] == [(b"0", 2)]


@pytest.mark.parametrize(("max_retries", "attempts", "dead"), [(None, 20, []), (2, 3, [0])])
async def test_messages_without_keys_keep_one_order_and_only_a_set_limit_buries(client, max_retries, attempts, dead):
    await fill(client, 3)
    await client.admin.update_group("g", max_retries=max_retries, retry_delays=[0])
    seen = []

    async def handler(message):
        seen.append((int(message.body), message.attempt))
        await trio.lowlevel.checkpoint()
        if message.body == b"0" and message.attempt < 20:
            message.retry()

    await client.consume("t", handler, group="g", ordered=True, concurrency=4, idle=0)
    assert seen == [*((0, attempt + 1) for attempt in range(attempts)), (1, 1), (2, 1)]
    assert numbers(letter.message for letter in await client.admin.dead_letters("g")) == dead


async def test_a_failed_attempt_cannot_acknowledge_the_next(client):
    await fill(client, 2)
    await client.admin.update_group("g", retry_delays=[0])
    async with client.subscribe("t", group="g", ordered=True) as subscription:
        (failed,) = await take(subscription, 1)
        failed.retry()
        (again,) = await take(subscription, 1)
        failed.ack()  # as `consume` does, when a handler returns some time after it has called `retry`
        assert (failed.attempt, again.attempt) == (1, 2)
    assert await owed(client) == [0, 1]


async def test_concurrency_is_reached_and_never_passed_even_after_a_lull(client):
    await fill(client, 1)
    running, widths, full = set(), [], trio.Event()

    async def handler(message):
        if message.offset == 0:
            await trio.sleep(0.1)  # the other workers have nothing to do for longer than `idle`
            await fill(client, 12)
            await full.wait()
            return
        running.add(message)
        widths.append(len(running))
        if len(running) == 3:
            full.set()
        await full.wait()
        running.remove(message)

    with trio.fail_after(PATIENCE_S):
        await client.consume("t", handler, group="g", concurrency=4, idle=0.01)
    assert len(widths) == 12
    assert 3 <= max(widths) <= 4


@pytest.mark.parametrize(("drain_s", "work_s", "left"), [(PATIENCE_S, 0.05, [2, 3]), (0.05, 3600, [0, 1, 2, 3])])
async def test_cancelling_lets_handlers_finish_for_a_time_and_starts_none(client, monkeypatch, drain_s, work_s, left):
    monkeypatch.setattr(membership, "_CANCELLED_EXIT_S", PATIENCE_S)
    await fill(client, 4)
    started = []

    async def handler(message):
        started.append(message)
        if len(started) == 2:
            scope.cancel()
        await trio.sleep(work_s)

    with trio.CancelScope() as scope:
        await client.consume("t", handler, group="g", concurrency=2, drain_timeout=drain_s)
    assert scope.cancelled_caught
    assert numbers(started) == [0, 1]
    assert (await feed(client)).members == ()
    assert await owed(client) == left


async def test_a_cancelled_block_commits_what_it_acknowledged(client, monkeypatch):
    monkeypatch.setattr(membership, "_CANCELLED_EXIT_S", PATIENCE_S)
    await fill(client, 2)
    with trio.CancelScope() as scope:
        async with client.subscribe("t", group="g") as subscription:
            (await take(subscription, 1))[0].ack()
            scope.cancel()
    assert await owed(client) == [1]


async def test_leaving_says_so_when_acknowledgements_may_be_lost(relayed, clock, nursery):
    client, relay = relayed
    await fill(client, 1)
    await owed(client)
    with pytest.raises(mqcluster.UnknownOutcome, match="may come again"):
        async with client.subscribe("t", group="g", timeout=2) as subscription:
            (await take(subscription, 1))[0].ack()
            relay.lose_requests = True
            nursery.start_soon(fast_forward, clock, 2)
    relay.mend()
