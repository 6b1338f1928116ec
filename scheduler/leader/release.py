"""Building one release: the messages that are due, in order of due time and then of sending.

A release must fit in a log entry, or no leader could ever get past it. It is made of pieces that are not split: a batch
with one due time, or one message of a sorted batch. It takes no more pieces once it has `_RELEASE_BYTES`, and a piece
that is larger than that goes alone. A piece came in one request, and grows by at most an id for each message. An entry
has room for that.
"""

import heapq
from collections.abc import Container, Iterator
from itertools import chain, pairwise
from typing import NamedTuple

from mqcluster.protocol.batch import Payload, pack_payload, to_columns
from mqcluster.protocol.codec import Buffer, checksum
from mqcluster.protocol.limits import MIB
from mqcluster.protocol.schema import Struct
from mqcluster.protocol.unpacking import Unpacked
from mqcluster.scheduler.sorted_batches import SortedMessage, decode_rows, read_sorted_batch
from mqcluster.scheduler.state.commands import BuiltFrom, Release, ReleasedBatch, ReleaseStep
from mqcluster.scheduler.state.delays import DelayedBatch, Schedule, Version
from mqcluster.storage.queues import read_extents
from mqcluster.storage.segments import Segments

# Only one release is in flight at a time, so these bound how long a backlog can hold up ordinary sends.
_RELEASE_BYTES = 2 * MIB
_RELEASE_MESSAGES = 6000  # of sorted batches, which cost work for each message
RELEASE_BATCHES = Release.bound.items
_MOST_ITEMS_PER_BATCH = 3
# A plan reads its batches' cancels if they have no more than this.
_FEW_CANCELS = 256
_ID_BYTES = 9
_MESSAGE_WORK_BYTES = 256  # handling one message costs about as much as copying this


class Plan(NamedTuple):
    """What a release needs from the state, taken at one moment."""

    version: Version
    delayed_batches: list[DelayedBatch]
    stop: tuple[int, int]  # nothing at or after this (due time, id) may go out
    cancelled: set[int] | None  # the ids. None if there are many: then look up those that `ids_in_release` names

    @property
    def work_bytes(self) -> int:
        """The size of the batches, or more if some must be taken apart, which costs work for each message."""
        return sum(
            max(delayed.size_bytes, delayed.waiting * _MESSAGE_WORK_BYTES if delayed.cancels or delayed.cursor else 0)
            for delayed in self.delayed_batches
        )


def plan_release(
    schedule: Schedule, horizon_ms: int, most_batches: int = RELEASE_BATCHES, leaving_out: Container[int] = ()
) -> Plan:
    """Choose the batches to release from. `leaving_out` names batches by their last ids."""
    delayed_batches: list[DelayedBatch] = []
    stop = (horizon_ms + 1, 0)
    size_bytes = 0
    items = 0
    gathering: set[tuple[int, int]] = set()  # the queues that get single messages
    for delayed in schedule.batches_by_due(leaving_out):
        is_full = size_bytes >= _RELEASE_BYTES or items + _MOST_ITEMS_PER_BATCH > Release.bound.items
        if delayed.head_due_ms > horizon_ms or len(delayed_batches) == most_batches or is_full:
            stop = min(stop, (delayed.head_due_ms, delayed.head_id))
            break
        delayed_batches.append(delayed)
        if delayed.cursor is None:
            size_bytes += delayed.size_bytes
            items += _MOST_ITEMS_PER_BATCH  # its step, its copy, and the run of single messages that it may end
        else:
            # Sorted batches interleave, so a release gets far only if its plan has them all. They share their copies.
            items += 1 if (delayed.topic_id, delayed.queue) in gathering else 2
            gathering.add((delayed.topic_id, delayed.queue))
    cancelled = None
    if sum(delayed.cancels for delayed in delayed_batches) <= _FEW_CANCELS:
        cancelled = {message_id for delayed in delayed_batches for message_id in schedule.cancelled_in(delayed)}
    return Plan(schedule.version, delayed_batches, stop, cancelled)


class _Piece(Struct):
    """A batch with one due time, or one message of a sorted batch."""

    due_ms: int
    id: int
    delayed: DelayedBatch
    message: SortedMessage | None = None
    following: SortedMessage | None = None  # in the same batch


