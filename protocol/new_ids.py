"""Choosing the id of a broker group that is restored or recovered. `ids.py` describes its form."""

import secrets

from mqcluster.protocol.ids import PREFIX_CHARS, Era, eras_of, prefixes_of

# A group's id must fit in its identity file. Past this many, the oldest era's messages take the next one's prefix.
_MAX_ERAS = 100


def successor_id(group_id: str, kept_until: int) -> str:
    """Return the id of a new group in which this one's messages before a position keep their ids."""
    eras = [Era(era.prefix, min(era.end, kept_until)) for era in eras_of(group_id)]
    eras.append(Era(group_id[:PREFIX_CHARS], kept_until))
    while (own := secrets.token_hex(16))[:PREFIX_CHARS] in prefixes_of(group_id):
        pass
    return "-".join([own, *(f"{era.prefix}.{era.end:x}" for era in eras[-_MAX_ERAS:])])
