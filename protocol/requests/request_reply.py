"""The requests that carry a responder's reply to the caller that waits for it."""

from typing import NamedTuple

from mqcluster.protocol.auth.quotas import Traffic
from mqcluster.protocol.auth.rights import Right
from mqcluster.protocol.fields import ErrorText
from mqcluster.protocol.requests.base import Done, Request
from mqcluster.protocol.schema import Struct, UInt63


class ReplyHeader(NamedTuple):
    """Describes one responder's reply. The bodies follow each other in the blob."""

    correlation_id: int
    error: str | None
    size_bytes: int


class ReplyPage(Struct):
    """The replies that have come, and the broker group's time when the wait began and ended."""

    began_ms: int
    ended_ms: int
    replies: tuple[ReplyHeader, ...]


class AwaitReplies(Request[ReplyPage], tag=60):
    """Wait for the replies in a caller's mailbox. Without `wait`, only ask for the time."""

    right = Right.PRODUCE
    traffic = Traffic.READ

    caller: str
    wait: bool


class SendReply(Request[Done], tag=61):
    """Put a reply, which is the request's blob, in a caller's mailbox."""

    right = Right.CONSUME
    traffic = Traffic.SEND

    caller: str
    correlation_id: UInt63
    error: ErrorText | None
