"""All that these tests know of a broker's insides. A change to the insides should need a change only here."""

from contextlib import closing

from mqcluster.cluster.state.machine import Machine
from mqcluster.cluster.state.producers import Producer
from mqcluster.cluster.state.send_results import BatchRefusal
from mqcluster.protocol.errors import pack_error
from mqcluster.protocol.schema import tag_of
from mqcluster.replication.raft.membership import save_configuration
from mqcluster.scheduler.state.applying import decode_command
from mqcluster.storage.command_framing import unpack_commands
from mqcluster.storage.disk import Disk
from mqcluster.storage.records import COMMANDS, MEMBERS
from mqcluster.storage.recovery import read_tail
from mqcluster.storage.segments import Segments
from mqcluster.storage.state import Store


def checkpointed_rows(data_dir):
    """Return a stopped broker's state store, as a dict of declared rows. A key's first byte names its table."""
    with closing(Store.open(Disk(data_dir))) as store:
        Machine(store)  # which declares the tables
        return {key: _declared_row(store, key, plain) for key, plain in store.scan(b"", b"\xff")}


def _declared_row(store, key, plain):
    prefix = max((prefix for prefix in store.tables if key.startswith(prefix)), key=len, default=None)
    if prefix in (b"e", b"q"):  # without the running totals, which each broker starts where it was upgraded
        plain = store.tables[prefix].canonical_row(plain)
    row = plain if prefix is None else store.tables[prefix].read_row(plain)
    if isinstance(row, Producer):  # the release remembered a refusal's text, where there is now a code
        row.results = [
            [pack_error(each.to_error()) if isinstance(each, BatchRefusal) else each for each in result]
            for result in row.results
        ]
    return row


def commands_after_checkpoint(data_dir):
    """Return the numbers of the commands that a stopped broker will apply when it starts."""
    disk = Disk(data_dir)
    with closing(Store.open(disk)) as store, closing(Segments(disk)) as segments:
        entries = (entry for entry in _entries_after_checkpoint(store, segments) if entry.kind == COMMANDS)
        return {tag_of(type(decode_command(command))) for entry in entries for _, command in unpack_commands(entry)}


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
