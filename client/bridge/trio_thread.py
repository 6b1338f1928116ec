"""The thread that runs trio, and the two things that other threads have it do: run a job, and hold a block open."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any, Generic, TypeVar, TypeVarTuple

import trio

from mqcluster.client.bridge.threads import threads_in_use
from mqcluster.client.routing.broker_group import client_closed
from mqcluster.protocol.errors import BrokerFailed, Error, InvalidRequest, UnknownOutcome
from mqcluster.protocol.util.clock import current_clock

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

# Makes the block that a bridge exists for: that of a client, an embedded broker or a name server.
OpenRoot = Callable[[], AbstractAsyncContextManager[Any]]
# For trio's thread: calls a function where the program's own code runs, and gives its result.
RunInProgram = Callable[[Callable[[], object]], Awaitable[Any]]

# A client that closes fails its open calls, each with its own error. They get this long to end that way.
_CLOSING_S = 0.2
# Ctrl-C must end a blocking call within a second.
INTERRUPTED_DRAIN_S = 0.2


class Job(Generic[T]):
    """The outcome of some work on trio's thread. It is a future that any thread can wait for."""

    __slots__ = ("_watchers", "bridge", "done", "error", "scope", "value")
    value: T

    def __init__(self, bridge: "Bridge") -> None:
        self.bridge = bridge
        self.done = False
        self.error: BaseException | None = None
        self.scope: trio.CancelScope | None = None  # around its task, if it has one
        self._watchers: list[Callable[[], object]] = []

    def finish(self, value: Any = None, error: BaseException | None = None) -> None:
        """Set the outcome, unless it has one."""
        if not self.done:
            self.value = value
            self.error = error
            self.done = True  # last, since other threads read the outcome as soon as they see this
            self._call_watchers()

    def watch(self, watcher: Callable[[], object]) -> None:
        """Have `watcher` called once, on any thread, when it is done."""
        self._watchers.append(watcher)
        if self.done:
            self._call_watchers()

    def _call_watchers(self) -> None:
        with suppress(IndexError):  # another thread took the last
            while self._watchers:
                self._watchers.pop()()

    def result(self) -> T:
        if self.error is not None:
            raise self.error
        return self.value

    def cancel(self) -> None:
        """Cancel its task, if it has one."""
        self.bridge.soon(self._cancel_task)

    def _cancel_task(self) -> None:
        if self.scope is not None:
            self.scope.cancel()


