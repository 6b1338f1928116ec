"""The leader's duty of proposing a sweep whenever some row's time is up."""

import trio

from mqcluster.replication.group_time import GroupTime
from mqcluster.replication.leadership import Proposals
from mqcluster.scheduler.state.commands import Expire
from mqcluster.scheduler.state.expiry import Expiry

_PERIOD_S = 1.0


async def expire_rows(proposals: Proposals, time: GroupTime, expiry: Expiry) -> None:
    """The leader's duty."""
    while True:
        await trio.sleep(_PERIOD_S)
        while expiry.is_due(time.earliest_ms()):
            await proposals.execute(Expire(one_long_row=True))
