"""The client for plain threads."""

import inspect
import os
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Generator, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

from mqcluster.client import client as core
from mqcluster.client.admin import admin as core_admin
from mqcluster.client.bridge.base_classes import SubscriptionBase, TransactionBase
from mqcluster.client.bridge.client_calls import ClientCalls
from mqcluster.client.bridge.consume_call import ConsumeCall
from mqcluster.client.bridge.put_buffer import MustWait, PutBuffer
from mqcluster.client.bridge.staged_batch import PendingBase
from mqcluster.client.bridge.thread_waiting import (
    as_handler,
    close_bridge,
    enter,
    leave,
    open_bridge,
    outcome,
    until_done,
)
from mqcluster.client.bridge.trio_thread import Job
from mqcluster.client.consumer.hand_off import available
from mqcluster.client.consumer.handler_loop import NOT_AWAITED, handle_each_blocking
from mqcluster.client.consumer.message_batch import DEFAULT_BATCH_LIMIT, MessageBatch
from mqcluster.client.consumer.options import DEFAULT_DRAIN_S, ReadOptions, Topics
from mqcluster.client.consumer.subscription import DEFAULT_RECEIVE_LIMIT
from mqcluster.client.message import Message
from mqcluster.client.producer.chunks import ManyOptions
from mqcluster.client.producer.receipts import Receipt
from mqcluster.client.producer.records import Body, SendOptions
from mqcluster.client.producer.transactions import Decision
from mqcluster.protocol.errors import InvalidRequest
from mqcluster.protocol.util.times import Duration

T = TypeVar("T")
P = ParamSpec("P")

_reopening_locks: dict[int, threading.RLock] = {}


def _bridged(method: Callable[Concatenate[Any, P], Awaitable[T]]) -> Callable[Concatenate[Any, P], T]:
    """Make a method that has trio's thread run the trio client's, and has the same signature."""

    @wraps(method)
    def call(self: Any, /, *args: P.args, **kw: P.kwargs) -> T:
        job: Job[T] = self._calls.call(method, self._target_of, *args, **kw)
        return outcome(job)

    return call


def _bridged_pages(
    method: Callable[Concatenate[Any, P], AsyncGenerator[T, None]],
) -> Callable[Concatenate[Any, P], Generator[T, None, None]]:
    """Like `_bridged`, for an admin method that yields pages."""

    @wraps(method)
    def pages(self: Any, /, *args: P.args, **kw: P.kwargs) -> Generator[T, None, None]:
        next_page = self._calls.pages(method, *args, **kw)
        while (page := outcome(next_page())) is not None:
            yield page

    return pages


