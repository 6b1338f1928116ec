"""The offline comparison, on copies of a real data directory."""

import shutil
from contextlib import closing

import pytest
import trio
from faultsuite.checkers.replicas import replicas
from faultsuite.nemeses.damage import flip_bit
from faultsuite.seams.disk import SEGMENT_BYTES

import mqcluster
from mqcluster.protocol.net.address import free_addresses
from mqcluster.storage.disk import Disk
from mqcluster.storage.segments import Segments
from mqcluster.storage.state import Store


@pytest.fixture
def twins(tmp_path, monkeypatch):
    """Two identical data directories, and a function that sends one more message through either."""
    monkeypatch.setattr(Segments.__init__, "__defaults__", (SEGMENT_BYTES,))
    (address,) = free_addresses(1)

    async def send(data_dir, body):
        async with mqcluster.embed(data_dir, listen=address) as broker:
            await broker.client.send("t", body)

    trio.run(send, tmp_path / "a", b"first")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    return tmp_path / "a", tmp_path / "b", lambda *arguments: trio.run(send, *arguments)


def test_a_replica_that_is_only_behind_agrees(twins):
    a, b, send = twins
    send(a, b"second")
    assert list(replicas([a, b])) == []


def test_logs_that_parted_are_flagged(twins):
    a, b, send = twins
    send(a, b"one thing")
    send(b, b"another")
    (violation,) = replicas([a, b])
    assert "differ in the record" in violation


def test_a_row_that_differs_is_flagged(twins):
    a, b, _ = twins
    with closing(Store.open(Disk(b))) as store:
        store.table(b"e", object).put(b"stray", 1)
        store.checkpoint(store.checkpointed)
    (violation,) = replicas([a, b])
    assert "the states differ" in violation


@pytest.mark.parametrize("name", ["0000000000000000.log", "state.db", "identity", "watermark"])
def test_damage_that_is_left_is_flagged(twins, name):
    a, b, _ = twins
    flip_bit(b / name, 1)
    (violation,) = replicas([a, b])
    assert "b is still damaged" in violation
