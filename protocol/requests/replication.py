"""The requests by which a broker joins its group, and by which brokers and backups copy a group's data."""

from mqcluster.protocol.auth.rights import Right
from mqcluster.protocol.fields import LogAddress
from mqcluster.protocol.requests.base import Done, Request
from mqcluster.protocol.requests.brokers import BrokerAdminRequest
from mqcluster.protocol.schema import Struct, UInt32, UInt63


class PartHeader(Struct):
    """Describes one part of a snapshot, whose data is the reply's blob. One request gets a reply for each part."""

    kind: int  # one of those in `protocol/snapshots.py`
    crc: UInt32


class CommittedEntry(Struct):
    """An entry that a leader has named as committed."""

    log_index: UInt63
    term: UInt63
    leader_term: UInt63  # of that leader. Every leader from this term on has the entry


class ConfirmPiece(Request[Done], tag=103):
    """Say that a piece of a snapshot's part has come, so that the next may. It gets no reply."""

    right = Right.LOGIN


class AddBroker(Request[Done], tag=100):
    """Ask the leader to take the calling broker into the group."""

    right = Right.PEERS
    writes = True

    group_id: str
    member_id: str
    address: str


class ReadSnapshot(Request[PartHeader], tag=101):
    """Ask for the state and the log, less the part of the log that the caller has."""

    right = Right.PEERS

    group_id: str
    lacks_bytes: LogAddress  # the size of the gaps in that part, with all that is before its start
    has_until: LogAddress
    lacked_entry: CommittedEntry | None = None  # a broker that holds it applies that far, even with no leader


class ReadLog(Request[PartHeader], tag=102):
    """Ask for the log's records between two addresses."""

    right = Right.PEERS

    group_id: str
    start: LogAddress
    end: LogAddress


class Backup(BrokerAdminRequest[PartHeader], tag=70):
    """Ask the leader for a snapshot that has every acknowledged message."""
