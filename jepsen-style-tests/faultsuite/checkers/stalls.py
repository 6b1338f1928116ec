"""The checker of connections that stop carrying bytes.

A `stall` begins when they stop. It lasts until every client has gone on, or else for its `limit_s`, so a client that
goes on within the limit has done so by itself.
"""

from typing import NamedTuple

from faultsuite.checkers.queues import sends
from faultsuite.history import OK

SENDER = "sender"
_CONSUMERS = {"reader": "read", "member": "deliver"}  # and the kind of operation that each records


class Pause(NamedTuple):
    """How long one client got nothing done, from the start of one stall."""

    client: str
    seconds: float | None  # None if it never went on
    limit_s: float


def next_progress(ops, since):
    """Return when each client was first done with a message that was sent after `since`, or None.

    An earlier message proves nothing, since it may have been past the stall already.
    """
    later = [op for op in ops if op.start > since]
    fresh = {value for op in sends(later) for value in op.values}
    work = {SENDER: [op for op in sends(later) if op.process == SENDER]}
    for client, kind in _CONSUMERS.items():
        work[client] = [op for op in later if op.kind == kind and any(got.value in fresh for got in op.placed)]
    return {client: min((op.end for op in done if op.outcome == OK), default=None) for client, done in work.items()}


def pauses(ops):
    for stall in ops:
        if stall.kind == "stall":
            for client, went_on in next_progress(ops, stall.start).items():
                yield Pause(client, None if went_on is None else went_on - stall.start, stall.details["limit_s"])


def stalled(ops):
    """When its connections stop carrying bytes, each sender and consumer goes on within the limit."""
    for pause in pauses(ops):
        if pause.seconds is None or pause.seconds > pause.limit_s:
            later = "never went on" if pause.seconds is None else f"went on after {pause.seconds:.1f} s"
            yield f"the {pause.client} sat out the whole {pause.limit_s:g} s of a stall, and {later}"
