"""Running a handler over a group member's messages."""

import inspect
import logging
from collections.abc import Awaitable, Callable

import trio

from mqcluster.client.consumer.in_flight import batch_of
from mqcluster.client.consumer.member import Member
from mqcluster.client.consumer.membership import GroupMembership
from mqcluster.client.message import Message
from mqcluster.protocol.errors import Error
from mqcluster.protocol.util.tasks import background

logger = logging.getLogger("mqcluster.client")

Handler = Callable[[Message], Awaitable[object] | object]


def retry_failed(message: Message, error: BaseException) -> None:
    logger.warning("the handler failed on %s, attempt %d", message.id, message.attempt, exc_info=error)
    message.retry(error)


class HandlerLoop:
    def __init__(self, membership: GroupMembership, handler: Handler, concurrency: int, drain_s: float) -> None:
        self._membership, self._handler, self._drain_s = membership, handler, drain_s
        membership.reader_count = concurrency
        self._error: Error | None = None
        self._draining = trio.CancelScope(shield=True)
        self._finished = trio.Event()
        self._trial = trio.Lock()

    async def run(self) -> None:
        """Handle messages until told to drain, or idle. If cancelled, drain first."""
        async with background() as nursery:
            nursery.start_soon(self._run_workers)
            try:
                await self._finished.wait()
            finally:
                self.drain()
        if self._error is not None:
            raise self._error

    def drain(self) -> None:
        """Start no more handlers, and give those that are running some time to finish."""
        self._membership.stop()
        self._draining.deadline = min(self._draining.deadline, trio.current_time() + self._drain_s)

    async def _run_workers(self) -> None:
        with self._draining:
            async with background() as nursery:
                for _ in range(self._membership.reader_count):
                    nursery.start_soon(self._run_worker)
                await self._finished.wait()
        self._finished.set()

    async def _run_worker(self) -> None:
        """Whatever ends one worker ends them all, once their handlers have finished."""
        try:
            await self._work()
        except Error as error:
            self._error = error
        self.drain()
        self._membership.reader_count -= 1
        if not self._membership.reader_count:
            self._finished.set()

    async def _work(self) -> None:
        membership, handler = self._membership, self._handler
        while (message := membership.current.take() or await membership.wait()) is not None:
            member = membership.current
            on_trial = member.has_suspects and await self._await_turn(member, message)
            try:
                if not on_trial or batch_of(message).is_open(message):
                    result = handler(message)
                    if result is not None and inspect.isawaitable(result):
                        await result
            except Exception as error:  # noqa: BLE001 - it is logged
                retry_failed(message, error)
            else:
                message.ack()
            if on_trial:
                member.committer.end_isolation()
                self._trial.release()

    async def _await_turn(self, member: Member, message: Message) -> bool:
        """Return whether the message now holds the trial lock. No suspect may run beside one that is on trial."""
        if not (member.is_suspect(message) or (self._trial.locked() and member.was_abandoned(message))):
            return False
        await self._trial.acquire()
        await member.until_leased()
        if batch_of(message).owned_queue.active and member.is_suspect(message):
            await member.committer.begin_isolation(message)
            await member.until_leased()
        elif batch_of(message).owned_queue.active:
            self._trial.release()
            return False
        if not batch_of(message).owned_queue.active:
            member.prefetched.put_back(message)
        return True
