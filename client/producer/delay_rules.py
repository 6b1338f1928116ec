"""Turning a send's delay arguments into the rule that its batch carries."""

import math
from collections.abc import Callable
from typing import Any

from mqcluster.protocol.delays import AFTER, AT, HALF, LEVEL, MAX_LEVELS, check_delay
from mqcluster.protocol.errors import InvalidRequest
from mqcluster.protocol.requests.produce import Delay, DelayBy, DelayLevel, DeliverAt, DeliveryRule, Half
from mqcluster.protocol.util.times import to_epoch_ms, to_seconds

# A kind and a value, as `protocol/delays.py` lists them. Each message has one, and a plain tuple is the quickest to
# make and compare. Only a batch's is turned into its declared form.
PlainRule = tuple[int, Any]

_DELAYS: dict[int, Callable[[Any], Delay]] = {LEVEL: DelayLevel, AFTER: DelayBy, AT: DeliverAt}


def read_delay_ms(delay: object) -> int:
    """Read a program's `delay` argument. It is rounded up, so that nothing comes early."""
    delay_ms = math.ceil(round(to_seconds("delay", delay) * 1000, 3))
    check_delay("delay", delay_ms)
    return delay_ms


def make_rule(delay: object, delay_level: object, deliver_at: object) -> tuple[int, int] | None:
    """Read a send's delay arguments. None means no delay."""
    if (delay is not None) + (delay_level is not None) + (deliver_at is not None) > 1:
        given = {"delay": delay, "delay_level": delay_level, "deliver_at": deliver_at}
        names = " and ".join(name for name, value in given.items() if value is not None)
        raise InvalidRequest(f"{names} were given together, but a message has one due time. Give one of them.")
    if delay is not None:
        delay_ms = read_delay_ms(delay)
        return (AFTER, delay_ms) if delay_ms else None
    if delay_level is not None:
        if type(delay_level) is not int or delay_level < 0:
            raise InvalidRequest(f"delay_level must be a whole number, 0 or more, not {delay_level!r:.60}.")
        return (LEVEL, min(delay_level, MAX_LEVELS)) if delay_level else None
    return None if deliver_at is None else (AT, to_epoch_ms("deliver_at", deliver_at))


def declared_rule(rule: PlainRule) -> DeliveryRule:
    """Return a rule as it is sent."""
    kind, value = rule
    if kind != HALF:
        return _DELAYS[kind](value)
    producer_group, delay, *immunity_ms = value
    return Half(producer_group, None if delay is None else _DELAYS[delay[0]](delay[1]), *immunity_ms)
