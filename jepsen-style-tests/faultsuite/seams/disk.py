"""Replaces the broker's file seam with one that keeps an undo journal and obeys five switches.

("stall_sync", broker) holds every fsync, ("fail_sync", broker) fails it, and ("disk_full", broker) leaves no
free space. ("stall_large_sync", broker) holds the fsync of a file with that many bytes unsynced, or more.
("disk_nearly_full", broker) reports less free space than the default `--min-free`, and fails no write.
Advice to drop the cache leaves stranded pages in it, as Linux does with those that are in use.
SQLite's files suffer the same, except that their creation and removal are durable at once.
"""

import errno
import mmap
import os
import threading
import time
from collections import defaultdict

from faultsuite.seams.sqlite import SqliteFile, can_intercept_sqlite, intercept_sqlite
from faultsuite.seams.switches import POLL_S
from faultsuite.seams.undo import PAGE_BYTES, UndoJournal
from mqcluster.cluster.lookup import indexer
from mqcluster.storage import disk
from mqcluster.storage.leaves import STATE_FILE
from mqcluster.storage.segments import Segments

# Small, so that a short run fills many files and has cold ones.
SEGMENT_BYTES = 512 * 1024
_INDEX_ENTRIES = 256
_NEARLY_FULL_BYTES = 400 * 1024 * 1024


def _error(number, kind=OSError):
    return kind(number, os.strerror(number))


def install_faulty_disk(switches, me, data_dir):
    journal = UndoJournal(data_dir)
    journal.resume()
    locks = defaultdict(threading.Lock)
    folder_lock = threading.Lock()
    real_remove = disk.Disk.remove
    real_rename = disk.Disk.rename
    real_sync = disk.Disk.sync
    real_free_bytes = disk.Disk.free_bytes

    def free_bytes(self):
        if switches.get("disk_full", me):
            return 0
        return _NEARLY_FULL_BYTES if switches.get("disk_nearly_full", me) else real_free_bytes(self)

    def before_sync():
        while switches.get("stall_sync", me):
            time.sleep(POLL_S)
        if switches.get("fail_sync", me):
            raise _error(errno.EIO)

    class Faulty:
        """Lets a file's unsynced writes be undone, and its writes and syncs be made to fail."""

        _freed_to = 0

        @property
        def _name(self):
            return os.path.basename(self.path)

        def write(self, offset, data, cached=True):
            with locks[self._name]:
                if self._lacks_space_for(offset + len(data)):
                    raise _error(errno.ENOSPC)
                journal.changing(self._name, offset, len(data), self.size(), self.read(offset, len(data)))
                super().write(offset, data, cached=cached)

        def truncate(self, size_bytes):
            with locks[self._name]:
                self._freed_to = self.size()
                journal.changing(self._name, size_bytes, 0, self.size(), self.read(size_bytes, self.size()))
                super().truncate(size_bytes)

        def sync(self):
            while (size_bytes := switches.get("stall_large_sync", me)) and self._has_unsynced(size_bytes):
                time.sleep(POLL_S)
            try:
                before_sync()
            except OSError:
                with locks[self._name]:
                    journal.sync_failed(self._name)
                raise
            with locks[self._name]:
                super().sync()
                journal.synced(self._name)

        def _has_unsynced(self, size_bytes):
            return journal.unsynced_bytes(self._name) >= size_bytes

        def _lacks_space_for(self, size_bytes):
            return switches.get("disk_full", me) and size_bytes > max(self.size(), self._freed_to)

    class File(Faulty, disk.File):
        """A file that the broker writes itself."""

        def __init__(self, path, *, writable):
            if writable and not os.path.exists(path):
                journal.creating(os.path.basename(path))
            super().__init__(path, writable=writable)

        def rewrite(self, offset, end):
            with locks[self._name]:
                start = offset - offset % PAGE_BYTES
                old = self.read(start, max(0, min(end, self.size()) - start))
                journal.changing(self._name, start, len(old), self.size(), old)
                super().rewrite(offset, end)

        def punch(self, offset, size_bytes):
            with locks[self._name]:
                journal.changing(self._name, offset, size_bytes, self.size(), self.read(offset, size_bytes))
                return super().punch(offset, size_bytes)

        def allocate(self, size_bytes):
            with locks[self._name]:
                if self._lacks_space_for(size_bytes):
                    raise _error(errno.ENOSPC, disk.NoSpace)
                journal.changing(self._name, 0, 0, self.size(), b"")
                super().allocate(size_bytes)

    class StateFile(Faulty, SqliteFile):
        """A file of the state store, which SQLite writes."""

    def remove(self, name):
        if name.startswith(STATE_FILE):
            journal.forget(name)
        elif (self.path / name).exists():
            journal.removing(name)
        real_remove(self, name)

    def rename(self, name, new_name):
        with folder_lock:
            if (self.path / name).exists():
                journal.renaming(name, new_name)
            real_rename(self, name, new_name)

    def sync(self):
        before_sync()
        with folder_lock:
            real_sync(self)
            if self.path.samefile(data_dir):
                journal.folder_synced()

    if can_intercept_sqlite():
        intercept_sqlite(data_dir, StateFile, on_remove=journal.forget)
    disk.File = File
    disk.Disk.remove = remove
    disk.Disk.rename = rename
    disk.Disk.sync = sync
    disk.Disk.free_bytes = free_bytes
    disk._DIRECT_BYTES = 2 * mmap.PAGESIZE  # so that a light load also writes past the page cache
    indexer.TABLE_ENTRIES = _INDEX_ENTRIES
    Segments.__init__.__defaults__ = (SEGMENT_BYTES,)
