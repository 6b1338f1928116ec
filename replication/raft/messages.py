"""Every message that one replica sends another, and how each is put into a frame's head.

To add a message, declare it here with a new tag and the feature level that brings it, add it to `RaftMessage` or
`WholeMessage`, and handle it where mypy then asks for it. An older peer skips a message that it does not know.
"""

from typing import Annotated, Any, NamedTuple, Protocol, get_args

from msgspec import Meta

from mqcluster.protocol.codec import Buffer
from mqcluster.protocol.schema import Struct, UInt63, from_plain, tag_of, to_plain
from mqcluster.storage.records import Mark

# A reading of a clock. The bounds keep out infinity and NaN, and are far wider than any wrong clock.
Seconds = Annotated[float, Meta(ge=-1e15, le=1e15)]
NO_SHIPMENT = 0


class EntryId(NamedTuple):
    """The index and the term that together name one entry, on every replica."""

    log_index: UInt63
    term: UInt63


class PreVote(Struct, tag=1):
    """Asks whether the receiver would vote for the sender. Neither changes its term."""

    term: UInt63
    round: UInt63  # matches the answers to this attempt
    last_term: UInt63
    last_index: UInt63
    pending_change: EntryId | None  # the sender's newest configuration, if it has not applied it


class PreVoteGranted(Struct, tag=2):
    """Says yes to a `PreVote`. A no is silence."""

    round: UInt63
    unsure: bool  # the sender's log was torn, so it may have lost an entry that it acknowledged


class RequestVote(Struct, tag=3):
    """Asks for the receiver's vote in a term."""

    term: UInt63
    last_term: UInt63
    last_index: UInt63


class Vote(Struct, tag=4):
    """Grants a vote, which the sender has synced to its disk."""

    term: UInt63
    unsure: bool


class Append(Struct, tag=5):
    """Carries the leader's records in the frame's blob. With none, it is a heartbeat."""

    term: UInt63
    epoch: UInt63  # rises whenever the leader starts again from another place in its log
    previous: Mark  # the place just before the records
    commit_index: UInt63
    last_index: UInt63  # of the leader's log


class Ack(Struct, tag=6):
    """Tells the leader how much of its log the sender has synced."""

    term: UInt63
    index: UInt63
    end: UInt63  # the address just after that entry


class Reject(Struct, tag=7):
    """Tells the leader that the sender lacks the entry before an `Append`'s records."""

    term: UInt63
    epoch: UInt63  # of that `Append`
    last: Mark  # the end of the sender's log
    matched: Mark  # how far the sender's log is known to match the leader's


class NewerTerm(Struct, tag=8):
    """Tells a peer in an earlier term of the present one."""

    term: UInt63


class TimeoutNow(Struct, tag=9):
    """Tells the follower that the leader has chosen as its successor to stand for election at once."""

    term: UInt63


class Ping(Struct, tag=10):
    """Asks for a `Pong`."""

    sent_at: Seconds  # by the sender's monotonic clock


class Pong(Struct, tag=11):
    """Reports the sender's clock, its disk space, and whether it still counts the receiver as a member."""

    ping_sent_at: Seconds
    wall_time: Seconds
    has_min_free: bool  # whether its disk has `--min-free`
    configuration_index: UInt63  # of the configuration that the sender has applied
    lists_receiver: bool  # whether that configuration has the receiver in it
    log_limit: UInt63  # the address up to which its disk can take the log


class LogStart(Struct, tag=12):
    """Tells a follower that the leader has truncated the entries which it seems to need."""

    term: UInt63
    oldest: Mark  # the place after the leader's oldest record, which is committed


class Superseded(Struct, tag=13):
    """Answers a `PreVote`: a leader of a later term did not have its `pending_change`."""

    round: UInt63


class Piece(Struct, tag=14):
    """Carries, in the frame's blob, the next bytes of a large send that is not in the leader's log yet."""

    shipment_id: UInt63  # with 0, the bytes only time the link


class PieceReceived(Struct, tag=15):
    """Answers each `Piece`. It paces the sender, and promises nothing."""


class Splice(Struct, tag=16):
    """Says that the next `Append` leaves out the bytes of a shipment's pieces, and where they belong."""

    shipment_id: UInt63
    offset: UInt63  # in the blob of that `Append`


class DropPieces(Struct, tag=17):
    """Says that no `Splice` will follow for a shipment."""

    shipment_id: UInt63


class ExpectHuge(Struct, tag=18):
    """Says that a huge record will come soon, so that the follower can get memory ready for it."""

    size_bytes: UInt63


class RequestDigest(Struct, tag=20):
    """Asks a follower for the digest of a slice of its state, as it is just after an entry."""

    term: UInt63
    index: UInt63  # of that entry
    start_key: bytes


class Digest(Struct, tag=21):
    """Answers a `RequestDigest`."""

    index: UInt63
    start_key: bytes
    digest: bytes
    next_key: bytes  # of the first row after the slice, or the byte ff if there is none


class ReplaceState(Struct, tag=22):
    """Tells a follower that its state differs from the majority's, so that it must install a snapshot."""

    term: UInt63
    sources: tuple[str, ...]  # the addresses of the members that have the majority's state


# The commonest come first, since `isinstance` tries them in order.
RaftMessage = (
    Append
    | Ack
    | PreVote
    | PreVoteGranted
    | RequestVote
    | Vote
    | Reject
    | NewerTerm
    | TimeoutNow
    | LogStart
    | Superseded
)
StateCheckMessage = RequestDigest | Digest | ReplaceState
ShipmentMessage = Piece | Splice | DropPieces | ExpectHuge
# The transport puts shipments back together, and passes only these on.
WholeMessage = RaftMessage | StateCheckMessage | Ping | Pong | PieceReceived
PeerMessage = WholeMessage | ShipmentMessage

_BY_TAG: dict[object, type[PeerMessage]] = {tag_of(declaration): declaration for declaration in get_args(PeerMessage)}


def pack_message(message: PeerMessage) -> tuple[Any, ...]:
    return tuple(to_plain(message))


def unpack_message(head: tuple[Any, ...]) -> PeerMessage | None:
    """Return the message in a frame's head, or None if its kind is unknown. A malformed one is a `ProtocolError`."""
    declaration = _BY_TAG.get(head[0]) if head else None
    if declaration is None:
        return None
    return from_plain(head, declaration)


class Network(Protocol):
    """Each broker dials every other. A link delivers in order, and loses messages only by closing."""

    def request(self, peer: str, message: PeerMessage, blob: Buffer = b"") -> None:
        """Send on the link that this broker dialled."""

    def reply(self, peer: str, message: PeerMessage) -> None:
        """Send on the link that the peer dialled."""
