"""Holding a feature back until every broker of the group understands it.

While one broker runs the older version, the log and the state stay as that version would write them, so the upgrade can
be undone. Once all have a level, the leader puts it in the state. From then on an older broker is kept out.
"""

from pathlib import Path
from typing import Any

from mqcluster.cluster.state.commands import Once, UseFeatureLevel
from mqcluster.protocol import feature_levels
from mqcluster.protocol.errors import BrokerFailed, Conflict, LimitExceeded
from mqcluster.protocol.feature_levels import BASE_FEATURE_LEVEL
from mqcluster.protocol.requests.base import Request
from mqcluster.protocol.util.tasks import Signal
from mqcluster.replication.leadership import Proposals
from mqcluster.replication.raft.membership import feature_level_in_use
from mqcluster.replication.raft.replica import Replica
from mqcluster.replication.transport import Transport
from mqcluster.scheduler.state.applying import Command
from mqcluster.storage.state import Store


def check_can_open(level_in_use: int, data_dir: Path) -> None:
    """Refuse data that a newer version has written to in ways that this one does not know."""
    if level_in_use > feature_levels.FEATURE_LEVEL:
        raise BrokerFailed(
            f"the data in {data_dir} uses feature level {level_in_use}, and this version of mqcluster has level "
            f"{feature_levels.FEATURE_LEVEL}. Upgrade it: once every broker has run a version, there is no way back."
        )


class GroupFeatureLevel:
    """A broker's view of which feature level its group can use."""

    def __init__(self, replica: Replica, transport: Transport, store: Store) -> None:
        self._replica = replica
        self._transport = transport
        self._store = store
        self._proposed = 0

    async def raise_when_all_have_more(self, proposals: Proposals, members_changed: Signal) -> None:
        """The leader's duty."""
        while True:
            lowest = min(self._levels().values())
            if lowest > feature_level_in_use(self._store):
                self._proposed = lowest
                await proposals.execute(UseFeatureLevel(lowest))
            else:
                await members_changed.wait()

    def check_request(self, request: Request[Any]) -> None:
        self._require(request.feature_level, f"the request {type(request).__name__}")

    def check_command(self, command: Command[Any]) -> None:
        if type(command) is Once:
            command = command.unwrap()
        if command.feature_level > BASE_FEATURE_LEVEL:
            self._require(command.feature_level, f"the command {type(command).__name__}")

    def check_newcomer(self, level: int) -> None:
        if level < self._level_in_use():
            # A broker that asks to be admitted stops asking, and says why, only on this kind of refusal.
            raise LimitExceeded("the group uses features that this broker's version of mqcluster lacks. Upgrade it.")

    def _require(self, level: int, feature: str) -> None:
        """Refuse what a broker of the group might not understand."""
        if level <= self._level_in_use():
            return
        problems = [
            f"{address} {'runs an older one' if known else 'has not been reached'}"
            for address, known in self._levels().items()
            if known < level
        ]
        problem = ", and ".join(problems) or "the group has only just been upgraded"
        raise Conflict(
            f"{feature} needs a newer version of mqcluster on every broker of the group, but {problem}. "
            "Upgrade and start each, or remove it with: mqcluster leave ADDRESS"
        )

    def _level_in_use(self) -> int:
        """A level that is proposed counts, since whatever is proposed next is applied after it."""
        return max(self._proposed, feature_level_in_use(self._store))

    def _levels(self) -> dict[str, int]:
        """Return each member's level by its address, or 0 for one that has not been reached."""
        known = {**self._transport.feature_levels, self._replica.id: feature_levels.FEATURE_LEVEL}
        return {member.address: known.get(member.id, 0) for member in self._replica.membership.current.members}
