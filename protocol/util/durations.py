"""Durations as text, such as `1h30m`. Nothing here depends on a clock or a time zone."""

import math
import re

from mqcluster.protocol.errors import InvalidRequest

_UNITS_MS = {"d": 86_400_000, "h": 3_600_000, "m": 60_000, "s": 1000, "ms": 1}
_PART = r"([0-9]{1,15}(?:\.[0-9]{1,9})?)(ms|s|m|h|d)"


def parse_duration_ms(text: str) -> int:
    """Read `500ms`, `90s`, `1h30m` or `2d`."""
    lowered = text.strip().lower()
    if lowered.startswith("-"):
        raise InvalidRequest(f"the duration {text!r:.60} is negative. Give zero or more.")
    if lowered != "0" and not re.fullmatch(f"(?:{_PART})+", lowered):
        raise InvalidRequest(f"{text!r:.60} is not a duration. Write it like 500ms, 90s, 1h30m or 2d.")
    parts = re.findall(_PART, lowered)
    return math.ceil(round(sum(float(number) * _UNITS_MS[unit] for number, unit in parts), 3))


def parse_levels_ms(text: str) -> tuple[int, ...]:
    """Read a list of delay levels, such as `1s 5s 2d`."""
    return tuple(map(parse_duration_ms, text.replace(",", " ").split()))


def format_duration_ms(duration_ms: int) -> str:
    text = ""
    for unit, unit_ms in _UNITS_MS.items():
        count, duration_ms = divmod(duration_ms, unit_ms)
        if count:
            text += f"{count}{unit}"
    return text or "0s"
