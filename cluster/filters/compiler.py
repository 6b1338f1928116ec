"""Compiling a subscription's filter, which is a list of tags or an SQL condition."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import repeat
from typing import NamedTuple

from mqcluster.cluster.filters.properties import visible_properties
from mqcluster.protocol.batch import Columns
from mqcluster.protocol.errors import InvalidRequest, LimitExceeded, ProtocolError
from mqcluster.protocol.groups import EVERYTHING, SQL, TAGS
from mqcluster.protocol.limits import KIB, MAX_FILTER_BYTES

# Given a batch's columns and its number of messages, says for each whether it passes. None is unknown, and fails.
BatchTest = Callable[[Columns, int], Iterable[bool | None]]


class Filter(NamedTuple):
    """A filter that is ready to run on batches."""

    spelling: tuple[str, str]  # (kind, text), the same however it was spaced, cased or ordered
    passes: BatchTest | None  # None if everything passes


def compile_filter(kind: str, text: str) -> Filter:
    """Check and compile a filter that a user has given."""
    if len(text.encode()) > MAX_FILTER_BYTES:
        raise LimitExceeded(f"the filter is over the limit of {MAX_FILTER_BYTES // KIB} KiB. Shorten it.")
    return compile_accepted(kind, text)


@lru_cache(maxsize=1024)
def compile_accepted(kind: str, text: str) -> Filter:
    """Compile a stored filter. It is not held to the size limit, since its spelling may have gained spaces."""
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

    def passes(columns: Columns, count: int) -> Iterable[bool | None]:
        return map(tags.__contains__, columns.tags or repeat(None, count))  # for speed, no Python code runs per message

    return Filter((TAGS, " || ".join(sorted(tags))), passes)


def _sql_filter(text: str) -> Filter:
    from mqcluster.cluster.filters import sql  # imported late, since the parser library slows a broker's start

    spelling, condition = sql.compile_sql(text)
    names = sql.property_names(text)

    def passes(columns: Columns, count: int) -> Iterable[bool | None]:
        return map(condition, columns.tags or repeat(None), visible_properties(columns, count, names))

    return Filter((SQL, spelling), passes)
