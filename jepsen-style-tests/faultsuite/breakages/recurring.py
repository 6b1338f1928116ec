"""Breakages of recurring messages."""

import trio
from msgspec.structs import replace

from faultsuite.breakages.breakage import Breakage
from mqcluster.cluster.leader import recurring
from mqcluster.cluster.state.commands_recurring import FireSchedules
from mqcluster.cluster.state.recurring import RecurringMessages
from mqcluster.replication.node import Node


def next_time_in_a_later_entry():
    """One entry stores a time's message, and a later one moves its schedule on."""
    execute = Node.execute
    fire = RecurringMessages._fire

    def store_or_move_on(self, context, row, firing, extent):
        if firing.size_bytes:
            fire(self, context, row._replace(last_ms=0), replace(firing, next_ms=firing.expected_ms), extent)
        else:
            fire(self, context, row._replace(last_ms=firing.due_ms), firing, extent)

    async def execute_in_two(self, command, blob=b""):
        # Only a failover may come between the two: not an `add`, which would void the second.
        async with turn:
            result = await execute(self, command, blob)
            if isinstance(command, FireSchedules):
                await trio.sleep(0.08)  # so that most kills land here
                await execute(self, FireSchedules([replace(firing, size_bytes=0) for firing in command.firings]))
            return result

    turn = trio.Lock()
    Node.execute = execute_in_two
    RecurringMessages._fire = store_or_move_on


def missed_times_dropped():
    """A new leader sends only the last of the times that came during the failover."""
    recurring.CATCH_UP_MS = 150


RECURRING_BREAKAGES = (
    Breakage(next_time_in_a_later_entry, "kill-leader", "each time once", faults=4),
    Breakage(missed_times_dropped, "kill-all", "each time once"),
)
