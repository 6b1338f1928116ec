"""Sizes as people write them."""

import re

from mqcluster.protocol.errors import InvalidRequest

Size = int | str

_UNITS = " kmgt"


def parse_size_bytes(text: str) -> int:
    """Read `65536`, `512MiB` or `2g`. Every unit is a power of 1,024."""
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]{1,9})?) ?(?:([kmgt])i?)?b?", text.strip().lower())
    if match is None:
        raise InvalidRequest(f"{text!r:.60} is not a size. Write it like 512MiB or 2GiB.")
    number, unit = match.groups()
    unit_bytes: int = 1024 ** _UNITS.index(unit or " ")
    return round(float(number) * unit_bytes)


def to_bytes(name: str, size: object) -> int:
    """Read the argument `name`, a number of bytes or text such as '2GiB'."""
    if isinstance(size, str):
        return parse_size_bytes(size)
    if type(size) is not int or size < 0:
        raise InvalidRequest(f"{name} must be a number of bytes or a size such as '2GiB', not {size!r:.60}.")
    return size
