"""A broker's event loop never waits for a read of its log that the page cache may not hold."""

import threading

import pytest
from support import PATIENCE_S, find_leader, read_bodies, until

import mqcluster
from mqcluster.protocol.limits import MIB
from mqcluster.replication import log_reader
from mqcluster.storage import log
from mqcluster.storage.segments import Segments


@pytest.fixture
def reads_on_the_loop(monkeypatch):
    """Collect the address of each read of a log that is not made on a worker thread."""
    addresses = []
    read = Segments.read

    def watched(self, address, size_bytes):
        if threading.current_thread() is threading.main_thread():
            addresses.append(address)
        return read(self, address, size_bytes)

    monkeypatch.setattr(Segments, "read", watched)
    return addresses


async def test_sends_go_on_while_the_read_for_a_lagging_follower_hangs(group, monkeypatch):
    async with mqcluster.connect(group.addresses) as client:
        leader = await find_leader(client)
        follower = min(set(group.addresses) - {leader})
        await group.stop(follower)
        await client.send("t", bytes(MIB))
        node = group.brokers[leader]._broker.service.node
        read = node.log.segments.read
        may_finish = threading.Event()

        def hanging(address, size_bytes):
            assert threading.current_thread() is not threading.main_thread()
            may_finish.wait(PATIENCE_S)
            return read(address, size_bytes)

        monkeypatch.setattr(node.log.segments, "read", hanging)
        try:
            await group.start(follower)
            await until(lambda: node._reads._reads)
            await client.send("t", b"meanwhile")
            assert not any(each.done for each in node._reads._reads.values())
        finally:
            may_finish.set()
        await until(lambda: group.brokers[follower]._broker.service)
        await group.until_level()


async def test_entries_that_have_left_memory_are_applied_from_the_disk(group, reads_on_the_loop, monkeypatch):
    monkeypatch.setattr(log, "_CACHE_BYTES", 0)
    monkeypatch.setattr(log_reader, "_INLINE_BYTES", -1)
    bodies = [bytes([number]) for number in range(5)]
    async with mqcluster.connect(group.addresses) as client:
        for body in bodies:
            await client.send("t", body, queue=0)
        await group.until_level()
        assert await read_bodies(client, "t") == bodies
    assert not reads_on_the_loop


async def test_a_new_leader_reads_on_a_thread_what_it_wrote_past_the_cache(group, reads_on_the_loop):
    async with mqcluster.connect(group.addresses) as client:
        await client.send("t", b"old")
        await group.until_level()
        leader = await find_leader(client)
        old_end = group.brokers[leader]._broker.service.node.log.applied.end
        await group.stop(leader)
        reads_on_the_loop.clear()
        assert await read_bodies(client, "t") == [b"old"]
    assert not [address for address in reads_on_the_loop if address < old_end]