class Closing:
    """Something to close: use it in a `with` block, or call `close`. What is still open at exit is closed then."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._close(error)

    def close(self) -> None:
        self._close(None)

    def _close(self, error: BaseException | None) -> None:
        raise NotImplementedError


class Pending(PendingBase):
    """A pipelined send. `wait` gives the receipt."""

    __slots__ = ()

    def wait(self) -> Receipt:
        until_done(self.batch.finished)
        return self.result()


class Producer(Closing):
    """Sends without waiting for acknowledgements. If a message fails, so does every one that was put after it."""

    def __init__(self, client: "Client", timeout: Duration | None) -> None:
        self._open: Callable[[], PutBuffer[Pending]] = lambda: client._calls.producer(
            timeout, Pending, one_thread=False
        )
        self._latest = self._open()
        enter(self._latest.block)

    @property
    def _buffer(self) -> PutBuffer[Pending]:
        """The buffer for this process. A forked child opens a new one, which is empty."""
        if self._latest.bridge.forked:
            with _reopening_lock():
                if self._latest.bridge.forked:
                    buffer = self._open()
                    enter(buffer.block)
                    self._latest = buffer
        return self._latest

    @property
    def stored(self) -> int:
        return self._buffer.stored

    @property
    def unknown(self) -> int:
        return self._buffer.unknown

    @property
    def duplicates(self) -> int:
        return self._buffer.duplicates

    def put(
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
        """Queue a message. It waits only for room in the buffer. `on_done` is called on another thread."""
        buffer = self._buffer if self._latest.bridge.forked else self._latest  # spares the call of a property
        if shard_key is None and tag is None and keys is None and on_done is None and not options:
            pending = Pending()
            if buffer.put_plain(pending, topic, body):
                return pending
        result = buffer.put(topic, body, tag, keys, shard_key, on_done, options)
        while type(result) is MustWait:
            outcome(result.job)
            result = result.try_again()
        return result  # type: ignore[return-value]

    def put_many(self, topic: str, bodies: Sequence[Body], **options: Unpack[ManyOptions]) -> Pending | None:
        """Queue messages faster than a `put` for each. Return the last one's handle.

        `tags`, `keys`, `shard_keys` and `dedup_keys` are lists, with a value or None for each body.
        """
        pending = None
        for step in self._buffer.put_many(topic, bodies, options):
            if isinstance(step, Job):
                outcome(step)
            else:
                pending = step
        return pending

    def flush(self) -> None:
        outcome(self._buffer.flush())

    def _close(self, error: BaseException | None) -> None:
        leave(self._latest.block.release(error), error)
        if error is None:
            self._latest.check_not_cut_short()


class Subscription(SubscriptionBase, Closing):
    """An iterator of messages, in order within each queue."""

    def __iter__(self) -> Iterator[Message]:
        if self._remote_block.bridge.forked:
            raise self._remote_block.bridge.why_gone()
        return available(self._hand_off, lambda: outcome(self._refill()))

    def __next__(self) -> Message:
        for message in self.receive(1):
            return message
        raise StopIteration

    def receive(self, limit: int = DEFAULT_RECEIVE_LIMIT, *, wait: Duration | None = None) -> list[Message]:
        while not (messages := self._take(limit)) and outcome(self._refill(limit, wait)):
            pass
        return messages

    def receive_batch(self, limit: int = DEFAULT_BATCH_LIMIT, *, wait: Duration | None = None) -> MessageBatch:
        while not (batch := self._take_batch(limit)) and outcome(self._refill(limit, wait)):
            pass
        return batch

    def commit(self) -> None:
        outcome(self._commit())

    def _close(self, error: BaseException | None) -> None:
        leave(self._remote_block.release(error), error)


class Transaction(TransactionBase):
    """A half message, and the decision on it. Leaving its block cleanly commits it."""

    def __enter__(self) -> Self:
        block = self._begin()
        self.id = enter(block).id
        self._remote_block = block
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        leave(self._begun().release(error), error)
        self._check_committed(error)

    def commit(self) -> None:
        outcome(self._decide(commit=True))

    def rollback(self) -> None:
        outcome(self._decide(commit=False))


class Admin:
    """Topics, consumer groups, messages and brokers. Its calls are those of `mqcluster.Admin`."""

    def __init__(self, client: "Client") -> None:
        self._client = client

    @property
    def _calls(self) -> ClientCalls:
        return self._client._calls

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


class Client(Closing):
    """A connection to a cluster, for any number of threads. Its calls are those of `mqcluster.Client`."""

    def __init__(self, calls: ClientCalls, reconnect: Callable[[], AbstractAsyncContextManager[core.Client]]) -> None:
        self._latest = calls
        self._reconnect = reconnect
        self.admin = Admin(self)

    @property
    def _calls(self) -> ClientCalls:
        """The bridge for this process. A forked child connects again."""
        if self._latest.bridge.forked:
            with _reopening_lock():
                if self._latest.bridge.forked:
                    self._latest = open_bridge(self._reconnect)
        return self._latest

    def _target_of(self, client: core.Client) -> core.Client:
        return client

    @property
    def closed(self) -> bool:
        return self._latest.bridge.root.closed.done

    def _close(self, error: BaseException | None) -> None:
        close_bridge(self._latest, error)

    send = _bridged(core.Client.send)
    send_batch = _bridged(core.Client.send_batch)
    cancel = _bridged(core.Client.cancel)
    request = _bridged(core.Client.request)

    def producer(self, *, timeout: Duration | None = None) -> Producer:
        return Producer(self, timeout)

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

    def answer_checks(self, producer_group: str, check: Callable[[Message], Decision]) -> None:
        """Answer the back-check, on other threads, until the client is closed."""
        outcome(self._calls.answer_checks(producer_group, _not_async(check)))

    def subscribe(
        self,
        topic: Topics,
        *,
        group: str | None = None,
        queues: Collection[int] | None = None,
        **options: Unpack[ReadOptions],
    ) -> Subscription:
        block = self._calls.subscribe(topic, group, queues, options)
        enter(block)
        return Subscription(block)

    def consume(
        self,
        topic: Topics,
        handler: Callable[[Message], object],
        *,
        group: str,
        concurrency: int = 1,
        drain_timeout: Duration | None = None,
        **options: Unpack[ReadOptions],
    ) -> None:
        """Run the handler on this thread, or on `concurrency` others, until the client is closed or SIGTERM comes."""
        with self._calls.consuming(
            topic, _not_async(handler), group, concurrency, drain_timeout, options
        ) as consume_call:
            worker = partial(_run_worker, consume_call, handler, threading.Lock())
            work = partial(as_handler, consume_call.block.bridge.thread, worker)
            try:
                enter(consume_call.block)
                if concurrency == 1:
                    work()
                else:
                    for _ in range(concurrency):
                        threading.Thread(target=work, name=f"mqcluster handler of {group}", daemon=True).start()
                until_done(consume_call.block.closed)
            except BaseException as error:
                leave(consume_call.stop(error), error)
                raise
            consume_call.raise_error()

    def respond(
        self,
        topic: Topics,
        handler: Callable[[Message], Body | None],
        *,
        group: str,
        concurrency: int = 16,
        drain_timeout: Duration = DEFAULT_DRAIN_S,
        **options: Unpack[ReadOptions],
    ) -> None:
        """Run the handler on other threads, until the client is closed or SIGTERM comes."""
        with self._calls.responding(topic, _not_async(handler), group, concurrency, drain_timeout, options) as job:
            outcome(job)


def _not_async(handler: Callable[[Message], T]) -> Callable[[Message], T]:
    if inspect.iscoroutinefunction(handler):
        raise InvalidRequest(NOT_AWAITED)
    return handler


def _run_worker(consume_call: ConsumeCall, handler: Callable[[Message], object], refill_lock: threading.Lock) -> None:
    pool = consume_call.pool
    try:
        while True:
            with refill_lock:  # only one worker asks for more
                if not pool.has_available and not outcome(consume_call.refill()):
                    break
            with pool.working() as messages:
                handle_each_blocking(messages, handler)
    except BaseException as error:  # noqa: BLE001 - `consume` raises it
        consume_call.stop(error)
    consume_call.stop()


def _reopening_lock() -> threading.RLock:
    """Each process has its own, since a lock that was held at a fork stays held."""
    return _reopening_locks.setdefault(os.getpid(), threading.RLock())


def _bridged_connect(connect: Callable[P, AbstractAsyncContextManager[core.Client]]) -> Callable[P, Client]:
    """Make this API's `connect`, with the signature of trio's."""

    @wraps(connect)
    def connected(*args: P.args, **kw: P.kwargs) -> Client:
        open_root = partial(connect, *args, **kw)
        return Client(open_bridge(open_root), open_root)

    return connected


connect = _bridged_connect(core.connect)
