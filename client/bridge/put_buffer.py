"""A producer's messages on their way to trio's thread. They cross in runs, and so do their outcomes."""

import threading
from bisect import bisect_right
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Generic, TypeVar

import trio

from mqcluster.client.bridge.trio_thread import Bridge, Job, RemoteBlock
from mqcluster.client.client import Client
from mqcluster.client.producer.batches import MESSAGE_COST_BYTES, REQUEST_BYTES, Batch, fitting
from mqcluster.client.producer.receipts import Receipt
from mqcluster.client.producer.records import Body, Draft, SendOptions, draft_message
from mqcluster.protocol.batch import NO_ATTRIBUTES, Attributes, make_attributes
from mqcluster.protocol.errors import Error, InvalidRequest, Refused
from mqcluster.protocol.util.tasks import Signal, sheltered
from mqcluster.protocol.util.times import Duration

_CROSSING_BYTES = 6 * REQUEST_BYTES
_CANCEL_GRACE_S = 0.1
_STUCK_S = 0.5
_MOST_AT_ONCE = 1024
_NO_TOPIC = object()

# Calls a function where the program's own code runs.
RunInProgram = Callable[[Callable[[], Any]], Awaitable[Any]]


class StagedBatch:
    """Messages that cross together: bare bodies for one topic, or ones with attributes for one topic, or any drafts.

    A lock would slow a bare body by a quarter. So its `owner`, and no other thread, may append one
    without, if it then checks that the run is still `open`, or else asks `PutBuffer.was_in_time`.
    """

    def __init__(self, bridge: Bridge, room_bytes: int, plain_topic: object, labelled_topic: object) -> None:
        self.owner, self.open, self.count = threading.get_ident(), True, 0
        self.room_bytes = room_bytes  # until the next crossing
        self.plain_topic: Any = plain_topic
        self.labelled_topic: Any = labelled_topic
        self.items: list[Any] = []  # bodies, or else (topic, draft)
        # Lists side by side, since a tuple for each message would keep the garbage collector busy.
        self.attributes: list[Attributes] = []
        self.label_bytes: list[int] = []
        self.callbacks: list[Callable[[], object]] = []
        # From which item on they are in which batch, and where in it.
        self.starts: list[int] = []
        self.batches: list[Batch] = []
        self.indexes: list[int] = []
        self.failure: tuple[int, Error] | None = None  # from which item on they got into no batch, and why
        self.finished: Job[None] = Job(bridge)
        self.placed = self.reported = False

    def close(self) -> None:
        self.open = False
        self.count = len(self.items)


class PendingBase:
    __slots__ = ("index", "run")
    run: StagedBatch
    index: int

    @property
    def done(self) -> bool:
        return self.run.finished.done

    @property
    def error(self) -> Error | None:
        """Why it failed, once it is done."""
        try:
            if self.done:
                self.result()
        except Error as error:
            return error
        return None

    def result(self) -> Receipt:
        """Return the receipt, or raise the error, of a send that is done."""
        if not self.done:
            raise InvalidRequest("the send is not done yet. Wait for it first.")
        run = self.run
        if run.failure is not None and self.index >= run.failure[0]:
            raise type(run.failure[1])(*run.failure[1].args)
        place = bisect_right(run.starts, self.index) - 1
        return run.batches[place].receipt(run.indexes[place] + self.index - run.starts[place])


P = TypeVar("P", bound=PendingBase)


