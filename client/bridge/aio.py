"""The client for asyncio."""

import asyncio
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Coroutine,
    Generator,
    Sequence,
)
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial, wraps
from types import TracebackType
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

from mqcluster.client import client as core
from mqcluster.client.admin import admin as core_admin
from mqcluster.client.bridge.aio_waiting import entered, outcome, outcome_after_cleanup, run_on_loop, until_done
from mqcluster.client.bridge.base_classes import SubscriptionBase, TransactionBase
from mqcluster.client.bridge.client_calls import ClientCalls, ClientOf
from mqcluster.client.bridge.consume_call import ConsumeCall
from mqcluster.client.bridge.put_buffer import MustWait, PutBuffer
from mqcluster.client.bridge.staged_batch import PendingBase
from mqcluster.client.bridge.trio_thread import Job, OpenRoot
from mqcluster.client.consumer.handler_loop import Handler, handle_each
from mqcluster.client.consumer.message_batch import DEFAULT_BATCH_LIMIT, MessageBatch
from mqcluster.client.consumer.options import DEFAULT_DRAIN_S, ReadOptions, Topics
from mqcluster.client.consumer.subscription import DEFAULT_RECEIVE_LIMIT
from mqcluster.client.message import Message
from mqcluster.client.producer.back_check import Checker
from mqcluster.client.producer.chunks import ManyOptions
from mqcluster.client.producer.receipts import Receipt
from mqcluster.client.producer.records import Body, SendOptions
from mqcluster.client.producer.request_reply import Responder
from mqcluster.protocol.util.times import Duration

T = TypeVar("T")
P = ParamSpec("P")


