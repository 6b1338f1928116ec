"""An undo journal of all that a broker has not synced, so that a power cut can really drop it.

It lies beside the data directory, and outlives the process as the page cache does. For a file NAME it has
NAME.writes (what the unsynced changes replaced), and until the folder is synced NAME.created, NAME.removed, or
NAME.renamed with the name that it had.

A sync fails as it does on Linux. The pages that it should have written are *stranded*: they read back, and count as
clean, so no later sync writes them unless they are changed again. NAME.stranded has what the disk holds in their place,
which an eviction or a power cut brings back.
"""

import os
import struct

SECTOR_BYTES = 512
PAGE_BYTES = 4096
_RECORD = struct.Struct("<QQQQ")  # offset, bytes changed, the file's size before, bytes saved


class UndoJournal:
    """What one broker's files held before their unsynced writes."""

    def __init__(self, data_dir):
        self.data_dir = data_dir
        self.folder = data_dir.with_suffix(".undo")
        self.folder.mkdir(parents=True, exist_ok=True)

    def resume(self):
        """Drop the half record that a kill may have left. Its change was never made."""
        for path in self.folder.glob("*.writes"):
            os.truncate(path, sum(_RECORD.size + len(old) for *_, old in _records(path)))

    def changing(self, name, offset, changed_bytes, size_bytes, old):
        with open(f"{self.folder}/{name}.writes", "ab", buffering=0) as file:
            file.write(_RECORD.pack(offset, changed_bytes, size_bytes, len(old)) + old)

    def unsynced_bytes(self, name):
        return sum(changed_bytes for _, changed_bytes, _, _ in self._writes(name))

    def synced(self, name):
        if stranded := self._stranded(name):
            self._save_stranded(name, _except(stranded, _changed_pages(self._writes(name))))
        (self.folder / f"{name}.writes").unlink(missing_ok=True)

    def sync_failed(self, name):
        """The file's size, and the blocks that a truncation freed, are in the file system's own journal, and stay."""
        records = self._writes(name)
        stranded = self._stranded(name)
        if records:
            data = bytearray((self.data_dir / name).read_bytes())
            for offset, changed_bytes, _, old in reversed(records):
                data[offset : offset + max(changed_bytes, len(old))] = old.ljust(changed_bytes, b"\0")
            failed = {page: stranded.get(page, data[page : page + PAGE_BYTES]) for page in _dirty_pages(records)}
            self._save_stranded(name, _except(stranded, _changed_pages(records)) | failed)
            (self.folder / f"{name}.writes").unlink()

    def evict(self, stays=lambda: False):
        """Drop a stopped broker's stranded pages, except those for which `stays()`. Return how many went."""
        count = 0
        for name in sorted(path.stem for path in self.folder.glob("*.stranded")):
            stranded = self._stranded(name)
            clean = _except(stranded, _changed_pages(self._writes(name)))
            evicted = {page: old for page, old in clean.items() if not stays()}
            if (self.data_dir / name).exists():
                with (self.data_dir / name).open("r+b", buffering=0) as file:
                    _put_back(file.fileno(), evicted)
            self._save_stranded(name, _except(stranded, evicted))
            count += len(evicted)
        return count

    def _writes(self, name):
        return _records(self.folder / f"{name}.writes")

    def _stranded(self, name):
        """Return what the disk holds of each stranded page, by its offset."""
        return {page: old for page, _, _, old in _records(self.folder / f"{name}.stranded")}

    def _save_stranded(self, name, pages):
        path = self.folder / f"{name}.stranded"
        temporary = self.folder / f"{name}.draft"
        if pages:
            temporary.write_bytes(
                b"".join(_RECORD.pack(page, 0, 0, len(old)) + old for page, old in sorted(pages.items()))
            )
            temporary.replace(path)
        else:
            path.unlink(missing_ok=True)

    def creating(self, name):
        (self.folder / f"{name}.created").touch()

    def forget(self, name):
        """Drop what is known of a file's contents."""
        self.synced(name)
        self._save_stranded(name, {})

    def removing(self, name):
        self.forget(name)
        if not (self.folder / f"{name}.created").exists():
            (self.folder / f"{name}.removed").unlink(missing_ok=True)
            os.link(self.data_dir / name, self.folder / f"{name}.removed")

    def renaming(self, name, new_name):
        earlier = self.folder / f"{name}.renamed"
        note = self.folder / f"{new_name}.renamed"
        earlier.replace(note) if earlier.exists() else note.write_text(name)
        self.synced(name)
        self._save_stranded(new_name, self._stranded(name))
        self._save_stranded(name, {})

    def folder_synced(self):
        for path in [*self.folder.glob("*.removed"), *self.folder.glob("*.created"), *self.folder.glob("*.renamed")]:
            path.unlink(missing_ok=True)

    def roll_back(self, survives=lambda: False):
        """Undo everything, except the sectors for which `survives()`. Return how many bytes had been written."""
        written_bytes = 0
        for name in sorted({path.stem for kind in ("writes", "stranded") for path in self.folder.glob(f"*.{kind}")}):
            if (self.data_dir / name).exists():
                written_bytes += self.unsynced_bytes(name)
                _undo(self.data_dir / name, self._writes(name), self._stranded(name), survives)
            self._save_stranded(name, {})
            (self.folder / f"{name}.writes").unlink(missing_ok=True)
        for path in self.folder.glob("*.created"):
            (self.data_dir / path.stem).unlink(missing_ok=True)
            path.unlink()
        for path in self.folder.glob("*.renamed"):
            if (name := path.read_text()) and (self.data_dir / path.stem).exists():
                (self.data_dir / path.stem).replace(self.data_dir / name)
            path.unlink()
        for path in self.folder.glob("*.removed"):
            path.replace(self.data_dir / path.stem)
        return written_bytes


