"""The dashboard's figures, added up over the broker groups that answer."""

from collections.abc import Iterable
from functools import reduce
from typing import Generic, NamedTuple, TypeVar

from msgspec.structs import replace

from mqcluster.client.admin.base import AdminBase
from mqcluster.protocol.requests.base import Request
from mqcluster.protocol.requests.statistics import Summarise
from mqcluster.protocol.summary import ROWS_PER_PAGE, Place, Row, RowPage, Totals

T = TypeVar("T")
Cursor = TypeVar("Cursor")

_ADDED = ("messages", "lag", "retrying", "dead_letters", "undecided", "parked", "home_topics")
_ADDED_IF_KNOWN = ("append_rate", "consume_rate")


class Listing(NamedTuple, Generic[T, Cursor]):
    """One page of a list."""

    rows: list[T]
    next: Cursor | None  # None on the last page
    silent: dict[str, str]  # the broker groups whose part is missing, and why


class FiguresAdmin(AdminBase):
    """The part of `Admin` that reads the statistics."""

    async def _totals(self, topic: str | None = None, group: str | None = None) -> tuple[Totals | None, dict[str, str]]:
        """Return the totals if any broker group gave them, and why the others did not."""
        request = Summarise(topic, group)
        parts, silent = await self._on_available(await self._groups(), lambda brokers: self._call(brokers, request))
        return reduce(_added, parts.values()) if parts else None, silent

    async def _rows(self, request: Request[RowPage[Row]], after: Place | None) -> Listing[Row, Place]:
        """Return a page of topics or subscriptions, each with the counts of all its broker groups."""
        request = replace(request, after=after)
        pages, silent = await self._on_available(await self._groups(), lambda brokers: self._call(brokers, request))
        places = sorted(_first_places(pages.values()).values())
        has_more = len(places) > ROWS_PER_PAGE or any(page.more for page in pages.values())
        del places[ROWS_PER_PAGE:]
        if len(pages) > 1 and places:
            # A row of this page may stand elsewhere in another broker group's list, before the page or after it.
            by_keys = replace(request, only_keys=tuple(place.key for place in places))
            groups = map(self._cluster.group, pages)
            pages, also_silent = await self._on_available(groups, lambda brokers: self._call(brokers, by_keys))
            silent |= also_silent
        rows: dict[str, Row] = {}
        for page in pages.values():
            for (_, key), row in zip(page.places, page.rows, strict=True):
                rows[key] = rows[key].joined(row) if key in rows else row
        shown = sorted(place for place in _first_places(pages.values()).values() if after is None or place > after)
        return Listing([rows[place.key] for place in shown], places[-1] if has_more else None, silent)


def _first_places(pages: Iterable[RowPage[Row]]) -> dict[str, Place]:
    """Return, by key, each row's first place in any of the broker groups."""
    return {place.key: place for place in sorted((place for page in pages for place in page.places), reverse=True)}


def _added(first: Totals, second: Totals) -> Totals:
    """A consumer group may be in either broker group or in both, so `groups` is only the least that there are."""
    sums = {name: getattr(first, name) + getattr(second, name) for name in _ADDED}
    for name in _ADDED_IF_KNOWN:
        rates = getattr(first, name), getattr(second, name)
        sums[name] = None if None in rates else sum(rates)
    ages_ms = [part.oldest_unread_age_ms for part in (first, second) if part.oldest_unread_age_ms is not None]
    return Totals(
        **sums,
        topics=max(first.topics, second.topics, sums["home_topics"]),
        groups=max(first.groups, second.groups),
        oldest_unread_age_ms=max(ages_ms, default=None),
        age_ms=max(first.age_ms, second.age_ms),
        counted_ms=min(first.counted_ms, second.counted_ms),
    )
