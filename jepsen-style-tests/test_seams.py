"""The faults are real: a power cut drops what was not synced, and a cut link carries nothing."""

import sqlite3
import subprocess
import sys
from contextlib import closing
from itertools import cycle
from pathlib import Path

import pytest
import trio
from faultsuite.cluster import open_group
from faultsuite.seams.sqlite import can_intercept_sqlite
from faultsuite.seams.undo import PAGE_BYTES, SECTOR_BYTES, UndoJournal

import mqcluster

PRELUDE = """
import sys
from pathlib import Path
from faultsuite.seams.disk import install_faulty_disk
from faultsuite.seams.switches import Switches
from mqcluster.storage.disk import Disk
disk = Disk(Path(sys.argv[1]))
switches = Switches(disk.path.parent)
install_faulty_disk(switches, "me", disk.path)
file = disk.open("file", writable=True)
"""
OLD = b"o" * 4 * SECTOR_BYTES
NEW_PAGE = b"n" * PAGE_BYTES
FIRST_PAGE = OLD.ljust(PAGE_BYTES, b"\0")
FAILED_SYNC = f"""
file.write(0, b'n' * {3 * PAGE_BYTES})
with switches.throw({{("fail_sync", "me"): True}}):
    try:
        file.sync()
    except OSError:
        sys.exit(0)
sys.exit("the sync did not fail")
"""


def run_scripts(tmp_path, *scripts):
    """Run each script in a process of its own, on a directory with one file. Return the directory."""
    (data_dir := tmp_path / "data").mkdir()
    (data_dir / "file").write_bytes(OLD)
    for script in scripts:
        subprocess.run([sys.executable, "-c", PRELUDE + script, data_dir], cwd=Path(__file__).parent, check=True)
    return data_dir


def after_a_cut(tmp_path, *scripts, survives=lambda: False):
    data_dir = run_scripts(tmp_path, *scripts)
    UndoJournal(data_dir).roll_back(survives)
    return {path.name: path.read_bytes() for path in data_dir.iterdir()}


def test_a_cut_keeps_what_was_synced_and_drops_the_rest_even_of_an_earlier_process(tmp_path):
    first = "file.write(0, b'kept'); file.sync(); file.write(2, b'lost'); file.truncate(3)"
    second = "file.allocate(9999); file.write(5000, b'lost')"
    assert after_a_cut(tmp_path, first, second) == {"file": b"kept" + OLD[4:]}


def test_a_cut_undoes_creations_and_removals_until_the_folder_is_synced(tmp_path):
    script = (
        "disk.open('kept', writable=True); disk.sync(); disk.open('lost', writable=True).sync(); disk.remove('file')"
    )
    assert after_a_cut(tmp_path, script) == {"file": OLD, "kept": b""}


def test_a_torn_write_keeps_some_sectors(tmp_path):
    files = after_a_cut(tmp_path, f"file.write(0, b'n' * {len(OLD)})", survives=cycle([False, True]).__next__)
    assert files == {"file": (b"o" * SECTOR_BYTES + b"n" * SECTOR_BYTES) * 2}


def test_what_a_sync_failed_to_write_reads_back_and_no_later_sync_or_torn_write_saves_it(tmp_path):
    later = f"file.sync(); file.uncache(); assert file.read(0, 99_999) == b'n' * {3 * PAGE_BYTES}"
    files = after_a_cut(tmp_path, FAILED_SYNC, later, survives=lambda: True)
    assert files == {"file": FIRST_PAGE + bytes(2 * PAGE_BYTES)}


def test_a_stranded_page_is_saved_whole_once_it_is_changed_and_synced(tmp_path):
    later = f"file.write({PAGE_BYTES}, b'n'); file.sync(); file.write({2 * PAGE_BYTES}, b'n')"
    assert after_a_cut(tmp_path, FAILED_SYNC, later) == {"file": FIRST_PAGE + NEW_PAGE + bytes(PAGE_BYTES)}


def test_an_eviction_drops_stranded_pages_but_not_dirty_ones(tmp_path):
    data_dir = run_scripts(tmp_path, FAILED_SYNC, f"file.write({PAGE_BYTES}, b'n')")
    assert UndoJournal(data_dir).evict() == 2
    assert (data_dir / "file").read_bytes() == FIRST_PAGE + NEW_PAGE + bytes(PAGE_BYTES)


OPEN_DATABASE = """
import os, sqlite3
db = sqlite3.connect(disk.path / "state.db", isolation_level=None)
db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE t (row)")
db.execute("INSERT INTO t VALUES ('synced')")
"""


def insert_that_fails(switch, error_name):
    return f"""
with switches.throw({{({switch!r}, "me"): True}}):
    try:
        db.execute("INSERT INTO t VALUES (1)")
    except sqlite3.Error as error:
        os._exit(error.sqlite_errorname != {error_name!r})
sys.exit("it did not fail")
"""


@pytest.mark.skipif(not can_intercept_sqlite(), reason="this Python hides SQLite's functions")
@pytest.mark.parametrize(
    "last_insert",
    [
        "db.execute('PRAGMA synchronous = OFF'); db.execute('INSERT INTO t VALUES (1)'); os._exit(0)",
        insert_that_fails("fail_sync", "SQLITE_IOERR"),
        insert_that_fails("disk_full", "SQLITE_FULL"),
    ],
    ids=["not synced", "failed sync", "full disk"],
)
def test_sqlite_suffers_the_same_faults(tmp_path, last_insert):
    after_a_cut(tmp_path, OPEN_DATABASE + last_insert)
    with closing(sqlite3.connect(tmp_path / "data" / "state.db")) as db:
        assert db.execute("SELECT row FROM t").fetchall() == [("synced",)]


async def test_links_and_clocks_obey_their_switches(tmp_path):
    async with open_group(tmp_path, 1) as group, group.cluster.connect_as("client") as client:
        (broker,) = group.members
        await client.send("t", b"before")
        with group.switches.throw({("cut", "client", broker): True}):
            with pytest.raises(mqcluster.UnknownOutcome):
                await client.send("t", b"held", timeout=0.2)
            assert (await group.client.admin.topic("t")).messages == 1
        async with client.subscribe("t") as subscription:
            assert [(await anext(subscription)).body for _ in range(2)] == [b"before", b"held"]

        usual = await client.send("t", b"", delay=60)
        with group.switches.throw({("clock_offset_s", broker): 86_400}), trio.fail_after(30):
            while (await client.send("t", b"", delay=60)).due_at.date() <= usual.due_at.date():  # noqa: ASYNC110
                await trio.sleep(0.02)
