"""Disks that fill up: what waits, what goes on, and what frees them."""

import errno
from collections import defaultdict
from contextlib import suppress
from operator import attrgetter
from random import Random

import pytest
import trio
from support import embedded_group, failing, find_leader, lone_broker, read_all, read_bodies, take, until

import mqcluster
from mqcluster.replication import segment_gc
from mqcluster.storage.disk import Disk
from mqcluster.storage.leaves import Leaves, StateFull
from mqcluster.storage.space import STATE_RESERVE_BYTES
from tests.cluster.retention.cutting import (  # noqa: F401
    SEGMENT_BYTES,
    SHORT_S,
    cut_past_now,
    fill,
    log_files_bytes,
    quick_cuts,
    service_of,
)

BODY = bytes(SEGMENT_BYTES // 8)
NO_MIN_FREE = {"min_free_bytes": 0}


@pytest.fixture(params=["holes", "whole files"])
def file_system(request, monkeypatch):
    if request.param == "whole files":
        monkeypatch.setattr("mqcluster.storage.system_calls.punch_hole", lambda *arguments: False)


@pytest.fixture(autouse=True)
def disk_segments(monkeypatch):
    """By data directory, how many segments its disk has room for."""
    capacities = defaultdict(lambda: 12)

    def free_bytes(disk):
        return STATE_RESERVE_BYTES + capacities[disk.path] * SEGMENT_BYTES - log_files_bytes(disk.path)

    monkeypatch.setattr(Disk, "free_bytes", free_bytes)
    monkeypatch.setattr("mqcluster.cluster.leader.retention.compaction._PERIOD_S", 0.02)
    monkeypatch.setattr("mqcluster.cluster.leader.retention.relocation._FREEING_S", 0.2)
    monkeypatch.setattr("mqcluster.scheduler.leader.release._RELEASE_BYTES", len(BODY))
    return capacities


@pytest.fixture
async def broker(tmp_path):
    async with lone_broker(tmp_path / "broker", **NO_MIN_FREE) as broker:
        yield broker


async def fill_disk(client, cause, before_each=lambda: None, **options):
    """Send to the topic "big" until a refusal names this cause. Return the receipts."""
    receipts = []
    with trio.fail_after(30):
        while True:
            before_each()
            try:
                receipts.append(await client.send("big", BODY, queue=0, **options))
            except mqcluster.DiskFull as refusal:
                assert "the disk is nearly full on 127.0.0.1" in str(refusal)
                if cause in str(refusal):
                    return receipts
                await trio.sleep(0.02)


async def until_sends_go(client):
    async def accepted():
        with suppress(mqcluster.DiskFull):
            return await client.send("big", BODY)

    await until(accepted)


def freed_bytes(broker):
    return service_of(broker).node.store.gaps.size_bytes


async def test_deleting_a_topic_frees_its_room_and_other_topics_lose_nothing(tmp_path, file_system):
    async with embedded_group(tmp_path / "group", **NO_MIN_FREE) as group, mqcluster.connect(group.addresses) as client:
        await client.admin.create_topic("kept", 1)
        kept = [await client.send("kept", b"first", keys=["k"])]
        timer = await client.send("timers", b"timer", delay=3600)
        await fill(client, 2, "big")
        kept += await client.send_batch("kept", [b"second", b"third"])
        await fill_disk(client, "mqcluster topic update 'big'")
        await client.admin.delete_topic("big")
        await until_sends_go(client)
        await until(lambda: all(log_files_bytes(group.data_dir(each)) <= 5 * SEGMENT_BYTES for each in group.addresses))
        # Both of the brokers that are left must have freed their files, and know that of each other.
        await until(lambda: not any(service_of(broker).node.disks.full_members() for broker in group.brokers.values()))

        await group.stop(await find_leader(client))
        kept.append(await client.send("kept", b"fourth"))
        assert [(m.id, m.offset) for m in await read_all(client, "kept")] == [(r.id, r.offset) for r in kept]
        story = await client.admin.show_message(kept[2].id)
        assert (story.state, story.message.offset, story.message.body) == ("stored", 2, b"third")
        assert [found.message.id for found in await client.admin.find_messages("kept", "k")] == [kept[0].id]
        await client.cancel(timer.id)


@pytest.mark.parametrize("order", ["as sent", "shuffled"])
async def test_timers_that_fill_the_disk_all_arrive(clock, broker, disk_segments, tmp_path, caplog, file_system, order):
    disk_segments[tmp_path / "broker"] = 12
    client = broker.client
    await client.admin.create_topic("big", 1)
    rng = Random(0)
    receipts = []
    with pytest.raises(mqcluster.DiskFull, match="disk is nearly full"):
        while True:
            # Real segments are too large for several to fill between two readings of the free space.
            service_of(broker).node.disks.refresh()
            receipts.append(await client.send("big", BODY, delay=3600 + rng.randrange(600) * (order == "shuffled")))
    clock.jump(2 * 3600)
    async with client.subscribe("big", start="earliest") as messages:
        arrived = [message.id for message in await take(messages, len(receipts))]
    assert arrived == [receipt.id for receipt in sorted(receipts, key=attrgetter("due_at"))]
    assert "releases of timers, commits of transactions and redrives wait" in caplog.text


async def test_releases_that_wait_for_room_end_compactions_rest(clock, broker, monkeypatch):
    monkeypatch.setattr("mqcluster.cluster.leader.retention.compaction._FUTILE_REST", 1e9)  # as after a slow survey
    monkeypatch.setattr("mqcluster.cluster.server.time_slices.TimeSlices.is_over", True)
    await broker.client.admin.create_topic("big", 1)
    service = service_of(broker)
    receipts = await fill_disk(broker.client, "disk is nearly full", service.node.disks.refresh, delay=3600)
    await until(lambda: service.leader.retention.compaction.is_futile)
    clock.jump(2 * 3600)
    async with broker.client.subscribe("big", start="earliest") as messages:
        assert [message.id for message in await take(messages, len(receipts))] == [each.id for each in receipts]


async def test_the_last_room_on_the_disk_is_left_to_the_small_topics(broker):
    client = broker.client
    await client.send("small", b"before")

    def is_crowded():
        service_of(broker).node.disks.refresh()
        return service_of(broker).node.disks.is_crowded

    for _ in range(6 * 8):
        await client.send("big", BODY)
    with pytest.raises(mqcluster.DiskFull, match="topic 'big' has more than its share"):
        while True:
            await client.send("big", BODY)
            if is_crowded():
                await until(lambda: service_of(broker).leader.retention.usage.refused)
    await client.send("small", b"after")
    assert await read_bodies(client, "small") == [b"before", b"after"]
    assert (await client.admin.topic("big")).shares[0].start_offsets == (0,) * 4


@pytest.mark.plants_bugs
async def test_an_error_in_freeing_segments_is_counted_and_tried_again(tmp_path, caplog):
    async with lone_broker(tmp_path / "broker", retention=SHORT_S, **NO_MIN_FREE) as broker:
        with failing(segment_gc, "free_before", times=2, error=OSError(errno.EIO, "Input/output error")):
            await fill(broker.client, 1)
            await cut_past_now(broker)
        assert broker._broker.supervisor.failures["freeing"] == 2
        assert "freeing disk space failed" in caplog.text


async def test_deleting_the_group_that_holds_the_log_frees_it(tmp_path):
    async with lone_broker(tmp_path / "broker", retention=SHORT_S, **NO_MIN_FREE) as broker:
        await broker.client.admin.create_topic("big")
        await broker.client.admin.update_group("audit", topic="big", tags="*")
        await fill_disk(broker.client, "mqcluster group delete 'audit'")
        await broker.client.admin.delete_group("audit")
        await until_sends_go(broker.client)


async def test_a_restart_with_a_shorter_retention_frees_the_log(tmp_path):
    async with (
        embedded_group(tmp_path / "group", 1, **NO_MIN_FREE) as group,
        mqcluster.connect(group.addresses) as client,
    ):
        (address,) = group.addresses
        await fill_disk(client, "shorter retention")
        await group.stop(address)
        async with mqcluster.embed(group.data_dir(address), listen=address, retention=SHORT_S, **NO_MIN_FREE):
            await until_sends_go(client)


async def test_a_message_that_compaction_has_moved_expires_on_time(clock, tmp_path):
    async with lone_broker(tmp_path / "broker", retention=1000, **NO_MIN_FREE) as broker:
        client = broker.client
        await client.send("kept", b"old", queue=0)
        clock.jump(600)
        await client.send("kept", b"new", queue=0)
        await fill_disk(client, "topic update")
        await client.admin.delete_topic("big")
        await until(lambda: freed_bytes(broker) > SEGMENT_BYTES)
        assert await read_bodies(client, "kept") == [b"old", b"new"]

        async def holds(*bodies):
            return await read_bodies(client, "kept") == list(bodies)

        clock.jump(600)
        await until(lambda: holds(b"new"))
        clock.jump(600)
        await until(holds)


async def test_copies_wait_and_say_why_while_acks_and_cancels_go_on(broker, disk_segments, tmp_path):
    client = broker.client
    await client.admin.create_topic("jobs", 1)
    await client.admin.update_group("workers", retry_delays=[0.001])
    await client.send_batch("jobs", [b"done", b"failed"])
    timer = await client.send("timers", b"cancelled", delay=3600)
    async with client.transaction("orders", b"half", producer_group="shop") as half:
        half.defer()
    disk_segments[tmp_path / "broker"] = 1
    await until(lambda: service_of(broker).node.full_disks)

    await client.cancel(timer.id)
    async with mqcluster.connect(broker.address, timeout=0.3) as impatient:
        with pytest.raises(mqcluster.UnknownOutcome, match="The disk is nearly full on 127") as unknown:
            await impatient.admin.commit_transaction(half.id)
    assert "majority" not in str(unknown.value)
    async with client.subscribe("jobs", group="workers") as messages:
        done, failed = await take(messages, 2)
        done.ack()
        await messages.commit()
        failed.retry()
        await until(lambda: len(service_of(broker).node.disks._waiting) == 2)
        disk_segments.clear()
        (retried,) = await take(messages, 1)
        assert (retried.body, retried.attempt) == (b"failed", 2)


async def test_the_last_of_the_room_is_kept_for_deletions(broker, disk_segments, tmp_path):
    await broker.client.send("big", b"")
    async with broker.client.subscribe("big", group="g", broadcast="gone", start="earliest") as subscription:
        await take(subscription, 1)
    disk_segments[tmp_path / "broker"] = 1
    await until(lambda: service_of(broker).node.full_disks)
    async with mqcluster.connect(broker.address, timeout=0.5) as client:
        with pytest.raises(mqcluster.UnknownOutcome, match="disk is nearly full"):
            for number in range(SEGMENT_BYTES):
                await client.admin.update_group(f"{number:0120}", max_retries=1)
    with trio.fail_after(10):
        await broker.client.admin.remove_member("g", "gone")
    await broker.client.admin.delete_topic("big")


async def test_a_follower_whose_own_disk_filled_up_comes_back_after_the_cut(tmp_path, disk_segments, monkeypatch):
    monkeypatch.setattr("mqcluster.replication.raft.leader.WINDOW_BYTES", SEGMENT_BYTES)
    async with embedded_group(tmp_path / "group", **NO_MIN_FREE) as group, mqcluster.connect(group.addresses) as client:
        small = min(set(group.addresses) - {await find_leader(client)})
        disk_segments[group.data_dir(small)] = 4
        await client.send("kept", b"kept")
        await fill_disk(client, "topic update")
        await client.admin.delete_topic("big")
        await until_sends_go(client)

        async def has_caught_up():
            return all(member.lag == 0 for member in (await client.admin.status())[0].members)

        await until(has_caught_up)


async def test_a_checkpoint_waits_for_space(broker, monkeypatch, caplog):
    await broker.client.send("t", b"kept")
    refusals = [StateFull("database or disk is full")] * 2
    write = Leaves.write

    def write_or_refuse(*arguments):
        if refusals:
            raise refusals.pop()
        write(*arguments)

    monkeypatch.setattr(Leaves, "write", write_or_refuse)
    await broker.client.send("t", b"also kept")
    await service_of(broker).node.checkpointer.catch_up()
    assert not refusals and "a checkpoint waits for space" in caplog.text
    assert len(await read_bodies(broker.client, "t")) == 2