def _pieces_of(segments: Segments, delayed: DelayedBatch) -> Iterator[_Piece]:
    if delayed.cursor is None:
        yield _Piece(delayed.head_due_ms, delayed.head_id, delayed)
    else:
        for message, following in pairwise(chain(read_sorted_batch(segments, delayed), [None])):
            assert message is not None
            yield _Piece(message.due_ms, message.id, delayed, message, following)


def _pieces(segments: Segments, plan: Plan) -> Iterator[_Piece]:
    """Yield, in order, the pieces that one release takes. Cancelled ones count, so this needs no cancels."""
    # A batch is read only once its first piece is reached.
    heap: list[tuple[int, int, Iterator[_Piece]]] = [
        (delayed.head_due_ms, delayed.head_id, _pieces_of(segments, delayed)) for delayed in plan.delayed_batches
    ]
    size_bytes = 0
    messages = 0
    while heap and heap[0][:2] < plan.stop and size_bytes < _RELEASE_BYTES and messages < _RELEASE_MESSAGES:
        rest = heap[0][2]
        piece = next(rest)
        delayed = piece.delayed
        if piece.message is not None:
            piece_bytes = len(piece.message.encoded)
            messages += 1
        else:
            # With a cancel, the copy lists its ids, and may be several times the size of the original.
            piece_bytes = delayed.size_bytes + (delayed.waiting * _ID_BYTES if delayed.cancels else 0)
            messages += delayed.messages if delayed.cancels else 0
        if size_bytes and piece_bytes > _RELEASE_BYTES:
            return
        size_bytes += piece_bytes
        yield piece
        if piece.following is None:
            heapq.heappop(heap)
        else:
            heapq.heapreplace(heap, (piece.following.due_ms, piece.following.id, rest))


def ids_in_release(segments: Segments, plan: Plan) -> list[int]:
    """Return the messages that the release would take from batches with a cancel. It blocks, like `build_release`."""
    ids: list[int] = []
    for piece in _pieces(segments, plan):
        if piece.delayed.cancels:
            ids += [piece.id] if piece.message else range(piece.delayed.first_id, piece.delayed.last_id + 1)
    return sorted(ids)


class _Batches:
    """The batches of a release. Single messages for one queue are gathered into one."""

    def __init__(self) -> None:
        self.headers: list[ReleasedBatch] = []
        self.payloads: list[Buffer] = []
        self._gathered: dict[tuple[int, int], list[SortedMessage]] = {}

    def gathered(self, delayed: DelayedBatch) -> list[SortedMessage]:
        return self._gathered.setdefault((delayed.topic_id, delayed.queue), [])

    def add_whole(self, delayed: DelayedBatch, payload: Buffer, cancelled: set[int]) -> None:
        place = (delayed.topic_id, delayed.queue)
        self._close(place)
        if not delayed.cancels:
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
            return
        kept = [index for index in range(delayed.messages) if delayed.first_id + index not in cancelled]
        copy = Unpacked(payload, delayed.columns_bytes, delayed.first_id).select(kept)
        self._add(place, len(kept), copy, delayed.head_due_ms)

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
    cancelled = plan.cancelled
    assert cancelled is not None
    batches = _Batches()
    released: dict[int, int] = {}  # by a batch's first id
    last_pieces: dict[int, _Piece] = {}
    last_due_ms = 0
    for piece in _pieces(segments, plan):
        delayed = piece.delayed
        last_due_ms = piece.due_ms
        last_pieces[delayed.first_id] = piece
        if piece.message is None:
            batches.add_whole(delayed, read_extents(segments, [delayed.extent])[0], cancelled)
            released[delayed.first_id] = delayed.waiting
        elif piece.id not in cancelled:
            batches.gathered(delayed).append(piece.message)
            released[delayed.first_id] = released.get(delayed.first_id, 0) + 1
    batches.close()
    steps = [_step(piece, released.get(first_id, 0)) for first_id, piece in last_pieces.items()]
    command = Release(BuiltFrom(plan.version.releases, plan.version.cancels), last_due_ms, steps, batches.headers)
    return command, b"".join(batches.payloads)


def _step(last: _Piece, released: int) -> ReleaseStep:
    head = last.following
    if head is None:
        return ReleaseStep(last.delayed.last_id, released)
    return ReleaseStep(last.delayed.last_id, released, head.cursor, head.due_ms, head.id)
