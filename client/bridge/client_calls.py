"""What each call of a bridged client has trio's thread do. Only the waiting differs between the two APIs."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar
from weakref import WeakSet

from mqcluster.client.bridge.awaited_send import send
from mqcluster.client.bridge.consume_call import ConsumeCall
from mqcluster.client.bridge.put_buffer import PutBuffer
from mqcluster.client.bridge.staged_batch import PendingBase
from mqcluster.client.bridge.trio_thread import Bridge, Job, OpenRoot, RemoteBlock, RunInProgram
from mqcluster.client.client import Client
from mqcluster.client.consumer.hand_off import HandOff, open_hand_off
from mqcluster.client.consumer.options import Reading, ReadOptions, Topics, check_handler, read_drain_timeout
from mqcluster.client.consumer.termination import draining_on_sigterm
from mqcluster.client.message import Message
from mqcluster.client.producer.request_reply import answer_request
from mqcluster.client.producer.transactions import Transaction
from mqcluster.protocol.util.times import Duration

T = TypeVar("T")
P = TypeVar("P", bound=PendingBase)

ClientOf = Callable[[Any], Client | None]

_SEND = Client.send  # as the bridged clients have it, even after tracing has replaced it


class ClientCalls:
    """Starts each of a client's calls on trio's thread, and returns the job or block to wait for.

    `client_of` finds the client in what the root block gives. A name server has none.
    """

    def __init__(self, open_root: OpenRoot, run_in_program: RunInProgram, client_of: ClientOf) -> None:
        self.bridge = Bridge(open_root)
        self.opened: Job[Client] = Job(self.bridge)
        self.put_buffers: WeakSet[PutBuffer[Any]] = WeakSet()
        self._run_in_program = run_in_program
        root = self.bridge.root.opened
        root.watch(lambda: self.opened.finish(None if root.error else client_of(root.value), root.error))

    def call(
        self, method: Callable[..., Awaitable[T]], target_of: Callable[[Client], object], *args: Any, **kw: Any
    ) -> Job[T]:
        """Call a method of the client, or of its `admin`, whichever `target_of` picks."""
        if method is _SEND:
            return send(self.bridge, self.opened.value, *args, **kw)  # type: ignore[return-value]
        if callable(report := kw.get("on_progress")):  # a backup's callback is the program's code
            kw["on_progress"] = lambda size: self.bridge.call(partial(self._run_in_program, partial(report, size)))
        return self.bridge.call(partial(method, target_of(self.opened.value), *args, **kw))

    def pages(
        self, method: Callable[..., AsyncGenerator[T, None]], *args: Any, **kw: Any
    ) -> Callable[[], Job[T | None]]:
        """Return what fetches the next page, or None after the last."""
        return partial(self.bridge.call, partial(anext, method(self.opened.value.admin, *args, **kw), None))

    def producer(self, timeout: Duration | None, pending_type: type[P], *, one_thread: bool) -> PutBuffer[P]:
        buffer = PutBuffer(
            self.bridge, self.opened.value, timeout, pending_type, self._run_in_program, one_thread=one_thread
        )
        self.put_buffers.add(buffer)
        return buffer

    def transaction(self, *args: Any, **kw: Any) -> Callable[[], RemoteBlock[Transaction]]:
        """Check the arguments now, and return what begins the transaction. Closing the client never commits one."""
        transaction = self.opened.value.transaction(*args, **kw)
        return partial(RemoteBlock, self.bridge, lambda: transaction, cancel_on_close=True)

    def _reading(self, topic: Topics, options: ReadOptions) -> Reading:
        return Reading(self.opened.value._cluster, topic, self.opened.value._timeout_s, **options)

    def subscribe(
        self, topic: Topics, group: str | None, queues: Collection[int] | None, options: ReadOptions
    ) -> RemoteBlock[HandOff]:
        return RemoteBlock(self.bridge, partial(open_hand_off, self._reading(topic, options), group, queues))

    def _called_in_program(self, function: Callable[[Message], Any]) -> Callable[[Message], Any]:
        """Wrap a handler so that it runs where the program's code does. The trio client refuses a non-callable."""

        async def call(message: Message) -> Any:
            with self.bridge.until_interrupted():
                return await self._run_in_program(partial(function, message))
            raise InterruptedError("its program was interrupted")

        return call if callable(function) else function

    def answer_checks(self, producer_group: str, check: Callable[[Message], Any]) -> Job[None]:
        answer = partial(self.opened.value.answer_checks, producer_group, self._called_in_program(check))
        return self.bridge.serve(answer, runs_handlers=True)

    @contextmanager
    def responding(
        self,
        topic: Topics,
        handler: Callable[[Message], object],
        group: str,
        concurrency: int,
        drain_timeout: Duration,
        options: ReadOptions,
    ) -> Iterator[Job[None]]:
        check_handler(handler, concurrency)
        reading = self._reading(topic, options)
        answer = partial(answer_request, self.opened.value._cluster, self._called_in_program(handler))
        job = self.bridge.serve(
            lambda: reading.consume(reading.membership(group, for_threads=True), answer, concurrency, drain_timeout),
            runs_handlers=True,
        )
        with draining_on_sigterm(job.cancel):
            yield job

    @contextmanager
    def consuming(
        self,
        topic: Topics,
        handler: Callable[[Message], object],
        group: str,
        concurrency: int,
        drain_timeout: Duration | None,
        options: ReadOptions,
    ) -> Iterator[ConsumeCall]:
        check_handler(handler, concurrency)
        limits = read_drain_timeout(drain_timeout)
        consume_call = ConsumeCall(self.bridge, self._reading(topic, options), group, concurrency, limits)
        with draining_on_sigterm(consume_call.terminate):
            yield consume_call
