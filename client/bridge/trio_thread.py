"""Work that other threads give to trio's, and its outcome."""

import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any, Generic, TypeVar

import trio

from mqcluster.client.routing.broker_group import client_closed
from mqcluster.protocol.errors import BrokerFailed, Error, InvalidRequest, UnknownOutcome

T = TypeVar("T")

# After a close the core fails its open calls, each with its own error. They get this long to do so.
_CLOSING_S = 0.2
# Ctrl-C must end a blocking call within a second.
INTERRUPTED_DRAIN_S = 0.2


class Job(Generic[T]):
    __slots__ = ("_watchers", "bridge", "done", "error", "scope", "value")
    value: T

    def __init__(self, bridge: "Bridge") -> None:
        self.bridge, self.done = bridge, False
        self.error: BaseException | None = None
        self.scope: trio.CancelScope | None = None
        self._watchers: list[Callable[[], object]] = []

    def finish(self, value: Any = None, error: BaseException | None = None) -> None:
        if not self.done:
            self.value, self.error, self.done = value, error, True
            self._tell()

    def watch(self, watcher: Callable[[], object]) -> None:
        """Have `watcher` called once, on any thread, when it is done."""
        self._watchers.append(watcher)
        if self.done:
            self._tell()

    def _tell(self) -> None:
        with suppress(IndexError):  # another thread took the last
            while self._watchers:
                self._watchers.pop()()

    def result(self) -> T:
        if self.error is not None:
            raise self.error
        return self.value

    def cancel(self) -> None:
        self.bridge.soon(lambda: self.scope and self.scope.cancel())


class Bridge:
    """A thread that runs trio for as long as `root` holds its client or broker open."""

    def __init__(self, open_root: Callable[[], AbstractAsyncContextManager[Any]]) -> None:
        self.forked = False  # this process has only a copy of it, and no thread
        self.thread = threading.Thread(target=trio.run, args=(self._run,), name="mqcluster bridge", daemon=True)
        self._jobs: set[Job[Any]] = set()
        self._lasting: dict[Job[Any], Callable[[], object]] = {}  # each with what ends it
        self._handling: set[Job[Any]] = set()  # those of them that call the program's handlers
        self._interruptible: set[trio.CancelScope] = set()
        self._ended = False
        self._started, self._root_closed = threading.Event(), trio.Event()
        self.thread.start()
        self._started.wait()
        self.interrupted = False  # what is still open gets no time to finish
        self.root = RemoteBlock(self, partial(self._hold_root, open_root))
        self.root.closed.watch(partial(self.soon, self._end))

    @asynccontextmanager
    async def _hold_root(self, open_root: Callable[[], AbstractAsyncContextManager[T]]) -> AsyncIterator[T]:
        async with open_root() as value:
            yield value
            failure = await self._end_lasting()
        if failure is not None:
            raise failure

    def close(self, error: BaseException | None = None) -> Job[None]:
        """End what is open on it, and then the client. Unlike other blocks, it is left the same way after an error."""
        if is_interrupt(error):
            self.soon(self._hurry, isinstance(error, KeyboardInterrupt))
        return self.root.release()

    @contextmanager
    def until_interrupted(self) -> Iterator[None]:
        with trio.CancelScope() as scope:
            self._interruptible.add(scope)
            try:
                yield
            finally:
                self._interruptible.remove(scope)

    def _hurry(self, by_keyboard: bool) -> None:
        self.interrupted |= by_keyboard
        for scope in self._interruptible if by_keyboard else ():
            scope.deadline = trio.current_time() + INTERRUPTED_DRAIN_S
        for job in self._lasting:
            if job is not self.root.closed or not self.root.opened.done:
                job.cancel()

    async def _run(self) -> None:
        async with trio.open_nursery() as self._nursery:
            self._token = trio.lowlevel.current_trio_token()
            self._started.set()
            await self._root_closed.wait()
            with trio.move_on_after(_CLOSING_S):
                while self._jobs:  # noqa: ASYNC110 - once
                    await trio.sleep(0.001)
            for job in self._jobs:
                assert job.scope is not None
                job.scope.cancel()

    def soon(self, act: Callable[..., object], *args: Any) -> bool:
        """Have trio's thread call a function, unless it has ended. It is safe in a signal handler."""
        try:
            if not self.forked:
                self._token.run_sync_soon(act, *args)
        except trio.RunFinishedError:
            return False
        return not self.forked

    def call(self, work: Callable[[], Awaitable[T]]) -> Job[T]:
        job: Job[T] = Job(self)
        if not self.soon(self.start, job, work):
            job.finish(error=self.why_gone())
        return job

    def serve(
        self, work: Callable[[], Awaitable[None]], end: Callable[[], object] | None = None, *, handling: bool = False
    ) -> Job[None]:
        """Start work that lasts until it is cancelled, which is no error. A close ends it first, and waits."""
        job: Job[None] = Job(self)

        async def lasting() -> None:
            self._lasting[job] = end or job.cancel
            if handling:
                self._handling.add(job)
            await work()

        if not self.soon(self.start, job, lasting):
            job.finish(error=self.why_gone())
        return job

    def why_gone(self) -> Error:
        if self.forked:
            return InvalidRequest("this was opened before the process forked. Open it again in the child.")
        failure = self.root.closed.error
        return type(failure)(*failure.args) if isinstance(failure, BrokerFailed) else client_closed()

    def start(self, job: Job[Any], work: Callable[[], Awaitable[Any]]) -> None:
        """For trio's thread."""
        if self._ended:
            job.finish(error=self.why_gone())
        else:
            job.scope = trio.CancelScope()
            self._jobs.add(job)
            self._nursery.start_soon(self._carry_out, job, work)

    async def _carry_out(self, job: Job[Any], work: Callable[[], Awaitable[Any]]) -> None:
        assert job.scope is not None
        value, error = None, None
        try:
            with job.scope:
                value = await work()
        except BaseException as raised:  # noqa: BLE001 - the caller gets it
            error = raised
        self._jobs.remove(job)
        self._handling.discard(job)
        if self._lasting.pop(job, None) is None and job.scope.cancelled_caught:
            failure = self.why_gone()
            error = failure if isinstance(failure, BrokerFailed) else UnknownOutcome("the client closed meanwhile.")
        job.finish(value, error)

    async def _end_lasting(self) -> BaseException | None:
        """Handlers drain first, since they may need the rest."""
        errors = []
        while jobs := list(self._handling) or [job for job in self._lasting if job is not self.root.closed]:
            for job in jobs:
                self._lasting[job]()
            for job in jobs:
                job.watch((ended := trio.Event()).set)
                await ended.wait()
                errors.append(job.error)
        return next(filter(None, errors), None)

    def _end(self) -> None:
        self._ended = True
        self._root_closed.set()


