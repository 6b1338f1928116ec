"""A subscription's filter: tags, or an SQL condition."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import repeat
from typing import NamedTuple

from mqcluster.cluster.filters.properties import visible_properties
from mqcluster.protocol.batch import Columns
from mqcluster.protocol.errors import InvalidRequest, LimitExceeded, ProtocolError
from mqcluster.protocol.groups import EVERYTHING, SQL, TAGS
from mqcluster.protocol.limits import KIB, MAX_FILTER_BYTES


class Filter(NamedTuple):
    spelling: tuple[str, str]  # (kind, text), the same however it was spaced, cased or ordered
    # Given a batch's columns and count, says for each message whether it passes. None passes everything.
    passes: Callable[[Columns, int], Iterable[bool | None]] | None


def compile_filter(kind: str, text: str) -> Filter:
    if len(text.encode()) > MAX_FILTER_BYTES:
        raise LimitExceeded(f"the filter is over the limit of {MAX_FILTER_BYTES // KIB} KiB. Shorten it.")
    return compile_accepted(kind, text)


@lru_cache(maxsize=1024)
def compile_accepted(kind: str, text: str) -> Filter:
    """Compile without the size limit, which the spaces in a stored spelling may take it past."""
    if kind == TAGS:
        return _tag_filter(text)
    if kind == SQL:
        return _sql_filter(text)
    raise ProtocolError(f"{kind!r:.40} is not a kind of filter")


def _tag_filter(text: str) -> Filter:
    tags = {tag.strip() for tag in text.split("||")}
    if tags == {"*"}:
        return Filter(EVERYTHING, None)
    if "" in tags or "*" in tags:
        raise InvalidRequest(f"{text!r:.200} is not a tag filter. Write '*', 'paid' or 'paid || refunded'.")
    return Filter(
        (TAGS, " || ".join(sorted(tags))),
        lambda columns, count: map(tags.__contains__, columns.tags or repeat(None, count)),
    )


def _sql_filter(text: str) -> Filter:
    from mqcluster.cluster.filters import sql  # the parser library would add to every broker's start

    spelling, condition = sql.compile_sql(text)
    names = sql.property_names(text)

    def passes(columns: Columns, count: int) -> Iterable[bool | None]:
        return map(condition, columns.tags or repeat(None), visible_properties(columns, count, names))

    return Filter((SQL, spelling), passes)
