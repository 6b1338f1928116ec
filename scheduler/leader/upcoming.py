"""When each lane's next message is due.

A cancelled message stays at the head of its batch until its time comes, and only the log has the due times behind it.
"""

from mqcluster.protocol.reports import LaneStatus
from mqcluster.replication.log_reader import LogReader
from mqcluster.scheduler.sorted_batches import read_sorted_batch
from mqcluster.scheduler.state.delays import EXACT_LANE, DelayedBatch, Schedule
from mqcluster.storage.segments import Segments

# Past either, the answer is a time before which nothing is due.
_MOST_BATCHES = 1000
_MOST_CANCELS = 10_000


async def describe_lanes(reader: LogReader, schedule: Schedule) -> list[LaneStatus]:
    exact, *levels = schedule.lanes()  # a level's batch has one due time, so its head is never stale
    stale: list[tuple[DelayedBatch, set[int]]] = []
    dues_ms = []
    cancels = 0
    for delayed in schedule.batches_in(EXACT_LANE):
        cancels += delayed.cancels
        within_limits = len(stale) < _MOST_BATCHES and cancels <= _MOST_CANCELS
        if (
            delayed.cursor is None
            or not within_limits
            or delayed.head_id not in (cancelled := schedule.cancelled_in(delayed))
        ):
            dues_ms.append(delayed.head_due_ms)
            break
        stale.append((delayed, cancelled))
    if stale:
        address = min(delayed.address for delayed, _ in stale)
        size_bytes = sum(delayed.size_bytes for delayed, _ in stale)
        dues_ms += await reader.read(address, size_bytes, _first_dues_ms, stale)
    return [exact._replace(next_due_ms=min(dues_ms, default=None)), *levels]


def _first_dues_ms(segments: Segments, delayed_batches: list[tuple[DelayedBatch, set[int]]]) -> list[int]:
    """A batch is kept only while one of its messages waits, so each has one."""
    return [
        next(message.due_ms for message in read_sorted_batch(segments, delayed) if message.id not in cancelled)
        for delayed, cancelled in delayed_batches
    ]
