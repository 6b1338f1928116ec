"""The one way by which a leader's handlers and duties put commands in the log."""

from collections import defaultdict
from collections.abc import Hashable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import cast

import trio

from mqcluster.cluster.leader.feature_level import GroupFeatureLevel
from mqcluster.cluster.leader.space_uses import use_of
from mqcluster.protocol.codec import Buffer
from mqcluster.replication.disk_space import DiskSpace, Use
from mqcluster.replication.leadership import Term
from mqcluster.replication.proposer import OnResult, Proposal, Result
from mqcluster.scheduler.state.applying import Command

# Of the commands that cost more than this, one of each type is proposed at a time.
_CHEAP_COST = 64


@dataclass
class WriteProgress:
    """What a request that writes has done so far."""

    has_applied_a_command: bool = False


# Set in the task of each request that writes.
WRITE_PROGRESS: ContextVar[WriteProgress | None] = ContextVar("write_progress", default=None)


class TermProposals:
    """Proposes commands in one term, and refuses those that some broker of the group would not understand."""

    def __init__(self, term: Term, feature_level: GroupFeatureLevel, disks: DiskSpace) -> None:
        self._disks = disks
        self._term = term
        self._feature_level = feature_level
        self._turns: defaultdict[type, trio.Lock] = defaultdict(trio.Lock)

    def submit(self, command: Proposal[object], blob: Buffer, done: OnResult, origin: Hashable = None) -> None:
        self._feature_level.check_command(cast("Command[object]", command))
        self._term.submit(command, blob, done, origin)

    async def execute(self, command: Proposal[Result], blob: Buffer = b"") -> Result:
        """A costly command waits for its turn outside the log's queue, so that a crowd of them delays no cheap one."""
        self._feature_level.check_command(cast("Command[object]", command))
        if command.checked_cost() <= _CHEAP_COST:
            await self._wait_for_room(command, blob)
            result = await self._term.execute(command, blob)
        else:
            result = await self._execute_in_turn(command, blob)
        if (progress := WRITE_PROGRESS.get()) is not None:
            progress.has_applied_a_command = True
        return result

    async def _execute_in_turn(self, command: Proposal[Result], blob: Buffer) -> Result:
        """One that waits for room does not keep its turn, since the next may need less."""
        while True:
            await self._wait_for_room(command, blob)
            async with self._turns[type(command)]:
                if self._term.ended or self._has_room(command, blob):
                    return await self._term.execute(command, blob)

    def _has_room(self, command: Proposal[object], blob: Buffer) -> bool:
        return self._disks.allows(Use.SEND, len(blob)) or self._disks.allows(use_of(command, blob), len(blob))

    async def _wait_for_room(self, command: Proposal[object], blob: Buffer) -> None:
        """Wait while the command would take room that is kept for freeing space, or until the term ends."""
        if not self._has_room(command, blob):
            with self._term.until_ended():
                await self._disks.wait_until_allowed(use_of(command, blob), len(blob))
