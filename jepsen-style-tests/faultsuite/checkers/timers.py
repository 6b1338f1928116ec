"""Checkers of delayed messages. `queues.duplicated` is the one for "none twice"."""

from itertools import pairwise

from faultsuite.checkers.queues import at, final_log, is_complete, seen, sends, sends_by_value
from faultsuite.history import OK, UNKNOWN

# Due times are whole milliseconds, and brokers carry the time forward on their monotonic clocks.
SLACK_MS = 2


def _cancels(ops, *outcomes):
    return {op.values[0] for op in ops if op.kind == "cancel" and op.outcome in outcomes}


def lost(ops):
    """Each acknowledged timer is released as its receipt says, unless it may have been cancelled. So it stays."""
    if not is_complete(ops):
        return
    log = final_log(ops)
    excused = _cancels(ops, OK, UNKNOWN)
    released = {message._replace(offset=None) for message in log.values()}
    for op in sends(ops):
        for receipt in op.placed:
            if receipt not in released and receipt.value not in excused:
                yield f"{receipt.value} was due in queue {receipt.queue} at {receipt.due_ms}, and was not released so"
    for message in sorted({message for _, message in seen(ops)}):
        if log.get((message.queue, message.offset)) != message:
            yield f"{message.value} was read at {at(message)}, but is not there in the final read"


def early(ops):
    """By the true clock, no timer is due sooner than was asked, and none is read before it is due."""
    senders = sends_by_value(ops)
    reported = set()
    for read, message in seen(ops):
        if message.value in senders and message.value not in reported:
            asked_ms = senders[message.value].details["not_before_ms"]
            due_ms = message.due_ms or 0
            early_ms = max(asked_ms - due_ms, due_ms - read.end * 1000)
            if early_ms > SLACK_MS:
                reported.add(message.value)
                yield f"{message.value} was {early_ms:,.0f} ms early, at {at(message)}"


def due_order(ops):
    """Each queue is in order of due time, and then of sending."""
    senders = sends_by_value(ops)
    known = [message for message in final_log(ops).values() if message.value in senders and message.due_ms]
    for first, second in pairwise(known):
        sent_later = senders[second.value].outcome == OK and senders[second.value].end < senders[first.value].start
        if first.queue == second.queue and (first.due_ms, sent_later) > (second.due_ms, False):
            yield f"{second.value}, due at {second.due_ms}, follows {first.value}, due at {first.due_ms}: {at(second)}"


def cancelled(ops):
    """A timer whose cancel succeeded is never read."""
    for value in sorted(_cancels(ops, OK) & {message.value for _, message in seen(ops)}):
        yield f"{value} was cancelled, and released all the same"
