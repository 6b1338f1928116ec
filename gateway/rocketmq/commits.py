"""Committing groups' offsets in the order that they came. Those that wait together share a request."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import trio

from mqcluster.protocol.errors import Error, LimitExceeded
from mqcluster.protocol.requests import Op

_MAX_BATCHES = 4096


@dataclass
class OffsetBatch:
    offsets: dict[int, int] = field(default_factory=dict)
    done: trio.Event = field(default_factory=trio.Event)
    error: Error | None = None


class OffsetCommitter:
    def __init__(self, write: Callable[..., Awaitable[Any]], nursery: trio.Nursery) -> None:
        self._write, self._nursery = write, nursery
        self._open: dict[tuple[str, str, bool], OffsetBatch] = {}
        self._last: dict[str, OffsetBatch] = {}  # by group

    def add(self, group: str, topic: str, queue: int, offset: int, *, only_forward: bool) -> OffsetBatch:
        key = (group, topic, only_forward)
        if (batch := self._open.get(key)) is None:
            if len(self._open) >= _MAX_BATCHES:
                raise LimitExceeded(
                    f"offsets of {_MAX_BATCHES:,} topics are waiting for the leader. Try again shortly."
                )
            batch = self._open[key] = OffsetBatch()
            self._nursery.start_soon(self._commit, key, batch, self._last.get(group))
            self._last[group] = batch
        batch.offsets[queue] = offset
        return batch

    async def flush(self, group: str) -> None:
        """Clients commit without waiting, and then let go of a queue. Its next reader must see that offset."""
        if (batch := self._last.get(group)) is not None:
            await batch.done.wait()

    async def _commit(self, key: tuple[str, str, bool], batch: OffsetBatch, previous: OffsetBatch | None) -> None:
        group, topic, only_forward = key
        if previous is not None:
            await previous.done.wait()
        del self._open[key]
        try:
            await self._write(Op.SET_OFFSETS, group, topic, list(batch.offsets.items()), only_forward)
        except Error as error:
            batch.error = error
        batch.done.set()
        if self._last[group] is batch:
            del self._last[group]
