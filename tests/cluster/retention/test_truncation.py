"""What retention deletes, and what it must not."""

import threading
import time

import pytest
import trio
from support import embedded_group, lone_broker, read_all, read_bodies, take, until

import mqcluster
from mqcluster.cluster.leader import delivery
from tests.cluster.retention.cutting import (
    SEGMENT_BYTES,
    SHORT_S,
    cut_past_now,
    fill,
    held_by,
    quick_cuts,  # noqa: F401
    segment_starts,
    service_of,
)

LIMIT_BYTES = 8 * SEGMENT_BYTES


@pytest.fixture
async def broker(tmp_path):
    async with lone_broker(tmp_path / "broker", retention=SHORT_S) as broker:
        yield broker


@pytest.fixture
async def limited(tmp_path):
    async with lone_broker(tmp_path / "broker", retention_bytes=LIMIT_BYTES) as broker:
        yield broker


async def know(client, group, topic, **options):
    await client.admin.create_topic(topic, 1)
    async with client.subscribe(topic, group=group, **options):
        pass


async def until_empty(client, topic):
    async def empty():
        return not await read_all(client, topic)

    await until(empty)


async def test_offsets_go_on_after_the_log_is_emptied_and_every_broker_is_killed(tmp_path):
    async with (
        embedded_group(tmp_path / "group", retention=SHORT_S) as group,
        mqcluster.connect(group.addresses) as client,
    ):
        await know(client, "billing", "orders")
        await client.send_batch("orders", [b"a", b"b", b"c"])
        async with client.subscribe("orders", group="billing") as messages:
            for message in await take(messages, 3):
                message.ack()
        await fill(client)
        await until(lambda: all(segment_starts(group.data_dir(address))[0] for address in group.addresses))
        await group.restart()
        assert await read_all(client, "orders") == []
        assert (await client.send("orders", b"d")).offset == 3
        async with client.subscribe("orders", group="billing") as messages:
            assert [(m.offset, m.body) for m in await take(messages, 1)] == [(3, b"d")]


async def test_a_quiet_broker_expires_messages_in_a_segment_that_is_not_full_and_then_stays_still(broker, client):
    await client.send("orders", b"old")
    await until_empty(client, "orders")
    await until(lambda: service_of(broker).machine.log_start.address)
    log = service_of(broker).node.log
    end = log.last.end
    await trio.sleep(5 * SHORT_S)
    assert log.last.end == end


@pytest.mark.parametrize("why", ["young", "not the hour"])
async def test_nothing_goes_before_its_time(tmp_path, why):
    later = [(time.localtime().tm_hour + 12) % 24]
    options = {"retention": 3600} if why == "young" else {"retention": SHORT_S, "delete_hours": later}
    async with lone_broker(tmp_path / "broker", **options) as broker:
        await broker.client.send("orders", b"kept")
        await fill(broker.client)
        await trio.sleep(5 * SHORT_S)
        assert await read_bodies(broker.client, "orders") == [b"kept"]


async def test_a_group_holds_the_log_from_its_first_gap_until_it_is_deleted(broker, client):
    await know(client, "billing", "orders")
    for body in (b"acked", b"in flight", b"acked out of order"):
        await client.send("orders", body)
    async with client.subscribe("orders", group="billing") as messages:
        first, _, third = await take(messages, 3)
        first.ack(), third.ack()
        await messages.commit()
        await fill(client)

        async def only_the_first_has_gone():
            return await read_bodies(client, "orders") == [b"in flight", b"acked out of order"]

        await until(only_the_first_has_gone)
        await trio.sleep(3 * SHORT_S)
        assert await only_the_first_has_gone()
        assert await held_by(client) == ("billing", "orders", None)
    await client.admin.delete_group("billing")
    await cut_past_now(broker)
    assert await held_by(client) is None


async def test_an_idle_group_holds_only_what_its_filter_takes(broker, client):
    await know(client, "billing", "orders", tags="paid")
    await client.send("orders", b"no", tag="seen")
    await cut_past_now(broker)
    await client.send("orders", b"no", tag="seen")
    await client.send("orders", b"yes", tag="paid")
    await until(lambda: held_by(client))
    await trio.sleep(3 * SHORT_S)
    assert [(m.offset, m.body) for m in await read_all(client, "orders", group="billing", tags="paid")] == [(2, b"yes")]


async def test_readers_behind_the_log_start_start_at_the_oldest_message_that_is_kept(broker, client):
    await client.admin.create_topic("orders", 1)
    async with client.subscribe("orders") as lone:
        await client.send_batch("orders", [b"gone"] * 5)
        await cut_past_now(broker)
        await client.admin.update_group("early", topic="orders", tags="*")
        await client.send("orders", b"kept")
        assert [message.offset for message in await take(lone, 1)] == [5]
    assert (await client.admin.group("early")).lag == 1
    await client.admin.update_group("reset")
    await client.admin.reset_group("reset", "orders", "earliest")
    for group in ("new", "reset", "early"):
        assert [(m.offset, m.body) for m in await read_all(client, "orders", group=group)] == [(5, b"kept")]


