"""Checkers of a consumer group.

A `deliver` spans the moment at which a member was handed a message. An `ack` or a `retry` starts before the call,
and is ok only if `commit` then returned. The `audit` lists the dead letters at the end.
"""

from collections import defaultdict

from faultsuite.checkers.queues import at, final_log, is_complete, sends_by_value
from faultsuite.history import OK

WANTED_TAGS = ("a", "b")
MAX_RETRIES = 2
RETRY_DELAYS_S = (0.1, 0.3)
LAST_ATTEMPT = MAX_RETRIES + 1
# Due times are whole milliseconds, and brokers carry the time forward on their monotonic clocks.
_SLACK_S = 0.002


def by_value(ops, *kinds):
    found = defaultdict(list)
    for op in ops:
        if op.kind in kinds:
            found[op.values[0]].append(op)
    return found


def attempt(op):
    return op.details["attempt"]


def lease(op):
    """Name the lease under which a member had the message."""
    return op.process, op.details["lease"]


def is_final(op):
    return op.kind == "ack" or (op.kind == "retry" and attempt(op) >= LAST_ATTEMPT)


def wanted(ops):
    """Return the final read's messages that pass the filter."""
    senders = sends_by_value(ops)
    stored = (message for message in final_log(ops).values() if message.value in senders)
    return [message for message in stored if senders[message.value].details["tag"] in WANTED_TAGS]


def skipped(ops):
    """Each message that passes the filter was handled, or is a dead letter, or is a retry that is not yet due."""
    if not is_complete(ops):
        return
    done = by_value(ops, "ack", "dead-letter")
    tried = by_value(ops, "deliver")
    missing = [message for message in wanted(ops) if message.value not in done]
    if len(missing) > sum(op.details["not_due"] for op in ops if op.kind == "audit"):
        for message in missing:
            yield f"{message.value}, at {at(message)}, was never handled, in {len(tried[message.value])} deliveries"


def unwanted(ops):
    """A member gets only what passes the filter, and each message as it is in its queue."""
    if not is_complete(ops):
        return
    allowed = {message[:4] for message in wanted(ops)}
    for op in ops:
        if op.kind in ("deliver", "dead-letter") and op.placed[0][:4] not in allowed:
            yield f"{op.process} got {op.values[0]} at {at(op.placed[0])}, which is filtered out or is not there"


def redelivered(ops):
    """Once an acknowledgement has committed the message never comes again, nor that attempt once a retry has."""
    deliveries = by_value(ops, "deliver")
    for op in ops:
        if op.kind in ("ack", "retry") and op.outcome == OK:
            for again in deliveries[op.values[0]]:
                if again.start > op.end and (op.kind == "ack" or attempt(again) <= attempt(op)):
                    yield (
                        f"{again.process} got attempt {attempt(again)} of {op.values[0]}, {again.start - op.end:.3f} s "
                        f"after {op.process}'s {op.kind} of attempt {attempt(op)} had committed"
                    )


def retried_once(ops):
    """Each attempt has one copy and one outcome, and follows a failure or a worker's death."""
    settlements = by_value(ops, "ack", "retry")
    for value, deliveries in by_value(ops, "deliver").items():
        for number in sorted(set(map(attempt, deliveries))):
            copies = [op for op in deliveries if attempt(op) == number]
            if len(positions := {op.details["position"] for op in copies}) > 1:
                yield f"attempt {number} of {value} has copies at positions {sorted(positions)}"
            committed = [op for op in settlements[value] if attempt(op) == number and op.outcome == OK]
            if len(committed) > 1:
                yield f"attempt {number} of {value} was settled {len(committed)} times, and each committed"
            if number > 1 and not copies[0].details["killer"] and not _failures(settlements[value], number - 1):
                yield f"{value} had attempt {number}, but attempt {number - 1} never failed"


def _failures(settlements, number):
    return [op for op in settlements if op.kind == "retry" and attempt(op) == number]


def retried_early(ops):
    """A retry waits for its delay. One in place waits in its member, so its next holder may start at once."""
    retries = by_value(ops, "retry")
    for op in ops:
        if op.kind == "deliver" and op.end and 1 < attempt(op) <= LAST_ATTEMPT and not op.details["killer"]:
            failures = _failures(retries[op.values[0]], attempt(op) - 1)
            if op.details["in_place"]:
                failures = [failure for failure in failures if lease(failure) == lease(op)]
            due = min((failure.start for failure in failures), default=0) + RETRY_DELAYS_S[attempt(op) - 2]
            if failures and due - op.end > _SLACK_S:
                yield f"attempt {attempt(op)} of {op.values[0]} came {(due - op.end) * 1000:,.0f} ms early"


def dead_letters(ops):
    """A message dies once, when its last attempt fails, and has no attempt after that."""
    settlements = by_value(ops, "ack", "retry")
    letters = by_value(ops, "dead-letter")
    for value, (letter, *copies) in letters.items():
        if copies:
            yield f"{value} is a dead letter {len(copies) + 1} times"
        if attempt(letter) != LAST_ATTEMPT:
            yield f"{value} died at attempt {attempt(letter)}, not {LAST_ATTEMPT}"
        elif not (letter.details["killer"] or _failures(settlements[value], LAST_ATTEMPT)):
            yield f"{value} is a dead letter, but its last attempt never failed"
        if any(op.kind == "ack" and op.outcome == OK for op in settlements[value]):
            yield f"{value} is a dead letter, but its acknowledgement committed"
    for op in ops:
        if op.kind == "deliver" and attempt(op) > LAST_ATTEMPT:
            yield f"{op.values[0]} had attempt {attempt(op)}, which is past the limit"
