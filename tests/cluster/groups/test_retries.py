"""Retries and dead letters."""

from contextlib import suppress
from datetime import timedelta

import pytest
import trio
from support import take, until

import mqcluster
from mqcluster.cluster.handlers.acks import AckHandlers
from mqcluster.cluster.state.retry_policy import RetryPolicy
from mqcluster.protocol.groups import FENCED, SETTLED
from tests.cluster.groups.members import bare_member, feed, fill, numbers, owed


def refuse(message):
    raise ValueError(f"attempt {message.attempt}")


async def bury_all(client, count):
    await client.admin.update_group("g", max_retries=0)
    async with client.subscribe("t", group="g") as subscription:
        for message in await take(subscription, count):
            message.retry("no")


def test_the_default_delays_and_limits():
    settings = RetryPolicy()
    minutes = [*range(1, 11), 20, 30, 120, 120]
    assert [settings.delay_ms(n) // 1000 for n in range(1, 19)] == [1, 5, 10, 30, *(60 * m for m in minutes)]
    assert [settings.is_last(attempt, in_place=False) for attempt in (16, 17)] == [False, True]
    assert not settings.is_last(10**6, in_place=True)


async def test_a_failure_comes_back_after_each_delay_to_that_group_alone_and_then_dies(client):
    (receipt,) = await fill(client, 1, tag="a", keys=["k"], properties={"p": "v"})
    await client.admin.update_group("g", max_retries=3, retry_delays="50ms 150ms")
    seen = []
    async with trio.open_nursery() as nursery:
        nursery.start_soon(lambda: client.consume("t", lambda m: refuse(seen.append(m) or m), group="g"))
        (letter,) = await until(lambda: client.admin.dead_letters("g"))
        nursery.cancel_scope.cancel()
    assert [message.attempt for message in seen] == [1, 2, 3, 4]
    for before, after, delay_ms in zip(seen, seen[1:], (50, 150, 150), strict=False):
        assert after.stored_at - before.stored_at >= timedelta(milliseconds=delay_ms)
    for message in (*seen, letter.message):
        assert (message.id, message.body, message.topic, message.offset) == (receipt.id, b"0", "t", 0)
        assert (message.tag, message.keys, message.properties) == ("a", ["k"], {"p": "v"})
    assert (letter.error, letter.message.attempt) == ("ValueError: attempt 4", 4)
    assert (await feed(client)).lag == 0
    assert await owed(client, "other") == [0]


async def test_one_entry_acknowledges_and_schedules_and_a_repeat_adds_nothing(broker, client):
    await fill(client, 1)
    await client.admin.update_group("g", retry_delays="1h")
    async with bare_member(broker) as member:
        await member.poll(1)
        for result in (SETTLED, FENCED):
            assert await member.settle([(0, member.epoch, 0, 1, False, "no")]) == ((result,), False)
            info = await feed(client)
            assert (info.queues[0].offset, info.retrying) == (1, 1)
            assert (await client.admin.schedule_status())[0].waiting == 1


async def test_a_lost_reply_makes_one_retry(relayed):
    client, relay = relayed
    await fill(client, 1)
    await client.admin.update_group("g", retry_delays="1h")
    async with client.subscribe("t", group="g") as subscription:
        (message,) = await take(subscription, 1)
        relay.lose_replies = True
        message.retry()
        await until(lambda: relay.lost_bytes)
        relay.mend()
        with suppress(mqcluster.Conflict):  # if the leader saw the connection close, the member has lost the message
            await subscription.commit()
    assert (await client.admin.schedule_status())[0].waiting == 1


async def test_retries_leave_the_window(client):
    await fill(client, 5)
    await client.admin.update_group("g", retry_delays="1h")
    async with client.subscribe("t", group="g", prefetch=2) as subscription:
        held = await take(subscription, 2)
        with trio.move_on_after(0.05):
            pytest.fail(f"the window let in {await subscription.receive()}")
        for message in held:
            message.retry()
        for expected in (2, 3, 4):
            (message,) = await take(subscription, 1)
            assert int(message.body) == expected
            message.ack()


async def test_dead_letters_are_listed_in_pages_redriven_and_purged(client):
    receipts = await fill(client, 600)
    await bury_all(client, 600)
    assert [letter.message.id for letter in await client.admin.dead_letters("g")] == [r.id for r in receipts]
    assert await client.admin.purge("g", receipts[0].id) == await client.admin.redrive("g", receipts[1].id) == 1
    assert await owed(client) == [1]
    assert await client.admin.redrive("g") == 598
    assert await client.admin.redrive("g") == 0
    async with client.subscribe("t", group="g") as subscription:
        again = await take(subscription, 599)
    assert [(message.id, message.attempt) for message in again] == [(receipt.id, 1) for receipt in receipts[1:]]
    assert len(await owed(client, "other")) == 600
    await bury_all(client, 599)
    assert await client.admin.purge("g") == 599
    assert await client.admin.dead_letters("g") == await owed(client) == []


async def test_the_largest_body_is_retried_buried_and_redriven(client):
    body = bytes(range(256)) * 16384
    await client.send("t", body, properties={"p": "x" * 30_000})
    await client.admin.update_group("g", max_retries=1, retry_delays=[0])
    async with client.subscribe("t", group="g") as subscription:
        for _ in range(2):
            (await take(subscription, 1))[0].retry("\udc80" * 5000)
        await subscription.commit()
        (letter,) = await client.admin.dead_letters("g")
        assert (letter.message.body == body, letter.error) == (True, "?" * 250 + "\n...\n" + "?" * 745)
        await client.admin.redrive("g")
        assert (await take(subscription, 1))[0].body == body


async def test_idle_time_starts_again_at_a_failure(client, clock):
    await fill(client, 1)
    await client.admin.update_group("g", retry_delays="300ms")
    async with client.subscribe("t", group="g", idle=0.8) as subscription:
        (message,) = await take(subscription, 1)
        clock.jump(0.65)
        message.retry()
        assert numbers(await subscription.receive()) == [0]


async def test_a_commit_that_the_broker_turns_down_is_an_error_and_strands_nothing(client, monkeypatch):
    async def busy(*arguments, killed):
        raise mqcluster.LimitExceeded("too many requests")

    await fill(client, 1)
    with monkeypatch.context() as patch, pytest.raises(mqcluster.LimitExceeded), trio.fail_after(10):
        fail = AckHandlers.fail
        patch.setattr(AckHandlers, "fail", lambda *a, killed: (busy if a[-1] else fail)(*a, killed=killed))
        await client.consume("t", refuse, group="g")
    assert await owed(client) == [0]


async def test_deleting_a_group_leaves_a_topic_that_is_only_named_like_its_retries(client):
    await client.admin.create_topic("%RETRY%own", 1)
    await client.admin.update_group("own", topic="%RETRY%own", tags="*")
    await client.send("%RETRY%own", b"kept")
    await client.admin.delete_group("own")
    assert (await client.admin.topic("%RETRY%own")).messages == 1