async def test_a_read_under_way_keeps_its_segment(limited, monkeypatch):
    client, reading, go_on = limited.client, threading.Event(), threading.Event()
    real_read = delivery.read_extents

    def slow_read(*arguments):
        reading.set()
        go_on.wait(30)
        return real_read(*arguments)

    monkeypatch.setattr("mqcluster.replication.log_reader._INLINE_BYTES", 0)
    monkeypatch.setattr(delivery, "read_extents", slow_read)
    await client.send("orders", b"racing")

    async def cut_meanwhile():
        await until(reading.is_set)
        await fill(client, 12)
        await until(lambda: service_of(limited).node.store.checkpointed_gaps.log_start > SEGMENT_BYTES)
        await trio.sleep(0.2)
        go_on.set()

    async with trio.open_nursery() as nursery, client.subscribe("orders") as messages:
        nursery.start_soon(cut_meanwhile)
        assert (await take(messages, 1))[0].body == b"racing"


async def test_timers_transactions_retries_and_dead_letters_outlive_their_segments(broker, client):
    await know(client, "reader", "orders")
    await know(client, "failing", "jobs")
    await client.admin.update_group("failing", max_retries=0)
    dead = await client.send("jobs", b"dead", tag="t")
    async with client.subscribe("jobs", group="failing") as messages:
        (await take(messages, 1))[0].retry()
    timer = await client.send("orders", b"timer", delay=3600)
    async with client.transaction("orders", b"decided", producer_group="shop") as decided:
        await decided.rollback()
    async with client.transaction("orders", b"half", producer_group="shop") as half:
        half.defer()
    for _ in range(2):
        await cut_past_now(broker)

    await client.cancel(timer.id)
    await client.admin.rollback_transaction(decided.id)
    assert [info.id for info in await client.admin.transactions()] == [half.id]
    await client.admin.commit_transaction(half.id)
    assert [(m.id, m.body) for m in await read_all(client, "orders", group="reader")] == [(half.id, b"half")]
    assert await client.admin.redrive("failing") == 1
    assert [(m.id, m.body, m.tag) for m in await read_all(client, "jobs", group="failing")] == [(dead.id, b"dead", "t")]


async def fill_until_refused(client, **options):
    with pytest.raises(mqcluster.DiskFull) as refusal, trio.fail_after(30):
        while True:
            await client.send("orders", bytes(SEGMENT_BYTES // 8), **options)
            await trio.sleep(0.005)
    return str(refusal.value)


async def until_accepted(client):
    async def accepted():
        try:
            return await client.send("filler", b"")
        except mqcluster.DiskFull:
            return None

    await until(accepted)


async def test_at_the_size_limit_sends_are_refused_and_all_else_goes_on(limited):
    client = limited.client
    await know(client, "billing", "orders")
    await know(client, "audit", "orders")
    timer = await client.send("timers", b"timer", delay=1)
    error = await fill_until_refused(client)
    assert "size limit" in error and "mqcluster group delete" in error
    async with client.subscribe("timers", group="timed") as messages:
        (released,) = await take(messages, 1)
        released.ack()
    assert released.id == timer.id
    async with client.subscribe("orders", group="billing") as messages:
        offsets = []
        for message in await take(messages, (await client.admin.topic("orders")).end_offsets[0]):
            message.ack()
            offsets.append(message.offset)
    assert offsets == list(range(len(offsets))) and len(offsets) > 50
    await client.admin.delete_group("audit")
    await until_accepted(client)


async def test_a_log_full_of_timers_refuses_sends_and_is_not_rewritten_for_ever(limited):
    client = limited.client
    assert "delayed messages" in await fill_until_refused(client, delay=3600)
    log = service_of(limited).node.log

    async def still():
        end = log.last.end
        await trio.sleep(0.5)
        return log.last.end == end

    await until(still)
    await client.admin.delete_topic("orders")
    await until_accepted(client)


async def test_disk_use_stays_flat_and_segments_are_used_again(limited, tmp_path):
    data_dir, spares = tmp_path / "broker", set()
    for _ in range(5):
        await fill(limited.client, 8)
        await until(lambda: len(segment_starts(data_dir)) <= 9 and (data_dir / "spare").exists())
        assert not any((data_dir / "spare").read_bytes())
        spares.add((data_dir / "spare").stat().st_ino)
        await fill(limited.client, 1)
        assert spares & {path.stat().st_ino for path in sorted(data_dir.glob("*.log"))[-2:]}
    assert await limited.client.admin.scrub()
