"""What each call of a bridged client has trio's thread do. Only the waiting differs between the two APIs."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from functools import partial
from typing import Any, TypeVar
from weakref import WeakSet

from mqcluster.client.bridge.awaited_send import send
from mqcluster.client.bridge.put_buffer import PendingBase, PutBuffer, RunInProgram
from mqcluster.client.bridge.trio_thread import INTERRUPTED_DRAIN_S, Bridge, Job, RemoteBlock
from mqcluster.client.client import Client
from mqcluster.client.consumer.hand_off import HandlerPool, HandOff, open_hand_off, open_handler_pool
from mqcluster.client.consumer.options import Reading, ReadOptions, check_handler
from mqcluster.client.consumer.termination import draining_on_sigterm, end_now
from mqcluster.client.message import Message
from mqcluster.client.producer.request_reply import answer_request
from mqcluster.client.producer.transactions import Transaction
from mqcluster.protocol.util.times import Duration, to_seconds

T = TypeVar("T")
P = TypeVar("P", bound=PendingBase)


class ClientCalls:
    def __init__(
        self,
        open_root: Callable[[], AbstractAsyncContextManager[Any]],
        run_in_program: RunInProgram,
        client_of: Callable[[Any], Any] = lambda client: client,
    ) -> None:
        self.bridge, self._run_in_program = Bridge(open_root), run_in_program
        self.producers: WeakSet[PutBuffer[Any]] = WeakSet()
        self.opened: Job[Client] = Job(self.bridge)
        root = self.bridge.root.opened
        root.watch(lambda: self.opened.finish(None if root.error else client_of(root.value), root.error))

    def call(self, method: Callable[..., Awaitable[T]], part: Callable[[Client], Any], *args: Any, **kw: Any) -> Job[T]:
        if method is Client.send:
            return send(self.bridge, self.opened.value, *args, **kw)  # type: ignore[return-value]
        if callable(report := kw.get("on_progress")):
            kw["on_progress"] = lambda size: self.bridge.call(partial(self._run_in_program, partial(report, size)))
        return self.bridge.call(partial(method, part(self.opened.value), *args, **kw))

    def pages(
        self, method: Callable[..., AsyncGenerator[T, None]], *args: Any, **kw: Any
    ) -> Callable[[], Job[T | None]]:
        """Return what fetches the next page, or None after the last."""
        return partial(self.bridge.call, partial(anext, method(self.opened.value.admin, *args, **kw), None))

    def producer(self, timeout: Duration | None, handle: type[P]) -> PutBuffer[P]:
        self.producers.add(buffer := PutBuffer(self.bridge, self.opened.value, timeout, handle, self._run_in_program))
        return buffer

    def transaction(self, *args: Any, **kw: Any) -> Callable[[], RemoteBlock[Transaction]]:
        """Check it now, and return what begins it. Closing the client never commits one."""
        transaction = self.opened.value.transaction(*args, **kw)
        return partial(RemoteBlock, self.bridge, lambda: transaction, must_be_left=True)

    def _reading(self, topic: str, options: ReadOptions) -> Reading:
        return Reading(self.opened.value._cluster, topic, self.opened.value._timeout_s, **options)

    def subscribe(
        self, topic: str, group: str | None, queues: Collection[int] | None, options: ReadOptions
    ) -> RemoteBlock[HandOff]:
        return RemoteBlock(self.bridge, partial(open_hand_off, self._reading(topic, options), group, queues))

    def _called_in_program(self, function: Callable[[Message], Any]) -> Callable[[Message], Any]:
        """What cannot be called is left for the core to refuse."""

        async def call(message: Message) -> Any:
            with self.bridge.until_interrupted():
                return await self._run_in_program(partial(function, message))
            raise InterruptedError("its program was interrupted")

        return call if callable(function) else function

    def answer_checks(self, producer_group: str, check: Callable[[Message], Any]) -> Job[None]:
        answer = partial(self.opened.value.answer_checks, producer_group, self._called_in_program(check))
        return self.bridge.serve(answer, handling=True)

    @contextmanager
    def responding(
        self, topic: str, handler: Any, group: str, concurrency: int, drain_timeout: Duration, options: ReadOptions
    ) -> Iterator[Job[None]]:
        check_handler(handler, concurrency)
        reading = self._reading(topic, options)
        answer = partial(answer_request, self.opened.value._cluster, self._called_in_program(handler))
        job = self.bridge.serve(
            lambda: reading.consume(reading.membership(group, for_threads=True), answer, concurrency, drain_timeout),
            handling=True,
        )
        with draining_on_sigterm(job.cancel):
            yield job

    @contextmanager
    def consuming(
        self, topic: str, handler: Any, group: str, concurrency: int, drain_timeout: Duration, options: ReadOptions
    ) -> Iterator["ConsumeCall"]:
        check_handler(handler, concurrency)
        drain_s = to_seconds("drain_timeout", drain_timeout)
        consume_call = ConsumeCall(self.bridge, self._reading(topic, options), group, drain_s)
        with draining_on_sigterm(consume_call.terminate):
            yield consume_call


class ConsumeCall:
    """One call of `consume`. Whatever ends a worker ends them all, once their handlers have finished."""

    def __init__(self, bridge: Bridge, reading: Reading, group: str, drain_s: float) -> None:
        self.drain_s, self._bridge = drain_s, bridge
        self.error: BaseException | None = None
        self.block: RemoteBlock[HandlerPool] = RemoteBlock(
            bridge, partial(open_handler_pool, reading, group, self._drain_s), handling=True
        )

    def _drain_s(self) -> float:
        return min(self.drain_s, INTERRUPTED_DRAIN_S) if self._bridge.interrupted else self.drain_s

    def refill(self) -> Job[bool]:
        return self._bridge.call(self.block.opened.value.refill)

    def stop(self, error: BaseException | None = None) -> Job[None]:
        if isinstance(error, KeyboardInterrupt):
            self.drain_s = min(self.drain_s, INTERRUPTED_DRAIN_S)
        if not self.block.closed.done:
            self.error = self.error or error
        return self.block.release(error)

    def terminate(self) -> None:
        """A handler may still hold the main thread when the drain has ended. Then the signal must come again."""
        self.block.release().watch(self._terminate_if_busy)

    def _terminate_if_busy(self) -> None:
        opened = self.block.opened
        if opened.done and opened.error is None and opened.value.is_busy:
            end_now()

    def raise_error(self) -> None:
        if error := self.block.closed.error or self.error:
            raise error
