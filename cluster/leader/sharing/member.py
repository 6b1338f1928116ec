"""One member of a consumer group, as the leader knows it."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from mqcluster.cluster.server.connection_context import ConnectionContext
from mqcluster.cluster.state.roster import RosterEntry
from mqcluster.protocol.groups import UNORDERED, StreamRanges
from mqcluster.protocol.requests.members import Trial
from mqcluster.protocol.util.tasks import Signal


class Lease(NamedTuple):
    """The messages of one reply to a poll."""

    poll_number: int
    leased_at: float
    messages: tuple[StreamRanges, ...]


@dataclass(eq=False)
class GroupMember:
    """A member gets messages only while it `is_in_sync`: it is on the roster, and agrees with the leader on what it
    holds. It falls out of sync with a new leader, a new connection, a reset of its group, or a silence.
    """

    id: str
    entry: RosterEntry  # what the roster is to say of it
    heard_until: float  # when it counts as silent, unless it is heard again
    sync_id: int  # what its next claim must quote. It changes whenever the member falls out of sync
    is_enrolled: bool = False  # the roster has it, and not as absent
    is_in_sync: bool = False
    is_expected: bool = False  # an earlier leader enrolled it, and this one does not know yet what it holds
    is_silent: bool = False  # it is connected, but has not been heard for a while
    is_leaving: bool = False  # it is being taken off the roster, and its messages are freed after that
    has_died: bool = False  # so one of its messages may be to blame
    is_gone: bool = False
    order: int = UNORDERED
    connection: ConnectionContext | None = None
    has_open_heartbeat: bool = False
    watchdog: ConnectionContext | None = None  # of the thread that speaks for it while a handler blocks its own
    watchdog_until: float = -math.inf
    trial: Trial | None = None
    unreceipted: Lease | None = None  # the last reply, until the member says that it has it
    withdrawn_poll: int = 0  # the number of the last poll whose reply it does not want
    leases: list[Lease] = field(default_factory=list)  # oldest first. Those that it no longer holds go now and then
    changed: Signal = field(default_factory=Signal)

    @property
    def is_connected(self) -> bool:
        return self.connection is not None or self.watchdog is not None

    @property
    def is_listed(self) -> bool:
        return self.is_connected and not self.is_leaving

    def speaks_through(self, connection: ConnectionContext, session: int) -> bool:
        """Tell whether a request comes from this very member, and not from an earlier life of it."""
        return connection is self.connection and session == self.entry.session
