"""After a failed sync and a restart, what a data directory reads as is what a power cut leaves of it."""

import errno
import os
import resource
import sys
from contextlib import closing, contextmanager
from random import Random

import pytest
from simulation.disk import MemoryDisk
from support import free_addresses

import mqcluster
from mqcluster.cluster.recovery.recover import make_plan, recover
from mqcluster.protocol.errors import BrokerFailed
from mqcluster.storage.directory import lock_directory
from mqcluster.storage.disk import Disk, File
from mqcluster.storage.identity import Identity, save_identity
from mqcluster.storage.leaves import STATE_FILE, WAL_FILE
from mqcluster.storage.records import COMMANDS, Mark, make_entry
from mqcluster.storage.recovery import truncate_tail
from mqcluster.storage.rewriting import COPY_NOTE_SUFFIX, rewrite_unsynced
from mqcluster.storage.segments import Segments
from mqcluster.storage.snapshot_writer import LogCopy
from mqcluster.storage.state import Store
from mqcluster.storage.verify import examine
from mqcluster.storage.watermark import WATERMARK_FILE, reset_watermark

SEGMENT_BYTES = 512
FIRST = make_entry(0, 1, 1, COMMANDS, [b"a" * 700])
SECOND = make_entry(FIRST.end, 2, 1, COMMANDS, [b"b" * 900])


def new_log():
    segments = Segments(MemoryDisk(), SEGMENT_BYTES)
    save_identity(segments.disk, Identity("me"))
    segments.write(0, FIRST.record)
    truncate_tail(segments, 0, FIRST.end)
    return segments


def vote(segments):
    save_identity(segments.disk, Identity("me", term=2, voted_for="you"))


def move_the_watermark(segments):
    reset_watermark(segments.disk, 0)


def append(segments):
    segments.write(SECOND.address, SECOND.record)
    segments.sync()


def append_without_a_watermark(segments):
    segments.disk.remove(WATERMARK_FILE)
    append(segments)


def mend(segments):
    for address in (100, 600):
        segments.disk.flip_bit(address, SEGMENT_BYTES)
    copy = LogCopy(segments)
    copy.store(FIRST.record)
    copy.sync()


def checkpoint(segments):
    """Write the state store's files in SQLite's order."""
    for name in (WAL_FILE, STATE_FILE):
        file = segments.disk.open(name, writable=True)
        file.write(0, b"pages" * 100)
        file.sync()
    segments.disk.open(WAL_FILE, writable=True).truncate(0)


def contents(disk):
    return {name: bytes(file.data) for name, file in disk.files.items() if not name.endswith(COPY_NOTE_SUFFIX)}


def after_each_failed_sync(work):
    """Yield a disk for each sync that `work` makes, on which that one has failed."""
    for syncs in range(100):
        segments = new_log()
        segments.disk.syncs_left = syncs
        try:
            work(segments)
        except OSError:
            yield segments.disk
        else:
            assert syncs > 0
            return


@pytest.mark.parametrize("work", [vote, move_the_watermark, mend, checkpoint, append_without_a_watermark])
def test_what_reads_back_after_a_failed_sync_survives_a_power_cut(work):
    for disk in after_each_failed_sync(work):
        before = contents(disk)
        rewrite_unsynced(Segments(disk, SEGMENT_BYTES))
        disk.sync()
        disk.lose_power(Random(0))
        assert contents(disk) == before


def test_a_record_that_reads_back_survives_also_if_the_first_rewriting_fails():
    *_, disk = after_each_failed_sync(append)
    segments = Segments(disk, SEGMENT_BYTES)
    disk.syncs_left = 4  # those of the identity, the watermark and the record's first two files
    with pytest.raises(OSError, match="Input/output error"):
        rewrite_unsynced(segments)
    rewrite_unsynced(segments)
    disk.lose_power(Random(0))
    assert [entry.record for entry in segments.scan(0, SECOND.end)] == [FIRST.record, SECOND.record]


