"""The leader's duty to keep the roster in the log in step with the members that it knows."""

from collections.abc import Callable
from contextlib import suppress
from itertools import islice

from mqcluster.cluster.handlers.acks import AckHandlers
from mqcluster.cluster.leader.sharing.member import GroupMember
from mqcluster.cluster.leader.sharing.share import Share
from mqcluster.cluster.state.commands_groups import RemoveMember, RosterChange, UpdateRoster
from mqcluster.protocol.errors import Deposed, NotLeader, ProtocolError, Unavailable
from mqcluster.protocol.groups import Failure
from mqcluster.protocol.util.supervisor import Part, Supervisor
from mqcluster.protocol.util.tasks import Signal
from mqcluster.replication.group_time import GroupTime
from mqcluster.replication.leadership import Proposals

# An entry lists no more of the ranges that its member holds than fit in one command.
MOST_RANGES_NOTED = UpdateRoster.bound.items - 1

_WORKER_DIED = "the worker died while it handled this message"


class RosterWriter:
    """Writes the changes of all groups, many to a command, and one command at a time so that they stay in order.

    A member gets no message until it is on the roster, and its messages are not freed until it is off. So a leader that
    has been deposed can do neither.
    """

    def __init__(
        self,
        proposals: Proposals,
        time: GroupTime,
        acks: AckHandlers,
        supervisor: Supervisor,
        on_removed: Callable[[Share, GroupMember], None],
    ) -> None:
        self._proposals = proposals
        self._time = time
        self._acks = acks
        self._supervisor = supervisor
        self._on_removed = on_removed
        self._unwritten: dict[GroupMember, Share] = {}
        self._noted = Signal()

    def note(self, share: Share, member: GroupMember) -> None:
        """Have a member's entry written as it is by then, or deleted if the member is leaving."""
        self._unwritten[member] = share
        self._noted.fire()

    async def keep_roster(self) -> None:
        while True:
            while not self._unwritten:
                await self._noted.wait()
            await self._write_some()

    async def _write_some(self) -> None:
        """A member stays unwritten until its change has committed, so an interrupted duty loses nothing."""
        changes: dict[GroupMember, RosterChange] = {}
        room = UpdateRoster.bound.items
        for member, share in list(islice(self._unwritten.items(), room)):
            if member.is_leaving and not member.is_gone:
                await self._prepare_removal(share, member)
            change = RosterChange(share.subscription.id, member.id, None if member.is_leaving else member.entry)
            if (room := room - change.cost()) < 0:
                break
            changes[member] = change
        await self._proposals.execute(UpdateRoster(list(changes.values())))
        for member, change in changes.items():
            share = self._unwritten.pop(member)
            if member.is_gone:  # with its subscription
                continue
            if change.entry is None:
                self._on_removed(share, member)
            elif member.is_leaving or member.entry != change.entry:
                self._unwritten[member] = share
            elif member.entry.absent_since_ms is None and not member.is_enrolled:
                member.is_enrolled = True
                member.changed.fire()

    async def _prepare_removal(self, share: Share, member: GroupMember) -> None:
        subscription = share.subscription
        if subscription.temporary_member is not None:
            stamp = self._time.latest_ms()
            await self._proposals.execute(
                RemoveMember(subscription.group, subscription.broadcast, [subscription.id], stamp)
            )
        elif member.has_died:
            try:
                await self._blame_trial(share, member)
            except (Deposed, NotLeader, Unavailable):
                raise
            except Exception as raised:  # noqa: BLE001 - one group must not hold up the others
                self._supervisor.absorb(Part.DUTY, "blaming a message for its member's death", raised)

    async def _blame_trial(self, share: Share, member: GroupMember) -> None:
        if member.trial is not None and share.table.holds(member.id, member.trial.stream, member.trial.offset):
            stream, offset, attempt, in_place = member.trial
            failure = Failure(stream, share.epoch(stream), offset, attempt, in_place, _WORKER_DIED)
            with suppress(ProtocolError):
                await self._acks.fail(share.subscription.id, member.id, [failure], killed=True)
        member.trial = None
