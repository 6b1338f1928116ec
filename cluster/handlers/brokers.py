"""The requests about the broker group itself: who leads, who is a member, and the summary of what it holds."""

from collections.abc import Callable

import trio

from mqcluster.cluster.leader.feature_level import GroupFeatureLevel
from mqcluster.cluster.server.dispatch import Exchange, handles
from mqcluster.protocol.errors import Conflict, Deposed, NotLeader
from mqcluster.protocol.limits import check_name
from mqcluster.protocol.net.address import parse_address
from mqcluster.protocol.requests.base import Done
from mqcluster.protocol.requests.brokers import RemoveBroker, TransferLeadership
from mqcluster.protocol.util.clock import current_clock
from mqcluster.replication.leadership import Term
from mqcluster.replication.node import Node
from mqcluster.replication.raft.membership_changes import member_at

_CONFIGURATION_WAIT_S = 5.0


class BrokerHandlers:
    """The only handlers that act on Raft itself, and so the only ones that are given the node."""

    def __init__(self, term: Term, node: Node, feature_level: GroupFeatureLevel) -> None:
        self._term = term
        self._node = node
        self._replica = node.replica
        self._feature_level = feature_level

    @handles(TransferLeadership)
    async def transfer(self, request: TransferLeadership, exchange: Exchange) -> Done:
        """Hand over. The client then repeats the request at the new leader, where it has nothing left to do."""
        replica = self._replica
        address = request.address
        await self._hear_from_followers()
        await self._until(lambda: replica.successor is None)
        member = member_at(replica.membership.current, address)
        if member.id != replica.id:
            if not replica.hand_over(member.id):
                state = "cannot be reached" if member.voter else "is still a learner"
                raise Conflict(f"{address} {state}, so it cannot lead. Choose another broker, or try again later.")
            await self._await_handover(f"{address} did not take the lead in time. It may be far behind; try again.")
        return Done()

    @handles(RemoveBroker)
    async def remove(self, request: RemoveBroker, exchange: Exchange) -> Done:
        address = request.address
        await self._hear_from_followers()
        await self._change_configuration(lambda: self._replica.remove(address))
        if self._replica.successor is not None and self._replica.membership.current.by_address(address):
            await self._await_handover(f"{address} leads, and no other broker took over in time. Try again.")
        return Done()

    async def admit(self, member_id: str, address: str, feature_level: int) -> None:
        check_name("member", member_id)
        address = parse_address(address)

        def add() -> None:
            self._feature_level.check_newcomer(feature_level)
            self._replica.admit(member_id, address)

        await self._change_configuration(add)

    async def _hear_from_followers(self) -> None:
        """A leader that is new, or a link that is, has not had every follower's answer yet."""
        leader = self._replica.leader
        assert leader is not None
        with trio.move_on_after(self._replica.timeouts.exchange_s):
            await self._until(
                lambda: all(each.is_live(current_clock().monotonic()) for each in leader.progress.values())
            )

    async def _change_configuration(self, change: Callable[[], None]) -> None:
        with trio.move_on_after(_CONFIGURATION_WAIT_S):
            await self._until(lambda: self._replica.can_change_configuration)
        if self._term.ended:
            raise NotLeader("this broker does not lead")
        change()
        index = self._replica.membership.current.log_index
        self._node.advance()
        await self._until(lambda: self._replica.membership.applied.log_index >= index)

    async def _await_handover(self, failure: str) -> None:
        """Raise `Deposed` once another broker leads, or else a `Conflict` with this text."""
        self._node.advance()
        await self._until(lambda: self._replica.successor is None)
        raise Conflict(failure)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not self._term.ended:
            if condition():
                return
            await self._node.progressed.wait()
        raise Deposed("the broker lost the lead")
