"""A log with gaps: its space comes back, and all that reads or copies it goes on working."""

import json
import shutil

import pytest
import trio
from support import embedded_group, find_leader, lone_broker, read_all, until, until_all_follow

import mqcluster
from mqcluster.cluster.lookup import indexer
from mqcluster.protocol.net.address import free_addresses
from mqcluster.storage.snapshot_writer import LogCopy
from tests.cluster.retention.cutting import (
    SEGMENT_BYTES,
    SHORT_S,
    fill,
    log_files_bytes,
    quick_cuts,  # noqa: F401
    service_of,
)
from tests.cluster.retention.test_truncated_replicas import flip, invoke

LARGE = b"large".ljust(SEGMENT_BYTES // 4, b".")


class Mixed:
    """Small and large messages that are kept for ever, among many that soon expire."""

    def __init__(self):
        self.kept = []  # (id, offset, body)

    async def send(self, client, rounds):
        await client.admin.create_topic("kept", 1, retention="forever")
        await client.admin.create_topic("filler", retention=SHORT_S)
        for number in range(rounds):
            body = b"%d %s" % (len(self.kept), b"small" if number % 4 else LARGE)
            receipt = await client.send("kept", body, keys=["k"])
            self.kept.append((receipt.id, receipt.offset, body))
            await fill(client, 1)

    async def until_thinned(self, *brokers):
        kept_bytes = sum(len(body) for *_, body in self.kept)
        for broker in brokers:
            node = service_of(broker).node
            path = node.log.segments.disk.path
            await until(lambda path=path: log_files_bytes(path) < 1.5 * kept_bytes + 3.5 * SEGMENT_BYTES)
            assert node.log.gaps.whole_from > node.log.log_start

    async def check(self, client):
        assert [(m.id, m.offset, m.body) for m in await read_all(client, "kept")] == self.kept
        found = [story.message for story in await client.admin.find_messages("kept", "k")]
        assert [(m.offset, m.id) for m in found] == [(offset, message_id) for message_id, offset, _ in self.kept]
        for message_id, offset, body in self.kept[:2]:
            story = await client.admin.show_message(message_id)
            assert (story.state, story.message.offset, story.message.body) == ("stored", offset, body)


async def test_large_messages_stay_in_place_and_small_ones_are_moved_together(tmp_path):
    async with lone_broker(tmp_path / "broker") as broker:
        mixed = Mixed()
        timer = await broker.client.send("timers", b"timer", delay=3600)
        await mixed.send(broker.client, 16)
        await mixed.until_thinned(broker)
        await mixed.check(broker.client)
        await broker.client.cancel(timer.id)
        machine = service_of(broker).machine
        batches = list(machine.queues.batches(machine.topics.get("kept").id, 0, 0))[:12]
        assert [batch.extent == batch.first_extent for batch in batches] == [True, False, False, False] * 3
        assert not any(report.repairs for report in await broker.client.admin.scrub())


async def test_nothing_grows_with_what_has_expired_behind_a_message_that_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(indexer, "_TABLE_SPAN_BYTES", SEGMENT_BYTES)
    monkeypatch.setattr(indexer, "_PERIOD_S", 0.02)
    monkeypatch.setattr(indexer, "_START_S", 0)
    async with lone_broker(tmp_path / "broker") as broker:
        client, mixed = broker.client, Mixed()
        await mixed.send(client, 2)
        service = service_of(broker)
        for number in range(80):
            await client.send("filler", bytes(SEGMENT_BYTES // 4), keys=[str(number)])
            await service.index.cover(service.node.log.applied.end)
        await mixed.until_thinned(broker)
        await until(lambda: len(list((tmp_path / "broker").glob("*.index"))) <= 3)
        assert len(service.node.store.gaps.within(0, service.node.log.applied.end)) <= 10
        assert len(list(service.machine.log_start.stretches(0))) <= 30
        await mixed.check(client)


async def test_nothing_is_freed_that_the_last_checkpoint_points_to(tmp_path, monkeypatch):
    async with lone_broker(tmp_path / "broker") as broker:
        client = broker.client
        await client.send("kept", b"kept")
        await fill(client, 4)
        node = service_of(broker).node
        await node.checkpointer.catch_up()
        size_bytes = log_files_bytes(tmp_path / "broker")
        with monkeypatch.context() as without_checkpoints:
            without_checkpoints.setattr(node.checkpointer, "checkpoint", trio.lowlevel.checkpoint)
            await client.admin.delete_topic("filler")
            await until(lambda: node.store.gaps.size_bytes > 3 * SEGMENT_BYTES)
            await trio.sleep(0.15)  # several of the collector's rounds
            assert log_files_bytes(tmp_path / "broker") >= size_bytes
        await until(lambda: log_files_bytes(tmp_path / "broker") < size_bytes - 2 * SEGMENT_BYTES)


@pytest.mark.parametrize("mishap", ["wipe", "damage", "lost segment", "fell behind"])
async def test_a_broker_gets_a_thinned_log_from_its_peers(tmp_path, mishap, monkeypatch):
    async with embedded_group(tmp_path / "group") as group, mqcluster.connect(group.addresses) as client:
        mixed = Mixed()
        victim = min(set(group.addresses) - {await find_leader(client)})
        data_dir = group.data_dir(victim)
        await mixed.send(client, 8)
        await mixed.until_thinned(*group.brokers.values())
        await group.stop(victim)
        if mishap == "wipe":
            shutil.rmtree(data_dir)
        elif mishap == "damage":
            flip(data_dir, b"0 large")
        elif mishap == "lost segment":
            min(data_dir.glob("*.log")).unlink()
        else:
            await mixed.send(client, 8)
            await mixed.until_thinned(*group.brokers.values())
        copied, store = [], LogCopy.store
        monkeypatch.setattr(LogCopy, "store", lambda copy, data: (copied.append(bytes(data)), store(copy, data)))
        await group.start(victim)
        await group.brokers[victim].wait_until_voting()
        await until_all_follow(client)

        async def has_caught_up():
            return all(member.lag == 0 for member in (await client.admin.status())[0].members)

        await until(has_caught_up)
        await client.admin.scrub()
        await mixed.until_thinned(group.brokers[victim])
        await client.admin.transfer(victim)
        await mixed.check(client)
        assert copied and (b"0 large" in b"".join(copied)) == (mishap != "fell behind")


class Stopped:
    """A group of one with a thinned log, and a backup of it."""

    def __init__(self, folder):
        self.path, self.backup, self.mixed = folder / "data", folder / "backup", Mixed()
        (self.address,) = free_addresses(1)

        async def prepare(broker):
            await self.mixed.send(broker.client, 8)
            await self.mixed.until_thinned(broker)
            await broker.client.admin.backup(self.backup)

        self.run(prepare)

    def run(self, use):
        async def serve():
            async with mqcluster.embed(self.path, listen=self.address) as broker:
                await broker.client.admin.topics()
                await use(broker)

        trio.run(serve)

    def check(self):
        assert not json.loads(invoke("verify", self.path, "--json").stdout)["damaged"]
        self.run(lambda broker: self.mixed.check(broker.client))


@pytest.fixture
def stopped(tmp_path, quick_cuts):  # noqa: F811
    return Stopped(tmp_path)


def test_a_thinned_log_is_verified_recovered_backed_up_and_restored(stopped):
    stopped.check()
    invoke("recover", stopped.path, "--yes")
    stopped.check()
    assert stopped.backup.stat().st_size < 4 * SEGMENT_BYTES
    shutil.rmtree(stopped.path)
    invoke("restore", stopped.backup, "--data-dir", stopped.path, "--listen", stopped.address)
    assert log_files_bytes(stopped.path) < 5 * SEGMENT_BYTES
    stopped.check()


def test_a_thinned_log_is_not_taken_for_one_that_can_rebuild_its_state_store(stopped):
    (stopped.path / "state.db").unlink()
    assert "cannot rebuild" in invoke("recover", stopped.path, "--yes", status=1).stderr


def test_recovery_past_damage_keeps_the_batches_that_were_moved_or_are_sound(stopped):
    async def send_one_to_lose(broker):
        await broker.client.send("other", b"to be damaged")
        await fill(broker.client, 1)

    stopped.run(send_one_to_lose)
    flip(stopped.path, b"to be damaged")
    invoke("recover", stopped.path, "--yes")
    stopped.check()
