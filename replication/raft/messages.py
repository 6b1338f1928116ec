"""The messages between replicas. Each head is (kind, *fields)."""

from typing import Any, Final, Protocol

from mqcluster.protocol.codec import Buffer

Head = tuple[Any, ...]

PRE_VOTE: Final = 1  # term, round, last term, last index, the (index, term) of an unapplied configuration or None
PRE_GRANT: Final = 2  # round, unsure
REQUEST_VOTE: Final = 3  # term, last term, last index
VOTE: Final = 4  # term, unsure
APPEND: Final = 5  # term, epoch, previous (index, term, end), commit index, last index; blob: records
ACK: Final = 6  # term, index, end
REJECT: Final = 7  # term, epoch, the follower's last mark, the last mark known to match
NEWER_TERM: Final = 8  # term
TIMEOUT_NOW: Final = 9  # term
PING: Final = 10  # the sender's monotonic time
PONG: Final = 11  # that time, wall clock, has room, applied configuration's index, is the sender on it
LOG_START: Final = 12  # the mark after the leader's oldest record, which is committed
SUPERSEDED: Final = 13  # round: a leader of a later term lacked that configuration


class Network(Protocol):
    """Each broker dials every other. A link delivers in order, and loses messages only by closing."""

    def request(self, peer: str, head: Head, blob: Buffer = b"") -> None:
        """Send on the link that this broker dialled."""

    def reply(self, peer: str, head: Head) -> None:
        """Send on the link that the peer dialled."""
