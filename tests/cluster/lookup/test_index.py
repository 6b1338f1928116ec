"""The index is derived: whatever happens to its files, or to its broker, the answers stay the same."""

import shutil
import time
from contextlib import asynccontextmanager

import pytest
import trio
from click.testing import CliRunner
from support import PATIENCE_S, find_leader, lone_broker, until

import mqcluster
from mqcluster.cli.main import main
from mqcluster.cluster.handlers import send_checks
from mqcluster.cluster.lookup import indexer
from mqcluster.cluster.lookup.extract import hash_keys
from mqcluster.protocol.net.address import free_addresses
from mqcluster.storage.disk import Disk
from tests.cluster.lookup.asking import check_found, ids, index_files, send_numbered
from tests.cluster.retention.cutting import service_of


@pytest.fixture
def reopen(tmp_path):
    """Opens the same group of one, each time that it is called."""
    (address,) = free_addresses(1)

    @asynccontextmanager
    async def opened():
        async with mqcluster.embed(tmp_path / "data", listen=address) as broker:
            yield broker.client

    yield opened
    shutil.rmtree(tmp_path)


async def invoke(*arguments):
    result = await trio.to_thread.run_sync(CliRunner().invoke, main, list(map(str, arguments)))
    assert result.exit_code == 0, result.output


def flip_entries(path):
    data = path.read_bytes()
    path.write_bytes(data[:4104] + bytes(byte ^ 1 for byte in data[4104:]))


DAMAGE = {
    "missing": lambda path: path.unlink(),
    "not to be opened": lambda path: (path.unlink(), path.symlink_to(path.name)),  # root may open any mode
    "empty": lambda path: path.write_bytes(b""),
    "zeros": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "cut off": lambda path: path.write_bytes(path.read_bytes()[:-8]),
    "flipped entries": flip_entries,
    "another's bytes": lambda path: path.write_bytes(index_files(path.parent)[0].read_bytes()),
}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_damaged_file_is_made_again_whether_the_broker_runs_or_not(tmp_path, reopen, damage):
    async with reopen() as client:
        sent = await send_numbered(client, range(18))
        await check_found(client, sent)
        before = {path: path.read_bytes() for path in index_files(tmp_path / "data")}
        DAMAGE[damage](list(before)[1])
        await check_found(client, sent)
        DAMAGE[damage](list(before)[2])
        await client.admin.scrub()
        assert {path: path.read_bytes() for path in index_files(tmp_path / "data")} == before
    DAMAGE[damage](list(before)[3])
    await invoke("verify", tmp_path / "data")
    async with reopen() as client:
        await check_found(client, sent)


async def test_a_directory_without_an_index_has_its_old_messages_found(tmp_path, reopen):
    async with reopen() as client:
        sent = await send_numbered(client, range(10))
        await check_found(client, sent)
    for path in index_files(tmp_path / "data"):
        path.unlink()
    async with reopen() as client:
        await client.send("orders", b"plain")
        await check_found(client, sent | await send_numbered(client, range(10, 13)))


async def test_the_files_of_another_group_are_not_believed(tmp_path, reopen):
    async with lone_broker(tmp_path / "other") as other:
        await check_found(other.client, await send_numbered(other.client, range(10, 20)))
        foreign = {path.name: path.read_bytes() for path in index_files(tmp_path / "other")}
    async with reopen() as client:
        sent = await send_numbered(client, range(20, 32))
    for path in index_files(tmp_path / "data"):
        path.unlink()
    for name, data in foreign.items():
        (tmp_path / "data" / name).write_bytes(data)
    async with reopen() as client:
        await check_found(client, sent)


async def test_a_restored_backup_has_its_messages_found(tmp_path, client):
    sent = await send_numbered(client, range(10))
    await check_found(client, sent)
    await client.admin.backup(tmp_path / "backup")
    (address,) = free_addresses(1)
    await invoke("restore", tmp_path / "backup", "--data-dir", tmp_path / "new", "--listen", address)
    async with mqcluster.embed(tmp_path / "new", listen=address) as new:
        await check_found(new.client, sent)
    shutil.rmtree(tmp_path / "new")


