"""Sharing out room among topics."""

import math
from collections.abc import Mapping


def over_fair_share(sizes: Mapping[str, int], room_bytes: float) -> dict[str, int]:
    """Return the topics that must shrink for all to fit, each with the bytes that it has too many.

    The room is shared equally, and what the small topics do not use is shared among the rest. So the largest are cut
    to one size, and a topic that is smaller than that loses nothing.
    """
    ascending = sorted(sizes, key=sizes.__getitem__)
    for smaller, name in enumerate(ascending):
        share_bytes = math.floor(room_bytes / (len(ascending) - smaller))
        if sizes[name] > share_bytes:
            return {name: sizes[name] - share_bytes for name in reversed(ascending[smaller:])}
        room_bytes -= sizes[name]
    return {}
