"""`put` for asyncio and for threads: a buffer that the program fills and trio's thread empties into the producer.

Waking another thread costs far more than one message does. So messages go over in batches, and so do their outcomes.
"""

from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from threading import get_ident
from typing import Generic, NamedTuple, NoReturn, TypeVar

import trio

from mqcluster.client.bridge.staged_batch import PendingBase, StagedBatch
from mqcluster.client.bridge.trio_thread import Bridge, Job, RemoteBlock, RunInProgram
from mqcluster.client.client import Client
from mqcluster.client.producer.batches import MESSAGE_COST_BYTES, REQUEST_BYTES
from mqcluster.client.producer.chunks import Chunk, ManyOptions, check_many
from mqcluster.client.producer.records import Body, Record, SendOptions, make_record
from mqcluster.client.routing.queue_choice import Place
from mqcluster.protocol.batch import NO_ATTRIBUTES, make_attributes, to_keys
from mqcluster.protocol.errors import Error, Refused
from mqcluster.protocol.util.tasks import Signal, sheltered
from mqcluster.protocol.util.times import Duration

P = TypeVar("P", bound=PendingBase)

_BUFFER_BYTES = 6 * REQUEST_BYTES
_CANCEL_GRACE_S = 0.1
_STUCK_S = 0.5
_CHUNK_COST_BYTES = 1024  # what a chunk counts as, besides its messages


class MustWait(NamedTuple, Generic[P]):
    """A `put` that was not taken yet. Wait for the job, and then call `try_again`."""

    job: Job[None]
    try_again: Callable[[], "P | MustWait[P]"]


