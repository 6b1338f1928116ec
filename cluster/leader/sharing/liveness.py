"""The leader's duty to notice members that have gone quiet, and to decide what becomes of their messages.

| The member | Its messages come free |
|---|---|
| Has closed its connection | At once |
| Is silent, and its host no longer answers | After `LEASE_S` |
| Is silent, but its host answers: the process is paused, or holds the GIL | After its own lease |
| Has not come to a new leader | When the last leader's leases have ended |
"""

from collections.abc import Callable, Iterator
from functools import partial

import trio

from mqcluster.cluster.leader.sharing.member import GroupMember
from mqcluster.cluster.leader.sharing.roster_writer import MOST_RANGES_NOTED, RosterWriter
from mqcluster.cluster.leader.sharing.share import Share, Shares
from mqcluster.cluster.server.connection_context import ConnectionContext, DisconnectHooks
from mqcluster.cluster.server.time_slices import TimeSlices, UnhurriedSlices
from mqcluster.cluster.state.roster import RosterEntry
from mqcluster.protocol.groups import LEASE_S, SYNC_PERIOD_S, StreamRanges
from mqcluster.protocol.net.connection import HEARTBEAT
from mqcluster.protocol.util import ranges
from mqcluster.protocol.util.clock import current_clock
from mqcluster.replication.group_time import GroupTime
from mqcluster.replication.heartbeat_priority import HeartbeatPriority
from mqcluster.replication.raft.timeouts import DEFAULT_TIMEOUTS

_CHECK_S = 0.5
_RECONNECT_S = 0.5
# For this long before a member counts as silent, it is sent bytes, to see whether its host still takes them.
_PROBE_S = 2.5
# A member is not silent while a long frame moves, nor for as long as the sockets' buffers may then take to empty.
_AFTER_BULK_S = 5.0
_LONGEST_BULK_S = 30.0


