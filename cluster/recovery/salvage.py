"""The last resort for a truncated log that is damaged before its checkpoint: truncating it past the damage.

The state store cannot be rebuilt, and it points into the damaged records. So it is made to point past them, by the
entries that retention uses. What is sound is relocated. A queue can lose only its oldest messages, so one with a
damaged batch loses all up to that, and its offsets go on.
"""

import os
from itertools import chain, pairwise
from pathlib import Path

from mqcluster.cluster.leader.retention.relocation import build_relocation
from mqcluster.cluster.state.commands import GiveUp, TruncateLog
from mqcluster.cluster.state.machine import Machine
from mqcluster.protocol.util.clock import current_clock
from mqcluster.scheduler.state.applying import Command
from mqcluster.storage.command_framing import pack_command, pack_times
from mqcluster.storage.disk import Disk
from mqcluster.storage.records import COMMANDS, LogDamaged, make_entry
from mqcluster.storage.recovery import truncate_tail
from mqcluster.storage.segments import Segments, segment_name
from mqcluster.storage.state import Store
from mqcluster.storage.verify import OnProgress

_ROWS_PER_CHECKPOINT = 10_000


class _Appender:
    """Appends commands to a stopped broker's log, and applies them."""

    def __init__(self, segments: Segments, store: Store) -> None:
        self.machine = Machine(store)
        self._segments = segments
        self._store = store
        self._last = store.checkpointed

    def execute(self, command: Command[object], blob: bytes = b"") -> None:
        last = self._last
        now_ms = current_clock().wall_ms()
        parts = [pack_times(now_ms, now_ms), *pack_command(command.encode(), blob)]
        entry = make_entry(last.end, last.index + 1, last.term, COMMANDS, parts)
        self._segments.write(entry.address, entry.record or b"")
        self.machine.apply(entry)
        self._last = entry.mark
        if self._store.unsaved_rows >= _ROWS_PER_CHECKPOINT:
            self.checkpoint()

    def checkpoint(self) -> None:
        self._segments.sync()
        truncate_tail(self._segments, self._last.end, self._last.end)
        self._store.checkpoint(self._last)


def truncate_past_damage(segments: Segments, store: Store, aside: Path, on_progress: OnProgress) -> None:
    """Start the log after its last damage, and move the segments that this frees to the folder `aside`.

    The store must be checkpointed at the log's end.
    """
    appender = _Appender(segments, store)
    machine = appender.machine
    log_start = store.log_start
    address = _after_last_damage(segments, machine, store.checkpointed.end, on_progress)
    for owed in chain.from_iterable(machine.relocation.pages_with_queues(log_start, address)):
        try:
            build_relocation(segments, [owed])
        except LogDamaged:
            appender.execute(GiveUp(owed.table, owed.key))
    for page in filter(None, machine.relocation.pages_with_queues(log_start, address)):
        appender.execute(*build_relocation(segments, page))
    appender.execute(TruncateLog(address))
    appender.checkpoint()
    for start in segments.starts():
        if start + segments.segment_bytes <= address:
            os.rename(segments.disk.path / segment_name(start), aside / segment_name(start))
    Disk(aside).sync()


def _after_last_damage(segments: Segments, machine: Machine, end: int, on_progress: OnProgress) -> int:
    """Return where the last damaged stretch ends. Each stretch starts at a record, so a scan can go on from there."""
    log_start = machine.log_start.address
    address = log_start
    starts = (stretch.address for stretch in machine.log_start.stretches(log_start))
    for start, stop in pairwise(chain([log_start], starts, [end])):
        try:
            for _ in segments.scan(start, machine.log_start.gaps.run_end(start, stop)):
                pass
        except LogDamaged:
            address = stop
        on_progress("Looking for damage", stop - log_start)
    return address
