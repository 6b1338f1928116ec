"""Reaches into a running broker, to move its group's time. Call these on the broker's own thread.

Only the group's time moves. The process's clock does not, so timeouts, leases and elections keep to real time.
"""

from collections.abc import Callable
from itertools import chain

from mqcluster.cluster.state.commands_groups import FailMessages
from mqcluster.cluster.wiring import Service
from mqcluster.storage.command_framing import Context


def lead_clock(service: Service, lead_s: float) -> None:
    """Put a broker's time this far ahead, and wake all that waits for it."""
    service.node.time.lead_s = lead_s
    stop_expiry(service)  # or live producers would expire
    if (leader := service.leader) is not None:
        leader.timers.wake_by(0)
        for alarm in chain.from_iterable(leader.back_check._alarms.values()):
            alarm.ring_by(0)
    service.node.changed.fire()  # which tells the clients


def stop_expiry(service: Service) -> None:
    """Keep a broker from proposing sweeps, so that it forgets no row."""
    service.machine.expiry.is_due = lambda now_ms: False  # type: ignore[method-assign]


def watch_retries_in_place(service: Service, watcher: Callable[[int], None]) -> None:
    """Tell `watcher` the time, in ms, at which each retry in place is due.

    An ordered consumer waits out such a retry itself, so the schedule does not know of it.
    """
    apply_functions = service.machine.apply_functions
    fail = apply_functions[FailMessages]

    def fail_and_tell(context: Context, command: FailMessages) -> tuple[int, ...]:
        delays_ms: tuple[int, ...] = fail(context, command)
        if (longest_ms := max(delays_ms, default=0)) > 0:
            watcher(service.node.time.latest_ms() + longest_ms)
        return delays_ms

    apply_functions[FailMessages] = fail_and_tell