def _records(path):
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        return []
    start = 0
    records = []
    while start + _RECORD.size <= len(data):
        *fields, saved_bytes = _RECORD.unpack_from(data, start)
        start += _RECORD.size + saved_bytes
        if start <= len(data):
            records.append((*fields, data[start - saved_bytes : start]))
    return records


def _pages(offset, size_bytes):
    return range(offset - offset % PAGE_BYTES, offset + size_bytes, PAGE_BYTES) if size_bytes else ()


def _changed_pages(records):
    """Return the pages that were written to, or cut off."""
    return {page for offset, changed_bytes, _, old in records for page in _pages(offset, max(changed_bytes, len(old)))}


def _dirty_pages(records):
    """Return the pages that a sync has to write. A truncation leaves one: that in which the file then ends."""
    written = {page for offset, changed_bytes, _, _ in records for page in _pages(offset, changed_bytes)}
    ends = [offset for offset, changed_bytes, _, old in records if old and not changed_bytes]
    return written | {end - end % PAGE_BYTES for end in ends if end % PAGE_BYTES}


def _except(pages, unwanted):
    return {page: old for page, old in pages.items() if page not in unwanted}


def _put_back(fd, pages):
    size_bytes = os.fstat(fd).st_size
    for page, old in pages.items():
        os.pwrite(fd, old[: max(0, size_bytes - page)], page)


def _undo(path, records, stranded, survives):
    touched = {
        sector
        for offset, changed_bytes, _, _ in records
        for sector in range(offset - offset % SECTOR_BYTES, offset + changed_bytes, SECTOR_BYTES)
    }
    with path.open("r+b", buffering=0) as file:
        fd = file.fileno()
        kept = {sector: os.pread(fd, SECTOR_BYTES, sector) for sector in sorted(touched) if survives()}
        for offset, _, size_bytes, old in reversed(records):
            os.pwrite(fd, old, offset)
            os.ftruncate(fd, size_bytes)
        _put_back(fd, stranded)
        for sector, data in kept.items():
            os.pwrite(fd, data, sector)
