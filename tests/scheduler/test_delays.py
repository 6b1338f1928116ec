"""Delays, through the client and real brokers."""

import math
from datetime import UTC, datetime, timedelta

import pytest
import trio
from support import find_leader, read_all, read_bodies, take

import mqcluster
from mqcluster import Outgoing

HOUR = timedelta(hours=1)
SLACK = timedelta(milliseconds=5)  # the group's time is known within bounds


def now():
    return datetime.now(UTC)


async def totals(client):
    lanes = await client.admin.schedule_status()
    return sum(lane.released for lane in lanes), sum(lane.waiting for lane in lanes)


@pytest.mark.parametrize("way", ["delay", "delay_level", "deliver_at"])
async def test_every_way_of_sending_takes_every_way_of_delaying(client, way):
    await client.admin.set_levels("1h 150ms")
    earliest = now() + timedelta(milliseconds=150)
    options = {way: {"delay": 0.15, "delay_level": 2, "deliver_at": earliest}[way], "tag": "x", "keys": ["k"]}
    async with client.subscribe("t") as subscription:
        receipts = [await client.send("t", b"0", **options), *await client.send_batch("t", [b"1", b"2"], **options)]
        async with client.producer() as producer:
            handles = [await producer.put("t", body, **options) for body in (b"3", b"4")]
        receipts += [handle.result() for handle in handles]
        for _ in receipts:
            (message,) = await take(subscription, 1)
            receipt = receipts[int(message.body)]
            assert earliest <= message.due_at == receipt.due_at <= now()
            assert (message.id, message.queue, message.tag, message.keys) == (receipt.id, receipt.queue, "x", ["k"])
            assert receipt.offset is None and message.stored_at >= message.due_at
    assert await totals(client) == (5, 0)


async def test_one_queue_gets_its_timers_in_order_of_due_time_and_then_of_sending(client):
    await client.admin.create_topic("t")
    first = now() + timedelta(milliseconds=200)
    async with client.producer() as producer:
        handles = []
        for number in range(3000):
            timing = {"deliver_at": first + timedelta(milliseconds=number * 7 % 50)}
            properties = {"n": str(number)} if number % 3 else None
            handles.append(await producer.put("t", b"%d" % number, queue=0, properties=properties, **timing))
    async with client.subscribe("t") as subscription:
        messages = await take(subscription, 3000)
    expected = sorted((handle.result().due_at, number, handle.result().id) for number, handle in enumerate(handles))
    assert [(m.due_at, int(m.body), m.id) for m in messages] == expected
    assert all(m.properties == ({"n": m.body.decode()} if int(m.body) % 3 else {}) for m in messages)


async def test_timers_that_fall_due_together_keep_their_order_whichever_way_each_was_delayed(client):
    await client.admin.set_levels("20ms")
    await client.admin.create_topic("t")
    async with client.subscribe("t") as subscription:
        for _ in range(10):
            async with client.producer() as producer:
                for number, timing in enumerate([{"delay_level": 1}, {"delay": 0.02}] * 2):
                    await producer.put("t", b"%d" % number, queue=0, **timing)
            order = [(message.due_at, message.body) for message in await take(subscription, 4)]
            assert order == sorted(order)


async def test_a_waiting_message_is_invisible_and_holds_up_nothing(client):
    await client.send("t", b"late", queue=0, delay=timedelta(days=3653))
    await client.send("t", b"late too", queue=0, delay_level=18)
    for undelayed in ({}, {"delay": 0}, {"delay_level": 0}):
        assert (await client.send("t", b"now", queue=0, **undelayed)).due_at is None
    before = now()
    assert (await client.send("t", b"past", queue=0, deliver_at=now() - HOUR)).due_at >= before - SLACK
    async with client.subscribe("t") as subscription:
        assert [message.body for message in await take(subscription, 4)] == [b"now"] * 3 + [b"past"]
    assert await totals(client) == (1, 2)


