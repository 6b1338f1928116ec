"""Calling a handler for each message, in all three APIs, and the trio tasks that do so for `consume`."""

import inspect
import logging
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain

import trio

from mqcluster.client.consumer.drain_log import log_cut_short, log_waiting
from mqcluster.client.consumer.in_flight import batch_of
from mqcluster.client.consumer.member import Member
from mqcluster.client.consumer.membership import GroupMembership
from mqcluster.client.message import Message
from mqcluster.protocol.errors import Error, InvalidRequest
from mqcluster.protocol.util.clock import current_clock
from mqcluster.protocol.util.tasks import background

logger = logging.getLogger("mqcluster.client")

Handler = Callable[[Message], Awaitable[object] | object]

NOT_AWAITED = "nothing would await this handler. Give a plain function, or use mqcluster.aio."


class BulkHandler(ABC):
    """A handler for trio's `consume` that takes several messages at a time, and settles them itself."""

    @abstractmethod
    async def handle_some(self, messages: Iterator[Message]) -> None:
        """Take one or more of the messages, which need no wait."""

    async def __call__(self, message: Message) -> None:
        await self.handle_some(iter([message]))


def fail_attempt(message: Message, error: BaseException) -> None:
    logger.warning("the handler failed on %s, attempt %d", message.id, message.attempt, exc_info=error)
    message.retry(error)


async def handle_each(
    messages: Iterable[Message],
    handler: Handler,
    *,
    is_failure: Callable[[BaseException], bool] = lambda error: isinstance(error, Exception),
    can_await: bool = True,
) -> None:
    """Call the handler on each message. Acknowledge the message if it returns, and retry the message if it fails.

    What `is_failure` rejects, such as a cancellation, is raised, and leaves the message unsettled.
    This awaits nothing but the handler, so it runs under trio, under asyncio, or with no event loop at all.
    """
    if isinstance(handler, BulkHandler):
        remaining = iter(messages)
        for first in remaining:
            await handler.handle_some(chain([first], remaining))
        return
    for message in messages:
        try:
            result = handler(message)
            if result is not None and inspect.isawaitable(result):
                if not can_await:
                    break  # to raise where it does not count as the handler's failure
                await result
        except BaseException as error:
            if not is_failure(error):
                raise
            fail_attempt(message, error)
        else:
            message.ack()
    else:
        return
    raise InvalidRequest(NOT_AWAITED)


def handle_each_blocking(messages: Iterable[Message], handler: Handler) -> None:
    """Run `handle_each` on a plain thread. It never suspends there, so one step takes it to its end."""
    with suppress(StopIteration):
        handle_each(messages, handler, can_await=False).send(None)


class HandlerLoop:
    """Runs a handler over a group's messages in `concurrency` trio tasks."""

    def __init__(self, membership: GroupMembership, handler: Handler, concurrency: int, drain_s: float) -> None:
        membership.reader_count = concurrency
        self._clock = current_clock()
        self._membership = membership
        self._handler = handler
        self._drain_s = drain_s
        self._error: Error | None = None
        self._draining = trio.CancelScope(shield=True)
        self._has_begun_to_drain = False
        self._finished = trio.Event()
        self._isolation_lock = trio.Lock()

    async def run(self) -> None:
        """Handle messages until told to drain, or idle. If cancelled, drain first."""
        async with background() as nursery:
            nursery.start_soon(self._run_workers)
            try:
                await self._finished.wait()
            finally:
                self.drain(self._drain_s)
                self._draining.deadline = min(self._draining.deadline, trio.current_time() + self._drain_s)
        if self._error is not None:
            raise self._error

    def drain(self, drain_s: float) -> None:
        """Start no more handlers, and give those that are running some time to finish."""
        self._membership.stop()
        if not self._has_begun_to_drain:
            self._has_begun_to_drain = True
            self._draining.deadline = trio.current_time() + drain_s
            log_waiting(self._membership)

    async def _run_workers(self) -> None:
        with self._draining:
            async with background() as nursery:
                for _ in range(self._membership.reader_count):
                    nursery.start_soon(self._run_worker)
                await self._finished.wait()
        if self._draining.cancelled_caught:
            log_cut_short(self._membership)
        self._finished.set()

    async def _run_worker(self) -> None:
        """Whatever ends one worker ends them all, once their handlers have finished."""
        try:
            await self._work()
        except Error as error:
            self._error = error
        self.drain(self._drain_s)
        self._membership.reader_count -= 1
        if not self._membership.reader_count:
            self._finished.set()

    async def _work(self) -> None:
        membership = self._membership
        while (message := membership.current.take() or await membership.wait()) is not None:
            member = membership.current
            if member.has_suspects and await self._isolate_if_suspect(member, message):
                if batch_of(message).is_open(message):
                    await handle_each([message], self._handler)
                await member.end_isolation()
                self._isolation_lock.release()
            else:
                await handle_each(self._rest_of_slice(message), self._handler)

    def _rest_of_slice(self, first: Message) -> Iterator[Message]:
        """Yield `first`, and then the messages that need no wait and cannot be suspects."""
        membership = self._membership
        monotonic = self._clock.monotonic
        message: Message | None = first
        while message is not None:
            yield message
            # This is `Member.take` in line, since it runs for each message.
            member = membership.current
            if member.has_suspects or monotonic() >= member.slice_ends_at:
                return
            message = member.prefetched.take()

    async def _isolate_if_suspect(self, member: Member, message: Message) -> bool:
        """Return whether the message now holds the isolation lock, which keeps two suspects from running at once.

        If the member has lost it or is stopping, the message is put back, and so is no longer open.
        """
        must_wait = self._isolation_lock.locked() and member.was_abandoned(message)
        if not (member.is_suspect(message) or must_wait):
            return False
        await self._isolation_lock.acquire()
        await member.until_leased()
        if member.may_handle(message):
            if not member.is_suspect(message):
                self._isolation_lock.release()
                return False
            await member.committer.begin_isolation(message)
            await member.until_leased()
        if not member.may_handle(message):
            member.prefetched.put_back(message)
        return True
