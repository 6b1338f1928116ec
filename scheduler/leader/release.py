"""Building one release: the messages that are due, in order of due time and then of sending.

A release must fit in a log entry, or no leader could ever get past it. It is made of pieces that are not split: a batch
with one due time, or one message of a sorted batch. It takes no more pieces once it has `_RELEASE_BYTES`, and a piece
that is larger than that goes alone. A piece came in one request, and grows by at most an id for each message. An entry
has room for that.
"""

import heapq
from collections.abc import Iterator
from typing import NamedTuple

from mqcluster.protocol.batch import Payload, pack_payload, to_columns
from mqcluster.protocol.codec import Buffer, checksum
from mqcluster.protocol.limits import MIB
from mqcluster.protocol.unpacking import Unpacked
from mqcluster.scheduler.sorted_batches import SortedMessage, decode_rows, read_sorted_batch
from mqcluster.scheduler.state.commands import BuiltFrom, Release, ReleasedBatch, ReleaseStep
from mqcluster.scheduler.state.delays import DelayedBatch, Schedule, Version
from mqcluster.storage.queues import read_extents
from mqcluster.storage.segments import Segments

# Only one release is in flight at a time, so these bound how long a backlog can hold up ordinary sends.
_RELEASE_BYTES = 2 * MIB
_RELEASE_MESSAGES = 6000  # of sorted batches, which cost work for each message
_RELEASE_BATCHES = 1200


class Plan(NamedTuple):
    """What a release needs from the state, taken at one moment."""

    version: Version
    delayed_batches: list[tuple[DelayedBatch, set[int]]]  # each with its cancelled ids
    stop: tuple[int, int]  # nothing at or after this (due time, id) may go out


def plan_release(schedule: Schedule, horizon_ms: int) -> Plan:
    delayed_batches: list[tuple[DelayedBatch, set[int]]] = []
    stop = (horizon_ms + 1, 0)
    size_bytes = 0
    for delayed in schedule.batches_by_due():
        if delayed.head_due_ms > horizon_ms or len(delayed_batches) == _RELEASE_BATCHES or size_bytes >= _RELEASE_BYTES:
            stop = min(stop, (delayed.head_due_ms, delayed.head_id))
            break
        delayed_batches.append((delayed, schedule.cancelled_in(delayed)))
        size_bytes += delayed.size_bytes if delayed.cursor is None else 0
    return Plan(schedule.version, delayed_batches, stop)


class _Source:
    """A batch, and how far this release has taken it."""

    def __init__(self, delayed: DelayedBatch, cancelled: set[int]) -> None:
        self.delayed = delayed
        self.cancelled = cancelled
        self.released = 0
        self.messages: Iterator[SortedMessage] | None = None
        self.head: SortedMessage | None = None


class _Batches:
    """The batches of a release. Single messages for one queue are gathered into one."""

    def __init__(self) -> None:
        self.headers: list[ReleasedBatch] = []
        self.payloads: list[Buffer] = []
        self._gathered: dict[tuple[int, int], list[SortedMessage]] = {}

    def gathered(self, delayed: DelayedBatch) -> list[SortedMessage]:
        return self._gathered.setdefault((delayed.topic_id, delayed.queue), [])

    def add_whole(self, delayed: DelayedBatch, payload: Buffer, cancelled: set[int]) -> int:
        """Return the size of the copy. With a cancel it lists its ids, and may be several times the original's."""
        place = (delayed.topic_id, delayed.queue)
        self._close(place)
        if not cancelled:
            self.headers.append(
                ReleasedBatch(
                    *place,
                    delayed.messages,
                    delayed.columns_bytes,
                    delayed.size_bytes,
                    delayed.crc,
                    delayed.first_id,
                    delayed.head_due_ms,
                )
            )
            self.payloads.append(payload)
            return len(payload)
        kept = [index for index in range(delayed.messages) if delayed.first_id + index not in cancelled]
        copy = Unpacked(payload, delayed.columns_bytes, delayed.first_id).select(kept)
        self._add(place, len(kept), copy, delayed.head_due_ms)
        return len(copy.data)

    def close(self) -> None:
        for place in list(self._gathered):
            self._close(place)

    def _close(self, place: tuple[int, int]) -> None:
        if messages := self._gathered.pop(place, None):
            dues = [message.due_ms for message in messages]
            ids = [message.id for message in messages]
            bodies, attributes = decode_rows([message.encoded for message in messages])
            self._add(place, len(bodies), pack_payload(bodies, to_columns(attributes, dues, ids)), None)

    def _add(self, place: tuple[int, int], count: int, payload: Payload, due_ms: int | None) -> None:
        columns_bytes, data = payload
        self.headers.append(ReleasedBatch(*place, count, columns_bytes, len(data), checksum(data), 0, due_ms))
        self.payloads.append(data)


def build_release(segments: Segments, plan: Plan) -> tuple[Release, bytes]:
    """Read the messages and return the command with its blob. It blocks, and does not touch the state."""
    heap = [
        (delayed.head_due_ms, delayed.head_id, _Source(delayed, cancelled))
        for delayed, cancelled in plan.delayed_batches
    ]
    batches = _Batches()
    touched: dict[_Source, None] = {}  # as a set that keeps its order
    size_bytes = singles = last_due_ms = 0
    while heap and heap[0][:2] < plan.stop and size_bytes < _RELEASE_BYTES and singles < _RELEASE_MESSAGES:
        due_ms, _, source = heap[0]
        delayed = source.delayed
        if source.messages is None and delayed.cursor is not None:
            source.messages = read_sorted_batch(segments, delayed)
            source.head = next(source.messages)
        piece_bytes = delayed.size_bytes if source.head is None else len(source.head.encoded)
        if size_bytes and piece_bytes > _RELEASE_BYTES:
            break
        last_due_ms = due_ms
        touched[source] = None
        if source.messages is None:
            size_bytes += batches.add_whole(delayed, read_extents(segments, [delayed.extent])[0], source.cancelled)
            source.released = delayed.waiting
            heapq.heappop(heap)
            continue
        assert source.head is not None
        if source.head.id not in source.cancelled:
            batches.gathered(delayed).append(source.head)
            source.released += 1
            size_bytes += piece_bytes
        singles += 1
        head = source.head = next(source.messages, None)
        if head is None:
            heapq.heappop(heap)
        else:
            heapq.heapreplace(heap, (head.due_ms, head.id, source))
    batches.close()
    steps = [_step(source) for source in touched]
    command = Release(BuiltFrom(plan.version.releases, plan.version.cancels), last_due_ms, steps, batches.headers)
    return command, b"".join(batches.payloads)


def _step(source: _Source) -> ReleaseStep:
    head = source.head
    if head is None:
        return ReleaseStep(source.delayed.last_id, source.released)
    return ReleaseStep(source.delayed.last_id, source.released, head.cursor, head.due_ms, head.id)
