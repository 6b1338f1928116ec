"""All that these tests know of a broker's insides. A change to the insides should need a change only here."""

from contextlib import closing

from mqcluster.cluster.state.machine import Machine
from mqcluster.replication.commands import unpack_commands
from mqcluster.replication.raft.membership import save_configuration
from mqcluster.storage.disk import Disk
from mqcluster.storage.records import COMMANDS, MEMBERS
from mqcluster.storage.recovery import read_tail
from mqcluster.storage.segments import Segments
from mqcluster.storage.state import Store


def checkpointed_rows(data_dir):
    """Return a stopped broker's state store, as a dict. A key's first byte names its table."""
    with closing(Store.open(Disk(data_dir))) as store:
        return dict(store.scan(b"", b"\xff"))


def commands_after_checkpoint(data_dir):
    """Return the numbers of the commands that a stopped broker will apply when it starts."""
    disk = Disk(data_dir)
    with closing(Store.open(disk)) as store, closing(Segments(disk)) as segments:
        entries = (entry for entry in _entries_after_checkpoint(store, segments) if entry.kind == COMMANDS)
        return {command[0] for entry in entries for _, command in unpack_commands(entry)}


def replay(data_dir):
    """Apply the rest of a stopped broker's log and save a checkpoint. Unlike a start, this adds no entry."""
    disk = Disk(data_dir)
    with closing(Store.open(disk)) as store, closing(Segments(disk)) as segments:
        machine = Machine(store)
        applied = store.checkpointed
        for entry in _entries_after_checkpoint(store, segments):
            if entry.kind == COMMANDS:
                machine.apply(entry)
            elif entry.kind == MEMBERS:
                save_configuration(store, entry)
            applied = entry.mark
        store.checkpoint(applied)


def _entries_after_checkpoint(store, segments):
    return segments.scan(store.checkpointed.end, read_tail(segments, store.checkpointed).end)
