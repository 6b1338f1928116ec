"""`ack` and `retry` from other threads. Only trio's thread may touch a member, so they queue the work for it."""

import re
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Final

import trio

from mqcluster.client.message import ACKED, OPEN_TO_ACKED, Message, Nack

_RETRIED: Final = 2
_ACKED_RANGES = re.compile(bytes([ACKED]) + b"+")


class HandedOffMessage(Message):
    """A message on another thread, which queues each `ack` and `retry`. Ordered consumers use it."""

    __slots__ = ()

    def ack(self) -> None:
        self.batch.ack_queue.put(partial(Message.ack, self))  # type: ignore[union-attr]

    def _fail(self, nack: Nack) -> None:
        self.batch.ack_queue.put(partial(Message._fail, self, nack))  # type: ignore[union-attr]


class MarkedMessage(HandedOffMessage):
    """A faster kind, for when no message waits for another: `ack` marks the batch, which is queued once for many."""

    __slots__ = ()

    def ack(self) -> None:
        batch = self.batch
        if not batch.marks[self.slot]:
            batch.marks[self.slot] = ACKED
            if not batch.marks_are_queued:
                batch.marks_are_queued = True
                batch.ack_queue.put(partial(_apply_marks, self))  # type: ignore[union-attr]

    def ack_from(self, slot: int) -> None:
        batch = self.batch
        batch.marks[slot:] = batch.marks[slot:].translate(OPEN_TO_ACKED)
        batch.ack_queue.put(partial(_apply_marks, self))  # type: ignore[union-attr]

    def _fail(self, nack: Nack) -> None:
        if not self.batch.marks[self.slot]:
            self.batch.marks[self.slot] = _RETRIED
            super()._fail(nack)


def _apply_marks(message: Message) -> None:
    """Acknowledge each message of this one's batch that is marked and still open."""
    batch = message.batch
    batch.marks_are_queued = False  # before the marks are read, so that a later one queues the batch again
    flags = batch.flags
    assert flags is not None
    open_before = flags.count(0)
    for marked in _ACKED_RANGES.finditer(bytes(batch.marks)):
        start, end = marked.span()
        flags[start:end] = flags[start:end].translate(OPEN_TO_ACKED)
    if batch.watched and flags.count(0) < open_before:
        batch.acknowledged(message)


class AckQueue:
    """The acknowledgements and retries that other threads have made, and trio's thread has yet to apply."""

    def __init__(self, *, ordered: bool) -> None:
        self.message_type = HandedOffMessage if ordered else MarkedMessage
        self._queued: deque[Callable[[], None]] = deque()
        self._apply_is_scheduled = False
        self._token = trio.lowlevel.current_trio_token()

    def put(self, action: Callable[[], None]) -> None:
        """On any thread: have trio's thread call the action soon."""
        self._queued.append(action)
        if not self._apply_is_scheduled:
            self._apply_is_scheduled = True
            with suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self.apply)

    def apply(self) -> None:
        """On trio's thread: call the actions that are queued now."""
        self._apply_is_scheduled = False
        for _ in range(len(self._queued)):
            action = self._queued.popleft()
            action()