async def test_a_new_leader_finds_everything_also_after_it_lost_its_disk(group):
    async with mqcluster.connect(group.addresses) as client:
        sent = await send_numbered(client, range(9))
        await group.stop(old := await find_leader(client), abruptly=True)
        sent |= await send_numbered(client, range(9, 12))
        await check_found(client, sent)
        shutil.rmtree(group.data_dir(old))
        await group.start(old)
        await group.brokers[old].wait_until_voting()
        await client.admin.transfer(old)
        await check_found(client, sent)


async def test_a_leader_without_a_majority_does_not_answer(group):
    async with mqcluster.connect(group.addresses) as client:
        await send_numbered(client, [1])
        leader = await find_leader(client)
    async with mqcluster.connect(leader, timeout=0.5) as client:
        await until(lambda: client._cluster.groups)
        await group.stop(*set(group.addresses) - {leader}, abruptly=True)
        with pytest.raises(mqcluster.Unavailable):
            await ids(client, "2")


async def test_the_index_is_built_unasked_and_reads_no_plain_send(tmp_path, broker, client, monkeypatch):
    monkeypatch.setattr(indexer, "_TABLE_SPAN_BYTES", 2000)
    index, log = service_of(broker).index, service_of(broker).node.log
    await send_numbered(client, range(9))
    await until(lambda: index.covered == log.applied.end and len(index_files(tmp_path / "broker")) == 2)
    sizes, read_entries = [], indexer.read_entries

    async def measured(*arguments):
        entries = await read_entries(*arguments)
        sizes.extend(entry.end - entry.address for entry in entries)
        return entries

    monkeypatch.setattr(indexer, "read_entries", measured)
    sent = {}
    for number in range(10, 15):
        await client.send("orders", bytes(20_000))
        sent |= await send_numbered(client, [number])
    await check_found(client, sent)
    assert 0 < max(sizes) < 1000


async def test_an_index_that_is_far_behind_says_so_and_does_not_guess(broker, client, monkeypatch):
    resume, read_entries = trio.Event(), indexer.read_entries

    async def stalled(*arguments):
        await resume.wait()
        return await read_entries(*arguments)

    monkeypatch.setattr(indexer, "read_entries", stalled)
    monkeypatch.setattr("mqcluster.cluster.handlers.lookups._INDEX_WAIT_S", 0.01)
    sent = await send_numbered(client, [1])
    async with mqcluster.connect(broker.address, timeout=1) as hasty:
        with pytest.raises(mqcluster.Unavailable, match="building its look-up index"):
            await ids(hasty, "1")
    resume.set()
    await check_found(client, sent)


async def test_on_a_full_disk_the_index_waits_and_a_look_up_says_why(tmp_path, broker, client, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(service_of(broker).node.health, "refresh", lambda: None)  # or the sends would be refused
        patch.setattr(Disk, "free_bytes", lambda disk: 0)
        sent = await send_numbered(client, range(9))
        with pytest.raises(mqcluster.DiskFull, match="look-up index"):
            await ids(client, "8")
        assert index_files(tmp_path / "broker") == []
    await check_found(client, sent)


@pytest.mark.parametrize(("records", "keys_in_each"), [(40, 1), (1, 40)], ids=["many records", "many keys"])
async def test_other_tasks_run_while_the_index_catches_up(broker, client, monkeypatch, records, keys_in_each):
    hashed, seen, resume, advance = [], {0}, trio.Event(), indexer.Index._advance

    async def held(*arguments):
        if not resume.is_set():
            await resume.wait()
        await advance(*arguments)

    def slowly(key):
        hashed.append(key)
        time.sleep(0.0001)  # a third of a turn
        return key

    monkeypatch.setattr(indexer.Index, "_advance", held)
    monkeypatch.setattr(send_checks, "_KEY_HASHES_BYTES", 0)  # as for a large batch, which the leader does not hash
    monkeypatch.setattr(indexer, "hash_keys", lambda keys: hash_keys(map(slowly, keys)))
    for name, value in {"TABLE_ENTRIES": 1000, "_PART_TERMS": 1, "_BURST_SLICE_S": 0}.items():
        monkeypatch.setattr(indexer, name, value)
    for _ in range(records):
        await client.send("orders", bytes(20_000))
        await client.send("orders", b"", keys=list(map(str, range(keys_in_each))))
    resume.set()
    with trio.fail_after(PATIENCE_S):
        while len(hashed) < 40:
            await trio.lowlevel.checkpoint()
            seen.add(len(hashed))
    assert len(seen) > 5