def test_a_copy_keeps_a_note_only_of_the_file_that_it_has_not_synced():
    segments = new_log()
    copy = LogCopy(segments)
    copy.store(FIRST.record + SECOND.record)
    assert [name for name in segments.disk.names() if COPY_NOTE_SUFFIX in name] == ["0000000000000600.log.copying"]
    copy.finish(SECOND.end)
    assert not any(COPY_NOTE_SUFFIX in name for name in segments.disk.names())


@pytest.mark.parametrize("direct", [True, False])
@pytest.mark.parametrize("size_bytes", [0, 32, 8192, 2_500_001])
def test_rewriting_a_real_file_writes_its_pages_and_changes_nothing(tmp_path, monkeypatch, size_bytes, direct):
    data = Random(0).randbytes(size_bytes)
    written = []
    (tmp_path / "file").write_bytes(data)

    def open_(path, flags, *rest, real=os.open):
        if flags & os.O_DIRECT and not direct:
            raise OSError(errno.EINVAL, "refused")
        return real(path, flags, *rest)

    def pwrite(fd, piece, offset, real=os.pwrite):
        written.append(bytes(piece))
        return real(fd, piece, offset)

    monkeypatch.setattr(os, "open", open_)
    monkeypatch.setattr(os, "pwrite", pwrite)
    with Disk(tmp_path).open("file", writable=True) as file:
        file.rewrite(7, sys.maxsize)
    assert b"".join(written)[:size_bytes] == data
    assert (tmp_path / "file").read_bytes() == data


def fail(*_):
    raise OSError(errno.EIO, os.strerror(errno.EIO))


async def test_a_broker_does_not_start_until_it_has_written_its_files_again(tmp_path, monkeypatch):
    save_identity(Disk(tmp_path), Identity("me"))
    monkeypatch.setattr(File, "rewrite", fail)
    with pytest.raises(BrokerFailed, match=r"Input/output error\. Check"):
        async with mqcluster.embed(tmp_path, listen=free_addresses(1)[0]):
            pass


async def test_a_recovery_does_not_end_until_it_has_written_the_files_again(tmp_path, monkeypatch):
    async with mqcluster.embed(tmp_path, listen=free_addresses(1)[0]) as broker:
        await broker.client.send("t", b"x")
    disk = Disk(tmp_path)
    plan = make_plan(disk, examine(disk, lambda *_: None), None)
    monkeypatch.setattr(File, "rewrite", fail)
    with pytest.raises(OSError, match="Input/output error"):
        recover(disk, plan, lambda *_: None)


def test_the_parents_of_a_new_directory_are_synced_again_after_a_failure(tmp_path, monkeypatch):
    path = tmp_path / "new" / "data"
    synced = []
    monkeypatch.setattr(Disk, "sync", fail)
    with pytest.raises(BrokerFailed), lock_directory(path):
        pass
    monkeypatch.setattr(Disk, "sync", lambda disk: synced.append(disk.path))
    with lock_directory(path):
        assert synced[:2] == [path.parent, tmp_path]


@contextmanager
def no_file_grows_past(size_bytes):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_checkpoint_that_failed_keeps_its_wal_until_the_store_is_written_again(tmp_path):
    def save(store, index, rows):
        for row in range(rows):
            store.put(b"t%d-%04d" % (index, row), bytes(3000))
        store.checkpoint(Mark(index, 1, index))

    with closing(Store.open(Disk(tmp_path), create=True)) as store:
        save(store, 1, rows=600)
        with no_file_grows_past((tmp_path / STATE_FILE).stat().st_size), pytest.raises(BrokerFailed):
            save(store, 2, rows=50)
    assert (tmp_path / WAL_FILE).stat().st_size > 0
    rewrite_unsynced(Segments(Disk(tmp_path)))
    with closing(Store.open(Disk(tmp_path))) as store:
        assert (store.checkpointed.index, len(list(store.scan(b"t", b"u")))) == (2, 650)
    assert not (tmp_path / WAL_FILE).exists()
