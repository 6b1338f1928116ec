"""Each message has a unique value, from which all else about it follows."""

import zlib

from faultsuite.history import Placed

FILLER = b"~"
_SIZES_BYTES = (0, 20, 20, 100, 100, 100, 200, 700)
_VALUES_PER_KEY = 24


def pick(value, choices):
    """Make a choice on which every process agrees."""
    return choices[zlib.crc32(value.encode()) % len(choices)]


def body_of(value):
    """The body follows from the value, so a reader can tell if any byte has changed."""
    return value.encode() + FILLER * pick(value, _SIZES_BYTES)


def key_options(value):
    """Runs of values share a key. Half have none, since a batch without attributes has a path of its own."""
    prefix, _, number = value.rpartition("-")
    key = f"{prefix}/{int(number) // _VALUES_PER_KEY}"
    return pick(key, ({}, {"keys": [key]}))


def value_of(body):
    value = body.partition(FILLER)[0].decode(errors="replace")
    return value if body == body_of(value) else f"a changed body, {body[:40]!r}"


def due_ms_of(due_at):
    return due_at and round(due_at.timestamp() * 1000)


def queue_name(broker_group, queue):
    return f"{broker_group}/{queue}"


def from_receipt(value, receipt):
    return Placed(
        value,
        queue_name(receipt.broker_group, receipt.queue),
        receipt.offset,
        receipt.id,
        due_ms_of(receipt.due_at),
        receipt.duplicate,
    )


def from_message(message):
    queue = queue_name(message.broker_group, message.queue)
    return Placed(value_of(message.body), queue, message.offset, message.id, due_ms_of(message.due_at))
