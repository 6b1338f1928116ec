"""The requests that find messages, by key or by id. A reply's blob is a CBOR array of `TracedMessage`."""

from collections.abc import Collection
from typing import NamedTuple

from mqcluster.protocol.auth.quotas import Traffic
from mqcluster.protocol.auth.rights import Right
from mqcluster.protocol.fields import LogAddress, TimeMs
from mqcluster.protocol.requests.base import Request
from mqcluster.protocol.schema import UInt63
from mqcluster.protocol.traces import Page, Trace


class TracedMessage(NamedTuple):
    """What became of a message, and the message itself as a batch of one."""

    trace: Trace
    columns_bytes: int
    payload: bytes


class FindMessages(Request[Page], tag=80):
    """Ask for a page of a topic's messages that have a key, oldest first."""

    right = Right.CONSUME
    traffic = Traffic.READ

    topic: str
    key: str
    since_ms: TimeMs
    limit: UInt63
    # The cursor of the previous page: the address of a log record, and the position to start at in it.
    from_address: LogAddress
    from_position: LogAddress

    def named_topics(self) -> Collection[str]:
        return (self.topic,)


class ShowMessage(Request[Page], tag=81):
    """Ask for one message. The handler checks the user's right on its topic."""

    right = Right.CONSUME
    traffic = Traffic.READ

    message_id: str