class PutBuffer(Generic[P]):
    def __init__(
        self, bridge: Bridge, client: Client, timeout: Duration | None, handle: type[P], run_in_program: RunInProgram
    ) -> None:
        self.stored = self.unknown = 0
        self.bridge, self._handle, self._run_in_program = bridge, handle, run_in_program
        self._lock = threading.Lock()  # over the next four
        self.run = self._no_run = StagedBatch(bridge, _CROSSING_BYTES, _NO_TOPIC, _NO_TOPIC)
        self._runs: list[StagedBatch] = []
        self._taken: Job[None] = Job(bridge)
        self._refusal: str | None = None
        self._last = self._no_run
        self._last.placed = self._last.reported = True
        self._routed: set[tuple[str, Any]] = set()
        self._callback_error: Exception | None = None
        self._unfinished: deque[StagedBatch] = deque()
        self._progressed, self._placing = Signal(), trio.CancelScope()
        self.block = RemoteBlock(bridge, partial(self._open, client, timeout))

    # On the program's threads

    def add(
        self, topic: str, body: Body, tag: Any, keys: Any, shard_key: Any, on_done: Any, options: SendOptions
    ) -> P | Job[None]:
        """Queue a message, or else return what to wait for before trying again."""
        pending = self._handle()
        if self.run.labelled_topic == topic and on_done is None and not options and type(body) is bytes:
            attributes, label_bytes = make_attributes(tag, keys, shard_key, None)
            with self._lock:
                run = self.run
                room_bytes = run.room_bytes - len(body) - label_bytes - MESSAGE_COST_BYTES
                if run.labelled_topic == topic and room_bytes >= 0:
                    run.room_bytes, pending.run, pending.index = room_bytes, run, len(run.items)
                    run.attributes.append(attributes)
                    run.label_bytes.append(label_bytes)
                    run.items.append(body)
                    return pending
        return self._add_draft(pending, topic, draft_message(body, tag, keys, shard_key, options), on_done)

    def _add_draft(self, pending: P, topic: str, draft: Draft, on_done: Any) -> P | Job[None]:
        if not self._is_routed(topic, draft):
            return self.bridge.call(partial(self._check_route, topic, draft))
        body, attributes, size_bytes, place, dedup_key, rule = draft
        simple = place is None and dedup_key is None and rule is None
        plain = simple and attributes is NO_ATTRIBUTES
        with self._lock:
            if self._refusal is not None or self._callback_error is not None:
                self._raise_from_callback()
                raise Refused(self._refusal)
            if self._runs and self.run.room_bytes < size_bytes:
                return self._taken
            if (run := self.run) is self._no_run:
                run = self._begin(topic if plain else _NO_TOPIC, topic if simple and not plain else _NO_TOPIC)
            plain, labelled = plain and self._owns_run_of(topic), simple and run.labelled_topic == topic
            if not (plain or labelled or run.plain_topic is run.labelled_topic):
                run = self._begin(_NO_TOPIC, _NO_TOPIC)
            run.room_bytes, pending.run, pending.index = run.room_bytes - size_bytes, run, len(run.items)
            if labelled:
                run.attributes.append(attributes)
                run.label_bytes.append(size_bytes - len(body) - MESSAGE_COST_BYTES)
            run.items.append(body if plain or labelled else (topic, draft))
            if on_done is not None:
                run.callbacks.append(partial(on_done, pending))
        return pending

    def add_many(
        self, topic: str, bodies: Sequence[Any], position: int, *, all_bytes: bool
    ) -> tuple[P | Job[None], int]:
        """Queue some bodies from `position` on. Return the last one's handle, and the position after it."""
        pending = self.add(topic, bodies[position], None, None, None, None, {})
        if isinstance(pending, Job):
            return pending, position
        with self._lock:
            if all_bytes and pending.run is self.run and self._owns_run_of(topic):
                more, size_bytes = fitting(bodies[position + 1 : position + _MOST_AT_ONCE], self.run.room_bytes)
                self.run.room_bytes -= size_bytes
                pending.run.items += more
                pending.index, position = len(pending.run.items) - 1, position + len(more)
        return pending, position + 1

    def was_in_time(self, pending: P) -> bool:
        """Tell whether a body that was appended without the lock got in before its run closed."""
        with self._lock:
            return pending.index < pending.run.count

    def is_stuck(self) -> bool:
        """Nobody holds the lock for long, unless a signal handler has interrupted them."""
        if is_free := self._lock.acquire(timeout=_STUCK_S):
            self._lock.release()
        return not is_free

    def _owns_run_of(self, topic: str) -> bool:
        return bool(self.run.plain_topic == topic and self.run.owner == threading.get_ident())

    def _is_routed(self, topic: str, draft: Draft) -> bool:
        try:
            return (topic, draft[3]) in self._routed
        except TypeError:  # the check names what is wrong with it
            return False

    def _begin(self, plain_topic: object, labelled_topic: object) -> StagedBatch:
        self.run.close()
        self.run = self._last = StagedBatch(self.bridge, self.run.room_bytes, plain_topic, labelled_topic)
        self._runs.append(self.run)
        if len(self._runs) == 1:
            self.bridge.soon(self._progressed.fire)
        return self.run

    def _raise_from_callback(self) -> None:
        error, self._callback_error = self._callback_error, None
        if error is not None:
            raise error

    def check_not_cut_short(self) -> None:
        self.block.check_not_cut_short(f"only the first {self.stored:,} messages are known to be stored")

    def flush(self) -> Job[None]:
        return self.bridge.call(self._flush)

    # On trio's thread

    async def _check_route(self, topic: str, draft: Draft) -> None:
        """A wrong topic or queue then fails its own `put`, and not the producer."""
        await self._producer._sender.choose(topic, draft, trio.current_time() + self._producer._timeout_s)
        self._routed.add((topic, draft[3]))

    @asynccontextmanager
    async def _open(self, client: Client, timeout: Duration | None) -> AsyncIterator[None]:
        async with sheltered() as nursery:
            nursery.start_soon(self._cross)
            nursery.start_soon(self._report)
            try:
                async with client.producer(timeout=timeout) as self._producer:
                    try:
                        yield
                    finally:
                        self._refuse("the producer is closed. Use it inside its `with` block.")
                        await self._wait_even_if_cancelled(lambda: self._last.placed)
            finally:
                self._placing.cancel()
                try:
                    await self._wait_even_if_cancelled(lambda: self._last.reported)
                finally:  # a slow callback must not leave handles waiting
                    for run in self._unfinished:
                        self._finish(run)
        self._raise_from_callback()

    def _refuse(self, why: str) -> None:
        with self._lock:
            self.run.close()
            self._refusal, self.run = self._refusal or why, self._no_run

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._progressed.wait()

    async def _wait_even_if_cancelled(self, condition: Callable[[], bool]) -> None:
        with trio.move_on_after(_CANCEL_GRACE_S, shield=True):
            await self._wait_until(condition)
        await self._wait_until(condition)

    async def _flush(self) -> None:
        last = self._last
        await self._wait_until(lambda: last.reported)
        if self._producer._sender.failure is not None:
            await self._producer.flush()
        self._raise_from_callback()

    async def _cross(self) -> None:
        while True:
            await self._wait_until(lambda: bool(self._runs))
            with self._lock:
                self.run.close()
                runs, self._runs, self.run = self._runs, [], self._no_run
                taken, self._taken = self._taken, Job(self.bridge)
            taken.finish()
            for run in runs:
                await self._place(run)
                # Its length stays, since the owner may be about to take an index from it.
                run.items[: run.count], run.attributes, run.placed = [None] * run.count, [], True
                self._unfinished.append(run)
                self._progressed.fire()

    async def _place(self, run: StagedBatch) -> None:
        try:
            with trio.CancelScope() as self._placing:
                await (self._place_any if run.labelled_topic is _NO_TOPIC else self._place_labelled)(run)
                return
            failure: Error = Refused("the message was not stored, since the producer was closed")
        except Error as error:
            failure = error
        run.failure = run.starts[len(run.batches)], failure
        self._producer._sender.give_up(failure)

    async def _place_any(self, run: StagedBatch) -> None:
        producer, items, position = self._producer, run.items[: run.count], 0
        while position < len(items):
            run.starts.append(position)
            if run.plain_topic is not _NO_TOPIC:
                pending, count = await producer._put_from(run.plain_topic, items, position, all_bytes=True)
                batch, index = pending.batch, pending.index
            else:
                (batch, index), count = await producer._put_draft(*items[position]), 1
            run.batches.append(batch)
            run.indexes.append(index)
            position += count

    async def _place_labelled(self, run: StagedBatch) -> None:
        topic, join, batches, indexes = (
            run.labelled_topic,
            self._producer._sender.join_labelled,
            run.batches,
            run.indexes,
        )
        run.starts += range(run.count)
        for body, labels in zip(run.items, zip(run.attributes, run.label_bytes, strict=True), strict=True):
            if (batch := join(topic, body, labels, 0)) is not None:
                indexes.append(len(batch.bodies) - 1)
            else:
                draft = (body, labels[0], len(body) + labels[1] + MESSAGE_COST_BYTES, None, None, None)
                batch, index = await self._producer._put_draft(topic, draft)
                indexes.append(index)
            batches.append(batch)

    async def _report(self) -> None:
        while True:
            await self._wait_until(lambda: bool(self._unfinished))
            run = self._unfinished.popleft()
            for batch in set(run.batches):
                if batch.outcome is None:
                    await batch.finished.wait()
            self._finish(run)
            if run.callbacks:
                await self._run_in_program(partial(self._call_back, run))
            run.reported = True
            self._progressed.fire()

    def _finish(self, run: StagedBatch) -> None:
        producer = self._producer
        self.stored, self.unknown = producer.stored, producer.unknown
        if producer._sender.failure is not None:
            self._refuse(f"this message was not stored, since an earlier one failed: {producer._sender.failure}")
        run.finished.finish()

    def _call_back(self, run: StagedBatch) -> None:
        callbacks, run.callbacks = run.callbacks, []
        for callback in callbacks:
            try:
                callback()
            except Exception as error:  # noqa: BLE001 - raised by the next put or flush instead
                self._callback_error = self._callback_error or error
