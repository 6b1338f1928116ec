"""The requests of a consumer group's members: heartbeats, polls and acknowledgements."""

from collections.abc import Collection
from typing import Annotated, NamedTuple

from msgspec import Meta

from mqcluster.protocol.auth.quotas import Counted, Creation, Traffic
from mqcluster.protocol.auth.rights import Right
from mqcluster.protocol.fields import Attempt, Epoch, Offset, QueueNumber, StreamNumber, SubscriptionId, WaitSeconds
from mqcluster.protocol.groups import MAX_FAILURES_PER_REQUEST, Assignment, Failure, JoinInfo
from mqcluster.protocol.limits import MAX_QUEUES
from mqcluster.protocol.requests.base import Done, Request
from mqcluster.protocol.requests.fetch import DeliveredBatch, StreamOffset
from mqcluster.protocol.schema import Struct, UInt63


class KnownQueue(NamedTuple):
    """A queue that a member knows that it owns."""

    queue: int
    epoch: int
    revoked: bool


class KnownAssignments(Struct):
    """What a member was last told. The leader only compares it with what it would say now."""

    subscription_id: SubscriptionId
    balanced: bool
    queues: tuple[KnownQueue, ...]


class HeartbeatReply(Struct):
    """The queues that a member owns."""

    subscription_id: SubscriptionId  # 0 while the topic does not exist
    balanced: bool  # no queue is on its way to another member
    assignments: tuple[Assignment, ...]

    def summary(self) -> KnownAssignments:
        """Return the part whose change the member must hear of at once."""
        queues = tuple(KnownQueue(each.queue, each.epoch, each.revoked) for each in self.assignments)
        return KnownAssignments(self.subscription_id, self.balanced, queues)


class Heartbeat(Request[HeartbeatReply], tag=30):
    """Join a consumer group, stay in it or leave it. The reply waits until it differs from `known`."""

    right = Right.CONSUME

    member: JoinInfo
    known: KnownAssignments | None  # None asks for a reply at once
    wait_s: float

    def named_topics(self) -> Collection[str]:
        return (self.member.topic,)

    def creation(self) -> Creation:
        return Creation(Counted.GROUP, self.member.group)


class RenewLease(Request[Done], tag=29):
    """Keep a member's queues while a handler blocks its thread. Another thread sends it, over its own connection."""

    right = Right.CONSUME

    group: str
    topic: str
    broadcast: str
    member_id: str

    def named_topics(self) -> Collection[str]:
        return (self.topic,)


class StreamCursor(NamedTuple):
    """Where a member goes on in a stream that it owns."""

    stream: StreamNumber
    epoch: Epoch
    offset: Offset


class InPlaceRetry(NamedTuple):
    """A message that has failed, and is retried without leaving its place in its queue."""

    stream: int
    offset: int
    attempt: int
    killed: bool  # its last attempt ended with the death of the member


class PollReply(Struct):
    """The batches that were read, and the broker group's time when the poll began and ended."""

    more: bool  # whether another poll would find something at once
    cursors: tuple[StreamOffset, ...]
    batches: tuple[DeliveredBatch, ...]
    in_place: tuple[InPlaceRetry, ...]
    began_ms: int
    ended_ms: int


class Poll(Request[PollReply], tag=31):
    """Wait for messages in the streams that a member owns."""

    right = Right.CONSUME
    traffic = Traffic.READ

    subscription_id: SubscriptionId
    member_id: str
    cursors: Annotated[tuple[StreamCursor, ...], Meta(max_length=2 * MAX_QUEUES)]
    credit: UInt63  # the most messages to send
    wait_s: WaitSeconds


class AckedRanges(NamedTuple):
    """The offsets that a member acknowledges in one stream."""

    stream: StreamNumber
    epoch: Epoch
    bounds: Annotated[tuple[Offset, ...], Meta(min_length=2)]  # each range's start and end, in order


class Trial(NamedTuple):
    """A message that may have killed an earlier owner, and is now handled alone to find out."""

    stream: StreamNumber
    offset: Offset
    attempt: Attempt
    in_place: bool


class TrialUpdate(NamedTuple):
    """Which message of a queue is on trial now, if any."""

    queue: QueueNumber
    epoch: Epoch
    trial: Trial | None


class QueueRelease(NamedTuple):
    """A queue that a member hands back."""

    queue: QueueNumber
    epoch: Epoch


class AcknowledgeReply(Struct):
    """What became of a member's failures and acknowledgements."""

    failure_results: tuple[int, ...]  # for each: the delay in ms before its next attempt, `SETTLED` or `FENCED`
    refused_queues: tuple[int, ...]  # the member no longer owns these, so their acknowledgements did not count


class Acknowledge(Request[AcknowledgeReply], tag=32):
    """Report what became of messages, and hand queues back."""

    right = Right.CONSUME
    writes = True

    subscription_id: SubscriptionId
    member_id: str
    failures: Annotated[tuple[Failure, ...], Meta(max_length=MAX_FAILURES_PER_REQUEST)]
    acks: Annotated[tuple[AckedRanges, ...], Meta(max_length=2 * MAX_QUEUES)]
    trials: Annotated[tuple[TrialUpdate, ...], Meta(max_length=2 * MAX_QUEUES)]
    releases: Annotated[tuple[QueueRelease, ...], Meta(max_length=MAX_QUEUES)]
