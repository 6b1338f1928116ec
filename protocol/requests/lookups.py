"""The requests that find messages, by key, by id or by age. The blob of a `Page` is an array of `TracedMessage`."""

from collections.abc import Collection
from typing import NamedTuple

from mqcluster.protocol.auth.quotas import Traffic
from mqcluster.protocol.auth.rights import Right
from mqcluster.protocol.fields import LogAddress, TimeMs
from mqcluster.protocol.requests.base import Request
from mqcluster.protocol.requests.fetch import DeliveredBatch
from mqcluster.protocol.schema import Struct, UInt63
from mqcluster.protocol.traces import Page, Trace


class TracedMessage(NamedTuple):
    """What became of a message, and the message itself as a batch of one."""

    trace: Trace
    columns_bytes: int
    payload: bytes
    position: int = 0  # in the order of sending, for a search that goes backwards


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
    # The newest first: of the records that start before `from_address`, the messages before `from_position`.
    backwards: bool = False

    def named_topics(self) -> Collection[str]:
        return (self.topic,)


class ShowMessage(Request[Page], tag=81):
    """Ask for one message. The handler checks the user's right on its topic."""

    right = Right.CONSUME
    traffic = Traffic.READ

    message_id: str


class NewestPage(Struct):
    """Some of a topic's batches, the newest first. Their payloads follow each other in the reply's blob."""

    batches: tuple[DeliveredBatch, ...]
    addresses: tuple[LogAddress, ...]  # where each first lay. A message's position is that plus its place in the batch
    more_before: LogAddress | None  # None on the last page, which is empty


class ListNewest(Request[NewestPage], tag=82):
    """Ask for a page of a topic's messages, from the newest or from just before a position."""

    right = Right.CONSUME
    traffic = Traffic.READ

    topic: str
    before: LogAddress | None

    def named_topics(self) -> Collection[str]:
        return (self.topic,)
