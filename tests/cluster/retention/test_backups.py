"""`backup` and `restore`."""

import os
import stat

import pytest
import trio
from click.testing import CliRunner
from support import find_leader, lone_broker, read_all, take, until

import mqcluster
from mqcluster.cli.main import main
from mqcluster.cluster.recovery.restore import check_backup, restore
from mqcluster.protocol import snapshots
from mqcluster.protocol.codec import encode
from mqcluster.protocol.net.address import free_addresses
from mqcluster.replication import snapshot_transfer
from mqcluster.storage.sealed import seal
from tests.cluster.retention.cutting import SHORT_S, cut_past_now, fill, quick_cuts, service_of  # noqa: F401


async def invoke(*arguments, status=0):
    result = await trio.to_thread.run_sync(CliRunner().invoke, main, list(map(str, arguments)))
    assert result.exit_code == status, result.output
    return result.stderr


def quietly(*_):
    pass


def check(path):
    with path.open("rb") as file:
        check_backup(file, quietly)


async def test_a_cut_log_is_restored_with_its_offsets_timers_transactions_and_dead_letters(tmp_path):
    path, (address,) = tmp_path / "backup", free_addresses(1)
    async with lone_broker(tmp_path / "old", retention=SHORT_S) as old:
        client = old.client
        await client.admin.create_topic("orders", 1)
        await client.admin.update_group("billing", max_retries=0, topic="orders", tags="*")
        timer = await client.send("orders", b"timer", delay=3600)
        async with client.transaction("orders", b"half", producer_group="shop") as half:
            half.defer()
        await cut_past_now(old)
        await client.send_batch("orders", [b"acked", b"dead", b"unread"])
        async with client.subscribe("orders", group="billing") as messages:
            acked, dead = await take(messages, 2)
            acked.ack(), dead.retry()
        receipt = await client.send("orders", b"last", dedup_key="k")
        info = await client.admin.backup(path)
        old_id = (await client.admin.status())[0].id
    assert (stat.S_IMODE(path.stat().st_mode), path.stat().st_size) == (0o600, info.size_bytes)

    options = ("--data-dir", tmp_path / "new", "--listen", address, "--broker-group", "renamed")
    assert "Restored group 'renamed'" in await invoke("restore", path, *options)
    await invoke("verify", tmp_path / "new")
    async with mqcluster.embed(tmp_path / "new", listen=address) as new:
        client = new.client
        await client.admin.commit_transaction(half.id)
        await client.cancel(timer.id)
        assert (await client.send("orders", b"last", dedup_key="k")).id == receipt.id
        read = await read_all(client, "orders", group="billing")
        assert [(m.offset, m.body) for m in read] == [(2, b"unread"), (3, b"last"), (4, b"half")]
        assert [letter.message.body for letter in await client.admin.dead_letters("billing")] == [b"dead"]
        assert (await client.admin.status())[0].id != old_id


async def test_a_backup_that_is_cut_off_or_damaged_anywhere_is_refused_before_anything_is_written(client, tmp_path):
    await client.send("orders", b"message")
    await client.admin.backup(path := tmp_path / "backup")
    whole = path.read_bytes()
    flipped = (whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole)))
    for spoiled in (*(whole[:size] for size in range(len(whole))), *flipped, whole + b"\n"):
        path.write_bytes(spoiled)
        with path.open("rb") as file, pytest.raises(mqcluster.Error, match="backup"):
            restore(file, tmp_path / "new", "127.0.0.1:1", quietly)
        assert not (tmp_path / "new").exists()
    assert "follows its end" in await invoke("restore", path, "--check", status=1)
    path.write_bytes(whole[:8] + b"\3" + whole[9:])
    with pytest.raises(mqcluster.Error, match="backup format 3"):
        check(path)


