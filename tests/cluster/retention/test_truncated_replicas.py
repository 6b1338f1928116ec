"""Snapshots, repair, `verify` and `recover`, once the log has been truncated."""

import json
import os
import shutil

import pytest
import trio
from click.testing import CliRunner
from faultsuite.nemeses.damage import flip_bit
from support import embedded_group, find_leader, read_bodies, until, until_all_follow

import mqcluster
from mqcluster.cli.main import main
from mqcluster.protocol.errors import Unavailable
from mqcluster.protocol.net.address import free_addresses
from mqcluster.storage.disk import Disk
from mqcluster.storage.identity import load_identity
from tests.cluster.retention.cutting import SHORT_S, cut_past_now, fill, quick_cuts, service_of  # noqa: F401


async def hold(client, *bodies):
    """Store messages that retention must keep."""
    await client.admin.create_topic("orders", 1)
    await client.admin.update_group("billing", topic="orders", tags="*")
    for body in bodies:
        await client.send("orders", body)
        await fill(client, 1)


def flip(data_dir, text):
    (path,) = [path for path in data_dir.glob("*.log") if text in path.read_bytes()]
    flip_bit(path, path.read_bytes().index(text))


@pytest.fixture
async def group(tmp_path):
    async with embedded_group(tmp_path / "group", retention=SHORT_S) as group:
        yield group


async def test_a_follower_behind_the_log_start_gets_a_snapshot_under_its_own_id_with_only_one_other_up(group):
    async with mqcluster.connect(group.addresses) as client:
        leader = await find_leader(client)
        behind, other = [address for address in group.addresses if address != leader]
        await group.stop(behind)
        member_id = load_identity(Disk(group.data_dir(behind))).member_id
        timer = await client.send("timers", b"timer", delay=3600)
        for address in (leader, other):
            await cut_past_now(group.brokers[address])
        await hold(client, b"kept")
        await group.stop(other)
        await group.start(behind)
        await client.send("orders", b"on two of three")
        await client.admin.transfer(behind)
        assert await read_bodies(client, "orders") == [b"kept", b"on two of three"]
        await client.cancel(timer.id)
        assert load_identity(Disk(group.data_dir(behind))).member_id == member_id


async def test_a_follower_gets_its_snapshot_from_a_peer_that_restarts_with_an_old_checkpoint_and_no_leader(group):
    async def skip_checkpoint():
        pass

    async def refuse_snapshot(*arguments):
        raise Unavailable("the leader is about to be lost")

    async with mqcluster.connect(group.addresses) as client:
        leader = await find_leader(client)
        behind, other = [address for address in group.addresses if address != leader]
        leader_node, other_node = (service_of(group.brokers[address]).node for address in (leader, other))
        other_node.checkpointer.checkpoint = skip_checkpoint
        other_node.store.checkpoint = lambda mark: None
        leader_node.snapshot_sender.send_all = refuse_snapshot
        await client.send("filler", b"before the change of members")
        leader_node.replica.admit("learner", *free_addresses(1))
        await client.send("filler", b"after it")
        await group.until_level()
        await group.stop(behind)
        await cut_past_now(group.brokers[leader])
        await hold(client, b"kept")
        await group.start(behind)
        snapshot_index = await until(lambda: load_identity(Disk(group.data_dir(behind))).snapshot_index)
        await group.stop(leader, other, abruptly=True)
        assert other_node.store.checkpointed.index < snapshot_index
        await group.start(other)
        await until(lambda: not load_identity(Disk(group.data_dir(behind))).needs_snapshot)
        await client.send("orders", b"on two of three")
        assert await read_bodies(client, "orders") == [b"kept", b"on two of three"]


