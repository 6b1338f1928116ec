"""The requests of a reader outside any consumer group, and the form in which stored batches reach every reader."""

from collections.abc import Collection
from typing import Annotated, NamedTuple

from msgspec import Meta

from mqcluster.protocol.auth.quotas import Traffic
from mqcluster.protocol.auth.rights import Right
from mqcluster.protocol.fields import Offset, QueueNumber, TimeMs, TopicId, WaitSeconds
from mqcluster.protocol.limits import MAX_QUEUES
from mqcluster.protocol.requests.base import Request
from mqcluster.protocol.schema import Struct, UInt63


class QueueOffset(NamedTuple):
    """A place in a queue."""

    queue: UInt63
    offset: Offset


class StreamOffset(NamedTuple):
    """Where a reader goes on in a stream. Outside a consumer group, a stream is a queue."""

    stream: int
    offset: int


class DeliveredBatch(NamedTuple):
    """Describes one batch of a reply. The batches' payloads follow each other in the reply's blob."""

    stream: int
    size_bytes: int
    queue: int
    first_offset: int
    messages: int
    columns_bytes: int
    first_id: int
    stored_ms: int
    due_ms: int | None
    offsets: tuple[int, ...] | None  # of the messages that were sent, or None if the batch is whole


class SeekReply(Struct):
    """A topic's id, or 0 if it does not exist, and an offset for each of its queues."""

    topic_id: TopicId
    offsets: tuple[Offset, ...]


class Seek(Request[SeekReply], tag=6):
    """Find each queue's first offset at or after a time."""

    right = Right.CONSUME

    topic: str
    time_ms: TimeMs | None  # None: the end

    def named_topics(self) -> Collection[str]:
        return (self.topic,)


class MissedMessages(NamedTuple):
    """How many messages retention has deleted between a reader's offset and the oldest that its queue has."""

    queue: int
    messages: int


class FetchReply(Struct):
    """The topic as it is now, and the batches that were read."""

    topic_id: TopicId
    queues: int
    more: bool  # whether another fetch would find something at once
    cursors: tuple[StreamOffset, ...]
    batches: tuple[DeliveredBatch, ...]
    missed: tuple[MissedMessages, ...] = ()  # in the queues that `cursors` moves on


class Fetch(Request[FetchReply], tag=5):
    """Wait for messages, or for the topic to differ from what the reader knows of it."""

    right = Right.CONSUME
    traffic = Traffic.READ

    topic: str
    topic_id: TopicId
    queues: QueueNumber  # how many the reader knows of
    cursors: Annotated[tuple[QueueOffset, ...], Meta(max_length=2 * MAX_QUEUES)]
    filter_kind: str
    filter_text: str
    wait_s: WaitSeconds

    def named_topics(self) -> Collection[str]:
        return (self.topic,)