@pytest.mark.parametrize(
    ("kind", "content"),
    [
        (snapshots.STATE, 7),
        (snapshots.STATE, [seal(7)]),
        (snapshots.STATE, [seal(([], b"", (), ()))]),
        (snapshots.STATE, [seal((b"", b"\xff", (b"key",), ()))]),
        (9, ()),
    ],
)
def test_a_malformed_part_with_a_sound_checksum_is_refused(tmp_path, kind, content):
    crc = 0
    with (tmp_path / "backup").open("w+b") as file:
        snapshots.write_preamble(file)
        for part_kind, value in ((snapshots.HEAD, (0, (0, 0, 0))), (kind, content), (snapshots.END, ())):
            crc = snapshots.chained(crc, part_kind, encode(value))
            snapshots.write_part(file, part_kind, crc, encode(value))
        with pytest.raises(mqcluster.Error, match=r"backup .* is malformed \(.*(tuple is|rows are|kind 9)"):
            restore(file, tmp_path / "new", "127.0.0.1:1", quietly)
    assert os.listdir(tmp_path / "new") == ["lock"]


async def test_nothing_is_overwritten_unasked(client, tmp_path):
    (path := tmp_path / "backup").write_bytes(b"earlier")
    with pytest.raises(mqcluster.Conflict):
        await client.admin.backup(path)
    assert path.read_bytes() == b"earlier"
    await client.admin.backup(path, overwrite=True)
    assert "is not empty" in await invoke("restore", path, "--data-dir", tmp_path / "broker", status=1)


async def test_a_restore_that_fails_leaves_nothing(client, tmp_path):
    await client.admin.backup(path := tmp_path / "backup")

    def interrupt(doing, done_bytes):
        if doing == "Replaying the log":
            raise KeyboardInterrupt

    with path.open("rb") as file, pytest.raises(KeyboardInterrupt):
        restore(file, tmp_path / "new", "127.0.0.1:1", interrupt)
    assert os.listdir(tmp_path / "new") == ["lock"]


@pytest.fixture
def stall(monkeypatch):
    """Hold every copy after its first part. It gives two events: a copy has begun, and copies may go on."""
    begun, go_on, real_send = trio.Event(), trio.Event(), snapshot_transfer._Parts.send

    async def send(*arguments):
        await real_send(*arguments)
        begun.set()
        await go_on.wait()

    monkeypatch.setattr(snapshot_transfer._Parts, "send", send)
    return begun, go_on


async def test_a_backup_that_is_cancelled_leaves_no_file(client, tmp_path, stall):
    (folder := tmp_path / "backups").mkdir()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(client.admin.backup, folder / "backup")
        await stall[0].wait()
        assert not (folder / "backup").exists()
        nursery.cancel_scope.cancel()
    assert os.listdir(folder) == []


async def test_a_cut_does_not_overtake_a_backup(tmp_path, stall):
    async with lone_broker(tmp_path / "old", retention=SHORT_S) as broker, trio.open_nursery() as nursery:
        await broker.client.admin.create_topic("orders")
        await broker.client.admin.update_group("billing", topic="orders", tags="*")
        await broker.client.send("orders", b"in the backup")
        nursery.start_soon(broker.client.admin.backup, tmp_path / "backup")
        await stall[0].wait()
        await broker.client.admin.delete_group("billing")
        await fill(broker.client)
        node = service_of(broker).node
        await until(lambda: node.store.checkpointed_gaps.log_start > 2 * node.log.segments.segment_bytes)
        await trio.sleep(0.2)
        stall[1].set()
    assert b"in the backup" in (tmp_path / "backup").read_bytes()


async def test_a_backup_starts_again_at_the_next_leader(group, tmp_path, stall):
    async with mqcluster.connect(group.addresses) as client, trio.open_nursery() as nursery:
        await client.send("orders", b"in the backup")
        leader = await find_leader(client)
        nursery.start_soon(client.admin.backup, tmp_path / "backup")
        await stall[0].wait()
        await group.stop(leader, abruptly=True)
        stall[1].set()
    check(tmp_path / "backup")
    assert b"in the backup" in (tmp_path / "backup").read_bytes()
