"""Compares the data directories of stopped brokers."""

import hashlib
from contextlib import ExitStack, closing
from itertools import chain, zip_longest

from faultsuite.seams.disk import SEGMENT_BYTES
from mqcluster import Damaged
from mqcluster.cluster.state.machine import Machine
from mqcluster.replication.raft.membership import save_configuration
from mqcluster.storage.disk import Disk
from mqcluster.storage.identity import identity_copies
from mqcluster.storage.leaves import END_KEY
from mqcluster.storage.records import COMMANDS, MEMBERS
from mqcluster.storage.segments import Segments
from mqcluster.storage.state import Store
from mqcluster.storage.watermark import read_watermark

_FIRST_TABLE = b"\1"  # before it is only the store's own place in the log


class _Replica:
    """A data directory, read and checked up to its checkpoint. All of that is committed."""

    def __init__(self, data_dir, cleanup):
        disk = Disk(data_dir)
        if None in identity_copies(disk) or read_watermark(disk) is None:
            raise Damaged("its identity or watermark file is damaged")
        self.name = data_dir.name
        self.segments = Segments(disk, SEGMENT_BYTES)
        self.store = cleanup.enter_context(closing(Store.open(disk)))
        self.gaps = self.store.gaps
        self.end = self.store.checkpointed.end
        entries = (entry for run in self.gaps.kept(0, self.end) for entry in self.segments.scan(run.start, run.stop))
        self.digests = [(entry.address, hashlib.sha1(entry.record).digest()) for entry in entries]
        self.rows()
        machine = Machine(self.store)
        owed = chain.from_iterable(machine.relocation.pages_with_queues(0, self.end))
        if any(each.row.extent.address in self.gaps for each in owed):
            raise Damaged("its state points before the start of its log, or into a gap")

    def digests_outside(self, gaps):
        return [digest for digest in self.digests if digest[0] not in gaps]

    def rows(self):
        return list(self.store.scan(_FIRST_TABLE, END_KEY))

    def catch_up_with(self, furthest):
        """Apply, in memory, what another broker had applied when it stopped."""
        machine = Machine(self.store)
        for entry in furthest.segments.scan(self.end, furthest.end):
            if entry.kind == COMMANDS:
                machine.apply(entry)
            elif entry.kind == MEMBERS:
                save_configuration(self.store, entry)


def replicas(data_dirs, *, truncated=False):
    """No damage is left, the logs are the same bytes as far as each goes, and so are the rows of the states."""
    with ExitStack() as cleanup:
        sound = []
        for data_dir in data_dirs:
            try:
                sound.append(_Replica(data_dir, cleanup))
            except Damaged as damage:
                yield f"{data_dir.name} is still damaged: {damage}"
        if truncated and not all(replica.gaps.log_start for replica in sound):
            yield "a log was never truncated, so the run says nothing of retention"
        sound.sort(key=lambda replica: replica.end)
        for replica in sound[:-1]:
            yield from _compare(replica, sound[-1])


def _compare(replica, furthest):
    if replica.end < furthest.gaps.whole_from:
        yield f"{replica.name} ends before the start of {furthest.name}, so they cannot be compared"
        return
    for mine, theirs in zip(
        replica.digests_outside(furthest.gaps), furthest.digests_outside(replica.gaps), strict=False
    ):
        if mine != theirs:
            yield f"the logs of {replica.name} and {furthest.name} differ in the record at byte {mine[0]:,}"
            return
    replica.catch_up_with(furthest)
    for mine, theirs in zip_longest(replica.rows(), furthest.rows()):
        if mine != theirs:
            yield f"the states differ: {replica.name} has {mine!r:.200}, and {furthest.name} has {theirs!r:.200}"
            return
