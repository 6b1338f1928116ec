"""A broker whose state differs behind sound checksums is found and repaired, but only where a majority agrees."""

import logging
from contextlib import asynccontextmanager, closing

import pytest
import trio
import trio.lowlevel
from support import embedded_group, find_leader, read_bodies, until, until_all_follow

import mqcluster
from mqcluster.cli.commands.status import _as_lines
from mqcluster.gateway.http.metrics import Metrics
from mqcluster.protocol.util.tasks import background
from mqcluster.replication.raft.messages import ReplaceState
from mqcluster.storage import digest
from mqcluster.storage.checkpoints import Checkpointer
from mqcluster.storage.identity import load_identity
from mqcluster.storage.leaves import END_KEY, STATE_FILE, Leaves

BODIES = [b"first", b"second", b"third"]
SPAN_KEY = b"e" + (1).to_bytes(4) + (0).to_bytes(2)
BATCH_KEY = b"q" + SPAN_KEY[1:] + (2).to_bytes(8)
CHANGED = {SPAN_KEY: (0, 2)}
ADDED = {b"z" + (99).to_bytes(4): True}  # after every other row
LOST = {BATCH_KEY: None}


class Scene:
    """A group that holds three messages, and compares its states all the time."""

    def __init__(self, group, client):
        self.group = group
        self.client = client

    def broker(self, address):
        return self.group.brokers[address]._broker

    def rows(self, address):
        return dict(self.broker(address).service.node.store.scan(b"\1", END_KEY))

    def repairs(self):
        return {address: count for address in self.group.brokers if (count := self.broker(address).repairs)}

    async def roles(self):
        leader = await find_leader(self.client)
        return leader, *(address for address in self.group.addresses if address != leader)

    async def checkpoint(self):
        await self.group.until_level()
        for address in self.group.brokers:
            await self.broker(address).service.node.checkpointer.catch_up()

    def tamper(self, address, rows):
        """Write rows into a broker's file, with sound checksums."""
        with closing(Leaves(self.group.data_dir(address) / STATE_FILE)) as leaves:
            leaves.write({}, sorted(rows), rows)

    async def until_compared(self, times=3):
        leader = await find_leader(self.client)
        counters = self.broker(leader).metrics().counters
        target = counters.state_comparisons + times
        await until(lambda: counters.state_comparisons >= target)

    async def differing(self):
        (status,) = await self.client.admin.status()
        return {member.address for member in status.members if member.state_differs}

    async def until_repaired(self, *addresses):
        await until(lambda: all(self.broker(each).repairs and self.broker(each).service for each in addresses))
        await until_all_follow(self.client)
        await self.until_compared()
        assert await self.differing() == set()
        assert self.repairs() == dict.fromkeys(addresses, 1)


@asynccontextmanager
async def scene_of(tmp_path, size=3):
    async with (
        embedded_group(tmp_path / "group", size, state_check_interval=0.02) as group,
        mqcluster.connect(group.addresses) as client,
    ):
        await client.admin.create_topic("t", 1)
        for body in BODIES:
            await client.send("t", body)
        await until_all_follow(client)
        scene = Scene(group, client)
        await scene.checkpoint()
        yield scene


@pytest.fixture
async def scene(tmp_path):
    async with scene_of(tmp_path) as scene:
        yield scene


def mismatches(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.ERROR]


@pytest.mark.parametrize("rows", [CHANGED, ADDED, LOST], ids=["changed", "added", "lost"])
@pytest.mark.parametrize("role", ["leader", "follower"])
async def test_a_broker_with_a_wrong_row_is_repaired_and_stays_the_same_member(scene, caplog, role, rows):
    leader, follower, sound = await scene.roles()
    victim = leader if role == "leader" else follower
    member_id = scene.broker(victim).service.node.replica.id
    scene.tamper(victim, rows)
    await scene.until_repaired(victim)

    assert scene.rows(victim) == scene.rows(sound)
    assert scene.broker(victim).service.node.replica.id == member_id
    reports = mismatches(caplog)
    assert all(report.startswith(f"state mismatch: the state of {victim} differs") for report in reports)
    assert ("handing over the lead" in reports[0]) == (role == "leader")
    assert await find_leader(scene.client) != victim
    await scene.client.admin.transfer(victim)
    assert await read_bodies(scene.client, "t") == BODIES


