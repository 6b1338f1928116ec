"""Checkers of recurring messages. A message's value is its schedule's name and the number of the `add` that set it."""

import math
from collections import Counter

from faultsuite.checkers.queues import at, final_log, is_complete, seen
from faultsuite.checkers.timers import SLACK_MS
from faultsuite.history import FAILED, OK


def _adds(ops):
    return [op for op in ops if op.kind == "add"]


def _schedule_of(message):
    return message.value.rpartition("-")[0]


def each_time_once(ops):
    """Each time of a schedule, up to the end of the faults, is in the final read once. No other time is."""
    if not is_complete(ops):
        return
    healed_ms = math.floor(next(op.start for op in ops if op.kind == "healed") * 1000)
    first_adds = {op.details["schedule"]: op for op in reversed(_adds(ops)) if op.outcome == OK}
    for schedule, add in sorted(first_adds.items()):
        counts = Counter(message.due_ms for message in final_log(ops).values() if _schedule_of(message) == schedule)
        promised_ms = add.details["next_ms"]
        every_ms = add.details["every_ms"]
        # An earlier `add` whose outcome is unknown may have started it sooner.
        first_ms = promised_ms - (promised_ms - min([promised_ms, *counts])) // every_ms * every_ms
        times_ms = range(first_ms, max([healed_ms, *counts]) + 1, every_ms)
        for time_ms in sorted({*times_ms, *counts}):
            if counts[time_ms] != (time_ms in times_ms):
                yield f"{schedule} was sent {counts[time_ms]} times for {time_ms}, and is due at {times_ms}"


def early(ops):
    """By the true clock, no message is read before its time."""
    for read, message in seen(ops):
        if (early_ms := message.due_ms - read.end * 1000) > SLACK_MS:
            yield f"{message.value} was {early_ms:,.0f} ms early, at {at(message)}"


def outdated(ops):
    """A message has a body that was added, and not one that had been replaced before its time."""
    adds = {op.values[0]: op for op in _adds(ops)}
    replaced_at = {}
    following = {}  # by schedule: the end of the next `add` that succeeded
    for op in reversed(_adds(ops)):
        if op.outcome == OK:
            replaced_at[op.values[0]] = following.get(op.details["schedule"], math.inf)
            following[op.details["schedule"]] = op.end
    for message in sorted({message for _, message in seen(ops)}):
        if message.value not in adds or adds[message.value].outcome == FAILED:
            yield f"{message.value} was never added, and is at {at(message)}"
        elif message.due_ms - SLACK_MS > replaced_at.get(message.value, math.inf) * 1000:
            yield f"{message.value} was sent for {message.due_ms}, after it was replaced, at {at(message)}"