class RemoteBlock(Generic[T]):
    """An `async with` block on trio's thread, which another thread enters and leaves."""

    def __init__(
        self,
        bridge: Bridge,
        open_: Callable[[], AbstractAsyncContextManager[T]],
        *,
        must_be_left: bool = False,
        handling: bool = False,
    ) -> None:
        """If its client is closed first it is left cleanly, or with `must_be_left` as if cancelled."""
        self.bridge = bridge
        self.opened: Job[T] = Job(bridge)
        self._open, self._released = open_, trio.Event()
        self._error: BaseException | None = None
        self.closed = bridge.serve(self._hold, None if must_be_left else self.release, handling=handling)
        self.closed.watch(lambda: self.opened.finish(error=self.closed.error or client_closed()))

    async def _hold(self) -> None:
        async with self._open() as value:
            self.opened.finish(value)
            await self._released.wait()
            if self._error is not None:
                raise self._error

    def release(self, error: BaseException | None = None) -> Job[None]:
        """Leave the block as `error` would. An interrupt, or another library's cancellation, cancels it."""
        if is_interrupt(error):
            self.closed.cancel()
        else:
            self.bridge.soon(self._release, error)
        return self.closed

    def check_not_cut_short(self, what: str) -> None:
        """For a block that was left cleanly: raise if the closing of its client had cut it short."""
        if self.closed.scope is not None and self.closed.scope.cancelled_caught:
            raise UnknownOutcome(f"the client was closed before the end of the block, so {what}.")

    def _release(self, error: BaseException | None) -> None:
        if not self._released.is_set():
            self._error = error
            self._released.set()


def is_interrupt(error: BaseException | None) -> bool:
    return error is not None and not isinstance(error, Exception | SystemExit)
