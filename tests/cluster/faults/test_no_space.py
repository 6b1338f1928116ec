"""The disk fills just as a broker needs a file. It must wait, and go on by itself."""

import errno
import os
from contextlib import asynccontextmanager

import pytest
import trio
from faultsuite.cluster import open_group
from faultsuite.seams.disk import SEGMENT_BYTES

import mqcluster
from mqcluster.protocol.net.address import free_addresses
from mqcluster.storage.segments import Segments


@pytest.fixture
def refusals(monkeypatch):
    """A list of errors, one of which each allocation raises until none is left. Free space looks plentiful."""
    errors, allocate = [], os.posix_fallocate

    def allocate_or_refuse(*arguments):
        if errors:
            raise OSError(errors.pop(), "no space")
        allocate(*arguments)

    monkeypatch.setattr(os, "posix_fallocate", allocate_or_refuse)
    monkeypatch.setattr(Segments.__init__, "__defaults__", (SEGMENT_BYTES,))
    return errors


async def bodies(client):
    async with client.subscribe("t", idle=0.1) as subscription:
        return [message.body async for message in subscription]


async def test_the_writer_waits_for_a_file_that_it_cannot_allocate(tmp_path, refusals):
    (address,), body = free_addresses(1), os.urandom(SEGMENT_BYTES)
    async with mqcluster.embed(tmp_path, listen=address) as broker:
        await broker.wait_until_voting()
        refusals += [errno.ENOSPC, errno.EDQUOT]
        await broker.client.send("t", body)
        assert not refusals
        assert await bodies(broker.client) == [body]


async def test_a_starting_broker_waits_for_space(tmp_path, refusals):
    (address,) = free_addresses(1)
    async with mqcluster.embed(tmp_path, listen=address) as broker:
        await broker.client.send("t", b"kept")
    refusals += [errno.ENOSPC] * 2
    async with mqcluster.embed(tmp_path, listen=address) as broker:
        assert await bodies(broker.client) == [b"kept"]
    assert not refusals


@asynccontextmanager
async def full_until_noticed(group, victim):
    with group.switches.throw({("disk_full", victim): True}):
        yield
        await group.until(
            "the broker to wait", lambda: group.crashes() or "waits for space" in group.log_file(victim).read_text()
        )
        assert not group.crashes(), group.log_file(victim).read_text()
    group.log_file(victim).write_text("")


async def test_a_repair_and_a_snapshot_wait_for_space(tmp_path):
    async with open_group(tmp_path, 3) as group:
        await group.client.send("t", bytes(2 * SEGMENT_BYTES))
        await group.until_repaired()
        victim = group.members[0]
        first, *_ = sorted(group.data_dir(victim).glob("*.log"))
        await group.stop(victim)
        sound = await trio.Path(first).read_bytes()
        async with full_until_noticed(group, victim):
            os.truncate(first, 100)
            group.start(victim)
        await group.until_repaired()
        assert await trio.Path(first).read_bytes() == sound

        group.kill(victim)
        async with full_until_noticed(group, victim):
            for path in group.data_dir(victim).glob("*.log"):
                path.unlink()
            (group.data_dir(victim) / "state.db").unlink()
            group.start(victim)
        await group.until_repaired()
        assert await trio.Path(first).read_bytes() == sound
