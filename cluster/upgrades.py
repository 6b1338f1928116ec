"""Holding a feature back until every member of the group understands it.

Until one is first used, the log and the state stay as edition 0 would write them, so an upgrade can be undone.
The first use puts the edition in the state. From then on no member need be asked, and an older broker is kept out.
A group whose founders all have the edition has no upgrade to undo, and uses it from the start.
"""

from contextlib import suppress

from mqcluster.protocol.editions import EDITION
from mqcluster.protocol.errors import Conflict, LimitExceeded
from mqcluster.replication.commands import Command
from mqcluster.replication.members import edition_in_use
from mqcluster.replication.node import Node


class Upgrades:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._proposed_in = -1  # the term in which this leader proposed the edition
        self._is_new_group = False

    def note_founders(self, editions: dict[str, int]) -> None:
        self._node.links.editions |= editions
        self._is_new_group = min(editions.values(), default=0) >= EDITION

    def use_in_a_new_group(self) -> None:
        if self._is_new_group:
            with suppress(Conflict):
                self.require("a new group")

    @property
    def _is_in_use(self) -> bool:
        return self._proposed_in == self._node.replica.engine.term or edition_in_use(self._node.store) >= EDITION

    def require(self, feature: str) -> None:
        """Call it on the leader, before proposing anything that edition 0 would misread."""
        if self._is_in_use:
            return
        replica, editions = self._node.replica, self._node.links.editions
        problems = [
            f"{member.address} {'runs an older one' if member.id in editions else 'has not been reached'}"
            for member in replica.membership.current.members
            if member.id != replica.id and editions.get(member.id, 0) < EDITION
        ]
        if problems:
            raise Conflict(
                f"{feature} needs this version of mqcluster on every broker of the group, but {', and '.join(problems)}"
                ". Upgrade and start each, or remove it with: mqcluster leave ADDRESS"
            )
        self._node.submit((Command.USE_EDITION, EDITION), b"", lambda result: None)
        self._proposed_in = replica.engine.term

    def check_newcomer(self, edition: int) -> None:
        if edition < EDITION and self._is_in_use:
            # No other refusal makes a broker of edition 0 stop asking, and say why.
            raise LimitExceeded("the group uses features that this broker's version of mqcluster lacks. Upgrade it.")
