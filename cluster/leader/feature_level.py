"""Holding a feature back until every broker of the group understands it.

While one broker runs the older version, the log and the state stay as that version would write them, so the upgrade can
be undone. Once all have a level, the leader puts it in the state. From then on an older broker is kept out.
"""

from mqcluster.cluster.state.commands import UseFeatureLevel
from mqcluster.protocol import feature_levels
from mqcluster.protocol.errors import Conflict, LimitExceeded
from mqcluster.replication.node import Node
from mqcluster.replication.raft.membership import feature_level_in_use


class GroupFeatureLevel:
    """The leader's view of which feature level its group can use."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._proposed = 0

    async def raise_when_all_have_more(self) -> None:
        """The leader's duty."""
        self._proposed = 0
        while True:
            lowest = min(self._levels().values())
            if lowest > feature_level_in_use(self._node.store):
                self._proposed = lowest
                await self._node.execute(UseFeatureLevel(lowest))
            else:
                await self._node.changed.wait()

    def require(self, level: int, feature: str) -> None:
        """Refuse what a broker of the group might not understand."""
        if level <= max(self._proposed, feature_level_in_use(self._node.store)):
            return
        problems = [
            f"{address} {'runs an older one' if known else 'has not been reached'}"
            for address, known in self._levels().items()
            if known < level
        ]
        raise Conflict(
            f"{feature} needs a newer version of mqcluster on every broker of the group, but {', and '.join(problems)}"
            ". Upgrade and start each, or remove it with: mqcluster leave ADDRESS"
        )

    def check_newcomer(self, level: int) -> None:
        if level < max(self._proposed, feature_level_in_use(self._node.store)):
            # A broker that asks to be admitted stops asking, and says why, only on this kind of refusal.
            raise LimitExceeded("the group uses features that this broker's version of mqcluster lacks. Upgrade it.")

    def _levels(self) -> dict[str, int]:
        """Return each member's level by its address, or 0 for one that has not been reached."""
        replica = self._node.replica
        known = {**self._node.transport.feature_levels, replica.id: feature_levels.FEATURE_LEVEL}
        return {member.address: known.get(member.id, 0) for member in replica.membership.current.members}
