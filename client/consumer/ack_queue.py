"""Settling messages from other threads. Only trio's thread may touch a member, so `ack` and `retry` leave a note."""

import re
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Final

import trio

from mqcluster.client.message import ACKED, Message, ReceivedBatch, describe_error

_RETRIED: Final = 2
_ACKED_RUNS = re.compile(bytes([ACKED]) + b"+")
_OPEN_TO_ACKED = bytes.maketrans(b"\0", bytes([ACKED]))


class HandedOffMessage(Message):
    __slots__ = ()

    def ack(self) -> None:
        self.batch.desk.leave(partial(Message.ack, self))  # type: ignore[union-attr]

    def retry(self, error: str | BaseException = "the consumer asked for a retry") -> None:
        text = error if isinstance(error, str) else describe_error(error)
        self.batch.desk.leave(partial(Message.retry, self, text))  # type: ignore[union-attr]


class MarkedMessage(HandedOffMessage):
    """If no message waits for another, an `ack` is a mark in the batch, and one note tells of many."""

    __slots__ = ()

    def ack(self) -> None:
        batch = self.batch
        if not batch.marks[self.slot]:
            batch.marks[self.slot] = ACKED
            if not batch.noted:
                batch.noted = True
                batch.desk.leave(partial(_read_marks, self))  # type: ignore[union-attr]

    def retry(self, error: str | BaseException = "the consumer asked for a retry") -> None:
        if not self.batch.marks[self.slot]:
            self.batch.marks[self.slot] = _RETRIED
            super().retry(error)


def _read_marks(message: Message) -> None:
    batch: ReceivedBatch = message.batch
    batch.noted, flags = False, batch.flags
    assert flags is not None
    open_before = flags.count(0)
    for run in _ACKED_RUNS.finditer(bytes(batch.marks)):
        flags[run.start() : run.end()] = flags[run.start() : run.end()].translate(_OPEN_TO_ACKED)
    if batch.watched and flags.count(0) < open_before:
        batch.acknowledged(message)


class AckQueue:
    def __init__(self, *, ordered: bool) -> None:
        self.message_type = HandedOffMessage if ordered else MarkedMessage
        self._notes: deque[Callable[[], None]] = deque()
        self._rung = False
        self._token = trio.lowlevel.current_trio_token()

    def leave(self, note: Callable[[], None]) -> None:
        self._notes.append(note)
        if not self._rung:
            self._rung = True
            with suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self.settle)

    def settle(self) -> None:
        self._rung = False
        for _ in range(len(self._notes)):
            self._notes.popleft()()
