"""What `subscribe` gives, with or without a group."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from datetime import datetime
from types import AsyncGeneratorType
from typing import Literal, cast

from mqcluster.client.message import Message
from mqcluster.protocol.errors import InvalidRequest
from mqcluster.protocol.util.times import to_epoch_ms

Start = Literal["earliest", "latest"] | datetime

# Two lists this long stay under the garbage collector's threshold, which makes reading a third faster.
DEFAULT_RECEIVE_LIMIT = 256


def read_start(name: str, start: object) -> int | None:
    """Return a time in ms, or None for the end."""
    if isinstance(start, datetime):
        return to_epoch_ms(name, start)
    if start not in ("earliest", "latest"):
        raise InvalidRequest(f"{name} must be 'earliest', 'latest' or a datetime, not {start!r:.60}.")
    return 0 if start == "earliest" else None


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

    @abstractmethod
    async def receive(self, limit: int = DEFAULT_RECEIVE_LIMIT) -> list[Message]:
        """Wait for messages, and return up to `limit` of those that are here. No message means that it is idle."""

    @abstractmethod
    async def commit(self) -> None:
        """Wait until every `ack` and `retry` so far has committed. Raises `Conflict` if a queue moved first."""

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
