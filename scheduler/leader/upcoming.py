"""When each lane's next message is due.

A cancelled message stays at the head of its run until its time comes, and only the log has the due times behind it.
"""

from mqcluster.protocol.reports import LaneStatus
from mqcluster.replication.node import Node
from mqcluster.scheduler.sorted_batches import read_run
from mqcluster.scheduler.state.delays import EXACT_LANE, DelayedBatch, Schedule
from mqcluster.storage.segments import Segments

# Past either, the answer is a time before which nothing is due.
_MOST_RUNS = 1000
_MOST_CANCELS = 10_000


async def describe_lanes(node: Node, schedule: Schedule) -> list[LaneStatus]:
    exact, *levels = schedule.lanes()  # a level's run has one due time, so its head is never stale
    stale: list[tuple[DelayedBatch, set[int]]] = []
    dues_ms, cancels = [], 0
    for run in schedule.runs_in(EXACT_LANE):
        cancels += run.cancels
        within_limits = len(stale) < _MOST_RUNS and cancels <= _MOST_CANCELS
        if run.cursor is None or not within_limits or run.head_id not in (cancelled := schedule.cancelled_in(run)):
            dues_ms.append(run.head_due_ms)
            break
        stale.append((run, cancelled))
    if stale:
        address, size_bytes = min(run.address for run, _ in stale), sum(run.size_bytes for run, _ in stale)
        dues_ms += await node.read(address, size_bytes, _first_dues_ms, stale)
    return [exact._replace(next_due_ms=min(dues_ms, default=None)), *levels]


def _first_dues_ms(segments: Segments, runs: list[tuple[DelayedBatch, set[int]]]) -> list[int]:
    """A run is kept only while one of its messages waits, so each has one."""
    return [
        next(message.due_ms for message in read_run(segments, run) if message.id not in cancelled)
        for run, cancelled in runs
    ]
