"""A state machine without Raft: commands become real entries in a real log, at a time that the test sets."""

import tempfile
from collections import namedtuple
from pathlib import Path

from mqcluster.cluster.effects import EffectDispatcher
from mqcluster.cluster.state.commands import OpenProducer, Send, SendBatch
from mqcluster.cluster.state.machine import Machine
from mqcluster.protocol.batch import pack_payload, to_columns, unpack_bodies, unpack_columns
from mqcluster.protocol.codec import checksum
from mqcluster.scheduler.leader.timers import fix_timing
from mqcluster.storage.command_framing import pack_command, pack_times
from mqcluster.storage.disk import Disk
from mqcluster.storage.queues import read_extents
from mqcluster.storage.records import COMMANDS, ORIGIN, make_entry
from mqcluster.storage.segments import Segments
from mqcluster.storage.state import Store

DEDUP_MS = 600_000

Stored = namedtuple("Stored", "id body tag due_ms")


class Applier:
    def __init__(self):
        self.now_ms = 1_000_000
        self._folder = tempfile.TemporaryDirectory()
        self.segments = Segments(Disk(Path(self._folder.name)), 1024 * 1024)
        self.store = Store.open(self.segments.disk, create=True)
        self.machine = Machine(self.store)
        self.effects = EffectDispatcher()
        self._last = ORIGIN

    def close(self):
        self.store.close()
        self.segments.close()
        self._folder.cleanup()

    def apply(self, command, blob=b""):
        parts = [pack_times(self.now_ms, self.now_ms), *pack_command(command.encode(), blob)]
        entry = make_entry(self._last.end, self._last.index + 1, 1, COMMANDS, parts)
        self.segments.write(entry.address, entry.record)
        self._last = entry.mark
        applied = self.machine.apply(entry)
        self.effects.dispatch(applied.effects)
        (result,) = applied.results
        return result

    def checkpoint(self, *, reopen):
        self.store.checkpoint(self._last)
        if reopen:
            self.store.close()
            self.store = Store.open(self.segments.disk)
            self.machine = Machine(self.store)

    def batch(self, topic, queue, bodies, *, attributes=(), dedup_key=None, rule=None, dues=None):
        """Return a batch's header and payload, as the leader proposes them."""
        columns = to_columns(attributes, dues)
        columns_bytes, payload = pack_payload(bodies, columns)
        timing, crc = None, checksum(payload)
        if rule is not None:
            timing, payload, crc = fix_timing(rule, payload, crc, bodies, columns, self.now_ms)
        return SendBatch(topic, queue, len(bodies), columns_bytes, len(payload), crc, dedup_key, timing), payload

    def send(self, producer_id, sequence, floor, batches, *, chained=False):
        headers, payloads = zip(*batches, strict=True)
        command = Send(producer_id, sequence, floor, chained, DEDUP_MS, headers, hashes_keys=True)
        return self.apply(command, blob=b"".join(payloads))

    def send_one(self, *arguments, **options):
        """Send one batch, from a new producer."""
        (outcome,) = self.send(self.apply(OpenProducer()), 1, 1, [self.batch(*arguments, **options)])
        return outcome

    def read(self, topic, queue, from_offset=0):
        messages = []
        for batch in self.machine.queues.batches(self.machine.topics.get(topic).id, queue, from_offset):
            (payload,) = read_extents(self.segments, [batch.extent])
            columns, count = unpack_columns(payload, batch.columns_bytes), batch.messages
            rows = zip(
                columns.ids or range(batch.first_id, batch.first_id + count),
                unpack_bodies(payload, batch.columns_bytes),
                columns.tags or [None] * count,
                columns.dues or [batch.due_ms] * count,
                strict=True,
            )
            messages += [*map(Stored._make, rows)][max(0, from_offset - batch.offset) :]
        return messages
