"""The requests for the dashboard's totals, and for pages of its lists of topics and subscriptions."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from operator import itemgetter
from typing import Generic

from mqcluster.cluster.server.dispatch import Exchange, handles
from mqcluster.cluster.server.time_slices import TimeSlices
from mqcluster.cluster.stats.collector import StatisticsCollector
from mqcluster.cluster.stats.summary import FirstRows, VisibleStatistics
from mqcluster.protocol.errors import InvalidRequest
from mqcluster.protocol.requests.statistics import ListSubscriptionRows, ListTopicRows, Summarise
from mqcluster.protocol.summary import ROWS_PER_PAGE, Place, Row, RowPage, SubscriptionRow, TopicRow, Totals
from mqcluster.replication.heartbeat_priority import HeartbeatPriority

# A subscription is stuck once a message has waited this long. Its rank is then the time when that one was stored.
_STUCK_MS = 5000
_RETRYING_RANK = 2**61
_HEALTHY_RANK = 2**62

_TOPIC_RANKS: dict[str, Callable[[TopicRow], int]] = {
    "name": lambda row: 0,
    "rate": lambda row: -round(1000 * (row.rate or 0)),
    "size": lambda row: 0 if row.usage is None else -row.usage.size_bytes,
}


class _PageOf(Generic[Row]):
    """Picks the rows that a request asks for from all that are offered."""

    def __init__(self, request: ListTopicRows | ListSubscriptionRows) -> None:
        self._after = request.after
        self._only_keys = None if request.only_keys is None else set(request.only_keys)
        self._first: FirstRows[tuple[Place, Row]] = FirstRows(itemgetter(0), ROWS_PER_PAGE)

    def offer(self, place: Place, row: Row) -> None:
        if self._only_keys is not None:
            is_wanted = place.key in self._only_keys
        else:
            is_wanted = self._after is None or place > self._after
        if is_wanted:
            self._first.offer((place, row))

    def reply(self) -> RowPage[Row]:
        places = tuple(place for place, _ in self._first.rows)
        rows = tuple(row for _, row in self._first.rows)
        return RowPage(places, rows, more=self._first.offered > len(rows))


class StatisticsHandlers:
    """Answers from the collector's recent count."""

    def __init__(self, heartbeats: HeartbeatPriority, collector: StatisticsCollector) -> None:
        self._heartbeats = heartbeats
        self._collector = collector

    @asynccontextmanager
    async def _visible_to(self, exchange: Exchange) -> AsyncIterator[VisibleStatistics]:
        statistics = await self._collector.recent()
        async with exchange.connection.reading:
            yield VisibleStatistics(statistics, TimeSlices(self._heartbeats), exchange.connection.may)

    @handles(Summarise)
    async def summarise(self, request: Summarise, exchange: Exchange) -> Totals:
        async with self._visible_to(exchange) as visible:
            return await visible.totals(request.topic, request.group)

    @handles(ListTopicRows)
    async def list_topics(self, request: ListTopicRows, exchange: Exchange) -> RowPage[TopicRow]:
        text = request.name_contains.lower()
        if (rank_of := _TOPIC_RANKS.get(request.order)) is None:
            raise InvalidRequest(f"topics have no order {request.order!r:.40}. Use one of {', '.join(_TOPIC_RANKS)}.")
        page: _PageOf[TopicRow] = _PageOf(request)
        async with self._visible_to(exchange) as visible:
            async for row in visible.topics():
                if text in row.name.lower():
                    page.offer(Place(rank_of(row), row.key), row)
        return page.reply()

    @handles(ListSubscriptionRows)
    async def list_subscriptions(self, request: ListSubscriptionRows, exchange: Exchange) -> RowPage[SubscriptionRow]:
        text = request.name_contains.lower()

        def has_text(row: SubscriptionRow) -> bool:
            return text in row.group.lower() or text in (row.topic or "").lower()

        page: _PageOf[SubscriptionRow] = _PageOf(request)
        async with self._visible_to(exchange) as visible:
            rows = visible.subscriptions(request.topic, request.group)
            if request.by_group:
                # Another broker group may have the topic by which a group matched.
                async for row in _by_group(rows, has_text if request.only_keys is None else lambda row: True):
                    page.offer(Place(_urgency(row, visible.counted_ms), row.group), row)
            elif request.only_with_dead_letters:
                async for row in rows:
                    if has_text(row) and (row.dead_letters or request.only_keys is not None):
                        page.offer(Place(0, row.key), row)
            else:
                async for row in rows:
                    if has_text(row):
                        page.offer(Place(_urgency(row, visible.counted_ms), row.key), row)
        return page.reply()


async def _by_group(
    rows: AsyncIterator[SubscriptionRow], matches: Callable[[SubscriptionRow], bool]
) -> AsyncIterator[SubscriptionRow]:
    """Yield the sums of each consumer group that has a subscription which matches."""
    sums = None
    has_match = False
    async for row in rows:
        if sums is not None and sums.group == row.group:
            sums = sums.plus(row)
            has_match = has_match or matches(row)
            continue
        if sums is not None and has_match:
            yield sums
        sums = row
        has_match = matches(row)
    if sums is not None and has_match:
        yield sums


def _urgency(row: SubscriptionRow, counted_ms: int) -> int:
    """Rank a row by something that stays the same from one count to the next, so that pages follow on."""
    if row.oldest_unread_age_ms is not None and row.oldest_unread_age_ms > _STUCK_MS:
        return counted_ms - row.oldest_unread_age_ms
    return _RETRYING_RANK if row.retrying else _HEALTHY_RANK