class Liveness:
    """Follows each member's connections and heartbeats, and drops the member when they end."""

    def __init__(
        self,
        time: GroupTime,
        heartbeats: HeartbeatPriority,
        shares: Shares,
        roster: RosterWriter,
        hooks: DisconnectHooks,
        find_client: Callable[[str], ConnectionContext | None],
        quorum_timeout_s: float,
    ) -> None:
        self.changes = 0  # grows whenever the connected members may have changed
        self._time = time
        self._heartbeats = heartbeats
        self._shares = shares
        self._roster = roster
        self._hooks = hooks
        self._find_client = find_client
        # For this long, the last leader's members may go on. It could answer their heartbeats until it stepped down.
        self._grace_s = LEASE_S + quorum_timeout_s - DEFAULT_TIMEOUTS.quorum_s
        self._grace_ends_at = current_clock().monotonic() + self._grace_s

    # What is heard of a member

    def expected_member(self, member_id: str, entry: RosterEntry) -> GroupMember:
        """One that an earlier leader already missed gets only what is left of that wait."""
        now = current_clock().monotonic()
        until = self._grace_ends_at if entry.session else now + LEASE_S  # without a session, it is joining just now
        if entry.absent_since_ms is not None:
            left_s = self._time.seconds_until(entry.absent_since_ms) + self._grace_s
            until = min(until, now + max(_RECONNECT_S, left_s))
        is_enrolled = entry.absent_since_ms is None
        return GroupMember(member_id, entry, until, self._shares.new_id(), is_enrolled=is_enrolled, is_expected=True)

    def note_heartbeat(self, share: Share, member: GroupMember, connection: ConnectionContext) -> None:
        member.heard_until = current_clock().monotonic() + LEASE_S
        member.is_silent = False
        if member.connection is not connection:
            member.connection = connection
            self._watch(share, member, connection)
            share.put_out_of_sync(member)
        self._note_present(share, member)

    def note_heartbeat_ended(self, member: GroupMember, connection: ConnectionContext) -> None:
        member.heard_until = max(member.heard_until, connection.pinged_at + LEASE_S)

    def note_watchdog(self, share: Share, member: GroupMember, connection: ConnectionContext) -> None:
        member.watchdog_until = current_clock().monotonic() + LEASE_S
        if member.watchdog is not connection:
            member.watchdog = connection
            self._watch(share, member, connection)
        self._note_present(share, member)

    def _note_present(self, share: Share, member: GroupMember) -> None:
        if member.entry.absent_since_ms is not None:
            member.entry = member.entry._replace(absent_since_ms=None)
            self._roster.note(share, member)

    def _watch(self, share: Share, member: GroupMember, connection: ConnectionContext) -> None:
        self.changes += 1
        self._hooks.add(connection, member, partial(self._disconnected, share, member, connection))

    def _disconnected(self, share: Share, member: GroupMember, connection: ConnectionContext) -> None:
        self.changes += 1
        if member.connection is connection:
            member.connection = None
        if member.watchdog is connection:
            member.watchdog = None
        if not member.is_connected:
            self.drop(share, member, has_died=True)

    def drop(self, share: Share, member: GroupMember, *, has_died: bool = False) -> None:
        """Take a member off the roster, and then free its messages."""
        if not member.is_leaving:
            member.has_died = has_died
            share.begin_to_remove(member)
            self.stop_watching(member)
            self._roster.note(share, member)

    def stop_watching(self, member: GroupMember) -> None:
        self.changes += 1
        for connection in filter(None, (member.connection, member.watchdog)):
            self._hooks.remove(connection, member)

    # The duties

    def _all_members(self) -> Iterator[tuple[Share, GroupMember]]:
        """Members may come and go between any two. One that has gone `is_leaving`."""
        for share in list(self._shares.by_id.values()):
            for member in list(share.members.values()):
                yield share, member

    async def watch_members(self) -> None:
        while True:
            due_at = current_clock().monotonic() + _CHECK_S
            await trio.sleep(_CHECK_S)
            # After a pause of its own, the leader first reads the heartbeats that have waited for it.
            if (now := current_clock().monotonic()) < due_at + SYNC_PERIOD_S:
                slices = TimeSlices(self._heartbeats)
                for share, member in self._all_members():
                    if not member.is_leaving:
                        self._check(share, member, now)
                    await slices.yield_if_over()

    def _check(self, share: Share, member: GroupMember, now: float) -> None:
        if member.is_expected and not member.is_connected and member.entry.absent_since_ms is None:
            member.entry = member.entry._replace(absent_since_ms=self._time.latest_ms())
            member.is_enrolled = False
            self._roster.note(share, member)
        silent_at = _silent_at(member)
        if now <= silent_at - _PROBE_S:
            return
        connection = member.connection or self._find_client(member.entry.client_name)
        if connection is not None:
            connection.transport.send(HEARTBEAT)
        if now <= silent_at:
            return
        is_alive = connection is not None and connection.transport.host_answers()
        keeps_until = member.heard_until - LEASE_S + member.entry.lease_ms / 1000
        if now > member.watchdog_until and (not is_alive or now > keeps_until):
            self.drop(share, member)  # nothing says that a message is to blame
        elif not member.is_silent:
            self._note_silent(share, member, connection)

    def _note_silent(self, share: Share, member: GroupMember, connection: ConnectionContext | None) -> None:
        """Leave a member what it may be handling. That is not a reply for which it has sent no receipt."""
        member.is_silent = True
        share.put_out_of_sync(member)
        if member.is_expected:
            share.keep_only(member, member.entry.held)
        elif member.unreceipted is not None:
            share.release(member, member.unreceipted.messages)
            member.unreceipted = None
        if not share.table.held_by(member.id) and share.subscription.temporary_member is None:
            self.drop(share, member)
        elif member.connection is None and connection is not None:
            member.connection = connection
            self._watch(share, member, connection)
            self._note_present(share, member)

    async def watch_leases(self) -> None:
        """It is a duty of its own, so that a member with very many leases delays no check of another."""
        while True:
            await trio.sleep(_CHECK_S)
            slices = UnhurriedSlices(self._heartbeats)
            for share, member in self._all_members():
                if member.leases:
                    await _forget_ended_leases(share, member, slices)
                    self._note_lasting_leases(share, member)

    def _note_lasting_leases(self, share: Share, member: GroupMember) -> None:
        """Log the leases that last, in case a new leader finds the member silent."""
        now = current_clock().monotonic()
        if member.leases and member.leases[0].leased_at < now - _CHECK_S and not member.is_leaving:
            noted = {(each.stream, each.epoch): each.bounds for each in member.entry.held}
            to_note = _first_ranges(share.held_by(member), MOST_RANGES_NOTED)
            if any(ranges.difference(bounds, noted.get((stream, epoch), ())) for stream, epoch, bounds in to_note):
                member.entry = member.entry._replace(held=to_note)
                self._roster.note(share, member)


async def _forget_ended_leases(share: Share, member: GroupMember, slices: TimeSlices) -> None:
    """New leases may be added at the end meanwhile."""
    looked_at = member.leases.copy()
    remaining = []
    for lease in looked_at:
        if messages := share.still_held(member, lease.messages):
            remaining.append(lease._replace(messages=messages))
        await slices.yield_if_over()
    member.leases[: len(looked_at)] = remaining


def _silent_at(member: GroupMember) -> float:
    silent_at = member.heard_until
    if (connection := member.connection) is None or member.is_silent:
        return silent_at
    if member.has_open_heartbeat:  # an idle member's is held for long, and its connection's pings stand in for more
        silent_at = max(silent_at, connection.pinged_at + LEASE_S)
    # On a slow link, its heartbeat or the answer may be waiting behind a large batch.
    return max(silent_at, min(connection.transport.bulk_moved_at + _AFTER_BULK_S, member.heard_until + _LONGEST_BULK_S))


def _first_ranges(held: tuple[StreamRanges, ...], most_ranges: int) -> tuple[StreamRanges, ...]:
    first = []
    for each in held:
        if most_ranges > 0:
            first.append(each._replace(bounds=each.bounds[: 2 * most_ranges]))
            most_ranges -= len(each.bounds) // 2
    return tuple(first)