@pytest.mark.parametrize("damage", ["wipe", "state", "identity", "log"])
async def test_a_damaged_broker_is_repaired_from_a_truncated_log(group, damage):
    async with mqcluster.connect(group.addresses) as client:
        victim = group.addresses[0]
        await cut_past_now(group.brokers[victim])
        await hold(client, b"first-message", b"second-message")
        await group.until_level()
        await group.stop(victim)
        data_dir = group.data_dir(victim)
        if damage == "wipe":
            shutil.rmtree(data_dir)
        elif damage == "log":
            flip(data_dir, b"first-message")
        else:
            (data_dir / {"state": "state.db"}.get(damage, damage)).unlink()
        await group.start(victim)
        await group.brokers[victim].wait_until_voting()
        await until_all_follow(client)
        reports = await client.admin.scrub()
        assert [report.address for report in reports if report.repairs] == [victim][damage == "wipe" :]
        await client.admin.transfer(victim)
        assert await read_bodies(client, "orders") == [b"first-message", b"second-message"]
        assert await until(lambda: service_of(group.brokers[victim]).node.log.log_start)


def invoke(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == status, result.output
    return result


class Stopped:
    """A group of one whose log is cut, and holds two timers and three messages."""

    def __init__(self, path):
        self.path, (self.address,) = path, free_addresses(1)

        async def prepare(broker):
            await cut_past_now(broker)
            await hold(broker.client)
            self.timers = [await broker.client.send("timers", body, delay=3600) for body in (b"sound", b"timer-two")]
            await hold(broker.client, b"first-message", b"second-message", b"third-message")

        self.run(prepare, retention=SHORT_S)

    def run(self, use, **options):
        async def serve():
            async with mqcluster.embed(self.path, listen=self.address, **options) as broker:
                await broker.client.admin.topics()
                return await use(broker)

        return trio.run(serve)

    def check(self, *kept, timers=2):
        async def go_on(broker):
            client = broker.client
            assert sum(lane.waiting for lane in await client.admin.schedule_status()) == timers
            await client.cancel(self.timers[0].id)
            assert (await client.send("orders", b"new")).offset == 3
            assert await read_bodies(client, "orders", group="billing") == [*kept, b"new"]
            await client.admin.scrub()

        invoke("verify", self.path)
        self.run(go_on)


@pytest.fixture
def stopped(tmp_path, quick_cuts):  # noqa: F811
    return Stopped(tmp_path / "data")


@pytest.mark.parametrize("lost", [None, "identity"])
def test_a_truncated_log_verifies_and_recovers_without_its_first_configuration(stopped, lost):
    assert not json.loads(invoke("verify", stopped.path, "--json").stdout)["damaged"]
    if lost:
        (stopped.path / lost).unlink()
    invoke("recover", stopped.path, "--yes")
    stopped.check(b"first-message", b"second-message", b"third-message")


def test_a_truncated_log_cannot_rebuild_its_state_store(stopped):
    (stopped.path / "state.db").unlink()
    assert "only a backup" in invoke("verify", stopped.path, status=1).stderr
    before = sorted(os.listdir(stopped.path))
    assert "cannot rebuild" in invoke("recover", stopped.path, "--yes", status=1).stderr
    assert sorted(os.listdir(stopped.path)) == before


def test_damage_in_a_truncated_log_is_cut_past_even_if_recovery_is_interrupted(stopped, tmp_path, monkeypatch):
    flip(stopped.path, b"timer-two")
    flip(stopped.path, b"second-message")
    assert "what follows the damage" in invoke("verify", stopped.path, status=1).stderr
    original = stopped.path.rename(tmp_path / "original")
    for stop_at in range(100):
        shutil.copytree(original, stopped.path)
        syncs = iter(range(1000))

        def sync(fd, syncs=syncs, stop_at=stop_at):
            if next(syncs) == stop_at:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", sync)
            patch.setattr(os, "fdatasync", sync)
            finished = CliRunner().invoke(main, ["recover", str(stopped.path), "--yes"]).exit_code == 0
        if not finished:
            invoke("recover", stopped.path, "--yes")
        stopped.check(b"third-message", timers=1)
        shutil.rmtree(stopped.path)
        if finished:
            break
    assert 10 < stop_at < 99
