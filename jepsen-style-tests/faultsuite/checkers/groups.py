"""Checkers of a consumer group.

A `deliver` spans the moment at which a member was handed a message. An `ack` or a `retry` starts before the call,
and is ok only if `commit` then returned. The `audit` lists the dead letters at the end.
"""

from collections import defaultdict
from itertools import pairwise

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


def tenure(op):
    """Name one member's ownership of one queue, from when it got it until it lost it."""
    return op.placed[0].queue, op.process, op.details["epoch"]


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


def one_owner(ops):
    """A member owns a queue from its first delivery until its last settlement that commits. No two spans meet."""
    firsts = {}
    lasts = {}
    for op in ops:
        if op.kind == "deliver" and op.end:
            firsts.setdefault(tenure(op), op.end)
        elif op.kind in ("ack", "retry") and op.outcome == OK:
            lasts[tenure(op)] = op.start
    for earlier, later in pairwise(sorted(lasts, key=lambda owner: (owner[0], firsts[owner]))):
        if earlier[0] == later[0] and (overlap_s := lasts[earlier] - firsts[later]) > 0:
            yield f"{earlier[1]} settled a message of queue {later[0]}, {overlap_s:.3f} s after {later[1]} took it over"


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
    """A retry waits for its delay. One in place waits in its member, so a queue's next owner may start at once."""
    retries = by_value(ops, "retry")
    for op in ops:
        if op.kind == "deliver" and op.end and 1 < attempt(op) <= LAST_ATTEMPT and not op.details["killer"]:
            failures = _failures(retries[op.values[0]], attempt(op) - 1)
            if op.details["in_place"]:
                failures = [failure for failure in failures if tenure(failure) == tenure(op)]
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


def key_order(ops):
    """No message is handed out until the one before it with its shard key is finished."""
    senders = sends_by_value(ops)
    deliveries = by_value(ops, "deliver")
    settlements = by_value(ops, "ack", "retry")
    letters = by_value(ops, "dead-letter")
    latest = {}
    for message in wanted(ops):
        key = senders[message.value].details["shard_key"]
        before = latest.get(key)
        latest[key] = message.value
        if before is None or any(letter.details["killer"] for letter in letters[before]):
            continue
        for op in deliveries[message.value]:
            if op.end and not any(is_final(done) and done.start < op.end for done in settlements[before]):
                yield f"{op.process} got {message.value} before {before} was finished, for key {key!r}"


def one_at_a_time(ops):
    """A member has one message of a shard key at a time. It retries a failure in place, and never goes back."""
    senders = sends_by_value(ops)
    latest = {}
    for op in ops:
        if op.kind in ("deliver", "ack", "retry") and op.values[0] in senders:
            lane = tenure(op), senders[op.values[0]].details["shard_key"]
            before = latest.get(lane)
            latest[lane] = op
            if op.kind == "deliver" and before is not None and not _may_follow(op, before):
                yield (
                    f"{op.process} got attempt {attempt(op)} of {op.values[0]} straight after its "
                    f"{before.kind} of attempt {attempt(before)} of {before.values[0]}, for key {lane[1]!r}"
                )


def _may_follow(delivery, before):
    if is_final(before):
        return delivery.placed[0].offset > before.placed[0].offset
    return before.kind == "retry" and (delivery.values, attempt(delivery)) == (before.values, attempt(before) + 1)
