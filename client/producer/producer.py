"""The pipelined producer, which sends many messages without waiting for each acknowledgement."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Unpack

import trio

from mqcluster.client.producer.batches import MESSAGE_COST_BYTES, Batch
from mqcluster.client.producer.bulk import Joined, join_chunk
from mqcluster.client.producer.chunks import Chunk, ManyOptions, check_many
from mqcluster.client.producer.receipts import Pending
from mqcluster.client.producer.records import Body, Record, SendOptions, make_record
from mqcluster.client.producer.sender import ChainedSender
from mqcluster.client.routing.cluster import Cluster
from mqcluster.client.routing.routes import Routes
from mqcluster.protocol.batch import make_attributes, to_keys
from mqcluster.protocol.errors import Error, UnknownOutcome
from mqcluster.protocol.util.tasks import sheltered

# A block that is cancelled still gives what was put this long to be stored.
_CANCEL_GRACE_S = 0.5


class Producer:
    """Sends without waiting for acknowledgements. If a message fails, so does every one that was put after it."""

    def __init__(self, cluster: Cluster, routes: Routes, nursery: trio.Nursery, timeout_s: float) -> None:
        self._sender = ChainedSender(cluster, routes, nursery)
        self._timeout_s = timeout_s
        self._unkeyed_batches = self._sender.unkeyed_batches  # by topic, the batch that takes messages without a key

    @property
    def stored(self) -> int:
        """The first this many messages are stored."""
        return self._sender.stored

    @property
    def unknown(self) -> int:
        """After a failure, the next this many may be. Any after those are not."""
        if self._sender.failure is None:
            return 0
        return max(0, self._sender.possibly_stored - self.stored)

    @property
    def duplicates(self) -> int:
        """How many messages count as stored because an earlier send had their `dedup_key`."""
        return self._sender.duplicates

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
        """Queue a message. It waits only for room in the buffer, and yields to other tasks only now and then.

        `on_done` is called with the handle when the message is stored or has failed.
        """
        if keys is not None and type(keys) is not list and type(keys) is not tuple:
            keys = to_keys(keys)  # they may be read twice, which an iterator would not survive
        # The first branch is `Sender.join` for a plain message, in line: calls would double the time that it takes.
        if (
            tag is None
            and keys is None
            and shard_key is None
            and not options
            and type(body) is bytes
            and (batch := self._unkeyed_batches.get(topic)) is not None
            and (index := len(batch.bodies)) < batch.limit
            and (room_bytes := batch.request.room_bytes - len(body) - MESSAGE_COST_BYTES) >= 0
        ):
            batch.request.room_bytes = room_bytes
            batch.bodies.append(body)
        elif (
            (shard_key is not None or tag is not None or keys is not None)
            and not options
            and type(body) is bytes
            and (batch := self._sender.join_labelled(topic, body, make_attributes(tag, keys, shard_key, None), 0))
            is not None
        ):
            index = len(batch.bodies) - 1
        else:
            record = make_record(body, tag, keys, shard_key, options)
            if (batch := self._sender.join(topic, record, self._timeout_s)) is None:
                batch, index = await self._put_record(topic, record)
            else:
                index = len(batch.bodies) - 1
        pending = Pending()
        pending.batch = batch
        pending.index = index
        if on_done is not None:
            batch.call_when_done(on_done, pending)
        return pending

    async def put_many(self, topic: str, bodies: Sequence[Body], **options: Unpack[ManyOptions]) -> Pending | None:
        """Queue messages faster than a `put` for each. Return the last one's handle.

        `tags`, `keys`, `shard_keys` and `dedup_keys` are lists, with a value or None for each body.
        """
        batch = None
        for checked in check_many(bodies, options):
            if isinstance(checked, Chunk):
                batch, index = await self._put_chunk(topic, checked)
            else:
                batch, index = await self._put_record(topic, checked)
        if batch is None:
            return None
        pending = Pending()
        pending.batch = batch
        pending.index = index
        return pending

    async def flush(self) -> None:
        """Wait until everything that was put is stored, or raise why some of it is not."""
        await self._sender.flush()
        if (failure := self._sender.failure) is not None:
            kind = UnknownOutcome if self.unknown else type(failure)
            doubt = f", the next {self.unknown:,} may be," if self.unknown else ""
            raise kind(f"the first {self.stored:,} messages are stored{doubt} and the rest are not: {failure}")
        self._raise_from_callback()

    def _raise_from_callback(self) -> None:
        error, self._sender.callback_error = self._sender.callback_error, None
        if error is not None:
            raise error

    # The asyncio and blocking producers use these too, to pass on what they have buffered.

    async def _put_chunk(self, topic: str, chunk: Chunk) -> tuple[Batch, int]:
        """Queue every message of a chunk. Return the last one's batch, and its index there."""
        while True:
            count, batch = await self._put_first_of(topic, chunk)
            if count == len(chunk.bodies):
                return batch, len(batch.bodies) - 1
            chunk = chunk.part(count)

    async def _put_first_of(self, topic: str, chunk: Chunk) -> Joined:
        """Queue a chunk's first message, and as many of the next as need no wait."""
        batch, _ = await self._put_record(topic, chunk.record(0))
        count, batch = join_chunk(self._sender, topic, chunk.part(1), batch)
        return Joined(1 + count, batch)

    async def _put_record(self, topic: str, record: Record) -> tuple[Batch, int]:
        """Queue any message, waiting for room if it must. Return its batch, and its index there."""
        sender = self._sender
        if (batch := sender.join(topic, record, self._timeout_s)) is not None:
            return batch, len(batch.bodies) - 1
        _, _, size_bytes, *_ = record
        open_requests = [pipeline.open for pipeline in sender.pipelines.values() if pipeline.open is not None]
        if any(request.room_bytes < size_bytes for request in open_requests):
            await trio.lowlevel.checkpoint()  # acknowledgements come in, and the full request goes out
        self._raise_from_callback()
        return await sender.add(topic, record, self._timeout_s)

    async def _check_route(self, topic: str, record: Record) -> None:
        """Raise if the message's topic or queue is wrong."""
        await self._sender.choose(topic, record, trio.current_time() + self._timeout_s)


@asynccontextmanager
async def open_producer(cluster: Cluster, routes: Routes, timeout_s: float) -> AsyncIterator[Producer]:
    """Give a producer, and flush it however the block ends."""
    async with sheltered() as nursery:
        producer = Producer(cluster, routes, nursery, timeout_s)
        sender = producer._sender
        try:
            try:
                yield producer
            except SystemExit:
                await producer.flush()
                raise
            except Exception as error:
                await sender.flush()
                if sender.failure is None:
                    raise
                if not isinstance(error, Error):
                    error.add_note(f"Only the first {producer.stored:,} messages are known to be stored.")
                    raise
                # One of our own errors gives way to that of `flush`, which also says how much is stored.
            await producer.flush()
        finally:
            with trio.move_on_after(_CANCEL_GRACE_S, shield=True):
                await sender.flush()
            sender.close("producer")
