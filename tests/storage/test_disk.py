"""Writes that go past the page cache leave the same bytes as those that go through it."""

import errno
import fcntl
import mmap
import os
import random
from unittest.mock import Mock

import pytest

from mqcluster.protocol.util import platforms
from mqcluster.storage import system_calls
from mqcluster.storage.disk import Disk
from mqcluster.storage.segments import Segments

MIB = 1024 * 1024


def append_and_compare(tmp_path):
    rng = random.Random(1)
    segments = Segments(Disk(tmp_path), 4 * MIB)
    written = b""
    for size_bytes in [MIB, 100, 300_001, 1, 2 * MIB + 5, mmap.PAGESIZE, 3 * MIB - 1, 262_144, 7]:
        data = rng.randbytes(size_bytes)
        segments.write(len(written), data, cached=False)
        segments.sync()
        written += data
        # This read also brings the zeros ahead into the cache, where the next write must replace them.
        assert segments.read(0, len(written) + 1000) == written + bytes(1000)
    segments.close()
    segments.uncache(0, len(written))
    assert segments.read(0, len(written)) == written


def failing_direct_open(monkeypatch, number):
    def open_(path, flags, *rest, real=os.open):
        if flags & os.O_DIRECT:
            raise OSError(number, os.strerror(number))
        return real(path, flags, *rest)

    monkeypatch.setattr(os, "open", open_)


def test_appends_of_any_size_at_any_offset_read_back(tmp_path):
    append_and_compare(tmp_path)


def test_a_file_system_that_refuses_direct_writes_gets_plain_ones(tmp_path, monkeypatch):
    failing_direct_open(monkeypatch, errno.EINVAL)
    append_and_compare(tmp_path)


def test_any_other_failure_is_raised(tmp_path, monkeypatch):
    failing_direct_open(monkeypatch, errno.EIO)
    with pytest.raises(OSError, match="Input/output error"):
        append_and_compare(tmp_path)


@pytest.fixture
def full_syncs(monkeypatch):
    """Take away the calls that macOS lacks. Give a mock of its `fcntl`."""
    for name in ("O_DIRECT", "fdatasync", "posix_fadvise", "posix_fallocate"):
        monkeypatch.delattr(os, name, raising=False)
    monkeypatch.setattr(system_calls, "HAS_DIRECT_WRITES", False)
    monkeypatch.setattr(platforms, "IS_MACOS", True)
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", Mock())
    monkeypatch.setattr(os, "fsync", Mock())
    return fcntl.fcntl


def test_macos_syncs_through_the_drives_cache(tmp_path, full_syncs):
    append_and_compare(tmp_path)
    assert {call.args[1] for call in full_syncs.mock_calls} == {51} and not os.fsync.called


def test_macos_falls_back_to_fsync_only_where_there_is_nothing_better(tmp_path, full_syncs):
    with Disk(tmp_path).open("file", writable=True) as file:
        full_syncs.side_effect = OSError(errno.EIO, "Input/output error")
        with pytest.raises(OSError, match="Input/output error"):
            file.sync()
        assert not os.fsync.called
        full_syncs.side_effect = OSError(errno.ENOTSUP, "Operation not supported")
        file.sync()
        assert os.fsync.called


def test_macos_allocates_without_touching_what_is_written(tmp_path, full_syncs):
    with Disk(tmp_path).open("file", writable=True) as file:
        file.write(0, b"kept")
        file.allocate(MIB + 10)
        assert file.read(0, 2 * MIB) == b"kept" + bytes(MIB + 6)
