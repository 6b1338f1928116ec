"""A broker that cannot go on stops with one error that says what to do."""

import errno
import threading
from contextlib import closing
from types import SimpleNamespace

import pytest
import trio
from faultsuite.nemeses.damage import flip_bit

import mqcluster
from mqcluster.protocol.net.address import free_addresses
from mqcluster.protocol.util.tasks import background
from mqcluster.storage.disk import Disk
from mqcluster.storage.identity import load_identity
from mqcluster.storage.log import Round
from mqcluster.storage.records import NO_OP, make_entry
from mqcluster.storage.segments import Segments
from mqcluster.storage.state import Store
from mqcluster.storage.writer import LogWriter


async def test_a_file_error_in_a_background_task_is_one_plain_error(tmp_path, monkeypatch):
    def fail(self):
        raise OSError(errno.EIO, "Input/output error")

    with pytest.raises(mqcluster.BrokerFailed, match="cannot use the data directory"), trio.fail_after(30):
        async with mqcluster.embed(tmp_path, listen=free_addresses(1)[0]) as broker:
            await broker.client.send("t", b"x")
            monkeypatch.setattr(Disk, "free_bytes", fail)
            await trio.sleep_forever()


async def test_a_group_of_one_stops_at_a_damaged_message_without_serving_it(tmp_path):
    received = []
    with pytest.raises(mqcluster.Damaged, match=r"no peer to repair it from.*mqcluster verify"), trio.fail_after(30):
        async with mqcluster.embed(tmp_path, listen=free_addresses(1)[0]) as broker:
            await broker.client.send("t", b"a payment")
            (segment,) = tmp_path.glob("*.log")
            with segment.open("rb") as file:
                flip_bit(segment, file.read(4096).index(b"a payment"))
            async with broker.client.subscribe("t") as subscription:
                received += await subscription.receive()
    assert not received


async def test_a_group_that_shrank_to_one_does_not_wait_for_the_peers_that_left(tmp_path):
    stays, leaves = peers = free_addresses(2)
    async with mqcluster.embed(tmp_path / "stays", listen=stays, peers=peers) as broker:
        async with mqcluster.embed(tmp_path / "leaves", listen=leaves, peers=peers):
            await broker.client.admin.leave(leaves)
        await broker.client.send("t", b"x")
    before = load_identity(Disk(tmp_path / "stays"))
    (tmp_path / "stays" / "state.db").unlink()

    with pytest.raises(mqcluster.Damaged, match="mqcluster verify"), trio.fail_after(10):
        async with mqcluster.embed(tmp_path / "stays", listen=stays, peers=peers):
            await trio.sleep_forever()
    assert load_identity(Disk(tmp_path / "stays")) == before


async def test_a_clean_stop_saves_a_checkpoint(tmp_path):
    async with mqcluster.embed(tmp_path, listen=free_addresses(1)[0]) as broker:
        await broker.client.send("t", b"x")
        (status,) = await broker.client.admin.status()
    with closing(Store.open(Disk(tmp_path))) as store:
        assert store.checkpointed.end == status.log_bytes


async def test_a_stop_does_not_hide_a_failed_write(tmp_path):
    """A stop that looked clean would go on to save a checkpoint."""
    writing, stopped = threading.Event(), threading.Event()

    def perform(work):
        writing.set()
        stopped.wait()
        raise OSError(errno.EIO, "Input/output error")

    writer = LogWriter(SimpleNamespace(segments=Segments(Disk(tmp_path)), perform=perform), lambda: None)
    writer.submit(Round(None, False, 1, [], make_entry(1, 1, 1, NO_OP), cached=True))
    with pytest.raises(mqcluster.BrokerFailed, match="Input/output error"):
        async with background() as nursery:
            nursery.start_soon(writer.run)
            await trio.to_thread.run_sync(writing.wait)
            nursery.cancel_scope.cancel()
            stopped.set()
