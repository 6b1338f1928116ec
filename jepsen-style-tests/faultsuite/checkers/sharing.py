"""Checkers of how a group's members share its messages: who has a message or a key, and in which order.

The operations are those of `groups.py`. A `cut-off` spans a fault that may cost a live member its leases.
"""

import math
from collections import defaultdict
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

from faultsuite.checkers.groups import attempt, by_value, is_final, lease, wanted
from faultsuite.checkers.queues import sends_by_value
from faultsuite.history import OK


class Holding(NamedTuple):
    """A time for which a member surely had a message in hand: from its delivery until it began to settle it."""

    start: float
    end: float
    process: str
    value: str
    is_committed: bool  # the member was told that it had settled the message in time


def _holdings(ops):
    deliveries = {}
    for op in ops:
        if op.kind in ("deliver", "ack", "retry"):
            handling = lease(op), op.values[0], attempt(op)
            if op.kind == "deliver":
                deliveries[handling] = op
            elif handling in deliveries:
                yield Holding(deliveries.pop(handling).end, op.start, op.process, op.values[0], op.outcome == OK)


def _overlaps(ops, subject_of):
    """Yield the pairs of holdings of one subject that meet.

    A member that is cut off goes on with what it has in hand, while another gets it. It must then be told so.
    """
    cut_offs = [op for op in ops if op.kind == "cut-off"]
    open_holdings = defaultdict(list)
    for later in sorted(_holdings(ops)):
        held = open_holdings[subject_of(later.value)]
        held[:] = [earlier for earlier in held if earlier.end > later.start]
        for earlier in held:
            is_excused = any(cut.start < later.end and earlier.start < cut.end for cut in cut_offs)
            if (earlier.is_committed and later.is_committed) or not is_excused:
                yield earlier, later
        held.append(later)


def one_holder(ops):
    """A message is with one member at a time."""
    for earlier, later in _overlaps(ops, lambda value: value):
        yield f"{later.process} got {later.value} while {earlier.process} had it"


def one_key_holder(ops):
    """One message of a shard key is handled at a time, in all the members together."""
    keys = {value: send.details["shard_key"] for value, send in sends_by_value(ops).items()}
    for earlier, later in _overlaps(ops, keys.get):
        if earlier.value != later.value:
            yield (
                f"{later.process} got {later.value} while {earlier.process} had {earlier.value}, "
                f"for key {keys[later.value]!r}"
            )


def _stored_by_key(ops):
    """Return each shard key's messages in the order of the log, which their ids give, whatever their queues."""
    senders = sends_by_value(ops)
    stored = defaultdict(list)
    for message in sorted(wanted(ops), key=attrgetter("id")):
        stored[senders[message.value].details["shard_key"]].append(message.value)
    return stored


def key_stored_in_order(ops):
    """The log keeps the order of a key's sends that did not overlap, and of those that one producer put."""
    senders = sends_by_value(ops)
    turns = {value: turn for turn, value in enumerate(senders)}
    for key, values in _stored_by_key(ops).items():
        latest_start = -math.inf
        last_turns = {}  # by producer
        for value in values:
            send = senders[value]
            is_overtaken = send.outcome == OK and send.end < latest_start
            if is_overtaken or (send.kind == "put" and turns[value] < last_turns.get(send.process, 0)):
                yield f"{value} is stored after a message that was sent after it, for key {key!r}"
            latest_start = max(latest_start, send.start)
            last_turns[send.process] = turns[value]


def key_order(ops):
    """No message is handed out until the one before it with its shard key is finished."""
    deliveries = by_value(ops, "deliver")
    settlements = by_value(ops, "ack", "retry")
    letters = by_value(ops, "dead-letter")
    for key, values in _stored_by_key(ops).items():
        for before, value in pairwise(values):
            if any(letter.details["killer"] for letter in letters[before]):
                continue
            for op in deliveries[value]:
                if op.end and not any(is_final(done) and done.start < op.end for done in settlements[before]):
                    yield f"{op.process} got {value} before {before} was finished, for key {key!r}"
