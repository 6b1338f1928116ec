"""Lets cancels and releases take turns, so that no release is built in vain."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from mqcluster.protocol.util.tasks import Signal


class Turns:
    """A fair readers-writer lock. Any number of cancels share a turn, and a release has one to itself.

    A release does nothing if a cancel that may concern it is applied first. That rule, and not this lock, is what
    keeps a cancelled message from being delivered. But under a stream of cancels, no release would ever take effect.
    """

    def __init__(self) -> None:
        self._queue = trio.Lock()
        self._cancels = 0
        self._cancels_ended = Signal()

    @asynccontextmanager
    async def for_cancel(self) -> AsyncIterator[None]:
        async with self._queue:
            self._cancels += 1
        try:
            yield
        finally:
            self._cancels -= 1
            if not self._cancels:
                self._cancels_ended.fire()

    @asynccontextmanager
    async def for_release(self) -> AsyncIterator[None]:
        async with self._queue:
            while self._cancels:
                await self._cancels_ended.wait()
            yield
