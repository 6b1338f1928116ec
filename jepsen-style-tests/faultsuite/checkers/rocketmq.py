"""Checkers of the RocketMQ gateway. A `resend` repeats a send with its id, and each value may be stored only once.

A `read` is a pull from the topic, and a `retried` one from the group's retry topic. What a wrong clock has put off
until long after the run is listed by the `audit`.
"""

from collections import Counter

from faultsuite.checkers.queues import at, final_log, is_complete, seen, sends, sends_by_value
from faultsuite.checkers.timers import SLACK_MS
from faultsuite.history import FAILED, OK


def _put_off(ops):
    return {value for op in ops if op.kind == "audit" for value in op.values}


def released(ops):
    """A delayed message that was acknowledged enters the queue of its receipt, with its id, and is not pulled early."""
    senders = sends_by_value(ops)
    put_off = _put_off(ops)
    for read, message in seen(ops):
        not_before_ms = senders[message.value].details.get("not_before_ms", 0) if message.value in senders else 0
        if (early_ms := not_before_ms - read.end * 1000) > SLACK_MS:
            yield f"{message.value} was {early_ms:,.0f} ms early, at {at(message)}"
    stored = {(message.value, message.queue, message.id) for message in final_log(ops).values()}
    for op in sends(ops) if is_complete(ops) else ():
        if op.outcome == OK and "rule" in op.details:
            receipt = (op.values[0], op.details["queue"], op.details["id"])
            if receipt not in stored and receipt[0] not in put_off:
                yield f"{receipt[0]} was acknowledged for queue {receipt[1]} as {receipt[2]}, and was not released so"


def never_pulled(ops):
    """A group that goes on from its committed offsets gets every message. It may end before an unknown send lands."""
    pulled = sorted((m.queue, m.offset) for op, m in seen(ops) if op.kind == "read")
    last = dict(pulled)
    places = set(pulled)
    owed = {value for op in sends(ops) if op.outcome == OK for value in op.values} - _put_off(ops)
    for place, message in final_log(ops).items() if is_complete(ops) else ():
        if place not in places and (message.value in owed or message.offset < last.get(message.queue, 0)):
            yield f"{message.value}, at {at(message)}, was never pulled"


def resent(ops):
    """The receipt of a repeated send names the place where the message is, whichever try stored it."""
    stored = {(message.value, message.queue, message.offset, message.id) for message in final_log(ops).values()}
    for op in ops if is_complete(ops) else ():
        for receipt in op.placed if op.kind == "resend" else ():
            if (receipt.value, receipt.queue, receipt.offset, receipt.id) not in stored:
                yield f"{receipt.value} was sent again and acknowledged at {at(receipt)}, where it is not"


def sent_back(ops):
    """An acknowledged send-back is retried, and a message is retried once however often it is sent back."""
    pulls, backs = ([op for op in ops if op.kind == kind] for kind in ("retried", "send-back"))
    copies = {copy for op in pulls for copy in zip(op.values, op.details["offsets"], strict=True)}
    retried = Counter(value for value, _ in copies)
    allowed = Counter({op.values[0] for op in backs if op.outcome != FAILED})
    for value in sorted(retried - allowed):
        yield f"{value} has {retried[value]} retries, and may have {allowed[value]}"
    owed = {op.values[0] for op in backs if op.outcome == OK and is_complete(ops)}
    for value in sorted(owed - retried.keys() - _put_off(ops)):
        yield f"{value} was sent back, and never retried"


def not_stored(ops):
    """A send that the gRPC gateway acknowledged is in the final read. Its receipt does not name a queue."""
    if is_complete(ops):
        stored = {message.value for message in final_log(ops).values()}
        for value in sorted({op.values[0] for op in sends(ops) if op.outcome == OK} - stored):
            yield f"{value} was acknowledged, and is not in the final read"


def never_received(ops):
    """The gRPC consumers were given every message of the final read."""
    if is_complete(ops):
        received = {op.values[0] for op in ops if op.kind == "deliver"}
        for message in final_log(ops).values():
            if message.value not in received:
                yield f"{message.value}, at {at(message)}, was never received"
