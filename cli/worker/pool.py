"""The worker's processes: keeping them running, and finding a free slot in one."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

import trio

from mqcluster.cli.worker.channel import ProcessSettings
from mqcluster.cli.worker.child import Child
from mqcluster.protocol.errors import Error, InvalidRequest, Refused
from mqcluster.protocol.util.tasks import Signal, background

logger = logging.getLogger("mqcluster.worker")

_POLL_S = 0.25
_RESTART_S = 1.0


class Slot(NamedTuple):
    """Room for one loan."""

    child: Child
    number: int


class Pool:
    """Has a *place* for each process, in which it starts another whenever one ends."""

    def __init__(self, settings: ProcessSettings, processes: int) -> None:
        self.concurrency = settings.concurrency
        self.is_closed = False  # it starts no more processes or loans
        self.error: Error | None = None  # why it cannot go on
        self.changed = Signal()
        self._settings = settings
        self._children = [Child(settings, self._note_change) for _ in range(processes)]  # by place
        self._has_worked = False
        self._waiting = trio.lowlevel.ParkingLot()  # the tasks that want a slot
        self._solitude = trio.Lock()
        self._reserved: int | None = None  # the place that runs one message at a time

    @property
    def is_ready(self) -> bool:
        return all(child.is_ready for child in self._children)

    async def run(self) -> None:
        """Return when the processes have ended, after `close` and `stop` or `kill`.

        The others start only when the first is ready, so that a mistake is reported once.
        """
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._keep_running, 0)
            while not (self._has_worked or self.is_closed):
                await self.changed.wait()
            for place in range(1, len(self._children)):
                nursery.start_soon(self._keep_running, place)

    async def _keep_running(self, place: int) -> None:
        while not self.is_closed:
            child = self._children[place]
            async with background() as nursery:
                nursery.start_soon(self._stop_when_asked, child)
                await child.run()
            unfit = child.unfit
            if unfit is not None and not (unfit.is_outage and self._has_worked):
                self._fail((InvalidRequest if unfit.is_misuse else Refused)(unfit.reason))
            elif not (self._has_worked or self.is_closed):
                self._fail(Refused(f"the worker process {child.describe_end()} while it was loading the handler."))
            elif not self.is_closed:
                if unfit is None:
                    logger.warning("worker process %d %s; starting another", child.pid, child.describe_end())
                else:
                    logger.warning("a worker process cannot connect, and will try again: %s", unfit.reason)
                self._children[place] = Child(self._settings, self._note_change)
                if not child.jobs_at_death:  # a job explains a death, and its retries have delays of their own
                    await trio.sleep(_RESTART_S)

    async def _stop_when_asked(self, child: Child) -> None:
        """A process that is sent SIGTERM finishes its jobs, and is replaced."""
        while not (child.pid and child.progress.wants_to_stop and not child.busy_slots):  # noqa: ASYNC110 - it is in shared memory
            await trio.sleep(_POLL_S)
        child.stop()

    def _fail(self, error: Error) -> None:
        self.error = self.error or error
        self.close()

    def _note_change(self) -> None:
        self._has_worked = self._has_worked or any(child.pid for child in self._children)
        self._waiting.unpark_all()
        self.changed.fire()

    # Ending

    def close(self) -> None:
        self.is_closed = True
        self._note_change()

    def stop(self) -> None:
        """Have the processes exit, once no loan is running."""
        self.close()
        for child in self._children:
            child.stop()

    def kill_busy(self, why: str) -> None:
        for child in self._children:
            if child.busy_slots and child.is_ready:
                logger.warning("%s; killing worker process %d. Unfinished messages will come again", why, child.pid)
                child.kill()

    def kill_all(self) -> None:
        for child in self._children:
            child.kill()

    # Slots

    async def take_slot(self, patience_s: float) -> Slot | None:
        """Return a slot of the least busy process, or None if none comes free in time."""
        if not self._waiting and (slot := self._take_free_slot()):
            return slot
        with trio.move_on_after(patience_s):
            while not self.is_closed:
                await self._waiting.park()
                if slot := self._take_free_slot():
                    return slot
        return self._take_free_slot()

    def _take_free_slot(self) -> Slot | None:
        best = None
        for place, child in enumerate(self._children):
            is_freer = len(child.free_slots) > (0 if best is None else len(best.free_slots))
            if is_freer and place != self._reserved and _takes_loans(child):
                best = child
        return None if best is None or self.is_closed else Slot(best, best.free_slots.pop())

    def give_back(self, slot: Slot) -> None:
        slot.child.free_slots.append(slot.number)
        self._waiting.unpark(count=len(slot.child.free_slots))
        if not slot.child.busy_slots:
            self.changed.fire()

    @asynccontextmanager
    async def whole_process(self) -> AsyncIterator[Slot | None]:
        """Take a slot of a process that runs nothing else during the block. Only one process at a time is so used."""
        try:
            async with self._solitude:
                if self._reserved is None:
                    places = range(len(self._children))
                    self._reserved = min(places, key=lambda place: self._children[place].busy_slots)
                while not self.is_closed:
                    if not (child := self._children[self._reserved]).busy_slots and _takes_loans(child):
                        break
                    await self.changed.wait()
                yield None if self.is_closed else Slot(child, child.free_slots.pop())
        finally:
            if not self._solitude.locked():
                self._reserved = None
                self._waiting.unpark_all()


def _takes_loans(child: Child) -> bool:
    return child.is_ready and not child.late_loans and not child.progress.wants_to_stop
