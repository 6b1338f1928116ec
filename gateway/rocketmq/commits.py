"""Committing groups' offsets in the order that they came. Those that wait together share a request."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import trio

from mqcluster.protocol.errors import Error, LimitExceeded
from mqcluster.protocol.requests import Op

_MAX_ROUNDS = 4096


@dataclass
class Round:
    offsets: dict[int, int] = field(default_factory=dict)
    done: trio.Event = field(default_factory=trio.Event)
    error: Error | None = None


class Commits:
    def __init__(self, write: Callable[..., Awaitable[Any]], nursery: trio.Nursery) -> None:
        self._write, self._nursery = write, nursery
        self._open: dict[tuple[str, str, bool], Round] = {}
        self._last: dict[str, Round] = {}  # by group

    def add(self, group: str, topic: str, queue: int, offset: int, *, only_forward: bool) -> Round:
        key = (group, topic, only_forward)
        if (round_ := self._open.get(key)) is None:
            if len(self._open) >= _MAX_ROUNDS:
                raise LimitExceeded(f"offsets of {_MAX_ROUNDS:,} topics are waiting for the leader. Try again shortly.")
            round_ = self._open[key] = Round()
            self._nursery.start_soon(self._commit, key, round_, self._last.get(group))
            self._last[group] = round_
        round_.offsets[queue] = offset
        return round_

    async def flush(self, group: str) -> None:
        """Clients commit without waiting, and then let go of a queue. Its next reader must see that offset."""
        if (round_ := self._last.get(group)) is not None:
            await round_.done.wait()

    async def _commit(self, key: tuple[str, str, bool], round_: Round, previous: Round | None) -> None:
        group, topic, only_forward = key
        if previous is not None:
            await previous.done.wait()
        del self._open[key]
        try:
            await self._write(Op.SET_OFFSETS, group, topic, list(round_.offsets.items()), only_forward)
        except Error as error:
            round_.error = error
        round_.done.set()
        if self._last[group] is round_:
            del self._last[group]
