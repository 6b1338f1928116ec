"""The leader's duty of proposing a sweep whenever some row's time is up."""

import trio

from mqcluster.replication.node import Node
from mqcluster.scheduler.state.commands import Expire
from mqcluster.scheduler.state.expiry import Expiry

_PERIOD_S = 1.0


async def expire_rows(node: Node, expiry: Expiry) -> None:
    """The leader's duty."""
    while True:
        await trio.sleep(_PERIOD_S)
        while not expiry.paused and expiry.is_due(node.earliest_ms()):
            await node.execute(Expire())