class PutBuffer(Generic[P]):
    """The messages of one producer that trio's thread has not taken yet. It gives handles of `pending_type`."""

    def __init__(
        self,
        bridge: Bridge,
        client: Client,
        timeout: Duration | None,
        pending_type: type[P],
        run_in_program: RunInProgram,
        *,
        one_thread: bool,
    ) -> None:
        """`one_thread` promises that only one thread puts, as with asyncio, which spares each `put` a check."""
        self.bridge = bridge
        self.stored = 0
        self.unknown = 0
        self.duplicates = 0
        self._pending_type = pending_type
        self._one_thread = one_thread
        self._run_in_program = run_in_program
        self._no_batch = StagedBatch(bridge, _BUFFER_BYTES)  # stands in while there is none, and is never filled
        self._no_batch.mark_forwarded()
        self._no_batch.is_reported = True

        self._lock = bridge.threads.new_lock()  # guards the rest of this paragraph
        self._filling = self._no_batch
        self._newest = self._no_batch
        self._staged: list[StagedBatch] = []
        self._emptied: Job[None] = Job(bridge)  # done when trio's thread next takes what is staged
        self._refusal: str | None = None  # why it takes no more messages

        self._checked_routes: set[tuple[str, Place]] = set()
        self._callback_error: Exception | None = None
        self._unfinished: deque[StagedBatch] = deque()
        self._progressed = Signal()
        self._forwarding = trio.CancelScope()
        self.block = RemoteBlock(bridge, partial(self._open, client, timeout))

    # On the program's threads

    def put_plain(self, pending: P, topic: str, body: Body) -> bool:
        """Stage a bare body without the lock, and fill its blank handle in. False means that it needs `put`.

        Most messages come this way. It is apart from `put`, whose many arguments would add a fifth to their time.
        """
        batch = self._filling
        if batch.plain_topic == topic and type(body) is bytes and (self._one_thread or batch.owner == get_ident()):
            room_bytes = batch.room_bytes - (len(body) + MESSAGE_COST_BYTES)
            if room_bytes >= 0:
                batch.room_bytes = room_bytes
                bodies = batch.bodies
                pending.batch = batch
                pending.index = len(bodies)
                bodies.append(body)
                return batch.is_open or self._was_in_time(pending)
        return False

    def put(
        self,
        topic: str,
        body: Body,
        tag: str | None,
        keys: Sequence[str] | None,
        shard_key: str | None,
        on_done: Callable[[P], object] | None,
        options: SendOptions,
    ) -> P | MustWait[P]:
        """Stage any message. One that can join a labelled batch does so at once, without becoming a record."""
        pending = self._pending_type()
        if self._filling.labelled_topic == topic and on_done is None and not options and type(body) is bytes:
            if keys is not None and type(keys) is not list and type(keys) is not tuple:
                keys = to_keys(keys)  # they may be read again below, which an iterator would not survive
            attributes, attribute_bytes = make_attributes(tag, keys, shard_key, None)
            with self._lock:
                batch = self._filling
                room_bytes = batch.room_bytes - len(body) - attribute_bytes - MESSAGE_COST_BYTES
                if batch.labelled_topic == topic and room_bytes >= 0:
                    batch.room_bytes = room_bytes
                    pending.batch = batch
                    pending.index = len(batch.bodies)
                    batch.attributes.append(attributes)
                    batch.attribute_bytes.append(attribute_bytes)
                    batch.bodies.append(body)
                    return pending
        return self._put_record(pending, topic, make_record(body, tag, keys, shard_key, options), on_done)

    def _was_in_time(self, pending: P) -> bool:
        """Tell whether a body that was appended without the lock got in before its batch closed."""
        with self._lock:
            return pending.index < pending.batch.count

    def _put_record(
        self, pending: P, topic: str, record: Record, on_done: Callable[[P], object] | None
    ) -> P | MustWait[P]:
        """Stage a message that has been checked, in a new batch if it needs one."""
        body, attributes, size_bytes, place, dedup_key, rule = record
        if not self._is_route_checked(topic, place):
            check = self.bridge.call(partial(self._check_route, topic, place, record))
            return MustWait(check, partial(self._put_record, pending, topic, record, on_done))
        has_options = place is not None or dedup_key is not None or rule is not None
        with self._lock:
            if self._refusal is not None or self._callback_error is not None:
                self._raise_refusal()
            if self._staged and self._filling.room_bytes < size_bytes:
                return MustWait(self._emptied, partial(self._put_record, pending, topic, record, on_done))
            batch = self._batch_for(topic, has_options, attributes is not NO_ATTRIBUTES)
            batch.room_bytes -= size_bytes
            pending.batch = batch
            if batch.is_mixed:
                pending.index = len(batch.records)
                batch.topics.append(topic)
                batch.records.append(record)
            else:
                pending.index = len(batch.bodies)
                batch.bodies.append(body)
                if batch.labelled_topic == topic:
                    batch.attributes.append(attributes)
                    batch.attribute_bytes.append(size_bytes - len(body) - MESSAGE_COST_BYTES)
            if on_done is not None:
                batch.callbacks.append(partial(on_done, pending))
        return pending

    def _is_route_checked(self, topic: str, place: Place) -> bool:
        try:
            return (topic, place) in self._checked_routes
        except TypeError:  # it cannot be hashed, and the check will say what is wrong with it
            return False

    def _batch_for(self, topic: str, has_options: bool, has_attributes: bool) -> StagedBatch:
        """Return the batch that takes this message. The first decides the kind; one that differs starts a mixed one."""
        batch = self._filling
        if batch is self._no_batch:
            if has_options:
                return self._start(StagedBatch(self.bridge, batch.room_bytes))
            if has_attributes:
                return self._start(StagedBatch(self.bridge, batch.room_bytes, labelled_topic=topic))
            return self._start(StagedBatch(self.bridge, batch.room_bytes, plain_topic=topic))
        if batch.is_mixed:
            return batch
        if not has_options and (batch.labelled_topic == topic or (not has_attributes and self._owns_plain(topic))):
            return batch
        return self._start(StagedBatch(self.bridge, batch.room_bytes))

    def _owns_plain(self, topic: str) -> bool:
        """Tell whether this thread is filling a plain batch for the topic."""
        return self._filling.plain_topic == topic and self._filling.owner == get_ident()

    def _start(self, batch: StagedBatch) -> StagedBatch:
        self._filling.close()
        self._filling = batch
        self._newest = batch
        self._staged.append(batch)
        if len(self._staged) == 1:
            self.bridge.soon(self._progressed.fire)
        return batch

    def put_many(self, topic: str, bodies: Sequence[Body], options: ManyOptions) -> Iterator[P | Job[None]]:
        """Stage many messages. Yield each job that must be waited for, and now and then the latest one's handle."""
        for checked in check_many(bodies, options):
            if isinstance(checked, Chunk):
                pending = self._put_chunk(topic, checked)
            else:
                pending = self._put_record(self._pending_type(), topic, checked, None)
            while isinstance(pending, MustWait):
                yield pending.job
                pending = pending.try_again()
            yield pending

    def _put_chunk(self, topic: str, chunk: Chunk) -> P | MustWait[P]:
        """Stage a chunk as a batch of its own, and return the handle of its last message."""
        if not self._is_route_checked(topic, None):
            check = self.bridge.call(partial(self._check_route, topic, None, chunk.record(0)))
            return MustWait(check, partial(self._put_chunk, topic, chunk))
        size_bytes = chunk.size_bytes + _CHUNK_COST_BYTES
        with self._lock:
            if self._refusal is not None or self._callback_error is not None:
                self._raise_refusal()
            if self._staged and self._filling.room_bytes < size_bytes:
                return MustWait(self._emptied, partial(self._put_chunk, topic, chunk))
            batch = StagedBatch(self.bridge, self._filling.room_bytes - size_bytes)
            batch.chunk_topic = topic
            batch.chunk = chunk
            pending = self._pending_type()
            pending.batch = self._start(batch)
            pending.index = 0
        return pending

    def _raise_refusal(self) -> NoReturn:
        self._raise_from_callback()
        raise Refused(self._refusal)

    def flush(self) -> Job[None]:
        return self.bridge.call(self._flush)

    def is_stuck(self) -> bool:
        """Tell whether a signal handler has interrupted the lock's holder. Nobody else holds it for long."""
        if not self._lock.acquire(timeout=_STUCK_S):
            return True
        self._lock.release()
        return False

    def check_not_cut_short(self) -> None:
        self.block.check_not_cut_short(f"only the first {self.stored:,} messages are known to be stored")

    def _raise_from_callback(self) -> None:
        error, self._callback_error = self._callback_error, None
        if error is not None:
            raise error

    def _run_callbacks(self, batch: StagedBatch) -> None:
        callbacks, batch.callbacks = batch.callbacks, []
        for callback in callbacks:
            try:
                callback()
            except Exception as error:  # noqa: BLE001 - raised by the next put or flush instead
                self._callback_error = self._callback_error or error

    # On trio's thread

    @asynccontextmanager
    async def _open(self, client: Client, timeout: Duration | None) -> AsyncIterator[None]:
        async with sheltered() as nursery:
            nursery.start_soon(self._forward_batches)
            nursery.start_soon(self._report_outcomes)
            try:
                async with client.producer(timeout=timeout) as self._producer:
                    try:
                        yield
                    finally:
                        self._refuse("the producer is closed. Use it inside its `with` block.")
                        await self._wait_even_if_cancelled(lambda: self._newest.is_forwarded)
            finally:
                self._forwarding.cancel()
                try:
                    await self._wait_even_if_cancelled(lambda: self._newest.is_reported)
                finally:  # a slow callback must not leave handles waiting
                    for batch in self._unfinished:
                        self._finish(batch)
        self._raise_from_callback()

    async def _check_route(self, topic: str, place: Place, record: Record) -> None:
        """Look the topic and queue up first, so that a wrong one fails its own `put` and not the whole producer."""
        await self._producer._check_route(topic, record)
        self._checked_routes.add((topic, place))

    async def _flush(self) -> None:
        newest = self._newest
        await self._wait_until(lambda: newest.is_reported)
        if self._producer._sender.failure is not None:
            await self._producer.flush()  # which raises it
        self._raise_from_callback()

    async def _forward_batches(self) -> None:
        while True:
            await self._wait_until(lambda: bool(self._staged))
            for batch in self._take_staged():
                await self._forward(batch)
                batch.mark_forwarded()
                self._unfinished.append(batch)
                self._progressed.fire()

    def _take_staged(self) -> list[StagedBatch]:
        with self._lock:
            self._filling.close()
            self._filling = self._no_batch
            staged, self._staged = self._staged, []
            emptied, self._emptied = self._emptied, Job(self.bridge)
        emptied.finish()
        return staged

    async def _forward(self, batch: StagedBatch) -> None:
        try:
            with trio.CancelScope() as self._forwarding:
                await batch.forward(self._producer)
                return
            failure: Error = Refused("the message was not stored, since the producer was closed")
        except Error as error:
            failure = error
        batch.fail_the_rest(failure)
        self._producer._sender.give_up(failure)

    async def _report_outcomes(self) -> None:
        while True:
            await self._wait_until(lambda: bool(self._unfinished))
            batch = self._unfinished.popleft()
            for sent in set(batch.sent_batches):
                if sent.outcome is None:
                    await sent.finished.wait()
            for finished in batch.other_requests:
                await finished.wait()
            self._finish(batch)
            if batch.callbacks:
                await self._run_in_program(partial(self._run_callbacks, batch))
            batch.is_reported = True
            self._progressed.fire()

    def _finish(self, batch: StagedBatch) -> None:
        self.stored = self._producer.stored
        self.unknown = self._producer.unknown
        self.duplicates = self._producer.duplicates
        if (failure := self._producer._sender.failure) is not None:
            self._refuse(f"this message was not stored, since an earlier one failed: {failure}")
        batch.finished.finish()

    def _refuse(self, why: str) -> None:
        with self._lock:
            self._filling.close()
            self._refusal = self._refusal or why
            self._filling = self._no_batch

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._progressed.wait()

    async def _wait_even_if_cancelled(self, condition: Callable[[], bool]) -> None:
        """Wait, and if cancelled give the condition a moment first."""
        with trio.move_on_after(_CANCEL_GRACE_S, shield=True):
            await self._wait_until(condition)
        await self._wait_until(condition)