def _bridged(
    method: Callable[Concatenate[Any, P], Awaitable[T]],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    """Make a method that has trio's thread run the trio client's, and has the same signature."""

    @wraps(method)
    async def call(self: Any, /, *args: P.args, **kw: P.kwargs) -> T:
        job: Job[T] = self._calls.call(method, self._target_of, *args, **kw)
        return await outcome(job)

    return call


def _bridged_pages(
    method: Callable[Concatenate[Any, P], AsyncGenerator[T, None]],
) -> Callable[Concatenate[Any, P], AsyncGenerator[T, None]]:
    """Like `_bridged`, for an admin method that yields pages."""

    @wraps(method)
    async def pages(self: Any, /, *args: P.args, **kw: P.kwargs) -> AsyncGenerator[T, None]:
        next_page = self._calls.pages(method, *args, **kw)
        while (page := await outcome(next_page())) is not None:
            yield page

    return pages


class Pending(PendingBase):
    """A pipelined send. Await it for the receipt."""

    __slots__ = ()

    async def wait(self) -> Receipt:
        await until_done(self.batch.finished)
        return self.result()

    def __await__(self) -> Generator[Any, None, Receipt]:
        return self.wait().__await__()


class Producer:
    """Sends without waiting for acknowledgements. If a message fails, so does every one that was put after it."""

    def __init__(self, buffer: PutBuffer[Pending]) -> None:
        self._buffer = buffer

    @property
    def stored(self) -> int:
        return self._buffer.stored

    @property
    def unknown(self) -> int:
        return self._buffer.unknown

    @property
    def duplicates(self) -> int:
        return self._buffer.duplicates

    async def put(
        self,
        topic: str,
        body: Body,
        *,
        tag: str | None = None,
        keys: Sequence[str] | None = None,
        shard_key: str | None = None,
        on_done: Callable[[Pending], object] | None = None,
        **options: Unpack[SendOptions],
    ) -> Pending:
        """Queue a message. It waits only for room in the buffer. `on_done` is called on the loop."""
        if shard_key is None and tag is None and keys is None and on_done is None and not options:
            pending = Pending()
            if self._buffer.put_plain(pending, topic, body):
                return pending
        result = self._buffer.put(topic, body, tag, keys, shard_key, on_done, options)
        while type(result) is MustWait:
            await outcome(result.job)
            result = result.try_again()
        return result  # type: ignore[return-value]

    async def put_many(self, topic: str, bodies: Sequence[Body], **options: Unpack[ManyOptions]) -> Pending | None:
        """Queue messages faster than a `put` for each. Return the last one's handle.

        `tags`, `keys`, `shard_keys` and `dedup_keys` are lists, with a value or None for each body.
        """
        pending = None
        for step in self._buffer.put_many(topic, bodies, options):
            if isinstance(step, Job):
                await outcome(step)
            else:
                pending = step
        return pending

    async def flush(self) -> None:
        await outcome(self._buffer.flush())


class Subscription(SubscriptionBase):
    """An async iterator of messages, in order within each queue. A cancelled wait loses none."""

    async def __aiter__(self) -> AsyncGenerator[Message, None]:
        message: Message
        monotonic = self._hand_off.clock.monotonic
        while True:
            # This is `available`, in line: a second generator would add half to the time that each message takes.
            for batch, unread, ends_at in self._hand_off.slices():
                for message, message.slot, message.body in unread:
                    message.batch = batch
                    yield message
                    if ends_at and monotonic() >= ends_at:
                        break
            if not await outcome(self._refill()):
                return

    async def __anext__(self) -> Message:
        for message in await self.receive(1):
            return message
        raise StopAsyncIteration

    async def receive(self, limit: int = DEFAULT_RECEIVE_LIMIT, *, wait: Duration | None = None) -> list[Message]:
        while not (messages := self._take(limit)) and await outcome(self._refill(limit, wait)):
            pass
        return messages

    async def receive_batch(self, limit: int = DEFAULT_BATCH_LIMIT, *, wait: Duration | None = None) -> MessageBatch:
        while not (batch := self._take_batch(limit)) and await outcome(self._refill(limit, wait)):
            pass
        return batch

    async def commit(self) -> None:
        await outcome(self._commit())


class Transaction(TransactionBase):
    """A half message, and the decision on it. Leaving its block cleanly commits it."""

    async def __aenter__(self) -> Self:
        block = self._begin()
        self._entered = entered(block)
        self.id = (await self._entered.__aenter__()).id
        self._remote_block = block
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await self._entered.__aexit__(kind, error, traceback)
        self._check_committed(error)

    async def commit(self) -> None:
        await outcome(self._decide(commit=True))

    async def rollback(self) -> None:
        await outcome(self._decide(commit=False))


class Admin:
    """Topics, consumer groups, messages and brokers. Its calls are those of `mqcluster.Admin`."""

    def __init__(self, calls: ClientCalls) -> None:
        self._calls = calls

    def _target_of(self, client: core.Client) -> core_admin.Admin:
        return client.admin

    # `python -m tools.bridged_admin` writes these.
    add_schedule = _bridged(core_admin.Admin.add_schedule)
    backup = _bridged(core_admin.Admin.backup)
    clients = _bridged(core_admin.Admin.clients)
    commit_transaction = _bridged(core_admin.Admin.commit_transaction)
    create_topic = _bridged(core_admin.Admin.create_topic)
    dashboard_links = _bridged(core_admin.Admin.dashboard_links)
    dead_letter_pages = _bridged_pages(core_admin.Admin.dead_letter_pages)
    dead_letters = _bridged(core_admin.Admin.dead_letters)
    delayed_messages = _bridged(core_admin.Admin.delayed_messages)
    delete_group = _bridged(core_admin.Admin.delete_group)
    delete_topic = _bridged(core_admin.Admin.delete_topic)
    find_messages = _bridged(core_admin.Admin.find_messages)
    group = _bridged(core_admin.Admin.group)
    groups = _bridged(core_admin.Admin.groups)
    held_messages = _bridged(core_admin.Admin.held_messages)
    leave = _bridged(core_admin.Admin.leave)
    message_pages = _bridged_pages(core_admin.Admin.message_pages)
    missing_groups = _bridged(core_admin.Admin.missing_groups)
    purge = _bridged(core_admin.Admin.purge)
    redrive = _bridged(core_admin.Admin.redrive)
    remove_member = _bridged(core_admin.Admin.remove_member)
    remove_schedule = _bridged(core_admin.Admin.remove_schedule)
    reset_group = _bridged(core_admin.Admin.reset_group)
    resume_transaction = _bridged(core_admin.Admin.resume_transaction)
    rollback_transaction = _bridged(core_admin.Admin.rollback_transaction)
    routes = _bridged(core_admin.Admin.routes)
    schedule_status = _bridged(core_admin.Admin.schedule_status)
    schedules = _bridged(core_admin.Admin.schedules)
    scrub = _bridged(core_admin.Admin.scrub)
    set_levels = _bridged(core_admin.Admin.set_levels)
    show_message = _bridged(core_admin.Admin.show_message)
    status = _bridged(core_admin.Admin.status)
    topic = _bridged(core_admin.Admin.topic)
    topics = _bridged(core_admin.Admin.topics)
    transaction_pages = _bridged_pages(core_admin.Admin.transaction_pages)
    transactions = _bridged(core_admin.Admin.transactions)
    transfer = _bridged(core_admin.Admin.transfer)
    update_group = _bridged(core_admin.Admin.update_group)
    update_topic = _bridged(core_admin.Admin.update_topic)


class Client:
    """A connection to a cluster, for any number of tasks. Its calls are those of `mqcluster.Client`."""

    def __init__(self, calls: ClientCalls) -> None:
        self._calls = calls
        self.admin = Admin(calls)

    def _target_of(self, client: core.Client) -> core.Client:
        return client

    send = _bridged(core.Client.send)
    send_batch = _bridged(core.Client.send_batch)
    cancel = _bridged(core.Client.cancel)
    request = _bridged(core.Client.request)

    @asynccontextmanager
    async def producer(self, *, timeout: Duration | None = None) -> AsyncIterator[Producer]:
        buffer = self._calls.producer(timeout, Pending, one_thread=True)
        async with entered(buffer.block):
            yield Producer(buffer)
        buffer.check_not_cut_short()

    def transaction(
        self,
        topic: str,
        body: Body,
        *,
        producer_group: str,
        tag: str | None = None,
        keys: Sequence[str] | None = None,
        shard_key: str | None = None,
        timeout: Duration | None = None,
        **options: Unpack[SendOptions],
    ) -> Transaction:
        named = {"producer_group": producer_group, "tag": tag, "keys": keys, "shard_key": shard_key, "timeout": timeout}
        return Transaction(self._calls.transaction(topic, body, **named, **options))

    async def answer_checks(self, producer_group: str, check: Checker) -> None:
        """Answer the back-check until cancelled, or until the client is closed."""
        await outcome_after_cleanup(self._calls.answer_checks(producer_group, check))

    @asynccontextmanager
    async def subscribe(
        self,
        topic: Topics,
        *,
        group: str | None = None,
        queues: Collection[int] | None = None,
        **options: Unpack[ReadOptions],
    ) -> AsyncIterator[Subscription]:
        block = self._calls.subscribe(topic, group, queues, options)
        async with entered(block):
            yield Subscription(block)

    async def consume(
        self,
        topic: Topics,
        handler: Handler,
        *,
        group: str,
        concurrency: int = 1,
        drain_timeout: Duration | None = None,
        **options: Unpack[ReadOptions],
    ) -> None:
        """Run the handler in tasks of this loop. If cancelled, running ones get `drain_timeout` to finish."""
        with self._calls.consuming(topic, handler, group, concurrency, drain_timeout, options) as consume_call:
            workers = []
            refill_lock = asyncio.Lock()
            try:
                async with entered(consume_call.block):
                    for _ in range(concurrency):
                        workers.append(asyncio.create_task(_run_worker(consume_call, handler, refill_lock)))
                    await until_done(consume_call.block.closed)
            finally:
                for worker in workers:
                    worker.cancel()
                await asyncio.gather(*workers, return_exceptions=True)
            consume_call.raise_error()

    async def respond(
        self,
        topic: Topics,
        handler: Responder,
        *,
        group: str,
        concurrency: int = 16,
        drain_timeout: Duration = DEFAULT_DRAIN_S,
        **options: Unpack[ReadOptions],
    ) -> None:
        with self._calls.responding(topic, handler, group, concurrency, drain_timeout, options) as job:
            await outcome_after_cleanup(job)


async def _run_worker(consume_call: ConsumeCall, handler: Handler, refill_lock: asyncio.Lock) -> None:
    pool = consume_call.pool
    try:
        while True:
            async with refill_lock:  # only one worker asks for more
                if not pool.has_available and not await outcome(consume_call.refill()):
                    break
            with pool.working() as messages:
                await handle_each(messages, handler, is_failure=_is_handler_failure)
            if pool.has_available:  # a handler that never suspends must not keep the loop to itself
                await asyncio.sleep(0)
    except asyncio.CancelledError:
        raise
    except BaseException as error:  # noqa: BLE001 - `consume` raises it
        consume_call.stop(error)
    finally:
        consume_call.stop()


def _is_handler_failure(error: BaseException) -> bool:
    """A `CancelledError` is a failure too if this task was not cancelled: the handler awaited another that was."""
    task = asyncio.current_task()
    assert task is not None
    from_another_task = isinstance(error, asyncio.CancelledError) and not task.cancelling()
    if not (isinstance(error, Exception) or from_another_task):
        return False
    while task.cancelling():  # a task group that fails can leave its own cancellation counted
        task.uncancel()
    return True


@asynccontextmanager
async def open_bridge(open_root: OpenRoot, client_of: ClientOf = lambda client: client) -> AsyncIterator[ClientCalls]:
    """Run trio's thread, with the root block open on it, for the length of this block."""
    calls = ClientCalls(open_root, partial(run_on_loop, asyncio.get_running_loop()), client_of)
    async with entered(calls.bridge.root, calls.bridge.close):
        await until_done(calls.opened)
        yield calls


def _bridged_connect(
    connect: Callable[P, AbstractAsyncContextManager[core.Client]],
) -> Callable[P, AbstractAsyncContextManager[Client]]:
    """Make this API's `connect`, with the signature of trio's."""

    @wraps(connect)
    @asynccontextmanager
    async def connected(*args: P.args, **kw: P.kwargs) -> AsyncIterator[Client]:
        async with open_bridge(partial(connect, *args, **kw)) as calls:
            yield Client(calls)

    return connected


connect = _bridged_connect(core.connect)
