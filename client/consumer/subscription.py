"""What `subscribe` gives, with or without a group."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable
from contextlib import AbstractContextManager, nullcontext
from datetime import datetime
from types import AsyncGeneratorType
from typing import Literal, cast

import trio

from mqcluster.client.consumer.message_batch import DEFAULT_BATCH_LIMIT, MessageBatch
from mqcluster.client.message import Message
from mqcluster.protocol.errors import InvalidRequest
from mqcluster.protocol.util.times import Duration, to_epoch_ms, to_seconds

Start = Literal["earliest", "latest"] | datetime

# Two lists this long stay under the garbage collector's threshold, which makes reading a third faster.
DEFAULT_RECEIVE_LIMIT = 256
_SHORTEST_WAIT_S = 0.002


def read_start(name: str, start: object) -> int | None:
    """Return a time in ms, or None for the end."""
    if isinstance(start, datetime):
        return to_epoch_ms(name, start)
    if start not in ("earliest", "latest"):
        raise InvalidRequest(f"{name} must be 'earliest', 'latest' or a datetime, not {start!r:.60}.")
    return 0 if start == "earliest" else None


def read_wait(wait: Duration) -> float:
    """Even a wait of 0 leaves time to hand out what has arrived."""
    return max(to_seconds("wait", wait), _SHORTEST_WAIT_S)


class Subscription(ABC):
    """An async iterator of messages, in order within each queue."""

    _iterator: "AsyncGeneratorType[Message, None] | None" = None

    @property
    @abstractmethod
    def topic_exists(self) -> bool:
        """False while it waits for the topic to be created."""

    @property
    def member_id(self) -> str | None:
        """The name under which its group lists it."""
        return None

    async def receive(self, limit: int = DEFAULT_RECEIVE_LIMIT, *, wait: Duration | None = None) -> list[Message]:
        """Wait for messages, and return up to `limit` of those that are here.

        No message means that it is idle, or that `wait` has passed.
        """
        if wait is None:
            return await self._receive(limit)
        with self._giving_up_after(read_wait(wait)):
            return await self._receive(limit)
        return []

    async def receive_batch(self, limit: int = DEFAULT_BATCH_LIMIT, *, wait: Duration | None = None) -> MessageBatch:
        """Like `receive`, with no object for each message. It never splits a batch, so it may pass `limit`."""
        with nullcontext() if wait is None else self._giving_up_after(read_wait(wait)):
            return MessageBatch(await self._available(limit), limit)
        return MessageBatch((), limit)

    def _giving_up_after(self, wait_s: float) -> AbstractContextManager[object]:
        """Cancel a block that waits for messages, once it has waited this long."""
        return trio.move_on_after(wait_s)

    @abstractmethod
    async def _available(self, wanted: int) -> Iterable[Message]:
        """Wait for a message. Return it and those that need no wait, which are taken as they are reached."""

    @abstractmethod
    async def _receive(self, limit: int) -> list[Message]: ...

    @abstractmethod
    async def commit(self) -> None:
        """Wait until every `ack` and `retry` so far has committed. Raises `Conflict` if one came too late."""

    @abstractmethod
    def _iterate(self) -> AsyncGenerator[Message, None]: ...

    def __aiter__(self) -> AsyncGenerator[Message, None]:
        # A cancellation ends the generator. It holds no messages itself, so a new one goes on where it stopped.
        if self._iterator is None or self._iterator.ag_frame is None:
            self._iterator = cast("AsyncGeneratorType[Message, None]", self._iterate())
        return self._iterator

    async def __anext__(self) -> Message:
        return await anext(self.__aiter__())

    async def aclose(self) -> None:
        if self._iterator is not None and not self._iterator.ag_running:
            await self._iterator.aclose()
