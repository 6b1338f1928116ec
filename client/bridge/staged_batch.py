"""Messages that a program has put, which go over to trio's thread together, and the handles on their outcomes."""

import threading
from bisect import bisect_right
from collections.abc import Callable
from typing import Final, NamedTuple

import trio

from mqcluster.client.bridge.trio_thread import Bridge, Job
from mqcluster.client.producer.batches import MESSAGE_COST_BYTES, Batch
from mqcluster.client.producer.chunks import CHUNK_MESSAGES, Chunk
from mqcluster.client.producer.producer import Producer
from mqcluster.client.producer.receipts import Receipt
from mqcluster.client.producer.records import Record
from mqcluster.protocol.batch import Attributes
from mqcluster.protocol.errors import Error, InvalidRequest

NO_TOPIC: Final = object()  # equal to nothing that a program could give as a topic, not even None


class _Failure(NamedTuple):
    """The messages from `first_index` on never reached the producer."""

    first_index: int
    error: Error


class StagedBatch:
    """Messages that go over to trio's thread together. It holds one of four kinds, the cheapest first.

    - Chunk: some messages of a `put_many` for `chunk_topic`. Only the last has a handle, whose index is 0.
    - Plain: bare bodies, all for `plain_topic`.
    - Labelled: bodies with a tag, keys or a shard key, all for `labelled_topic`.
    - Mixed: records with any options, for any topics.

    A lock would slow a plain message by a quarter. So the `owner` thread, and no other, may append one without the
    buffer's lock, if it then checks that the batch `is_open` or that the message is within its `count`.
    """

    def __init__(
        self, bridge: Bridge, room_bytes: int, *, plain_topic: object = NO_TOPIC, labelled_topic: object = NO_TOPIC
    ) -> None:
        self.plain_topic = plain_topic
        self.labelled_topic = labelled_topic
        self.owner = threading.get_ident()
        self.is_open = True
        self.count = 0  # how many messages it had when it closed
        self.room_bytes = room_bytes  # what the whole buffer can still take
        # These lists run side by side, since a tuple for each message would keep the garbage collector busy.
        self.bodies: list[bytes] = []
        self.attributes: list[Attributes] = []
        self.attribute_bytes: list[int] = []
        # A mixed batch has these two instead.
        self.topics: list[str] = []
        self.records: list[Record] = []
        self.chunk_topic: str | None = None
        self.chunk: Chunk | None = None
        self.callbacks: list[Callable[[], object]] = []
        self.finished: Job[None] = Job(bridge)  # done when every message is stored or has failed
        self.is_forwarded = False  # the producer has taken all that it will take
        self.is_reported = False  # it is finished, and its callbacks have run
        # Where the messages went: those from `_span_starts[i]` on are in `sent_batches[i]`, from `_span_indexes[i]` on.
        self.sent_batches: list[Batch] = []
        self._span_starts: list[int] = []
        self._span_indexes: list[int] = []
        self.other_requests: list[trio.Event] = []  # each is set when a request with more of a chunk has finished
        self._failure: _Failure | None = None

    @property
    def is_mixed(self) -> bool:
        return self.plain_topic is NO_TOPIC and self.labelled_topic is NO_TOPIC and self.chunk_topic is None

    def close(self) -> None:
        self.is_open = False
        self.count = len(self.bodies) + len(self.records)

    def receipt(self, index: int) -> Receipt:
        """Return a message's receipt, or raise its error."""
        if self._failure is not None and index >= self._failure.first_index:
            error = self._failure.error
            raise type(error)(*error.args)  # a copy, since many threads may raise it
        span = bisect_right(self._span_starts, index) - 1
        return self.sent_batches[span].receipt(self._span_indexes[span] + index - self._span_starts[span])

    # On trio's thread, once it is closed

    async def forward(self, producer: Producer) -> None:
        """Give the messages to the producer, and record where each one went."""
        if self.chunk_topic is not None and self.chunk is not None:
            await self._forward_chunk(producer, self.chunk_topic, self.chunk)
        elif isinstance(self.plain_topic, str):
            await self._forward_plain(producer, self.plain_topic)
        elif isinstance(self.labelled_topic, str):
            await self._forward_labelled(producer, self.labelled_topic)
        else:
            await self._forward_mixed(producer)

    async def _forward_chunk(self, producer: Producer, topic: str, chunk: Chunk) -> None:
        self._span_starts.append(0)
        try:
            batch, index = await producer._put_chunk(topic, chunk)
        finally:
            self.other_requests = [request.finished for request in producer._sender.unfinished()]
        self.sent_batches.append(batch)
        self._span_indexes.append(index)

    async def _forward_plain(self, producer: Producer, topic: str) -> None:
        position = 0
        while position < self.count:
            self._span_starts.append(position)
            bodies = self.bodies[position : min(position + CHUNK_MESSAGES, self.count)]
            count, batch = await producer._put_first_of(topic, Chunk(bodies).start_within_size())
            self.sent_batches.append(batch)
            self._span_indexes.append(len(batch.bodies) - count)
            position += count

    async def _forward_labelled(self, producer: Producer, topic: str) -> None:
        # These are looked up once, since the loop runs for each message.
        join_open_batch = producer._sender.join_labelled
        sent_batches = self.sent_batches
        indexes = self._span_indexes
        self._span_starts += range(self.count)
        all_labels = zip(self.attributes, self.attribute_bytes, strict=True)
        for body, labels in zip(self.bodies, all_labels, strict=True):
            if (batch := join_open_batch(topic, body, labels, 0)) is not None:
                indexes.append(len(batch.bodies) - 1)
            else:
                attributes, attribute_bytes = labels
                size_bytes = len(body) + attribute_bytes + MESSAGE_COST_BYTES
                batch, index = await producer._put_record(topic, (body, attributes, size_bytes, None, None, None))
                indexes.append(index)
            sent_batches.append(batch)

    async def _forward_mixed(self, producer: Producer) -> None:
        self._span_starts += range(self.count)
        for topic, record in zip(self.topics, self.records, strict=True):
            batch, index = await producer._put_record(topic, record)
            self.sent_batches.append(batch)
            self._span_indexes.append(index)

    def fail_the_rest(self, error: Error) -> None:
        """Fail the message that `forward` had got to, and all after it."""
        self._failure = _Failure(self._span_starts[len(self.sent_batches)], error)

    def mark_forwarded(self) -> None:
        """Let go of the messages, which a program's handles would otherwise keep alive."""
        if self.bodies:  # the list keeps its length, since the owner may be about to take an index from it
            self.bodies[: self.count] = [b""] * self.count
        self.attributes = []
        self.topics = []
        self.records = []
        self.chunk = None
        self.is_forwarded = True


class PendingBase:
    """The handle on one message that was put. Each API adds its own way to wait."""

    __slots__ = ("batch", "index")
    batch: StagedBatch
    index: int

    @property
    def done(self) -> bool:
        return self.batch.finished.done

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
        return self.batch.receipt(self.index)
