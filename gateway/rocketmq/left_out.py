"""Logging, at a bounded rate, the attributes that RocketMQ's format cannot hold."""

import logging
import math
from collections.abc import Sequence

from mqcluster.client.message import ReceivedBatch
from mqcluster.protocol.ids import format_id
from mqcluster.protocol.util.clock import current_clock

logger = logging.getLogger("mqcluster.rocketmq")

_QUIET_S = 10.0
_MAX_NAMES = 5


class LeftOutLog:
    """Logs one message, and then only counts the next ones for a while."""

    def __init__(self) -> None:
        self.quiet_until = -math.inf
        self.unlogged = 0

    def note(self, batch: ReceivedBatch, position: int, names: Sequence[str], cause: str) -> None:
        now = current_clock().monotonic()
        if now < self.quiet_until:
            self.unlogged += 1
            return
        listed = ", ".join(f"{name!r:.60}" for name in names[:_MAX_NAMES])
        if len(names) > _MAX_NAMES:
            listed += f" and {len(names) - _MAX_NAMES:,} more"
        logger.warning(
            "left out %s of message %s in %r for a RocketMQ client, since its format cannot hold %s%s",
            listed,
            format_id(batch.group_id, position),
            batch.topic,
            cause,
            f". The like has happened {self.unlogged:,} more times since the last warning" if self.unlogged else "",
        )
        self.quiet_until = now + _QUIET_S
        self.unlogged = 0


# The process has one log, so its gateways share the rate.
LEFT_OUT = LeftOutLog()
