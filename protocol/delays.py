"""Delivery rules: when a delayed message is due.

A batch's rule is (kind, value). A value of None means that each message has its own, in the `dues` column.
"""

from typing import Final

from mqcluster.protocol.errors import InvalidRequest, LimitExceeded

LEVEL: Final = 0  # the value is a delay level
AFTER: Final = 1  # the value is a delay in ms
AT: Final = 2  # the value is a time in ms since 1970
HALF: Final = 3  # a half message: the value is (producer group, the rule from its commit on or None[, immunity])

MAX_DELAY_MS = 3653 * 86_400_000
MAX_LEVELS = 1000


def check_delay(name: str, delay_ms: int) -> None:
    if delay_ms > MAX_DELAY_MS:
        raise LimitExceeded(f"{name} is over the limit of 10 years from now. Give an earlier one.")


def check_delay_list(name: str, delays_ms: tuple[object, ...], *, shortest_ms: int) -> None:
    if len(delays_ms) > MAX_LEVELS:
        raise LimitExceeded(f"the {name} must be 1 to {MAX_LEVELS:,} delays, not {len(delays_ms):,}. Give fewer.")
    numbers = [ms for ms in delays_ms if type(ms) is int and ms >= shortest_ms]
    if not 0 < len(numbers) == len(delays_ms):
        raise InvalidRequest(
            f"the {name} must be 1 to {MAX_LEVELS:,} delays of {shortest_ms}ms or more, such as '1s 5s 2d'."
        )
    check_delay(f"one of the {name}", max(numbers))


def due_time(kind: int, value: int, base_ms: int) -> int:
    """Return the due time of a message that was received at `base_ms`. A time in the past means then."""
    return base_ms + value if kind == AFTER else max(base_ms, value)
