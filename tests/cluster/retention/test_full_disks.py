"""Disks that fill up: what waits, what goes on, and what frees them."""

from collections import defaultdict
from contextlib import suppress

import pytest
import trio
from support import embedded_group, find_leader, lone_broker, read_all, read_bodies, take, until

import mqcluster
from mqcluster.storage.disk import Disk
from mqcluster.storage.leaves import Leaves, StateFull
from mqcluster.storage.space import STATE_RESERVE_BYTES
from tests.cluster.retention.cutting import SEGMENT_BYTES, SHORT_S, fill, quick_cuts, service_of  # noqa: F401

BODY = bytes(SEGMENT_BYTES // 8)
NO_MIN_FREE = {"min_free_bytes": 0}


@pytest.fixture(autouse=True)
def disk_segments(monkeypatch):
    """By data directory, how many segments its disk has room for."""
    capacities = defaultdict(lambda: 12)

    def free_bytes(disk):
        files = sum(name.endswith(".log") or name in ("spent", "spare") for name in disk.names())
        return STATE_RESERVE_BYTES + (capacities[disk.path] - files) * SEGMENT_BYTES

    monkeypatch.setattr(Disk, "free_bytes", free_bytes)
    monkeypatch.setattr("mqcluster.cluster.leader.compaction._PERIOD_S", 0.02)
    monkeypatch.setattr("mqcluster.cluster.leader.relocation._FREEING_S", 0.2)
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
            return await client.send("after", BODY)

    await until(accepted)


def log_start(broker):
    return service_of(broker).machine.log_start.address


async def test_deleting_a_topic_frees_its_room_and_other_topics_lose_nothing(tmp_path):
    async with embedded_group(tmp_path / "group", **NO_MIN_FREE) as group, mqcluster.connect(group.addresses) as client:
        await client.admin.create_topic("kept", 1)
        kept = [await client.send("kept", b"first", keys=["k"])]
        timer = await client.send("timers", b"timer", delay=3600)
        await fill(client, 2, "big")
        kept += await client.send_batch("kept", [b"second", b"third"])
        await fill_disk(client, "mqcluster topic delete 'big'")
        await client.admin.delete_topic("big")
        await until_sends_go(client)
        await until(lambda: all(log_start(broker) > 4 * SEGMENT_BYTES for broker in group.brokers.values()))
        # Both of the brokers that are left must have freed their files, and know that of each other.
        await until(lambda: not any(service_of(broker).node.disks.full_members() for broker in group.brokers.values()))

        await group.stop(await find_leader(client))
        kept.append(await client.send("kept", b"fourth"))
        assert [(m.id, m.offset) for m in await read_all(client, "kept")] == [(r.id, r.offset) for r in kept]
        story = await client.admin.show_message(kept[2].id)
        assert (story.state, story.message.offset, story.message.body) == ("stored", 2, b"third")
        assert [found.message.id for found in await client.admin.find_messages("kept", "k")] == [kept[0].id]
        await client.cancel(timer.id)


async def test_timers_that_fall_due_on_a_full_disk_all_arrive(clock, broker, disk_segments, tmp_path, caplog):
    disk_segments[tmp_path / "broker"] = 16
    client = broker.client
    await client.admin.create_topic("big", 1)
    disks = service_of(broker).node.disks
    disks.min_free_bytes = STATE_RESERVE_BYTES + 7 * SEGMENT_BYTES  # as the default is
    # Real segments are too large for several to fill between two readings of the free space.
    receipts = await fill_disk(client, "delayed messages", before_each=disks.refresh, delay=3600)
    clock.jump(3600)
    async with client.subscribe("big", start="earliest") as messages:
        assert [message.id for message in await take(messages, len(receipts))] == [receipt.id for receipt in receipts]
    assert "releases of timers, commits of transactions and redrives wait" in caplog.text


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
        await fill_disk(client, "shorter --retention")
        await group.stop(address)
        async with mqcluster.embed(group.data_dir(address), listen=address, retention=SHORT_S, **NO_MIN_FREE):
            await until_sends_go(client)


async def test_a_message_that_compaction_has_moved_expires_on_time(clock, tmp_path):
    async with lone_broker(tmp_path / "broker", retention=1000, **NO_MIN_FREE) as broker:
        client = broker.client
        await client.send("kept", b"old", queue=0)
        clock.jump(600)
        await client.send("kept", b"new", queue=0)
        await fill_disk(client, "topic delete")
        await client.admin.delete_topic("big")
        await until(lambda: log_start(broker) > SEGMENT_BYTES)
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
        await fill_disk(client, "topic delete")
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
