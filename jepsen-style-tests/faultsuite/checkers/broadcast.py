"""Checkers of broadcast. An operation's process is the member's name, which lasts through all its lives."""

import math

from faultsuite.checkers.queues import is_complete, sends
from faultsuite.history import FAILED, OK

MEMBERS = ("cache-1", "cache-2")


def missed(ops):
    """Each member acknowledges every message whose send was acknowledged, so one that it left in hand came again."""
    if not is_complete(ops):
        return
    owed = {value for op in sends(ops) if op.outcome == OK for value in op.values}
    for member in MEMBERS:
        commits = [op for op in ops if op.kind == "commit" and op.process == member and op.outcome != FAILED]
        for value in sorted(owed.difference(*(op.values for op in commits))):
            yield f"{member} never handled {value}"


def redelivered(ops):
    """A member is not given a message again once its own acknowledgement has committed."""
    committed_at = {}
    for op in ops:
        if op.kind == "commit" and op.outcome == OK:
            for value in op.values:
                committed_at.setdefault((op.process, value), op.end)
    for op in ops:
        for message in op.placed if op.kind == "deliver" else ():
            if committed_at.get((op.process, message.value), math.inf) < op.end:
                yield f"{op.process} was given {message.value} after its acknowledgement had committed"
