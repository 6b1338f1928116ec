"""Starting a local group and waiting until it works, for `dev` and `demo`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from mqcluster.cli.runtime.local_group import LocalGroup
from mqcluster.client.client import connect
from mqcluster.protocol.errors import BrokerFailed, Unavailable
from mqcluster.protocol.util.tasks import background

_START_TIMEOUT_S = 60.0
_POLL_S = 0.05
# Ctrl-C must be quick, and killing a broker loses nothing that it has acknowledged.
_STOP_GRACE_S = 0.5


@asynccontextmanager
async def supervise(group: LocalGroup) -> AsyncIterator[None]:
    """Run `group` for the length of the block, which starts when it has a leader and every broker answers."""
    with group:
        try:
            async with background() as nursery:
                nursery.start_soon(_fail_if_any_ends, group)
                await _wait_until_whole(group)
            yield
        finally:
            group.stop(*group.processes, grace_s=_STOP_GRACE_S)


async def _fail_if_any_ends(group: LocalGroup) -> None:
    while True:
        for address, process in group.processes.items():
            if process.poll() is not None:
                raise BrokerFailed(f"the group did not start. {group.describe_end(address)}")
        await trio.sleep(_POLL_S)


async def _wait_until_whole(group: LocalGroup) -> None:
    with trio.move_on_after(_START_TIMEOUT_S):
        async with connect(group.servers, timeout=2 * _START_TIMEOUT_S) as client:
            while True:
                (status,) = await client.admin.status()
                voting = {member.address for member in status.members if member.role in ("leader", "follower")}
                if status.leader and voting.issuperset(group.addresses):
                    return
                await trio.sleep(_POLL_S)
    raise Unavailable(
        f"the group was not ready within {_START_TIMEOUT_S:g} s. If its data is from an earlier run, "
        "give the same --brokers and --port as then."
    )
