"""Checkers of one topic's history. Its final read is taken as the truth, and everything else must agree with it."""

import math
from collections import defaultdict
from itertools import pairwise

from faultsuite.history import FAILED, OK

SENDS = ("send", "put")
READS = ("read", "final-read")


def sends(ops):
    return [op for op in ops if op.kind in SENDS]


def sends_by_value(ops):
    return {value: op for op in sends(ops) for value in op.values}


def seen(ops):
    """Yield (read, message) for everything that any reader got."""
    return ((op, message) for op in ops if op.kind in READS for message in op.placed)


def is_complete(ops):
    """Tell whether the final read ended. Without it a missing message proves nothing."""
    return any(op.kind == "end" for op in ops)


def final_log(ops):
    """Return the final read's messages by (queue, offset), in that order."""
    return dict(sorted(((m.queue, m.offset), m) for op, m in seen(ops) if op.kind == "final-read"))


def at(message):
    return f"queue {message.queue}, offset {message.offset}"


def _dedup_key(op):
    return op.details.get("dedup_key")


def lost(ops):
    """Whatever was acknowledged, or read, is in the final read at the same place and with the same id."""
    if not is_complete(ops):
        return
    log = final_log(ops)
    senders = sends_by_value(ops)
    claims = {(receipt, "acknowledged") for op in sends(ops) if op.outcome == OK for receipt in op.placed}
    claims |= {(message, "read") for op, message in seen(ops) if op.kind == "read"}
    for claim, verb in sorted(claims):
        found = log.get((claim.queue, claim.offset))
        if found is None or found.id != claim.id:
            same = False
        elif claim.duplicate:  # the receipt is that of the first send with its key
            same = found.value in senders and _dedup_key(senders[found.value]) == _dedup_key(senders[claim.value])
        else:
            same = found.value == claim.value
        if not same:
            instead = "nothing" if found is None else found.value
            yield f"{claim.value} was {verb} at {at(claim)}, where the final read has {instead}"


def duplicated(ops):
    """No message is in two places, and no two share a deduplication key."""
    senders = sends_by_value(ops)
    places = defaultdict(set)
    for _, message in seen(ops):
        key = _dedup_key(senders[message.value]) if message.value in senders else None
        places[key or message.value].add((message.queue, message.offset))
    for name, found in places.items():
        if len(found) > 1:
            yield f"{name} is stored {len(found)} times, at (queue, offset) {sorted(found)}"


def phantom(ops):
    """Nothing is read that was never sent, or was refused, or was changed."""
    senders = sends_by_value(ops)
    for message in sorted({message._replace(due_ms=None) for _, message in seen(ops)}):
        if (sender := senders.get(message.value)) is None:
            yield f"{message.value} was read at {at(message)}, but never sent"
        elif sender.outcome == FAILED:
            yield f"{message.value} was read at {at(message)}, but its send was refused ({sender.error})"


def reordered(ops):
    """A queue keeps the order of sends that did not overlap, and of one producer's puts with one shard key."""
    senders = sends_by_value(ops)
    log = final_log(ops).values()
    stored = [(message, senders[message.value]) for message in log if message.value in senders]
    stored = [(message, op) for message, op in stored if "rule" not in op.details]  # a timer takes its turn later
    latest = {}  # by queue: of the messages so far, the one whose send began last
    for message, op in stored:
        start, value = latest.get(message.queue, (-math.inf, ""))
        if op.outcome == OK and op.end < start:
            yield f"{message.value} was acknowledged before {value} was sent, but comes after it, at {at(message)}"
        latest[message.queue] = max((start, value), (op.start, message.value))
    turns = {value: turn for turn, value in enumerate(senders)}
    streams = defaultdict(list)
    for message, op in stored:
        if op.kind == "put" and "shard_key" in op.details:
            streams[op.process, op.details["shard_key"]].append(message)
    for (process, key), messages in streams.items():
        for first, second in pairwise(messages):
            if first.queue != second.queue or turns[first.value] > turns[second.value]:
                yield f"{process} has {first.value} at {at(first)} and {second.value} at {at(second)}, for key {key!r}"


def offset_gaps(ops):
    """Each subscription gets each queue's offsets one after another, and the final one gets them all.

    While the log is being truncated, a reader without a group may skip forward.
    """
    expected = {}
    for op, message in seen(ops):
        if op.details.get("repeats"):
            continue
        from_zero = op.details.get("start", "earliest") == "earliest"
        offset = expected.get((op.process, message.queue), 0 if from_zero else message.offset)
        if message.offset < offset or (message.offset > offset and not op.details.get("may_skip")):
            yield f"{op.process} got {at(message)} when offset {offset} was next"
        expected[op.process, message.queue] = message.offset + 1
    log = final_log(ops)
    for op in ops:
        if op.kind in READS and op.outcome == FAILED and not op.error.startswith("Unavailable"):
            yield f"{op.process} could not go on: {op.error}"
        for queue, end in op.details["offsets"].items() if op.kind == "end" else ():
            if end and (queue, end - 1) not in log:
                yield f"queue {queue} ends at offset {end}, but the final read stopped short of it"


def partial(ops):
    """A batch is stored whole and in one piece, and what a producer has stored is a prefix of what it put.

    Broker groups fail apart, so with several the second holds for each shard key.
    """
    if not is_complete(ops):
        return
    places = {message.value: place for place, message in final_log(ops).items()}
    cancelled = {value for op in ops if op.kind == "cancel" for value in op.values}
    first_missing = {}
    spans_groups = len({queue.partition("/")[0] for queue, _ in places.values()}) > 1
    for op in sends(ops):
        values = [value for value in op.values if value in places or value not in cancelled]
        found = [places[value] for value in values if value in places]
        if found and found != [(found[0][0], found[0][1] + step) for step in range(len(values))]:
            yield f"the batch {values} is stored at (queue, offset) {found}"
        chain = (op.process, op.details.get("shard_key", op.values[0]) if spans_groups else None)
        if op.kind == "put" and found and chain in first_missing:
            yield f"{op.process} has {values[0]} stored, but not the earlier {first_missing[chain]}"
        # A timer that is not in the log may be stored all the same, and waiting.
        elif op.kind == "put" and not found and (op.outcome == FAILED or "rule" not in op.details):
            first_missing.setdefault(chain, op.values[0])


QUEUE_CHECKERS = (lost, duplicated, phantom, reordered, offset_gaps, partial)
