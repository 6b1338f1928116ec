"""The checker of RocketMQ's queue locks. A `lock` lists the queues that it got, and `terms` has each group's term."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict

from faultsuite.history import OK
from mqcluster.protocol.rocketmq_groups import LOCK_S


def two_holders(ops):
    """No member is given a lock that another was given, and has neither begun to give back nor let lapse.

    A new leader frees the lock of a member that is slow to reach it, so both must have been given in one term.
    """
    unlocking_from = {}
    grants = defaultdict(list)
    for op in ops:
        if op.kind == "unlock":
            unlocking_from.setdefault(op.process, op.start)
        for queue in op.details["held"] if op.kind == "lock" else ():
            grants[queue].append(op)
    terms = _Terms(ops)
    for queue, granted in grants.items():
        for place, first in enumerate(granted):
            held_until = min(first.start + LOCK_S, unlocking_from.get(first.process, math.inf))
            for second in granted[place + 1 : bisect_left(granted, held_until, key=lambda op: op.start)]:
                is_within = second.process != first.process and max(first.end, second.end) < held_until
                is_within = is_within and max(first.end, second.end) < unlocking_from.get(second.process, math.inf)
                if is_within and terms.is_unchanged(first.details["group"], first.start, max(first.end, second.end)):
                    yield f"{second.process} was given queue {queue} while {first.process} held it"


class _Terms:
    """What the suite saw of each group's term, in order of time."""

    def __init__(self, ops):
        self._seen = [op for op in ops if op.kind == "terms" and op.outcome == OK]

    def is_unchanged(self, group, start, end):
        """A deposed leader may not know it yet, so the term must be the same at the second look after `end`."""
        before = bisect_left(self._seen, start, key=lambda op: op.end) - 1
        after = bisect_right(self._seen, end, key=lambda op: op.start) + 1
        if before < 0 or after >= len(self._seen):
            return False
        seen = {op.details["terms"].get(group) for op in self._seen[before : after + 1]}
        return len(seen) == 1 and None not in seen