@pytest.mark.parametrize("size", [2, 3])
async def test_without_a_majority_nothing_is_thrown_away(tmp_path, caplog, monkeypatch, size):
    """In the group of three, each slice by itself has a majority, and the first comparison is past one wrong row."""
    monkeypatch.setattr(digest, "SLICE_ROWS", 8)
    async with scene_of(tmp_path, size) as scene:
        leader, *followers = await scene.roles()
        check = scene.broker(leader).service.node.state_check
        await until(lambda: any(SPAN_KEY < answer.next_key < END_KEY for answer in check.answers.values()))
        for follower, rows in zip(followers, [CHANGED, ADDED], strict=False):
            scene.tamper(follower, rows)
        await scene.until_compared()
        assert "no majority of the group agrees" in mismatches(caplog)[-1]
        assert await scene.differing() == set(scene.group.addresses)
        assert "State mismatch at" in "".join(_as_lines(await scene.client.admin.status(), []))
        metrics = (await Metrics(scene.broker(leader)).render()).decode()
        assert f'member_state_differs{{broker_group="default",member="{leader}"}} 1.0' in metrics
        assert float(metrics.split('state_mismatches_total{broker_group="default"}')[1].split()[0]) > 0
        assert scene.repairs() == {}
        assert await read_bodies(scene.client, "t") == BODIES


async def test_repairs_wait_for_every_member_go_one_at_a_time_and_copy_from_the_majority(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    async with scene_of(tmp_path, 5) as scene:
        _, first, second, *_ = await scene.roles()
        await scene.group.stop(second)
        scene.tamper(first, ADDED)
        await until(lambda: f"the repair waits until {second} is back" in caplog.text)
        assert await scene.differing() == {first}
        assert scene.repairs() == {}

        scene.tamper(second, ADDED)
        await scene.group.start(second)
        await until(scene.repairs)
        while len(scene.repairs()) < 2 or not all(scene.broker(each).service for each in (first, second)):
            assert scene.broker(first).service or scene.broker(second).service
            await trio.lowlevel.checkpoint()
        await scene.until_repaired(first, second)
        offered = [line for line in caplog.messages if "; copying the data from" in line]
        assert len(offered) == 2 and not any(address in offered[0] for address in (first, second))
        copied = next(line for line in caplog.messages if line.startswith("copying the data of group"))
        assert copied.split()[-1] in offered[0]


async def test_a_broker_keeps_its_data_until_a_snapshot_has_all_that_it_acknowledged(scene, caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    leader, victim, other = await scene.roles()

    async def do_nothing(checkpointer):
        await trio.lowlevel.checkpoint()

    with monkeypatch.context() as patch:
        patch.setattr(Checkpointer, "checkpoint", do_nothing)
        await scene.client.send("t", b"in no checkpoint")
        scene.tamper(victim, ADDED)
        await until(lambda: all(f"{peer} has yet to checkpoint" in caplog.text for peer in (leader, other)))
        identity = load_identity(scene.broker(victim)._directory.disk)
        assert identity.snapshot_index == scene.broker(leader).service.node.log.last.index
        assert b"in no checkpoint" in (scene.group.data_dir(victim) / f"{0:016x}.log").read_bytes()
        await scene.group.stop(victim, abruptly=True)
    await scene.group.start(victim)
    await until_all_follow(scene.client)
    await scene.until_compared()
    assert scene.rows(victim) == scene.rows(leader)


async def test_only_the_present_leader_can_order_a_repair(scene):
    leader, follower, other = await scene.roles()
    node = scene.broker(follower).service.node
    term = node.replica.engine.term
    for sender, sender_term in ((leader, term - 1), (other, term)):
        node.received(scene.broker(sender).service.node.replica.id, ReplaceState(sender_term, (sender,)), b"")
    await scene.until_compared()
    assert scene.repairs() == {}


async def test_traffic_failovers_and_a_new_member_raise_no_alarm(scene, caplog, monkeypatch):
    monkeypatch.setattr(digest, "SLICE_ROWS", 100)
    client = scene.client

    async def send():
        while True:
            await client.send("busy", b"x")
            await client.send("busy", b"soon", delay=0.01)

    async with background() as nursery:
        nursery.start_soon(send)
        nursery.start_soon(lambda: client.consume("busy", lambda message: None, group="g"))
        await scene.until_compared()
        _, successor, replaced = await scene.roles()
        await client.admin.transfer(successor)
        await scene.group.stop(replaced, abruptly=True)
        (scene.group.data_dir(replaced) / STATE_FILE).unlink()
        await scene.group.start(replaced)
        await scene.group.brokers[replaced].wait_until_voting()
        await scene.until_compared(2)
    assert mismatches(caplog) == []
