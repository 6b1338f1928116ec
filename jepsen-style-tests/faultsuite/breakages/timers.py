"""Breakages of the scheduler."""

import trio
from msgspec.structs import replace

from faultsuite.breakages.breakage import Breakage
from mqcluster.replication.node import Node
from mqcluster.scheduler.state.commands import Release
from mqcluster.scheduler.state.delays import Schedule


def separate_offset_entry():
    """One entry releases the messages, and a later one advances the offset table."""
    execute = Node.execute
    advance = Schedule._advance
    # Only a failover may come between the two: not a cancel, which would void the second.
    turn = trio.Lock()
    applied = []

    def advance_and_tell(self, steps):
        applied[:] = [True]
        advance(self, steps)

    async def execute_in_two(self, command, blob=b""):
        async with turn:
            if not isinstance(command, Release):
                return await execute(self, command, blob)
            after_it = replace(command.built_from, releases=command.built_from.releases + 1)
            applied.clear()
            await execute(self, replace(command, steps=()), blob)
            if applied:
                await trio.sleep(0.2)  # wide enough for nearly every kill to land in
                await execute(self, replace(command, built_from=after_it, batches=()))
            return None

    Node.execute = execute_in_two
    Schedule._advance = advance_and_tell


TIMER_BREAKAGES = (Breakage(separate_offset_entry, "kill-leader", "duplicated", faults=3),)