class Bridge:
    """A thread that runs trio for as long as `root` holds its client or broker open.

    A job is either a call, which ends by itself, or a service, such as a consumer, which runs until it is stopped.
    """

    def __init__(self, open_root: OpenRoot) -> None:
        self.forked = False  # this process has only a copy of it, and no thread
        self.interrupted = False  # by Ctrl-C, so what is still open gets no time to finish
        self._jobs: set[Job[Any]] = set()
        self._services: dict[Job[None], Callable[[], object]] = {}  # each with what stops it
        self._handler_services: set[Job[None]] = set()  # those that call the program's handlers
        self._interruptible: set[trio.CancelScope] = set()
        self.threads = threads_in_use()
        self._started: Job[None] = Job(self)
        self._root_closed = trio.Event()
        self.thread = self.threads.start(partial(current_clock().run, self._run), "mqcluster bridge")
        self.threads.wait(self._started.watch)
        self.root = RemoteBlock(self, partial(self._hold_root, open_root))
        self.root.closed.watch(partial(self.soon, self._root_closed.set))

    # On any thread

    def soon(self, function: Callable[[*Arguments], object], *args: *Arguments) -> bool:
        """Have trio's thread call a function. False means that the thread is gone. It is safe in a signal handler."""
        if self.forked:
            return False
        try:
            self._token.run_sync_soon(function, *args)
        except trio.RunFinishedError:
            return False
        return True

    def call(self, work: Callable[[], Awaitable[T]]) -> Job[T]:
        """Start work that ends by itself."""
        job: Job[T] = Job(self)
        if not self.soon(self.start, job, work):
            job.finish(error=self.why_gone())
        return job

    def serve(
        self,
        work: Callable[[], Awaitable[None]],
        stop: Callable[[], object] | None = None,
        *,
        runs_handlers: bool = False,
    ) -> Job[None]:
        """Start a service. Cancelling one is no error. `close` ends it with `stop`, or else cancels it, and waits."""
        job: Job[None] = Job(self)

        async def service() -> None:
            self._services[job] = stop or job.cancel
            if runs_handlers:
                self._handler_services.add(job)
            await work()

        if not self.soon(self.start, job, service):
            job.finish(error=self.why_gone())
        return job

    def close(self, error: BaseException | None = None) -> Job[None]:
        """Stop the services, and then leave the root block. Unlike other blocks, it is left cleanly after an error."""
        if is_interrupt(error):
            self.soon(self._interrupt, isinstance(error, KeyboardInterrupt))
        return self.root.release()

    def why_gone(self) -> Error:
        """Return the error for a job that trio's thread can no longer do."""
        if self.forked:
            return InvalidRequest("this was opened before the process forked. Open it again in the child.")
        failure = self.root.closed.error
        if isinstance(failure, BrokerFailed):
            return type(failure)(*failure.args)
        return client_closed()

    # On trio's thread

    async def _run(self) -> None:
        async with trio.open_nursery() as self._nursery:
            self._token = trio.lowlevel.current_trio_token()
            self._started.finish()
            await self._root_closed.wait()
            with trio.move_on_after(_CLOSING_S):
                while self._jobs:  # noqa: ASYNC110 - this happens once, and briefly
                    await trio.sleep(0.001)
            for job in self._jobs:
                job._cancel_task()

    @asynccontextmanager
    async def _hold_root(self, open_root: OpenRoot) -> AsyncIterator[Any]:
        async with open_root() as value:
            yield value
            failure = await self._stop_services()
        if failure is not None:
            raise failure

    def start(self, job: Job[T], work: Callable[[], Awaitable[T]]) -> None:
        """Run the work in a new task, and finish the job with its outcome."""
        if self._root_closed.is_set():
            job.finish(error=self.why_gone())
        else:
            job.scope = trio.CancelScope()
            self._jobs.add(job)
            self._nursery.start_soon(self._run_job, job, work)

    async def _run_job(self, job: Job[Any], work: Callable[[], Awaitable[object]]) -> None:
        assert job.scope is not None
        value = None
        error = None
        try:
            with job.scope:
                value = await work()
        except BaseException as raised:  # noqa: BLE001 - the caller gets it
            error = raised
        self._jobs.remove(job)
        self._handler_services.discard(job)
        was_service = self._services.pop(job, None) is not None
        if job.scope.cancelled_caught and not was_service:
            failure = self.why_gone()
            error = failure if isinstance(failure, BrokerFailed) else UnknownOutcome("the client closed meanwhile.")
        job.finish(value, error)

    async def _stop_services(self) -> BaseException | None:
        """Stop every service, and return the first error. Handlers drain first, since they may need the others."""
        first_error = None
        while jobs := list(self._handler_services) or [job for job in self._services if job is not self.root.closed]:
            for job in jobs:
                stop = self._services[job]
                stop()
            for job in jobs:
                ended = trio.Event()
                job.watch(ended.set)
                await ended.wait()
                first_error = first_error or job.error
        return first_error

    @contextmanager
    def until_interrupted(self) -> Iterator[None]:
        """Cancel the block soon after Ctrl-C, even if it is shielded from the cancellation of its service."""
        with trio.CancelScope() as scope:
            self._interruptible.add(scope)
            try:
                yield
            finally:
                self._interruptible.remove(scope)

    def _interrupt(self, by_keyboard: bool) -> None:
        """Cancel the services. The root is spared once it is open, so that they can still commit and flush."""
        if by_keyboard:
            self.interrupted = True
            for scope in self._interruptible:
                scope.deadline = trio.current_time() + INTERRUPTED_DRAIN_S
        for job in self._services:
            if job is not self.root.closed or not self.root.opened.done:
                job.cancel()


class RemoteBlock(Generic[T]):
    """An `async with` block on trio's thread, which another thread enters and leaves.

    It starts to open when it is made. If its client is closed first, it is left cleanly, or with `cancel_on_close`
    as if cancelled.
    """

    def __init__(
        self,
        bridge: Bridge,
        open_: Callable[[], AbstractAsyncContextManager[T]],
        *,
        cancel_on_close: bool = False,
        runs_handlers: bool = False,
    ) -> None:
        self.bridge = bridge
        self.opened: Job[T] = Job(bridge)  # gives what `as` would
        self._open = open_
        self._released = trio.Event()
        self._error: BaseException | None = None
        self.closed = bridge.serve(self._hold, None if cancel_on_close else self.release, runs_handlers=runs_handlers)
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

    def _release(self, error: BaseException | None) -> None:
        if not self._released.is_set():
            self._error = error
            self._released.set()

    def check_not_cut_short(self, consequence: str) -> None:
        """For a block that the program left cleanly: raise if the closing of its client had cancelled it."""
        if self.closed.scope is not None and self.closed.scope.cancelled_caught:
            raise UnknownOutcome(f"the client was closed before the end of the block, so {consequence}.")


def is_interrupt(error: BaseException | None) -> bool:
    """Tell whether it is Ctrl-C, a cancellation, or the like."""
    return error is not None and not isinstance(error, Exception | SystemExit)
