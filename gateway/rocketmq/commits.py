"""Committing groups' offsets in the order that they came. Those that wait together share a request."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import trio

from mqcluster.protocol.errors import Error, LimitExceeded
from mqcluster.protocol.requests.rocketmq import CommittedOffset, SetOffsets

_MAX_BATCHES = 4096


class _BatchKey(NamedTuple):
    """What the commits in one batch have in common."""

    group: str
    topic: str
    only_forward: bool


@dataclass
class OffsetBatch:
    """Offsets that go to the leader in one request, and how that ended."""

    offsets: dict[int, int] = field(default_factory=dict)  # by queue
    done: trio.Event = field(default_factory=trio.Event)
    error: Error | None = None


class OffsetCommitter:
    """Sends one batch at a time for each group. Commits that come meanwhile join the next batch."""

    def __init__(self, call: Callable[[SetOffsets], Awaitable[object]], nursery: trio.Nursery) -> None:
        self._call = call
        self._nursery = nursery
        self._open: dict[_BatchKey, OffsetBatch] = {}  # those that are not sent yet
        self._last: dict[str, OffsetBatch] = {}  # by group

    def add(self, group: str, topic: str, queue: int, offset: int, *, only_forward: bool) -> OffsetBatch:
        key = _BatchKey(group, topic, only_forward)
        if (batch := self._open.get(key)) is None:
            if len(self._open) >= _MAX_BATCHES:
                raise LimitExceeded(
                    f"offsets of {_MAX_BATCHES:,} topics are waiting for the leader. Try again shortly."
                )
            batch = self._open[key] = OffsetBatch()
            self._nursery.start_soon(self._commit, key, batch, self._last.get(group))
            self._last[group] = batch
        batch.offsets[queue] = max(offset, batch.offsets.get(queue, 0)) if only_forward else offset
        return batch

    async def flush(self, group: str) -> None:
        """Wait for the group's commits. Clients release a queue without doing so, and its next owner needs them."""
        if (batch := self._last.get(group)) is not None:
            await batch.done.wait()

    async def _commit(self, key: _BatchKey, batch: OffsetBatch, previous: OffsetBatch | None) -> None:
        if previous is not None:
            await previous.done.wait()
        del self._open[key]
        offsets = tuple(CommittedOffset(queue, offset) for queue, offset in batch.offsets.items())
        try:
            await self._call(SetOffsets(key.group, key.topic, offsets, key.only_forward))
        except Error as error:
            batch.error = error
        batch.done.set()
        if self._last[key.group] is batch:
            del self._last[key.group]
