"""The requests that the gateway makes for RocketMQ's consumers, who share out a group's queues among themselves."""

from collections.abc import Collection
from typing import Annotated, NamedTuple

from msgspec import Meta

from mqcluster.protocol.auth.quotas import Counted, Creation, Traffic
from mqcluster.protocol.auth.rights import Right
from mqcluster.protocol.fields import LogAddress, Offset, WaitSeconds
from mqcluster.protocol.groups import FilterSpec
from mqcluster.protocol.limits import MAX_QUEUES
from mqcluster.protocol.requests.base import Done, ReplyT, Request, Rows
from mqcluster.protocol.requests.fetch import DeliveredBatch, QueueOffset
from mqcluster.protocol.rocketmq_groups import GatewayInfo, retry_topic
from mqcluster.protocol.schema import Struct, UInt63


class GatewayReply(Struct):
    """Where a broker takes RocketMQ's protocol."""

    gateway: GatewayInfo | None  # None if it does not


class ShowGateway(Request[GatewayReply], tag=120):
    """Ask where this broker takes RocketMQ's protocol."""

    right = Right.LOGIN


class TopicFilter(NamedTuple):
    """A topic that a member reads, and its filter."""

    topic: str
    filter_kind: str
    filter_text: str


class MembersDigest(Struct):
    """A number that changes whenever the names of a group's members do."""

    digest: UInt63


class RocketMQHeartbeat(Request[MembersDigest], tag=121):
    """Join a group, or stay in it. The reply waits until it differs from `known_digest`."""

    right = Right.CONSUME

    group: str
    member_number: UInt63  # the caller's own number for the member
    member_name: str
    subscriptions: tuple[TopicFilter, ...]
    broadcast: bool
    known_digest: UInt63 | None  # None asks for a reply at once
    pushed: bool = False  # it is a push consumer, which never seeks

    def named_topics(self) -> Collection[str]:
        """The group's retry topic needs no right of its own, unless it is the only one."""
        topics = [subscription.topic for subscription in self.subscriptions]
        return [topic for topic in topics if topic != retry_topic(self.group)] or topics

    def named_group(self) -> str:
        return self.group

    def creation(self) -> Creation | None:
        return None if self.broadcast else Creation(Counted.GROUP, self.group)


class LeaveRocketMQGroup(Request[Done], tag=122):
    """End a membership that came over the same connection."""

    right = Right.CONSUME

    group: str
    member_number: UInt63


class ListRocketMQMembers(Request[Rows[str]], tag=123):
    """Ask for the names of a group's members."""

    right = Right.CONSUME

    group: str

    def named_group(self) -> str:
        return self.group


class GroupTopicRequest(Request[ReplyT]):
    """A request about a group's reading of one topic."""

    right = Right.CONSUME

    group: str
    topic: str

    def named_topics(self) -> Collection[str]:
        """The right on the group's retry topic follows from its other topics, which the broker checks."""
        return () if self.topic == retry_topic(self.group) else (self.topic,)

    def creation(self) -> Creation | None:
        return Creation(Counted.GROUP, self.group) if self.writes else None


class LockQueues(GroupTopicRequest[Rows[int]], tag=124):
    """Take or renew locks on queues, or give them back. The reply is those of the queues that the member then holds."""

    writes = True

    member_name: str
    queues: Annotated[tuple[UInt63, ...], Meta(max_length=MAX_QUEUES)]
    wanted: bool


class ReadQueueReply(Struct):
    """A queue's first offset and its end, where to go on, and the batches that were read."""

    start_offset: int
    end_offset: int
    next_offset: int
    batches: tuple[DeliveredBatch, ...]


class ReadQueue(GroupTopicRequest[ReadQueueReply], tag=125):
    """Wait for messages in one queue."""

    traffic = Traffic.READ

    queue: UInt63
    offset: Offset
    filter: FilterSpec | None  # None: the group's
    credit: UInt63  # the most messages to send
    wait_s: WaitSeconds


class GroupOffset(Struct):
    """A group's offset in a queue, if it has one."""

    offset: int | None
    queue_is_young: bool  # a new group reads such a queue from its start, wherever it asks to


class GetOffset(GroupTopicRequest[GroupOffset], tag=126):
    """Ask for a group's offset in one queue."""

    queue: UInt63


class CommittedOffset(NamedTuple):
    """The offset that a group has reached in a queue."""

    queue: Annotated[int, Meta(ge=0, lt=MAX_QUEUES)]
    offset: Offset


class SetOffsets(GroupTopicRequest[Done], tag=127):
    """Commit a group's offsets."""

    writes = True

    offsets: Annotated[tuple[CommittedOffset, ...], Meta(max_length=MAX_QUEUES)]
    only_forward: bool  # the leader also assumes this while the group has a push consumer


class FailedMessage(NamedTuple):
    """Where a message that is sent back came from, and which attempt failed."""

    id: LogAddress
    queue: UInt63
    offset: Offset
    attempt: UInt63


class SendBack(GroupTopicRequest[Done], tag=128):
    """Retry a message, which is the request's blob. At level 0, or past the last retry, it becomes a dead letter."""

    writes = True
    traffic = Traffic.SEND

    message: FailedMessage
    columns_bytes: UInt63
    delay_level: UInt63
    max_retries: UInt63
    token: str  # the same for each send-back of one attempt, by which the broker knows a repeat


class GetStoredTimes(Request[Rows[int]], tag=129):
    """Ask when the message at each place was stored, in ms. The time is 0 where there is none."""

    right = Right.ANY

    topic: str
    places: tuple[QueueOffset, ...]

    def named_topics(self) -> Collection[str]:
        return (self.topic,)


class FoundOffset(Struct):
    """Where a message is."""

    place: QueueOffset | None  # None if it did not go straight into its queue, or if its topic has been deleted
    topic_was_deleted: bool = False


class FindOffset(Request[FoundOffset], tag=130):
    """Ask for the queue and offset of a message that went straight into its queue."""

    right = Right.CONSUME

    topic: str
    message_id: LogAddress

    def named_topics(self) -> Collection[str]:
        return (self.topic,)
