"""Checkers of look-ups: a `find` by key, or a `show` by id. Each has the messages that it got, and their states."""

import math
from collections import Counter, defaultdict

from faultsuite.checkers.queues import at, final_log, seen, sends, sends_by_value
from faultsuite.history import FAILED, OK
from mqcluster.protocol.traces import CANCELLED, STORED

_ROLLED_BACK = "rolled back"
_LAST_STATES = {"cancel": CANCELLED, "rollback": _ROLLED_BACK, "commit": STORED}


def keys_of(send):
    return [*send.details.get("keys", ()), *filter(None, [send.details.get("shard_key")])]


def _look_ups(ops):
    return [op for op in ops if op.kind in ("find", "show") and op.outcome == OK]


def _told(ops):
    """Yield (look-up, message, state)."""
    return ((op, *pair) for op in _look_ups(ops) for pair in zip(op.placed, op.details["states"], strict=True))


def not_found(ops):
    """A look-up has each message that was acknowledged before it began.

    While the log is being truncated, that holds for those at offsets that were still kept when it had ended.
    After a full disk, it does not hold for one that was cancelled or rolled back, which compaction drops.
    """
    withdrawn_at = {}
    for op in ops:
        if op.kind in ("cancel", "rollback") and op.outcome != FAILED:
            withdrawn_at.setdefault(op.values[0], op.start)
    places = {message.value: message for message in final_log(ops).values()}
    owed = defaultdict(list)
    for send in sends(ops):
        if send.outcome == OK and not any(receipt.duplicate for receipt in send.placed):
            for key in keys_of(send):
                owed[key] += [(send.end, value) for value in send.values]
            for receipt in send.placed:
                owed[receipt.id].append((send.end, receipt.value))
    for op in _look_ups(ops):
        found = {message.value for message in op.placed}
        kept = op.details.get("kept_from")
        for acknowledged, value in owed[op.details["asked"]]:
            place = places.get(value)
            is_kept = kept is None or (place is not None and place.offset >= kept.get(place.queue, math.inf))
            if op.details.get("may_be_compacted") and place is None and withdrawn_at.get(value, math.inf) < op.end:
                is_kept = False
            if acknowledged < op.start and is_kept and value not in found:
                yield f"{value} was acknowledged, and a later {op.kind} of {op.details['asked']} did not have it"


def found_wrongly(ops):
    """A look-up lists a message once, and only one that was sent, was not refused, and is what it asked for."""
    senders = sends_by_value(ops)
    for op in _look_ups(ops):
        asked = op.details["asked"]
        for value, count in Counter(message.value for message in op.placed).items():
            if count > 1:
                yield f"a {op.kind} of {asked} lists {value} {count} times"
        for message in op.placed:
            if (send := senders.get(message.value)) is None or send.outcome == FAILED:
                yield f"a {op.kind} of {asked} lists {message.value}, which was never sent, or was refused"
            elif asked not in (message.id, *keys_of(send)):
                yield f"a {op.kind} of {asked} lists {message.value}, which does not match"


def misplaced(ops):
    """A message's state agrees with the final read, and with all that was known of it before the look-up began."""
    log = final_log(ops)
    known = defaultdict(dict)  # by value and state, the times at which it was so
    facts = [(read.end, message.value, STORED) for read, message in seen(ops)]
    facts += [(op.end, m.value, STORED) for op in sends(ops) for m in op.placed if m.offset is not None]
    facts += [
        (op.end, op.values[0], _LAST_STATES[op.kind]) for op in ops if op.kind in _LAST_STATES and op.outcome == OK
    ]
    for since, value, state in facts:
        known[value].setdefault(state, []).append(since)
    ended = next((op.start for op in ops if op.kind == "end"), None)
    for op, message, state in _told(ops):
        is_last = state in _LAST_STATES.values()
        states = [s for s, times in known[message.value].items() if is_last or min(times) < op.start]
        if others := [other for other in states if other != state]:
            yield f"{message.value} was shown as {state}, but was {others[0]}"
        elif state == STORED and ended is not None:
            # A timer whose send had no answer may be released after the final read.
            there = log.get((message.queue, message.offset), message if op.start > ended else None)
            if there is None or (there.value, there.id) != (message.value, message.id):
                yield f"{message.value} was shown at {at(message)}, where the final read has {there and there.value}"


LOOK_UP_CHECKERS = (not_found, found_wrongly, misplaced)
