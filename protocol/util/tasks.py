"""Small trio helpers that the client and the broker share."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio


@asynccontextmanager
async def background() -> AsyncIterator[trio.Nursery]:
    """Open a nursery whose tasks end with the block. A single exception comes out bare, not in a group."""
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
            nursery.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        errors = [error for error in group.exceptions if not isinstance(error, trio.Cancelled)]
        if len(errors) > 1:
            raise
        only_error = errors[0] if errors else group.exceptions[0]
    else:
        return
    raise only_error


@asynccontextmanager
async def sheltered() -> AsyncIterator[trio.Nursery]:
    """Like `background`, but its tasks outlive a cancellation of the block, which can then still use them to finish."""
    shelter = trio.CancelScope(shield=True)

    async def hold(task_status: trio.TaskStatus[trio.Nursery]) -> None:
        with shelter:
            async with background() as inner:
                task_status.started(inner)
                await trio.sleep_forever()

    async with background() as outer:
        try:
            # A task that starts under a cancellation stays with `start`, which would then wait for it for ever.
            with trio.CancelScope(shield=True):
                nursery = await outer.start(hold)
            assert isinstance(nursery, trio.Nursery)
            yield nursery
        finally:
            shelter.cancel()


class Signal:
    """Wakes every task that waits, each time it is fired. Waiters check their condition in a loop."""

    def __init__(self) -> None:
        self._lot = trio.lowlevel.ParkingLot()

    def fire(self) -> None:
        if self._lot:
            self._lot.unpark_all()

    async def wait(self) -> None:
        await self._lot.park()


class EagerLock:
    """A lock for `async with`. If it is free, no other task runs before its block does."""

    def __init__(self) -> None:
        self.is_held = False
        self._waiters = trio.lowlevel.ParkingLot()

    async def __aenter__(self) -> None:
        if self.is_held:
            await self._waiters.park()
        self.is_held = True

    async def __aexit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        """The task that has waited longest takes it over, so no newcomer can pass that one."""
        self.is_held = bool(self._waiters and self._waiters.unpark())


class Alarm:
    """A sleep for one task, which others can cut short."""

    def __init__(self) -> None:
        self._scope = trio.CancelScope()
        self._sleeper = trio.lowlevel.ParkingLot()

    def ring_by(self, deadline: float) -> None:
        """A deadline of 0 means now."""
        if not deadline and self._sleeper:
            self._sleeper.unpark()  # which costs far less than a cancellation
        elif deadline < self._scope.deadline:
            self._scope.deadline = deadline

    def move_to(self, deadline: float) -> None:
        """Ring at this time, even if that is later than it was set for."""
        self._scope.deadline = deadline

    async def sleep_until(self, deadline: float) -> None:
        self.ring_by(deadline)
        try:
            with self._scope:
                await self._sleeper.park()
        finally:
            self._scope = trio.CancelScope()
