"""The requests of a consumer group's members: heartbeats, polls and acknowledgements."""

from collections.abc import Collection
from typing import Annotated, NamedTuple

from msgspec import Meta

from mqcluster.protocol.auth.quotas import Counted, Creation, Traffic
from mqcluster.protocol.auth.rights import Right
from mqcluster.protocol.fields import Attempt, LogAddress, Offset, StreamNumber, SubscriptionId, WaitSeconds
from mqcluster.protocol.groups import (
    MAX_FAILURES_PER_REQUEST,
    MAX_PREFETCH,
    MAX_SUCCESSES_PER_REQUEST,
    Failure,
    JoinInfo,
    StreamRanges,
)
from mqcluster.protocol.limits import MAX_QUEUES
from mqcluster.protocol.requests.base import Done, ReplyT, Request
from mqcluster.protocol.requests.fetch import DeliveredBatch
from mqcluster.protocol.schema import Struct, UInt63

Messages = Annotated[tuple[StreamRanges, ...], Meta(max_length=4 * MAX_QUEUES)]


class Claim(Struct):
    """The messages that a member has begun, and whose fate is not committed yet."""

    sync_id: UInt63  # of the leader's question, so that an answer to an earlier one is never taken for it
    held: Messages


class HeartbeatReply(Struct):
    """Where a member stands."""

    subscription_id: SubscriptionId  # 0 while the topic does not exist, and when the member has left
    session: UInt63  # new each time that the leader enrols the member
    sync_id: UInt63 = 0  # if not 0, the member is to send a `Claim`, and gets no message until then
    held: tuple[StreamRanges, ...] | None = None  # if not None, all that the member holds. It has lost any others


class Heartbeat(Request[HeartbeatReply], tag=30):
    """Join a consumer group, stay in it or leave it. The reply waits until the member has something to learn."""

    right = Right.CONSUME

    member: JoinInfo
    session: UInt63 = 0  # from the last reply, or 0 when it joins
    claim: Claim | None = None
    wait_s: float = 0.0

    def named_topics(self) -> Collection[str]:
        return (self.member.topic,)

    def creation(self) -> Creation:
        return Creation(Counted.GROUP, self.member.group)


class RenewLease(Request[Done], tag=29):
    """Keep a member's messages while a handler blocks its thread. Another thread sends it, over its own connection."""

    right = Right.CONSUME

    group: str
    topic: str
    broadcast: str
    member_id: str

    def named_topics(self) -> Collection[str]:
        return (self.topic,)


class InPlaceRetry(NamedTuple):
    """A message that has failed, and is retried without leaving its place in its queue."""

    stream: int
    offset: int
    attempt: int
    killed: bool  # its last attempt ended with the death of the member


class PollReply(Struct):
    """The messages that a member now holds, and the broker group's time when its poll began and ended."""

    is_caught_up: bool  # there was no message, and none is about to come free
    began_ms: int
    ended_ms: int
    leased: tuple[StreamRanges, ...] = ()  # those that no batch has are filtered out. The member acknowledges them
    batches: tuple[DeliveredBatch, ...] = ()
    in_place: tuple[InPlaceRetry, ...] = ()
    suspects: tuple[StreamRanges, ...] = ()  # a member died while it held these


class MemberRequest(Request[ReplyT]):
    """A request of a member that has joined. It needs the right to consume its subscription's topic."""

    right = Right.CONSUME

    subscription_id: SubscriptionId
    member_id: str
    session: UInt63


class Poll(MemberRequest[PollReply], tag=31):
    """Wait for free messages, and lease them. A member has one poll out at a time."""

    traffic = Traffic.READ

    number: UInt63  # higher than that of its last
    credit: Annotated[int, Meta(ge=1, le=MAX_PREFETCH)]  # the most messages to send
    wait_s: WaitSeconds
    follows_keys: bool = False  # for an ordered member: whether it takes more than one message of a key
    handlers: Annotated[int, Meta(ge=1, le=MAX_PREFETCH)] = 1  # and how many keys it can work on at once


class Receipt(MemberRequest[Done], tag=28):
    """Say that a poll's reply has come, before any of it is handled. Or withdraw the poll, with what it has leased."""

    poll_number: UInt63
    is_wanted: bool


class Trial(NamedTuple):
    """A message that may have killed a member, and is now handled alone to find out."""

    stream: StreamNumber
    offset: Offset
    attempt: Attempt
    in_place: bool


class AcknowledgeReply(Struct):
    """What became of a member's failures and acknowledgements."""

    failure_results: tuple[int, ...] = ()  # for each: the delay in ms before its next attempt, `SETTLED` or `FENCED`
    was_late: bool = False  # it no longer held a message that it acknowledged, so another member may have that too
    is_postponed: bool = False  # nothing was done, since the member is out of sync. It is to ask again
    wants_successes: bool = False  # some of these may be dead letters, so it is to name those that it handled


class Acknowledge(MemberRequest[AcknowledgeReply], tag=32):
    """Report what became of messages."""

    writes = True

    failures: Annotated[tuple[Failure, ...], Meta(max_length=MAX_FAILURES_PER_REQUEST)] = ()
    acks: Messages = ()
    releases: Messages = ()  # it gives these back unhandled
    late_acks: Messages = ()  # as `acks`, but it knows that it had lost them by then
    trial: Trial | None = None  # which is to blame, if the member dies before its next such request
    # The ids of messages that its program acknowledged, after a reply with `wants_successes`. Their dead letters go.
    successes: Annotated[tuple[LogAddress, ...], Meta(max_length=MAX_SUCCESSES_PER_REQUEST)] = ()
