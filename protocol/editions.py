"""Editions: which additions to protocol 1 and data format 1 a program understands.

Each side states its own in the handshake. Version 0.1.0 states none, which is edition 0. It hangs up on a request
that it does not know, and stops for good at a log entry that it does not know, so it must be sent neither.
"""

from typing import Any, Final

from mqcluster.protocol.codec import Buffer
from mqcluster.protocol.compression import is_compressed
from mqcluster.protocol.errors import Conflict
from mqcluster.protocol.requests import Op

EDITION: Final = 1

COMPRESSION: Final = "compression"
PULLING: Final = "a group of RocketMQ's clients"
# These lead to log entries that every broker of the group must understand.
PULLING_OPS: Final = frozenset((Op.ATTEND, Op.LOCK_QUEUES, Op.READ_QUEUE, Op.SET_OFFSETS, Op.SEND_BACK))

_LAST_OLD_OP = Op.BACKUP  # so a new request takes a higher number
_FEATURES = {Op.FIND_MESSAGES: "look-up", Op.SHOW_MESSAGE: "look-up", Op.SUMMARY: "the dashboard"}
_FEATURES |= dict.fromkeys(PULLING_OPS, PULLING)


def new_feature(head: tuple[Any, ...], blob: Buffer) -> str | None:
    """Name what a client's request to a leader needs that edition 0 lacks, if anything."""
    if head[0] != Op.SEND:
        return None if head[0] <= _LAST_OLD_OP else _FEATURES.get(head[0], "this request")
    start = 0
    for _, _, _, columns_bytes, size_bytes, *_ in head[-1]:
        if is_compressed(blob, start + columns_bytes):
            return COMPRESSION
        start += size_bytes
    return None


def old_leader(feature: str, address: str) -> Conflict:
    return Conflict(
        f"{feature} needs a newer version of mqcluster than the leader, {address}, runs. "
        "Upgrade every broker of its group."
    )