async def test_the_default_levels_are_rocketmqs_and_one_past_the_end_is_the_last(client):
    seconds = [1, 5, 10, 30, *range(60, 601, 60), 1200, 1800, 3600, 7200]
    before = now()
    receipts = [await client.send("t", b"", delay_level=level) for level in (18, 19, 10**30)]
    assert all(before <= receipt.due_at - 2 * HOUR <= now() + SLACK for receipt in receipts)
    exact, *levels = await client.admin.schedule_status()
    assert exact == (None, None, 0, 0, None)
    assert [(lane.level, lane.delay_ms // 1000) for lane in levels] == list(enumerate(seconds, 1))
    assert levels[-1][2:] == (0, 3, round(receipts[0].due_at.timestamp() * 1000))


async def test_changing_the_levels_neither_moves_nor_holds_up_what_waits(client):
    await client.admin.set_levels([HOUR, 0.1, HOUR])
    slow, quick, _ = [await client.send("t", b"%d" % level, queue=0, delay_level=level) for level in (1, 2, 3)]
    await client.admin.set_levels("10ms 1h")
    later = await client.send("t", b"later", queue=0, delay_level=1)
    async with client.subscribe("t") as subscription:
        assert {(m.id, m.due_at) for m in await take(subscription, 2)} == {(r.id, r.due_at) for r in (quick, later)}
    lanes = (await client.admin.schedule_status())[1:]
    assert [lane[:4] for lane in lanes] == [(1, 10, 1, 1), (2, 3_600_000, 1, 0), (3, None, 0, 1)]
    assert lanes[0].next_due_ms == round(slow.due_at.timestamp() * 1000)


async def test_bad_delays_and_levels_are_refused_by_name(client):
    for options, complaint in [
        ({"delay": -1}, "delay is negative"),
        ({"delay": -HOUR}, "delay is negative"),
        *(({"delay": delay}, "delay must be a timedelta") for delay in ("5s", math.nan, True, now())),
        ({"delay": timedelta(days=3654)}, "delay is over the limit of 10 years"),
        *(({"delay_level": level}, "delay_level must be a whole number") for level in (-1, 1.5, "3", True)),
        *(({"deliver_at": time}, "deliver_at must be a datetime") for time in (5, "2030-01-01", now().date())),
        ({"deliver_at": datetime.max.replace(tzinfo=UTC)}, "deliver_at is over the limit of 10 years"),
        ({"delay": 0, "delay_level": 0}, "delay and delay_level were given together"),
        ({"delay": 1, "deliver_at": now()}, "delay and deliver_at were given together"),
    ]:
        with pytest.raises(mqcluster.InvalidRequest, match=complaint):
            await client.send("t", b"", **options)
        with pytest.raises(mqcluster.InvalidRequest, match=complaint):
            await client.send_batch("t", [b""], **options)
        with pytest.raises(mqcluster.InvalidRequest, match=complaint):
            async with client.producer() as producer:
                await producer.put("t", b"", **options)
    for levels in ("", "0", "1s -1s", "1s 5", "4000d", [1] * 1001, ["1s"]):
        with pytest.raises(mqcluster.InvalidRequest, match=r"level|duration"):
            await client.admin.set_levels(levels)
    assert len(await client.admin.schedule_status()) == 19
    assert await client.admin.topics() == []


async def test_a_cancelled_message_never_comes_and_its_neighbours_do(client, clock):
    whole = await client.send_batch("t", [Outgoing(name, tag=name) for name in "abc"], queue=0, delay=60)
    async with client.producer() as producer:
        handles = [await producer.put("t", name, queue=0, delay=60 + n / 100) for n, name in enumerate("def")]
    for receipt in (whole[1], whole[1], handles[0].result()):
        await client.cancel(receipt.id)
    assert await totals(client) == (0, 4)
    clock.jump(61)
    async with client.subscribe("t") as subscription:
        messages = await take(subscription, 4)
    assert [(m.body, m.tag) for m in messages] == [(b"a", "a"), (b"c", "c"), (b"e", None), (b"f", None)]
    assert messages[1].id == whole[2].id
    assert await totals(client) == (4, 0)
    await client.cancel(whole[1].id)
    for too_late in (whole[0], handles[2].result(), await client.send("t", b"")):
        with pytest.raises(mqcluster.Conflict, match="not waiting"):
            await client.cancel(too_late.id)
    for not_an_id in ("", "xyz", whole[0], None):
        with pytest.raises(mqcluster.InvalidRequest, match="message id"):
            await client.cancel(not_an_id)


async def test_the_next_due_time_passes_over_cancelled_messages(client):
    await client.send("t", b"")  # with the route known, each producer's puts share a batch
    timers = []
    for hours in ([3, 1, 6, 4], [2, 7], [5]):
        async with client.producer() as producer:
            handles = [await producer.put("t", b"", queue=0, delay=count * HOUR) for count in hours]
        timers += [await handle for handle in handles]
    for timer in sorted(timers, key=lambda timer: timer.due_at):
        assert (await client.admin.schedule_status())[0].next_due_ms == round(timer.due_at.timestamp() * 1000)
        await client.cancel(timer.id)
    assert (await client.admin.schedule_status())[0].next_due_ms is None


async def test_a_cancel_that_races_the_release_tells_the_truth(client):
    refused = set()

    async def race(number):
        receipt = await client.send("t", b"", queue=0, delay=0.02 + number / 5000)
        await trio.sleep(number % 20 / 250)
        try:
            await client.cancel(receipt.id)
        except mqcluster.Conflict:
            refused.add(receipt.id)

    async with trio.open_nursery() as nursery:
        for number in range(200):
            nursery.start_soon(race, number)
    assert sorted(message.id for message in await read_all(client, "t")) == sorted(refused)
    assert await totals(client) == (len(refused), 0)


async def test_a_repeated_timer_waits_once(client):
    first = await client.send("t", b"", delay=HOUR, dedup_key="k")
    assert await client.send("t", b"", delay=HOUR, dedup_key="k") == first._replace(duplicate=True)
    assert await totals(client) == (0, 1)


async def test_timers_come_once_through_failovers_and_a_restart_of_all(group):
    async with mqcluster.connect(group.addresses) as client:
        await client.admin.set_levels("1s")
        cancelled = await client.send("t", b"cancelled", delay=HOUR)
        await client.cancel(cancelled.id)
        async with client.producer() as producer:
            for number in range(1500):
                await producer.put(
                    "t", b"%d" % number, **{"delay": number / 1000} if number % 9 else {"delay_level": 1}
                )
        async with client.subscribe("t") as subscription:
            seen = await take(subscription, 100)
            await group.stop(leader := await find_leader(client), abruptly=True)
            seen += await take(subscription, 100)
            await group.start(leader)
            await group.restart()
            seen += await take(subscription, 100)
            await group.stop(await find_leader(client))
            seen += await take(subscription, 1200)
        assert await totals(client) == (1500, 0)
        assert sorted(map(int, await read_bodies(client, "t"))) == sorted(int(m.body) for m in seen) == [*range(1500)]
        assert all(message.stored_at >= message.due_at for message in seen)
        assert len(await client.admin.schedule_status()) == 2
